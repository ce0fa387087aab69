"""Search for the proofs; where there are none, name the obstacle."""

import math
from collections.abc import Callable

import numpy as np

from rtobs.base.progress import progress
from rtobs.keep_close.bounds import Bound, Kind, Problem
from rtobs.keep_close.certificate import (
    DeviationCertificate,
    Proof,
    Weights,
    conclude,
    error_of,
    problem,
    weights_of,
)
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.enclosures import Enclosures
from rtobs.keep_close.error_system import ErrorSystems
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.spec import FORMS, Form
from rtobs.keep_close.system import Obstacle
from rtobs.proofs.quadratic import combination

_DECAY_STEP, _MOST_DECAY_STEPS = 1.4, 14
_MOST_STATES_TO_TUNE = 20  # Larger systems take seconds a solve, so targets share a decay.


def require_stable(loop: ClosedLoop) -> None:
    if not loop.poles.real.max() < 0:
        pole = loop.poles[loop.poles.real.argmax()]
        raise Obstacle(f"ideal: the reference model is not stable: it has a pole at {pole:.3g}.")


def prove(controller: Controller) -> DeviationCertificate:
    """Raise `Obstacle`, with the part of the spec to change, if no bound is found."""
    loop, analysis = controller.loop, controller.loop.spec.analysis
    systems = ErrorSystems(
        Enclosures(controller, None), loop.bandwidth if analysis.filters else None
    )
    search, outputs = _BoundSearch(systems), [weights_of(row) for row in loop.outputs.values()]
    errors = dict.fromkeys([*outputs, *filter(None, (error_of(loop, s) for s in loop.ranged))])
    forms = list(FORMS) if analysis.form == "best" else [analysis.form]
    with progress("Proving", len(loop.ranged) + len(outputs) + len(errors)) as advance:
        for node in loop.ranged:
            if not search.peak(None, weights_of(loop.linear[node])):
                raise _obstacle(systems, None)
            advance(1)
        for target in outputs:
            forms = search.energy(forms, target)
            advance(1)
        useful = {
            search.tightest(kind, target) for kind in ("gamma", "sigma") for target in outputs
        }
        # The residual form may prove the ranges for the other, whose envelope is often too wide.
        enveloping = [form for form in FORMS if form == "residual" or form in useful]
        for target in errors:
            if not sum(search.peak(form, target) for form in enveloping):
                raise Obstacle(
                    "the loop is too near the limit of its proven stability for an envelope."
                    " Reduce the uncertainty or narrow the ranges."
                )
            advance(1)
    conclude(loop, search.bounds)
    proofs = list(search.proofs.values())
    return DeviationCertificate(
        pole=systems.pole, enclosures=systems.enclosures.found, proofs=proofs
    )


class _BoundSearch:
    def __init__(self, systems: ErrorSystems) -> None:
        self.systems = systems
        self.proofs: dict[tuple[Kind, Form | None, Weights], Proof] = {}
        self.bounds: dict[tuple[Kind, Form | None, Weights], Bound] = {}
        self._last_step: dict[Form | None, int] = {}

    def energy(self, forms: list[Form], target: Weights) -> list[Form]:
        """Find gamma and sigma, and return the forms that have them."""
        working = []
        for form in forms:
            try:
                if all(
                    math.isfinite(self._attempt(kind, form, target)) for kind in ("gamma", "sigma")
                ):
                    working.append(form)
            except Obstacle:
                if form == forms[0]:
                    raise
        if not working:
            raise _obstacle(self.systems, forms[0])
        return working

    def tightest(self, kind: Kind, target: Weights) -> Form:
        found = [form for form in FORMS if (kind, form, target) in self.bounds]
        return min(found, key=lambda form: self.bounds[kind, form, target].value)

    def peak(self, form: Form | None, target: Weights) -> bool:
        """Walk along a grid of decay rates, from where the last target's best was."""
        spec = self.systems.loop.spec
        matrix = self.systems.build(form, 0.0).matrix()
        slowest = -np.linalg.eigvals(matrix).real.max()
        limits = [block.fastest_decay for block in spec.uncertainty.values()]
        limits += [0.4 / spec.dt] * spec.controller.hold
        top = min([_DECAY_STEP * slowest, *(limits if form else [])])
        tried: dict[int, float] = {}

        def value(step: int) -> float:
            if step not in tried:
                usable = top > 0 and 0 <= step <= _MOST_DECAY_STEPS
                decay = top / _DECAY_STEP**step
                tried[step] = self._attempt("peak", form, target, decay) if usable else math.inf
            return tried[step]

        step = self._last_step.get(form, 1)
        settled = len(matrix) > _MOST_STATES_TO_TUNE and form in self._last_step
        if not settled or math.isinf(value(step)):
            step = _descend(value, step)
        self._last_step[form] = step
        return math.isfinite(value(step))

    def _attempt(self, kind: Kind, form: Form | None, target: Weights, decay: float = 0.0) -> float:
        posed = problem(self.systems, kind, form, target, decay)
        x = posed.solve()
        bound = None if x is None else posed.bound(x)
        if x is None or bound is None:
            return math.inf
        key = kind, form, target
        if key not in self.bounds or bound.value < self.bounds[key].value:
            self.bounds[key] = bound
            self.proofs[key] = Proof(kind=kind, form=form, target=target, decay=decay, unknowns=x)
        return bound.value


def _descend(value: Callable[[int], float], step: int) -> int:
    while math.isinf(value(step)) and step < _MOST_DECAY_STEPS:
        step += 1
    for direction in (1, -1):
        while value(step + direction) < value(step):
            step += direction
    return step


def _obstacle(systems: ErrorSystems, form: Form | None) -> Obstacle:
    """Leave out one source of channels at a time, and see which makes a bound possible."""
    states = (systems.error if form else systems.model).values()
    target = combination([1] * len(states), states)

    def is_bounded(without: list[str]) -> bool:
        return (
            Problem(systems, systems.build(form, 0.0, without), "gamma", target).solve() is not None
        )

    sources = systems.build(form, 0.0).sources
    subject = "the loop" if form else "the reference model"
    advice = "Reduce it, or narrow the ranges."
    if not is_bounded(sources):
        cause = "the network: it is too far from the ideal law" if form else "the states' ranges"
        advice = f"With all slopes in the middle of their enclosures, {subject} is unstable."
    elif len(alone := [source for source in sources if is_bounded([source])]) == 1:
        cause = f"{alone[0]}: without it there is one"
    elif alone:
        cause = f"{' together with '.join(alone)}: without any one of them there is one"
    else:
        each = [s for s in sources if not is_bounded([other for other in sources if other != s])]
        cause = f"{' and '.join(each or sources)}, {'even alone' if each else 'taken together'}"
    return Obstacle(f"no bound can be proven for {subject}. The obstacle is {cause}. {advice}")
