/* The serial server: it runs the library's functions as the host asks, each request once. */
#include "rtobs_frame.h"
#include "rtobs_port.h"
#include "rtobs_probe.h"
#include "rtobs_program.h"

#define VERSION 1u
#define HEADER 3u /* The kind, and a sequence number of 16 bits. */
#define REPLY 0x80u
#define MOST_PER_CALL 10u /* A status and a tick count, of up to five bytes each. */
#define PAINT UINT32_C(0xc5a37e19)
#define NOTICE_BYTES 40u

enum { HELLO = 1, RUN, STACK, FREE_RUN, CLOCK, REFUSED = 0x7e, FAULT = 0x7f };
enum { DAMAGED = 1, NO_SESSION, MALFORMED, NO_TIMER };

/* Each row calls the same functions in turn. */
typedef struct {
    const uint8_t *functions, *inputs;
    size_t count, rows, row_inputs, row_outputs;
} batch;

static uint8_t request[RTOBS_FRAME_BYTES + RTOBS_CRC_BYTES];
static rtobs_decoder decoder = {request, sizeof request, 0, 0, 0, 0, 0};
static rtobs_frame_result arrived;

/* The host runs one request ahead, so it may ask again for either of the last two replies. */
static uint8_t replies[2][RTOBS_ENCODED(RTOBS_FRAME_BYTES)];
static size_t reply_lengths[2];
static uint8_t notice[RTOBS_ENCODED(NOTICE_BYTES)];
static uint32_t session, clock_hertz, ticks_unheard;
static uint16_t expected;
static rtobs_clock_kind clock_kind;

static void receive(void)
{
    static uint8_t bytes[64];
    static size_t next, count;
    if (arrived == RTOBS_FRAME_PENDING && next == count) {
        count = rtobs_port_read(bytes, sizeof bytes);
        next = 0;
    }
    while (arrived == RTOBS_FRAME_PENDING && next < count) {
        arrived = rtobs_frame_decode(&decoder, bytes[next++]);
    }
}

/* The next request comes in while this reply goes out, which keeps the line busy. */
static void transmit(const uint8_t *bytes, size_t length)
{
    size_t sent = rtobs_port_write(bytes, length);
    while (sent < length) {
        receive();
        sent += rtobs_port_write(bytes + sent, length - sent);
    }
}

static size_t seal(uint8_t *buffer, size_t headroom, unsigned kind, uint16_t number, size_t body)
{
    buffer[headroom] = (uint8_t)(kind | REPLY);
    buffer[headroom + 1u] = (uint8_t)number;
    buffer[headroom + 2u] = (uint8_t)(number >> 8);
    return rtobs_frame_encode(buffer, headroom, HEADER + body);
}

static void notify(unsigned kind, uint16_t number, const uint32_t *words, size_t count)
{
    for (size_t i = 0; i < count; ++i) {
        rtobs_put32(notice + RTOBS_HEADROOM(NOTICE_BYTES) + HEADER + 4u * i, words[i]);
    }
    transmit(notice, seal(notice, RTOBS_HEADROOM(NOTICE_BYTES), kind, number, 4u * count));
}

static void refuse(uint16_t number, uint32_t reason)
{
    notify(REFUSED, number, &reason, 1);
}

#ifdef RTOBS_PAINT_STACK
#define DEEPEST __attribute__((noinline))
#define STACK_ALIGNMENT __BIGGEST_ALIGNMENT__

extern uint32_t rtobs_stack_floor[];

static void paint_stack(void)
{
    volatile uint32_t *word = rtobs_stack_floor;
    while ((uintptr_t)word + 64u < (uintptr_t)__builtin_frame_address(0)) {
        *word++ = PAINT;
    }
}

static uint32_t stack_used(void)
{
    const volatile uint32_t *word = rtobs_stack_floor;
    while ((uintptr_t)word < rtobs_stack_at_call && *word == PAINT) {
        ++word;
    }
    /* A frame is padded to the stack's alignment, and padding keeps its paint. */
    return (uint32_t)(rtobs_stack_at_call - ((uintptr_t)word & ~(uintptr_t)(STACK_ALIGNMENT - 1)));
}
#else
#define DEEPEST

static void paint_stack(void)
{
}

static uint32_t stack_used(void)
{
    return UINT32_MAX;
}
#endif

