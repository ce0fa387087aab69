"""A bound on a call's cycles over all paths through its binary, from cold caches.

The code is executed on what is known without the data. Loop counters are known, so each loop runs
its true count, whatever the compiler made of it. A branch on data is taken both ways, and where
paths meet they keep the longer time and what they agree on.
"""

import heapq
import re
from collections import Counter
from dataclasses import dataclass

from rtobs.hil import riscv, thumb
from rtobs.hil.cycles import PricedCode
from rtobs.hil.flow import Block, Graph
from rtobs.hil.knowledge import (
    ARGUMENT_SPACING,
    FIRST_ARGUMENT,
    STACK_TOP,
    UNKNOWN,
    Effect,
    Knowledge,
    Test,
    Unbounded,
)
from rtobs.hil.waits import Elapsed, Waits

MOST_INSTRUCTIONS = 3_000_000
_MOST_BLIND_TURNS, _MOST_ARGUMENTS, _DEEPEST_CALL = 64, 16, 50
_SOFT_FLOAT = re.compile(r"__aeabi_[fd](add|sub|mul|div)|__(add|sub|mul|div)[sd]f3")


def call_bound(code: PricedCode, wait_states: int, *functions: str) -> int:
    """Of these calls in turn, or of any one alone, within the cycle model.

    Raises `Unbounded` with the reason if there is none.
    """
    entries = {symbol.name: symbol.start for symbol in code.image.functions}
    total, alone, state = 0, 0, dict[int, int]()
    for function in functions:
        if state:
            alone = max(alone, _PathAnalysis(code, wait_states).run(entries[function], {}).time.now)
        end = _PathAnalysis(code, wait_states).run(entries[function], state)
        total, state = total + end.time.now, end.known.of_state()
    return max(total, alone)


@dataclass
class _Path:
    known: Knowledge
    time: Elapsed

    def copy(self) -> "_Path":
        return _Path(self.known.copy(), self.time.copy())


