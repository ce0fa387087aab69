"""`Supervisor`: what an estimator with certify = true stores, checks and wraps itself in."""

import math
from typing import Self

from rtobs.certificates.claim import Claim
from rtobs.certificates.figures import Decay, SupervisorFigures
from rtobs.certificates.wording import claim
from rtobs.estimators.supervisor.guarantee import LimitBounds, guarantee
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import enclose_jacobians, prove
from rtobs.estimators.supervisor.stored import SupervisorNumbers
from rtobs.estimators.supervisor.supervised import Supervised
from rtobs.frame.frame import Frame, Steps
from rtobs.model.model import Model


class Supervisor(SupervisorNumbers):
    """With z a certified observer and x any estimate, the output is z + clip(x - z, +-radius).

    The radius follows the observer's recent innovations, so the output converges if z does.
    """

    @classmethod
    def design(cls, model: Model) -> Self:
        """Raise `CheckFailed`, which names the obstacle, if there is no certificate."""
        from rtobs.estimators.supervisor.design import design_numbers

        return cls(**dict(design_numbers(model)))

    def verify(self, model: Model) -> Claim:
        plant = SupervisedPlant(model)
        jacobians = enclose_jacobians(plant)
        proved = guarantee(self, plant, prove(self, plant, jacobians))

        def decay(bounds: LimitBounds) -> Decay:
            return Decay(-math.log(bounds.decay) / model.dt * (1 - 1e-6), bounds.error)

        figures = SupervisorFigures(
            plant.assumed,
            plant.noise_bound(None),
            proved.start,
            proved.covers_rounding,
            plant.without_range,
            decay(proved.on_schedule),
            decay(proved.with_misses) if proved.with_misses else None,
            self.misses.costs,
            self.misses.limit,
            plant.period,
            has_jumps=any(jacobian.jumps.any() for jacobian in jacobians.values()),
        )
        return claim(figures)

    def wrap(self, frame: Frame, inner: Steps) -> Steps:
        return Supervised(frame, self, inner)
