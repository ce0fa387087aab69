"""Sensors that take turns, one entry in each step, so that no step pays for them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr
from rtobs.codegen.program import Program
from rtobs.model.model import Model


class Turns:
    """A round has a step for each, and a spare one for the filter's own work."""

    def __init__(self, program: Program, model: Model) -> None:
        self.program, self.sensors = program, model.taking_turns
        self.round, self._predicts_first = len(self.sensors) + 1, model.inputs_act_before
        doc = f"Which of the sensors that take turns is next; {len(self.sensors)} for none."
        self._turn = program.state("sensor_turn", int(bool(self.sensors)), kind=INT, doc=doc)
        doc = "The sensor that last had one."
        self.last = program.state("last_turn", len(self._turn), kind=INT, doc=doc)
        self.are_all = 0 < len(self.sensors) == len(model.measures)
        self._is_skipped = False

    def reset(self) -> None:
        self._turn.write(0)
        self.last.write(self.sensors[:1])

    def end_round(self) -> None:
        self._turn.write(len(self.sensors))

    def pass_on(self) -> None:
        """Begin a `predict`."""
        for turn in self._turn.read():
            self.program.note("Pass the turn to the next sensor.")
            self._turn[0] = ops.select(turn < len(self.sensors), turn + 1, 0)

    def is_spare(self) -> Expr:
        """In `predict`, whether the `correct` of its step has no sensor's turn."""
        return ops.equal(self._turn[0], len(self.sensors) * self._predicts_first)

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """In what is recorded meanwhile, no sensor has its turn."""
        self._is_skipped = True
        yield
        self._is_skipped = False

    def present(self) -> Iterator[int]:
        """Record the caller's loop body for each sensor, to run only on its turn."""
        for turn in () if self._is_skipped else self._turn.read():
            self.program.note("Of the sensors that take turns, use the one whose turn it is.")
            with self.program.when(turn < len(self.sensors)):
                for k in cases(self.program, turn, len(self.sensors)):
                    self.last[0] = self.sensors[k]
                    yield self.sensors[k]


def cases(program: Program, index: Expr, stop: int, start: int = 0) -> Iterator[int]:
    """Record the caller's loop body for each value of the index, to run only for that one.

    It is chosen by halves, so that a bound over all paths counts only one body.
    """
    if stop - start == 1:
        yield start
        return
    middle = (start + stop) // 2
    with program.when(index < middle):
        yield from cases(program, index, middle, start)
    with program.otherwise():
        yield from cases(program, index, stop, middle)