static void greet(uint16_t number, uint32_t token, int with_probes)
{
    uint32_t words[9], overhead = UINT32_MAX;
    words[8] = rtobs_probe_arithmetic();
    /* A repeated greeting must not rewind the session that it began. */
    if (token != session) {
        session = token;
        expected = (uint16_t)(number + 1u);
        reply_lengths[0] = reply_lengths[1] = 0;
        rtobs_clear_state();
        paint_stack();
    }
    for (unsigned i = 0; i < 8u; ++i) {
        uint32_t ticks;
        rtobs_clock_settle();
        rtobs_invoke(RTOBS_FUNCTIONS, &ticks);
        overhead = ticks < overhead ? ticks : overhead;
    }
    words[0] = VERSION;
    words[1] = token;
    words[2] = (uint32_t)RTOBS_FINGERPRINT;
    words[3] = (uint32_t)(RTOBS_FINGERPRINT >> 32);
    words[4] = RTOBS_FRAME_BYTES;
    words[5] = (uint32_t)clock_kind;
    words[6] = clock_hertz;
    words[7] = overhead;
    notify(HELLO, number, words, with_probes ? 9u : 8u);
}

/* Volatile keeps compilers from calling memcpy, which a bare target may lack. */
static void copy(volatile uint8_t *to, const uint8_t *from, size_t count)
{
    while (count--) {
        *to++ = from ? *from++ : 0u;
    }
}

static uint8_t *put_varint(uint8_t *to, uint32_t value)
{
    for (; value > 0x7fu; value >>= 7) {
        *to++ = (uint8_t)(value | 0x80u);
    }
    *to++ = (uint8_t)value;
    return to;
}

static int parse(batch *work, const uint8_t *body, size_t length)
{
    if (length < 2u || length - 2u < body[1]) {
        return 0;
    }
    work->rows = body[0];
    work->count = body[1];
    work->functions = body + 2;
    work->inputs = work->functions + work->count;
    work->row_inputs = work->row_outputs = 0;
    for (size_t i = 0; i < work->count; ++i) {
        if (work->functions[i] >= RTOBS_FUNCTIONS) {
            return 0;
        }
        work->row_inputs += rtobs_signatures[work->functions[i]].input_bytes;
        work->row_outputs += rtobs_signatures[work->functions[i]].output_bytes;
        if (work->row_inputs > RTOBS_FRAME_BYTES || work->row_outputs > RTOBS_FRAME_BYTES) {
            return 0;
        }
    }
    return work->rows && (uint32_t)work->rows * work->row_inputs == length - 2u - work->count;
}

static int fits(const batch *work, uint32_t rows, uint32_t extra)
{
    const uint32_t row = (uint32_t)(work->row_outputs + MOST_PER_CALL * work->count);
    return HEADER + extra + rows * row <= RTOBS_FRAME_BYTES;
}

/* Write the row's outputs, and each call's status and ticks to `tail`; return the new tail. */
static uint8_t *run_row(const batch *work, size_t row, uint8_t *outputs, uint8_t *tail)
{
    const uint8_t *inputs = work->inputs + row * work->row_inputs;
    for (size_t i = 0; i < work->count; ++i) {
        const rtobs_signature *const signature = &rtobs_signatures[work->functions[i]];
        uint32_t ticks;
        copy((uint8_t *)rtobs_inputs, inputs, signature->input_bytes);
        copy((uint8_t *)rtobs_outputs, NULL, signature->output_bytes);
        rtobs_clock_settle();
        tail = put_varint(tail, rtobs_invoke(work->functions[i], &ticks));
        tail = put_varint(tail, ticks);
        ticks_unheard += ticks;
        copy(outputs, (const uint8_t *)rtobs_outputs, signature->output_bytes);
        inputs += signature->input_bytes;
        outputs += signature->output_bytes;
    }
    return tail;
}

/* These handlers return the end of their reply, or NULL for a malformed request. */
static DEEPEST uint8_t *run(const uint8_t *body, size_t length, uint8_t *reply)
{
    batch work;
#ifdef RTOBS_PAINT_STACK
    /* The library then runs below all that the server and its interrupts write. */
    uint8_t gap[256];
    __asm__ volatile("" : : "r"(gap) : "memory");
#endif
    if (!parse(&work, body, length) || !fits(&work, (uint32_t)work.rows, 0)) {
        return NULL;
    }
    uint8_t *tail = reply + work.rows * work.row_outputs;
    ticks_unheard = 0;
    for (size_t row = 0; row < work.rows; ++row) {
        /* An empty frame now and then tells the host that a long batch is no hang. */
        if (ticks_unheard > clock_hertz / 4u) {
            const uint8_t zero = 0;
            rtobs_port_write(&zero, 1);
            ticks_unheard = 0;
        }
        tail = run_row(&work, row, reply + row * work.row_outputs, tail);
    }
    return tail;
}

#ifdef RTOBS_HAS_TIMER
#define FREE_RUN_SUMMARY 20u

static batch timed_work;
static volatile struct {
    uint32_t release, period, left, missed, earliest, latest, longest;
    size_t row;
    uint8_t *outputs, *end;
} timed;

