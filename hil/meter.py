"""Count what each call of the library executes in Unicorn, a basic block at a time.

The hook is compiled, since a Python one would take most of the emulator's time.
"""

import ctypes
from typing import Any

import numpy as np
from numba import carray, cfunc, types
from unicorn import UC_HOOK_BLOCK, UcError
from unicorn.unicorn_py3.unicorn import uclib

from rtobs.base.floats import Floats
from rtobs.hil.board import Core
from rtobs.hil.cycles import costs, disassemble, taken_cost
from rtobs.hil.image import Image

MOST_CALLS = 65536
"""Between two readings. One request makes at most 255 rows of 255 calls."""

# The hook's memory is rows of eight numbers: its own variables, the call in progress, the price of
# a taken branch, then a row per halfword of code, then a row per finished call.
_WIDTH, _VARIABLES, _RUNNING, _TAKEN, _CODE = 8, 0, 1, 2, 3
_ORIGIN, _HALFWORDS, _INSIDE, _PREVIOUS_END, _CALLS = range(5)
# Columns 0 to 2 are instructions, fast cycles and slow cycles; for code, summed up to the address.
_ROLE, _ENTERED, _JUMPED = 3, 4, 5
_ENTRY, _CALLER = 1, 2


@cfunc(types.void(types.voidptr, types.uint64, types.uint32, types.voidptr), cache=True)  # type: ignore[untyped-decorator]
def _on_block(_engine: Any, address: int, size: int, memory: Any) -> None:
    own = carray(memory, _WIDTH, np.float64)
    halfwords, start = int(own[_HALFWORDS]), (np.int64(address) - np.int64(own[_ORIGIN])) // 2
    if start < 0 or start + size // 2 >= halfwords:
        return
    rows = carray(memory, (_CODE + halfwords + MOST_CALLS, _WIDTH), np.float64)
    first, after, previous = _CODE + start, _CODE + start + size // 2, int(own[_PREVIOUS_END])
    if own[_INSIDE]:
        returned = rows[first, _ROLE] == _CALLER
        if first != previous or returned:
            rows[previous, _JUMPED] += 1
            rows[_RUNNING, 1] += rows[_TAKEN, 1]
            rows[_RUNNING, 2] += rows[_TAKEN, 2]
        if returned:
            finished = _CODE + halfwords + int(own[_CALLS]) % MOST_CALLS
            for column in range(3):
                rows[finished, column] = rows[_RUNNING, column]
                rows[_RUNNING, column] = 0
            own[_CALLS] += 1
            own[_INSIDE] = 0
            return
    elif rows[first, _ROLE] != _ENTRY:
        return
    own[_INSIDE], own[_PREVIOUS_END] = 1, after
    rows[first, _ENTERED] += 1
    rows[after, _ENTERED] -= 1
    for column in range(3):
        rows[_RUNNING, column] += rows[after, column] - rows[first, column]


class Meter:
    """A call runs from a public function's first instruction to its return, inclusive."""

    def __init__(self, image: Image, core: Core, wait_states: int, entries: list[str]) -> None:
        self.instructions = disassemble(image, core)
        self._costs = costs(self.instructions, core, wait_states)
        halfwords = len(image.text) // 2 + 2
        self._rows = np.zeros((_CODE + halfwords + MOST_CALLS, _WIDTH))
        self._own, self._code = self._rows[_VARIABLES], self._rows[_CODE : _CODE + halfwords]
        self._own[_ORIGIN], self._own[_HALFWORDS] = image.text_start, halfwords
        self._rows[_TAKEN, 1:3] = taken_cost(core, wait_states)
        places = np.array([(each.address, each.end) for each in self.instructions])
        self._starts, self._ends = (places.T - image.text_start) // 2
        self._code[self._ends, 0], self._code[self._ends, 1:3] = 1, self._costs
        self._code[:, :3] = self._code[:, :3].cumsum(axis=0)
        for function in image.functions:
            start, end = ((at - image.text_start) // 2 for at in (function.start, function.end))
            if function.name in entries:
                self._code[start, _ROLE] = _ENTRY
            elif function.name.startswith(("rtobs_invoke", "rtobs_call_")):
                self._code[start:end, _ROLE] = _CALLER

    def attach(self, engine: Any) -> None:
        handle, pointer = ctypes.c_size_t(), ctypes.c_void_p
        hook, memory = pointer(_on_block.address), pointer(self._rows.ctypes.data)
        everywhere = ctypes.c_uint64(1), ctypes.c_uint64(0)
        arguments = ctypes.byref(handle), UC_HOOK_BLOCK, hook, memory, *everywhere
        if error := uclib.uc_hook_add(engine._uch, *arguments):
            raise UcError(error)

    def finished_calls(self) -> Floats:
        """A row of instructions, fast cycles and slow cycles for each since the last reading."""
        count, self._own[_CALLS] = int(self._own[_CALLS]), 0
        return self._rows[-MOST_CALLS:][:count, :3].copy()

    def forget_totals(self) -> None:
        self._code[:, [_ENTERED, _JUMPED]] = 0

    def totals(self) -> Floats:
        """The same three figures for each of `instructions`, summed over all calls so far."""
        runs = self._code[:, _ENTERED].cumsum()[self._starts, None]
        jumps = self._code[self._ends, _JUMPED, None]
        return np.hstack([runs, runs * self._costs + jumps * self._rows[_TAKEN, 1:3]])
