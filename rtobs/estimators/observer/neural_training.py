"""Train networks from many starts: the default form, then smaller ones, and the paper's forms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice

import numpy as np

from rtobs.base.floats import Floats
from rtobs.estimators.observer.filtered import (
    Filtered,
    smaller,
    with_roles,
    without_alertness,
    without_neurons,
)
from rtobs.estimators.observer.forms import Layout, placed_gain
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.settings import NeuralSettings
from rtobs.estimators.observer.training import DECAY_SHARE, Candidate, Trainer
from rtobs.networks.network import Network
from rtobs.training.fitting import Mixture, NetworkFit, Point
from rtobs.training.starts import around_gain, constructive, resisting
from rtobs.training.weights import Family, Mixed, Weights

ROLES = 3
_SEARCH_ROWS, _SEARCH_EVALUATIONS, _MOST_STARTS = 100_000, 80, 9
_SEARCH_EFFORT, _FINAL_EFFORT, _RESIZING_EFFORT = 2.0, 5.5, 0.6
_MOST_EVALUATIONS, _FEWEST_EVALUATIONS = 1000, 30
_ROUND_EFFORT, _ROUND_EVALUATIONS, _MOST_ROUNDS = 3.0, 600, 3
_LENIENCE = 0.25
_PROMISING, _SMALL_GAIN = 0.01, 0.1
_STRICTER_GAINS = 0.97, 0.96, 0.95, 0.94, 0.92, 0.9
_BINDING = 1e-3  # A smaller penalty would hardly move the weights.
_HIDDEN, _ACTIVATION = [3], "tanh"


def from_many_starts(
    trainer: Trainer,
    fit: NetworkFit,
    starts: Iterator[Floats],
    linear: Floats,
    mixture: Callable[[int], Mixture],
    effort: float = 1.0,
) -> Point:
    """Try as many as the effort allows on a sample of the rows, then finish the best on all.

    If the first two gain nothing on the vector `linear`, there is no more search.
    """
    network = fit.family.network(linear)
    rows = trainer.rows_for(network)
    sample = mixture(min(rows, _SEARCH_ROWS))

    def tried(number: int) -> list[Point]:
        points = map(fit.start, islice(starts, number))
        return [fit.descend(point, sample, _SEARCH_EVALUATIONS) for point in points]

    def clean_loss(vector: Floats) -> float:
        """What many weights gain on a sample by chance, they lose again on held-out rows."""
        own = fit.family.network(vector)
        with np.errstate(all="ignore"):
            return sample[0][1](own)[0] + trainer.runner.loss(own, trainer.data.held_out)

    points, to_beat = tried(2), clean_loss(linear) - _PROMISING
    if not any(clean_loss(point.vector) < to_beat for point in points):
        return min(points, key=lambda point: point.value)
    affordable = trainer.evaluations(network, min(rows, _SEARCH_ROWS), effort * _SEARCH_EFFORT)
    points += tried(max(0, min(affordable // _SEARCH_EVALUATIONS, _MOST_STARTS) - 2))
    while len(points := sorted(points, key=lambda point: point.value)[: len(points) // 2]) > 1:
        points = [fit.descend(point, sample, _SEARCH_EVALUATIONS) for point in points]
    evaluations = trainer.evaluations(network, rows, effort * _FINAL_EFFORT)
    return fit.descend(
        points[0], mixture(rows), np.clip(evaluations, _FEWEST_EVALUATIONS, _MOST_EVALUATIONS)
    )


def _untangled(fit: NetworkFit, point: Point, fresh: Floats, mixture: Mixture) -> Point:
    """Where a step in the load looks like an outlier, reacting to one and not the other is hard.

    A network that first learns to clip seldom finds it, so a `fresh` one meets outliers gradually.
    In the end they count for less, which opens the way to a quicker reaction. The designer judges
    whether that was worth the resistance.
    """
    clean, *others = mixture
    lenient = [clean, *((_LENIENCE * share, loss) for share, loss in others)]
    gradual = fit.start(fresh)
    for stage in ([clean], lenient, mixture):
        gradual = fit.descend(gradual, stage, _ROUND_EVALUATIONS // 2)

    def further(point: Point) -> Point:
        for _ in range(_MOST_ROUNDS):
            before = point.value
            point = fit.descend(fit.start(point.vector), lenient, _ROUND_EVALUATIONS, patient=True)
            if point.value > before - _PROMISING / 2:
                break
        return point

    return min(map(further, (point, gradual)), key=lambda each: each.value)


class FilteredTraining:
    """Around a linear observer, which may have resonators. `plain` is the one without."""

    def __init__(
        self,
        trainer: Trainer,
        linear: Network,
        plain: Network,
        settings: NeuralSettings,
    ) -> None:
        hidden, activation = settings.hidden, settings.activation or "hardtanh"
        self.resists, self.matched = settings.resist_outliers, plain if settings.start_up else None
        self.trainer, self.sensors = trainer, len(trainer.model.sensors)
        sigma, bandwidth = trainer.innovation_std(plain), min(5 * trainer.decay(plain), 0.2)
        widths = hidden or [ROLES * self.sensors]
        self.form = Filtered(linear.output, sigma, bandwidth, widths, activation, hidden is None)
        self.linear, self.plain = linear, plain
        self.decay = min(DECAY_SHARE * trainer.decay(plain), 0.5 * trainer.decay(linear))

    def candidates(self, effort: float, tick: Callable[[float], None]) -> Iterator[Candidate]:
        """The network of the shape that was asked for. Without one, a small network, then one
        with more roles, and then ever smaller ones.
        """
        trainer, is_free = self.trainer, self.form.separate
        weights, fit, point = self._search(effort)
        held_out = partial(trainer.runner.loss, data=trainer.data.held_out)
        plain, loss = self.form, held_out(weights.network(point.vector))
        gain = held_out(weights.template) - loss
        if gain < _SMALL_GAIN or self._needs_one_role(weights, point, loss):
            # Resisting outliers has left little room for any other gain, so allow more.
            self.form = replace(plain, alert=True)
            other = self._search(effort)
            if held_out(other[0].network(other[2].vector)) < loss - _PROMISING:
                weights, fit, point = other
            else:
                self.form = plain
        whole = self.form.weights()
        tick(1)
        if not is_free:
            yield Candidate(trainer, fit.retreats(point, weights.origin), linear=self.matched)
            return
        rows = trainer.rows_for(whole.template)
        mixture = self._mixture(rows)
        evaluations = trainer.evaluations(whole.template, rows, effort * _RESIZING_EFFORT)
        evaluations = max(evaluations, _FEWEST_EVALUATIONS)

        def stricter(family: Family, found: Point) -> Iterator[Candidate]:
            for largest_gain in _STRICTER_GAINS:
                own = NetworkFit(family, fit.margin.allowing(largest_gain))
                if own.margin(family.network(found.vector), found.log_scales)[0] > _BINDING:
                    found = own.descend(found, mixture, evaluations)
                    yield Candidate(trainer, [family.network(found.vector)], True, self.matched)

        def kept(own: NetworkFit, found: Point, safe: Floats) -> Candidate:
            retreats = own.retreats(found, safe)
            return Candidate(trainer, retreats, True, self.matched, stricter(own.family, found))

        def resized(family: Weights, thorough: bool = False) -> tuple[Point, Candidate]:
            own = NetworkFit(family, fit.margin)
            found = own.descend(own.start(family.origin), mixture, evaluations)
            if thorough:
                fresh = family.vector(self.form.active(whole, clipping=False))
                found = _untangled(own, found, fresh, mixture)
            return found, kept(own, found, family.vector(whole.template.matrices))

        def untrained_loss(family: Weights) -> float:
            network = family.network(family.origin)
            with np.errstate(all="ignore"):
                value = sum(share * part(network)[0] for share, part in mixture)
            return float(np.nan_to_num(value, nan=np.inf))

        yield kept(fit, point, weights.origin)
        trained = whole.template.with_matrices(weights.matrices(point.vector))
        affordable = trainer.evaluations(whole.template, rows, effort * _ROUND_EFFORT)
        is_worthwhile = self.form.alert and self.resists and affordable >= _ROUND_EVALUATIONS
        yield resized(Weights(trained, whole.units), is_worthwhile)[1]
        if self.form.alert:
            yield resized(without_alertness(weights, point.vector, self.sensors))[1]
        while options := [*smaller(weights, point.vector, self.sensors)]:
            weights = min(options, key=untrained_loss)
            point, candidate = resized(weights)
            yield candidate

    def _needs_one_role(self, weights: Weights, point: Point, loss: float) -> bool:
        """Whether the search has left one of the two idle."""
        families = smaller(weights, point.vector, self.sensors) if self.form.separate else ()
        rows, runner = self.trainer.data.held_out, self.trainer.runner
        return any(runner.loss(f.network(f.origin), rows) < loss + _PROMISING for f in families)

    def _search(self, effort: float) -> tuple[Weights, NetworkFit, Point]:
        form, weights = self.form, self.form.weights()
        if form.separate:
            weights = with_roles(weights, 2, self.sensors)
        fit = self.trainer.fit(weights, weights.origin, self.decay * (0.5 if form.alert else 1))
        starts = (
            weights.vector(form.active(form.weights(seed), clipping))
            for seed in count()
            for clipping in (True, False)[: 2 - form.alert]
        )
        point = from_many_starts(self.trainer, fit, starts, weights.origin, self._mixture, effort)
        return weights, fit, point

    def same_order(self, order: int) -> Candidate:
        """The best linear observer with this many states, filters included."""
        trainer, weights = self.trainer, without_neurons(self.form.weights(), order, self.sensors)
        fit = trainer.fit(weights, weights.origin, self.decay)
        mixture = self._mixture(trainer.rows_for(weights.template), outliers=False)
        point = fit.descend(fit.start(weights.origin), mixture, _SEARCH_EVALUATIONS)
        return Candidate(trainer, fit.retreats(point, weights.origin))

    def _mixture(self, rows: int, outliers: bool = True) -> Mixture:
        to_beat = self.linear if outliers and self.resists else None
        resonates = self.linear.input_size > self.sensors
        return self.trainer.mixture(rows, to_beat, self.plain if resonates else None)


@dataclass(frozen=True)
class PaperForm:
    plant: ObservedPlant
    settings: NeuralSettings
    layout: Layout

    def constructed(self, gain: Floats) -> Network:
        """Untrained, around the gain that `epsilon` gives, or else around this one."""
        weights, mixing = self._weights(self._start_gain(gain), self.plant.model.noise.sensor_std)
        return Mixed(weights, mixing).network(self._constructive(weights, mixing))

    def trained(
        self, trainer: Trainer, linear: Network, tick: Callable[[float], None]
    ) -> Candidate:
        sigma = trainer.innovation_std(linear)
        weights, mixing = self._weights(linear.output, sigma)
        fit = trainer.fit(
            Mixed(weights, mixing), weights.origin, DECAY_SHARE * trainer.decay(linear)
        )

        def starts() -> Iterator[Floats]:
            placed = self._start_gain(linear.output)
            own = weights if self.settings.form == "shared" else self._weights(placed, sigma)[0]
            yield weights.vector(own.matrices(self._constructive(own, mixing)))
            yield resisting(weights, len(sigma))
            yield weights.origin

        mixture = partial(trainer.mixture, linear=linear if self.settings.resist_outliers else None)
        point = from_many_starts(trainer, fit, starts(), weights.origin, mixture)
        tick(1)
        matched = linear if self.settings.start_up else None
        return Candidate(trainer, fit.retreats(point, weights.origin), linear=matched)

    def _start_gain(self, otherwise: Floats) -> Floats:
        eps = self.settings.epsilon
        return placed_gain(self.plant.nominal, self.layout, eps) if eps else otherwise

    def _weights(self, gain: Floats, sigma: Floats) -> tuple[Weights, Floats]:
        """A shared network's own gain is 1, and its multiples are the observer's gains."""
        shape = self.settings.hidden or _HIDDEN, self.settings.activation or _ACTIVATION
        if self.settings.form == "shared":
            return around_gain(np.ones((1, 1)), sigma, [[0]], *shape), gain
        return around_gain(gain, sigma, self.layout.groups, *shape), np.eye(len(gain))

    def _constructive(self, weights: Weights, mixing: Floats) -> Floats:
        """In steps, and in units of the initial errors."""
        scale = self.plant.model.state_space.scale
        rates = self.plant.change.middle() * scale / scale[:, None]
        sense = self.plant.sensing.middle() * scale
        return weights.vector_of(constructive(weights, rates, -mixing / scale[:, None], sense))
