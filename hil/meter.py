"""Count what each call of the library executes in Unicorn, and how long it waits for flash.

The hooks are compiled, since Python ones would take most of the emulator's time. `waits.py` holds
the same rules for flash over all paths at once, and must change with them.
"""

import ctypes
from typing import Any

import numpy as np
from numba import carray, njit, types
from unicorn import UC_HOOK_BLOCK, UcError
from unicorn.unicorn_py3.unicorn import uclib

from rtobs.base.floats import Floats
from rtobs.codegen.numba_cache import cached_cfunc
from rtobs.hil.cycles import PricedCode

MOST_CALLS = 65536
"""Between two readings. One request makes at most 255 rows of 255 calls."""

# The hooks share one block of memory: their own variables, then the tables that `_tables` names.
_ORIGIN, _HALFWORDS, _LINES, _LINE_SHIFT, _WAIT, _CONSTANTS, _COLD, _INSIDE, _LAST = range(9)
_CALLS, _ALL_CALLS, _COUNT, _FAST, _NOW, _LINE, _PREFETCHED = range(9, 16)
# Each table starts at a whole number of its own rows, since reshaping would be slow.
_VARIABLES, _WIDTH = 24, 12
# A row of `code` for each halfword.
_SIZE, _CYCLES, _TAKEN, _LANDING, _LITERAL, _WORDS, _JUMPS = range(7)
_ROLE, _CALLED, _RUNS, _SPENT = range(7, 11)
_ENTRY, _CALLER = 1, 2
# A cache is a ring of lines in their order of use, with a row for each line of flash. The last row
# closes the ring, and the one before holds the cache's size and its count of unused places.
_CODE_CACHE, _DATA_CACHE = 0, 1
_NEWER, _OLDER, _HELD = range(3)
_CAPACITY, _UNUSED = 0, 1
_LONGEST_SEQUENCE = 4


