"""A function's control-flow graph, ordered so that paths meet before any of them goes on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from rtobs.hil.cycles import PricedCode
from rtobs.hil.instructions import Instruction
from rtobs.hil.knowledge import Unbounded

_TRAPS = ("udf", "trap", "unimp", "bkpt")


@dataclass
class Block:
    """Instructions that run one after another. Only the last may jump."""

    indices: range
    callee: int | None = None
    jumps_to: list[int] = field(default_factory=list)
    falls_to: int | None = None
    returns: bool = False
    loops: tuple[int, ...] = ()
    """The first address of each loop that it is in."""

    @property
    def successors(self) -> list[int]:
        return self.jumps_to + ([] if self.falls_to is None else [self.falls_to])


class Graph:
    def __init__(self, code: PricedCode, entry: int) -> None:
        self._code, self._functions = code, {f.start for f in code.image.functions}
        self.blocks = self._split(entry)
        self.order: list[int] = []
        """Blocks by address. A loop's lie together, followed by the complement of its first."""
        self._arrange(self._reverse_postorder(entry), ())
        self.ranks = {address: rank for rank, address in enumerate(self.order)}

    def rank_of(self, source: Block, address: int) -> int:
        """A path that goes round a loop waits at its end for the others of the same turn."""
        return self.ranks[~address if address in source.loops else address]

    def _split(self, entry: int) -> dict[int, Block]:
        places, instructions = self._code.places, self._code.instructions
        leaders, waiting, endings = {entry}, [entry], dict[int, Block]()
        while waiting:
            at = waiting.pop()
            while at in places and not _ends(instructions[places[at]]):
                at = instructions[places[at]].end
            if at not in places:
                raise Unbounded(f"the code runs into data at {at:#x}")
            endings[places[at]] = ending = self._ending(places[at])
            waiting += set(ending.successors) - leaders
            leaders.update(ending.successors)
        blocks = {}
        for start in leaders:
            last = places[start]
            while last not in endings and instructions[last].end not in leaders:
                last += 1
            end = endings.get(last) or Block(range(0), falls_to=instructions[last].end)
            indices = range(places[start], last + 1)
            blocks[start] = Block(indices, end.callee, end.jumps_to, end.falls_to, end.returns)
        return blocks

    def _ending(self, index: int) -> Block:
        each, before = self._code.instructions[index], self._code.instructions[index - 1]
        block = Block(range(0), falls_to=each.end if each.is_conditional else None)
        target = each.target
        if each.operation in ("jalr", "jr") and before.operation == "auipc":
            low = next((int(part, 0) for part in each.parts if part[0] in "-0123456789"), 0)
            target = before.address + (int(before.parts[1], 0) << 12) + low & 0xFFFF_FFFF
        links = each.operation in ("bl", "jal", "jalr") and each.parts[0] != "zero"
        if each.returns:
            block.returns = True
        elif links and target in self._functions:  # A Cortex-M0 also jumps far with BL.
            block.callee, block.falls_to = target, each.end
        elif target is not None:
            block.jumps_to = [target]
        elif each.operation in ("tbb", "tbh") and each.operands.startswith("[pc"):
            block.jumps_to = self._table(index)
        elif each.operation not in _TRAPS:
            raise Unbounded(f"it jumps to a computed address, at {each.address:#x}")
        return block

    def _table(self, index: int) -> list[int]:
        """The offsets lie between the branch and the next instruction."""
        (each, following), image = self._code.instructions[index : index + 2], self._code.image
        table = image.text[each.end - image.text_start : following.address - image.text_start]
        offsets = np.frombuffer(table, "u1" if each.operation == "tbb" else "<u2").tolist()
        return sorted({each.end + 2 * offset for offset in offsets} & self._code.places.keys())

    def _reverse_postorder(self, entry: int) -> list[int]:
        finished, seen = [], {entry}
        trail: list[tuple[int, Iterator[int]]] = [(entry, iter(self.blocks[entry].successors))]
        while trail:
            following = next((at for at in trail[-1][1] if at not in seen), None)
            if following is None:
                finished.append(trail.pop()[0])
            else:
                seen.add(following)
                trail.append((following, iter(self.blocks[following].successors)))
        return finished[::-1]

    def _arrange(self, addresses: list[int], loops: tuple[int, ...]) -> None:
        """Bourdoncle's weak topological order: without its head, a loop falls into inner ones."""
        numbers = {address: i for i, address in enumerate(addresses)}
        edges = [(i, i) for i in numbers.values()]
        edges += [
            (i, numbers[to])
            for at, i in numbers.items()
            for to in self.blocks[at].successors
            if to in numbers
        ]
        links = csr_array(([1] * len(edges), tuple(zip(*edges, strict=True))))
        groups: dict[int, list[int]] = {}
        labels = connected_components(links, connection="strong")[1]
        for address, label in zip(addresses, labels, strict=True):
            groups.setdefault(label, []).append(address)
        for head, *body in groups.values():
            is_loop = bool(body) or head in self.blocks[head].successors
            self.blocks[head].loops = (*loops, head) if is_loop else loops
            self.order.append(head)
            if body:
                self._arrange(body, (*loops, head))
            self.order += [~head] * is_loop


def _ends(each: Instruction) -> bool:
    return each.jumps or each.operation in _TRAPS
