"""The true loop beside its reference model, with a member of each uncertainty set, by RK4."""

import math
from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import INT, Expr, Value, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.codegen.ring import Ring
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import TIME
from rtobs.keep_close.sector import sample_points
from rtobs.keep_close.uncertainty import DELTAS_PER_BLOCK, Delay, Realisation, UnmodelledDynamics
from rtobs.model.dynamics import sampled
from rtobs.model.model import symbols
from rtobs.networks.bounds import enclose_network
from rtobs.proofs.affine import Affine
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import Interval

MOST_STEPS = 2_000_000
_TURN = 0.2  # The fastest pole at rest times the step.
_WIDEST_TURN = 0.4  # The same, anywhere in the ranges.
_STEPS_PER_DELAY = 4
_SAMPLES = 128


@dataclass(frozen=True)
class Trajectory:
    """Row k has the states at t[k], and what acts from then to t[k + 1]."""

    t: Floats
    r: Floats
    p: Floats
    x: Floats
    model: Floats
    u: Floats
    ideal: Floats


class LoopSimulator:
    """In double precision. A delay is a whole number of steps, and references hold over a step."""

    def __init__(self, controller: Controller) -> None:
        self.controller, self.loop = controller, controller.loop
        loop, blocks = self.loop, list(controller.loop.spec.uncertainty.values())
        self.step, self.every = self._choose_step()
        self._realisation = Realisation(TIME, loop.bandwidth)
        self.delta_count = DELTAS_PER_BLOCK * len(blocks)
        self._deltas = symbols(f"delta {k}" for k in range(self.delta_count))
        nominal = loop.closed(loop.v, loop.law, [0.0] * len(blocks))
        members: dict[Expr, Value] = {}
        for j, (w, block) in enumerate(zip(loop.w, blocks, strict=True)):
            v = substitute(loop.expanded(loop.v[j : j + 1]), members)[0]
            deltas = list(self._deltas[DELTAS_PER_BLOCK * j :][:DELTAS_PER_BLOCK])
            members[w] = block.member(
                self._realisation, v, deltas, float(value_range(nominal[j], loop.box).magnitude)
            )
        self._rates = np.r_[
            substitute(loop.expanded(loop.rates), members), list(self._realisation.rates.values())
        ]
        self._compiled = Compiled(self._program())
        # With a hold, the firmware's own offset stays in, as the certificate has it.
        exact = loop.spec.controller.is_trimmed and not loop.spec.controller.hold
        self._trim = sum(controller.residual_at_rest()) / 2 if exact else 0.0

    def times(self, duration: float) -> Floats:
        if not duration / self.step <= MOST_STEPS:
            raise InputError(
                f"scenarios: a run of {duration:.3g} s takes more than {MOST_STEPS:,} steps of"
                f" {self.step:.3g} s. Shorten its duration."
            )
        return np.asarray(self.step * np.arange(math.ceil(duration / self.step - 1e-9) + 1), float)

    def run(self, t: Floats, r: Floats, p: Floats, initial: Floats, deltas: Floats) -> Trajectory:
        state, n, rows = self._compiled.new_state(), len(initial), np.arange(len(t))
        state["now"][: 2 * n], state["trim"] = np.tile(initial, 2), self._trim
        if len(deltas):
            state["deltas"] = deltas
        for j, (_, longest, share) in enumerate(self._realisation.delays.values()):
            steps = int(longest / self.step + 1e-9)
            state[f"lag_{j}"] = round(steps * deltas[list(self._deltas).index(share)])
        r = r[rows - rows % self.every]
        inputs = np.column_stack([t, rows % self.every == 0, r, p])
        _, outputs = self._compiled.run("step", state, len(t), inputs)
        return Trajectory(t, r, p, *outputs)

    def _choose_step(self) -> tuple[float, int]:
        """The step, and how many of them the controller holds for."""
        spec, rates = self.loop.spec, [abs(self.loop.poles).max()]
        rates.append(_TURN / _WIDEST_TURN * _fastest_pole(self.controller))
        for block in spec.uncertainty.values():
            if isinstance(block, Delay):
                rates.append(_TURN * _STEPS_PER_DELAY / block.longest)
            elif isinstance(block, UnmodelledDynamics):
                rates.append(0.4 * max(block.corner or 0, 5 * self.loop.bandwidth + block.decay))
        step = _TURN / float(max(rates))
        if not spec.controller.hold:
            return step, 1
        every = math.ceil(spec.dt / step)
        return spec.dt / every, every

    def _program(self) -> Program:
        loop, realisation, program = self.loop, self._realisation, Program("loops", FLOAT64)
        n, m, h = len(loop.x), len(loop.u), self.step
        now = program.state("now", 2 * n + len(realisation.rates))
        deltas, trim = program.state("deltas", self.delta_count), program.state("trim", m)
        held = program.state("held", m)
        # RK4's stages some steps ago are just what RK4 for a delay equation needs.
        lines = []
        for j, (_, longest, _) in enumerate(realisation.delays.values()):
            ring = Ring(program, int(longest / h + 1e-9) + 1, f"head_{j}", "This step's row.")
            line = program.state(f"line_{j}", ring.size, 4)
            lines.append((line, ring, program.state(f"lag_{j}", kind=INT)))
        nodes = program.constants("nodes", [0, h / 2, h / 2, h])
        shares = program.constants("shares", [h / 6, h / 3, h / 3, h / 6])

        def step(given: Array, x: Array, model: Array, u: Array, ideal: Array) -> None:
            t, sample, *others = given.read()
            r = as_exprs(others[: len(loop.r)])
            values = dict(zip((*loop.r, *loop.p), others, strict=True))
            values |= zip(self._deltas, deltas.read(), strict=True)
            x.write(now.read()[:n])
            model.write(now.read()[n : 2 * n])
            now_model = values | dict(zip(loop.x, model.read(), strict=True))
            ideal.write(substitute(loop.expanded(loop.law), now_model))
            slope = program.local("slope", now.size, initial=0.0)
            change = program.local("change", now.size, initial=0.0)
            with program.loop(4) as stage:
                true, reference, lags = np.split(
                    now.read() + nodes[stage] * slope.read(), [n, 2 * n]
                )
                fresh = (stage < 1) & (sample > 0) if loop.spec.controller.hold else stage < 4
                with program.when(fresh):
                    held.write(self.controller.record(program, true, r) - trim.read())
                with program.when(stage < 1):
                    u.write(held.read())
                here = values | {TIME: t + nodes[stage]}
                here |= zip((*loop.x, *loop.u), (*true, *held.read()), strict=True)
                here |= zip(realisation.rates, lags, strict=True)
                for (late, (signal, *_)), (line, ring, lag) in zip(
                    realisation.delays.items(), lines, strict=True
                ):
                    line[ring.slot(), stage] = substitute(as_exprs([signal]), here)[0]
                    here[late] = line[ring.slot(lag.get()), stage]
                rates = substitute(self._rates, here)
                there = values | dict(zip(loop.x, reference, strict=True))
                slope.write([*rates[:n], *substitute(loop.reference, there), *rates[n:]])
                change.write(change.read() + shares[stage] * slope.read())
            now.write(now.read() + change.read())
            for _, ring, _ in lines:
                ring.advance()

        inputs = {"given": 2 + len(loop.r) + len(loop.p)}
        program.function("step", step, inputs, {"x": n, "model": n, "u": m, "ideal": m})
        return program


