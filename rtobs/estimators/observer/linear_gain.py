"""Steady-state Kalman gains: the spec's own, and the nearest one that can be certified."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import solve_discrete_are

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.certify import certify, regular_steps
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.model.detectability import hidden_at_each, hidden_states, require_detectable
from rtobs.model.model import Model
from rtobs.networks.network import Network
from rtobs.proofs.lyapunov import slowest_decay

# A state with no process noise would get no gain; it is given a memory of about this many steps.
_MEMORY = 1000
_SLOWEST_USEFUL = 1e-7


def kalman_gain(plant: ObservedPlant, boost: float = 1.0, distrust: float = 0.0) -> Network | None:
    """For `boost` times the spec's process variance, plus `distrust` of the nonlinear terms."""
    model, scale = plant.model, plant.model.state_space.scale
    noise = model.noise.process_covariance()
    noise = noise + distrust * np.diag(plant.unknown**2)
    for column, term in plant.change.channels.items():
        spread = (
            term.size
            if term.slopes is None
            else np.ptp(term.slopes, axis=1) @ abs(term.directions) @ scale
        )
        push = spread * plant.change.stored.of_terms[:, column]
        noise = noise + distrust * np.outer(push, push)
    move = (np.eye(len(scale)) + plant.change.middle()) * scale / scale[:, None]
    sense, noise = (
        plant.sensing.middle() * scale / model.noise.sensor_std[:, None],
        noise / np.outer(scale, scale),
    )
    for floored in (False, True):
        with np.errstate(all="ignore"):
            floor = (
                np.diag(np.diag(_filter(plant, move, sense, noise, np.eye(len(scale)))[0]))
                if floored
                else 0
            )
            gain = _steady_gain(plant, move, sense, boost * (noise + floor * 4 / _MEMORY))
        if gain is not None and np.isfinite(gain).all():
            network = Network(output=scale[:, None] * gain / model.noise.sensor_std)
            if slowest_decay(regular_steps(plant, network)) > _SLOWEST_USEFUL:
                return network
    return None


def _steady_gain(plant: ObservedPlant, move: Floats, sense: Floats, noise: Floats) -> Floats | None:
    sparser = np.diag(np.array(plant.model.sensor_every, float))
    steps = 1 if len(plant.cycle) == 1 else max(_MEMORY, 5 * len(plant.cycle))
    try:
        prior = solve_discrete_are(move.T, sense.T, (noise + noise.T) / 2, sparser)
        return _filter(plant, move, sense, noise, prior, steps)[1]
    except (np.linalg.LinAlgError, ValueError):
        return None


def _filter(
    plant: ObservedPlant,
    move: Floats,
    sense: Floats,
    noise: Floats,
    prior: Floats,
    steps: int = _MEMORY,
) -> tuple[Floats, Floats]:
    """Run a Kalman filter's covariance: its last prior, and each sensor's mean gain in the end."""
    for _ in range(-(-steps // len(plant.cycle))):
        gains = np.zeros_like(sense.T)
        for due in plant.cycle:
            rows = sense * due[:, None]
            gain = np.linalg.solve(rows @ prior @ rows.T + np.eye(len(rows)), rows @ prior).T
            kept = np.eye(len(prior)) - gain @ rows
            prior = move @ (kept @ prior @ kept.T + gain @ gain.T) @ move.T + noise
            gains += gain / plant.cycle.sum(axis=0)
    return prior, gains


def require_observable(model: Model) -> None:
    changes, sensings = _linearisations(model)
    if len(sensings):
        require_detectable(model.states, changes, sensings, model.state_space.scale)


def _linearisations(model: Model) -> tuple[Floats, Floats]:
    dynamics = model.dynamics
    jacobians = dynamics.sampled_jacobians(
        np.r_[model.dt * dynamics.rates + dynamics.jumps, model.measures]
    )
    n = model.state_space.error_size
    changes = dynamics.held[0].of_state[None] if dynamics.held[0].is_linear else jacobians[:, :n]
    return changes, jacobians[:, n:]


def certified_gain(model: Model) -> tuple[ObservedPlant, Network, Certificate, list[str]]:
    """The gain for the spec's noise levels, or else the nearest that has a certificate."""
    require_observable(model)
    for plant, boost, distrust in _candidates(model):
        network = kalman_gain(plant, boost, distrust)
        if network and (certificate := certify(plant, network)):
            altered = [
                "The gain for the spec's noise levels has no certificate,"
                " so the nearest one that has is used."
            ]
            return plant, network, certificate, altered if (boost, distrust) != (1, 0) else []
    hint = f" One gain must serve the whole range of {', '.join(model.settable.names)}: narrow it."
    hint *= bool(model.settable.names)
    if model.precision.is_fixed:
        hint += ' If "float32" has one, the ranges are too wide for fixed32 beside the noise.'
    raise CheckFailed(_obstacle(ObservedPlant(model)) + hint)


def observed_plants(model: Model) -> list[ObservedPlant]:
    """Nonlinear terms by their slopes and then, where that differs, by their sizes."""
    plants = [ObservedPlant(model)]
    if any(term.slopes and term.values.is_finite for term in plants[0].channels):
        plants.append(ObservedPlant(model, by_size=True))
    return plants


def _candidates(model: Model) -> Iterator[tuple[ObservedPlant, float, float]]:
    for plant in observed_plants(model):
        yield plant, 1.0, 0.0
        for exponent in range(-8, 9) if plant.change.channels else ():
            yield plant, 1.0, 10.0**exponent
        for exponent in range(1, 7):
            yield from ((plant, 10.0**exponent, 0.0), (plant, 10.0**-exponent, 0.0))


def _obstacle(plant: ObservedPlant) -> str:
    model = plant.model
    nonlinear = np.any(
        [term.directions.any(axis=0) for term in plant.channels] or [0 * model.initial], axis=0
    )
    causes = []
    scale, middle = model.state_space.scale, (plant.change.middle(), plant.sensing.middle())
    changes, sensings = _linearisations(model)
    changes = np.broadcast_to(changes, (len(sensings), *changes.shape[1:]))
    always = hidden_at_each(model.states, changes, sensings, scale)
    if hidden := always or hidden_states(model.states, middle[0][None], middle[1][None], scale):
        when = "at any one point" if always else "at some points within the ranges"
        return (
            f"no certificate: {when}, the sensors cannot see an error in {', '.join(hidden)}, and"
            ' so no fixed gain can shrink it. Add a sensor for that, or use kind = "ekf".'
        )
    if nonlinear.any():
        names = ", ".join(np.array(model.states)[nonlinear])
        causes.append(
            f"the slopes of the nonlinear terms vary too much: narrow the range of {names}"
        )
    if plant.assumed.has_periodic_sensor:
        names = ", ".join(np.array(model.sensors)[model.sensor_space.periods > 0])
        causes.append(
            f"noise may carry the innovation of {names} past half a turn: lower its noise_bound"
        )
    if len(plant.cycle) > 1:
        causes.append("a sensor's period is too long: shorten it")
    causes = causes or ["a state is barely visible to the sensors: add a sensor"]
    return (
        f"no certificate: no gain was found that has one. Perhaps {'; or '.join(causes)}."
        ' Or use kind = "ekf".'
    )
