"""What requests and replies contain. firmware_templates/server/rtobs_server.c is the other side."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.codegen.numba_printer import Buffer
from rtobs.hil.signature import Signature

VERSION = 1
HEADER = struct.Struct("<BH")
REPLY = 0x80
MOST_ROWS = 255
FREE_RUN_REQUEST, FREE_RUN_SUMMARY = struct.Struct("<2I"), struct.Struct("<5I")
CLOCKS = ("none", "DWT", "SysTick", "mcycle", "the port's cycle counter", "the port's clock")
_THREAD_CLOCK = 6
_MOST_PER_CALL = 10


class LinkError(CheckFailed):
    """`cause` is a word for scripts, and the message says what to do."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Kind(IntEnum):
    HELLO = 1
    RUN = 2
    STACK = 3
    FREE_RUN = 4
    CLOCK = 5
    REFUSED = 0x7E
    FAULT = 0x7F


class Refusal(IntEnum):
    DAMAGED = 1
    NO_SESSION = 2
    MALFORMED = 3
    NO_TIMER = 4


@dataclass(frozen=True)
class Greeting:
    fingerprint: int
    frame_bytes: int
    clock: str
    clock_hertz: int
    overhead_ticks: int
    """What the clock shows across a call of an empty function."""
    times_a_thread: bool = False
    arithmetic: int | None = None
    """The bits of its faults; None from firmware without the probes, which are optional."""

    @classmethod
    def parse(cls, body: bytes) -> "Greeting":
        version = int.from_bytes(body[:4], "little")
        if version != VERSION or len(body) < 32:
            raise LinkError(
                "stale",
                f"Stale firmware: it speaks protocol version {version}, and this rtobs speaks"
                f" {VERSION}. Generate the firmware again, and flash it.",
            )
        fingerprint, frame_bytes, clock, hertz, overhead = struct.unpack_from("<8xQ4I", body)
        name = CLOCKS[min(clock, len(CLOCKS) - 1)]
        probed = int.from_bytes(body[32:36], "little") if body[32:] else None
        return cls(fingerprint, frame_bytes, name, hertz, overhead, clock == _THREAD_CLOCK, probed)

    @property
    def counts_cycles(self) -> bool:
        return self.clock in CLOCKS[1:-1]


@dataclass(frozen=True)
class RequestShape:
    """The shape of a request in which each row calls these functions in turn."""

    functions: Sequence[Signature]
    real: np.dtype[Any]

    @property
    def fixed_bytes(self) -> int:
        return HEADER.size + FREE_RUN_SUMMARY.size + len(self.functions)

    @property
    def output_bytes(self) -> int:
        return self.real.itemsize * sum(function.output_count for function in self.functions)

    @property
    def row_bytes(self) -> int:
        """The most that a row takes, in the request or in the reply."""
        input_bytes = self.real.itemsize * sum(function.input_count for function in self.functions)
        return max(input_bytes, self.output_bytes + _MOST_PER_CALL * len(self.functions))

    def rows_in(self, frame_bytes: int) -> int:
        return min(MOST_ROWS, (frame_bytes - self.fixed_bytes) // self.row_bytes)

    def request(self, inputs: Buffer) -> bytes:
        numbers = [function.number for function in self.functions]
        values = inputs.astype(self.real.newbyteorder("<")).tobytes()
        return bytes([len(inputs), len(numbers), *numbers]) + values

    def parse(self, body: bytes, rows: int) -> tuple[Buffer, Buffer, Buffer]:
        """The outputs of each row, and the status and the ticks of each of its calls."""
        split = rows * self.output_bytes
        numbers = _varints(body[split:])
        if len(numbers) != 2 * rows * len(self.functions):
            raise LinkError(
                "protocol", "The firmware's reply has the wrong length. Flash it again."
            )
        outputs = np.frombuffer(body[:split], self.real.newbyteorder("<")).astype(self.real)
        pairs = np.array(numbers, np.uint32).reshape(rows, -1, 2)
        return outputs.reshape(rows, len(outputs) // rows), pairs[..., 0], pairs[..., 1]


def smallest_frame(functions: Sequence[Signature], real: np.dtype[Any]) -> int:
    """Room for a row that calls every function."""
    batch = RequestShape(functions, real)
    return batch.fixed_bytes + batch.row_bytes


def _varints(data: bytes) -> list[int]:
    numbers, value, shift = [], 0, 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(value & 0xFFFF_FFFF)
            value = shift = 0
    return numbers
