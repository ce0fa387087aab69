"""The report's figure of every estimator against the truth, from the very start of a run."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from rtobs.base.floats import Floats
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.report.accuracy import MOST_PLOTTED
from rtobs.report.page import Section
from rtobs.report.plots import OTHERS, OURS, TRUTH, label_time, picture, trace

_START_SHARE = 0.1


def trajectories_section(model: Model, log: Log, estimates: Mapping[str, Floats]) -> Section:
    """`estimates` has the design first."""
    states, inputs = model.states[:MOST_PLOTTED], model.inputs[:MOST_PLOTTED]
    cut = max(1, int(_START_SHARE * len(log)))

    def draw_states(axes: Any) -> None:
        for i, row in enumerate(axes):
            for panel, part in zip(row, (slice(cut), slice(cut, None)), strict=True):
                t, true = log.t[part], log.truth[part, i]
                trace(panel, t, true, color=TRUTH, linestyle="--", label="Truth", zorder=4)
                for k, (title, colour) in enumerate(zip(estimates, cycle((OURS, *OTHERS)))):
                    x = estimates[title][part, i]
                    trace(panel, t, x, color=colour, label=title, zorder=3 - 0.1 * k)
            row[0].set_ylabel(f"{states[i]}\n{model.spec.states[states[i]].unit}"[:48].strip())
        label_time(axes)

    def draw_inputs(axes: Any) -> None:
        for j, (panel,) in enumerate(axes):
            trace(panel, log.t, log.u[:, j], color=OURS)
            panel.set_ylabel(f"{inputs[j]}\n{model.spec.inputs[inputs[j]].unit}"[:48].strip())
        label_time(axes, legend=False)

    pictures = [picture("Every estimator: its start, and the rest.", draw_states, len(states), 2)]
    if inputs:
        pictures.append(picture("The inputs.", draw_inputs, len(inputs)))
    return Section("Trajectories", pictures)
