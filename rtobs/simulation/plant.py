"""The true plant's equations, as a float64 program."""

import math
from collections.abc import Iterable, Mapping

from rtobs.base.errors import InputError, suggest
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs, symbol
from rtobs.codegen.graph import substitute, symbols_in
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Program
from rtobs.model.control_laws import laws_of
from rtobs.model.delays import Delays, History
from rtobs.model.entries import whole_name
from rtobs.model.formulas import noise_factors
from rtobs.model.language import parse
from rtobs.model.memories import SINCE, Memories, remembered
from rtobs.model.model import Model, dynamics_of, symbols
from rtobs.model.pace import PACE, paced, speed
from rtobs.model.scope import Scope
from rtobs.model.simulation_settings import Signal, TrueSensor, TrueState
from rtobs.model.spec import MOST_SUBSTEPS, Input, State, error_states
from rtobs.model.stiffness import pacing_signals, varying_change
from rtobs.model.typical import typical_values
from rtobs.simulation.defaults import default_input, default_simulation, stabilising_feedback
from rtobs.simulation.sampler import Sampler


class TruePlant:
    """`start(x)` sets the state. The other functions first take one step's chance: `sources` (the
    time, then each random signal), then the noise of the process and that of the sensors.
    `process` has a row for the steady noise, one for each state in `varying`, which its factor
    multiplies, and then a unit noise for each input in `noisy`.

    sense(..., estimate) -> u, y        advance(..., estimate) -> u, truth

    `step(...) -> u, y, truth` does both, with the true state standing in for the estimate.
    `driven(..., u) -> truth` advances with inputs from outside.
    """

    def __init__(self, model: Model) -> None:
        spec, self.model = model.spec, model
        self.settings = settings = spec.simulation or default_simulation(model)
        self.laws = laws_of(model)
        self._check_names()
        self.free = [n for n in model.inputs if n not in settings.inputs and n not in self.laws]
        signals = {**settings.signals, **settings.inputs}
        signals |= {name: default_input(model, name) for name in self.free}
        self.random: dict[str, Signal] = {n: s for n, s in signals.items() if s.value is None}
        self.sources = symbols(["t", *(f"random {name}" for name in self.random)])
        self.paces = [SINCE, PACE] if spec.varying_dt else []
        """They follow `sources` in a row: the steps before the row, and in which its inputs act."""
        self.states = self._true_states()
        self.x = symbols(self.states)
        self.delays = Delays(self.x, model.dt)
        self.memories = Memories(model.dt, spec.varying_dt)
        self.scope = self._scope({}, dict(zip(model.inputs, model.u, strict=True)))
        sampled: dict[str, State | Input] = {**self.states, **model.sized_inputs}
        sampled |= {str(node): Input() for node in self.sources}
        samples = typical_values(sampled)
        self.dynamics = dynamics_of(spec, self.states, self.scope, samples, "simulation.states")
        self.sensors = [settings.sensors.get(name, TrueSensor()) for name in model.sensors]
        self.readings = self._readings()
        table = error_states(self.states)
        factors = noise_factors(self.scope, "states", table)
        self.varying = {i: factor for i, factor in enumerate(factors) if not factor.equals(1)}
        factors = noise_factors(self.scope, "inputs", spec.inputs)
        inputs = enumerate(zip(spec.inputs.values(), factors, strict=True))
        self.noisy = {i: line.noise_std * factor for i, (line, factor) in inputs if line.noise_std}
        self._check_laws()
        commands = self._commands(None)  # Inputs may name delayed states too.
        noises = *self.varying.values(), *self.noisy.values()
        self._memories = self.memories.among(
            [*self.dynamics.equations, *self.readings, *commands, *noises]
        )
        self._check_used()
        self.program = Program("plant", FLOAT64)
        self._state = self.program.state("x", len(self.x))
        self._history = self._declare_history()
        self._before = self.program.state("memories", len(self._memories))
        self._record_functions()

    def _check_names(self) -> None:
        model, settings = self.model, self.settings
        _require_known("simulation.inputs", settings.inputs, model.inputs)
        _require_known("simulation.sensors", settings.sensors, model.sensors)
        _require_known("controller.law", self.laws, model.inputs)
        for name in self.laws:
            if model.inputs.index(name) in model.sensed_inputs:
                raise InputError(
                    f"controller.law.{name}: a sensor equation names this input, so the estimate"
                    " needs it first. Drive it from [simulation.inputs]."
                )
            if name in settings.inputs:
                raise InputError(
                    f"simulation.inputs.{name}: the controller drives it too; keep one."
                )
        taken = set(map(whole_name, (*model.states, *model.inputs, *settings.states)))
        for table in ("parameters", "signals"):
            for name in getattr(settings, table):
                if whole_name(name) in taken:
                    raise InputError(
                        f"simulation.{table}.{name}: a state or an input has this name."
                    )

    def _check_used(self) -> None:
        """An entry that neither replaces the model's nor is named anywhere is a misspelling."""
        settings, spec = self.settings, self.model.spec
        texts = [s.value for s in (*settings.signals.values(), *settings.inputs.values())]
        texts += [text for s in settings.states.values() for text in (s.rate, s.next, s.value)]
        texts += [text for s in settings.sensors.values() for text in (s.measures, s.noise_std)]
        named = {name for text in texts if text for name in parse(text).names}
        for table, known in (
            ("parameters", [*spec.parameters, *spec.define]),
            ("states", [*spec.states, *spec.parameters, *spec.define]),
        ):
            unused = [name for name in getattr(settings, table) if whole_name(name) not in named]
            _require_known(f"simulation.{table}", unused, known)

    def _check_laws(self) -> None:
        model = self.model
        for name, text in self.laws.items():
            onboard = self._onboard(model.x)
            law = onboard.expression(f"controller.law.{name}", text)
            if not symbols_in([law]).isdisjoint(model.u):
                raise InputError(f"controller.law.{name}: it may use states, but no input.")
            if onboard.delays.among([law]):
                raise InputError(f"controller.law.{name}: it cannot use a delayed state.")
            if onboard.memories.among([law]):
                raise InputError(f"controller.law.{name}: it cannot use a function with a memory.")

    def _declare_history(self) -> History | None:
        found = self.delays.found.values()
        if not found:
            return None
        states = list(dict.fromkeys(delayed.state for delayed in found))
        return History(self.program, states, max(delayed.longest for delayed in found))

    def _onboard(self, estimate: Exprs) -> Scope:
        """What a controller knows: the model, the estimate, the time and the reference signals."""
        model = self.model
        known = {name: self.scope.values[name] for name in ("t", *self.settings.signals)}
        names, values = (*model.states, *model.inputs), (*estimate, *model.u)
        known |= dict(zip(names, values, strict=True))
        return Scope(model.spec, known, memories=Memories(model.dt))

    def _true_states(self) -> dict[str, State]:
        states = dict(self.model.spec.states)
        for name, true in self.settings.states.items():
            changes = true.model_dump(exclude_none=True, exclude={"value", "jumps"})
            has_equation = true.rate is not None or true.next is not None
            if true.value is not None:
                states.pop(name, None)
            elif name in states:
                equations = {"rate": true.rate, "next": true.next} if has_equation else {}
                steady = {} if true.noise_std is None else {"noise_factor": None}
                states[name] = states[name].changed(**changes | equations | steady)
            elif has_equation:
                states[name] = State.parse({"initial_std": 0.0} | changes)
            else:
                _require_known("simulation.states", [name], self.model.states)
        # Dynamics needs a state even where every true value is an expression.
        return states or {"no state": State(rate="0")}

    def _scope(self, laws: Mapping[str, tuple[str, str]], inputs: Mapping[str, Value]) -> Scope:
        settings = self.settings
        values: dict[str, Value] = {**settings.parameters, "t": self.sources[0]}
        values |= dict(zip((*self.states, *self.random), (*self.x, *self.sources[1:]), strict=True))
        definitions = _expressions("simulation.signals", settings.signals)
        definitions |= _expressions("simulation.states", settings.states)
        return Scope(
            self.model.spec,
            {**values, **inputs},
            {**definitions, **laws},
            self.delays,
            self.memories,
        )

    def _readings(self) -> Exprs:
        """Each sensor's clean value, then each one's noise, then each state of the model."""
        clean, noise = [], []
        for name, true in zip(self.model.sensors, self.sensors, strict=True):
            key, sensor = f"simulation.sensors.{name}", self.model.spec.sensors[name]
            own = f"{sensor.noise_std!r} * ({sensor.noise_factor or 1})"
            clean.append(self.scope.expression(f"{key}.measures", true.measures or sensor.measures))
            noise.append(self.scope.expression(f"{key}.noise_std", true.noise_std or own))
        return as_exprs([*clean, *noise, *(self.scope.values[name] for name in self.model.states)])

    def _commands(self, estimate: Exprs | None) -> Exprs:
        """The inputs; a controller acts on `estimate`, or on the truth where there is none."""
        model, laws = self.model, _expressions("simulation.inputs", self.settings.inputs)
        controlled = {name: (f"controller.law.{name}", text) for name, text in self.laws.items()}
        given = self._default_inputs()
        if estimate is None or not controlled:
            scope = self._scope(laws | controlled, given)
        else:
            onboard = self._onboard(estimate)
            given |= {name: onboard.expression(*law) for name, law in controlled.items()}
            scope = self._scope(laws, given)
        ranges = [model.spec.inputs[name].range for name in model.inputs]
        commands = [scope.values[name] for name in model.inputs]
        return as_exprs(
            [ops.clip(u, *r) if r else u for u, r in zip(commands, ranges, strict=True)]
        )

    def _default_inputs(self) -> dict[str, Value]:
        model = self.model
        gain = stabilising_feedback(model, [model.inputs.index(name) for name in self.free])
        offsets = [
            x - x0 if str(x) in self.states else 0.0
            for x, x0 in zip(model.x, model.initial, strict=True)
        ]
        return {
            name: symbol(f"random {name}") + ops.dot(row, offsets)
            for name, row in zip(self.free, gain, strict=True)
        }

    def _values(self, sources: Array, u: Iterable[Value] = ()) -> dict[Expr, Value]:
        pairs = (*self.x, *self.sources, *self.paces), (*self._state.read(), *sources.read())
        values = dict(zip(*pairs, strict=True)) | dict(zip(self.model.u, u, strict=False))
        if self._history:
            values |= self._history.values_of(self.delays.found, values)
        return values | remembered(self._memories, self._before.read(), values)

    def _remembered(self, history: History) -> Exprs:
        return self._state.read()[[list(self.x).index(state) for state in history.signals]]

    def _change(self, values: Mapping[Expr, Value]) -> Exprs:
        dynamics, spec = self.dynamics, self.model.spec
        is_given = spec.substeps and not (spec.is_exponential or spec.varying_substeps)
        if not self.settings.intervals:
            if not is_given and pacing_signals(dynamics):
                return varying_change(self.program, dynamics, values, MOST_SUBSTEPS)
            return dynamics.defined.change(self.program, values)
        if self.delays.found or self.dynamics.discrete.any():
            raise InputError("simulation.intervals: the true plant cannot use `next` or `delayed`.")
        fine = max(8 * speed(self.dynamics), self.dynamics.substeps)
        count = math.ceil(fine * self.settings.intervals[1] / spec.dt)
        return paced(dynamics, count).change(self.program, values)

    def _record_functions(self) -> None:
        program, model = self.program, self.model
        sampler = Sampler(program, model, self.sensors)
        inputs, sensors, states = map(len, (model.inputs, model.sensors, model.states))
        space, rows = self.dynamics.space, 1 + len(self.varying)
        errors = space.error_size
        chance = {
            "sources": len(self.sources) + len(self.paces),
            "process": rows * errors + len(self.noisy),
            "noise": sensors,
        }

        def start(x: Array) -> None:
            self._state.write(x.read())
            self._before.write(math.nan)
            if self._history:
                self._history.fill(self._remembered(self._history))

        def commanded(sources: Array, estimate: Array | None, u: Array) -> dict[Expr, Value]:
            commands = self._commands(None if estimate is None else estimate.read())
            u.write(substitute(commands, self._values(sources)))
            return self._values(sources, u.read())

        def read_out(values: dict[Expr, Value], noise: Array, y: Array) -> None:
            clean, noise_std = substitute(self.readings[: 2 * sensors], values).reshape(2, sensors)
            y.write(sampler.samples(clean, noise_std, noise.read(), values))

        def report(values: dict[Expr, Value], process: Array, u: Array) -> None:
            """The plant feels the true inputs, and a log has them with their noise."""
            stds = substitute(as_exprs([*self.noisy.values()]), values)
            for i, noise in zip(self.noisy, stds * process.read()[rows * errors :], strict=True):
                u[i] = u[i] + noise

        def move(values: dict[Expr, Value], process: Array) -> None:
            change = self._change(values)
            factors = substitute(as_exprs([1.0, *self.varying.values()]), values)
            noise = factors @ process.read()[: rows * errors].reshape(rows, errors)
            moved = space.normalised(space.retract(self._state.read() + change, noise))
            following = zip(moved, self.states.values(), strict=True)
            self._state.write([ops.clip(x, *s.bounds) if s.bounds else x for x, s in following])
            if self._history:
                self._history.push(self._remembered(self._history))

        def record(values: dict[Expr, Value], truth: Array) -> None:
            truth.write(substitute(self.readings[2 * sensors :], values))
            self._before.write([values[node] for node in self._memories])

        def move_on(values: dict[Expr, Value], process: Array, truth: Array) -> None:
            record(values, truth)
            move(values, process)

        def step(
            sources: Array, process: Array, noise: Array, u: Array, y: Array, truth: Array
        ) -> None:
            values = commanded(sources, None, u)
            if model.inputs_act_before:
                acted = u.read()
                with program.when(sources[0] > 0):
                    move(values, process)
                # An input that moves no state is a reading, so it is of the step's end.
                commanded(sources, None, u)
                moving = self.memories.sources(self.dynamics.equations)
                for i, node in enumerate(model.u):
                    u[i] = acted[i] if node in moving else u[i]
                values = self._values(sources, u.read())
            read_out(values, noise, y)
            report(values, process, u)
            record(values, truth)
            if not model.inputs_act_before:
                move(values, process)

        def sense(
            sources: Array, process: Array, noise: Array, estimate: Array, u: Array, y: Array
        ) -> None:
            values = commanded(sources, estimate, u)
            read_out(values, noise, y)
            report(values, process, u)

        def advance(
            sources: Array, process: Array, _: Array, estimate: Array, u: Array, truth: Array
        ) -> None:
            values = commanded(sources, estimate, u)
            report(values, process, u)
            move_on(values, process, truth)

        def driven(sources: Array, process: Array, _: Array, u: Array, truth: Array) -> None:
            move_on(self._values(sources, u.read()), process, truth)

        program.function("driven", driven, chance | {"u": inputs}, {"truth": states})
        program.function("start", start, {"x": len(self.x)})
        program.function("step", step, chance, {"u": inputs, "y": sensors, "truth": states})
        known = chance | {"estimate": states}
        program.function("sense", sense, known, {"u": inputs, "y": sensors})
        program.function("advance", advance, known, {"u": inputs, "truth": states})


def _expressions(
    table: str, entries: Mapping[str, Signal | TrueState]
) -> dict[str, tuple[str, str]]:
    return {n: (f"{table}.{n}", e.value) for n, e in entries.items() if e.value is not None}


def _require_known(table: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{table}.{name}: the model has no such name. {suggest(name, known)}")
