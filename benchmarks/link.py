"""How fast HIL replays: in the built-in emulator, and on a slow serial line with latency.

The line is a real pseudo-terminal, throttled by the tests' device, with the host board behind it.
Times are wall-clock, and include the comparison with Python but not the build.
"""

import sys
import time
from pathlib import Path

import rtobs
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.session import connect
from rtobs.targets.catalogue import EXAMPLES

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.serial_device import Device

BAUD, LATENCY = 115_200, 0.016


def replay(build, log, port=None, one_at_a_time=False):
    """Steps a second, and bytes a second in the busier direction."""
    with connect(build, port) as target:
        target.call("init", [0.0, 0.0, 0.0])
        target.run(Calls({"correct": (log.u[:1], log.y[:1]), "predict": (log.u[:1],)}))
        traffic, start = target.link.traffic, time.perf_counter()
        sent, received = traffic.sent_bytes, traffic.received_bytes
        for part in [log[k : k + 1] for k in range(len(log))] if one_at_a_time else [log]:
            trace = target.run(Calls({"correct": (part.u, part.y), "predict": (part.u,)}))
            assert not trace.differs.any()
        seconds = time.perf_counter() - start
    busier = max(traffic.sent_bytes - sent, traffic.received_bytes - received)
    return len(log) / seconds, busier / seconds


def main():
    model = rtobs.Model.load(EXAMPLES / "pendulum.toml")
    program, log = rtobs.design(model).program(), rtobs.simulate(model, rows=20_000)
    print(f"{'Replay of the pendulum':58}{'steps/s':>10}{'line rate':>11}")
    for board in ("cortex-m4f", "cortex-m0plus", "host"):
        print(f"{board:58}{replay(Build(program, load_board(board)), log)[0]:10,.0f}")
    emulated, host = (Build(program, load_board(board)) for board in ("cortex-m4f", "host"))
    title = "cortex-m4f, a step per request"
    print(f"{title:58}{replay(emulated, log[:2000], one_at_a_time=True)[0]:10,.0f}")
    lines = [
        ("1,000 steps", 1000, 0.0, False),
        ("10,000 steps", 10_000, 0.0, False),
        ("10,000 steps, 1% of each fault", 10_000, 0.01, False),
        ("a step per request", 100, 0.0, True),
    ]
    for title, rows, faults, one_at_a_time in lines:
        with Device([host.firmware], faults, BAUD, LATENCY) as device:
            steps, rate = replay(host, log[:rows], device.port, one_at_a_time)
        title = f"{BAUD:,} baud, {1e3 * LATENCY:g} ms each way: {title}"
        print(f"{title:58}{steps:10,.0f}{rate / (BAUD / 10):11.0%}")


if __name__ == "__main__":
    main()
