"""Plan block loads and multiply-accumulates. Neither changes a single bit.

On Arm with an FPU, a constant costs an instruction and two cycles to load alone, and one cycle
in a block. Products with such constants also use VMLA, which rounds twice like the two
instructions that it replaces. It takes a cycle more than they do from fast memory, but halves
the code to fetch. So other products are left alone, as are those of a loop that stays in the cache.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise

from rtobs.codegen.expr import INT, REAL, Expr, constant, symbol
from rtobs.codegen.graph import ordered
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.statements import (
    Block,
    Call,
    If,
    Let,
    Load,
    Loop,
    Memory,
    Statement,
    Store,
    children,
    operands,
    walk,
)

SMALLEST_BLOCK, LARGEST_BLOCK = 3, 10
FEWEST_POOLED = 7  # The pool's address costs instructions too.
MOST_POOLED_USES = 6  # In a function. One that is used more is best kept in a register.
# A block ties up its registers until its last value is used.
LONGEST_SPAN = 40
# Up to this many of a loop's constants can stay in registers throughout.
HOISTED_CONSTANTS = 8
LONGEST_CACHED = 300  # Statements of a loop's body.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})


@dataclass
class BlockLoad:
    """Consecutive entries from base + offset on, of `memory` or else of the pool."""

    nodes: list[Expr]
    memory: Memory | None
    base: Expr
    offset: int


@dataclass
class LoadPlan:
    """For one function. The pool of constants is shared by the whole library."""

    pool: list[float] = field(default_factory=list)
    loads: dict[Statement, list[BlockLoad]] = field(default_factory=dict)
    """What to load just before a statement."""
    streams: dict[Loop, list[list[BlockLoad]]] = field(default_factory=dict)
    """For each table that a loop reads straight through, the blocks of its first turn."""
    loaded: set[Expr] = field(default_factory=set)
    """The values that come from blocks."""
    pinned: set[Expr] = field(default_factory=set)
    """Sums and products that the C compiler must leave where they are."""
    absorbed: set[Expr] = field(default_factory=set)
    """Nodes that need no statement of their own any more."""
    arguments: dict[Expr, tuple[Expr, ...]] = field(default_factory=dict)
    """In place of a node's own. Three mean accumulator + or - product."""
    stores: dict[Store, list[Store]] = field(default_factory=dict)
    """Stores that are made as one block, under the first of them."""
    stored: set[Store] = field(default_factory=set)

    def reads(self, statement: Statement) -> list[Expr]:
        if isinstance(statement, Let | Load) and statement.node in self.absorbed:
            return []
        if isinstance(statement, Let):
            return list(self.arguments.get(statement.node, statement.node.args))
        if statement in self.stored and statement not in self.stores:
            return operands(statement)[1:]  # The block's first store gives the address.
        return operands(statement)

    def uses(self, body: Block) -> Counter[Expr]:
        starts = (block.base for loads in self.loads.values() for block in loads)
        read = (node for statement in walk(body) for node in self.reads(statement))
        return Counter([*read, *starts])


def plan_loads(body: Block, moves: LoadPlan, pool: list[float], pooled: bool = True) -> LoadPlan:
    """Extend the plan for the `moves` to and from RAM."""
    result, uses = replace(moves, pool=pool), LoadPlan().uses(body)
    _plan_block(result, body, uses, pooled)
    uses = result.uses(body)
    for statement in reversed(list(walk(body))):  # Indices of loads that joined a block.
        if isinstance(statement, Let) and not uses[statement.node]:
            uses.subtract(result.reads(statement))
            result.absorbed.add(statement.node)
    return result


