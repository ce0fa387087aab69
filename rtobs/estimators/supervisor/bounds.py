"""Error bounds that follow from the proved stages.

Two recursions run round the cycle: one for V, and one for a box around the error. Each is a bound
by itself, so the box may be cut down to the ellipsoid at every stage, and is often much tighter.
The backward recursion then cuts down the boxes that hold in the limit.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import ProvedStage
from rtobs.estimators.supervisor.slopes import UP
from rtobs.estimators.supervisor.stored import Misses
from rtobs.proofs.backward import Bounds, Cycle, tighten
from rtobs.proofs.dissipation import Step

_BOX_STAGES = 3000
_MOST_DEBTS = 2000
_UNDERFLOW = 1e-300


@dataclass(frozen=True)
class Rounding:
    """What floating point adds: to each sensor's innovation, and to the state in each stage."""

    innovation: Floats | None = None
    state: dict[int | None, Floats] = field(default_factory=dict)

    def noise(self, stage: ProvedStage) -> Floats:
        if stage.sensor is None or self.innovation is None:
            return stage.noise
        return np.asarray(stage.noise + self.innovation[stage.sensor])

    def added(self, stage: ProvedStage) -> Floats:
        return self.state.get(stage.sensor, np.zeros(len(stage.entering)))


@dataclass(frozen=True)
class ErrorBounds:
    decay: float
    """The factor by which the error's bound shrinks in a step, on average."""
    error: Floats
    """Of the observer's estimate of the present state."""
    anywhere: Floats
    """Of every state that the observer computes on the way."""
    innovation: Floats
    """Of those that correct the observer."""
    heard: Floats
    """Of those that set the level, which include fresh ones when the observer runs behind."""


