import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.base.errors import InputError
from rtobs.frame.status import Status
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.identification.identifier import Identifier
from rtobs.identification.law import HIDDEN_RADIUS
from support.host_c import COMPILER, STRICT

ARGUMENTS, VALUES = {"a": (-1, 1), "b": (-1, 1)}, {"p": (-1, 1), "q": (-1, 1.5)}
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 21)] * 2), -1).reshape(-1, 2)
T = np.arange(100_000) * 0.001
PATH = np.c_[np.sin(1.1 * T), np.sin(0.73 * T + 1)]


def function(x):
    a, b = x.T
    return np.c_[b * np.sin(2 * a), a**2 - np.cos(2 * b)]


def frozen_rmse(identifier):
    return np.sqrt(((identifier.evaluate(GRID) - function(GRID)) ** 2).sum(axis=1).mean())


def trained(y=None, **settings):
    identifier = Identifier(ARGUMENTS, VALUES, **settings)
    identifier.run(PATH, function(PATH) if y is None else y)
    return identifier


def test_the_basic_law_is_the_documented_one():
    identifier = Identifier(ARGUMENTS, ARGUMENTS, precision="float64", replay=0, gain=3.0, radius=1)
    rng = np.random.default_rng(0)
    n, m = identifier.law.first_layer.copy(), np.zeros((17, 2))
    for x in rng.uniform(-1, 1, (300, 2)):
        y, xa = np.sin(3 * x) + 0.5, np.r_[x, 1]
        s = np.r_[np.tanh(n @ xa), 1]
        m *= min(1, 1 / max(np.linalg.norm(m), 1e-9))
        e = y - s @ m
        m += np.outer(s, e) * 3 / (1 + 3 * s @ s)
        np.testing.assert_allclose(identifier.step(x, y), s @ m, atol=1e-9)
        n += np.outer((1 - s[:-1] ** 2) * (m[:-1] @ e), xa) / (1 + xa @ xa * (m**2).sum())
    assert abs(n - identifier.law.first_layer).max() > 0.1


def test_it_learns_along_a_path_where_the_basic_law_only_tracks():
    assert frozen_rmse(trained()) < 0.1 < 0.5 < frozen_rmse(trained(replay=0))


def test_missing_samples_and_outliers_do_not_corrupt_it():
    rng, y = np.random.default_rng(1), function(PATH)
    y += 0.01 * rng.standard_normal(y.shape)
    wild = rng.random(y.shape) < 0.02
    y[wild] += rng.choice([-1e30, -50, -0.8, 0.8, np.inf], wild.sum())
    y[rng.random(y.shape) < 0.2] = np.nan
    y[40_000:50_000] = np.nan
    assert frozen_rmse(trained(y)) < 0.1


def test_a_step_meets_the_error_bound_or_says_that_it_did_not_learn():
    identifier, rng, flagged = trained(), np.random.default_rng(0), 0
    bounds = identifier.law.error_bounds(identifier.program.precision)
    for x, y in zip(PATH[:2000], function(PATH[:2000]), strict=True):
        y += 0.8 * (rng.random(2) < 0.01)
        met = (abs(identifier.step(x, y) - y) <= bounds).all()
        assert met or identifier.status == Status.LARGE_INNOVATION
        flagged += bool(identifier.status)
    assert 20 < flagged < 100


def test_a_lasting_change_gets_past_the_gate():
    identifier = trained()
    assert identifier.run(np.zeros((20, 2)), np.ones((20, 2)))[-1] == pytest.approx(1, abs=0.01)


@pytest.fixture(scope="module", params=[0.01, 1.0, 1000.0])
def small(request):
    ranges = {"y": (100, 104)}
    return Identifier({"x": (0, 10)}, ranges, hidden=3, gain=request.param, rate=100, radius=1)


@given(st.integers(0, 10**6))
def test_weights_and_errors_keep_their_bounds_against_hostile_samples(small, seed):
    rng, law, precision = np.random.default_rng(seed), small.law, small.program.precision
    small.reset()
    for _ in range(150):
        x = rng.choice([-5, 15, 5, 5.01, rng.uniform(-5, 15)], 1)
        y = np.where(small.evaluate(x) > 102, 98, 106)
        small.state["gate"] = 1e9
        fitted = small.step(x, y)
        assert abs(np.r_[fitted, small.evaluate(x)] - y).max() <= law.error_bounds(precision)
        assert np.linalg.norm(small.state["output"]) <= law.weight_bound(precision)
        assert abs(small.state["hidden"]).max() <= HIDDEN_RADIUS


def test_the_error_bound_shrinks_with_the_gain(small):
    laws = [small.law.changed(gain=gain) for gain in (10.0, 100.0, 1000.0)]
    bounds = np.ravel([law.error_bounds(small.program.precision) for law in laws])
    assert (bounds[1:] < bounds[:-1] / 8).all()


def test_slopes_are_those_of_the_learned_function():
    identifier = Identifier({"a": (0, 10), "b": (-1, 1)}, {"y": (0, 50)}, precision="float64")
    x = np.random.default_rng(0).uniform([0, -1], [10, 1], (2000, 2))
    identifier.run(x, x[:, :1] * (3 + x[:, 1:]))
    point, steps = np.array([4, 0.3]), 1e-6 * np.eye(2)
    differences = (identifier.evaluate(point + steps) - identifier.evaluate(point - steps)) / 2e-6
    np.testing.assert_allclose(identifier.slopes(point), differences.T, rtol=1e-6)


