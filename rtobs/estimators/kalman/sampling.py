"""How a filter takes its samples: as they arrive, through their gates, and again from a window."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.matrices import nonzero
from rtobs.estimators.estimator import own_keys
from rtobs.estimators.kalman.equations import Sensing
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.health import Health
from rtobs.estimators.kalman.huber import PullLimits
from rtobs.estimators.kalman.window import Stage, Window
from rtobs.frame.arrivals import arrivals
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.ages import sample_age
from rtobs.model.noise import Levels
from rtobs.model.space import Space

NEVER = constant(False, BOOL)
NO_SCALES = as_exprs([])
LEAST_NOISE_SHARE = 0.1  # Of the prediction's variance, for a sensor that is underweighted.

Listener = Callable[[int, Expr, Expr], None]
"""Called with a sensor's index, the innovation of its update and that innovation's variance."""


@dataclass(frozen=True)
class Sample:
    """A sensor's reading against the model, linearised at a point."""

    sensor: int
    residual: Expr
    row: Exprs
    space: Space
    factor: Value = 1.0
    """On the sensor's `noise_std`."""

    def innovation(self, belief: Gaussian, smoothed: bool = False) -> Expr:
        """On the turn that is nearest to the belief, or to a `smoothed` point."""
        innovation = self.residual - ops.dot(self.row, belief.shift.read())
        is_nearest = smoothed or innovation is self.residual
        return innovation if is_nearest else self.space.nearest(self.sensor, innovation)


