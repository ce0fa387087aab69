"""The model as an observer holds it: rounded linear parts, and channels for the rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import Assumptions, disturbance_bound
from rtobs.certificates.channels import Term, analyse_term, moves_with
from rtobs.codegen.expr import Expr, Exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.frame.frame import absurd_size
from rtobs.frame.schedule import cycle
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model
from rtobs.proofs.enclosure import value_range

_JOLT_SHARE = 0.01  # Of a sensor's noise bound.


@dataclass(frozen=True)
class Part:
    """The dynamics' change per step, or the sensors."""

    exact: LinearForm
    stored: LinearForm
    channels: dict[int, Term]
    """The terms that depend on the state, by column."""

    def at(self, model: Model, x: Exprs, u: Exprs) -> Exprs:
        inputs = model.bind(u=u)
        if not model.is_adjustable:  # As in training, which is at the spec's own values.
            inputs |= model.adjustable.bind(p=model.settable.nominal.tolist())
        terms = substitute(self.stored.terms, inputs)
        for column, term in self.channels.items():
            terms[column] = term.at(x, inputs)
        return replace(self.stored, x=x, terms=terms).expressions()

    def middle(self) -> Floats:
        """The Jacobian, with every slope in the middle of its range."""
        matrix = self.stored.of_state.copy()
        for column, term in self.channels.items():
            if term.slopes:
                slope = np.mean(term.slopes, axis=1) @ term.directions
                matrix += np.outer(self.stored.of_terms[:, column], slope)
        return matrix


class ObservedPlant:
    def __init__(self, model: Model, by_size: bool = False, kinks: bool = True) -> None:
        """`by_size` bounds each bounded term by its size, which suits very steep ones."""
        self.model = model = model.adjustable
        self.by_size, self.kinks = by_size, kinks
        step = model.dynamics.held[0].expressions()
        self.assumed = Assumptions(model, step)
        self.box = self.assumed.box | self.assumed.parameters
        for name, delay in zip(model.sensors, model.sensor_delay, strict=True):
            if delay:
                raise InputError(f'sensors.{name}.delay: only kind = "ekf" or "mhe" takes a delay.')
        # The guard adds up the states, of which there are fewer than 100.
        self.largest = absurd_size(model) / 100
        self._check_sizes()
        self.cycle = cycle(model)
        # How far an unknown term, and so too a learned one, may move each state in a step.
        self.unknown = np.zeros(model.state_space.error_size)
        self.change = self._part(model.dynamics.held[0], model.dynamics.equations, "states")
        self.sensing = self._part(model.sensing, model.measures, "sensors")
        self.assumed.require_periodic(step)
        self._check_stored_ratios()

    @cached_property
    def nominal(self) -> Model:
        """With settable parameters at the spec's values, as training has them."""
        return Model(self.model.spec, self.model.source) if len(self.model.p) else self.model

    @property
    def channels(self) -> list[Term]:
        return [*self.change.channels.values(), *self.sensing.channels.values()]

    @property
    def disturbance(self) -> Floats:
        """The bound that a new certificate assumes, unknown terms included."""
        return disturbance_bound(self.model, 1e-9 * self.model.state_space.scale) + self.unknown

    @property
    def without_range(self) -> list[str]:
        model = self.model
        return self.assumed.without_range(symbols_in([*model.dynamics.equations, *model.measures]))

    @property
    def is_bounded(self) -> bool:
        """Whether the ranges bound every number that the observer computes with."""
        return not (self.model.delayed or self.without_range)

    def held_flow(self) -> tuple[LinearForm, dict[Expr, Term]]:
        """The rates, and the terms that a step holds. Settable coefficients are at their worst."""
        model, dynamics = self.model, self.model.dynamics
        if not dynamics.holds_split:
            terms = self.change.exact.terms
            return dynamics.flow, {terms[k]: term for k, term in self.change.channels.items()}
        split, n = dynamics.split, len(model.x)
        entries = np.hstack([split.of_state, split.of_terms])
        worst = np.zeros(entries.shape)
        for (i, j), entry in np.ndenumerate(entries):
            span = value_range(entry, self.box)
            worst[i, j] = span.high if i == j else span.magnitude
        how = model.x, self.box, model.precision, self.by_size, self.kinks
        held = {term: analyse_term(term, *how) for term in split.terms[split.nonlinear]}
        return LinearForm(model.x, worst[:, :n], worst[:, n:], split.terms), held

    def _part(self, form: LinearForm, equations: Exprs, table: str) -> Part:
        model, channels = self.model, {}
        for column, expression in enumerate(form.terms):
            if moves_with(expression, model.x):
                term = analyse_term(
                    expression, model.x, self.box, model.precision, self.by_size, self.kinks
                )
                if term.slopes is None and not term.values.is_finite:
                    raise CheckFailed(self._unbounded(expression, equations, table))
                channels[column] = term
        of_state, of_terms = map(model.precision.round, (form.of_state, form.of_terms))
        if not np.isfinite([*of_state.flat, *of_terms.flat]).all():
            raise InputError(f"{table}: a coefficient is too large for {model.precision.name}.")
        return Part(form, replace(form, of_state=of_state, of_terms=of_terms), channels)

    def _unbounded(self, term: Expr, equations: Exprs, table: str) -> str:
        model = self.model
        names = model.states if table == "states" else model.sensors
        forms = LinearForm.of(equations, model.x)
        users = [
            name
            for name, row in zip(names, forms.of_terms, strict=True)
            if term in set(forms.terms[row != 0])
        ]
        involved = [node for node in (*model.x, *model.u) if node in symbols_in([term])]
        free = [str(node) for node in involved if not self.box[node].is_finite]
        remedy = (
            f"Give {', '.join(free)} a range = [low, high]"
            if free
            else f"Narrow the range of {', '.join(map(str, involved))} to where it is defined"
        )
        return (
            f"no certificate: {table}.{(users or names)[0]} has a nonlinear term with no bound on"
            f' its slope or its size. {remedy}, or use kind = "ekf".'
        )

    def _check_stored_ratios(self) -> None:
        """A ratio that is whole on paper must be nearly so as stored, or each turn is a jolt."""
        model, exact, stored = self.model, self.sensing.exact, self.sensing.stored
        jolts = abs(stored.of_state - exact.of_state) @ self.assumed.space.periods
        for name, jolt, bound in zip(model.sensors, jolts, model.noise.sensor_bound, strict=False):
            if jolt > _JOLT_SHARE * bound:
                raise CheckFailed(
                    f"No certificate: {model.precision.name} rounds the ratio in sensors.{name}, so"
                    f' each turn is off by {jolt:.2g}. Set precision = "float64" under [estimator].'
                )

    def _check_sizes(self) -> None:
        spec = self.model.spec
        given = {f"states.{name}.initial": (state.nominal,) for name, state in spec.states.items()}
        ranges = {
            f"{table}.{name}.range": entry.range or ()
            for table in ("states", "inputs")
            for name, entry in getattr(spec, table).items()
        }
        for key, values in (given | ranges).items():
            if any(abs(value) >= self.largest for value in values):
                raise InputError(
                    f"{key}: must stay below {self.largest:g}, since the generated code takes"
                    " far larger numbers for faults. Change its unit."
                )
