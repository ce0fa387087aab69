"""A program's public functions, as the serial protocol numbers and sizes them."""

from dataclasses import dataclass

from rtobs.codegen.program import Program


@dataclass(frozen=True)
class Signature:
    number: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    returns_status: bool
    by_value: tuple[int, ...] = ()
    """The inputs that C takes as numbers, not as arrays."""

    @property
    def input_count(self) -> int:
        return sum(self.inputs)

    @property
    def output_count(self) -> int:
        return sum(self.outputs)


def signatures(program: Program) -> dict[str, Signature]:
    public = [function for function in program.functions.values() if function.public]
    return {
        function.name: Signature(
            number,
            function.name,
            tuple(memory.size for memory in function.arguments if memory.role == "input"),
            tuple(memory.size for memory in function.arguments if memory.role == "output"),
            function.returns_status,
            tuple(k for k, m in enumerate(function.arguments) if m.name in function.by_value),
        )
        for number, function in enumerate(public)
    }
