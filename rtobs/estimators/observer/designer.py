"""From a model and logs to a certified observer, its controller, and what it is shown beside."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rtobs.base.errors import CheckFailed, counted
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.base.records import located
from rtobs.certificates.claim import at_least, at_most
from rtobs.certificates.sectors import offset
from rtobs.estimators.estimator import (
    Designed,
    Estimator,
    Fits,
    kind_named,
    precision_for,
    supporting_kind,
)
from rtobs.estimators.observer.baselines import GIVEN_KINDS, given_baselines
from rtobs.estimators.observer.budgeted import keeping_bounds, within_bounds
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.certify import certify, certify_locally
from rtobs.estimators.observer.continuous import paper_proofs
from rtobs.estimators.observer.controller.training import design_controller, require_controllable
from rtobs.estimators.observer.data import can_train_on
from rtobs.estimators.observer.forms import layout, own_network
from rtobs.estimators.observer.gaussian import find_likely
from rtobs.estimators.observer.kinds import Observer, observer_of
from rtobs.estimators.observer.linear_gain import (
    certified_gain,
    observed_plants,
    require_observable,
)
from rtobs.estimators.observer.neural_training import FilteredTraining, PaperForm
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.resonators import resonant
from rtobs.estimators.observer.selection import (
    TOLERANCE,
    smallest_near_best,
    with_tighter_bounds,
    worth_keeping,
)
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.start_up import tuned_start
from rtobs.estimators.observer.training import (
    MOST_ROWS,
    Candidate,
    Trained,
    Trainer,
    affordable_rows,
    best_linear,
)
from rtobs.logs.log import Log
from rtobs.model.budget import Budget
from rtobs.model.control_laws import laws_of
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice
from rtobs.networks.network import Network
from rtobs.training.data import simulated_logs

BEST_LINEAR, SAME_ORDER = "Best linear observer", "Best linear observer of the same order"
_RESONATORS_WIN_BY = 0.15
_NO_SHAPE = "no certificate for a network of this shape. Remove hidden, or change it."

_Search = Callable[[ObservedPlant, Network], Certificate | None]


class ObserverDesigner:
    """Several designs for one model share its data and its best linear observer."""

    def __init__(self, model: Model, logs: Sequence[Log]) -> None:
        self.model, self.logs = model, logs

    @cached_property
    def trainer(self) -> Trainer:
        plant, gain, certificate, _ = certified_gain(self.model)
        # Rows that a large plant cannot afford to train on would only slow each validation.
        rows = min(MOST_ROWS, 2 * affordable_rows(gain))
        logs = self.logs if can_train_on(self.logs) else simulated_logs(self.model, rows, 5)
        return Trainer(plant, gain, certificate, logs)

    @cached_property
    def linear(self) -> Trained:
        with progress("Tuning the linear observer"):
            return best_linear(self.trainer)

    def luenberger(self) -> Designed[Observer]:
        if not can_train_on(self.logs):
            _, gain, certificate, notes = certified_gain(self.model)
            if self.logs:
                notes += ["The logs have too little truth to tune on, so the spec's gain is kept."]
            return Designed(observer_of(gain.rounded(self.model.precision), certificate), {}, notes)
        ratios = self._ratios(self.linear.rmse / self.trainer.untrained.rmse)
        note = f"Held-out RMSE, as a share of that with the untuned gain: {ratios}."
        return Designed(self.linear.observer, notes=[note])

    def neural(self, settings: NeuralSettings, fits: Fits) -> Designed[Observer]:
        model, shape = self.model, layout(self.model, settings)
        if settings.network is not None:
            return self._given(own_network(model, settings, shape), settings)
        if not settings.train:
            plant, gain, _, _ = certified_gain(model)
            network = PaperForm(plant, settings, shape).constructed(gain.output)
            return self._given(network.rounded(model.precision), settings)
        trainer, linear = self.trainer, self.linear
        with progress("Training the network", 2) as tick:
            if settings.form == "filtered":
                outcome = self._filtered(settings, fits, tick)
            else:
                form = PaperForm(trainer.plant, settings, shape)
                outcome = self._asked_for(form.trained(trainer, linear.network, tick))
        if self.logs and not can_train_on(self.logs):
            outcome.notes.append("The logs have too little truth, so a simulation was trained on.")
        if settings.sectors == "local" and outcome.estimator.network.layers:
            local = self._given(outcome.estimator.network, settings)
            return replace(outcome, estimator=local.estimator)
        return outcome

    def _given(self, network: Network, settings: NeuralSettings) -> Designed[Observer]:
        require_observable(self.model)
        searches: dict[str, list[_Search]] = {"global": [certify], "local": [certify_locally]}
        with progress("Certifying the network"):
            for search in searches.get(settings.sectors, [certify, certify_locally]):
                for plant in observed_plants(self.model):
                    if certificate := search(plant, network):
                        notes = self._offset_notes(network)
                        return Designed(observer_of(network, certificate), notes=notes)
            proofs = paper_proofs(self.model, network)
        cause = "Its correction is added to the estimate, so check its sign and the key output."
        if proofs and proofs.longest and proofs.longest.step < self.model.dt:
            holds = "The paper's continuous-time LMI holds. " * bool(proofs.continuous)
            longest = at_least(proofs.longest.step, "s")
            cause = f"{holds}The largest certified dt is {longest}. Shorten dt."
        tried = {"auto": "global or local"}.get(settings.sectors, settings.sectors)
        raise CheckFailed(f"no certificate for this network, with {tried} sectors. {cause}")

    def _offset_notes(self, network: Network) -> list[str]:
        pairs = zip(self.model.states, offset(network), strict=False)
        shifts = ", ".join(
            f"{name} by up to {at_most(size)}" for name, size in pairs if size > 1e-30
        )
        return [
            f"With no innovation, the network's biases still move {shifts} a step. The certificate"
            " counts that as a disturbance."
        ] * bool(shifts)

    def _filtered(
        self, settings: NeuralSettings, fits: Fits, tick: Callable[[float], None]
    ) -> Designed[Observer]:
        trainer, linear, hidden = self.trainer, self.linear, settings.hidden
        plain = Candidate(trainer, [linear.network])
        plain.certified = linear
        periodic = resonant(trainer, linear, settings.resonators)
        tick(1)
        base = min([plain, *periodic], key=lambda candidate: candidate.loss)
        if settings.resonators:
            base = periodic[0]
        elif base.loss > plain.loss - _RESONATORS_WIN_BY or not base.within(fits):
            base = plain
        start = base.certified.network if base.certified else linear.network
        training = FilteredTraining(trainer, start, linear.network, settings)
        trained = training.candidates(1.0 if base is plain else 0.4, tick)
        limits = self.model.spec.budget != Budget()
        networks = worth_keeping(trained, base, fits if limits else None, settings.resist_outliers)
        if hidden:
            outcome = self._asked_for(networks[0])
        else:
            limit = base.loss_with_outliers if settings.resist_outliers else np.inf
            robust = [network for network in networks if network.loss_with_outliers <= limit]
            pool = [*periodic, *robust, *[plain] * (not settings.resonators)]
            outcome = self._chosen(pool, fits)
        network = outcome.estimator.network
        if base is not plain and len(network.output) > len(linear.network.output):
            outcome.notes.append(
                "Its filter states are tuned to the periodic disturbances in the data. Under other"
                " loads it can be worse than the linear observer; resonators = 0 prevents that."
            )
        if network.layers and len(network.output) > len(linear.network.output):
            order = len(network.output)
            same = base if order <= len(start.output) else training.same_order(order)
            if same.certified:
                outcome.baselines[SAME_ORDER] = same.certified.observer
        return outcome

    def _chosen(self, pool: list[Candidate], fits: Fits) -> Designed[Observer]:
        chosen = smallest_near_best(pool, fits)
        trained = (chosen and with_tighter_bounds(chosen, self.linear, fits)) or self.linear
        network, n = trained.network, self.model.state_space.error_size
        if trained is self.linear:
            note = (
                "The linear observer is kept. A network would have to beat it by 2% on held-out"
                " data, match it under outliers, have a certificate and fit the budget. None did."
            )
            return Designed(trained.observer, notes=[note])
        outcome = self._beside_linear(trained)
        outcome.notes.insert(
            0,
            f"Training chose {counted(len(network.output) - n, 'linear filter state')} and"
            f" {counted(sum(network.widths), 'neuron')}. That is the smallest shape within 2% of"
            " the best held-out error that the budget allows.",
        )
        return outcome

    def _asked_for(self, candidate: Candidate) -> Designed[Observer]:
        if candidate.certified is None:
            raise CheckFailed(_NO_SHAPE)
        outcome = self._beside_linear(candidate.certified)
        if candidate.certified.loss > self.linear.loss - TOLERANCE:
            outcome.notes.append(
                "The network does not beat the linear observer; it is built because the spec asks."
            )
        return outcome

    def _beside_linear(self, trained: Trained) -> Designed[Observer]:
        ratios = self._ratios(trained.rmse / self.linear.rmse)
        note = f"Its held-out RMSE, as a share of the best linear observer's: {ratios}."
        return Designed(trained.observer, {BEST_LINEAR: self.linear.observer}, [note])

    def _ratios(self, ratios: Floats) -> str:
        pairs = zip(self.model.states, ratios, strict=True)
        return ", ".join(f"{name} {ratio:.2f}" for name, ratio in pairs if np.isfinite(ratio))


def design_observer(
    model: Model, logs: Sequence[Log], fits: Fits, settings: NeuralSettings | None
) -> Designed[Estimator]:
    """A Luenberger observer if there are no settings."""
    # Bad input is refused before any long work.
    laws_of(model)
    given_baselines(model)
    controlled = model.spec.controller_kind == "network"
    if controlled:
        require_controllable(model)
    designer, allowed = ObserverDesigner(model, logs), keeping_bounds(model, fits)
    outcome = designer.neural(settings, allowed) if settings else designer.luenberger()
    # A network that the spec prescribes is never traded for a gain.
    if not settings or (settings.form == "filtered" and not (settings.hidden or settings.network)):
        outcome = within_bounds(model, outcome)
    observer, baselines, notes = outcome.estimator, outcome.baselines, outcome.notes
    if observer.certificate.start:
        linear = designer.linear.network
        tuned = tuned_start(observer.guarantee(model), linear, designer.trainer.noise_rms(linear))
        observer = observer.changed(certificate=tuned)
    likely = find_likely(observer.guarantee(model))
    observer = observer.changed(certificate=observer.certificate.changed(likely=likely))
    if settings and settings.form != "filtered":
        with progress("Finding the largest certified step"):
            observer = observer.changed(paper=paper_proofs(model, observer.network))
    if controlled:
        controller, remarks = design_controller(observer.guarantee(model))
        observer, notes = observer.changed(controller=controller), [*notes, *remarks]
    for title, keys in settings.beside.items() if settings else ():
        if settings and keys.get("kind") not in GIVEN_KINDS:
            with located(f"estimator.beside.{title}"):
                baselines[title] = _variant(designer, settings, keys)
    return Designed(observer, baselines, notes)


def _variant(
    designer: ObserverDesigner, settings: NeuralSettings, keys: dict[str, Any]
) -> Estimator:
    """Another kind with these keys, or this design with these keys changed."""
    model = designer.model
    if keys.get("kind", "neural") == "neural":
        own = {key: getattr(settings, key) for key in settings.model_fields_set} | keys
        own.pop("kind", None)
        return designer.neural(NeuralSettings.parse(own), lambda _: True).estimator
    choice = EstimatorChoice.parse({"precision": precision_for(keys["kind"], model)} | keys)
    kind_named(choice.kind).Settings.parse(choice.model_extra)
    other = Model(model.spec.changed(estimator=choice, controller=None))
    return supporting_kind(other).design(other, [], lambda _: True).estimator
