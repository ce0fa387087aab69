"""The `ekf` and `mhe` kinds: their keys, and what a design file stores of them."""

from collections.abc import Sequence

from rtobs.certificates.claim import Claim
from rtobs.estimators.estimator import Designed, Estimator
from rtobs.estimators.frame import Frame, Steps
from rtobs.estimators.kalman.ekf import ekf_steps
from rtobs.estimators.kalman.stages import Stages
from rtobs.logs.log import Log
from rtobs.model.model import Model


class Ekf(Estimator):
    title = "Extended Kalman filter"

    kind: str = "ekf"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log]) -> Designed:
        return Designed(cls())

    def verify(self, model: Model) -> Claim | None:
        return None

    def steps(self, frame: Frame) -> Steps:
        return ekf_steps(Stages(frame))
