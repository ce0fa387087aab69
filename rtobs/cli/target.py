"""demo, generate, hil and boards."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rtobs.cli.common import AsJson, DesignPath, Logs, OutputDir, show
from rtobs.targets.modes import Mode

if TYPE_CHECKING:
    from rtobs.targets.hil import HilResult

app = typer.Typer()

_BOARD = typer.Option("--board", help="A name from `rtobs boards`, or a board's TOML file.")
Baud = Annotated[int | None, typer.Option(min=1, help="The serial rate, if not the board's.")]
ClockMhz = Annotated[float | None, typer.Option(help="The core's clock, if not the board's.")]
Backend = Annotated[str, typer.Option(help="What writes the C: c, casadi or (MHE only) acados.")]
Compiler = Annotated[str | None, typer.Option("--cc", help="A GCC to use in place of Zig.")]


@app.command()
def demo(
    example: Annotated[str, typer.Argument(metavar="[EXAMPLE]")] = "pendulum",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder, if not EXAMPLE-demo.")
    ] = None,
    board: Annotated[str, _BOARD] = "cortex-m4f",
    listing: Annotated[bool, typer.Option("--list", help="List the examples.")] = False,
    as_json: AsJson = False,
) -> None:
    """Take a bundled example from its spec to a report."""
    if listing:
        from rtobs.targets.catalogue import examples

        width = max(map(len, found := examples()))
        show(as_json, found, (f"{name:{width}}  {text}" for name, text in found.items()))
        return
    from rtobs.targets.demonstration import default_folder, demo

    _conclude(demo(example, output, board), output or default_folder(example), as_json)


@app.command()
def generate(
    design: DesignPath,
    output: OutputDir,
    board: Annotated[str | None, _BOARD] = None,
    backend: Backend = "c",
    baud: Baud = None,
    clock_mhz: ClockMhz = None,
    compiler: Compiler = None,
    as_json: AsJson = False,
) -> None:
    """Write a design as a C library.

    With --board, also write the firmware that `rtobs hil` talks to.
    """
    from rtobs.targets.generating import generate

    files = generate(
        design,
        output,
        board=board,
        backend=backend,
        baud=baud,
        clock_mhz=clock_mhz,
        compiler=compiler,
    )
    tops = [path.relative_to(output).parts for path in files]
    listed = ", ".join(dict.fromkeys(parts[0] + "/" * (len(parts) > 1) for parts in tops))
    show(
        as_json, {"passed": True, "files": list(map(str, files))}, [f"Wrote in {output}: {listed}"]
    )


@app.command()
def hil(
    design: DesignPath,
    output: OutputDir,
    board: Annotated[str, _BOARD] = "cortex-m4f",
    port: Annotated[str | None, typer.Option(help="The serial port of a flashed board.")] = None,
    log: Logs = None,
    budget_us: Annotated[
        float | None, typer.Option(help="The microseconds that a step may take.")
    ] = None,
    mode: Annotated[
        Mode, typer.Option(help="Replay rows, close the loop, or run on a timer.")
    ] = Mode.REPLAY,
    steps: Annotated[int | None, typer.Option(help="How many steps to run.")] = None,
    baud: Baud = None,
    clock_mhz: ClockMhz = None,
    flash: Annotated[bool, typer.Option("--flash", help="Flash the board first.")] = False,
    backend: Backend = "c",
    compiler: Compiler = None,
    as_json: AsJson = False,
) -> None:
    """Test a design's C on a board, for equal bits and for time."""
    from rtobs.targets.hil import run_hil

    result = run_hil(
        design,
        output,
        board=board,
        port=port,
        log=log or None,
        budget_us=budget_us,
        mode=mode,
        steps=steps,
        baud=baud,
        clock_mhz=clock_mhz,
        flash=flash,
        backend=backend,
        compiler=compiler,
    )
    _conclude(result, output, as_json)


@app.command()
def boards(as_json: AsJson = False) -> None:
    """List the boards, and how each has been tested."""
    from rtobs.hil.board import boards

    fields = ["description", "tested", "core", "runner", "clock_mhz", "flash_wait_states", "baud"]
    found = boards()
    lines = [
        f"{board.name:15}{board.description}\n{'':15}Tested: {board.tested}" for board in found
    ]
    show(
        as_json,
        {board.name: {key: getattr(board, key) for key in fields} for board in found},
        [*lines, "", "No firmware of rtobs has run on a real microcontroller."],
    )


def _conclude(result: "HilResult", folder: Path, as_json: bool) -> None:
    from rtobs.report.terminal import print_verdict

    if as_json:
        typer.echo(json.dumps(result.summary, indent=2))
    else:
        print_verdict(result.page, [f"Report: {folder / 'report.html'}"])
    for failure in result.failures:
        typer.echo(f"failed: {failure}", err=True)
    if not result.passed:
        raise typer.Exit(1)
