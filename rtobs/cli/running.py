"""simulate and estimate."""

from pathlib import Path
from typing import Annotated

import typer

from rtobs.base.errors import InputError
from rtobs.cli.common import AsJson, DesignPath, OutputFile, SpecPath, show

app = typer.Typer()


@app.command()
def simulate(
    spec: SpecPath,
    output: OutputFile,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The random seed, if not the spec's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate the spec's plant, and write the run as a log."""
    from rtobs.base.outputs import require_distinct
    from rtobs.logs.writing import write_log
    from rtobs.model.model import Model
    from rtobs.simulation.simulator import simulate

    require_distinct(output, [spec])
    model = Model.load(spec)
    log = simulate(model, seed)
    write_log(model, log, output)
    notes = [*model.timing_notes(), *log.notes]
    result = {"log": str(output), "rows": len(log), "notes": notes}
    show(as_json, result, [*notes, f"Wrote {len(log):,} rows to {output}."])


@app.command()
def estimate(
    design: DesignPath,
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="The log, or one file per sensor.")
    ],
    output: OutputFile,
    initial: Annotated[
        list[str] | None,
        typer.Option(metavar="STATE=VALUE", help="A state's first estimate. May be repeated."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Set a parameter. May be repeated."),
    ] = None,
    layout: Annotated[
        Path | None,
        typer.Option(metavar="TOML", help="A file whose [log] table replaces the design's."),
    ] = None,
    smooth: Annotated[
        bool, typer.Option("--smooth", help="Use later samples as well as earlier ones.")
    ] = False,
    std: Annotated[
        bool, typer.Option("--std", help="Add each state's standard deviation.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a design over a log, and write its estimates."""
    from rtobs.base.outputs import require_distinct
    from rtobs.designs.design import Design
    from rtobs.designs.estimating import estimate_to_csv
    from rtobs.designs.health import HealthSummary
    from rtobs.logs.reading import read_layout, read_log

    require_distinct(output, [design, *logs, *([layout] if layout else [])])
    loaded, start = Design.load(design), _assignments("--initial", "STATE", initial)
    parameters = _assignments("--set", "NAME", settings) or None
    log = read_log(loaded.model, logs, read_layout(layout) if layout else None)
    health = HealthSummary(loaded.model, len(log))
    scores, flags = estimate_to_csv(loaded, log, output, start, health, smooth, std, parameters)
    lines = [
        *log.notes,
        *(
            f"RMSE of {name}: {score:.4g} {loaded.model.error_unit(name)}".rstrip()
            for name, score in scores.items()
        ),
    ]
    lines += ["These leave out the first tenth of the log, in which the estimate settles."] * bool(
        scores
    )
    lines += [*health.lines(), *(f"Warning: {warning}" for warning in health.warnings())]
    summary = {"estimates": str(output), "rows": len(log), "rmse": scores, "notes": log.notes}
    summary["flags"] = {flag.name: count for flag, count in flags.items()}
    by_sensor = summary["sensor_flags"] = dict[str, dict[str | None, int]]()
    for (name, flag), count in health.by_sensor.items():
        by_sensor.setdefault(name, {})[flag.name] = count
    summary["warnings"] = health.warnings()
    show(as_json, summary, [*lines, f"Wrote {len(log):,} rows to {output}."])


def _assignments(option: str, what: str, texts: list[str] | None) -> dict[str, float]:
    values = {}
    for text in texts or ():
        name, _, value = text.partition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise InputError(
                f"{option} {text}: write it as {what}=VALUE, such as soc=0.5."
            ) from None
    return values
