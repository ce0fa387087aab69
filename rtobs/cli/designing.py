"""design and verify."""

from typing import TYPE_CHECKING, Any

import typer

from rtobs.cli.common import AsJson, DesignPath, Logs, OutputFile, SpecPath, show

if TYPE_CHECKING:
    from rtobs.certificates.claim import Claim

app = typer.Typer()


@app.command()
def design(spec: SpecPath, output: OutputFile, log: Logs = None, as_json: AsJson = False) -> None:
    """Tune or train the spec's estimator, certify it, and save it."""
    from rtobs.designs.designer import design
    from rtobs.logs.reading import read_log
    from rtobs.model.model import Model
    from rtobs.outputs import require_distinct

    require_distinct(output, [spec, *(log or [])])
    model = Model.load(spec)
    result = design(model, [read_log(model, path) for path in log or []])
    result.save(output)
    claim, title = result.verify(), f"{result.estimator.title} for {model.name}"
    summary = {"design": str(output), "kind": result.estimator.kind, "notes": result.notes}
    verdict = f"certified: {claim.headline}" if claim else "not certified"
    show(
        as_json,
        summary | _facts(claim),
        [f"{title}, {verdict}.", *result.notes, f"Wrote {output}."],
    )


@app.command()
def verify(design: DesignPath, as_json: AsJson = False) -> None:
    """Recheck a design's certificate from its stored numbers, with no solver."""
    from rtobs.codegen.errors import CheckFailed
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
