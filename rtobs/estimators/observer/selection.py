"""Choose among trained networks, by their error, their size and the bounds that they allow."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import takewhile

import numpy as np

from rtobs.estimators.estimator import Fits
from rtobs.estimators.observer.conclusions import worst_case
from rtobs.estimators.observer.training import OUTLIER_SHARE, Candidate, Trained
from rtobs.networks.network import Network

TOLERANCE = float(np.log(1.02))
_TOLERANCE_WITH_OUTLIERS = 0.1
_NEURON_OPERATIONS = 3
_SHARE_OF_LEAD, _TIGHTER_BY = 0.05, 0.04


def worth_keeping(
    trained: Iterator[Candidate], linear: Candidate, fits: Fits | None, must_resist: bool
) -> list[Candidate]:
    """Networks of other sizes must resist outliers as the first does, unless it is too large.

    One that is more accurate may resist less, at the rate at which training trades the two.
    """
    first = next(trained)
    resists = must_resist and first.loss_with_outliers < linear.loss_with_outliers
    limit = first.loss_with_outliers + _TOLERANCE_WITH_OUTLIERS if resists else np.inf
    kept = [first]
    for candidate in trained if first.loss < linear.loss - TOLERANCE else ():
        smallest = min(kept, key=lambda each: size(each.shipped))
        earned = max(first.loss - candidate.loss, 0.0) / OUTLIER_SHARE
        is_close = candidate.loss < first.loss + TOLERANCE
        is_close &= candidate.loss_with_outliers <= limit + earned
        if is_close or (fits and smallest.certified and not smallest.within(fits)):
            kept.append(candidate)
        elif size(candidate.shipped) < size(first.shipped):
            break
    return kept


def size(network: Network) -> int:
    """About the operations in a step."""
    products = sum(int(np.count_nonzero(matrix)) for matrix in network.matrices)
    return products + _NEURON_OPERATIONS * sum(network.widths)


def smallest_near_best(candidates: Sequence[Candidate], fits: Fits) -> Candidate | None:
    """Within the budget. None if no candidate both has a certificate and fits."""
    usable: Callable[[Candidate], Trained | None] = cache(lambda each: each.within(fits))

    def smallest(lowest: float) -> Candidate | None:
        for candidate in sorted(candidates, key=lambda candidate: size(candidate.shipped)):
            # Rounding the weights may have helped a little.
            trained = usable(candidate) if candidate.loss <= lowest + 1.1 * TOLERANCE else None
            if trained and trained.loss <= lowest + TOLERANCE:
                return candidate
        return None

    # Retreating to a certificate only loses accuracy, so the best need not be certified at first.
    if found := smallest(min((candidate.loss for candidate in candidates), default=0.0)):
        return found
    lowest = np.inf
    for candidate in sorted(candidates, key=lambda candidate: candidate.loss):
        if candidate.loss < lowest and (trained := usable(candidate)):
            lowest = min(lowest, trained.loss)
    return smallest(lowest)


def with_tighter_bounds(chosen: Candidate, linear: Trained, fits: Fits) -> Trained | None:
    """Training presses a network against the edge of what has a certificate, where the bounds are
    widest. A little of its lead over the `linear` observer often buys much tighter ones.
    """
    if not (trained := chosen.certified):
        return None
    spare = min(TOLERANCE, _SHARE_OF_LEAD * (linear.loss - trained.loss))

    def is_close(other: Candidate) -> bool:
        resists = other.loss_with_outliers <= chosen.loss_with_outliers + spare
        return resists and other.loss <= trained.loss + spare

    def log_bounds(each: Trained) -> float:
        model = chosen.trainer.plant.model
        bounds = worst_case(each.observer.guarantee(model)).settled
        return float(np.log(bounds[: model.state_space.error_size]).mean())

    close = [*takewhile(is_close, chosen.stricter)]
    other = close[-1].within(fits) if close else None
    return other if other and log_bounds(other) < log_bounds(trained) - _TIGHTER_BY else trained
