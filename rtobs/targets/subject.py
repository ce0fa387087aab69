"""`Subject`: anything that has a program, as `generate` and `hil` see it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rtobs.base.errors import InputError
from rtobs.codegen.numba_printer import Buffer
from rtobs.designs.advice import savings
from rtobs.designs.design import Design
from rtobs.hil.calls import Calls
from rtobs.hil.run import BoardRun
from rtobs.hil.target import Target
from rtobs.model.budget import Budget
from rtobs.report.page import Check, Section

if TYPE_CHECKING:
    from rtobs.keep_close.result import CertifiedController

REPLAY = "replay"
Signals = Mapping[str, Buffer]
"""An array with a row per step for each input argument, by the argument's name."""


@dataclass(frozen=True)
class Findings:
    """What a subject adds to the report."""

    checks: Sequence[Check] = ()
    sections: Sequence[Section] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)


class Subject(ABC):
    design: "Design | CertifiedController"
    name: str
    title: str
    dt: float
    budget: Budget
    sequences: Sequence[Sequence[str]] = (("step",),)
    """Ways to make one step, each a list of functions. The first is replayed in full."""

    @abstractmethod
    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        """From the log or, if that is None, from `rows` to `most_rows` simulated steps in all."""

    def setup(self) -> list[Calls]:
        """The calls that begin each episode."""
        return [Calls.once("init")]

    def changes(self) -> list[Calls]:
        """Calls that alter a running program, and after each of which it is replayed further."""
        return []

    def begin(self, target: Target) -> None:
        for calls in self.setup():
            target.run(calls)

    def close_loop(self, target: Target, rows: int) -> list[Signals]:
        """Run a simulated plant around the target, and return what the target was given."""
        raise InputError(f"--mode closed-loop: {self.title} has no plant to close the loop with.")

    def savings(self, of_time: bool) -> list[str]:
        """Changes to the design that would save time, or else memory."""
        if isinstance(self.design, Design):
            return savings(self.design, of_time)
        return ["use a smaller network"]

    def findings(self, run: BoardRun) -> Findings:
        """`run.outputs(function, REPLAY)` has the episodes end to end, as far as the run got."""
        return Findings()


def rows_of(signals: Signals) -> int:
    return len(next(iter(signals.values())))


def first_rows(signals: Signals, rows: int) -> Signals:
    return {name: values[:rows] for name, values in signals.items()}
