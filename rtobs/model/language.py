"""The expression language of specs: Python's arithmetic syntax, parsed and never executed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from rtobs.base.errors import InputError, suggest
from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, REAL, Expr, constant
from rtobs.model import algebra, rotations
from rtobs.model.algebra import OnArrays, ShapeError, Term, entrywise
from rtobs.model.entries import described

LONGEST_EXPRESSION = 10_000
RESERVED = {"dt": "the step", "pi": "3.14159...", "t": "time"}
_KEYWORDS = ("if", "else", "and", "or", "not")
_NAME = re.compile(r"(?<![\w.])[^\W\d][\w\u0300-\u036f]*")
_INDICES = re.compile(r"(\[(0|[1-9][0-9]{0,4})\]){1,2}$")


def _usable_name(name: str) -> str:
    if not _NAME.fullmatch(name) or len(name) > 64:
        raise ValueError("a name is up to 64 letters, digits and underscores, with no digit first")
    if name in RESERVED or name in _KEYWORDS:
        raise ValueError(f"{name!r} is reserved for {RESERVED.get(name, 'conditions')}; rename it")
    return name


def _usable_entry(name: str) -> str:
    _usable_name(_INDICES.sub("", name))
    return name


def _number_as_text(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number")
    return repr(value) if type(value) in (int, float) else value


Name = Annotated[str, AfterValidator(_usable_name)]
Entry = Annotated[str, AfterValidator(_usable_entry)]
"""A name, or an entry of a vector or a matrix."""
Formula = Annotated[str, Field(max_length=LONGEST_EXPRESSION), BeforeValidator(_number_as_text)]
Function = tuple[int | tuple[int, ...] | None, Callable[..., Term]]
"""Its count of arguments (either of a pair; None for two or more), and how it is built."""


def _cosh(x: Expr) -> Expr:
    return 0.5 * (ops.exp(x) + 1 / ops.exp(x))


def _cosine_of_arcsine(x: Expr) -> Expr:
    return ops.sqrt((1 - x) * (1 + x))


def _real(value: Expr) -> Expr:
    return ops.select(value, 1.0, 0.0) if value.type is BOOL else value


def condition(value: Expr) -> Expr:
    return ~ops.equal(value, 0) if value.type is REAL else value


FUNCTIONS: dict[str, Function] = {
    "abs": (1, abs),
    "acos": (1, lambda x: ops.atan2(_cosine_of_arcsine(x), x)),
    "asin": (1, lambda x: ops.atan2(x, _cosine_of_arcsine(x))),
    "atan": (1, lambda x: ops.atan2(x, 1)),
    "atan2": (2, ops.atan2),
    "ceil": (1, lambda x: -ops.floor(-x)),
    "clip": (3, ops.clip),
    "cos": (1, ops.cos),
    "cosh": (1, _cosh),
    "exp": (1, ops.exp),
    "floor": (1, ops.floor),
    "hypot": (None, lambda *sides: ops.sqrt(ops.dot(sides, sides))),
    "log": (1, ops.log),
    "log10": (1, lambda x: ops.log(x) / math.log(10)),
    "log2": (1, lambda x: ops.log(x) / math.log(2)),
    "max": (None, lambda *values: reduce(ops.maximum, values)),
    "min": (None, lambda *values: reduce(ops.minimum, values)),
    "pow": (2, ops.power),
    "round": (1, lambda x: ops.floor(x + 0.5)),
    "sigmoid": (1, ops.sigmoid),
    "sign": (1, ops.sign),
    "sin": (1, ops.sin),
    "sinh": (1, lambda x: ops.tanh(x) * _cosh(x)),
    "sqrt": (1, ops.sqrt),
    "tan": (1, ops.tan),
    "tanh": (1, ops.tanh),
    "wrap": (1, ops.wrap),
    "cross": (2, OnArrays(algebra.cross, (3, 3))),
    "dot": (2, OnArrays(algebra.dot)),
    "norm": (1, OnArrays(algebra.norm)),
    "transpose": (1, OnArrays(algebra.transpose)),
    "align": (4, OnArrays(rotations.align, (3, 3, 3, 3))),
    "euler": (1, OnArrays(rotations.euler, (4,))),
    "rotate": (2, OnArrays(rotations.rotate, (4, 3))),
    "unrotate": (2, OnArrays(rotations.unrotate, (4, 3))),
}
_OPERATORS: dict[type, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: ops.power,
    ast.Mod: lambda a, b: a - b * ops.floor(a / b),
    ast.USub: operator.neg,
    ast.UAdd: lambda a: a,
    ast.Not: lambda a: ops.equal(a, 0),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: ops.equal,
    ast.NotEq: lambda a, b: ~ops.equal(a, b),
}


@dataclass(frozen=True)
class Parsed:
    nodes: list[ast.expr]  # Children before their parents.
    spellings: dict[str, str]
    source: str  # With each name's alias.

    @property
    def names(self) -> list[str]:
        """The names that are read as values, not called."""
        called = {node.func for node in self.nodes if isinstance(node, ast.Call)}
        found = [node for node in self.nodes if isinstance(node, ast.Name) and node not in called]
        return [self.spellings[node.id] for node in found]

    def build(self, values: Mapping[str, Term], functions: Mapping[str, Function]) -> Term:
        called = {node.func for node in self.nodes if isinstance(node, ast.Call)}
        indices = {n.slice for n in self.nodes if isinstance(n, ast.Subscript)}
        indices |= {part for n in indices if isinstance(n, ast.Tuple) for part in n.elts}
        skipped = called | {n for n in indices if isinstance(n, ast.Tuple | ast.Slice)}
        built: dict[ast.expr, Term] = {}
        for node in self.nodes:
            if node not in skipped:
                try:
                    built[node] = self._node(node, built, values, functions)
                except ShapeError as error:
                    raise InputError(f"{self._text(node)!r:.120} {error}.") from None
                entrywise(_require_finite, built[node])
        return entrywise(_real, built[self.nodes[-1]])

    def _text(self, node: ast.expr) -> str:
        written = self.source[node.col_offset : node.end_col_offset]
        return _NAME.sub(lambda match: self.spellings.get(match[0], match[0]), written)

    def _node(
        self,
        node: ast.expr,
        built: Mapping[ast.expr, Term],
        values: Mapping[str, Term],
        functions: Mapping[str, Function],
    ) -> Term:
        def real(*parts: ast.expr) -> list[Term]:
            return [entrywise(_real, built[part]) for part in parts]

        match node:
            case ast.Constant(value=float() | int() as number):
                return constant(number if abs(number) < 1e308 else math.inf)
            case ast.Name():
                name = self.spellings[node.id]
                if name == "t" and name not in values:
                    raise InputError(
                        "a model cannot use the time. Add an input, or a state whose rate is 1."
                    )
                if name not in values:
                    raise InputError(f"unknown name {name!r}. {suggest(name, values)}")
                return values[name]
            case ast.BinOp(op=ast.BitXor()):
                raise InputError("write a power as x**2, not x^2.")
            case ast.BinOp(op=ast.MatMult()):
                return algebra.product(*real(node.left, node.right))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return entrywise(_OPERATORS[type(node.op)], *real(node.left, node.right))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return entrywise(_OPERATORS[type(node.op)], *real(node.operand))
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                sides = real(node.left, *node.comparators)
                pairs = zip(node.ops, sides, sides[1:], strict=False)
                tests = (entrywise(_OPERATORS[type(op)], a, b) for op, a, b in pairs)
                return reduce(partial(entrywise, operator.and_), tests)
            case ast.BoolOp():
                join = operator.and_ if isinstance(node.op, ast.And) else operator.or_
                tests = (entrywise(condition, built[value]) for value in node.values)
                return reduce(partial(entrywise, join), tests)
            case ast.IfExp():
                test = entrywise(condition, built[node.test])
                return entrywise(ops.select, test, *real(node.body, node.orelse))
            case ast.Call(func=ast.Name(id=alias), keywords=[]):
                return _call(self.spellings[alias], real(*node.args), functions)
            case ast.List():
                return algebra.stacked(*real(*node.elts))
            case ast.Subscript():
                return _part(built[node.value], node.slice, built)
            case ast.Tuple():
                raise InputError("a comma only separates arguments. Write decimals as 1.5.")
        raise InputError("only numbers, names, + - * / ** %, conditions and functions are allowed.")


def _require_finite(result: Expr) -> None:
    by_zero = result.op == "div" and result.args[1].equals(0)
    if by_zero or (result.is_constant and not math.isfinite(result.data)):
        raise InputError("part of it is not a finite number. Check for a zero divisor.")


def _part(whole: Term, index: ast.expr, built: Mapping[ast.expr, Term]) -> Term:
    """Unlike Python's, a slice may neither reach past the end nor be empty."""
    axes = index.elts if isinstance(index, ast.Tuple) else [index]
    if isinstance(whole, Expr) or len(axes) > whole.ndim:
        raise ShapeError("needs a matrix" if axes[1:] else "needs a vector", whole)

    def number(node: ast.expr, low: int, high: int) -> int:
        value = built.get(node)
        if not (isinstance(value, Expr) and value.is_constant and value.data % 1 == 0):
            raise InputError("an index must be a constant whole number, as in v[0] or v[0:2].")
        if not low <= value.data <= high:
            raise InputError(
                f"the index {value.data:g} is outside {described(whole.shape)}. The first is 0."
            )
        return int(value.data)

    def place(axis: ast.expr, size: int) -> int | slice:
        if not isinstance(axis, ast.Slice):
            return number(axis, -size, size - 1)
        ends = axis.lower, axis.upper, axis.step
        part = slice(*(number(end, -size, size) if end else None for end in ends))
        if part.step == 0 or not range(size)[part]:
            raise InputError("a slice is empty. v[0:2] has the entries 0 and 1.")
        return part

    result: Term = whole[tuple(map(place, axes, whole.shape))]
    return result


