"""Train the network to imitate the ideal law, in a way that keeps its enclosures tight.

The loss is the residual relative to the distance from rest, which is what a sector measures.
Weight decay keeps neurons gentle, so that their curvatures need not cancel. With a shortcut,
neurons read only the inputs in which the law is nonlinear, so branching has fewer axes.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.progress import progress
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.gradient import Differentiable
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.sector import sample_points
from rtobs.model.dynamics import sampled
from rtobs.networks.importing import load_network
from rtobs.networks.network import Layer, Network
from rtobs.proofs.affine import ball

Mask = NDArray[np.bool_]
_SAMPLES = 768
_POWER = 8  # A norm this high evens out the residual, as a worst case needs.
_LARGEST_FULL_BFGS = 300
_OUTPUT_SHARE = 0.01  # Of the decay: curvature grows with the cube of inner weights only.


def make_controller(loop: ClosedLoop, folder: Path, network: Network | None = None) -> Controller:
    """From the given network, the spec's file (relative to `folder`), or training."""
    settings = loop.spec.controller
    if network is None and settings.file is not None:
        named = "activation" in settings.model_fields_set and isinstance(settings.activation, str)
        network = load_network(folder / settings.file, str(settings.activation) if named else None)
    controller = Controller(loop, (network or train(loop)).rounded(loop.precision))
    # A large bias blurs the first pass, and the second removes what that left.
    return _trimmed(_trimmed(controller)) if settings.is_trimmed else controller


def train(loop: ClosedLoop) -> Network:
    settings, sides = loop.spec.controller, loop.bounds(loop.domain)
    points = np.vstack([0 * sides.low, sample_points(sides, _SAMPLES, settings.seed + 1)])
    wanted = sampled(loop.law, dict(zip(loop.domain, points.T, strict=True)))
    if not np.isfinite(wanted).all():
        raise InputError("ideal: the law is not finite everywhere within the ranges.")
    size, units = len(loop.inputs), loop.bounds(loop.inputs).magnitude
    inputs = points @ loop.input_map.T / units
    scale = abs(wanted - wanted[0]).max(axis=0) + 1e-300
    slopes = jacobian(loop.law, loop.domain).T
    curved = [not all(slope.is_constant for slope in column) for column in slopes]
    network, free = _start(
        loop, np.asarray(loop.input_map[:, curved].any(axis=1) | (not settings.shortcut))
    )
    lengths = np.linalg.norm(points[1:] / sides.magnitude, axis=1, keepdims=True)
    fitted = _fit(loop, network, free, inputs, (wanted[1:] - wanted[0]) / scale, lengths)
    *hidden, output = fitted
    if hidden:
        hidden[0][:, :size] /= units
    output[:, :size] /= units
    return network.with_matrices([*hidden, output * scale[:, None]])


def _start(loop: ClosedLoop, read: Mask) -> tuple[Network, list[Mask]]:
    """A random network, and which of its weights may change."""
    settings, size = loop.spec.controller, len(loop.inputs)
    rng, free, layers = np.random.default_rng(settings.seed), [], []
    for width, activation in zip(settings.hidden, settings.activations, strict=True):
        free.append(np.tile(np.r_[read, True], (width, 1)))
        weights = free[-1] * rng.normal(0, 0.7 / np.sqrt(free[-1][0].sum()), free[-1].shape)
        layers.append(Layer(weights=weights, activation=activation, biased=True))
        read = np.ones(width, bool)
    last = np.ones(sum(settings.hidden[-1:]), bool)
    direct = np.full(size, settings.shortcut or not settings.hidden)
    free.append(np.tile(np.r_[direct, last, False], (len(loop.u), 1)))
    output = free[-1] * rng.normal(0, 0.1, free[-1].shape)
    return Network(layers=layers, output=output, biased=True), free


def _fit(
    loop: ClosedLoop,
    network: Network,
    free: list[Mask],
    inputs: Floats,
    wanted: Floats,
    lengths: Floats,
) -> list[Floats]:
    """The first input is the origin, whose result counts as the network's own zero."""
    settings, program = loop.spec.controller, Program("imitation", FLOAT64, flat=True)
    parameters = network.as_parameters(program)

    def run(q: Array, u: Array) -> None:
        u.write(network.record(program, q.read(), parameters))

    program.function("run", run, {"q": inputs.shape[1]}, {"u": wanted.shape[1]})
    model, names = Differentiable(program, "run"), [array.memory.name for array in parameters]
    mask = np.concatenate([part.ravel() for part in free])
    decayed = [part.astype(float) for part in free]
    decayed[-1] *= _OUTPUT_SHARE
    decayed[-1][:, : inputs.shape[1]] = 0  # The shortcut is linear, so it costs nothing.
    decay = settings.decay * np.concatenate([part.ravel() for part in decayed])[mask]
    ends = np.cumsum([part.size for part in free])[:-1]

    def matrices(x: Floats) -> list[Floats]:
        flat = np.zeros(len(mask))
        flat[mask] = x
        return [v.reshape(part.shape) for v, part in zip(np.split(flat, ends), free, strict=True)]

    def loss(x: Floats, power: int) -> tuple[float, Floats]:
        for name, matrix in zip(names, matrices(x), strict=True):
            model.state[name] = matrix
        (u,) = model.forward(inputs)
        misses = (u[1:] - u[0] - wanted) / lengths
        largest = abs(misses).max() + 1e-300
        norm = largest * np.mean((misses / largest) ** power) ** (1 / power) + 1e-300
        seeds = (misses / norm) ** (power - 1) / misses.size / lengths
        slopes = model.backward([np.vstack([-seeds.sum(axis=0), seeds])])
        gradient = np.concatenate([slopes[name].ravel() for name in names])[mask]
        total = norm + decay @ x**2
        return float(np.log(total)), (gradient + 2 * decay * x) / total

    x = np.concatenate([matrix.ravel() for matrix in network.matrices])[mask]
    method = "BFGS" if len(x) <= _LARGEST_FULL_BFGS else "L-BFGS-B"
    with progress("Training", settings.iterations) as advance:
        for power in (2, _POWER):
            options = {"maxiter": -(-settings.iterations // 2)}
            x = minimize(
                loss, x, (power,), method, True, options=options, callback=lambda _: advance(1)
            ).x
    return matrices(x)


def _trimmed(controller: Controller) -> Controller:
    """With the output's bias moved, so that the network and the law agree at rest."""
    loop, network = controller.loop, controller.network
    output = (
        network.output.copy() if network.biased else np.c_[network.output, np.zeros(len(loop.u))]
    )
    output[:, -1] -= np.nan_to_num(ball(controller.residual_at_rest())[0])
    return Controller(loop, network.changed(output=output, biased=True).rounded(loop.precision))
