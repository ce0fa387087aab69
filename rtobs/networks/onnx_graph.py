"""Read an ONNX graph of dense layers, by following each tensor as an affine map."""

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

_ACTIVATIONS = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Clip")
_UNCHANGING = ("Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_AFFINE = ("Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
SUPPORTED = (*_AFFINE, *_ACTIVATIONS, *_UNCHANGING, "Constant", "Transpose")
_REAL_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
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
                reader.tensors[node.output[0]] = reader.apply(node)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"unsupported use of the operator {node.op_type} in node {node.name!r}. It must"
                " be part of a chain of dense layers, with at most a shortcut around them all."
            ) from None
    return reader.arrays(graph.output[0].name)


class _GraphReader:
    def __init__(self, graph: Any) -> None:
        self.tensors: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        inputs = [entry for entry in graph.input if entry.name not in self.tensors]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise InputError("needs one input and one output. Join several into one vector.")
        *batch, size = [side.dim_value for side in inputs[0].type.tensor_type.shape.dim] or [0]
        if not 0 < size <= MOST_NEURONS or any(side > 1 for side in batch[1:]):
            raise InputError(f"its input must be (batch, features), with up to {MOST_NEURONS}.")
        self.size = size
        self.tensors[inputs[0].name] = _Signal(np.eye(size, 1 + size, 1), 0)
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

    def apply(self, node: Any) -> Any:
        op = node.op_type
        args: list[Any] = [self.tensors[name] if name else None for name in node.input]
        keys = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if op == "Constant":
            (value,) = keys.values()
            return numpy_helper.to_array(value) if "value" in keys else np.array(value)
        if op in _ACTIVATIONS:
            return self._layer(args[0], _activation(op, args, keys))
        if op == "Transpose":
            return args[0].transpose(keys.get("perm"))
        if op in _UNCHANGING:
            return _unchanged(op, args, keys)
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


def _unchanged(op: str, args: list[Any], keys: dict[str, Any]) -> Any:
    """These must leave the features on the last axis, and their values as they are."""
    value = args[0]
    if op == "Cast" and keys["to"] not in _REAL_TYPES:
        raise ValueError
    if op == "Dropout" and len(args) > 2 and args[2]:
        raise ValueError
    if op in ("Identity", "Cast", "Dropout"):
        return value
    features = len(value.rows)
    axes = keys.get("axes", args[-1] if len(args) > 1 else [0])
    moved = {
        "Reshape": op == "Reshape" and args[1][-1] not in (-1, 0, features),
        "Unsqueeze": op == "Unsqueeze" and features > 1 and any(axis != 0 for axis in axes),
    }
    if moved.get(op):
        raise ValueError
    return value


def _activation(op: str, args: list[Any], keys: dict[str, Any]) -> str:
    if op == "LeakyRelu":
        leak = np.format_float_positional(np.float32(keys.get("alpha", 0.01)))
        return f"leaky_relu({leak})" if float(leak) else "relu"
    if op != "Clip":
        return op.lower()
    ends = tuple(None if end is None else float(end) for end in [*args[1:], None, None][:2])
    names: dict[Any, str] = {(-1.0, 1.0): "hardtanh", (0.0, None): "relu"}
    return names[keys.get("min", ends[0]), keys.get("max", ends[1])]
