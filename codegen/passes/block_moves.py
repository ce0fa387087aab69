"""Move neighbouring numbers between RAM and registers in blocks. No bit changes.

On Arm with an FPU, a store takes two cycles alone and one in a block, and a block is one
instruction to fetch. All blocks use the same registers, so only short-lived values join one.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from rtobs.codegen.expr import REAL
from rtobs.codegen.passes.block_loads import (
    LARGEST_BLOCK,
    LONGEST_SPAN,
    BlockLoad,
    LoadPlan,
    ends_run,
    split_index,
)
from rtobs.codegen.statements import (
    Block,
    Call,
    If,
    Load,
    Loop,
    Statement,
    Store,
    children,
    operands,
    walk,
)

SMALLEST_MOVE = 5  # A block's address costs an instruction too.


class BlockMoves:
    """For one function. Only the arguments of a `public` one may overlap."""

    def __init__(self, body: Block, public: bool) -> None:
        self.public, self.blocks = public, list[list[Store]]()
        statements = list(walk(body))
        self.uses = Counter(node for statement in statements for node in operands(statement))
        # A C compiler keeps any other local in registers.
        self.addressed = {m for s in statements if isinstance(s, Call) for m, _ in s.arguments}
        self.addressed |= {
            s.memory for s in statements if isinstance(s, Load | Store) and not s.index.is_constant
        }

    def gathered(self, block: Block) -> Block:
        """With each store of a block put off until the last."""
        result: Block = []
        for is_control, group in groupby(block, ends_run):
            for statement in group if is_control else self._gathered_run(list(group)):
                if isinstance(statement, Loop):
                    statement = replace(statement, body=self.gathered(statement.body))
                elif isinstance(statement, If):
                    body, otherwise = map(self.gathered, children(statement))
                    statement = replace(statement, body=body, otherwise=otherwise)
                result.append(statement)
        return result

    def plan(self, body: Block) -> LoadPlan:
        """The blocks of stores, and before each, a block of the loads that only serve it."""
        plan = LoadPlan(stores={stores[0]: stores for stores in self.blocks})
        plan.stored = {store for stores in self.blocks for store in stores}
        for block in [body, *(child for s in walk(body) for child in children(s))]:
            start = 0
            for k, statement in enumerate(block):
                if isinstance(statement, Store) and statement in plan.stores:
                    self._plan_load([*block[start:k], *plan.stores[statement]], plan)
                if isinstance(statement, Store) or ends_run(statement):
                    start = k + 1
        return plan

    def _gathered_run(self, run: Block) -> Block:
        result: Block = []
        first = 0
        while first < len(run):
            stores, end = self._block_at(run, first)
            if len(stores) < SMALLEST_MOVE:
                stores, end = [], first + 1
            result += [*(s for s in run[first:end] if s not in stores), *stores]
            self.blocks += [stores] if stores else []
            first = end
        return result

    def _block_at(self, run: Block, first: int) -> tuple[list[Store], int]:
        """The stores to one entry after another from here on, and the place after the last."""
        stores, end = list[Store](), first
        for k, statement in enumerate(run[first : first + LONGEST_SPAN], first):
            if isinstance(statement, Store):
                fits = self._is_movable(statement) and self.uses[statement.value] == 1
                if not fits or len(stores) == LARGEST_BLOCK or not _follows(statement, stores):
                    break
                stores, end = [*stores, statement], k + 1
            elif not stores or any(self._may_read(statement, store) for store in stores):
                break
        return stores, end

    def _plan_load(self, segment: Block, plan: LoadPlan) -> None:
        inside = Counter(node for statement in segment for node in operands(statement))
        rows: list[list[Load]] = []
        for load in segment:
            if not (isinstance(load, Load) and self._is_movable(load)):
                continue
            if inside[load.node] == self.uses[load.node]:
                row = next((row for row in rows if _follows(load, row)), None)
                if row is None or len(row) == LARGEST_BLOCK:
                    rows.append(row := [])
                row.append(load)
        if len(longest := max(rows, key=len, default=[])) >= SMALLEST_MOVE:
            nodes, first = [load.node for load in longest], longest[0]
            plan.loads[first] = [BlockLoad(nodes, first.memory, *split_index(first.index))]
            plan.absorbed.update(nodes)

    def _is_movable(self, access: Load | Store) -> bool:
        memory = access.memory
        is_in_ram = memory.in_state or memory.is_argument or memory in self.addressed
        return is_in_ram and memory.type is REAL and memory.role != "constant"

    def _may_read(self, statement: Statement, store: Store) -> bool:
        if not isinstance(statement, Load):
            return False
        if statement.memory is not store.memory:
            return self.public and statement.memory.is_argument and store.memory.is_argument
        read, written = split_index(statement.index), split_index(store.index)
        return read == written or read[0] is not written[0]


def _follows(access: Load | Store, row: list[Load] | list[Store]) -> bool:
    if not row:
        return True
    base, offset = split_index(row[-1].index)
    return access.memory is row[-1].memory and split_index(access.index) == (base, offset + 1)
