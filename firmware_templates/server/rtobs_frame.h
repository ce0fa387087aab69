/* Frames on the wire: a zero, then COBS of the content and its CRC-32, then a zero. */
#ifndef RTOBS_FRAME_H
#define RTOBS_FRAME_H

#include <stddef.h>
#include <stdint.h>

#define RTOBS_CRC_BYTES 4u
/* Content starts this far into a buffer, so that it can be encoded in place. */
#define RTOBS_HEADROOM(content) (3u + ((content) + RTOBS_CRC_BYTES) / 254u)
#define RTOBS_ENCODED(content) (RTOBS_HEADROOM(content) + (content) + RTOBS_CRC_BYTES + 1u)

typedef enum { RTOBS_FRAME_PENDING, RTOBS_FRAME_READY, RTOBS_FRAME_DAMAGED } rtobs_frame_result;

/* Set `bytes` and `capacity`, which includes the CRC, and zero the rest. */
typedef struct {
    uint8_t *bytes;
    size_t capacity;
    size_t length; /* Of the content, once a frame is ready. */
    size_t filled;
    uint8_t code, left, overflowed;
} rtobs_decoder;

rtobs_frame_result rtobs_frame_decode(rtobs_decoder *decoder, uint8_t byte);

/* Encode the content at buffer + headroom into the start of the buffer; return its length. */
size_t rtobs_frame_encode(uint8_t *buffer, size_t headroom, size_t length);

/* Little-endian. */
uint32_t rtobs_get32(const uint8_t *from);
uint8_t *rtobs_put32(uint8_t *to, uint32_t value);

#endif
