"""Whole designs in fixed point: the certificate, the interfaces, and the refusals."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter

from rtobs.base.errors import CheckFailed, InputError
from rtobs.codegen.c_printer import print_c
from rtobs.codegen.fixed.real_units import decoded, encoded
from rtobs.codegen.fixed.scales import LARGEST, MISSING
from rtobs.codegen.numba_printer import Compiled
from rtobs.designs.design import Design
from rtobs.designs.designer import build, design
from rtobs.designs.runtime import Runtime, estimate
from rtobs.estimators.observer import quantisation
from rtobs.estimators.observer.certify import certify
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.start_up import start_up
from rtobs.frame.status import Status
from rtobs.model.model import Model
from rtobs.networks.network import Layer, Network
from rtobs.simulation.simulator import Simulator
from rtobs.targets.generating import generate
from rtobs.targets.hil import run_hil
from support.examples import example
from support.host_c import HostC
from support.specs import model_of

FIXED = {"kind": "luenberger", "precision": "fixed32"}
TRAPPING = ("-std=c99", "-O0", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")


@pytest.fixture(scope="module")
def emf():
    return design(example("back-emf"))


@pytest.fixture(scope="module")
def swing():
    """A wrapping angle, a nonlinear term, and a slow sensor with a range."""
    states = {
        "angle": {"rate": "speed", "angle": True, "initial_std": 0.02, "initial": 0.0},
        "speed": {
            "rate": "u - 2 * sin(angle) - speed",
            "noise_std": 0.02,
            "initial_std": 0.1,
            "range": [-9, 9],
        },
    }
    tachometer = {"measures": "0.37 * speed", "period": 0.02, "range": [-4, 4]}
    sensors = {
        "encoder": {"measures": "angle", "angle": True, "noise_std": 0.002},
        "rate": tachometer,
    }
    return design(model_of(states, sensors, inputs={"u": {"range": [-5, 5]}}, estimator=FIXED))


def in_float64(fixed):
    wide = fixed.spec.changed(estimator=fixed.spec.estimator.changed(precision="float64"))
    return Design(spec=wide, estimator=fixed.estimator)


def custom(states, inputs, **tables):
    estimator = {"kind": "custom", "precision": "fixed32"}
    spec = {"name": "own", "dt": 0.01, "states": states, "inputs": inputs, "estimator": estimator}
    return Model.from_dict(spec | tables)


@pytest.mark.parametrize("name", ["emf", "swing"])
def test_the_allowance_covers_what_the_integers_really_lose(name, request):
    """From states all over the certified region, one call each, against float64."""
    fixed = request.getfixturevalue(name)
    model, program, rng = fixed.model, fixed.program(), np.random.default_rng(0)
    guarantee = fixed.estimator.guarantee(model)
    allowed, peaks = guarantee.rounding_within(guarantee.peaks), guarantee.peaks
    narrow, wide = Compiled(program), Compiled(in_float64(fixed).program())
    sizes = [state.range[1] if state.range else math.pi for state in model.spec.states.values()]
    most_u = [entry.range[1] for entry in model.spec.inputs.values()]
    lost = {"output": [], "process": [], "sensor": []}
    for _ in range(250):
        truth, u = (rng.uniform(-1, 1, len(ends)) * ends for ends in (sizes, most_u))
        y = truth[:2] * ([1, 1] if name == "emf" else [1, 0.37])
        x0 = truth + peaks.corrected * rng.uniform(-1, 1, len(truth)) / 2
        x0 = decoded(program, "x0", encoded(program, "x0", x0))
        for key, function, signals in (("output", "correct", (u, y)), ("process", "predict", (u,))):
            ours, exact = narrow.new_state(), wide.new_state()
            narrow.call("init", ours, encoded(program, "x0", x0))
            wide.call("init", exact, x0)
            narrow.call(function, ours, *map(encoded, [program] * 2, "uy", signals))
            wide.call(function, exact, *signals)
            x = decoded(program, "s->x", ours["x"])
            lost[key].append(model.state_space.difference(x, exact["x"] + exact["x_carry"]))
            innovation = decoded(program, "s->innovation", ours["innovation"])
            lost["sensor"].append(innovation - exact["innovation"])
    for key, gaps in lost.items():
        shares = np.abs(gaps).max(axis=0) / getattr(allowed, key)
        assert shares.max() <= 1, key
        # A quarter of the allowance would fail. That of the swing also covers discretisation.
        assert shares.max() > 1 / 4 or name == "swing", (key, shares)


@pytest.mark.parametrize("key", ["process", "sensor", "output", "extents", "all"])
def test_a_shrunk_term_does_not_verify(emf, key):
    certificate = emf.estimator.certificate
    rounding = certificate.rounding
    if key == "extents":
        changes = {"extents": 0.7 * certificate.extents}
    else:
        shrunk = None if key == "all" else rounding.changed(**{key: 0.6 * getattr(rounding, key)})
        changes = {"rounding": shrunk}
    forged = certificate.changed(**changes)
    guarantee = emf.estimator.changed(certificate=forged).guarantee(emf.model)
    assert isinstance(guarantee, quantisation.FixedGuarantee) and not guarantee.rounding_is_covered
    with pytest.raises(CheckFailed, match="does not hold"):
        guarantee.check()


def test_it_is_as_accurate_as_float64_and_goes_on_after_a_restore(emf):
    log = Simulator(emf.model).run(rows=4000)
    ours, exact = estimate(emf, log, details=True), estimate(in_float64(emf), log, details=True)
    errors = [np.sqrt(np.mean((each.x - log.truth)[100:] ** 2, axis=0)) for each in (ours, exact)]
    np.testing.assert_allclose(*errors, rtol=0.005)
    np.testing.assert_allclose(ours.innovation, exact.innovation, atol=0.01)
    first, second = Runtime(emf), Runtime(emf)
    first.run(log[:50])
    saved = first.save()
    second.restore(saved)
    np.testing.assert_array_equal(second.step(log.u[50], log.y[50]), ours.x[50])
    saved[5] ^= 1
    with pytest.raises(InputError, match="damaged"):
        second.restore(saved)


def test_a_network_is_certified_resists_outliers_and_gives_the_same_bits_in_c(tmp_path):
    """Its gain is 0.18 up to two standard deviations of the innovation, and 0.02 beyond."""
    level = {"next": "0.99 * level", "noise_std": 0.1, "initial_std": 1, "range": [-8, 8]}
    network = Network(layers=[Layer(weights=[[0.9]], activation="hardtanh")], output=[[0.02, 0.18]])
    keys = {
        "simulation": {"duration": 40.0, "outliers": {"fraction": 0.03, "size": 10}},
        "estimator": FIXED
        | {"kind": "neural", "form": "linear", "network": network, "output": "step"},
    }
    fixed = build(
        model_of({"level": level}, {"y": {"measures": "level", "noise_std": 0.5}}, **keys)
    )
    plant, linear = ObservedPlant(fixed.model), Network(output=[[0.18]])
    network = fixed.estimator.network
    started = certify(plant, network, start=start_up(plant, network, linear))
    fixed = fixed.changed(estimator=fixed.estimator.changed(certificate=started))
    assert fixed.verify().covers_rounding
    log = Simulator(fixed.model).run()
    ours, exact = (estimate(each, log).x for each in (fixed, in_float64(fixed)))
    assert np.std(ours - log.truth) == pytest.approx(np.std(exact - log.truth), rel=0.01)
    plain = lfilter([0.18], [1, -0.99 * 0.82], log.y, axis=0)
    assert np.std(ours - log.truth) < 0.8 * np.std(plain - log.truth)
    program, results = fixed.program(), []
    samples = np.array([encoded(program, "y", y) for y in log.y[:500]])
    for each in (HostC(program, tmp_path, TRAPPING), Compiled(program)):
        each.call("init", state := each.new_state(), [0])
        results.append(each.run("step", state, len(samples), samples[:, :0], samples))
    for c, python in zip(*results, strict=True):
        np.testing.assert_array_equal(c, python)


def test_signals_saturate_with_a_flag_and_nan_is_missing(emf):
    runtime = Runtime(emf)
    runtime.step([0, 0], [0, 0])
    runtime.correct([0, 0], [-1e9, 0])  # Just after the start, no innovation counts as large.
    assert runtime.status == Status.OUT_OF_RANGE
    for _ in range(50):
        x = runtime.step([1e9, 0], [1e9, 0])
    assert runtime.status & Status.OUT_OF_RANGE and 30 < x[0] < 40
    runtime.step([np.nan, 0], [np.nan, 0])
    assert runtime.status & Status.BAD_INPUT and runtime.innovation[0] == 0
    with pytest.raises(InputError, match=r"initial.*current\[0\]"):
        runtime.reset([1e6, 0, 0, 0])
    header = print_c(emf.program()).header
    assert "_MISSING INT32_MIN" in header and f"_U_VOLTS_0_SCALE {2.0**-26} " in header


def test_no_integers_make_the_c_overflow_and_its_bits_are_those_of_python(swing, tmp_path):
    program, rng = swing.program(), np.random.default_rng(1)
    words = rng.integers(MISSING, LARGEST, (3000, 3))
    rails = np.repeat(rng.choice([MISSING, -LARGEST, LARGEST], (30, 3)), 100, axis=0)
    words[1000:] = rails[1000:]
    results = []
    for each in (HostC(program, tmp_path, TRAPPING), Compiled(program)):
        state = each.new_state()
        each.call("init", state, [LARGEST, LARGEST])
        results.append(each.run("step", state, len(words), words[:, :1], words[:, 1:]))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_flux_observer_follows_a_motor_on_an_m0plus():
    fixed = design(example("flux-observer"))
    log = Simulator(fixed.model).run()
    slip = np.angle(np.exp(1j * (estimate(fixed, log).outputs[:, 0] - log.truth[:, 2])))
    assert np.degrees(np.sqrt(np.mean(slip[6000:] ** 2))) < 0.25
    runtime = Runtime(fixed)
    runtime.set_parameters({"resistance": 0.24, "flux": 3e-3})
    assert runtime.parameters["flux"] == pytest.approx(3e-3, rel=1e-7)
    with pytest.raises(InputError, match="flux"):
        runtime.set_parameters({"flux": 2.99e-3})
    result = run_hil(fixed, board="cortex-m0plus", steps=100)
    assert result.passed and result.summary["latency"]["bound_cycles"]


def test_memories_and_a_start_from_a_formula_match_float64():
    states = {
        "level": {
            "next": "level + 0.1 * (lowpass(u, 0.2) - level)",
            "initial": "2 * u",
            "range": [-9, 9],
        },
        "late": {"next": "first(u) if lasting(u > 1, 0.3) else 0", "range": [-4, 4]},
    }
    fixed = build(custom(states, {"u": {"range": [-3, 3]}}))
    ours, exact = Runtime(fixed), Runtime(in_float64(fixed))
    for u in [np.nan, *(2.9 * np.cos(np.arange(300) / 40))]:
        np.testing.assert_allclose(ours.step([u], []), exact.step([u], []), atol=2e-3)
        assert ours.status == exact.status


def test_a_divisor_may_rely_on_the_ranges_and_on_max():
    states = {"x": {"next": "amps / volts + 1 / max(hypot(amps, x), 0.01)", "range": [0.5, 9]}}
    inputs = {"volts": {"range": [10, 60]}, "amps": {"range": [-90, 90]}}
    model = custom(states, inputs, outputs={"level": "log(volts) / x"})
    runtime = Runtime(build(model), [3])
    runtime.predict([20, 40])
    x = runtime.correct([20, 40], [])
    assert x == pytest.approx(2 + 1 / np.hypot(40, 3), abs=5e-3)
    assert runtime.outputs([20, 40], x) == pytest.approx(np.log(20) / x, abs=5e-3)
    assert runtime.outputs([20, 40], [0]) == pytest.approx(np.log(20) / 0.5, rel=0.01)
    runtime.predict([-5, 40])
    assert runtime.status == Status.OUT_OF_RANGE
    assert runtime.correct([20, 40], []) == pytest.approx(4.025, rel=0.01)


@pytest.mark.parametrize("kind", ["custom", "luenberger"])
@pytest.mark.parametrize(("low", "high"), [(1e-3, 1e5), (-1e5, -1e-3), (-1e-8, 1), (0, 1)])
def test_a_held_input_is_flagged_however_near_zero_its_range_ends(kind, low, high):
    state = {"rate": f"1 / volts + u / {high - low} - x", "range": [-5, 5]}
    inputs = {"volts": {"range": [1, 2]}, "u": {"range": [low, high]}}
    observed = model_of({"x": state | {"noise_std": 0.1}}, inputs=inputs, estimator=FIXED)
    runtime = Runtime(build(custom({"x": state}, inputs) if kind == "custom" else observed))
    for u in (low, high, low - 0.01, high + 0.01):
        runtime.predict([1.5, u])
        assert runtime.status == (0 if low <= u <= high else Status.OUT_OF_RANGE), u


@pytest.mark.parametrize("timing", ["after", "before"])
def test_an_input_that_only_an_output_reads_is_flagged_outside_its_range(timing):
    """With so many inputs that act before, `step` has a path of its own."""
    states = {"x": {"next": f"lowpass({' + '.join('abcdefg')}, 0.1)", "range": [-9, 9]}}
    inputs = {name: {"range": [-1, 1]} for name in "abcdefg"} | {"volts": {"range": [10, 60]}}
    model = custom(states, inputs, outputs={"amps": "x / volts"}, inputs_act=timing)
    runtime = Runtime(build(model))
    for volts in (5, 10, np.nan, 60, 61):
        runtime.step([0.5] * 7 + [volts], [])
        assert runtime.status == (Status.OUT_OF_RANGE if volts in (5, 61) else 0), volts


def test_design_takes_the_bits_that_a_free_running_angle_needs():
    states = {"crank": {"next": "crank + 0.0123 * rpm", "angle": True, "unit": "deg"}}
    driven = {"simulation": {"inputs": {"rpm": "3000"}}, "outputs": {"side": "sign(crank)"}}
    designed = design(custom(states, {"rpm": {"range": [0, 7000]}}, **driven))
    runtime = Runtime(designed)
    for _ in range(1001):
        x = runtime.step([3000], [])
    assert abs(x[0]) == pytest.approx(180, abs=0.05) and "bits = " in designed.notes[-1]


def test_design_fails_where_a_range_is_too_wide_for_its_signal():
    states = {"x": {"next": "0.3 * x + 0.7 * u * u", "range": [-1e8, 1e8]}}
    model = custom(states, {"u": {"range": [-1e4, 1e4]}}, simulation={"inputs": {"u": "sin(t)"}})
    with pytest.raises(CheckFailed, match=r"fixed32 raises the error of x .*Narrow"):
        design(model)


def test_what_it_cannot_do_is_refused_by_name(emf, tmp_path):
    states = {"p": {"rate": "v", "range": [-1, 1]}, "v": {"rate": "f", "noise_std": 1}}
    with pytest.raises(InputError, match=r"states\.v, inputs\.f: fixed32 takes its scales"):
        design(model_of(states, inputs={"f": {}}, estimator=FIXED))
    with pytest.raises(InputError, match='"luenberger" or "neural" or "custom"'):
        design(model_of(states, inputs={"f": {}}, estimator=FIXED | {"kind": "ekf"}))
    with pytest.raises(InputError, match="CasADi has no fixed point"):
        emf.to_casadi()
    for backend in ("casadi", "acados"):
        with pytest.raises(InputError, match="backend"):
            generate(emf, tmp_path / backend, backend=backend)
