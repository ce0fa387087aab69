"""Each claim is attacked in simulation, with a plant that shares no code with the observer."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import expm, solve_discrete_are

import rtobs
from rtobs.codegen.graph import evaluate
from rtobs.designs.designer import build
from rtobs.estimators.observer.certify import certify
from rtobs.estimators.observer.designer import BEST_LINEAR
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.start_up import start_up, tuned_start
from rtobs.logs.accuracy import errors
from rtobs.networks.network import Layer, Network
from support.observed_plants import PLANTS, luenberger, sensor, state

ROWS, RUNS = 600, 24


def hostile_runs(model, certificate, rng):
    """Every disturbance sits at its bound, and flips at a period that differs from run to run."""

    def extremes(bounds):
        periods = np.geomspace(1, ROWS, RUNS)[:, None] * rng.uniform(1, 1.5, (RUNS, len(bounds)))
        phases = np.arange(ROWS)[:, None, None] / periods + rng.uniform(0, 2, periods.shape)
        return np.where(phases % 2 < 1, bounds, -bounds)

    def rates(x, u):
        return np.array(
            np.broadcast_arrays(*evaluate(model.dynamics.equations, model.bind(x, u)), x[0])[:-1]
        )

    process, noise = extremes(certificate.process_bound), extremes(model.noise.sensor_bound)
    inputs = extremes(np.full(len(model.inputs), 0.3))
    x = (
        model.initial + certificate.initial_error * rng.choice([-1, 1], (RUNS, len(model.states)))
    ).T
    truth, samples = [], []
    for k, u in enumerate(inputs.transpose(0, 2, 1)):
        truth.append(x.T)
        samples.append(np.transpose(evaluate(model.measures, model.bind(x, u))) + noise[k])
        if certificate.rounding:  # The claim is about the true flow.
            for _ in range(4):
                x = x + model.dt / 4 * rates(x + model.dt / 8 * rates(x, u), u)
        else:
            x = x + held_change(model, x, u)
        x = x + process[k].T
    y = np.where((np.arange(ROWS)[:, None] % model.sensor_every == 0)[:, None], samples, np.nan)
    y = np.where(model.sensor_space.wraps, np.angle(np.exp(1j * y)), y)
    t = model.dt * np.arange(ROWS)
    return [rtobs.Log(t, inputs[:, r], y[:, r], np.array(truth)[:, r]) for r in range(RUNS)]


def held_change(model, x, u):
    flow, discrete = model.dynamics.flow, model.dynamics.discrete[:, None]
    n, values = len(x), model.bind(x, u)
    equations = np.array(
        np.broadcast_arrays(*evaluate(model.dynamics.equations, values), x[0])[:-1]
    )
    spread = expm(model.dt * np.block([[flow.of_state, np.eye(n)], [np.zeros((n, 2 * n))]]))[:n, n:]
    return np.where(discrete, equations - x, spread @ equations)


def with_neurons(design, activation, widths, seed):
    """Random neurons and a filter state, as strong as can still be certified."""
    rng, model, gain = np.random.default_rng(seed), design.model, design.estimator.network.output
    m, sizes = len(model.sensors), [2 * len(model.sensors), *widths]
    layers = [rng.normal(size=shape) for shape in zip(sizes[1:], sizes, strict=False)]
    layers[0] /= np.tile(4 * model.noise.sensor_std, 2)
    linear = np.block([[gain, 0 * gain], [0.1 * np.eye(m), -0.1 * np.eye(m)]])
    output = (linear[:, :m] * model.noise.sensor_std) @ rng.normal(size=(m, widths[-1]))
    for strength in 0.5 ** np.arange(12):
        network = Network(
            layers=[Layer(weights=weights, activation=activation) for weights in layers],
            output=np.hstack([linear, strength * output]),
        ).rounded(model.precision)
        if certificate := certify(ObservedPlant(model), network):
            changes = {"network": network, "certificate": certificate}
            return design.changed(estimator=design.estimator.changed(**changes))
    raise AssertionError("Even very weak neurons were not certified.")


def assert_claim_holds(design):
    model, claim, stored = design.model, design.verify(), design.estimator.certificate
    guarantee = Guarantee(ObservedPlant(model), design.estimator.network, stored)
    n, rng = len(model.states), np.random.default_rng(0)
    settled, start = (
        np.array([*claim.error_bounds.values()]),
        np.array([*claim.transient_bounds.values()]),
    )
    runtime, period = rtobs.Runtime(design), claim.missed_in_a_row * (stored.penalty + 1)
    for log in hostile_runs(model, stored, rng):
        runtime.reset()
        result = runtime.run(log)
        envelope = settled + start * np.exp(-claim.decay_rate * log.t)[:, None]
        envelope = np.minimum(envelope, [*claim.peak_bounds.values()])
        assert (abs(errors(model, result.x, log.truth)) <= envelope).all()
        assert not result.status.any()
        if period:
            log.y[(np.arange(ROWS) + period - 5) % period < claim.missed_in_a_row] = np.nan
            runtime.reset()
            result = runtime.run(log)
            assert (
                abs(errors(model, result.x, log.truth)) <= guarantee.errors(guarantee.peak)[:n]
            ).all()
            assert not result.status.any()


@pytest.mark.parametrize("name", PLANTS)
def test_errors_stay_inside_the_claimed_bounds(name):
    assert_claim_holds(luenberger(name, "float32" if "range" in name else "float64"))


@pytest.mark.parametrize(
    ("name", "activation", "widths"),
    [("sine", "tanh", [5, 3]), ("cubic in a range", "hardtanh", [4]), ("two rates", "relu", [3])],
)
def test_so_do_those_of_random_networks(name, activation, widths):
    design = luenberger(name, "float32" if "range" in name else "float64")
    assert_claim_holds(with_neurons(design, activation, widths, seed=1))


def test_a_linear_plant_gets_the_kalman_gain_and_bounds_near_its_exact_worst_case():
    move, noise = np.array([[1, 0.1], [0, 0.95]]), np.array([0.01, 0.2])
    states = {
        "p": {"next": "p + 0.1 * v", "noise_std": noise[0]},
        "v": {"next": "0.95 * v", "noise_std": noise[1]},
    }
    spec = {"name": "cart", "dt": 1.0, "states": states, "sensors": {"y": sensor("p", 0.3)}}
    design = build(rtobs.Model.from_dict(spec | {"estimator": {"kind": "luenberger"}}))
    prior = solve_discrete_are(move.T, np.eye(2, 1), np.diag(noise**2), 0.09)
    gain = prior[:, :1] / (prior[0, 0] + 0.09)
    np.testing.assert_allclose(design.estimator.network.output, gain, rtol=1e-6)
    kept = np.eye(2) - gain @ np.eye(1, 2)
    pushes = 4 * np.hstack([kept * noise, 0.3 * gain])
    worst = sum(
        abs(np.linalg.matrix_power(kept @ move, k) @ pushes).sum(axis=1) for k in range(500)
    )
    ratio = np.array([*design.verify().error_bounds.values()]) / worst
    assert (ratio >= 1).all() and (ratio < 1.01).all()


def test_rounding_is_claimed_only_with_ranges():
    assert "covers the generated code" in luenberger("cubic in a range").verify().conclusions[-1]
    assert "is not covered" in luenberger("sine").verify().conclusions[-1]
    regional = {name: luenberger(name).verify().regional for name in ("sine", "angle")}
    assert regional == {"sine": False, "angle": True}


def edit(data, path, change):
    *parents, last = path
    for key in parents:
        data = data[key]
    data[last] = change(np.array(data[last])).tolist()


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (("estimator", "network", "output"), lambda w: -w),
        (("estimator", "network", "output"), lambda w: 30 * w),
        (("estimator", "network", "output"), lambda w: 1e40 * w),
        (("estimator", "certificate", "phases", 0, "matrix"), lambda p: -p),
        (("estimator", "certificate", "phases", 0, "regular", "growth"), lambda g: g / 2),
        (("estimator", "certificate", "phases", 0, "regular", "growth"), lambda g: g + 1),
        (("estimator", "certificate", "phases", 0, "regular", "inputs"), lambda m: m / 2),
        (("estimator", "certificate", "phases", 0, "regular", "sectors"), lambda m: -m),
        (("estimator", "certificate", "phases", 0, "irregular", "growth"), lambda g: g * 0.9),
        (("estimator", "certificate", "penalty"), lambda k: k - 2),
        (("estimator", "certificate", "rounding", "process"), lambda q: q / 100),
        (("estimator", "certificate", "alarm", "floor"), lambda a: a * 2),
        (("spec", "states", "p", "range"), lambda r: 5 * r),
        (("spec", "sensors", "gap", "noise_std"), lambda s: 2 * s),
        (("spec", "dt"), lambda dt: 10 * dt),
    ],
)
def test_edited_numbers_fail_the_check(path, change):
    data = json.loads(luenberger("cubic in a range").to_json())
    rtobs.Design.parse(data).verify()
    edit(data, path, change)
    with pytest.raises(rtobs.CheckFailed):
        rtobs.Design.parse(data).verify()


def design_of(states, sensors):
    spec = {"name": "p", "dt": 0.01, "states": states, "sensors": sensors}
    return build(rtobs.Model.from_dict(spec | {"estimator": {"kind": "luenberger"}}))


def test_refusals_name_the_obstacle():
    with pytest.raises(rtobs.InputError, match=r"not detectable.* error in p cannot"):
        design_of({"p": state("v"), "v": state("0", 1)}, {"y": sensor("v", 1)})
    with pytest.raises(rtobs.CheckFailed, match=r"states\.v .* Give p a range"):
        design_of({"p": state("v"), "v": state("-p**3", 1)}, {"y": sensor("p", 1)})
    with pytest.raises(rtobs.CheckFailed, match="when the angle a gains a whole turn"):
        design_of({"a": state("w", angle=True), "w": state("-a", 1)}, {"y": sensor("a", 0.01)})
    with pytest.raises(rtobs.CheckFailed, match="half a turn"):
        design_of({"a": state("w", angle=True), "w": state("0", 1)}, {"y": sensor("a", 1)})


def test_a_state_without_process_noise_is_still_estimated():
    design = design_of({"c": state("0")}, {"y": sensor("c", 0.1)})
    log = rtobs.Log(
        np.arange(9000.0), np.zeros((9000, 0)), np.full((9000, 1), 2.0), np.zeros((9000, 1))
    )
    assert rtobs.estimate(design, log).x[-1, 0] == pytest.approx(2, abs=1e-3)


def test_a_term_whose_states_cancel_is_no_channel():
    design = design_of({"x": state("sin(x - x) - x", 1)}, {"y": sensor("x", 1)})
    assert design.verify().decay_rate > 0


@pytest.mark.parametrize("kind", ["luenberger", "ekf"])
@pytest.mark.parametrize("rest", [0, 3.1])
def test_an_angle_on_a_linear_spring_is_confined_by_its_range(kind, rest):
    """About 3.1 it swings through half a turn, where a wrap would change the spring's force."""
    angle = state("w", angle=True, range=[rest - 1, rest + 1], initial=rest, initial_std=0.05)
    states = {"a": angle, "w": state(f"-25 * (a - {rest}) - 3 * w", 0.05, initial_std=0.2)}
    estimator = {"kind": kind} | ({"certify": True} if kind == "ekf" else {})
    spec = {"dt": 0.01, "states": states, "sensors": {"y": sensor("a", 0.01)}}
    design = build(rtobs.Model.from_dict(spec | {"name": "spring", "estimator": estimator}))
    assert any("a must be in the same turn" in line for line in design.verify().assumptions)
    if kind == "luenberger":
        assert_claim_holds(design)


