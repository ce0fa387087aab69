import casadi
import numpy as np
import pytest

from rtobs.codegen import ops
from rtobs.codegen.dense import dense
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import INT, symbol
from rtobs.codegen.gradient import Differentiable
from rtobs.codegen.graph import numbers
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program


def test_jacobian_matches_casadi_and_keeps_structural_zeros():
    def functions(m, a, b):
        return [
            m.sin(a) * m.cos(b) / (1 + a * a) - m.tan(a * b),
            m.exp(-a) * m.log(b) + m.tanh(a - b) * m.sqrt(b),
            m.atan2(a, b) + m.power(b, a) + m.power(a, 3),
            m.sign(b) * a,
        ]

    a, b, x = symbol("a"), symbol("b"), casadi.SX.sym("x", 2)
    ours = jacobian(functions(ops, a, b), [a, b])
    theirs = casadi.jacobian(casadi.vertcat(*functions(casadi, x[0], x[1])), x)
    expected = casadi.Function("f", [x], [theirs])([0.3, 1.7])
    np.testing.assert_allclose(numbers(ours, {a: 0.3, b: 1.7}), expected)
    assert ours[3, 1].equals(0)


def test_gradient_through_time_loops_and_branches_matches_finite_differences():
    program = Program("recurrent", FLOAT64, flat=True)
    memory, window = program.state("memory", 24), program.state("window", 3, 2)
    head = program.state("head", kind=INT)
    weights, gains = program.parameter("weights", 24, 25), program.parameter("gains", 3)

    def step(v, r):
        memory.write(dense(program, weights, np.r_[memory.read(), v[0]], ops.tanh))
        window.at(head.get()).write([memory[0] * gains[0], memory[1]])
        head.set(ops.select(head.get() < 2, head.get() + 1, 0))
        total, scale = program.local("total", initial=1.0), ops.exp(gains[1])
        with program.loop(3, reverse=True) as k:
            with program.when(window[k, 1] > 0):
                total.set(total.get() * ops.cos(window[k, 0] * scale))
            with program.otherwise():
                window[k, 0] = ops.maximum(window[k, 0], gains[2]) * total.get()
        r.write([total.get(), abs(window[1, 0]) * scale])

    program.function("step", step, {"v": 1}, {"r": 2})
    run, rng = Differentiable(program, "step"), np.random.default_rng(0)
    inputs, seeds = rng.normal(size=(30, 1)), rng.normal(size=(30, 2))
    point = {"weights": rng.normal(0, 0.2, (24, 25)), "gains": np.array([0.9, 0.3, -0.1])}

    def loss(name, change):
        for key, value in point.items():
            run.state[key] = value + (change if key == name else 0)
        return np.sum(run.forward(inputs)[0] * seeds)

    loss("gains", 0)
    gradient = run.backward([seeds])
    for name, value in point.items():
        for direction in rng.normal(size=(3, *value.shape)):
            slope = (loss(name, 1e-7 * direction) - loss(name, -1e-7 * direction)) / 2e-7
            assert np.sum(gradient[name] * direction) == pytest.approx(slope, rel=1e-5)
