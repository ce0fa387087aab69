"""What separates the shipped observer from its ideal: rounding, and discretisation."""

import math
from dataclasses import dataclass

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.channels import Term
from rtobs.certificates.loop import wiring
from rtobs.certificates.sectors import offset
from rtobs.codegen.precision import Precision
from rtobs.estimators.observer.error_system import NoiseBudget
from rtobs.estimators.observer.plant import ObservedPlant, Part
from rtobs.model.linear import LinearForm, hold, majorant
from rtobs.networks.bounds import network_rounding
from rtobs.networks.network import Network
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK, expression_error, product_error

# Each update of the compensated state, or each wrap, rounds fewer times than this.
_BOOKKEEPING = 16
_UNUSABLE = 1e17


@dataclass(frozen=True)
class Peaks:
    """The largest errors after a correction and after a prediction, and innovations, in any run."""

    corrected: Floats
    predicted: Floats
    innovations: Floats

    def scaled(self, factor: float) -> "Peaks":
        return Peaks(factor * self.corrected, factor * self.predicted, factor * self.innovations)


def rounding_budget(plant: ObservedPlant, network: Network, peaks: Peaks) -> NoiseBudget:
    """For a plant whose ranges are complete. An entry is NaN or infinite where it has no bound."""
    model, n = plant.model, plant.model.state_space.error_size
    slip = _BOOKKEEPING * model.precision.roundoff
    # An angle starts within a turn and is then wrapped; its truth is taken on the same turn.
    periods = model.bind(plant.assumed.space.periods).items()
    spans = [1.114 * period or plant.box[x].magnitude for x, period in periods]
    estimates = np.r_[spans, np.zeros(len(peaks.corrected) - n)] + peaks.corrected + peaks.predicted
    with np.errstate(all="ignore"):
        change, process = _part_error(plant, plant.change, estimates[:n], model.dynamics.held[1])
        process += slip * (estimates[:n] + change) + holding_error(plant)
        process += series_error(plant, estimates[:n])
        expected, sensor = _part_error(plant, plant.sensing, estimates[:n], 0.0)
        sensor += slip * (2 * expected + peaks.innovations + model.sensor_space.periods)
        update, output = _network_error(
            network, np.r_[peaks.innovations, estimates[n:]], model.precision
        )
        output += slip * (estimates + update)
    # The run-time guards must stay quiet too.
    factor = SLACK if sum(estimates) + sum(peaks.innovations) < _UNUSABLE else math.inf
    return NoiseBudget.model_construct(
        process=factor * process, sensor=factor * sensor, output=factor * output
    )


def _part_error(
    plant: ObservedPlant, part: Part, estimates: Floats, gaps: Floats | float
) -> tuple[Floats, Floats]:
    """The size of each row, and its error: from arithmetic and from the stored coefficients."""
    precision, terms = plant.model.precision, []
    for column, expression in enumerate(part.exact.terms):
        if column in part.channels:
            terms.append(_term_error(part.channels[column], estimates, precision))
        else:
            values, error = expression_error(expression, plant.box, precision)
            terms.append((values.magnitude, error))
    sizes, errors = np.vstack([np.c_[estimates, 0 * estimates], np.reshape(terms, (-1, 2))]).T
    exact, stored = (
        np.hstack([form.of_state, form.of_terms]) for form in (part.exact, part.stored)
    )
    error = product_error(stored, sizes, errors, precision) + (abs(exact - stored) + gaps) @ sizes
    return abs(stored) @ (sizes + errors), error


def _term_error(term: Term, estimates: Floats, precision: Precision) -> tuple[float, float]:
    slips = product_error(term.directions, estimates, 0 * estimates, precision)
    reaches, box = abs(term.directions) @ estimates + slips, dict(term.box)
    for argument, reach in zip(term.arguments, reaches, strict=True):
        box[argument] = box[argument] if box[argument].is_finite else Interval(-reach, reach)
    values, error = expression_error(
        term.shape, box, precision, dict(zip(term.arguments, slips, strict=True))
    )
    if term.slopes is None:  # Any value in its range is already allowed for.
        error = float(np.max([values.high - term.values.high, term.values.low - values.low, 0]))
    steepness = np.abs(term.extensions)
    size = values.magnitude + steepness @ (reaches + [box[s].magnitude for s in term.arguments])
    operations = len(reaches) + _BOOKKEEPING
    return size, error + 2 * steepness @ slips + operations * precision.roundoff * size


def holding_error(plant: ObservedPlant) -> Floats:
    """Between the true flow and the one in which nonlinear terms keep their first value."""
    dynamics, (flow, held_terms) = plant.model.dynamics, plant.held_flow()
    if flow.is_linear:
        return np.zeros(len(flow.x))
    speeds = np.array([value_range(rate, plant.box).magnitude for rate in dynamics.rates])
    swings = {}
    for expression, term in held_terms.items():
        by_slope = np.inf
        if term.slopes is not None:
            steepest = np.abs(term.slopes).max(axis=1)
            by_slope = steepest @ abs(term.directions) @ speeds * dynamics.dt
        swings[expression] = np.fmin(term.size, by_slope)
    form = LinearForm(flow.x, majorant(flow.of_state), abs(flow.of_terms), flow.terms)
    held, gaps = hold(form, dynamics.dt, dynamics.discrete)
    weights = abs(held.of_terms) + gaps[:, len(flow.x) :]
    return np.asarray(weights @ [swings.get(term, 0.0) for term in flow.terms])


def series_error(plant: ObservedPlant, states: Floats) -> Floats:
    """Between the exponential and the series that stands for it where parameters are settable."""
    dynamics = plant.model.dynamics
    if not dynamics.holds_split:
        return 0 * states
    flow = plant.held_flow()[0]
    terms = [value_range(term, plant.box).magnitude for term in flow.terms]
    speeds = dynamics.split.largest @ states + flow.of_terms @ terms
    return np.asarray(dynamics.split.integral_error(majorant(flow.of_state), dynamics.dt) @ speeds)


def _network_error(network: Network, inputs: Floats, precision: Precision) -> tuple[Floats, Floats]:
    """The size of each result, and its error. No slope is above 1, which bounds the size."""
    errors = network_rounding(network, inputs, 0 * inputs, precision)
    wires, sizes = abs(wiring(network)), np.r_[inputs, np.zeros(sum(network.widths))]
    for _ in network.layers:
        sizes[len(inputs) :] = wires[len(errors) :] @ sizes
    return wires[: len(errors)] @ sizes + offset(network) + errors, errors
