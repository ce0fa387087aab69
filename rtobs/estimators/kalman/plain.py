"""A Gaussian whose covariance is kept as it is, which takes far less work than U D U'.

It subtracts variances from each other, so it suits only a model whose states are never almost
perfectly correlated. `trial.py` decides that. It can filter, but not smooth.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.matrices import Matrix, Pattern, nonzero, product
from rtobs.codegen.statements import Function
from rtobs.estimators.kalman.gaussian import Factors, Gaussian

MOST_IN_REGISTERS = 15  # Entries of a covariance.
PANEL = 16  # Rows whose gains stay in registers while a sample sweeps over the columns.
# Where a sample leaves less of its state's variance, subtraction would spoil the covariances too.
LEAST_LEFT = 1e-5


class PlainGaussian(Gaussian):
    """`diagonal` holds the variances, and `upper` the covariances. The structure is unrolled."""

    LAYOUT = ": the variances, then the upper triangle."
    LETTERS = "var", "cov"

    def fits_in_registers(self) -> bool:
        return len(self.factored) <= MOST_IN_REGISTERS

    def draft(self) -> Gaussian:
        """A time update leaves the shift alone, so that needs no copy either."""
        return super().draft() if self.fits_in_registers() else self

    def covariance(self) -> Exprs:
        indices = range(self.structure.size)
        return as_exprs([[self._entry(i, j) for j in indices] for i in indices])

    def variances(self) -> Exprs:
        return self.diagonal.read()

    def variance(self, row: Exprs) -> Expr:
        return ops.dot(row, self._times(row))

    def spread(self, row: Exprs, variance: Expr) -> Expr:
        return self.variance(row) + variance

    def size(self) -> Expr:
        """A negative variance, which only rounding can cause, counts as an overflow."""
        deficit = ops.staggered_total(abs(variance) - variance for variance in self.variances())
        return ops.select(deficit > 0, np.inf, super().size())

    def observe(self, row: Exprs, innovation: Expr, variance: Value) -> None:
        program, shared = self.structure.program, self._times(row)
        seen = np.flatnonzero(nonzero(row)).tolist()
        group = np.flatnonzero(self.structure.coupled[seen].any(axis=0)).tolist()
        if not group:
            return
        before = [self._entry(i, seen[0]) for i in range(len(row))]
        inverse = 1 / (ops.dot(row, shared) + variance)
        given = [*shared[group], inverse, innovation]
        kept = self._keep_shared(given, group)
        if self.fits_in_registers():
            self._subtract(group, kept)
        else:
            if len(seen) > 1:  # So many entries would not wait in registers, but on the stack.
                program.forget(self.factored)
            program.call(self._subtraction(group), kept, self.shift, self.factored)
        if len(seen) > 1:
            return
        # For the one state that is sampled, a product gives the same values and loses no digits.
        program.note("For the state that is sampled, a product gives the same and loses no digits.")
        state, left = seen[0], variance * inverse
        self.diagonal[state] = before[state] * left
        if self.fits_in_registers():
            for i in group:
                self._set(i, state, before[i] * left)
            return
        with program.when(left < LEAST_LEFT):
            program.forget(kept)
            for k, i in enumerate(group):
                self._set(i, state, kept[k] * (left / row[state]))

    def propagate(
        self,
        push: Callable[[Matrix, int], None],
        reach: Pattern,
        noise: Factors,
        smoother: Matrix | None = None,
    ) -> None:
        n = self.structure.size
        pushed = self.structure.matrix("jacobian", n)
        for j, unit in enumerate(np.eye(n)):
            pushed.set_column(j, unit)
        push(pushed, n)
        jacobian = np.array([pushed.column(j) for j in range(n)]).T
        self.transform([as_exprs(np.where(reach, jacobian, 0.0))], noise.covariance())

    def transform(self, matrices: Sequence[Exprs], noise: Exprs) -> None:
        """Multiply by each matrix in turn, and add the noise. The shift is left alone."""
        # Neighbours follow each other, so few old entries are still needed once overwritten.
        self.structure.program.note("Predict the covariance: P = A P A' + Q.")
        for matrix in matrices:
            self.structure.name_entries("A", matrix)
        linked = np.any([nonzero(matrix) for matrix in matrices], axis=0)
        order = reverse_cuthill_mckee(csr_array(linked | linked.T), True).tolist()[::-1]
        covariance, places = self.covariance(), np.argsort(order)
        for matrix in matrices:
            both = product(matrix, product(matrix, covariance).T)
            covariance = np.where(places[:, None] >= places, both, both.T)
        covariance = covariance * (1 - self.FLOOR * (1 - np.eye(len(noise)))) + noise
        for place, i in enumerate(order):
            for j in order[place:]:
                self._set(i, j, covariance[i, j])

    def _entry(self, i: int, j: int) -> Value:
        return self.diagonal[i] if i == j else self.upper[min(i, j), max(i, j)]

    def _set(self, i: int, j: int, value: Value) -> None:
        if i == j:
            self.diagonal[i] = value
        else:
            self.upper[min(i, j), max(i, j)] = value

    def _times(self, row: Exprs) -> Exprs:
        """Each state's covariance with row @ x."""
        seen = [j for j, entry in enumerate(row) if not entry.equals(0)]
        columns = ([self._entry(i, j) for j in seen] for i in range(len(row)))
        return as_exprs([ops.dot(row[seen], column) for column in columns])

    def _keep_shared(self, given: list[Expr], group: list[int]) -> Array:
        """Put what `_subtract` needs where it can read it."""
        program = self.structure.program
        declare = program.local if self.fits_in_registers() else program.scratch
        kept = self._name_shared(declare("shared", len(given)), group)
        kept.write(given)
        return kept

    def _name_shared(self, shared: Array, group: list[int]) -> Array:
        covariances = (f"with_{self.structure.names[i]}" for i in group)
        return shared.named([*covariances, "inverse_spread", "innovation"])

    def _subtraction(self, group: list[int]) -> Function:
        """One function serves all the sensors of a group of states."""
        program, name = self.structure.program, f"use_sample_{group[0]}"

        def trace(shared: Array, shift: Array, covariance: Array) -> None:
            PlainGaussian(self.structure, shift, covariance)._subtract(group, shared)

        if name not in program.functions:
            inputs = {"shared": len(group) + 2}
            outputs = {"shift": len(self.shift), "covariance": len(self.factored)}
            doc = "Use one sample: P -= P h h' P / s, and the estimate moves by P h innovation / s."
            program.function(
                name, trace, inputs, outputs, doc=doc, public=False, returns_status=False
            )
        return program.functions[name]

    def _subtract(self, group: list[int], shared: Array) -> None:
        """`shared` has a sample's covariances with the states, 1 / its variance, and its error."""
        names = self.structure.names
        self._name_shared(shared, group)
        for panel in np.array_split(range(len(group)), -(-len(group) // PANEL)):
            gains = {group[a]: shared[a] * shared[len(group)] for a in panel.tolist()}
            for i, gain in gains.items():
                self.structure.program.named(f"gain_{names[i]}", gain)
            for a, (i, gain) in zip(panel.tolist(), gains.items(), strict=True):
                self.diagonal[i] = self.diagonal[i] - gain * shared[a]
            for i, gain in gains.items():
                self.shift[i] = self.shift[i] + gain * shared[len(group) + 1]
            if not self.fits_in_registers():
                self.structure.program.forget(shared)
            for b, j in enumerate(group):
                for i in (i for i in gains if i < j):
                    self.upper[i, j] = self.upper[i, j] - gains[i] * shared[b]


class FlooredGaussian(PlainGaussian):
    """Each step weakens every correlation by more than rounding can have strengthened it.

    The covariance then stays positive however alike the states' errors become.
    """

    FLOOR = 2.0**-21
