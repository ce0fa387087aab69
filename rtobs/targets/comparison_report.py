"""A comparison of kinds as one table, one plot and a recommendation."""

from typing import Any

import numpy as np

from rtobs.designs.budget import BoardCost
from rtobs.report.page import Bullets, Check, Outcome, Page, ReportTable, Section
from rtobs.report.plots import OTHERS, OURS, picture
from rtobs.targets.comparison import EQUALLY_ACCURATE, Comparison, Entry

_NO_TRUTH = " With no truth, innovations stand in for the error, and understate the differences."


def comparison_table(comparison: Comparison) -> ReportTable:
    """A column per kind."""
    entries = comparison.entries
    first, costs = entries[0].score, [entry.cost for entry in entries]
    rows = []
    for name in first.measures:
        unit = comparison.model.error_unit(name)
        title = (
            f"{'RMSE' if first.rmse else 'Mean innovation'} of {name}{f' ({unit})' * bool(unit)}"
        )
        rows.append([title, *(f"{e.score.measures.get(name, np.nan):.3g}" for e in entries)])
    rows.append(["Error over the best", *(f"{ratio:.2f}" for ratio in _ratios(entries))])
    rows.append(["Certified", *("yes" if entry.certificate else "no" for entry in entries)])
    rows += cost_rows(costs)
    misses = (f"no: {', '.join(cost.failures)}" if cost.failures else "yes" for cost in costs)
    return ReportTable(
        ["", *(entry.kind for entry in entries)], [*rows, ["Within budget", *misses]]
    )


def cost_rows(costs: list[BoardCost]) -> list[list[str]]:
    rows = []
    for title, key, layout in (
        ("Cycles per step", "cycles", ",.0f"),
        ("Bound on all paths, cycles", "bound_cycles", ","),
        ("Step (us)", "us", ",.1f"),
        ("Flash (bytes)", "flash_bytes", ","),
        ("RAM (bytes)", "ram_bytes", ","),
    ):
        values = [getattr(cost, key) for cost in costs]
        if any(value is not None for value in values):
            rows.append([title, *("" if v is None else format(v, layout) for v in values)])
    return rows


def method(comparison: Comparison) -> str:
    return (
        f"The errors are from {comparison.origin}. The costs are for the worst step on"
        f" {comparison.board} (timing: {comparison.entries[0].cost.method}). The budget is judged"
        " on the modelled bound over all paths, where there is one."
    ) + ("" if comparison.entries[0].score.rmse else _NO_TRUTH)


def recommendation(comparison: Comparison) -> str:
    chosen, entries = comparison.recommended, comparison.entries
    if chosen is None:
        return "No kind meets the budget. Relax [budget], lengthen dt, or choose a faster board."
    text = (
        f'Use kind = "{chosen.kind}": the cheapest{" certified" * bool(chosen.certificate)} kind'
        f" within {EQUALLY_ACCURATE:.0%} of the best accuracy that the budget allows."
    )
    certified = [entry for entry in entries if entry.certificate and not entry.cost.failures]
    if not chosen.certificate:
        text += " It is not certified"
        if safe := min(certified, key=lambda entry: entry.score.loss, default=None):
            ratio = np.exp(safe.score.loss - chosen.score.loss)
            text += f"; {safe.kind} is, at {ratio:.2f} times the error"
        text += "."
    return text


def comparison_page(comparison: Comparison) -> Page:
    entries = comparison.entries
    caption = "Error against cost. Filled marks are certified, and crossed ones miss the budget."
    figure = picture(caption, lambda axes: _draw(axes[0], comparison), 1, 3)
    lists = {
        "Certificates": [f"{e.kind}: {e.certificate}." for e in entries if e.certificate],
        "Left out": [f"{kind}: {reason}" for kind, reason in comparison.left_out.items()],
        "Notes": [f"{entry.kind}: {note}" for entry in entries for note in entry.design.notes],
    }
    details = [Bullets(title, lines) for title, lines in lists.items() if lines]
    outcome = Outcome.of(comparison.recommended is not None)
    return Page(
        comparison.model.name,
        f"estimators compared on {comparison.board}",
        [Check("Recommendation", outcome, recommendation(comparison))],
        [
            Section("Side by side", [method(comparison), comparison_table(comparison), figure]),
            *([Section("Details", details)] if details else []),
        ],
    )


def _ratios(entries: list[Entry]) -> list[float]:
    """The geometric mean over the scored states."""
    best = min(entry.score.loss for entry in entries)
    return [float(np.exp(entry.score.loss - best)) for entry in entries]


def _draw(axes: Any, comparison: Comparison) -> None:
    entries = comparison.entries
    speed = ("cycles per step", "cycles") if entries[0].cost.cycles else ("step (us)", "us")
    costs = speed, ("flash (bytes)", "flash_bytes"), ("RAM (bytes)", "ram_bytes")
    for panel, (title, key) in zip(axes, costs, strict=True):
        marks = zip(entries, _ratios(entries), (OURS, *OTHERS * 2), "osD^vP", strict=False)
        for entry, ratio, colour, marker in marks:
            place = getattr(entry.cost, key) or np.nan, ratio
            face = colour if entry.certificate else "none"
            panel.plot(*place, marker, color=colour, mfc=face, ms=8, label=entry.kind)
            if entry.cost.failures:
                panel.plot(*place, "x", color="black", ms=13)
        panel.set_xlabel(title)
        panel.margins(0.15, 0.2)
        panel.set_xlim(left=0)
    axes[0].set_ylabel("error over the best")
    axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
