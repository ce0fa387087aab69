"""The run-time envelope: its remainders, its martingale, and the bound in simulation."""

import itertools
import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigvalsh

import rtobs
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import as_exprs, symbol
from rtobs.codegen.graph import evaluate
from rtobs.designs.designer import build
from rtobs.estimators.kalman.envelope import FORGETTING, MARGIN, MOMENT
from rtobs.model.language import FUNCTIONS, parse
from rtobs.proofs.remainders import remainder_bounds, remainder_order
from support.enveloped import enveloped
from support.specs import model_of

A, B, RA, RB = map(symbol, ("a", "b", "ra", "rb"))
LOST = rtobs.Status.ENVELOPE_LOST


@pytest.mark.parametrize(
    "text",
    [
        *("a * b", "a / b", "sin(a)", "cos(a * b)", "tan(a)", "tanh(a - b)", "exp(a)", "log(a)"),
        *("sqrt(a)", "a**1.3", "atan2(a, b)", "hypot(a, b)", "abs(a * a - b)", "sign(a)"),
        *("min(a, b * b)", "max(a, 0.5)", "a if b > 0 and a < 1 else 2 - b", "exp(sin(a)) / b"),
        "exp(10 * a)",
    ],
)
def test_no_point_of_the_box_exceeds_a_remainder_and_some_come_close(text):
    root, rng = parse(text).build({"a": A, "b": B}, FUNCTIONS), np.random.default_rng(0)
    (a, b), (ra, rb) = rng.uniform(-2, 2, (2, 400, 1)), rng.uniform(0, 1, (2, 400, 1)) ** 2
    da, db = np.clip(rng.uniform(-1.5, 1.5, (2, 1, 200)), -1, 1) * np.array([ra, rb])
    tangent = [
        root,
        *jacobian([root], [A, B])[0],
        *remainder_bounds(as_exprs([root]), {A: RA, B: RB}),
    ]
    value, by_a, by_b, bound = evaluate(tangent, {A: a, B: b, RA: ra, RB: rb})
    gap = abs(evaluate([root], {A: a + da, B: b + db})[0] - value - by_a * da - by_b * db)
    claimed, rounding = np.isfinite(bound + value).ravel(), 1e-12 * (1 + abs(value))
    assert claimed.sum() > 100 and (gap <= bound + rounding)[claimed].all()
    assert (gap[claimed] / (bound[claimed] + 1e-12)).max() > 0.5
    shares = np.maximum(abs(da) / ra, abs(db) / rb)
    holds = [(gap <= shares**order * bound + rounding)[claimed].all() for order in range(3)]
    assert sum(holds) - 1 == remainder_order(root, [A, B])


def test_the_moment_is_one_that_forgetting_keeps():
    assert 1 + MOMENT ** (1 / (1 + FORGETTING)) <= MOMENT


@pytest.fixture(scope="module")
def curved():
    spec = {
        "name": "curved",
        "dt": 1,
        "states": {"x": {"next": "x + 0.05 * x * x", "noise_std": 0.1, "initial_std": 0.1}},
        "sensors": {"y": {"measures": "x + 0.1 * x * x", "noise_std": 0.2}},
        "estimator": {"kind": "ekf", "envelope": True, "precision": "float64"},
    }
    return rtobs.Runtime(rtobs.design(rtobs.Model.from_dict(spec)))


def moment(runtime, errors):
    state = runtime.state
    return np.exp((errors**2 / state["envelope_matrix"][0] - state["envelope_level"]) / 2)


def expectation(function, std):
    """Over Gaussian noise, on a grid that reaches where the integrand peaks."""
    noise = np.linspace(-40, 40, 1601)
    return np.sum(function(std * noise) * np.exp(-(noise**2) / 2)) * 0.05 / np.sqrt(2 * np.pi)


@given(st.floats(-1, 1), st.floats(0.02, 0.2))
def test_the_moment_never_grows_in_expectation(curved, share, std):
    """Each stage against quadrature, for a true state anywhere in the envelope."""
    curved.reset([0.0])
    state = curved.state
    state["envelope_matrix"] = std**2
    start, level = state.copy(), float(state["envelope_level"])
    truth = share * std * np.sqrt(level + MARGIN)
    before = moment(curved, truth)

    curved.correct([], [0.1])
    gain = (state["envelope_centre"] + state["envelope_centre_carry"])[0] / 0.1
    clean = truth + 0.1 * truth**2
    after = expectation(lambda v: moment(curved, truth - gain * (clean + v)), 0.2)
    assert after <= before * (1 + 1e-6)

    state[...] = start
    curved.predict([])
    # Forgetting turns the moment U into U ** rho, and rho is how much Y grew beyond its terms.
    error, matrix = truth + 0.05 * truth**2, state["envelope_matrix"][0]
    after = expectation(
        lambda w: np.exp(np.minimum(((error + w) ** 2 / matrix - level) / 2, 700)), 0.1
    )
    assert after <= max(1, before) * (1 + 1e-6)


