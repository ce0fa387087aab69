"""Search for a large region in which a controller holds its plant. Nothing here is trusted."""

import math

import numpy as np

from rtobs.base.floats import Floats
from rtobs.certificates.loop import Contraction
from rtobs.estimators.observer.conclusions import worst_case
from rtobs.estimators.observer.controller.region import Region, RegionalLoop, settled_level
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.networks.network import Network
from rtobs.proofs.exact import Exact
from rtobs.proofs.lyapunov import find_cycle, growths_to_try

_ERROR_ROOM = 1.25  # Over the observer's settled bounds. Less means a longer wait.
_REACH_ROOM, _LEVEL_ROOM = 1.02, 0.999
_ROUNDS, _WIDENING, _LEAST_WIDENING = 12, 2.0, 1.15


def find_region(observer: Guarantee, network: Network) -> tuple[Contraction, Region] | None:
    """Widen the ellipsoid while the inequality has a solution, and keep the roomiest."""
    n = len(observer.plant.model.x)
    loop = RegionalLoop(observer, network, _ERROR_ROOM * worst_case(observer).settled[:n])
    if not all((room > 0).all() for room in loop.room):
        return None
    reach = np.r_[loop.errors, np.full(sum(network.widths) + len(network.output), 1e-3)]
    if (last := _contraction(loop, reach)) is None:
        return None
    best, most, level, widening = None, -math.inf, settled_level(last), _WIDENING
    for _ in range(_ROUNDS):
        wider = _reach(loop, reach, last.matrix, level * widening**2)
        found = _contraction(loop, wider)
        held = _largest_level(loop, wider, found.matrix) if found else 0.0
        spare = held - settled_level(found) if found else 0.0
        volume = np.linalg.slogdet(found.matrix / spare)[1] if found and spare > 0 else math.inf
        gained = -volume > most + 0.05
        if found and gained:
            best, most = (found, Region(level=held, errors=loop.errors, reach=wider)), -volume
        if found and (gained or best is None):
            last, reach, level = found, wider, max(held, settled_level(found))
        elif (widening := math.sqrt(widening)) < _LEAST_WIDENING:
            break
    return best


def _contraction(loop: RegionalLoop, reach: Floats) -> Contraction | None:
    if not loop.is_sensed(reach) or (step := loop.step(reach)) is None:
        return None
    for growth in growths_to_try([step])[1:-1:2]:
        if found := find_cycle([step], growth):
            contraction = Contraction(matrix=found[0][0], proof=found[1][0])
            if (exact := loop.step(reach, Exact)) and contraction.holds_for(exact):
                return contraction
    return None


def _reach(loop: RegionalLoop, reach: Floats, matrix: Floats, level: float) -> Floats:
    """Enough for this ellipsoid, shrunk to the ranges. Each pass settles one more layer."""
    states = loop.room[0]
    level = min(level, *(states / _REACH_ROOM) ** 2 / np.diag(np.linalg.inv(matrix)))
    for _ in range(len(loop.network.layers) + 1):
        if (step := loop.step(reach, Exact)) is None:
            break
        fixed, scaled = loop.peaks(step, matrix)
        reach = np.maximum(_REACH_ROOM * (fixed + math.sqrt(level) * scaled), 1e-3)
        reach[: len(states)] = np.minimum(reach[: len(states)], states)
    return reach


def _largest_level(loop: RegionalLoop, reach: Floats, matrix: Floats) -> float:
    step = loop.step(reach, Exact)
    assert step
    fixed, scaled = loop.peaks(step, matrix)
    with np.errstate(divide="ignore", over="ignore"):
        return _LEVEL_ROOM * max(0.0, float(np.min((reach - fixed) / scaled))) ** 2
