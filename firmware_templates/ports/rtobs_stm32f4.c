/* An STM32F4 at 3.3 V, with USART2 on PA2 and PA3, which a Nucleo-64 wires to its ST-LINK. */
#include "rtobs_port.h"
#include "rtobs_program.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define RCC_CR REGISTER(0x40023800u)
#define RCC_PLLCFGR REGISTER(0x40023804u)
#define RCC_CFGR REGISTER(0x40023808u)
#define RCC_AHB1ENR REGISTER(0x40023830u)
#define RCC_APB1ENR REGISTER(0x40023840u)
#define FLASH_ACR REGISTER(0x40023c00u)
#define PWR_CR REGISTER(0x40007000u)
#define DBGMCU_IDCODE REGISTER(0xe0042000u)
#define GPIOA_MODER REGISTER(0x40020000u)
#define GPIOA_PUPDR REGISTER(0x4002000cu)
#define GPIOA_AFRL REGISTER(0x40020020u)
#define USART2_SR REGISTER(0x40004400u)
#define USART2_DR REGISTER(0x40004404u)
#define USART2_BRR REGISTER(0x40004408u)
#define USART2_CR1 REGISTER(0x4000440cu)

#define CR_PLLON (1u << 24)
#define CR_PLLRDY (1u << 25)
#define PLLCFGR_KEPT 0xf0000000u
#define PLLCFGR_M(divider) (divider)
#define PLLCFGR_N(factor) ((factor) << 6)
#define PLLCFGR_P(divider) (((divider) / 2u - 1u) << 16)
#define PLLCFGR_Q(divider) ((divider) << 24)
#define CFGR_SW_PLL 2u
#define CFGR_SWS 0xcu
#define CFGR_SWS_PLL 8u
#define CFGR_APB1_QUARTER (5u << 10)
#define CFGR_APB2_HALF (4u << 13)
#define AHB1ENR_GPIOA 1u
#define APB1ENR_USART2 (1u << 17)
#define APB1ENR_PWR (1u << 28)
#define PWR_FULL_VOLTAGE (3u << 14)
#define ACR_PREFETCH_AND_CACHES (7u << 8)
#define SR_RXNE (1u << 5)
#define SR_TXE (1u << 7)
#define CR1_RE (1u << 2)
#define CR1_TE (1u << 3)
#define CR1_UE (1u << 13)

#define HSI_HZ 16000000u
#define MHZ (RTOBS_CLOCK_HZ / 1000000u)
#if MHZ < 50 || MHZ > 168 || RTOBS_CLOCK_HZ % 1000000u
#error "This port runs at a whole number of MHz from 50 to 168."
#endif
#define DIVISOR(bus_hertz) (((bus_hertz) + RTOBS_BAUD / 2u) / RTOBS_BAUD)
#define BUS_HZ (RTOBS_CLOCK_HZ / 4u)
#if DIVISOR(BUS_HZ) < 16
#error "The USART's divisor would be below 16. Lower --baud to 1/64 of the core's clock."
#elif DIVISOR(BUS_HZ) > 0xffff
#error "The USART's divisor would not fit 16 bits. Raise --baud."
#elif DIVISOR(BUS_HZ) * RTOBS_BAUD * 40 > BUS_HZ * 41 || DIVISOR(BUS_HZ) * RTOBS_BAUD * 40 < BUS_HZ * 39
#error "The USART would miss this rate by over 2.5%. Choose a --baud that divides the clock / 4."
#endif

static uint32_t core_hertz = HSI_HZ, bus_hertz = HSI_HZ;

/* The rate to run at, which for the smaller chips may be less than was asked for. */
static uint32_t allowed_mhz(void)
{
    switch (DBGMCU_IDCODE & 0xfffu) {
    case 0x423u: /* F401 */
    case 0x433u:
        return MHZ < 84u ? MHZ : 84u;
    case 0x458u: /* F410, F411, F412 and F413 */
    case 0x431u:
    case 0x441u:
    case 0x463u:
        return MHZ < 100u ? MHZ : 100u;
    default:
        return MHZ;
    }
}

static int becomes(const volatile uint32_t *status, uint32_t mask, uint32_t value)
{
    for (uint32_t polls = 0; polls < 20000u; ++polls) {
        if ((*status & mask) == value) {
            return 1;
        }
    }
    return 0;
}

/* The PLL takes 1 MHz from the internal oscillator, and keeps to the F401's 192 to 432 MHz, which
 * suits them all. If it does not lock, stay at 16 MHz and say so. */
static void speed_up(void)
{
    const uint32_t mhz = allowed_mhz(), divider = mhz < 96u ? 4u : 2u;
    if (mhz > 84u) { /* An F411 starts at a voltage that allows no more. */
        RCC_APB1ENR |= APB1ENR_PWR;
        (void)RCC_APB1ENR;
        PWR_CR |= PWR_FULL_VOLTAGE;
    }
    FLASH_ACR = ACR_PREFETCH_AND_CACHES | RTOBS_FLASH_WAIT_STATES;
    RCC_PLLCFGR = (RCC_PLLCFGR & PLLCFGR_KEPT) | PLLCFGR_M(16u) | PLLCFGR_N(mhz * divider) |
                  PLLCFGR_P(divider) | PLLCFGR_Q(8u);
    RCC_CR |= CR_PLLON;
    if (becomes(&RCC_CR, CR_PLLRDY, CR_PLLRDY)) {
        RCC_CFGR = CFGR_APB1_QUARTER | CFGR_APB2_HALF;
        RCC_CFGR |= CFGR_SW_PLL;
        if (becomes(&RCC_CFGR, CFGR_SWS, CFGR_SWS_PLL)) {
            core_hertz = mhz * 1000000u;
        }
        bus_hertz = core_hertz / 4u;
    }
}

uint32_t rtobs_port_core_hertz(void)
{
    return core_hertz;
}

void rtobs_port_open(void)
{
    speed_up();
    RCC_AHB1ENR |= AHB1ENR_GPIOA;
    RCC_APB1ENR |= APB1ENR_USART2;
    (void)RCC_APB1ENR; /* A peripheral answers only a moment after its clock starts. */
    /* Both pins take alternate function 7, and RX is pulled up. */
    GPIOA_AFRL = (GPIOA_AFRL & ~0xff00u) | 0x7700u;
    GPIOA_PUPDR = (GPIOA_PUPDR & ~0xf0u) | 0x40u;
    GPIOA_MODER = (GPIOA_MODER & ~0xf0u) | 0xa0u;
    USART2_BRR = DIVISOR(bus_hertz);
    USART2_CR1 = CR1_UE | CR1_TE | CR1_RE;
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    if (!most || !(USART2_SR & SR_RXNE)) {
        return 0;
    }
    *bytes = (uint8_t)USART2_DR; /* After the read of SR, this also clears an overrun. */
    return 1;
}

size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    if (!count || !(USART2_SR & SR_TXE)) {
        return 0;
    }
    USART2_DR = *bytes;
    return 1;
}
