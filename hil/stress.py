"""Inputs that drive a step down its rare paths, made from ordinary ones."""

from collections.abc import Iterator, Mapping

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.numba_printer import Buffer
from rtobs.codegen.precision import FLOAT32, Precision

ROWS = 24
_SCALES = (10.0, 1e3, 1e6, 1e15)


def stress_signals(signals: Mapping[str, Buffer], precision: Precision) -> dict[str, Floats]:
    """One sequence of cases. Each spoils one argument, and leaves the others ordinary."""
    rng = np.random.default_rng(0)
    precision = FLOAT32 if precision.is_fixed else precision  # The signals are in real units.
    ordinary = {name: _every_sample(values) for name, values in signals.items()}
    cases = [ordinary]
    for name, values in ordinary.items():
        if values.size:
            cases += [ordinary | {name: spoilt} for spoilt in _spoilt(values, precision, rng)]
    for scale in (0.0, precision.smallest_normal, np.nan, *_SCALES):
        cases.append({name: _swung(values, rng) * scale for name, values in ordinary.items()})
    # Nearly the largest number that can still be squared: small enough to be believed, and large
    # enough to overflow a state.
    vast = float(np.finfo(precision.dtype).max) ** 0.465
    cases.append({name: vast * np.sign(_swung(values, rng)) for name, values in ordinary.items()})
    spoilt = {name: np.concatenate([case[name] for case in cases]) for name in signals}
    if "seconds" in spoilt:  # A longer step is no fault, and has longer to run in.
        spoilt["seconds"] = np.minimum(spoilt["seconds"], ordinary["seconds"].max())
    return spoilt


def _every_sample(values: Buffer) -> Floats:
    """Real values, with none missing."""
    rows = np.zeros((ROWS, values.shape[1]))
    for target, column in zip(rows.T, values.T, strict=True):
        if len(present := column[np.isfinite(column)]):
            target[:] = np.resize(present[:ROWS], ROWS)
    return rows


def _swung(values: Floats, rng: np.random.Generator) -> Floats:
    swung: Floats = rng.uniform(-1, 1, values.shape) * (1 + abs(values).max(axis=0))
    return swung


def _spoilt(values: Floats, precision: Precision, rng: np.random.Generator) -> Iterator[Floats]:
    yield np.full(values.shape, np.nan)
    yield np.where(rng.random(values.shape) < 0.5, np.nan, values)
    extremes = [np.inf, -np.inf, np.finfo(precision.dtype).max]
    yield np.where(rng.random(values.shape) < 0.5, rng.choice(extremes, values.shape), values)
    # Saturation: held against one rail, then against the other.
    rail = np.where(np.arange(ROWS) < ROWS // 2, 100.0, -100.0)[:, None]
    yield rail * (1 + abs(values).max(axis=0))
    yield _swung(values, rng)
