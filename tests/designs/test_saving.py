"""After `restore`, a run goes on as if the power had never failed."""

import numpy as np
import pytest
from pydantic import create_model

import rtobs
from support.host_c import HostC, assert_same_bits
from support.recorded import STORED


def halves(name):
    design = rtobs.Design.load(STORED / f"{name}.json")
    log = rtobs.read_log(design.model, STORED / f"{name}.csv")
    log.y[15] = np.nan
    runtime = rtobs.Runtime(design)
    runtime.run(log[:17])
    return design, runtime, log[17:]


@pytest.mark.parametrize("name", ["luenberger", "neural", "ekf-uncertified", "mhe-learned"])
def test_the_bits_are_those_of_an_unbroken_run(name):
    design, unbroken, rest = halves(name)
    woken = rtobs.Runtime(design)
    woken.restore(unbroken.save())
    assert woken.state.tobytes() == unbroken.state.tobytes()
    assert_same_bits(woken.run(rest).x, unbroken.run(rest).x)


def test_c_takes_what_python_saved_with_any_integer(tmp_path):
    design, runtime, _ = halves("mhe-uncertified")
    runtime.state["first"] = -(2**30) - 1
    library = HostC(design.program(), tmp_path, flags=["-std=c99"])
    state = library.new_state()
    assert library.call("restore", state, runtime.save())[0] == 0
    assert state.tobytes() == runtime.state.tobytes()


def test_damage_and_another_design_are_refused_and_change_nothing():
    design, runtime, _ = halves("ekf-uncertified")
    saved, before = runtime.save(), runtime.state.tobytes()
    for k in np.flatnonzero(~np.isnan(saved)):
        damaged = saved.copy()
        damaged.view("u4")[k] ^= 1
        with pytest.raises(rtobs.InputError, match="damaged"):
            runtime.restore(damaged)
    assert runtime.state.tobytes() == before
    other = rtobs.Runtime(design.changed(spec=design.spec.changed(dt=0.1)))
    for numbers in (saved, saved[1:]):
        with pytest.raises(rtobs.InputError, match="another design"):
            other.restore(numbers)


def test_a_key_that_the_format_gains_leaves_saved_states_valid():
    design, runtime, _ = halves("ekf-uncertified")
    later = create_model("Later", __base__=type(design.estimator), novelty=(int, 0))
    fields = dict(design.estimator)
    rtobs.Runtime(design.changed(estimator=later(**fields))).restore(runtime.save())
    with pytest.raises(rtobs.InputError, match="another design"):
        rtobs.Runtime(design.changed(estimator=later(**fields, novelty=1))).restore(runtime.save())


@pytest.mark.parametrize("name", ["adaptive", "identifier", "version-2/pmsm-uncertified"])
def test_what_a_release_saved_is_taken_back(name):
    runtime = rtobs.Runtime(rtobs.Design.load(STORED / f"{name}.json"))
    saved = np.loadtxt(STORED / f"{name}.saved.txt", np.float32)
    runtime.restore(saved)
    assert_same_bits(runtime.save(), saved)
