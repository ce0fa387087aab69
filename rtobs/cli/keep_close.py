"""keep-close."""

import typer

app = typer.Typer()
