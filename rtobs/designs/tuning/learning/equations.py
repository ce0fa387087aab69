"""A model's step and its errors on one row, with each call of a free term cut out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen import ops
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Expr, Exprs, apply, as_exprs
from rtobs.codegen.graph import fold, rebuild, substitute, symbols_in
from rtobs.model.algebra import OnArrays, Term
from rtobs.model.formulas import Formulas
from rtobs.model.language import Function
from rtobs.model.memories import Memories
from rtobs.model.model import Model, dynamics_of, symbols
from rtobs.model.scope import Scope

MOST_SUBSTEPS = 32


@dataclass(frozen=True)
class TermSite:
    """Symbols stand for its result, its slopes by the arguments, and where those are taken."""

    term: str
    arguments: Exprs
    result: Exprs
    slopes: Exprs
    point: Exprs


class Equations:
    """`rows` has the next state, then each sensor's error, then that of each state's truth.

    They are over `x`, the free parameters `p`, the calls' results, and `given`: the inputs and
    memories of the row, those that act on the step, the samples and the truth. `slopes` is their
    Jacobian by the first three. `calls` are in the order in which they can be made.
    """

    def __init__(
        self, model: Model, free: Sequence[str], outputs: Mapping[str, int], substeps: int
    ) -> None:
        """`outputs` has the count of each free term's."""
        spec, space = model.spec, model.state_space
        self.x, self.p, self._outputs = model.x, symbols(free), outputs
        calls: dict[str, Function] = {
            name: (model.scope.functions[name][0], _free(name, count, name in spec.networks))
            for name, count in outputs.items()
        }
        values = {str(node): node for node in (*self.x, *model.u, *self.p)}
        scope = Scope(spec, values, memories=Memories(spec.dt), functions=calls)
        dynamics = dynamics_of(
            spec.changed(substeps=substeps, integrator=None),
            spec.states,
            scope,
            model.dynamics.samples,
        )
        if dynamics.substeps > MOST_SUBSTEPS:
            raise InputError(
                f"dt: learning takes at most {MOST_SUBSTEPS} sub-steps, and the model needs"
                f" {substeps}. Shorten dt."
            )
        self.substeps = dynamics.substeps
        following = self.x
        for _ in range(dynamics.substeps):
            here = dict(zip(self.x, following, strict=True))
            following = following + substitute(dynamics.substep, here)
        formulas = Formulas(spec, scope)
        truth = symbols(f"truth {name}" for name in model.states)
        samples = as_exprs([*formulas.samples, *formulas.values.values()])
        measures = [scope.expression(f"sensors.{n}", s.measures) for n, s in spec.sensors.items()]
        errors = model.sensor_space.difference(samples, as_exprs(measures))
        for j, holds in formulas.conditions.items():
            errors[j] = ops.select(holds, errors[j], np.nan)
        self.memories = scope.memories.among([*following, *dynamics.jumps, *errors])
        if any(self._has_terms(memory.rule) for memory in self.memories.values()):
            raise InputError("lowpass, lasting and first cannot take a term that is to be learned.")
        inputs = [*model.u, *self.memories]
        acting = symbols(f"acting {node}" for node in inputs) if model.inputs_act_before else inputs
        following = substitute(following + dynamics.jumps, dict(zip(inputs, acting, strict=True)))
        self.given = as_exprs(
            [*inputs, *acting[: len(inputs) * model.inputs_act_before], *formulas.samples, *truth]
        )
        rows = as_exprs([*following, *errors, *space.difference(truth, self.x)])
        self._cut(substitute(rows, dict(zip(self.x, space.normalised(self.x), strict=True))))
        self.results = as_exprs([result for call in self.calls for result in call.result])
        self.slopes = jacobian(self.rows, [*self.x, *self.p, *self.results])

    def reached_by(self, sources: Iterable[Expr]) -> list[bool]:
        """Which of the `rows` these symbols affect, at once or through the states."""
        named, reached = [symbols_in([row]) for row in self.rows], set(sources)
        for _ in self.x:
            reached |= {x for x, used in zip(self.x, named, strict=False) if used & reached}
        return [bool(used & reached) for used in named]

    def _has_terms(self, expression: Expr) -> bool:
        return bool(fold([expression], {}, lambda node, *below: node.op == "free" or any(below))[0])

    def _cut(self, rows: Exprs) -> None:
        calls: dict[tuple[str, tuple[Expr, ...]], TermSite] = {}

        def tangent(node: Expr, *arguments: Expr) -> Expr:
            if node.op != "free":
                return rebuild(node, *arguments)
            name, output = node.data
            if (name, arguments) not in calls:
                shapes = (
                    [self._outputs[name]],
                    [self._outputs[name], len(arguments)],
                    [len(arguments)],
                )
                parts = [
                    _unknowns(f"call {len(calls)} {k}", shape) for k, shape in enumerate(shapes)
                ]
                calls[name, arguments] = TermSite(name, as_exprs(arguments), *parts)
            call = calls[name, arguments]
            return ops.total(
                [call.result[output], *call.slopes[output] * (call.arguments - call.point)]
            )

        self.rows = as_exprs(fold(rows, {}, tangent))
        self.calls = list(calls.values())


def _free(name: str, outputs: int, takes_vectors: bool) -> Callable[..., Term]:
    def call(*arguments: Term) -> Term:
        flat = [entry for argument in arguments for entry in as_exprs(argument).flat]
        results = [apply("free", *flat, data=(name, k)) for k in range(outputs)]
        return results[0] if outputs == 1 else as_exprs(results)

    return OnArrays(call) if takes_vectors else call


def _unknowns(name: str, shape: Sequence[int]) -> Exprs:
    return symbols(f"{name} {index}" for index in np.ndindex(*shape)).reshape(shape)
