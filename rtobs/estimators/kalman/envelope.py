"""A bound on an estimate's present error, linearisation included.

It runs a filter of its own, z with the matrix Y, and a level S. With e the error of z, the value
exp((e' Y^-1 e - S) / 2) never grows in expectation, so e' Y^-1 e seldom exceeds S by much. The
estimate's bound is that of z plus their distance, so it holds whatever the estimator does.
docs/theory/filter-proofs.md has the proof.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import reduce

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.certificates.assumptions import Assumptions
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import INT, REAL, Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.codegen.matrices import nonzero
from rtobs.estimators.estimator import require_plain_equations
from rtobs.estimators.kalman.ekf import EkfSteps
from rtobs.estimators.supervisor.plant import whole_step
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.status import Status
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.domains import everywhere_defined
from rtobs.model.linear import summands
from rtobs.model.model import Model, symbols
from rtobs.model.periods import is_whole
from rtobs.proofs.remainders import remainder_bounds, remainder_order

MOST_STATES, MOST_SUBSTEPS = 12, 8
CHANCE = 4e-10  # That U first exceeds its limit in a step.
FORGETTING = 1e-3  # The least share by which Y grows in a step.
MOMENT = 192.0  # At least 1 + MOMENT ** (1 / (1 + FORGETTING)), so no expectation exceeds it.
MARGIN = 2 * math.log(MOMENT / CHANCE)
_NOISE_STDS = 7.5  # Gaussian noise exceeds it with a chance of 1e-13.
# These two only affect the width, which is flat about them.
_LEVEL_PER_STATE, _LEVEL_SHARE = 15, 0.3
_EXTRA_NOISE = 0.02  # It keeps the cost of noise finite where Y is singular.
_START_ROOM = 1.01  # The least sound widening is so near 1 that rounding would lose it.
_FRESH, _SKIPPING, _RUNNING, _LOST = range(4)


class Envelope(Steps):
    def __init__(self, frame: Frame, inner: Steps) -> None:
        self.frame, self.inner, self.program, self.model = frame, inner, frame.program, frame.model
        model, program, n = frame.model, frame.program, len(frame.model.states)
        self.radii = symbols(f"%radius{i}" for i in range(n))
        change, rest, self.sensor_rest = _equations(model, self.radii)
        self.orders = [remainder_order(each, model.x) for each in change]
        # As the filter has them. Where one of its guards acts, the remainder is not finite.
        nodes = as_exprs([node for node in ordered(change) if node.type is REAL])
        guarded = dict(zip(nodes, everywhere_defined(nodes, model.dynamics.box), strict=True))
        self.change, self.change_rest = substitute(change, guarded), substitute(rest, guarded)
        self.step_noise = _step_noise(model)
        self.settled = float(np.clip(_LEVEL_PER_STATE * n, 25, 80))
        self.slack = 4 * (n + 2) * model.precision.roundoff
        self.least = (model.precision.roundoff * model.state_space.scale) ** 2
        self.z = EstimateStore(program, model.state_space, "envelope_centre")
        doc = "The envelope's matrix Y: its upper triangle, row by row."
        self._matrix = program.state("envelope_matrix", n * (n + 1) // 2, doc=doc)
        self.level = program.state("envelope_level", doc="The envelope's level S.")
        self.bound = program.state("envelope", n, doc="The last bound.", labels="x")
        self.phase = program.state("envelope_phase", kind=INT, doc=f"{_LOST} once it is lost.")
        doc = "A bound on the error of each state of the last estimate; infinity once it is lost."
        program.function(
            "envelope",
            lambda r: r.write(self.bound.read()),
            None,
            {"r": n},
            doc=doc,
            returns_status=False,
        )

    def init(self, x0: Exprs) -> None:
        self.inner.init(x0)
        self.program.note("Start the envelope's own filter.")
        self.z.reset(x0)
        variances = self._widening * self.model.noise.initial_std**2 + self.least
        self._write(as_exprs(np.diag(variances)))
        self.level.set(self.settled)
        self.bound.write(math.inf)
        self.phase.set(_FRESH)

    def place(self, state: int, value: Expr) -> None:
        """The sample that placed it is not used again."""
        self.inner.place(state, value)
        self.z.place(state, value)
        slopes = self.frame.first_samples.sensors[state]
        std = max(self.model.noise.sensor_std[j] / abs(slope) for j, slope in slopes.items())
        matrix = self._read()
        matrix[state, state] = constant(self._widening * std * std)
        self._write(matrix)
        self.phase.set(ops.maximum(self.phase.get(), _SKIPPING))

    def correct(self, u: Exprs, y: Array) -> Exprs:
        model, program, samples = self.model, self.program, y.read()
        estimate = self.inner.correct(u, y)
        program.note("Correct the envelope's own filter.")
        present = self._bind(self.z.read(), self._radii(), u)
        shift = program.local("envelope_shift", len(self.radii), initial=0.0)
        for j, sample in enumerate(samples):
            is_used = self.frame.is_usable(sample)
            if any(j in starters for starters in self.frame.first_samples.sensors.values()):
                is_used &= ~ops.equal(self.phase.get(), _SKIPPING)
            with program.when(is_used):
                self._observe(j, sample, present, shift)
        self.z.add(shift.read())
        # To pass over a saturated sample would keep only the noise that points away from the end.
        for j, sensor in enumerate(model.spec.sensors.values()):
            if sensor.range and (flags := self.frame.screen.flags):
                self._require(ops.equal(flags[j] & int(Status.SATURATED), 0))
        program.note("The bound is that filter's radius, plus its distance from the estimate.")
        z = self.z.read()
        rounding = 8 * model.precision.roundoff * abs(z)
        bound = self._radii() + abs(model.state_space.difference(estimate, z)) + rounding
        has_started = ~self.frame.first_samples.is_waiting()
        self._require(
            self.frame.is_usable(ops.total(bound)), has_started, self.frame.inputs.are_own()
        )
        is_lost = ops.equal(self.phase.get(), _LOST)
        self.bound.write([ops.select(is_lost, math.inf, each) for each in bound])
        program.flag(ops.select(is_lost, int(Status.ENVELOPE_LOST), 0))
        self.phase.set(ops.maximum(self.phase.get(), _RUNNING))
        return estimate

    def predict(self, u: Exprs) -> Iterable[Expr]:
        model, before, n = self.model, self._read(), len(self.radii)
        self.program.note(
            "Predict the envelope, and widen it for the error of linearising the step."
        )
        point, offset = self._pivot()
        radii = self._radii() + abs(offset)
        present = self._bind(point, radii, u)
        slopes = substitute(jacobian(self.change, model.x), present)
        step = slopes + np.eye(n)
        noise = self.step_noise
        base = _symmetric(step @ before @ step.T) + _EXTRA_NOISE * noise
        # What rounding can take from a sum is a share of its terms' sizes, not of the sum.
        base += np.diag(self.slack * n * ((step * step) @ np.diag(before)))
        base += np.diag(self.least * ~nonzero(np.diag(noise)))  # Such as a copy of an input.
        lower, pivots = _factored(base)
        after, level, shared = base.copy(), self.level.get(), constant(0)
        for i, rest in enumerate(substitute(self.change_rest, present)):
            # A remainder is at its bound only where V is, so most of its cost is a share of V.
            order, named = self.orders[i], symbols_in(self.change_rest[[i]])
            shares = abs(offset) / radii
            idle = reduce(ops.maximum, shares[[r in named for r in self.radii]], constant(0))
            worth = self.settled + MARGIN * bool(order)
            spent, added = self._paid(rest, _inverse_entry(lower, pivots, i), worth)
            after[i, i] += added
            fixed = math.prod([idle] * order) * spent
            level, shared = level + fixed, shared + (spent - fixed if order else 0)
        after = after * as_exprs(1 + shared / (self.level.get() + MARGIN)) + noise
        growth = math.prod(_factored(base + noise)[1] / pivots)  # No less than for `after`.
        widening = ops.maximum(1 + FORGETTING, (level + ops.log(growth)) / self.settled)
        self._write(after * as_exprs(widening))
        self.level.set(self.settled)
        self.phase.set(ops.maximum(self.phase.get(), _RUNNING))
        self.z.settle(substitute(self.change, present) + slopes @ offset)
        self.program.note("The envelope is lost unless the start and the inputs were sound.")
        self._require(~self.frame.first_samples.is_waiting(), self.frame.inputs.are_own())
        return self.inner.predict(u)

    def restart(self, afresh: Callable[[], None]) -> None:
        self.inner.restart(afresh)
        self.phase.set(_LOST)

    def _observe(self, j: int, sample: Expr, present: dict[Expr, Expr], shift: Array) -> None:
        model, before = self.model, self._read()
        self.program.note(f"Use {model.sensors[j]}, and allow for the error of linearising it.")
        expected, rest = substitute(as_exprs([model.measures[j], self.sensor_rest[j]]), present)
        row = substitute(jacobian([model.measures[j]], model.x)[0], present)
        shared, std = before @ row, float(model.noise.sensor_std[j])
        own, noise = ops.dot(row, shared), std * std
        innovation = model.sensor_space.nearest(j, sample - expected - ops.dot(row, shift.read()))
        reach = ops.sqrt((self.level.get() + MARGIN) * own) + rest + _NOISE_STDS * std
        # Beyond half a turn the sample could be taken on the wrong turn.
        self._require(
            (abs(innovation) <= reach) & (reach < float(model.sensor_space.largest_difference[j]))
        )
        spent, added = self._paid(rest, own / (noise * (own + noise)), self.settled)
        total = noise + added
        gain = shared * (1 / (own + total))
        shift.write(shift.read() + gain * innovation)
        self._write(before - np.outer(gain, shared) + np.diag(self.slack * np.diag(before)))
        growth = (own + total) / (total + own * (added / total))
        self.level.set(self.level.get() + spent + ops.log(growth))

    def _paid(self, rest: Expr, harm: Expr, level: float) -> tuple[Expr, Expr]:
        """A bounded term raises V by k and a variance by rest^2 / k. Any k is sound.

        This one keeps Y small, if Y grows by k / `level`, and its log-determinant by `harm` for
        each unit of variance.
        """
        if rest.equals(0):
            return rest, rest
        ratio = ops.sqrt(
            _LEVEL_SHARE * level / len(self.radii) * harm + self.model.precision.smallest_normal
        )
        return rest * ratio, rest / ratio

    def _require(self, *conditions: Expr) -> None:
        for condition in conditions:
            self.phase.set(ops.select(condition, self.phase.get(), _LOST))

    def _pivot(self) -> tuple[Exprs, Exprs]:
        """Where the step is linearised, and how far z is from there.

        At the filter's own estimate, the compiler finds that the filter has done that work.
        """
        z, is_linear = self.z.read(), all(rest.equals(0) for rest in self.change_rest)
        if is_linear or self.model.dynamics.substeps > 1 or not isinstance(self.inner, EkfSteps):
            return z, as_exprs(np.zeros(len(z)))
        point = self.inner.track.store.read()
        return point, self.model.state_space.difference(z, point)

    def _bind(self, point: Exprs, radii: Exprs, u: Exprs) -> dict[Expr, Expr]:
        bound = self.model.bind(point, u, self.frame.parameters())
        return bound | dict(zip(self.radii, radii, strict=True))

    def _radii(self) -> Exprs:
        return as_exprs(
            [*map(ops.sqrt, np.diag(self._read()) * as_exprs(self.level.get() + MARGIN))]
        )

    @property
    def _widening(self) -> float:
        """Of the start's variances, so that its expectation is below 1 at the settled level."""
        return -_START_ROOM / math.expm1(-self.settled / len(self.radii))

    def _read(self) -> Exprs:
        matrix = np.empty((len(self.radii),) * 2, object)
        matrix[np.triu_indices(len(matrix))] = self._matrix.read()
        return _symmetric(matrix)

    def _write(self, matrix: Exprs) -> None:
        self._matrix.write(matrix[np.triu_indices(len(matrix))])


