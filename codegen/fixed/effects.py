"""Stores that saturate, and flags, in the forms that a core with few registers does quickest."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr
from rtobs.codegen.fixed.arithmetic import Sum
from rtobs.codegen.fixed.scales import MISSING, TURN, Scale, power_above
from rtobs.codegen.fixed.whole import FALSE, Whole, choose, wrapped
from rtobs.codegen.program import Program


@dataclass(frozen=True)
class _Unchecked:
    """A value that has been stored, and may yet have to saturate."""

    place: Array
    value: Whole
    low: int
    high: int
    shift: int

    @property
    def outside(self) -> Expr:
        return self.value.below(self.low) | ~self.value.below(self.high + 1)

    @property
    def excess(self) -> Expr | None:
        """For limits that are a power of two apart: a word that is 0 just if it is within them."""
        bits = (self.high - self.low).bit_length()
        is_power = self.high - self.low + 1 == 2**bits
        return (self.value.word + -self.low % TURN) >> bits if is_power else None


class Effects:
    """Both wait until they must be done, so that one test can stand for several."""

    def __init__(self, program: Program, saturation_flag: int) -> None:
        self.program, self.saturation_flag = program, saturation_flag
        self._unchecked: list[_Unchecked] = []
        self._conditions: dict[int, list[Expr]] = {}

    def store(self, place: Array, value: Sum, scale: Scale, missing: Expr) -> float:
        """Return the error of what is stored, unless it saturates."""
        self.before_load(place)
        if missing is not FALSE:
            self._saturate()  # Its marker must not be taken for a value that is too low.
        value = value - Sum({}, scale.offset) if scale.offset else value
        missing = missing if scale.may_be_missing else FALSE
        if scale.wraps:
            angle = value.in_turns(scale.unit * TURN)
            code = angle.whole.code
            place.set(code if missing is FALSE else ops.select(missing, MISSING, code | 1))
            return angle.error
        if not value.terms:
            number = round(min(max(value.offset / scale.unit, scale.low), scale.high))
            place.set(ops.select(missing, MISSING, number))
            return scale.unit / 2
        fits = value.fits(scale.unit)
        shift = 0 if fits else round(math.log2(power_above(value.finest / scale.unit)))
        total = value.in_unit(scale.unit * 2**shift, is_kept=place.memory.in_state)
        low, high = -(-scale.low >> shift), scale.high >> shift
        entry = _Unchecked(place, choose(missing, low, total.whole), low, high, shift)
        # This may wrap, but is then replaced before anything reads it.
        stored = wrapped(total.whole.word << min(shift, 31)) if shift else total.whole
        place.set(ops.select(missing, MISSING, stored.code))
        self._unchecked += [entry] * (entry.outside is not FALSE)
        if missing is not FALSE:
            self._saturate()
        return total.error

    def flag(self, mask: Expr, done: set[Expr]) -> None:
        """`done` has the parts that were flagged on every path to here."""
        if mask in done or mask.equals(0):
            return
        done.add(mask)
        if mask.op == "or":
            for part in mask.args:
                self.flag(part, done)
        elif mask.op == "select" and mask.args[1].is_constant and mask.args[2].equals(0):
            self._conditions.setdefault(mask.args[1].data, []).append(mask.args[0])
        else:
            self.program.flag(mask)

    def before_load(self, place: Array) -> None:
        waiting = ((entry.place.memory, entry.place.offset) for entry in self._unchecked)
        if (place.memory, place.offset) in waiting:
            self._saturate()

    def finish(self) -> None:
        self._saturate()
        notes = self.program.notes
        if self._conditions:
            self.program.note("Raise the flags that the work so far calls for.")
        for mask, conditions in self._conditions.items():
            with ExitStack() as chain:
                for condition in conditions:
                    with self.program.when(condition):
                        self.program.flag(mask)
                    chain.enter_context(self.program.otherwise())
        self._conditions, self.program.notes = {}, notes

    def _reloaded(self, entry: _Unchecked) -> _Unchecked:
        """So that no register holds it for the rare path's sake."""
        self.program.forget(entry.place)
        return entry if entry.shift else replace(entry, value=Whole(entry.place.get()))

    def _saturate(self) -> None:
        entries, self._unchecked = self._unchecked, []
        excesses = [entry.excess for entry in entries if entry.excess is not None]
        notes = self.program.notes
        if entries:
            self.program.note("Saturate any value just stored that has left its scale.")
        with ExitStack() as rare:
            if are_grouped := len(excesses) == len(entries) > 1:
                rare.enter_context(self.program.when(~ops.equal(reduce(or_, excesses), 0)))
                self.program.flag(self.saturation_flag)
                entries = [self._reloaded(entry) for entry in entries]
            for entry in entries:
                with self.program.when(entry.outside):
                    self.program.flag(0 if are_grouped else self.saturation_flag)
                    is_low = entry.value.below(0 if entry.low <= 0 <= entry.high else entry.low)
                    entry.place.set((choose(is_low, entry.low, entry.high) >> -entry.shift).code)
        self.program.notes = notes
