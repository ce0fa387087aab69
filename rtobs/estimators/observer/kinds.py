"""kind = "luenberger" and kind = "neural"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.records import Record
from rtobs.certificates.claim import Claim
from rtobs.certificates.wording import claim
from rtobs.codegen.program import Program
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.continuous import PaperProofs
from rtobs.estimators.observer.controller.certificate import NetworkController
from rtobs.estimators.observer.controller.generated import add_control, kind_of
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.network import Network


class Observer(Estimator):
    supports = Supports(generated_controller=True, training_without_truth=False)

    network: Network
    certificate: Certificate
    paper: PaperProofs | None = None
    controller: NetworkController | None = None

    def guarantee(self, model: Model) -> Guarantee:
        """Not yet checked."""
        return Guarantee(self._plant(model), self.network, self.certificate)

    def verify(self, model: Model) -> Claim:
        guarantee = self.guarantee(model)
        guarantee.check()
        figures = guarantee.figures()
        if self.paper:
            other = self.paper.verify(model, guarantee.network, figures.disturbance)
            figures = replace(figures, other_steps=other)
        if self.controller:
            figures = replace(figures, controlled=self.controller.verify(guarantee))
        elif kind_of(model) == "network":
            raise CheckFailed("the spec asks for a network controller, but the design has none.")
        return claim(figures)

    def steps(self, frame: Frame) -> Steps:
        return ObserverSteps(frame, self._plant(frame.model), self.network, self.certificate)

    def program(self, model: Model) -> Program:
        frame = Frame(model, self.title)
        program = frame.assemble(self.steps(frame))
        add_control(frame, self.controller)
        return program

    def _plant(self, model: Model) -> ObservedPlant:
        network, alarm, sensors = self.network, self.certificate.alarm, len(model.sensors)
        filters = len(network.output) - model.state_space.error_size
        if filters < 0 or network.input_size != sensors + filters:
            raise InputError("estimator.network: its shape does not fit the model.")
        if not alarm or alarm.gains.shape != (sensors,):
            raise InputError("estimator.certificate.alarm: does not fit the model.")
        return ObservedPlant(model, self.certificate.by_size)


class Luenberger(Observer):
    title: ClassVar[str] = "Luenberger observer"
    kind: str = "luenberger"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed:
        from rtobs.estimators.observer.assembly import design_observer

        return design_observer(model, logs, fits, None)


class Neural(Observer):
    title: ClassVar[str] = "Neural observer"
    Settings: ClassVar[type[Record]] = NeuralSettings
    kind: str = "neural"

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed:
        from rtobs.estimators.observer.assembly import design_observer

        return design_observer(
            model, logs, fits, NeuralSettings.parse(own_keys(model), "estimator")
        )
