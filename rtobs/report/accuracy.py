"""The sections that set the estimate against the truth and against simpler estimators."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.logs.accuracy import SETTLING_SHARE, errors, rmse
from rtobs.logs.log import Log
from rtobs.model.entries import whole_name
from rtobs.model.model import Model
from rtobs.report.page import Bullets, Picture, ReportTable, Section
from rtobs.report.plots import OTHERS, OURS, TRUTH, label, label_time, picture, time_origin, trace

MOST_PLOTTED = 12
_START_SHARE = 0.1


def accuracy_section(
    model: Model, log: Log, estimates: Mapping[str, Floats], origin: str
) -> Section:
    """`estimates` has the design first, then its baselines; `origin` says what the log is."""
    scores = {title: rmse(model, x, log.truth) for title, x in estimates.items()}
    (_, ours), *others = scores.items()
    blocks: list[str | Bullets | ReportTable | Picture] = [
        f"Root-mean-square error on {origin}, after its first tenth."
        if ours
        else f"There is no ground truth in {origin}, so no error can be given."
    ]
    if ours:
        ratio = ["Ratio to the best of those" if others[1:] else "Ratio"] * bool(others)
        header = ["State", "Unit", *scores, *ratio]
        rows = []
        for name, error in ours.items():
            best = min((score[name] for _, score in others), default=None)
            ratio = [] if best is None else [f"{error / best:.2f}" if best else ""]
            cells = (f"{score[name]:.3g}" for score in scores.values())
            rows.append([name, model.error_unit(name), *cells, *ratio])
        blocks.append(ReportTable(header, rows))
    shown = min(len(model.scored), MOST_PLOTTED)
    caption = "Each state's estimate" + (", and its error once settled." if ours else ".")
    if shown < len(model.scored):
        caption += f" The first {shown} states are drawn."
    blocks.append(
        picture(caption, lambda axes: _draw(axes, model, log, estimates), shown, 1 + bool(ours))
    )
    return Section("Accuracy", blocks)


def trajectories_section(model: Model, log: Log, estimates: Mapping[str, Floats]) -> Section:
    """Every estimator against the truth, from the very start. `estimates` has the design first."""
    states, inputs = model.states[:MOST_PLOTTED], model.inputs[:MOST_PLOTTED]
    log, origin = _on_readable_clock(log)
    cut = max(1, int(_START_SHARE * len(log)))

    def draw_states(axes: Any) -> None:
        for i, row in enumerate(axes):
            for panel, part in zip(row, (slice(cut), slice(cut, None)), strict=True):
                t, true = log.t[part], log.truth[part, i]
                trace(panel, t, true, color=TRUTH, linestyle="--", label="Truth", zorder=4)
                for k, (title, colour) in enumerate(zip(estimates, cycle((OURS, *OTHERS)))):
                    x = estimates[title][part, i]
                    trace(panel, t, x, color=colour, label=title, zorder=3 - 0.1 * k)
            row[0].set_ylabel(label(states[i], model.spec.states[states[i]].unit))
        label_time(axes, origin=origin)

    def draw_inputs(axes: Any) -> None:
        for j, (panel,) in enumerate(axes):
            trace(panel, log.t, log.u[:, j], color=OURS)
            panel.set_ylabel(label(inputs[j], model.spec.inputs[inputs[j]].unit))
        label_time(axes, legend=False, origin=origin)

    pictures = [picture("Every estimator: its start, and the rest.", draw_states, len(states), 2)]
    if inputs:
        pictures.append(picture("The inputs.", draw_inputs, len(inputs)))
    return Section("Trajectories", pictures)


def _on_readable_clock(log: Log) -> tuple[Log, float]:
    origin = time_origin(log.t[0])
    return replace(log, t=log.t - origin), origin


def _draw(axes: Any, model: Model, log: Log, estimates: Mapping[str, Floats]) -> None:
    log, origin = _on_readable_clock(log)
    start, own = int(SETTLING_SHARE * len(log)), next(iter(estimates.values()))
    for i, row in enumerate(axes):
        name, missed = model.scored[i], errors(model, own, log.truth)[:, i]
        entries = [k for k, state in enumerate(model.states) if name in (state, whole_name(state))]
        ours = own[:, entries]
        unit = model.error_unit(name) if name in model.states else "w, x, y, z"
        row[0].set_ylabel(label(name, unit))
        for column in ours.T:
            trace(row[0], log.t, column, color=OURS)
        if np.isnan(log.truth[:, entries]).all():
            for unused in row[1:]:  # The estimate takes the whole width.
                unused.remove()
                row[0].set_subplotspec(row[0].get_gridspec()[i, :])
            continue
        truth = ours - missed[:, None]  # Angles on the estimate's turn.
        if name not in model.states:  # And a rotation with the estimate's sign.
            truth = log.truth[:, entries]
            truth = truth * np.sign((truth * ours).sum(axis=1, keepdims=True))
        for column in truth.T:
            trace(row[0], log.t, column, color=TRUTH, linestyle="--")
        # The first steps can swing far enough to flatten all the rest.
        settled = np.r_[truth, ours[start:]]
        low, high = np.nanmin(settled), np.nanmax(settled)
        if low < high:
            row[0].set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
        for k, x in enumerate(estimates.values()):
            error = errors(model, x, log.truth)[start:, i]
            colour = OTHERS[(k - 1) % len(OTHERS)] if k else OURS
            trace(row[1], log.t[start:], error, color=colour, zorder=3 - 0.1 * k, linewidth=0.8)
        row[1].set_ylabel("error" if name in model.states else "error, rad")
    label_time(axes, legend=False, origin=origin)
    styles = [{"color": colour} for colour in (OURS, *OTHERS * len(estimates))]
    keys = dict(zip(estimates, styles, strict=False)) | {
        "Truth": {"color": TRUTH, "linestyle": "--"}
    }
    names = list(keys) if len(axes[0]) > 1 else list(keys)[:1]
    handles = [axes[0, 0].plot([], [], **keys[name])[0] for name in names]
    axes[0, 0].figure.legend(handles, names, loc="outside upper center", ncols=4)
