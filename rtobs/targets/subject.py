"""`Subject`: anything that has a program, as `generate` and `hil` see it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from rtobs.certificates.claim import Claim
from rtobs.codegen.errors import InputError
from rtobs.codegen.numba_printer import Buffer
from rtobs.codegen.program import Program
from rtobs.codegen.records import located, read_text
from rtobs.hil.budget import Budget
from rtobs.hil.calls import Calls
from rtobs.hil.run import Run
from rtobs.hil.target import Target
from rtobs.report.page import Check, Section

REPLAY = "replay"
Signals = Mapping[str, Buffer]
"""An array with a row per step for each input argument, by the argument's name."""

# By a stored file's "format": a function from that file's path, or its loaded record, to a subject.
FORMATS = {
    "rtobs-design": "rtobs.targets.estimator_subject.subject_of_design",
    "rtobs-keep-close": "rtobs.targets.controller_subject.ControllerSubject",
}
_LARGEST_FILE = 64 * 2**20


@dataclass(frozen=True)
class Findings:
    """What a subject adds to the report."""

    checks: Sequence[Check] = ()
    sections: Sequence[Section] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)


class Subject(ABC):
    name: str
    title: str
    dt: float
    budget: Budget
    sequences: Sequence[Sequence[str]] = (("step",),)
    """Ways to make one step, each a list of functions. The first is replayed in full."""

    @abstractmethod
    def verify(self) -> Claim | None:
        """Recheck the certificate, or raise `CheckFailed`."""

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        """From the log or, if that is None, from `rows` to `most_rows` simulated steps in all."""

    def setup(self) -> list[Calls]:
        """The calls that begin each episode."""
        return [Calls.once("init")]

    def close_loop(self, target: Target, rows: int) -> list[Signals]:
        """Run a simulated plant around the target, and return what the target was given."""
        raise InputError(f"--mode closed-loop: {self.title} has no plant to close the loop with.")

    def findings(self, run: Run) -> Findings:
        """`run.outputs(function, REPLAY)` has the episodes end to end, as far as the run got."""
        return Findings()


def subject_of(source: Any) -> Subject:
    """From a stored file's path, or from what loading it gives, such as a `Design`."""
    if isinstance(source, Subject):
        return source
    stored = _format(Path(source)) if isinstance(source, str | Path) else source.format
    module, _, function = FORMATS.get(stored, FORMATS["rtobs-design"]).rpartition(".")
    subject: Subject = getattr(import_module(module), function)(source)
    return subject


def calls_of(program: Program, functions: Sequence[str], signals: Signals, label: str) -> Calls:
    inputs = {
        name: [signals[m.name] for m in program.functions[name].arguments if m.role == "input"]
        for name in functions
    }
    return Calls(inputs, label, rows_of(signals))


def rows_of(signals: Signals) -> int:
    return len(next(iter(signals.values())))


def first_rows(signals: Signals, rows: int) -> Signals:
    return {name: values[:rows] for name, values in signals.items()}


def _format(path: Path) -> str:
    with located(path):
        try:
            return str(json.loads(read_text(path, _LARGEST_FILE))["format"])
        except (ValueError, RecursionError, LookupError, TypeError):
            return ""  # The loader of designs says what is wrong.
