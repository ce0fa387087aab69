/* An ATmega2560 in simavr, with its first UART on standard input and output. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>

static int line, has_room;

static void on_byte(avr_irq_t *irq, uint32_t value, void *unused)
{
    const uint8_t byte = (uint8_t)value;
    if (write(line, &byte, 1) != 1) {
        exit(0);
    }
}

static void on_flow(avr_irq_t *irq, uint32_t value, void *room)
{
    has_room = room != NULL;
}

int main(int count, char **arguments)
{
    static elf_firmware_t firmware;
    uint32_t no_console = 0;
    line = dup(1);
    dup2(2, 1); /* simavr's own messages stay off the line. */
    fcntl(0, F_SETFL, O_NONBLOCK);
    avr_t *const avr = avr_make_mcu_by_name("atmega2560");
    if (count != 2 || !avr || elf_read_firmware(arguments[1], &firmware)) {
        return 1;
    }
    avr_init(avr);
    avr_load_firmware(avr, &firmware);
    avr->frequency = 16000000;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_console);
    avr_irq_t *const uart = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), 0);
    avr_irq_register_notify(uart + UART_IRQ_OUTPUT, on_byte, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XON, on_flow, &line);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XOFF, on_flow, NULL);
    for (unsigned turn = 0; avr_run(avr) != cpu_Crashed; ++turn) {
        uint8_t byte;
        if (turn % 512 == 0 && has_room && read(0, &byte, 1) == 1) {
            avr_raise_irq(uart + UART_IRQ_INPUT, byte);
        }
    }
    return 1;
}
