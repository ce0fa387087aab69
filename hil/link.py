"""Requests and replies over a serial port: each request runs exactly once, in order."""

import secrets
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic

import serial

from rtobs.hil import frames
from rtobs.hil.messages import HEADER, REPLY, Greeting, Kind, LinkError, Refusal

PATIENCE_SECONDS = 3.0
_GREETING_EVERY = 0.25
_SHORTEST_WAIT = 0.1
_LONGEST_THOUGHT, _LONGEST_BATCH = 0.5, 120.0
_MOST_ATTEMPTS = 40
_LONGER_THAN_A_NOTICE = 48
_WITH_PROBES = b"\1"
_RISC_V = 0x8000_0000
# Bits of the Cortex-M's configurable fault status register.
_FAULTS = {
    0x00000003: "a forbidden memory access",
    0x00001818: "a stack overflow",
    0x00000700: "a bus error",
    0x00030000: "an undefined instruction",
    0x00080000: "a floating-point instruction with the FPU off",
    0x01000000: "an unaligned access",
}


@dataclass
class Traffic:
    sent_bytes: int = 0
    received_bytes: int = 0
    requests: int = 0
    resent: int = 0
    damaged: int = 0


@dataclass
class _Request:
    number: int
    frame: bytes
    sent: bool = False
    attempts: int = 0
    reply: bytes | None = None


