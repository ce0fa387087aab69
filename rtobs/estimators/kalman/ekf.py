"""The extended Kalman filter.

correct:  x += K (y - h(x)), one sample at a time, all linearised at the prediction
predict:  x = f(x, u),  P = A P A' + Q
"""

from collections.abc import Iterable

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.stages import Listener, Stages
from rtobs.estimators.kalman.truncation import truncate
from rtobs.estimators.kalman.window import Stage, Window
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Steps


class Track:
    """A filter's state: a point, and a Gaussian whose shift is all that the point cannot hold."""

    def __init__(self, stages: Stages, name: str, doc: str) -> None:
        self.stages = stages
        self.store = EstimateStore(stages.program, stages.model.state_space, name)
        shift = self.store.carry
        self.belief = stages.gaussian.state(stages.structure, shift, f"{name}_covariance", doc)
        self.point = self.store.rounded

    def reset(self, x0: Exprs) -> None:
        self.stages.start(self.belief)
        self.store.reset(x0)
        self.stages.reset()

    def predict(self, driven: Exprs, scales: Exprs) -> None:
        belief = self.belief.draft()
        point = self.store.read()
        change = self.stages.move(belief, point, driven, self.stages.noise(scales, (point, driven)))
        self.belief.assign(belief, shift=False)
        self.store.settle(change)


class EkfSteps(Steps):
    """`listener` hears of each sample once. `truncated` applies the states' `bounds`.

    `complete`, which is a `track`, is the filter that uses every sample once and in its order.
    """

    def __init__(
        self, stages: Stages, listener: Listener | None, truncated: bool, track: type[Track]
    ) -> None:
        self.stages, self.listener, self.truncated = stages, listener, truncated
        self.complete = self.track = track(stages, "x", "The covariance")
        self.latest = stages.publish_std(self.track.belief.shift)
        doc = "The learned factors on the variances of this step."
        self.scales = stages.program.state("scales", stages.scale_count, doc=doc)

    def init(self, x0: Exprs) -> None:
        self.track.reset(x0)
        self.stages.start(self.latest)
        self.scales.write(self.stages.scales(x0))

    def place(self, state: int, value: Expr) -> None:
        self.track.store.place(state, value)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        stages, point = self.stages, self.track.point.read()
        belief = self.track.belief.draft()
        stages.use_prompt(belief, point, u, y, self.scales.read(), self._newest(), self.listener)
        self._confine(belief, point)
        self.track.belief.assign(belief)
        self.latest.assign(belief, shift=False)
        return stages.model.state_space.retract(point, belief.shift.read())

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.stages.check_step(self.track.store.read(), u)
        return self._move(self.stages.driven(u))

    def _newest(self) -> Stage | None:
        """Where this step's samples are kept, if they may be needed again."""
        return None

    def _move(self, driven: Exprs) -> list[Expr]:
        self.track.predict(driven, self.scales.read())
        self.scales.write(self.stages.scales(self.track.point.read()))
        return self.stages.watched(self.track.point.read(), self.track.belief)

    def _confine(self, belief: Gaussian, point: Exprs) -> None:
        for i, state in enumerate(self.stages.model.spec.states.values()):
            if self.truncated and state.bounds:
                error = self.stages.model.state_space.errors.index(i)
                truncate(belief, error, *(limit - point[i] for limit in state.bounds))


class DelayedEkfSteps(EkfSteps):
    """A second filter lags by the longest delay. A late sample reruns the steps since then.

    Only that filter sees every sample in its order, so it is the one that `listener` hears.
    """

    def __init__(
        self, stages: Stages, listener: Listener | None, truncated: bool, track: type[Track]
    ) -> None:
        super().__init__(stages, None, truncated, Track)
        self.lagged_listener, model = listener, stages.model
        doc = "The covariance before the oldest stage's samples"
        self.complete = self.lagged = track(stages, "lagged", doc)
        self.window = Window(stages.program, max(model.sensor_delay), stages.fields)

    def init(self, x0: Exprs) -> None:
        super().init(x0)
        self.lagged.reset(x0)
        self._open(self.window.reset())

    def place(self, state: int, value: Expr) -> None:
        change = value - self.track.point[state]
        self.window.shift(state, change)
        self.lagged.point[state] = self.lagged.point[state] + change
        super().place(state, value)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        stages, program, window = self.stages, self.stages.program, self.window
        self._newest()["sensed"].write(stages.sensed(u))
        with program.when(stages.store_late(window, u, y)):
            self.track.point.write(self.lagged.point.read())
            self.track.belief.assign(self.lagged.belief)
            with window.forwards(window.oldest.get()) as (here, following):
                self._replay(self.track, window.at(here))
                window.at(following)["point"].write(self.track.point.read())
            # Samples of this very step, if this is not its first correct.
            stages.reuse(self.track.belief, self._newest(), self.track.point.read(), smoothed=False)
        return super().correct(u, y)

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.stages.check_step(self.track.store.read(), u)
        window, driven = self.window, self.stages.driven(u)
        self._newest()["driven"].write(driven)
        with self.stages.program.when(window.is_full()):
            self._replay(self.lagged, window.at(window.oldest.get()), self.lagged_listener)
            window.oldest.set(window.after(window.oldest.get()))
        watched = self._move(driven)
        window.newest.set(window.after(window.newest.get()))
        self._open(self._newest())
        return watched

    def _newest(self) -> Stage:
        return self.window.at(self.window.newest.get())

    def _open(self, stage: Stage) -> None:
        self.stages.open(stage, self.track.point.read())
        stage["scales"].write(self.scales.read())

    def _replay(self, track: Track, stage: Stage, listener: Listener | None = None) -> None:
        self.stages.reuse(track.belief, stage, track.point.read(), False, listener)
        self._confine(track.belief, track.point.read())
        track.predict(stage["driven"].read(), stage["scales"].read())


def ekf_steps(
    stages: Stages,
    listener: Listener | None = None,
    truncated: bool = False,
    track: type[Track] = Track,
) -> EkfSteps:
    kind = DelayedEkfSteps if any(stages.model.sensor_delay) else EkfSteps
    return kind(stages, listener, truncated, track)
