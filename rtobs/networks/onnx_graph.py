"""Read an ONNX graph of dense layers, by following each tensor as an affine map."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper, numpy_helper

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.networks.network import MOST_NEURONS
from rtobs.networks.onnx_shapes import INDEXING, RESHAPING, indexed, reshaped

_ACTIVATIONS = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Clip")
_UNCHANGING = ("Identity", "Cast", "Dropout")
_AFFINE = ("Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
SUPPORTED = (*_AFFINE, *_ACTIVATIONS, *_UNCHANGING, *RESHAPING, *INDEXING, "Constant", "Shape")
_REAL_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_SOME_BATCH = 10_007  # Stands for a batch of any size: no width or product of widths equals it.
_NO_LIMIT = 1e38
_WIDEST_CLIP = 64  # A clip's limits round its result; beyond this, they would swamp small values.
Arrays = tuple[list[Floats], list[Floats], list[str], Floats | None]
"""Weights, biases, activations and the shortcut."""


@dataclass(frozen=True)
class _Signal:
    """A row per feature, over (1, the input, the outputs of hidden layer number `depth`)."""

    rows: Floats
    depth: int


def read_onnx(path: Path) -> Arrays:
    try:
        graph = onnx.load(path, format="protobuf").graph
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"is not a whole ONNX model: {error}") from None
    sigmoids = [{*n.input, *n.output} for n in graph.node if n.op_type == "Sigmoid"]
    if any(
        n.op_type == "Swish" or (n.op_type == "Mul" and {*n.input} in sigmoids) for n in graph.node
    ):
        raise InputError(
            "uses SiLU (Swish), which falls in places, while certificates need an activation that"
            " only rises. Train it with ReLU, leaky ReLU, tanh or a sigmoid."
        )
    others = [
        n for n in graph.node if n.op_type not in SUPPORTED or n.domain not in ("", "ai.onnx")
    ]
    if others:
        names = ", ".join(dict.fromkeys(node.op_type for node in others))
        raise InputError(f"unsupported operator {names}. Supported are: {', '.join(SUPPORTED)}.")
    reader = _GraphReader(graph)
    for node in graph.node:
        try:
            with np.errstate(all="ignore"):
                reader.read(node)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"unsupported use of the operator {node.op_type} in node {node.name!r}. It must"
                " be part of a chain of dense layers, with at most a shortcut around them all,"
                " and leave each sample's features together on the last axis."
            ) from None
    return reader.arrays(graph.output[0].name)


class _GraphReader:
    def __init__(self, graph: Any) -> None:
        self.tensors: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        inputs = [entry for entry in graph.input if entry.name not in self.tensors]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise InputError("needs one input and one output. Join several into one vector.")
        self.batch: int
        self.size: int
        sides = [side.dim_value for side in inputs[0].type.tensor_type.shape.dim] or [0]
        if len(sides) > 1:
            sides = [sides[0] or _SOME_BATCH, *(side or 1 for side in sides[1:-1]), sides[-1]]
        self.batch, self.size = (sides[0], math.prod(sides[1:])) if sides[1:] else (1, sides[0])
        if not 0 < self.size <= MOST_NEURONS:
            raise InputError(f"its input must be (batch, features), with up to {MOST_NEURONS}.")
        self.tensors[inputs[0].name] = _Signal(np.eye(self.size, 1 + self.size, 1), 0)
        self.shapes = {name: np.shape(value) for name, value in self.tensors.items()}
        self.shapes[inputs[0].name] = tuple(sides)
        self.sizes: set[str] = set()
        """Tensors that derive from a shape. Other integers may be cast to weights."""
        self.layers: list[tuple[Floats, Floats, str]] = []

    def arrays(self, output: str) -> Arrays:
        result = self.tensors.get(output)
        if not isinstance(result, _Signal) or result.depth != len(self.layers):
            raise InputError("its output is not that of its last layer.")
        bias, direct, last = np.hsplit(result.rows, [1, 1 + self.size])
        if not self.layers:
            return [direct], [bias[:, 0]], [], None
        weights, biases, names = zip(*self.layers, strict=True)
        return [*weights, last], [*biases, bias[:, 0]], [*names], direct

    def read(self, node: Any) -> None:
        op = node.op_type
        args: list[Any] = [self.tensors[name] if name else None for name in node.input]
        shapes = [self.shapes[name] for name in node.input if name]
        keys = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if op == "Cast" and node.input[0] not in self.sizes and keys["to"] in _REAL_TYPES:
            args[0] = args[0].astype(float) if _is_integer(args[0]) else args[0]
        if op == "Shape" or not self.sizes.isdisjoint(node.input):
            self.sizes.add(node.output[0])
        if op == "Shape":
            result: Any = np.array(shapes[0], np.int64)[keys.get("start") : keys.get("end")]
        else:
            result = self._value(op, args, keys)
        shape = np.shape(result)
        if isinstance(result, _Signal):
            shape = _shape(op, args, shapes, keys)
            # Reshaping keeps the order of the numbers, so with this it keeps their meaning.
            width = len(result.rows)
            if math.prod(shape) != self.batch * width or (width > 1 and shape[-1] != width):
                raise ValueError
        self.tensors[node.output[0]], self.shapes[node.output[0]] = result, shape

    def _value(self, op: str, args: list[Any], keys: dict[str, Any]) -> Any:
        if op == "Constant":
            (value,) = keys.values()
            return numpy_helper.to_array(value) if "value" in keys else np.array(value)
        if op in INDEXING:
            return indexed(op, args, keys)
        if op in RESHAPING:
            return args[0] if isinstance(args[0], _Signal) else reshaped(op, args[0], args, keys)
        if op in _UNCHANGING:
            return _unchanged(op, args, keys)
        if any(map(_is_integer, args)):  # The size of the batch must not enter the result.
            raise ValueError
        if op == "Clip":
            return self._clip(args[0], *_limits(args, keys))
        if op in _ACTIVATIONS:
            return self._layer(args[0], _activation(op, keys))
        if op in ("Gemm", "MatMul"):
            if keys.get("transA"):
                raise ValueError
            weights = (args[1] if keys.get("transB") else args[1].T).astype(float)
            rows = keys.get("alpha", 1.0) * np.atleast_2d(weights) @ args[0].rows
            bias = keys.get("beta", 1.0) * args[2] if len(args) > 2 and args[2] is not None else 0.0
            return self._sum(_Signal(rows, args[0].depth), bias)
        if op == "BatchNormalization":
            signal, gain, shift, mean, variance = args
            factor = gain / np.sqrt(variance.astype(float) + keys.get("epsilon", 1e-5))
            return self._sum(_times(signal, factor), shift - factor * mean)
        if op == "Neg":
            return _times(args[0], -1.0)
        if op in ("Add", "Sub"):
            return self._sum(args[0], _times(args[1], 1.0 if op == "Add" else -1.0))
        if op == "Div":
            return _times(args[0], 1 / args[1].astype(float))
        return _times(*(args[::-1] if isinstance(args[1], _Signal) else args))

    def _layer(self, signal: _Signal, activation: str) -> _Signal:
        bias, direct, last = np.hsplit(signal.rows, [1, 1 + self.size])
        if signal.depth != len(self.layers) or (self.layers and direct.any()):
            raise ValueError
        if len(bias) > MOST_NEURONS:
            raise InputError(f"has a layer of {len(bias)} neurons; the limit is {MOST_NEURONS}.")
        self.layers.append((last if self.layers else direct, bias[:, 0], activation))
        start = 1 + self.size
        return _Signal(np.eye(len(bias), start + len(bias), start), len(self.layers))

    def _clip(self, signal: _Signal, low: float, high: float) -> _Signal:
        if not low < high:
            raise ValueError
        ends = [end for end in (low, high) if math.isfinite(end)]
        if not ends:
            return signal
        is_narrow = max(map(abs, ends)) <= _WIDEST_CLIP
        if is_narrow and len(ends) == 2:
            middle, half = (low + high) / 2, (high - low) / 2
            unit = self._layer(_times(self._sum(signal, -middle), 1 / half), "hardtanh")
            return self._sum(_times(unit, half), middle)
        # From an anchor, a ramp leads each way, and a second one cancels it at the limit.
        anchor = ends[0] if is_narrow else min(max(0.0, low), high)
        ramps = [
            (way, knot, weight * way)
            for way, end in ((1.0, high), (-1.0, low))
            for knot, weight in ((anchor, 1), (end, -1))
            if end != anchor and math.isfinite(knot)
        ]
        rows = np.vstack([way * self._sum(signal, -knot).rows for way, knot, _ in ramps])
        layer = self._layer(_Signal(rows, signal.depth), "relu")
        mixing = np.kron([weight for *_, weight in ramps], np.eye(len(signal.rows)))
        return self._sum(_Signal(mixing @ layer.rows, layer.depth), anchor)

    def _sum(self, *parts: Any) -> _Signal:
        deep, other = sorted(
            parts, key=lambda part: -part.depth if isinstance(part, _Signal) else 1
        )
        if not isinstance(other, _Signal):
            other = _Signal(_per_feature(other), 0)
        if other.depth not in (0, deep.depth):
            raise ValueError
        padding = deep.rows.shape[1] - other.rows.shape[1]
        return _Signal(deep.rows + np.pad(other.rows, ((0, 0), (0, padding))), deep.depth)


def _times(value: Any, factor: Any) -> Any:
    if isinstance(value, _Signal):
        return _Signal(_per_feature(factor) * value.rows, value.depth)
    return value * factor


def _per_feature(constant: Any) -> Floats:
    """As a column; a constant that varies along the batch has none."""
    values = np.atleast_1d(np.asarray(constant, float))
    return values.reshape(values.shape[-1], 1)


def _is_integer(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind in "iu"


def _shape(
    op: str, args: list[Any], shapes: list[tuple[int, ...]], keys: dict[str, Any]
) -> tuple[int, ...]:
    """Of a signal that this operator gives."""
    if op in RESHAPING:
        return reshaped(op, np.broadcast_to(False, shapes[0]), args, keys).shape
    if op in ("Gemm", "MatMul"):
        if shapes[0][-1] != len(args[0].rows) or len(shapes[1]) > 2:
            raise ValueError
        outputs = shapes[1][:1] if keys.get("transB") else shapes[1][1:]
        return np.broadcast_shapes(shapes[0][:-1] + outputs, *shapes[2:])
    if op == "BatchNormalization":
        if shapes[0][1] != len(args[0].rows):  # It works along that axis, and not the last.
            raise ValueError
        return shapes[0]
    return np.broadcast_shapes(*shapes)


def _unchanged(op: str, args: list[Any], keys: dict[str, Any]) -> Any:
    if op == "Cast" and keys["to"] not in (_INDEX_TYPES if _is_integer(args[0]) else _REAL_TYPES):
        raise ValueError
    if op == "Dropout" and len(args) > 2 and args[2]:
        raise ValueError
    return args[0]


def _activation(op: str, keys: dict[str, Any]) -> str:
    if op == "LeakyRelu":
        leak = np.format_float_positional(np.float32(keys.get("alpha", 0.01)))
        return f"leaky_relu({leak})" if float(leak) else "relu"
    return op.lower()


def _limits(args: list[Any], keys: dict[str, Any]) -> tuple[float, float]:
    """Of a clip. Exporters write a missing one as the largest float."""
    low, high = (None if end is None else end.item() for end in [*args[1:], None, None][:2])
    low, high = keys.get("min", low), keys.get("max", high)
    return (
        -math.inf if low is None or low < -_NO_LIMIT else low,
        math.inf if high is None or high > _NO_LIMIT else high,
    )
