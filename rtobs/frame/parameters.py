"""`set_parameters`, which does all the work that depends only on the settable parameters.

Functions are recorded over the parameters' symbols. Each largest expression of those alone then
becomes a load from the state. No arithmetic is reordered, so no bit changes.
"""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, REAL, Expr, as_exprs, constant
from rtobs.codegen.graph import ordered, substitute, symbols_in
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Label, Program
from rtobs.codegen.statements import Function, Load, Memory, operands, rewritten, walk, written
from rtobs.frame.status import Status
from rtobs.model.coefficients import steady_nodes
from rtobs.model.model import Model


class SettableProgram(Program):
    """`close` follows `init` and the functions of a step."""

    def __init__(self, model: Model, precision: Precision) -> None:
        super().__init__(model.name, precision)
        self.symbols, self.settable = model.p, model.settable
        limits = zip(self.settable.names, self.settable.low, self.settable.high, strict=True)
        self.labels["p"] = [Label(name, f"{low:g} to {high:g}") for name, low, high in limits]
        doc = "As set_parameters left them."
        self.values = self.state("parameters", len(model.p), doc=doc, labels="p").named([], "p")
        doc = "What depends only on the parameters."
        self._derived = self.state("derived", 0, doc=doc).memory
        self.derived: dict[Expr, int] = {}
        """The expression of the parameters that each entry of the field `derived` holds."""
        self._is_closed = False
        self.function("derive", lambda: None)  # Only its place: a callee precedes its callers.

    def function(self, name: str, trace: Callable[..., None], *args: Any, **keys: Any) -> Function:
        function = super().function(name, trace, *args, **keys)
        roots = [node for statement in walk(function.body) for node in operands(statement)]
        places = self._places(roots)
        loads = {n: Load(self._fresh(REAL), m, constant(i, INT)) for n, (m, i) in places.items()}
        done = {node: load.node for node, load in loads.items()}
        body = rewritten(function.body, done=done)
        self.names.follow(done)
        setting = [k for k, each in enumerate(body) if self.values.memory in written([each])]
        setting += [k for k, each in enumerate(body) if self._derived in written([each])]
        first = max(setting, default=-1) + 1
        function.body = [*body[:first], *loads.values(), *body[first:]]
        return function

    def close(self) -> None:
        """Record `set_parameters` and `get_parameters`, and have `init` set the spec's values."""
        self._is_closed, self._derived.shape = True, (len(self.derived),)
        settable, sizes = self.settable, {"p": len(self.symbols)}

        def derive() -> None:
            given = dict(zip(self.symbols, self.values.read(), strict=True))
            self.names.stand_for(given.values(), given)
            values = substitute(as_exprs([*self.derived]), given)
            for (node, k), value in zip(self.derived.items(), values, strict=True):
                named = symbols_in([node])
                sources = ", ".join(str(p) for p in self.symbols if p in named)
                self.note(f"A coefficient of the steps that depends only on {sources}.")
                self.view(self._derived)[k] = value

        def set_parameters(p: Array) -> None:
            limits = zip(p.read(), settable.low.tolist(), settable.high.tolist(), strict=True)
            self.note("Take the parameters only if each is within its range.")
            with self.when(reduce(and_, ((v >= low) & (v <= high) for v, low, high in limits))):
                self.values.write(p.read())
                self.call(self.functions["derive"])
            with self.otherwise():
                self.flag(int(Status.OUT_OF_RANGE))

        def get_parameters(p: Array) -> None:
            p.write(self.values.read())

        def init(x0: Array) -> None:
            self.note("Start with the spec's parameters.")
            self.values.write(settable.nominal.tolist())
            self.call(self.functions["derive"])
            bare.trace(x0)

        self.function("derive", derive, public=False, returns_status=False)
        bare = self.functions["init"]
        start, doc = bare.arguments[0], f"{bare.doc} The parameters become the spec's."
        defaults = {"x0": start.values}
        self.function(
            "init", init, {"x0": start.size}, None, defaults, doc=doc, returns_status=False
        )
        doc = (
            "After init, and between steps, change the parameters. If any is outside its range,"
            " change nothing and return OUT_OF_RANGE."
        )
        self.function("set_parameters", set_parameters, sizes, doc=doc)
        doc = "The parameters in use."
        self.function("get_parameters", get_parameters, None, sizes, doc=doc, returns_status=False)

    def _places(self, roots: list[Expr]) -> dict[Expr, tuple[Memory, int]]:
        steady = steady_nodes(roots, self.symbols)
        stored = {node: (self.values.memory, k) for k, node in enumerate(self.symbols)}
        # A change of sign is free where it is used.
        fresh = {n for n in steady if n.type is REAL and n.args and n.op not in ("neg", "copy")}
        fresh -= steady_nodes(roots, ())  # `derive` would load such a constant from itself.
        ends = {*stored, *(self.derived if self._is_closed else fresh)}
        used = [*roots, *(arg for node in ordered(roots, ends) for arg in node.args)]
        return {
            node: stored.get(node)
            or (self._derived, self.derived.setdefault(node, len(self.derived)))
            for node in used
            if node in ends
        }
