"""MessagePack serialization of stored state, with numpy arrays as (dtype, shape, bytes). Uses no pickle."""

from typing import Self

import msgspec
import numpy as np


class StoreError(ValueError):
    """Stored state is unusable. The message gives the location, the cause and the fix."""


class _FormatHeader(msgspec.Struct):
    format: int


class SparseCounts(msgspec.Struct):
    """A count array stored as its non-zero cells."""

    shape: tuple[int, ...]
    cells: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_dense(cls, counts: np.ndarray) -> Self:
        cells = np.flatnonzero(counts)
        return cls(counts.shape, downcast_integers(cells), downcast_integers(counts.ravel()[cells]))

    def to_dense(self) -> np.ndarray:
        counts = np.zeros(self.shape, np.int32)
        counts.flat[self.cells] = self.counts
        return counts


def check_format(description: str, stored: int, max_supported: int) -> int:
    if stored > max_supported:
        raise StoreError(
            f"{description} has format {stored}, and this nextclick reads up to {max_supported}; upgrade nextclick"
        )
    return stored


def read_format(data: bytes, max_supported: int, description: str) -> int:
    """Return the `format` field of `data`. Raise `StoreError` if it exceeds `max_supported`."""
    return check_format(description, decode_state(data, _FormatHeader).format, max_supported)


def encode_state(state: object) -> bytes:
    return msgspec.msgpack.encode(
        state, enc_hook=lambda array: (array.dtype.str, array.shape, array.tobytes())
    )


def decode_state[T](data: bytes, state_type: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=state_type, dec_hook=lambda _, parts: _decode_array(*parts))


def downcast_integers(integers: np.ndarray) -> np.ndarray:
    """Cast `integers` to the smallest signed dtype that holds them, for storage."""
    largest = max(int(integers.max(initial=0)) + 1, -int(integers.min(initial=0)))
    return integers.astype(np.min_scalar_type(-largest))


def _decode_array(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    # Copy, because the kernels accept only writable arrays.
    return np.frombuffer(data, dtype).reshape(shape).copy()
