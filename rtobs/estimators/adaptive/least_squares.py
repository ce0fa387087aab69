"""Projected recursive least squares on the output error.

Each unknown term is weights @ features, in units of its bound. The sensors only see it through
the observer's own dynamics, so the regressor is the estimate's `sensitivity` to the weights: the
features, filtered by those dynamics. `offset` is what the estimate would differ by if the present
weights had always been used, and no outlier had ever arrived.

Terms have a covariance each, with none between them. That divides the cost by their number.
"""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.matrices import Structure, nonzero
from rtobs.estimators.adaptive.plant import AdaptivePlant
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.frame.frame import Frame
from rtobs.identification.control import Gate, LearningControl, Saved

WEIGHT_BOUND = 4.0
PRIOR_VARIANCES = 0.25, 0.03  # Of a term's constant weight, and of its others.
GATE_STDS = 5.0
_LARGEST_UNROLLED = 150  # Features times sensors times states.
_LARGEST_PACKED = 18  # Saved covariances have this layout.
_LEAST_INFORMATION = 1e-30

_Update = Callable[[Gaussian, Array], None]
"""Use a step's samples on the weights of one term, which have this sensitivity."""
Plausible = Callable[[int, Expr], Expr]
"""Whether that sensor could have such an innovation under the certificate's assumptions."""


