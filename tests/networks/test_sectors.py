import numpy as np
import pytest

from rtobs.certificates.sectors import offset, sectors
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.editing import side_by_side
from rtobs.networks.importing import network_from_arrays
from rtobs.training.descent import descend
from support.networks import activate, forward

NAMES = [*ACTIVATIONS, "leaky_relu(0.3)", "fal(0.25)"]


def test_generated_activations_match_their_definitions():
    program, s = Program("curves", FLOAT32), np.linspace(-30, 30, 601)[:, None] ** 3 / 300
    program.function(
        "step",
        lambda x, y: y.write([ACTIVATIONS[n].build(x[0]) for n in NAMES]),
        {"x": 1},
        {"y": len(NAMES)},
    )
    compiled = Compiled(program)
    (values,) = compiled.run("step", compiled.new_state(), len(s), s)[1]
    assert values == pytest.approx(np.hstack([activate(n, s) for n in NAMES]), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_every_chord_within_reach_lies_in_its_sector_and_the_sector_is_tight(name):
    rng = np.random.default_rng(0)
    rest, reach = rng.normal(0, 1.5, 60), 10 ** rng.uniform(-1, 1.5, 60)
    network = network_from_arrays([np.ones((60, 1)), np.ones((1, 60))], [rest, [0.3]], name)
    moves = np.linspace(-1, 1, 400)[:, None] * reach
    chords = (activate(name, rest + moves) - activate(name, rest)) / moves
    for low, high in (sectors(network).T, sectors(network, reach).T):
        assert ((low - 1e-12 <= chords) & (chords <= high + 1e-12)).all()
    assert (low > chords.min(axis=0) - 0.011).all()
    assert 0 <= offset(network)[0] - abs(forward(network, [0.0])[0, 0]) < 1e-6


def test_networks_side_by_side_give_their_own_results():
    rng = np.random.default_rng(0)
    networks = [
        network_from_arrays(
            [rng.normal(size=shape) for shape in ((k, 2), (3, k), (k, 3))],
            [rng.normal(size=k), None, rng.normal(size=k)] if k == 2 else None,
            shortcut=rng.normal(size=(k, 2)),
        )
        for k in (1, 2, 4)
    ]
    x = rng.normal(size=(5, 2))
    assert forward(side_by_side(networks), x) == pytest.approx(
        np.hstack([forward(n, x) for n in networks])
    )


def test_descent_follows_a_kinked_valley():
    def valley(x):
        side = np.sign(x[1] - x[0] ** 2)
        return (1 - x[0]) ** 2 + 5 * abs(x[1] - x[0] ** 2), np.array(
            [2 * (x[0] - 1) - 10 * side * x[0], 5 * side]
        )

    best, value = descend(valley, np.array([-1.0, 0.5]), 400)
    assert value < 1e-3
    assert best == pytest.approx([1, 1], abs=0.07)
