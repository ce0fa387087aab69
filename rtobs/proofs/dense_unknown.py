"""Newton's system for an inequality in a large, full matrix of unknowns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from rtobs.base.floats import Floats
from rtobs.proofs.barrier import Indices, Inequality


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
        left, right, folding = self._block
        products = (inner[left].T[rows] * weights[:, :, None]).swapaxes(1, 2) @ inner[:, right][
            columns
        ]
        start = np.searchsorted(used, self.variables[: self.head].min())
        own = slice(start, start + len(rows))
        result = np.zeros((len(used), len(used)))
        result[own, own] = folding @ products.reshape(len(rows), -1).T
        if len(self.rows) > self.head:
            pairs = (
                inner[:, self.columns[tail]][self.rows] * inner[:, self.rows[tail]][self.columns]
            )
            pairs[tail] /= 2  # They are added on both sides.
            met, gathering = self._tail
            cross = gathering @ (summing @ pairs).T
            result[met] += cross
            result[:, met] += cross.T
        return result

    @cached_property
    def _slots(self) -> Indices:
        return np.asarray(self.variables[: self.head] - self.variables[: self.head].min())

    @cached_property
    def _by_unknown(self) -> tuple[Indices, Indices, Floats]:
        """The rows, columns and weights of each unknown's entries, padded with weights of 0."""
        counts = np.bincount(self._slots)[:, None]
        turns = np.arange(counts.max())
        firsts = np.cumsum(counts)[:, None] - counts
        entries = np.argsort(self._slots)[firsts + turns % counts]
        return self.rows[entries], self.columns[entries], self.weights[entries] * (turns < counts)

    @cached_property
    def _block(self) -> tuple[Indices, Indices, Any]:
        """The rows and columns of the head's upper triangle, and what sums it into unknowns."""
        (upper,) = np.nonzero((self.rows <= self.columns)[: self.head])
        left, i = np.unique(self.rows[upper], return_inverse=True)
        right, j = np.unique(self.columns[upper], return_inverse=True)
        weights = self.weights[upper] * (1 + (self.rows < self.columns)[upper])
        return left, right, sparse.csr_array((weights, (self._slots[upper], i * len(right) + j)))

    @cached_property
    def _tail(self) -> tuple[Indices, Any]:
        """Where the other entries' unknowns stand in the result, and what sums into them."""
        variables, slots = np.unique(self.variables[self.head :], return_inverse=True)
        gathering = sparse.csr_array((self.weights[self.head :], (slots, np.arange(len(slots)))))
        return np.searchsorted(self.gather[0], variables), gathering
