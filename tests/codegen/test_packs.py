import numpy as np

from rtobs.codegen.llvm_printer import print_llvm
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program

SIZE = 48


def sweeps(seed, values, others, shift, forget):
    """Entry by entry, on runs that overlap in every way. It works on numbers and on programs."""
    rng = np.random.default_rng(seed)
    for _ in range(6):
        forget(others)
        count, (to, source) = rng.integers(3, 24), rng.integers(0, 20, 2).tolist()
        to, source = (start + shift if rng.random() < 0.3 else start for start in (to, source))
        source = to if rng.random() < 0.5 else source
        order, picks = rng.permutation(count), rng.integers(0, rng.integers(1, 36), count)
        factor = values[int(rng.integers(SIZE))]
        for k in (order if rng.random() < 0.3 else np.arange(count)).tolist():
            values[to + k] = values[source + k] - others[int(picks[k])] * factor
        if rng.random() < 0.7:
            forget(values)


def test_stores_that_become_vectors_keep_their_order_and_their_bits():
    program, seeds = Program("packs", FLOAT32), range(8)

    def trace(given, shift, result):
        others = program.local("others", SIZE, initial=given.read())
        for seed in seeds:
            values = program.local("values", SIZE, initial=given.read())
            program.forget(values)
            sweeps(seed, values, others, program.as_index(shift[0]), program.forget)
            with program.loop(SIZE) as k:
                result[seed * SIZE + k] = values[k]

    program.function("run", trace, {"given": SIZE, "shift": 1}, {"result": len(seeds) * SIZE})
    assert print_llvm(program).count("fsub <") > len(seeds)
    compiled, given = Compiled(program), np.random.default_rng(0).uniform(-1, 1, SIZE).astype("f4")
    for shift in (0, 1, 4):
        _, (result,) = compiled.call("run", compiled.new_state(), given, [shift])
        for seed, found in zip(seeds, result.reshape(-1, SIZE), strict=True):
            expected = given.copy()
            sweeps(seed, expected, given, shift, lambda _: None)
            np.testing.assert_array_equal(found, expected)
