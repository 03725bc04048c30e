"""The model file format: safetensors with a JSON `header` tensor, and a CRC-32 of the whole file as its last tensor."""

import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from nextclick_online_model.arrays import StateDict
from nextclick_online_model.settings import ModelSettings
from nextclick_streams.formats import decode_versioned

# Formats 1 and 2 have a checksum of the weights only, in the header. Later formats must keep the trailing CRC-32,
# which distinguishes a newer file from one with a corrupt format number.
FORMAT, _LAST_LEGACY_FORMAT = 3, 2
_ALIGNMENT = 64
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

ModelBuffer = bytes | bytearray | mmap.mmap


class CorruptVersionError(ValueError):
    pass


class ModelFileHeader(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    number: int
    model: ModelSettings
    # Attribute names. Formats 1 and 2 also list item ids and values here.
    names: dict[str, list[str]]
    checksum: int = 0
    # The names of the variants' models, in the order of their tensor prefixes.
    other_models: list[str] = []
    has_training_state: bool = True
    # In a serving file: the CRC-32 of the checkpoint with the same weights, if one was saved.
    checkpoint_checksum: int | None = None


class _TensorEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def encode_version(header: ModelFileHeader, state: StateDict) -> bytes:
    state = state | {"header": np.frombuffer(msgspec.json.encode(header), np.uint8)}
    # safetensors allows no gaps. This order aligns every tensor to its dtype, and embedding rows to cache lines.
    names = sorted(state, key=lambda name: (state[name].nbytes % _ALIGNMENT > 0, -state[name].itemsize, name))
    entries, end = {}, 0
    for name, array in [*((name, state[name]) for name in names), ("~crc32", np.zeros(4, np.uint8))]:
        entries[name] = _TensorEntry(
            _DTYPE_NAMES[array.dtype], [*array.shape], (end, end := end + array.nbytes)
        )
    table = msgspec.json.encode(entries)
    table += b" " * (-(8 + len(table)) % _ALIGNMENT)
    parts: list[bytes | memoryview] = [
        len(table).to_bytes(8, "little"),
        table,
        *(_get_bytes(state[name]) for name in names),
    ]
    return b"".join([*parts, _compute_checksum(parts).to_bytes(4, "little")])


def decode_version(data: ModelBuffer) -> tuple[ModelFileHeader, StateDict]:
    """Verify `data` and return its tensors, which are writable views of it, or of a copy if it is `bytes`."""
    view = memoryview(bytearray(data) if isinstance(data, bytes) else data)
    with translate_load_errors():
        start = 8 + int.from_bytes(view[:8], "little")
        state = {
            name: np.frombuffer(view[start:][slice(*entry.data_offsets)], _DTYPES[entry.dtype]).reshape(
                entry.shape
            )
            for name, entry in msgspec.json.decode(view[8:start], type=dict[str, _TensorEntry]).items()
        }
        stored_header = state.pop("header").tobytes()
    if len(view) > 4 and zlib.crc32(view[:-4]) == get_checksum(view):
        return decode_versioned(stored_header, ModelFileHeader, FORMAT, "This model"), state
    with translate_load_errors():
        header = msgspec.json.decode(stored_header, type=ModelFileHeader)
    checksum = _compute_checksum([_get_bytes(state[name]) for name in sorted(state)])
    if header.format > _LAST_LEGACY_FORMAT or header.checksum != checksum:
        raise CorruptVersionError("the model file does not match its checksum")
    return header, state


def get_checksum(data: ModelBuffer | memoryview) -> int:
    return int.from_bytes(data[-4:], "little")


def validate_weights(state: StateDict) -> None:
    if not all(np.isfinite(array).all() for array in state.values() if array.dtype.kind == "f"):
        raise CorruptVersionError("the model file holds weights that are not finite")


def map_file(path: Path, min_mapped_bytes: int = 1) -> ModelBuffer:
    """Map `path` copy-on-write: processes share its pages, and a write changes a private copy of one page."""
    try:
        with path.open("rb") as file:
            # Windows cannot delete or replace a mapped file.
            if os.name == "posix" and os.fstat(file.fileno()).st_size >= min_mapped_bytes:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            return file.read()
    except FileNotFoundError:
        raise CorruptVersionError("its file is missing") from None


@contextmanager
def translate_load_errors() -> Iterator[None]:
    """Report missing or malformed tensors, which the checksum of formats 1 and 2 does not detect, as corruption."""
    try:
        yield
    except (LookupError, ValueError, TypeError, OverflowError) as error:
        if type(error) is not ValueError and type(error).__module__.startswith("nextclick"):
            raise
        raise CorruptVersionError(f"the model file is truncated or corrupt ({error!r})") from None


def _get_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _compute_checksum(parts: list[bytes | memoryview]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
