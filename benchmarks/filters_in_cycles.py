"""The EKF's worst step on the reference STM32F4, beside the symbolic peer under the same model.

Ours is what `rtobs hil` finds with default settings: the whole step with its guards, over a
simulation and the stress inputs. The peer's is its worst step in the simulation alone. Name specs
to time those in place of the usual plants. GCC takes minutes over the peer at 29 states.
"""

import shutil
import sys
from pathlib import Path

from scaling import chain
from symbolic_peer import COMPILER, run_peer, takes

import rtobs
from rtobs.designs.designer import build
from rtobs.targets.catalogue import EXAMPLES
from rtobs.targets.comparison import board_cost


def ungated(model):
    """The same filter as the peer's, which starts where the spec says and uses every sample."""
    spec = model.spec
    sensors = {name: sensor.changed(gate=False) for name, sensor in spec.sensors.items()}
    states = {name: state.changed(initial=state.nominal) for name, state in spec.states.items()}
    return rtobs.Model(spec.changed(sensors=sensors, states=states))


def row(model):
    design = build(model)
    cost, peer = board_cost(design, steps=600 if model.memories else 60), ["", ""]
    if shutil.which(COMPILER) and takes(model):
        log = rtobs.simulate(model, rows=20)
        cycles, _, x = run_peer(model, log)
        ours = rtobs.Runtime(build(ungated(model))).run(log, details=True)
        gap = model.state_space.difference(x, ours.x) / ours.std
        peer = [f"{cycles:,}", f"{abs(gap).max():.1%}"]
    figures = cost.cycles, cost.bound_cycles or 0, cost.flash_bytes, cost.ram_bytes
    form = design.estimator.short_cuts.covariance
    return [model.name, str(len(model.errors)), form, *(f"{f:,.0f}" for f in figures), *peer]


def main(paths):
    models = [] if paths else [chain(masses, {"kind": "ekf"}) for masses in (1, 4, 7, 14)]
    usual = [EXAMPLES / f"{name}.toml" for name in ("ahrs", "ins", "pmsm")]
    usual += sorted(Path(__file__).with_name("plants").glob("*.toml"))
    models += map(rtobs.Model.load, paths or usual)
    print("| Plant | States | Covariance | Cycles | Bound | Flash | RAM | Peer | Gap, in stds |")
    print("|---|---|---|---|---|---|---|---|---|")
    for model in models:
        print(f"| {' | '.join(row(model))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
