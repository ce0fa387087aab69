"""A feed-forward network with a linear shortcut."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from rtobs.base.floats import Floats
from rtobs.base.records import Numbers, Record
from rtobs.codegen.arrays import Array
from rtobs.codegen.dense import Signal, entries, layer
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.precision import Precision
from rtobs.codegen.program import Program
from rtobs.networks.activations import ACTIVATIONS, ActivationName

MOST_LAYERS = 8
MOST_NEURONS = 512


def _within_limit(widths: list[int]) -> list[int]:
    if sum(widths) > MOST_NEURONS:
        raise ValueError(f"has {sum(widths)} neurons, and the limit is {MOST_NEURONS}")
    return widths


Widths = Annotated[
    list[Annotated[int, Field(strict=True, ge=1)]],
    Field(min_length=1, max_length=MOST_LAYERS),
    AfterValidator(_within_limit),
]


class Layer(Record):
    weights: Numbers
    """A row per neuron. With `biased`, the last column is the bias."""
    activation: ActivationName
    biased: bool = False


class Network(Record):
    """w[0] = q, w[l] = activation(W[l] w[l-1]), and the result is output @ (q, w[last]).

    The first columns of `output` are thus the shortcut; with no layers they are all of it. With
    `biased`, its last column is a bias.
    """

    layers: Annotated[list[Layer], Field(max_length=MOST_LAYERS)] = []
    output: Numbers
    biased: bool = False

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if any(matrix.ndim != 2 for matrix in self.matrices):
            raise ValueError("weights must be matrices")
        _within_limit(self.widths)
        columns = [layer.weights.shape[1] - layer.biased for layer in self.layers]
        if columns != [self.input_size, *self.widths][:-1]:
            raise ValueError("the shapes of the layers do not fit together")
        return self

    @property
    def widths(self) -> list[int]:
        return [len(layer.weights) for layer in self.layers]

    @property
    def input_size(self) -> int:
        return int(self.output.shape[1] - self.biased - sum(self.widths[-1:]))

    @property
    def matrices(self) -> list[Floats]:
        return [*(layer.weights for layer in self.layers), self.output]

    def with_matrices(self, matrices: Sequence[Floats]) -> Self:
        pairs = zip(self.layers, matrices[:-1], strict=True)
        return self.changed(layers=[a.changed(weights=b) for a, b in pairs], output=matrices[-1])

    def rounded(self, precision: Precision) -> Self:
        return self.with_matrices([precision.round_gains(matrix) for matrix in self.matrices])

    def as_parameters(self, program: Program, name: str = "weights") -> list[Array]:
        """Trainable stand-ins for `matrices`, called NAME_0, NAME_1 and so on."""
        return [program.parameter(f"{name}_{i}", *m.shape) for i, m in enumerate(self.matrices)]

    def record(self, program: Program, q: Exprs, matrices: Sequence[Floats | Array] = ()) -> Exprs:
        """The network's result, with its own weights or with the given ones."""
        *hidden, output = matrices or self.matrices
        w: Signal = q
        for each, weights in zip(self.layers, hidden, strict=True):
            activation = ACTIVATIONS[each.activation].build
            w = layer(program, weights, [w, as_exprs([1.0] * each.biased)], activation)
        last = [q, w] if self.layers else [q]
        return entries(layer(program, output, [*last, as_exprs([1.0] * self.biased)]))
