/* UART 0 of Arm's MPS2 boards: a CMSDK APB UART. */
#include "rtobs_port.h"
#include "rtobs_program.h"

#define UART(offset) (*(volatile uint32_t *)(0x40004000u + (offset)))
#define UART_DATA UART(0x00u)
#define UART_STATE UART(0x04u)
#define UART_CTRL UART(0x08u)
#define UART_BAUDDIV UART(0x10u)

#define STATE_TX_FULL 1u
#define STATE_RX_FULL 2u
#define CTRL_TX_AND_RX 3u

void rtobs_port_open(void)
{
    UART_BAUDDIV = RTOBS_CLOCK_HZ / RTOBS_BAUD;
    UART_CTRL = CTRL_TX_AND_RX;
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    if (!most || !(UART_STATE & STATE_RX_FULL)) {
        return 0;
    }
    *bytes = (uint8_t)UART_DATA;
    return 1;
}

size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    if (!count || (UART_STATE & STATE_TX_FULL)) {
        return 0;
    }
    UART_DATA = *bytes;
    return 1;
}
