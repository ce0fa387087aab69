#include "rtobs_frame.h"

uint32_t rtobs_get32(const uint8_t *from)
{
    return from[0] | (uint32_t)from[1] << 8 | (uint32_t)from[2] << 16 | (uint32_t)from[3] << 24;
}

uint8_t *rtobs_put32(uint8_t *to, uint32_t value)
{
    for (unsigned shift = 0; shift < 32u; shift += 8u) {
        *to++ = (uint8_t)(value >> shift);
    }
    return to;
}

/* The CRC of zlib, four bits at a time: a table of 64 bytes suits the smallest targets. */
static uint32_t checksum(const uint8_t *bytes, size_t length)
{
    static const uint32_t table[16] = {
        0x00000000, 0x1db71064, 0x3b6e20c8, 0x26d930ac, 0x76dc4190, 0x6b6b51f4,
        0x4db26158, 0x5005713c, 0xedb88320, 0xf00f9344, 0xd6d6a3e8, 0xcb61b38c,
        0x9b64c2b0, 0x86d3d2d4, 0xa00ae278, 0xbdbdf21c,
    };
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < length; ++i) {
        crc ^= bytes[i];
        crc = (crc >> 4) ^ table[crc & 15u];
        crc = (crc >> 4) ^ table[crc & 15u];
    }
    return ~crc;
}

static void keep(rtobs_decoder *decoder, uint8_t byte)
{
    if (decoder->filled < decoder->capacity) {
        decoder->bytes[decoder->filled++] = byte;
    } else {
        decoder->overflowed = 1;
    }
}

static rtobs_frame_result finish(rtobs_decoder *decoder)
{
    const size_t filled = decoder->filled;
    const int whole = !decoder->left && !decoder->overflowed && filled >= RTOBS_CRC_BYTES;
    decoder->filled = 0;
    decoder->code = decoder->left = decoder->overflowed = 0;
    if (!whole) {
        return RTOBS_FRAME_DAMAGED;
    }
    decoder->length = filled - RTOBS_CRC_BYTES;
    return checksum(decoder->bytes, decoder->length) == rtobs_get32(decoder->bytes + decoder->length)
               ? RTOBS_FRAME_READY
               : RTOBS_FRAME_DAMAGED;
}

rtobs_frame_result rtobs_frame_decode(rtobs_decoder *decoder, uint8_t byte)
{
    if (byte == 0u) {
        return decoder->code ? finish(decoder) : RTOBS_FRAME_PENDING;
    }
    if (decoder->left) {
        keep(decoder, byte);
        --decoder->left;
    } else {
        if (decoder->code != 0u && decoder->code != 0xffu) {
            keep(decoder, 0);
        }
        decoder->code = byte;
        decoder->left = (uint8_t)(byte - 1u);
    }
    return RTOBS_FRAME_PENDING;
}

size_t rtobs_frame_encode(uint8_t *buffer, size_t headroom, size_t length)
{
    uint8_t *from = buffer + headroom;
    const uint8_t *const end = rtobs_put32(from + length, checksum(from, length));
    uint8_t *code = buffer + 1, *to = buffer + 2;
    buffer[0] = 0;
    while (from < end) {
        const uint8_t byte = *from++;
        if (byte) {
            *to++ = byte;
        }
        if (!byte || to - code == 0xff) {
            *code = (uint8_t)(to - code);
            code = to++;
        }
    }
    *code = (uint8_t)(to - code);
    *to++ = 0;
    return (size_t)(to - buffer);
}
