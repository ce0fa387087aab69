/* From reset to the server, on any core without an operating system. */
#include "rtobs_port.h"

extern uint32_t rtobs_data_load[], rtobs_data_start[], rtobs_data_end[], rtobs_bss_end[];

void rtobs_boot(void);

void rtobs_boot(void)
{
    const uint32_t *from = rtobs_data_load;
    for (volatile uint32_t *to = rtobs_data_start; (uintptr_t)to < (uintptr_t)rtobs_bss_end; ++to) {
        *to = (uintptr_t)to < (uintptr_t)rtobs_data_end ? *from++ : 0u;
    }
    rtobs_server_start();
    for (;;) {
        rtobs_server_poll();
    }
}
