"""The pass itself: follow a program's statements, and record the same work in integers.

Calls are inlined and loops unrolled, so every value has a scale of its own. Arguments and state
take theirs from `Program.scales`; where that has none, it is worked out from what is stored.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, REAL, Expr, constant
from rtobs.codegen.fixed.arithmetic import Fixed, Sum, aligned
from rtobs.codegen.fixed.effects import Effects
from rtobs.codegen.fixed.idioms import for_integers
from rtobs.codegen.fixed.kernels import Kernels
from rtobs.codegen.fixed.operations import Lowered, Operations, Plain, either, given, implied
from rtobs.codegen.fixed.scales import LARGEST, MISSING, TURN, Converter, Scale, power_above
from rtobs.codegen.fixed.whole import FALSE, TRUE, Whole, whole
from rtobs.codegen.graph import fold, ordered
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.names import identifier
from rtobs.codegen.precision import INTEGERS
from rtobs.codegen.program import Program
from rtobs.codegen.statements import (
    STATUS,
    Block,
    Call,
    Function,
    If,
    Load,
    Loop,
    Memory,
    Store,
    operands,
    rewritten,
    walk,
)

_MOST_ROUNDS = 5


@dataclass(frozen=True)
class Quantised:
    program: Program
    errors: Mapping[tuple[str, str], Floats]
    """By function and key of `scales`: the most by which an entry that it stores is off.

    That is against exact arithmetic that starts from the same state and takes the same branches,
    as long as nothing saturates. It includes the rounding of the function's inputs.
    """


def quantise(source: Program, saturation_flag: int, needs_errors: bool = True) -> Quantised:
    """The same functions over integers. A store that has to saturate sets the flag.

    Unless it `needs_errors`, a divisor may be so small that no bound on its error would hold.
    """
    found: dict[tuple[str, int], Scale] = {}
    for round_ in range(_MOST_ROUNDS + 1):
        before = dict(found)
        result = _Pass(source, saturation_flag, found, round_ < _MOST_ROUNDS, needs_errors).run()
        if found == before:
            break
    return result if needs_errors else replace(result, errors={})


@dataclass
class _Knowledge:
    """What holds at one point of a function."""

    values: dict[Expr, Lowered] = field(default_factory=dict)
    reals: dict[tuple[Memory, int], Sum] = field(default_factory=dict)
    """The entries of real locals."""
    facts: dict[Expr, Expr] = field(default_factory=dict)
    flagged: set[Expr] = field(default_factory=set)

    def nested(self, facts: Mapping[Expr, Expr]) -> "_Knowledge":
        return _Knowledge(
            dict(self.values), dict(self.reals), {**self.facts, **facts}, set(self.flagged)
        )


class _Pass:
    def __init__(
        self,
        source: Program,
        flag: int,
        found: dict[tuple[str, int], Scale],
        may_widen: bool,
        needs_errors: bool,
    ) -> None:
        self.source, self.found, self.may_widen = source, found, may_widen
        self.out = out = Program(source.name, INTEGERS, source.doc)
        out.labels, out.sizes, out.flags = source.labels, dict(source.sizes), source.flags
        out.names = source.names.copy()
        self.codes: dict[Expr, Expr] = {}  # The integer that a real has become, for its name.
        self.operations = Operations(Kernels(out, needs_errors))
        self.effects = Effects(out, flag)
        self.places: dict[Memory, Array] = {}
        self.passed: dict[Memory, tuple[Memory, int]] = {}
        self.errors: dict[tuple[str, str], Floats] = {}
        self.function = ""
        self.uses: Counter[Expr] = Counter()

    def run(self) -> Quantised:
        out = self.out
        for memory in sorted(self.source.memories, key=lambda memory: memory.type is not REAL):
            if not memory.in_state:
                continue
            kind = INT if memory.type is REAL else memory.type
            self.places[memory] = out.state(
                memory.name, *memory.shape, kind=kind, doc=memory.doc, labels=memory.labels
            )
            self._name_like(memory)
        public = [function for function in self.source.functions.values() if function.public]
        for function in public:
            sides = [
                {m.name: m.size for m in function.arguments if m.role == role}
                for role in ("input", "output")
            ]
            defaults = {
                m.name: Converter(self.source.scales[m.name]).integers(m.values)
                for m in function.arguments
                if m.values
            }
            trace = partial(self._record, function)
            details = {"doc": function.doc, "returns_status": function.returns_status}
            out.function(function.name, trace, sides[0], sides[1], defaults, **details)
        for memory in [*self.source.fields(), *(m for f in public for m in f.arguments)]:
            if memory.type is REAL:
                out.scales[memory.key] = [self._scale(memory, i) for i in range(memory.size)]
        return Quantised(out, self.errors)

    def _name_like(self, source: Memory) -> None:
        made = self.places[source].memory
        made.entries, made.stem, made.holds_flags = source.entries, source.stem, source.holds_flags

    def _record(self, function: Function, *arrays: Array) -> None:
        self.function = function.name
        self.places |= dict(zip(function.arguments, arrays, strict=True))
        for memory in function.arguments:
            self.passed.pop(memory, None)
            self._name_like(memory)
        self._inline(function, _Knowledge())

    def _inline(self, function: Function, scope: _Knowledge) -> None:
        done: dict[Expr, Expr] = {}
        body, outer = rewritten(function.body, for_integers, done), (self.uses, self.codes)
        self.codes = {}
        self.out.names.follow(done)
        self.out.names.follow(self.codes)
        roots = [node for statement in walk(body) for node in operands(statement)]
        self.uses = Counter([*roots, *(arg for node in ordered(roots) for arg in node.args)])
        for memory in function.locals:
            if memory.type is not REAL and memory.name != STATUS:
                name = memory.name.rpartition("_")[0]
                self.places[memory] = self.out.local(name, *memory.shape, kind=memory.type)
                self._name_like(memory)
        # It sees nothing of its caller's values, so that its bits are the same wherever it runs.
        self._block(body, _Knowledge(reals=scope.reals))
        self.uses, self.codes = outer

    def _block(self, block: Block, scope: _Knowledge) -> None:
        for statement in block:
            if not isinstance(statement, Load | Store):
                self.effects.finish()
            if isinstance(statement, Store | Call) and statement.notes:
                self.out.notes = statement.notes
            match statement:
                case Load():
                    index = self._code(statement.index, scope)
                    scope.values[statement.node] = self._load(statement.memory, index, scope)
                case Store():
                    index, value = self._code(statement.index, scope), statement.value
                    self._store(statement.memory, index, self._value(value, scope), scope)
                case If():
                    self._branch(statement, scope)
                case Loop():
                    for k in range(statement.count)[:: -1 if statement.reverse else 1]:
                        values = scope.values | {statement.counter: Plain(constant(k, INT))}
                        self._block(statement.body, replace(scope, values=values))
                case Call():
                    pairs = zip(statement.function.arguments, statement.arguments, strict=True)
                    for formal, (memory, offset) in pairs:
                        self.passed[formal] = self._entry(memory, self._code(offset, scope))
                    self._inline(statement.function, scope)
        self.effects.finish()

    def _value(self, root: Expr, scope: _Knowledge) -> Lowered:
        def lower(node: Expr, *args: Lowered) -> Lowered:
            value = self.operations.lower(node, *args)
            is_shared = self.uses[node] > 1 and not _has_turns(node)
            if isinstance(value, Sum) and len(value.terms) > 1 and is_shared:
                value = Sum.of(value.fixed, value.missing)
            if isinstance(value, Sum) and len(value.terms) == 1:
                (term,) = value.terms
                if not any(isinstance(arg, Sum) and term in arg.terms for arg in args):
                    code = term.whole.code  # An angle is mostly used as the word under its cast.
                    self.codes[node] = code = code.args[0] if code.op == "cast" else code
                    if node.op in (*KERNELS, "sqrt"):
                        self.out.named(f"{node.op}_value", code)
            return value

        return fold([root], scope.values, lower)[0]

    def _code(self, root: Expr, scope: _Knowledge) -> Expr:
        value = self._value(root, scope)
        assert isinstance(value, Plain)
        return value.code

    def _branch(self, branch: If, scope: _Knowledge) -> None:
        out, condition = self.out, given(self._code(branch.condition, scope), scope.facts)
        if condition.is_constant:
            self._block(branch.body if condition.data else branch.otherwise, scope)
            return
        # Test for a missing value first. Each side is then far simpler than the whole.
        facts = implied(condition, True) | implied(condition, False)
        markers = [c for c in facts if c.op == "eq" and c.args[1].equals(MISSING)]
        if markers and condition not in (markers[0], ~markers[0]):
            condition, branch = markers[0], If(branch.condition, [branch], [branch])
        yes, no = (scope.nested(implied(condition, truth)) for truth in (True, False))
        with out.when(condition) as made:
            self._block(branch.body, yes)
        with out.otherwise():
            self._block(branch.otherwise, no)

        def merged(name: str, if_true: Expr, if_false: Expr) -> Expr:
            local = out.local(name, kind=INT)
            made.body.append(Store(local.memory, local.offset, if_true))
            made.otherwise.append(Store(local.memory, local.offset, if_false))
            return local.get()

        for key in [key for key in yes.reals if key in no.reals]:
            a, b, name = yes.reals[key], no.reals[key], key[0].name.rpartition("_")[0]
            name = identifier(f"{name}_{key[0].entries.get(key[1], '')}")
            if a is b:
                scope.reals[key] = a
                continue
            lost = given(a.missing, yes.facts), given(b.missing, no.facts)
            missing = FALSE
            if lost != (FALSE, FALSE):
                missing = merged("missing", *(ops.select(each, 1, 0) for each in lost)) > 0
            x, y = aligned(a, b)
            ends = min(x.whole.low, y.whole.low), max(x.whole.high, y.whole.high)
            chosen = Whole(merged(name, x.whole.code, y.whole.code), *ends)
            scope.reals[key] = Sum.of(either(x, y, chosen), missing)

    def _entry(self, memory: Memory, index: Expr) -> tuple[Memory, int]:
        if not index.is_constant:
            raise NotImplementedError("Fixed point needs constant indices into arrays of reals.")
        memory, start = self.passed.get(memory, (memory, 0))
        return memory, start + index.data

    def _place(self, memory: Memory, index: Expr | int) -> Array:
        return self.places[memory].part(index)

    def _scale(self, memory: Memory, i: int) -> Scale:
        if memory.key in self.source.scales:
            return self.source.scales[memory.key][i]
        return self.found.get((memory.key, i), Scale(1.0, 0.0, 0, 0))

    def _load(self, memory: Memory, index: Expr, scope: _Knowledge) -> Lowered:
        if memory.name == STATUS and memory.role == "local":
            return Plain(constant(0, INT))  # Flags are only ever added.
        if memory.role == "constant" and memory.values:
            number = memory.values[self._entry(memory, index)[1]]
            return self.operations.lower(constant(number, memory.type))
        if memory.type is not REAL:
            return Plain(self._place(memory, index).get())
        memory, i = self._entry(memory, index)
        if memory.role == "local":
            return scope.reals.get((memory, i), Sum())
        self.effects.before_load(self._place(memory, i))
        scale, raw = self._scale(memory, i), self._place(memory, i).get()
        missing = ops.equal(raw, MISSING) if scale.may_be_missing else FALSE
        if memory.role == "input":  # The caller may pass any integer.
            low, high = scale.read_within
            value = Whole(raw).at_least(low).at_most(high)
        else:
            code = raw if scale.wraps else ops.select(missing, scale.low, raw)
            value = Whole(code, scale.low, scale.high)
        term = Fixed(value, scale.unit, scale.error, scale.grain, scale.wraps, rounds=scale.rounds)
        return Sum({term: 1.0}, scale.offset, missing)

    def _store(self, memory: Memory, index: Expr, value: Lowered, scope: _Knowledge) -> None:
        if isinstance(value, Plain):
            if memory.name == STATUS and memory.role == "local":
                self.effects.flag(given(value.code, scope.facts), scope.flagged)
            else:
                self._place(memory, index).set(value.code)
            return
        memory, i = self._entry(memory, index)
        if memory.role == "local":
            scope.reals[memory, i] = value
            return
        missing = given(value.missing, scope.facts)
        if self.may_widen and memory.key not in self.source.scales:
            self._widen((memory.key, i), value, missing)
        scale = self._scale(memory, i)
        error = self.effects.store(self._place(memory, i), value, scale, missing)
        errors = self.errors.setdefault((self.function, memory.key), np.zeros(memory.size))
        errors[i] = max(errors[i], error)

    def _widen(self, key: tuple[str, int], value: Sum, missing: Expr) -> None:
        """Make an entry's scale hold this value too."""
        old, x = self.found.get(key), value.fixed
        is_empty = old is None or old.low > old.high
        may_be_missing = missing is not FALSE or bool(old and old.may_be_missing)
        if missing is TRUE:
            self.found[key] = replace(old or Scale(1.0, 0.0, 1, 0), may_be_missing=True)
            return
        if not value.size:  # Zero fits any unit, and so must suggest none.
            old = old if old and not is_empty else Scale(1.0, 0.0, 0, 0)
            ends = min(old.low, 0), max(old.high, 0)
            self.found[key] = replace(old, low=ends[0], high=ends[1], may_be_missing=may_be_missing)
            return
        low, high, grain, error = x.low, x.high, x.grain, x.error
        if old and not is_empty:
            if old.wraps:
                low, high = min(low, MISSING * old.unit), max(high, -MISSING * old.unit)
            else:
                low, high = min(low, old.low * old.unit), max(high, old.high * old.unit)
            grain = min(filter(None, [grain, old.grain]), default=0.0)
        turn = x.unit * TURN if x.wraps else old.unit * TURN if old and old.wraps else 0.0
        if max(-low, high) == turn / 2 > 0:
            scale = Scale.turning(turn, grain)
        else:
            scale = Scale.between(low, high, grain)
            # Only a wider range may make it coarser, or two stores could each keep their own.
            coarsest = min(x.unit, old.unit) if old and old.low < old.high else x.unit
            if scale.unit < coarsest and max(-low, high) <= LARGEST * coarsest:  # It saves a shift.
                unit = 2.0 ** math.floor(math.log2(coarsest))
                ends = math.floor(low / unit), math.ceil(high / unit)
                scale = Scale(unit, grain, *ends) if max(map(abs, ends)) < 2**30 else scale
            error = max(error, self._error_in(value, scale))
            # Room for the rounding of the store itself, or it would need a test.
            made = value.in_unit(scale.unit).whole if value.fits(scale.unit) else whole(scale.low)
            scale = replace(scale, low=min(scale.low, made.low), high=max(scale.high, made.high))
        error = max(error, old.error if old else 0.0)
        self.found[key] = replace(scale, may_be_missing=may_be_missing, error=error)

    def _error_in(self, value: Sum, scale: Scale) -> float:
        fits = value.fits(scale.unit)
        unit = scale.unit * (1 if fits else power_above(value.finest / scale.unit))
        return value.in_unit(unit).error + (0.0 if fits else unit)


def _has_turns(node: Expr) -> bool:
    """A count of turns must stay in its terms, to cancel those of the angle that it wraps."""
    scaled = node.args[-1] if node.op in ("mul", "neg") else node
    return scaled.op == "nearest"