def _call(name: str, arguments: list[Term], functions: Mapping[str, Function]) -> Term:
    if name not in functions:
        raise InputError(f"unknown function {name!r}. {suggest(name, functions)}")
    count, build = functions[name]
    counts = (count,) if isinstance(count, int) else count
    if len(arguments) not in (counts or range(2, LONGEST_EXPRESSION)):
        wanted = " or ".join(map(str, counts or ["at least 2"]))
        noun = "argument" if counts == (1,) else "arguments"
        raise InputError(f"{name} takes {wanted} {noun}, not {len(arguments)}.")
    return build(*arguments) if isinstance(build, OnArrays) else entrywise(build, *arguments)


def parse(text: str) -> Parsed:
    spellings: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        # Python would choke on `lambda`, and would merge names such as the two mu characters.
        if match[0] in _KEYWORDS:
            return match[0]
        spellings[f"n{match.start()}"] = match[0]
        return f"n{match.start()}"

    plain = " ".join(text.replace("\N{MINUS SIGN}", "-").split())
    if "#" in plain:
        raise InputError("put comments outside the quotes.")
    source = _NAME.sub(alias, plain)
    try:
        tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"cannot read {plain!r:.80}: {reason}. Write it like 2 * x**2.") from None
    except (RecursionError, MemoryError):
        raise InputError("is nested too deeply. Move parts of it into [define].") from None
    nodes = [node for node in ast.walk(tree.body) if isinstance(node, ast.expr)]
    if any(isinstance(node, ast.Name) and node.id not in spellings for node in nodes):
        raise InputError(f"cannot read {plain!r:.80}: a name holds an unusual character.")
    return Parsed(nodes[::-1], spellings, source)
