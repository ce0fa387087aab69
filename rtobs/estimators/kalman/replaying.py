"""An EKF that takes late samples exactly, at a cost that grows with their delay."""

from collections.abc import Iterable

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs
from rtobs.estimators.kalman.ekf import EkfSteps, Track
from rtobs.estimators.kalman.sampling import Listener
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage, Window


class ReplayingEkfSteps(EkfSteps):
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
            program.note(
                "A late sample has come, so run the steps again from the filter that lags."
            )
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
            self.stages.program.note("Move the filter that lags on by a step.")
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
    kind = ReplayingEkfSteps if any(stages.model.sensor_delay) else EkfSteps
    return kind(stages, listener, truncated, track)
