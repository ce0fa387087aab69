"""One stage of the window, as acados sees it.

Its state is the shift from the stage's point, in standard deviations, and its controls are unit
noises. A stage before the window turns such noise into the prior, so no covariance is inverted
and states may have no noise at all.
"""

import math
from itertools import accumulate

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.acados.solver_files import StagedProblem
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.supervisor.plant import whole_step
from rtobs.model.model import Model, symbols

# Per standard deviation. Bounds hold exactly unless the samples pull harder than this.
# At 1e5 HPIPM stalls in one solve out of twenty.
_BOUND_PENALTY = 1e3


class StageProblem:
    def __init__(self, model: Model, is_huber: list[bool]) -> None:
        self.model, n, m = model, len(model.states), len(model.sensors)
        self.sizes = {
            "real": 1,  # Whether the run had begun.
            "linked": 1,  # Whether the next stage follows by the model, and not from `target`.
            "scale": n,
            "point": n,
            "target": n,  # The next point; or, if not linked, the next mean less that point.
            "spread": n * n,  # Turns the controls into process noise.
            "u": len(model.inputs),
            "sensed_u": len(model.inputs),
            "parameters": len(model.p),  # As they were in this step.
            "sensed_parameters": len(model.p),
            "sample": m,
            "weight": m,  # Zero for a missing sample.
            "give": m,  # The error that Huber's loss forgives for each unit of cost.
        }
        self.starts = dict(
            zip(self.sizes, accumulate(self.sizes.values(), initial=0), strict=False)
        )
        self.p = symbols(f"%{key}{i}" for key, size in self.sizes.items() for i in range(size))
        self.x = symbols(f"%shift{i}" for i in range(n))
        self.noise = symbols(f"%noise{i}" for i in range(n))
        self.outliers = {j: symbols([f"%outlier{j}"])[0] for j in range(m) if is_huber[j]}
        self.u = as_exprs([*self.noise, *self.outliers.values()])
        self.state = self._given("point") + self._given("scale") * self.x
        self.disturbance = self._given("spread").reshape(n, n) @ self.noise

    def fields(self, row: Array) -> dict[str, Array]:
        return {key: row.part(self.starts[key], size) for key, size in self.sizes.items()}

    def problem(self, horizon: int, iterations: int) -> StagedProblem:
        bounds = [*self.state_margins(), *self.noise_margins()]
        # Huber's loss is a square, after the error has lost a part that costs its size.
        sizes = [sign * outlier for outlier in self.outliers.values() for sign in (1.0, -1.0)]
        return StagedProblem(
            stages=horizon + 2,
            iterations=iterations,
            x=self.x,
            u=self.u,
            p=self.p,
            following=self._following(),
            residuals=as_exprs([*self.noise, *self._sample_residuals()]),
            margins=as_exprs([*bounds, *sizes]),
            penalties=[_BOUND_PENALTY] * len(bounds) + [1.0] * len(sizes),
        )

    def state_margins(self) -> list[Expr]:
        states = zip(self.model.spec.states.values(), self.state, self._given("scale"), strict=True)
        return [
            self._only_if("real", sign * (x - limit) / scale)
            for state, x, scale in states
            for sign, limit in zip((1.0, -1.0), state.bounds or (), strict=False)
            if math.isfinite(limit)
        ]

    def noise_margins(self) -> list[Expr]:
        states = zip(self.model.spec.states.values(), self.disturbance, strict=True)
        return [
            self._only_if("linked", (limit + sign * w) / (limit or state.noise_std))
            for state, w in states
            if (limit := state.noise_bound) is not None and (limit or state.noise_std)
            for sign in (1.0, -1.0)
        ]

    def errors(self) -> Exprs:
        """Samples less what the state predicts."""
        bound = self.model.bind(
            self.state, self._given("sensed_u"), self._given("sensed_parameters")
        )
        return as_exprs(self._given("sample") - substitute(self.model.measures, bound))

    def _following(self) -> Exprs:
        bound = self.model.bind(self.state, self._given("u"), self._given("parameters"))
        change, target = substitute(whole_step(self.model.dynamics), bound), self._given("target")
        moved = (self._given("point") - target) + self._given("scale") * self.x + change
        linked = self._given("linked")[0] > 0
        mean = [ops.select(linked, a, b) for a, b in zip(moved, target, strict=True)]
        return as_exprs((np.array(mean) + self.disturbance) / self._given("scale"))

    def _sample_residuals(self) -> list[Expr]:
        rows = enumerate(
            zip(self.errors(), self._given("weight"), self._given("give"), strict=True)
        )
        residuals = []
        for j, (error, weight, give) in rows:
            outlier = self.outliers.get(j, 0.0)
            residuals.append(ops.select(weight > 0, weight * (error - give * outlier), outlier))
        return residuals

    def _only_if(self, key: str, margin: Expr) -> Expr:
        return ops.select(self._given(key)[0] > 0, margin, 1.0)

    def _given(self, key: str) -> Exprs:
        return self.p[self.starts[key] :][: self.sizes[key]]
