"""What a fit found, as figures for scripts and as sentences for the terminal."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.designs.design import Design
from rtobs.designs.runtime import Estimates
from rtobs.designs.tuning.filter_fit import Tuned
from rtobs.designs.tuning.learning.learner import LearnedTerm
from rtobs.designs.tuning.residuals import Residuals
from rtobs.designs.tuning.tuner import Fit, run_batch
from rtobs.training.loss import Batch

BEFORE, AFTER = "Spec's values", "Tuned"


@dataclass(frozen=True)
class FitSummary:
    """`runs` and `residuals` are over the whole logs, under the titles BEFORE and AFTER."""

    fit: Fit
    runs: dict[str, Estimates]
    residuals: dict[str, dict[str, Residuals]]

    @classmethod
    def of(cls, fit: Fit) -> "FitSummary":
        batch, runs, residuals = fit.data.batch(), {}, {}
        for title, design in ((BEFORE, fit.before), (AFTER, fit.design)):
            if design:
                runs[title] = run_batch(design, batch)
                moved = title == AFTER and fit.is_tuned
                # The filter that measured these already had the learned terms.
                is_known = title == AFTER or not fit.learned
                ratios = fit.filter.size_ratios[moved] if fit.filter and is_known else None
                residuals[title] = _residuals(design, runs[title], batch, ratios)
        return cls(fit, runs, residuals)

    @property
    def tuned(self) -> list[Tuned]:
        fit = self.fit
        return [*(fit.filter.tuned if fit.filter else []), *fit.parameters]

    @property
    def terms(self) -> list[LearnedTerm]:
        return self.fit.learned.terms if self.fit.learned else []

    def value(self, tuned: Tuned) -> float:
        """As the design has it."""
        return (
            tuned.value
            if self.fit.is_tuned or tuned in self.fit.parameters
            else tuned.variable.given
        )

    @property
    def undetermined(self) -> list[str]:
        return [tuned.variable.title for tuned in self.tuned if not tuned.is_determined]

    def summary(self) -> dict[str, Any]:
        fit, keys = self.fit, {BEFORE: "before", AFTER: "after"}
        values = {
            t.variable.title: {
                "before": t.variable.given,
                "after": self.value(t),
                "standard_error": t.standard_error,
            }
            for t in self.tuned
        }
        return {
            "tuned": fit.is_tuned,
            "held_out": {
                "before": fit.score_before and asdict(fit.score_before),
                "after": asdict(fit.score),
            },
            "values": values,
            "terms": {
                term.name: {
                    "kept": term.is_kept,
                    "with": term.error_with,
                    "without": term.error_without,
                }
                for term in self.terms
            },
            "undetermined": self.undetermined,
            "residuals": {
                keys[title]: {
                    name: asdict(r) | {"white": r.is_white, "consistent": r.is_consistent}
                    for name, r in by_sensor.items()
                }
                for title, by_sensor in self.residuals.items()
            },
        }

    def accuracy(self) -> str:
        fit = self.fit
        earlier = fit.score_before.measures if fit.score_before else {}
        parts = []
        for name, size in fit.score.measures.items():
            unit = fit.design.model.error_unit(name)
            was = f" (was {earlier[name]:.3g})" if name in earlier else ""
            parts.append(f"{name} {size:.3g} {unit}".rstrip() + was)
        return f"{'RMSE' if fit.score.rmse else 'mean absolute innovation'} of {', '.join(parts)}"

    def caveat(self) -> str:
        is_seen = any(term.is_kept for term in self.terms)
        return ". The learned terms have seen these rows" * is_seen

    def innovations(self) -> str:
        after = self.residuals[AFTER]
        if not after:
            return "not judged, since the logs have no samples of a sensor"
        faults = {
            "correlated": [name for name, r in after.items() if not r.is_white],
            "not of the predicted size": [n for n, r in after.items() if r.is_consistent is False],
        }
        found = [f"{fault} for {', '.join(names)}" for fault, names in faults.items() if names]
        text = "; ".join(found) or "white" + ", and of the predicted size" * bool(self.fit.filter)
        spec = self.fit.design.spec
        exposed = [n for n, s in spec.sensors.items() if s.loss != "huber" and s.gate is False]
        wild = [name for name, r in after.items() if r.outliers and name in exposed]
        if wild and self.fit.design.estimator.supports.covariance:
            text += f'; there are outliers in {", ".join(wild)}, so try its gate, or loss = "huber"'
        return text

    def lines(self) -> list[str]:
        lines = [f"Held-out {self.accuracy()}{self.caveat()}."]
        for term in self.terms:
            errors = ", ".join(
                f"{name} {size:.3g} {self.fit.design.model.error_unit(name)}".rstrip()
                + f" ({term.error_without.get(name, np.nan):.3g} without it)"
                for name, size in term.error_with.items()
            )
            lines += [f"Learned {term.name}: held-out prediction error of {errors}."] * term.is_kept
        for tuned in self.tuned:
            if tuned.variable.table == "parameters" and self.value(tuned) != tuned.variable.given:
                error = f" +/- {tuned.standard_error:.2g}" if tuned.standard_error else ""
                lines.append(
                    f"Fitted {tuned.variable.name} = {tuned.value:.5g}{error}"
                    f" (was {tuned.variable.given:g})."
                    + " A network can do its job too, so this need not be its physical value."
                    * tuned.is_shared
                )
        if self.fit.design.model.sensors:
            lines.append(f"Innovations are {self.innovations()}.")
        if not self.fit.score.rmse and any(r.is_misfit for r in self.residuals[AFTER].values()):
            lines.append(
                "The model misses something, so better innovations need not mean better estimates."
                " Improve it, or add truth for at least one state."
            )
        if self.undetermined:
            lines.append(
                f"The logs cannot determine {', '.join(self.undetermined)}, so the spec's values"
                " are kept."
            )
        return lines


def _residuals(
    design: Design, run: Estimates, batch: Batch, ratios: Floats | None
) -> dict[str, Residuals]:
    assert run.innovation is not None
    residuals = {}
    for j, name in enumerate(design.model.sensors):
        samples = run.innovation[batch.scores_sensor[:, j], j].astype(float)
        # The start-up transient would pass for correlation.
        samples = samples[len(samples) // 10 :]
        if len(samples) > 1 and np.isfinite(samples).all():
            ratio = None if ratios is None or not np.isfinite(ratios[j]) else float(ratios[j])
            residuals[name] = Residuals.of(samples, ratio)
    return residuals
