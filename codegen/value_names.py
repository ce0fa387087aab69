"""What a program's values are called. Only the reader of the C sees these names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from rtobs.codegen.expr import Expr, Value
from rtobs.codegen.graph import ordered, rebuild
from rtobs.codegen.numeric import Curve, Surface

DEFINED = "def_"  # Begins the name of a spec's definition, which always gets a variable.


@dataclass
class ValueNames:
    """Recording only takes notes here. The work is done in `resolved`, when C is printed."""

    given: dict[Expr, str] = field(default_factory=dict)
    formulas: Callable[[], Mapping[Expr, str]] = dict
    """Names of expressions over a model's symbols, for wherever the program works them out."""
    approximations: dict[Expr, str] = field(default_factory=dict)
    """More of those, for forms that only an estimator has."""
    tables: dict[Curve | Surface, str] = field(default_factory=dict)
    numbers: dict[Expr, tuple[str, str]] = field(default_factory=dict)
    """Constants so particular that they mean the same wherever they occur: name and meaning."""
    _meanings: dict[Expr, Expr] = field(default_factory=dict)
    _rewrites: list[Mapping[Expr, Expr]] = field(default_factory=list)

    def give(self, name: str, value: Expr) -> None:
        """A value keeps its first name."""
        self.given.setdefault(value, name)

    def stand_for(self, values: Iterable[Value], meanings: Iterable[Expr]) -> None:
        """Say which of the model's symbols, or expressions, these values are."""
        for value, meaning in zip(values, meanings, strict=False):
            if isinstance(value, Expr) and not value.is_constant:
                self._meanings[value] = meaning

    def copy(self) -> "ValueNames":
        return replace(self, given=dict(self.given), _rewrites=list(self._rewrites))

    def follow(self, done: Mapping[Expr, Expr]) -> None:
        """After a pass that has replaced each key by its value."""
        self._rewrites.append(done)

    def resolved(self, last_rewrite: Mapping[Expr, Expr]) -> dict[Expr, str]:
        """The names of the nodes that the last pass has made. A formula's name comes first."""
        rewrites = [*self._rewrites, last_rewrite]
        formulas = _with_negatives({**self.approximations, **self.formulas()})
        meanings, names = dict(self._meanings), _with_negatives(self.given)
        for node in ordered(node for done in rewrites for node in done):
            is_loaded = node.op == "symbol" and node.data.startswith("%")
            if not (is_loaded or node in meanings) and all(arg in meanings for arg in node.args):
                meanings[node] = rebuild(node, *(meanings[arg] for arg in node.args))
            if name := formulas.get(meanings.get(node, node)):
                names[node] = name
            elif node.op in ("interp", "interp2") and node.data in self.tables:
                names.setdefault(node, f"{self.tables[node.data]}_value")
        for done in rewrites:
            names |= {done[old]: name for old, name in names.items() if old in done}
        return names

    def lookups(self) -> dict[tuple[float, ...], str]:
        """The name of each array that the tables become."""
        names: dict[tuple[float, ...], str] = {}
        for table, name in self.tables.items():
            if isinstance(table, Curve):
                parts = {"x": table.x, "y": table.y, "slopes": table.slopes}
            else:
                parts = {"x": table.x, "y": table.y, "z": table.z}
                parts |= {f"{a}_scales": b.slopes for a, b in zip("xy", table.axes, strict=True)}
            names |= {values: f"{name}_{part}" for part, values in parts.items()}
        return names


def _with_negatives(names: Mapping[Expr, str]) -> dict[Expr, str]:
    """The sign of a value mostly moves into the sums that use it."""
    return {n.args[0]: f"minus_{name}" for n, name in names.items() if n.op == "neg"} | {**names}
