"""Run a design in Python, with the bits of its C. No C compiler is involved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, suggest
from rtobs.codegen.fixed.real_units import InRealUnits, decoded
from rtobs.codegen.numba_printer import Buffer, Compiled, Runner
from rtobs.designs.design import Design
from rtobs.designs.detailed_steps import add_detailed_steps, flags_each_sensor
from rtobs.estimators.estimator import quoted_kinds
from rtobs.frame.formula_start import default_start
from rtobs.frame.status import Status
from rtobs.logs.log import Log
from rtobs.model.entries import by_entry
from rtobs.model.settable import Values

Initial = Mapping[str, ArrayLike] | ArrayLike | None


@dataclass(frozen=True)
class Estimates:
    """A row per step. `innovation` and `std` are filled in on request, where the kind has them."""

    t: Buffer
    x: Buffer
    status: Buffer
    innovation: Buffer | None = None
    std: Buffer | None = None
    """Its columns are `model.errors`."""
    outputs: Buffer | None = None
    """The spec's, if it has any. Its columns are `model.outputs`."""
    sensor_status: Buffer | None = None
    """Each sensor's own flags, with the other details."""
    envelope: Buffer | None = None
    """A bound on each state's error, with the other details, if the design has one."""

    def __getitem__(self, rows: slice) -> "Estimates":
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})


