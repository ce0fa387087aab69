"""The backward pass of a smoother, over the entries of a filter's journal.

It gives Rauch, Tung and Striebel's result in the form of Bryson, Frazier and Bierman. That inverts
no covariance, so states without noise do it no harm. With `pull` and `root` for all that later
samples say of a step, its estimate moves by P pull, and its covariance falls by P root root' P.
Keeping a root, as Gibbs does, saves the digits that a vague start would cost.
"""

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.estimators.kalman.journal import BLANK, FOLLOWING, JournalLayout
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

# Of a variance. What subtraction leaves below this is noise, and must not pass for certainty.
_ROUNDING = 1e-14
_NOTHING = 1e-140  # Its square is still a normal number.


class Hindsight:
    """`back(entry) -> x` and `back_with_std(entry) -> x, std` run from the last step to the first.

    They begin from a state of zeros, and leave their outputs alone on a blank entry.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.layout, self.n = model, JournalLayout(model), model.state_space.error_size
        self.program = program = Program("hindsight", FLOAT64)
        self._pull, self._offset = program.state("pull", self.n), program.state("offset", self.n)
        self._root = program.state("root", self.n, self.n + self.layout.shapes["samples"][0])
        entry, x = {"entry": self.layout.size}, {"x": model.state_space.size}
        program.function("back", self._back, entry, x)
        program.function("back_with_std", self._back, entry, x | {"std": self.n})

    def _back(self, entry: Array, x: Array, std: Array | None = None) -> None:
        program, parts, space = self.program, self.layout.parts(entry), self.model.state_space
        with program.when(parts["kind"].get() > BLANK):
            later, transposed = self._pull.read(), parts["transposed"]
            with program.loop(self.n) as i:
                self._pull[i] = ops.dot(transposed.at(i).read(), later)
            change = self._covariance_times(parts, self._pull.read()) + self._offset.read()
            x.write(space.canonical(space.retract(parts["x"].read(), change)))
            if std is not None:
                self._write_std(parts, self._carry_root(transposed), std)
            samples, count = parts["samples"], program.as_index(parts["count"].get())
            with program.loop(len(samples), reverse=True) as k, program.when(k < count):
                self._add_sample(samples, k, std is not None)
            # A state that waited for its first sample was as far off on every earlier step.
            for e in map(space.errors.index, direct_sensors(self.model)):
                self._offset[e] = self._offset[e] + parts["jump"][e]
        # Nothing reaches back across a start, or a step that the filter lost.
        with program.when(~ops.equal(parts["kind"].get(), FOLLOWING)):
            self._pull.write(0.0)
            self._offset.write(0.0)
            with program.loop(self.n) as i:
                self._root.at(i).write(0.0)

    def _combined(self, shares: Array, rows: Array) -> Exprs:
        """`shares @ rows`, as a loop."""
        total = self.program.local("total", rows.shape[1], initial=0.0)
        with self.program.loop(self.n) as i:
            total.write(total.read() + shares[i] * rows.at(i).read())
        return total.read()

    def _covariance_times(self, parts: dict[str, Array], vector: Exprs) -> Exprs:
        shares = self.program.local("shares", self.n)
        with self.program.loop(self.n) as j:
            shares[j] = parts["diagonal"][j] * ops.dot(parts["columns"].at(j).read(), vector)
        return self._combined(shares, parts["columns"])

    def _carry_root(self, transposed: Array) -> Array:
        """Multiply the root by A', and make it square again by Gram and Schmidt's process."""
        program, n, root = self.program, self.n, self._root
        rows, square = program.local("rows", *root.shape), program.local("square", n, n)
        with program.loop(n) as i:
            rows.at(i).write(self._combined(transposed.at(i), root))
            square.at(i).write(0.0)
        with program.loop(n) as j:
            pivot = rows.at(j).read()
            length = ops.sqrt(ops.dot(pivot, pivot))
            unit = pivot * ops.select(length > _NOTHING, 1 / length, 0.0)
            with program.loop(n) as i, program.when(i >= j):
                square[i, j] = share = ops.dot(rows.at(i).read(), unit)
                rows.at(i).write(rows.at(i).read() - share * unit)
            root.at(j).write([*square.at(j).read(), *np.zeros(len(pivot) - n)])
        return square

    def _write_std(self, parts: dict[str, Array], root: Array, std: Array) -> None:
        program, columns = self.program, parts["columns"]
        shares, row = program.local("shares", self.n), program.local("row", self.n)
        with program.loop(self.n) as i:
            shares.write([parts["diagonal"][j] * columns[j, i] for j in range(self.n)])
            row.write(self._combined(shares, columns))
            learned = self._combined(row, root)
            std[i] = ops.sqrt(ops.maximum(row[i] - ops.dot(learned, learned), _ROUNDING * row[i]))

    def _add_sample(self, samples: Array, k: Expr, with_root: bool) -> None:
        n, root, sample = self.n, self._root, samples.at(k)
        row, gain = sample.part(0, n), sample.part(n, n)
        pull = self._pull.read()
        self._pull.write(pull + row.read() * (sample[2 * n] - ops.dot(gain.read(), pull)))
        if with_root:
            taken, own = self._combined(gain, root), ops.sqrt(sample[2 * n + 1])
            with self.program.loop(n) as i:
                root.at(i).write(root.at(i).read() - row[i] * taken)
                root[i, k + n] = row[i] * own
