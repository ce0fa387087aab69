"""Print expressions as C, with the parentheses and types that MISRA C asks for."""

from dataclasses import dataclass

from rtobs.codegen.c_names import CNames
from rtobs.codegen.expr import BOOL, INT, REAL, WORD, Expr
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.passes.pipeline import Routine
from rtobs.codegen.statements import Let, Load, Store, walk

_ARITHMETIC = {"mul": "*", "div": "/", "add": "+", "sub": "-"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_MIRRORED = {"<": ">", "<=": ">=", "==": "=="}
# Operators that may follow each other with no parentheses.
_CHAINS = [{"*", "/"}, {"+", "-"}, {"|"}, {"&&"}, {"||"}]
_UNARY = "unary"
CALL_WIDTH = 14  # Of the name of a function or an array; see `Text.width`.


@dataclass(frozen=True)
class Text:
    code: str
    operator: str = ""
    """The outermost one, if any."""
    width: int = 3
    """Its length if all names were short. Using this, no name affects the machine code."""
    sides: tuple[str, ...] = ()
    """Of a binary operator."""
    branches: tuple["Text", ...] = ()
    """The condition and the two values of a choice that must be written with `if`."""

    @property
    def operand(self) -> str:
        return self.code if self.operator in ("", _UNARY) else f"({self.code})"

    @property
    def atom(self) -> str:
        return f"({self.code})" if self.operator else self.code


def binary(left: Text, sign: str, right: Text) -> Text:
    is_chain = any({left.operator, sign} <= chain for chain in _CHAINS)
    sides = left.code if is_chain else left.operand, right.operand
    return Text(f" {sign} ".join(sides), sign, left.width + right.width + 3, sides)


def unary(sign: str, operand: Text) -> Text:
    return Text(sign + operand.atom, _UNARY, len(sign) + operand.width)


class CExpressions:
    """Of one function. Flags are integers to the compiler, but unsigned in C."""

    def __init__(self, names: CNames, routine: Routine) -> None:
        self.names, self.plan = names, routine.plan
        self.texts: dict[Expr, Text] = {}
        self.flags: set[Expr] = set()
        self.converted: set[Expr] = set()
        """What is cast somewhere. Only a variable may be, and no expression."""
        statements = list(walk(routine.body))
        wanted = set[Expr]()
        for s in reversed(statements):
            if isinstance(s, Store) and s.memory.holds_flags:
                wanted.add(s.value)
            elif isinstance(s, Load) and s.memory.holds_flags:
                self.flags.add(s.node)
            elif isinstance(s, Let) and s.node in wanted and s.node.op in ("or", "select", "mul"):
                self.flags.add(s.node)
                wanted.update(arg for arg in s.node.args if arg.type is INT)
        for s in statements:
            if isinstance(s, Let) and s.node not in self.flags:
                self.converted.update(
                    a for a in s.node.args if s.node.op == "cast" or a in self.flags
                )
            elif isinstance(s, Store) and not s.memory.holds_flags and s.value in self.flags:
                self.converted.add(s.value)
        self.converted |= wanted - self.flags
        selects = (s.node for s in statements if isinstance(s, Let) and s.node.op == "select")
        self._arms = {arm for node in selects for arm in node.args[1:]}

    def needs_variable(self, node: Expr, text: Text) -> bool:
        is_cast = node in self.converted and text.operator != ""
        return is_cast or bool(text.branches and node not in self._arms)

    def text(self, node: Expr, as_flags: bool = False) -> Text:
        if node.is_constant and as_flags:
            parts = self.names.flags(node.data)
            return Text(" | ".join(parts), "|" * (len(parts) > 1))
        if node.is_constant:
            code = self.names.constant(node)
            width = len(self.names.literal(node.data, node.type)) + 8 * (node.type is WORD)
            return Text(code, _UNARY * code.startswith("-"), width)
        text = self.texts.get(node) or Text(node.data)
        if as_flags == (node in self.flags):
            return text
        return unary(f"({self.names.type(INT, as_flags)})", text)

    def operation(self, node: Expr) -> Text:
        args = self.plan.arguments.get(node, node.args)
        op, a, b = node.op, args[0], args[-1]
        if op == "copy":
            return self.text(a)
        if op == "mul" and not self.plan.loaded.isdisjoint(args):
            return self._call("product", args)
        if node in self.plan.pinned:
            return self._call("product" if op == "mul" else "sum", args)
        if op in _ARITHMETIC and len(args) == 3:
            return self._call(f"{op}_product", args)
        if op in ("add", "sub") and b.is_constant and b.data < 0 and self._may_negate(b):
            return binary(self.text(a), "-" if op == "add" else "+", self.text(-b))
        if op == "eq" and a is b and a.type is REAL:
            return Text(f"{self.names.upper}_IS_NUMBER({self.text(a).code})", width=10)
        if op in _COMPARISONS and a.is_constant:
            return binary(self.text(b), _MIRRORED[_COMPARISONS[op]], self.text(a))
        if op in ("shl", "shr") and b.is_constant:
            places = Text(f"{b.data}{'u' * (b.type is WORD)}")
            return binary(self._wide(a, a), _BITWISE[op], places)
        signs = _ARITHMETIC | _COMPARISONS | (_LOGICAL if node.type is BOOL else _BITWISE)
        if op in signs:
            as_flags = node in self.flags
            return binary(self._wide(a, b, as_flags), signs[op], self.text(b, as_flags))
        if op == "neg":
            return unary("-", self.text(a))
        if op == "not":
            # Clang lays branches out otherwise for `!=`, and worse.
            return unary("!" if node.type is BOOL else "~", self.text(a))
        if op == "cast":
            return unary(f"({self.names.type(node.type)})", self.texts.get(a) or self.text(a))
        if op == "select":
            as_flags = node in self.flags
            parts = self.text(a), self._wide(args[1], b, as_flags), self.text(b, as_flags)
            code = "{} ? {} : {}".format(*(part.operand for part in parts))
            # cppcheck does not see parentheses between `?` and `:`.
            is_long = parts[1].operator not in ("", _UNARY, "?") or any(p.branches for p in parts)
            return Text(code, "?", sum(p.width + 3 for p in parts), branches=parts * is_long)
        if op == "lookup":
            index = self.text(a)
            table = f"{self.names.prefix}_{self.names.lookups[node.data]}"
            return Text(f"{table}[{index.code}]", width=CALL_WIDTH + index.width)
        if op in KERNELS or (op in ("abs", "sqrt", "bits", "from_bits") and a.type is not INT):
            return self._call(op, node.args)
        raise NotImplementedError(f"C has no {op} of {a.type.value}.")

    def _call(self, name: str, args: tuple[Expr, ...]) -> Text:
        texts = [self.text(arg) for arg in args]
        code = f"{self.names.prefix}_{name}({', '.join(text.code for text in texts)})"
        return Text(code, width=CALL_WIDTH + sum(text.width + 2 for text in texts))

    def _may_negate(self, number: Expr) -> bool:
        is_named = number in self.names.particular
        return not is_named and (number.type is REAL or number.data > -(2**31))

    def _wide(self, node: Expr, other: Expr, as_flags: bool = False) -> Text:
        """Two integer constants would have the width of an int, which may be 16 bits."""
        text = self.text(node, as_flags)
        if not (node.is_constant and other.is_constant and node.type in (INT, WORD)):
            return text
        return Text(f"({self.names.type(node.type, as_flags)}){text.operand}", _UNARY)