def require_envelope(model: Model) -> None:
    """Refuse at once what the proof does not cover, and not only when code is generated."""
    _equations(model, symbols(f"%radius{name}" for name in model.states))
    _step_noise(model)


def _equations(model: Model, radii: Exprs) -> tuple[Exprs, Exprs, Exprs]:
    """The change over a step, and the remainders of that and of the sensors."""
    require_plain_equations(model, "estimator.envelope: its proof cannot {}. Remove the key.")
    _require_clear_starts(model)
    try:
        if len(model.states) > MOST_STATES or model.dynamics.substeps > MOST_SUBSTEPS:
            raise InputError(f"it takes at most {MOST_STATES} states and {MOST_SUBSTEPS} sub-steps")
        if any(model.sensor_delay):
            raise InputError("it cannot take a sensor with a delay")
        change, moving = whole_step(model.dynamics), dict(zip(model.x, radii, strict=True))
        assumptions = Assumptions(model, change)
        assumptions.require_periodic(change)
        if assumptions.confined:
            raise InputError(f"a turn of {assumptions.confined[0]} changes the equations")
        sensors = [
            remainder_bounds(
                as_exprs([measure]), moving, cuts_count=not _is_turned(measure, period)
            )[0]
            for measure, period in zip(model.measures, model.sensor_space.periods, strict=True)
        ]
        return change, remainder_bounds(change, moving), as_exprs(sensors)
    except (InputError, CheckFailed) as error:
        raise InputError(f"estimator.envelope: {str(error).rstrip('.')}. Remove the key.") from None


