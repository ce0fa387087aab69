"""What a design stores of the learning. The certificate depends on none of it."""

from itertools import product
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.base.records import Count, NonNegative, Numbers, Positive, Record, require_shape
from rtobs.model.delays import LONGEST_DELAY_STEPS
from rtobs.model.model import Model
from rtobs.model.noise import NOISE_BOUND_STDS

MOST_CELLS = 32
MOST_FEATURES = 48
_TAPS = 3
_USUAL_CELLS = 12
_COMBED = 0.8
# With no bound given, the unknown term is what the state's noise could amount to over these steps.
_NOISE_STEPS, _DRIFT_STEPS = 100, 1000


class AdaptiveSettings(Record):
    unknown: Annotated[dict[str, Positive], Field(min_length=1)] | None = None
    features: Annotated[list[str], Field(max_length=MOST_FEATURES - 1)] | None = None
    cells: Annotated[Count, Field(le=MOST_CELLS)] | None = None
    window: NonNegative | None = None
    seed: Count = 0
    samples: Literal["blended", "each"] = "blended"

    def unknown_bounds(self, model: Model) -> Floats:
        if self.unknown:
            _require_names("unknown", list(self.unknown), model.states)
            return np.array([self.unknown.get(name, 0.0) for name in model.states])
        step = np.where(model.dynamics.discrete, 1.0, model.dt)
        if model.noise.process_std.any():
            return np.asarray(
                NOISE_BOUND_STDS * model.noise.process_std / np.sqrt(_NOISE_STEPS * step)
            )
        return np.asarray(NOISE_BOUND_STDS * model.state_space.scale / (_DRIFT_STEPS * step))

    def signals(self, model: Model) -> list[str]:
        """What the unknown term may depend on."""
        names = list(dict.fromkeys(model.states if self.features is None else self.features))
        _require_names("features", names, [*model.states, *model.inputs])
        if 1 + len(names) + self.cell_count(len(names)) > MOST_FEATURES:
            raise InputError(
                f"estimator.features: with the cells, the limit is {MOST_FEATURES - 1}. List only"
                " the states and inputs that the unknown term depends on."
            )
        return names

    def cell_count(self, signals: int) -> int:
        return (_USUAL_CELLS if self.cells is None else self.cells) if signals else 0

    def lags(self, model: Model) -> list[int]:
        """The steps into the past at which the cells look."""
        longest = max((delayed.longest for delayed in model.delayed.values()), default=0.0)
        steps = longest if self.window is None else self.window / model.dt
        if steps > LONGEST_DELAY_STEPS:
            raise InputError(f"estimator.window: the limit is {LONGEST_DELAY_STEPS:,} steps.")
        return sorted({round(lag) for lag in np.linspace(0, steps, _TAPS)})


def _require_names(key: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"estimator.{key}: unknown name {name!r}. {suggest(name, known)}")


class Features(Record):
    """1, then the signals less `centre` over `scale`, then the cells.

    A cell is the simplified LSTM's: it sums its weights times the scaled signals over the window,
    adds its bias, and takes tanh. The weights are zero except at the `lags`.
    """

    signals: Annotated[list[str], Field(max_length=MOST_FEATURES)] = []
    centre: Numbers = np.zeros(0)
    scale: Numbers = np.zeros(0)
    lags: Annotated[
        list[Annotated[Count, Field(le=LONGEST_DELAY_STEPS)]], Field(max_length=16)
    ] = []
    cells: Numbers = np.zeros((0, 1))
    """A row per cell: the weights lag by lag, then the bias."""

    @property
    def size(self) -> int:
        return 1 + len(self.signals) + len(np.atleast_1d(self.cells))

    def checked(self, model: Model) -> "Features":
        key, count = "estimator.features", len(self.signals)
        _require_names("features", self.signals, [*model.states, *model.inputs])
        require_shape(f"{key}.centre", self.centre, count)
        if (
            self.size > MOST_FEATURES
            or (require_shape(f"{key}.scale", self.scale, count) <= 0).any()
        ):
            raise InputError(f"{key}: there are too many, or a scale is not positive.")
        shape = self.size - 1 - count, len(self.lags) * count + 1
        return self.changed(cells=require_shape(f"{key}.cells", self.cells, *shape))

    @classmethod
    def drawn(
        cls, model: Model, settings: AdaptiveSettings, centre: Floats, scale: Floats
    ) -> "Features":
        """Random cells fit little, so most have a job: one per signal averages its past, and a
        comb of others bends along each signal's range. The last fifth are random mixtures.
        """
        signals, lags = settings.signals(model), settings.lags(model)
        n, count = len(signals), settings.cell_count(len(signals))
        axes, present = np.eye(n), np.eye(len(lags))[0]
        past = (1 - present) / max(1, len(lags) - 1)
        rows = [[*np.outer(past, axis / 2).flat, 0.0] for axis in axes if past.any()][:count]
        teeth = round(_COMBED * (count - len(rows))) // max(n, 1)
        for axis, tooth in product(axes, range(teeth)):
            steepness, place = 1.0 + 0.5 * teeth, (2 * tooth + 1) / teeth - 1
            rows.append([*np.outer(present, steepness * axis).flat, -steepness * place])
        rng = np.random.default_rng(settings.seed)
        while len(rows) < count:
            direction, memory = rng.standard_normal(n), rng.dirichlet(np.ones(len(lags)))
            weights = np.outer(memory, 2 * direction / np.linalg.norm(direction))
            rows.append([*weights.flat, rng.uniform(-1, 1)])
        cells = model.precision.round(np.reshape(rows, (count, len(lags) * n + 1)))
        return cls(signals=signals, centre=centre, scale=scale, lags=lags, cells=cells)


class Rates(Record):
    """How fast the least-squares law trusts its samples, and forgets them."""

    variances: Numbers
    """Of each sensor's innovation."""
    unsettled: Numbers
    """What the initial error adds to those at first; it falls by `settling` each step."""
    settling: Numbers
    drift: Numbers
    """The variance that each step adds to a term's constant weight, and to its others."""
    hindsight: Numbers
    """1 to judge each innovation as if the present weights had always been used; else 0."""

    def checked(self, sensors: int, terms: int) -> "Rates":
        shapes = {"variances": [sensors], "unsettled": [sensors], "drift": [terms, 2]}
        for key, numbers in self:
            if (require_shape(f"estimator.rates.{key}", numbers, *shapes.get(key, [])) < 0).any():
                raise InputError(f"estimator.rates.{key}: must not be negative.")
        return self
