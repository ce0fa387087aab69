"""The paper's continuous-time LMI, and the longest step that has a proof.

The paper's network is the design's correction divided by dt. Its LMI is proved through an Euler
step h: with F the error's rate, the step's inequality divided by h is the LMI's matrix plus
h F'PF, which is never negative. So one that holds for any h proves the LMI.
"""

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.records import Positive, Record
from rtobs.certificates.claim import at_least
from rtobs.certificates.figures import OtherSteps
from rtobs.certificates.loop import Contraction, LinearLoop, find_contraction
from rtobs.estimators.observer.guarantee import require
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.model.linear import hold
from rtobs.model.model import Model
from rtobs.networks.network import Network

_EULER_SHARES = (1e-1, 1e-3)
_DOUBLINGS, _HALVINGS = 12, 6


class AtStep(Record):
    step: Positive
    contraction: Contraction


class PaperProofs(Record):
    continuous: AtStep | None = None
    longest: AtStep | None = None

    def verify(self, model: Model, network: Network, process: Floats) -> OtherSteps:
        proofs = (self.continuous, _euler), (self.longest, _fixed_step)
        holds = applies(model, network) and all(
            proof is None or proof.contraction.holds(loop(model, proof.step, process), network)
            for proof, loop in proofs
        )
        require(holds, "its proofs for other steps fail")
        return OtherSteps(bool(self.continuous), self.longest.step if self.longest else None)


def applies(model: Model, network: Network) -> bool:
    """To linear models in continuous time, with no slow sensor, angle sensor or filter state."""
    model = model.adjustable
    is_linear = model.dynamics.flow.is_linear and model.sensing.is_linear
    plain = len(network.output) == model.state_space.error_size and max(model.sensor_every) == 1
    return is_linear and plain and not any([*model.dynamics.discrete, *model.sensor_space.periods])


def paper_proofs(model: Model, network: Network) -> PaperProofs | None:
    if not applies(model, network):
        return None
    process = ObservedPlant(model).disturbance
    longest, continuous = _longest(model, network, process), None
    for share in _EULER_SHARES:
        step = share * (longest.step if longest else model.dt)
        if found := find_contraction(_euler(model, step, process), network, tight=False):
            continuous = AtStep(step=step, contraction=found)
            break
    return PaperProofs(continuous=continuous, longest=longest)


def _longest(model: Model, network: Network, process: Floats) -> AtStep | None:
    """Doubles or halves dt until the answer changes, and then bisects."""

    def attempt(step: float) -> AtStep | None:
        step = float(at_least(step))
        try:
            found = find_contraction(_fixed_step(model, step, process), network, tight=False)
        except InputError:  # The model's exponential overflows.
            return None
        return AtStep(step=step, contraction=found) if found else None

    best = next(filter(None, (attempt(model.dt / 2**k) for k in range(_DOUBLINGS))), None)
    if best is None:
        return None
    for _ in range(_DOUBLINGS):
        if not (longer := attempt(2 * best.step)):
            break
        best = longer
    for k in range(1, _HALVINGS + 1):
        best = attempt(best.step * 2 ** (0.5**k)) or best
    return best


def _euler(model: Model, step: float, process: Floats) -> LinearLoop:
    push, rates = -np.eye(model.state_space.error_size) / model.dt, model.dynamics.flow.of_state
    disturbance = process * step / model.dt
    return LinearLoop(
        rates, push, model.sensing.of_state, disturbance, model.noise.sensor_bound, step
    )


def _fixed_step(model: Model, step: float, process: Floats) -> LinearLoop:
    change = hold(model.dynamics.flow, step, model.dynamics.discrete)[0].of_state
    push, noise = -np.eye(len(change)) * step / model.dt, model.noise.sensor_bound
    return LinearLoop(change, push, model.sensing.of_state, process, noise, predicts=True)
