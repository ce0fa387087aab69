"""Users' own networks, from NumPy arrays, .npz files and ONNX."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.networks.network import Network

LARGEST_FILE = 32 * 2**20


def load_network(path: str | Path, activation: str | None = None) -> Network:
    """From .onnx or .npz. `activation` is for an .npz file that names none."""
    path = Path(path)
    with located(path):
        if path.suffix.lower() not in (".onnx", ".npz"):
            raise InputError("is neither .onnx nor .npz. Export the network as one of those.")
        try:
            _require_small(path.stat().st_size)
            if path.suffix.lower() == ".npz":
                return _from_npz(path, activation)
            from rtobs.networks.onnx_graph import read_onnx

            return network_from_arrays(*read_onnx(path))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}.") from None
        except ImportError:
            raise InputError('reading ONNX needs `pip install "rtobs[onnx]"`.') from None


def network_named(given: str | Network, spec: Path | None, activation: str | None) -> Network:
    """What a spec's key holds: a network, or the name of a file beside the spec."""
    if isinstance(given, Network):
        return given
    return load_network(spec.parent / given if spec else given, activation)


def network_from_arrays(
    weights: Sequence[ArrayLike],
    biases: Sequence[ArrayLike | None] | None = None,
    activation: str | Sequence[str] = "tanh",
    shortcut: ArrayLike | None = None,
) -> Network:
    """Each matrix has a row per output, as in PyTorch. The last layer has no activation.

    `shortcut` times the input is added to the result.
    """
    matrices = [_numbers(f"weights[{k}]", matrix, 2) for k, matrix in enumerate(weights)]
    names = [activation] * len(matrices[1:]) if isinstance(activation, str) else [*activation]
    offsets = [None] * len(matrices) if biases is None else [*biases]
    if not len(matrices) == len(offsets) == len(names) + 1:
        raise InputError(
            f"there are {len(matrices)} weight matrices, {len(offsets)} biases and {len(names)}"
            " activations. Give a bias for each layer, and an activation for each but the last."
        )
    for k in range(1, len(matrices)):
        if matrices[k].shape[1] != len(matrices[k - 1]):
            raise InputError(
                f"layer {k + 1} takes {matrices[k].shape[1]} inputs, but layer {k} gives"
                f" {len(matrices[k - 1])}. Each matrix needs a row per output: transpose Keras's."
            )
    shape = len(matrices[-1]), matrices[0].shape[1]
    direct = np.zeros(shape) if shortcut is None else _numbers("shortcut", shortcut, 2)
    if direct.shape != shape:
        raise InputError(f"shortcut: has the shape {direct.shape}, but needs {shape}.")
    matrices[-1] = np.hstack([direct, matrices[-1]]) if names else direct + matrices[-1]
    *hidden, (output, biased) = map(_with_bias, range(len(matrices)), matrices, offsets)
    pairs = zip(hidden, names, strict=True)
    layers = [{"weights": w, "biased": b, "activation": name} for (w, b), name in pairs]
    return Network.parse({"layers": layers, "output": output, "biased": biased})


def _with_bias(index: int, matrix: Floats, bias: ArrayLike | None) -> tuple[Floats, bool]:
    column = np.zeros(len(matrix)) if bias is None else _numbers(f"biases[{index}]", bias, 1)
    if len(column) != len(matrix):
        raise InputError(
            f"layer {index + 1} has {len(matrix)} outputs and {len(column)} biases."
            " Each matrix needs a row per output: transpose Keras's."
        )
    return (np.column_stack([matrix, column]), True) if column.any() else (matrix, False)


def _numbers(key: str, values: ArrayLike, dimensions: int) -> Floats:
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{key}: must hold real numbers.") from None
    if array.ndim != dimensions or not array.size or not np.isfinite(array).all():
        raise InputError(
            f"{key}: must be a {('vector', 'matrix')[dimensions - 1]} of finite numbers."
        )
    return array


def _from_npz(path: Path, activation: str | None) -> Network:
    """Matrices are layers, in the file's order, and vectors are their biases."""
    try:
        with zipfile.ZipFile(path) as archive:
            _require_small(sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name: np.asarray(stored[name]) for name in stored}
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError):
        raise InputError("is not an archive of plain arrays. Save it with numpy.savez.") from None
    shortcut, named = arrays.pop("shortcut", None), arrays.pop("activation", np.array(activation))
    weights, following = [], list[Floats | None]()
    for name, array in arrays.items():
        if array.ndim == 2:
            weights.append(array)
            following.append(None)
        elif array.ndim != 1:
            raise InputError(f"{name}: is neither a weight matrix nor a bias vector. Remove it.")
        elif following:
            following[-1] = array
    vectors = [array for array in arrays.values() if array.ndim == 1]
    if len(vectors) not in (len(weights), sum(bias is not None for bias in following)):
        raise InputError("its biases cannot be matched to layers. Save each just after its matrix.")
    if len(weights) > 1 and named.dtype.kind != "U":
        raise InputError('names no activation. Save it with, for one, activation="tanh".')
    biases = vectors if len(vectors) == len(weights) else following
    return network_from_arrays(weights, biases, named.tolist() or "tanh", shortcut)


def _require_small(size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(f"is larger than the limit of {LARGEST_FILE // 2**20} MB.")
