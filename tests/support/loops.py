"""Keep-close problems for tests, and a simulation that shares no code with the product."""

import numpy as np

from rtobs.keep_close.certificate import Proven
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.proving import prove
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.keep_close.training import make_controller
from rtobs.networks.network import Layer, Network

ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda s: 1 / (1 + np.exp(-s)),
    "relu": lambda s: np.maximum(s, 0),
    "hardtanh": lambda s: np.clip(s, -1, 1),
}
BLOCKS = {
    "sector": {"range": [0.85, 1.1]},
    "slope": {"range": [0.8, 1.15], "nominal": 1.0},
    "parameter": {"range": [0.75, 1.2], "nominal": 1.0},
    "saturation": {"limits": [-8.0, 9.0]},
    "dynamics": {"size": 0.25, "decay": 0.8, "corner": 3.0},
    "delay": {"longest": 0.04},
}


def first_order(**changes):
    """x' = u under u = 2 (r - x)."""
    return {
        "name": "lag",
        "dt": 0.01,
        "references": {"r": {"range": [-1, 1]}},
        "states": {"x": {"rate": "u", "range": [-4, 4]}},
        "ideal": {"u": "2 * (r - x)"},
        **changes,
    }


def linear(*gains):
    return Network(output=np.array([gains], float))


def certified(spec, network=None):
    controller = make_controller(ClosedLoop(KeepCloseSpec.parse(spec)), None, network)
    return controller, prove(controller)


def bounds(spec, network=None) -> Proven:
    controller, certificate = certified(spec, network)
    return certificate.check(controller)


def random_network(rng, inputs, widths, activations, outputs, size=1.0):
    layers, columns = [], inputs
    for width, activation in zip(widths, activations, strict=True):
        weights = rng.normal(0, columns**-0.5, (width, columns + 1))
        layers.append(Layer(weights=weights, activation=activation, biased=True))
        columns = width
    output = size * rng.normal(0, 1, (outputs, inputs + columns + 1))
    return Network(layers=layers, output=output, biased=True)


def apply(network, q):
    """Along the last axis."""

    def affine(matrix, biased, values):
        return values @ matrix[:, : values.shape[-1]].T + (matrix[:, -1] if biased else 0)

    w = q
    for layer in network.layers:
        w = ACTIVATIONS[layer.activation](affine(layer.weights, layer.biased, w))
    last = np.concatenate([q, w], -1) if network.layers else q
    return affine(network.output, network.biased, last)


class RandomLoop:
    """A random nonlinear oscillator, a roughly right network, and a block at its input."""

    def __init__(self, seed, kind, hold=False):
        rng = self.rng = np.random.default_rng(seed)
        self.kind, self.hold, self.dt = kind, hold, 0.02
        self.a, self.b, self.c, self.e = rng.uniform(
            [-1, -0.5, -0.3, -0.01], [1, 1, 0.3, 0.01]
        ).tolist()
        self.kp, self.kd = rng.uniform([3, 3], [5, 5]).tolist()
        drive = "u + w" if kind == "dynamics" else "w"
        plant = (
            f"{self.a} * p - {self.b} * v + {self.c} * sin(p) + (1 + {self.e} * cos(p)) * ({drive})"
        )
        law = f"{self.kp} * (r - p) - {self.kd} * v - {self.a} * p"
        self.spec = {
            "name": "random",
            "dt": self.dt,
            "references": {"r": {"range": [-0.5, 0.4]}},
            "states": {
                "p": {"rate": "v", "range": [-2.5, 2.5], "initial": [-0.2, 0.2]},
                "v": {"rate": plant, "range": [-3, 3]},
            },
            "signals": {"demand": {"value": law, "range": [-12, 12]}},
            "ideal": {"u": "demand"},
            "uncertainty": {"w": {"kind": kind, "input": "u", **BLOCKS[kind]}},
            "outputs": {"p": "p"},
            "controller": {"inputs": ["p", "v", "r"], "hold": hold, "trim": bool(seed % 2)},
        }
        activations = rng.choice(list(ACTIVATIONS), rng.integers(1, 3)).tolist()
        network = random_network(rng, 3, [3] * len(activations), activations, 1, size=0.01)
        network.output[0, :3] += [-self.kp - self.a, -self.kd, self.kp]
        self.network = network

    def simulate(self, network, runs=64, duration=10.0, h=0.01):
        """Midpoint steps for many references and members at once: t, r and the error in p.

        The first half of the runs start at rest.
        """
        rng, block, t = self.rng, BLOCKS[self.kind], np.arange(0, duration, h)
        every = round(self.dt / h)
        pitch, phase = rng.uniform(0, 1, runs) ** 2 * 5, rng.uniform(0, 6.3, runs)
        wave = rng.choice([1, 50], runs) * np.cos(np.outer(t, pitch) + phase)
        r = (0.5 * wave).clip(-0.5, 0.4) * (t[:, None] < rng.uniform(1, 8, runs))
        r = r[np.arange(len(t)) // every * every]
        first, second = rng.choice(block.get("range", [-1, 1]), (2, runs))
        pole, lag = rng.uniform(0.1, 8, runs), rng.choice([2, 4], runs)
        history, state = np.zeros((len(t) + 10, 2, runs)), np.zeros((6, runs))
        state[[0, 2], runs // 2 :] = rng.choice([-0.2, 0.2], runs // 2)

        def plant(p, v, w):
            return self.a * p - self.b * v + self.c * np.sin(p) + (1 + self.e * np.cos(p)) * w

        def rates(state, k, stage, held):
            p, v, model_p, model_v, low, turned = state
            u = held if self.hold else apply(network, np.c_[p, v, r[k]])[:, 0]
            history[k + 10, stage] = u
            inner = u.clip(-0.3, 0.3)
            w = {
                "sector": lambda: u * np.where(u * (p - model_p) * first > 0, *block["range"]),
                "slope": lambda: first * inner + second * (u - inner),
                "parameter": lambda: first * u,
                "saturation": lambda: u.clip(*block["limits"]),
                "dynamics": lambda: u + 0.25 * first * (2 * pole * turned - (u - low)),
                "delay": lambda: history[k + 10 - lag, stage, np.arange(runs)],
            }[self.kind]()
            ideal = self.kp * (r[k] - model_p) - self.kd * model_v - self.a * model_p
            nominal = 0.975 if self.kind == "sector" else 1
            filters = 3 * (u - low), u - low - (pole + 0.8) * turned
            return np.array(
                [v, plant(p, v, w), model_v, plant(model_p, model_v, nominal * ideal), *filters]
            )

        errors, held = np.zeros((len(t), runs)), None
        for k in range(len(t)):
            errors[k] = state[0] - state[2]
            if self.hold and k % every == 0:
                held = apply(network, np.c_[state[0], state[1], r[k]])[:, 0]
            state = state + h * rates(state + h / 2 * rates(state, k, 0, held), k, 1, held)
        return t, r, errors
