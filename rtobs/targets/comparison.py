"""Design every kind that suits a model, and recommend one under the spec's budget."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.records import located
from rtobs.designs.budget import BoardCost, cost_of
from rtobs.designs.design import Design
from rtobs.designs.designer import build, designing
from rtobs.designs.precision import check_precision
from rtobs.designs.tuning.tuner import Tuner, score
from rtobs.estimators.estimator import checked_kind, kind_named, kinds_with, own_keys, precision_for
from rtobs.hil.board import DEFAULT_BOARD, Board, load_board
from rtobs.logs.reading import read_logs
from rtobs.model.model import Model
from rtobs.model.spec import EstimatorChoice
from rtobs.targets.backends import DEFAULT_BACKEND, build_of
from rtobs.targets.driving import Driver
from rtobs.targets.sources import subject_of
from rtobs.training.data import Dataset, simulated_logs
from rtobs.training.loss import Score

EQUALLY_ACCURATE = 0.03
SIMULATED_ROWS, MOST_RUNS = 40_000, 10


def board_cost(
    design: Any,
    board: str | Path | Board = DEFAULT_BOARD,
    log: Any = None,
    steps: int = 200,
    backend: str = DEFAULT_BACKEND,
) -> BoardCost:
    subject = subject_of(design)
    run = Driver(subject, build_of(subject, backend, load_board(board)), steps=steps).run(log)
    return cost_of(run, subject.sequences, subject.budget, subject.dt)


@dataclass(frozen=True)
class Entry:
    kind: str
    design: Design
    score: Score
    certificate: str | None
    cost: BoardCost


@dataclass(frozen=True)
class Comparison:
    model: Model
    board: str
    origin: str
    """What the accuracy was measured on."""
    entries: list[Entry]
    left_out: dict[str, str]
    """Why each of the other kinds has no design."""

    @property
    def recommended(self) -> Entry | None:
        """Of the most accurate within the budget: a certified one, and then the cheapest."""
        fitting = [entry for entry in self.entries if not entry.cost.failures]
        best = min((entry.score.loss for entry in fitting), default=0.0)
        near = [entry for entry in fitting if entry.score.loss <= best + EQUALLY_ACCURATE]
        return min(
            near, key=lambda e: (not e.certificate, e.cost.cycles or e.cost.us or 0), default=None
        )

    def summary(self) -> dict[str, Any]:
        chosen = self.recommended
        return {
            "passed": chosen is not None,
            "recommended": chosen and chosen.kind,
            "board": self.board,
            "scored_on": self.origin,
            "kinds": {
                entry.kind: {
                    "rmse": entry.score.rmse,
                    "mean_innovation": entry.score.innovation,
                    "certified": bool(entry.certificate),
                    "certificate": entry.certificate,
                    **asdict(entry.cost),
                }
                for entry in self.entries
            },
            "left_out": self.left_out,
        }


def compare(
    model: Model, logs: Any = (), board: str | Path = DEFAULT_BOARD, kinds: Sequence[str] = ()
) -> Comparison:
    """Each kind is designed as `design` would, and all are scored on the same unseen data."""
    target, given = load_board(board), read_logs(model, logs)
    entries, left_out = list[Entry](), dict[str, str]()
    with designing(model):
        checked_kind(model)
        for kind in kinds:
            with located("--kind"):
                kind_named(kind)
        make: Callable[[Model], tuple[Design, Score]]
        if given:
            tuner = Tuner(model, given, build)
            data, origin = tuner.data, "the held-out quarter of the logs"

            def make(variant: Model) -> tuple[Design, Score]:
                fit = tuner.tune(variant)
                return fit.design, fit.score
        else:
            runs = simulated_logs(model, SIMULATED_ROWS, most=MOST_RUNS, training=False)
            data, origin = Dataset(model, runs), "simulated runs that no kind trained on"
            batch = data.batch(by_run=True)

            def make(variant: Model) -> tuple[Design, Score]:
                design = build(variant)
                return design, score(design, batch)

        for kind in dict.fromkeys(kinds or [*kinds_with("comparison"), model.spec.estimator.kind]):
            try:
                design, scored = make(_as_kind(model, kind))
                check_precision(design, data.logs, data.initials)
            except (CheckFailed, InputError) as error:
                left_out[kind] = str(error).removeprefix(f"{model.source}: ")
                continue
            claim = design.verify()
            cost = board_cost(design, target, data.logs[0][:1000])
            entries.append(Entry(kind, design, scored, claim.headline if claim else None, cost))
    if not entries:
        reasons = "\n".join(f"{kind}: {reason}" for kind, reason in left_out.items())
        raise CheckFailed(f"no kind of estimator suits this model.\n{reasons}")
    return Comparison(model, target.name, origin, entries, left_out)


def _as_kind(model: Model, kind: str) -> Model:
    """The spec's keys of [estimator] carry over to each kind that has them."""
    known = kind_named(kind).Settings.model_fields
    keys = {key: value for key, value in own_keys(model).items() if key in known}
    choice = EstimatorChoice(kind=kind, precision=precision_for(kind, model), **keys)
    return model.changed(estimator=choice)
