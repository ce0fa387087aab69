"""A network as a term of a model's equations."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.dense import LARGEST_UNROLLED, dense
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import BOOL, Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Program
from rtobs.codegen.subroutine import Subroutine
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.bounds import enclose_network, network_rounding
from rtobs.networks.network import Layer, Network
from rtobs.proofs.affine import ARGUMENT, Affine
from rtobs.proofs.intervals import Interval, enclose

Limits = list[tuple[float, float]]


class NetworkRoutine(Subroutine):
    """`held` keeps each argument within its `limits`, so the network never extrapolates."""

    def __init__(self, name: str, network: Network, limits: Limits | None) -> None:
        self.name, self.network, self.limits = name, network, limits
        self.inputs, self.outputs = network.input_size, len(network.output)
        self.is_looped = sum(map(np.count_nonzero, network.matrices)) > LARGEST_UNROLLED
        self._formulas, self._enclosed = cache(self._write), lru_cache(8)(self._enclose)

    def held(self, *arguments: Expr) -> Exprs:
        pairs = zip(arguments, self.limits or (), strict=False)
        return self(*([ops.clip(value, *limit) for value, limit in pairs] or arguments))

    def is_held(self, arguments: Exprs) -> Expr:
        result = constant(False, BOOL)
        for value, (low, high) in zip(arguments, self.limits or (), strict=False):
            result |= (value <= low) | (value >= high)
        return result

    def formulas(self, with_slopes: bool) -> Exprs:
        return self._formulas(with_slopes)

    def evaluate(self, arguments: list[Any], with_slopes: bool) -> list[Any]:
        given = np.stack(np.broadcast_arrays(*arguments), axis=-1).astype(float)
        values = given
        slopes = start = np.broadcast_to(np.eye(self.inputs), (*given.shape, self.inputs))
        for layer in self.network.layers:
            before = _with_one(values, layer.biased) @ layer.weights.T
            values, gains = evaluate(_curve(layer), {ARGUMENT: before})
            if with_slopes:
                slopes = gains[..., None] * (layer.weights[:, : slopes.shape[-2]] @ slopes)
        if self.network.layers:
            values, slopes = (
                np.concatenate([given, values], -1),
                np.concatenate([start, slopes], -2),
            )
        output = self.network.output
        results = [_with_one(values, self.network.biased) @ output.T]
        if with_slopes:
            results.append((output[:, : slopes.shape[-2]] @ slopes).reshape(*given.shape[:-1], -1))
        return [*np.moveaxis(np.concatenate(results, axis=-1), -1, 0)]

    def record(self, program: Program, arguments: Exprs, with_slopes: bool) -> Exprs:
        network = self.network
        if not with_slopes:
            return network.record(program, arguments)

        def through(weights: Floats, biased: bool, values: Exprs, one: float) -> Exprs:
            return dense(program, weights, as_exprs([*values, *[one] * biased]))

        def last(first: Exprs, hidden: Exprs, one: float) -> Exprs:
            both = np.concatenate([first, hidden]) if network.layers else first
            return through(network.output, network.biased, both, one)

        values, gains = arguments, []
        for layer in network.layers:
            width = len(layer.weights)
            program.note("A hidden layer: its sums, and then each neuron's value and slope.")
            before = program.local(
                "before", width, initial=through(layer.weights, layer.biased, values, 1.0)
            )
            after = program.local("after", 2, width)
            with program.loop(width) as k:
                after[0, k], after[1, k] = substitute(_curve(layer), {ARGUMENT: before[k]})
            values = after.at(0).read()
            gains.append(after.at(1))
        outputs = last(arguments, values, 1.0)
        slopes = program.local("slopes", self.outputs, self.inputs)
        program.note("The slopes of the outputs by each argument in turn.")
        with program.loop(self.inputs) as j:
            moved = first = as_exprs(
                [ops.select(ops.equal(j, k), 1.0, 0.0) for k in range(self.inputs)]
            )
            for layer, gain in zip(network.layers, gains, strict=True):
                moved = through(layer.weights, layer.biased, moved, 0.0) * gain.read()
            for i, slope in enumerate(last(first, moved, 0.0)):
                slopes[i, j] = slope
        return as_exprs([*outputs, *slopes.read().flat])

    def enclose(self, index: int, *arguments: Interval) -> Interval:
        """Of one result. Affine forms are tighter, but need finite boxes."""
        ends = np.array(np.broadcast_arrays(*(end for side in arguments for end in side)), float)
        if not np.isfinite(ends).all():
            box = dict(zip(self.formals, arguments, strict=True))
            return enclose([self.formulas(index >= self.outputs)[index]], box)[0]
        low, high = self._enclosed(ends.tobytes())
        return Interval(low[index].reshape(ends.shape[1:]), high[index].reshape(ends.shape[1:]))

    def rounding(self, index: int, sizes: Floats, errors: Floats, precision: Precision) -> float:
        """How far generated code is from one exact result."""
        if index >= self.outputs or not np.isfinite([sizes, errors]).all():
            return np.inf
        return float(network_rounding(self.network, sizes, errors, precision)[index])

    def _enclose(self, ends: bytes) -> tuple[Floats, Floats]:
        """Results by boxes."""
        low, high = np.frombuffer(ends).reshape(self.inputs, 2, -1).transpose(1, 2, 0)
        forms = enclose_network(self.network, Affine.of_boxes(low, high), np.eye(self.inputs))
        lows, highs = (
            np.vstack([value[0].T, slopes.transpose(2, 0, 1).reshape(-1, len(low))])
            for value, slopes in zip(forms.value.range, forms.slopes.range, strict=True)
        )
        return lows, highs

    def _write(self, with_slopes: bool) -> Exprs:
        if with_slopes:
            outputs = self.formulas(False)
            return as_exprs([*outputs, *jacobian(outputs, self.formals).flat])
        network, values = self.network, self.formals
        for layer in network.layers:
            before = layer.weights @ as_exprs([*values, *[1.0] * layer.biased])
            values = as_exprs([ACTIVATIONS[layer.activation].build(entry) for entry in before])
        last = [*self.formals, *(values if network.layers else ()), *[1.0] * network.biased]
        return as_exprs(network.output @ as_exprs(last))


def _curve(layer: Layer) -> Exprs:
    """The activation and its slope."""
    curve = ACTIVATIONS[layer.activation].build(ARGUMENT)
    return as_exprs([curve, jacobian([curve], [ARGUMENT])[0, 0]])


def _with_one(values: Floats, biased: bool) -> Floats:
    return np.concatenate([values, np.ones((*values.shape[:-1], int(biased)))], axis=-1)
