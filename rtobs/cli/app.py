"""The `rtobs` program, and its exit statuses."""

import io
import json
import sys

import typer

from rtobs.base.errors import CheckFailed, InputError
from rtobs.cli import designing, running, target

app = typer.Typer(
    help="Design a state estimator, prove that it converges, and run its C on a microcontroller.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (designing, running, target):
    app.add_typer(group.app)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="rtobs")
    except (CheckFailed, InputError, OSError) as error:
        failed = isinstance(error, CheckFailed)
        if "--json" in arguments:
            typer.echo(json.dumps({"passed": False, "error": str(error)}))
        typer.echo(f"{'failed' if failed else 'error'}: {error}", err=True)
        sys.exit(1 if failed else 2)