def test_the_disturbance_is_a_state_s_noise_bound():
    design = design_of({"p": state("-p", 1, noise_bound=0.02)}, {"y": sensor("p", 1)})
    assert design.estimator.certificate.process_bound == [0.02]


def test_a_kink_is_certified_by_its_slopes():
    kinked = {"x": state("-x - (x if x > 0 else 0.3 * x)", 0.1)}
    assert_claim_holds(design_of(kinked, {"y": sensor("x", 0.01)}))


def test_a_slow_sensor_on_a_nonlinear_plant():
    states = {"p": state("v"), "v": state("-0.2 * sin(p) - v", 0.1)}
    design = design_of(states, {"y": sensor("p", 0.05, period=0.5), "w": sensor("v", 0.1)})
    assert_claim_holds(design)
    assert_claim_holds(with_neurons(design, "tanh", [2], seed=1))


def test_a_sensor_on_one_step_in_a_thousand():
    design = design_of({"p": state("v"), "v": state("0", 0.1)}, {"y": sensor("p", 1, period=10.0)})
    assert design.verify().decay_rate > 0.05


def test_a_long_chain_of_lags():
    lags = {f"x{i}": state(f"{f'x{i - 1}' if i else 0} - x{i}", 0.1) for i in range(64)}
    design = design_of(lags, {f"y{i}": sensor(f"x{63 - i}", 0.1) for i in range(4)})
    assert design.verify().decay_rate > 0.05


