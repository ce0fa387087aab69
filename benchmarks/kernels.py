"""Each float32 kernel on every argument within its reach, against NumPy in float64.

atan2 gets every y with x = 1. An optional argument n tries only every n-th float.
"""

import sys

import numpy as np

from rtobs.codegen.expr import apply
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.kernels.exponential import TANH_RATIONALS, tanh_within
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.numeric import NUMERIC
from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program

CHUNK = 2**20


def worst_share_of_bound(name, stride, reach=None):
    """With a `reach`, of the shorter tanh that a layer takes whose sums stay within it."""
    kernel, program = KERNELS[name], Program("kernel", FLOAT32)
    others = [1.0] * (len(kernel.arguments) - 1)

    def trace(x, result):
        result[0] = tanh_within(FLOAT32, x[0], reach) if reach else apply(name, x[0], *others)

    program.function("run", trace, {"x": 1}, {"result": 1})
    compiled, worst = Compiled(program), 0.0
    last = int(np.float32(reach or min(kernel.reach, 3e38)).view("u4"))
    for first in range(1, last, CHUNK * stride):
        sizes = np.arange(first, min(first + CHUNK * stride, last), stride, dtype="u4").view("f4")
        for x in (sizes,) if name == "log" else (sizes, -sizes):
            _, (got,) = compiled.run("run", compiled.new_state(), len(x), x[:, None])
            exact = NUMERIC[name](None, x.astype(float), *others)
            allowed = (kernel.absolute + kernel.relative * abs(exact)) * FLOAT32.roundoff
            worst = max(worst, np.max(abs(got[:, 0] - exact) / (allowed + FLOAT32.smallest_normal)))
    return worst


if __name__ == "__main__":
    print("| Kernel | Worst error over its stated bound |\n|---|---|")
    stride = int(*sys.argv[1:] or [1])
    shares = {name: worst_share_of_bound(name, stride) for name in KERNELS}
    for *_, reach in TANH_RATIONALS[32][:-1]:
        shares[f"tanh within {reach}"] = worst_share_of_bound("tanh", stride, reach)
    print("\n".join(f"| {name} | {share:.2f} |" for name, share in shares.items()))
    sys.exit(not all(share <= 1 for share in shares.values()))
