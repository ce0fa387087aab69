"""The network of `law`, recorded into a program."""

from dataclasses import dataclass

import numpy as np

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Expr, Exprs, Value, as_exprs
from rtobs.codegen.program import Program
from rtobs.identification.law import HIDDEN_RADIUS, Law


@dataclass(frozen=True)
class Pass:
    """The network at a point."""

    point: Exprs
    activations: Array
    values: Exprs
    power: Expr  # |s|^2


class OnlineNetwork:
    """All in scaled units."""

    def __init__(self, program: Program, law: Law) -> None:
        self.program, self.law = program, law
        n, columns = law.hidden, len(law.arguments) + 1
        self.hidden = program.state("hidden", n, columns, doc="A row per neuron; bias last.")
        self.output = program.state(
            "output", n + 1, len(law.values), doc="A row per neuron, then the biases."
        )
        self._size = program.state("output_size", doc="The sum of the squares of output.")
        self._pull = program.state("pull", n, doc="The next step of hidden is pull times lever.")
        self._lever = program.state("lever", columns, doc="See pull.")

    def forget(self) -> None:
        """Put back the first weights; `settle` must follow."""
        program = self.program
        program.note("Put back the first weights.")
        first = program.constants(
            "first_layer",
            self.law.first_layer.reshape(self.hidden.shape),
            doc="The hidden layer's first weights.",
        )
        with program.loop(self.law.hidden) as j:
            self.hidden.at(j).write(first.at(j).read())
            self._pull[j] = 0.0
        with program.loop(self.law.hidden + 1) as j:
            self.output.at(j).write(0.0)

    def settle(self) -> None:
        """Make the weights as they stand the whole truth."""
        self.program.note("Drop the hidden layer's pending step, and measure the output layer.")
        self._lever.write(0.0)
        self._size.set(0.0)
        with self.program.loop(self.law.hidden + 1) as j:
            row = self.output.at(j).read()
            self._size.set(self._size.get() + ops.dot(row, row))

    def at(self, x: Exprs, moving: bool = False) -> Pass:
        """If `moving`, the hidden layer first takes the step that the last update left for it."""
        program, n, point = self.program, self.law.hidden, as_exprs([*x, 1.0])
        program.note("Evaluate the network.")
        activations, lever = program.local("activations", n), self._lever.read()
        values = program.local("values", len(self.law.values), initial=self.output.at(n).read())
        power = program.local("power", initial=1.0)
        with program.loop(n) as j:
            if moving:
                program.note("This neuron first takes the step that the last update left for it.")
                moved = self.hidden.at(j).read() + lever * self._pull[j]
                with program.when(ops.dot(moved, moved) < HIDDEN_RADIUS**2):
                    self.hidden.at(j).write(moved)
            program.note("Add this neuron to the outputs.")
            activations[j] = s = ops.tanh(ops.dot(self.hidden.at(j).read(), point))
            values.write(values.read() + self.output.at(j).read() * s)
            power.set(power.get() + s * s)
        if moving:
            self._lever.write(0.0)
        return Pass(point, activations, values.read(), power.get())

    def slopes(self, at: Pass) -> Exprs:
        """Entry (i, j) is that of value i by argument j."""
        law = self.law
        self.program.note("Work out the network's slopes.")
        total = self.program.local("slopes", len(law.values), len(law.arguments), initial=0.0)
        with self.program.loop(law.hidden) as j:
            steepness = 1 - at.activations[j] * at.activations[j]
            rows = self.output.at(j).read() * steepness, self.hidden.at(j).read()[:-1]
            total.write(total.read() + np.outer(*rows))
        return total.read()

    def learn(self, at: Pass, y: Exprs, usable: list[Expr], gain: Value) -> Exprs:
        """Move towards the `usable` entries of y, and return the new values at the point."""
        program, law, size = self.program, self.law, self._size.get()
        program.note("Move the output layer towards the sample, within its radius.")
        shrink = law.radius / ops.sqrt(ops.maximum(size, law.radius**2))
        before = at.values * shrink
        errors = as_exprs([ops.select(*row, 0.0) for row in zip(usable, y - before, strict=True)])
        steps = errors * (gain / (1 + gain * at.power))
        biases = self.output.at(law.hidden).read() * shrink + steps
        self.output.at(law.hidden).write(biases)
        total = program.local("total", initial=ops.dot(biases, biases))
        with program.loop(law.hidden) as j:
            s = at.activations[j]
            row = self.output.at(j).read() * shrink + steps * s
            self.output.at(j).write(row)
            total.set(total.get() + ops.dot(row, row))
            self._pull[j] = (1 - s * s) * ops.dot(row, errors)
        self._size.set(total.get())
        program.note("Leave the hidden layer's step for the next evaluation.")
        rate = law.rate * ops.minimum(gain, 1.0)
        self._lever.write(at.point * (rate / (1 + ops.dot(at.point, at.point) * total.get())))
        return as_exprs(before + steps * at.power)
