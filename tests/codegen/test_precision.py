import numpy as np

from rtobs.codegen.precision import FLOAT32, FLOAT64


def test_directed_rounding_gives_the_two_neighbours():
    values = np.random.default_rng(0).normal(size=200) * np.logspace(-50, 37, 200)
    low, high = (FLOAT32.round_towards(values, end) for end in (-np.inf, np.inf))
    assert (low < values).all() and (values < high).all()
    assert np.array_equal(np.nextafter(low.astype("f4"), np.float32(np.inf)), high)
    assert np.array_equal(FLOAT64.round_towards(values, 0.0), values)
    ends = FLOAT32.round_towards([0.5, 1e39, np.inf], 0.0)
    assert ends.tolist() == [0.5, np.finfo("f4").max, np.inf]
