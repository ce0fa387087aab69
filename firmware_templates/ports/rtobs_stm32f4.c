/* An STM32F4, with USART2 on PA2 and PA3, which a Nucleo-64 wires to its ST-LINK's serial port. */
#include "rtobs_port.h"
#include "rtobs_program.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define RCC_CR REGISTER(0x40023800u)
#define RCC_PLLCFGR REGISTER(0x40023804u)
#define RCC_CFGR REGISTER(0x40023808u)
#define RCC_AHB1ENR REGISTER(0x40023830u)
#define RCC_APB1ENR REGISTER(0x40023840u)
#define FLASH_ACR REGISTER(0x40023c00u)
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
#define PLLCFGR_Q(divider) ((divider) << 24)
#define CFGR_SW_PLL 2u
#define CFGR_SWS 0xcu
#define CFGR_SWS_PLL 8u
#define CFGR_APB1_QUARTER (5u << 10)
#define CFGR_APB2_HALF (4u << 13)
#define AHB1ENR_GPIOA 1u
#define APB1ENR_USART2 (1u << 17)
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

static uint32_t core_hertz = HSI_HZ;

static int becomes(const volatile uint32_t *status, uint32_t mask, uint32_t value)
{
    for (uint32_t polls = 0; polls < 20000u; ++polls) {
        if ((*status & mask) == value) {
            return 1;
        }
    }
    return 0;
}

/* The internal 16 MHz, / 8 * MHZ / 2. If the PLL does not lock, stay at 16 MHz and say so. */
static void speed_up(void)
{
    FLASH_ACR = ACR_PREFETCH_AND_CACHES | RTOBS_FLASH_WAIT_STATES;
    RCC_PLLCFGR = (RCC_PLLCFGR & PLLCFGR_KEPT) | PLLCFGR_M(8u) | PLLCFGR_N(MHZ) | PLLCFGR_Q(7u);
    RCC_CFGR = CFGR_APB1_QUARTER | CFGR_APB2_HALF;
    RCC_CR |= CR_PLLON;
    if (becomes(&RCC_CR, CR_PLLRDY, CR_PLLRDY)) {
        RCC_CFGR |= CFGR_SW_PLL;
        if (becomes(&RCC_CFGR, CFGR_SWS, CFGR_SWS_PLL)) {
            core_hertz = RTOBS_CLOCK_HZ;
        }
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
    USART2_BRR = (core_hertz / 4u + RTOBS_BAUD / 2u) / RTOBS_BAUD;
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