def test_freeze_resume_and_reset():
    identifier = trained()
    identifier.freeze()
    learned = identifier.save()
    np.testing.assert_array_equal(identifier.run(GRID, -GRID), identifier.evaluate(GRID))
    np.testing.assert_array_equal(identifier.save(), learned)
    identifier.resume()
    identifier.run(GRID, -GRID)
    assert (identifier.save() != learned).any()
    identifier.reset()
    np.testing.assert_array_equal(identifier.save(), Identifier(ARGUMENTS, VALUES).save())


def test_only_this_designs_undamaged_weights_are_restored():
    old, new = trained(), Identifier(ARGUMENTS, VALUES)
    saved, blank = old.save(), new.save()
    for entry in range(len(saved)):
        damaged = saved.copy()
        damaged.view(np.uint32)[entry] ^= 1 << entry % 32
        with pytest.raises(InputError, match="damaged"):
            new.restore(damaged)
    old.state["output"][0] = 1e6  # Its checksum is right, but the bound would no longer hold.
    other = Identifier(ARGUMENTS, VALUES | {"q": (-1, 2)})
    for wrong in (other.save(), old.save(), 0 * saved, saved * np.nan, saved[1:]):
        with pytest.raises(InputError):
            new.restore(wrong)
    np.testing.assert_array_equal(new.save(), blank)
    new.restore(saved.tolist())
    np.testing.assert_array_equal(new.evaluate(GRID), trained().evaluate(GRID))


def test_float64_weights_are_checked_in_every_bit():
    old, new = trained(precision="float64"), Identifier(ARGUMENTS, VALUES, precision="float64")
    for bit in range(64):
        damaged = old.save()
        damaged.view(np.uint64)[10] ^= np.uint64(1 << bit)
        with pytest.raises(InputError):
            new.restore(damaged)
    new.restore(old.save())
    np.testing.assert_array_equal(new.evaluate(GRID), old.evaluate(GRID))


def test_version_one_of_the_saved_weights_still_opens():
    identifier = Identifier({"x": (0, 1)}, {"y": (0, 4)}, hidden=1, replay=0)
    identifier.restore([1, 4041, 24877, 2, -1, 0.5, 0.25])
    assert identifier.evaluate([1]) == pytest.approx(2 + 2 * (0.5 * np.tanh(2 - 1) + 0.25))


def test_unusable_arguments_are_flagged_and_not_learned_from():
    identifier = Identifier(ARGUMENTS, VALUES)
    blank = identifier.save()
    for x in ([np.nan, 0], [0, np.inf], [5, 0]):
        assert np.isfinite(identifier.step(x, [1, 1])).all()
        assert identifier.status == Status.OUT_OF_RANGE
    np.testing.assert_array_equal(identifier.save(), blank)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hiden": 3}, "Did you mean 'hidden'"),
        ({"replay": 50}, "power of two"),
        ({"hidden": 10**6}, "256"),
        ({"values": {"y": (1, 0)}}, "low below high"),
        ({"arguments": [(0, 1)]}, "by name"),
    ],
)
def test_bad_settings_are_refused(keys, said):
    with pytest.raises(InputError, match=said):
        Identifier(**{"arguments": ARGUMENTS, "values": VALUES} | keys)


def test_the_target_has_the_same_bits_and_the_basic_law_fits_its_budget():
    identifier, x = Identifier(ARGUMENTS, VALUES, replay=0), PATH[::200]
    steps = Calls({"step": (x, function(x))})
    identifier.run(x, function(x))
    controls = [Calls.once(name) for name in ("save", "freeze", "resume", "reset")]
    calls = [Calls.once("init"), steps, *controls, Calls.once("restore", identifier.save()), steps]
    run = run_on_board(identifier.program, calls, "cortex-m4f")
    assert run.matches
    assert not run.status("restore").any()
    assert run.cost("step").instructions.max() <= 2000


def test_a_c_program_keeps_its_weights_across_a_power_cycle(tmp_path):
    identifier = Identifier({"x": (-1, 1)}, {"y": (0, 1)}, name="square")
    identifier.write_c(tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "square.h"
        int main(void) {
            square_state before, after;
            square_real x, y, fitted, saved[SQUARE_NSAVED];
            square_init(&before);
            for (int k = 0; k < 20000; k++) {
                x = (float)(k % 257 - 128) / 128;
                y = x * x;
                square_step(&before, &x, &y, &fitted);
            }
            square_save(&before, saved);
            square_init(&after);
            if (square_restore(&after, saved)) return 1;
            x = 0.5f;
            square_evaluate(&after, &x, &y);
            printf("%a", (double)y);
            saved[5] = -saved[5];
            return square_restore(&after, saved) != SQUARE_WEIGHTS_REFUSED;
        }
    """)
    build = [*COMPILER, *STRICT, "-std=c99", "-O1", "main.c", "square.c", "-o", "main"]
    subprocess.run(build, cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], check=True, capture_output=True, text=True).stdout
    x = (np.arange(20_000)[:, None] % 257 - 128) / 128
    identifier.run(x, x * x)
    assert float.fromhex(printed) == identifier.evaluate([0.5])[0] == pytest.approx(0.25, abs=0.02)
