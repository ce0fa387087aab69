"""An observer's plant with an unknown term, and with delayed states."""

from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.certificates.channels import Term, moves_with
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.observer.plant import ObservedPlant, Part
from rtobs.model.linear import LinearForm, hold, majorant
from rtobs.model.model import Model, symbols
from rtobs.proofs.enclosure import may_jump, value_range
from rtobs.proofs.intervals import Interval

_PUSH_ROUNDING = 1.001


@dataclass(frozen=True)
class DelayPath:
    """A term's error is at most `slope` times the error of one delayed state that it names."""

    column: int
    state: int
    slope: float
    length: Expr
    """Paths of one length see the same past error."""


class AdaptivePlant(ObservedPlant):
    """`unknown_bounds` is the size of the unknown term in each state's equation, or 0.

    For the proof, `change` gains a bounded input per delay path, ahead of all others. That input
    is the delayed state's error over its `delayed_scale`, so it may well exceed 1:
    `DelayedGuarantee` accounts for that. `running` is the change that the code computes.
    """

    def __init__(
        self,
        model: Model,
        unknown_bounds: Floats,
        delayed_scale: Floats,
        by_size: bool = False,
        kinks: bool = True,
    ) -> None:
        self.delayed_scale = delayed_scale
        model = model.adjustable
        _require_plain_delays(model)
        super().__init__(model, by_size, kinks)
        is_split = model.dynamics.holds_split
        rates = (self.nominal if is_split else model).dynamics.flow.of_state
        self.pushes = largest = _pushes(model, rates, unknown_bounds)
        if is_split:  # The true term acts through the linear part as the parameters make it.
            widest = _pushes(model, majorant(self.held_flow()[0].of_state), unknown_bounds)
            largest = np.maximum(abs(self.pushes), widest)
        self.unknown = _PUSH_ROUNDING * abs(largest).sum(axis=1)
        self.running, self.delay_paths = self.change, list[DelayPath]()
        if model.delayed:
            self.change = self._with_delayed_inputs(self.running)
        self._delayed_box = {node: self.box.pop(node) for node in model.delayed}

    @property
    def longest_delay(self) -> float:
        """In steps."""
        return max((delayed.longest for delayed in self.model.delayed.values()), default=0.0)

    def within_range(self, delayed: Expr, value: Value) -> Value:
        side = self._delayed_box[delayed]
        return ops.clip(value, side.low, side.high) if side.is_finite else value

    def _part(self, form: LinearForm, equations: Exprs, table: str) -> Part:
        # To the analysis of slopes in the present state, a delayed one is just another input.
        for node, delayed in self.model.delayed.items():
            low, high = self.box[delayed.state]
            wider = [low - abs(low) * 2**-22, high + abs(high) * 2**-22]
            self.box[node] = Interval(*map(float, self.model.precision.round(wider)))
        return super()._part(form, equations, table)

    def _with_delayed_inputs(self, part: Part) -> Part:
        """A term's error is that from its delayed arguments, plus that from its present ones."""
        model, by_size = self.model, list[tuple[int, float]]()
        for column, term in enumerate(part.exact.terms):
            named = [node for node in model.delayed if node in symbols_in([term])]
            present = part.channels.get(column)
            if not named or (present and present.slopes is None):
                continue
            shape, box = (present.shape, present.box) if present else (term, self.box)
            values = value_range(shape, box)
            slopes = [value_range(slope, box) for slope in jacobian([shape], named).flat]
            smooth = not (np.isnan(values).any() or may_jump([shape], named, box))
            finite = smooth and all(slope.is_finite for slope in slopes)
            if values.is_finite and (self.by_size or not finite):
                by_size.append((column, float(np.nextafter(values.high - values.low, np.inf))))
            elif not finite:
                states = sorted({str(model.delayed[node].state) for node in named})
                raise CheckFailed(
                    f"no certificate: a term in the delayed {', '.join(states)} has no bound on its"
                    " slope or its size. Give each state and input in it a range = [low, high]."
                )
            else:
                for node, slope in zip(named, slopes, strict=True):
                    delayed = model.delayed[node]
                    state = list(model.x).index(delayed.state)
                    self.delay_paths.append(
                        DelayPath(column, state, float(slope.magnitude), delayed.steps)
                    )
        # Each scale is a power of two, so these products are exact.
        sizes = [
            (e.column, e.slope * self.delayed_scale[e.state]) for e in self.delay_paths
        ] + by_size
        return _with_inputs(part, sizes)


def _with_inputs(part: Part, sizes: list[tuple[int, float]]) -> Part:
    """Repeat each of those columns, for a term of that size."""
    stored, n = part.stored, len(part.stored.x)
    added = {
        len(stored.terms) + k: Term(
            constant(0), as_exprs([]), np.zeros((0, n)), {}, Interval(0.0, size), None
        )
        for k, (_, size) in enumerate(sizes)
    }
    columns = [*range(len(stored.terms)), *(column for column, _ in sizes)]
    stored = replace(stored, of_terms=stored.of_terms[:, columns], terms=stored.terms[columns])
    return Part(part.exact, stored, added | part.channels)


def _pushes(model: Model, rates: Floats, bounds: Floats) -> Floats:
    """What each unknown term at its bound, held over a step, does to the states."""
    dynamics, columns = model.dynamics, np.diag(bounds)[:, bounds > 0]
    form = LinearForm(model.x, rates, columns, symbols(map(str, columns.T)))
    return model.precision.round(hold(form, model.dt, dynamics.discrete)[0].of_terms)


def _require_plain_delays(model: Model) -> None:
    if model.delayed and any([*model.sensor_space.periods, *model.state_space.periods]):
        raise InputError("states: a model with delayed states cannot have angle = true. Remove it.")
    for delayed in model.delayed.values():
        if moves_with(delayed.steps, model.x):
            raise InputError(
                f"states: the delay of {delayed.state} depends on a state, so an observer cannot"
                " know it. Make it an input, or use its typical value in the model."
            )
