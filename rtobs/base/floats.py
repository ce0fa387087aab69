"""The type of the arrays that design-time code passes around, and a limit of floating point."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
LEAST_LOGGED = 1e-37  # Near the smallest normal float32. Below it, a model's log is constant.
