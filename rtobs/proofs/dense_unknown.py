"""Newton's system for an inequality in a large, full matrix of unknowns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from rtobs.base.floats import Floats
from rtobs.codegen.matrices import Pattern
from rtobs.proofs.barrier import Indices, Inequality

_CACHED_PRODUCTS = 100_000


@dataclass(frozen=True)
class DenseInequality(Inequality):
    """Its first `head` entries place one matrix of consecutive unknowns.

    Pairing those entries one by one takes most of a solve. Here each of the matrix's unknowns
    meets all the others in one small matrix product.
    """

    head: int

    def curvature(self, inner: Floats) -> Floats:
        used, summing = self.gather
        tail = slice(self.head, None)
        rows, columns, weights = self._by_unknown
        left, right, places, factors = self._block
        first, second = inner[left].T, inner[:, right]
        start = np.searchsorted(used, self.variables[: self.head].min())
        result = np.zeros((len(used), len(used)))
        own = result[start : start + len(rows), start : start + len(rows)]
        count = max(1, _CACHED_PRODUCTS // (len(left) * len(right)))
        for part in (slice(k, k + count) for k in range(0, len(rows), count)):
            products = (first[rows[part]] * weights[part, :, None]).mT @ second[columns[part]]
            met = products.reshape(len(products), -1).take(places, axis=1)
            met *= factors
            met.sum(axis=1, out=own[part])
        if len(self.rows) > self.head:
            pairs = (
                inner[:, self.columns[tail]][self.rows] * inner[:, self.rows[tail]][self.columns]
            )
            pairs[tail] /= 2  # They are added on both sides.
            others, gathering = self._tail
            cross = gathering @ (summing @ pairs).T
            result[others] += cross
            result[:, others] += cross.T
        return result

    @cached_property
    def _by_unknown(self) -> tuple[Indices, Indices, Floats]:
        """The rows, columns and weights of each unknown's entries."""
        entries, is_own = self._padded(np.arange(self.head))
        return self.rows[entries], self.columns[entries], self.weights[entries] * is_own

    @cached_property
    def _block(self) -> tuple[Indices, Indices, Indices, Floats]:
        """The rows and columns of the head's upper triangle. Then, with a column for each unknown,
        the places of its entries in that block, and their weights."""
        entries, is_own = self._padded(np.flatnonzero((self.rows <= self.columns)[: self.head]))
        rows, columns = self.rows[entries.T], self.columns[entries.T]
        (left, i), (right, j) = (np.unique(side, return_inverse=True) for side in (rows, columns))
        weights = self.weights[entries.T] * is_own.T * (1 + (rows < columns))
        return left, right, i * len(right) + j, weights

    def _padded(self, entries: Indices) -> tuple[Indices, Pattern]:
        """Those of each unknown in a row, repeated to fill it, and which are not repeats."""
        slots = self.variables[entries] - self.variables[entries].min()
        counts = np.bincount(slots)[:, None]
        turns, firsts = np.arange(counts.max()), np.cumsum(counts)[:, None] - counts
        return entries[np.argsort(slots)[firsts + turns % counts]], turns < counts

    @cached_property
    def _tail(self) -> tuple[Indices, Any]:
        """Where the other entries' unknowns stand in the result, and what sums into them."""
        variables, slots = np.unique(self.variables[self.head :], return_inverse=True)
        gathering = sparse.csr_array((self.weights[self.head :], (slots, np.arange(len(slots)))))
        return np.searchsorted(self.gather[0], variables), gathering
