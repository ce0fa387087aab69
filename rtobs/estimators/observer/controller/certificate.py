"""A network controller, and the certificate of its loop with the observer.

The plant is x+ = x + F x + G network(x - e) + d. The error e does not depend on x, so the pair is
a cascade, and the joint inequality of the paper's Theorem 2 splits into the observer's and this
one. Here e is an input, scaled by its settled bounds. The observer's V is at most S + b^k V0,
where S is its settled level, so each scaled input's square is at most 1 + b^k V0 / S, and

    V+ <= g V + supply (1 + b^k V0 / S).

For any c >= max(g, b) that is above m = min(g, b), the sum over j of g^(k-1-j) b^j is at most
c^k / (c - m). So V <= supply / (1 - g) + c^k (V at the start + supply V0 / S / (c - m)).
"""

import math
from fractions import Fraction

import numpy as np

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.base.records import Record
from rtobs.certificates.figures import Transient
from rtobs.certificates.loop import Contraction, LinearLoop
from rtobs.estimators.observer.controller.region import (
    Region,
    input_columns,
    settled_level,
    verify_region,
)
from rtobs.estimators.observer.guarantee import Guarantee, require
from rtobs.model.model import Model
from rtobs.model.noise import NOISE_BOUND_STDS
from rtobs.networks.network import Network
from rtobs.proofs.exact import Exact, root_up, round_up
from rtobs.proofs.rounding import SLACK


class NetworkController(Record):
    network: Network
    contraction: Contraction
    region: Region | None = None
    """Without one, the sectors are global."""

    def verify(self, observer: Guarantee, error: Transient) -> Transient:
        """For an observer whose own certificate has been checked, and concludes `error`."""
        model, matrix, proof = observer.plant.model, self.contraction.matrix, self.contraction.proof
        require_fitting(model, self.network)
        network = self.network.rounded(model.precision)
        finite = all(np.isfinite(weights).all() for weights in network.matrices)
        require(finite, "a weight of the controller overflows the design's precision")
        if self.region:
            return verify_region(observer, error, network, self.contraction, self.region)
        holds = self.contraction.holds(control_loop(observer), network)
        require(holds, "the controller need not bring the state to rest")
        faster, slower = sorted(map(Fraction, (proof.growth, observer.growth)))
        growth = max(slower, (1 + faster) / 2)
        start = abs(model.initial) + NOISE_BOUND_STDS * model.noise.initial_std
        stirred = proof.supply * Fraction(observer.initial) / Fraction(observer.settled)
        transient = float(start @ abs(matrix) @ start) + round_up(stirred / (growth - faster))
        inverse = Exact(matrix).inverse()

        def largest(level: float) -> Floats:
            return np.array([root_up(SLACK * level * inverse[i, i]) for i in range(len(matrix))])

        settled = settled_level(self.contraction)
        rate = -math.log(round_up(growth)) / 2 / model.dt / SLACK
        return Transient(rate, largest(settled), start, largest(transient))


def require_fitting(model: Model, network: Network) -> None:
    if (network.input_size, len(network.output)) != (len(model.states), len(model.inputs)):
        raise InputError(
            f"controller.network: it maps {counted(network.input_size, 'input')} to"
            f" {len(network.output)}, but must map ({', '.join(model.states)}) to"
            f" ({', '.join(model.inputs)})."
        )


def is_linear(model: Model) -> bool:
    return bool(input_columns(model).any(axis=1).all()) and model.sensing.is_linear


def step_matrices(model: Model) -> tuple[Floats, Floats]:
    """F and G, as the observer stores them."""
    if not is_linear(model):
        raise InputError(
            "controller.kind: training a network needs x' = A x + B u and y = C x, with no constant"
            " terms and nothing settable. Write the model about its operating point, or give your"
            " own `network`."
        )
    held, which = model.dynamics.held[0], input_columns(model)
    return model.precision.round(held.of_state), model.precision.round(held.of_terms) @ which


def control_loop(observer: Guarantee) -> LinearLoop:
    change, push = step_matrices(observer.plant.model)
    errors = observer.errors(observer.settled)[: len(change)]
    return LinearLoop(change, push, np.eye(len(change)), observer.bounds.process, errors)
