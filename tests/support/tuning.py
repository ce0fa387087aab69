"""A first-order plant whose logs are made without rtobs."""

import numpy as np
from scipy.signal import lfilter

from rtobs.logs.reading import log_from_arrays
from rtobs.model.model import Model


def lag(process, sensor, gain=1.0, fit=False, kind="ekf", **sensor_keys):
    return Model.from_dict(
        {
            "name": "lag",
            "dt": 1.0,
            "parameters": {"gain": {"value": gain, "fit": fit}},
            "inputs": {"u": {}},
            "states": {"x": {"next": "0.9 * x + gain * u", "noise_std": process}},
            "sensors": {"y": {"measures": "x", "noise_std": sensor, **sensor_keys}},
            "estimator": {"kind": kind},
        }
    )


def lag_log(model, rows=3000, seed=0, truth=True):
    """The true gain is 1, the process noise 0.3 and the sensor noise 0.5."""
    u, process, sensor = np.random.default_rng(seed).normal(size=(3, rows))
    x = lfilter([0, 1], [1, -0.9], u + 0.3 * process)
    return log_from_arrays(model, x + 0.5 * sensor, u, truth=x if truth else None)
