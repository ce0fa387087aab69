"""Small plants that between them use every part of the observer's certificate."""

from functools import cache

import rtobs
from rtobs.designs.designer import build


def state(rate, noise=0.0, **keys):
    return {"rate": rate, "noise_std": noise, **keys}


def sensor(measures, noise, **keys):
    return {"measures": measures, "noise_std": noise, **keys}


PLANTS = {
    "one state, no input": {
        "dt": 0.1,
        "states": {"level": {"next": "0.99 * level", "noise_std": 0.1}},
        "sensors": {"gauge": sensor("level", 0.5)},
    },
    "sine": {
        "dt": 0.01,
        "inputs": {"torque": {}},
        "states": {"a": state("w"), "w": state("torque - 9.81 * sin(a) - 0.3 * w", 0.1)},
        "sensors": {"encoder": sensor("a", 0.01)},
    },
    "friction": {
        "dt": 0.001,
        "inputs": {"force": {}},
        "states": {
            "p": state("v", initial_std=1e-3),
            "v": state("(force + load - 20 * sign(v)) / 95", initial_std=0.01),
            "load": state("0", 100, initial_std=100),
        },
        "sensors": {"encoder": sensor("p", 3e-6)},
    },
    "cubic in a range": {
        "dt": 0.01,
        "inputs": {"f": {"range": [-1, 1]}},
        "states": {
            "p": state("v", range=[-2, 2], initial_std=0.2),
            "v": state("f - p - 0.5 * p**3 - v", 0.05, range=[-3, 3], initial_std=0.2),
        },
        "sensors": {"gap": sensor("p", 0.01)},
    },
    "table sensor": {
        "dt": 1.0,
        "tables": {"ocv": {"x": [0, 0.2, 0.8, 1], "y": [3.0, 3.5, 3.9, 4.2]}},
        "inputs": {"amps": {}},
        "states": {
            "soc": state("amps / 3600", 1e-4, initial=0.5, initial_std=0.2),
            "lag": state("(amps - lag) / 20", 0.01, initial_std=0.1),
        },
        "sensors": {"volts": sensor("ocv(soc) + 0.02 * lag + 0.03 * amps", 0.01)},
    },
    "two rates": {
        "dt": 0.02,
        "states": {"p": state("v"), "v": state("a"), "a": state("0", 1.0)},
        "sensors": {"gps": sensor("p", 0.5, period=0.1), "imu": sensor("a", 0.2)},
    },
    "angle": {
        "dt": 0.005,
        "states": {
            "a": state("w", angle=True, initial_std=0.05),
            "w": state("0", 2.0, initial=30, initial_std=0.5),
        },
        "sensors": {"resolver": sensor("a", 0.002)},
    },
    "badly scaled": {
        "dt": 1e-5,
        "inputs": {"volts": {}},
        "states": {
            "q": state("i", initial_std=1e-9),
            "i": state("(volts - 1e9 * q - 50 * i + bias) / 0.1", 1e-4, initial_std=1e-4),
            "bias": state("0", 1.0, initial_std=0.1),
        },
        "sensors": {"counts": sensor("1e13 * q", 20)},
    },
}


def model_of(name, **estimator):
    estimator = {"kind": "luenberger", **estimator}
    return rtobs.Model.from_dict({"name": "plant", **PLANTS[name], "estimator": estimator})


@cache
def luenberger(name, precision="float32"):
    return build(model_of(name, precision=precision))
