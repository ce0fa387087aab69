"""The three matrix inequalities: energy to energy, energy to peak, and peak to peak.

V is a quadratic form in all states. Each inequality makes V' plus the system's supply less than
what flows in; the supply's integral is never negative, so it drops out of the conclusion.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.keep_close.error_system import ErrorSystems
from rtobs.keep_close.system import ONE, System
from rtobs.proofs.exact import root_up, round_up
from rtobs.proofs.quadratic import LinearSignal, Product, Unknown, square

Kind = Literal["gamma", "sigma", "peak"]


@dataclass(frozen=True)
class Bound:
    """With z the target, r the references and T any time:

    gamma: the integral of z^2 up to T is at most value^2 times that of |r|^2, plus floor^2 T.
    sigma: z(T)^2 is at most the same expression.
    peak: |z(T)| is at most the value.
    """

    value: float
    floor: float = 0.0


class Problem:
    def __init__(
        self, systems: ErrorSystems, system: System, kind: Kind, target: LinearSignal
    ) -> None:
        self._systems, self._system, self._target = systems, system, target
        self._loop, self._unknowns = systems.loop, system.inequalities
        self._states = [LinearSignal.named(name) for name in system.rates]
        self._storage = self._unknowns.positive(len(self._states))
        self._reaches = [Fraction(self._loop.reach(node)) for node in self._loop.r]
        rising = [
            rate * 2 + state * system.decay
            for state, rate in zip(self._states, system.rates.values(), strict=True)
        ]
        spent = [Product(self._states, self._storage, rising), *system.supply]
        self._balance = [-product for product in spent]
        sides = (signal for p in spent for signal in (*p.left, *p.right))
        self._floor = None
        if any("one" in signal.weights for signal in sides):
            self._floor = self._unknowns.positive()
            self._balance.append(square([ONE], self._floor))
        self._squared = self._peak() if kind == "peak" else self._energy(kind)
        self._kind = kind

    def solve(self) -> Floats | None:
        loop, system = self._loop, self._system
        if np.linalg.eigvals(system.matrix()).real.max() >= -system.decay / 2:
            return None
        given = {f"reference {node}": loop.reach(node) for node in loop.r} | {"one": 1.0}
        floors = {f"model {node}": 0.01 * loop.reach(node) for node in loop.x}
        sizes = system.sizes(given, floors)
        cost = [(unknown, float(weight)) for unknown, weight in self._squared]
        if self._kind != "peak" and self._floor is not None:
            cost.append((self._floor, 1 / float(sum(reach**2 for reach in self._reaches))))
        return self._unknowns.minimise(cost, sizes, self._target.size(sizes) ** 2)

    def bound(self, x: Floats) -> Bound | None:
        """What the numbers prove, if anything."""
        if not self._unknowns.hold_at(x):
            return None
        squared = sum((Fraction(u.at(x).item()) * w for u, w in self._squared), Fraction(0))
        floor = self._floor is not None and self._kind != "peak" and self._floor.at(x).item()
        return Bound(root_up(round_up(squared)), root_up(floor) if floor else 0.0)

    def _energy(self, kind: Kind) -> list[tuple[Unknown, Fraction]]:
        gain, output = self._unknowns.positive(), -square([self._target], None)
        self._balance += [square([r], gain) for r in self._systems.references.values()]
        if kind == "gamma":
            self._balance.append(output)
        else:
            self._unknowns.require([square(self._states, self._storage), output])
        self._unknowns.require(self._balance)
        return [(gain, Fraction(1))]

    def _peak(self) -> list[tuple[Unknown, Fraction]]:
        """V starts below a level, and what flows in cannot lift it past that."""
        unknowns, unit = self._unknowns, [LinearSignal.named("#")]
        level = unknowns.positive()
        squared = [(level, Fraction(1))]
        inflow = [square(unit, level, self._system.decay)]
        covering = [square(self._states, self._storage), -square([self._target], None)]
        if self._floor is not None:
            inflow.append(-square(unit, self._floor))
        for r, reach in zip(self._systems.references.values(), self._reaches, strict=True):
            weight = unknowns.positive()
            self._balance.append(square([r], weight))
            inflow.append(-square(unit, weight, reach**2))
            if r.weights.keys() & self._target.weights.keys():
                direct = unknowns.positive()
                covering.append(square([r], direct))
                squared.append((direct, reach**2))
        for products in (self._balance, covering, inflow):
            unknowns.require(products)
        self._cover_start(level)
        return squared

    def _cover_start(self, level: Unknown) -> None:
        """The error and the filters start at 0, and the model anywhere in its initial box."""
        states = self._loop.spec.states
        starts = {f"model {n}": max(map(abs, s.initial)) for n, s in states.items() if s.initial}
        if not starts:
            return
        unit, weights = [LinearSignal.named("#")], [self._unknowns.positive() for _ in starts]
        start = [
            LinearSignal.named(name) if name in starts else LinearSignal()
            for name in self._system.rates
        ]
        pairs = list(zip(starts, weights, strict=True))
        sides = [square([LinearSignal.named(name)], weight) for name, weight in pairs]
        self._unknowns.require([*sides, -square(start, self._storage)])
        corner = [-square(unit, weight, Fraction(starts[name]) ** 2) for name, weight in pairs]
        self._unknowns.require([square(unit, level), *corner])
