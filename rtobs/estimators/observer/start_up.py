"""Choose the linear corrections that stand in for a trained network while a start dies out.

A network's thresholds suit the sensors' noise, and a wrong start is far larger. So the first
samples get the Kalman gain of `initial_std`. After that each neuron is held at one slope of its
sector, for which the network's own certificate holds too.
"""

from functools import reduce

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.sectors import sectors
from rtobs.estimators.observer.certificate import LONGEST_START, StartUp
from rtobs.estimators.observer.certify import regular_steps
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.proofs.recursion import periodic_sums

_SHARES, _GROUPS = np.linspace(0, 1, 9), 4
_SETTLED_STDS = 0.25
_MOST_TIME_CONSTANTS = 15


def start_up(plant: ObservedPlant, network: Network, linear: Network) -> StartUp:
    """For the least error in the state that compares worst with `linear`, both started alike."""
    first, left = _first_gain(plant)
    sensors, width = len(plant.model.sensors), network.widths[0]
    groups = np.arange(width) // sensors % _GROUPS  # The neurons of one role move together.
    baseline = _transient(plant, linear, left)
    moving = baseline > 0

    def ratio(shares: Floats) -> float:
        squares = _transient(plant, _held(network, shares[groups]), left)
        return float(np.max(squares[moving] / baseline[moving], initial=0))

    shares = np.ones(groups.max() + 1)
    for group in [*range(len(shares))] * 2:
        options = [np.where(np.arange(len(shares)) == group, share, shares) for share in _SHARES]
        shares = min(options[::-1], key=ratio)
    held, rounded = _held(network, shares[groups]), plant.model.precision.round
    return StartUp(
        first=rounded(first), gain=rounded(held.output), steps=_duration(plant, held, left)
    )


def _first_gain(plant: ObservedPlant) -> tuple[Floats, Floats]:
    """And the covariance that it leaves of the initial error."""
    noise, sense = plant.model.noise, plant.sensing.middle()
    scaled = sense * noise.initial_std / noise.sensor_std[:, None]
    left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
    gain = right.T * (sizes / (1 + sizes**2)) @ left.T
    gain[abs(gain) < 1e-9 * abs(gain).max(axis=0)] = 0  # Each zero saves a product.
    gain = noise.initial_std[:, None] * gain / noise.sensor_std
    kept = (np.eye(len(gain)) - gain @ sense) * noise.initial_std
    return gain, kept @ kept.T + (gain * noise.sensor_std**2) @ gain.T


def _held(network: Network, shares: Floats) -> Network:
    """With the first layer's slopes that far up their sectors, and the others' as at rest."""
    low, high = sectors(network)[: len(shares)].T
    first, *deeper = network.layers
    path = [(low + shares * (high - low))[:, None] * first.weights]
    path += [ACTIVATIONS[layer.activation].slope_at_zero * layer.weights for layer in deeper]
    shortcut, last = np.hsplit(network.output, [network.input_size])
    return Network(output=shortcut + reduce(np.matmul, [last, *path[::-1]]))


def _error_moves(plant: ObservedPlant, gain: Network, start: Floats) -> tuple[Floats, Floats]:
    """The steps that follow the first, and the covariance with the filter states."""
    steps, size = regular_steps(plant, gain), len(gain.output)
    moves = np.array([step.centred[:size, :size] for step in steps])
    return np.roll(moves, -1, axis=0), np.pad(start, (0, size - len(start)))


def _transient(plant: ObservedPlant, gain: Network, start: Floats) -> Floats:
    """Each state's expected sum of squared errors, without noise."""
    moves, covariance = _error_moves(plant, gain, start)
    added = np.zeros_like(moves)
    added[-1] = covariance
    with np.errstate(all="ignore"):
        squares = np.diag(periodic_sums(moves, added).sum(axis=0))
    return np.asarray(np.nan_to_num(squares[: len(start)], nan=np.inf))


def _duration(plant: ObservedPlant, gain: Network, start: Floats) -> int:
    """Until what remains of the start is lost in the noise of every sensor."""
    moves, covariance = _error_moves(plant, gain, start)
    sense = plant.sensing.middle() / plant.model.noise.sensor_std[:, None]
    decay = max(slowest_decay(regular_steps(plant, gain)), _MOST_TIME_CONSTANTS / LONGEST_START)
    n, last = len(start), 0
    for k in range(min(int(_MOST_TIME_CONSTANTS / decay), LONGEST_START - 1)):
        covariance = moves[k % len(moves)] @ covariance @ moves[k % len(moves)].T
        if np.max(np.sum(sense @ covariance[:n, :n] * sense, axis=1)) > _SETTLED_STDS**2:
            last = k + 1
    return last + 1
