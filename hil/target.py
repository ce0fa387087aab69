"""`Target`: a program running on a board, with every answer checked against Python's."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, suggest
from rtobs.codegen.fixed.real_units import decoded, encoded
from rtobs.codegen.numba_printer import Buffer
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls, FreeRun, Mismatch, Trace
from rtobs.hil.link import Link
from rtobs.hil.messages import FREE_RUN_REQUEST, FREE_RUN_SUMMARY, Kind, LinkError, RequestShape
from rtobs.hil.reference import Gaps, PythonTwin, different_bits, split
from rtobs.hil.signature import Signature, signatures

# Batches grow while the target answers sooner than this, so that silence soon means a hang.
_BATCH_SECONDS = 0.25
_UNKNOWN = 0xFFFF_FFFF


class Target:
    def __init__(self, build: Build, link: Link) -> None:
        self.build, self.link, self.program = build, link, build.program
        self.greeting = link.greet(build.board.boot_seconds)
        if self.greeting.fingerprint != build.library.fingerprint:
            raise LinkError(
                "stale",
                f"Stale firmware: the target holds {self.greeting.fingerprint:016x}, and this"
                f" design is {build.library.fingerprint:016x}. Flash it again, with --flash or by"
                " hand.",
            )
        self.traces: list[Trace] = []
        self.gaps = Gaps()
        self.free_runs: list[FreeRun] = []
        self._stack_before_interrupts: int | None = None
        self._rows: Counter[object] = Counter()
        self._signatures, self._reference = signatures(self.program), PythonTwin(self.program)

    def call(self, function: str, *inputs: ArrayLike, label: str = "setup") -> list[Buffer]:
        """Run one function once, and return its outputs."""
        trace = self.run(Calls.once(function, *inputs, label=label))
        return [output[0] for output in trace.outputs[function]]

    def run(self, calls: Calls, advance: Callable[[float], None] = lambda _: None) -> Trace:
        """If the link fails, the rows that had finished are still added to `traces`."""
        batch, inputs = self._pack(calls)
        sizes: deque[int] = deque()
        parts = []
        try:
            for reply in self.link.exchange(Kind.RUN, self._requests(batch, inputs, sizes)):
                parts.append(batch.parse(reply, sizes[0]))
                advance(sizes.popleft())
        finally:
            if parts:
                outputs, status, ticks = map(np.concatenate, zip(*parts, strict=True))
                done = inputs[: len(outputs)]
                self.traces.append(self._check(calls.label, batch, done, outputs, status, ticks))
        return self.traces[-1]

    def free_run(self, calls: Calls, period: int, steps: int, seconds: float) -> FreeRun:
        """Let a timer interrupt run `steps` rows, going round as many as one frame holds."""
        batch, inputs = self._pack(calls)
        self._stack_before_interrupts = self.stack_bytes()
        inputs = inputs[: batch.rows_in(self.greeting.frame_bytes)]
        request = FREE_RUN_REQUEST.pack(period, steps) + batch.request(inputs)
        reply = self.link.ask(Kind.FREE_RUN, request, seconds)
        outputs, status, _ = batch.parse(reply[FREE_RUN_SUMMARY.size :], 1)
        expected, flags = self._reference.run(
            batch.functions, inputs[np.arange(steps) % len(inputs)]
        )
        same = not self._wrong(batch, (outputs, status), (expected[-1:], flags[-1:])).any()
        period, missed, earliest, latest, end = FREE_RUN_SUMMARY.unpack_from(reply)
        self.free_runs.append(FreeRun(steps, period, missed, earliest, latest, end, bool(same)))
        return self.free_runs[-1]

    def stack_bytes(self) -> int | None:
        """The deepest that any call has written below its caller; None if the port cannot tell."""
        if self.free_runs:
            return self._stack_before_interrupts
        used = int.from_bytes(self.link.ask(Kind.STACK), "little")
        return None if used == _UNKNOWN else used

    def _requests(self, batch: RequestShape, inputs: Buffer, sizes: deque[int]) -> Iterator[bytes]:
        most, size, done = batch.rows_in(self.greeting.frame_bytes), 2, 0
        while done < len(inputs):
            rows, damaged = inputs[done : done + min(size, most)], self.link.traffic.damaged
            sizes.append(len(rows))
            done += len(rows)
            yield batch.request(rows)
            # A noisy line lets short frames through more often.
            if self.link.thinking > 2 * _BATCH_SECONDS or self.link.traffic.damaged > damaged:
                size = max(1, len(rows) // 2)
            else:
                room = _BATCH_SECONDS / max(self.link.thinking, 1e-3)
                size = int(len(rows) * np.clip(room, 1, 2 if damaged else 8))

    def _pack(self, calls: Calls) -> tuple[RequestShape, Buffer]:
        real, columns, rows = self.program.precision.dtype, [], calls.rows
        for name, arguments in calls.inputs.items():
            if name not in self._signatures:
                raise InputError(
                    f"There is no function {name!r}. {suggest(name, self._signatures)}"
                )
            keys = chain(self._keys(name, "input"), repeat(""))
            arrays = [encoded(self.program, *pair) for pair in zip(keys, arguments, strict=False)]
            rows = len(arrays[0]) if rows is None and arrays else rows
            shapes = [(rows, size) for size in self._signatures[name].inputs]
            if (given := [array.shape for array in arrays]) != shapes:
                raise InputError(f"{name} takes inputs of the shapes {shapes}, not {given}.")
            columns += arrays
        if not rows or not calls.inputs:
            raise InputError("There are no rows to run.")
        batch = RequestShape([self._signatures[name] for name in calls.inputs], real)
        return batch, np.hstack([np.zeros((rows, 0), real), *columns])

    def _check(
        self,
        label: str,
        batch: RequestShape,
        inputs: Buffer,
        outputs: Buffer,
        status: Buffer,
        ticks: Buffer,
    ) -> Trace:
        expected, flags = self._reference.run(batch.functions, inputs)
        wrong = self._wrong(batch, (outputs, status), (expected, flags))
        first, series = None, (label, *batch.functions)
        if wrong.any():
            row, column = map(int, np.argwhere(wrong)[0])
            found, wanted = (
                [*a[row], *b[row]][column] for a, b in ((outputs, status), (expected, flags))
            )
            places = [place for function in batch.functions for place in self._places(function)]
            places += [(function.name, "the status") for function in batch.functions]
            row += self._rows[series]
            first = Mismatch(label, row, *places[column], _with_bits(found), _with_bits(wanted))
        self._rows[series] += len(inputs)
        by_function = split(outputs, [function.output_count for function in batch.functions])
        named = {
            function.name: [
                decoded(self.program, *pair)
                for pair in zip(
                    self._keys(function.name, "output"),
                    split(values, function.outputs),
                    strict=True,
                )
            ]
            for function, values in zip(batch.functions, by_function, strict=True)
        }
        return Trace(label, list(named), inputs, named, status, ticks, wrong.max(axis=1), first)

    def _wrong(
        self, batch: RequestShape, found: Sequence[Buffer], wanted: Sequence[Buffer]
    ) -> Buffer:
        """For each row, which outputs and then which statuses fail the comparison."""
        other_flags = found[1] != wanted[1]
        if not self.build.tolerance:
            return np.hstack([different_bits(found[0], wanted[0]), other_flags])
        self.gaps.other_flags += int(other_flags.any(axis=1).sum())
        gaps = self.gaps.measure(batch.functions, found[0], wanted[0])
        return np.hstack([~(gaps <= self.build.tolerance), np.zeros_like(other_flags)])

    def _keys(self, function: str, role: str) -> list[str]:
        return [m.key for m in self.program.functions[function].arguments if m.role == role]

    def _places(self, function: Signature) -> Iterator[tuple[str, str]]:
        for memory in self.program.functions[function.name].arguments:
            labels = self.program.labels[memory.labels] if memory.labels else []
            for index in range(memory.size if memory.role == "output" else 0):
                yield function.name, f"{memory.name}[{labels[index].name if labels else index}]"


def _with_bits(value: np.generic) -> str:
    return f"{value} ({int(value.view(f'u{value.itemsize}')):#x})"
