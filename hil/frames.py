"""Frames on the wire: a zero, then COBS of the content and its CRC-32, then a zero."""

import zlib

from cobs import cobs

LONGEST = 2**21


def encode(content: bytes) -> bytes:
    return b"\0" + bytes(cobs.encode(content + zlib.crc32(content).to_bytes(4, "little"))) + b"\0"


class Decoder:
    """Takes bytes in any fragments. After any garbage, the next zero brings it back in step."""

    def __init__(self) -> None:
        self.partial = bytearray()

    def feed(self, data: bytes) -> list[bytes | None]:
        """The content of each frame that these bytes complete; None for a damaged one."""
        self.partial += data
        if 0 not in data:
            del self.partial[LONGEST:]
            return []
        *whole, self.partial = self.partial.split(b"\0")
        return [_content(bytes(frame)) for frame in whole if frame]


def _content(frame: bytes) -> bytes | None:
    try:
        decoded: bytes = cobs.decode(frame)
    except cobs.DecodeError:
        return None
    content, crc = decoded[:-4], decoded[-4:]
    return content if zlib.crc32(content).to_bytes(4, "little") == crc else None
