"""design, compare, verify and keep-close."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtobs.base.errors import CheckFailed, InputError
from rtobs.cli.common import AsJson, DesignPath, Logs, OutputDir, OutputFile, SpecPath, show

if TYPE_CHECKING:
    from rtobs.certificates.claim import Claim
    from rtobs.report.page import ReportTable

app = typer.Typer()


@app.command()
def design(
    spec: SpecPath,
    output: OutputFile,
    log: Logs = None,
    report: Annotated[
        Path | None, typer.Option(help="Write the tuning's report here, not beside the design.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Design the spec's estimator, tune it on any logs, and save it."""
    from rtobs.base.outputs import require_distinct
    from rtobs.base.storage import is_stream
    from rtobs.designs.designer import design, tune
    from rtobs.model.model import Model

    require_distinct(output, [spec, *(log or [])])
    model, findings = Model.load(spec), None
    if report and (not log or report.resolve() == output.resolve()):
        raise InputError("--report: needs --log, and a name that differs from the design's.")
    # A design that goes to a pipe has nothing to stand beside.
    beside = None if is_stream(output) else output.with_suffix(".fit.html")
    page = (report or beside) if log else None
    write = _report_writer(page, report is not None, [spec, *(log or [])]) if page else None
    if log:
        from rtobs.designs.tuning.findings import FitSummary

        findings = FitSummary.of(tune(model, log))
    result = findings.fit.design if findings else design(model)
    result.save(output)
    if findings and write:
        from rtobs.designs.tuning.fit_report import fit_page

        write(fit_page(findings).html())
    claim, title = result.verify(), f"{result.estimator.title} for {model.name}"
    summary: dict[str, Any] = {"design": str(output), "kind": result.estimator.kind}
    summary |= {"notes": result.notes, **_facts(claim)}
    lines = [f"{title}, certified.", claim.headline] if claim else [f"{title}, not certified."]
    lines += result.notes
    if findings:
        summary |= {"fit": findings.summary(), "report": page and str(page)}
        lines += findings.lines()
    show(as_json, summary, [*lines, f"Wrote {output}{f' and {page}' * bool(page)}."])


@app.command()
def compare(
    spec: SpecPath,
    log: Logs = None,
    board: Annotated[str | None, typer.Option(help="A name from `rtobs boards`.")] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="Try only this kind. May be repeated.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Compare the default C with that of casadi, acados or all."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML report to write.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the accuracy and cost of each kind of estimator.

    With --backend, compare the generators of C for one spec or design instead.
    """
    from rtobs.hil.board import DEFAULT_BOARD
    from rtobs.model.model import Model
    from rtobs.targets import comparison_report as report
    from rtobs.targets.comparison import compare

    path = output or Path(f"{spec.stem}.compare.html")
    write = _report_writer(path, output is not None, [spec, *(log or [])])
    if backend:
        if kind:
            raise InputError("--backend compares the generators for one design, so drop --kind.")
        from rtobs.targets.backend_comparison import compare_backends

        found = compare_backends(spec, backend, board or DEFAULT_BOARD, log or None)
        write(found.page().html())
        lines = [*_aligned(found.table()), "", found.method()]
        lines += [f"{name} is left out: {reason}" for name, reason in found.left_out.items()]
        show(as_json, found.summary() | {"report": str(path)}, [*lines, f"Wrote {path}."])
        return
    result = compare(Model.load(spec), log or [], board or DEFAULT_BOARD, kind or [])
    write(report.comparison_page(result).html())
    lines = [*_aligned(report.comparison_table(result)), "", report.method(result)]
    lines += [f"{name} is left out: {reason}" for name, reason in result.left_out.items()]
    lines += [report.recommendation(result), f"Wrote {path}."]
    show(as_json, result.summary() | {"report": str(path)}, lines)
    if result.recommended is None:
        raise typer.Exit(1)


@app.command()
def verify(design: DesignPath, as_json: AsJson = False) -> None:
    """Check a design's proof again, and print what it says."""
    from rtobs.targets.stored import load_stored

    claim = load_stored(design).verify()
    if claim is None:
        raise CheckFailed(
            f"{design}: not certified. For an EKF or an MHE, set certify = true under [estimator]"
            " and design it again."
        )
    scope = "regional, so it holds only within the limits below" if claim.regional else "global"
    lines = [f"The certificate is {scope}.", claim.headline]
    parts = {"It assumes that:": claim.assumptions, "It concludes that:": claim.conclusions}
    for title, entries in parts.items():
        lines += ["", title, *(f"  - {entry}" for entry in entries)]
    show(as_json, _facts(claim), lines)


@app.command("keep-close")
def keep_close(spec: SpecPath, output: OutputDir, as_json: AsJson = False) -> None:
    """Bound a network controller's distance from an ideal one."""
    from rtobs.keep_close.run import FILES, bound_controller
    from rtobs.report.terminal import print_verdict

    outcome = bound_controller(spec, output)
    if as_json:
        show(as_json, outcome.summary, [])
    else:
        print_verdict(outcome.page, [f"Wrote {', '.join(FILES)} in {output}."])
    if not outcome.summary["passed"]:
        raise typer.Exit(1)


def _aligned(table: "ReportTable") -> list[str]:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in (table.header, *table.rows)
    ]


def _facts(claim: "Claim | None") -> dict[str, Any]:
    return {"passed": True, "certified": bool(claim), "certificate": claim and claim.model_dump()}


def _report_writer(path: Path, is_named: bool, inputs: list[Path]) -> Callable[[str], object]:
    """Only a file that the user named may replace their work. This fails before any long job."""
    from rtobs.base.outputs import OutputFolder, require_distinct
    from rtobs.base.storage import write_atomically

    require_distinct(path, inputs)
    if is_named:
        return partial(write_atomically, path)
    folder = OutputFolder(path.parent)
    folder.require_free([path.name])
    return lambda html: folder.write({path.name: html})
