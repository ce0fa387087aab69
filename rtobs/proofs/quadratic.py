"""Inequalities between quadratic forms of named signals: written once, solved, checked exactly."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
from flint import fmpq, fmpq_mat
from scipy.linalg import block_diag

from rtobs.base.floats import Floats
from rtobs.proofs import lmi
from rtobs.proofs.barrier import Indices, Inequality
from rtobs.proofs.exact import Exact, is_positive_definite

Scalar = float | Fraction
_LARGEST_UNKNOWN = 1e7  # In multiples of its natural size; the solver needs some bound.
_MOST_SMALL_ROWS, _JOINED = 5, 24


@dataclass(frozen=True)
class LinearSignal:
    """An exact linear combination of named variables."""

    weights: Mapping[str, Fraction] = field(default_factory=dict)

    @classmethod
    def named(cls, name: str) -> LinearSignal:
        return cls({name: Fraction(1)})

    def __add__(self, other: LinearSignal) -> LinearSignal:
        total = dict(self.weights)
        for name, weight in other.weights.items():
            total[name] = total.get(name, 0) + weight
        return LinearSignal({name: weight for name, weight in total.items() if weight})

    def __sub__(self, other: LinearSignal) -> LinearSignal:
        return self + other * -1

    def __mul__(self, factor: Scalar) -> LinearSignal:
        exact = Fraction(factor)
        return LinearSignal(
            {name: exact * weight for name, weight in self.weights.items() if exact}
        )

    def __bool__(self) -> bool:
        return bool(self.weights)

    def size(self, sizes: Mapping[str, float]) -> float:
        return math.hypot(*(weight * sizes[name] for name, weight in self.weights.items()))


def scaled_terms(weights: Iterable[Scalar], signals: Iterable[LinearSignal]) -> list[LinearSignal]:
    """Those that are not zero."""
    return [term for w, signal in zip(weights, signals, strict=True) if (term := signal * w)]


def combination(weights: Iterable[Scalar], signals: Iterable[LinearSignal]) -> LinearSignal:
    return sum(scaled_terms(weights, signals), LinearSignal())


@dataclass(frozen=True)
class Unknown:
    """The matrix signs * x[places]."""

    places: Indices
    signs: Floats

    def at(self, x: Floats) -> Floats:
        return np.asarray(self.signs * x[self.places])


@dataclass(frozen=True)
class Product:
    """weight * left' X right, with the identity where there is no unknown."""

    left: Sequence[LinearSignal]
    unknown: Unknown | None
    right: Sequence[LinearSignal]
    weight: Scalar = 1

    def __neg__(self) -> Product:
        return Product(self.left, self.unknown, self.right, -self.weight)


def square(signals: Sequence[LinearSignal], unknown: Unknown | None, weight: Scalar = 1) -> Product:
    return Product(signals, unknown, signals, weight)


class Inequalities(lmi.Unknowns):
    """Unknown matrices, and sums of products that must be positive unless all variables are 0."""

    def __init__(self) -> None:
        self._required: list[Sequence[Product]] = []
        self._diagonal: list[int] = []

    def positive(self, size: int = 1) -> Unknown:
        """A positive definite matrix."""
        unknown = Unknown(self.symmetric(size), np.ones((size, size)))
        self._diagonal += np.diag(unknown.places).tolist()
        self.require([square([LinearSignal.named(f"#{k}") for k in range(size)], unknown)])
        return unknown

    def skew(self, size: int) -> Unknown:
        return Unknown(self.symmetric(size, diagonal=False), np.tri(size) - np.tri(size).T)

    def require(self, products: Sequence[Product]) -> None:
        self._required.append(products)

    def hold_at(self, x: Floats) -> bool:
        """True only with a proof, in rationals."""
        if x.shape != (self.size,):
            return False
        for products in self._required:
            names = _names(products)
            total = Exact(np.zeros((len(names), len(names))))
            for product in products:
                left, right = (_exact_rows(side, names) for side in (product.left, product.right))
                if product.unknown is not None:
                    right = Exact(product.unknown.at(x)) @ right
                total = total + left.T @ right * product.weight
            if names and not is_positive_definite(total):
                return False
        return True

    def minimise(
        self, cost: Sequence[tuple[Unknown, float]], sizes: Mapping[str, float], typical: float
    ) -> Floats | None:
        """A candidate for `hold_at`, or None. The cost weighs unknowns of size 1.

        `sizes` are the variables' typical sizes, and `typical` that of the forms in them. Forms in
        other variables are scaled to suit.
        """
        required = [products for products in self._required if _names(products)]
        forms = [_numeric(products, sizes) for products in required]
        natural: Floats = np.full(self.size, np.inf)
        for form, products in zip(forms, required, strict=True):
            if all(name in sizes for name in _names(products)):
                with np.errstate(divide="ignore"):
                    np.minimum.at(natural, form.variables, typical / _entry_sizes(form))
        for form in forms:
            entries, fresh = _entry_sizes(form), np.isinf(natural[form.variables])
            if level := entries[~fresh] @ natural[form.variables[~fresh]]:
                natural[form.variables[fresh]] = level / (entries[fresh] + 1e-300)
        natural[np.isinf(natural)] = 1
        start, weights = np.zeros(self.size), np.zeros(self.size)
        start[self._diagonal] = 1
        for unknown, weight in cost:
            weights[unknown.places.item()] = weight * natural[unknown.places.item()]
        scaled = _fewer([_normalised(form, natural, start) for form in forms])
        total = -1.0, np.ones((1, len(self._diagonal))), np.array(self._diagonal)
        scaled.append(lmi.inequality(total, constant=_LARGEST_UNKNOWN))
        if (interior := lmi.find_interior(scaled, start)) is None:
            return None
        return natural * lmi.minimise(weights / weights.max(), scaled, interior, 0.01)


