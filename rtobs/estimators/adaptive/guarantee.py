"""The observer's guarantee, extended to delayed states by a weighted maximum over the past.

With V = e'Pe, a step's proof gives V+ <= a V + supply + (the delay paths' multipliers times their
squared inputs). Those squares are at most b times the largest V of the last D steps; that holds
between steps too, since they are convex. Let W be the largest of rho^i V(i steps ago) for i up to
D. If a + b / rho^D <= rho, then W+ <= rho W + supply, however the delays vary. So W obeys what V
does without delays, and V <= W.
"""

import math
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy.linalg import eigvalsh

from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.observer.certificate import Alarm, Certificate
from rtobs.estimators.observer.error_system import error_system
from rtobs.estimators.observer.guarantee import LEVEL_OVER_SETTLED, Guarantee, require
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import StepProof
from rtobs.proofs.exact import Exact, is_positive_definite, round_up
from rtobs.proofs.rounding import SLACK


class DelayedGuarantee(Guarantee):
    plant: AdaptivePlant

    def __init__(self, plant: AdaptivePlant, network: Network, certificate: Certificate) -> None:
        super().__init__(plant, network, certificate)
        self.depth = math.ceil(plant.longest_delay)
        if plant.delay_paths:
            self.growth = self._delayed_growth()

    def check_steps(self) -> None:
        super().check_steps()
        plant, stored = self.plant, self.plant.running.stored.of_terms
        enough = (self.certificate.process_bound >= plant.unknown).all()
        require(enough, "its allowances leave out the unknown terms")
        # The argument takes the first inputs of a step for the paths, at no less than their size.
        for present in (None, *np.unique(plant.cycle, axis=0)) if plant.delay_paths else ():
            system = error_system(plant, self.network, self.bounds, present)
            for k, path in enumerate(plant.delay_paths, system.step.inputs.start):
                push = stored[:, path.column] * path.slope * plant.delayed_scale[path.state]
                require(
                    np.allclose(system.predicted[:, k], push, 1e-12, 1e-300),
                    "its inputs are not the delayed errors",
                )

    @cached_property
    def settled(self) -> float:
        if not self.plant.delay_paths:
            return super().settled
        supply = max(phase.regular.supply for phase in self.phases)
        return round_up(supply / (1 - Fraction(self.growth)))

    @cached_property
    def alarm(self) -> Alarm:
        """The plain one takes each delayed error to be within its scale, which it may exceed."""
        plain, plant = super().alarm, self.plant
        if not plant.delay_paths:
            return plain
        past = self.errors(LEVEL_OVER_SETTLED * self.settled * self._reach(self.growth))
        excess = float(max(1, *(past / plant.delayed_scale)[[e.state for e in plant.delay_paths]]))
        return plain.changed(start=excess * plain.start, floor=excess * plain.floor)

    @cached_property
    def irregular_growth(self) -> float:
        level, reach = LEVEL_OVER_SETTLED * Fraction(self.settled), self._reach(self.growth)
        growths = (
            SLACK
            * (round_up(proof.supply / level) + proof.growth + self._delay_gain(proof) * reach)
            for proof in (phase.irregular for phase in self.phases)
        )
        return max(1.0, *growths)

    @cached_property
    def initial(self) -> float:
        """The history starts full of the initial estimate, which no sample has corrected."""
        error = self.certificate.initial_error * bool(self.plant.delay_paths)
        past = (SLACK * float(error @ abs(phase.matrix) @ error) for phase in self.phases)
        return max(super().initial, *past)

    def _delayed_growth(self) -> float:
        """The least rho, by bisection; the end that is kept has passed the test."""
        a, b = self.growth, max(self._delay_gain(phase.regular) for phase in self.phases)

        def suffices(rho: float) -> bool:
            fed_back = SLACK * b * self._reach(rho)
            return math.isfinite(fed_back) and Fraction(a) + Fraction(fed_back) <= Fraction(rho)

        low, high = a, 1 - 1e-11
        require(suffices(high), "delayed errors may feed themselves")
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if suffices(middle) else (middle, high)
        return high

    def _reach(self, rho: float) -> float:
        """At least 1 / rho^D."""
        exponent = -self.depth * math.log(rho)
        return SLACK * math.exp(exponent) if exponent < 700 else math.inf

    def _delay_gain(self, proof: StepProof) -> float:
        """b: for each length of delay a share, checked exactly against every P, and their sum."""
        plant, total = self.plant, 0.0
        enough = proof.inputs.ndim == 1 and len(proof.inputs) >= len(plant.delay_paths)
        require(enough, "it has too few multipliers")
        for length in dict.fromkeys(path.length for path in plant.delay_paths):
            weights = [Fraction(0)] * self.size
            for path, multiplier in zip(plant.delay_paths, abs(proof.inputs), strict=False):
                if path.length is length:
                    weights[path.state] += (
                        Fraction(multiplier) / Fraction(plant.delayed_scale[path.state]) ** 2
                    )
            try:
                cost = np.diag([round_up(weight) for weight in weights])
                share = 1.0001 * max(eigvalsh(cost, phase.matrix)[-1] for phase in self.phases)
                margins = [Exact(phase.matrix) * float(share) - cost for phase in self.phases]
            except (ValueError, OverflowError):
                margins = []
            holds = bool(margins) and all(map(is_positive_definite, margins))
            require(holds, "its matrix does not bound the delayed errors")
            total += share
        return SLACK * total
