/* A Pico or a Pico 2 under the Pico SDK, on the default UART. USB's interrupts would be timed too. */
#include "hardware/clocks.h"
#include "pico/stdlib.h"

#include "rtobs_port.h"
#include "rtobs_program.h"

uint32_t rtobs_port_core_hertz(void)
{
    return clock_get_hz(clk_sys);
}

void rtobs_port_open(void)
{
    if (clock_get_hz(clk_sys) != RTOBS_CLOCK_HZ) {
        set_sys_clock_khz(RTOBS_CLOCK_HZ / 1000u, false);
    }
    uart_init(uart_default, RTOBS_BAUD);
    gpio_set_function(PICO_DEFAULT_UART_TX_PIN, GPIO_FUNC_UART);
    gpio_set_function(PICO_DEFAULT_UART_RX_PIN, GPIO_FUNC_UART);
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    size_t count = 0;
    while (count < most && uart_is_readable(uart_default)) {
        bytes[count++] = (uint8_t)uart_getc(uart_default);
    }
    return count;
}

size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    if (!count || !uart_is_writable(uart_default)) {
        return 0;
    }
    uart_putc_raw(uart_default, (char)*bytes);
    return 1;
}

int main(void)
{
    rtobs_server_start();
    for (;;) {
        rtobs_server_poll();
    }
}
