"""Calls of a program's functions, and what came of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rtobs.codegen.numba_printer import Buffer
from rtobs.codegen.program import Program


@dataclass(frozen=True)
class Calls:
    """Row after row, call these functions in turn.

    `inputs` gives each function its input arguments in order, as arrays with a row per call.
    """

    inputs: Mapping[str, Sequence[ArrayLike]]
    label: str = "replay"
    rows: int | None = None
    """Needed only if no function has an input."""

    @classmethod
    def once(cls, function: str, *inputs: ArrayLike, label: str = "setup") -> "Calls":
        return cls({function: [np.asarray(given)[None] for given in inputs]}, label, 1)

    @classmethod
    def of(
        cls,
        program: Program,
        functions: Sequence[str],
        signals: Mapping[str, Buffer],
        label: str = "replay",
    ) -> "Calls":
        """`signals` has the rows of each input argument, by the argument's name."""
        inputs = {
            name: [signals[m.name] for m in program.functions[name].arguments if m.role == "input"]
            for name in functions
        }
        return cls(inputs, label, len(next(iter(signals.values()))))


@dataclass(frozen=True)
class Mismatch:
    label: str
    row: int
    function: str
    place: str
    target: str
    python: str

    def __str__(self) -> str:
        return (
            f"{self.label} row {self.row}, {self.place} of {self.function}: the target gave"
            f" {self.target} and Python {self.python}"
        )


@dataclass
class Trace:
    """What the target did with one `Calls`. Arrays have a row per row that finished."""

    label: str
    functions: list[str]
    inputs: Buffer
    outputs: dict[str, list[Buffer]]
    status: Buffer
    """A column per function, like `ticks`."""
    ticks: Buffer
    differs: Buffer
    """For each row, whether any bit of an output or a status differs from Python's."""
    first_mismatch: Mismatch | None
    modelled: Buffer | None = None
    """From the built-in emulator: rows by functions by the fields of a `Cost`."""

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class FreeRun:
    """Times are in ticks of the target's clock, from the moment that a step was due."""

    steps: int
    period: int
    missed: int
    earliest_start: int
    latest_start: int
    latest_end: int
    matches: bool
