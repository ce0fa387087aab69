"""`Identifier`: online identification on its own, from Python and as a C library."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, counted, suggest
from rtobs.base.outputs import OutputFolder
from rtobs.certificates.claim import Claim
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.numba_printer import Buffer, Compiled
from rtobs.codegen.precision import PRECISIONS, PrecisionName
from rtobs.codegen.program import Label, Program
from rtobs.frame.saving import identity_of
from rtobs.frame.status import MEANINGS, Status
from rtobs.identification.law import Law, LawSettings
from rtobs.identification.learner import Learner

_FLAGS = {
    Status.OUT_OF_RANGE: "An argument was NaN, or an argument or a value far outside its range.",
    Status.LARGE_INNOVATION: "A value was taken for an outlier, and not learned from.",
    Status.WEIGHTS_REFUSED: MEANINGS[Status.WEIGHTS_REFUSED],
}


class Identifier:
    """Learns y = f(x) from a stream of samples, with the bits of its C.

    `arguments` and `values` give each name its range. Further keywords are `hidden`, `gain`,
    `rate`, `radius`, `replay`, `replay_gain` and `seed`.
    `status` holds the flags of the latest call.
    """

    def __init__(
        self,
        arguments: Mapping[str, tuple[float, float]],
        values: Mapping[str, tuple[float, float]],
        name: str = "identifier",
        precision: PrecisionName = "float32",
        **settings: Any,
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision: unknown. {suggest(precision, PRECISIONS)}")
        if not (isinstance(arguments, Mapping) and isinstance(values, Mapping)):
            raise InputError('Give arguments and values by name, such as {"depth": (0, 0.01)}.')
        self.law = Law.drawn(LawSettings.parse(settings), [*arguments.values()], [*values.values()])
        self.program = Program(name, PRECISIONS[precision])
        self.program.labels = {"x": [*map(Label, arguments)], "y": [*map(Label, values)]}
        _record(self.program, self.law)
        self._compiled = Compiled(self.program)
        self.state, self.status = self._compiled.new_state(), 0
        self._x, self._y, self._fitted = (
            np.zeros(len(names), self._compiled.real) for names in (arguments, values, values)
        )
        self._call("init")

    @property
    def claim(self) -> Claim:
        """What is guaranteed of the weights and of the error."""
        return self.law.claim(self.program.precision, self.program.labels["y"])

    @property
    def innovation(self) -> Buffer:
        """The latest sample less its prediction; 0 where it was missing."""
        return self.state["innovation"].copy()

    def step(self, x: ArrayLike, y: ArrayLike) -> Buffer:
        """Learn from one sample, in which NaN is a missing value; return the new values at x."""
        try:
            if (len(x), len(y)) != (len(self._x), len(self._y)):  # type: ignore[arg-type]
                raise ValueError
            self._x[...], self._y[...] = x, y
        except (TypeError, ValueError):
            raise InputError(
                f"Give {counted(len(self._x), 'argument')} and {counted(len(self._y), 'value')}."
            ) from None
        self.status = self._step()
        return self._fitted.copy()

    def run(self, x: ArrayLike, y: ArrayLike) -> Buffer:
        """`step` through the rows of x and y."""
        return self._call("step", x, y)[0]

    def evaluate(self, x: ArrayLike) -> Buffer:
        """The learned function at a point, or at each row of points."""
        return self._call("evaluate", x)[0]

    def slopes(self, x: ArrayLike) -> Buffer:
        """Its Jacobian: a row per value, and a column per argument."""
        (flat,) = self._call("slopes", x)
        return flat.reshape(*flat.shape[:-1], len(self._y), len(self._x))

    def freeze(self) -> None:
        self._call("freeze")

    def resume(self) -> None:
        self._call("resume")

    def reset(self) -> None:
        """Forget all that was learned."""
        self._call("reset")

    def save(self) -> Buffer:
        """The same numbers as the C function writes."""
        return self._call("save")[0]

    def restore(self, saved: ArrayLike) -> None:
        self._call("restore", saved)
        if self.status:
            raise InputError(MEANINGS[Status.WEIGHTS_REFUSED])

    def write_c(self, folder: str | Path) -> list[Path]:
        """Write NAME.c and NAME.h."""
        return OutputFolder(Path(folder)).write(print_c(self.program).files)

    @cached_property
    def _step(self) -> Callable[[], int]:
        return self._compiled.bind("step", self.state, self._x, self._y, self._fitted)

    def _call(self, name: str, *inputs: ArrayLike) -> list[Buffer]:
        """Once, or once per row."""
        try:
            arrays = [np.atleast_2d(given) for given in inputs]
            rows = len(arrays[0]) if arrays else 1
            status, outputs = self._compiled.run(name, self.state, rows, *arrays)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        self.status = int(np.bitwise_or.reduce(status))
        return outputs if inputs and np.ndim(inputs[0]) > 1 else [part[0] for part in outputs]


def _record(program: Program, law: Law) -> None:
    name, x, y = program.name, len(law.arguments), len(law.values)
    program.doc = f"""Learns y = f(x) online, in {program.precision.name}.

    {name}_state s;
    {name}_init(&s);
    for (;;) {{
        status = {name}_step(&s, x, y, fitted);
        {name}_evaluate(&s, other_x, other_y);  // wherever f is needed
    }}"""
    program.flags = {int(flag): Label(str(flag.name), text) for flag, text in _FLAGS.items()}
    doc = "The last sample less its prediction; 0 if it was missing."
    learner, innovation = Learner(program, law), program.state("innovation", y, doc=doc, labels="y")

    def init() -> None:
        learner.init()
        innovation.write(0.0)

    def step(x: Array, y: Array, fitted: Array) -> None:
        learner.rehearse()
        before, after = learner.update(x.read(), y.read())
        innovation.write([ops.select(abs(e) < np.inf, e, 0.0) for e in y.read() - before])
        fitted.write(after)

    def evaluate(x: Array, y: Array) -> None:
        y.write(learner.evaluate(x.read()))

    def slopes(x: Array, slopes: Array) -> None:
        slopes.write(learner.slopes(x.read()).ravel())

    program.function("init", init, doc="Start with nothing learned.", returns_status=False)
    doc = "Learn from y at x, and write the new values there. NaN in y is a missing value."
    program.function("step", step, {"x": x, "y": y}, {"fitted": y}, doc=doc)
    program.function("evaluate", evaluate, {"x": x}, {"y": y}, doc="The learned function at x.")
    doc = "Its derivatives at x: a row for each value, with an entry for each argument."
    program.function("slopes", slopes, {"x": x}, {"slopes": x * y}, doc=doc)
    names = [[label.name for label in labels] for labels in program.labels.values()]
    learner.record_controls(identity_of(name, names, law.arguments, law.values, law.hidden))
