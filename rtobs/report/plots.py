"""Figures for reports, in one style."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rtobs.base.floats import Floats
from rtobs.report.page import Picture

TRUTH, OURS, FAINT = "#1c2430", "#0b6bcb", "#9aa4b2"
OTHERS = ("#e08a1e", "#7b4fb5", "#17753d", "#b3261e")
_BUCKETS, _MOST_MARKED = 2000, 24
_LARGEST_TIME = 1e5
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "lines.linewidth": 1.0,
    "text.parse_math": False,  # A unit with a dollar sign stays text.
}


def picture(
    caption: str, draw: Callable[[Any], None], rows: int = 1, columns: int = 1, height: float = 1.7
) -> Picture:
    """`draw` gets the axes, as an array of that shape. Each row is `height` inches high."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 0.9 + height * rows), layout="constrained")
        draw(figure.subplots(rows, columns, squeeze=False))
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
    return Picture(base64.b64encode(image.getvalue()).decode(), caption)


def time_origin(start: float) -> float:
    """What to take from a log's times before they are drawn. Nobody can read seconds since 1970."""
    return start if abs(start) > _LARGEST_TIME else 0.0


def time_label(origin: float) -> str:
    return f"time (s) from {origin:.1f}" if origin else "time (s)"


def label_time(axes: Any, legend: bool = True, origin: float = 0.0) -> None:
    """Name the bottom row's axes, and set the first panel's legend above them all."""
    for panel in axes[-1]:
        panel.set_xlabel(time_label(origin))
    if legend:
        keys = axes[0, 0].get_legend_handles_labels()
        axes[0, 0].figure.legend(*keys, loc="outside upper center", ncols=3)


def label(name: str, unit: str) -> str:
    return f"{name} ({unit})"[:48] if unit else name[:48]


def trace_logs(axes: Any, logs: Sequence[Floats], dt: float, **style: Any) -> None:
    """A series from each log, end to end."""
    for values, first in zip(logs, np.cumsum([0, *map(len, logs)]), strict=False):
        trace(axes, dt * (first + np.arange(len(values))), values, **style)
        style.pop("label", None)


def mark_logs(axes: Any, lengths: Sequence[int], numbers: Sequence[int], dt: float) -> None:
    """Part and number the logs of `trace_logs`, in a column of panels."""
    edges = dt * np.cumsum([0, *lengths])
    axes[-1].set_xlabel("time (s), log after log" if lengths[1:] else "time (s) from the start")
    if 1 < len(lengths) <= _MOST_MARKED:
        for panel, edge in product(axes, edges[1:-1]):
            panel.axvline(edge, color=FAINT)
        top = axes[0].secondary_xaxis("top")
        top.set_xticks((edges[1:] + edges[:-1]) / 2, [str(number) for number in numbers])
        top.tick_params(length=0)
        top.spines["top"].set_visible(False)


def trace(axes: Any, t: Floats, values: Floats, **style: Any) -> None:
    """Plot a series of any length, keeping its peaks and bridging its gaps."""
    t, values = t[np.isfinite(values)], values[np.isfinite(values)]
    if len(t) > 2 * _BUCKETS:
        starts = np.linspace(0, len(t), _BUCKETS, endpoint=False).astype(int)
        extremes = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        t, values = np.repeat(t[starts], 2), np.column_stack(extremes).ravel()
    axes.plot(t, values, **style)