class Runtime:
    """Call `correct` when a step's samples arrive and `predict` once its inputs are known.

    Vectors are in the spec's order, and NaN in `y` is a missing sample. `status` holds the flags
    of the latest call.
    """

    def __init__(self, design: Design, initial: Initial = None) -> None:
        self.model = design.model
        self.compiled = self._build(design)
        self.program = self.compiled.program
        self.state, self.status = self.compiled.new_state(), 0
        sizes = map(len, (self.model.inputs, self.model.sensors, self.model.states))
        self._u, self._y, self._x = (np.zeros(size, self.compiled.real) for size in sizes)
        self._seconds = np.zeros(1, self.compiled.real)
        self._sizes = len(self._u), len(self._y)
        self._has_started = False
        self.reset(initial)

    def reset(self, initial: Initial = None) -> None:
        """Start again, from a whole vector or from the spec's initial state with some changes."""
        model = self.model
        if initial is None or isinstance(initial, Mapping):
            values = dict(zip(model.states, default_start(model), strict=True))
            initial = by_entry(initial or {}, model.states, "initial")
            for name in initial:
                if name not in values:
                    raise InputError(f"initial: no state {name!r}. {suggest(name, values)}")
            initial = list({**values, **initial}.values())
        x0 = model.precision.round(initial)
        is_open = np.isnan(default_start(model))
        if x0.shape != is_open.shape or not (np.isfinite(x0) | np.isnan(x0) & is_open).all():
            raise InputError(
                f"initial: give a finite number for each of {', '.join(model.states)}."
            )
        for name, value, scale in zip(
            model.states, x0, self.program.scales.get("s->x", ()), strict=False
        ):
            if scale.saturates(value):
                raise InputError(f"initial: {value:g} is beyond what fixed32 holds of {name}.")
        for stored, _ in model.state_space.rotations:
            if not (0.9 < np.linalg.norm(x0[stored]) < 1.1 or np.isnan(x0[stored]).all()):
                raise InputError("initial: a rotation's [w, x, y, z] must have a length of 1.")
        kept = self._parameter_values() if self._has_started else np.empty(0)
        self.compiled.call("init", self.state, x0)
        self._has_started = True
        if len(kept):
            self.call("set_parameters", kept)

    def set_parameters(self, values: Values) -> None:
        """Change settable parameters, by name or as a whole vector. `reset` keeps them."""
        settable = self.model.settable
        asked = settable.changed(self._parameter_values(), values)
        self.call("set_parameters", asked)
        if self.status:
            raise InputError(settable.refusal(asked))

    @property
    def parameters(self) -> dict[str, float]:
        """The settable ones, as they are now."""
        return dict(zip(self.model.settable.names, self._parameter_values().tolist(), strict=True))

    def _parameter_values(self) -> Buffer:
        settable = self.model.settable
        if not settable.names:
            return settable.nominal
        return self.compiled.call("get_parameters", self.state)[1][0]

    def correct(self, u: ArrayLike, y: ArrayLike) -> Buffer:
        """Use this step's samples, and return its estimate."""
        self._take(u, y)
        self.status = self._correct()
        return self._x.copy()

    def predict(self, u: ArrayLike) -> None:
        """Move on one step, during which `u` acts."""
        self._take(u, self._y)
        self.status = self._predict()

    def advance(self, u: ArrayLike, seconds: float) -> None:
        """With `varying_dt`: move on by so many seconds, during which `u` acts."""
        if not self.model.spec.varying_dt:
            raise InputError("advance: it needs varying_dt = true in the spec. Use predict.")
        self._take(u, self._y)
        self._seconds[0] = seconds
        self.status = self._advance()

    def step(self, u: ArrayLike, y: ArrayLike) -> Buffer:
        """`correct`, then `predict`."""
        self._take(u, y)
        self.status = self._step()
        return self._x.copy()

    def run(self, log: Log, details: bool = False) -> Estimates:
        """`step` through a whole log, from the present state."""
        model = self.model
        is_plain = not (model.outputs or model.spec.varying_dt)
        name = "detailed_step" if details else "step" if is_plain else "logged_step"
        status, (x, *rest) = self.compiled.run(name, self.state, len(log), log.timed(model), log.y)
        flags = (
            rest.pop().astype(np.uint32) if details and flags_each_sensor(self.program) else None
        )
        outputs = rest.pop() if self.model.outputs else None
        envelope = rest.pop() if details and "envelope" in self.program.functions else None
        found = Estimates(log.t, x, status, *rest)
        return replace(found, outputs=outputs, sensor_status=flags, envelope=envelope)

    def outputs(self, u: ArrayLike, x: ArrayLike) -> Buffer:
        """The spec's [outputs], for this step's inputs and estimate."""
        return self.call("outputs", u, x)[0]

    def save(self) -> Buffer:
        """The whole state, or a learner's weights, as the reals that `NAME_save` writes."""
        return self.call("save")[0]

    def restore(self, saved: ArrayLike) -> None:
        """Take back what `save` gave, here or on a target."""
        fits = np.shape(saved) == (self.program.sizes["saved"],)
        if fits:
            self.call("restore", saved)
        if not fits or self.status:
            raise InputError("The saved numbers are damaged or another design's; nothing changed.")

    def call(self, function: str, *inputs: ArrayLike) -> list[Buffer]:
        """Any other function of the generated library, by its name after the prefix."""
        public = [name for name, entry in self.program.functions.items() if entry.public]
        if function not in public:
            raise InputError(f"This estimator has no {function!r}. {suggest(function, public)}")
        self.status, outputs = self.compiled.call(function, self.state, *inputs)
        return outputs

    @property
    def innovation(self) -> Buffer:
        """The latest samples less their predictions; 0 where one was missing."""
        return decoded(
            self.program, "innovation", np.array(self.state["innovation"][: len(self._y)])
        )

    @property
    def sensor_status(self) -> Buffer:
        """Each sensor's own flags, from the latest `correct`."""
        if not flags_each_sensor(self.program):
            raise InputError('Only kind = "ekf" and "mhe" keep flags for each sensor.')
        return np.array(self.state["sensor_status"])

    @property
    def std(self) -> Buffer:
        """The standard deviation of the latest estimate, for the kinds that have one."""
        return self.call("std")[0]

    def _take(self, u: ArrayLike, y: ArrayLike) -> None:
        try:
            if (len(u), len(y)) == self._sizes:  # type: ignore[arg-type]
                self._u[...], self._y[...] = u, y
                return
        except (TypeError, ValueError):
            pass
        model = self.model
        raise InputError(f"Give u as a list of {model.inputs}, and y as one of {model.sensors}.")

    @cached_property
    def _correct(self) -> Callable[[], int]:
        return self.compiled.bind("correct", self.state, self._u, self._y, self._x)

    @cached_property
    def _predict(self) -> Callable[[], int]:
        return self.compiled.bind("predict", self.state, self._u)

    @cached_property
    def _advance(self) -> Callable[[], int]:
        return self.compiled.bind("advance", self.state, self._u, self._seconds)

    @cached_property
    def _step(self) -> Callable[[], int]:
        return self.compiled.bind("step", self.state, self._u, self._y, self._x)

    def _build(self, design: Design) -> Runner:
        program = design.program()
        add_detailed_steps(program, self.model)
        if program.precision.is_fixed:
            return InRealUnits(program, int(Status.OUT_OF_RANGE))
        return Compiled(program)


def runtime_for(
    design: Design, initial: Initial = None, smooth: bool = False, parameters: Values | None = None
) -> Runtime:
    kind = Runtime
    if smooth:
        from rtobs.designs.smoother import Smoother  # Only the filters need the Kalman code.

        kind = Smoother
    runtime = kind(design, initial)
    if parameters is not None:
        runtime.set_parameters(parameters)
    return runtime


def require_covariance(design: Design, task: str) -> None:
    if not design.estimator.supports.covariance:
        able = quoted_kinds("covariance")
        raise InputError(f"A {design.estimator.kind!r} design cannot {task}. Use kind = {able}.")


def estimate(
    design: Design,
    log: Any,
    initial: Initial = None,
    details: bool = False,
    smooth: bool = False,
    parameters: Values | None = None,
) -> Estimates:
    """Run the design over a whole log: a `Log`, or anything else that `read_log` takes."""
    from rtobs.logs.reading import read_log  # Stepping alone needs none of the readers.

    return runtime_for(design, initial, smooth, parameters).run(
        read_log(design.model, log), details
    )
