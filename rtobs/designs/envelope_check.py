"""Whether an envelope lasts through a run, and if it does not, what to change."""

from collections.abc import Callable, Sequence

import numpy as np

from rtobs.base.errors import CheckFailed
from rtobs.base.floats import Floats
from rtobs.certificates.claim import at_least
from rtobs.designs.design import Design
from rtobs.designs.runtime import Estimates, Runtime
from rtobs.frame.status import Status
from rtobs.logs.log import Log
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model
from rtobs.training.loss import Mask

_EARLY_ROWS = 200
_SHARES = 0.5 ** np.arange(1, 30)


def require_lasting_start(design: Design, run: Log) -> None:
    """Refuse a start so vague that the envelope is lost whatever the samples are.

    The run's first rows are replayed from the true state, with ever narrower starts. If none
    helps, the start is not the cause.
    """
    model, runtime, run = design.model, Runtime(design), run[: 2 * _EARLY_ROWS]
    stds = model.noise.initial_std
    given = np.array([i not in direct_sensors(model) for i in range(len(stds))])
    diagonal = np.equal(*np.triu_indices(len(stds)))

    def lost_at(shares: Floats) -> int:
        runtime.reset(np.where(given, run.truth[0], np.nan))
        runtime.state["envelope_matrix"][diagonal] *= shares**2
        return _first_loss(runtime.run(run))

    lost = lost_at(np.ones(len(stds)))
    if lost >= min(len(run), _EARLY_ROWS):
        return
    enough = min(len(run), lost + _EARLY_ROWS)
    if (shares := _narrowed(given, lambda shares: lost_at(shares) >= enough)) is not None:
        keys = " and ".join(
            f"states.{name}.initial_std to {at_least(share * std)} or less"
            for name, share, std in zip(model.states, shares, stds, strict=True)
            if share < 1
        )
        raise CheckFailed(
            f"estimator.envelope: it is lost {_when(run, lost)} of the simulation, because the"
            " start is too vague: across so wide an error, the equations are far from linear or a"
            f" sensor could be a turn out. Lower {keys}, or remove envelope = true."
        )


def _narrowed(given: Mask, lasts: Callable[[Floats], bool]) -> Floats | None:
    """Shares of each `initial_std` that are small enough, with as few below 1 as will do."""
    if not lasts(np.where(given, _SHARES[-1], 1.0)):
        return None
    vague = given
    for own in np.eye(len(given), dtype=bool):
        if lasts(np.where(vague & ~own, _SHARES[-1], 1.0)):
            vague = vague & ~own
    share = next(share for share in _SHARES if lasts(np.where(vague, share, 1.0)))
    return np.where(vague, share / 2, 1.0)  # A real start is not exact.


def envelope_notes(design: Design, runs: Sequence[Log], of: str) -> list[str]:
    """Of the first run that loses the envelope."""
    runtime = Runtime(design)
    for run in runs:
        runtime.reset()
        if (lost := _first_loss(runtime.run(run))) < len(run):
            runtime.reset()
            cause = _cause(design.model, run, runtime.run(run[: lost + 1], details=True))
            return [
                f"The envelope is lost {_when(run, lost)} of {of}, and then bounds nothing until"
                f" init is called again. {cause}"
            ]
    return []


def _cause(model: Model, run: Log, found: Estimates) -> str:
    """`found` ends with the row that lost it."""
    assert found.sensor_status is not None and found.envelope is not None
    for i, sensors in direct_sensors(model).items():
        if np.isnan(run.y[0, [*sensors]]).all():
            name = model.states[i]
            return f"{name} has no sample to start from in that row. Set states.{name}.initial_std."
    for name, flags in zip(model.sensors, found.sensor_status[-1], strict=True):
        if flags & Status.SATURATED:
            return f"A sample of {name} is at an end of sensors.{name}.range."
    if found.status[-1] & Status.BAD_INPUT:
        return "An input is not usable there."
    for name, flags in zip(model.sensors, found.sensor_status[-1], strict=True):
        if flags & Status.LEFT_OUT:
            return (
                f"A sample of {name} is further from its prediction than Gaussian noise allows."
                " Outliers and jumps are not covered; otherwise raise the noise_std or initial_std"
                " that is too small."
            )
    widths = found.envelope[:-1]
    grown = f" for {model.states[(widths[-1] / widths.min(0)).argmax()]}" if len(widths) else ""
    return (
        f"The bound{grown} has grown too wide for linearising, or for a sensor that wraps. It takes"
        " a further sensor, a shorter period or a lower noise_std."
    )


def _first_loss(found: Estimates) -> int:
    return int(np.r_[found.status & Status.ENVELOPE_LOST > 0, True].argmax())


def _when(run: Log, row: int) -> str:
    return f"after {run.t[row] - run.t[0]:.3g} s" if row else "on the first row"
