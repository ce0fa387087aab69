"""Replay logs through an estimator whose numbers are parameters, with gradients."""

from collections.abc import Callable, Iterable, Mapping

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Value, as_exprs
from rtobs.codegen.gradient import Differentiable
from rtobs.frame.frame import Frame, Steps, record_step
from rtobs.frame.memory_store import BEFORE_FIELD
from rtobs.model.memories import primed
from rtobs.model.model import Model
from rtobs.training.loss import Batch


class Replay:
    """`make_steps` declares its trainable numbers with `frame.program.parameter`.

    `observe` reads `observed` more values after each correction, as further columns.
    """

    def __init__(
        self,
        model: Model,
        make_steps: Callable[[Frame], Steps],
        observe: Callable[[], Iterable[Value]] = tuple,
        observed: int = 0,
    ) -> None:
        frame = Frame(model, "Training", trainable=True)
        program = frame.assemble(make_steps(frame))

        def replay(restart: Array, u: Array, y: Array, x: Array) -> None:
            states = model.state_space.size
            with program.when(restart[0] > 0):
                program.call(program.functions["init"], restart.part(1, states))
                if model.estimate_remembers:
                    origin = model.bind(u=restart.read()[1 + states :], p=frame.parameters())
                    before = next(m for m in program.fields() if m.name == BEFORE_FIELD)
                    program.view(before).write(primed(model.memories, origin))

            def look() -> None:
                x.part(states, observed).write(as_exprs(list(observe())))

            record_step(program, model, u, y, x.part(0, states), look)

        u, y, x = (memory.size for memory in program.functions["step"].arguments)
        head = 1 + x + u * model.estimate_remembers
        u += model.spec.varying_dt
        program.function("replay", replay, {"restart": head, "u": u, "y": y}, {"x": x + observed})
        self._run = Differentiable(program, "replay")

    def estimates(self, parameters: Mapping[str, Floats], batch: Batch) -> Floats:
        for name, values in parameters.items():
            self._run.state[name] = values
        return self._run.forward(batch.restart, batch.u, batch.y)[0]

    def gradient(self, by_estimates: Floats) -> dict[str, Floats]:
        """Given a loss's derivative by the last `estimates`, its derivative by each parameter."""
        return self._run.backward([by_estimates])
