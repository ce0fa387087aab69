"""How many steps a replay may take. It counts work rather than time, so designs repeat."""

from rtobs.codegen.graph import ordered
from rtobs.codegen.program import Program
from rtobs.codegen.statements import Block, Call, Loop, children, operands

_OPERATIONS = 10**10  # A few seconds.
_FEWEST_STEPS = 200


def affordable_steps(program: Program) -> int:
    return max(_OPERATIONS // _work(program.functions["step"].body), _FEWEST_STEPS)


def _work(block: Block) -> int:
    total = len(block) + len(ordered(node for statement in block for node in operands(statement)))
    for statement in block:
        inner = [statement.function.body] if isinstance(statement, Call) else children(statement)
        total += sum(map(_work, inner)) * (statement.count if isinstance(statement, Loop) else 1)
    return total
