"""Array helpers of the catalogue, whose arrays may be read-only views of a stored file."""

import numpy as np

from nextclick_online_model.arrays import Array


def ensure_writable(array: Array, length: int) -> Array:
    """Return `array`, or a zero-padded copy if it is read-only or shorter than `length`."""
    if length <= len(array) and array.flags.writeable:
        return array
    copy = np.zeros((max(length, len(array)) * 5 // 4 + 16, *array.shape[1:]), array.dtype)
    copy[: len(array)] = array
    return copy


def pad_array(array: Array, length: int) -> Array:
    """Return `array`, or a zero-padded copy if it is shorter than `length`."""
    return array if length <= len(array) else ensure_writable(array, length)


def build_mask(length: int, indices: Array) -> Array:
    """Return a mask that is True at `indices`. Negative indices are ignored."""
    mask = np.zeros(length, bool)
    mask[indices[indices >= 0]] = True
    return mask
