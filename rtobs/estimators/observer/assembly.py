"""A whole design: the observer, its further proofs, its controller, and what it is shown beside."""

from collections.abc import Sequence
from typing import Any

from rtobs.base.progress import progress
from rtobs.base.records import located
from rtobs.estimators.estimator import Designed, Estimator, Fits, kind_named, supporting_kind
from rtobs.estimators.observer.continuous import paper_proofs
from rtobs.estimators.observer.controller.training import design_controller, require_controllable
from rtobs.estimators.observer.designer import Certified, ObserverDesigner
from rtobs.estimators.observer.kinds import Luenberger, Neural, Observer
from rtobs.estimators.observer.rivals import RIVAL_KINDS, rivals_of
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.logs.log import Log
from rtobs.model.control_laws import laws_of
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice


def design_observer(
    model: Model, logs: Sequence[Log], fits: Fits, settings: NeuralSettings | None
) -> Designed:
    """A Luenberger observer if there are no settings."""
    # Bad input is refused before any long work.
    laws_of(model)
    rivals_of(model)
    controlled = bool(model.spec.controller and model.spec.controller.kind == "network")
    if controlled:
        require_controllable(model)
    designer = ObserverDesigner(model, logs)
    outcome = (
        designer.neural(settings, lambda each: fits(_observer(each)))
        if settings
        else designer.luenberger()
    )
    observer, notes = _observer(outcome.observer), outcome.notes
    baselines: dict[str, Estimator] = {key: _observer(a) for key, a in outcome.baselines.items()}
    if settings and settings.form != "filtered":
        with progress("Finding the largest certified step"):
            observer = observer.changed(paper=paper_proofs(model, observer.network))
    if controlled:
        controller, remarks = design_controller(observer.guarantee(model))
        observer, notes = observer.changed(controller=controller), [*notes, *remarks]
    for title, keys in settings.beside.items() if settings else ():
        if settings and keys.get("kind") not in RIVAL_KINDS:
            with located(f"estimator.beside.{title}"):
                baselines[title] = _variant(designer, settings, keys)
    return Designed(observer, baselines, notes)


def _observer(certified: Certified) -> Observer:
    kind = Neural if certified[0].layers else Luenberger
    return kind(network=certified[0], certificate=certified[1])


def _variant(
    designer: ObserverDesigner, settings: NeuralSettings, keys: dict[str, Any]
) -> Estimator:
    """Another kind with these keys, or this design with these keys changed."""
    model = designer.model
    if keys.get("kind", "neural") == "neural":
        own = {key: getattr(settings, key) for key in settings.model_fields_set} | keys
        own.pop("kind", None)
        return _observer(designer.neural(NeuralSettings.parse(own), lambda _: True).observer)
    choice = EstimatorChoice.parse({"precision": model.precision.name} | keys)
    kind_named(choice.kind).Settings.parse(choice.model_extra)
    other = Model(model.spec.changed(estimator=choice, controller=None))
    return supporting_kind(other).design(other, [], lambda _: True).estimator
