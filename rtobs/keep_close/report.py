"""The page and the summary of a keep-close analysis."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rtobs.certificates.claim import Claim, at_least, at_most
from rtobs.keep_close.certificate import Proven, weights_of
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.result import CertifiedController
from rtobs.keep_close.scenarios import ScenarioRun
from rtobs.keep_close.search import INTEGRATION_ERROR, WorstCase
from rtobs.keep_close.spec import FORMS, Form
from rtobs.report import plots
from rtobs.report.page import (
    Check,
    Outcome,
    Page,
    ReportTable,
    Section,
    certificate_check,
    certificate_section,
    failed,
)

SUBTITLE = "a network controller's distance from its reference model"
_KINDS = ("gamma", "sigma", "envelope")


@dataclass(frozen=True)
class Analysis:
    controller: CertifiedController
    proven: Proven
    worst: WorstCase
    scenarios: list[ScenarioRun]
    loop: ClosedLoop
    claim: Claim

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What report.json holds. The figures are numbers for one output, and lists for several."""
        found = self._figures | {f"gamma_{form}": self._gammas(form) for form in FORMS}
        return {
            "passed": not failed(self._checks),
            "certified": True,
            "name": self.loop.spec.name,
            "outputs": list(self.loop.outputs),
            **{key: values if values[1:] else values[0] for key, values in found.items()},
            "reach": self.proven.reach,
            "scenarios": {
                s.name: {"covered": not s.uncovered, "inside": s.inside, "goals": s.goals}
                for s in self.scenarios
            },
            "certificate": self.claim.model_dump(),
        }

    @cached_property
    def page(self) -> Page:
        sections = [
            self._bounds_section(),
            *(_scenario_section(self.loop, scenario) for scenario in self.scenarios),
            certificate_section(self.claim),
        ]
        return Page(self.loop.spec.name, SUBTITLE, self._checks, sections)

    @cached_property
    def _figures(self) -> dict[str, list[float]]:
        """Each per output."""
        return {
            "gamma": [bound.value for bound in self.proven.gamma.values()],
            "gamma_lower": self.worst.gamma.tolist(),
            "gamma_floor": [bound.floor for bound in self.proven.gamma.values()],
            "sigma": [bound.value for bound in self.proven.sigma.values()],
            "sigma_lower": self.worst.sigma.tolist(),
            "sigma_floor": [bound.floor for bound in self.proven.sigma.values()],
            "envelope": list(self.proven.envelope.values()),
            "envelope_lower": self.worst.envelope.tolist(),
        }

    @cached_property
    def _checks(self) -> list[Check]:
        found, result = self._figures, [certificate_check(self.claim)]
        for k, name in enumerate(self.loop.outputs):
            gamma, sigma, envelope = (found[kind][k] for kind in _KINDS)
            detail = (
                f"never more than {at_most(envelope, self.loop.unit(name))} from the reference"
                f" model; gamma {at_most(gamma)} (simulated {at_least(found['gamma_lower'][k])}),"
                f" sigma {at_most(sigma)}"
            )
            result.append(Check(name, Outcome.INFORMATION, detail))
        held = all(
            (np.array(found[f"{k}_lower"]) <= INTEGRATION_ERROR * np.array(found[k])).all()
            for k in _KINDS
        )
        share = f"{'none' if held else 'SOME'} of {self.worst.runs}"
        detail = f"{share} simulated worst cases exceeded a bound"
        result.append(Check("Search", Outcome.of(held), detail))
        for scenario in self.scenarios:
            where = "inside the envelope" if scenario.inside else "outside the envelope"
            parts = [f"not covered, since {scenario.uncovered}" if scenario.uncovered else where]
            parts += [f"{goal}: {'yes' if met else 'NO'}" for goal, met in scenario.goals.items()]
            outcome = Outcome.INFORMATION if scenario.uncovered else Outcome.of(scenario.inside)
            result.append(Check(scenario.name, outcome, "; ".join(parts)))
        return result

    def _gammas(self, form: Form) -> list[float | None]:
        targets = map(weights_of, self.loop.outputs.values())
        bounds = (self.proven.by_form.get(("gamma", form, target)) for target in targets)
        return [bound.value if bound else None for bound in bounds]

    def _bounds_section(self) -> Section:
        found, rows = self._figures, []
        for k, name in enumerate(self.loop.outputs):
            for kind in _KINDS:
                upper, lower = found[kind][k], found[f"{kind}_lower"][k]
                unit = self.loop.unit(name) if kind == "envelope" else ""
                slack = f"{upper / lower:.2f}" if lower else ""
                label = name if kind == "gamma" else ""
                rows.append([label, kind, at_most(upper, unit), at_least(lower, unit), slack])
        by_form = zip(self.loop.outputs, *(self._gammas(form) for form in FORMS), strict=True)
        asked = self.loop.spec.analysis.form
        missing = ["no bound" if asked in (form, "best") else "not tried" for form in FORMS]
        forms = [
            [name, *(at_most(g) if g else word for g, word in zip(gammas, missing, strict=True))]
            for name, *gammas in by_form
        ]
        return Section(
            "Bounds",
            [
                "gamma bounds the error's energy and sigma its peak, both per unit of the"
                " references' L2 norm. The envelope bounds its peak for any references in range."
                " The true worst case lies between the proven and the simulated figure.",
                ReportTable(["Output", "Bound", "Proven", "Worst simulated", "Ratio"], rows),
                ReportTable(["gamma of", "Residual form", "Paper's decomposition"], forms),
            ],
        )


