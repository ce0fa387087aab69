"""From a spec to a certified controller, its lower bounds and its report."""

import json
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from rtobs.base.outputs import OutputFolder
from rtobs.base.records import located
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.proving import prove, require_stable
from rtobs.keep_close.report import SUBTITLE, Analysis
from rtobs.keep_close.result import CertifiedController, state_claim
from rtobs.keep_close.scenarios import scenario_runners
from rtobs.keep_close.search import find_worst
from rtobs.keep_close.simulation import LoopSimulator
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.keep_close.system import Obstacle
from rtobs.keep_close.training import make_controller
from rtobs.networks.network import Network
from rtobs.report.page import Check, Outcome, Page

FILES = ("controller.json", "report.html", "report.json")


def analyse(spec: str | Path | KeepCloseSpec, network: Network | None = None) -> Analysis:
    """Train or import the network, unless one is given; prove its bounds; search for the worst.

    Where there is no bound, the `CheckFailed` names the obstacle.
    """
    path = None if isinstance(spec, KeepCloseSpec) else Path(spec)
    parsed = spec if isinstance(spec, KeepCloseSpec) else KeepCloseSpec.load(spec)
    with located(path), threadpool_limits(1):
        loop = ClosedLoop(parsed)
        require_stable(loop)
        planned = scenario_runners(loop)
        controller = make_controller(loop, path.parent if path else Path(), network)
        certificate = prove(controller)
        proven = certificate.check(controller)
        simulator = LoopSimulator(controller)
        worst = find_worst(simulator, proven, parsed.controller.seed)
        scenarios = [runner.assess(simulator, worst.deltas, proven) for runner in planned]
    stored = CertifiedController(spec=parsed, network=controller.network, certificate=certificate)
    return Analysis(stored, proven, worst, scenarios, loop, state_claim(controller, proven))


def bound_controller(spec: str | Path, folder: str | Path) -> Analysis:
    """`analyse`, and write controller.json, report.html and report.json in the folder."""
    output = OutputFolder(Path(folder))
    output.require_free(FILES)
    output.withdraw(FILES[1:])
    try:
        outcome = analyse(spec)
    except Obstacle as obstacle:
        failure = Check("Certificate", Outcome.FAILED, str(obstacle))
        page = Page(Path(spec).stem, SUBTITLE, [failure])
        summary = dict.fromkeys(("gamma", "sigma", "gamma_lower")) | {"obstacle": str(obstacle)}
        output.write(_reports(page, {"passed": False, "certified": False, **summary}))
        raise
    output.write(
        {FILES[0]: outcome.controller.to_json(), **_reports(outcome.page, outcome.summary)}
    )
    return outcome


def _reports(page: Page, summary: dict[str, Any]) -> dict[str, str]:
    return {"report.html": page.html(), "report.json": json.dumps(summary, indent=2) + "\n"}
