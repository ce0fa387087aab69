"""kind = "adaptive"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.records import Numbers, Record, require_shape
from rtobs.certificates.claim import Claim
from rtobs.certificates.figures import Learning
from rtobs.certificates.wording.observer import claim
from rtobs.certificates.wording.phrases import unknown_terms
from rtobs.estimators.adaptive.guarantee import DelayedGuarantee
from rtobs.estimators.adaptive.learning import AdaptiveSettings, Features, Rates
from rtobs.estimators.adaptive.least_squares import WEIGHT_BOUND
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.steps import AdaptiveSteps
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.conclusions import figures_of
from rtobs.frame.frame import Frame, Steps
from rtobs.frame.saving import identity_of
from rtobs.identification.control import INTEGRATOR
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.network import Network

FROZEN = "Frozen random weights"


class Adaptive(Estimator):
    title: ClassVar[str] = "Adaptive observer"
    Settings: ClassVar[type[Record]] = AdaptiveSettings
    supports = Supports(delayed_states=True)
    kind: str = "adaptive"
    gain: Numbers
    unknown: Numbers
    """The bound on the unknown term in each state's equation; 0 where there is none."""
    features: Features
    rates: Rates
    blends: bool = False
    """Whether each term learns from one blend of the samples, and not from each in turn."""
    delayed_scale: Numbers
    certificate: Certificate
    frozen_weights: Numbers | None = None
    """To start with, frozen, in place of learning from zero."""

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        from rtobs.estimators.adaptive.designer import AdaptiveDesigner  # It loads SciPy.

        settings = AdaptiveSettings.parse(own_keys(model), "estimator")
        designer = AdaptiveDesigner(model, settings, logs)
        integrator = designer.best(Features())  # First, since its estimates scale the features.
        guessed = unknown_terms(model, designer.bounds)
        notes = [f"estimator.unknown is not given, so it is taken to be {{ {guessed} }}."]
        network = designer.best(designer.features())
        frozen = network.changed(frozen_weights=designer.random_weights(network.features))
        baselines: dict[str, Estimator] = {INTEGRATOR: integrator, FROZEN: frozen}
        return Designed(network, baselines, [] if settings.unknown else notes)

    def verify(self, model: Model) -> Claim:
        plant = self._plant(model)
        guarantee = DelayedGuarantee(plant, Network(output=self.gain), self.certificate)
        guarantee.check()
        learning = Learning(self.unknown, WEIGHT_BOUND, plant.longest_delay * model.dt)
        return claim(replace(figures_of(guarantee), learning=learning))

    def steps(self, frame: Frame) -> Steps:
        model, plant = frame.model, self._plant(frame.model)
        features, spec = self.features.checked(model), model.spec
        numbers = {"gain": self.gain, **dict(self.rates)}
        steps = AdaptiveSteps(
            frame, plant, features, numbers, self.blends, self.certificate, self.frozen_weights
        )
        # The weights stand for what these equations leave out, in terms of these features.
        equations = [(name, state.rate, state.next) for name, state in spec.states.items()]
        constants = {name: parameter.value for name, parameter in spec.parameters.items()}
        tables = {name: (t.x, t.y, *(t.z or ())) for name, t in spec.tables.items()}
        shape = [features.signals, features.lags]
        arrays = (self.unknown, features.centre, features.scale, features.cells)
        facts = spec.name, spec.dt, equations, spec.define, constants, tables, shape
        steps.learner.record_controls(identity_of(*facts, [a.tolist() for a in arrays]))
        return steps

    def _plant(self, model: Model) -> AdaptivePlant:
        n, m, alarm = model.state_space.error_size, len(model.sensors), self.certificate.alarm
        require_shape("estimator.gain", self.gain, n, m)
        scale = require_shape("estimator.delayed_scale", self.delayed_scale, n)
        if (
            require_shape("estimator.unknown", self.unknown, n) < 0
        ).any() or not self.unknown.any():
            raise InputError("estimator.unknown: must be positive for at least one state.")
        fraction, exponent = np.frexp(scale)
        if (fraction != 0.5).any() or (abs(exponent) > 200).any():
            raise InputError("estimator.delayed_scale: must hold moderate powers of two.")
        if not alarm or alarm.gains.shape != (m,):
            raise InputError("estimator.certificate.alarm: does not fit the model.")
        terms, size = int(np.count_nonzero(self.unknown)), self.features.checked(model).size
        self.rates.checked(m, terms)
        if self.frozen_weights is not None:
            require_shape("estimator.frozen_weights", self.frozen_weights, terms, size)
        return AdaptivePlant(
            model, self.unknown, scale, self.certificate.by_size, self.certificate.kinks
        )
