"""Choose the linear corrections that stand in for a trained network while a start dies out.

A network's thresholds suit the sensors' noise, and a wrong start is far larger. So the first
samples get the Kalman gain of `initial_std`. After that each neuron is held at one slope of its
sector, for which the network's own certificate holds too. Once that certificate is known, a small
observer's gain is tuned over all that it allows.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce

import numpy as np
from scipy.linalg import block_diag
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
from rtobs.proofs.dissipation import Step, StepProof
from rtobs.proofs.lyapunov import slowest_decay
from rtobs.proofs.recursion import periodic_sums

_SHARES, _GROUPS = np.linspace(0, 1, 9), 4
_SETTLED_STDS = 0.25
_MOST_TIME_CONSTANTS = 15
_ENOUGH = 2 * np.log(0.9)  # Any further lead would be paid for in noise.
_MOST_TUNED, _MOST_FACTOR, _ITERATIONS = 100, 8.0, 300
_LEFT_TO_THE_NETWORK = 0.02  # Of the linear observer's sums of squares.
_MARGIN, _NUDGE = 0.02, 1e-7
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


def tuned_start(proved: Guarantee, linear: Network, noise: Floats) -> Certificate:
    """With the start-up that is furthest ahead of `linear`, whichever state alone starts wrong.

    `noise` is each sensor's RMS error with its outliers, which a start-up does not reject.
    """
    plant, certificate, start = proved.plant, proved.certificate, proved.certificate.start
    if not start or np.count_nonzero(start.gain) * len(plant.cycle) > _MOST_TUNED:
        return certificate
    free, held = start.gain != 0, np.ones(np.count_nonzero(start.gain))
    squares = partial(_squares, plant, noise, start.steps)
    baseline = squares(linear.output, linear.output, _moves(plant, linear))
    counts = baseline > 0

    def gain(shares: Floats) -> Network:
        factors = np.ones(free.shape)
        factors[free] = shares
        return Network(output=factors * start.gain)

    gains = _tabulated(lambda shares: gain(shares).output, held)
    moves = _tabulated(lambda shares: _moves(plant, gain(shares)), held)
    margins = _margins(proved, gain, held)

    def judged(shares: Floats) -> tuple[Floats, Floats]:
        """The ratios' logarithms and the margins, for one gain or for a row of shares each."""
        own = squares(start.first, gains(shares), np.moveaxis(moves(shares), -3, 0))
        ratios = np.nan_to_num(own[..., counts] / baseline[counts], nan=1e9)
        return np.log(ratios.clip(1e-9, 1e9)), margins(shares)

    def room(v: Floats) -> Floats:
        """The last variable bounds each of the ratios' logarithms."""
        ratios, margins = judged(v[..., :-1])
        return np.concatenate([v[..., -1:] - ratios, margins - _MARGIN], axis=-1)

    def slopes(v: Floats) -> Floats:
        at, *nudged = room(np.vstack([v, v + _NUDGE * np.eye(len(v))]))
        return np.asarray((nudged - at).T / _NUDGE)

    with np.errstate(all="ignore"):
        best = minimize(
            lambda v: (v[-1], np.eye(len(v))[-1]),
            np.r_[held, judged(held)[0].max()],
            jac=True,
            method="SLSQP",
            bounds=[(-_MOST_FACTOR, _MOST_FACTOR)] * len(held) + [(_ENOUGH, None)],
            constraints={"type": "ineq", "fun": room, "jac": slopes},
            options={"maxiter": _ITERATIONS, "ftol": 1e-5},
        ).x[:-1]
    # The gains that pass the proofs are a convex set, so a retreat towards the held one finds it.
    for shares in (held + part * (best - held) for part in _RETREATS):
        if margins(shares).min() > 0 and judged(shares)[0].max() < judged(held)[0].max():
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


def _tabulated(affine: Callable[[Floats], Floats], at: Floats) -> Callable[[Floats], Floats]:
    """The same function, which is then quick, and also takes a row of arguments each."""
    value = affine(at)
    slopes = np.array([affine(at + unit) - value for unit in np.eye(len(at))])
    return lambda shares: value + np.tensordot(shares - at, slopes, 1)


