"""What all estimators share: the four C functions, their names, and the guards around them."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array, Index
from rtobs.codegen.expr import BOOL, INT, Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Label, Program
from rtobs.frame import ranges
from rtobs.frame.first_samples import FirstSamples
from rtobs.frame.formula_start import FormulaStart, default_start
from rtobs.frame.inputs import Inputs
from rtobs.frame.memory_store import MemoryStore
from rtobs.frame.naming import name_after
from rtobs.frame.needs import occasional_inputs
from rtobs.frame.parameters import SettableProgram
from rtobs.frame.screen import Screen
from rtobs.frame.status import MEANINGS, Status
from rtobs.frame.stopwatch import Stopwatch
from rtobs.frame.turns import Turns
from rtobs.frame.usage import usage
from rtobs.model.model import Model


class Steps(Protocol):
    """An estimator's own work. Each method records into the frame's program, perhaps repeatedly."""

    def init(self, x0: Exprs) -> None:
        """Write every field of the estimator's state."""

    def place(self, state: int, value: Expr) -> None:
        """Move one state to where its first sample puts it. `correct` follows, with that sample."""

    def correct(self, u: Exprs, y: Array) -> Exprs:
        """Use this step's samples, write `frame.innovation`, and return the estimate."""

    def predict(self, u: Exprs) -> Iterable[Expr]:
        """Move on one step. Return the values whose overflow calls for a restart."""

    def restart(self, afresh: Callable[[], None]) -> None:
        """Recover from an overflow. `afresh` is `init` from the spec's initial state."""
        afresh()


def absurd_size(model: Model) -> float:
    """No usable value is this large. Its square, or its product with a sensible gain, fits."""
    return 1e18 if model.precision.bits == 32 else 1e150


