"""The extended Kalman filter.

correct:  x += K (y - h(x)), one sample at a time, all linearised at the prediction
predict:  x = f(x, u),  P = A P A' + Q
"""

from collections.abc import Iterable

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.sampling import Listener
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.truncation import truncate
from rtobs.estimators.kalman.window import Stage
from rtobs.frame.estimate_store import EstimateStore
from rtobs.frame.frame import Steps


class Track:
    """A filter's state: a point, and a Gaussian whose shift is all that the point cannot hold."""

    def __init__(self, stages: Stages, name: str, doc: str) -> None:
        self.stages = stages
        self.store = EstimateStore(
            stages.program, stages.model.state_space, name, stages.is_rational
        )
        shift = self.store.carry
        self.belief = stages.gaussian.state(stages.structure, shift, f"{name}_covariance", doc)
        self.point = self.store.rounded

    def reset(self, x0: Exprs) -> None:
        self.stages.start(self.belief)
        self.store.reset(x0)
        self.stages.reset()

    def predict(self, driven: Exprs, scales: Exprs) -> None:
        point = self.store.read()
        change = self.move(point, driven, scales)
        self.store.settle(change, [*self.stages.motion.turned(point, driven)])

    def move(self, point: Exprs, driven: Exprs, scales: Exprs) -> Exprs:
        """Predict the covariance, and return the point's change."""
        self.stages.program.note("Predict the state and its covariance.")
        belief = self.belief.draft()
        change = self.stages.predict(belief, point, driven, scales)
        self.stages.program.note("Keep the covariance.")
        self.belief.assign(belief, shift=False)
        return change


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
        stages.frame.beginnings.append(lambda: stages.start(self.latest))
        doc = "The learned factors on the variances of this step."
        self.scales = stages.program.state("scales", stages.scale_count, doc=doc)

    def init(self, x0: Exprs) -> None:
        self.track.reset(x0)
        self.scales.write(self.stages.scales(x0))

    def place(self, state: int, value: Expr) -> None:
        self.track.store.place(state, value)

    def correct(self, u: Exprs, y: Array) -> Exprs:
        stages, point = self.stages, self.track.point.read()
        if stages.is_rational and not any(stages.model.sensor_delay):
            self.track.store.clear_turns()
        stages.program.note("Take a working copy of the prediction.")
        belief = self.track.belief.draft()
        stages.use_prompt(belief, point, u, y, self.scales.read(), self._newest(), self.listener)
        self._confine(belief, point)
        stages.program.note("Keep the corrected estimate and its covariance.")
        self.track.belief.assign(belief)
        self.latest.assign(belief, shift=False)
        if stages.is_rational:
            self.track.store.absorb_turns()
        return self.track.store.read()

    def predict(self, u: Exprs) -> Iterable[Expr]:
        self.stages.check_step(self.track.store.read(), u)
        return self._move(self.stages.driven(u))

    def _newest(self) -> Stage | None:
        """Where this step's samples are kept, if they may be needed again."""
        return None

    def _move(self, driven: Exprs) -> list[Expr]:
        if self.stages.is_rational:
            self.track.store.clear_turns()
        self.track.predict(driven, self.scales.read())
        self.scales.write(self.stages.scales(self.track.point.read()))
        return self.stages.watched(self.track.point.read(), self.track.belief)

    def _confine(self, belief: Gaussian, point: Exprs) -> None:
        for i, state in enumerate(self.stages.model.spec.states.values()):
            if self.truncated and state.bounds:
                self.stages.program.note(f"Hold {self.stages.model.states[i]} within its bounds.")
                error = self.stages.model.state_space.errors.index(i)
                truncate(belief, error, *(limit - point[i] for limit in state.bounds))
