"""Sweeps with a plain covariance, for a window that has no bounds and no discount.

The smoother is Bryson and Frazier's, in Bierman's form. It carries back the `pull` of the later
samples through the filter's own gains and Jacobians, so it inverts nothing and needs no matrix of
its own. A smoothed shift is the predicted one, plus the predicted covariance times the pull.
"""

import math
from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.matrices import nonzero, product
from rtobs.estimators.kalman.gaussian import Factors, Gaussian
from rtobs.estimators.kalman.plain import PlainGaussian
from rtobs.estimators.kalman.sampling import Listener
from rtobs.estimators.kalman.slopes import error_slopes
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.sweeps import Sweeps
from rtobs.estimators.kalman.window import Stage


class _Slopes:
    """A matrix of which a stage keeps only the distinct entries that vary."""

    def __init__(self, form: Exprs) -> None:
        self.form = form
        self.places = {entry: at for at, entry in np.ndenumerate(form) if not entry.is_constant}

    def __len__(self) -> int:
        return len(self.places)

    def keep(self, values: Exprs, memory: Array) -> None:
        memory.write([values[at] for at in self.places.values()])

    def kept(self, memory: Array) -> Exprs:
        values = dict(zip(self.places, memory.read(), strict=True))
        return as_exprs([values.get(e, e) for e in self.form.flat]).reshape(self.form.shape)


class _Update:
    """What a stage keeps of one sensor's update: the sample's covariances with the states, the
    inverse of its variance or NaN if there was none, its innovation, and then the slopes.

    A sensor of one state keeps 1 - slope * gain in place of that covariance, to lose no digits.
    """

    def __init__(self, row: Exprs, coupled: Exprs) -> None:
        self.slopes, self.seen = _Slopes(row), np.flatnonzero(nonzero(row)).tolist()
        self.group = np.flatnonzero(coupled[self.seen].any(axis=0)).tolist()
        self.size = len(self.group) + 2 + len(self.slopes)

    def inverse_in(self, memory: Array) -> Array:
        return memory.at(len(self.group))

    def complete(self, memory: Array, row: Exprs, variance: Value) -> None:
        """After the update, which has left the first entries there."""
        if len(self.seen) == 1:
            memory[self.group.index(*self.seen)] = variance * self.inverse_in(memory).get()
        self.slopes.keep(row, self._slopes_in(memory))

    def pulled(self, memory: Array, later: Exprs) -> Exprs:
        *values, inverse, innovation = memory.part(0, len(self.group) + 2).read()
        shared, pull = dict(zip(self.group, values, strict=True)), later.copy()
        if len(self.seen) == 1:
            pull[self.seen] *= shared.pop(self.seen[0])
        explained = ops.staggered_total(value * later[i] for i, value in shared.items())
        force = (innovation - explained) * inverse
        return as_exprs(pull + self.slopes.kept(self._slopes_in(memory)) * force)

    def _slopes_in(self, memory: Array) -> Array:
        return memory.part(len(self.group) + 2, len(self.slopes))


class _Watched(PlainGaussian):
    """The same belief, which keeps each update in a stage."""

    def __init__(self, belief: Gaussian, updates: list[_Update], stage: Stage) -> None:
        super().__init__(belief.structure, belief.shift, belief.factored)
        self.updates, self.stage, self.sensor = updates, stage, 0
        self.FLOOR = belief.FLOOR

    def listen(self, sensor: int, innovation: Expr, variance: Expr) -> None:
        self.sensor = sensor

    def observe(self, row: Exprs, innovation: Expr, variance: Value) -> None:
        super().observe(row, innovation, variance)
        self.updates[self.sensor].complete(self.stage[f"update_{self.sensor}"], row, variance)

    def _keep_shared(self, given: list[Expr], group: list[int]) -> Array:
        kept = self.stage[f"update_{self.sensor}"].part(0, len(given))
        kept.write(given)
        return super()._keep_shared(given, group) if self.fits_in_registers() else kept


