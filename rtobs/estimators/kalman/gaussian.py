"""A Gaussian whose covariance is kept as U D U', with U unit upper triangular and D diagonal.

No step subtracts one variance from another, so D stays positive in any precision. The updates are
those of Bierman (a scalar sample) and Thornton (a time step).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.estimators.kalman.structure import Matrix, Structure

# A state that is known exactly has this variance, so that dividing by it is harmless.
LEAST_VARIANCE = {32: 1e-30, 64: 1e-100}
LANES = 8


@dataclass(frozen=True)
class Factors:
    """`columns` times independent terms, whose `variances` are positive or the constant 0."""

    columns: Exprs
    variances: Exprs


class Gaussian:
    """A view of memory: the mean's `shift` from a point that the caller keeps, then D and U."""

    def __init__(self, structure: Structure, shift: Array, factored: Array) -> None:
        self.structure, self.shift, n = structure, shift, structure.size
        self.diagonal = factored.part(0, n)
        self.upper = Matrix(structure.unit_upper, factored.part(n, structure.unit_upper.size))

    @staticmethod
    def factored_size(structure: Structure) -> int:
        return structure.size + structure.unit_upper.size

    @classmethod
    def local(cls, structure: Structure, source: "Gaussian | None" = None) -> "Gaussian":
        """A working copy, which a C compiler keeps in registers if it is small."""
        local = structure.program.local
        factored = local("covariance", cls.factored_size(structure))
        gaussian = cls(structure, local("shift", structure.size), factored)
        if source:
            gaussian.assign(source)
        return gaussian

    @classmethod
    def state(cls, structure: Structure, shift: Array, name: str, doc: str) -> "Gaussian":
        doc = f"{doc}, as U D U': D, then U."
        factored = structure.program.state(name, cls.factored_size(structure), doc=doc)
        return cls(structure, shift, factored)

    def assign(self, source: "Gaussian", shift: bool = True, diagonal: bool = True) -> None:
        """Copy U, and the other parts unless told not to."""
        if shift:
            self.shift.write(source.shift.read())
        if diagonal:
            self.diagonal.write(source.diagonal.read())
        for k in self.structure.each(self.upper.entries.size):
            self.upper.entries[k] = source.upper.entries[k]

    def reset(self, variances: Exprs) -> None:
        """Make the states independent."""
        self.diagonal.write(variances)
        for k in self.structure.each(self.upper.entries.size):
            self.upper.entries[k] = 0.0
        for j in self.structure.each(self.structure.size):
            self.upper[j, j] = 1.0

    def variance(self, row: Exprs) -> Expr:
        """Of row @ x."""
        total = self.structure.program.local("variance", initial=0.0)
        for j in self.structure.each(self.structure.size):
            loading = ops.dot(self.upper.column(j), row)
            total.set(total.get() + self.diagonal[j] * loading * loading)
        return total.get()

    def variances(self) -> Exprs:
        total = self.structure.program.local("variances", self.structure.size, initial=0.0)
        for j in self.structure.each(self.structure.size):
            column = self.upper.column(j)
            total.write(total.read() + column * column * self.diagonal[j])
        return total.read()

    def factors(self) -> Factors:
        columns = [self.upper.column(j) for j in range(self.structure.size)]
        return Factors(np.array(columns).T, self.diagonal.read())

    def covariance(self) -> Exprs:
        factors = self.factors()
        return as_exprs((factors.columns * factors.variances) @ factors.columns.T)

    def observe(self, row: Exprs, innovation: Expr, variance: Value) -> None:
        """Condition on a sample of row @ x that exceeds the mean's by `innovation`."""
        program, n = self.structure.program, self.structure.size
        gain = program.local("gain", n, initial=0.0)
        total = program.local("total", initial=variance)
        inverse = program.local("inverse", initial=0.0)
        seen = [i for i, entry in enumerate(row) if not entry.equals(0)]
        for j in self.structure.each(n):
            column = self.upper.column(j)
            loading = ops.dot(column, row)
            if loading.equals(0):
                continue
            weighted, before, so_far = self.diagonal[j] * loading, total.get(), gain.read()
            updated = column - so_far * (loading * inverse.get())
            if len(seen) == 1 and self.structure.unrolled:
                # The same value without the subtraction, for the one state that is sampled.
                updated[seen[0]] = column[seen[0]] * (variance * inverse.get())
            self.upper.set_column(j, updated)
            gain.write(so_far + column * weighted)
            total.set(before + weighted * loading)
            inverse.set(1 / total.get())
            self.diagonal[j] = self.diagonal[j] * (before * inverse.get())
        self.shift.write(self.shift.read() + gain.read() * (innovation * inverse.get()))

    def propagate(
        self, push: Callable[[Array, int], None], noise: Factors, smoother: Matrix | None = None
    ) -> None:
        """Become A x + noise, where `push(matrix, count)` multiplies `count` columns by A.

        `smoother` receives the matrix that `smoothed` takes.
        """
        structure, program, n = self.structure, self.structure.program, self.structure.size
        present = [k for k, variance in enumerate(noise.variances) if not variance.equals(0)]
        weights = as_exprs([*self.diagonal.read(), *noise.variances[present]])
        # Rows are the new states and then the old ones, as sums of independent terms.
        rows = program.local("rows", 2 * n if smoother else n, max(len(weights), n + 1))
        terms = len(weights)
        for j in structure.each(n):
            for i, entry in enumerate(self.upper.column(j)):
                rows[i, j] = entry
                if smoother:
                    rows[n + i, j] = entry
        for i, entry in enumerate(self.shift.read()):
            rows[i, n] = entry
        push(rows, n + 1)
        self.shift.write([rows[i, n] for i in range(n)])
        for i in structure.each(len(rows)):
            rows.at(i).part(n, terms - n).write(0.0)
        for (i, k), entry in np.ndenumerate(noise.columns[:, present]):
            if not entry.equals(0):
                rows[i, n + k] = entry

        least = LEAST_VARIANCE[program.precision.bits]
        for j in structure.each(n, reverse=True):
            is_noisy = structure.unrolled and j in present
            pivot = _Pivot(rows.at(j).part(0, terms).read(), weights, least, is_noisy)
            self.diagonal[j] = pivot.variance
            for i in structure.each(n, below=j):
                self.upper[i, j] = pivot.remove_from(rows.at(i).part(0, terms))
            if smoother:
                for i in structure.each(n):
                    smoother[i, j] = pivot.remove_from(rows.at(n + i).part(0, terms))
            weights = pivot.weights_left

    def whitened(self, change: Exprs) -> tuple[Array, Exprs]:
        """A change as the independent terms that make it up, and times the inverse covariance."""
        structure, program, n = self.structure, self.structure.program, self.structure.size
        rest, terms = program.local("rest", n, initial=change), program.local("terms", n)
        for j in structure.each(n, reverse=True):
            terms[j] = term = rest[j]
            rest.write(rest.read() - self.upper.column(j) * term)
        pull = program.local("pull", n, initial=0.0)
        for j in structure.each(n):
            pull[j] = terms[j] / self.diagonal[j] - ops.dot(self.upper.column(j), pull.read())
        return terms, pull.read()

    def smoothed(self, smoother: Matrix, shift: Exprs) -> tuple[Exprs, Exprs]:
        """Given this prediction's smoothed `shift`: what to add to the shift that it was made
        from, and the inverse of its covariance times its own change."""
        terms, pull = self.whitened(shift - self.shift.read())
        back = self.structure.program.local("back", self.structure.size, initial=0.0)
        for j in self.structure.each(self.structure.size):
            back.write(back.read() + smoother.column(j) * terms[j])
        return back.read(), pull