class Frame:
    def __init__(self, model: Model, title: str, trainable: bool = False) -> None:
        """A `trainable` frame is float64, and can be differentiated."""
        self.model, spec = model, model.spec
        precision = FLOAT64 if trainable else model.precision
        self.program = program = (
            SettableProgram(model, precision)
            if model.is_adjustable
            else Program(model.name, precision, flat=trainable)
        )
        program.doc = usage(program.name, title, model)
        logged = {name: spec.sensors[name] for name in model.sensors}
        for key, table in (("x", spec.states), ("u", spec.inputs), ("y", logged)):
            program.labels[key] = [Label(name, entry.unit) for name, entry in table.items()]
        if model.outputs:
            program.labels["out"] = [*map(Label, model.outputs)]
        if model.state_space.rotations:
            program.labels["std"] = [Label(name, model.error_unit(name)) for name in model.errors]
        program.flags = {int(flag): Label(str(flag.name), text) for flag, text in MEANINGS.items()}
        program.held_flag = int(Status.BEYOND_TRAINING)
        self.absurd = absurd_size(model)
        program.names.numbers[constant(self.absurd)] = "absurd", "No usable value is this large."
        name_after(model, program)
        doc = "The last sample less its prediction; 0 if it was missing."
        labels = None if model.formulas.values else "y"
        self.innovation = program.state("innovation", len(spec.sensors), doc=doc, labels=labels)
        self.innovation.named(spec.sensors)
        self.inputs = Inputs(program, model, self.is_usable)
        self._clocks: list[Array] = []
        self.beginnings: list[Callable[[], None]] = []
        """Further work of `init`, on what a restart need not spend time on."""
        # `predict` sees any other input as 0, so an estimator that reads more must add them.
        self.driving_inputs = set(model.driving_inputs)
        self.parameters: Callable[[], Exprs] = lambda: model.noise.levels().parameters
        """The values of `model.p`."""
        self.screen = Screen(program, model, self.ticks)
        self.first_samples = FirstSamples(program, model, self.is_usable)
        self.flags_ranges = False
        """For an estimator with no certificate, which would watch the ranges itself."""
        self._memories = MemoryStore(program, model)
        self.turns = Turns(program, model)
        timed = model.formulas.values.keys() - self.turns.sensors
        periods = sorted({model.sensor_every[j] for j in timed} - {1})
        self._stopwatch = Stopwatch(program, model, periods) if spec.varying_dt else None
        counted = [] if self._stopwatch else periods
        self._phases = {n: self.clock(f"phase_{n}", f"The step, modulo {n}.") for n in counted}

    def pace(self) -> Value:
        """The length over `dt` of the step that `predict` is making, or else has made."""
        return self._stopwatch.pace.get() if self._stopwatch else 1.0

    def ticks(self) -> Index:
        """In `correct`, how many times `dt` has passed since the last one."""
        return self._stopwatch.ticks.get() if self._stopwatch else 1

    def is_due(self, period: int) -> Expr:
        """Whether this step is one of a sensor that has a `value` and this period."""
        if self._stopwatch and period > 1:
            return self._stopwatch.is_due(period)
        return ops.equal(self._phases[period].get(), 0) if period > 1 else constant(True, BOOL)

    def clock(self, name: str, doc: str) -> Array:
        """An integer that `init` zeroes and a restart leaves alone, since time goes on."""
        self._clocks.append(self.program.state(name, kind=INT, doc=doc))
        return self._clocks[-1]

    def held(self) -> Exprs:
        """The inputs and memories that the last call worked with."""
        return self._for_steps(self.inputs.held.read())

    def is_usable(self, value: Expr) -> Expr:
        """False for NaN, infinity and absurd sizes."""
        return abs(value) < self.absurd

    def flag_unless_missing(self, sample: Expr) -> None:
        """For a sample that could not be used: NaN is only missing, but anything else is bad."""
        self.program.flag(ops.select(ops.is_nan(sample), 0, int(Status.BAD_SAMPLE)))

    def assemble(self, steps: Steps) -> Program:
        """Record init, correct, predict and step."""
        program, model = self.program, self.model
        u, y, x = {"u": len(model.inputs)}, {"y": len(model.sensors)}, {"x": len(model.states)}

        before, stopwatch = model.inputs_act_before, self._stopwatch
        begun = self.clock("begun", "1 once the first row is past.") if before else None
        starter = FormulaStart(program, model, self.is_usable) if model.formulas.starts else None

        def init(x0: Array) -> None:
            program.note("Start from x0, with the spec's value for each entry that is not usable.")
            x0.named(model.states)
            given = zip(x0.read(), model.initial, strict=True)
            start = as_exprs([ops.select(self.is_usable(a), a, float(b)) for a, b in given])
            self.first_samples.arm(x0.read())
            self.screen.reset()
            steps.init(model.state_space.normalised(start))
            if starter:
                starter.arm(x0.read(), start)
            program.note("Clear the rest of the state.")
            self._memories.reset()
            if stopwatch:
                stopwatch.reset()
            for field in (self.innovation, *self._clocks):
                field.write(0)
            for reset in (self.inputs.reset, self.turns.reset, *self.beginnings):
                reset()

        def first_row(u: Array) -> None:
            self._remember(self._inputs(u, model.sensed_inputs))

        def correct(u: Array, y: Array, x: Array) -> None:
            if begun is not None:
                with program.when(ops.equal(begun.get(), 0), usually=False):
                    if model.memories:
                        program.call(remembering, u)
                    begun.set(1)
            inputs = self._inputs(u, model.sensed_inputs, occasional_inputs(model, y))
            self._flag_other_inputs(u)
            if self.inputs.are_shared:
                program.call(after_checks, y, x)
            else:
                checked(inputs, y, x)

        def checked_before(y: Array, x: Array) -> None:
            inputs = self.inputs.taken(model.sensed_inputs)
            program.names.stand_for(inputs, model.u)
            checked(inputs, y, x)

        def checked(inputs: Exprs, y: Array, x: Array) -> None:
            if stopwatch:
                stopwatch.tell()
            if begun is None:
                self._memories.refresh(inputs, self.parameters(), self.pace())
            if not starter:
                use(inputs, y, x)
                return
            present = model.bind(u=self._with_memories(inputs), p=self.parameters())
            present |= dict(zip(model.formulas.samples, y.read(), strict=True))
            for _ in starter.attempted(present, self.inputs, steps.init):
                if self.turns.are_all:  # The start takes the turn, so no step pays for both.
                    with self.turns.skipped():
                        use(inputs, y, x)
            with program.otherwise() if self.turns.are_all else nullcontext():
                use(inputs, y, x)

        def use(inputs: Exprs, y: Array, x: Array) -> None:
            samples = self._received(steps, inputs, y)
            estimate = steps.correct(self._for_steps(inputs), samples)
            program.note("Gather the flags, and write the estimate.")
            if self.flags_ranges:
                ranges.flag_states(program, model, estimate)
            self.screen.flag_all()
            if starter:
                starter.follow(estimate)
                program.note("Write the estimate.")
            x.write(model.state_space.canonical(estimate))

        def predict(u: Array, seconds: Array | None = None) -> None:
            inputs = self._inputs(u, sorted(self.driving_inputs))
            # Memories take the time that led up to their inputs' row.
            if not before:
                self._remember(inputs)
            if stopwatch and seconds is not None:
                stopwatch.advance(seconds[0])
            if before:
                self._remember(inputs)
            for period, phase in self._phases.items():
                tick(phase, period)
            self.turns.pass_on()
            if begun is not None:
                begun.set(1)
            watched = list(steps.predict(self._for_steps(inputs)))
            program.note("If the estimate has overflowed, start again.")
            with program.when(~self.is_usable(ops.staggered_total(watched))):
                program.flag(int(Status.RESET))
                steps.restart(lambda: program.call(restart))
                if starter:
                    starter.arm(as_exprs(default_start(model)), as_exprs(model.initial))
                    if before and self.turns.are_all:  # No step pays for both.
                        starter.postpone()
                self.turns.end_round()

        def step(u: Array, y: Array, x: Array) -> None:
            if begun is None:
                program.call(correcting, u, y, x)
                program.call(predicting, u)
                return
            with program.when(begun.get() > 0, usually=True):
                program.call(predicting, u)
                if self.inputs.are_shared:
                    self._flag_other_inputs(u)
                    program.call(after_checks, y, x)
            with program.otherwise() if self.inputs.are_shared else nullcontext():
                program.call(correcting, u, y, x)

        def afresh() -> None:
            self.first_samples.arm(as_exprs(default_start(model)))
            steps.init(as_exprs(model.initial))

        if before and model.memories:
            doc = "Start the memories, on a row that no predict has led up to."
            remembering = program.function(
                "first_row", first_row, u, doc=doc, public=False, returns_status=False
            )
        doc = "Start again from the spec's initial state."
        restart = program.function("restart", afresh, doc=doc, public=False, returns_status=False)
        doc = "Start from x0, or from the spec's start where x0 is NULL or an entry is NaN."
        # C has no constant for NaN, and an absurd value means the same.
        defaults = {"x0": np.nan_to_num(default_start(model), nan=2 * self.absurd)}
        program.function(
            "init", init, {"x0": x["x"]}, None, defaults, doc=doc, returns_status=False
        )
        doc = (
            "Use this step's samples y, in which NaN is a missing one, and write the estimate to x."
        )
        if self.inputs.are_shared:
            told = "The rest of correct, once the inputs are checked."
            after_checks = program.function(
                "use_samples", checked_before, y, x, doc=told, public=False
            )
        correcting = program.function("correct", correct, u | y, x, doc=doc)
        doc = "Move on one step, during which the inputs u act."
        moving = _with_advance(program, model, predict) if stopwatch else predict
        predicting = program.function("predict", moving, u, doc=doc)
        doc = (
            "Predict, except on the first row; then correct."
            if before
            else "Correct, then predict."
        )
        program.function("step", step, u | y, x, doc=doc)
        if model.outputs:
            doc = "The spec's outputs, for this step's inputs u and its estimate x."
            out = {"out": len(model.outputs)}
            program.function("outputs", self._outputs, u | x, out, doc=doc, returns_status=False)
        if isinstance(program, SettableProgram):
            program.close()
        return program

    def _received(self, steps: Steps, inputs: Exprs, y: Array) -> Array:
        """The samples to use. States that were waiting for them have taken them."""
        samples = self.screen.passed(y)
        self.first_samples.take(self._for_steps(inputs), samples, self.parameters(), steps.place)
        return samples

    def _checked_inputs(self) -> set[int]:
        """Those that `correct` or `predict` checks, and holds a value for."""
        return {*self.model.sensed_inputs, *self.driving_inputs}

    def _outputs(self, u: Array, x: Array, out: Array) -> None:
        """An unusable input gives NaN, unless the estimator holds a value for it."""
        model, held = self.model, self._checked_inputs()
        inputs = [
            ops.select(self.is_usable(u[i]), u[i], self.inputs.held[i] if i in held else math.nan)
            for i in range(len(u))
        ]
        self.program.names.stand_for([*x.read(), *inputs], [*model.x, *model.u])
        present = model.bind(x.read(), self._with_memories(as_exprs(inputs)), self.parameters())
        out.write(substitute(as_exprs([*model.formulas.outputs.values()]), present))

    def _flag_other_inputs(self, u: Array) -> None:
        """In fixed point, `outputs` may hold an input to its range, and has no status to say so."""
        model, held = self.model, self._checked_inputs()
        named = symbols_in(model.formulas.outputs.values())
        others = [i for i, node in enumerate(model.u) if node in named and i not in held]
        if others and self.program.precision.is_fixed:
            self.program.note("Check the ranges of the inputs that only the outputs read.")
            ranges.flag_inputs(self.program, model, u.read(), others)

    def _remember(self, inputs: Exprs) -> None:
        self._memories.refresh(inputs, self.parameters(), self.pace())
        self._memories.keep(self.inputs)

    def _for_steps(self, inputs: Exprs) -> Exprs:
        """Only a kind that takes memories can have a model that needs them after its inputs."""
        return self._with_memories(inputs) if self.model.estimate_remembers else inputs

    def _with_memories(self, inputs: Exprs) -> Exprs:
        self.program.names.stand_for(self._memories.latest.read(), self.model.memories)
        return as_exprs([*inputs, *self._memories.latest.read()])

    def _inputs(self, u: Array, used: list[int], needed: dict[int, Expr] | None = None) -> Exprs:
        self.program.note(
            "Check the inputs. The last good value stands in for one that is not usable."
        )
        values = self.inputs.take(u, used, needed or {})
        self.program.names.stand_for(values, self.model.u)
        if self.flags_ranges:
            ranges.flag_inputs(self.program, self.model, values, used)
        return values


def _with_advance(
    program: Program, model: Model, trace: Callable[[Array, Array], None]
) -> Callable[..., None]:
    """Record `advance`, and return the `predict` that shares its code."""
    given = {"u": len(model.inputs), "seconds": 1}
    shared = program.function("move_on", trace, given, public=False)
    doc = "Move on by so many seconds, during which the inputs u act."
    call = partial(program.call, shared)
    program.function("advance", call, given, doc=doc, by_value=("seconds",))
    return lambda u: call(u, program.local("seconds", 1, initial=model.dt))


def tick(counter: Array, period: int) -> None:
    counter.set(ops.select(counter.get() < period - 1, counter.get() + 1, 0))
