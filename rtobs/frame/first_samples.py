"""A measured state for which neither the spec nor the caller gives a start takes a sample."""

from collections.abc import Callable

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Program
from rtobs.model.direct_sensors import direct_sensors
from rtobs.model.model import Model

# Until its sample comes, a state is this many times less certain than the sample will be.
_VAGUENESS = 1000.0
_LARGEST_STD = 1e12


class FirstSamples:
    def __init__(self, program: Program, model: Model, is_usable: Callable[[Expr], Expr]) -> None:
        self.program, self.model, self._is_usable = program, model, is_usable
        self.sensors = direct_sensors(model)
        doc = "1 for each state that waits to start from a sample."
        self._waiting = program.state("waiting", len(self.sensors), kind=INT, doc=doc)
        self._waiting.named(model.states[i] for i in self.sensors)

    def arm(self, given: Exprs) -> None:
        """An entry that is not usable leaves the start open."""
        for k, i in enumerate(self.sensors):
            self._waiting[k] = ops.select(self._is_usable(given[i]), 0, 1)

    def is_waiting(self) -> Expr:
        return sum(self._waiting.read(), constant(0, INT)) > 0

    def variances(self) -> Exprs:
        """Of the start, for a filter."""
        noise, space = self.model.noise, self.model.state_space
        variances = as_exprs(noise.initial_std**2)
        for k, (i, slopes) in enumerate(self.sensors.items()):
            coarsest = max(noise.sensor_std[j] / abs(slope) for j, slope in slopes.items())
            std = float(min(_VAGUENESS * coarsest, space.periods[i] or _LARGEST_STD))
            error = space.errors.index(i)
            variances[error] = ops.select(self._waiting[k] > 0, std * std, variances[error])
        return variances

    def take(self, u: Exprs, y: Array, p: Exprs, place: Callable[[int, Expr], None]) -> None:
        """Of a state's sensors, the first that has a sample is taken."""
        model, program = self.model, self.program
        for k, (i, slopes) in enumerate(self.sensors.items()):
            program.note(
                f"{model.states[i]} starts from its first sample, unless init gave it a value."
            )
            with program.when(self._waiting[k] > 0, usually=False):
                at_zero = model.bind([0.0] * len(model.x), u, p)
                value = None
                for j, slope in reversed(slopes.items()):
                    reading = y[j] - substitute(model.measures[[j]], at_zero)[0]
                    own = self._in_range(i, j, reading) / slope
                    value = own if value is None else ops.select(self._is_usable(own), own, value)
                assert value is not None
                with program.when(self._is_usable(value)):
                    self._waiting[k] = 0
                    place(i, value)

    def _in_range(self, i: int, j: int, reading: Expr) -> Expr:
        """A reading that wraps is taken on the turn of the state's range, if that is only one."""
        ends, space = [*self.model.spec.states.values()][i].range, self.model.sensor_space
        slope = self.sensors[i][j]
        if not ends or abs(slope) * (ends[1] - ends[0]) >= space.periods[j]:
            return reading
        turned = space.nearest(j, reading, slope * sum(ends) / 2)
        return ops.select(self._is_usable(reading), turned, reading)
