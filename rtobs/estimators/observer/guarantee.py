"""Check an observer's certificate exactly, and work out what follows from it.

Regular steps give V+ <= growth V + supply, so V ends below `settled` = supply / (1 - growth).
In a cycle, `settled` and `growth` are the largest of any step, which is safe above `settled`.
For irregular steps take U = max(V, B) with B = 2 settled, and b = (1 + growth) / 2. A regular
step gives U+ <= max(b U, B) and an irregular one U+ <= g U. With the schedule's debt and
g b^(penalty - 1) <= 1, W = U b^debt never rises above max(W, B), and falls by b on each step
that is irregular or free of debt. So V <= max(V at the start, B) / b^debt throughout.

Local sectors and unwrapped angles hold by induction: while V is within that peak they hold for the
next step, whose proof then keeps V within it. The first step is bounded without either.

A start-up's gain must pass the network's own proofs, less the neurons' multipliers, so all this
holds whichever of the two runs in a step. Its first correction is bounded like the network's.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.base.records import require_shape
from rtobs.certificates.sectors import offset
from rtobs.estimators.observer.certificate import Alarm, Certificate
from rtobs.estimators.observer.error_system import ErrorSystem, NoiseBudget, error_system
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import Peaks, holding_error, rounding_budget
from rtobs.frame.schedule import LARGEST_DEBT
from rtobs.model.direct_sensors import direct_sensors
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import Step, StepProof, largest_values
from rtobs.proofs.exact import Exact, is_positive_definite, root_up, round_up
from rtobs.proofs.rounding import SLACK

LEVEL_OVER_SETTLED = 2


def total_bounds(
    plant: ObservedPlant, network: Network, process: Floats, rounding: NoiseBudget | None
) -> NoiseBudget:
    process = np.where(plant.unknown > 0, np.nextafter(process + plant.unknown, np.inf), process)
    sensor, at_rest = plant.model.noise.sensor_bound, offset(network)
    if rounding is None:
        return NoiseBudget(process=process, sensor=sensor, output=at_rest)
    process, sensor = SLACK * (process + rounding.process), SLACK * (sensor + rounding.sensor)
    return NoiseBudget(process=process, sensor=sensor, output=SLACK * (at_rest + rounding.output))


def without_neurons(proof: StepProof, count: int) -> StepProof:
    return proof.changed(sectors=proof.sectors[:-count]) if count else proof


class Guarantee:
    """The figures are true only once `check` has passed. Every one is rounded to the safe side."""

    def __init__(self, plant: ObservedPlant, network: Network, certificate: Certificate) -> None:
        self.plant, self.certificate, self.phases = plant, certificate, certificate.phases
        self.network, self.size = network.rounded(plant.model.precision), len(network.output)
        self._require_shapes()
        start, n = certificate.start, plant.model.state_space.error_size
        stand_ins = start.networks(network, n) if start else ()
        self.stand_ins = [each.rounded(plant.model.precision) for each in stand_ins]
        networks = self.network, *self.stand_ins
        finite = all(np.isfinite(matrix).all() for each in networks for matrix in each.matrices)
        require(finite, "a weight overflows the design's precision")
        process, rounding = certificate.process_bound, certificate.rounding
        self.bounds = total_bounds(plant, self.network, process, rounding)
        self.growth = max(phase.regular.growth for phase in self.phases)
        require(0 < self.growth < 1 - 1e-12, "its decay rate is not positive")

    def with_region(self, **changes: object) -> "Guarantee":
        """For a certificate that differs in anything but its proofs and bounds."""
        other = type(self)(self.plant, self.network, self.certificate.changed(**changes))
        other._any_samples = self._any_samples
        other._first = self._first
        other._inverses = self._inverses
        return other

    def check_steps(self) -> None:
        for phase in self.phases:
            after = phase.matrix
            definite = np.array_equal(after, after.T) and is_positive_definite(Exact(after))
            require(definite, "its matrix is not symmetric and positive definite")
        for network in (self.network, *self.stand_ins[1:]):
            self._check_cycle(network)

    def _check_cycle(self, network: Network) -> None:
        cycle, absent = self.plant.cycle, sum(self.network.widths) - sum(network.widths)
        regulars = {due.tobytes(): self._system(due, network) for due in np.unique(cycle, axis=0)}
        any_samples = self._any_samples if network is self.network else self._system(None, network)

        def holds(proof: StepProof, system: ErrorSystem, k: int) -> bool:
            own = without_neurons(proof, absent)
            return own.holds(system.step, self.phases[k - 1].matrix, self.phases[k].matrix)

        for k, (phase, due) in enumerate(zip(self.phases, cycle, strict=True)):
            require(holds(phase.regular, regulars[due.tobytes()], k), "the error need not shrink")
            covered = holds(phase.irregular, any_samples, k)
            require(covered, "a missed sample may cost more than it states")

    def check(self) -> None:
        self.check_steps()
        certificate = self.certificate
        enough = self.least_penalty <= certificate.penalty
        fits = certificate.penalty * certificate.missed_in_a_row <= LARGEST_DEBT
        require(enough and fits, "it allows too many missed samples")
        require(self.angles_stay_unwrapped, "an angle's innovation may exceed half a turn")
        require(self.neurons_stay_in_reach, "a neuron may leave the range of its local sector")
        require(self.rounding_is_covered, "rounding may exceed its allowance")
        stored, due_alarm = certificate.alarm, self.alarm.model_dump()
        same = stored and all(np.allclose(due_alarm[key], value, 1e-6, 0) for key, value in stored)
        require(bool(same), "its status flags do not match its bounds")

    @cached_property
    def settled(self) -> float:
        proofs = (phase.regular for phase in self.phases)
        return round_up(max(proof.supply / (1 - Fraction(proof.growth)) for proof in proofs))

    @property
    def decay_rate(self) -> float:
        """Of the error, per second."""
        return -math.log(self.growth) / 2 / self.plant.model.dt / SLACK

    @cached_property
    def irregular_growth(self) -> float:
        level = LEVEL_OVER_SETTLED * Fraction(self.settled)
        growths = (Fraction(p.irregular.growth) + p.irregular.supply / level for p in self.phases)
        return max(1.0, round_up(max(growths)))

    @property
    def repayment(self) -> float:
        """-log b."""
        return -math.log1p((self.growth - 1) / 2)

    @property
    def least_penalty(self) -> int:
        return 1 + math.ceil(min(SLACK * math.log(self.irregular_growth) / self.repayment, 1e18))

    @property
    def debt_factor(self) -> float:
        """How much larger V can be at the debt's limit."""
        debt = self.certificate.penalty * self.certificate.missed_in_a_row
        return SLACK * math.exp(self.repayment * debt) if self.repayment * debt < 700 else math.inf

    @cached_property
    def initial(self) -> float:
        """V after the first correction. A late first sample starts a run in any phase."""
        phases = self.phases if direct_sensors(self.plant.model) else self.phases[:1]
        weights = np.abs([phase.matrix for phase in phases])
        return SLACK * max(float((e @ weights @ e).max()) for e in self._first_boxes)

    @property
    def first_errors(self) -> Floats:
        """The largest errors after the first correction."""
        return np.asarray(np.max(self._first_boxes, axis=0))

    @cached_property
    def _first_boxes(self) -> list[Floats]:
        firsts = [self._first, *(self._system(None, each, False) for each in self.stand_ins[:1])]
        return [self._in_first_step(first.step.following, first) for first in firsts]

    def exact_steps(self, bounds: NoiseBudget | None = None) -> list[Step]:
        """The regular steps of the cycle. Equal ones are the same object."""
        patterns, phases = np.unique(self.plant.cycle, axis=0, return_inverse=True)
        given = self.plant, self.network, bounds or self.bounds
        steps = [error_system(*given, due, Exact, True, self.certificate.reach) for due in patterns]
        return [steps[pattern].step for pattern in phases]

    @property
    def peak(self) -> float:
        return SLACK * self.debt_factor * max(self.initial, LEVEL_OVER_SETTLED * self.settled)

    def errors(self, level: float) -> Floats:
        """The largest error in each state, filter states included, while V <= level."""
        return self.on_ellipsoid(level)(Exact(np.eye(self.size)))

    @cached_property
    def peaks(self) -> Peaks:
        later, first, limit = self._any_samples, self._first, self.on_ellipsoid(self.peak)
        pairs = (later.predicted, first.predicted), (later.innovations, first.innovations)
        predicted, innovations = (
            np.maximum(largest_values(later.step, rows, limit), self._in_first_step(at_first))
            for rows, at_first in pairs
        )
        return Peaks(self.errors(self.peak), predicted, innovations)

    @property
    def angles_stay_unwrapped(self) -> bool:
        assumed = self.plant.assumed
        return not (assumed.has_periodic_sensor and assumed.may_wrap(self.peaks.innovations).any())

    @property
    def neuron_peaks(self) -> Floats:
        """How far each neuron's argument can move from rest, after the first step."""
        step = self._any_samples.step
        own = np.eye(len(step.low))[len(step.low) - sum(self.network.widths) :]
        return largest_values(step, own @ step.arguments, self.on_ellipsoid(self.peak))

    @property
    def neurons_stay_in_reach(self) -> bool:
        reach = self.certificate.reach
        return reach is None or bool((self.neuron_peaks <= reach).all())

    @property
    def rounding_is_covered(self) -> bool:
        allowed = self.certificate.rounding
        if allowed is None or not self.plant.is_bounded:
            return allowed is None
        if self.certificate.only_holding:
            enough = (self.holding.process <= allowed.process).all()
            return bool(enough) and not self.plant.model.precision.is_fixed
        needed = self.rounding_within(self.peaks)
        return all((getattr(needed, key) <= limit).all() for key, limit in allowed)

    @cached_property
    def holding(self) -> NoiseBudget:
        """The allowance for holding nonlinear terms over a step, where the ranges are complete."""
        with np.errstate(all="ignore"):
            process = SLACK * holding_error(self.plant)
        sensor, output = 0 * self.bounds.sensor, 0 * self.bounds.output
        return NoiseBudget.model_construct(process=process, sensor=sensor, output=output)

    def rounding_within(self, peaks: Peaks) -> NoiseBudget:
        """For the network, and for whatever stands in for it."""
        own, *others = (
            rounding_budget(self.plant, each, peaks) for each in (self.network, *self.stand_ins)
        )
        return own.changed(output=np.max([b.output for b in (own, *others)], axis=0))

    @cached_property
    def alarm(self) -> Alarm:
        # An innovation's bound is affine in sqrt(V), so its ratio at the floor holds above it too.
        floor, system = math.sqrt(LEVEL_OVER_SETTLED * self.settled), self._any_samples
        limits = largest_values(system.step, system.innovations, self.on_ellipsoid(floor**2))
        first = self._in_first_step(self._first.innovations)
        decay = math.exp(-self.repayment / 2)
        start = max(floor, math.sqrt(self.initial) / decay, floor * max(first / limits))
        unit, growth = limits[0] / floor, math.sqrt(self.irregular_growth)
        gains = limits / limits[0]  # In the first sensor's unit, which saves it a product.
        return Alarm(start=start * unit, decay=decay, floor=limits[0], growth=growth, gains=gains)

    @cached_property
    def _any_samples(self) -> ErrorSystem:
        return self._system(None, self.network)

    @cached_property
    def _first(self) -> ErrorSystem:
        return self._system(None, self.network, predict=False)

    def _system(
        self, present: NDArray[np.bool_] | None, network: Network, predict: bool = True
    ) -> ErrorSystem:
        reach = self.certificate.reach
        return error_system(self.plant, network, self.bounds, present, Exact, predict, reach)

    @cached_property
    def _inverses(self) -> list[Exact]:
        return [Exact(phase.matrix).inverse() for phase in self.phases]

    def _in_first_step(self, rows: Exact, first: ErrorSystem | None = None) -> Floats:
        box = np.zeros(self.size)
        box[: len(self.certificate.initial_error)] = self.certificate.initial_error
        return largest_values(
            (first or self._first).step, rows, lambda part: abs(part.floats()) @ box
        )

    def on_ellipsoid(self, level: float) -> Callable[[Exact], Floats]:
        def largest(rows: Exact) -> Floats:
            squares = np.max([(rows @ y).row_products(rows) for y in self._inverses], axis=0)
            return np.array([root_up(SLACK * level * square) for square in squares])

        return largest

    def _require_shapes(self) -> None:
        certificate, model = self.certificate, self.plant.model
        n, m = model.state_space.error_size, model.sensor_space.error_size
        require(len(self.phases) == len(self.plant.cycle), "it is for other sensor periods")
        sizes = [(certificate.process_bound, n), (certificate.initial_error, n)]
        if rounding := certificate.rounding:
            sizes += [(rounding.process, n), (rounding.sensor, m), (rounding.output, self.size)]
        if certificate.reach is not None:
            sizes.append((certificate.reach, sum(self.network.widths)))
        if certificate.alarm:
            sizes.append((certificate.alarm.gains, m))
        for bound, length in sizes:
            require((require_shape("certificate", bound, length) >= 0).all(), "a bound is negative")
        for phase in self.phases:
            require_shape("certificate.phases.matrix", phase.matrix, self.size, self.size)


def require(condition: bool | np.bool_, complaint: str) -> None:
    if not condition:
        raise CheckFailed(f"the certificate does not hold: {complaint}. Run `rtobs design` again.")
