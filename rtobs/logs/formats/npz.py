"""NumPy's .npz and .npy files. Arrays of objects are pickles, and are never loaded."""

from pathlib import Path

import numpy as np

from rtobs.logs.arrays import nested_frames
from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.table import RawTable


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    with path.open("rb") as file:
        loaded, remark = np.load(file, allow_pickle=False), ""
        if isinstance(loaded, np.ndarray):
            arrays = loaded if loaded.dtype.names else {"data": loaded}
        else:
            arrays = {}
            for name in loaded.files:
                try:
                    arrays[name] = loaded[name]
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    remark = f"{name!r} holds Python objects, which could run code. Save numbers."
    return read_frames(
        str(path), [*nested_frames(arrays), LogFrame.of("", {}, remark=remark)], wanted
    )
