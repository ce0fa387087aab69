"""What all estimators share: the four C functions, their names, and the guards around them."""

from collections.abc import Callable, Iterable
from typing import Protocol

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.codegen.precision import FLOAT64
from rtobs.codegen.program import Label, Program
from rtobs.frame.status import MEANINGS, Status
from rtobs.model.model import Model


class Steps(Protocol):
    """An estimator's own work. Each method records into the frame's program, perhaps repeatedly."""

    def init(self, x0: Exprs) -> None:
        """Write every field of the estimator's state."""

    def correct(self, u: Exprs, y: Array) -> Exprs:
        """Use this step's samples, write `frame.innovation`, and return the estimate."""

    def predict(self, u: Exprs) -> Iterable[Expr]:
        """Move on one step. Return the values whose overflow calls for a restart."""

    def restart(self, afresh: Callable[[], None]) -> None:
        """Recover from an overflow. `afresh` is `init` from the spec's initial state."""
        afresh()


class Frame:
    def __init__(self, model: Model, title: str, trainable: bool = False) -> None:
        """A `trainable` frame is float64, and can be differentiated."""
        self.model, spec = model, model.spec
        precision = FLOAT64 if trainable else model.precision
        self.program = program = Program(model.name, precision, flat=trainable)
        program.doc = _usage(program.name, title, model)
        for key, table in (("x", spec.states), ("u", spec.inputs), ("y", spec.sensors)):
            program.labels[key] = [Label(name, entry.unit) for name, entry in table.items()]
        program.flags = {int(flag): Label(str(flag.name), text) for flag, text in MEANINGS.items()}
        # Its square, and its product with any sensible gain, still fit the format.
        self.absurd = 1e18 if model.precision.bits == 32 else 1e150
        doc = "The last sample less its prediction; 0 if it was missing."
        self.innovation = program.state("innovation", len(model.sensors), doc=doc, labels="y")
        doc = "The last usable inputs."
        self._held = program.state("held_u", len(model.inputs), doc=doc, labels="u")
        self._clocks: list[Array] = []
        # `predict` sees any other input as 0, so an estimator that reads more must add them.
        self.driving_inputs = set(model.driving_inputs)

    def clock(self, name: str, doc: str) -> Array:
        """An integer that `init` zeroes and a restart leaves alone, since time goes on."""
        self._clocks.append(self.program.state(name, kind=INT, doc=doc))
        return self._clocks[-1]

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

        def init(x0: Array) -> None:
            given = zip(x0.read(), model.initial, strict=True)
            steps.init(as_exprs([ops.select(self.is_usable(a), a, float(b)) for a, b in given]))
            for field in (self.innovation, *self._clocks):
                field.write(0)
            self._held.write([_resting(entry.range) for entry in model.spec.inputs.values()])

        def correct(u: Array, y: Array, x: Array) -> None:
            estimate = steps.correct(self._inputs(u, model.sensed_inputs), y)
            x.write(model.state_space.canonical(estimate))

        def predict(u: Array) -> None:
            watched = list(steps.predict(self._inputs(u, sorted(self.driving_inputs))))
            with program.when(~self.is_usable(ops.total(watched))):
                program.flag(int(Status.RESET))
                steps.restart(lambda: program.call(restart))

        def step(u: Array, y: Array, x: Array) -> None:
            program.call(correcting, u, y, x)
            program.call(predicting, u)

        restart = program.function(
            "restart",
            lambda: steps.init(as_exprs(model.initial)),
            public=False,
            returns_status=False,
        )
        doc = "Start from x0, or from the spec's initial state if x0 is NULL."
        defaults = {"x0": model.initial}
        program.function(
            "init", init, {"x0": x["x"]}, None, defaults, doc=doc, returns_status=False
        )
        doc = (
            "Use this step's samples y, in which NaN is a missing one, and write the estimate to x."
        )
        correcting = program.function("correct", correct, u | y, x, doc=doc)
        doc = "Move on one step, during which the inputs u act."
        predicting = program.function("predict", predict, u, doc=doc)
        program.function("step", step, u | y, x, doc="Correct, then predict.")
        return program

    def _inputs(self, u: Array, used: list[int]) -> Exprs:
        values = as_exprs([0.0] * len(u))
        for i in used:
            value = self.program.local("input", initial=u[i])
            with self.program.when(~self.is_usable(u[i])):
                self.program.flag(int(Status.BAD_INPUT))
                value.set(self._held[i])
            self._held[i] = values[i] = value.get()
        return values


def _resting(limits: tuple[float, float] | None) -> float:
    return min(max(0.0, limits[0]), limits[1]) if limits else 0.0


def _usage(name: str, title: str, model: Model) -> str:
    early = ", ".join(model.inputs[index] for index in model.sensed_inputs)
    reads = f"only {early}" if early else "nothing"
    return f"""{title} for "{" ".join(model.name.split())}", in {model.precision.name}.

    {name}_state s;
    {name}_init(&s, NULL);
    for (;;) {{  // once every {model.dt:g} s
        status = {name}_correct(&s, u, y, x);  // reads {reads} of u
        // compute u from x, and apply it
        status |= {name}_predict(&s, u);
    }}"""
