/* The built-in emulator's UART, which moves whole buffers as a DMA channel would. */
#include "rtobs_port.h"

typedef struct {
    volatile uint32_t address, count; /* Writing `count` starts a transfer; it reads as moved. */
} channel;

#define RECEIVER ((channel *)0x40000000u)
#define TRANSMITTER ((channel *)0x40000008u)

static size_t transfer(channel *way, const uint8_t *bytes, size_t count)
{
    __asm__ volatile("" : : : "memory");
    way->address = (uint32_t)(uintptr_t)bytes;
    way->count = (uint32_t)count;
    __asm__ volatile("" : : : "memory");
    return way->count;
}

void rtobs_port_open(void)
{
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    const size_t count = transfer(RECEIVER, bytes, most);
    if (!count) {
        __asm__ volatile("wfi");
    }
    return count;
}

size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    return transfer(TRANSMITTER, bytes, count);
}

#ifndef __riscv
/* The emulator has no counter: it watches the instructions from outside. */
rtobs_clock_kind rtobs_clock_open(uint32_t *hertz)
{
    *hertz = 0;
    return RTOBS_CLOCK_NONE;
}

uint32_t rtobs_clock_now(void)
{
    return 0;
}

void rtobs_clock_settle(void)
{
}
#endif
