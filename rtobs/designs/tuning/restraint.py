"""Give back to the spec the values that the logs do not determine."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.tuning.filter_replay import FilterReplay
from rtobs.designs.tuning.information import UNDETERMINED, is_open, spreads
from rtobs.designs.tuning.search import Objective, descend
from rtobs.training.loss import Batch, Mask

MOVING = 3.0
"""A state moves if it varies by this many times what the smoother changes in the filter's."""


def moving_states(
    replay: FilterReplay, position: Floats, batch: Batch, smoothed: Sequence[Floats]
) -> Mask:
    """By log and state. `batch` has each log whole."""
    filtered = replay.run(replay.variables.values(position), batch)[0]
    difference, moving = replay.model.state_space.difference, []
    for x, (_, rows) in zip(smoothed, batch.runs, strict=True):
        settled = batch.settled[rows]
        swing = difference(x[settled], x[-1:]).std(axis=0)
        blur = np.sqrt(np.mean(difference(filtered[rows], x)[settled] ** 2, axis=0))
        moving.append(swing > MOVING * blur)
    return np.array(moving)


def unexcited(replay: FilterReplay, likeliest: Floats, batch: Batch, moving: Mask) -> Mask:
    """The process noises that the likelihood takes away only because their states stood still.

    That nothing disturbed a state in these logs says nothing of what will.
    """
    is_still = np.zeros(len(likeliest), bool)
    is_still[replay.variables.is_process] = np.logical_not(replay.variables.of_states(moving))
    if (is_still := is_still & (likeliest < 0)).any():
        without_truth = replace(batch, truth=np.full_like(batch.truth, np.nan))
        is_still &= spreads(replay, likeliest, without_truth) > UNDETERMINED / 2
    return is_still


def restrained(objective: Objective, position: Floats, batch: Batch) -> tuple[Floats, Mask]:
    """The position with undetermined values back at the spec's, and which those are.

    Of values that act only together, one goes back and the others make up for it. Where the logs
    rule the spec's value out but set no limit on the other side, it moves no further than it must.
    """
    replay, kept = objective.replay, np.zeros(len(position), bool) | objective.pinned
    bar, seen = objective.loss(position) + objective.least_gain(), kept.copy()
    spread, is_thorough = spreads(replay, position, batch, kept), not objective.is_costly
    while (candidates := is_open(replay.variables, position, spread) & ~seen).any():
        # Those that have moved least go first.
        is_next = np.arange(len(position)) == np.where(candidates, abs(position), np.inf).argmin()
        seen |= is_next
        back = np.where(is_next, 0.0, position)
        if is_thorough and (candidates & ~is_next).any() and objective.loss(back) > bar:
            back = descend(replace(objective, pinned=kept | is_next), back)
        if objective.loss(back) <= bar:
            position, kept = back, kept | is_next
            spread = spreads(replay, position, batch, kept) if is_thorough else spread
        elif is_thorough:
            position = _retreat(objective, position, is_next, bar)
    return position, kept


def _retreat(objective: Objective, position: Floats, which: Mask, bar: float) -> Floats:
    """As near the spec as the loss allows."""
    low, high = 0.0, 1.0
    for _ in range(5):
        share = (low + high) / 2
        if objective.loss(np.where(which, share * position, position)) <= bar:
            high = share
        else:
            low = share
    return np.where(which, high * position, position)
