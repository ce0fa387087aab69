"""A filter that writes down what a smoother needs of each step."""

import math
from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, Value
from rtobs.codegen.matrices import Matrix, Pattern
from rtobs.estimators.kalman.ekf import Track
from rtobs.estimators.kalman.gaussian import Factors, Gaussian
from rtobs.estimators.kalman.stages import Stages
from rtobs.model.model import Model

BLANK, FOLLOWING, FIRST = range(3)
"""An entry's `kind`: no step was completed, an ordinary one was, or the first since a start."""
KIND = 0  # Its place in an entry.


class JournalLayout:
    """Of one step's entry. `columns` and `diagonal` are U' and D of the covariance of `x`.

    Each of the `count` `samples` has its row, its gain, its innovation over that innovation's
    variance, and 1 over the variance. `jump` is what moved the estimate other than those.
    `transposed` is A', for the Jacobian A of the step that follows.
    """

    def __init__(self, model: Model) -> None:
        n, size = model.state_space.error_size, model.state_space.size
        most = len(model.measures) + sum(bool(s.bounds) for s in model.spec.states.values())
        self.shapes: dict[str, tuple[int, ...]] = {
            "kind": (),
            "count": (),
            "x": (size,),
            "jump": (n,),
            "diagonal": (n,),
            "columns": (n, n),
            "transposed": (n, n),
            "samples": (most, 2 * n + 2),
        }
        self.size = sum(map(math.prod, self.shapes.values()))

    def parts(self, entry: Array) -> dict[str, Array]:
        starts = np.cumsum([0, *map(math.prod, self.shapes.values())]).tolist()
        places = zip(self.shapes.items(), starts, strict=False)
        return {name: entry.part(start, *shape) for (name, shape), start in places}


class Journal(Track):
    """`predict` completes a step's entry. It holds the samples as they were used, so gates, Huber's
    loss and bounds need no second thought. The covariance must be factored."""

    def __init__(self, stages: Stages, name: str, doc: str) -> None:
        super().__init__(stages, name, doc)
        self.layout, state = JournalLayout(stages.model), stages.program.state
        self._entry = state("entry", self.layout.size)
        self._parts = self.layout.parts(self._entry)
        self._samples = state("entry_samples", *self.layout.shapes["samples"])
        self._count, self._kind = state("entry_count", kind=INT), state("entry_kind")
        self._ahead = state("entry_prediction", len(self.point))
        self._explained = state("entry_correction", stages.structure.size)
        self.belief = _Journalled(self.belief, self)

    def reset(self, x0: Exprs) -> None:
        super().reset(x0)
        self._open(FIRST)

    def predict(self, driven: Exprs, scales: Exprs) -> None:
        program, parts, x = self.stages.program, self._parts, self.store.read()
        moved = self.stages.model.state_space.difference(x, self._ahead.read())
        parts["kind"].set(self._kind.get())
        parts["count"].set(ops.cast(self._count.get(), x[0].type))
        parts["x"].write(x)
        parts["jump"].write(moved - self._explained.read())
        parts["diagonal"].write(self.belief.diagonal.read())
        for j in self.stages.structure.each(len(moved)):
            parts["columns"].at(j).write(self.belief.upper.column(j))
        with program.loop(self._samples.size) as k:
            parts["samples"].part(k).set(self._samples.part(k).get())
        super().predict(driven, scales)
        self._open(FOLLOWING)

    def hand_over(self, entry: Array) -> None:
        """Copy out the latest entry, which is `BLANK` from then on."""
        with self.stages.program.loop(self.layout.size) as k:
            entry[k] = self._entry[k]
        self._parts["kind"].set(BLANK)

    def note_sample(self, belief: Gaussian, row: Exprs, innovation: Expr, variance: Value) -> None:
        program, structure = self.stages.program, self.stages.structure
        shared = program.local("shared", structure.size, initial=0.0)
        total = program.local("total", initial=variance)
        for j in structure.each(structure.size):
            column = belief.upper.column(j)
            loading = ops.dot(column, row)
            shared.write(shared.read() + column * (belief.diagonal[j] * loading))
            total.set(total.get() + belief.diagonal[j] * loading * loading)
        weight = 1 / total.get()
        gain = shared.read() * weight
        self._samples.at(self._count.get()).write([*row, *gain, innovation * weight, weight])
        self._count.set(self._count.get() + 1)
        self._explained.write(self._explained.read() + gain * innovation)

    def note_step(self, push: Callable[[Matrix, int], None]) -> None:
        structure, n = self.stages.structure, self.stages.structure.size
        pushed = structure.matrix("jacobian", n)
        for j, unit in enumerate(np.eye(n)):
            pushed.set_column(j, unit)
        push(pushed, n)
        for j in structure.each(n):
            self._parts["transposed"].at(j).write(pushed.column(j))

    def _open(self, kind: int) -> None:
        self._kind.set(kind)
        self._count.set(0)
        self._ahead.write(self.store.read())
        self._explained.write(0.0)


class _Journalled(Gaussian):
    def __init__(self, source: Gaussian, journal: Journal) -> None:
        super().__init__(source.structure, source.shift, source.factored)
        self._source, self._journal = source, journal

    def draft(self) -> Gaussian:
        return _Journalled(self._source.draft(), self._journal)

    def observe(self, row: Exprs, innovation: Expr, variance: Value) -> None:
        self._journal.note_sample(self, row, innovation, variance)
        super().observe(row, innovation, variance)

    def propagate(
        self,
        push: Callable[[Matrix, int], None],
        reach: Pattern,
        noise: Factors,
        smoother: Matrix | None = None,
    ) -> None:
        self._journal.note_step(push)
        super().propagate(push, reach, noise, smoother)
