"""Run a model through logs, nudged towards them by given gains, and differentiate its errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Value
from rtobs.codegen.graph import evaluate, substitute
from rtobs.codegen.numba_printer import Compiled
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.designs.tuning.learning.equations import Equations
from rtobs.designs.tuning.learning.free_terms import FreeTerm
from rtobs.designs.tuning.learning.recursions import propagate

_CHUNK_NUMBERS = 400_000  # About what a processor's cache holds.


@dataclass(frozen=True)
class Path:
    """One run. By row: the state, the errors, and the arguments of all the calls."""

    x: Floats
    errors: Floats
    arguments: Floats


@dataclass(frozen=True)
class Values:
    """The free parameters, and each term with its numbers."""

    parameters: Floats
    terms: Sequence[FreeTerm]
    numbers: Sequence[Floats]


class Predictor:
    """x[k+1] = f(x[k]) + gains[k] @ errors[k], for any terms of the same shapes as these."""

    def __init__(
        self, equations: Equations, terms: Sequence[FreeTerm], given: Floats, columns: Sequence[int]
    ) -> None:
        """`given` has each row's values of `equations.given`. `columns` picks among the errors."""
        self.equations, self.given = equations, given
        n = len(equations.x)
        self._rows = [*range(n), *(n + j for j in columns)]
        self._index = {term.name: k for k, term in enumerate(terms)}
        ends = np.cumsum([len(call.arguments) for call in equations.calls], dtype=int)
        self._places = [
            slice(end - len(c.arguments), end) for c, end in zip(equations.calls, ends, strict=True)
        ]
        program = Program("prediction", FLOAT64)
        state, free = program.state("x", n), program.parameter("free", len(equations.p))
        recorders = [term.declare(program, f"term{k}") for k, term in enumerate(terms)]

        def row(
            restart: Array, known: Array, gains: Array, x: Array, errors: Array, arguments: Array
        ) -> None:
            x.write([ops.select(restart[0] > 0, restart[1 + i], state[i]) for i in range(n)])
            nodes = [*equations.x, *equations.p, *equations.given]
            values: dict[Expr, Value] = dict(
                zip(nodes, [*x.read(), *free.read(), *known.read()], strict=True)
            )
            for call, place in zip(equations.calls, self._places, strict=True):
                at = substitute(call.arguments, values)
                arguments.part(int(place.start), len(at)).write(at)
                values |= zip(call.result, recorders[self._index[call.term]](at), strict=True)
                values |= dict.fromkeys([*call.slopes.flat, *call.point], 0.0)
            following, error = np.split(substitute(equations.rows[self._rows], values), [n])
            errors.write(error)
            heard = [ops.select(ops.is_nan(e), 0.0, e) for e in error]
            state.write(following + gains.read().reshape(n, -1) @ heard)

        inputs = {"restart": 1 + n, "known": given.shape[1], "gains": n * len(columns)}
        outputs = {"x": n, "errors": len(columns), "arguments": int(ends[-1])}
        program.function("row", row, inputs, outputs)
        self._compiled = Compiled(program)

    def run(self, values: Values, restart: Floats, gains: Floats, order: int = 1) -> Path:
        """A row of `restart` is 1 and the state to start from, or 0. An `order` of -1 reverses."""
        state = self._compiled.new_state()
        if len(values.parameters):
            state["free"] = values.parameters
        for k, (term, numbers) in enumerate(zip(values.terms, values.numbers, strict=True)):
            for i, part in enumerate(term.stored(numbers)):
                state[f"term{k}_{i}"] = part
        flat = gains.reshape(len(gains), -1)
        return Path(
            *self._compiled.run("row", state, len(gains), restart, self.given[::order], flat)[1]
        )

    def arguments(self, path: Path, term: str) -> Floats:
        """By row, call and argument."""
        pairs = zip(self.equations.calls, self._places, strict=True)
        return np.stack([path.arguments[:, place] for call, place in pairs if call.term == term], 1)

    def state_slopes(self, values: Values, path: Path) -> Floats:
        """Of the next state and the errors, by the state."""
        return np.concatenate([slopes for _, slopes, _ in self._linearised(values, path)])

    def sensitivities(
        self, values: Values, path: Path, is_first: Any, gains: Floats
    ) -> Iterator[tuple[slice, Floats]]:
        """For some rows at a time, the errors' slopes by the parameters and then the numbers."""
        n = len(self.equations.x)
        carried = np.zeros((n, len(values.parameters) + sum(map(len, values.numbers))))
        for rows, slopes, effects in self._linearised(values, path):
            propagate(slopes, gains[rows], is_first[rows], effects, carried)
            yield rows, effects[:, n:]

    @cached_property
    def _slopes(self) -> tuple[list[Expr], list[tuple[int, int]]]:
        matrix = self.equations.slopes[self._rows]
        places = [(i, j) for (i, j), entry in np.ndenumerate(matrix) if not entry.equals(0)]
        return list(matrix[tuple(np.transpose(places))]), places

    def _linearised(self, values: Values, path: Path) -> Iterator[tuple[slice, Floats, Floats]]:
        equations, (entries, places) = self.equations, self._slopes
        n, free = len(equations.x), len(values.parameters)
        edges = np.cumsum([free, *map(len, values.numbers)])
        length = max(_CHUNK_NUMBERS // (len(self._rows) * int(edges[-1])), 256)
        owners = np.array([call.term for call in equations.calls for _ in call.result])
        for first in range(0, len(path.x), length):
            rows = slice(first, first + length)
            nodes = [*equations.x, *equations.p, *equations.given]
            known = dict(
                zip(nodes, [*path.x[rows].T, *values.parameters, *self.given[rows].T], strict=True)
            )
            part, bases = Path(path.x[rows], path.errors[rows], path.arguments[rows]), []
            count = len(part.x)
            for term, numbers in zip(values.terms, values.numbers, strict=True):
                at = self.arguments(part, term.name)
                found = term.linearised(numbers, at.reshape(-1, term.arity))
                result, slopes = (a.reshape(*at.shape[:2], -1) for a in found[:2])
                bases.append(found[2].reshape(count, -1, term.size))
                for k, call in enumerate(c for c in equations.calls if c.term == term.name):
                    nodes = [*call.result, *call.slopes.flat, *call.point]
                    known |= zip(
                        nodes, [*result[:, k].T, *slopes[:, k].T, *at[:, k].T], strict=True
                    )
            matrix = np.zeros((count, len(self._rows), equations.slopes.shape[1]))
            for (i, j), column in zip(places, evaluate(entries, known), strict=True):
                matrix[:, i, j] = column
            matrix[~np.isfinite(matrix)] = 0.0
            effects = np.zeros((count, len(self._rows), edges[-1]))
            effects[..., :free] = matrix[..., n : n + free]
            for term, basis, low, high in zip(values.terms, bases, edges, edges[1:], strict=False):
                own = matrix[..., n + free + np.flatnonzero(owners == term.name)]
                if len(moved := np.flatnonzero(own.any(axis=(0, 2)))):
                    effects[:, moved, low:high] = own[:, moved] @ basis
            yield rows, np.ascontiguousarray(matrix[..., :n]), effects
