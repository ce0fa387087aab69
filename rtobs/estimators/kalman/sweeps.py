"""One Gauss-Newton iteration on a window: a filter forwards, then a smoother backwards.

Each stage has a `point` at which the model is linearised, and the sweeps compute shifts from the
points. A shift is small, so it also keeps whatever a large point's precision cannot.
"""

from collections.abc import Callable

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs, constant
from rtobs.codegen.matrices import Matrix
from rtobs.estimators.kalman.constraints import NoiseBounds, StateBounds
from rtobs.estimators.kalman.gaussian import Factors, Gaussian
from rtobs.estimators.kalman.sampling import Listener
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.window import Stage, Window


class Sweeps:
    """`newest` is the belief about the newest state, where the one sweep ends and the other starts.

    With a `discount`, every weight shrinks by that factor for each step of its age.
    """

    def __init__(self, stages: Stages, steps: int, discount: float | None) -> None:
        self.stages, self.program, self.discount = stages, stages.program, discount
        self.space = stages.model.state_space
        self.bounds, self.noise_bounds = StateBounds(stages), NoiseBounds(stages)
        program, structure, n = self.program, stages.structure, stages.structure.size
        fields = {
            **stages.fields,
            "predicted": n,
            "covariance": Gaussian.factored_size(structure),
            **self._smoother_fields(),
            "bounds": len(self.bounds.limits),
            "noise_bounds": len(self.noise_bounds.limits),
            "noise": self.noise_bounds.size,
            "output": n if discount else 0,
        }
        self.window = Window(program, steps, fields)
        if "smoother" in fields:
            names = structure.names
            pairs = (f"smoother_{names[i]}_{names[j]}" for i, j in structure.square.places if i < n)
            self.window.at(constant(0, INT))["smoother"].named(pairs if structure.unrolled else ())
        labels = "std" if self.space.rotations else "x"
        shift = program.state("shift", n, doc="The estimate less the newest point.", labels=labels)
        self.newest = stages.gaussian.state(structure, shift, "covariance", "The newest covariance")
        self._first = program.state("first", kind=INT, doc="The oldest stage of a sweep.")
        self._forward, self._backward = (
            program.function(name, trace, doc=doc, public=False, returns_status=False)
            for name, trace, doc in (
                ("sweep_forward", self._filter, "Run a Kalman filter over the window."),
                ("sweep_backward", self._smooth, "Smooth over the window, and move its points."),
            )
        )

    def reset(self) -> Stage:
        self._first.set(0)
        return self.window.reset()

    def forward(self, first: Expr) -> None:
        """Filter from the prediction of `first` to that of the newest stage."""
        self._first.set(first)
        self.program.call(self._forward)

    def backward(self, first: Expr) -> None:
        """Move the points from `first` on to their smoothed values. `forward` must follow."""
        self._first.set(first)
        self.program.call(self._backward)

    def predicted(self, stage: Stage) -> Gaussian:
        return self.stages.gaussian(self.stages.structure, stage["predicted"], stage["covariance"])

    def working_copy(self, stage: Stage) -> Gaussian:
        """Of its prediction."""
        return self.stages.gaussian.local(self.stages.structure, self.predicted(stage))

    def open(self, stage: Stage) -> None:
        """Begin a stage that has no samples yet."""

    def use_prompt(self, belief: Gaussian, stage: Stage, u: Exprs, y: Array) -> None:
        belief, listener = self._watched(belief, stage)
        point, scales = stage["point"].read(), stage["scales"].read()
        self.stages.use_prompt(belief, point, u, y, scales, stage, listener)

    def measure(self, belief: Gaussian, stage: Stage) -> None:
        belief, listener = self._watched(belief, stage)
        self.stages.reuse(belief, stage, stage["point"].read(), True, listener)

    def advance(self, belief: Gaussian, here: Stage, following: Stage, in_sweep: bool) -> None:
        """Predict the following stage. Outside a sweep there are no bounds and no smoother."""
        stages, point = self.stages, here["point"].read()
        noise = stages.noise(here["scales"].read(), (point, here["driven"].read()))
        mean = as_exprs([0.0] * self.space.error_size)
        if in_sweep:
            self.bounds.impose(belief, point, here["bounds"])
            noise, mean = self.noise_bounds.given(noise, following)
        if self.discount:
            belief.diagonal.write(belief.diagonal.read() / self.discount)
        change = self._move(belief, here, noise, in_sweep)
        self.program.note(
            "Keep the prediction in the next stage, as a shift from that stage's point."
        )
        target = following["point"].read()
        target, remainder = self.space.unwound(
            target,
            target - point - self.space.spread(change) + self.space.centres,
            self.program.precision,
        )
        defect = self.space.overshoot(point, change, target) - remainder
        belief.shift.write(belief.shift.read() + (defect + mean))
        if not belief.fits_in_registers():  # A plain copy is quicker than keeping so many values.
            self.program.forget(belief.factored)
        self.predicted(following).assign(belief)

    def smoothed_shifts(
        self, first: Expr, visit: Callable[[Expr, Exprs], object], renewing: bool
    ) -> Exprs:
        """Visit each stage after `first`, the newest first, and return the shift of `first`."""
        stages, window = self.stages, self.window
        shift = self.program.local("shift", stages.structure.size, initial=self.newest.shift.read())
        shift.named(stages.structure.names)
        with window.backwards(first) as slots:
            here, following = map(window.at, slots)
            self.program.note("Carry the smoothed shift back by one stage.")
            smoother, later = Matrix(stages.structure.square, here["smoother"]), shift.read()
            back, terms = self.predicted(following).smoothed(smoother, later)
            shift.write(here["filtered"].read() + back)
            if renewing and self.noise_bounds.limits:
                noise = stages.noise(here["scales"].read())
                self.noise_bounds.renew(noise, self.predicted(following).pull(terms), following)
            visit(slots[1], later)
        return shift.read()

    def _smoother_fields(self) -> dict[str, int]:
        return {
            "filtered": self.stages.structure.size,
            "smoother": self.stages.structure.square.size,
        }

    def _watched(self, belief: Gaussian, stage: Stage) -> tuple[Gaussian, Listener | None]:
        """What to use a stage's samples with. This smoother needs to hear of none."""
        return belief, None

    def _move(self, belief: Gaussian, here: Stage, noise: Factors, in_sweep: bool) -> Exprs:
        smoother = None
        if in_sweep:
            self.program.note("Keep the filtered shift for the smoother.")
            here["filtered"].write(belief.shift.read())
            smoother = Matrix(self.stages.structure.square, here["smoother"])
        point, driven = here["point"].read(), here["driven"].read()
        return self.stages.move(belief, point, driven, noise, smoother)

    def _filter(self) -> None:
        window, first = self.window, self._first.get()
        self.program.note("Start from the first stage's prediction.")
        belief = self.newest.draft()
        belief.assign(self.predicted(window.at(first)))
        with window.forwards(first) as (here, following):
            self.measure(belief, window.at(here))
            self.advance(belief, window.at(here), window.at(following), in_sweep=True)
        self.program.note("Keep the prediction of the newest stage.")
        self.newest.assign(belief)

    def _smooth(self) -> None:
        window, first, renew_bounds = self.window, self._first.get(), self.bounds.renewer()

        def move_point(slot: Expr, shift: Exprs) -> Exprs:
            stage, later = window.at(slot), window.at(window.after(slot))
            point = stage["point"].read()
            self.program.note("Move this stage's point to its smoothed value.")
            renew_bounds(point, shift, stage["bounds"], later["bounds"])
            smoothed = self.space.retract(point, shift)
            stage["point"].write(smoothed)
            moved = self.space.taken(point, smoothed, shift)
            if self.discount:
                stage["output"].write(stage["output"].read() - moved)
            return moved

        moved = move_point(first, self.smoothed_shifts(first, move_point, renewing=True))
        self.program.note("The prior is a shift from that point, so it moves the other way.")
        prior = window.at(first)["predicted"]
        prior.write(prior.read() - moved)
