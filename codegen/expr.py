"""Scalar expressions: one shared graph for models, their derivatives and programs.

Equal expressions are the same object, so common subexpressions merge as they are built. Building
folds constants, drops zeros and ones, and merges constant factors. Sums are never reassociated
and `x - x` is kept, so compensated sums and NaN tests mean what they say.
"""

from __future__ import annotations

import math
import zlib
from enum import Enum
from numbers import Integral
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from rtobs.codegen.numeric import NUMERIC


class Type(Enum):
    REAL = "real"
    INT = "int"  # 32 bits, signed; it must not overflow.
    WORD = "word"  # Unsigned, as wide as a real; it wraps.
    BOOL = "bool"


REAL, INT, WORD, BOOL = Type.REAL, Type.INT, Type.WORD, Type.BOOL
Value: TypeAlias = "Expr | float"
Exprs: TypeAlias = NDArray[Any]
"""An object array of `Expr`, so that NumPy's `@`, slices and broadcasting build expressions."""


class Expr:
    """A node of the graph. `==` is identity; `ops.equal` compares values."""

    __slots__ = ("__weakref__", "args", "data", "depth", "digest", "op", "type")

    def __init__(self, op: str, args: tuple[Expr, ...], data: Any, kind: Type) -> None:
        self.op, self.args, self.data, self.type = op, args, data, kind
        self.depth: int = 1 + max((arg.depth for arg in args), default=-1)
        # Unlike an address, this is the same in every run, so printed code is too.
        seed = zlib.crc32(f"{op}{'' if args else data}".encode())
        self.digest: int = hash((seed, *(arg.digest for arg in args)))

    def __add__(self, other: Value) -> Expr:
        return _operator("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return _operator("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return _operator("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return _operator("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return _operator("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return _operator("mul", other, self)

    def __truediv__(self, other: Value) -> Expr:
        return _operator("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return _operator("div", other, self)

    def __lt__(self, other: Value) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Value) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Value) -> Expr:
        return apply("xor", self, other)

    def __lshift__(self, places: int) -> Expr:
        # C leaves the shift of a negative number undefined.
        return self * 2**places if self.type is INT else apply("shl", self, places)

    def __rshift__(self, places: int) -> Expr:
        return apply("shr", self, places)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value yet: use ops.select or Program.when.")

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.args else str(self.data)

    @property
    def is_constant(self) -> bool:
        return self.op == "const"

    def equals(self, number: float) -> bool:
        """Whether this is that very constant."""
        return self.op == "const" and bool(self.data == number)


_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_PYTHON_TYPES: dict[Type, Any] = {REAL: float, INT: int, WORD: int, BOOL: bool}
_RESULT_TYPES = {"lt": BOOL, "le": BOOL, "eq": BOOL, "bits": WORD, "from_bits": REAL}
_RESULT_TYPES |= {"lookup": REAL}


def _node(op: str, args: tuple[Expr, ...], data: Any, kind: Type) -> Expr:
    key = (op, args, repr(data) if op == "const" else data, kind)
    found = _NODES.get(key)
    if found is None:
        found = _NODES[key] = Expr(op, args, data, kind)
    return found


def constant(number: float, kind: Type = REAL) -> Expr:
    if kind is not REAL and number != int(number):
        raise TypeError(f"{number} is not of type {kind.value}.")
    return _node("const", (), _PYTHON_TYPES[kind](number), kind)


def symbol(name: str, kind: Type = REAL) -> Expr:
    """A named unknown. One name is one symbol."""
    return _node("symbol", (), name, kind)


def as_expr(value: Value, kind: Type = REAL) -> Expr:
    if not isinstance(value, Expr):
        return constant(value, kind)
    if value.type is not kind:
        raise TypeError(f"Expected {kind.value}, found {value.type.value}; use ops.cast.")
    return value


def as_exprs(values: Any) -> Exprs:
    """Numbers and real expressions, in any nesting, as an object array of expressions."""
    given = np.asarray(values, dtype=object)
    return np.array([as_expr(value) for value in given.flat], dtype=object).reshape(given.shape)


def apply(op: str, *operands: Value, data: Any = None) -> Expr:
    """The node for `op`. Plain numbers take the type of the expressions beside them."""
    conditions, values = (operands[:1], operands[1:]) if op == "select" else ((), operands)
    kind = next((value.type for value in values if isinstance(value, Expr)), None)
    if kind is None:
        whole = op == "select" and all(isinstance(value, Integral) for value in values)
        kind = INT if whole else REAL
    args = (*(as_expr(c, BOOL) for c in conditions), *(as_expr(value, kind) for value in values))
    result = data if op == "cast" else _RESULT_TYPES.get(op, kind)
    if op in NUMERIC and WORD not in (kind, result) and all(arg.is_constant for arg in args):
        with np.errstate(all="ignore"):
            return constant(NUMERIC[op](data, *(arg.data for arg in args)), result)
    if op == "mul" and not args[0].is_constant:
        in_order = not args[1].is_constant and args[0].digest <= args[1].digest
        args = args if in_order else args[::-1]
    simpler = _simplify(op, *args)
    return _node(op, args, data, result) if simpler is None else simpler


def _operator(op: str, left: Value, right: Value) -> Expr:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return NotImplemented  # NumPy then goes entry by entry.
    return apply(op, left, right)


def _simplify(op: str, *args: Expr) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "add" if a.equals(0):
            return b
        case "add" | "sub" if b.equals(0):
            return a
        case "add" if b.op == "neg":
            return a - b.args[0]
        case "add" if a.op == "neg":
            return b - a.args[0]
        case "sub" if a.equals(0):
            return -b
        case "sub" if b.op == "neg":
            return a + b.args[0]
        case "mul" | "div" if a.equals(0):
            return a
        case "mul" | "div" if a.op == "neg":
            return -apply(op, a.args[0], b)
        case "mul" | "div" if b.op == "neg":
            return -apply(op, a, b.args[0])
        case "mul" if a.equals(1):
            return b
        case "mul" if a.equals(-1):
            return -b
        case "mul" if a.is_constant and b.op == "mul" and b.args[0].is_constant:
            return a * b.args[0] * b.args[1]
        case "div" if b.is_constant and b.data and math.isfinite(1 / b.data):
            return a * (1 / b)
        case "neg" | "not" if a.op == op:
            return a.args[0]
        case "abs" if a.op in ("neg", "abs"):
            return abs(a.args[0])
        case "select" if a.is_constant or args[1] is b:
            return args[1] if a.data else b
        case "and" | "or" if a.type is BOOL and (a.is_constant or b.is_constant):
            known, other = (a, b) if a.is_constant else (b, a)
            return other if known.data == (op == "and") else known
        case "or" if a.equals(0) or b.equals(0):
            return b if a.equals(0) else a
    return None
