"""Build a program, reach it on a board, drive it, and collect the results.

run = run_on_board(program, [Calls.once("init", x0), Calls({"step": (u, y)})])
assert run.matches
print(run.cost("step").instructions.max(), run.flash_bytes)
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.program import Program
from rtobs.hil.board import DEFAULT_BOARD, Board, load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls, Trace
from rtobs.hil.emulator import Emulator
from rtobs.hil.image import Image
from rtobs.hil.link import Link
from rtobs.hil.messages import LinkError
from rtobs.hil.ports import ProcessPort, open_port
from rtobs.hil.probes import check_clock
from rtobs.hil.qemu import running_qemu
from rtobs.hil.reference import split
from rtobs.hil.run import BoardRun
from rtobs.hil.signature import signatures
from rtobs.hil.target import Target

Script = Iterable[Calls] | Callable[[Target], object]


def run_on_board(
    program: Program,
    script: Script,
    board: str | Path | Board = DEFAULT_BOARD,
    port: str | None = None,
    compiler: str | None = None,
) -> BoardRun:
    """`script` is the calls to make, or a function that makes them, as a closed loop needs.

    A failure of the link does not raise: it is the run's `error`, beside the results so far.
    """
    return run_build(Build(program, load_board(board), compiler), script, port)


def run_build(build: Build, script: Script, port: str | None = None) -> BoardRun:
    run, target = BoardRun(build, port), None
    is_measured = port is not None or build.board.runner == "process"
    try:
        with connect(build, port) as target:
            start = perf_counter()
            if callable(script):
                script(target)
            else:
                for calls in script:
                    target.run(calls)
            run.stack_bytes = target.stack_bytes()
            if is_measured and target.traces:
                seconds = perf_counter() - start
                run.clock_check = check_clock(target.link, target.greeting, target.traces, seconds)
    except LinkError as error:
        run.error = error
    if target:
        run.traces, run.free_runs, run.gaps = target.traces, target.free_runs, target.gaps
        run.greeting, run.traffic = target.greeting, target.link.traffic
        if isinstance(target.link.port, Emulator):
            _take_counts(run, target.link.port)
        elif build.board.core and run.traces:
            _count_in_emulator(run)
    return run


@contextmanager
def connect(build: Build, port: str | None = None) -> Iterator[Target]:
    """With `port`, to a board that is already flashed; without, to the board's emulator."""
    board = build.board
    knows_image = board.memory is not None and (port is None or build.is_flashed)
    with ExitStack() as stack:
        if port is None and board.runner == "qemu":
            port = stack.enter_context(running_qemu(build.firmware, board))
        if port is not None:
            line = open_port(port, board.baud)
        elif board.runner == "builtin":
            line = _emulator(build)
        elif board.runner == "process":
            line = ProcessPort(build.firmware)
        else:
            stand_in = f", or emulate its core with --board {board.core}" if board.core else ""
            raise InputError(f"{board.name} is real hardware. Give its --port{stand_in}.")
        link = Link(stack.enter_context(closing(line)))
        if knows_image:
            link.function_at = Image(build.firmware).function_at
        yield Target(build, link)


def emulate(build: Build, script: Iterable[Calls]) -> tuple[Emulator, Target]:
    """Make these calls in the built-in emulator, whatever runs the board itself."""
    emulator = _emulator(build)
    target = Target(build, Link(emulator))
    for calls in script:
        target.run(calls)
    return emulator, target


def repeated_cold(run: BoardRun, rows: int) -> BoardRun:
    """The first rows of each series again, in the emulator, with empty caches for every call."""
    emulator, twin = emulate(run.build, [])
    emulator.meter.keep_cold()
    for trace in run.traces:
        twin.run(_calls_of(replace(trace, inputs=trace.inputs[:rows]), run.build.program))
    cold = BoardRun(run.build, traces=twin.traces)
    _take_counts(cold, emulator)
    return cold


def _emulator(build: Build) -> Emulator:
    entries = [f"{build.library.name}_{name}" for name in signatures(build.program)]
    return Emulator(build.emulated_firmware, build.board, entries)


def _count_in_emulator(run: BoardRun) -> None:
    """Repeat the calls on the same object code, where each instruction can be watched."""
    emulator, twin = emulate(
        run.build, (_calls_of(trace, run.build.program) for trace in run.traces)
    )
    _take_counts(run, emulator)
    if run.stack_bytes is None:
        run.stack_bytes = twin.stack_bytes()


def _calls_of(trace: Trace, program: Program) -> Calls:
    functions = list(map(signatures(program).__getitem__, trace.functions))
    parts = split(trace.inputs, [function.input_count for function in functions])
    inputs = {f.name: split(part, f.inputs) for f, part in zip(functions, parts, strict=True)}
    return Calls(inputs, trace.label, len(trace))


def _take_counts(run: BoardRun, emulator: Emulator) -> None:
    counts = emulator.take_calls()
    ends = np.cumsum([trace.status.size for trace in run.traces], dtype=int)
    for trace, part in zip(run.traces, np.split(counts, ends), strict=False):
        trace.modelled = part.reshape(*trace.status.shape, 3)
    run.emulator = emulator
