"""A run's flags in words, and whether its estimates deserve trust."""

from collections import Counter

import numpy as np

from rtobs.base.errors import counted
from rtobs.designs.runtime import Estimates
from rtobs.frame.status import MEANINGS, Status
from rtobs.logs.accuracy import SETTLING_SHARE
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.report.page import Check, Outcome

MOST_FLAGGED_SHARE = 0.5
MOST_ERROR_OVER_STD = 3.0
_REMEDIES = {
    Status.BAD_SAMPLE: ("was infinite or absurd", "Check its column."),
    Status.LEFT_OUT: (
        "was left out",
        "Unless those samples were outliers, raise the sensor's noise_std or that of the states.",
    ),
    Status.INCONSISTENT: ("was inconsistent", "Check the model, or tune the noise on this log."),
    Status.FROZEN: ("was frozen", "If it is only slow, give it a period."),
    Status.SATURATED: ("was saturated", "Check its range."),
    Status.IMPRECISE: ("lost digits to rounding", "Use a nearer origin, or float64."),
}


class HealthSummary:
    """Of a run of `rows` rows, which is added in pieces. Run those with `details`."""

    def __init__(self, model: Model, rows: int) -> None:
        self.model, self.rows, self.flagged = model, 0, 0
        self.flags, self.by_sensor = Counter[Status](), Counter[tuple[str, Status]]()
        self._settled = int(SETTLING_SHARE * rows)
        self._samples, self._spoilt = np.zeros((2, len(model.spec.sensors)), int)
        self._squares, self._variances = np.zeros((2, len(model.errors)))

    def add(self, log: Log, run: Estimates) -> "HealthSummary":
        self.flags += {flag: int(np.count_nonzero(run.status & int(flag))) for flag in Status}
        self.flagged += int(np.count_nonzero(run.status))
        if run.sensor_status is not None:
            sampled = np.ones(run.sensor_status.shape, bool)
            sampled[:, : log.y.shape[1]] = ~np.isnan(log.y)
            self._samples += sampled.sum(axis=0)
            self._spoilt += (sampled & (run.sensor_status != 0)).sum(axis=0)
            for flag in _REMEDIES:
                counts = np.count_nonzero(run.sensor_status & int(flag), axis=0).tolist()
                pairs = zip(self.model.spec.sensors, counts, strict=True)
                self.by_sensor += {(name, flag): count for name, count in pairs}
        if run.std is not None:
            late = slice(max(self._settled - self.rows, 0), None)
            error = self.model.state_space.difference(run.x[late].astype(float), log.truth[late])
            known = np.isfinite(error)
            self._squares += np.sum(error**2, axis=0, where=known)
            self._variances += np.sum(run.std[late].astype(float) ** 2, axis=0, where=known)
        self.rows += len(log)
        return self

    def lines(self) -> list[str]:
        """What was flagged."""
        lines = [
            f"{flag.name} was set on {counted(n, 'row')}. {MEANINGS[flag]}"
            for flag, n in self.flags.items()
        ]
        return lines + self.sensor_lines()

    def sensor_lines(self) -> list[str]:
        """One for each flag, so that its remedy is given once."""
        lines = []
        for flag, (fault, remedy) in _REMEDIES.items():
            counts = {name: self.by_sensor[name, flag] for name in self.model.spec.sensors}
            found = [(name, counted(count, "row")) for name, count in counts.items() if count]
            if found:
                (name, rows), *others = found
                listed = "".join(f", {other} on {more}" for other, more in others)
                lines.append(f"{name} {fault} on {rows}{listed}. {remedy}")
        return lines

    def warnings(self) -> list[str]:
        """Reasons not to trust the run."""
        found = []
        if self.flagged > MOST_FLAGGED_SHARE * self.rows:
            share, commonest = self.flagged / self.rows, self.flags.most_common(1)[0][0]
            found.append(f"{share:.0%} of the rows are flagged, most often with {commonest.name}.")
        for name, spoilt, samples in zip(
            self.model.spec.sensors, self._spoilt, self._samples, strict=True
        ):
            if spoilt > MOST_FLAGGED_SHARE * samples:
                found.append(f"{spoilt / samples:.0%} of the samples of {name} are flagged.")
        for name, square, variance in zip(
            self.model.errors, self._squares, self._variances, strict=True
        ):
            # A state that is known exactly has no std to speak of.
            floor = (1e-6 * self.model.state_space.scale[self.model.errors.index(name)]) ** 2
            if square > MOST_ERROR_OVER_STD**2 * variance > 0 and square > floor * self.rows:
                ratio = np.sqrt(square / variance)
                found.append(
                    f"The error of {name} is {ratio:.3g} times its reported standard deviation."
                )
        return found

    def checks(self) -> list[Check]:
        """None for a run that raised no flag and no doubt."""
        warnings = self.warnings()
        detail = " ".join([*warnings, *self.sensor_lines()])
        outcome = Outcome.WARNING if warnings else Outcome.INFORMATION
        return [Check("Health", outcome, detail)] if detail else []
