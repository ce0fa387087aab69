"""The time update of an EKF with `varying_dt`."""

from copy import copy

import numpy as np

from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.kalman.equations import Motion
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.long_step import LongStep
from rtobs.estimators.kalman.noise import ProcessNoise
from rtobs.estimators.kalman.short_cuts import ShortCuts
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage
from rtobs.model.dynamics import LARGEST_TURN, STIFF_DECAY
from rtobs.model.model import Model
from rtobs.model.pace import PACE, paced, speed

LONGEST_ORDINARY = 4.0  # Times dt.


class UnevenStages(Stages):
    """A slow nonlinear model takes a step of about `dt` as usual, and any other is a `LongStep`.

    What `driven` gives is the inputs themselves, and then the step's pace.
    """

    def equations(
        self, swept: bool, short_cuts: ShortCuts, fixed: bool
    ) -> tuple[Motion, ProcessNoise]:
        model, self.long = copy(self.model), LongStep(self.model)
        fastest = speed(model.dynamics)
        is_slow = not self.long.is_linear and fastest <= STIFF_DECAY
        self.ordinary = is_slow / max(fastest / LARGEST_TURN, 1 / LONGEST_ORDINARY)
        model.dynamics = paced(model.dynamics, model.dynamics.substeps if is_slow else 1)
        return Motion(model, False), ProcessNoise(model, fixed=False)

    def driven_size(self) -> int:
        return len(self.driven_by) + 1

    @property
    def driven_by(self) -> list[int]:
        remembered = range(len(self.model.memories) * self.model.estimate_remembers)
        return [*self.model.driving_inputs, *(len(self.model.u) + k for k in remembered)]

    def driven(self, u: Exprs) -> Exprs:
        return as_exprs([*u[self.driven_by], self.frame.pace()])

    def pace_of(self, stage: Stage) -> Expr:
        return stage["driven"][len(self.driven_by)]

    def predict(self, belief: Gaussian, point: Exprs, driven: Exprs, scales: Exprs) -> Exprs:
        program, model, sensors = self.program, self.model, len(self.model.measures)
        u, pace = as_exprs([0.0] * (len(model.u) + len(model.memories))), driven[-1]
        u[self.driven_by] = driven[:-1]
        scales = scales if len(scales) else as_exprs(np.ones(sensors + self.structure.size))
        given = belief, point, u, pace, self.levels(), scales[sensors:]
        if not self.ordinary:
            return self.long.move(*given)
        change = program.local("change", self.structure.size)
        with program.when(pace <= self.ordinary):
            terms = substitute(super().driven(u), {PACE: pace})
            change.write(super().predict(belief, point, terms, scales * pace))
        with program.otherwise():
            change.write(self.long.move(*given))
        return change.read()


def stages_for(model: Model) -> type[Stages]:
    return UnevenStages if model.spec.varying_dt else Stages
