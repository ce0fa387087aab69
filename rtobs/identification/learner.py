"""An identifier in its user's units: guards, the network, replay and the control of learning."""

import operator
from functools import reduce

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, Expr, Exprs, as_exprs, constant
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.identification.control import Gate, LearningControl, Saved
from rtobs.identification.law import HIDDEN_RADIUS, REACH, Law, centred
from rtobs.identification.network import OnlineNetwork
from rtobs.identification.replay import ABSENT, ReplayStore

GATE_FLOOR = 0.02
FADING_INTERVALS = 8


class Anchor:
    """Between sparse samples, holds the estimate to the latest one while replay moves the network.

    `offset` undoes what replay has changed at the latest sample. It fades if no other comes.
    """

    def __init__(self, program: Program, network: OnlineNetwork, interval: int) -> None:
        self.network, values = network, len(network.law.values)
        self._fading = 1 - 1 / (FADING_INTERVALS * interval)
        doc = "The latest sample's scaled arguments."
        self._point = program.state("anchor_x", len(network.law.arguments), doc=doc)
        self._values = program.state("anchor_y", values, doc="The network's values just after it.")
        self._strength = program.state("anchor_strength", doc="Fades from 1 after each sample.")
        self.offset = program.state("anchor_offset", values, doc="Undoes what rehearsal did there.")

    def hold(self, point: Exprs | float, values: Exprs | float, strength: float = 1.0) -> None:
        self._point.write(point)
        self._values.write(values)
        self._strength.set(strength)
        self.offset.write(0.0)

    def release(self) -> None:
        self.hold(0.0, 0.0, 0.0)

    def follow(self) -> None:
        """Call once a step, after replay."""
        strength = self._strength.get()
        self._strength.set(ops.select(strength > 1e-6, self._fading * strength, 0.0))
        moved = self._values.read() - self.network.at(self._point.read()).values
        self.offset.write(moved * strength)


class Learner:
    def __init__(
        self, program: Program, law: Law, interval: int = 1, gains: Array | None = None
    ) -> None:
        """Samples are `interval` steps apart. While tuning, `gains` stand in for the law's two."""
        self.program, self.law = program, law
        self._gains = gains or program.constants("gains", [law.gain, law.replay_gain])
        self.network, self.control = OnlineNetwork(program, law), LearningControl(program)
        self._gate = Gate(program, len(law.values))
        sizes = law.replay, len(law.arguments), len(law.values)
        self._store = ReplayStore(program, *sizes) if law.replay else None
        sparse = law.replay and interval > 1
        self._anchor = Anchor(program, self.network, interval) if sparse else None

    def init(self) -> None:
        self.control.frozen.set(0)
        self._forget()

    def record_controls(self, identity: int) -> None:
        bound = self.law.weight_bound(self.program.precision)
        parts = [Saved(self.network.hidden, HIDDEN_RADIUS), Saved(self.network.output, bound)]
        parts += [Saved(self._store.samples, ABSENT)] if self._store else []
        self.control.record(parts, identity, self._forget, self._settle)

    def evaluate(self, x: Exprs) -> Exprs:
        return self._in_units(self.network.at(self._scaled_arguments(x)[0]).values)

    def slopes(self, x: Exprs) -> Exprs:
        scaled = self.network.slopes(self.network.at(self._scaled_arguments(x)[0]))
        ratios = np.outer(centred(self.law.values)[1], 1 / centred(self.law.arguments)[1])
        return as_exprs(scaled * ratios)

    def update(self, x: Exprs, y: Exprs) -> tuple[Exprs, Exprs]:
        """Learn from a sample. Return the values at x before that, and after."""
        program, (middle, half) = self.program, centred(self.law.values)
        (point, inside), target = self._scaled_arguments(x), (y - middle) / half
        at = self.network.at(point, moving=True)
        before = at.values + self._anchor.offset.read() if self._anchor else at.values
        program.note("Gate the errors, so that outliers are not learned from.")
        learning, usable = inside & self.control.is_learning, []
        for i, error in enumerate(target - before):
            present = abs(target[i]) <= REACH
            program.flag(ops.select(abs(target[i]) > REACH, int(Status.OUT_OF_RANGE), 0))
            usable.append(self._gate.admits(i, error, GATE_FLOOR, learning & present))
            refused = learning & present & ~usable[i]
            program.flag(ops.select(refused, int(Status.LARGE_INNOVATION), 0))
        after = program.local("after", len(y), initial=before)
        with program.when(reduce(operator.or_, usable)):
            usable = _given_any(usable)
            after.write(self.network.learn(at, target, usable, self._gains[0]))
            if self._store:
                program.note("Keep the sample for rehearsal.")
                self._store.keep(point, target, usable)
            if self._anchor:
                program.note("Anchor the network at this point.")
                self._anchor.hold(point, after.read())
        return self._in_units(before), self._in_units(after.read())

    def rehearse(self) -> None:
        """Learn from one stored sample."""
        if self._store is None:
            return
        with self.program.when(self.control.is_learning):
            self.program.note("Rehearse one stored sample.")
            x, y, usable = self._store.draw()
            with self.program.when(reduce(operator.or_, usable)):
                at = self.network.at(x, moving=True)
                self.network.learn(at, y, _given_any(usable), self._gains[1])
            if self._anchor:
                self.program.note("Undo what that did to the values at the anchor.")
                self._anchor.follow()

    def _forget(self) -> None:
        self.network.forget()
        self._settle()
        self._gate.width.write(REACH)
        if self._store:
            self._store.forget()

    def _settle(self) -> None:
        self.network.settle()
        if self._anchor:
            self._anchor.release()

    def _scaled_arguments(self, x: Exprs) -> tuple[Exprs, Expr]:
        """Brought within reach, and whether they all were already."""
        middle, half = centred(self.law.arguments)
        self.program.note("Scale the arguments, and hold them within the network's reach.")
        point = self.program.local("point", len(x), initial=(x - middle) / half)
        inside = reduce(operator.and_, (abs(value) <= REACH for value in point.read()))
        with self.program.when(~inside):
            self.program.flag(int(Status.OUT_OF_RANGE))
            known = [ops.select(ops.is_nan(value), 0.0, value) for value in point.read()]
            point.write([ops.clip(value, -REACH, REACH) for value in known])
        return point.read(), inside

    def _in_units(self, values: Exprs) -> Exprs:
        middle, half = centred(self.law.values)
        return as_exprs(values * half + middle)


def _given_any(conditions: list[Expr]) -> list[Expr]:
    """The conditions where one of them is known to hold, so that the C tests none twice."""
    return conditions if len(conditions) > 1 else [constant(True, BOOL)]
