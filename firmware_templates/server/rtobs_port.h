/* What a board provides to the serial server, and what it calls in return. */
#ifndef RTOBS_PORT_H
#define RTOBS_PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Bytes. Neither call may wait: each returns how many bytes it moved. Only a port that always
 * accepts a whole write may wait in its read. Nothing arrives while a step runs, so polling a
 * one-byte register loses nothing. */
void rtobs_port_open(void);
size_t rtobs_port_read(uint8_t *bytes, size_t most);
size_t rtobs_port_write(const uint8_t *bytes, size_t count);

/* A clock that counts up and wraps at 2^32. */
typedef enum {
    RTOBS_CLOCK_NONE,
    RTOBS_CLOCK_DWT,
    RTOBS_CLOCK_SYSTICK,
    RTOBS_CLOCK_MCYCLE,
    RTOBS_CLOCK_CYCLES, /* Any other counter of the core's cycles. */
    RTOBS_CLOCK_PORT,
    RTOBS_CLOCK_THREAD /* It stops while other programs run. */
} rtobs_clock_kind;

rtobs_clock_kind rtobs_clock_open(uint32_t *hertz);
uint32_t rtobs_clock_now(void);
/* Called before each timed call: the chance to get pending interrupts out of its way. */
void rtobs_clock_settle(void);

/* Optional, with rtobs_cortex_m_clock.c: the core's rate, if it may not be RTOBS_CLOCK_HZ. */
uint32_t rtobs_port_core_hertz(void);

/* Optional; a port that has it defines RTOBS_HAS_TIMER. Call rtobs_server_tick from an interrupt
 * about every `period` clock ticks until it returns 0. Before the first, store the clock's value
 * at the timer's start and the exact period. */
void rtobs_timer_run(volatile uint32_t *start, volatile uint32_t *period);

void rtobs_server_start(void);
void rtobs_server_poll(void);
int rtobs_server_tick(void);
/* For a fault handler: tell the host, for ever. */
void rtobs_server_fault(uint32_t address, uint32_t cause);

#ifdef __cplusplus
}
#endif

#endif
