"""Choose the linear corrections that stand in for a trained network while a start dies out.

A network's thresholds suit the sensors' noise, and a wrong start is far larger. So the first
samples get the Kalman gain of `initial_std`. After that each neuron is held at one slope of its
sector, for which the network's own certificate holds too. Once that certificate is known, a small
observer's gain is tuned over all that it allows.
"""

from contextlib import suppress
from functools import cache, reduce

import numpy as np
from scipy.linalg import block_diag, eigvalsh
from scipy.optimize import minimize

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.certificates.sectors import sectors
from rtobs.estimators.observer.certificate import LONGEST_START, Certificate, StartUp
from rtobs.estimators.observer.certify import regular_steps
from rtobs.estimators.observer.error_system import error_system
from rtobs.estimators.observer.guarantee import Guarantee, without_neurons
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.proofs.recursion import periodic_sums

_SHARES, _GROUPS = np.linspace(0, 1, 9), 4
_SETTLED_STDS = 0.25
_MOST_TIME_CONSTANTS = 15
_ENOUGH = 2 * np.log(0.9)  # Any further lead would be paid for in noise.
_MOST_TUNED, _MOST_FACTOR, _ITERATIONS = 100, 8.0, 60
_LEFT_TO_THE_NETWORK = 0.02  # Of the linear observer's sums of squares.
_MARGIN = 0.02
_RETREATS = 1.0, 0.95, 0.85, 0.7, 0.4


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


def tuned_start(proved: Guarantee, linear: Network) -> Certificate:
    """With the start-up that is furthest ahead of `linear`, whichever state alone starts wrong."""
    plant, certificate, start = proved.plant, proved.certificate, proved.certificate.start
    if not start or np.count_nonzero(start.gain) * len(plant.cycle) > _MOST_TUNED:
        return certificate
    free, errors = start.gain != 0, np.diag(plant.model.noise.initial_std)
    baseline = _squares(plant, linear, linear.output, errors, start.steps)

    def gain(shares: Floats) -> Network:
        factors = np.ones(free.shape)
        factors[free] = shares
        return Network(output=factors * start.gain)

    @cache
    def judged(*shares: float) -> tuple[Floats, Floats]:
        network = gain(np.array(shares))
        squares = _squares(plant, network, start.first, errors, start.steps)[baseline > 0]
        ratios = np.clip(np.nan_to_num(squares / baseline[baseline > 0], nan=1e9), 1e-9, 1e9)
        return np.log(ratios), _margins(proved, network)

    # The last variable bounds each of the ratios' logarithms.
    held = np.ones(free.sum())
    with np.errstate(all="ignore"):
        best = minimize(
            lambda v: v[-1],
            np.r_[held, judged(*held)[0].max()],
            method="SLSQP",
            bounds=[(-_MOST_FACTOR, _MOST_FACTOR)] * len(held) + [(_ENOUGH, None)],
            constraints=[
                {"type": "ineq", "fun": lambda v: v[-1] - judged(*v[:-1])[0]},
                {"type": "ineq", "fun": lambda v: judged(*v[:-1])[1] - _MARGIN},
            ],
            options={"maxiter": _ITERATIONS, "ftol": 1e-5},
        ).x[:-1]
    # The gains that pass the proofs are a convex set, so a retreat towards the held one finds it.
    for shares in (held + part * (best - held) for part in _RETREATS):
        ratios, margins = judged(*shares)
        if margins.min() > 0 and ratios.max() < judged(*held)[0].max():
            network = gain(shares).rounded(plant.model.precision)
            steps = _handover(proved, network, start.first, _LEFT_TO_THE_NETWORK * baseline)
            tuned = certificate.changed(start=start.changed(gain=network.output, steps=steps))
            with suppress(CheckFailed):
                type(proved)(plant, proved.network, tuned).check()
                return tuned
    return certificate


def _handover(proved: Guarantee, gain: Network, first: Floats, allowed: Floats) -> int:
    """Later than `_duration` if the network would ring, as resonators do, on what is then left."""
    plant, (n, size) = proved.plant, (len(first), proved.size)
    at_rest = _held(proved.network, np.ones(proved.network.widths[0]))
    moves, covariance = _error_moves(plant, gain, _first_gain(plant)[1])
    steps = _duration(plant, gain, covariance[:n, :n])
    starts = (np.eye(n) - first @ plant.sensing.middle()) * plant.model.noise.initial_std
    for _ in range(3):
        cycles = np.linalg.matrix_power(reduce(np.matmul, moves[::-1]), steps // len(moves))
        left = (cycles @ np.pad(starts, ((0, size - n), (0, 0)))).T
        squares = np.array([_transient(plant, at_rest, np.outer(e, e))[:n] for e in left])
        if (squares <= allowed).all() or 2 * steps > LONGEST_START:
            break
        steps *= 2
    return steps


def _margins(proved: Guarantee, gain: Network) -> Floats:
    """By how much a stand-in passes each of the network's proofs, in units of their decay."""
    plant, phases, margins = proved.plant, proved.phases, []
    any_samples = error_system(plant, gain, proved.bounds, None).step
    for k, regular in enumerate(regular_steps(plant, gain, proved.bounds)):
        for proof, step in ((phases[k].regular, regular), (phases[k].irregular, any_samples)):
            own, before = without_neurons(proof, sum(proved.network.widths)), phases[k - 1].matrix
            slack = own.slack(step, before, phases[k].matrix, np.asarray)
            units = block_diag(own.growth * before, np.diag([*own.sectors, *own.inputs]))
            margins.append(eigvalsh(slack + slack.T, 2 * units + 1e-300 * np.eye(len(units)))[0])
    return np.asarray(np.array(margins) / (1 - proved.growth))


def _squares(
    plant: ObservedPlant, gain: Network, first: Floats, errors: Floats, steps: int
) -> Floats:
    """From each start in `errors`: each state's sum of squares, with so many steps' noise."""
    noise, (n, size) = plant.model.noise, (len(errors), len(gain.output))
    kept = errors - errors @ plant.sensing.middle().T @ first.T
    moves, caused = _error_moves(plant, gain, (first * noise.sensor_std**2) @ first.T)
    entering = gain.output[:, : len(noise.sensor_std)] * (plant.cycle * noise.sensor_std)[:, None]
    steady = periodic_sums(moves, np.roll(entering @ entering.mT, -1, axis=0))
    added, sums = np.zeros_like(moves), []
    for error in np.pad(kept, ((0, 0), (0, size - n))):
        added[-1] = np.outer(error, error) + caused - steady[-1]
        sums.append(np.diag(periodic_sums(moves, added).sum(axis=0) + steps * steady.mean(axis=0)))
    return np.array(sums)[:, :n]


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
