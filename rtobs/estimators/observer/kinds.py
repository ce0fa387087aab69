"""kind = "luenberger" and kind = "neural"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.records import Record
from rtobs.certificates.claim import Claim
from rtobs.certificates.wording.observer import claim
from rtobs.codegen.program import Program
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.conclusions import figures_of
from rtobs.estimators.observer.continuous import PaperProofs
from rtobs.estimators.observer.controller.certificate import NetworkController
from rtobs.estimators.observer.controller.command import add_control
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.quantisation import guarantee_type, quantised, require_coverable
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.network import Network


class Observer(Estimator):
    supports = Supports(fixed_point=True, generated_controller=True, training_without_truth=False)

    network: Network
    certificate: Certificate
    paper: PaperProofs | None = None
    controller: NetworkController | None = None

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        from rtobs.estimators.observer.designer import design_observer  # It loads SciPy.

        if model.precision.is_fixed:
            require_coverable(ObservedPlant(model))
        settings = NeuralSettings.parse(own_keys(model), "estimator") if cls is Neural else None
        return design_observer(model, logs, fits, settings)

    def guarantee(self, model: Model) -> Guarantee:
        """Not yet checked."""
        return guarantee_type(model)(self._plant(model), self.network, self.certificate)

    def verify(self, model: Model) -> Claim:
        guarantee = self.guarantee(model)
        guarantee.check()
        figures = figures_of(guarantee)
        if self.paper:
            other = self.paper.verify(model, guarantee.network, figures.disturbance)
            figures = replace(figures, other_steps=other)
        if self.controller:
            figures = replace(figures, controlled=self.controller.verify(guarantee, figures.error))
        elif model.spec.controller_kind == "network":
            raise CheckFailed("the spec asks for a network controller, but the design has none.")
        return claim(figures)

    def steps(self, frame: Frame) -> Steps:
        return ObserverSteps(frame, self._plant(frame.model), self.network, self.certificate)

    def program(self, model: Model) -> Program:
        frame = Frame(model.adjustable, self.title)
        program = frame.assemble(self.steps(frame))
        add_control(frame, self.controller)
        return program

    def in_integers(self, program: Program, model: Model) -> Program:
        extents = self.certificate.extents
        if extents is None or extents.shape != (len(self.network.output),) or not extents.all():
            raise InputError("estimator.certificate.extents: does not fit the model.")
        network = self.network.rounded(model.precision)
        return quantised(program, self._plant(model), network, self.certificate).program

    def _plant(self, model: Model) -> ObservedPlant:
        network, alarm, sensors = self.network, self.certificate.alarm, len(model.sensors)
        filters = len(network.output) - model.state_space.error_size
        if filters < 0 or network.input_size != sensors + filters:
            raise InputError("estimator.network: its shape does not fit the model.")
        if not alarm or alarm.gains.shape != (sensors,):
            raise InputError("estimator.certificate.alarm: does not fit the model.")
        return ObservedPlant(model, self.certificate.by_size, self.certificate.kinks)


class Luenberger(Observer):
    title: ClassVar[str] = "Luenberger observer"
    kind: str = "luenberger"


class Neural(Observer):
    title: ClassVar[str] = "Neural observer"
    Settings: ClassVar[type[Record]] = NeuralSettings
    kind: str = "neural"


def observer_of(network: Network, certificate: Certificate) -> Observer:
    return (Neural if network.layers else Luenberger)(network=network, certificate=certificate)