def _scenario_section(loop: ClosedLoop, scenario: ScenarioRun) -> Section:
    caption = "Each output (left) and its error (right), with the proven envelope shaded."
    if loop.spec.uncertainty:
        caption += " The uncertainty is the worst that the search found for the first output."
    blocks: list[Any] = [
        plots.picture(caption, partial(_draw_outputs, loop, scenario), len(loop.outputs), 2)
    ]
    run = scenario.run
    commands = zip(run.u.T, run.ideal.T, strict=True)
    series = dict(zip(loop.spec.ideal, commands, strict=True)) | scenario.shown
    caption = "Commands and other signals, with the network and in the reference model."
    blocks.append(plots.picture(caption, partial(_draw_series, run.t, series), len(series)))
    if scenario.uncovered:
        blocks.insert(0, f"The certificate does not cover this run, since {scenario.uncovered}.")
    if scenario.goals:
        rows = [[goal, "yes" if met else "no"] for goal, met in scenario.goals.items()]
        blocks.append(ReportTable(["Goal at the end", "Met"], rows))
    return Section(f"Scenario: {scenario.name}", blocks)


def _draw_outputs(loop: ClosedLoop, scenario: ScenarioRun, axes: Any) -> None:
    t, shading = scenario.run.t, {"color": plots.OURS, "alpha": 0.13, "linewidth": 0}
    thinned = slice(None, None, len(t) // 4000 + 1)
    for k, (name, row) in enumerate(loop.outputs.items()):
        model = scenario.run.model @ [row.get(node, 0.0) for node in loop.x]
        width, (left, right) = scenario.envelope[thinned, k], axes[k]
        if not scenario.uncovered:
            ends = model[thinned] - width, model[thinned] + width
            left.fill_between(t[thinned], *ends, label="envelope", **shading)
            right.fill_between(t[thinned], -width, width, **shading)
        _draw_pair(left, t, model + scenario.errors[:, k], model)
        plots.trace(right, t, scenario.errors[:, k], color=plots.OURS)
        left.set_ylabel(f"{name} ({loop.unit(name)})" if loop.unit(name) else name)
        right.set_ylabel("error")
    plots.label_time(axes)


def _draw_series(t: Any, series: dict[str, Any], axes: Any) -> None:
    for (panel,), (name, pair) in zip(axes, series.items(), strict=True):
        _draw_pair(panel, t, *pair)
        panel.set_ylabel(name[:24])
    plots.label_time(axes)


def _draw_pair(panel: Any, t: Any, true: Any, model: Any) -> None:
    plots.trace(panel, t, true, color=plots.OURS, linewidth=1.6, label="with the network")
    plots.trace(panel, t, model, color=plots.TRUTH, linestyle="--", label="reference model")
