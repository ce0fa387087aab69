"""Designs as CasADi functions and as CasADi's C, against the Numba runtime and closed forms."""

import json

import casadi
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtobs
from rtobs.cli.app import main
from rtobs.codegen import ops
from rtobs.codegen.casadi_printer import sx_function
from rtobs.codegen.expr import INT, REAL, symbol
from rtobs.codegen.graph import evaluate
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.passes.flatten import flatten
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.targets import backends
from support.recorded import STORED

KINDS = ["luenberger", "neural", "adaptive", "identifier", "ekf-uncertified", "mhe-uncertified"]


def spoilt_log(name):
    design = rtobs.Design.load(STORED / f"{name}.json")
    log = rtobs.read_log(design.model, STORED / f"{name}.csv")
    log.y[7], log.y[11], log.u[13] = np.nan, np.inf, np.nan
    return design, log


@pytest.mark.parametrize("name", KINDS)
def test_the_functions_follow_the_runtime_through_bad_samples(name):
    design, log = spoilt_log(name)
    functions, expected = design.to_casadi(), rtobs.estimate(design, log)
    state = functions["init"](np.full(len(design.model.states), np.nan))
    for u, y, x, status in zip(log.u, log.y, expected.x, expected.status, strict=True):
        assert functions["status"](state, u, y) == status
        state, found = functions["step"](state, u, y)
        np.testing.assert_allclose(found.full().ravel(), x, atol=1e-4 * abs(expected.x).max())
    assert expected.status.any()
    assert casadi.GlobalOptions.getSimplificationOnTheFly()


def test_a_scalar_filter_has_its_closed_form_and_its_derivatives():
    spec = {
        "name": "lag",
        "dt": 0.5,
        "inputs": {"u": {}},
        "states": {"x": {"rate": "u - x", "initial": 1, "initial_std": 2}},
        "sensors": {"y": {"measures": "x", "noise_std": 1}},
        "estimator": {"kind": "ekf"},
    }
    functions = rtobs.design(rtobs.Model.from_dict(spec)).to_casadi()
    assert float(functions["model"](1, 3)) == pytest.approx(3 - 2 * np.exp(-0.5))
    y = casadi.MX.sym("y")
    _, x = functions["step"](functions["init"](1), 0, y)
    value, gain = casadi.Function("f", [y], [x, casadi.jacobian(x, y)])(2)
    assert (float(value), float(gain)) == pytest.approx((1.8, 0.8))


@pytest.mark.parametrize("is_uneven", [False, True])
def test_ages_and_times_need_not_be_whole_steps(is_uneven):
    sensor = {"measures": "x", "noise_std": 0.1, "gate_timeout": 1.0}
    spec = {"name": "late", "dt": 0.1, "varying_dt": is_uneven, "estimator": {"kind": "ekf"}}
    spec["inputs"] = {"age": {"range": [0, 0.3]}}
    spec["states"] = {"x": {"rate": "1 - x", "noise_std": 0.1, "initial": 0}}
    spec["sensors"] = {"y": sensor if is_uneven else sensor | {"delay": "age"}}
    design = rtobs.design(rtobs.Model.from_dict(spec))
    functions, runtime = design.to_casadi(), rtobs.Runtime(design)
    state = functions["init"](0)
    for k, age in enumerate(np.random.default_rng(0).uniform(0, 0.3, 60)):
        y = 1 + 5 * (k > 20)
        state, x = functions["correct"](state, age, y)
        assert float(x) == pytest.approx(runtime.correct([age], [y])[0], abs=1e-5)
        name, *seconds = ("advance", 0.037) if is_uneven else ("predict",)
        state = functions[name](state, age, *seconds)
        getattr(runtime, name)([age], *seconds)
    assert rtobs.run_hil(design, board="host", backend="casadi", steps=60).passed


def test_half_a_turn_wraps_to_the_same_side():
    halves = np.arange(-3.5, 4) * 360
    angle = symbol("angle")
    turns = sx_function("turns", {"angle": [angle]}, {"turns": [ops.turns(angle, 360)]})
    assert [float(turns(half)) for half in halves] == list(np.rint(halves / 360))


@pytest.fixture(scope="module")
def shuffler():
    program = Program("shuffler", FLOAT64)
    table, flags = program.state("table", 4, 3), program.state("flags", kind=INT)

    def run(given, found):
        row = program.as_index(ops.floor(given[0]))
        with program.loop(3, reverse=True) as k:
            with program.when(given[k + 1] > table[row, k]):
                table[row, k] = given[k + 1]
                flags.set(flags.get() ^ (k + 5))
            with program.otherwise():
                program.flag(flags.get() & 6)
        found.write([*table.at(3 - row).read(), ops.cast(flags.get() >> 1, REAL)])

    function = program.function("run", run, {"given": 4}, {"found": 4})
    return Compiled(program), flatten(function)


@given(st.integers(0, 10_000))
def test_flattening_keeps_indices_branches_and_bits(shuffler, seed):
    (compiled, flat), rng = shuffler, np.random.default_rng(seed)
    state, given = compiled.new_state(), rng.uniform(0, 4, 4)
    state["table"], state["flags"] = rng.uniform(0, 4, (4, 3)), rng.integers(16)

    def entry(memory, index, arguments):
        return float(np.ravel(state[memory.name] if memory.in_state else arguments)[index])

    before = {node: entry(*place, given) for place, node in flat.read.items()}
    flags, *values = evaluate([flat.status, *flat.written.values()], before)
    status, (found,) = compiled.call("run", state, given)
    assert [flags, *values] == [status, *(entry(*place, found) for place in flat.written)]


@pytest.mark.parametrize(
    ("name", "board"), [("ekf-uncertified", "cortex-m4f"), ("neural", "cortex-m0plus")]
)
def test_its_c_runs_on_a_board_within_the_tolerance(name, board):
    design, log = spoilt_log(name)
    result = rtobs.run_hil(design, board=board, log=log, backend="casadi", budget_us=1e6)
    assert result.passed and result.summary["largest_gap"] < 1e-5
    assert "casadi_f0" in result.run.build.library.source and not result.run.gaps.other_flags


def test_a_gap_beyond_the_tolerance_fails(monkeypatch):
    design, log = spoilt_log("luenberger")
    gain = design.estimator.network
    other = design.estimator.changed(network=gain.changed(output=1.05 * gain.output))
    library = backends.library_of(design.changed(estimator=other).program(), "casadi")
    monkeypatch.setattr(backends, "library_of", lambda *_: library)
    result = rtobs.run_hil(design, log=log, backend="casadi")
    assert [failure.partition(":")[0] for failure in result.failures] == ["Estimates"]


def test_compare_sets_the_generators_side_by_side(tmp_path, capsys):
    design, page = str(STORED / "ekf-uncertified.json"), str(tmp_path / "page.html")
    with pytest.raises(SystemExit) as finished:
        main(["compare", design, "--backend", "all", "-o", page, "--json"])
    summary = json.loads(capsys.readouterr().out)
    ours, theirs = summary["backends"].values()
    assert finished.value.code == 0 and "mhe" in summary["left_out"]["acados"]
    assert ours["gap"] == 0 and theirs["gap"] < 1e-4 and ours["cycles"] != theirs["cycles"]
