"""Weighted Gram-Schmidt from the last row up, which gives a sum of independent terms as U D U'."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.matrices import Matrix, Pattern, Structure, rounded_up

# So many entries of the pivot stay in a small core's registers while it goes down the rows.
CHUNK = 8


@dataclass(frozen=True)
class GramSchmidt:
    """Each of `rows` holds states as sums of terms that have the variances `weights`.

    The first's are the pivots. Column j of each of `shares` gets what its rows held of pivot j,
    so the first becomes U. `diagonal` becomes D, of at least `least`.
    """

    structure: Structure
    rows: list[Matrix]
    weights: Exprs
    shares: list[Matrix]
    diagonal: Array
    least: float

    def unrolled(self, noisy: list[int]) -> None:
        """The `noisy` states have a term of their own, so their variances cannot vanish."""
        weights, n = self.weights, self.structure.size
        self.structure.program.note("Factor the result as U D U', by weighted Gram-Schmidt.")
        for j in reversed(range(n)):
            row = self.rows[0].row(j, 0, len(weights))
            pivot = _Pivot(row, weights, self.least, j in noisy)
            self.diagonal[j] = pivot.variance
            for rows, shares, count in zip(self.rows, self.shares, (j, n), strict=False):
                for i in range(count):
                    shares[i, j] = pivot.remove_from(rows, i)
            weights = pivot.weights_left

    def looped(self, pattern: Pattern) -> None:
        """The pivots start as zero outside `pattern`. The loops span only what they can fill."""
        structure, program = self.structure, self.structure.program
        program.note("Factor the result as U D U', by weighted Gram-Schmidt from the last row up.")
        weights = program.local("weights", len(self.weights), initial=self.weights)
        sums = [structure.vector("sums") for _ in self.rows]
        filled, bands = np.triu(structure.coupled) @ pattern, structure.bands()
        spans = [np.flatnonzero(filled[band].any(axis=0))[[0, -1]].tolist() for band in bands]
        # Given constants in place of this table, Clang computes the address of every entry.
        firsts = np.repeat([first for first, _ in spans], [len(band) for band in bands])
        table = program.constants("first_terms", firsts, INT)
        for band, (first, last) in reversed(list(zip(bands, spans, strict=True))):
            for j in structure.each(band.stop, reverse=True, start=band.start):
                self._remove(j, rounded_up(band.stop), table[j], last + 1 - first, weights, sums)

    def _remove(
        self, j: Expr, height: int, first: Expr, count: int, weights: Array, sums: list[Array]
    ) -> None:
        """Take pivot j, which has `count` terms from the `first` on, out of the other rows."""
        structure, precision = self.structure, self.structure.program.precision

        def each_row(pivots_below: Expr) -> Iterator[tuple[int, Index]]:
            spans = structure.across(height, pivots_below), structure.down()
            return ((m, i) for m in range(len(self.rows)) for i in spans[m])

        for start, size in self._chunks(first, count):
            weighted = self.rows[0].row(j, start, size) * weights.part(start, size).read()
            for m, i in each_row(j + 1):
                part = ops.staggered_total(self.rows[m].row(i, start, size) * weighted)
                sums[m][i] = part if start is first else sums[m][i] + part
        self.diagonal[j] = variance = sums[0][j] + self.least
        # Correlations fade along a chain of states until they are subnormal, which slows a host.
        # Adding this rounds away a share that stands for less than the least variance.
        coarse = ops.sqrt(1 / variance) * (self.least**0.5 / precision.roundoff)
        for m, i in each_row(j):
            self.shares[m][i, j] = (sums[m][i] * (1 / variance) + coarse) - coarse
        for start, size in self._chunks(first, count):
            pivot = self.rows[0].row(j, start, size)
            for m, i in each_row(j):
                rest = self.rows[m].row(i, start, size) - pivot * self.shares[m][i, j]
                for k, entry in enumerate(rest):
                    self.rows[m].columns_from(start)[i, k] = entry

    def _chunks(self, first: Expr, count: int) -> Iterator[tuple[Expr, int]]:
        """The start and size of the odd terms, and then of the rest in a loop."""
        turns = (count - 1) // CHUNK
        odd = count - turns * CHUNK
        yield first, odd
        for turn in self.structure.each(turns):
            yield first + odd + turn * CHUNK, CHUNK


class _Pivot:
    """One unrolled step: take from other rows what this row explains."""

    def __init__(self, row: Exprs, weights: Exprs, least: float, is_noisy: bool) -> None:
        self.row, self.weighted, self.weights_left = row, row * weights, weights.copy()
        squares = as_exprs([*(self.weighted * row), 0.0 if is_noisy else least])
        self.variance = ops.total(sorted(squares, key=lambda term: not term.is_constant))
        self.terms = [k for k, entry in enumerate(row) if not entry.equals(0)]
        # What a row of two terms leaves of them is one term, provided that the row cannot vanish.
        sure = sum(square.data for square in squares if square.is_constant)
        is_fixed = all(entry.is_constant for entry in row)
        self.merges = len(self.terms) == 2 and (is_fixed or sure > 1e16 * least)
        if self.merges:
            a, b = self.terms
            self.weights_left[a] = weights[b] * (weights[a] * (1 / self.variance))

    def remove_from(self, rows: Matrix, i: int) -> Expr:
        """Return the multiple of this row that row i held."""
        entries, inverse = rows.row(i, 0, len(self.row)), 1 / self.variance
        if self.merges:
            a, b = self.terms
            rows[i, a], rows[i, b] = entries[a] * self.row[b] - entries[b] * self.row[a], 0.0
            return ops.dot(entries, self.weighted * inverse)
        share = ops.dot(entries, self.weighted) * inverse
        for k, entry in enumerate(entries - self.row * share):
            rows[i, k] = entry
        return share