def _fastest_pole(controller: Controller) -> float:
    """Of either loop, linearised at samples of the ranges and the blocks' gains. No proof."""
    loop, blocks = controller.loop, controller.loop.spec.uncertainty.values()
    n, known, gains = len(loop.x), [*loop.x, *loop.r], symbols(f"gain {w}" for w in loop.w)
    others = Interval.stacked([*(loop.box[p] for p in loop.p), *(b.extreme_gains for b in blocks)])
    points = np.c_[sample_points(loop.bounds(known), _SAMPLES), sample_points(others, _SAMPLES, 1)]
    points[0, : len(known)] = 0
    reading = loop.weights(loop.inputs)
    inputs = points[:, : len(known)] @ reading.T
    network = enclose_network(controller.network, Affine.of_boxes(inputs, inputs), reading.T[:n])
    columns = np.c_[points, network.value.centre[0]].T
    values = dict(zip((*known, *loop.p, *gains, *loop.u), columns, strict=True))

    members: dict[Expr, Value] = {}
    for j, (w, gain) in enumerate(zip(loop.w, gains, strict=True)):
        members[w] = gain * substitute(loop.v[j : j + 1], members)[0]
    rates = loop.expanded(substitute(loop.rates, members))
    slopes = sampled(jacobian(rates, np.r_[loop.x, loop.u]), values)
    plant, actuation = slopes[..., :n], slopes[..., n:]
    closed = plant + actuation @ network.slopes.centre.transpose(1, 2, 0)
    matrices = np.r_[closed, sampled(jacobian(loop.reference, loop.x), values)]
    if loop.spec.controller.hold or len(loop.w):  # Within a step or a delay, the loop is open.
        matrices = np.r_[matrices, plant]
    return float(abs(np.linalg.eigvals(np.nan_to_num(matrices, posinf=0, neginf=0))).max())