int rtobs_server_tick(void)
{
    const uint32_t begun = rtobs_clock_now();
    if (begun - timed.release < timed.period) {
        return 1; /* This release was served by the step that began just as it came. */
    }
    timed.release += timed.period;
    /* Releases that passed during an overrun are lost, and count as missed. */
    while ((int32_t)(begun - timed.release) >= (int32_t)timed.period) {
        timed.release += timed.period;
        ++timed.missed;
    }
    timed.end = run_row(&timed_work, timed.row, timed.outputs, timed.outputs + timed_work.row_outputs);
    const uint32_t delay = begun - timed.release, response = rtobs_clock_now() - timed.release;
    timed.missed += response > timed.period;
    timed.earliest = delay < timed.earliest ? delay : timed.earliest;
    timed.latest = delay > timed.latest ? delay : timed.latest;
    timed.longest = response > timed.longest ? response : timed.longest;
    timed.row = timed.row + 1u < timed_work.rows ? timed.row + 1u : 0u;
    return --timed.left != 0u;
}

static uint8_t *free_run(const uint8_t *body, size_t length, uint8_t *reply)
{
    if (length < 8u || !parse(&timed_work, body + 8, length - 8u) ||
        !fits(&timed_work, 1, FREE_RUN_SUMMARY)) {
        return NULL;
    }
    timed.period = rtobs_get32(body);
    timed.left = rtobs_get32(body + 4);
    if (timed.period < 2u || timed.period > INT32_MAX || !timed.left) {
        return NULL;
    }
    timed.missed = timed.latest = timed.longest = 0;
    timed.earliest = UINT32_MAX;
    timed.row = 0;
    timed.outputs = reply + FREE_RUN_SUMMARY;
    rtobs_timer_run(&timed.release, &timed.period);
    reply = rtobs_put32(reply, timed.period);
    reply = rtobs_put32(reply, timed.missed);
    reply = rtobs_put32(reply, timed.earliest);
    reply = rtobs_put32(reply, timed.latest);
    rtobs_put32(reply, timed.longest);
    return timed.end;
}
#endif

static void execute(uint8_t kind, uint16_t number, const uint8_t *body, size_t length)
{
    const size_t headroom = RTOBS_HEADROOM(RTOBS_FRAME_BYTES), slot = number & 1u;
    uint8_t *const reply = replies[slot] + headroom + HEADER;
    const uint8_t *end = NULL;
    if (kind == RUN) {
        end = run(body, length, reply);
    } else if (kind == STACK) {
        end = rtobs_put32(reply, stack_used());
    } else if (kind == CLOCK && length == 4u) {
        uint32_t found[3];
        rtobs_probe_clock(rtobs_get32(body), found);
        end = rtobs_put32(rtobs_put32(rtobs_put32(reply, found[0]), found[1]), found[2]);
    } else if (kind == FREE_RUN) {
#ifdef RTOBS_HAS_TIMER
        end = free_run(body, length, reply);
#else
        refuse(number, NO_TIMER);
        return;
#endif
    }
    if (!end) {
        refuse(number, MALFORMED);
        return;
    }
    ++expected;
    reply_lengths[slot] = seal(replies[slot], headroom, kind, number, (size_t)(end - reply));
    transmit(replies[slot], reply_lengths[slot]);
}

void rtobs_server_start(void)
{
    rtobs_port_open();
    clock_kind = rtobs_clock_open(&clock_hertz);
}

void rtobs_server_poll(void)
{
    receive();
    const rtobs_frame_result result = arrived;
    if (result == RTOBS_FRAME_PENDING) {
        return;
    }
    arrived = RTOBS_FRAME_PENDING;
    if (result == RTOBS_FRAME_DAMAGED || decoder.length < HEADER) {
        refuse(0, DAMAGED);
        return;
    }
    const uint16_t number = (uint16_t)(request[1] | (unsigned)request[2] << 8);
    const uint16_t age = (uint16_t)(expected - number);
    if (request[0] & REPLY) {
        return; /* An echo of our own. */
    }
    if (request[0] == HELLO && decoder.length >= HEADER + 4u) {
        greet(number, rtobs_get32(request + HEADER), decoder.length > HEADER + 4u);
    } else if (!session) {
        refuse(number, NO_SESSION);
    } else if (age == 0u) {
        execute(request[0], number, request + HEADER, decoder.length - HEADER);
    } else if (age <= 2u) {
        transmit(replies[number & 1u], reply_lengths[number & 1u]);
    }
}

void rtobs_server_fault(uint32_t address, uint32_t cause)
{
    const uint32_t words[2] = {address, cause};
    for (;;) {
        arrived = RTOBS_FRAME_PENDING;
        notify(FAULT, 0, words, 2);
        while (arrived == RTOBS_FRAME_PENDING) {
            receive();
        }
    }
}
