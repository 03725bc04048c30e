"""Array growth for all of the miner's tables and logs."""

import numpy as np


def grow_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array`, zero-padded to `length` rows."""
    larger = np.zeros((length, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
