"""Print like stores to neighbouring entries, in straight-line code, as one vector.

Code that is unrolled for a microcontroller then still uses the host's vectors. Each lane does its
own store's arithmetic, so no bit changes. LLVM drops the scalar work that is left without a use.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

from rtobs.codegen.expr import REAL, Expr
from rtobs.codegen.llvm_lanes import ARITHMETIC, WIDEST, Scalars
from rtobs.codegen.passes.block_loads import split_index
from rtobs.codegen.statements import Block, Let, Load, Memory, Store

NARROWEST = 4
DEEPEST = 4  # Levels of arithmetic under a store. Deeper work is likely to be needed singly too.


class Packs:
    """For a run of statements with no loop, branch or call. Memory in `shared` may overlap."""

    def __init__(self, run: Block, shared: Sequence[Memory], scalars: Scalars) -> None:
        self.scalars, self.shapes = scalars, dict[Expr, tuple[int, Hashable]]()
        self.loads, self.places = dict[Expr, Load](), dict[Load | Store, int]()
        # By memory, base and offset; and under the offset None, all of that base.
        self.accesses = defaultdict[Memory, dict[Expr, dict[int | None, list[Load | Store]]]](dict)
        for place, each in enumerate(run):
            if isinstance(each, Let):
                self._note_shape(each.node)
            elif isinstance(each, Load | Store) and each.memory not in shared:
                self._note_access(each, place)
        self.under_last = {max(p, key=self.places.__getitem__): p for p in self._found()}
        self.packed = {store for pack in self.under_last.values() for store in pack}

    def print(self, store: Store) -> None:
        """A pack takes the place of the last of its stores."""
        if pack := self.under_last.get(store):
            vector = self._vector([each.value for each in pack])
            place = self.scalars.address(pack[0].memory, pack[0].index)
            self.scalars.lines.append(f"  store {self._type(pack)} {vector}, ptr {place}, align 4")

    def _note_access(self, access: Load | Store, place: int) -> None:
        (base, offset), self.places[access] = split_index(access.index), place
        for key in (offset, None):
            self.accesses[access.memory].setdefault(base, {}).setdefault(key, []).append(access)
        if isinstance(access, Load):
            self.loads[access.node] = access
            self.shapes[access.node] = 0, (access.memory, base)

    def _note_shape(self, node: Expr) -> None:
        if node.type is REAL and node.op in ARITHMETIC:
            depths, shapes = zip(*map(self._shape, self._operands(node)), strict=True)
            if max(depths) < DEEPEST:
                self.shapes[node] = max(depths) + 1, (node.op, *shapes)

    def _shape(self, node: Expr) -> tuple[int, Hashable]:
        """Its depth, and what other lanes must have in common with it: at worst, the node."""
        return self.shapes.get(node, (0, None if node.is_constant else node))

    def _operands(self, node: Expr) -> Sequence[Expr]:
        """A product's factors come in no useful order."""
        if node.op != "mul":
            return node.args
        return sorted(node.args, key=lambda arg: (self._shape(arg)[0], arg in self.loads))

    def _sides(self, nodes: Sequence[Expr]) -> Iterator[Sequence[Expr]]:
        """The lanes of each operand. A factor that they all have stays on one side."""
        common = [a for a in nodes[0].args if all(a in node.args for node in nodes)]
        if nodes[0].op == "mul" and common:
            return zip(*((common[0], n.args[n.args[0] is common[0]]) for n in nodes), strict=True)
        return zip(*map(self._operands, nodes), strict=True)

    def _found(self) -> Iterator[list[Store]]:
        for memory, bases in self.accesses.items():
            for entries in bases.values() if memory.type is REAL else ():
                last = {split_index(s.index)[1]: s for s in entries[None] if isinstance(s, Store)}
                for _, row in groupby(
                    enumerate(sorted(last)),
                    lambda pair: (pair[1] - pair[0], self._shape(last[pair[1]].value)),  # noqa: B023
                ):
                    stores = [last[offset] for _, offset in row]
                    while len(stores) >= NARROWEST:
                        width = min(WIDEST, 1 << (len(stores).bit_length() - 1))
                        pack, stores = stores[:width], stores[width:]
                        if self._can_wait(pack):
                            yield pack

    def _can_wait(self, pack: list[Store]) -> bool:
        """Whether its loads and stores can all be made at the place of its last store."""
        end = max(map(self.places.__getitem__, pack))
        groups = list(self._loaded([store.value for store in pack]))
        if any(len(self._windows(loads)[1]) > 2 for loads in groups):
            return False
        read = {load for loads in groups for load in loads}
        changed = (s for load in read for s in self._between(load, end) if isinstance(s, Store))
        used = (other for store in pack for other in self._between(store, end))
        return {*changed} <= {*pack} and not any(used)

    def _between(self, access: Load | Store, end: int) -> Iterator[Load | Store]:
        """The later accesses before `end` that may be of the same entry."""
        own, offset = split_index(access.index)
        for base, entries in self.accesses[access.memory].items():
            others, key = entries[offset if base is own else None], self.places.__getitem__
            first, stop = (bisect_right(others, at, key=key) for at in (key(access), end - 1))
            yield from others[first:stop]

    def _loaded(self, nodes: Sequence[Expr]) -> Iterator[list[Load]]:
        if len({*nodes}) > 1 and nodes[0] in self.loads:
            yield [self.loads[node] for node in nodes]
        elif len({*nodes}) > 1:
            for operands in self._sides(nodes):
                yield from self._loaded(operands)

    def _windows(self, loads: list[Load]) -> tuple[int, list[int]]:
        """The width and the offsets of whole vectors that hold these entries."""
        offsets = sorted(split_index(load.index)[1] for load in loads)
        is_fixed = loads[0].index.is_constant
        low, end = (0, loads[0].memory.size) if is_fixed else (offsets[0], offsets[-1] + 1)
        if offsets == [*range(offsets[0], offsets[0] + len(loads))]:
            return len(loads), offsets[:1]
        # On a grid, so that other packs can share them.
        width = min(WIDEST, 1 << ((end - low).bit_length() - 1))
        return width, sorted({min(k - (k - low) % width, end - width) for k in offsets})

    def _type(self, lanes: Sequence[object]) -> str:
        return f"<{len(lanes)} x {self.scalars.real}>"

    def _vector(self, nodes: Sequence[Expr]) -> str:
        scalars = self.scalars
        if nodes[0].is_constant:
            return f"<{', '.join(f'{scalars.real} {scalars.value(node)}' for node in nodes)}>"
        if len({*nodes}) == 1:
            return scalars.repeated(scalars.real, nodes[0], len(nodes))
        if nodes[0] in self.loads:
            return self._load([self.loads[node] for node in nodes])
        operands = map(self._vector, self._sides(nodes))
        return scalars.assign(f"f{nodes[0].op} {self._type(nodes)} {', '.join(operands)}")

    def _load(self, loads: list[Load]) -> str:
        scalars, (width, starts) = self.scalars, self._windows(loads)
        wide, offsets = self._type(range(width)), [split_index(x.index)[1] for x in loads]
        place = scalars.address(loads[0].memory, loads[0].index)
        vectors = []
        for start in (starts[0], starts[-1]):
            step = f"getelementptr {scalars.real}, ptr {place}, i32 {start - offsets[0]}"
            vectors.append(scalars.assign(f"load {wide}, ptr {scalars.assign(step)}, align 4"))
        first, last = starts[0], starts[-1]
        lanes = (k - first if k < first + width else width + k - last for k in offsets)
        order = f"<{len(loads)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return scalars.assign(f"shufflevector {wide} {vectors[0]}, {wide} {vectors[1]}, {order}")
