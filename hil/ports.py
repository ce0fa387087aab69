"""Serial ports: a real one, and pyserial ports whose far end is an emulator or a process."""

import errno
import queue
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import serial
from serial.tools.list_ports import comports

from rtobs.base.errors import InputError

POLL_SECONDS = 0.01
_WRITE_SECONDS = 5.0


def open_port(name: str, baud: int) -> serial.SerialBase:
    """A device such as /dev/ttyACM0 or COM3, or one of pyserial's URLs."""
    try:
        port = serial.serial_for_url(name, baud, timeout=POLL_SECONDS, exclusive=True)
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None)
        # Windows reports a port in use as "access denied", with no error number.
        if code in (errno.EBUSY, errno.EAGAIN) or "PermissionError" in str(error):
            advice = "is busy. Close the serial monitor or other program that holds it."
        elif code == errno.EACCES:
            advice = "may not be opened by this user. On Linux, join the group dialout."
        else:
            present = ", ".join(sorted(found.device for found in comports())) or "none"
            advice = f"cannot be opened ({error}). Is it plugged in? Serial ports here: {present}."
        raise InputError(f"{name}: {advice}") from None
    with suppress(NotImplementedError):  # RFC 2217 ports have no such limit.
        port.write_timeout = _WRITE_SECONDS
    return port


class VirtualPort(serial.SerialBase):  # type: ignore[misc]
    """It needs no pseudo-terminal, so it works on every system."""

    def __init__(self) -> None:
        super().__init__(baudrate=10**9, timeout=POLL_SECONDS)
        self.received = bytearray()

    def fill(self) -> None:
        """Add to `received` what the far end has sent, waiting briefly if need be."""
        raise NotImplementedError

    @property
    def in_waiting(self) -> int:
        return len(self.received)

    def read(self, size: int = 1) -> bytes:
        if not self.received:
            self.fill()
        data = bytes(self.received[:size])
        del self.received[:size]
        return data


class ProcessPort(VirtualPort):
    """A program that serves on its standard input and output."""

    def __init__(self, executable: Path) -> None:
        super().__init__()
        self._process = subprocess.Popen(
            [executable], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._collect, daemon=True)
        self._reader.start()

    def write(self, data: bytes) -> int:
        assert self._process.stdin
        return self._process.stdin.write(data)

    def fill(self) -> None:
        try:
            self.received += self._chunks.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if (status := self._process.poll()) is not None:
                raise serial.SerialException(f"the program ended with status {status}") from None

    def close(self) -> None:
        with self._process:
            self._process.kill()
            self._reader.join()

    def _collect(self) -> None:
        assert self._process.stdout
        while chunk := self._process.stdout.read(65536):
            self._chunks.put(chunk)
