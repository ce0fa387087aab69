"""A step's samples as an estimator meets them: those of y, and then those that are formulas."""

import math
from dataclasses import dataclass

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, Exprs, as_exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.frame.frame import Frame

_LEAST_FACTOR = 1e-15


@dataclass(frozen=True)
class Arrived:
    samples: Array
    """NaN where there is none, or where the sensor's `when` does not hold."""
    factors: Exprs
    """On each sensor's `noise_std`."""


def arrived(frame: Frame, u: Exprs, y: Array, prediction: Exprs) -> Arrived:
    """Call it within `correct`."""
    model, formulas = frame.model, frame.model.formulas
    if not (formulas.values or formulas.conditions or model.noise.varies):
        return Arrived(y, formulas.sensor_factors)
    samples, present = [], model.bind(prediction, u, frame.parameters())

    factors = substitute(formulas.sensor_factors, present)
    for j, factor in enumerate(factors):
        counts = constant(True, BOOL)
        if j in formulas.conditions:
            counts &= substitute(np.array([formulas.conditions[j]]), present)[0]
        if j in formulas.values:
            value = substitute(as_exprs([formulas.values[j]]), present)[0]
            counts &= frame.is_due(model.sensor_every[j])
            # The last good value of an input is no new reading.
            named = symbols_in([formulas.values[j], model.measures[j]])
            for node in filter(named.__contains__, model.u):
                counts &= frame.usable_inputs[node]
        else:
            value = y[j]
        if not factor.is_constant:
            # A sample whose noise is zero or no number is bad, unless it is missing anyway.
            is_sound = (factor * factor > _LEAST_FACTOR**2) & frame.is_usable(factor)
            value = ops.select(is_sound | ops.is_nan(value), value, math.inf)
        samples.append(ops.select(counts, value, math.nan))
    return Arrived(frame.program.local("samples", len(samples), initial=samples), factors)
