"""A precise, curved sensor against a vague first estimate."""

import numpy as np
import pytest

import rtobs

CHARGE, VOLTS = [0, 0.1, 0.3, 0.6, 0.9, 1], [3.0, 3.45, 3.6, 3.8, 4.05, 4.2]


def cell(state=None, **estimator):
    soc = {"rate": "0", "noise_std": 1e-5, "initial": 0.5, "initial_std": 0.3} | (state or {})
    spec = {"name": "cell", "dt": 1.0, "tables": {"ocv": {"x": CHARGE, "y": VOLTS}}}
    spec |= {"states": {"soc": soc}, "sensors": {"v": {"measures": "ocv(soc)", "noise_std": 0.003}}}
    return rtobs.design(rtobs.Model.from_dict(spec | {"estimator": {"kind": "ekf", **estimator}}))


def worst_ratio(design, **options):
    """Of the error to its standard deviation, from the fifth sample on."""
    rng, ratios = np.random.default_rng(0), []
    for soc in (0.03, 0.2, 0.5, 0.8, 0.98):
        volts = np.interp(soc, CHARGE, VOLTS) + rng.normal(0, 0.003, 60)
        run = rtobs.estimate(design, rtobs.log_from_arrays(design.model, volts), **options)
        ratios.append(abs(run.x[5:] - soc) / run.std[5:])
    return np.max(ratios)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_vague_start_ends_in_an_honest_estimate(smooth):
    assert worst_ratio(cell(), details=True, smooth=smooth) < 4


def test_the_plain_update_can_be_had_and_is_overconfident():
    assert worst_ratio(cell(underweight=False), details=True) > 10


@pytest.mark.parametrize("state", [{"initial_std": 0.02}, {"noise_std": 0.1}])
def test_a_close_start_or_a_filter_that_never_settles_is_left_alone(state):
    assert not cell(state).estimator.underweighted
