"""From proved stages to what holds for the supervised estimate."""

from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import initial_bound
from rtobs.certificates.wide_ranges import rounding_stands_apart
from rtobs.estimators.supervisor.bounds import ErrorBounds, Recursion, Rounding
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import ProvedStage
from rtobs.estimators.supervisor.roundoff import first_rounding, rounding_within, state_sides
from rtobs.estimators.supervisor.slopes import UP
from rtobs.estimators.supervisor.stored import Misses, SupervisorNumbers, Tube

_STARTS = (16, 12, 8, 6, 5, 4, 3, 2, 1.5, 1, 0.5, 0.2, 0.1, 0.01, 0.001)
_HEADROOM = 2.0


@dataclass(frozen=True)
class LimitBounds:
    """In the limit."""

    observer: ErrorBounds
    error: Floats
    """Of the supervised estimate."""
    decay: float


@dataclass(frozen=True)
class SupervisorGuarantee:
    on_schedule: LimitBounds
    with_misses: LimitBounds | None
    start: Floats | None
    """The largest first error, where the certificate is regional."""
    covers_rounding: bool
    first_error: Floats
    peak: Floats
    """Of the supervised estimate on schedule, from a first error within `first_error`."""
    with_rounding: Floats | None = None


def guarantee(
    numbers: SupervisorNumbers, plant: SupervisedPlant, stages: list[ProvedStage]
) -> SupervisorGuarantee:
    _require_ordinary_sizes(numbers.tube, plant)
    with np.errstate(over="ignore", invalid="ignore"):
        found = _Analysis(numbers, plant, stages).guarantee()
    if not np.isfinite((found.with_misses or found.on_schedule).error).all():
        raise CheckFailed("The certificate is not valid: its error bounds are not finite.")
    return found


def _require_ordinary_sizes(tube: Tube, plant: SupervisedPlant) -> None:
    """An infinite level never fades, and an infinite radius holds nothing."""
    inverses = (1 / scale for scale in tube.innovation_scale)
    capping = (tube.cap.level, *tube.cap.innovations) if tube.cap else ()
    numbers = tube.first_level, *capping, *tube.reach, *tube.innovation_scale, *inverses
    if max(numbers) > plant.absurd:
        raise CheckFailed(
            "The certificate is not valid: a number of the supervisor's tube is too large or too"
            f" small for {plant.model.precision.name}."
        )


class _Analysis:
    def __init__(
        self, numbers: SupervisorNumbers, plant: SupervisedPlant, stages: list[ProvedStage]
    ) -> None:
        self.numbers, self.plant, self.stages = numbers, plant, stages
        self.misses = numbers.misses if numbers.misses.limit else None

    def guarantee(self) -> SupervisorGuarantee:
        plant = self.plant
        start = self._largest_start() if plant.assumed.has_periodic_sensor else None
        exact = self._with(Rounding(), None, start)
        if plant.without_range or not (found := self._rounding(start)):
            return exact
        whole = self._with(*found, start)
        if rounding_stands_apart(plant.model, exact.on_schedule.error, whole.on_schedule.error):
            return replace(exact, with_rounding=whole.on_schedule.error)
        return whole

    def _with(
        self, rounding: Rounding, sizes: Floats | None, start: Floats | None
    ) -> SupervisorGuarantee:
        plant = self.plant

        def limit(misses: Misses | None) -> LimitBounds:
            return self._outcome(
                Recursion(plant, self.stages, rounding, misses).bounds(), sizes, misses
            )

        first = self._first_error(start)
        begun = first + (0 if sizes is None else first_rounding(plant))
        early = Recursion(plant, self.stages, rounding, None).bounds(begun)
        peak = self._outcome(early, sizes, None, self.numbers.tube.first_level).error
        lossy = limit(self.misses) if self.misses else None
        return SupervisorGuarantee(limit(None), lossy, start, sizes is not None, first, peak)

    def _first_error(self, largest: Floats | None) -> Floats:
        usual = initial_bound(self.plant.model)
        return np.asarray(usual if largest is None else np.minimum(usual, largest))

    def _always(self, rounding: Rounding, start: Floats) -> ErrorBounds:
        return Recursion(self.plant, self.stages, rounding, self.misses).bounds(start)

    def _never_wraps(self, bounds: ErrorBounds) -> bool:
        return not self.plant.assumed.may_wrap(bounds.innovation).any()

    def _largest_start(self) -> Floats:
        """An innovation beyond half a turn would be taken for another, so none may get there."""
        model = self.plant.model
        recursion = Recursion(self.plant, self.stages, Rounding(), self.misses)
        for multiple in _STARTS:
            start = multiple * np.maximum(model.noise.initial_std, self.plant.noise_bound(None) / 4)
            if self._never_wraps(bounds := recursion.bounds(start)):
                return np.asarray(start)
        worst = int(np.argmax(self.plant.assumed.may_wrap(bounds.innovation)))
        raise CheckFailed(
            f"No certificate: the innovation of the angle sensors.{model.sensors[worst]} may reach"
            f" {bounds.innovation[worst]:.3g}, and past half a turn it is taken for another."
            " Shorten its period, or lower noise_bound for it or for the states that it measures."
        )

    def _rounding(self, start: Floats | None) -> tuple[Rounding, Floats] | None:
        """Suppose bounds with headroom, find the rounding within them, and see that they hold."""
        if start is None:
            start = np.array([side.high - side.low for side in state_sides(self.plant)]) * UP
        start = start + first_rounding(self.plant)
        exact = self._always(Rounding(), start)
        supposed = replace(
            exact,
            anywhere=_HEADROOM * exact.anywhere,
            innovation=_HEADROOM * exact.innovation,
            heard=_HEADROOM * exact.heard,
        )
        rounding, sizes = rounding_within(self.numbers, self.plant, self.stages, supposed)
        found, tube = self._always(rounding, start), self.numbers.tube
        holds = (
            (found.anywhere <= supposed.anywhere).all()
            and (found.innovation <= supposed.innovation).all()
            and (found.heard <= supposed.heard).all()
            and self._never_wraps(found)
            # Beyond this the code would treat a value as an overflow.
            and max(*sizes, *supposed.heard, *(supposed.heard / tube.innovation_scale))
            < self.plant.absurd / 100
        )
        return (rounding, sizes) if holds else None

    def _outcome(
        self, observer: ErrorBounds, sizes: Floats | None, misses: Misses | None, least: float = 0
    ) -> LimitBounds:
        model, tube = self.plant.model, self.numbers.tube
        unit = model.precision.roundoff
        levels = observer.heard / tube.innovation_scale
        if cap := tube.cap:
            ordinary = observer.heard * (1 + 16 * unit) < cap.innovations
            levels = np.where(ordinary, np.minimum(levels, cap.level), levels)
        # Among subnormal numbers the level may stop fading.
        level = max(least, levels.max()) + model.precision.smallest_normal
        if misses:
            level *= 1 + misses.widening * misses.limit
        error = observer.error + np.array(tube.reach) * level * (1 + 16 * unit)
        if sizes is not None:
            error += 16 * unit * (sizes + 2 * model.state_space.periods)
        memory = tube.memory * (1 + 4 * unit)
        if not memory < 1:
            raise CheckFailed("The certificate is not valid: the supervisor's level does not fade.")
        return LimitBounds(observer, error * UP, max(observer.decay, memory))