def _step_noise(model: Model) -> Exprs:
    """To make a parameter settable must take nothing from the noise that is covered."""
    dynamics, noise = model.dynamics, model.noise
    if not noise.follows_parameters:
        if dynamics.is_settable and not (dynamics.flow.is_linear or dynamics.split.nonlinear):
            raise InputError(
                "estimator.envelope: it cannot follow noise through more than five coupled states"
                " with settable parameters. Fix the parameters, or remove the key."
            )
        return as_exprs(noise.process_covariance())
    spread = noise.step_covariance(as_exprs(noise.process_std**2))
    # In a nonlinear model with fixed parameters, each noise stays with its own state.
    own = model.dt * noise.process_std**2 * ~dynamics.discrete
    return as_exprs(spread + np.diag(own)) if dynamics.split.nonlinear else spread


def _require_clear_starts(model: Model) -> None:
    """A sample that wraps places a state only up to the sample's own period."""
    for i, slopes in direct_sensors(model).items():
        for j, slope in slopes.items():
            doubt = Fraction(model.sensor_space.periods[j] / abs(slope))
            if not is_whole(doubt, model.state_space.periods[i]):
                raise InputError(
                    f"estimator.envelope: {model.sensors[j]} wraps, so its first sample does not"
                    f" say where {model.states[i]} starts. Give that state an initial_std."
                )


