"""Each term of the keep-close certificate, for x' = u under the ideal law u = 2 (r - x)."""

from pathlib import Path

import numpy as np
import pytest

from rtobs.base.errors import CheckFailed
from rtobs.codegen.numba_printer import Compiled
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.result import CertifiedController
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.networks.network import Layer, Network
from support.loops import apply, bounds, certified, first_order, linear
from support.terms import singles

IDEAL = linear(-2, 2)
H = 1e-3
T = np.arange(0, 4, H)
MODEL = 1 - np.exp(-2 * T)
"""The reference model's answer to a unit step."""


def spec(rate="u", state=(), controller=(), form="residual", **changes):
    return first_order(
        states={"x": {"rate": rate, "range": [-20, 20], **dict(state)}},
        controller={"inputs": ["x", "r"], "trim": False, **dict(controller)},
        analysis={"form": form, "filters": False},
        **changes,
    )


def biased(bias):
    return Network(output=np.array([[-2.0, 2.0, bias]]), biased=True)


def bent(*weights):
    layer = Layer(weights=np.array([weights], float), activation="tanh")
    return Network(layers=[layer], output=np.array([[-2, 2, 0.25]]))


def step_error(rate):
    """The largest gap from the model, where rate(commands so far) drives x, by Euler's rule."""
    x, commands, gaps = 0.0, [], []
    for model in MODEL:
        gaps.append(abs(x - model))
        commands.append(2 * (1 - x))
        x += H * rate(commands)
    return max(gaps) - 2 * H


BLOCKS = {
    "sector": ({"range": [0.7, 1.3]}, lambda u: 0.7 * u[-1]),
    "slope": ({"range": [0.7, 1.3]}, lambda u: 0.7 * u[-1]),
    "parameter": ({"range": [0.7, 1.3]}, lambda u: 0.7 * u[-1]),
    "dynamics": ({"size": 0.25, "decay": 2.0}, lambda u: 0.75 * u[-1]),
    "delay": ({"longest": 0.05}, lambda u: u[-51] if len(u) > 50 else 0.0),
    "saturation": ({"limits": [-1.5, 1.5]}, lambda u: min(u[-1], 1.5)),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_the_envelope_holds_a_member_of_each_block(kind):
    keys, member = BLOCKS[kind]
    block = {"w": {"kind": kind, "input": "u", **keys}}
    loop = spec("u + w" if kind == "dynamics" else "w", uncertainty=block)
    assert bounds(loop, IDEAL).envelope["x"] >= step_error(member) > 0.02


def test_the_envelope_holds_a_command_that_is_held():
    proven = bounds(spec(controller={"hold": True}, dt=0.1), IDEAL)
    assert proven.envelope["x"] >= step_error(lambda u: u[(len(u) - 1) // 100 * 100]) > 0.02


def test_the_gains_hold_the_steepest_part_of_the_residual():
    """A small, slow reference meets the slope 1 at rest, and the loop halves that."""
    controller, certificate = certified(spec(), bent(0, 4))
    proven = certificate.check(controller)
    assert proven.gamma["x"].value >= 0.5
    assert proven.sigma["x"].value >= 0.5  # The H2 norm of 1 / (s + 2).
    with pytest.raises(CheckFailed):
        certificate.check(Controller(controller.loop, bent(0, 8)))


def test_each_enclosure_is_refused_once_it_is_narrowed():
    stored = CertifiedController.load(Path(__file__).parents[1] / "stored" / "keep-close.json")
    controller, certificate = stored.controller(), stored.certificate
    for key in ("sector", "residual"):
        each = certificate.enclosures[key]
        enclosures = certificate.enclosures | {key: each.changed(radius=each.radius / 2)}
        with pytest.raises(CheckFailed, match="stored"):
            certificate.changed(enclosures=enclosures).check(controller)


def test_the_paper_s_form_holds_the_network_s_steepest_slope():
    """Near rest the true loop is x' = 2 r - x, whose static gain is 1 above the model's."""
    assert bounds(spec(form="paper"), bent(4, 0)).gamma["x"].value >= 1


def test_the_bounds_hold_an_offset_where_the_plant_is_steepest():
    """Near rest the error obeys e' = offset - 0.5 e."""
    proven = bounds(spec("u + 1.5 * sin(x)"), biased(2.0**-6))
    assert proven.envelope["x"] >= 0.99 * 2.0**-5
    assert proven.gamma["x"].floor >= 0.99 * 2.0**-5


def test_the_envelope_holds_a_reference_model_that_differs():
    proven = bounds(spec(state={"reference_rate": "2 * r - 4 * x"}), IDEAL)
    assert proven.envelope["x"] >= 0.5
    assert proven.reach["x"] >= 1


def test_the_reach_holds_the_start_and_the_reference():
    assert bounds(spec(state={"initial": [-8, 8]}), biased(0.25)).reach["x"] >= 8
    assert bounds(spec(), biased(0.25)).reach["x"] >= 1.125


def test_the_reach_holds_a_signal_that_reads_the_reference_directly():
    """The reference jumps from 1 to -1 once x has reached it."""
    signals = {"demand": {"value": "2 * (r - x)", "range": [-50, 50]}}
    assert bounds(spec(signals=signals, ideal={"u": "demand"}), IDEAL).reach["demand"] >= 4


def test_the_envelope_holds_the_program_s_rounding():
    loop = spec(state={"range": [-1e6, 1e6]}, controller={"hold": True}, dt=1e-3)
    controller, certificate = certified(loop, IDEAL)
    rng, compiled = np.random.default_rng(0), Compiled(controller.program())
    x, r = rng.uniform(-1e6, 1e6, (200, 1)), singles(rng, 1, 200, 1)
    _, (u,) = compiled.run("step", compiled.new_state(), 200, x, r)
    lost = abs(u - apply(IDEAL, np.c_[x, r])).max()
    assert 0.05 < lost <= controller.rounding()[0]
    assert certificate.check(controller).envelope["x"] >= lost / 2


def test_the_rounding_holds_a_small_difference_of_large_inputs():
    far = {"range": [-1e6, 1e6]}
    loop = spec(
        state=far,
        controller={"inputs": ["gap"], "hold": True},
        references={"r": far},
        signals={"gap": {"value": "r - x", "range": [-1, 1]}},
        ideal={"u": "2 * gap"},
    )
    controller = Controller(ClosedLoop(KeepCloseSpec.parse(loop)), linear(2))
    rng, compiled = np.random.default_rng(1), Compiled(controller.program())
    x, r = 9e5 + rng.uniform(0, 1, (2, 200, 1))
    _, (u,) = compiled.run("step", compiled.new_state(), 200, x, r)
    assert 0.05 < abs(u - 2 * (r - x)).max() <= controller.rounding()[0]