def rows_of(signals: Sequence[LinearSignal], names: Sequence[str]) -> Floats:
    """The nearest floats, for guesses only."""
    rows = [[float(signal.weights.get(name, 0)) for name in names] for signal in signals]
    return np.reshape(rows, (len(signals), len(names)))


def _names(products: Sequence[Product]) -> list[str]:
    signals = (signal for product in products for signal in (*product.left, *product.right))
    return list(dict.fromkeys(name for signal in signals for name in signal.weights))


def _exact_rows(signals: Sequence[LinearSignal], names: Sequence[str]) -> Exact:
    rows = fmpq_mat(len(signals), len(names))
    for i, signal in enumerate(signals):
        for name, weight in signal.weights.items():
            rows[i, names.index(name)] = fmpq(weight.numerator, weight.denominator)
    return Exact(rows)


def _numeric(products: Sequence[Product], sizes: Mapping[str, float]) -> Inequality:
    names = _names(products)
    scales = np.array([sizes.get(name, 1.0) for name in names])
    constant = np.zeros((len(names),) * 2)
    terms: list[lmi.Term] = []
    for product in products:
        left, right = ((rows_of(side, names) * scales).T for side in (product.left, product.right))
        weight, unknown = float(product.weight), product.unknown
        if unknown is None:
            constant += weight * (left @ right.T + right @ left.T) / 2
        else:
            term = weight * unknown.signs, left, unknown.places
            terms.append(term if product.left is product.right else (*term, right))
    return lmi.inequality(*terms, constant=constant)


def _fewer(forms: list[Inequality]) -> list[Inequality]:
    """With the small ones joined along a diagonal, since each costs the solver a dozen calls."""
    small = [form for form in forms if len(form.constant) <= _MOST_SMALL_ROWS]
    result = [form for form in forms if len(form.constant) > _MOST_SMALL_ROWS]
    for first in range(0, len(small), _JOINED):
        group = small[first:][:_JOINED]
        starts = np.cumsum([0, *(form.basis.shape[1] for form in group[:-1])])
        entries = [
            (form.rows + start, form.columns + start, form.variables, form.weights)
            for form, start in zip(group, starts, strict=True)
        ]
        result.append(
            Inequality(
                block_diag(*(form.constant for form in group)),
                block_diag(*(form.basis for form in group)),
                *map(np.concatenate, zip(*entries, strict=True)),
            )
        )
    return result


def _entry_sizes(form: Inequality) -> Floats:
    lengths = np.linalg.norm(form.basis, axis=0)
    return np.asarray(abs(form.weights) * lengths[form.rows] * lengths[form.columns])


def _normalised(form: Inequality, natural: Floats, start: Floats) -> Inequality:
    """In unknowns of size 1, and with rows whose terms are of size 1."""
    weights = form.weights * natural[form.variables]
    lengths = np.linalg.norm(form.basis, axis=0)
    used = abs(weights) * start[form.variables] * lengths[form.columns]
    reach = form.basis[:, form.rows] ** 2 / (lengths[form.rows] + 1e-300)
    scale = 1 / np.sqrt(reach @ used + abs(np.diag(form.constant)) + 1e-300)
    constant, basis = form.constant * np.outer(scale, scale), form.basis * scale[:, None]
    return replace(form, constant=constant, basis=basis, weights=weights)
