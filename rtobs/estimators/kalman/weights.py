"""Learned weights: a network from the predicted state to a factor on each noise variance."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from rtobs.base.errors import InputError, suggest
from rtobs.base.records import Numbers, Record, require_shape
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import ordered
from rtobs.codegen.program import Program
from rtobs.model.linear import summands
from rtobs.model.model import Model
from rtobs.networks.network import Network

Weighting = Callable[[Exprs], Exprs]
Span = Annotated[float, Field(strict=True, gt=1, le=1e4)]


class LearnedWeights(Record):
    """Each standard deviation is the spec's times span ** tanh(output).

    So every weight stays between a floor and a ceiling whatever the network does. NaN gives the
    floor. The outputs are for the sensors, then for the states that have noise. Features are held
    within `centre` +- `spread`, the range that training saw, so the network never extrapolates.
    """

    features: list[str]
    centre: Numbers
    spread: Numbers
    span: Span
    network: Network

    def weighting(
        self, model: Model, program: Program, matrices: Sequence[Array] = ()
    ) -> Weighting:
        """With the stored network, or with `matrices` in place of its own."""
        size, scaled = len(features(model, self.features, model.x)), scaled_noises(model)
        centre = require_shape("estimator.weights.centre", self.centre, size)
        spread = require_shape("estimator.weights.spread", self.spread, size)
        if (self.network.input_size, len(self.network.output)) != (size, len(scaled)):
            raise InputError(f"estimator.weights: needs {size} inputs and {len(scaled)} outputs.")

        def scales(predicted: Exprs) -> Exprs:
            scaled_features = (features(model, self.features, predicted) - centre) / spread
            inputs = as_exprs([ops.clip(value, -1.0, 1.0) for value in scaled_features])
            factors = as_exprs(np.ones(len(model.measures) + model.state_space.error_size))
            for i, output in zip(
                scaled, self.network.record(program, inputs, matrices), strict=True
            ):
                bounded = ops.minimum(ops.tanh(output), 1.0)
                factors[i] = ops.exp(2 * math.log(self.span) * bounded)
            return factors

        return scales


def features(model: Model, names: Sequence[str], x: Exprs) -> Exprs:
    """The named states; an angle, or any state that the model takes a sine of, as a direction."""
    nodes = ordered([*model.dynamics.equations, *model.measures])
    turned = {term for node in nodes if node.op in ("sin", "cos") for term in summands(*node.args)}
    result = []
    for name in names:
        if name not in model.states:
            hint = suggest(name, model.states)
            raise InputError(f"estimator.features: there is no state {name!r}. {hint}")
        i = model.states.index(name)
        coordinates = model.state_space.embedded(i, x[i])
        for stored, _ in model.state_space.rotations:
            if stored.start <= i < stored.stop:  # Products are the same for q and -q.
                coordinates = [*x[i] * x[i : stored.stop]]
        is_turned = len(coordinates) == 1 and model.x[i] in turned
        result += [*coordinates, ops.cos(x[i]), ops.sin(x[i])] if is_turned else coordinates
    return as_exprs(result)


def scaled_noises(model: Model) -> list[int]:
    return np.flatnonzero(np.r_[model.noise.sensor_std, model.noise.process_std]).tolist()
