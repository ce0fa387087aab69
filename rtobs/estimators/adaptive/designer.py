"""Choose the gain and the rates of learning, and certify them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.estimators.adaptive.guarantee import DelayedGuarantee
from rtobs.estimators.adaptive.kind import Adaptive
from rtobs.estimators.adaptive.learning import AdaptiveSettings, Features, Rates
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.adaptive.response import Response
from rtobs.estimators.adaptive.robust_gain import robust_gains
from rtobs.estimators.adaptive.steps import AdaptiveSteps
from rtobs.estimators.observer.certify import certify, regular_steps
from rtobs.estimators.observer.linear_gain import kalman_gain, require_observable
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import find_cycle, slowest_decay
from rtobs.training.grid import GridSearch, first_of_the_best, tuning_logs

# The variance of what is left unlearned, over that of white noise as large as the unknown term.
# Without logs, these and the memories are tried in this order.
_NOISE_RATIOS = (1.0, 10.0, 0.1, 100.0, 0.01, 1e3, 1e-3, 1e4, 1e-4, 1e5)
# Of the constant weights and of the others, in time constants: for a network, and an integrator.
_MEMORIES = (
    [(8.0, 1000.0), (100.0, 1000.0), (1.0, 1000.0), (8.0, 50.0)],
    [(memory, memory) for memory in (8.0, 32.0, 4.0, 2.0, 1.0, 0.5, 0.25)],
)
_MOST_REPAIRS = 3
_DRAWS, _DRAWN_STD = 11, 0.2


class AdaptiveDesigner:
    def __init__(self, model: Model, settings: AdaptiveSettings, logs: Sequence[Log]) -> None:
        self.model, self.settings, self.bounds = model, settings, settings.unknown_bounds(model)
        self.signals = settings.signals(model)
        settings.lags(model)
        require_observable(model)
        self.plant = AdaptivePlant(model, self.bounds, _power_of_two(model.state_space.scale))
        self.logs = tuning_logs(model, logs)
        self._loss: Callable[[Floats], float] = lambda _: 0.0
        self._estimates = np.zeros((0, model.state_space.size))

    def features(self) -> Features:
        """Scaled by the ranges, or else by what the latest design estimated on the logs."""
        model, centres, scales = self.model, [], []
        inputs = [log.u for log in self.logs] or [np.zeros((0, len(model.inputs)))]
        columns = (*self._estimates.T, *np.concatenate(inputs).T)
        seen = dict(zip((*model.states, *model.inputs), columns, strict=True))
        typical = dict(zip(model.states, model.state_space.scale.tolist(), strict=True))
        for name in self.signals:
            state, values = model.spec.states.get(name), seen[name][np.isfinite(seen[name])]
            limits = (state or model.spec.inputs[name]).range
            centre, scale = (state.nominal, typical[name]) if state else (0.0, 0.0)
            if limits:
                centre, scale = float(np.mean(limits)), float(np.ptp(limits)) / 2
            elif len(values):
                centre, scale = values.mean(), max(scale, 2 * values.std())
            elif not state:
                raise InputError(
                    f"inputs.{name}: as a feature it needs a size. Give it a range, or use --log."
                )
            centres.append(centre)
            scales.append(scale or 1.0)
        return Features.drawn(model, self.settings, np.array(centres), np.array(scales))

    def best(self, features: Features) -> Adaptive:
        """The most accurate choice on the logs that has a certificate."""
        tuner = _Tuner(self.plant, features, self.logs, self.settings.samples == "blended")
        for rank, gain in enumerate(tuner.ranked_gains()):
            for candidate in self._near(gain, repair=rank < _MOST_REPAIRS):
                if found := self._certified(candidate, features, tuner):
                    if tuner.grid:
                        self._remember(tuner.grid, {"gain": found.gain, **dict(found.rates)})
                    return found
        raise CheckFailed(
            "no certificate: no gain satisfies the inequality. The nonlinear or delayed terms are"
            " too steep for what the sensors see. Narrow the ranges, add a sensor, or move a"
            " bounded term out of the model and into estimator.unknown."
        )

    def random_weights(self, features: Features) -> Floats:
        """For the latest design: the median of some draws, since a single one may be lucky."""
        shape = _DRAWS, np.count_nonzero(self.bounds), features.size
        draws = np.random.default_rng(self.settings.seed).normal(0, _DRAWN_STD, shape)
        return np.asarray(sorted(draws, key=self._loss)[_DRAWS // 2])

    def _remember(self, grid: GridSearch, numbers: dict[str, Floats]) -> None:
        scale = self.model.state_space.scale
        self._estimates = grid.run(numbers)[0]
        self._loss = lambda weights: grid.loss({**numbers, "weights": weights, "frozen": 1}, scale)

    def _near(self, gain: Floats, repair: bool) -> Iterator[Floats]:
        yield gain
        if repair and (self.plant.channels or self.plant.delay_paths):
            yield from robust_gains(self.plant, gain)

    def _certified(self, gain: Floats, features: Features, tuner: "_Tuner") -> Adaptive | None:
        network = Network(output=gain).rounded(self.model.precision)
        for by_size in (False, True) if self.plant.channels else (False,):
            for plant in self._scaled_plants(network, by_size):
                if certificate := certify(plant, network, DelayedGuarantee):
                    return Adaptive(
                        gain=network.output,
                        unknown=self.bounds,
                        features=features,
                        rates=tuner.rates(network.output)[1],
                        blends=tuner.blends,
                        delayed_scale=plant.delayed_scale,
                        certificate=certificate,
                    )
        return None

    def _scaled_plants(self, network: Network, by_size: bool) -> Iterator[AdaptivePlant]:
        """The search favours a path's multiplier as its scale grows past the error's bound."""
        scale = self.plant.delayed_scale
        plant = AdaptivePlant(self.model, self.bounds, scale * 2.0**-40, by_size)
        if not plant.delay_paths:
            yield plant
            return
        steps = regular_steps(plant, network)
        decay = min(slowest_decay(steps), 1.0)
        if decay > 0 and (found := find_cycle(steps, float(np.exp(-decay / 2)))):
            errors = np.sqrt(np.diag(np.linalg.inv(found[0][0])))
            for factor in (2, 8, 128):
                yield AdaptivePlant(
                    self.model, self.bounds, _power_of_two(factor * errors), by_size
                )


class _Tuner:
    def __init__(
        self, plant: AdaptivePlant, features: Features, logs: Sequence[Log], blends: bool
    ) -> None:
        self.plant, self.is_integrator, self.blends = plant, features.size == 1, blends
        (n, terms), m = plant.pushes.shape, len(plant.model.sensors)
        shapes = {"gain": [n, m], "variances": [m], "unsettled": [m], "drift": [terms, 2]}

        def steps(frame: Frame) -> Steps:
            names = ["gain", *Rates.model_fields]
            numbers = {k: frame.program.parameter(k, *shapes.get(k, [])) for k in names}
            return AdaptiveSteps(frame, plant, features, numbers, blends)

        self.grid = GridSearch(plant.model, steps, logs) if logs else None

    def ranked_gains(self) -> list[Floats]:
        """Kalman gains by decades, and half-way to the neighbours of the best; best first."""
        scored: list[tuple[float, float, Floats]] = []

        def score(*ratios: float) -> None:
            for ratio in ratios:
                if network := kalman_gain(self.plant, 1.0, ratio):
                    scored.append((self.rates(network.output)[0], ratio, network.output))
            scored.sort(key=lambda entry: entry[0])

        score(*_NOISE_RATIOS)
        if scored and self.grid:
            score(scored[0][1] * 3, scored[0][1] / 3)
        return [gain for _, _, gain in scored]

    def rates(self, gain: Floats) -> tuple[float, Rates]:
        """The least loss with this gain, and the rates that give it."""
        response, grid = Response(self.plant, gain), self.grid
        if grid is None:
            return 0.0, response.rates(_MEMORIES[0][0], True)

        # An integrator does best on the bare innovation, which makes it a Kalman filter's equal.
        def loss(memories: tuple[float, float]) -> float:
            rates = response.rates(memories, not self.is_integrator)
            return grid.loss({"gain": gain, **dict(rates)}, self.plant.model.state_space.scale)

        least, best = first_of_the_best(_MEMORIES[self.is_integrator], loss)
        return least, response.rates(best, not self.is_integrator)


def _power_of_two(sizes: Floats) -> Floats:
    return np.asarray(2.0 ** np.ceil(np.log2(sizes)))
