"""Train the weights' network end to end, by differentiating the very sweeps that ship."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.kalman.replaying import ekf_steps
from rtobs.estimators.kalman.settings import FilterSettings
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.uneven import stages_for
from rtobs.estimators.kalman.weights import LearnedWeights, features, scaled_noises
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.networks.network import Layer, Network
from rtobs.training.data import HELD_EVERY, Dataset, simulated_logs
from rtobs.training.loss import Batch
from rtobs.training.replay import Replay

MOST_ROWS, FEWEST_ROWS, ROWS_PER_RUN = 12_000, 100, 500
# In bytes. Gradients keep the state of every row, so a large MHE takes the weights of its EKF.
LARGEST_STATE, LARGEST_TRAIL = 16_000, 400_000_000
ITERATIONS, PATIENCE = 80, 20
# The penalty on the squares of the network's weights, times the rows that speak against it.
DECAY = 0.5
# The innovations' density is Student's t of this many degrees of freedom, so outliers count little.
FREEDOM = 8.0


def learn_weights(
    model: Model, logs: Sequence[Log], settings: FilterSettings, steps_of: Callable[[Stages], Steps]
) -> tuple[LearnedWeights, str]:
    """The weights that did best on held-out rows, and a note on how well that was.

    The loss is the mean logarithm of the states' RMSE, or where the logs have no truth, the
    innovations' negative log-likelihood in an EKF.
    """
    runs = logs or simulated_logs(model, MOST_ROWS, HELD_EVERY)
    names = settings.features or model.states
    start = _untrained(model, names, settings)
    has_truth = any(np.isfinite(log.truth).any() for log in runs)
    if _state_bytes(model, steps_of) > LARGEST_STATE:
        steps_of = ekf_steps
    rows = min(MOST_ROWS, LARGEST_TRAIL // _state_bytes(model, steps_of))
    objective = _Objective(model, start, runs, rows, steps_of if has_truth else None)
    position = np.concatenate([matrix.ravel() for matrix in start.network.matrices])
    free = np.ones(len(position))
    if settings.weights == "mlp":
        objective.matrices(free)[-1][:, : start.network.input_size] = 0

    scores, best = [objective.held_out(position)], position

    def keep_best(reached: Floats) -> None:
        nonlocal best
        advance(1)
        scores.append(objective.held_out(reached))
        if np.nanargmin(scores) == len(scores) - 1:
            best = reached.copy()
        elif np.nanargmin(scores) < len(scores) - PATIENCE:
            raise StopIteration

    if not np.isfinite(scores[0]):
        raise InputError("estimator.weights: the estimator diverges with the spec's noise levels.")
    bounds = [(None, None) if is_free else (0, 0) for is_free in free]
    options = {"maxiter": ITERATIONS, "maxfun": 2 * ITERATIONS, "maxcor": 30}
    with progress("Training the weights", ITERATIONS) as advance:
        minimize(
            objective,
            position,
            (),
            "L-BFGS-B",
            True,
            bounds=bounds,
            callback=keep_best,
            options=options,
        )
    network = start.network.with_matrices(objective.matrices(best)).rounded(model.precision)
    gain = np.exp(np.nanmin(scores) - scores[0])
    note = (
        f"The learned weights bring the {'RMSE' if has_truth else 'spread of the innovations'} on"
        f" held-out {'rows of the logs' if logs else 'simulated rows'} to {gain:.3f} of that with"
        " fixed weights."
    )
    return objective.weights.changed(network=network), note


def _state_bytes(model: Model, steps_of: Callable[[Stages], Steps]) -> int:
    frame = Frame(model, "Training", trainable=True)
    steps_of(stages_for(frame.model)(frame))
    return frame.program.layout().itemsize


def _untrained(model: Model, names: list[str], settings: FilterSettings) -> LearnedWeights:
    """Its outputs are zero, which gives the spec's own noise levels."""
    rng, inputs = np.random.default_rng(0), len(features(model, names, model.x))
    layers = [
        Layer(
            weights=rng.standard_normal((width, before + 1)) / np.sqrt(before + 1),
            activation=settings.activation,
            biased=True,
        )
        for before, width in zip([inputs, *settings.hidden], settings.hidden, strict=False)
    ]
    output = np.zeros((len(scaled_noises(model)), inputs + settings.hidden[-1] + 1))
    return LearnedWeights(
        features=names,
        centre=np.zeros(inputs),
        spread=np.ones(inputs),
        span=settings.weight_span,
        network=Network(layers=layers, output=output, biased=True),
    )


