"""The parameters that can be set at run time, and their ranges."""

from collections.abc import Mapping
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats
from rtobs.model.entries import by_entry
from rtobs.model.spec import Spec

Values = Mapping[str, ArrayLike] | ArrayLike


class Settable:
    """Arrays are in the order of `names`, which is the spec's."""

    def __init__(self, spec: Spec) -> None:
        self._all = spec.parameters
        lines = {name: line for name, line in spec.parameters.items() if line.settable}
        self.names = [*lines]
        self.nominal = np.array([line.value for line in lines.values()])
        self.low, self.high = np.array([line.range for line in lines.values()]).reshape(-1, 2).T

    def corners(self, most: int) -> Floats:
        """All of them, or else the lowest, the highest and a seeded choice."""
        count = len(self.names)
        if 2**count <= most:
            is_high = np.array([*product((False, True), repeat=count)], bool)[: most * count]
        else:
            is_high = np.random.default_rng(0).random((most, count)) < 0.5
            is_high[:2] = [[False], [True]]
        return np.asarray(np.where(is_high, self.high, self.low))

    def samples(self, rows: int) -> Floats:
        """The spec's values, then corners and inner points by turns."""
        shares = np.random.default_rng(1).random((rows, len(self.names)))
        values = self.low + shares * (self.high - self.low)
        by_factors = self.low > 0
        low, high = self.low[by_factors], self.high[by_factors]
        values[:, by_factors] = low * (high / low) ** shares[:, by_factors]
        values[0], values[1::2] = (
            self.nominal,
            np.resize(self.corners(rows // 2), values[1::2].shape),
        )
        return np.asarray(values)

    def changed(self, present: Floats, given: Values) -> Floats:
        """All the values, from a whole vector or from some by name."""
        if not self.names:
            raise InputError("No parameter is settable. Add settable = true and a range to one.")
        if isinstance(given, Mapping):
            given = by_entry(given, self._all, "parameters")
            for name in (name for name in given if name not in self.names):
                if name in self._all:
                    raise InputError(f"parameters.{name}: is not settable in this design.")
                raise InputError(f"There is no parameter {name!r}. {suggest(name, self.names)}")
            given = [*(dict(zip(self.names, present, strict=True)) | given).values()]
        try:
            return np.array(given, float).reshape(len(self.names))
        except (TypeError, ValueError):
            raise InputError(f"Give a number for each of {', '.join(self.names)}.") from None

    def refusal(self, values: Floats) -> str:
        """Names the value that is furthest out."""
        excess = np.maximum(self.low - values, values - self.high) / (self.high - self.low)
        k = int(np.argmax(excess))
        return (
            f"parameters.{self.names[k]}: {values[k]:g} is outside its range,"
            f" [{self.low[k]:g}, {self.high[k]:g}]. Nothing was changed."
        )