class _Pivot:
    """One step of weighted Gram-Schmidt: take from other rows what this row explains."""

    def __init__(self, row: Exprs, weights: Exprs, least: float, is_noisy: bool) -> None:
        self.row, self.weighted, self.weights_left = row, row * weights, weights.copy()
        squares = as_exprs([*(self.weighted * row), 0.0 if is_noisy else least])
        self.variance = _total(sorted(squares, key=lambda term: not term.is_constant))
        self.terms = [k for k, entry in enumerate(row) if not entry.equals(0)]
        # What a row of two terms leaves of them is one term, provided that the row cannot vanish.
        sure = sum(square.data for square in squares if square.is_constant)
        is_fixed = all(entry.is_constant for entry in row)
        self.merges = len(self.terms) == 2 and (is_fixed or sure > 1e16 * least)
        if self.merges:
            a, b = self.terms
            self.weights_left[a] = weights[b] * (weights[a] * (1 / self.variance))

    def remove_from(self, other: Array) -> Expr:
        """Return the multiple of this row that it held."""
        entries, inverse = other.read(), 1 / self.variance
        if self.merges:
            a, b = self.terms
            other[a], other[b] = entries[a] * self.row[b] - entries[b] * self.row[a], 0.0
            return ops.dot(entries, self.weighted * inverse)
        share = _total(entries * self.weighted) * inverse
        other.write(entries - self.row * share)
        return share


def _total(terms: Iterable[Expr]) -> Expr:
    """A long sum in interleaved parts, so that no addition has to wait for the one before."""
    present = [term for term in terms if not term.equals(0)]
    if len(present) < 2 * LANES:
        return ops.total(present)
    parts = [ops.total(present[lane::LANES]) for lane in range(LANES)]
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [a + b for a, b in zip(parts[:half], parts[half:], strict=True)]
    return parts[0]