def _plan_block(
    result: LoadPlan, block: Block, uses: Counter[Expr], pooled: bool, cached: bool = False
) -> None:
    runs = [(is_control, list(group)) for is_control, group in groupby(block, ends_run)]
    for is_control, run in runs:
        if not is_control:
            loaded = _table_blocks(result, run) | (
                _constant_blocks(result, run, uses) if pooled else set()
            )
            result.loaded |= loaded
            if cached:
                _neurons_abreast(result, run)
                _stagger(result, run, loaded)
            else:
                _fuse(result, run, uses, loaded)
        for statement in run:
            pooled_inside, cached_inside = pooled, cached
            if isinstance(statement, Loop):
                cached_inside = len([*walk(statement.body)]) <= LONGEST_CACHED
                lets = (s for s in walk(statement.body) if isinstance(s, Let))
                pooled_inside = (
                    len({s.node.args[i] for s in lets for i in _constants(s)}) > HOISTED_CONSTANTS
                )
            for child in children(statement):
                _plan_block(result, child, uses, pooled_inside, cached_inside)
            if isinstance(statement, Loop) and not (statement.reverse or statement.is_lanes):
                _stream(result, statement)
    block[:] = [statement for _, run in runs for statement in run]


def _stream(result: LoadPlan, loop: Loop) -> None:
    """A pointer that the loads themselves move on spares each turn the work on its address."""
    tables: dict[Memory, list[BlockLoad]] = {}
    for load in (load for statement in loop.body for load in result.loads.get(statement, [])):
        if load.memory and load.memory.role == "constant":
            tables.setdefault(load.memory, []).append(load)
    for loads in tables.values():
        ends = [*accumulate((len(load.nodes) for load in loads), initial=loads[0].offset)]
        base = loop.counter * (ends[-1] - ends[0])
        if [(x.base, x.offset) for x in loads] == [(base, start) for start in ends[:-1]]:
            for load in loads:
                load.base = constant(0, INT)
            result.streams.setdefault(loop, []).append(loads)


def ends_run(statement: Statement) -> bool:
    """Kernels load blocks of their own, into the same registers."""
    is_kernel = isinstance(statement, Let) and statement.node.op in KERNELS
    return is_kernel or isinstance(statement, If | Loop | Call)


def _constants(let: Let) -> list[int]:
    if let.node.op not in _ARITHMETIC or let.node.type is not REAL:
        return []
    return [i for i, arg in enumerate(let.node.args) if arg.is_constant and math.isfinite(arg.data)]


def _blocks(positions: list[int]) -> list[slice]:
    """Cut a rising list of positions in a run into blocks that are worth loading."""
    blocks, start = [], 0
    while start < len(positions):
        near = [
            p
            for p in positions[start : start + 2 * LARGEST_BLOCK]
            if p <= positions[start] + LONGEST_SPAN
        ]
        size = (
            len(near)
            if len(near) <= LARGEST_BLOCK
            else min(LARGEST_BLOCK, len(near) - SMALLEST_BLOCK)
        )
        if size >= SMALLEST_BLOCK:
            blocks.append(slice(start, start + size))
        start += size if size >= SMALLEST_BLOCK else 1
    return blocks


def _constant_blocks(result: LoadPlan, run: Block, uses: Counter[Expr]) -> set[Expr]:
    found = [(k, s.node, i) for k, s in enumerate(run) if isinstance(s, Let) for i in _constants(s)]
    counts = Counter(node.args[i] for _, node, i in found)
    seldom = {c for c, count in counts.items() if count <= 2 and uses[c] <= MOST_POOLED_USES}
    found = [(k, node, i) for k, node, i in found if node.args[i] in seldom]
    blocks, loaded = [found[part] for part in _blocks([k for k, _, _ in found])], set[Expr]()
    for block in blocks if sum(map(len, blocks)) >= FEWEST_POOLED else []:
        start = len(result.pool)
        nodes = [symbol(f"%pool {start + slot}") for slot in range(len(block))]
        result.loads.setdefault(run[block[0][0]], []).append(
            BlockLoad(nodes, None, constant(0, INT), start)
        )
        for (_, node, i), stand_in in zip(block, nodes, strict=True):
            result.arguments[node] = (*node.args[:i], stand_in, *node.args[i + 1 :])
            result.pool.append(node.args[i].data)
        loaded.update(nodes)
    return loaded