def scalar(following="x", measures="x", state=(), sensor=(), precision="float32", **tables):
    spec = {
        "name": "scalar",
        "dt": 1,
        "states": {"x": {"next": following, "noise_std": 0.01, **dict(state)}},
        "sensors": {"y": {"measures": measures, "noise_std": 0.2, **dict(sensor)}},
        "estimator": {"kind": "ekf", "envelope": True, "precision": precision},
    }
    return rtobs.design(rtobs.Model.from_dict(spec | tables))


def log_moment(state, mean, std):
    """The logarithm of E[U] for a Gaussian error, in closed form."""
    matrix, level = float(state["envelope_matrix"][0]), float(state["envelope_level"])
    assert matrix > std**2
    return (mean**2 / (matrix - std**2) - np.log1p(-(std**2) / matrix) - level) / 2


@pytest.fixture(scope="module")
def jumping():
    """Just below 0, every positive error meets the whole remainder. Far from 0 there is none."""
    equations = "x + 0.05 * sign(x)", "x - 0.05 * sign(x)"
    return rtobs.Runtime(scalar(*equations, {"initial_std": 0.1}, precision="float64"))


@pytest.mark.parametrize(("centre", "std"), [(-1e-9, 0.5), (-1e-9, 0.2), (50, 0.03), (50, 0.3)])
def test_each_term_is_needed_where_the_errors_are_worst(jumping, centre, std):
    jumping.reset([centre])
    state = jumping.state
    state["envelope_matrix"] = std**2
    start, level = state.copy(), float(state["envelope_level"])
    errors = np.linspace(-1, 1, 2001) * std * np.sqrt(level + MARGIN)
    before, jump = log_moment(state, errors, 0), 0.05 * (np.sign(centre + errors) - np.sign(centre))

    jumping.correct([], [centre - 0.05 * np.sign(centre) + 0.1])
    gain = ((state["envelope_centre"] - centre) + state["envelope_centre_carry"])[0] / 0.1
    assert (log_moment(state, errors - gain * (errors - jump), gain * 0.2) <= before + 1e-9).all()

    state[...] = start
    jumping.predict([])
    allowed = np.maximum(before, 0) / (1 + FORGETTING)
    assert (log_moment(state, errors + jump, 0.01) <= allowed + 1e-9).all()


@pytest.mark.parametrize("std", [0.003, 0.03, 0.3])
def test_a_remainder_in_proportion_to_the_error_is_paid_for_in_full(std):
    """At a kink, every error to one side meets just its share of the remainder."""
    kinked = rtobs.Runtime(kinked_design())
    kinked.reset([-1e-12])
    state = kinked.state
    state["envelope_matrix"] = std**2
    errors = np.linspace(-1, 1, 2001) * std * np.sqrt(float(state["envelope_level"]) + MARGIN)
    allowed = np.maximum(log_moment(state, errors, 0), 0) / (1 + FORGETTING)
    kinked.predict([])
    excess = log_moment(state, errors + 0.1 * abs(errors), 0.01) - allowed
    assert excess.max() <= 1e-9


@pytest.mark.parametrize(
    "following", ["x + 0.1 * abs(x)", "1.2 * x + 0.002 * x * x", "x + 0.05 * sign(x)"]
)
def test_a_step_linearised_at_the_filters_estimate_pays_for_their_distance(following):
    """The envelope's centre is off that point, so a remainder is left even with no error."""
    runtime = rtobs.Runtime(scalar(following, state={"initial_std": 0.1}, precision="float64"))
    state, step = runtime.state, parse(following).build({"x": A}, FUNCTIONS)
    for centre, std in itertools.product([-2.0, 0.05, 0.5, 2.0], [0.003, 0.03, 0.3]):
        runtime.reset([-1e-12])
        state["envelope_centre"], state["envelope_matrix"] = centre, std**2
        errors = np.linspace(-1, 1, 2001) * std * np.sqrt(float(state["envelope_level"]) + MARGIN)
        allowed = np.maximum(log_moment(state, errors, 0), 0) / (1 + FORGETTING)
        runtime.predict([])
        after = evaluate([step], {A: centre + errors})[0] - state["envelope_centre"][0]
        assert (log_moment(state, after, 0.01) <= allowed + 1e-9).all()


