"""A linear system whose unknown inputs, its channels, obey integral quadratic constraints."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.proofs.quadratic import (
    Inequalities,
    LinearSignal,
    Product,
    Scalar,
    combination,
    rows_of,
    scaled_terms,
    square,
)

ONE = LinearSignal.named("one")
"""The constant 1, through which offsets and rounding enter."""


class Obstacle(CheckFailed):
    """No bound exists, or none was found, for the reason given."""


class System:
    """For every T, the integral over [0, T] of exp(`decay` t) times the `supply` is at least 0.

    Filters start at rest, and have their pole at -`pole`; with None, only those that define an
    uncertainty are used. Channels whose source is in `without` are left out, to find obstacles.
    """

    def __init__(self, decay: float, pole: float | None, without: Collection[str] = ()) -> None:
        self.decay, self.pole, self.without = decay, pole, without
        self.inequalities = Inequalities()
        self.rates: dict[str, LinearSignal] = {}
        self.supply: list[Product] = []
        self.sources: list[str] = []
        self.drivers: dict[str, Sequence[LinearSignal]] = {}

    def lag(self, signal: LinearSignal, pole: Scalar, gain: Scalar | None = None) -> LinearSignal:
        """gain / (s + pole) of the signal; by default the static gain is 1."""
        if not signal:
            return signal
        name = f"filter {len(self.rates)}"
        self.rates[name] = (
            signal * (pole if gain is None else gain) - LinearSignal.named(name) * pole
        )
        return LinearSignal.named(name)

    def bank(self, signal: LinearSignal) -> list[LinearSignal]:
        """The signal, and its low-passed copy where filters are on."""
        return [signal] if self.pole is None else [signal, self.lag(signal, self.pole)]

    def rate_of(self, signal: LinearSignal) -> LinearSignal:
        """Of a combination of states."""
        return combination(signal.weights.values(), (self.rates[name] for name in signal.weights))

    def uses(self, source: str) -> bool:
        if source not in self.sources:
            self.sources.append(source)
        return source not in self.without

    def channel(self, *drivers: LinearSignal) -> LinearSignal:
        """A new unknown input, about as large as the drivers."""
        name = f"channel {len(self.drivers)}"
        self.drivers[name] = drivers
        return LinearSignal.named(name)

    def drive(self, signal: LinearSignal, drivers: Sequence[LinearSignal]) -> None:
        """Let the signal's channels be as large as these too."""
        for name in signal.weights.keys() & self.drivers.keys():
            self.drivers[name] = [*self.drivers[name], *drivers]

    def bound_by_sum(self, signal: LinearSignal, terms: Sequence[LinearSignal]) -> None:
        """|signal| <= the sum of |terms| at every instant.

        If diag(mu) - lam 1 1' is positive, lam (sum |t|)^2 <= sum mu t^2. That equals a multiplier
        per term, with a single channel.
        """
        lam, mus = self.inequalities.positive(), [self.inequalities.positive() for _ in terms]
        units = [LinearSignal.named(f"#{k}") for k in range(len(terms))]
        total = combination([1] * len(units), units)
        cone = [square([unit], mu) for unit, mu in zip(units, mus, strict=True)]
        self.inequalities.require([*cone, -square([total], lam)])
        self.supply += [square([term], mu) for term, mu in zip(terms, mus, strict=True)]
        self.supply.append(-square([signal], lam))

    def bound_gain(self, small: Sequence[LinearSignal], large: Sequence[LinearSignal]) -> None:
        """Every combination of `small` has at most the energy of the same one of `large`."""
        weights = self.inequalities.positive(len(small))
        self.supply += [square(large, weights), -square(small, weights)]

    def bound_sign(self, left: LinearSignal, right: LinearSignal) -> None:
        """The product's integral is at least 0."""
        self.supply.append(Product([left], self.inequalities.positive(), [right]))

    def within(
        self,
        source: str,
        centre: Iterable[float],
        radius: Iterable[float],
        of: Sequence[LinearSignal],
    ) -> LinearSignal:
        """A sum over `of`, with weights that vary at will within `radius` of `centre`."""
        terms = scaled_terms(radius, of)
        if not terms or not self.uses(source):
            return combination(centre, of)
        channel = self.channel(*terms)
        self.bound_by_sum(channel, terms)
        return combination(centre, of) + channel

    def matrix(self) -> Floats:
        """A, with every channel at zero."""
        return rows_of(list(self.rates.values()), list(self.rates))

    def sizes(self, given: dict[str, float], floors: dict[str, float]) -> dict[str, float]:
        """Typical sizes of all variables, from those of the inputs. They only steer the solver."""
        states, matrix = list(self.rates), self.matrix()
        inputs = [*given, *self.drivers]
        poles = abs(np.linalg.eigvals(matrix))
        points = 1j * np.r_[0, np.geomspace(poles.min(), poles.max(), 7)]
        forcing = rows_of(list(self.rates.values()), inputs)
        responses = np.linalg.solve(points[:, None, None] * np.eye(len(states)) - matrix, forcing)
        gains = abs(responses).max(axis=0)
        sizes = dict.fromkeys([*states, *inputs], 0.0) | given
        for _ in range(3):
            moved = np.linalg.norm(gains * [sizes[name] for name in inputs], axis=1)
            sizes |= {n: max(size, floors.get(n, 0)) for n, size in zip(states, moved, strict=True)}
            for name, drivers in self.drivers.items():
                sizes[name] = sum(driver.size(sizes) for driver in drivers)
        least = 1e-9 * min(size for size in sizes.values() if size)
        return {name: float(size or least) for name, size in sizes.items()}
