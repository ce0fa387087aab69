"""The commands that concern a board."""

import typer

app = typer.Typer()
