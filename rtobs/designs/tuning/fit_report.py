"""The page that shows a fit: before and after, the residuals, and what the logs leave open."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rtobs.designs.health import HealthSummary
from rtobs.designs.runtime import estimate
from rtobs.designs.tuning.excerpts import VALIDATION_RESTARTS, sources_of
from rtobs.designs.tuning.filter_fit import Tuned
from rtobs.designs.tuning.findings import AFTER, BEFORE, FitSummary
from rtobs.designs.tuning.term_report import terms_section
from rtobs.report.accuracy import MOST_PLOTTED, accuracy_section
from rtobs.report.page import (
    Bullets,
    Check,
    Outcome,
    Page,
    Picture,
    ReportTable,
    Section,
    certificate_check,
)
from rtobs.report.plots import OTHERS, OURS, label, mark_logs, picture, trace_logs

_COLOURS = {BEFORE: OTHERS[0], AFTER: OURS}


def fit_page(findings: FitSummary) -> Page:
    fit = findings.fit
    design, logs = fit.design, fit.data.logs
    checks = [
        Check("Held out", Outcome.INFORMATION, findings.accuracy() + findings.caveat()),
        certificate_check(design.verify()),
        Check("Innovations", Outcome.INFORMATION, findings.innovations()),
        Check("Not determined", Outcome.INFORMATION, ", ".join(findings.undetermined) or "nothing"),
    ]
    healths = [
        HealthSummary(design.model, len(log)).add(log, estimate(design, log, details=True))
        for log in logs
    ]
    for title, health in zip(_titles(findings), healths, strict=True):
        if warnings := " ".join(health.warnings()):
            prefix = f"In {title}: " * bool(logs[1:])
            checks.append(Check("Health", Outcome.WARNING, prefix + warnings))
    sections = [
        _held_out(findings),
        *([terms_section(fit.learned, design.model, logs)] if fit.learned else []),
        *([_values(findings)] if findings.tuned else []),
        *([_residuals(findings)] if design.model.sensors else []),
        *_accuracies(findings, healths),
        *([Section("Notes", [Bullets("From the design", design.notes)])] if design.notes else []),
    ]
    rows = sum(map(len, fit.data.logs))
    return Page(
        design.model.name, f"{design.estimator.title}, tuned on {rows:,} rows", checks, sections
    )


def _titles(findings: FitSummary) -> list[str]:
    """Of each log, or piece of one."""
    logs = findings.fit.data.logs
    sources = sources_of(logs)
    return [
        f"log {source + 1}"
        + f" ({log.name})" * bool(log.name)
        + f" from {log.t[0]:g} s" * (sources.count(source) > 1)
        for source, log in zip(sources, logs, strict=True)
    ]


def _accuracies(findings: FitSummary, healths: list[HealthSummary]) -> Iterator[Section]:
    fit, first = findings.fit, 0
    for title, log, health in zip(_titles(findings), fit.data.logs, healths, strict=True):
        runs = reversed(findings.runs.items())
        estimates = {name: run.x[first : first + len(log)].astype(float) for name, run in runs}
        first += len(log)
        section = accuracy_section(fit.design.model, log, estimates, "this log of the fit")
        flags = [Bullets("Flags", health.lines())] * bool(health.flagged)
        yield Section(
            section.title + f", {title}" * bool(fit.data.logs[1:]), [*section.blocks, *flags]
        )


def _held_out(findings: FitSummary) -> Section:
    fit = findings.fit
    before, after, rows = fit.score_before, fit.score, []
    for key, title in (
        ("rmse", "RMSE of {}"),
        ("error_over_std", "Error of {} over its reported std"),
        ("innovation", "Mean absolute innovation of {}"),
    ):
        earlier = getattr(before, key, {})
        for name, size in getattr(after, key).items():
            unit = fit.design.model.error_unit(name) * (key != "error_over_std")
            was = f"{earlier[name]:.3g}" if name in earlier else ""
            rows.append([title.format(name), unit, was, f"{size:.3g}"])
    # The filter that measured these already had the learned terms, so it has no "before".
    if fit.filter and fit.is_tuned and not fit.learned:
        losses = (f"{loss:.3f}" for loss in fit.filter.held_loss)
        rows.append(["Negative log-likelihood per sample", "", *losses])
    text = "A quarter of each column's samples was held out, and served only to choose among fits."
    if fit.learned:
        text += " The learned terms have seen them, and are judged in the next section."
    if after.rmse and fit.filter:
        text += (
            f" Estimates are scored over each whole log, and over {VALIDATION_RESTARTS} restarts"
            " from errors of initial_std."
        )
    return Section(
        "Before and after", [text, ReportTable(["Held out", "Unit", BEFORE, AFTER], rows)]
    )


def _values(findings: FitSummary) -> Section:
    rows = [
        [
            tuned.variable.title,
            f"{tuned.variable.given:.6g}",
            f"{findings.value(tuned):.6g}",
            _certainty(findings, tuned),
        ]
        for tuned in findings.tuned
    ]
    text = (
        "The design stores these in its spec. Standard errors are approximate, and too small where"
        " the model is wrong. A value is not determined if the logs fit about as well with it"
        " several times larger or smaller, perhaps offset by another; take it from elsewhere, or"
        " record a run that excites it. One that is bounded on one side has moved only as far as"
        " the logs demand."
    )
    return Section("Values", [ReportTable(["Value", BEFORE, AFTER, "Standard error"], rows), text])


def _certainty(findings: FitSummary, tuned: Tuned) -> str:
    if not tuned.is_determined:
        return "not determined"
    if findings.value(tuned) == tuned.variable.given:
        return "kept as given"
    if tuned.is_shared:
        return "unknown, since a network can do its job"
    if tuned.standard_error is None:
        return "bounded on one side" * bool(findings.fit.filter)
    return f"{tuned.standard_error:.2g}"


def _residuals(findings: FitSummary) -> Section:
    model = findings.fit.design.model
    rows = [
        [
            name,
            title,
            f"{r.rms:.3g}",
            f"{r.autocorrelation[0]:.2f}",
            f"{'yes' if r.is_white else 'no'} (p = {r.whiteness:.2f})",
            ""
            if r.size_ratio is None
            else f"{'yes' if r.is_consistent else 'no'} ({r.size_ratio:.2f})",
        ]
        for name in model.sensors
        for title, by_sensor in findings.residuals.items()
        if (r := by_sensor.get(name))
    ]
    text = (
        "With a right model, innovations are white (Ljung-Box test) and consistent: their size"
        " over the predicted size is 1. Correlation means that the model misses something. Tuning"
        " on truth then gives up consistency for accuracy."
    )
    if not findings.fit.design.estimator.supports.covariance:
        text += (
            " This kind predicts no size, so consistency is that of an EKF with its noise levels."
        )
    header = ["Sensor", "With", "RMS", "Correlation at lag 1", "White", "Consistent"]
    blocks: list[str | ReportTable | Picture] = [text, ReportTable(header, rows)]
    if shown := [*findings.residuals[AFTER]][:MOST_PLOTTED]:
        caption = "Innovations once settled, and their autocorrelation with its 99% band."
        blocks.append(picture(caption, lambda axes: _draw(axes, findings, shown), len(shown), 2))
    return Section("Residuals", blocks)


def _draw(axes: Any, findings: FitSummary, sensors: list[str]) -> None:
    logs, model = findings.fit.data.logs, findings.fit.design.model
    settled = np.concatenate([np.arange(len(log)) >= len(log) // 10 for log in logs])
    y, lengths = np.vstack([log.y for log in logs]), [len(log) for log in logs]
    for (over_time, by_lag), name in zip(axes, sensors, strict=True):
        j = model.sensors.index(name)
        for title, run in findings.runs.items():
            assert run.innovation is not None
            values = np.where(settled & ~np.isnan(y[:, j]), run.innovation[:, j], np.nan)
            parts = np.split(values, np.cumsum(lengths)[:-1])
            trace_logs(over_time, parts, model.dt, color=_COLOURS[title], linewidth=0.6)
            if residuals := findings.residuals[title].get(name):
                lags = np.arange(len(residuals.autocorrelation)) + 1
                by_lag.plot(
                    lags, residuals.autocorrelation, ".-", color=_COLOURS[title], label=title
                )
        band = 2.58 / findings.residuals[AFTER][name].samples ** 0.5
        by_lag.axhspan(-band, band, color="#d5dae1")
        by_lag.locator_params(axis="x", integer=True)
        over_time.set_ylabel(label(name, model.error_unit(name)))
        by_lag.set_ylabel("correlation")
    mark_logs(axes[:, 0], lengths, [source + 1 for source in sources_of(logs)], model.dt)
    axes[-1, 1].set_xlabel("lag (samples)")
    legend = axes[0, 1].get_legend_handles_labels()
    axes[0, 0].figure.legend(*legend, loc="outside upper center", ncols=2)
