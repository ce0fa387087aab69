"""Search for noise within its bounds that makes an observer's error large. It proves nothing.

The candidates are the worst noise for the linear observers at a few slopes of the channels. Each
is run through the stored model and the network, from no error, in double precision.
"""

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import symbol
from rtobs.codegen.graph import evaluate
from rtobs.estimators.observer.error_system import NoiseBudget, noise_columns
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import Part
from rtobs.estimators.observer.tight import cycle_of
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network
from rtobs.proofs.backward import Cycle

_MOST_STEPS, _MOST_STEPS_WITH_TERMS = 2000, 400
_ARGUMENT = symbol("argument")


def produced_errors(proved: Guarantee, reach: Floats) -> Floats | None:
    """`reach` bounds the channels' arguments, and suggests their slopes."""
    plant, model = proved.plant, proved.plant.model
    n, sensor = model.state_space.error_size, model.noise.sensor_bound
    process = proved.certificate.process_bound
    bounds = NoiseBudget(process=process, sensor=sensor, output=np.zeros(proved.size))
    cycle = cycle_of(proved.exact_steps(bounds), proved.network)
    slopes = cycle.middle_slopes(reach)
    if (horizon := cycle.horizon(slopes)) <= len(cycle.steps):
        return None
    columns = np.r_[noise_columns(plant, cycle.steps[0])]
    if not (plant.channels or proved.network.layers):  # The run is then this sum.
        effects = cycle.forms(*cycle.follow(slopes, horizon))[..., columns]
        return np.asarray(abs(effects).sum(axis=(0, 3)).max(axis=0))
    horizon = min(horizon, _MOST_STEPS_WITH_TERMS if plant.channels else _MOST_STEPS)
    if len(cycle.steps) > horizon:
        return None
    low, high = cycle.steps[0].low, cycle.steps[0].high
    tried = [slopes, 0 * slopes + low, 0 * slopes + high, (slopes + high) / 2]
    with np.errstate(all="ignore"):
        signs = np.concatenate([_signs(cycle, each, horizon, n)[..., columns] for each in tried], 1)
        return _largest(proved, signs[..., :n] * process, signs[..., n:] * sensor)


def _signs(cycle: Cycle, slopes: Floats, horizon: int, states: int) -> Floats:
    """By step from phase 0, and by state: each run ends on the phase that is worst for it."""
    forms, length = cycle.forms(*cycle.follow(slopes, horizon)), len(cycle.steps)
    worst = abs(forms[..., cycle.steps[0].inputs]).sum(axis=(0, 3)).argmax(axis=0)
    signs = np.zeros((horizon + length, states, forms.shape[-1]))
    for i, phase in enumerate(worst[:states]):
        first = (phase - horizon + 1) % length
        signs[first : first + horizon, i] = np.sign(forms[::-1, phase, i])
    return signs


def _largest(proved: Guarantee, process: Floats, sensor: Floats) -> Floats:
    plant, model, (_, runs, n) = proved.plant, proved.plant.model, process.shape
    sides = {u: plant.box[u] for u in (*model.u, *model.p)}
    inputs = {u: sum(side) / 2 if side.is_finite else 0.0 for u, side in sides.items()}
    low, high = np.transpose([plant.box[x] for x in model.x])
    rows = {id(part): part.at(model, model.x, model.u) for part in (plant.change, plant.sensing)}

    def at(part: Part, points: Floats) -> Floats:
        if not plant.channels:  # Only the error matters, so the truth is kept at 0.
            return points @ part.stored.of_state.T
        values = evaluate(rows[id(part)], inputs | dict(zip(model.x, points.T, strict=True)))
        return np.column_stack(np.broadcast_arrays(*values, points[:, 0])[:-1])

    both = np.tile(np.clip(model.initial, low, high) * bool(plant.channels), (2 * runs, 1))
    truth, estimate, filters = both[:runs], both[runs:], np.zeros((runs, proved.size - n))
    largest, valid = np.zeros(n), np.ones(runs, bool)
    for k, (pushed, misread) in enumerate(zip(process, sensor, strict=True)):
        both += at(plant.change, both)
        if plant.channels:
            valid &= ((low <= truth) & (truth <= high)).all(axis=1)
            truth += pushed
            valid &= ((low <= truth) & (truth <= high)).all(axis=1)
            # Far out, the error would be the simulation's own rounding.
            valid &= (abs(truth) < 1e9 * model.state_space.scale).all(axis=1)
        else:
            estimate -= pushed
        seen = at(plant.sensing, both)
        innovations = (seen[:runs] - seen[runs:] + misread) * plant.cycle[k % len(plant.cycle)]
        update = _result(proved.network, np.hstack([innovations, filters]))
        estimate += update[:, :n]
        filters += update[:, n:]
        largest = np.fmax(largest, abs(truth - estimate)[valid].max(axis=0, initial=0))
    return largest


def _result(network: Network, inputs: Floats) -> Floats:
    def through(weights: Floats, biased: bool, values: Floats) -> Floats:
        return values @ weights[:, : values.shape[1]].T + biased * weights[:, -1]

    hidden = inputs
    for layer in network.layers:
        arguments = {_ARGUMENT: through(layer.weights, layer.biased, hidden)}
        (hidden,) = evaluate([ACTIVATIONS[layer.activation].build(_ARGUMENT)], arguments)
    feed = np.hstack([inputs, hidden]) if network.layers else inputs
    return through(network.output, network.biased, feed)
