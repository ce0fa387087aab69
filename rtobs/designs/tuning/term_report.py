"""The part of the fit's page that shows each learned term, where it was seen, and its cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Program
from rtobs.designs.tuning.learning.learner import Learned, LearnedTerm
from rtobs.hil.board import DEFAULT_BOARD
from rtobs.hil.calls import Calls
from rtobs.hil.latency import Latency
from rtobs.hil.session import run_on_board
from rtobs.hil.worst_step import WorstStep
from rtobs.model.dynamics import sampled
from rtobs.model.model import Model, symbols
from rtobs.model.spec import Spec
from rtobs.report.page import Picture, ReportTable, Section
from rtobs.report.plots import OTHERS, OURS, TRUTH, picture

_MOST_PANELS, _POINTS, _TIMED_CALLS = 6, 300, 50
_COVERAGE = "#c5ccd6"


def terms_section(learned: Learned, model: Model) -> Section:
    kept = [term for term in learned.terms if term.is_kept]
    cycles = _cycles(model, kept)
    rows = [
        [
            term.name,
            _shape(model, term),
            f"{name}, {model.error_unit(name)}".rstrip(", "),
            f"{term.error_without.get(name, np.nan):.3g}",
            f"{size:.3g}",
            cycles.get(term.name, ""),
        ]
        for term in learned.terms
        for name, size in term.error_with.items()
    ]
    header = ["Term", "Kept as", "Error of", "Without it", "With it", "Cycles per call"]
    text = (
        f"These are RMS errors of predictions with a memory of {learned.memory:,.0f} steps, on"
        f" {'whole logs' if learned.by_log else 'blocks of rows'} left out in turn. Without a term,"
        " a network is zero, a table has the spec's values, and all else is fitted again. Cycles"
        f" are modelled for {DEFAULT_BOARD}, and leave out the slopes that a filter also needs."
    )
    pictures = [_picture(learned.given, model, term) for term in kept]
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


def _picture(given: Spec, model: Model, term: LearnedTerm) -> Picture:
    arguments, results = _call(model, term)
    table = model.spec.tables.get(term.name)

    def values(points: Floats, of: Exprs = results) -> Floats:
        return sampled(of, dict(zip(arguments, points.T, strict=True)))

    names = term.argument_names
    if table and table.z is not None:
        caption = f"The map {term.name}, with dots where the logs went, and its curves."
        return picture(
            caption, partial(_draw_map, term, names, table.x, table.y, values), 1, 2, 3.0
        )
    limits = [(table.x[0], table.x[-1])] if table else model.spec.networks[term.name].limits or []
    shown, outputs = min(len(names), _MOST_PANELS), min(len(results), _MOST_PANELS)

    def draw(axes: Any) -> None:
        for (i, j), panel in np.ndenumerate(axes):
            points = np.tile(np.median(term.arguments, axis=0), (_POINTS, 1))
            points[:, j] = np.linspace(*limits[j], _POINTS)
            counts = panel.twinx()
            counts.hist(term.arguments[:, j], 50, color=_COVERAGE, alpha=0.6)
            counts.set(axisbelow=True, ylim=(0, 3 * counts.get_ylim()[1]))
            counts.axis("off")
            panel.set(zorder=counts.get_zorder() + 1, facecolor="none")
            if len(names) > 1:
                seen = values(term.arguments)[:, i]
                panel.plot(term.arguments[:, j], seen, ".", color=OTHERS[0], markersize=1)
            if table:
                panel.plot(table.x, given.tables[term.name].y, "--", color=OTHERS[0])
            panel.plot(points[:, j], values(points)[:, i], color=OURS, linewidth=1.5)
            axes[-1, j].set_xlabel(names[j])
            axes[i, 0].set_ylabel(term.name + f"[{i}]" * (len(results) > 1))

    caption = f"{term.name}, over a histogram of where the logs went."
    if len(names) > 1:
        caption += " Lines have the other arguments at their medians, and dots are along the logs."
    caption += " The spec's values are dashed." * bool(table)
    return picture(caption, draw, outputs, shown, 2.2)


def _draw_map(
    term: LearnedTerm, names: list[str], x: list[float], y: list[float], values: Any, axes: Any
) -> None:
    ((surface, curves),) = axes
    fine = [np.linspace(knots[0], knots[-1], 80) for knots in (x, y)]
    grid = np.stack(np.meshgrid(*fine), axis=-1)
    colours = surface.pcolormesh(*fine, values(grid.reshape(-1, 2)).reshape(80, 80), cmap="YlGnBu")
    surface.figure.colorbar(colours, ax=surface, label=term.name)
    surface.plot(*term.arguments.T, ".", color=OTHERS[0], markersize=1)
    surface.plot(*np.meshgrid(x, y), "+", color=TRUTH, markersize=4)
    surface.set(xlabel=names[0], ylabel=names[1])
    for level in y[:: 1 + (len(y) - 1) // 8]:
        curves.plot(x, values(np.c_[x, np.full(len(x), level)]), ".-", label=f"{level:g}")
    curves.set(xlabel=names[0], ylabel=term.name)
    curves.legend(title=names[1], loc="center left", bbox_to_anchor=(1, 0.5))