class Recursion:
    def __init__(
        self,
        plant: SupervisedPlant,
        stages: list[ProvedStage],
        rounding: Rounding,
        misses: Misses | None,
    ) -> None:
        """With `misses`, every pattern that keeps the debt within its limit is covered."""
        self.plant, self.stages, self.rounding, self.misses = plant, stages, rounding, misses
        share = 0.02 * (1 - stages[-1].contraction) * plant.period / len(stages)
        self.steps = [
            self._affine(stage, after, share)
            for stage, after in zip(stages, [*stages[1:], stages[0]], strict=True)
        ]
        self.factor, self.offset = 1.0, 0.0
        for factor, offset in self.steps:
            self.factor, self.offset = (
                self.factor * factor * UP,
                (self.offset * factor + offset) * UP,
            )
        if not self.factor < 1 - 1e-9:
            raise CheckFailed("The certificate is not valid: the error does not shrink in a cycle.")

    def bounds(self, start: Floats | None = None) -> ErrorBounds:
        """In the limit; or at every step, if the first error is within `start`."""
        stages = self.stages
        always, start = start is not None, np.zeros(self.plant.size) if start is None else start
        levels = [
            max(self.offset / (1 - self.factor), float(start @ stages[0].weight @ start)) * UP
        ]
        for factor, offset in self.steps[:-1]:
            levels.append((levels[-1] * factor + offset) * UP)
        radii = np.sqrt(levels) * self._debt_factor() * UP
        boxes = [radius * stage.error_sizes for radius, stage in zip(radii, stages, strict=True)]
        debts = 1 + (self.misses.limit if self.misses else 0)
        if debts <= _MOST_DEBTS:
            boxes = self._cut_down([np.tile(box, (debts, 1)) for box in boxes], start)
        if not (always or self.misses):
            boxes = self._followed_back(boxes)
        return self._collect(radii, boxes, start if always else None)

    def _followed_back(self, boxes: list[Floats]) -> list[Floats]:
        """The backward recursion, with the slopes' deviation over the known boxes as more noise."""
        n, none, steps = self.plant.size, np.zeros(0), []
        for stage, box in zip(self.stages, boxes, strict=True):
            sizes = (self.rounding.noise(stage) + stage.deviation.whole @ box) * UP
            pushes = np.pad(stage.pushes * sizes, ((0, 0), (0, n - len(sizes))))
            rows = np.hstack([stage.nominal, pushes, np.diag(self.rounding.added(stage))])
            steps.append(Step(rows, rows[:0], none, none))
        known = Bounds(np.array(boxes), np.zeros((len(boxes), n)), 1.0, np.zeros(n))
        return list(tighten(Cycle(steps, none > 0, none > 0), known).settled)

    def _cut_down(self, tables: list[Floats], start: Floats) -> list[Floats]:
        """Each table has a box for each debt before its stage. Every sweep leaves them true."""
        stages = self.stages
        for _ in range(max(2, _BOX_STAGES // len(stages))):
            first = tables[0]
            for index, stage in enumerate(stages[:-1], 1):
                tables[index] = np.minimum(tables[index], self._after(stage, tables[index - 1]))
            tables[0] = np.minimum(first, np.maximum(self._after(stages[-1], tables[-1]), start))
            if (tables[0] >= 0.9999 * first).all():
                break
        return [table.max(axis=0) for table in tables]

    def _after(self, stage: ProvedStage, table: Floats) -> Floats:
        """A prediction repays 1. A miss leaves the error as it is, and adds its sensor's cost."""
        moved = self._through(stage, table)
        if self.misses and stage.sensor is None:
            return np.vstack([moved[:2].max(axis=0), moved[2:], np.zeros_like(moved[0])])
        if self.misses and stage.sensor is not None:
            cost = self.misses.costs[stage.sensor]
            moved[cost:] = np.maximum(moved[cost:], table[:-cost])
        return moved

    def _collect(self, radii: Floats, boxes: list[Floats], start: Floats | None) -> ErrorBounds:
        plant, step = self.plant, self.stages[-1]
        settled = [box for box, s in zip(boxes, self.stages, strict=True) if s.sensor is None]
        error, anywhere = np.max(settled, axis=0), np.max(boxes, axis=0)
        if plant.lag and start is not None:  # Until it is that far behind, it uses no sample.
            error = np.maximum(error, start)
        for _ in range(plant.lag):
            error = np.maximum(self._through(step, error), 0 if start is None else error)
            anywhere = np.maximum(anywhere, self._through(step, anywhere))
        innovation, heard = np.zeros((2, len(plant.model.sensors)))
        for stage, radius, box in zip(self.stages, radii, boxes, strict=True):
            if (j := stage.sensor) is not None:
                centre = stage.centre[0]
                whole = stage.deviation.whole[0]
                noise = self.rounding.noise(stage)[0]
                seen = min(radius * stage.reading_size, centre @ box) + whole @ box
                innovation[j] = np.maximum(innovation[j], (seen + noise) * UP)
                if plant.lag and not plant.model.sensor_delay[j]:
                    heard[j] = ((centre + whole) @ error + noise) * UP
        # Not a root of `factor`, which underflows over a long cycle.
        exponent = math.fsum(math.log(factor) for factor, _ in self.steps) / (2 * plant.period)
        decay = math.exp(exponent) * UP
        return ErrorBounds(decay, error, anywhere, innovation, np.maximum(heard, innovation))

    def _through(self, stage: ProvedStage, box: Floats) -> Floats:
        moved = box @ stage.passing.T + stage.entering @ self.rounding.noise(stage)
        return np.asarray((moved + self.rounding.added(stage)) * UP)

    def _affine(self, stage: ProvedStage, after: ProvedStage, share: float) -> tuple[float, float]:
        """V_next <= factor V + offset, from (a + b)^2 <= (1 + share) a^2 + (1 + 1 / share) b^2.

        b is what the inequality leaves out: rounding, and the slopes outside the ellipsoids.
        """
        stray = stage.entering @ stage.deviation.outside @ stage.error_sizes
        added, small = self.rounding.added(stage), 2 * (1 + 1 / share)
        noise = ((self.rounding.noise(stage) / stage.noise_scale) ** 2).sum()
        factor = (1 + share) * stage.contraction + small * (stray @ after.weight @ stray)
        offset = (1 + share) * noise + small * (added @ after.weight @ added)
        if self.misses and stage.sensor is None:
            factor *= self.misses.growth  # The recursion is then for V / growth^debt.
        return float(factor * UP), float(offset * UP + _UNDERFLOW)

    def _debt_factor(self) -> float:
        if not self.misses:
            return 1.0
        exponent = self.misses.limit * math.log(self.misses.growth) / 2
        return math.exp(exponent) * UP if exponent < 600 else math.inf
