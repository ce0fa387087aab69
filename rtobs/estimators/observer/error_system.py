"""How the estimation error moves over one step, from just after a correction to the next.

    p = e + F e + G (terms' errors) + d         r = C p + H (terms' errors) + v
    e+ = p - network(r, z) + q

The error is truth less estimate, so a filter state z has the error -z. d is the process
mismatch and v the sensor noise. q is rounding, and the network's result at rest if it has biases.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtobs.base.floats import Floats
from rtobs.base.records import Numbers, Record
from rtobs.certificates.loop import Matrix, NetworkLoop, Signals, stack
from rtobs.estimators.observer.plant import ObservedPlant, Part
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import Step


class NoiseBudget(Record):
    """On d, v and q."""

    process: Numbers
    sensor: Numbers
    output: Numbers


@dataclass(frozen=True)
class ErrorSystem(NetworkLoop):
    """A step, and further rows over its z."""

    predicted: Any
    innovations: Any
    """As they would be if every sample were there."""


def error_system(
    plant: ObservedPlant,
    network: Network,
    bounds: NoiseBudget,
    present: NDArray[np.bool_] | None,
    matrix: Matrix = np.asarray,
    predict: bool = True,
    reach: Floats | None = None,
) -> ErrorSystem:
    """For those sensors, or for any set of them if `present` is None.

    Without `predict`, this is a run's first correction. With `reach`, the sectors are local.
    """
    n, m = plant.model.state_space.error_size, plant.model.sensor_space.error_size
    size = len(network.output)
    sloped = sum(len(term.slopes or ()) for term in plant.channels)
    sized = sum(term.slopes is None for term in plant.channels)
    channels = sloped + m * (present is None) + sum(network.widths)
    z = Signals(matrix, size, channels, sized + n + m + int(np.count_nonzero(bounds.output)))
    plant_part = np.eye(n, size)
    moved = through(z, plant.change, plant_part @ z.state) + np.diag(bounds.process) @ z.inputs(n)
    predicted = z.state + plant_part.T @ moved if predict else z.state
    sensed = through(z, plant.sensing, plant_part @ predicted)
    innovations = sensed + np.diag(bounds.sensor) @ z.inputs(m)
    # A sample that may or may not arrive is its innovation times 0 or 1: one more sector.
    used = z.shares(innovations) if present is None else np.diag(present * 1.0) @ innovations
    update, feed = z.network(network, stack(used, -np.eye(size)[n:] @ predicted), reach)
    step = z.step(predicted - update + z.within(bounds.output))
    return ErrorSystem(step, feed, predicted, innovations)


def through(z: Signals, part: Part, error: Any) -> Any:
    """The part at the truth, less the part at the estimate."""
    total = part.stored.of_state @ error
    for column, term in part.channels.items():
        if term.slopes is None:
            difference = z.inputs(1) * term.size
        else:
            # Each slope is its lowest, plus a share of its range that lies in [0, 1].
            low, high = np.transpose(term.slopes)[:, None]
            arguments = term.directions @ error
            shares = z.shares(arguments)
            difference = low @ (arguments - shares) + high @ shares
        total = total + part.stored.of_terms[:, [column]] @ difference
    return total


def noise_columns(plant: ObservedPlant, step: Step) -> tuple[slice, slice]:
    """Where d and v stand in z. Each follows the terms of its part that are bounded by size."""
    model, parts = plant.model, (plant.change, plant.sensing)
    before, between = (sum(t.slopes is None for t in part.channels.values()) for part in parts)
    process = step.inputs.start + before
    sensors = process + model.state_space.error_size + between
    return slice(process, sensors - between), slice(sensors, sensors + len(model.sensors))
