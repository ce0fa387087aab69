"""The backward pass of a smoother, over the entries of a filter's journal.

It gives Rauch, Tung and Striebel's result in the form of Bryson, Frazier and Bierman. That inverts
no covariance, so states without noise do it no harm. With `pull` and `weight` for all that later
samples say of a step, its estimate moves by P pull, and its covariance falls by P weight P.
"""

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.estimators.kalman.journal import BLANK, FOLLOWING, Layout
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

# Of a variance. What subtraction leaves below this is noise, and must not pass for certainty.
_ROUNDING = 1e-14


class Hindsight:
    """`back(entry) -> x` and `back_with_std(entry) -> x, std` run from the last step to the first.

    They begin from a state of zeros, and leave their outputs alone on a blank entry.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.layout, self.n = model, Layout(model), model.state_space.error_size
        self.program = program = Program("hindsight", FLOAT64)
        self._pull, self._offset = program.state("pull", self.n), program.state("offset", self.n)
        self._weight = program.state("weight", self.n, self.n)
        entry, x = {"entry": self.layout.size}, {"x": model.state_space.size}
        program.function("back", self._back, entry, x)
        program.function("back_with_std", self._back, entry, x | {"std": self.n})

    def _back(self, entry: Array, x: Array, std: Array | None = None) -> None:
        program, parts, space = self.program, self.layout.parts(entry), self.model.state_space
        with program.when(parts["kind"].get() > BLANK):
            self._pull.write(self._combined(self._pull, parts["jacobian"]))
            change = self._covariance_times(parts, self._pull.read()) + self._offset.read()
            x.write(space.canonical(space.retract(parts["x"].read(), change)))
            if std is not None:
                self._carry_weight(parts["jacobian"])
                self._write_std(parts, std)
            samples, count = parts["samples"], program.as_index(parts["count"].get())
            with program.loop(len(samples), reverse=True) as k, program.when(k < count):
                self._add_sample(samples.at(k).read(), std is not None)
            # A state that waited for its first sample was as far off on every earlier step.
            for i in map(space.errors.index, direct_sensors(self.model)):
                self._offset[i] = self._offset[i] + parts["jump"][i]
        # Nothing reaches back across a start, or a step that the filter lost.
        with program.when(~ops.equal(parts["kind"].get(), FOLLOWING)):
            self._pull.write(0.0)
            self._offset.write(0.0)
            with program.loop(self.n) as i:
                self._weight.at(i).write(0.0)

    def _combined(self, shares: Array, rows: Array) -> Exprs:
        """`shares @ rows`, as a loop."""
        total = self.program.local("total", self.n, initial=0.0)
        with self.program.loop(self.n) as i:
            total.write(total.read() + shares[i] * rows.at(i).read())
        return total.read()

    def _covariance_times(self, parts: dict[str, Array], vector: Exprs) -> Exprs:
        shares = self.program.local("shares", self.n)
        with self.program.loop(self.n) as j:
            shares[j] = parts["diagonal"][j] * ops.dot(parts["columns"].at(j).read(), vector)
        return self._combined(shares, parts["columns"])

    def _carry_weight(self, jacobian: Array) -> None:
        """Become A' weight A."""
        half = self.program.local("half", self.n, self.n)
        for source, target in ((self._weight, half), (half, self._weight)):
            with self.program.loop(self.n) as j:
                for i, value in enumerate(self._combined(source.at(j), jacobian)):
                    target[i, j] = value

    def _write_std(self, parts: dict[str, Array], std: Array) -> None:
        program, columns = self.program, parts["columns"]
        shares, row = program.local("shares", self.n), program.local("row", self.n)
        with program.loop(self.n) as i:
            shares.write([parts["diagonal"][j] * columns[j, i] for j in range(self.n)])
            row.write(self._combined(shares, columns))
            learned = ops.dot(self._combined(row, self._weight), row.read())
            std[i] = ops.sqrt(ops.maximum(row[i] - learned, _ROUNDING * row[i]))

    def _add_sample(self, sample: Exprs, with_weight: bool) -> None:
        program, n, weight = self.program, self.n, self._weight
        row, gain, (surprise, inverse) = np.split(sample, [n, 2 * n])
        pull = self._pull.read()
        self._pull.write(pull + row * (surprise - ops.dot(gain, pull)))
        if not with_weight:
            return
        # One side and then the other, as in Joseph's form, so that rounding is not amplified.
        with program.loop(n) as i:
            own = weight.at(i).read()
            weight.at(i).write(own - row * ops.dot(own, gain))
        rest = row * inverse - self._combined(program.local("gain", n, initial=gain), weight)
        slopes = program.local("slopes", n, initial=row)
        with program.loop(n) as i:
            weight.at(i).write(weight.at(i).read() + slopes[i] * rest)
