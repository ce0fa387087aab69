"""The guard on the inputs: the last usable value stands in for one that is not."""

from collections.abc import Callable, Iterable, Mapping

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, as_exprs, constant
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.model.model import Model

_BITS = 24  # Of a mask. A real holds so many exactly, as CasADi's must.
_FEW = 6  # Inputs that each raise the flag. For more, to test the mask once is quicker.
_ALWAYS = constant(True, BOOL)


class Inputs:
    def __init__(self, program: Program, model: Model, is_usable: Callable[[Expr], Expr]) -> None:
        self.program, self.model, self._is_usable = program, model, is_usable
        doc = "The last usable inputs."
        self.held = program.state("held_u", len(model.inputs), doc=doc, labels="u")
        self._bits: dict[Expr, tuple[Expr, int]] = {}
        sensed = {*model.sensed_inputs}
        self.are_shared = model.inputs_act_before and len(sensed) > _FEW
        """Whether `step` checks them only once, in `predict`."""
        self.are_shared &= sensed <= {*model.driving_inputs} and len(model.u) <= _BITS
        doc = "A bit for each input that was not usable."
        self._mask = program.state("unusable_u", int(self.are_shared), kind=INT, doc=doc)

    def reset(self) -> None:
        ranges = (entry.range or (0.0, 0.0) for entry in self.model.spec.inputs.values())
        self.held.write([min(max(0.0, low), high) for low, high in ranges])
        self._mask.write(0)

    def take(self, u: Array, used: list[int], needed: Mapping[int, Expr]) -> Exprs:
        """An input that has a condition in `needed` is missed only while that holds."""
        program, symbols, values = self.program, self.model.u, as_exprs([0.0] * len(u))
        self._bits, bad = {}, int(Status.BAD_INPUT)
        for first in range(0, len(used), _BITS):
            group = used[first : first + _BITS]
            bits = group if self.are_shared else range(len(group))
            unusable = program.local("unusable", kind=INT, initial=0)
            for bit, i in zip(bits, group, strict=True):
                value = program.local("input", initial=u[i]).named([self.model.inputs[i]])
                with program.when(~self._is_usable(u[i])):
                    if len(used) > _FEW:
                        program.note(f"Bit {bit} of the mask stands for {self.model.inputs[i]}.")
                    unusable.set(unusable.get() | 1 << bit)
                    if len(used) <= _FEW:
                        program.flag(ops.select(needed.get(i, _ALWAYS), bad, 0))
                    value.set(self.held[i])
                self.held[i] = values[i] = value.get()
            for bit, i in zip(bits, group, strict=True):
                self._bits[symbols[i]] = unusable.get(), 1 << bit
            self._mask.write(unusable.get())
        if len(used) > _FEW:
            is_bad = ~self.are_own(symbols[i] for i in used if i not in needed)
            for i in filter(needed.__contains__, used):
                is_bad |= needed[i] & ~self.are_own([symbols[i]])
            program.flag(ops.select(is_bad, bad, 0))
        return values

    def taken(self, used: list[int]) -> Exprs:
        """As the last `take` left them, in whichever function that was."""
        self._bits = {self.model.u[i]: (self._mask[0], 1 << i) for i in used}
        return as_exprs([value if i in used else 0.0 for i, value in enumerate(self.held.read())])

    def are_own(self, symbols: Iterable[Expr] | None = None) -> Expr:
        """Whether no held value stands in for any of these, or of all, in the present function."""
        masks, verdict = dict[Expr, int](), _ALWAYS
        named = set(self._bits if symbols is None else symbols)
        for symbol, (unusable, bit) in self._bits.items():
            masks[unusable] = masks.get(unusable, 0) | bit * (symbol in named)
        for unusable, mask in masks.items():
            verdict &= ops.equal(unusable & mask, 0) if mask else True
        return verdict
