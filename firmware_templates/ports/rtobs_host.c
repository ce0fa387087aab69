/* This computer as a board: standard input and output are the serial line. */
#define _POSIX_C_SOURCE 200809L

#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#else
#include <time.h>
#include <unistd.h>
#endif

#include "rtobs_port.h"

void rtobs_port_open(void)
{
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
}

static size_t unless_closed(long count)
{
    if (count <= 0) {
        exit(0);
    }
    return (size_t)count;
}

size_t rtobs_port_read(uint8_t *bytes, size_t most)
{
    return unless_closed(read(0, bytes, (unsigned)most));
}

size_t rtobs_port_write(const uint8_t *bytes, size_t count)
{
    for (size_t sent = 0; sent < count;) {
        sent += unless_closed(write(1, bytes + sent, (unsigned)(count - sent)));
    }
    return count;
}

rtobs_clock_kind rtobs_clock_open(uint32_t *hertz)
{
#ifdef _WIN32
    LARGE_INTEGER frequency;
    QueryPerformanceFrequency(&frequency);
    *hertz = (uint32_t)frequency.QuadPart;
    return RTOBS_CLOCK_PORT;
#else
    *hertz = 1000000000u;
    return RTOBS_CLOCK_THREAD;
#endif
}

uint32_t rtobs_clock_now(void)
{
#ifdef _WIN32
    LARGE_INTEGER now;
    QueryPerformanceCounter(&now);
    return (uint32_t)now.QuadPart;
#else
    /* The thread's own time, which leaves out the turns of other programs. */
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec;
#endif
}

void rtobs_clock_settle(void)
{
}

int main(void)
{
    rtobs_server_start();
    for (;;) {
        rtobs_server_poll();
    }
}
