"""kind = "luenberger" and kind = "neural"."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from rtobs.certificates.claim import Claim
from rtobs.codegen.errors import CheckFailed, InputError
from rtobs.codegen.records import Count, Record
from rtobs.estimators.estimator import Designed, Estimator, own_keys
from rtobs.estimators.frame import Frame, Steps
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.estimators.observer.wording import claim
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.activations import ACTIVATIONS, ActivationName
from rtobs.networks.network import MOST_LAYERS, MOST_NEURONS, Network

BEST_LINEAR = "Best linear observer"
LEAST_WORTHWHILE_GAIN = 0.01


class _Observer(Estimator):
    network: Network
    certificate: Certificate

    def verify(self, model: Model) -> Claim:
        guarantee = Guarantee(self._plant(model), self.network, self.certificate)
        guarantee.check()
        return claim(guarantee)

    def steps(self, frame: Frame) -> Steps:
        return ObserverSteps(frame, self._plant(frame.model), self.network, self.certificate)

    def _plant(self, model: Model) -> ObservedPlant:
        network, alarm, sensors = self.network, self.certificate.alarm, len(model.sensors)
        filters = len(network.output) - len(model.states)
        if filters < 0 or network.input_size != sensors + filters:
            raise InputError("estimator.network: its shape does not fit the model.")
        if not alarm or alarm.gains.shape != (sensors,):
            raise InputError("estimator.certificate.alarm: does not fit the model.")
        if network.biased or any(
            a.biased or not ACTIVATIONS[a.activation].sector for a in network.layers
        ):
            raise InputError("estimator.network: an observer's neurons must give 0 for 0.")
        return ObservedPlant(model, self.certificate.by_size)


class Luenberger(_Observer):
    title: ClassVar[str] = "Luenberger observer"
    kind: str = "luenberger"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log]) -> Designed:
        from rtobs.estimators.observer.linear_gain import certified_gain
        from rtobs.estimators.observer.training import Trainer

        plant, gain, certificate, notes = certified_gain(model)
        if not _has_truth(logs):
            return Designed(
                cls(network=gain.rounded(model.precision), certificate=certificate), notes=notes
            )
        trainer = Trainer(plant, gain, certificate, logs)
        best = trainer.linear()
        ratios = _ratios(model, best.rmse / trainer.untrained.rmse)
        notes = [f"Held-out RMSE over that of the spec's own gain: {ratios}."]
        return Designed(cls(network=best.network, certificate=best.certificate), notes=notes)


class NeuralSettings(Record):
    hidden: (
        Annotated[list[Annotated[Count, Field(ge=1)]], Field(min_length=1, max_length=MOST_LAYERS)]
        | None
    ) = None
    activation: ActivationName = "hardtanh"

    @model_validator(mode="after")
    def _can_be_certified(self) -> Self:
        if sum(self.hidden or []) > MOST_NEURONS:
            raise ValueError(f"hidden has more than the limit of {MOST_NEURONS} neurons")
        if ACTIVATIONS[self.activation].sector is None:
            raise ValueError(f"activation {self.activation!r} is not 0 at 0; use tanh")
        return self


class Neural(_Observer):
    title: ClassVar[str] = "Neural observer"
    Settings: ClassVar[type[Record]] = NeuralSettings
    kind: str = "neural"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log]) -> Designed:
        from rtobs.estimators.observer.data import simulated_logs
        from rtobs.estimators.observer.linear_gain import certified_gain
        from rtobs.estimators.observer.training import Trainer

        settings = NeuralSettings.parse(own_keys(model), "estimator")
        plant, gain, certificate, _ = certified_gain(model)
        if logs and not _has_truth(logs):
            raise InputError(
                f"the logs have no ground truth. Add a column named after one of: {', '.join(model.states)}."
            )
        trainer = Trainer(plant, gain, certificate, logs or simulated_logs(model))
        best = trainer.linear()
        linear = Luenberger(network=best.network, certificate=best.certificate)
        trained = trainer.neural(best.network, settings.hidden, settings.activation)
        if trained is None:
            if settings.hidden:
                raise CheckFailed(
                    "no certificate for a network of this shape. Remove hidden, or change it."
                )
            return Designed(
                linear, notes=["No network could be certified, so the linear observer is kept."]
            )
        notes = [
            f"The network's held-out RMSE over the best linear observer's: {_ratios(model, trained.rmse / best.rmse)}."
        ]
        if trained.loss > best.loss - LEAST_WORTHWHILE_GAIN:
            outcome = (
                "it is built only because hidden asks for it"
                if settings.hidden
                else "the linear observer is kept"
            )
            notes.append(f"The network does not beat the linear observer; {outcome}.")
            if not settings.hidden:
                return Designed(linear, notes=notes)
        return Designed(
            cls(network=trained.network, certificate=trained.certificate),
            {BEST_LINEAR: linear},
            notes,
        )


def _has_truth(logs: Sequence[Log]) -> bool:
    return any(np.isfinite(log.truth).any() for log in logs)


def _ratios(model: Model, ratios: Sequence[float] | np.ndarray) -> str:
    pairs = zip(model.states, ratios, strict=True)
    return ", ".join(f"{name} {ratio:.2f}" for name, ratio in pairs if np.isfinite(ratio))
