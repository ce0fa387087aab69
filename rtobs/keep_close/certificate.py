"""The stored proofs, and the exact check that turns them into bounds."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Self

from pydantic import Field, model_validator

from rtobs.base.errors import CheckFailed
from rtobs.base.records import NonNegative, Numbers, Positive, Record
from rtobs.codegen.expr import Expr
from rtobs.keep_close.bounds import Bound, Kind, Problem
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.enclosures import Enclosures
from rtobs.keep_close.error_system import ErrorSystems
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.sector import Enclosure
from rtobs.keep_close.spec import FORMS, Form
from rtobs.keep_close.system import Obstacle
from rtobs.proofs.exact import round_up
from rtobs.proofs.quadratic import LinearSignal, combination

Weights = tuple[tuple[str, float], ...]
"""A combination of states and references, by name."""


class Proof(Record):
    """A bound on the target's error; with no form, on its value in the reference model."""

    kind: Kind
    form: Form | None = None
    target: Weights
    decay: NonNegative = 0.0
    unknowns: Numbers

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if (self.kind == "peak") != (self.decay > 0) or (self.kind != "peak" and not self.form):
            raise ValueError("a peak needs a decay; the other kinds need a form and no decay")
        return self


@dataclass(frozen=True)
class Proven:
    """What the proofs establish, per output or per state and signal with a range."""

    by_form: dict[tuple[Kind, Form | None, Weights], Bound]
    gamma: dict[str, Bound] = field(default_factory=dict)
    sigma: dict[str, Bound] = field(default_factory=dict)
    envelope: dict[str, float] = field(default_factory=dict)
    reach: dict[str, float] = field(default_factory=dict)


class DeviationCertificate(Record):
    pole: Positive | None = None
    enclosures: dict[str, Enclosure]
    proofs: Annotated[list[Proof], Field(max_length=400)]

    def check(self, controller: Controller) -> Proven:
        """Recheck every enclosure and inequality, with no solver, or raise `CheckFailed`."""
        systems = ErrorSystems(Enclosures(controller, self.enclosures), self.pole)
        bounds = {}
        for index, proof in enumerate(self.proofs):
            posed = problem(systems, proof.kind, proof.form, proof.target, proof.decay)
            if (bound := posed.bound(proof.unknowns)) is None:
                raise CheckFailed(f"the inequality of proof {index} ({proof.kind}) does not hold.")
            bounds[proof.kind, proof.form, proof.target] = bound
        return conclude(controller.loop, bounds)


def problem(
    systems: ErrorSystems, kind: Kind, form: Form | None, target: Weights, decay: float = 0.0
) -> Problem:
    signals = systems.error if form else systems.model | systems.references
    by_name: dict[str, LinearSignal] = {str(node): signal for node, signal in signals.items()}
    if not {name for name, _ in target} <= by_name.keys():
        raise CheckFailed("a proof concerns a state that the spec does not have.")
    signal = combination((w for _, w in target), (by_name[name] for name, _ in target))
    return Problem(systems, systems.build(form, decay), kind, signal)


def weights_of(row: dict[Expr, float]) -> Weights:
    return tuple(sorted((str(node), weight) for node, weight in row.items()))


def error_of(loop: ClosedLoop, node: Expr) -> Weights:
    """The references are the same in both loops, so they drop out."""
    return weights_of({s: w for s, w in loop.linear[node].items() if str(s) in loop.spec.states})


def conclude(loop: ClosedLoop, bounds: dict[tuple[Kind, Form | None, Weights], Bound]) -> Proven:
    """Every bound assumes that both loops stay in range. Here the bounds themselves show it.

    Until a state first leaves its range, all constraints hold, and they keep it strictly inside.
    """

    def best(kind: Kind, target: Weights, forms: tuple[Form | None, ...]) -> Bound:
        found = [bounds[key] for form in forms if (key := (kind, form, target)) in bounds]
        if not found:
            raise CheckFailed(f"the certificate lacks a {kind} bound for {dict(target)}.")
        return min(found, key=lambda bound: bound.value)

    proven = Proven(bounds)
    for node in loop.ranged:
        model = best("peak", weights_of(loop.linear[node]), (None,)).value
        apart = best("peak", error, FORMS).value if (error := error_of(loop, node)) else 0.0
        finite = math.isfinite(model + apart)
        reach = round_up(Fraction(model) + Fraction(apart)) if finite else math.inf
        if not reach < min(-loop.box[node].low, loop.box[node].high):
            table = "states" if str(node) in loop.spec.states else "signals"
            raise Obstacle(
                f"{table}.{node}.range: {node} is only proven to stay within +/-{reach:.4g}"
                f" ({model:.4g} in the reference model, and {apart:.4g} of error), which does not"
                f" fit in {list(loop.box[node])}. Widen that range, or narrow those of the"
                " references and initial states."
            )
        proven.reach[str(node)] = reach
    for name, row in loop.outputs.items():
        proven.gamma[name] = best("gamma", weights_of(row), FORMS)
        proven.sigma[name] = best("sigma", weights_of(row), FORMS)
        proven.envelope[name] = best("peak", weights_of(row), FORMS).value
    return proven
