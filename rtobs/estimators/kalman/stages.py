"""One stage of a filter: use samples, then move on. The EKF and the MHE are both made of these."""

from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.matrices import Matrix, Structure
from rtobs.estimators.kalman.equations import Motion
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE, Factors, Gaussian
from rtobs.estimators.kalman.identities import LARGEST_RATIONAL_TURN
from rtobs.estimators.kalman.noise import ProcessNoise
from rtobs.estimators.kalman.plain import FlooredGaussian, PlainGaussian
from rtobs.estimators.kalman.sampling import Sampling
from rtobs.estimators.kalman.short_cuts import NO_SHORT_CUTS, ShortCuts
from rtobs.estimators.kalman.weights import Weighting
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.noise import Levels

# A variance may be this many times an absurd value before it counts as overflowed.
_VARIANCE_HEADROOM = 1e12
_FORMS = {"factored": Gaussian, "plain": PlainGaussian, "floored": FlooredGaussian}


class Stages(Sampling):
    """`swept` says that each stage will be run many times, which changes what is cheapest."""

    def __init__(
        self,
        frame: Frame,
        levels: Callable[[], Levels] | None = None,
        weighting: Weighting | None = None,
        robust: bool = True,
        swept: bool = False,
        short_cuts: ShortCuts = NO_SHORT_CUTS,
    ) -> None:
        super().__init__(frame, levels or frame.model.noise.levels, robust)
        model, self.weighting = frame.model, weighting
        frame.parameters = lambda: self.levels().parameters
        self.is_plain, self.is_rational = short_cuts.is_plain, short_cuts.is_rational
        self.motion, self.process = self.equations(swept, short_cuts, levels is None)
        self.program.names.approximations |= self.motion.names
        # Constraints, delays and differentiation each make further copies of a stage's code.
        bounded = any(state.bounds or state.noise_bound for state in model.spec.states.values())
        replays = any(model.sensor_delay) and not short_cuts.lagging
        once = not ((swept and bounded) or replays or self.program.flat)
        links = self.motion.links() | self.sensing.links() | self.process.links()
        self.structure = Structure(self.program, links, once, self.is_plain or None)
        self.structure.names = model.errors
        self.gaussian = _FORMS[short_cuts.covariance]
        self.scale_count = len(model.measures) + self.structure.size if weighting else 0
        self.fields |= {"driven": self.driven_size(), "scales": self.scale_count}

    def equations(
        self, swept: bool, short_cuts: ShortCuts, fixed: bool
    ) -> tuple[Motion, ProcessNoise]:
        noise = ProcessNoise(self.model, fixed, short_cuts.is_rational)
        return short_cuts.motion(self.model, swept), noise

    def driven_size(self) -> int:
        return len(self.motion.terms) + len(self.process.terms)

    def driven(self, u: Exprs) -> Exprs:
        parameters = self.levels().parameters
        return np.concatenate(
            [part.evaluate(u, parameters) for part in (self.motion, self.process)]
        )

    def scales(self, predicted: Exprs) -> Exprs:
        """The learned factors on the variances of the sensors, then of the states; or none."""
        if not self.weighting:
            return as_exprs([])
        self.program.note("Work out the learned factors on the variances.")
        return self.weighting(predicted)

    def start(self, belief: Gaussian) -> None:
        self.program.note("Set the covariance of the start.")
        belief.reset(self.frame.first_samples.variances())

    def check_step(self, point: Exprs, u: Exprs) -> None:
        if self.health:
            self.health.check_step(point, u)
        if self.is_rational:
            present = self.model.bind(point, u, self.levels().parameters)
            for turn in substitute(0.5 * as_exprs(self.model.dynamics.defined.turns), present):
                is_far = ops.dot(turn, turn) > (0.5 * LARGEST_RATIONAL_TURN) ** 2
                self.program.flag(ops.select(is_far, int(Status.TOO_STIFF), 0))

    def noise(self, scales: Exprs, at: tuple[Exprs, Exprs] | None = None) -> Factors:
        """Of the step from a point with its `driven` terms; or only the states' steady noise."""
        levels, sensors = self.levels(), len(self.model.measures)
        std, columns, of_inputs = levels.process_std, np.empty((self.structure.size, 0)), []
        if at:
            own, inputs, columns = self.process.at(at[0], at[1][len(self.motion.terms) :])
            std, of_inputs = (
                std * own,
                [s * s for s in levels.input_std[self.process.noisy] * inputs],
            )
        learned = scales[sensors:] if len(scales) else 1.0
        noise = self.process.factors(std * std * learned, levels.parameters)
        least, variances = (
            LEAST_VARIANCE[self.program.precision.bits],
            [*noise.variances, *of_inputs],
        )
        if not self.is_plain:  # The factors divide by them.
            variances = [v if v.equals(0) else abs(v) + least for v in variances]
        return Factors(np.hstack([noise.columns, columns]), as_exprs(variances))

    def move(
        self,
        belief: Gaussian,
        point: Exprs,
        driven: Exprs,
        noise: Factors,
        smoother: Matrix | None = None,
    ) -> Exprs:
        """Predict, and return the point's change. The shift is then from the point so changed."""
        self.program.note("Predict the state and its covariance.")
        self.program.names.stand_for([*point, *driven], [*self.model.x, *self.motion.terms])
        is_explicit = len(self.motion.factors) and self.model.dynamics.substeps == 1
        if isinstance(belief, PlainGaussian) and is_explicit:
            moved, matrices = self.motion.linearised(point, driven)
            belief.transform([*matrices], noise.covariance())
            return moved
        change = np.empty(self.structure.size, object)

        def push(vectors: Matrix, count: int) -> None:
            change[:] = self.motion.push(self.structure, point, driven, vectors, count)

        belief.propagate(push, self.motion.reach, noise, smoother)
        return change

    def jacobian(self, point: Exprs, driven: Exprs) -> list[Exprs]:
        """Of a step, as matrices to apply in turn."""
        if len(self.motion.factors) and self.model.dynamics.substeps == 1:
            return [*self.motion.linearised(point, driven)[1]]
        n = self.structure.size
        pushed = self.structure.matrix("jacobian", n)
        for j, unit in enumerate(np.eye(n)):
            pushed.set_column(j, unit)
        self.motion.push(self.structure, point, driven, pushed, n)
        return [as_exprs(np.where(self.motion.reach.T, [*map(pushed.column, range(n))], 0.0).T)]

    def predict(self, belief: Gaussian, point: Exprs, driven: Exprs, scales: Exprs) -> Exprs:
        """`move`, with the step's own noise."""
        return self.move(belief, point, driven, self.noise(scales, (point, driven)))

    def watched(self, point: Exprs, belief: Gaussian) -> list[Expr]:
        """The values whose overflow calls for a restart."""
        return [*point, belief.size() / _VARIANCE_HEADROOM]

    def publish_std(self, shift: Array) -> Gaussian:
        """Declare `std`, and return the Gaussian that it reports on."""
        structure = self.structure
        if self.is_plain:  # Its variances are at hand, so nothing else need be copied.
            structure = Structure(self.program, np.zeros_like(structure.coupled), unroll=True)
            structure.names = self.structure.names
        doc = "The last estimate's covariance"
        latest = self.gaussian.state(structure, shift, "corrected", doc)
        self.declare_std(latest.variances)
        return latest

    def declare_std(self, variances: Callable[[], Exprs]) -> None:
        def std(std: Array) -> None:
            std.named(self.model.errors).write([ops.sqrt(variance) for variance in variances()])

        doc = "The standard deviations of the estimate that the last correct wrote, in x's order."
        outputs = {"std": self.structure.size}
        self.program.function("std", std, None, outputs, doc=doc, returns_status=False)
