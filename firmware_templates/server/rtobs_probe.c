#include "rtobs_probe.h"

#include <float.h>

#include "rtobs_port.h"
#include "rtobs_program.h"

#ifdef RTOBS_INTEGERS
uint32_t rtobs_probe_arithmetic(void)
{
    return 0;
}
#else
enum { FLUSHES = 1, LOSES_NAN = 2, MISROUNDS = 4, FUSES = 8 };

#define LIMIT(name) \
    (sizeof(rtobs_number) == sizeof(float) ? (rtobs_number)FLT_##name : (rtobs_number)DBL_##name)

/* Volatile, so that the target does the work and not the compiler. */
static const volatile rtobs_number zero = 0, one = 1, half = 0.5f, quarter = 0.25f;
static const volatile rtobs_number tiny = LIMIT(MIN), step = LIMIT(EPSILON);

static int flushes(void)
{
    const volatile rtobs_number subnormal = tiny * half;
    const volatile rtobs_number twice = subnormal + subnormal;
    return twice != tiny;
}

static int loses_nan(void)
{
    const volatile rtobs_number infinity = one / zero;
    const volatile rtobs_number nan = infinity - infinity;
    const volatile rtobs_number sum = nan + one;
    return sum >= one || sum <= one;
}

static int misrounds(void)
{
    const volatile rtobs_number little = step * quarter, most = step - little, next = one + step;
    const volatile rtobs_number down = one + little, up = one + most;
    return down != one || up != next;
}

/* Only Clang has a flag that overrides the library's pragma. */
static int fuses(void)
{
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
    const volatile rtobs_number above = one + step, below = one - step;
    return above * below - one != 0;
#else
    return 0;
#endif
}

uint32_t rtobs_probe_arithmetic(void)
{
    const int rounding = misrounds() ? MISROUNDS : fuses() * FUSES;
    return (uint32_t)(flushes() * FLUSHES | loses_nan() * LOSES_NAN | rounding);
}
#endif

void rtobs_probe_clock(uint32_t count, uint32_t found[3])
{
    uint32_t ticks = 0, rises = 0, falls = 0;
    rtobs_clock_settle();
    for (uint32_t before = rtobs_clock_now(); count; --count) {
        const uint32_t change = rtobs_clock_now() - before;
        before += change;
        if (change >> 31) {
            ++falls;
        } else if (change) {
            ++rises;
            ticks += change;
        }
    }
    found[0] = ticks;
    found[1] = rises;
    found[2] = falls;
}
