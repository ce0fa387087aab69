"""A report's verdict on one screen."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rtobs.report.page import Outcome, Page

_MARKS = {
    Outcome.PASSED: Text("pass", "green"),
    Outcome.FAILED: Text("FAIL", "bold red"),
    Outcome.WARNING: Text("warn", "bold yellow"),
}


def print_verdict(page: Page, footer: Iterable[str] = ()) -> None:
    console, grid = Console(highlight=False), Table.grid(padding=(0, 2))
    for check in page.checks:
        grid.add_row(_MARKS.get(check.outcome), Text(check.name, "bold"), Text(check.detail))
    console.print(Text.assemble((page.title, "bold"), f": {page.subtitle}"))
    console.print(grid)
    colour = "red" if not page.passed else "yellow" if page.warnings else "green"
    console.print(Text(page.verdict, f"bold {colour}"))
    for line in footer:
        console.print(Text(line), soft_wrap=True)
