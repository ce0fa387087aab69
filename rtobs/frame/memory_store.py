"""What `lowpass`, `lasting` and `first` remember. They move on once a step, in `predict`."""

import math
from collections.abc import Mapping

from rtobs.codegen import ops
from rtobs.codegen.expr import BOOL, Expr, Exprs, Value, as_exprs, constant
from rtobs.codegen.program import Program
from rtobs.model.memories import SINCE, remembered
from rtobs.model.model import Model

BEFORE_FIELD = "memories_before"


class MemoryStore:
    def __init__(self, program: Program, model: Model) -> None:
        self.model, count = model, len(model.memories)
        self.latest = program.state("memories", count, doc="Of lowpass, lasting and first.")
        doc = "The same one step earlier; NaN until their inputs have been usable."
        self._before = program.state(BEFORE_FIELD, count, doc=doc)

    def reset(self) -> None:
        self.latest.write(math.nan)
        self._before.write(math.nan)

    def refresh(self, u: Exprs, parameters: Exprs, since: Value) -> None:
        """Work out this step's values. It may be repeated within a step."""
        present = self.model.bind(u=u, p=parameters) | {SINCE: since}
        self.latest.write([*remembered(self.model.memories, self._before.read(), present).values()])

    def keep(self, usable: Mapping[Expr, Expr]) -> None:
        """End the step. A memory does not start from the stand-in for an unusable input."""
        kept = []
        for k, node in enumerate(self.model.memories):
            sources, is_real = self.model.scope.memories.sources([node]), constant(True, BOOL)
            for source in filter(sources.__contains__, usable):
                is_real &= usable[source]
            waits = ~is_real & ops.is_nan(self._before[k])
            kept.append(ops.select(waits, math.nan, self.latest[k]))
        self._before.write(as_exprs(kept))
