"""Options and output that commands share."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from rtobs.base.storage import descriptor


def _keep_apart(context: typer.Context, output: Path) -> Path:
    """A file that goes to standard output must not have the summary in it."""
    if descriptor(output) == 1:
        context.with_resource(redirect_stdout(sys.stderr))
    return output


SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.")]
DesignPath = Annotated[Path, typer.Argument(metavar="DESIGN", help="A file from `rtobs design`.")]
OutputFile = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write.", callback=_keep_apart)
]
OutputDir = Annotated[Path, typer.Option("--output", "-o", help="The folder to write in.")]
Logs = Annotated[
    list[Path] | None, typer.Option("--log", help="A log, such as a CSV file; may be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]


def show(as_json: bool, result: Mapping[str, Any], lines: Iterable[str]) -> None:
    typer.echo(json.dumps(result, indent=2) if as_json else "\n".join(lines))