def test_a_states_noise_bound_scales_the_claim():
    narrow, wide = (
        design_of({"x": state("-x", 1, noise_bound=bound)}, {"y": sensor("x", 1e-6)}).verify()
        for bound in (1, 5)
    )
    assert "x 5" in wide.assumptions[1] and "x 1" in narrow.assumptions[1]
    assert wide.error_bounds["x"] > narrow.error_bounds["x"]


@pytest.mark.parametrize("keys", [{"kind": "luenberger"}, {"kind": "ekf", "certify": True}])
def test_a_missing_sensor_is_not_blamed_on_the_ranges(keys):
    states = {name: state("0", 0.1, range=[1, 5], initial=3) for name in "pq"}
    spec = {"name": "p", "dt": 0.01, "states": states, "sensors": {"y": sensor("hypot(p, q)", 1)}}
    with pytest.raises(rtobs.CheckFailed, match=r"error in p, q.* Add a sensor") as refusal:
        build(rtobs.Model.from_dict(spec | {"estimator": keys}))
    assert "narrow" not in str(refusal.value).lower()


def started(name):
    linear = luenberger(name, "float32" if "range" in name else "float64")
    design = with_neurons(linear, "hardtanh", [3], seed=1)
    plant, network = ObservedPlant(design.model), design.estimator.network
    certificate = certify(plant, network, start=start_up(plant, network, linear.estimator.network))
    return design.changed(estimator=design.estimator.changed(certificate=certificate))


