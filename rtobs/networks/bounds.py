"""Rigorous bounds on a network over boxes: its value, its Jacobian, its neurons, its rounding."""

from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.precision import Precision
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network
from rtobs.proofs.affine import ARGUMENT, Affine
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK, expression_error, product_error


@dataclass(frozen=True)
class NetworkForms:
    """The network in real arithmetic. Each form has the axes (column, box, row)."""

    value: Affine
    slopes: Affine
    """The Jacobian, with a column per direction asked for. Never combine two of its columns."""
    preactivations: list[Interval]


def enclose_network(network: Network, inputs: Affine, directions: Floats) -> NetworkForms:
    """`inputs` has a row per box, and `directions` a row per column of the Jacobian."""
    value = inputs[None, :, :]
    moves = directions[:, None, :]
    slopes = start = Affine.of_interval(
        Interval(moves, moves), (len(directions), *inputs.centre.shape)
    )
    preactivations, count = [], len(inputs.terms)
    with np.errstate(all="ignore"):
        for depth, layer in enumerate(network.layers):
            if depth:
                width = value.centre.shape[-1]
                value, slopes = value.named(count), slopes.named(count + width)
                count += 2 * width
            weights, bias = _split(layer.weights, layer.biased)
            curve = ACTIVATIONS[layer.activation].build(ARGUMENT)
            before = value.mapped(weights, bias)
            preactivations.append(before[0, :, :].range)
            value, slopes = before.through(curve), slopes.mapped(weights)
            if len(directions):
                slopes = slopes * before.through(jacobian([curve], [ARGUMENT])[0, 0])
        weights, bias = _split(network.output, network.biased)
        shortcut, last = np.hsplit(weights, [network.input_size])
        through = inputs[None, :, :].mapped(shortcut, bias), start.mapped(shortcut)
        if network.layers:
            through = through[0] + value.mapped(last), through[1] + slopes.mapped(last)
    return NetworkForms(*through, preactivations)


def preactivation_ranges(network: Network, low: Floats, high: Floats) -> list[Interval]:
    """For each layer, the range of each neuron's input while the network's is in the box."""
    forms = enclose_network(network, Affine.of_boxes(low[None], high[None]), np.eye(len(low))[:0])
    return [Interval(span.low[0], span.high[0]) for span in forms.preactivations]


def network_rounding(
    network: Network, sizes: Floats, errors: Floats, precision: Precision
) -> Floats:
    """How far generated code is from each exact output, for inputs within `sizes` and `errors`."""
    layer_sizes, layer_errors = sizes, errors
    spans = preactivation_ranges(network, -sizes, sizes)
    for layer, span in zip(network.layers, spans, strict=True):
        before = _sum_error(layer.weights, layer.biased, layer_sizes, layer_errors, precision)
        reach = SLACK * float(np.max(span.magnitude + before))
        values, error = expression_error(
            ACTIVATIONS[layer.activation].build(ARGUMENT),
            {ARGUMENT: Interval(-reach, reach)},
            precision,
            {ARGUMENT: float(before.max())},
        )
        layer_sizes = np.full(len(before), values.magnitude)
        layer_errors = np.full(len(before), error)
    if network.layers:
        sizes, errors = np.r_[sizes, layer_sizes], np.r_[errors, layer_errors]
    return _sum_error(network.output, network.biased, sizes, errors, precision)


def _sum_error(
    weights: Floats, biased: bool, sizes: Floats, errors: Floats, precision: Precision
) -> Floats:
    one = np.ones(int(biased))
    return product_error(weights, np.r_[sizes, one], np.r_[errors, 0 * one], precision)


def _split(weights: Floats, biased: bool) -> tuple[Floats, Floats | float]:
    return (weights[:, :-1], weights[:, -1]) if biased else (weights, 0.0)