def _margins(
    proved: Guarantee, gain: Callable[[Floats], Network], held: Floats
) -> Callable[[Floats], Floats]:
    """By how much a stand-in passes each of the network's proofs, in units of their decay."""
    plant, phases = proved.plant, proved.phases

    @cache
    def steps(*shares: float) -> list[tuple[int, StepProof, Step]]:
        network = gain(np.array(shares))
        any_samples = error_system(plant, network, proved.bounds, None).step
        return [
            (k, without_neurons(proof, sum(proved.network.widths)), step)
            for k, regular in enumerate(regular_steps(plant, network, proved.bounds))
            for proof, step in ((phases[k].regular, regular), (phases[k].irregular, any_samples))
        ]

    def margin(i: int) -> Callable[[Floats], Floats]:
        k, proof, step = steps(*held)[i]
        before, after = phases[k - 1].matrix, phases[k].matrix
        units = block_diag(proof.growth * before, np.diag([*proof.sectors, *proof.inputs]))
        whiten = np.linalg.inv(np.linalg.cholesky(units + 1e-300 * np.eye(len(units)))).T
        # The gain enters only through the next error's V.
        allowed = whiten.T @ proof.slack(step, before, 0 * after, np.asarray) @ whiten
        root, allowed = np.linalg.cholesky(after).T, (allowed + allowed.T) / 2
        rows = _tabulated(lambda shares: root @ steps(*shares)[i][2].following @ whiten, held)
        return lambda shares: np.linalg.eigvalsh(allowed - (f := rows(shares)).mT @ f)[..., 0]

    each = [*map(margin, range(2 * len(phases)))]
    return lambda shares: np.stack([own(shares) for own in each], -1) / (1 - proved.growth)


def _squares(
    plant: ObservedPlant, noise: Floats, steps: int, first: Floats, gain: Floats, moves: Floats
) -> Floats:
    """By the state that alone starts wrong: each one's sum of squares, with so many steps' noise.

    Any leading axes of `gain`, and those after the first of `moves`, are for several gains.
    """
    (n, m), size = first.shape, gain.shape[-2]
    first, errors = np.pad(first, ((0, size - n), (0, 0))), np.eye(size, n)
    kept = ((errors - first @ plant.sensing.middle()) * plant.model.noise.initial_std).T
    entering = np.array([gain[..., :m] * due for due in np.roll(plant.cycle, -1, axis=0) * noise])
    steady = periodic_sums(moves, entering @ entering.mT)[..., None, :, :]
    added = np.zeros((*moves.shape[:-2], n, size, size))
    added[-1] = kept[:, None] * kept[..., None] + (first * noise**2) @ first.T - steady[-1]
    sums = periodic_sums(moves[..., None, :, :], added).sum(axis=0) + steps * steady.mean(axis=0)
    return np.asarray(np.diagonal(sums, axis1=-2, axis2=-1)[..., :n])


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


def _moves(plant: ObservedPlant, gain: Network) -> Floats:
    """Of the error, filter states included, in the steps that follow the first."""
    steps, size = regular_steps(plant, gain), len(gain.output)
    return np.roll([step.centred[:size, :size] for step in steps], -1, axis=0)


def _error_moves(plant: ObservedPlant, gain: Network, start: Floats) -> tuple[Floats, Floats]:
    """With the covariance of the start, filter states included."""
    return _moves(plant, gain), np.pad(start, (0, len(gain.output) - len(start)))


def _transient(plant: ObservedPlant, gain: Network, start: Floats) -> Floats:
    """Each state's expected sum of squared errors, without noise."""
    moves, covariance = _error_moves(plant, gain, start)
    added = np.zeros_like(moves)
    added[-1] = covariance
    with np.errstate(all="ignore"):
        squares = np.diag(periodic_sums(moves, added).sum(axis=0))
    return np.where(np.isfinite(squares), squares, np.inf)[: len(start)]


def _duration(plant: ObservedPlant, gain: Network, start: Floats) -> int:
    """Until what remains of the start is lost in the noise of every sensor."""
    moves, covariance = _error_moves(plant, gain, start)
    sense = plant.sensing.middle() / plant.model.noise.sensor_std[:, None]
    if (decay := slowest_decay(regular_steps(plant, gain))) <= 0:
        return LONGEST_START
    n, last = len(start), 0
    for k in range(int(min(_MOST_TIME_CONSTANTS / decay, LONGEST_START - 1))):
        covariance = moves[k % len(moves)] @ covariance @ moves[k % len(moves)].T
        if np.max(np.sum(sense @ covariance[:n, :n] * sense, axis=1)) > _SETTLED_STDS**2:
            last = k + 1
    return last + 1
