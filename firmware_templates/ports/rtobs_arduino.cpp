/* Any Arduino core: Serial, and a cycle counter where the core offers one. */
#include <Arduino.h>

#include "rtobs_port.h"
#include "rtobs_program.h"

#if defined(TEENSYDUINO) && defined(__IMXRT1062__)
#define CYCLES ARM_DWT_CYCCNT
#define CORE_HERTZ F_CPU_ACTUAL
#elif defined(ARDUINO_ARCH_ESP32)
#define CYCLES ESP.getCycleCount()
#define CORE_HERTZ (getCpuFrequencyMhz() * 1000000u)
#elif defined(ARDUINO_ARCH_RP2040) && !defined(ARDUINO_ARCH_MBED)
#define CYCLES rp2040.getCycleCount()
#define CORE_HERTZ rp2040.f_cpu()
#endif

void rtobs_port_open(void)
{
    Serial.begin(RTOBS_BAUD);
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    size_t count = 0;
    while (count < most && Serial.available() > 0) {
        bytes[count++] = (uint8_t)Serial.read();
    }
    return count;
}

/* This may wait, but for fewer bytes than the core's receive buffer holds. */
size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    return Serial.write(bytes, count < 16u ? count : 16u);
}

rtobs_clock_kind rtobs_clock_open(uint32_t *hertz)
{
#ifdef CYCLES
    *hertz = CORE_HERTZ;
    return RTOBS_CLOCK_CYCLES;
#else
    *hertz = 1000000u;
    return RTOBS_CLOCK_PORT;
#endif
}

uint32_t rtobs_clock_now(void)
{
#ifdef CYCLES
    return CYCLES;
#else
    return micros();
#endif
}

void rtobs_clock_settle(void)
{
    Serial.flush();
}
