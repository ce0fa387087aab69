"""What a certificate may assume of a network: its result at rest, and each neuron's sector."""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import symbol
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.bounds import enclose_network
from rtobs.networks.network import Network
from rtobs.proofs.affine import Affine
from rtobs.proofs.intervals import Interval, enclose, outward

_NARROWEST = 0.99  # A sector needs some width, since its multiplier is found relative to it.
_GRID = 4096
_REST, _REACH = symbol("rest"), symbol("reach")


def rests_at_zero(network: Network) -> bool:
    shifted = (layer.biased or ACTIVATIONS[layer.activation].at_zero for layer in network.layers)
    return not (network.biased or any(shifted))


def offset(network: Network) -> Floats:
    """A bound on the size of the result for inputs of 0."""
    return np.asarray(_at_rest(network)[-1].magnitude)


def sectors(network: Network, reach: Floats | None = None, both_ends: bool = False) -> Floats:
    """A row (low, high) per neuron, between which lie the slopes of its chords from rest.

    With `reach`, only while each neuron's argument is within that of its value at rest. The
    slope has a single peak, so the least steep chord then ends at one of the two limits. With
    `both_ends`, the steepest is local too, which matters where biases move a neuron off its peak.
    """
    activations = [ACTIVATIONS[layer.activation] for layer in network.layers]
    ends = np.repeat(np.reshape([a.sector for a in activations], (-1, 2)), network.widths, axis=0)
    ends = ends.astype(float)
    if reach is None or not network.layers:
        return ends
    lows, highs, limits = [], [], np.split(reach, np.cumsum(network.widths)[:-1])
    for activation, rest, limit in zip(activations, _at_rest(network), limits, strict=False):
        curve = activation.build
        chords = curve(_REST + _REACH) - curve(_REST), curve(_REST) - curve(_REST - _REACH)
        with np.errstate(all="ignore"):
            up, down = enclose(
                [rise / _REACH for rise in chords], {_REST: rest, _REACH: Interval(limit, limit)}
            )
        lows.append(np.minimum(up.low, down.low))
        if both_ends:
            span = Interval(*outward(rest.low - limit, rest.high + limit))
            with np.errstate(all="ignore"):
                (slope,) = enclose([*jacobian([curve(_REST)], [_REST]).flat], {_REST: span})
            highs.append(slope.high + 0 * limit)
    # Rounded down to a coarse grid, so that every machine checks the same inequality.
    coarse = np.floor(np.concatenate(lows) * _GRID) / _GRID
    if both_ends:
        ends[:, 1] = np.fmin(ends[:, 1], np.floor(np.concatenate(highs) * _GRID + 1.5) / _GRID)
    ends[:, 0] = np.minimum(
        np.fmax(coarse, ends[:, 0]), np.maximum(_NARROWEST * ends[:, 1], ends[:, 0])
    )
    return ends


def clipping(limits: Floats, reach: Floats) -> Floats:
    """The least share of a value within `reach` that is left after clipping it to its limit."""
    return np.asarray(np.minimum(np.nextafter(limits / reach, 0), _NARROWEST))


def _at_rest(network: Network) -> list[Interval]:
    """Each layer's arguments, and then the result."""
    if rests_at_zero(network):
        return [Interval(*np.zeros((2, len(matrix)))) for matrix in network.matrices]
    origin = np.zeros((1, network.input_size))
    forms = enclose_network(network, Affine.of_boxes(origin, origin), origin[:0])
    spans = [*forms.preactivations, forms.value[0, :, :].range]
    return [Interval(*outward(span.low[0], span.high[0])) for span in spans]
