"""What `lowpass`, `lasting` and `first` remember. They move on once a step, in `predict`."""

import math

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Exprs, Value
from rtobs.codegen.program import Program
from rtobs.frame.inputs import Inputs
from rtobs.frame.naming import memory_names
from rtobs.model.memories import SINCE, remembered
from rtobs.model.model import Model

BEFORE_FIELD = "memories_before"


class MemoryStore:
    def __init__(self, program: Program, model: Model) -> None:
        self.program, self.model, count = program, model, len(model.memories)
        self.latest = program.state("memories", count, doc="Of lowpass, lasting and first.")
        doc = "The same one step earlier; NaN until their inputs have been usable."
        self._before = program.state(BEFORE_FIELD, count, doc=doc)
        names = memory_names(model)
        self.latest.named(names, "")
        self._before.named(names, "last")
        doc = "1 until all the inputs of a step have been usable."
        self._may_wait = program.state("memories_wait", int(count > 0), kind=INT, doc=doc)

    def reset(self) -> None:
        self.latest.write(math.nan)
        self._before.write(math.nan)
        self._may_wait.write(1)

    def refresh(self, u: Exprs, parameters: Exprs, since: Value) -> None:
        """Work out this step's values. It may be repeated within a step."""
        if self.model.memories:
            self.program.note("Work out this step's values of lowpass, lasting and first.")
        present = self.model.bind(u=u, p=parameters) | {SINCE: since}
        values = remembered(self.model.memories, self._before.read(), present)
        self.program.names.stand_for(values.values(), values)
        self.latest.write([*values.values()])

    def keep(self, inputs: Inputs) -> None:
        """End the step. A memory does not start from the stand-in for an unusable input."""
        program, sources = self.program, self.model.scope.memories.sources
        if not self.model.memories:
            return
        program.note("Keep those values for the next step, unless one would start from a stand-in.")
        program.forget(self.latest)
        program.forget(self._before)
        with program.when(~inputs.are_own() & (self._may_wait[0] > 0), usually=False):
            for k, node in enumerate(self.model.memories):
                with program.when(inputs.are_own(sources([node])) | ~ops.is_nan(self._before[k])):
                    self._before[k] = self.latest[k]
        with program.otherwise():
            self._before.write(self.latest.read())
            self._may_wait.write(0)
