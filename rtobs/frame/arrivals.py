"""A step's samples as an estimator meets them: those of y, and then those that are formulas."""

import math

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, Exprs, as_exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.frame.frame import Frame

_LEAST_FACTOR = 1e-15


def arrivals(frame: Frame, u: Exprs, y: Array, prediction: Exprs) -> tuple[Array | Exprs, Exprs]:
    """Each sensor's sample, which is NaN unless it counts, and the factor on its `noise_std`.

    Call it within `correct`. A sensor that takes turns is yet to be screened, on its own turn.
    """
    model, formulas = frame.model, frame.model.formulas
    if not (formulas.values or formulas.conditions or formulas.delays or model.noise.varies):
        return y, formulas.sensor_factors
    frame.program.note("Work out the sensors that are formulas, and which of them count now.")
    frame.program.names.stand_for(prediction, model.x)
    samples, present = [], model.bind(prediction, u, frame.parameters())

    factors = substitute(formulas.sensor_factors, present)
    for j, factor in enumerate(factors):
        counts = constant(True, BOOL)
        if j in formulas.conditions:
            counts &= substitute(np.array([formulas.conditions[j]]), present)[0]
        if j in formulas.values:
            value = substitute(as_exprs([formulas.values[j]]), present)[0]
            if j not in frame.turns.sensors:
                value = frame.screen.unsaturated(j, value)
                counts &= frame.is_due(model.sensor_every[j])
            # The last good value of an input is no new reading.
            counts &= frame.inputs.are_own(symbols_in([formulas.values[j], model.measures[j]]))
        else:
            value = y[j]
        if not factor.is_constant:
            # A sample whose noise is zero or no number is bad, unless it is missing anyway.
            is_sound = (factor * factor > _LEAST_FACTOR**2) & frame.is_usable(factor)
            value = ops.select(is_sound | ops.is_nan(value), value, math.inf)
        if j in formulas.delays:
            # One that is older than the window, or from the future, has no step to go to.
            steps = substitute(as_exprs([formulas.delays[j]]), present)[0] * (1 / model.dt)
            is_held = (steps > -0.5) & (steps < model.sensor_delay[j] + 0.5)
            value = ops.select(is_held | ops.is_nan(value), value, math.inf)
        samples.append(
            frame.program.named(
                f"y_{[*model.spec.sensors][j]}", ops.select(counts, value, math.nan)
            )
        )
    return as_exprs(samples), factors
