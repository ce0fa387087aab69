"""An independent forward pass, and small observers built from given networks."""

import re

import numpy as np
from scipy.special import expit

from rtobs.designs.designer import build
from rtobs.networks.importing import network_from_arrays
from support.specs import model_of


def activate(name, s):
    family, number = re.fullmatch(r"(\w+)(?:\((.*)\))?", name).groups()
    return {
        "hardtanh": lambda: np.clip(s, -1, 1),
        "relu": lambda: np.maximum(s, 0),
        "leaky_relu": lambda: np.where(s > 0, s, float(number or 0.01) * s),
        "tanh": lambda: np.tanh(s),
        "sigmoid": lambda: expit(s),
        "fal": lambda: np.where(abs(s) <= 1, s, np.sign(s) * abs(s) ** float(number or 0.5)),
    }[family]()


def forward(network, inputs):
    """For a row of inputs per case."""
    inputs = np.atleast_2d(inputs)
    one, w = np.ones((len(inputs), 1)), inputs
    for layer in network.layers:
        w = activate(layer.activation, np.hstack([w, one][: 1 + layer.biased]) @ layer.weights.T)
    parts = [inputs, *[w] * bool(network.layers), *[one] * network.biased]
    return np.hstack(parts) @ network.output.T


def chain(dt=0.001, noise=0.001, push=0.3, initial_std=(0.01, 0.1, 1.0), **tables):
    """A double integrator with a load."""
    rates = {"angle": "speed", "speed": "torque + load", "load": "0"}
    states = {
        name: {"rate": rate, "initial_std": std, "noise_std": push * (name == "load")}
        for (name, rate), std in zip(rates.items(), initial_std, strict=True)
    }
    sensors = {"encoder": {"measures": "angle", "noise_std": noise}}
    return model_of(states, sensors, dt, inputs={"torque": {}}, **tables)


def han_observer(bandwidth=30.0, delta=0.02):
    """The classic extended-state observer: gains times fal(r), with no shortcut."""
    gains = np.array([[3 * bandwidth], [3 * bandwidth**2], [bandwidth**3]])
    return network_from_arrays([[[1 / delta]], delta * gains], activation="fal")


def rates_of(matrix, names, *more):
    """Each row as a formula; `more` is a further matrix and its names."""
    matrix, names = np.hstack([matrix, *more[:1]]), [*names, *(more[1] if more else ())]
    return [
        " + ".join(f"{a!r} * {n}" for a, n in zip(row, names, strict=True))
        for row in matrix.tolist()
    ]


def linear_model(a, c, b=None, dt=0.01, **tables):
    names = [f"x{i}" for i in range(len(a))]
    inputs = [f"u{j}" for j in range(0 if b is None else np.shape(b)[1])]
    rates = rates_of(a, names, *([b, inputs] if inputs else []))
    states = {
        n: {"rate": rate, "noise_std": 0.05, "initial_std": 0.1}
        for n, rate in zip(names, rates, strict=True)
    }
    sensors = {f"y{j}": text for j, text in enumerate(rates_of(c, names))}
    return model_of(states, sensors, dt, inputs={name: {} for name in inputs}, **tables)


def certified(make_model, network, **keys):
    return build(make_model(estimator={"network": network, **keys}))


def error_paths(design, starts, steps, rng, size=1.0):
    """The error of many runs of a linear plant, under noise and disturbances at `size` times their
    bounds that switch sign at many different paces.
    """
    model, observer = design.model, design.estimator
    move = np.eye(len(model.states)) + model.precision.round(model.dynamics.held[0].of_state)
    sense, (runs, n) = model.precision.round(model.sensing.of_state), starts.shape
    bounds = size * np.r_[observer.certificate.process_bound, model.noise.sensor_bound]
    pace, signs = np.geomspace(1e-3, 0.5, runs)[:, None], rng.choice([-1, 1], (runs, len(bounds)))
    error, paths = starts, []
    for _ in range(steps):
        signs = np.where(rng.random(signs.shape) < pace, -signs, signs)
        disturbance, noise = np.hsplit(signs * bounds, [n])
        error = error - forward(observer.network, error @ sense.T + noise)
        paths.append(error)
        error = error @ move.T + disturbance
    return np.array(paths)
