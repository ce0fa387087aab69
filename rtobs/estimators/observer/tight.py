"""From an observer's ellipsoid to tight worst-case bounds, by the backward recursion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.sectors import rests_at_zero
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.networks.network import Network
from rtobs.proofs.backward import Bounds, Cycle, tighten
from rtobs.proofs.dissipation import Step, largest_values
from rtobs.proofs.exact import root_up
from rtobs.proofs.rounding import SLACK


def cycle_of(steps: Sequence[Step], network: Network) -> Cycle:
    """From exact steps. With biases an activation is seen off centre, so only its sector counts."""
    known = [layer.activation if rests_at_zero(network) else "" for layer in network.layers]
    terms = len(steps[0].low) - sum(network.widths)
    shapes = np.repeat(["", *known], [terms, *network.widths])
    rounded = {
        key: replace(step, following=step.following.floats(), arguments=step.arguments.floats())
        for key, step in {id(step): step for step in steps}.items()
    }
    return Cycle([rounded[id(step)] for step in steps], shapes == "hardtanh", shapes == "tanh")


def from_ellipsoid(proved: Guarantee, steps: Sequence[Step]) -> Bounds:
    """Step 0 is the start-up's last correction, or else the first of the run."""
    decay, distinct = root_up(proved.growth), {id(step): step for step in steps}

    def signals(level: float) -> Floats:
        limit, errors = proved.on_ellipsoid(level), proved.errors(level)
        rows = {key: largest_values(s, s.arguments, limit) for key, s in distinct.items()}
        return np.array([np.r_[errors, rows[id(step)]] for step in steps])

    settled, transient = signals(proved.settled), signals(proved.initial)
    transient *= SLACK * decay ** _delay(proved) + 1e-300
    first = SLACK * (settled + transient)[0, : proved.size]
    return Bounds(settled, transient, decay, first if proved.stand_ins else proved.first_errors)


def tight_bounds(proved: Guarantee, steps: Sequence[Step]) -> tuple[Floats, Floats, Floats]:
    """On schedule, |e| <= settled + sqrt(growth)^k transient at step k of a run.

    The third result bounds the channels' arguments in the end. The steps' inputs must lie within
    those that were proved.
    """
    n, wide, early = proved.size, proved.errors(proved.settled), proved.errors(proved.initial)
    tight = tighten(cycle_of(steps, proved.network), from_ellipsoid(proved, steps))
    settled, transient = tight.settled.max(axis=0)[:n], tight.transient.max(axis=0)[:n]
    if delay := _delay(proved):  # Until then only the ellipsoid holds.
        with np.errstate(all="ignore"):
            later = SLACK / np.float64(tight.decay) ** delay
            transient = np.maximum(later * transient, SLACK * early + later * wide)
    usable = np.isfinite(transient) & (settled < wide)
    reach = tight.settled[:, n:]
    return np.where(usable, settled, wide), np.where(usable, transient, early), reach


def _delay(proved: Guarantee) -> int:
    return proved.certificate.start.steps - 1 if proved.certificate.start else 0
