"""Replay a design in its own precision and in float64, and fail if its own costs accuracy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import as_exprs
from rtobs.codegen.graph import ordered
from rtobs.codegen.matrices import nonzero
from rtobs.codegen.precision import FLOAT32, FLOAT64
from rtobs.codegen.statements import Block, Call, Loop, children, operands
from rtobs.designs.design import Design
from rtobs.designs.runtime import Estimates, Runtime
from rtobs.frame.status import Status
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model

MOST_COST, MOST_FIXED_COST = 0.01, 0.02
# In fixed point, a value with no truth is taken to be known to this share of its largest size.
_SHARE_KNOWN = 0.005
_OPERATIONS, _FEWEST_STEPS = 10**10, 200  # A few seconds, but counted, so that designs repeat.
_PIECE_ROWS = 100_000
_FEWEST_SAMPLES = 30
_FARTHEST_STDS = 10
# A sound estimator moves by about the nudge, and by a hundred times that before the check fails.
_NUDGE, _ALIKE = 1e-3, 0.1
_ABSURD = 1e18


def check_precision(design: Design, logs: Sequence[Log], initials: Sequence[Floats] = ()) -> float:
    """The largest share of accuracy that rounding costs on these logs, or `CheckFailed`."""
    model, spec = design.model, design.spec
    if model.precision is FLOAT64:
        return 0.0
    wide = spec.in_precision("float64")
    narrow, exact = Runtime(design), Runtime(Design(spec=wide, estimator=design.estimator))
    steps = max(_OPERATIONS // _work(narrow.program.functions["step"].body), _FEWEST_STEPS)
    share = min(1.0, steps / sum(map(len, logs)))
    logs = [log[: math.ceil(share * len(log))] for log in logs]
    sums = _replay(narrow, exact, logs, initials)
    costs = list(sums.costs())
    most = MOST_FIXED_COST if model.precision.is_fixed else MOST_COST
    if any(cost > most for cost, _, _ in costs):
        # An estimator that has lost its way magnifies any change, so rounding is not the cause.
        again = Runtime(Design(spec=wide, estimator=design.estimator))
        nudged = _replay(again, exact, logs, initials, _NUDGE).gaps()
        lost = {name for name, gap in sums.gaps().items() if nudged[name] > _ALIKE * gap}
        costs = [entry for entry in costs if entry[1] not in lost and not sums.has_overflowed]
    cost, name, size = max(costs, default=(0.0, "", 0.0))
    if cost > most and model.precision.is_fixed:
        remedy = (
            "The run leaves the spec's ranges, beyond which fixed32 saturates. Widen them"
            if sums.flags & Status.OUT_OF_RANGE
            else f"Its values reach {size:.3g}. Narrow any range that is far wider than its signal"
        )
        raise CheckFailed(
            f"estimator.precision: fixed32 raises the error of {name} by {cost:.1%}, and the"
            f' limit is {most:.0%}. {remedy}, or set precision = "float32" under [estimator].'
        )
    if cost > most:
        raise CheckFailed(
            f"estimator.precision: float32 raises the error of {name} by {cost:.1%}, and the"
            f" limit is {MOST_COST:.0%}. Its values reach {size:.3g}, where float32 moves in steps"
            f' of {np.spacing(np.float32(size)):.2g}. Set precision = "float64" under [estimator],'
            " or measure it from an origin near its working point."
        )
    return max(cost, 0.0)


def before_runaway(model: Model, run: Log) -> Log:
    """The rows of an invented run on which the states have sizes that the spec speaks of."""
    space = model.state_space
    stated = 2 * abs(model.initial) + _FARTHEST_STDS * space.spread(space.scale)
    for i, state in enumerate(model.spec.states.values()):
        if state.range:
            stated[i] = 2 * np.abs(state.range).max()
    for stored, _ in space.rotations:
        stated[stored] = np.inf
    away = ((abs(run.truth) > stated) & ~space.wraps).any(axis=1)
    return run[: max(1, int(away.argmax()))] if away.any() else run


def before_saturation(design: Design, run: Log) -> Log:
    """The rows of an invented run that keep within the ranges, for which fixed point is made."""
    if not design.model.precision.is_fixed:
        return run
    outside = Runtime(design).run(run).status & Status.OUT_OF_RANGE > 0
    return run[: max(1, int(outside.argmax()))] if outside.any() else run


def _replay(
    tried: Runtime,
    exact: Runtime,
    logs: Sequence[Log],
    initials: Sequence[Floats],
    nudge: float = 0.0,
) -> "_Sums":
    """Set one against the other, with `nudge` standard deviations more noise for the first."""
    sums, noise = _Sums(exact.model, tried.model.precision.is_fixed), exact.model.noise
    normal = np.random.default_rng(0).standard_normal
    for log, initial in zip_longest(logs, initials):
        settled = int(SETTLING_SHARE * len(log))
        input_std = noise.input_std
        if not exact.model.spec.sensors:  # Its measurements are inputs, and state no noise.
            input_std = _SHARE_KNOWN * np.nan_to_num(abs(log.u)).mean(axis=0)
        tried.reset(initial)
        exact.reset(initial)
        for start, end in _pieces(settled, len(log)):
            piece = log[start:end]
            y = piece.y + nudge * noise.sensor_std[: piece.y.shape[1]] * normal(piece.y.shape)
            u = piece.u + nudge * input_std * normal(piece.u.shape)
            first = tried.run(replace(piece, u=u, y=y), details=True)
            second = exact.run(piece, details=True)
            sums.flags |= int(np.bitwise_or.reduce(first.status))
            if start >= settled:
                sums.add(piece, first, second)
    return sums


def _work(block: Block) -> int:
    total = len(block) + len(ordered(node for statement in block for node in operands(statement)))
    for statement in block:
        inner = [statement.function.body] if isinstance(statement, Call) else children(statement)
        total += sum(map(_work, inner)) * (statement.count if isinstance(statement, Loop) else 1)
    return total


def _pieces(settled: int, rows: int) -> Iterator[tuple[int, int]]:
    for first, last in ((0, settled), (settled, rows)):
        for start in range(first, last, _PIECE_ROWS):
            yield start, min(start + _PIECE_ROWS, last)


class _Sums:
    def __init__(self, model: Model, is_fixed: bool) -> None:
        self.model, self.is_fixed, self.rows, self.flags = model, is_fixed, 0, 0
        self.output_gap, self.output_size = np.zeros((2, len(model.outputs)))
        n, m = model.state_space.error_size, len(model.sensors)
        self.narrow, self.exact, self.scored, self.gap, self.variance, self.size = np.zeros((6, n))
        self.innovation_gap, self.innovation, self.sample_size = np.zeros((3, m))

    def add(self, log: Log, narrow: Estimates, exact: Estimates) -> None:
        assert narrow.innovation is not None and exact.innovation is not None
        difference = self.model.state_space.difference
        known = np.isfinite(difference(log.truth, log.truth))
        for total, x in ((self.narrow, narrow.x), (self.exact, exact.x)):
            total += np.sum(difference(x, log.truth) ** 2, axis=0, where=known)
        self.rows += len(log)
        self.scored += known.sum(axis=0)
        self.gap += (difference(narrow.x, exact.x) ** 2).sum(axis=0)
        if narrow.outputs is not None and exact.outputs is not None:
            self.output_gap += np.nansum(abs(narrow.outputs - exact.outputs), axis=0)
            self.output_size = np.fmax(self.output_size, np.fmax.reduce(abs(exact.outputs)))
        if exact.std is not None:
            self.variance += (exact.std**2).sum(axis=0)
        # Sizes rather than squares, or outliers would hide the difference.
        self.innovation_gap += abs(narrow.innovation - exact.innovation).sum(axis=0)
        self.innovation += abs(exact.innovation).sum(axis=0)
        self.size = np.maximum(self.size, abs(exact.x).max(axis=0)[self.model.state_space.errors])
        samples = np.where(exact.innovation != 0, abs(log.y), 0.0)
        self.sample_size = np.maximum(self.sample_size, samples.max(axis=0))

    def costs(self) -> Iterator[tuple[float, str, float]]:
        model = self.model
        for i, name in enumerate(model.errors):
            if self._is_known_exactly(i):
                continue
            if self.scored[i] >= _FEWEST_SAMPLES and self.exact[i]:
                yield _share(np.sqrt(self.narrow[i] / self.exact[i])), name, self.size[i]
            elif self.variance[i]:
                yield _share(np.sqrt(1 + self.gap[i] / self.variance[i])), name, self.size[i]
            elif self.is_fixed and self.size[i]:
                yield self._blind(np.sqrt(self.gap[i] / self.rows), name, self.size[i])
        signals = [*model.x, *model.u, *model.scope.memories.found]
        outputs = zip(self.output_gap, model.outputs, self.output_size, strict=True)
        for gap, name, size in outputs if self.is_fixed else ():
            # One that only jumps, as a sign does, is wholly wrong after the least error.
            slopes = jacobian(as_exprs([model.formulas.outputs[name]]), signals)
            if size and nonzero(slopes).any():
                yield self._blind(gap / self.rows, name, size)
        for j, name in enumerate(model.sensors):
            # A noise-free log has no innovations to speak of; the real sensor will.
            usual = max(self.innovation[j], 0.5 * model.noise.sensor_std[j] * self._samples(j))
            if usual:
                ratio = np.hypot(1, self.innovation_gap[j] / usual)
                yield _share(ratio), name, self.sample_size[j]

    def _blind(self, gap: float, name: str, size: float) -> tuple[float, str, float]:
        return _share(np.hypot(1, gap / (_SHARE_KNOWN * size))), name, size

    def gaps(self) -> dict[str, float]:
        """How far apart the two replays are, in each state and each innovation."""
        names = [*self.model.errors, *self.model.sensors, *self.model.outputs]
        gaps = [*np.sqrt(self.gap), *self.innovation_gap, *self.output_gap]
        return dict(zip(names, gaps, strict=True))

    @property
    def has_overflowed(self) -> bool:
        """Whether the estimate runs past all that float32 takes, even in float64."""
        return not self.size.max() < _ABSURD

    def _samples(self, sensor: int) -> float:
        return self.rows / self.model.sensor_every[sensor]

    def _is_known_exactly(self, i: int) -> bool:
        """A state that the inputs alone decide has no error for rounding to be a share of."""
        gap = np.sqrt(self.gap[i] / max(self.rows, 1))
        return bool(
            gap <= min(64 * FLOAT32.roundoff * self.size[i], 1e-4 * self.model.noise.initial_std[i])
        )


def _share(ratio: Floats | float) -> float:
    return float(np.nan_to_num(ratio - 1, nan=np.inf))
