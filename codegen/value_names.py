"""What a program's values are called. Only the reader of the C sees these names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rtobs.codegen.expr import Expr


@dataclass
class ValueNames:
    given: dict[Expr, str] = field(default_factory=dict)

    def give(self, name: str, value: Expr) -> None:
        """A value keeps its first name."""
        self.given.setdefault(value, name)

    def follow(self, done: Mapping[Expr, Expr]) -> None:
        """After a pass that has replaced each key by its value."""
        for old, name in [*self.given.items()]:
            self.give(name, done.get(old, old))
