"""ONNX's operators that rearrange a tensor, and those with which exporters work out its shape."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
INDEXING = ("Concat", "Gather", "Slice", "Transpose")
"""Only of constants."""
_MOST_ENTRIES = 2**20


def reshaped(op: str, array: NDArray[Any], args: list[Any], keys: dict[str, Any]) -> NDArray[Any]:
    if op == "Flatten":
        return array.reshape(math.prod(array.shape[: keys.get("axis", 1)]), -1)
    if op == "Reshape":
        return array.reshape([side or array.shape[k] for k, side in enumerate(args[1].tolist())])
    axes: Any = keys.get("axes", args[1] if len(args) > 1 else None)
    if op == "Squeeze":
        return array.squeeze(None if axes is None else tuple(axes))
    return np.expand_dims(array, tuple(np.ravel(axes)))


def indexed(op: str, args: list[Any], keys: dict[str, Any]) -> Any:
    if op == "Transpose":
        return args[0].transpose(keys.get("perm"))
    if op == "Concat":
        if sum(part.size for part in args) > _MOST_ENTRIES:
            raise ValueError
        return np.concatenate(args, keys["axis"])
    if args[0].ndim != 1:
        raise ValueError
    if op == "Gather":
        return np.asarray(args[0][args[1]])
    (start,), (end,) = (keys["starts"], keys["ends"]) if keys else args[1:3]
    (step,) = args[4] if len(args) > 4 else [1]
    return args[0][start:end:step]
