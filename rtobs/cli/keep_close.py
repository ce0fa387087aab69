"""keep-close."""

import typer

from rtobs.cli.common import AsJson, OutputDir, SpecPath, show

app = typer.Typer()


@app.command("keep-close")
def keep_close(spec: SpecPath, output: OutputDir, as_json: AsJson = False) -> None:
    """Bound a network controller's distance from its reference model."""
    from rtobs.keep_close.run import FILES, bound_controller
    from rtobs.report.terminal import print_verdict

    outcome = bound_controller(spec, output)
    if as_json:
        show(as_json, outcome.summary, [])
    else:
        print_verdict(outcome.page, [f"Wrote {', '.join(FILES)} in {output}."])
    if not outcome.summary["passed"]:
        raise typer.Exit(1)