class LeastSquares:
    """`numbers` has the observer's `gain` and the fields of `Rates`, as values or parameters."""

    def __init__(
        self,
        frame: Frame,
        plant: AdaptivePlant,
        size: int,
        numbers: Mapping[str, Floats | Array],
        blends: bool,
    ) -> None:
        self.frame, self.plant, self._numbers, self._blends = frame, plant, numbers, blends
        self.program = program = frame.program
        n, self.terms = plant.pushes.shape
        self.control, self._gate = LearningControl(program), Gate(program, len(plant.model.sensors))
        full = np.ones((size, size), bool)
        self._structure = Structure(program, full, unroll=size <= _LARGEST_PACKED)
        self._unrolled = self._structure.unrolled_in_place()
        doc = "A row per unknown term, in units of its bound."
        self.weights = program.state("weights", self.terms, size, doc=doc)
        factored = Gaussian.factored_size(self._structure)
        doc = "Of each row of weights, as U D U': D, then U."
        self._covariances = program.state("covariance", self.terms, factored, doc=doc)
        doc = "Of the estimate to each weight."
        self._sensitivity = program.state("sensitivity", self.terms, size, n, doc=doc)
        self._offset = program.state("offset", n, doc="The estimate in hindsight, less x.")
        self._offset.named(frame.model.errors)
        self._freshness = program.state("freshness", doc="Falls from 1 as the start is forgotten.")
        doc = "1 if sensitivity and offset must start again."
        self._lost = program.state("lost", kind=INT, doc=doc)

    def init(self, frozen_weights: Floats | None) -> None:
        self.control.frozen.set(int(frozen_weights is not None))
        self._forget()
        if frozen_weights is not None:
            self.weights.write(np.clip(frozen_weights, -WEIGHT_BOUND, WEIGHT_BOUND))

    def record_controls(self, identity: int) -> None:
        parts = [Saved(self.weights, WEIGHT_BOUND), Saved(self._covariances, self.frame.absurd)]
        self.control.record(parts, identity, self._forget, self._settle)

    def lose_track(self) -> None:
        """Keep what is learned. The next step settles in place of learning, so neither is slow."""
        self._lost.set(1)

    def step(self, innovations: Exprs, features: Exprs, plausible: Plausible) -> Exprs:
        """Learn from the innovations, of which 0 is a missing one; return the terms, within 1."""
        with self.program.when(self.control.is_learning):
            with self.program.when(self._lost.get() > 0):
                self._settle()
            with self.program.otherwise():
                self._learn(innovations, features, plausible)
        self.program.note("Each learned term is its weights times the features.")
        terms = self.program.local("terms", self.terms)
        with self.program.loop(self.terms) as b:
            terms[b] = ops.dot(self.weights.at(b).read(), features)
        # This clip, which NaN cannot pass, is all that the error bound needs of the learning.
        limited = as_exprs([ops.clip(term, -1.0, 1.0) for term in terms.read()])
        with self.program.when(self.control.is_learning):
            self.program.note("Allow for what the limit has cut off the terms.")
            cut = self.plant.pushes @ (terms.read() - limited) * self._number("hindsight")
            self._offset.write(self._offset.read() + cut)
        return limited

    def _learn(self, innovations: Exprs, features: Exprs, plausible: Plausible) -> None:
        program, plant = self.program, self.plant
        move, sense = plant.running.middle(), plant.sensing.middle()
        gain, hindsight = self._number("gain"), self._number("hindsight")
        unsettled = self._freshness.get()
        variances = self._number("variances") + self._number("unsettled") * unsettled
        # Stopping at 0 keeps slow subnormal numbers away.
        self._freshness.set(
            ops.select(unsettled > 1e-20, self._table("settling").get() * unsettled, 0.0)
        )
        program.note("Gate the innovations, so that outliers are not learned from.")
        errors = innovations - sense @ self._offset.read()
        admitted = []
        for j, (r, error) in enumerate(zip(innovations, errors, strict=True)):
            present = (abs(r) > 0) & plausible(j, r) & plausible(j, error)
            floor = GATE_STDS * ops.sqrt(variances[j])
            admitted.append(self._gate.admits(j, error, floor, present))
        shares = as_exprs([ops.select(condition, 1.0, 0.0) for condition in admitted])
        used_gain, pushes = (
            gain * shares,
            program.constants(
                "pushes", plant.pushes.T, doc="How each unknown term moves the states."
            ),
        )
        drifts, size = self._table("drift"), len(features)
        driving = program.local("features", size, initial=features)
        # Loops cost a small observer more than they save it.
        is_small = size * len(sense) * len(move) <= _LARGEST_UNROLLED
        structure = Structure(program, np.ones((1, 1), bool), unroll=is_small)
        use = self._blended if self._blends and len(sense) > 1 else self._in_turn
        update = use(np.c_[shares, innovations, variances], structure)
        closed_loop = _closed_loop(move, gain, shares, sense)
        with program.loop(self.terms) as b:
            sensitivity, shift = self._sensitivity.at(b), program.local("shift", size, initial=0.0)
            gaussian = Gaussian(self._unrolled, shift, self._covariances.at(b))
            update(gaussian, sensitivity)
            # The constant feature has the largest sensitivity, give or take a small factor.
            program.note("Apply the update within the weights' bounds, unless it has overflowed.")
            checked = ops.total([*shift.read(), *map(abs, sensitivity.at(0).read())])
            with program.when(self.frame.is_usable(checked)):
                moved = self._project(self.weights.at(b), shift.read())
                self._offset.write(self._offset.read() + moved @ sensitivity.read() * hindsight)
            with program.otherwise():
                self._reset_covariance(b)
                self.lose_track()
            program.note("Let the weights' variances grow by their drift.")
            for k in range(size):
                grown = abs(gaussian.diagonal[k]) + drifts[b, min(k, 1)]
                gaussian.diagonal[k] = ops.minimum(grown, PRIOR_VARIANCES[min(k, 1)])
            for k in structure.each(size):
                program.note("Move the estimate's sensitivity to this weight on by a step.")
                before = sensitivity.at(k).read()
                pushed = pushes.at(b).read() * driving[k]
                sensitivity.at(k).write(closed_loop(before) + pushed)
        program.note("Move the estimate in hindsight on by a step, and check that it is plausible.")
        offset = self._offset.read()
        offset = (
            offset - used_gain @ (sense @ offset) - (gain - used_gain) @ innovations * hindsight
        )
        self._offset.write(offset + move @ offset)
        # After wild samples the estimate has to settle again, and that must not be learned.
        near = [plausible(j, seen) for j, seen in enumerate(sense @ offset)]
        with program.when(~reduce(operator.and_, near, self.frame.is_usable(ops.total(offset)))):
            self.lose_track()

    def _in_turn(self, sensors: Exprs, structure: Structure) -> _Update:
        """`sensors` has a row for each: 1 if it is admitted, its innovation, and its variance."""
        program, sense, size = self.program, self.plant.sensing.middle(), self._structure.size
        samples = program.local("samples", *sensors.shape, initial=sensors)
        parts, sensed = ("admitted", "innovation", "variance"), self.frame.model.sensors
        names = [f"{part}_{y}" for y in sensed for part in parts] if structure.unrolled else parts
        samples.named(names, "")
        regressors, seen = (
            program.local(name, len(sense), k) for name, k in (("regressors", size), ("seen", 1))
        )

        def update(gaussian: Gaussian, sensitivity: Array) -> None:
            program.note("For each unknown term: how each of its weights moves the samples.")
            for k in structure.each(size):
                for j, slope in enumerate(sense @ sensitivity.at(k).read()):
                    regressors[j, k] = slope
            seen.write((sense @ self._offset.read())[:, None])
            program.note("Update the weights by least squares, one sample at a time.")
            for j in structure.each(len(sense)):
                with program.when(samples[j, 0] > 0):
                    row = regressors.at(j).read()
                    known = seen[j, 0] + ops.dot(row, gaussian.shift.read())
                    gaussian.observe(row, samples[j, 1] - known, samples[j, 2])

        return update

    def _blended(self, sensors: Exprs, structure: Structure) -> _Update:
        """One sum of the samples serves a term: the one that says most about its constant weight.

        Its other weights show in the sensors in much the same proportions, so little is lost.
        """
        program, sense, size = self.program, self.plant.sensing.middle(), self._structure.size
        shares, innovations, variances = sensors.T
        regressor = program.local("regressor", size)

        def update(gaussian: Gaussian, sensitivity: Array) -> None:
            program.note("For each unknown term: blend the samples in which it shows into one.")
            shown = sense @ sensitivity.at(0).read()
            weighted = shown * (shares / variances)
            information = ops.dot(weighted, shown)
            with program.when(information > _LEAST_INFORMATION):
                blend = weighted * (1 / ops.sqrt(information))  # Its noise has the variance 1.
                for k in structure.each(size):
                    regressor[k] = ops.dot(blend, sense @ sensitivity.at(k).read())
                error = ops.dot(blend, innovations - sense @ self._offset.read())
                program.note("Update the weights by least squares.")
                gaussian.observe(regressor.read(), error, 1.0)

        return update

    def _project(self, weights: Array, shift: Exprs) -> Exprs:
        """Move the weights, within their box; return how far they went."""
        before = weights.read()
        for k, wanted in enumerate(before + shift):
            weights[k] = wanted
            with self.program.when(~(abs(wanted) <= WEIGHT_BOUND)):
                weights[k] = ops.select(wanted < 0, -WEIGHT_BOUND, WEIGHT_BOUND)
        return as_exprs(weights.read() - before)

    def _forget(self) -> None:
        self.program.note("Forget the weights.")
        with self.program.loop(self.weights.size) as k:
            self.weights.part(k).set(0.0)
        with self.program.loop(self.terms) as b:
            self._reset_covariance(b)
        self._settle()

    def _reset_covariance(self, term: Expr) -> None:
        """From a table: unrolled stores here make compilers spill on the ordinary path."""
        upper, size = self._structure.unit_upper, self._structure.size
        variances = [PRIOR_VARIANCES[min(k, 1)] for k in range(size)]
        prior = self.program.constants(
            "prior", [*variances, *(float(i == j) for i, j in upper.places)]
        )
        with self.program.loop(prior.size) as k:
            self._covariances.at(term)[k] = prior[k]

    def _settle(self) -> None:
        self.program.note("Drop all that depends on earlier estimates.")
        with self.program.loop(self._sensitivity.size) as k:
            self._sensitivity.part(k).set(0.0)
        self._offset.write(0.0)
        self._gate.width.write(0.0)
        self._freshness.set(1.0)
        self._lost.set(0)

    def _table(self, name: str) -> Array:
        given = self._numbers[name]
        return given if isinstance(given, Array) else self.program.constants(name, given)

    def _number(self, name: str) -> Exprs:
        return self._table(name).read()


def _closed_loop(
    move: Floats, gain: Exprs, shares: Exprs, sense: Floats
) -> Callable[[Exprs], Exprs]:
    """A correction and a step of an error: as one matrix, where that has the fewer products."""
    change = as_exprs(move - (gain + move @ gain) * shares @ sense)
    apart = sum(nonzero(as_exprs(matrix)).sum() for matrix in (move, gain, sense))

    def in_turn(error: Exprs) -> Exprs:
        corrected = error - gain * shares @ (sense @ error)
        return as_exprs(corrected + move @ corrected)

    return in_turn if apart < nonzero(change).sum() else lambda error: error + change @ error
