"""A filter's watch over its sensors: the gate, and the flags that each sensor can raise.

A sample passes if innovation^2 < variance * (gate^2 + doubt). `doubt` follows the recent squared
innovations, so a gate widens by itself where the spec's noise is too small. Each sample that is
left out uses up some `PATIENCE`; when that is gone, the doubt is raised until the next one passes.

A vector is gated by its length. Its entries are used one by one, perhaps on different steps, so
each takes what its squared innovation has beyond its doubt off the next gate of the others.
"""

import math
from collections.abc import Iterator

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Index
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, as_expr, constant
from rtobs.codegen.graph import substitute
from rtobs.estimators.kalman.witnesses import fellow_entries, witnesses
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.stiffness import too_stiff

DEFAULT_GATE = 5.0
MEMORY = 0.9
# The doubt is this share of gate^2 times the mean squared innovation, in its variances.
WIDENING = 1 / 8
# What a vector's other entries must leave of a squared gate, so that a sound entry stays in use.
NARROWEST = 3 / 16
# Out of patience, the doubt is this many times the sample's size, so even that gate lets it pass.
RELENTING = 16
INCONSISTENT_MEAN = 4.0
PATIENCE = 3000
# How long a sensor is left out: samples, unless those take more seconds than this.
CREEPING, ABRUPT, CONTRADICTED = (3, math.inf), (30, 5.0), (100, 10.0)
FROZEN_REPEATS = 10
# A sensor that has moved by less than this share of its noise has no reason to repeat itself.
FINE_STEP = 1 / 8
# Unless it makes such a step after this many repeats: then its true noise is below its resolution.
QUIET_REPEATS = 3
_COARSE, _QUIET = -1, -2
_LONGEST_RUN = 2**30