def _table_blocks(result: LoadPlan, run: Block) -> set[Expr]:
    rows: dict[tuple[Memory, Expr], dict[int, Load]] = {}
    for load in run:
        if isinstance(load, Load) and load.memory.role == "constant" and load.memory.type is REAL:
            base, offset = split_index(load.index)
            rows.setdefault((load.memory, base), {})[offset] = load
    places, loaded = {statement: k for k, statement in enumerate(run)}, set[Expr]()
    for (memory, base), row in rows.items():
        offsets = sorted(row)
        if len(row) == 1 or offsets[-1] - offsets[0] >= len(row):
            continue
        count = -(-len(row) // LARGEST_BLOCK)
        for start, end in pairwise(len(row) * k // count for k in range(count + 1)):
            loads = [row[offset] for offset in offsets[start:end]]
            block = BlockLoad([load.node for load in loads], memory, base, offsets[start])
            result.loads.setdefault(min(loads, key=places.__getitem__), []).append(block)
            loaded.update(block.nodes)
    result.absorbed |= loaded
    return loaded


def split_index(index: Expr) -> tuple[Expr, int]:
    offset = 0
    while index.op == "add" and index.args[1].is_constant:
        index, offset = index.args[0], offset + index.args[1].data
    return (constant(0, INT), offset + index.data) if index.is_constant else (index, offset)


def _neurons_abreast(result: LoadPlan, run: Block) -> None:
    """Those that a turn works out and stores before it loads a block of their weights."""
    first = next((k for k, statement in enumerate(run) if statement in result.loads), 0)
    stores = [s for s in run[:first] if isinstance(s, Store)]
    head = run[: run.index(stores[-1]) + 1] if stores else []
    read = {s.memory for s in head if isinstance(s, Load)}
    is_free = all(s.memory.role == "local" and s.memory not in read for s in stores)
    if is_free and sum(isinstance(s, Let) and s.node.op == "div" for s in head) > 1:
        run[: len(head)] = abreast(result, head)


def abreast(result: LoadPlan, run: Block) -> Block:
    """Its chains of arithmetic side by side, so that none waits for itself. Stores come last."""
    work = [s for s in run if isinstance(s, Let) and s.node.type is REAL]
    stores = [s for s in run if isinstance(s, Store)]
    chains = {node: k for k, node in enumerate(ordered(store.value for store in stores))}
    work.sort(key=lambda let: (let.node.depth, chains.get(let.node, 0)))
    result.pinned.update(let.node for let in work if let.node.op in ("add", "mul"))
    return [*(s for s in run if s not in {*work, *stores}), *work, *stores]


def _stagger(result: LoadPlan, run: Block, loaded: set[Expr]) -> None:
    """Move each product before the sum of the one before, which then need not wait."""
    order: Block = []
    products, since, place = set[Expr](), set[Expr](), None
    for statement in run:
        reads = result.reads(statement)
        since.update(node for load in result.loads.get(statement, []) for node in load.nodes)
        if isinstance(statement, Let) and statement.node.op == "mul" and loaded & {*reads}:
            products.add(statement.node)
            is_free = since.isdisjoint(reads) and statement not in result.loads
            order.insert(place if place is not None and is_free else len(order), statement)
            place = None
            continue
        if isinstance(statement, Let) and statement.node.op == "add" and products & {*reads}:
            result.pinned.add(statement.node)
            since, place = set(), len(order)
        if isinstance(statement, Let | Load) and statement.node not in loaded:
            since.add(statement.node)
        order.append(statement)
    run[:] = order


def _fuse(result: LoadPlan, run: Block, uses: Counter[Expr], loaded: set[Expr]) -> None:
    single_use = {s.node for s in run if isinstance(s, Let | Load) and uses[s.node] == 1}
    single_use |= {node for node in loaded if not uses[node]}
    for let in run:
        if (
            not isinstance(let, Let)
            or let.node.op not in ("add", "sub")
            or let.node.type is not REAL
        ):
            continue
        a, b = result.reads(let)
        for total, product in ((a, b), (b, a)) if let.node.op == "add" else ((a, b),):
            factors = result.arguments.get(product, product.args)
            if (
                product.op == "mul"
                and {total, product} <= single_use
                and loaded & {total, *factors}
            ):
                result.arguments[let.node] = (total, *factors)
                result.absorbed.add(product)
                break