def _is_turned(measure: Expr, period: float) -> bool:
    """Whether a turn of each of its arctangents only adds whole periods."""
    terms = summands(measure)
    inner = [node for term in terms for node in ordered(term.args) if node.op == "atan2"]
    turns = [weight * math.tau for term, weight in terms.items() if term.op == "atan2"]
    return not inner and all(is_whole(Fraction(turn), period) for turn in turns)


def _symmetric(matrix: Exprs) -> Exprs:
    return np.where(np.tri(len(matrix), dtype=bool), matrix.T, matrix)


def _factored(matrix: Exprs) -> tuple[Exprs, Exprs]:
    """L and D of L D L'."""
    rest, lower = matrix.copy(), as_exprs(np.eye(len(matrix)))
    for j in range(len(matrix)):
        lower[j + 1 :, j] = rest[j + 1 :, j] * (1 / rest[j, j])
        rest[j + 1 :, j + 1 :] -= np.outer(lower[j + 1 :, j], rest[j + 1 :, j])
    return lower, np.diag(rest)


def _inverse_entry(lower: Exprs, pivots: Exprs, i: int) -> Expr:
    """On the diagonal of the inverse of L D L'."""
    solved = as_exprs(np.eye(len(pivots))[i])
    for j in range(i, len(pivots)):
        solved[j + 1 :] -= lower[j + 1 :, j] * solved[j]
    return ops.dot(solved * solved, 1 / pivots)