class Link:
    def __init__(self, port: serial.SerialBase) -> None:
        self.port, self.traffic, self.patience = port, Traffic(), PATIENCE_SECONDS
        self.function_at: Callable[[int], str | None] = lambda _: None
        self.thinking = 0.0
        """The longest pause before the latest reply, beyond the request's time on the wire."""
        self._decoder = frames.Decoder()
        self._number = secrets.randbits(16)
        self._frame_bytes = 0

    def greet(self, boot_seconds: float) -> Greeting:
        """Start a session, outlasting a reset and whatever the board prints as it boots."""
        token = (secrets.randbits(32) | 1).to_bytes(4, "little")
        hello, heard = self._request(Kind.HELLO, token + _WITH_PROBES), bytearray()
        deadline, again, last_heard = monotonic() + boot_seconds, 0.0, 0.0
        while (now := monotonic()) < deadline or self._waiting():
            if now >= again:
                self._write(hello.frame)
                again = now + _GREETING_EVERY
            data = self._read()
            last_heard = now if data else last_heard
            heard += data[: 4096 - len(heard)]
            for kind, _, body in filter(None, self._messages(data)):
                if kind == Kind.HELLO and body[4:8] == token:
                    greeting = Greeting.parse(body)
                    self._frame_bytes, self.traffic.damaged = greeting.frame_bytes, 0
                    return greeting
            if now > deadline + self.patience:
                break
        # A wrong baud rate garbles the answer to every hello; a boot's noise dies away.
        has_ceased = deadline - last_heard > min(boot_seconds / 2, 8 * _GREETING_EVERY)
        raise self._unanswered(bytes(heard), hello.frame, boot_seconds, has_ceased)

    def ask(self, kind: Kind, body: bytes = b"", seconds: float = 0.0) -> bytes:
        """`seconds` is how long the target is expected to work on it."""
        return next(self.exchange(kind, [body], seconds))

    def exchange(
        self, kind: Kind, bodies: Iterable[bytes], seconds: float = 0.0
    ) -> Iterator[bytes]:
        """The reply to each body. The next request goes out while a reply comes in."""
        requests = (self._request(kind, body) for body in bodies)
        window: deque[_Request] = deque()
        while window or self._extend(window, requests):
            yield self._await(window, requests, seconds)
            window.popleft()

    def _await(self, window: deque[_Request], more: Iterator[_Request], seconds: float) -> bytes:
        oldest = window[0]
        if not oldest.sent and oldest.reply is None:
            self._send(oldest)
        asked = sent = heard = spoken = monotonic()
        wire, thinking = self._wire_seconds(len(oldest.frame)), 0.0
        wait = wire + seconds + _SHORTEST_WAIT + 2 * min(self.thinking, _LONGEST_THOUGHT)
        limit = 2 * self.patience + 8 * (wait + self._wire_seconds(self._frame_bytes))
        again = asked + wait
        while oldest.reply is None:
            data, now = self._read(), monotonic()
            if data.strip(b"\0"):
                self.thinking = thinking = max(thinking, now - spoken - wire - seconds)
                heard, spoken, again = now, now, max(again, now + _SHORTEST_WAIT)
            elif data and now - asked < _LONGEST_BATCH:  # The target says that it is working.
                heard, again, limit = now, now + wait + _LONGEST_THOUGHT, limit + now - heard
            lost = self._take(self._messages(data), window)
            if oldest.reply is not None:
                break
            if now - heard > self.patience + wait:
                raise LinkError(
                    "hang",
                    f"The target has been silent for {now - heard:.1f} s: its firmware hangs, or"
                    " it has lost its power or a wire. Reset it, and check the wiring.",
                )
            if oldest.attempts > _MOST_ATTEMPTS or now - asked > limit:
                raise LinkError(
                    "noise",
                    "The link is too noisy: a request keeps failing. Check the cable and the"
                    " ground, or lower the baud rate.",
                )
            if now - heard > wait + self.patience / 2:
                # Ask often before giving up, so that a few lost frames do not pass for a hang.
                again = min(again, sent + wire + _SHORTEST_WAIT)
            if lost or now > again:
                self._send(oldest)
                sent = now
                again = now + wait * min(oldest.attempts, 4)
            elif len(window) == 1 and self._is_replying() and self._extend(window, more):
                self._send(window[1])
        return oldest.reply

    def _is_replying(self) -> bool:
        """While the target transmits it also listens, which it does not while it computes."""
        return len(self._decoder.partial) > _LONGER_THAN_A_NOTICE

    def _take(self, messages: list[tuple[int, int, bytes] | None], window: deque[_Request]) -> bool:
        """File the replies, and say whether the oldest request seems lost."""
        lost = False
        for message in messages:
            if message is None:
                lost = True
                continue
            kind, number, body = message
            request = next((each for each in window if each.number == number), None)
            if kind == Kind.REFUSED and body[:1] == bytes([Refusal.DAMAGED]):
                self.traffic.damaged += 1
                lost = True
            elif request and kind == Kind.REFUSED:
                raise _refused(body)
            elif request and kind != Kind.HELLO:
                request.reply = body
                lost = lost or request is not window[0]
        return lost

    def _messages(self, data: bytes) -> list[tuple[int, int, bytes] | None]:
        messages: list[tuple[int, int, bytes] | None] = []
        for content in self._decoder.feed(data):
            if content is None or len(content) < HEADER.size:
                self.traffic.damaged += 1
                messages.append(None)
            elif content[0] == Kind.FAULT | REPLY:
                raise self._fault(content[HEADER.size :])
            elif content[0] & REPLY:
                kind, number = HEADER.unpack_from(content)
                messages.append((kind ^ REPLY, number, content[HEADER.size :]))
        return messages

    @staticmethod
    def _extend(window: deque[_Request], more: Iterator[_Request]) -> bool:
        if request := next(more, None):
            window.append(request)
        return request is not None

    def _request(self, kind: Kind, body: bytes) -> _Request:
        self._number = (self._number + 1) % 2**16
        self.traffic.requests += 1
        return _Request(self._number, frames.encode(HEADER.pack(kind, self._number) + body))

    def _send(self, request: _Request) -> None:
        self.traffic.resent += request.sent
        request.sent = True
        request.attempts += 1
        self._write(request.frame)

    def _wire_seconds(self, count: int) -> float:
        return float(10 * count / self.port.baudrate)

    def _waiting(self) -> int:
        try:
            return int(self.port.in_waiting)
        except OSError as error:
            raise _unplugged(error) from None

    def _read(self) -> bytes:
        try:
            data: bytes = self.port.read(1)
            data += self.port.read(waiting) if (waiting := self._waiting()) else b""
        except OSError as error:
            raise _unplugged(error) from None
        self.traffic.received_bytes += len(data)
        return data

    def _write(self, frame: bytes) -> None:
        try:
            self.port.write(frame)
        except serial.SerialTimeoutException:
            raise LinkError("hang", "The target takes no more bytes: its firmware hangs.") from None
        except OSError as error:
            raise _unplugged(error) from None
        self.traffic.sent_bytes += len(frame)

    def _fault(self, body: bytes) -> LinkError:
        address, status = struct.unpack("<2I", body[:8].ljust(8, b"\0"))
        function = self.function_at(address)
        causes = "".join(f", {text}" for mask, text in _FAULTS.items() if status & mask)
        if status & _RISC_V:
            status, causes = status ^ _RISC_V, " in mcause"
        return LinkError(
            "fault",
            f"The target took a hard fault at {address:#010x}{f' in {function}' * bool(function)}"
            f" (status {status:#x}{causes}). Reset it before the next run.",
        )

    def _unanswered(self, heard: bytes, hello: bytes, waited: float, has_ceased: bool) -> LinkError:
        baud = self.port.baudrate
        slow = f"If it takes over {waited:g} s to boot, raise boot_seconds in the board's file."
        if not heard:
            return LinkError(
                "silent",
                f"Nothing answers at {baud} baud. Check that this is the board's port, that the"
                f" HIL firmware is flashed and running, and that --baud matches it. {slow}",
            )
        if hello in heard:
            return LinkError("echo", "The port only echoes what is sent: TX is wired to RX.")
        if sum(byte in b"\t\r\n" or 32 <= byte < 127 for byte in heard) > 0.9 * len(heard):
            return LinkError(
                "stale",
                f"The board prints {heard[:60].decode(errors='replace')!r} but does not answer: it"
                f" runs other firmware. Flash the HIL firmware, with --flash or by hand. {slow}",
            )
        if has_ceased:
            return LinkError(
                "silent",
                f"The board sent some bytes, as a boot loader does, and then nothing. {slow}"
                " Otherwise check that the HIL firmware is flashed, and that --baud matches it.",
            )
        return LinkError(
            "baud",
            f"Only garbage arrives at {baud} baud, so the baud rate is probably wrong. Give --baud"
            " the firmware's rate, and check the clock that it was built for.",
        )


def _refused(body: bytes) -> LinkError:
    if body[:1] == bytes([Refusal.NO_SESSION]):
        return LinkError(
            "reboot",
            "The target rebooted during the run, and lost its state. Check its power supply and"
            " its watchdog.",
        )
    if body[:1] == bytes([Refusal.NO_TIMER]):
        return LinkError("timer", "This firmware's port has no timer, so it cannot free-run.")
    return LinkError("protocol", "The firmware refused a request as malformed. Flash it again.")


def _unplugged(error: OSError) -> LinkError:
    return LinkError(
        "unplugged",
        f"The port went away: the cable was unplugged, or the target stopped ({error}).",
    )
