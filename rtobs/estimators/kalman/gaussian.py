"""A Gaussian whose covariance is kept as U D U', with U unit upper triangular and D diagonal.

No step subtracts one variance from another, so D stays positive in any precision. The updates are
those of Bierman (a scalar sample) and Thornton (a time step).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.matrices import ROUND, Matrix, Pattern, Structure, product
from rtobs.estimators.kalman.gram_schmidt import GramSchmidt

# A state that is known exactly has this variance, so that dividing by it is harmless.
LEAST_VARIANCE = {32: 1e-30, 64: 1e-100}


@dataclass(frozen=True)
class Factors:
    """`columns` times independent terms, whose `variances` are positive or the constant 0."""

    columns: Exprs
    variances: Exprs

    def covariance(self) -> Exprs:
        return product(self.columns * self.variances, self.columns.T)


class Gaussian:
    """A view of memory: the mean's `shift` from a point that the caller keeps, then D and U."""

    LAYOUT = ", as U D U': D, then U."
    LETTERS = "D", "U"  # What the C calls the entries on the diagonal, and above it.
    FLOOR = 0.0  # The least share of each state's variance that is its own.

    def __init__(self, structure: Structure, shift: Array, factored: Array) -> None:
        self.structure, self.shift, n = structure, shift, structure.size
        self.factored, self.diagonal = factored, factored.part(0, n)
        self.upper = Matrix(structure.unit_upper, factored.part(n, structure.unit_upper.size))
        names, (on, above) = [*structure.names, *["padding"] * ROUND], self.LETTERS
        pairs = (f"{above}_{names[i]}_{names[j]}" for i, j in structure.unit_upper.places)
        factored.named([*(f"{on}_{name}" for name in structure.names), *pairs], "")
        if shift.memory.role == "local":
            shift.named(structure.names)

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

    def fits_in_registers(self) -> bool:
        return self.structure.unrolled

    def draft(self) -> "Gaussian":
        """One to change and then `assign` back. Unless it fits in registers, it shares D and U."""
        if self.fits_in_registers():
            return self.local(self.structure, self)
        shift = self.structure.program.local("shift", len(self.shift), initial=self.shift.read())
        return type(self)(self.structure, shift, self.factored)

    @classmethod
    def state(cls, structure: Structure, shift: Array, name: str, doc: str) -> "Gaussian":
        doc += cls.LAYOUT
        factored = structure.program.state(name, cls.factored_size(structure), doc=doc)
        return cls(structure, shift, factored)

    def assign(self, source: "Gaussian", shift: bool = True) -> None:
        """Copy D and U, and the shift unless told not to."""
        if shift:
            self.shift.write(source.shift.read())
        if source.factored is self.factored:
            return
        self.diagonal.write(source.diagonal.read())
        run = 1 if self.structure.unrolled else ROUND
        for k in self.structure.each(self.upper.entries.size // run):
            entries = source.upper.entries.part(k * run, run).read()
            self.upper.entries.part(k * run, run).write(entries)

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
        for j in self._loaded_by(row):
            loading = ops.dot(self.upper.column(j), row)
            total.set(total.get() + self.diagonal[j] * loading * loading)
        return total.get()

    def spread(self, row: Exprs, variance: Expr) -> Expr:
        """Of a sample with this noise. It is the very sum that `observe` needs, so it is shared."""
        total = self.structure.program.local("spread", initial=variance)
        for j in self._loaded_by(row):
            loading = ops.dot(self.upper.column(j), row)
            total.set(total.get() + self.diagonal[j] * loading * loading)
        return total.get()

    def variances(self) -> Exprs:
        total = self.structure.program.local("variances", self.structure.size, initial=0.0)
        for j in self.structure.each(self.structure.size):
            column = self.upper.column(j)
            total.write(total.read() + column * column * self.diagonal[j])
        return total.read()

    def size(self) -> Expr:
        """A sum of variances, to watch for an overflow."""
        return ops.total(self.diagonal.read())

    def factors(self) -> Factors:
        columns = [self.upper.column(j) for j in range(self.structure.size)]
        return Factors(np.array(columns).T, self.diagonal.read())

    def covariance(self) -> Exprs:
        factors = self.factors()
        return as_exprs((factors.columns * factors.variances) @ factors.columns.T)

    def observe(self, row: Exprs, innovation: Expr, variance: Value) -> None:
        """Condition on a sample of row @ x that exceeds the mean's by `innovation`."""
        program = self.structure.program
        gain = self.structure.vector("gain").named(self.structure.names)
        total = program.local("total", initial=variance)
        inverse = program.local("inverse", initial=0.0)
        seen = [i for i, entry in enumerate(row) if not entry.equals(0)]
        for j in self._loaded_by(row):
            loading = ops.dot(self.upper.column(j), row)
            if loading.equals(0):
                continue
            weighted, before, last_inverse = self.diagonal[j] * loading, total.get(), inverse.get()
            for i in self.structure.down(below=j + 1):
                entry, so_far = self.upper[i, j], gain[i]
                if self.structure.unrolled and seen == [i]:
                    # The same value without the subtraction, for the one state that is sampled.
                    self.upper[i, j] = entry * (variance * last_inverse)
                else:
                    self.upper[i, j] = entry - so_far * (loading * last_inverse)
                gain[i] = so_far + entry * weighted
            total.set(before + weighted * loading)
            inverse.set(1 / program.named("spread", total.get()))
            self.diagonal[j] = self.diagonal[j] * (before * inverse.get())
        program.note("Correct the estimate.")
        self.shift.write(self.shift.read() + gain.read() * (innovation * inverse.get()))

    def propagate(
        self,
        push: Callable[[Matrix, int], None],
        reach: Pattern,
        noise: Factors,
        smoother: Matrix | None = None,
    ) -> None:
        """Become A x + noise, where `push(matrix, count)` multiplies `count` columns by A.

        A is zero outside `reach`. `smoother` receives the matrix that `smoothed` takes.
        """
        structure, n = self.structure, self.structure.size
        present = [k for k, variance in enumerate(noise.variances) if not variance.equals(0)]
        if not structure.unrolled:
            present.reverse()  # A late row's terms are then side by side.
        weights = as_exprs([*self.diagonal.read(), *noise.variances[present]])
        # Rows are the new states, and the old ones, as sums of independent terms.
        new = structure.matrix("new", max(len(weights), n + 1))
        old = structure.matrix("old", len(weights) if smoother else 0)
        both = [new, old] if smoother else [new]
        for j in structure.each(n):
            for i in structure.across(structure.height):
                for rows in both:
                    rows[i, j] = self.upper[i, j]
        structure.program.note("Multiply U by the step's Jacobian A, and add the noise.")
        new.set_column(n, self.shift.read())
        push(new, n + 1)
        self.shift.write(new.column(n))
        for k in structure.each(len(weights), start=n):
            for i in structure.across(structure.height):
                for rows in both:
                    rows[i, k] = 0.0
        is_driven = np.zeros((n, len(present)), bool)
        for (i, k), entry in np.ndenumerate(noise.columns[:, present]):
            if not entry.equals(0):
                new[i, n + k], is_driven[i, k] = entry, True

        least = LEAST_VARIANCE[structure.program.precision.bits]
        shares = [self.upper, smoother] if smoother else [self.upper]
        process = GramSchmidt(structure, both, weights, shares, self.diagonal, least)
        if structure.unrolled:
            process.unrolled(present)
        else:
            process.looped(np.hstack([reach @ np.triu(structure.coupled), is_driven]))

    def whitened(self, change: Exprs) -> Array:
        """A change as the independent terms that make it up."""
        structure, n = self.structure, self.structure.size
        terms = structure.vector("terms", change)
        for j in structure.each(n, reverse=True):
            term = terms[j]
            for i in structure.down(below=j):
                terms[i] = terms[i] - term * self.upper[i, j]
        return terms

    def pull(self, terms: Array) -> Exprs:
        """The inverse covariance times the change that has these `whitened` terms."""
        pull = self.structure.program.local("pull", len(terms), initial=0.0)
        for j in self.structure.each(len(terms)):
            pull[j] = terms[j] / self.diagonal[j] - ops.dot(self.upper.column(j), pull.read())
        return pull.read()

    def smoothed(self, smoother: Matrix, shift: Exprs) -> tuple[Exprs, Array]:
        """Given this prediction's smoothed `shift`: what to add to the shift that it was made
        from, and its own change, `whitened`."""
        terms, back = self.whitened(shift - self.shift.read()), self.structure.vector("back")
        for j in self.structure.each(self.structure.size):
            term = terms[j]
            for i in self.structure.down():
                back[i] = back[i] + term * smoother[i, j]
        return back.read(), terms

    def _loaded_by(self, row: Exprs) -> Iterator[Any]:
        """The columns of U, less those that end above the row's first entry."""
        first = next((i for i, entry in enumerate(row) if not entry.equals(0)), 0)
        return self.structure.each(self.structure.size, start=first)
