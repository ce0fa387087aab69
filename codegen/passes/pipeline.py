"""The passes in their order, from a recorded program to what the printers read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from rtobs.codegen.expr import INT, REAL, Expr, constant, symbol
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.passes.block_loads import LoadPlan, abreast, plan_loads
from rtobs.codegen.passes.block_moves import BlockMoves
from rtobs.codegen.passes.expand import expand
from rtobs.codegen.passes.interleave import interleave
from rtobs.codegen.passes.liveness import prune
from rtobs.codegen.passes.schedule import schedule
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Program
from rtobs.codegen.statements import Block, Call, Function, If, Let, Memory, Store, rewritten, walk

KERNEL_RESULT = Memory("result", (), REAL, "output")


@dataclass(frozen=True)
class Routine:
    body: Block
    arguments: list[Expr]
    """A kernel's. It stores its value to `result`."""
    plan: LoadPlan = field(default_factory=LoadPlan)


@dataclass(frozen=True)
class Lowered:
    """Scheduled routines in an order where callees come first, and all that they refer to."""

    functions: dict[Function, Routine]
    kernels: dict[str, Routine]
    lookups: dict[tuple[float, ...], str]
    pool: tuple[float, ...] = ()
    """The constants that are loaded in blocks."""


def lower(program: Program, kernels: Iterable[str] = ()) -> Lowered:
    """What every printer needs. A pass that changes any bit of a result belongs here."""
    precision = program.precision

    def run_passes(body: Block, arguments: list[Expr]) -> Routine:
        body = rewritten(body, partial(expand, precision))
        body = prune(body)
        body = schedule(body, arguments)
        return Routine(body, arguments)

    functions = {f: run_passes(f.body, []) for f in program.functions.values()}
    statements = [s for routine in functions.values() for s in walk(routine.body)]
    called = {s.function for s in statements if isinstance(s, Call)}
    nodes = [s.node for s in statements if isinstance(s, Let)]
    used = {*kernels, *(node.op for node in nodes)}
    tables = dict.fromkeys(node.data for node in nodes if node.op == "lookup")
    return Lowered(
        {f: routine for f, routine in functions.items() if f.public or f in called},
        {name: run_passes(*_kernel(name, precision)) for name in KERNELS if name in used},
        {values: f"lookup_{index}" for index, values in enumerate(tables)},
    )


def for_microcontroller(lowered: Lowered) -> Lowered:
    """Further passes that suit an in-order core with slow flash, and change no bit."""
    pool: list[float] = []

    def run_passes(routine: Routine, pooled: bool = True, public: bool = False) -> Routine:
        moves = BlockMoves(routine.body, public)
        body = interleave(moves.gathered(routine.body))
        return replace(routine, body=body, plan=plan_loads(body, moves.plan(body), pool, pooled))

    functions = {f: run_passes(each, public=f.public) for f, each in lowered.functions.items()}
    # Only while it sees their constants can the C compiler share the work of sin and cos, or keep
    # those of tanh in registers from one neuron to the next.
    kernels = {
        k: run_passes(v, k not in ("sin", "cos", "tanh")) for k, v in lowered.kernels.items()
    }
    if tanh := kernels.get("tanh"):
        for rational in (s.otherwise for s in tanh.body if isinstance(s, If)):
            rational[:] = abreast(tanh.plan, rational)
    return Lowered(functions, kernels, lowered.lookups, tuple(pool))


def _kernel(name: str, precision: Precision) -> tuple[Block, list[Expr]]:
    arguments = [symbol(argument) for argument in KERNELS[name].arguments]
    return _branches(KERNELS[name].build(precision, *arguments)), arguments


def _branches(value: Expr) -> Block:
    """A kernel's last choice becomes a branch, so that a special case costs the others nothing."""
    if value.op != "select":
        return [Store(KERNEL_RESULT, constant(0, INT), value)]
    return [If(value.args[0], _branches(value.args[1]), _branches(value.args[2]))]
