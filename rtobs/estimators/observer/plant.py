"""The model as an observer holds it: rounded linear parts, and channels for the rest."""

from dataclasses import dataclass, replace

import numpy as np

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.certificates.channels import Term, analyse_term, declared_box, is_periodic, moves_with
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.frame.frame import Frame
from rtobs.frame.schedule import cycle
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model


@dataclass(frozen=True)
class Part:
    """The dynamics' change per step, or the sensors."""

    exact: LinearForm
    stored: LinearForm
    channels: dict[int, Term]
    """The terms that depend on the state, by column."""

    def at(self, model: Model, x: Exprs, u: Exprs) -> Exprs:
        inputs = dict(zip(model.u, u, strict=True))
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
    def __init__(self, model: Model, by_size: bool = False) -> None:
        """`by_size` bounds each bounded term by its size, which suits very steep ones."""
        self.model, self.by_size, self.box = model, by_size, declared_box(model)
        for name, delay in zip(model.sensors, model.sensor_delay, strict=True):
            if delay:
                raise InputError(f'sensors.{name}.delay: only kind = "ekf" or "mhe" takes a delay.')
        # The guard adds up the states, of which there are fewer than 100.
        self.largest = Frame(model, "").absurd / 100
        self._check_sizes()
        self.cycle = cycle(model)
        # How far an unknown term, and so too a learned one, may move each state in a step.
        self.unknown = np.zeros(len(model.states))
        self.change = self._part(model.dynamics.held[0], model.dynamics.equations, "states")
        self.sensing = self._part(model.sensing, model.measures, "sensors")
        self._check_angles()

    @property
    def channels(self) -> list[Term]:
        return [*self.change.channels.values(), *self.sensing.channels.values()]

    @property
    def is_bounded(self) -> bool:
        """Whether the ranges bound every number that the observer computes with."""
        model = self.model
        used = symbols_in([*model.dynamics.equations, *model.measures]) & set(model.u)
        return all(self.box[node].is_finite for node in (*model.x[~model.state_space.wraps], *used))

    def _part(self, form: LinearForm, equations: Exprs, table: str) -> Part:
        model, channels = self.model, {}
        for column, expression in enumerate(form.terms):
            if moves_with(expression, model.x):
                term = analyse_term(expression, model.x, self.box, model.precision, self.by_size)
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

    def _check_sizes(self) -> None:
        spec = self.model.spec
        given = {f"states.{name}.initial": (state.initial,) for name, state in spec.states.items()}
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

    def _check_angles(self) -> None:
        model = self.model
        for i in np.flatnonzero(model.state_space.wraps):
            weights = self.sensing.exact.of_state[:, i]
            terms = [*self.change.exact.terms, *self.sensing.exact.terms]
            if (
                self.change.exact.of_state[:, i].any()
                or np.where(model.sensor_space.wraps, weights % 1, weights).any()
                or not all(is_periodic(term, as_exprs([model.x[i]])) for term in terms)
            ):
                raise InputError(
                    f"states.{model.states[i]}.angle: a whole turn of it changes the equations."
                    " Use it only in sin, cos, tan and angle sensors, or remove angle = true."
                )
