"""The part of the fit's page that shows each learned term, where it was seen, and its cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Program
from rtobs.designs.tuning.excerpts import sources_of
from rtobs.designs.tuning.learning.free_terms import FreeTable
from rtobs.designs.tuning.learning.learner import Learned, LearnedTerm
from rtobs.hil.board import DEFAULT_BOARD
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.session import run_on_board
from rtobs.hil.worst_step import WorstStep
from rtobs.logs.log import Log
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model, symbols
from rtobs.model.spec import Spec, Table
from rtobs.report.page import Picture, ReportTable, Section
from rtobs.report.plots import FAINT, OTHERS, OURS, label, mark_logs, picture, trace_logs

_MOST_PANELS, _POINTS, _TIMED_CALLS = 6, 300, 50
_COVERAGE = "#c5ccd6"


def terms_section(learned: Learned, model: Model, logs: Sequence[Log]) -> Section:
    kept = [term for term in learned.terms if term.is_kept]
    cycles = _cycles(model, kept)
    rows = [
        [
            term.name,
            _shape(model, term),
            label(name, model.error_unit(name)),
            f"{term.error_without.get(name, np.nan):.3g}",
            f"{size:.3g}",
            cycles.get(term.name, ""),
        ]
        for term in learned.terms
        for name, size in term.error_with.items()
    ]
    header = ["Term", "Kept as", "Error of", "Without it", "With it", "Cycles per call"]
    text = (
        f"These are RMS errors on {'whole logs' if learned.by_log else 'blocks of rows'} that were"
        f" left out in turn. The model predicts them with so little help from the samples that an"
        f" error lasts for about {learned.memory:,.0f} steps. Without a term, a network is zero, a"
        " table has the spec's values, and all else is fitted again. Cycles are modelled for"
        f" {DEFAULT_BOARD}, and leave out the slopes that a filter also needs."
    )
    pictures = [_picture(learned.given, model, term) for term in kept]
    pictures += [_predictions(model, kept, logs)] if kept else []
    return Section("Learned terms", [text, ReportTable(header, rows), *pictures])


def _shape(model: Model, term: LearnedTerm) -> str:
    if not term.is_kept:
        return "not kept"
    if table := model.spec.tables.get(term.name):
        return f"table of {len(table.x)}" + f" by {len(table.y)}" * (table.z is not None)
    own = model.spec.networks[term.name]
    widths = term.arguments.shape[1], *(own.hidden or ()), own.outputs or 1
    return f"{'-'.join(map(str, widths))} {own.activation} network"


def _call(model: Model, term: LearnedTerm) -> tuple[Exprs, Exprs]:
    """Symbols for the arguments, and the results."""
    arguments = symbols(f"argument {k}" for k in range(term.arguments.shape[1]))
    scope = Model(model.spec).scope  # A scope remembers its calls.
    return arguments, as_exprs(scope.functions[term.name][1](*arguments)).ravel()


def _cycles(model: Model, terms: Sequence[LearnedTerm]) -> dict[str, str]:
    program, script = Program("terms", model.precision), []

    def record(arguments: Exprs, results: Exprs, at: Array, out: Array) -> None:
        out.write(substitute(results, dict(zip(arguments, at.read(), strict=True))))

    try:
        for k, term in enumerate(terms):
            arguments, results = _call(model, term)
            sizes = {"at": len(arguments)}, {"out": len(results)}
            program.function(f"term{k}", partial(record, arguments, results), *sizes)
            points = term.arguments[:: 1 + len(term.arguments) // _TIMED_CALLS]
            script.append(Calls({f"term{k}": [points]}))
        latency = Latency(run_on_board(program, script)) if terms else None
    except (CheckFailed, InputError):  # The report is of use without a compiler too.
        return {}
    steps = {t.name: WorstStep.of(latency, [[f"term{k}"]]) for k, t in enumerate(terms) if latency}
    return {name: f"{step.cycles:,.0f}" for name, step in steps.items() if step.cycles}


def _predictions(model: Model, terms: Sequence[LearnedTerm], logs: Sequence[Log]) -> Picture:
    panels = [(term, name) for term in terms for name in [*term.missed_with][:2]][:_MOST_PANELS]
    lengths = [len(log) for log in logs]

    def draw(axes: Any) -> None:
        for (panel,), (term, name) in zip(axes, panels, strict=True):
            for title, colour, missed in (
                ("Without the term", OTHERS[0], term.missed_without),
                ("With it", OURS, term.missed_with),
            ):
                parts = np.split(missed[name], np.cumsum(lengths)[:-1])
                trace_logs(panel, parts, model.dt, color=colour, label=title, linewidth=0.7)
            panel.set_ylabel(f"{term.name[:24]}:\n{label(name, model.error_unit(name))}")
        mark_logs(axes[:, 0], lengths, [source + 1 for source in sources_of(logs)], model.dt)
        keys = axes[0, 0].get_legend_handles_labels()
        axes[0, 0].figure.legend(*keys, loc="outside upper center", ncols=2)

    return picture("The errors of prediction that the table sums up.", draw, len(panels), 1, 1.4)


def _picture(given: Spec, model: Model, term: LearnedTerm) -> Picture:
    arguments, results = _call(model, term)
    table = given.tables.get(term.name)

    def values(points: Floats) -> Floats:
        return sampled(results, dict(zip(arguments, points.T, strict=True)))

    signals = *model.inputs, *model.states
    names = [label(n, model.unit(n) if n in signals else "") for n in term.argument_names]
    if table and table.z is not None:
        caption = (
            f"The map {term.name}, with dots where the logs went, and its curves. A hollow point"
            " has no sample in any cell beside it. The spec's values are dashed."
        )
        return picture(caption, partial(_draw_map, term, names, table, values), 1, 2, 2.6)
    limits = model.spec.networks[term.name].limits if not table else [(table.x[0], table.x[-1])]
    shown, outputs = min(len(names), _MOST_PANELS), min(len(results), _MOST_PANELS)

    def draw(axes: Any) -> None:
        for (i, j), panel in np.ndenumerate(axes):
            assert limits
            seen = term.arguments[:, j]
            points = np.tile(np.median(term.arguments, axis=0), (_POINTS, 1))
            points[:, j] = np.linspace(*limits[j], _POINTS)
            # By the root of the counts, so that a place which the logs only crossed still shows.
            counts, edges = np.histogram(seen, 50)
            heights, strip = 0.12 * np.sqrt(counts / counts.max()), panel.get_xaxis_transform()
            panel.bar(
                edges[:-1], heights, np.diff(edges), align="edge", color=_COVERAGE, transform=strip
            )
            if len(names) > 1:
                panel.plot(seen, values(term.arguments)[:, i], ".", color=OTHERS[0], markersize=1)
            if table:
                panel.plot(table.x, table.y, "--", color=FAINT)
                panel.plot(table.x, model.spec.tables[term.name].y, "o", color=OURS, markersize=3)
            panel.plot(points[:, j], values(points)[:, i], color=OURS, linewidth=1.5)
            low, high = panel.get_ylim()
            panel.set_ylim(low - 0.14 * (high - low), high)
            axes[-1, j].set_xlabel(names[j])
            axes[i, 0].set_ylabel(term.name + f"[{i}]" * (len(results) > 1))

    caption = f"The term {term.name}, over bars that show where the logs went."
    if len(names) > 1:
        caption += " Lines have the other arguments at their medians, and dots are along the logs."
    caption += " The spec's values are dashed." * bool(table)
    return picture(caption, draw, outputs, shown, 2.2)


def _draw_map(term: LearnedTerm, names: list[str], table: Table, values: Any, axes: Any) -> None:
    ((surface, curves),), x, y = axes, np.array(table.x), table.y
    fine = [np.linspace(knots[0], knots[-1], 120) for knots in (x, y)]
    heights = values(np.stack(np.meshgrid(*fine), axis=-1).reshape(-1, 2)).reshape(120, 120)
    surface.figure.colorbar(surface.contourf(*fine, heights, 12), ax=surface)
    surface.plot(*term.arguments.T, ".", color="white", markersize=0.8)
    surface.set(xlabel=names[0], ylabel=names[1], xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    surface.set_title(term.name)
    is_seen, given = FreeTable(term.name, table).touched(term.arguments), np.array(table.z)
    levels = range(0, len(y), 1 + (len(y) - 1) // 8)
    for k, colour in zip(
        levels, colormaps["plasma"](np.linspace(0, 0.85, len(levels))), strict=True
    ):
        fitted, own = values(np.c_[x, np.full(len(x), y[k])])[:, 0], is_seen[:, k]
        curves.plot(
            x, given[:, k], "--", color=FAINT if np.ptp(given, axis=1).max() == 0 else colour
        )
        curves.plot(x, fitted, "o-", color=colour, markersize=4, mfc="white")
        curves.plot(x[own], fitted[own], "o", color=colour, markersize=4, label=f"{y[k]:g}")
    curves.set(xlabel=names[0], ylabel=term.name)
    curves.legend(title=names[1], loc="center left", bbox_to_anchor=(1, 0.5))
