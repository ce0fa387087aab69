"""A controller's loop within a region, where every sector is local.

docs/theory/observer-proofs.md has the proof.
The channels are the plant's nonlinear terms, the neurons, and then the clipping of each command.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.records import Numbers, Positive, Record
from rtobs.certificates.channels import analyse_term
from rtobs.certificates.figures import Regional, Transient
from rtobs.certificates.loop import Contraction, Matrix, Signals
from rtobs.certificates.sectors import clipping, offset
from rtobs.codegen import ops
from rtobs.codegen.expr import Expr
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.observer.error_system import through
from rtobs.estimators.observer.guarantee import Guarantee, require
from rtobs.model.model import Model
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import Step, largest_values
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.exact import Exact, root_up, round_up
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK


class Region(Record):
    """The ellipsoid V <= level, and what the sectors assume of it."""

    level: Positive
    errors: Numbers
    """Bounds on the observer's error, once it has run for long enough."""
    reach: Numbers
    """Of each state, of each neuron's argument from rest, and of each command before clipping."""


def input_columns(model: Model) -> Floats:
    """Which input each of the step's terms is, if any. Refuses a model that no proof covers."""
    terms = model.dynamics.held[0].terms
    which = np.reshape([[float(term is u) for u in model.u] for term in terms], (-1, len(model.u)))
    others = symbols_in(terms[~which.any(axis=1)]).difference(model.x, model.p)
    if others and len(model.p):
        raise InputError(
            'controller.kind: "network" needs a constant B in x+ = f(x) + B u, so no settable'
            " parameter may change the input's effect, or the linear part of a `rate`."
        )
    if not which.any() or others or any(model.state_space.periods) or model.sensed_inputs:
        raise InputError(
            'controller.kind: "network" needs x\' = f(x) + B u and y = h(x), with a constant B and'
            " no angle states. Write the model about its operating point."
        )
    return which


@dataclass(frozen=True)
class RegionalLoop:
    """x+ = x + f(x) + G clip(network(x - e)) + d, with |e| within `errors`."""

    observer: Guarantee
    network: Network
    errors: Floats

    @property
    def room(self) -> tuple[Floats, Floats]:
        """How far the ranges let each state and each input go from 0, in both directions."""
        plant = self.observer.plant
        sides = (plant.assumed.box[node] for node in (*plant.model.x, *plant.model.u))
        states, inputs = np.split([min(-s.low, s.high) for s in sides], [len(self.errors)])
        return states, inputs

    def is_sensed(self, reach: Floats) -> bool:
        """Whether no sensor saturates within this reach. The loop would then run blind."""
        model, box = self.observer.plant.model, self._box(reach)
        sensors = zip(model.spec.sensors.values(), model.measures, strict=True)
        for (sensor, measures), noise in zip(sensors, model.noise.sensor_bound, strict=True):
            if ends := sensor.range:
                low, high = value_range(measures, box)
                if not (ends[0] < low - noise and high + noise < ends[1]):
                    return False
        return True

    def _box(self, reach: Floats) -> dict[Expr, Interval]:
        plant = self.observer.plant
        pairs = zip(plant.model.x, reach.tolist(), strict=False)
        return {x: Interval(-size, size) for x, size in pairs} | plant.assumed.parameters

    def step(self, reach: Floats, matrix: Matrix = np.asarray) -> Step | None:
        """True while everything is within its reach. None if a term has no bound there."""
        plant, network, n = self.observer.plant, self.network, len(self.errors)
        model, stored = plant.model, plant.change.stored
        _, neurons, commands = np.split(reach, [n, n + sum(network.widths)])
        box = self._box(reach)
        terms = {
            k: analyse_term(stored.terms[k], model.x, box, model.precision)
            for k in plant.change.channels
        }
        origin = box | dict.fromkeys((*model.x, *model.u), Interval(0.0, 0.0))
        drifts = [value_range(ops.dot(row, stored.terms), origin) for row in stored.of_terms]
        spans = [*drifts, *(term.values for term in terms.values())]
        if not all(span.is_finite for span in spans):
            return None
        drift, at_rest = np.array([span.magnitude for span in drifts]), offset(network)
        disturbance = SLACK * (self.observer.bounds.process + drift)
        channels = sum(len(term.slopes or ()) for term in terms.values()) + len(reach) - n
        sized = sum(term.slopes is None for term in terms.values())
        inputs = sized + sum(map(np.count_nonzero, (disturbance, self.errors, at_rest)))
        z = Signals(matrix, n, channels, inputs)
        moved = z.state + through(z, replace(plant.change, channels=terms), z.state)
        result, _ = z.network(network, z.state + z.within(self.errors), neurons, both_ends=True)
        applied = z.shares(result + z.within(at_rest), clipping(self.room[1], commands))
        push = stored.of_terms @ input_columns(model)
        return z.step(moved + push @ applied + z.within(disturbance))

    def peaks(self, step: Step, matrix: Floats) -> tuple[Floats, Floats]:
        """While V <= level, what `reach` bounds is at most the first + sqrt(level) the second."""
        n, step, inverse = step.states, step.about_middle(), Exact(matrix).inverse()

        def on_ellipsoid(rows: Exact) -> Floats:
            return np.array([root_up(SLACK * v) for v in (rows @ inverse).row_products(rows)])

        own = sum(self.network.widths) + len(self.network.output)
        rows = np.eye(len(step.low))[-own:] @ step.arguments
        fixed = largest_values(step, rows, lambda part: np.zeros(part.shape[0]))
        scaled = largest_values(step, rows, on_ellipsoid, input_size=0.0)
        return np.r_[np.zeros(n), fixed], np.r_[on_ellipsoid(Exact(np.eye(n))), scaled]


def verify_region(
    observer: Guarantee, error: Transient, network: Network, own: Contraction, region: Region
) -> Regional:
    """`error` is what the observer's checked certificate concludes."""
    model, reach, matrix = observer.plant.model, region.reach, own.matrix
    loop, n = RegionalLoop(observer, network, region.errors), len(model.x)
    shapes = (n,), (n + sum(network.widths) + len(model.u),)
    fits = (region.errors.shape, reach.shape) == shapes and (reach > 0).all()
    require(fits, "the controller's region does not fit the model")
    spare = region.errors - error.settled[:n]
    require((spare > 0).all(), "the observer's error may exceed what the controller allows")
    states, inputs = loop.room
    require((reach[:n] <= states).all() and (inputs > 0).all(), "the region leaves the ranges")
    require(loop.is_sensed(reach), "a sensor may saturate in the controller's region")
    step = loop.step(reach, Exact)
    require(step is not None and own.holds_for(step), "the controller need not hold the state")
    assert step
    settled = settled_level(own)
    require(settled <= region.level, "the state may leave the controller's region")
    fixed, scaled = loop.peaks(step, matrix)
    peaks = SLACK * (fixed + root_up(region.level) * scaled)
    require((peaks <= reach).all(), "a sector of the controller's loop may not hold in its region")
    shape = np.diag(matrix) ** -0.5
    return Regional(
        rate=-math.log(own.proof.growth) / 2 / model.dt / SLACK,
        settled=SLACK * root_up(settled) * scaled[:n],
        start=shape * math.sqrt(region.level / (shape @ abs(matrix) @ shape)) / SLACK,
        transient=peaks[:n],
        wait=SLACK * math.log(max(1.0, *SLACK * error.transient[:n] / spare)) / error.rate,
        errors=region.errors,
    )


def settled_level(contraction: Contraction) -> float:
    return round_up(contraction.proof.supply / (1 - Fraction(contraction.proof.growth)))
