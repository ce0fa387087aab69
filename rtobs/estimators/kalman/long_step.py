"""A filter's step of any length, at a bounded cost.

The step is cut into a few pieces, and the model is linearised at the start of each. A piece is
halved until RK4 is accurate over it, and that short step is then doubled back: the state's change,
its Jacobian and its noise. So a linear model is solved exactly, in one piece.
"""

import math
from collections.abc import Callable

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.matrices import Matrix, nonzero, product
from rtobs.estimators.kalman.gaussian import LEAST_VARIANCE, Factors, Gaussian
from rtobs.estimators.kalman.slopes import error_change, input_slopes, substep_jacobian
from rtobs.frame.status import Status
from rtobs.model.linear import summands
from rtobs.model.model import Model
from rtobs.model.noise import Levels
from rtobs.model.pace import FASTEST_PACE, PACE, paced, speed

MOST_PIECES = 32
# The short step times the fastest eigenvalue. Its noise is right to the square of this.
_SHORT = {32: 1 / 16, 64: 1 / 256}

_ShortStep = Callable[[Exprs, Expr], Exprs]


class LongStep:
    """A stretch of time is a matrix [A - I, Q, B, c]: Jacobian, noise, inputs' effect and change.

    Leaving out the identity keeps the digits of a short step.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.n, dynamics = model, model.state_space.error_size, paced(model.dynamics, 1)
        slopes = symbols_in(jacobian(model.dynamics.defined.rates, model.x).flat)
        self.is_linear = not dynamics.rotations and slopes.isdisjoint(model.x)
        short = _SHORT[model.precision.bits] if self.is_linear else 2 * _SHORT[32]
        self.shortest = 1 / max(speed(model.dynamics) / short, 4 if self.is_linear else 1)
        self.noisy = np.flatnonzero(model.noise.input_std).tolist()
        whole = as_exprs(substep_jacobian(dynamics) - np.eye(self.n))
        moved = as_exprs([ops.dot(terms.values(), terms) for terms in map(summands, whole.flat)])
        self.slopes, self.change = moved.reshape(whole.shape), error_change(dynamics)
        self.effects = input_slopes(dynamics, model.u[self.noisy]) if self.noisy else whole[:, :0]
        linked = nonzero(self.slopes) | np.eye(self.n, dtype=bool)
        self.reach = np.linalg.matrix_power(linked, self.n)
        self.width = 2 * self.n + len(self.noisy) + 1

    def move(
        self, belief: Gaussian, point: Exprs, u: Exprs, pace: Expr, levels: Levels, scales: Exprs
    ) -> Exprs:
        """Predict, and return the point's change. `scales` multiply the states' variances."""
        model, structure, n = self.model, belief.structure, self.n
        program = structure.program
        given = model.bind(u=u, p=levels.parameters)

        def short_step(at: Exprs, length: Expr) -> Exprs:
            values = given | model.bind(at) | {PACE: length}
            std = levels.process_std * substitute(model.formulas.process_factors, values)
            slopes, effects, change = (
                substitute(part, values) for part in (self.slopes, self.effects, self.change)
            )
            # The noise enters all along the step, and the Jacobian grows in proportion.
            own = std * std * scales * (length * model.dt)
            mixed = slopes * own
            noise = np.diag(own) + 0.5 * (mixed + mixed.T) + product(mixed, slopes.T) * (1 / 3)
            return as_exprs(np.column_stack([slopes, noise, effects, change]))

        program.note("Work out the change, the Jacobian and the noise over the step's length.")
        whole = program.local("stretch", n, self.width)
        if self.is_linear:
            length, halvings = self._halved(belief, pace)
            whole.write(short_step(point, length))
            self._double(belief, whole, halvings)
            change = as_exprs([whole[i, self.width - 1] for i in range(n)])
        else:
            change = self._in_pieces(belief, whole, point, pace, short_step)

        def push(vectors: Matrix, count: int) -> None:
            rows = [[whole[i, k] if self.reach[i, k] else 0.0 for k in range(n)] for i in range(n)]
            for c in structure.across(count):
                column = as_exprs([vectors[i, c] for i in range(n)])
                for i, entry in enumerate(column + as_exprs(rows) @ column):
                    vectors[i, c] = entry

        factors = substitute(model.formulas.input_factors, given | model.bind(point))
        noise = self._factors(belief, whole, (levels.input_std * factors)[self.noisy])
        belief.propagate(push, self.reach, noise)
        return change

    def _in_pieces(
        self, belief: Gaussian, whole: Array, point: Exprs, pace: Expr, short_step: _ShortStep
    ) -> Exprs:
        program, n, space = belief.structure.program, self.n, self.model.state_space
        count = ops.minimum(ops.floor(pace * (1 / self.shortest)) + 1, MOST_PIECES)
        length, halvings = self._halved(belief, pace / count)
        piece, pieces = program.local("piece", n, self.width), program.as_index(count)
        moved, doubt = (program.local(name, n, initial=0.0) for name in ("moved", "doubt"))
        expected, reached = program.local("expected", n), program.local("reached", n, initial=0.0)
        with program.loop(whole.size) as k:
            whole.part(k).set(0.0)
        expected.write(0.0)
        # A last turn only looks at how the last piece has ended.
        with program.loop(MOST_PIECES + 1) as k, program.when(k <= pieces):
            program.note("Linearise the model at the start of this piece of the step.")
            piece.write(short := short_step(space.retract(point, moved.read()), length))
            with program.when(halvings > 0):
                # Where the rates are not as the linearisation said, half of that was missed.
                missed = abs(short[:, -1] - expected.read()) * reached.read()
                doubt.write(doubt.read() + missed)
            with program.when(k < pieces):
                program.note("Add the piece to the step.")
                self._double(belief, piece, halvings)
                moved.write(space.combined(moved.read(), piece.read()[:, -1]))
                self._follow(belief, whole, piece)
                program.forget(piece)
                expected.write(short[:, -1] + short[:, :n] @ piece.read()[:, -1])
                span = pace / count / ops.maximum(length, 1e-20)
                # A state that decays forgets what was missed.
                reached.write([0.5 * span / (1 + abs(short[i, i]) * span) for i in range(n)])
                doubt.write(doubt.read() * [abs(1 + piece[i, i]) for i in range(n)])
        program.note("Flag a step over which linearising has missed too much.")
        allowed = belief.variances() + as_exprs([whole[i, n + i] for i in range(n)])
        for error, variance in zip(doubt.read(), allowed, strict=True):
            program.flag(ops.select(error * error > variance, int(Status.TOO_STIFF), 0))
        return moved.read()

    def _halved(self, belief: Gaussian, pace: Expr) -> tuple[Expr, Expr]:
        program = belief.structure.program
        length = program.local("length", initial=pace)
        count = program.local("halvings", kind=INT, initial=0)
        with program.loop(self._most_halvings), program.when(length.get() > self.shortest):
            program.note("Halve the length until it is short enough for one step.")
            length.set(0.5 * length.get())
            count.set(count.get() + 1)
        return length.get(), count.get()

    @property
    def _most_halvings(self) -> int:
        return math.ceil(math.log2(FASTEST_PACE / self.shortest))

    def _double(self, belief: Gaussian, stretch: Array, times: Expr) -> None:
        program = belief.structure.program
        twin = program.local("twin", *stretch.shape)
        with program.loop(self._most_halvings) as k, program.when(k < times):
            with program.loop(self.n) as i:
                program.note("Double the stretch, by following it with itself.")
                twin.at(i).write(stretch.at(i).read())
            self._follow(belief, stretch, twin)

    def _follow(self, belief: Gaussian, first: Array, second: Array) -> None:
        """Lengthen the first stretch by the second."""
        program, n = belief.structure.program, self.n
        pushed = program.local("pushed", *first.shape)
        with program.loop(n) as i:
            program.note("Push the first stretch through the second.")
            row = program.local("row", self.width, initial=first.at(i).read())
            with program.loop(n) as k:
                row.write(row.read() + second[i, k] * first.at(k).read())
            pushed.at(i).write(row.read())
        with program.loop(n) as i:
            program.note("Add the second stretch's own change and noise.")
            first.at(i).write(pushed.at(i).read() + second.at(i).read())
            with program.loop(n) as j:
                half, slopes = pushed.at(i).part(n, n).read(), second.at(j).part(0, n).read()
                first[i, j + n] = first[i, j + n] + ops.dot(half, slopes)

    def _factors(self, belief: Gaussian, stretch: Array, input_std: Exprs) -> Factors:
        """Q as U D U', which takes its place, and then the inputs' noise."""
        program, n, coupled = belief.structure.program, self.n, belief.structure.coupled
        program.note("Factor the step's noise as U D U'.")
        least = LEAST_VARIANCE[program.precision.bits]
        for e in range(n):  # Rounding must not leave it indefinite.
            stretch[e, n + e] = stretch[e, n + e] * (1 + 256 * program.precision.roundoff)
        with program.loop(n, reverse=True) as j:
            pivot = stretch[j, j + n]
            inverse = ops.select(pivot > 1e3 * least, 1 / pivot, 0.0)
            with program.loop(n) as i, program.when(i < j):
                share = stretch[i, j + n] * inverse
                with program.loop(n) as k, program.when(k < j):
                    stretch[i, k + n] = stretch[i, k + n] - share * stretch[j, k + n]
                stretch[i, j + n] = share
        values = stretch.read()
        upper = np.where(np.triu(coupled, 1), values[:, n : 2 * n], np.eye(n))
        effects = np.where(self.reach @ nonzero(self.effects), values[:, 2 * n : -1], 0.0)
        variances = [abs(v) + least for v in (*np.diag(values[:, n:]), *(input_std * input_std))]
        return Factors(as_exprs(np.hstack([upper, effects])), as_exprs(variances))