@pytest.mark.parametrize("divided", ["1", "tan(1 + u)", "2**u"])
def test_the_remainder_is_that_of_the_plant_in_which_a_quotient_by_0_is_0(divided):
    following = f"x + 0.05 * x * x * exp(-({divided} / u)**2)"
    design = scalar(following, state={"initial_std": 0.1}, precision="float64", inputs={"u": {}})
    runtime = rtobs.Runtime(design)
    runtime.reset([0.0])
    state = runtime.state
    errors = np.linspace(-1, 1, 2001) * np.sqrt(
        state["envelope_matrix"][0] * (float(state["envelope_level"]) + MARGIN)
    )
    allowed = np.maximum(log_moment(state, errors, 0), 0) / (1 + FORGETTING)
    runtime.predict([0.0])
    assert (log_moment(state, errors + 0.05 * errors**2, 0.01) <= allowed + 1e-9).all()


def test_it_is_lost_where_a_logarithm_may_have_reached_its_end_value():
    """The plant is at rest below 1, and runs away above it."""
    following = "x + 0.2 * (log(1e-37 * x) - log(1e-37))"
    start = {"initial": 0.9999, "initial_std": 1e-3, "noise_std": 0}
    runtime = rtobs.Runtime(scalar(following, state=start, precision="float64"))
    truth = 1.001
    for _ in range(20):
        estimate = runtime.correct([], [np.nan])[0]
        assert abs(estimate - truth) <= runtime.call("envelope")[0][0]
        runtime.predict([])
        truth += 0.2 * np.log(truth)


@cache
def kinked_design():
    return scalar("x + 0.1 * abs(x)", state={"initial_std": 0.1}, precision="float64")


@pytest.fixture(scope="module")
def ranged():
    return rtobs.Runtime(scalar(sensor={"range": [-1, 1]}))


def test_the_moment_starts_below_1_as_rounded(ranged):
    ranged.reset([0.0])
    assert log_moment(ranged.state, 0, 1.0) <= 0
    ranged.reset()
    ranged.correct([], [0.5])
    assert log_moment(ranged.state, 0, 0.2) <= 0 and not ranged.status & LOST


def test_the_bound_covers_an_estimate_that_strays_from_its_own(ranged):
    ranged.reset()
    ranged.correct([], [0.5])
    ranged.predict([])
    ranged.state["envelope_centre"] = -50
    assert ranged.correct([], [np.nan])[0] == 0.5
    assert 50.5 + 8 * 0.2 < ranged.call("envelope")[0][0] < 55


def test_a_saturated_sample_loses_it(ranged):
    """The samples that are left of a plant at the range's end would all be too low."""
    ranged.reset()
    for sample, is_lost in [(0.9, False), (np.nan, False), (0.8, False), (1.0, True)]:
        ranged.correct([], [sample])
        assert bool(ranged.status & LOST) == is_lost
        ranged.predict([])


def test_a_prediction_before_the_first_sample_loses_it(ranged):
    ranged.reset()
    ranged.predict([])
    ranged.correct([], [0.5])
    assert ranged.status & LOST


def test_a_state_with_no_uncertainty_keeps_it():
    design = scalar(
        "u", state={"noise_std": 0, "initial_std": 0}, precision="float64", inputs={"u": {}}
    )
    log = rtobs.simulate(design.model, rows=10)
    assert (rtobs.estimate(design, log, details=True).envelope < 1e-3).all()


@pytest.mark.parametrize(("measures", "is_angle"), [("7 * x", True), ("x", False)])
def test_a_first_sample_that_leaves_the_turn_open_is_refused(measures, is_angle):
    with pytest.raises(rtobs.InputError, match="does not say where x starts"):
        scalar("x", measures, {"angle": is_angle}, {"angle": True})


@pytest.mark.parametrize("name", ["tilt", "reactor", "bicycle"])
def test_it_holds_and_is_close(name):
    design = rtobs.design(rtobs.Model.from_dict(enveloped(name)))
    log = rtobs.simulate(design.model, seed=2, rows=30_000)
    found = rtobs.estimate(design, log, details=True)
    error = abs(design.model.state_space.difference(found.x, log.truth))
    assert (error < found.envelope).all() and not (found.status & LOST).any()
    assert (found.envelope[3000:].mean(0) < 15 * np.sqrt((error[3000:] ** 2).mean(0))).all()


def test_a_sample_that_defies_it_loses_it_until_init_and_the_target_agrees():
    spec = enveloped("bicycle")
    del spec["states"]["x"]["initial_std"]
    design = rtobs.design(rtobs.Model.from_dict(spec))
    log, runtime = rtobs.simulate(design.model, seed=1, rows=60), rtobs.Runtime(design)
    log.y[40, 0] += 100
    found = runtime.run(log, details=True)
    lost = np.arange(60) >= 40
    assert (lost == np.isinf(found.envelope).T).all() and ((found.status & LOST > 0) == lost).all()
    runtime.reset()
    assert np.isfinite(runtime.run(log[:40], details=True).envelope).all()
    assert rtobs.run_hil(design, log=log).summary["mismatches"] == 0