class PlainSweeps(Sweeps):
    def __init__(self, stages: Stages, steps: int) -> None:
        motion, coupled = stages.motion, stages.structure.coupled
        factors = motion.factors
        if not len(factors):
            slopes = error_slopes(motion.substep + motion.jumps, stages.model.dynamics)
            factors = as_exprs([slopes + np.eye(len(slopes))])
        self._jacobian = _Slopes(factors)
        self._updates = [_Update(row, coupled) for row in stages.sensing.slopes]
        super().__init__(stages, steps, None)

    def open(self, stage: Stage) -> None:
        stage["corrects"][0] = 0.0
        self._clear(stage)

    def use_prompt(self, belief: Gaussian, stage: Stage, u: Exprs, y: Array) -> None:
        stage["corrects"][0] += 1
        super().use_prompt(belief, stage, u, y)

    def measure(self, belief: Gaussian, stage: Stage) -> None:
        self._clear(stage)
        super().measure(belief, stage)

    def smoothed_shifts(
        self, first: Expr, visit: Callable[[Expr, Exprs], object], renewing: bool
    ) -> Exprs:
        program, window, n = self.program, self.window, self.stages.structure.size
        with program.when(window.at(window.newest.get())["corrects"][0] > 1):
            self._call(self._reorder)
        program.note("Start from the newest stage.")
        pull = program.local("pull", n, initial=0.0).named(self.stages.structure.names)
        self._call(self._pull_back, window.newest.get(), pull)
        shift = program.local("shift", n, initial=self.newest.shift.read())
        shift.named(self.stages.structure.names)
        with window.backwards(first) as (slot, following):
            visit(following, shift.read())
            program.note("Carry the later samples' pull back by one stage.")
            for matrix in self._jacobian.kept(window.at(slot)["jacobian"])[::-1]:
                pull.write(product(matrix.T, pull.read()))
            self._call(self._pull_back, slot, pull)
            self._call(self._smoothed, slot, pull, shift)
        return shift.read()

    def _smoother_fields(self) -> dict[str, int]:
        updates = {f"update_{j}": update.size for j, update in enumerate(self._updates)}
        return {**updates, "jacobian": len(self._jacobian), "corrects": 1}

    def _watched(self, belief: Gaussian, stage: Stage) -> tuple[Gaussian, Listener | None]:
        watched = _Watched(belief, self._updates, stage)
        return watched, watched.listen

    def _move(self, belief: Gaussian, here: Stage, noise: Factors, in_sweep: bool) -> Exprs:
        assert isinstance(belief, PlainGaussian)
        motion = self.stages.motion
        self.program.note("Keep the step's Jacobian, and predict the shift.")
        self.program.names.stand_for(
            [*here["point"].read(), *here["driven"].read()], [*motion.model.x, *motion.terms]
        )
        values = motion.bind(here["point"].read(), here["driven"].read())
        matrices = substitute(self._jacobian.form, values)
        self._jacobian.keep(matrices, here["jacobian"])
        for matrix in matrices:
            belief.shift.write(product(matrix, belief.shift.read()))
        belief.transform([*matrices], noise.covariance())
        return substitute(motion.substep + motion.jumps, values)

    def _clear(self, stage: Stage) -> None:
        for j, update in enumerate(self._updates):
            update.inverse_in(stage[f"update_{j}"]).set(math.nan)

    def _call(self, trace: Callable[..., None], slot: Expr | None = None, *vectors: Array) -> None:
        """A large stage's work is a function, so that the program holds one copy of it."""
        program, name = self.program, trace.__name__.lstrip("_")
        record = [] if slot is None else [self.window.ring.at(slot)]
        if name not in program.functions:
            inputs = {"stage": record[0].size} if record else {}
            outputs = {key: len(v) for key, v in zip(("pull", "shift"), vectors, strict=False)}
            program.function(name, trace, inputs, outputs, public=False, returns_status=False)
        program.call(program.functions[name], *record, *vectors)

    def _reorder(self) -> None:
        """Several calls of correct may have brought the newest samples in another order."""
        newest = self.window.at(self.window.newest.get())
        self.measure(self.working_copy(newest), newest)

    def _pull_back(self, record: Array, pull: Array) -> None:
        """From after the stage's samples to before them."""
        pull.named(self.stages.structure.names)
        for j, update in reversed(list(enumerate(self._updates))):
            memory = self.window.stage(record)[f"update_{j}"]
            self.program.note(
                f"Add the pull of {[*self.stages.model.spec.sensors][j]}, if it had a sample."
            )
            with self.program.when(~ops.is_nan(update.inverse_in(memory).get())):
                pull.write(update.pulled(memory, pull.read()))

    def _smoothed(self, record: Array, pull: Array, shift: Array) -> None:
        predicted = self.predicted(self.window.stage(record))
        self.program.note(
            "The smoothed shift is the predicted one, plus the covariance times the pull."
        )
        shift.write(predicted.shift.read() + product(predicted.covariance(), pull.read()))