class Health:
    """Call `hear` on each sample as it arrives, and then `admitted`; or else call `miss`."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.program, self.model = frame, frame.program, frame.model
        self.sensors, self.report = [*frame.model.spec.sensors.values()], frame.screen.report
        self.witnesses = witnesses(frame.model)
        frame.screen.watch()
        state, count = frame.program.state, len(self.sensors)
        self.doubt = state("doubt", count, doc="Recent squared innovations; they widen the gate.")
        doc = "Above 0, the patience that left-out samples have used. Below, the steps of silence."
        self.run = state("refusals", count, kind=INT, doc=doc)
        self.first = state("first_refused", count, doc="The innovation that began the refusals.")
        logged = len(self.model.sensors)  # Formulas come last, and are never taken for frozen.
        self.last = state("last_sample", logged, doc="Each sensor's last sample.")
        self.stuck = state("repeated_sample", logged, doc="The last one that came twice in a row.")
        doc = "How often it was repeated; negative for a sensor that may well repeat itself."
        self.repeats = state("repeats", logged, kind=INT, doc=doc)
        self.fellows = fellow_entries(frame.model)
        doc = "For each entry of a vector, what the others have taken off its next gate."
        self.taken = state("gate_taken", len(self.fellows), doc=doc)
        self.names = [*self.model.spec.sensors]
        for field in (self.doubt, self.run, self.first, self.last, self.stuck, self.repeats):
            field.named(self.names)
        self.taken.named(self.names[j] for j in self.fellows)
        self.program.names.numbers[constant(-_LONGEST_RUN, INT)] = (
            "never_heard",
            "The longest silence.",
        )
        asking = (j for j in range(count) if self._is_gated(j))
        asked = sorted({k for j in asking for k in self.witnesses[j].sensors})
        doc = "Of each witness: 1 if it agrees with the estimate, -1 if not, and 0 if it is silent."
        self.votes = state("votes", len(asked), kind=INT, doc=doc)
        self.votes.named(self.names[k] for k in asked)
        self._ballots = {k: self.votes.at(place) for place, k in enumerate(asked)}
        frame.beginnings.append(self._begin)

    def reset(self) -> None:
        self.program.note("Forget how the sensors have behaved.")
        self.run.write(-_LONGEST_RUN)
        self.doubt.write(0.0)
        self.votes.write(0)

    def _begin(self) -> None:
        for field in (self.first, self.stuck, self.taken):
            field.write(0.0)
        self.last.write(self.frame.absurd)
        self.repeats.write(_COARSE)

    def hear(self, j: int, value: Expr) -> Expr:
        """Flag what a usable sample shows by itself. Return whether to leave it out as frozen."""
        program, std = self.program, float(self.model.noise.sensor_std[j])
        if j >= len(self.model.sensors):  # A formula may well be constant.
            return constant(False, BOOL)
        program.note("Flag a sample that is too large for its precision, or a frozen sensor.")
        if self._may_lose_digits(j, std):
            with program.when(abs(value) >= self._coarse(std)):
                self.report(j, int(Status.IMPRECISE))
        change, dropped = abs(value - self.last[j]), program.local("frozen", kind=INT, initial=0)
        program.named(f"change_{self.names[j]}", change)
        self.last[j] = value
        with program.when(change < FINE_STEP * std):
            with program.when(change > 0):
                is_quiet = (self.repeats[j] >= QUIET_REPEATS) | (self.repeats[j] < _COARSE)
                self.repeats[j] = ops.select(is_quiet, _QUIET, 0)
            with program.otherwise(), program.when(self.repeats[j] >= 0):
                before = ops.select(ops.equal(value, self.stuck[j]), self.repeats[j], 0)
                self.stuck[j] = value
                program.named("repeats_before", before)
                with program.when(before < FROZEN_REPEATS - 1):
                    self.repeats[j] = before + 1
                with program.otherwise():
                    self.report(j, int(Status.FROZEN))
                    # With no other sensor to go by, coasting would be no better.
                    for k in self.witnesses[j].sensors if self._is_gated(j) else ():
                        dropped.set(
                            ops.select(ops.equal(self._ballots[k].get(), 0), dropped.get(), 1)
                        )
                    self.run[j] = ops.select(dropped.get() > 0, -_LONGEST_RUN, self.run[j])
                    self._fall_silent(j, dropped.get() > 0)
                    self.report(j, dropped.get() * int(Status.LEFT_OUT))
        can_drop = self._is_gated(j) and self.witnesses[j].sensors
        return dropped.get() > 0 if can_drop else constant(False, BOOL)

    def miss(self, j: int, value: Expr) -> None:
        """For a step with no usable sample. An inconsistency stands between slow samples."""
        self.program.note("There is no usable sample. Count the silence, and flag a bad value.")
        run, ticks = self.run[j], self._ticks(j)
        going = ops.minimum(run + ticks, _LONGEST_RUN) if self.sensors[j].gate_timeout else run
        self.run[j] = ops.select(run > 0, going, ops.maximum(run - ticks, -_LONGEST_RUN))
        self._fall_silent(j, ~self._is_live(j))
        stands = self._is_inconsistent(j) & self._is_live(j)
        bad = ops.select(ops.is_nan(value), 0, int(Status.BAD_SAMPLE))
        self.report(j, bad | ops.select(stands, int(Status.INCONSISTENT), 0))

    def admitted(self, j: int, innovation: Expr, variance: Expr) -> Iterator[None]:
        """Record the caller's loop body for a sample that passes the gate."""
        self.program.note("Test the innovation against its predicted variance and the gate.")
        self.program.named(f"innovation_{self.names[j]}", innovation)
        self.program.named(f"spread_{self.names[j]}", variance)
        square, doubt = innovation * innovation, self.doubt[j]
        room = self._gate(j) ** 2 + doubt
        self.program.named(f"gate_squared_{self.names[j]}", room)
        if not self._is_gated(j):
            yield
            self._count(j, doubt, square * (1 / variance))
            return
        passes = square < variance * room
        if j in self.fellows:
            passes = self._passes_jointly(j, room, square * (1 / variance))
        with self.program.when(passes, usually=True):
            yield
            self._count(j, doubt, square * (1 / variance))
        with self.program.otherwise():
            self._refuse(j, innovation, variance, variance * room)

    def check_step(self, x: Exprs, u: Exprs) -> None:
        self.program.names.stand_for(x, self.model.x)
        stiff = substitute(np.array([too_stiff(self.model)]), self.model.bind(x, u))[0]
        if not stiff.is_constant:
            self.program.note("Flag a state at which the model is too fast for its sub-steps.")
        self.program.flag(ops.select(stiff, int(Status.TOO_STIFF), 0))

    def _passes_jointly(self, j: int, room: Expr, size: Expr) -> Expr:
        """Narrow the gates of an entry's fellows, and test it against what they left of its own."""
        taken = {k: self.taken.at(place) for place, k in enumerate(self.fellows)}
        left = ops.maximum(room - taken[j].get(), NARROWEST * room)
        self.program.named(f"gate_left_{self.names[j]}", left)
        beyond = size - self.doubt[j]
        excess = 0.5 * (beyond + abs(beyond))  # Cheaper than a comparison with zero.
        taken[j].set(0.0)
        for k in self.fellows[j]:
            taken[k].set(excess + (taken[k].get() if len(self.fellows[k]) > 1 else 0.0))
        return size < left

    def _count(self, j: int, doubt: Expr, size: Expr) -> None:
        self.program.note("Follow the innovations' size, and flag it if it stays too large.")
        self.program.named(f"size_{self.names[j]}", size)
        weight = WIDENING * self._gate(j) ** 2
        self.doubt[j], self.run[j] = MEMORY * doubt + (1 - MEMORY) * weight * size, 0
        self._vote(j, 1)
        with self.program.when(self._is_inconsistent(j)):
            self.report(j, int(Status.INCONSISTENT))
            self._vote(j, -1)
            # A jump is forgotten as soon as the filter has followed it.
            self.doubt[j] = ops.minimum(self.doubt[j], 100 * weight * (size + 1))

    def _refuse(self, j: int, innovation: Expr, variance: Expr, limit: Expr) -> None:
        self.program.note("Leave the sample out. If that goes on too long, widen the gate.")
        self.report(j, int(Status.LEFT_OUT))
        self._vote(j, -1)
        run, square = ops.maximum(self.run[j], 0), innovation * innovation
        if timeout := self.sensors[j].gate_timeout:
            # It is the sample after this one that will be believed.
            steps = min(timeout / self.model.dt, 1e9) - self.model.sensor_every[j]
            ticks = ops.select(run > 0, self._ticks(j), 1)
            self.run[j] = used = ops.minimum(run + ticks, _LONGEST_RUN)
            patience = round(steps) + 1
        else:
            self.first[j] = ops.select(run > 0, self.first[j], square)
            # A change in the plant creeps over the gate, or goes on growing. A fault leaps.
            is_near = square < 4 * limit
            spent = self._spent(j, is_near | (square > 2 * self.first[j]))
            if self.witnesses[j].sensors:
                # With the noise set too low, a coarser witness may be too slow to notice.
                spent = ops.select(is_near & self._is_inconsistent(j), PATIENCE, spent)
            used, patience = run + spent, PATIENCE
            run = ops.minimum(used, PATIENCE)
            self.run[j] = ops.maximum(run, 1) if self.witnesses[j].are_twins else run
        self.program.named("patience_used", used)
        with self.program.when(used >= patience):
            self.doubt[j] = RELENTING * (square * (1 / variance))

    def _spent(self, j: int, creeps: Expr) -> Expr:
        """While a sensor of the very same quantity agrees with the estimate, patience returns."""
        period = self.model.sensor_every[j] * self.model.dt
        quick, slow, slowest = (
            math.ceil(PATIENCE / max(min(samples, seconds / period), CREEPING[0]))
            for samples, seconds in (CREEPING, ABRUPT, CONTRADICTED)
        )
        votes = sum((self._ballots[k].get() for k in self.witnesses[j].sensors), as_expr(0, INT))
        alone = ops.select(creeps | (votes < 0), quick, slow)
        # Until a sensor has once agreed, the start is as likely to be wrong as the sample.
        is_new = self.run[j] <= -_LONGEST_RUN
        alone = ops.select(is_new | self._is_inconsistent(j), PATIENCE, alone)
        held = -quick if self.witnesses[j].are_twins else ops.select(is_new, PATIENCE, slowest)
        return ops.select(votes > 0, held, alone)

    def _vote(self, j: int, vote: int) -> None:
        if j in self._ballots:
            self._ballots[j].set(vote)

    def _fall_silent(self, j: int, condition: Expr) -> None:
        if j in self._ballots:
            self._ballots[j].set(ops.select(condition, 0, self._ballots[j].get()))

    def _ticks(self, j: int) -> Index:
        """The steps since the sensor was last heard or missed."""
        return self.model.sensor_every[j] if j in self.model.taking_turns else self.frame.ticks()

    def _gate(self, j: int) -> float:
        return self.sensors[j].gate or DEFAULT_GATE

    def _is_gated(self, j: int) -> bool:
        return self.sensors[j].gate is not False

    def _is_inconsistent(self, j: int) -> Expr:
        return self.doubt[j] > INCONSISTENT_MEAN * WIDENING * self._gate(j) ** 2

    def _is_live(self, j: int) -> Expr:
        silence = max(3 * self.model.sensor_every[j], round(1 / self.model.dt))
        return self.run[j] > -min(silence, _LONGEST_RUN)

    def _coarse(self, std: float) -> float:
        """The size from which the format moves in steps larger than the noise."""
        return float(2.0 ** (math.floor(math.log2(std)) + 1 + self.program.precision.fraction_bits))

    def _may_lose_digits(self, j: int, std: float) -> bool:
        return max(map(abs, self.sensors[j].range or [math.inf])) > self._coarse(std)