class Sampling:
    """`levels` is called inside each function that is recorded, so it may read parameters."""

    def __init__(self, frame: Frame, levels: Callable[[], Levels], robust: bool) -> None:
        self.frame, self.program, self.model = frame, frame.program, frame.model
        model, self.levels, self.sensing = frame.model, levels, Sensing(frame.model)
        varying = [j for j, f in enumerate(model.formulas.sensor_factors) if not f.is_constant]
        self._factor_slots = {j: k for k, j in enumerate(varying)}
        self.is_huber = [robust and s.loss == "huber" for s in model.spec.sensors.values()]
        self.underweighted: Sequence[int] = ()
        limits = len(model.measures) * any(self.is_huber)
        self.pulls = PullLimits(self.program, limits)
        # A likelihood needs every sample: with a gate, it would gain by leaving them out.
        self.health = None if self.program.flat else Health(frame)
        is_certified = own_keys(model).get("certify")
        frame.screen.allows_jitter = not is_certified
        frame.flags_ranges = bool(self.health) and not is_certified
        # A late sample is judged when it is first used; until then its limit is NaN.
        self._is_judged_late = [
            bool(delay and (huber or self.health))
            for delay, huber in zip(model.sensor_delay, self.is_huber, strict=True)
        ]
        # What a window must keep of each step in order to run it again.
        self.fields = {
            "point": model.state_space.size,
            "samples": len(model.measures),
            "factors": len(varying),
            "limits": limits or len(model.measures) * any(self._is_judged_late),
            "sensed": len(self.sensing.terms),
        }

    def pace_of(self, stage: Stage) -> Expr:
        """The length of its step, over `dt`."""
        return constant(1)

    def sensed(self, u: Exprs) -> Exprs:
        return self.sensing.evaluate(u, self.levels().parameters)

    def reset(self) -> None:
        """Forget how the sensors have behaved."""
        self.pulls.reset()
        if self.health:
            self.health.reset()

    def sample(self, sensor: int, value: Expr, point: Exprs, sensed: Exprs) -> Sample:
        self.program.names.stand_for([*point, *sensed], [*self.model.x, *self.sensing.terms])
        expected, row = self.sensing.linearised(sensor, point, sensed)
        for state, slope in zip(self.model.errors, row, strict=True):
            self.program.named(f"H_{self._name(sensor)}_{state}", slope)
        space = self.model.sensor_space
        return Sample(sensor, space.nearest(sensor, value - expected), row, space)

    def arriving(self, sensor: int, value: Expr, point: Exprs, sensed: Exprs) -> Iterator[Sample]:
        """Record the caller's loop body for a new sample that is usable, and flag a bad one."""
        sample = self.sample(sensor, value, point, sensed)
        is_usable = self._is_defined(sample, value, self.frame.is_usable(value))
        for _ in self.heard(sensor, value, is_usable, sample.residual):
            yield sample

    def heard(
        self, sensor: int, value: Expr, is_usable: Expr, innovation: Value = 0.0
    ) -> Iterator[None]:
        """As `arriving`, for a caller who judges the sample and knows its innovation."""
        self.program.note(f"Take the sample of {self._name(sensor)}.")
        with self.program.when(is_usable, usually=True):
            self.frame.innovation[sensor] = innovation
            is_frozen = self.health.hear(sensor, value) if self.health else NEVER
            with nullcontext() if is_frozen is NEVER else self.program.when(~is_frozen):
                yield
        with self.program.otherwise():
            self.frame.innovation[sensor] = 0.0
            if self.health:
                self.health.miss(sensor, value)

    def open(self, stage: Stage, point: Exprs) -> None:
        """Begin a stage that has no samples yet."""
        self.program.note("Open a stage that has no samples yet.")
        stage["point"].write(point)
        stage["samples"].write(math.nan)
        stage["sensed"].write(0.0)

    def taken_at(self, window: Window, sensor: int, u: Exprs, value: Expr) -> Iterator[Expr]:
        """Record the caller's loop body for a late sample's slot, unless it precedes the start."""

        def pace(k: Expr) -> Expr:
            known = self.program.local("pace", initial=1.0)
            with self.program.when(window.reaches(k + 1)):
                known.set(self.pace_of(window.at(window.slot(k + 1))))
            return known.get()

        self.program.note(f"Find the step at which {self._name(sensor)} was sampled.")
        age = sample_age(self.program, self.model, sensor, self.model.bind(u=u), pace)
        with self.program.when(window.reaches(age)):
            yield window.before(window.newest.get(), age)
        if self.model.spec.varying_dt and self.health:
            with self.program.otherwise(), self.program.when(window.is_full()):
                # The steps have been too short for the window to reach back to it.
                self.health.miss(sensor, value)

    def store_late(self, window: Window, u: Exprs, y: Array) -> Expr:
        """Put each delayed sample in the stage at which it was taken. Return whether any came."""
        samples, factors = arrivals(
            self.frame, u, y, window.at(window.newest.get())["point"].read()
        )
        arrived = self.program.local("arrived", kind=INT, initial=0)
        for j, delay in enumerate(self.model.sensor_delay):
            if not delay:
                continue
            self.frame.innovation[j] = 0.0
            for slot in self.taken_at(window, j, u, samples[j]):
                stage = window.at(slot)
                for _ in self.arriving(
                    j, samples[j], stage["point"].read(), stage["sensed"].read()
                ):
                    self._keep(stage, j, samples[j], factors[j])
                    if self._is_judged_late[j]:
                        stage["limits"][j] = math.nan
                    arrived.set(1)
        return arrived.get() > 0

    def prompt_samples(self, samples: Array | Exprs) -> Iterator[tuple[int, Expr]]:
        """Record the caller's loop body for each sensor with no delay, on the steps that it has."""
        frame = self.frame
        for j, delay in enumerate(self.model.sensor_delay):
            if not delay and j not in frame.turns.sensors:
                yield j, samples[j]
        for last in frame.turns.last.read():
            self.program.note("Of the last turn, only an inconsistency stands.")
            frame.innovation[last] = 0.0
            frame.screen.keep_only(last, Status.INCONSISTENT)
        for j in frame.turns.present():
            frame.screen.keep_only(j, 0)
            yield j, frame.screen.unsaturated(j, samples[j])

    def use_prompt(
        self,
        belief: Gaussian,
        point: Exprs,
        u: Exprs,
        y: Array,
        scales: Exprs,
        stage: Stage | None,
        listener: Listener | None = None,
    ) -> None:
        """Use the samples that have no delay, and keep them in `stage` if there is one."""
        samples, factors = arrivals(self.frame, u, y, point)
        for j, value in self.prompt_samples(samples):
            for sample in self.arriving(j, value, point, self.sensed(u)):
                weighed = replace(sample, factor=factors[j])
                limits = stage["limits"] if stage else None
                for _ in self._admitted(belief, weighed, scales):
                    self.update(belief, weighed, scales, listener, limits)
                    if stage:
                        self._keep(stage, j, value, factors[j])

    def use_new(self, belief: Gaussian, sample: Sample) -> None:
        """Use a sample if it passes its gate, in a filter with fixed weights."""
        for _ in self._admitted(belief, sample, NO_SCALES):
            self.update(belief, sample, NO_SCALES)

    @contextmanager
    def stored(self, sensor: int, value: Expr, point: Exprs, sensed: Exprs) -> Iterator[Sample]:
        """Record the caller's block for a sample that was kept, unless it is NaN."""
        sample = self.sample(sensor, value, point, sensed)
        self.program.note(f"Use the sample of {self._name(sensor)} that was kept, if there is one.")
        with self.program.when(self._is_defined(sample, value, ~ops.is_nan(value))):
            yield sample

    def update(
        self,
        belief: Gaussian,
        sample: Sample,
        scales: Exprs,
        listener: Listener | None = None,
        limits: Array | None = None,
    ) -> None:
        """Use a sample for the first time. `limits` keeps what `reuse` needs of Huber's loss."""
        self.program.note(
            f"Update the covariance and the estimate with {self._name(sample.sensor)}."
        )
        j, innovation = sample.sensor, sample.innovation(belief)
        variance = self._weighed(belief, sample, scales)
        if listener or self.is_huber[j]:
            own = belief.variance(sample.row)
        if listener:
            listener(j, innovation, own + variance)
        if self.is_huber[j]:
            threshold = self.levels().huber_threshold[j]
            limit = self.pulls.decide(j, threshold, innovation, own + variance, variance)
            variance = ops.maximum(abs(innovation) / limit - own, variance)
            if limits is not None:
                limits[j] = limit
        belief.observe(sample.row, innovation, variance)

    def reuse(
        self,
        belief: Gaussian,
        stage: Stage,
        point: Exprs,
        smoothed: bool,
        listener: Listener | None = None,
    ) -> None:
        """Use a stage's samples. Huber's loss weighs them by their errors at a `smoothed` point."""
        scales, limits = stage["scales"].read(), stage["limits"]
        for j in range(len(self.model.measures)):
            with self.stored(j, stage["samples"][j], point, stage["sensed"].read()) as kept:
                sample = replace(kept, factor=self._factor(stage, j))
                is_new = ops.is_nan(limits[j]) if self._is_judged_late[j] else NEVER
                if is_new is NEVER:
                    self._use_again(belief, sample, scales, limits, smoothed, listener)
                    continue
                with self.program.when(is_new):
                    value, stage["samples"][j], limits[j] = stage["samples"][j], math.nan, 0.0
                    for _ in self._admitted(belief, sample, scales):
                        self.update(belief, sample, scales, listener, limits)
                        stage["samples"][j] = value
                with self.program.otherwise():
                    self._use_again(belief, sample, scales, limits, smoothed, listener)

    def _name(self, sensor: int) -> str:
        return [*self.model.spec.sensors][sensor]

    def _admitted(self, belief: Gaussian, sample: Sample, scales: Exprs) -> Iterable[None]:
        if not self.health:
            return [None]
        spread = belief.spread(sample.row, self._variance(sample, scales))
        return self.health.admitted(sample.sensor, sample.innovation(belief), spread)

    def _keep(self, stage: Stage, sensor: int, value: Expr, factor: Expr) -> None:
        stage["samples"][sensor] = value
        if sensor in self._factor_slots:
            stage["factors"][self._factor_slots[sensor]] = factor

    def _factor(self, stage: Stage, sensor: int) -> Expr:
        factor: Expr = self.model.formulas.sensor_factors[sensor]
        return factor if factor.is_constant else stage["factors"][self._factor_slots[sensor]]

    def _variance(self, sample: Sample, scales: Exprs) -> Expr:
        sensor = sample.sensor
        std: Expr = self.levels().sensor_std[sensor] * sample.factor
        variance: Expr = std * std * (scales[sensor] if len(scales) else 1.0)
        return self.program.named(f"R_{self._name(sensor)}", variance)

    def _weighed(self, belief: Gaussian, sample: Sample, scales: Exprs) -> Expr:
        """The variance with which it enters the update."""
        variance = self._variance(sample, scales)
        if belief.FLOOR and nonzero(sample.row).sum() > 1:  # Or it would undo the floor.
            variance += belief.FLOOR * ops.dot(sample.row * sample.row, belief.diagonal.read())
        if sample.sensor not in self.underweighted:
            return variance
        return ops.maximum(variance, LEAST_NOISE_SHARE * belief.variance(sample.row))

    def _use_again(
        self,
        belief: Gaussian,
        sample: Sample,
        scales: Exprs,
        limits: Array,
        smoothed: bool,
        listener: Listener | None,
    ) -> None:
        j, innovation = sample.sensor, sample.innovation(belief, smoothed)
        variance = self._weighed(belief, sample, scales)
        if listener:
            listener(j, innovation, belief.variance(sample.row) + variance)
        if self.is_huber[j] and smoothed:
            variance = ops.maximum(abs(sample.residual) / limits[j], variance)
        elif self.is_huber[j]:
            needed = abs(innovation) / limits[j] - belief.variance(sample.row)
            variance = ops.maximum(needed, variance)
        belief.observe(sample.row, innovation, variance)

    def _is_defined(self, sample: Sample, value: Expr, if_linear: Expr) -> Expr:
        """A sensor's equation may have no value at the point, as log(x) has none below zero."""
        varying = [abs(slope) for slope in sample.row if not slope.is_constant]
        if not varying:
            return if_linear
        return self.frame.is_usable(ops.total([abs(value), abs(sample.residual), *varying]))
