/* Reset, traps and the cycle counter of a RISC-V core in machine mode. */
#include "rtobs_port.h"
#include "rtobs_program.h"

#define WITH_CSRS(text) ".option push\n.option arch, +zicsr\n" text "\n.option pop\n"

__asm__(".section .vectors, \"ax\"\n"
        ".global rtobs_reset\n"
        "rtobs_reset:\n"
        "la sp, rtobs_stack_top\n"
        /* Start mcycle if it stands still. A core with no mcountinhibit traps to the label. */
        "la t0, 2f\n" WITH_CSRS("csrw mtvec, t0\ncsrr t1, mcycle\ncsrr t2, mcycle")
        "bne t1, t2, 2f\n" WITH_CSRS("csrci mcountinhibit, 1")
        ".balign 4\n"
        "2: la t0, 1f\n" WITH_CSRS("csrw mtvec, t0") "j rtobs_boot\n"
        ".balign 4\n"
        "1: la sp, rtobs_stack_top\n" WITH_CSRS("csrr a0, mepc\ncsrr a1, mcause")
        "lui t0, 0x80000\n" /* Tells the host that this is mcause. */
        "or a1, a1, t0\n"
        "j rtobs_server_fault\n"
        ".text");

rtobs_clock_kind rtobs_clock_open(uint32_t *hertz)
{
    *hertz = RTOBS_CLOCK_HZ;
    return RTOBS_CLOCK_MCYCLE;
}

uint32_t rtobs_clock_now(void)
{
    uint32_t cycles;
    __asm__ volatile(WITH_CSRS("csrr %0, mcycle") : "=r"(cycles));
    return cycles;
}

void rtobs_clock_settle(void)
{
}
