/* The vector table, reset and faults of any Cortex-M. */
#include "rtobs_port.h"

#define CFSR (*(volatile uint32_t *)0xe000ed28u)
#define CPACR (*(volatile uint32_t *)0xe000ed88u)

extern uint32_t rtobs_stack_top[];

void rtobs_boot(void);
void rtobs_reset(void);
void rtobs_report_fault(const uint32_t *stacked);

void rtobs_reset(void)
{
#ifdef __ARM_FP
    CPACR |= 0xfu << 20;
    __asm__ volatile("dsb\n isb\n vmsr fpscr, %0" : : "r"(0) : "memory");
#endif
    rtobs_boot();
}

__attribute__((used)) void rtobs_report_fault(const uint32_t *stacked)
{
#if __ARM_ARCH_ISA_THUMB >= 2
    const uint32_t cause = CFSR;
#else
    const uint32_t cause = 0;
#endif
    /* After a stack overflow there is no frame to read the address from. */
    extern uint32_t rtobs_stack_floor[];
    rtobs_server_fault((uintptr_t)stacked < (uintptr_t)rtobs_stack_floor ? 0u : stacked[6], cause);
}

/* Move to a fresh stack first, in case the old one is what failed. */
__attribute__((naked)) static void fault(void)
{
    __asm__ volatile("mov r0, sp\n"
                     "ldr r1, 1f\n"
                     "mov sp, r1\n"
                     "bl rtobs_report_fault\n"
                     ".align 2\n"
                     "1: .word rtobs_stack_top");
}

void rtobs_pendsv(void) __attribute__((weak, alias("fault")));
void rtobs_systick(void) __attribute__((weak, alias("fault")));

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {
    rtobs_stack_top,
    {rtobs_reset, fault, fault, fault, fault, fault, fault, 0, 0, 0, fault, fault, 0, rtobs_pendsv,
     rtobs_systick},
};
