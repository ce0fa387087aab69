"""kind = "identifier"."""

from collections.abc import Container, Sequence
from itertools import product
from typing import Annotated, ClassVar

from pydantic import Field

from rtobs.base.errors import InputError
from rtobs.base.records import Record, located
from rtobs.certificates.claim import Claim
from rtobs.codegen.program import Label
from rtobs.estimators.estimator import Designed, Estimator, Fits, Supports, own_keys
from rtobs.estimators.identifier.steps import IdentifierSteps, Roles
from rtobs.frame.frame import Frame, Steps
from rtobs.identification.control import INTEGRATOR, identity_of
from rtobs.identification.law import Law, LawSettings
from rtobs.identification.learner import Learner
from rtobs.logs.log import Log
from rtobs.model.model import Model

_GAINS = {
    "gain": (1000.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003),
    "replay_gain": (1.0, 0.1, 0.03, 0.01, 0.003),
}
_Names = Annotated[list[str], Field(min_length=1)]


class IdentifierSettings(LawSettings):
    arguments: _Names
    values: _Names
    slopes: dict[str, tuple[str, str]] = {}


class Identifying(Estimator):
    title: ClassVar[str] = "Online identifier"
    Settings: ClassVar[type[Record]] = IdentifierSettings
    supports = Supports(comparison=False)
    kind: str = "identifier"
    law: Law

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed:
        from rtobs.training.grid import tuning_logs  # Only designing needs SciPy.

        settings, _ = _checked(model)
        with located("states"):
            law = Law.drawn(settings, *_ranges(model, settings))
        integrator = law.changed(hidden=0, replay=0, first_layer=law.first_layer[:0])
        if logs := tuning_logs(model, logs):
            integrator = _with_best_gains(model, integrator, logs, ["replay_gain"])
            law = _with_best_gains(model, law, logs, settings.model_fields_set)
        return Designed(cls(law=law), {INTEGRATOR: cls(law=integrator)})

    def verify(self, model: Model) -> Claim:
        settings, _ = self._fitting(model)
        labels = [Label(name, model.spec.states[name].unit) for name in settings.values]
        return self.law.claim(model.precision, labels)

    def steps(self, frame: Frame) -> Steps:
        (settings, roles), law = self._fitting(frame.model), self.law
        learner, names = (
            Learner(frame.program, law, roles.interval),
            [settings.arguments, settings.values],
        )
        facts = frame.model.name, names, law.arguments, law.values, law.hidden
        learner.record_controls(identity_of(*facts))
        return IdentifierSteps(frame, roles, learner)

    def _fitting(self, model: Model) -> tuple[IdentifierSettings, Roles]:
        settings, roles = _checked(model)
        if _ranges(model, settings) != [self.law.arguments, self.law.values]:
            raise InputError("estimator.law: its ranges are not the spec's. Design it again.")
        return settings, roles


def _checked(model: Model) -> tuple[IdentifierSettings, Roles]:
    settings = IdentifierSettings.parse(own_keys(model), "estimator")
    return settings, Roles(model, settings.arguments, settings.values, settings.slopes)


def _ranges(model: Model, settings: IdentifierSettings) -> list[object]:
    states = model.spec.states
    return [[states[n].range for n in names] for names in (settings.arguments, settings.values)]


def _with_best_gains(model: Model, law: Law, logs: Sequence[Log], fixed: Container[str]) -> Law:
    from rtobs.training.grid import GridSearch, first_of_the_best

    def steps(frame: Frame) -> Steps:
        roles, gains = _checked(model)[1], frame.program.parameter("gains", 2)
        return IdentifierSteps(frame, roles, Learner(frame.program, law, roles.interval, gains))

    search = GridSearch(model, steps, logs)
    grids = [[getattr(law, key)] if key in fixed else grid for key, grid in _GAINS.items()]
    _, best = first_of_the_best(product(*grids), lambda gains: search.loss({"gains": gains}))
    return law.changed(**dict(zip(_GAINS, best, strict=True)))
