"""`ClosedLoop`: a checked keep-close spec, with its equations as expressions."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property

import numpy as np

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs, symbol
from rtobs.codegen.graph import numbers, ordered, substitute, symbols_in
from rtobs.codegen.precision import PRECISIONS
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.model.linear import summands
from rtobs.model.model import symbols
from rtobs.model.scope import Scope
from rtobs.proofs.exact import round_up
from rtobs.proofs.intervals import Interval
from rtobs.proofs.quadratic import LinearSignal, combination

MOST_OPERATIONS = 2000
TIME = symbol("t")


class ClosedLoop:
    """The plant x' = rates(x, u, w, r, p) with w = Delta(v), and the ideal law u = law(x, r).

    r are the references and p the schedules. `law` may name the signals, which stand for linear
    combinations of x and r; the other equations have those written out.
    """

    def __init__(self, spec: KeepCloseSpec) -> None:
        self.spec, self.precision = spec, PRECISIONS[spec.controller.precision]
        self.x, self.r = symbols(spec.states), symbols(spec.references)
        self.p, signals = symbols(spec.schedules), symbols(spec.signals)
        self.u, self.w = symbols(spec.ideal), symbols(spec.uncertainty)
        everything = (*self.x, *self.r, *self.p, *self.u, *self.w, *signals, TIME)
        self._scope = Scope(spec, {str(node): node for node in everything})
        self.box = {
            symbol(name): Interval(*entry.range)
            for table in (spec.states, spec.references, spec.schedules)
            for name, entry in table.items()
        }
        self.linear = {node: {node: 1.0} for node in (*self.x, *self.r)}
        """Each state, reference and signal as weights on the states and references."""
        for node, (name, entry) in zip(signals, spec.signals.items(), strict=True):
            weights = self._weights(f"signals.{name}.value", entry.value, [*self.x, *self.r])
            sizes = (abs(Fraction(w)) * Fraction(self.reach(s)) for s, w in weights.items())
            reach = round_up(sum(sizes, Fraction(0)))
            self.linear[node] = weights
            self.box[node] = Interval(*entry.range or (-reach, reach))
        self.ranged = [*self.x, *(s for s in signals if spec.signals[str(s)].range)]
        """Those whose range is a claim, which the certificate must prove."""
        self.law = as_exprs(
            [self.expression(f"ideal.{n}", text, self.linear) for n, text in spec.ideal.items()]
        )
        self.v = as_exprs(
            [
                self.expression(
                    f"uncertainty.{name}.input",
                    block.input,
                    [*self.linear, *self.p, *self.u, *self.w[:index]],
                )
                for index, (name, block) in enumerate(spec.uncertainty.items())
            ]
        )
        self.rates, self.reference_rates = self._rates("rate"), self._rates("reference_rate")
        self.outputs = {
            name: self._weights(f"outputs.{name}", text, self.x)
            for name, text in (spec.outputs or {name: name for name in spec.states}).items()
        }
        taken = {*map(str, everything), *spec.define, *spec.parameters}
        for name in sorted(taken & self.outputs.keys()):
            meaning = self.expanded(as_exprs([self._scope.expression(f"outputs.{name}", name)]))
            if summands(meaning[0]) != self.outputs[name]:
                raise InputError(
                    f"outputs.{name}: {name} already names something else, so its bound would be"
                    " misread. Rename the output."
                )
        self.schedules = as_exprs(
            [
                self.expression(f"schedules.{n}.value", s.value, [TIME])
                for n, s in spec.schedules.items()
            ]
        )
        self.inputs = self._network_inputs()
        self.written_law = self.law
        self.domain, self.law, self.input_map = self._coordinates()
        """Independent coordinates for the residual, the law in them, and the network's inputs."""
        equations = [*self.law, *self.v, *self.rates, *self.reference_rates]
        if len(ordered(equations)) > MOST_OPERATIONS:
            raise InputError(
                f"states: the equations take more than {MOST_OPERATIONS:,} operations."
            )

    def expression(self, key: str, text: str, allowed: Iterable[Expr]) -> Expr:
        result, names = self._scope.expression(key, text), list(allowed)
        if stray := sorted(map(str, symbols_in([result]) - set(names))):
            listed = ", ".join(map(str, names))
            raise InputError(f"{key}: depends on {stray[0]}, but may only depend on {listed}.")
        return result

    def reach(self, node: Expr) -> float:
        return float(self.box[node].magnitude)

    def bounds(self, nodes: Iterable[Expr]) -> Interval:
        return Interval.stacked(self.box[node] for node in nodes)

    def weights(self, nodes: Iterable[Expr]) -> Floats:
        """A row for each, with a column per state and reference."""
        columns = (*self.x, *self.r)
        return np.array(
            [[self.linear[node].get(other, 0.0) for other in columns] for node in nodes]
        )

    def expanded(self, expressions: Exprs) -> Exprs:
        """With the signals written out."""
        return substitute(expressions, {s: ops.dot(w.values(), w) for s, w in self.linear.items()})

    def signals_of(
        self, nodes: Iterable[Expr], values: Mapping[Expr, LinearSignal]
    ) -> list[LinearSignal]:
        """States, references or signals, from the given states and references."""
        rows = [self.linear[node] for node in nodes]
        return [combination(row.values(), (values[node] for node in row)) for row in rows]

    def closed(self, expressions: Exprs, u: Exprs, deviations: Iterable[Value]) -> Exprs:
        """With the inputs `u`, and each block at its nominal gain plus its deviation."""
        values: dict[Expr, Value] = dict(zip(self.u, u, strict=True))
        blocks = zip(self.w, self.v, self.spec.uncertainty.values(), deviations, strict=True)
        for w, v, block, deviation in blocks:
            values[w] = block.gain * substitute(as_exprs([v]), values)[0] + deviation
        return collected(self.expanded(substitute(expressions, values)))

    @cached_property
    def reference(self) -> Exprs:
        """The reference model's rates, in x, r and p."""
        return self.closed(self.reference_rates, self.law, [0.0] * len(self.w))

    @cached_property
    def resting_command(self) -> Floats:
        return numbers(self.law, dict.fromkeys(self.linear, 0.0))

    @cached_property
    def poles(self) -> Floats:
        """Of the reference model at rest, with each schedule in the middle of its range."""
        rest = dict.fromkeys(self.linear, 0.0) | {p: sum(self.box[p]) / 2 for p in self.p}
        return np.asarray(
            np.linalg.eigvals(np.nan_to_num(numbers(jacobian(self.reference, self.x), rest)))
        )

    @property
    def bandwidth(self) -> float:
        return float(f"{np.exp(np.log(abs(self.poles) + 1e-12).mean()):.2g}")

    def unit(self, output: str) -> str:
        """Known where the output is a state."""
        (node, weight), *others = self.outputs[output].items()
        return self.spec.states[str(node)].unit if weight == 1 and not others else ""

    def _weights(self, key: str, text: str, allowed: Iterable[Expr]) -> dict[Expr, float]:
        names = list(allowed)
        weights = summands(self.expression(key, text, names))
        if not weights or not set(weights) <= set(names):
            listed = ", ".join(map(str, names))
            raise InputError(f"{key}: must be a weighted sum of {listed}, with no constant term.")
        return weights

    def _rates(self, key: str) -> Exprs:
        allowed = [*self.linear, *self.p, *self.u, *self.w]
        return as_exprs(
            [
                self.expression(f"states.{name}.{key}", getattr(state, key) or state.rate, allowed)
                for name, state in self.spec.states.items()
            ]
        )

    def _coordinates(self) -> tuple[Exprs, Exprs, Floats]:
        """What the network and the law read, or the states and references if those overlap."""
        named = symbols_in(self.law) - set(self.inputs)
        domain = as_exprs([*self.inputs, *(node for node in self.linear if node in named)])
        if np.linalg.matrix_rank(self.weights(domain)) == len(domain):
            return domain, self.law, np.eye(len(self.inputs), len(domain))
        used = self.weights(domain).any(axis=0)
        plain = np.r_[self.x, self.r][used]
        return plain, self.expanded(self.law), self.weights(self.inputs)[:, used]

    def _network_inputs(self) -> Exprs:
        known, named = [str(node) for node in self.linear], symbols_in(self.law)
        listed = self.spec.controller.inputs or [name for name in known if symbol(name) in named]
        for name in listed:
            if name not in known:
                raise InputError(
                    f"controller.inputs: {name!r} is no state, reference or signal."
                    f" {suggest(name, known)}"
                )
        if not listed:
            raise InputError("ideal: the law reads no state, reference or signal.")
        return symbols(listed)


def collected(expressions: Exprs) -> Exprs:
    """With like terms added up, so that what an ideal law cancels is gone."""
    rows = [summands(expression) for expression in expressions]
    return as_exprs([ops.dot(terms.values(), terms) for terms in rows])
