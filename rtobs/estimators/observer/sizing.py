"""Choose the default design: the smallest that is nearly the best, within the spec's budget."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from rtobs.estimators.observer.training import Candidate, Trained
from rtobs.networks.network import Network

TOLERANCE = float(np.log(1.02))
_NEURON_OPERATIONS = 3


def size(network: Network) -> int:
    """About the operations in a step."""
    products = sum(int(np.count_nonzero(matrix)) for matrix in network.matrices)
    return products + _NEURON_OPERATIONS * sum(network.widths)


def choose(candidates: Sequence[Candidate], fits: Callable[[Trained], bool]) -> Trained | None:
    """None if no candidate both has a certificate and fits."""

    @cache
    def usable(candidate: Candidate) -> Trained | None:
        trained = candidate.certified
        return trained if trained and fits(trained) else None

    # Retreating to a certificate only loses accuracy, so the order bounds the search.
    lowest = np.inf
    for candidate in sorted(candidates, key=lambda candidate: candidate.loss):
        if candidate.loss < lowest and (trained := usable(candidate)):
            lowest = min(lowest, trained.loss)
    for candidate in sorted(candidates, key=lambda candidate: size(candidate.shipped)):
        # Rounding the weights may have helped a little.
        trained = usable(candidate) if candidate.loss <= lowest + 2 * TOLERANCE else None
        if trained and trained.loss <= lowest + TOLERANCE:
            return trained
    return None
