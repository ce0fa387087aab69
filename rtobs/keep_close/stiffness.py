"""How fast the loops can move, which sets a simulation's step. Sampled, and no proof."""

import numpy as np

from rtobs.certificates.network_bounds import enclose_network
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Value
from rtobs.codegen.graph import substitute
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import sampled
from rtobs.keep_close.sector import sample_points
from rtobs.model.model import symbols
from rtobs.proofs.affine import Affine
from rtobs.proofs.intervals import Interval

_SAMPLES = 128


def fastest_pole(controller: Controller) -> float:
    """Of either loop, linearised across the ranges with each block at its extreme gains."""
    loop, blocks = controller.loop, controller.loop.spec.uncertainty.values()
    n, known, gains = len(loop.x), [*loop.x, *loop.r], symbols(f"gain {w}" for w in loop.w)
    ends = [*(loop.box[s] for s in (*known, *loop.p)), *(b.extreme_gains for b in blocks)]
    points = np.hstack(
        [
            sample_points(loop.bounds(known), _SAMPLES),
            sample_points(Interval(*np.reshape(ends[len(known) :], (-1, 2)).T), _SAMPLES, 1),
        ]
    )
    points[0, : len(known)] = 0
    reading = loop.weights(loop.inputs)
    inputs = points[:, : len(known)] @ reading.T
    network = enclose_network(controller.network, Affine.of_boxes(inputs, inputs), reading.T[:n])
    columns = np.c_[points, network.value.centre[0]].T
    values = dict(zip((*known, *loop.p, *gains, *loop.u), columns, strict=True))

    members: dict[Expr, Value] = {}
    for j, (w, gain) in enumerate(zip(loop.w, gains, strict=True)):
        members[w] = gain * substitute(loop.v[j : j + 1], members)[0]
    rates = loop.expanded(substitute(loop.rates, members))
    slopes = sampled(jacobian(rates, np.r_[loop.x, loop.u]), values)
    plant, actuation = slopes[..., :n], slopes[..., n:]
    closed = plant + actuation @ network.slopes.centre.transpose(1, 2, 0)
    matrices = np.r_[closed, sampled(jacobian(loop.reference, loop.x), values)]
    if loop.spec.controller.hold or len(loop.w):  # Within a step or a delay, the loop is open.
        matrices = np.r_[matrices, plant]
    return float(abs(np.linalg.eigvals(np.nan_to_num(matrices, posinf=0, neginf=0))).max())
