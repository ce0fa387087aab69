"""What a design stores of an observer's certificate."""

from typing import Annotated

import numpy as np
from pydantic import Field, StrictBool

from rtobs.base.records import Count, NonNegative, Numbers, Record, require_shape
from rtobs.estimators.observer.error_system import NoiseBudget
from rtobs.frame.schedule import LARGEST_DEBT
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import StepProof

MOST_MISSED = 1000
LONGEST_START = 100_000


class Phase(Record):
    """One step of the sensors' cycle."""

    matrix: Numbers
    """P, just after this step's correction."""
    regular: StepProof
    irregular: StepProof
    """For any set of samples, in place of those that are due."""


class Alarm(Record):
    """Follows a bound on sqrt(V) at run time. Innovation j should stay within gains[j] times it."""

    start: NonNegative
    decay: NonNegative
    floor: NonNegative
    growth: NonNegative
    gains: Numbers


class StartUp(Record):
    """Matrices that stand in for the network in the first `steps` corrections of a run."""

    first: Numbers
    """From the first innovations to the states. The filter states stay at 0."""
    gain: Numbers
    """For the other steps, with the network's inputs and results."""
    steps: Annotated[Count, Field(ge=1, le=LONGEST_START)]

    def networks(self, network: Network, states: int) -> tuple[Network, Network]:
        """`first` and `gain`, each in the shape of this network."""
        filters = len(network.output) - states
        require_shape("certificate.start.first", self.first, states, network.input_size - filters)
        require_shape("certificate.start.gain", self.gain, len(network.output), network.input_size)
        return Network(output=np.pad(self.first, (0, filters))), Network(output=self.gain)


class Spread(Record):
    """One step of the cycle under Gaussian noise of unit variance, with its own P."""

    matrix: Numbers
    proof: StepProof


class Certificate(Record):
    by_size: StrictBool
    kinks: StrictBool = False
    """Whether a switch whose two sides meet is bounded by its slopes, and not taken for a jump."""
    process_bound: Numbers
    initial_error: Numbers
    rounding: NoiseBudget | None = None
    """What rounding and discretisation may add to d, v and q, where ranges allow a bound."""
    extents: Numbers | None = None
    """In fixed point: the size at which each entry of the estimate saturates."""
    only_holding: StrictBool = False
    """Whether that allowance is for the holding of nonlinear terms alone."""
    reach: Numbers | None = None
    """Where the sectors are local: how far each neuron's argument may move from rest."""
    phases: list[Phase]
    penalty: Annotated[Count, Field(ge=1, le=LARGEST_DEBT)] = 1
    missed_in_a_row: Annotated[Count, Field(le=MOST_MISSED)] = 0
    alarm: Alarm | None = None
    start: StartUp | None = None
    likely: list[Spread] | None = None
