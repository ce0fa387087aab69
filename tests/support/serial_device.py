"""A board on a real pseudo-terminal: real firmware in a process, behind a wire that misbehaves."""

import os
import random
import select
import subprocess
import threading
import time
from collections import Counter, deque

import pytest

termios = pytest.importorskip("termios", reason="needs pseudo-terminals")
tty = pytest.importorskip("tty")


class Wire:
    """One direction. Each frame is lost, repeated or corrupted with the chance `faults`."""

    def __init__(self, rng, faults, baud, latency):
        self.rng, self.faults, self.latency = rng, faults, latency
        self.byte_seconds = 10 / baud if baud else 0.0
        self.unfinished, self.queue, self.free_at = b"", deque(), 0.0
        self.injected, self.frames = Counter(), 0

    def put(self, data):
        if self.faults:
            *whole, self.unfinished = (self.unfinished + data).split(b"\0")
            data = b"".join(self.spoil(b"\0" + frame + b"\0") for frame in whole if frame)
        self.frames += data.count(0) / 2
        now = time.monotonic()
        for start in range(0, len(data), size := 32 if self.byte_seconds else 1024):
            chunk = data[start : start + size]
            self.free_at = max(self.free_at, now) + len(chunk) * self.byte_seconds
            self.queue.append((self.free_at + self.latency, chunk))

    def spoil(self, frame):
        if self.happens("lost"):
            return b""
        if self.happens("corrupted"):
            place = self.rng.randrange(len(frame))
            flipped = frame[place] ^ 1 << self.rng.randrange(8)
            frame = frame[:place] + bytes([flipped]) + frame[place + 1 :]
        return frame * (1 + self.happens("repeated"))

    def happens(self, fault):
        drawn = self.rng.random() < self.faults
        self.injected[fault] += drawn
        return drawn

    def deliver(self, descriptor, most):
        while self.queue and self.queue[0][0] <= time.monotonic():
            due, chunk = self.queue.popleft()
            try:
                chunk = chunk[os.write(descriptor, chunk[:most]) :]
            except BlockingIOError:
                most = None
            if chunk:
                self.queue.appendleft((due, chunk))
                return


class Device:
    """Opening `port` resets the board, which then ignores the line for `boot_seconds`.

    `mishap` is "reboot", "hang" or "unplug", and strikes after `mishap_after` frames from the host.
    With `baud`, the wire is that slow, and garbles both ways unless the host chose the same rate.
    """

    def __init__(
        self,
        command,
        faults=0.0,
        baud=None,
        latency=0.0,
        one_byte_at_a_time=False,
        boot_seconds=0.0,
        boot_text=b"",
        mishap=None,
        mishap_after=0,
    ):
        self.command, self.baud, self.rng = command, baud, random.Random(0)
        self.up, self.down = (Wire(random.Random(seed), faults, baud, latency) for seed in (1, 2))
        self.most = 1 if one_byte_at_a_time else None
        self.boot_seconds, self.boot_text = boot_seconds, boot_text
        self.mishap, self.mishap_after = mishap, mishap_after
        self.process, self.stopping = None, threading.Event()

    def __enter__(self):
        self.master, slave = os.openpty()
        tty.setraw(slave)
        self.port = os.ttyname(slave)
        os.close(slave)
        os.set_blocking(self.master, False)
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.thread.join()

    def serve(self):
        try:
            while not self.stopping.is_set():
                self.relay()
                if self.mishap and self.up.frames >= self.mishap_after:
                    mishap, self.mishap = self.mishap, None
                    if mishap == "unplug":
                        return
                    if mishap == "hang":
                        self.stopping.wait()
                    self.power_off()
        finally:
            self.power_off()
            os.close(self.master)

    def relay(self):
        watched = [self.master, *([self.process.stdout] if self.process else [])]
        busy = self.up.queue or self.down.queue
        ready = select.select(watched, [], [], 0.0002 if busy else 0.02)[0]
        try:
            data = os.read(self.master, 65536) if self.master in ready else b""
        except OSError:  # Nobody has the port open.
            self.power_off()
            time.sleep(0.005)
            return
        if not self.process:
            self.boot()
            return
        self.up.put(self.garbled(data))
        if self.process.stdout in ready:
            self.down.put(self.garbled(os.read(self.process.stdout.fileno(), 65536)))
        self.up.deliver(self.process.stdin.fileno(), self.most)
        self.down.deliver(self.master, self.most)

    def garbled(self, data):
        if self.baud and termios.tcgetattr(self.master)[4] != getattr(termios, f"B{self.baud}"):
            return bytes(self.rng.choice(b"\x00\x80\x98\xe0\xf8\xfe\x1e\x66") for _ in data)
        return data

    def boot(self):
        time.sleep(self.boot_seconds)
        termios.tcflush(self.master, termios.TCIFLUSH)
        os.write(self.master, self.boot_text)
        self.process = subprocess.Popen(
            self.command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        os.set_blocking(self.process.stdin.fileno(), False)

    def power_off(self):
        if self.process:
            with self.process:
                self.process.kill()
            self.process = None
