"""The observer's work in each step."""

from collections.abc import Iterable, Sequence

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, as_exprs, constant
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.schedule import Schedule
from rtobs.frame.status import Status
from rtobs.networks.network import Network


class ObserverSteps(Steps):
    """In training, `weights` replace the network's own, and there is no certificate to watch."""

    def __init__(
        self,
        frame: Frame,
        plant: ObservedPlant,
        network: Network,
        certificate: Certificate | None = None,
        weights: Sequence[Array] = (),
    ) -> None:
        self.frame, self.program, self.model = frame, frame.program, frame.model
        self.plant, self.network, self.weights = plant, self._held(network), weights
        self.store = EstimateStore(self.program, plant.assumed.space)
        filters = len(network.output) - self.model.state_space.error_size
        self.filters = self.program.state("filter", filters, doc="Filtered innovations.")
        self.watch = _Watch(frame, plant, certificate) if certificate else None
        self.start = certificate.start if certificate else None
        if self.start:
            doc = "Corrections that the start-up still has to make."
            self.starting = self.program.state("starting", kind=INT, doc=doc)

    def init(self, x0: Exprs) -> None:
        self.store.reset(x0)
        self.filters.write(0.0)
        if self.start:
            self.starting.set(self.start.steps)
        if self.watch:
            self.watch.reset()

    def place(self, state: int, value: Expr) -> None:
        self.store.place(state, value)
        self.filters.write(0.0)  # The certificate starts afresh, and they hold the old error.
        if self.start:
            self.starting.set(self.start.steps)
        if self.watch:
            self.watch.restart_alarm()

    def correct(self, u: Exprs, y: Array) -> Exprs:
        program, n = self.program, self.model.state_space.error_size
        expected = self.plant.sensing.at(self.model, self.store.read(), u)
        irregular = program.local("irregular", kind=INT, initial=0)
        innovations = as_exprs(
            [self._innovation(j, y[j], expected[j], irregular) for j in range(len(y))]
        )
        program.note("Publish the innovations.")
        self.frame.innovation.write(innovations)
        if self.watch:
            self.watch.account(irregular.get() > 0)
        program.note("Correct the estimate by the observer's gain or network.")
        filters = self.filters.read()
        update = self._correction(np.r_[innovations, filters])
        for name, change in zip(self.model.errors, update, strict=False):
            program.named(f"correction_{name}", change)
        self.filters.write(filters + update[n:])
        self.store.add(update[:n])
        if self.watch:
            self.watch.check_ranges([*self.model.x, *self.model.u], [*self.store.read(), *u])
        return self.store.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.program.note("Predict the next step.")
        self.store.settle(self.change(self.store.read(), u))
        if self.watch:
            self.watch.check_ranges(self.model.u, u)
            self.watch.schedule.advance()
        return self.store.rounded.read()

    def change(self, x: Exprs, u: Exprs) -> Exprs:
        return self.plant.change.at(self.model, x, u)

    def _held(self, network: Network) -> Network:
        precision = self.program.precision
        return network.rounded(precision) if precision.is_fixed else network

    def _correction(self, inputs: Exprs) -> Exprs:
        program, network = self.program, self.network
        if not self.start:
            return network.record(program, inputs, self.weights)
        first, gain = map(self._held, self.start.networks(network, len(self.model.errors)))
        update, left = program.local("update", len(network.output)), self.starting.get()
        with program.when(left > 0):
            program.note("The start-up has gains of its own.")
            self.starting.set(left - 1)
            with program.when(left < self.start.steps):
                update.write(gain.record(program, inputs))
            with program.otherwise():
                update.write(first.record(program, inputs))
        with program.otherwise():
            update.write(network.record(program, inputs))
        return update.read()

    def _innovation(self, sensor: int, sample: Expr, expected: Expr, irregular: Array) -> Expr:
        program, frame, raw = self.program, self.frame, sample - expected
        name = self.model.sensors[sensor]
        program.note(f"The innovation of {name}. It is 0 if the sample is missing or absurd.")
        raw = ops.select(frame.is_usable(raw), self.model.sensor_space.nearest(sensor, raw), raw)
        used = program.local("innovation", initial=raw).named([name])
        absent = program.local("absent", kind=INT, initial=0).named([name])
        # One comparison clears an ordinary sample; only the others are told apart.
        with program.when(
            ~(self.watch.is_ordinary(sensor, raw) if self.watch else frame.is_usable(raw))
        ):
            with program.when(frame.is_usable(raw)):
                program.flag(int(Status.LARGE_INNOVATION))
            with program.otherwise():
                frame.flag_unless_missing(sample)
                used.set(0.0)
                absent.set(1)
        due = self.watch.schedule.is_due(sensor) if self.watch else constant(True, BOOL)
        irregular.set(irregular.get() | ops.select(due, absent.get(), 1 - absent.get()))
        return used.get()


def alarm_ceiling(certificate: Certificate) -> float:
    """For fixed point. While the debt is within its limit, the alarm's level stays below this."""
    alarm, debt = certificate.alarm, certificate.penalty * certificate.missed_in_a_row
    assert alarm
    return float(2 * max(alarm.start, alarm.floor) / alarm.decay**debt)


class _Watch:
    """Raises a flag when a run is seen to leave the certificate's assumptions."""

    def __init__(self, frame: Frame, plant: ObservedPlant, certificate: Certificate) -> None:
        assert certificate.alarm
        self.program, self.box, self.alarm = frame.program, plant.box, certificate.alarm
        self.schedule = Schedule(frame, certificate.penalty, certificate.missed_in_a_row)
        self.limit = self.program.state("limit", doc="The largest innovation that is in order.")
        self.ceiling = frame.absurd / max(1.0, self.alarm.gains.max())
        if self.program.precision.is_fixed:
            self.ceiling = alarm_ceiling(certificate)

    def reset(self) -> None:
        self.schedule.reset()
        self.restart_alarm()

    def restart_alarm(self) -> None:
        self.limit.set(min(self.alarm.start, self.ceiling))

    def is_ordinary(self, sensor: int, innovation: Expr) -> Expr:
        return abs(innovation) < float(self.alarm.gains[sensor]) * self.limit.get()

    def account(self, irregular: Expr) -> None:
        alarm, limit = self.alarm, self.limit.get()
        self.schedule.account(
            irregular,
            lambda: self.limit.set(ops.minimum(alarm.growth * limit, self.ceiling)),
            lambda: self.limit.set(alarm.decay * limit + (1 - alarm.decay) * alarm.floor),
        )

    def check_ranges(self, names: Iterable[Expr], values: Iterable[Expr]) -> None:
        self.program.note("Flag what is outside the ranges that the certificate covers.")
        for name, value in zip(names, values, strict=True):
            if self.box[name].is_finite and not value.is_constant:
                outside = (value < self.box[name].low) | (value > self.box[name].high)
                self.program.flag(ops.select(outside, int(Status.OUT_OF_RANGE), 0))
