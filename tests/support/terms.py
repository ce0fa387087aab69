"""Plants of one state, in which a single term of a certificate decides the worst case.

A bound that is loose in one term hides the loss of another, so each term gets a plant of its own.
"""

import numpy as np

from rtobs.designs.design import Design
from rtobs.estimators.observer.certify import certify, certify_locally
from rtobs.estimators.observer.kinds import Luenberger, Neural
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.networks.network import Layer, Network
from support.specs import model_of

DT = 0.1
QUIET = 1e-6


def scalar(following, d=QUIET, v=QUIET, measures="x", state=(), sensor=(), **tables):
    """x+ = following + (at most d), and y = measures + (at most v)."""
    x = {"next": following, "noise_std": d / 4, **dict(state)}
    y = {"measures": measures, "noise_std": v / 4, "noise_bound": v, **dict(sensor)}
    return model_of({"x": x}, {"y": y}, DT, **tables)


def gain(value, bias=None):
    row = [value] if bias is None else [value, bias]
    return Network(output=np.array([row]), biased=bias is not None)


def neuron(shortcut, weight):
    layer = Layer(weights=np.ones((1, 1)), activation="tanh")
    return Network(layers=[layer], output=np.array([[shortcut, weight]]))


def cancelling(shortcut):
    """A gain, plus a saturated neuron and a bias that cancel but for their rounding."""
    layer = Layer(weights=np.array([[2.0**-10, 3.0]]), activation="tanh", biased=True)
    output = np.float32([[shortcut, 1024, -1024 * np.tanh(3)]]).astype(float)
    return Network(layers=[layer], output=output, biased=True)


def observer(model, network, local=False):
    certificate = (certify_locally if local else certify)(ObservedPlant(model), network)
    kind = Neural if network.layers else Luenberger
    return Design(spec=model.spec, estimator=kind(network=network, certificate=certificate))


def guarantee_of(design):
    design.verify()
    return design.estimator.guarantee(design.model)


def worst_error(slope, gain, d=0.0, v=0.0, q=0.0, sensed=1.0):
    """The largest limit of e+ = (1 - gain sensed) (slope e + d) - gain v + q."""
    kept = abs(1 - gain * sensed)
    return (kept * d + abs(gain) * v + q) / (1 - kept * abs(slope))


def singles(rng, reach, *shape):
    """Random float32 numbers, as doubles."""
    return np.float32(rng.uniform(-1, 1, shape) * reach).astype(float)
