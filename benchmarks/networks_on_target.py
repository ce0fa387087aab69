"""Neural observers on an emulated Cortex-M4F, beside the C that CasADi prints for the same step.

The weights are random, except in the last row: a trained design, which also has filter states.
Ours is the whole `step`, with its guards and compensated state. CasADi's is the bare arithmetic,
built with Arm's GCC and newlib.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import casadi
import numpy as np
import unicorn
from elftools.elf.elffile import ELFFile
from pendulum import DT, MODEL
from scipy.linalg import block_diag
from unicorn import arm_const

import rtobs
from rtobs.designs.designer import build
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.networks.network import Layer, Network

GCC = ["arm-none-eabi-gcc", "-mthumb", "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"]
FLOAT_MATHS = ["-O3", "-ffast-math", "-DFLOAT_MATHS", "-fsingle-precision-constant"]
CALLER = """
#include <math.h>
#ifdef FLOAT_MATHS
#define tanh tanhf
#endif
#include "peer.c"
void run(casadi_real *v)
{
    const casadi_real *in[] = {v};
    casadi_real *out[] = {v + 8};
    peer(in, out, 0, 0, 0);
}
"""
DATA, RETURN = 0x2000_0000, 0x100


def networks(gain):
    rng = np.random.default_rng(0)

    def network(*weights):
        layers = [Layer(weights=w, activation="tanh") for w in (1000 * weights[0], *weights[1:-1])]
        return Network(layers=layers, output=np.hstack([gain, 1e-4 * gain * weights[-1]]))

    def dense(*widths):
        shapes = zip((*widths, 3), (1, *widths), strict=True)
        return network(*(rng.normal(size=shape) / np.sqrt(shape[1]) for shape in shapes))

    middle, last = (block_diag(*rng.normal(size=(3, *shape))) for shape in ((2, 3), (1, 2)))
    return {
        "Three 1-3-2-1 networks": network(rng.normal(size=(9, 1)), middle, last),
        "1-4-3": dense(4),
        "1-16-16-3": dense(16, 16),
        "1-64-3": dense(64),
        "1-128-128-3": dense(128, 128),
    }


def casadi_instructions(network, flags, innovations):
    v = casadi.SX.sym("v", 5)  # The state, the input and the sample.
    signal = residual = v[4] - v[0]
    for layer in network.layers:
        signal = casadi.tanh(casadi.sparsify(casadi.DM(layer.weights)) @ signal)
    x = v[:3] + casadi.sparsify(casadi.DM(network.output)) @ casadi.vertcat(residual, signal)
    push = v[3] + x[2]
    following = x + casadi.vertcat(DT * x[1] + DT**2 / 2 * push, DT * push, 0)
    generator = casadi.CodeGenerator("peer.c", {"casadi_real": "float"})
    generator.add(casadi.Function("peer", [v], [casadi.vertcat(x, following)]))
    with tempfile.TemporaryDirectory() as scratch:
        generator.generate(f"{scratch}/")
        Path(scratch, "run.c").write_text(CALLER)
        link = ["-nostartfiles", "--specs=nosys.specs", "-Wl,-e,run", "-lm", "-o", "run.elf"]
        subprocess.run([*GCC, *flags, "run.c", *link], cwd=scratch, check=True)
        return max(emulate(Path(scratch, "run.elf"), innovation) for innovation in innovations)


def emulate(image, innovation):
    core, executed = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB), []
    core.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
    core.mem_map(0, 2**22)
    core.mem_map(DATA, 2**20)
    with image.open("rb") as file:
        elf = ELFFile(file)
        for segment in elf.iter_segments("PT_LOAD"):
            core.mem_write(segment["p_vaddr"], segment.data())
    core.mem_write(DATA, np.array([0, 0.1, 0.2, 0.3, innovation], "f4").tobytes())
    for name, value in {"R0": DATA, "SP": DATA + 2**20, "LR": RETURN | 1}.items():
        core.reg_write(getattr(arm_const, f"UC_ARM_REG_{name}"), value)
    core.hook_add(unicorn.UC_HOOK_CODE, lambda *_: executed.append(1))
    core.emu_start(elf["e_entry"] | 1, RETURN)
    return len(executed)


def main():
    linear = build(rtobs.Model.from_dict(MODEL | {"estimator": {"kind": "luenberger"}}))
    log = rtobs.simulate(linear.model, rows=300)
    log.y[200:220], log.u[210] = np.nan, np.nan
    calls = [Calls.once("init", linear.model.initial), Calls({"step": (log.u, log.y)})]
    innovations = np.random.default_rng(0).normal(0, 0.001, 5)
    print("| Network, tanh | Instructions | Cycles | Flash | CasADi | With float maths |")
    print("|---|---|---|---|---|---|")
    designs = {
        name: linear.changed(estimator=linear.estimator.changed(network=network))
        for name, network in networks(linear.estimator.network.output).items()
    }
    asked = {"kind": "neural", "hidden": [16, 16], "activation": "tanh"}
    designs["`hidden = [16, 16]`"] = build(rtobs.Model.from_dict(MODEL | {"estimator": asked}))
    for name, design in designs.items():
        network = design.estimator.network
        run = run_on_board(design.program(), calls, "cortex-m4f")
        assert run.matches
        cost, peers = run.cost("step"), ["", ""]
        # GCC takes many minutes over CasADi's straight-line code for the largest.
        if shutil.which(GCC[0]) and sum(network.widths) <= 64 and network.input_size == 1:
            peers = [
                f"{casadi_instructions(network, f, innovations):,}" for f in (["-O2"], FLOAT_MATHS)
            ]
        print(
            f"| {name} | {cost.instructions.max():,}"
            f" | {cost.cycles.max():,}"
            f" | {run.flash_bytes:,} | {' | '.join(peers)} |"
        )


if __name__ == "__main__":
    main()