def test_it_is_that_of_a_design_for_the_parameters_that_are_set():
    def lag(k):
        states = {"x": {"rate": "-k * x", "noise_std": 1.0, "initial_std": 0.1}}
        keys = {"kind": "ekf", "envelope": True}
        return build(
            model_of(states, {"y": "x + 0.1 * sin(x)"}, parameters={"k": k}, estimator=keys)
        )

    runtime = rtobs.Runtime(lag({"value": 1.0, "settable": True, "range": [1, 300]}))
    runtime.set_parameters([200.0])
    log = rtobs.simulate((own := lag(200.0)).model, rows=40)
    log.y[::2] = np.nan
    expected = rtobs.estimate(own, log, details=True).envelope
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(runtime.run(log, details=True).envelope, expected, rtol=1e-3)


def damped(states, is_settable):
    k = {"value": 1.0, "settable": True, "range": [0.5, 2]} if is_settable else 1.0
    keys = {"kind": "ekf", "envelope": True, "precision": "float64"}
    lines = {n: {"rate": r, "initial_std": 0.0, "noise_std": 0.0} for n, r in states.items()}
    lines["w"]["noise_std"] = 0.1
    return model_of(lines, parameters={"k": k}, estimator=keys)


def test_a_settable_parameter_takes_nothing_from_the_noise_that_is_covered():
    """From a known start, the matrix after one step must hold that step's noise."""
    states = {"a": "w", "w": "-sin(a) - k * w"}
    runtime = rtobs.Runtime(build(model := damped(states, True)))
    runtime.predict([])
    matrix = runtime.state["envelope_matrix"][[[0, 1], [1, 2]]]
    for covered in (damped(states, False), model.adjustable):
        assert eigvalsh(covered.noise.process_covariance(), matrix).max() < 1


def test_a_linear_model_whose_noise_it_cannot_follow_is_refused():
    """Noise on w reaches a within the step. Without that, errors were six times the envelope."""
    ring = {f"c{i}": f"-k * c{i} + 0.01 * {f'c{i + 1}' if i < 4 else 'w'}" for i in range(5)}
    with pytest.raises(rtobs.InputError, match="envelope: it cannot follow noise through"):
        build(damped({"a": "w", "w": "-k * w + 0.01 * c0", **ring}, True))


def test_what_the_proof_does_not_cover_is_refused():
    spec = enveloped("tilt")
    spec["sensors"]["along"]["delay"] = 0.02
    with pytest.raises(rtobs.InputError, match="envelope: it cannot take a sensor with a delay"):
        rtobs.design(rtobs.Model.from_dict(spec))
    with pytest.raises(rtobs.InputError, match="envelope: its proof cannot take varying_dt"):
        rtobs.design(rtobs.Model.from_dict(enveloped("tilt", varying_dt=True)))


@pytest.mark.parametrize(
    ("name", "state", "std"), [("tilt", "tilt", 1.5), ("unicycle", "x", 20), ("reactor", "fuel", 5)]
)
def test_a_start_too_vague_for_it_is_refused_with_a_value_that_works(name, state, std):
    spec = enveloped(name)
    spec["states"][state]["initial_std"] = std
    spec["simulation"]["states"] = {state: {"initial_std": 0.01}}
    with pytest.raises(rtobs.CheckFailed, match="start is too vague") as refusal:
        rtobs.design(rtobs.Model.from_dict(spec))
    ((named, value),) = re.findall(r"states\.(\w+)\.initial_std to (\S+)", str(refusal.value))
    spec["states"][named]["initial_std"] = float(value)
    assert named == state and float(value) > 0.01
    assert "envelope" not in " ".join(rtobs.design(rtobs.Model.from_dict(spec)).notes)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"simulation": {"outliers": {"fraction": 0.01, "size": 100}}}, "A sample of y is further"),
        ({"state": {"initial": 5}, "sensor": {"range": [-1, 1]}}, "end of sensors.y.range"),
        ({"measures": "sin(x)", "sensor": {"noise_std": 9}}, "bound for x has grown too wide"),
    ],
)
def test_a_loss_in_the_simulation_is_told_with_its_cause(keys, cause):
    keys = keys | {"state": {"initial_std": 0.01, **keys.get("state", {})}}
    (note,) = (note for note in scalar(**{"simulation": {}} | keys).notes if "envelope is" in note)
    assert cause in note


def test_a_sensor_with_no_slope_and_a_large_remainder_does_not_overflow_it():
    """At a tilt of 0, the cosine's sample counts for nothing, through a huge variance."""
    spec = enveloped("tilt")
    spec["states"]["tilt"]["initial_std"] = 0.1
    runtime = rtobs.Runtime(build(rtobs.Model.from_dict(spec)))
    runtime.correct([0.0], [0.0, 9.81])
    assert not runtime.status & LOST