@njit(inline="always")  # type: ignore[untyped-decorator]
def _tables(memory: Any) -> Any:
    """The variables, the code, the caches, the finished calls, and the bytes of the constants."""
    own = carray(memory, _VARIABLES, np.int64)
    caches = _VARIABLES + own[_HALFWORDS] * _WIDTH
    calls = caches + 6 * (own[_LINES] + 2)
    constants = calls + 3 * MOST_CALLS
    return (
        own,
        carray(memory, (caches // _WIDTH, _WIDTH), np.int64)[_VARIABLES // _WIDTH :],
        carray(memory, (calls // 6, 2, 3), np.int64)[caches // 6 :],
        carray(memory, constants, np.int64)[calls:],
        8 * constants,
    )


@njit(inline="always")  # type: ignore[untyped-decorator]
def _hits(own: Any, caches: Any, which: int, line: int) -> Any:
    """Use a line. A warm cache is taken to hold whatever is first asked of it, until it is full."""
    sizes, ring = own[_LINES], own[_LINES] + 1
    if not caches[sizes, which, _CAPACITY]:
        return False
    hit = caches[line, which, _HELD] != 0
    if hit or not caches[sizes, which, _UNUSED]:
        leaving = line if hit else caches[ring, which, _NEWER]
        newer, older = caches[leaving, which, _NEWER], caches[leaving, which, _OLDER]
        caches[newer, which, _OLDER], caches[older, which, _NEWER] = older, newer
        caches[leaving, which, _HELD] = 0
    else:
        caches[sizes, which, _UNUSED] -= 1
        hit = not own[_COLD]
    newest = caches[ring, which, _OLDER]
    caches[line, which, _NEWER], caches[line, which, _OLDER] = ring, newest
    caches[newest, which, _NEWER] = caches[ring, which, _OLDER] = line
    caches[line, which, _HELD] = 1
    return hit


@njit  # type: ignore[untyped-decorator]
def _empty(own: Any, caches: Any) -> None:
    sizes, ring = own[_LINES], own[_LINES] + 1
    caches[:, :, _HELD] = 0
    for which in (_CODE_CACHE, _DATA_CACHE):
        caches[ring, which, _NEWER] = caches[ring, which, _OLDER] = ring
        caches[sizes, which, _UNUSED] = caches[sizes, which, _CAPACITY]


@njit(inline="always")  # type: ignore[untyped-decorator]
def _fetch(own: Any, caches: Any, line: int) -> None:
    """Entering a line of code starts the prefetch of the next."""
    if not _hits(own, caches, _CODE_CACHE, line):
        follows = line == own[_LINE] + 1
        own[_NOW] = max(own[_NOW], own[_PREFETCHED]) if follows else own[_NOW] + own[_WAIT]
    own[_LINE], own[_PREFETCHED] = line, own[_NOW] + own[_WAIT] + 1


@njit(inline="always")  # type: ignore[untyped-decorator]
def _read(own: Any, caches: Any, offset: int, size: int) -> None:
    """Word by word. A miss holds up the core and the prefetch alike."""
    for word in range(offset, offset + size, 4):
        if not _hits(own, caches, _DATA_CACHE, word >> own[_LINE_SHIFT]):
            own[_NOW] += own[_WAIT]
            own[_PREFETCHED] += own[_WAIT]


@njit(inline="always")  # type: ignore[untyped-decorator]
def _read_literals(own: Any, code: Any, caches: Any, at: int) -> None:
    """All up to the next jump: so their order among other reads is not Unicorn's to choose."""
    while code[at, _SIZE]:
        if code[at, _LITERAL]:
            before = own[_NOW]
            _read(own, caches, code[at, _LITERAL], 4 * code[at, _WORDS])
            code[at, _SPENT] += own[_NOW] - before
        if code[at, _JUMPS]:
            break
        at += code[at, _SIZE]


@cached_cfunc(types.void(types.voidptr, types.uint64, types.uint32, types.voidptr))
def _on_block(_engine: Any, address: int, size: int, memory: Any) -> None:
    own, code, caches, calls, _ = _tables(memory)
    at = (np.int64(address) - own[_ORIGIN]) >> 1
    end = at + (np.int64(size) >> 1)
    if at < 0 or end >= own[_HALFWORDS]:
        return
    is_new_run = not own[_INSIDE] or code[own[_LAST], _JUMPS] != 0
    if own[_INSIDE]:
        last, returned = own[_LAST], code[at, _ROLE] == _CALLER
        if returned or at != last + code[last, _SIZE]:
            added = code[last, _TAKEN] + (0 if returned else code[at, _LANDING])
            own[_FAST] += added
            own[_NOW] += added
            code[last, _SPENT] += added
        if returned:
            row = 3 * (own[_CALLS] % MOST_CALLS)
            calls[row], calls[row + 1], calls[row + 2] = own[_COUNT], own[_FAST], own[_NOW]
            own[_CALLS] += 1
            own[_INSIDE] = 0
            return
    elif code[at, _ROLE] == _ENTRY:
        # What ran before a new series of calls says nothing of the caches in its steady state.
        if own[_COLD] or own[_ALL_CALLS] >= code[at, _CALLED]:
            _empty(own, caches)
        own[_ALL_CALLS] += 1
        code[at, _CALLED] = own[_ALL_CALLS] + _LONGEST_SEQUENCE
        own[_COUNT] = own[_FAST] = own[_NOW] = 0
        own[_INSIDE], own[_LINE] = 1, -2
    else:
        return
    if is_new_run and own[_WAIT]:
        _read_literals(own, code, caches, at)
    while at < end:
        before, following = own[_NOW], at + max(code[at, _SIZE], 1)
        if own[_WAIT]:
            for byte in (2 * at, 2 * following - 1):
                if byte >> own[_LINE_SHIFT] != own[_LINE]:
                    _fetch(own, caches, byte >> own[_LINE_SHIFT])
        own[_COUNT] += 1
        own[_FAST] += code[at, _CYCLES]
        own[_NOW] += code[at, _CYCLES]
        code[at, _RUNS] += 1
        code[at, _SPENT] += own[_NOW] - before
        own[_LAST], at = at, following


@cached_cfunc(types.uint64(types.voidptr, types.uint64, types.uint32, types.voidptr))
def _on_constant(_engine: Any, offset: int, size: int, memory: Any) -> Any:
    own, code, caches, _, start = _tables(memory)
    at, count = np.int64(offset), np.int64(size)
    if own[_INSIDE]:
        before = own[_NOW]
        _read(own, caches, own[_CONSTANTS] + at, count)
        code[own[_LAST], _SPENT] += own[_NOW] - before
    content, value = carray(memory, start + at + count, np.uint8), np.uint64(0)
    for i in range(count):
        value |= np.uint64(content[start + at + i]) << np.uint64(8 * i)
    return value


class Meter:
    """A call runs from a public function's first instruction to its return, inclusive."""

    def __init__(self, priced: PricedCode, wait_states: int, entries: list[str]) -> None:
        image, flash = priced.image, priced.core.flash
        self.instructions, origin = priced.instructions, image.text_start
        self.constants = image.constant_pages
        """The addresses whose reads `attach` serves and times."""
        size = self.constants.stop - origin
        halfwords, lines = len(image.text) // 2 + 2, size // flash.line_bytes + 1
        content = image.flash.ljust(size, b"\xff")[self.constants.start - origin :]
        counts = [_VARIABLES, halfwords * _WIDTH, 6 * (lines + 2), 3 * MOST_CALLS]
        self._memory = np.r_[np.zeros(sum(counts), np.int64), np.frombuffer(content, np.int64)]
        self._own, code, caches, calls, _ = np.split(self._memory, np.cumsum(counts))
        self._code, self._calls = code.reshape(-1, _WIDTH), calls.reshape(-1, 3)
        shift, constants = flash.line_bytes.bit_length() - 1, self.constants.start - origin
        self._own[:_COLD] = origin, halfwords, lines, shift, wait_states, constants
        caches.reshape(-1, 2, 3)[lines, :, _CAPACITY] = flash.code_lines, flash.data_lines
        self._starts = np.array([(each.address - origin) // 2 for each in self.instructions])
        self._code[self._starts, :_JUMPS] = [
            (i.size // 2, p.cycles, p.taken, p.landing, (i.literal or origin) - origin, p.words)
            for i, p in zip(self.instructions, priced.prices, strict=True)
        ]
        self._code[self._starts, _JUMPS] = [each.jumps for each in self.instructions]
        for function in image.functions:
            start, end = ((at - origin) // 2 for at in (function.start, function.end))
            if function.name in entries:
                self._code[start, _ROLE] = _ENTRY
            elif function.name.startswith(("rtobs_invoke", "rtobs_call_")):
                self._code[start:end, _ROLE] = _CALLER

    def attach(self, engine: Any) -> None:
        handle, pointer, wide = ctypes.c_size_t(), ctypes.c_void_p, ctypes.c_uint64
        memory = pointer(self._memory.ctypes.data)
        hook = ctypes.byref(handle), UC_HOOK_BLOCK, pointer(_on_block.address), memory
        error = uclib.uc_hook_add(engine._uch, *hook, wide(1), wide(0))
        if self.constants and not error:
            # As a device, since Unicorn's hook on reads corrupts the state of an IT block.
            pages = self.constants.start, len(self.constants)
            reader = pointer(_on_constant.address), memory
            error = uclib.uc_mmio_map(engine._uch, *pages, *reader, None, None)
        if error:
            raise UcError(error)

    def keep_cold(self) -> None:
        """From now on each call starts with empty caches, as the bound assumes."""
        self._own[_COLD] = 1

    def finished_calls(self) -> Floats:
        """For each since the last reading: instructions, cycles without waits, and cycles."""
        count, self._own[_CALLS] = int(self._own[_CALLS]), 0
        return self._calls[:count].astype(float)

    def forget_totals(self) -> None:
        self._code[:, [_RUNS, _SPENT]] = 0

    def totals(self) -> Floats:
        """The runs and the cycles of each of `instructions`, over all calls so far."""
        return np.array(self._code[self._starts][:, [_RUNS, _SPENT]], float)