class _PathAnalysis:
    def __init__(self, code: PricedCode, wait_states: int) -> None:
        self._code, self._waits = code, Waits(code.core.flash, wait_states)
        self._machine = thumb if code.core.family == "arm" else riscv
        self._graphs: dict[int, Graph] = {}
        self._meanings: dict[int, tuple[Effect, Test | None]] = {}
        self._literals: dict[int, list[int]] = {}
        self._work = 0

    def run(self, entry: int, state: dict[int, int]) -> _Path:
        machine, image = self._machine, self._code.image
        known = Knowledge(image.flash, image.text_start, [UNKNOWN] * machine.REGISTERS, dict(state))
        known.registers[machine.STACK_POINTER] = STACK_TOP
        for i in range(_MOST_ARGUMENTS):  # All are pointers, and the later ones are on the stack.
            pointer, beyond = FIRST_ARGUMENT + i * ARGUMENT_SPACING, i - len(machine.ARGUMENTS)
            if beyond < 0:
                known.registers[machine.ARGUMENTS[i]] = pointer
            else:
                known.store(STACK_TOP + 4 * beyond, pointer)
        path = _Path(known, Elapsed())
        self._arrive(path, entry)
        return self._call(path, entry, None, 0)

    def _call(self, start: _Path, entry: int, caller: int | None, depth: int) -> _Path:
        """All paths through a function, joined at the address that it returns to."""
        if depth > _DEEPEST_CALL:
            raise Unbounded("it calls itself")
        if entry not in self._graphs:
            if _SOFT_FLOAT.match(self._code.image.function_at(entry) or ""):
                # Its rare cases would be charged to every operation, and double the figure.
                raise Unbounded("floating point is done in software")
            self._graphs[entry] = Graph(self._code, entry)
        graph, blind_turns = self._graphs[entry], Counter[int]()
        waiting, queue, end = {0: start}, [0], len(graph.order)

        def send(path: _Path, rank: int) -> None:
            if other := waiting.get(rank):
                other.known.join(path.known)
                other.time = self._waits.join(other.time, path.time)
            else:
                waiting[rank] = path
                heapq.heappush(queue, rank)

        while queue and (rank := heapq.heappop(queue)) != end:
            path, address = waiting.pop(rank), graph.order[rank]
            if address < 0:
                blind_turns[~address] += 1
                if blind_turns[~address] > _MOST_BLIND_TURNS:
                    name = self._code.image.function_at(~address)
                    raise Unbounded(f"the count of a loop in {name} depends on the data")
                send(path, graph.ranks[~address])
                continue
            block = graph.blocks[address]
            last = block.indices[-1]
            taken, passed = self._run(path, block)
            if block.loops and not (taken and passed) and len(block.successors) == 2:
                inside = min(len(_common(block, graph.blocks[to])) for to in block.successors)
                for loop in block.loops[inside:]:  # A counter has decided whether to leave these.
                    blind_turns[loop] = 0
            if passed and block.falls_to is not None:
                if self._code.instructions[last].jumps:
                    self._arrive(passed, block.falls_to)
                else:
                    self._waits.fetch(passed.time, block.falls_to)
                send(passed, graph.rank_of(block, block.falls_to))
            if taken and block.returns:
                send(self._jump(taken, last, caller), end)
            elif taken and block.callee is not None and block.falls_to is not None:
                inner = self._jump(taken, last, block.callee)
                back = self._call(inner, block.callee, block.falls_to, depth + 1)
                send(back, graph.rank_of(block, block.falls_to))
            elif taken:
                for to in block.jumps_to:
                    branch = taken if to == block.jumps_to[-1] else taken.copy()
                    send(self._jump(branch, last, to), graph.rank_of(block, to))
        if end not in waiting:
            raise Unbounded(f"{self._code.image.function_at(entry)} never returns")
        return waiting[end]

    def _run(self, path: _Path, block: Block) -> tuple[_Path | None, _Path | None]:
        """The path on which the last instruction jumps, and the one on which it does not."""
        self._work += len(block.indices)
        if self._work > MOST_INSTRUCTIONS:
            raise Unbounded(f"it has more than {MOST_INSTRUCTIONS:,} instructions to follow")
        instructions, prices, time = self._code.instructions, self._code.prices, path.time
        guarded = self._guarded(block)
        for index in block.indices:
            each = instructions[index]
            self._waits.fetch(time, each.address)
            self._waits.fetch(time, each.address + each.size - 1)
            time.now += prices[index].cycles
            if index < guarded.start:
                effect, test = self._meaning(index)
                self._apply(path, effect, test(path.known) if test else True)
        if not guarded:
            return None, path
        test = self._meaning(guarded[-1])[1]
        jumps = test(path.known) if test else True
        if jumps is False:
            return None, path
        passed = None if jumps else path.copy()
        for index in guarded:
            self._apply(path, self._meaning(index)[0], True)
        return path, passed

    def _guarded(self, block: Block) -> range:
        """The last jump, with those before it that run only if it does, as in an early return."""
        instructions, stop = self._code.instructions, block.indices.stop
        last, first = instructions[stop - 1], stop - 1
        if not last.jumps:
            return range(stop, stop)
        while first > block.indices.start and last.condition:
            before = instructions[first - 1]
            if before.condition != last.condition or thumb.sets_flags(before):
                break
            first -= 1
        return range(first, stop)

    def _apply(self, path: _Path, effect: Effect, runs: bool | None) -> None:
        known = path.known
        if runs:
            effect(known)
        elif runs is None:
            before, known.is_sure = known.registers.copy(), False
            effect(known)
            known.is_sure = True
            known.join_registers(before)
        if known.reads:
            for address in known.reads:
                self._waits.read(path.time, address, bool(runs))
            known.reads.clear()

    def _meaning(self, index: int) -> tuple[Effect, Test | None]:
        if index not in self._meanings:
            each, machine = self._code.instructions[index], self._machine
            try:
                test = machine.test(each) if each.is_conditional else None
                self._meanings[index] = machine.effect(each), test
            except (KeyError, ValueError):  # An operand of a kind that compilers do not emit.
                raise Unbounded(f"`{each.mnemonic} {each.operands}` is not understood") from None
        return self._meanings[index]

    def _jump(self, path: _Path, index: int, to: int | None) -> _Path:
        code = self._code
        if to != code.instructions[index].end:
            path.time.now += code.prices[index].taken
            path.time.now += 0 if to is None else code.prices[code.places[to]].landing
        if to is not None:
            self._arrive(path, to)
        return path

    def _arrive(self, path: _Path, address: int) -> None:
        """Like the meter, read at once the literals of all instructions up to the next jump."""
        if address not in self._literals:
            code, words = self._code, list[int]()
            for index in range(code.places[address], len(code.instructions)):
                each = code.instructions[index]
                if (literal := each.literal) is not None:
                    words += range(literal, literal + 4 * code.prices[index].words, 4)
                if each.jumps:
                    break
            self._literals[address] = words
        for word in self._literals[address]:
            self._waits.read(path.time, word)
        self._waits.fetch(path.time, address)


def _common(first: Block, second: Block) -> set[int]:
    return set(first.loops) & set(second.loops)