@pytest.fixture(scope="module")
def ranged():
    return started("cubic in a range")


def test_the_claim_holds_through_the_start(ranged):
    assert ranged.verify().covers_rounding and ranged.estimator.certificate.start.steps > 5
    assert_claim_holds(ranged)
    assert_claim_holds(started("two rates"))


def test_the_tuned_start_beats_the_linear_observer_whichever_state_starts_wrong():
    stored = rtobs.Design.load(Path(__file__).parents[1] / "stored" / "neural.json")
    model, network, best = stored.model, stored.estimator.network, stored.baselines[BEST_LINEAR]
    plant = ObservedPlant(model)
    held = certify(plant, network, start=start_up(plant, network, best.network))
    tuned = tuned_start(Guarantee(plant, network, held), best.network, plant.model.noise.sensor_std)
    observers = [stored.estimator.changed(certificate=c) for c in (tuned, held)]
    designs = [stored.changed(estimator=observer) for observer in (*observers, best)]
    assert_claim_holds(designs[0])
    noises, zeros = 1e-3 * np.random.default_rng(0).normal(size=(30, 200, 1)), np.zeros((200, 3))
    at_rest = [rtobs.Log(model.dt * np.arange(200), 0 * y, y, zeros) for y in noises]

    def size(runtime, start):
        runs = [runtime.reset(start) or runtime.run(log).x for log in at_rest]
        return np.linalg.norm(runs, axis=(0, 1))

    starts = np.diag(model.noise.initial_std)
    sizes = np.array([[size(r, start) for start in starts] for r in map(rtobs.Runtime, designs)])
    assert (sizes[0] / sizes[2]).max() < 1 < 1.1 < (sizes[1] / sizes[2]).max()


def test_the_first_sample_gets_the_kalman_gain_of_the_initial_error(ranged):
    estimate = rtobs.Runtime(ranged).run(
        rtobs.Log(*np.array([[0.0]]), *[np.ones((1, 1))] * 2, np.zeros((1, 2)))
    )
    np.testing.assert_allclose(estimate.x[0], [0.2**2 / (0.2**2 + 0.01**2), 0], atol=1e-6)


@pytest.mark.parametrize(
    ("key", "change"),
    [("gain", lambda g: 0 * g), ("gain", lambda g: 3 * g), ("first", lambda g: 100 * g)],
)
def test_an_edited_start_fails_the_check(ranged, key, change):
    data = json.loads(ranged.to_json())
    edit(data, ("estimator", "certificate", "start", key), change)
    with pytest.raises(rtobs.CheckFailed):
        rtobs.Design.parse(data).verify()
