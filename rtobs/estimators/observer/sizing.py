"""Choose the default design: the smallest that is nearly the best, within the spec's budget."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from rtobs.estimators.observer.training import Candidate, Trained
from rtobs.networks.network import Network

TOLERANCE = float(np.log(1.02))
TOLERANCE_WITH_OUTLIERS = float(np.log(1.05))
_NEURON_OPERATIONS = 3


def size(network: Network) -> int:
    """About the operations in a step."""
    products = sum(int(np.count_nonzero(matrix)) for matrix in network.matrices)
    return products + _NEURON_OPERATIONS * sum(network.widths)


def is_nearly(candidate: Candidate, best: Candidate, lowest: float) -> bool:
    """A smaller network must not give up the best one's resistance to outliers."""
    return (
        candidate is best
        or (candidate.loss <= lowest + TOLERANCE
        and (
            not (candidate.network.layers and best.network.layers)
            or candidate.loss_with_outliers <= best.loss_with_outliers + TOLERANCE_WITH_OUTLIERS
        ))
    )


def choose(candidates: Sequence[Candidate], fits: Callable[[Trained], bool]) -> Trained | None:
    """None if no candidate both has a certificate and fits."""

    @cache
    def usable(candidate: Candidate) -> Trained | None:
        trained = candidate.certified
        return trained if trained and fits(trained) else None

    # Retreating to a certificate can only be expected to lose, so the order bounds the search.
    best, lowest = None, np.inf
    for candidate in sorted(candidates, key=lambda candidate: candidate.loss):
        if candidate.loss < lowest and (trained := usable(candidate)) and trained.loss < lowest:
            best, lowest = candidate, trained.loss
    for candidate in sorted(candidates, key=lambda candidate: size(candidate.shipped)):
        trained = usable(candidate) if best and is_nearly(candidate, best, lowest) else None
        if trained and trained.loss <= lowest + TOLERANCE:
            return trained
    return None
