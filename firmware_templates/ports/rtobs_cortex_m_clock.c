/* The clock and the timer of any Cortex-M: DWT's cycle counter where it runs, otherwise SysTick. */
#include "rtobs_port.h"
#include "rtobs_program.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define DWT_CTRL REGISTER(0xe0001000u)
#define DWT_CYCCNT REGISTER(0xe0001004u)
#define DWT_LAR REGISTER(0xe0001fb0u)
#define SYST_CSR REGISTER(0xe000e010u)
#define SYST_RVR REGISTER(0xe000e014u)
#define SYST_CVR REGISTER(0xe000e018u)
#define ICSR REGISTER(0xe000ed04u)
#define SHPR3 REGISTER(0xe000ed20u)
#define DEMCR REGISTER(0xe000edfcu)

#define DWT_UNLOCK 0xc5acce55u
#define DWT_CYCCNTENA 1u
#define DEMCR_TRCENA (1u << 24)
#define ICSR_PENDSTCLR (1u << 25)
#define ICSR_PENDSTSET (1u << 26)
#define ICSR_PENDSVSET (1u << 28)
#define SYST_RUN 7u /* Enabled, interrupting, on the core's clock. */
#define SYST_LONGEST (1u << 24)

void rtobs_systick(void);
void rtobs_pendsv(void);

/* SysTick has 24 bits, so its interrupt adds up the rest, and a long period takes several spans. */
static volatile uint32_t elapsed, span, spans_per_period, spans_left;
static volatile int free_running;
static int has_dwt;

__attribute__((weak)) uint32_t rtobs_port_core_hertz(void)
{
    return RTOBS_CLOCK_HZ;
}

static void stop_systick(uint32_t next_span)
{
    SYST_CSR = SYST_RUN - 1u;
    ICSR = ICSR_PENDSTCLR;
    span = next_span;
    SYST_RVR = next_span - 1u;
    SYST_CVR = 0;
}

static void count_freely(void)
{
    stop_systick(SYST_LONGEST);
    if (!has_dwt) {
        SYST_CSR = SYST_RUN;
    }
}

rtobs_clock_kind rtobs_clock_open(uint32_t *hertz)
{
#if __ARM_ARCH_ISA_THUMB >= 2
    DEMCR |= DEMCR_TRCENA;
    DWT_LAR = DWT_UNLOCK;
    DWT_CTRL |= DWT_CYCCNTENA;
    const uint32_t before = DWT_CYCCNT;
    for (unsigned polls = 0; polls < 10000u && !has_dwt; ++polls) {
        has_dwt = DWT_CYCCNT != before;
    }
#endif
    SHPR3 = 0xffu << 16; /* Steps run in PendSV, which SysTick may interrupt to keep the time. */
    count_freely();
    *hertz = rtobs_port_core_hertz();
    return has_dwt ? RTOBS_CLOCK_DWT : RTOBS_CLOCK_SYSTICK;
}

uint32_t rtobs_clock_now(void)
{
    uint32_t base, value;
    if (has_dwt) {
        return DWT_CYCCNT;
    }
    do {
        base = elapsed;
        value = SYST_CVR;
    } while ((ICSR & ICSR_PENDSTSET) || base != elapsed);
    return base + ((span - value) & (0u - (value != 0u)));
}

void rtobs_clock_settle(void)
{
    if (!free_running) {
        SYST_CVR = 0;
    }
}

void rtobs_systick(void)
{
    elapsed += span;
    if (free_running && --spans_left == 0u) {
        spans_left = spans_per_period;
        ICSR = ICSR_PENDSVSET;
    }
}

void rtobs_pendsv(void)
{
    if (free_running) {
        free_running = rtobs_server_tick();
    }
}

void rtobs_timer_run(volatile uint32_t *start, volatile uint32_t *period)
{
    spans_left = spans_per_period = *period / SYST_LONGEST + 1u;
    stop_systick(*period / spans_per_period);
    *period = span * spans_per_period;
    *start = rtobs_clock_now();
    free_running = 1;
    SYST_CSR = SYST_RUN;
    while (free_running) {
        if (!has_dwt) { /* On some chips DWT stops while the core sleeps. */
            __asm__ volatile("wfi");
        }
    }
    count_freely();
}
