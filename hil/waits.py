"""The meter's rules for flash, over many paths at once: a time that none of them exceeds.

Paths are followed in one common order, of which each real path is a part. So a line that a path
has used is still in its cache if, since then, fewer lines than the cache holds were used by all
paths together. Every rule only adds or takes a maximum, so a miss never makes a path faster.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from rtobs.hil.board import Flash

Held = dict[int, int]
"""For each line that a path has used, the count of all uses at that moment."""


class _Cache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._recent = capacity, OrderedDict[int, int]()
        self._misses = Counter[int]()
        self._uses = self._horizon = 0

    def hits(self, held: Held, line: int | None, is_sure: bool = True) -> bool:
        """Use a line, or with None one that could be any."""
        self._uses += 1
        line = -self._uses if line is None else line
        hit = held.get(line, 0) > self._horizon
        if line >= 0:
            self._misses[line] += not hit and line in self._recent
            if is_sure and self._capacity:
                held[line] = self._uses
        self._recent[line] = self._uses
        self._recent.move_to_end(line)
        if len(self._recent) > self._capacity:
            self._horizon = self._recent.popitem(last=False)[1]
        return hit

    def join(self, first: Held, second: Held) -> tuple[Held, list[int]]:
        """What both paths hold, and how many misses each pays now so as to hold it.

        Paying ahead for a line that keeps missing, though nothing has pushed it out, spares a
        branch in a loop a miss on each turn.
        """
        both, owed, horizon = {}, [0, 0], self._horizon
        for line in first.keys() | second.keys():
            a, b = first.get(line, 0), second.get(line, 0)
            if a > horizon and b > horizon:
                both[line] = a if a < b else b
            elif (a > horizon or b > horizon) and self._misses[line]:
                both[line] = max(a, b)
                owed[a > b] += 1
        return both, owed


@dataclass
class Elapsed:
    now: int = 0
    prefetched: int = 0
    line: int = -2
    code: Held = field(default_factory=dict)
    data: Held = field(default_factory=dict)

    def copy(self) -> "Elapsed":
        return Elapsed(self.now, self.prefetched, self.line, self.code.copy(), self.data.copy())


class Waits:
    def __init__(self, flash: Flash, wait_states: int) -> None:
        self._wait, self._line_bytes = wait_states, flash.line_bytes
        self._code, self._data = _Cache(flash.code_lines), _Cache(flash.data_lines)

    def fetch(self, path: Elapsed, address: int) -> None:
        line = address // self._line_bytes
        if line != path.line and self._wait:
            if not self._code.hits(path.code, line):
                follows = line == path.line + 1
                path.now = max(path.now, path.prefetched) if follows else path.now + self._wait
            path.line, path.prefetched = line, path.now + self._wait + 1

    def read(self, path: Elapsed, address: int, is_sure: bool = True) -> None:
        """A word, at a negative address if that is not known."""
        line = None if address < 0 else address // self._line_bytes
        if self._wait and not self._data.hits(path.data, line, is_sure):
            path.now += self._wait
            path.prefetched += self._wait

    def join(self, first: Elapsed, second: Elapsed) -> Elapsed:
        code, code_owed = self._code.join(first.code, second.code)
        data, data_owed = self._data.join(first.data, second.data)
        a, b = ((code_owed[i] + data_owed[i]) * self._wait + code_owed[i] for i in range(2))
        prefetched = max(first.prefetched + a, second.prefetched + b)
        return Elapsed(max(first.now + a, second.now + b), prefetched, first.line, code, data)
