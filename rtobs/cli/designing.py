"""design and verify."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtobs.cli.common import AsJson, DesignPath, Logs, OutputFile, SpecPath, show
from rtobs.codegen.errors import CheckFailed, InputError

if TYPE_CHECKING:
    from rtobs.certificates.claim import Claim

app = typer.Typer()


@app.command()
def design(
    spec: SpecPath,
    output: OutputFile,
    log: Logs = None,
    report: Annotated[
        Path | None, typer.Option(help="The fit's HTML report. By default, beside the design.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tune or train the spec's estimator, certify it, and save it."""
    from rtobs.designs.designer import design, tune
    from rtobs.model.model import Model
    from rtobs.outputs import require_distinct

    require_distinct(output, [spec, *(log or [])])
    model, written, findings = Model.load(spec), [output], None
    if log:
        from rtobs.tuning.findings import Findings
        from rtobs.tuning.fit_report import fit_page

        path, write = _report_file(report, output, [spec, *log])
        findings = Findings.of(tune(model, log))
        result = findings.fit.design
        result.save(output)
        if path:
            write(fit_page(findings).html())
            written.append(path)
    elif report:
        raise InputError("--report: shows the fit to a log, so give --log too.")
    else:
        result = design(model)
        result.save(output)
    claim, title = result.verify(), f"{result.estimator.title} for {model.name}"
    summary: dict[str, Any] = {"design": str(output), "kind": result.estimator.kind}
    summary |= {"notes": result.notes, **_facts(claim)}
    lines = [f"{title}, {f'certified: {claim.headline}' if claim else 'not certified'}."]
    lines += result.notes
    if findings:
        summary |= {"fit": findings.summary(), "report": str(written[-1]) if path else None}
        lines += findings.lines()
    show(as_json, summary, [*lines, f"Wrote {' and '.join(map(str, written))}."])


def _report_file(
    named: Path | None, design: Path, inputs: list[Path]
) -> tuple[Path | None, Callable[[str], object]]:
    """Where the report goes, and how. Only a file that the user named may replace their work."""
    from rtobs.codegen.storage import write_atomically
    from rtobs.outputs import OutputFolder, require_distinct

    if named:
        require_distinct(named, inputs)
        if named.resolve() == design.resolve():
            raise InputError(f"{named}: is also the design. Give --report another name.")
        return named, partial(write_atomically, named)
    if design.exists() and not design.is_file():
        return None, len  # A pipe has no folder to write beside.
    folder, name = OutputFolder(design.parent), f"{design.stem}.fit.html"
    folder.require_free([name])
    return design.parent / name, lambda html: folder.write({name: html})


@app.command()
def verify(design: DesignPath, as_json: AsJson = False) -> None:
    """Recheck a design's certificate from its stored numbers, with no solver."""
    from rtobs.designs.design import Design

    claim = Design.load(design).verify()
    if claim is None:
        raise CheckFailed(f"{design}: not certified. Set certify = true under [estimator].")
    lines = [f"Certified, {'regionally' if claim.regional else 'globally'}: {claim.headline}."]
    for title, entries in (("If", claim.assumptions), ("Then", claim.conclusions)):
        lines += [title, *(f"  - {entry}" for entry in entries)]
    show(as_json, _facts(claim), lines)


def _facts(claim: "Claim | None") -> dict[str, Any]:
    return {"passed": True, "certified": bool(claim), "certificate": claim and claim.model_dump()}
