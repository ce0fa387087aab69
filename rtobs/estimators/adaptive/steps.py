"""The adaptive observer's work in each step. All its learning is in `predict`."""

from collections.abc import Callable, Mapping

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.dense import dense
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.adaptive.learning import Features
from rtobs.estimators.adaptive.least_squares import LeastSquares
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.steps import ObserverSteps
from rtobs.frame.frame import Frame
from rtobs.model.delays import RestartableHistory
from rtobs.networks.network import Network

FEATURE_REACH = 4.0


class AdaptiveSteps(ObserverSteps):
    plant: AdaptivePlant

    def __init__(
        self,
        frame: Frame,
        plant: AdaptivePlant,
        features: Features,
        numbers: Mapping[str, Floats | Array],
        blends: bool,
        certificate: Certificate | None = None,
        frozen_weights: Floats | None = None,
    ) -> None:
        model, gain = frame.model, numbers["gain"]
        network = Network(output=np.zeros(gain.shape) if isinstance(gain, Array) else gain)
        weights = [gain] if isinstance(gain, Array) else []
        super().__init__(frame, plant, network, certificate, weights)
        self.features = features
        self.learner = LeastSquares(frame, plant, features.size, numbers, blends)
        doc = "Innovations that are not yet learned from."
        self._pending = self.program.state("pending", len(model.sensors), doc=doc, labels="y")
        self._frozen_weights = frozen_weights
        by_name = {str(node): node for node in (*model.x, *model.u)}
        self._signals = [by_name[name] for name in features.signals]
        frame.driving_inputs |= {i for i, node in enumerate(model.u) if node in self._signals}
        window = max(features.lags, default=0) if len(features.cells) else 0
        kept = [*(self._signals if window else ()), *(d.state for d in model.delayed.values())]
        longest = max(window, plant.longest_delay)
        kept = [*dict.fromkeys(kept)]
        self._history = RestartableHistory(self.program, kept, longest) if kept else None

    def init(self, x0: Exprs) -> None:
        if self._history:
            self._history.fill([0.0] * len(self._history.signals))
        self._start_from(x0)
        self.learner.init(self._frozen_weights)

    def place(self, state: int, value: Expr) -> None:
        x = self.store.read()
        x[state] = value
        self._start_from(x)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        estimate = super().correct(u, y)
        self._pending.write(self.frame.innovation.read())
        return estimate

    def restart(self, afresh: Callable[[], None]) -> None:
        """Keep the weights, and whether they are frozen."""
        self._start_from(as_exprs(self.model.initial))
        self.learner.lose_track()

    def change(self, x: Exprs, u: Exprs) -> Exprs:
        model, plant, present = self.model, self.plant, self.model.bind(x, u)
        change = plant.running.at(model, x, u)
        if self._history:
            self.program.note("Keep this step's values for the delays.")
            self._history.push(present[node] for node in self._history.signals)
            past = self._history.values_of(model.delayed, present)
            change = substitute(change, {n: plant.within_range(n, v) for n, v in past.items()})
        self.program.note("Work out the features, and learn the unknown terms from them.")
        plausible = self.watch.is_ordinary if self.watch else lambda _, r: self.frame.is_usable(r)
        terms = self.learner.step(self._pending.read(), self._features(x, u), plausible)
        self._pending.write(0.0)
        self.program.note("Predict the next step, with the learned terms.")
        return as_exprs(change + plant.pushes @ terms)

    def _start_from(self, x0: Exprs) -> None:
        super().init(x0)
        self._pending.write(0.0)
        if self._history:
            start = self.model.bind(x0, [0.0] * len(self.model.u))
            self._history.restart(start[node] for node in self._history.signals)

    def _features(self, x: Exprs, u: Exprs) -> Exprs:
        features, present = self.features, self.model.bind(x, u)

        def scaled(values: list[Value]) -> Exprs:
            return as_exprs((as_exprs(values) - features.centre) / features.scale)

        now, window = scaled([present[node] for node in self._signals]), list[Expr]()
        for lag in features.lags if len(features.cells) else ():
            if lag and self._history:
                row = self._history.whole_steps_ago(lag)
                window += [*scaled([row[self._history.signals.index(n)] for n in self._signals])]
            else:
                window += [*now]
        cells = dense(self.program, features.cells, as_exprs([*window, 1.0]), ops.tanh)
        return as_exprs([1.0, *(ops.clip(s, -FEATURE_REACH, FEATURE_REACH) for s in now), *cells])