class _Objective:
    """Without `steps_of`, the loss is the likelihood's."""

    def __init__(
        self,
        model: Model,
        start: LearnedWeights,
        logs: Sequence[Log],
        rows: int,
        steps_of: Callable[[Stages], Steps] | None,
    ) -> None:
        self.model, self.steps_of = model, steps_of
        data, total = Dataset(model, logs), sum(map(len, logs))
        if total < FEWEST_ROWS:
            raise InputError(f"estimator.weights: training takes at least {FEWEST_ROWS} rows.")
        length = min(ROWS_PER_RUN, total // (2 * HELD_EVERY))
        runs = [piece for run in data.whole(0) for piece in run.cut(length)]
        runs = data.choose(runs, min(len(runs), max(HELD_EVERY, round(len(runs) * rows / total))))
        estimates = list(_plain_estimates(model, logs))
        runs = [replace(run, initial=estimates[run.log][run.rows.start]) for run in runs]
        self.training, self.validation = (data.batch(held, runs) for held in (False, True))
        visited = model.bind(np.concatenate([estimates[run.log][run.rows] for run in runs]).T)
        inputs = np.array(evaluate(features(model, start.features, model.x), visited))
        low, high = np.nanquantile(inputs, [0.001, 0.999], axis=1)  # A start may be left open.
        spread = np.where(high - low > 1e-12 * abs(high), (high - low) / 2, 1.0)
        self.weights = start.changed(centre=(low + high) / 2, spread=spread)
        self.replay = Replay(model, self._steps, self._observe, 1)
        self._last: tuple[Floats, Floats] | None = None

    def matrices(self, position: Floats) -> list[Floats]:
        """Views of the position."""
        shapes = [matrix.shape for matrix in self.weights.network.matrices]
        parts = np.split(position, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def held_out(self, position: Floats) -> float:
        return self._loss(self._outputs(position), self.validation)[0]

    def __call__(self, position: Floats) -> tuple[float, Floats]:
        loss, seeds = self._loss(self._outputs(position), self.training)
        gradient = np.concatenate([part.ravel() for part in self.replay.gradient(seeds).values()])
        if not np.isfinite([loss, *gradient]).all():
            return 1e3, np.zeros_like(position)
        decay = DECAY / (len(self.training.u) * (1 - 1 / HELD_EVERY))
        return loss + decay * float(position @ position), gradient + 2 * decay * position

    def _outputs(self, position: Floats) -> Floats:
        if self._last is None or not np.array_equal(self._last[0], position):
            named = {f"weights_{i}": matrix for i, matrix in enumerate(self.matrices(position))}
            self._last = position.copy(), self.replay.estimates(named, self.training)
        return self._last[1]

    def _loss(self, outputs: Floats, batch: Batch) -> tuple[float, Floats]:
        seeds = np.zeros_like(outputs)
        if self.steps_of:
            loss, seeds[:, :-1] = batch.loss(outputs[:, :-1])
            return loss, seeds
        seeds[batch.scores_sensor.any(axis=1), -1] = 1 / max(batch.scores_sensor.sum(), 1)
        return float(seeds[:, -1] @ outputs[:, -1]), seeds

    def _steps(self, frame: Frame) -> Steps:
        matrices = self.weights.network.as_parameters(frame.program)
        stages = stages_for(frame.model)(
            frame, None, self.weights.weighting(self.model, frame.program, matrices)
        )
        self._surprise = frame.program.state("surprise")
        return self.steps_of(stages) if self.steps_of else ekf_steps(stages, self._listen)

    def _listen(self, _: int, innovation: Expr, variance: Expr) -> None:
        tail = (FREEDOM + 1) * ops.log(1 + innovation * innovation / (FREEDOM * variance))
        self._surprise.set(self._surprise.get() + 0.5 * (ops.log(variance) + tail))

    def _observe(self) -> Iterator[Expr]:
        yield self._surprise.get()
        self._surprise.set(0.0)


def _plain_estimates(model: Model, logs: Sequence[Log]) -> Iterator[Floats]:
    """An EKF's with fixed weights, for pieces of each log to start from."""
    frame = Frame(model, "Training")
    compiled = Compiled(frame.assemble(ekf_steps(stages_for(frame.model)(frame))))
    for log, initial in zip(logs, Dataset(model, logs).initials, strict=True):
        state = compiled.new_state()
        compiled.call("init", state, initial)
        x = compiled.run("step", state, len(log), log.timed(model), log.y)[1][0].astype(float)
        x[0] = initial
        yield x
