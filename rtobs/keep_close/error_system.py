"""The reference model and its distance from the true loop, as one system with channels.

With xh the reference model's state and e = x - xh, every nonlinear difference is an averaged
Jacobian times a linear signal. That Jacobian lies in an enclosure while x and xh are in range.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.keep_close.enclosures import Enclosures
from rtobs.keep_close.loop import collected
from rtobs.keep_close.spec import Form
from rtobs.keep_close.system import ONE, Obstacle, System
from rtobs.keep_close.uncertainty import constrain_hold
from rtobs.model.model import symbols
from rtobs.proofs.affine import ball
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import Interval
from rtobs.proofs.quadratic import LinearSignal, combination, scaled_terms
from rtobs.proofs.rounding import SLACK

RESIDUAL = "controller (the network's residual)"
NETWORK = "controller (the network's varying slopes)"
HOLD = "controller.hold (the step dt)"


class ErrorSystems:
    """Builds the system anew for each proof, from enclosures that are found once."""

    def __init__(self, enclosures: Enclosures, pole: float | None) -> None:
        self.enclosures, self.pole = enclosures, pole
        self.controller, self.loop = enclosures.controller, enclosures.loop
        loop = self.loop
        self.model = {node: LinearSignal.named(f"model {node}") for node in loop.x}
        self.error = {node: LinearSignal.named(f"error {node}") for node in loop.x}
        self.references = {node: LinearSignal.named(f"reference {node}") for node in loop.r}
        self._a = symbols(f"command {u}" for u in loop.u)
        self._d = symbols(f"deviation {w}" for w in loop.w)
        self._rate_keys = [f"states.{node}.rate" for node in loop.x]
        self._known: dict[str, tuple[Floats, Floats]] = {}

    def build(self, form: Form | None, decay: float, without: Collection[str] = ()) -> System:
        """With no form, the reference model alone."""
        loop, system = self.loop, System(decay, self.pole, without)
        model = self.model | self.references
        rates = self._linearised(system, "reference", loop.reference, model, loop.box)
        system.rates |= {f"model {node}": rate for node, rate in zip(loop.x, rates, strict=True)}
        if form is not None:
            self._add_error(system, form)
        return system

    @cached_property
    def offset(self) -> Floats:
        """On each command: the part of the residual that does not vanish at rest."""
        rounding = self.controller.rounding() if self.loop.spec.controller.hold else 0.0
        offset = SLACK * (self.controller.offset() + rounding)
        if not np.isfinite(offset).all():
            raise Obstacle("controller: its value at rest or its rounding error has no bound.")
        return offset

    @cached_property
    def reaches(self) -> dict[Expr, float]:
        """Bounds within the ranges on each command u, deviation d, and block input v."""
        loop, box = self.loop, dict(self.loop.box)
        residual, reaches = self.enclosures.residual[0], {}
        extra = (abs(residual.centre) + residual.radius) @ loop.bounds(loop.domain).magnitude
        for u, law, more in zip(loop.u, loop.written_law, extra + self.offset, strict=True):
            reaches[u] = SLACK * (float(value_range(law, box).magnitude) + more)
            box[u] = _within(reaches[u])
        blocks = zip(loop.w, loop.v, self._d, loop.spec.uncertainty.values(), strict=True)
        for w, v, d, block in blocks:
            reach = float(np.nan_to_num(value_range(v, box).magnitude, nan=np.inf, posinf=np.inf))
            box[w] = _within(SLACK * block.peak_gain * reach if reach else 0.0)
            own = abs(block.gain) * reach if block.gain else 0.0
            reaches |= {d: SLACK * (box[w].high + own), w: reach}
        return reaches

    def _add_error(self, system: System, form: Form) -> None:
        """The true command is u = base + a. The base is the ideal law, or 0 in the paper's form."""
        loop = self.loop
        true = {node: self.model[node] + self.error[node] for node in loop.x}
        held = loop.spec.controller.hold and system.uses(HOLD)
        read = {s for node in loop.domain for s in loop.linear[node]} if held else set()
        ages = {node: system.channel() if node in read else LinearSignal() for node in loop.x}
        sampled = {node: true[node] - ages[node] for node in loop.x} | self.references
        if form == "residual":
            base, change = loop.law, self._residual(system, sampled)
            if held:
                stale = loop.signals_of(loop.domain, ages | dict.fromkeys(loop.r, LinearSignal()))
                law = self._changes(system, "law", loop.law, loop.domain, stale, loop.box, "ideal")
                change = [a - b for a, b in zip(change, law, strict=True)]
            command = change
        else:
            base, change = as_exprs(np.zeros(len(loop.u))), self._paper_change(system, ages)
            command = self._paper_command(system, change)
        wide = {a: _within(2 * self.reaches[u]) for a, u in zip(self._a, loop.u, strict=True)}
        box = loop.box | wide | {d: _within(self.reaches[d]) for d in self._d}
        values = true | self.references | dict(zip(self._a, command, strict=True))
        deviations = self._deviations(system, form, base + self._a, values, box)

        # From the true loop to the reference model: first a and d, then x, then the equations.
        by_input = self._changes(
            system,
            f"{form} by inputs",
            loop.closed(loop.rates, base + self._a, self._d),
            np.r_[self._a, self._d],
            [*change, *deviations],
            box,
        )
        nominal = [0.0] * len(loop.w)
        at_model = loop.closed(loop.rates, loop.law if form == "residual" else self._a, nominal)
        errors = list(self.error.values())
        by_state = self._changes(system, f"{form} by state", at_model, loop.x, errors, box)
        if form == "paper":
            self._add_sectors(system, at_model, by_state, box)
        mismatch = collected(loop.closed(loop.rates, loop.law, nominal) - loop.reference)
        by_model = self._linearised(system, "mismatch", mismatch, self.model | self.references, box)
        for node, *parts in zip(loop.x, by_input, by_state, by_model, strict=True):
            system.rates[f"error {node}"] = combination([1, 1, 1], parts)
        if moving := [node for node in loop.x if ages[node]]:
            rates = [system.rate_of(true[node]) for node in moving]
            for node, rate in zip(moving, rates, strict=True):
                system.drive(ages[node], [rate * (loop.spec.dt / 2)])
            constrain_hold(system, [ages[node] for node in moving], rates, loop.spec.dt)

    def _residual(self, system: System, values: Mapping[Expr, LinearSignal]) -> list[LinearSignal]:
        s = [*self.loop.signals_of(self.loop.domain, values), ONE]
        (first, *others), result = self.enclosures.residual, []
        for i, offset in enumerate(self.offset):
            rho = system.within(RESIDUAL, [*first.centre[i], 0], [*first.radius[i], offset], s)
            for other in others if system.uses(RESIDUAL) else ():
                terms = scaled_terms([*other.radius[i], offset], s)
                system.bound_by_sum(rho - combination([*other.centre[i], 0], s), terms)
            result.append(rho)
        return result

    def _paper_change(
        self, system: System, ages: Mapping[Expr, LinearSignal]
    ) -> list[LinearSignal]:
        """The network at x less the ideal law at xh: slopes times e, plus the residual at xh."""
        loop, slopes = self.loop, self.enclosures.network
        moved = {node: self.error[node] - ages[node] for node in loop.x}
        s = loop.signals_of(loop.inputs, moved | dict.fromkeys(loop.r, LinearSignal()))
        residuals = self._residual(system, self.model | self.references)
        rows = zip(slopes.centre, slopes.radius, residuals, strict=True)
        return [system.within(NETWORK, centre, radius, s) + rho for centre, radius, rho in rows]

    def _add_sectors(
        self,
        system: System,
        rates: Exprs,
        changes: list[LinearSignal],
        box: Mapping[Expr, Interval],
    ) -> None:
        """As the paper does, also bound the plant's own terms by a sector, at x and at xh."""
        x, rows = self.loop.x, dict(zip(self._rate_keys, rates, strict=True))
        sector = self.enclosures.slopes("paper sector", rows, x, box, from_rest=True)
        ends = [*self.model.values(), *(self.model[node] + self.error[node] for node in x)]
        for change, centre, radius in zip(changes, sector.centre, sector.radius, strict=True):
            if terms := scaled_terms([*radius] * 2, ends):
                system.bound_by_sum(change - combination(centre, self.error.values()), terms)
                system.drive(change, terms)

    def _paper_command(self, system: System, change: list[LinearSignal]) -> list[LinearSignal]:
        loop = self.loop
        if not len(loop.w):
            return change  # Only blocks read the command.
        s = loop.signals_of(loop.domain, self.model | self.references)
        values = dict(zip(loop.domain, s, strict=True))
        ideal = self._linearised(system, "law", loop.law, values, loop.box, "ideal")
        return [a + b for a, b in zip(ideal, change, strict=True)]

    def _deviations(
        self,
        system: System,
        form: Form,
        u: Exprs,
        values: dict[Expr, LinearSignal],
        box: Mapping[Expr, Interval],
    ) -> list[LinearSignal]:
        loop = self.loop
        inputs = loop.closed(loop.v, u, self._d)
        for j, (name, block) in enumerate(loop.spec.uncertainty.items()):
            place, deviation = f"uncertainty.{name}", LinearSignal()
            if system.uses(place):
                key = f"{form} {place}"
                (v,) = self._linearised(system, key, inputs[j : j + 1], values, box, place)
                if v:
                    deviation = block.constrain(system, v, self.reaches[loop.w[j]])
            values[self._d[j]] = deviation
        return [values[d] for d in self._d]

    def _places(self, table: str) -> list[str]:
        if table == "ideal":
            return [f"ideal.{u}" for u in self.loop.u]
        return self._rate_keys if table == "states" else [f"{table}.input"]

    def _changes(
        self,
        system: System,
        key: str,
        rows: Exprs,
        by: Exprs,
        moves: Sequence[LinearSignal],
        box: Mapping[Expr, Interval],
        table: str = "states",
        rest: tuple[Floats, Floats] | None = None,
    ) -> list[LinearSignal]:
        """How much the rows change when `by` moves so; `rest` is a constant term to add."""
        places = self._places(table)
        found = self.enclosures.slopes(key, dict(zip(places, rows, strict=True)), by, box)
        constants = np.transpose(rest or np.zeros((2, len(rows))))
        return [
            system.within(
                f"{place} (its nonlinear terms)", [*centre, c], [*radius, k], [*moves, ONE]
            )
            for place, centre, radius, (c, k) in zip(
                places, found.centre, found.radius, constants, strict=True
            )
        ]

    def _linearised(
        self,
        system: System,
        key: str,
        rows: Exprs,
        values: Mapping[Expr, LinearSignal],
        box: Mapping[Expr, Interval],
        table: str = "states",
    ) -> list[LinearSignal]:
        """The rows' values, as their change on the way from rest."""
        by = as_exprs(list(values))
        if key not in self._known:
            at_rest = collected(substitute(rows, dict.fromkeys(by, 0.0)))
            self._known[key] = ball(Interval.stacked(value_range(row, box) for row in at_rest))
            if not np.isfinite(self._known[key]).all():
                raise Obstacle(f"{table}: an equation has no finite value at rest.")
        return self._changes(
            system, key, rows, by, list(values.values()), box, table, self._known[key]
        )


def _within(reach: float) -> Interval:
    return Interval(-reach, reach)
