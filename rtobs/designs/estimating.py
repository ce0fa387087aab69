"""Run a design over a log of any length, writing the estimates as they come."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rtobs.designs.design import Design
from rtobs.designs.health import HealthSummary
from rtobs.designs.runtime import Initial, require_covariance, runtime_for
from rtobs.frame.status import Status
from rtobs.logs.accuracy import SETTLING_SHARE, errors
from rtobs.logs.log import Log
from rtobs.logs.writing import Columns, write_columns
from rtobs.model.settable import Values

PIECE_CELLS = 2**20


def estimate_to_csv(
    design: Design,
    log: Log,
    path: str | Path,
    initial: Initial = None,
    health: HealthSummary | None = None,
    smooth: bool = False,
    std: bool = False,
    parameters: Values | None = None,
) -> tuple[dict[str, float], dict[Status, int]]:
    """Write t, states, outputs, any `std` and status. Return the RMSEs, and each flag's count.

    Sensors' own flags follow, where the kind has them. The run is added to `health`.
    """
    if std:
        require_covariance(design, "give standard deviations")
    model, runtime = design.model, runtime_for(design, initial, smooth, parameters)
    whole = runtime.run(log, details=True) if smooth else None
    squares, scored = np.zeros((2, len(model.scored)))
    health, settled = health or HealthSummary(model, len(log)), int(SETTLING_SHARE * len(log))
    rows = PIECE_CELLS // len(model.states)

    def pieces() -> Iterator[Columns]:
        for first in range(0, len(log), rows):
            piece = log[first : first + rows]
            result = whole[first : first + rows] if whole else runtime.run(piece, details=True)
            x = result.x.astype(float)
            error = errors(model, x, piece.truth)[max(settled - first, 0) :]
            known = np.isfinite(errors(model, piece.truth, piece.truth))[max(settled - first, 0) :]
            squares[:] += np.sum(error**2, axis=0, where=known)
            scored[:] += known.sum(axis=0)
            health.add(piece, result)
            states = dict(zip(model.states, x.T, strict=True))
            if result.outputs is not None:
                states |= dict(zip(model.outputs, result.outputs.astype(float).T, strict=True))
            columns = {"t": piece.t, **states}
            for suffix, sizes in (("std", result.std), ("envelope", result.envelope)):
                if std and sizes is not None:
                    for name, column in zip(model.errors, sizes.astype(float).T, strict=True):
                        columns[_beside(name, suffix, states)] = column
            columns["status"] = result.status
            if result.sensor_status is not None:
                for name, flags in zip(model.spec.sensors, result.sensor_status.T, strict=True):
                    columns[_beside(name, "status", states)] = flags
            yield columns

    write_columns(Path(path), pieces())
    totals = zip(model.scored, squares, scored, strict=True)
    return {name: float(np.sqrt(total / n)) for name, total, n in totals if n}, dict(health.flags)


def _beside(name: str, suffix: str, taken: Columns) -> str:
    return f"{name}.{suffix}" if f"{name}_{suffix}" in taken else f"{name}_{suffix}"
