"""The catalogue's stored format: safetensors followed by a CRC32. Formats 1 and 2 were JSON."""

import zlib
from collections.abc import Buffer

import msgspec
import numpy as np
import safetensors.numpy

from nextclick_online_model.arrays import StateDict
from nextclick_streams.errors import UserError
from nextclick_streams.events import AttributeValue
from nextclick_streams.formats import decode_versioned

FORMAT = 3
_DESCRIPTION = "The stored catalogue"
_DTYPES = {"BOOL": "?", "U8": "u1", "U32": "<u4", "I32": "<i4", "I64": "<i8"}


class CatalogHeader(msgspec.Struct, kw_only=True):
    version: int = FORMAT
    # The attribute names, in the order of their tensor prefixes.
    attributes: list[str]
    mined: list[str]
    complete: bool
    clock: int
    revision: int


class JsonCatalog(msgspec.Struct, kw_only=True):
    """Formats 1 and 2."""

    columns: dict[str, dict[str, AttributeValue]]
    # `items` maps each item id to the index in `name_sets` of its entry's attribute names.
    name_sets: list[tuple[str, ...]]
    items: dict[str, int]
    unavailable: list[str]
    described: dict[str, int]
    # Oldest first. Format 1 maps each id to a timestamp.
    deleted: list[str] | dict[str, int]
    clock: int
    revision: int
    # Absent in format 1.
    patched: list[str] = []
    complete: bool = False
    mined: list[str] = []


def encode_catalog(header: CatalogHeader, state: StateDict) -> bytes:
    arrays = state | {"header": np.frombuffer(msgspec.json.encode(header), np.uint8)}
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    return data + zlib.crc32(data).to_bytes(4, "little")


def decode_catalog(buffer: Buffer) -> tuple[CatalogHeader, StateDict] | JsonCatalog:
    """Decode any format. The arrays of format 3 are read-only views of `buffer`."""
    data = memoryview(buffer).toreadonly()
    try:
        # safetensors starts with a multiple of 8, which the byte of "{" is not.
        if data[:1] == b"{":
            return decode_versioned(bytes(data), JsonCatalog, FORMAT, _DESCRIPTION)
        if len(data) < 12 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise msgspec.DecodeError("its checksum does not match")
        state = _view_arrays(data)
        return decode_versioned(state.pop("header").tobytes(), CatalogHeader, FORMAT, _DESCRIPTION), state
    except msgspec.DecodeError as error:
        raise UserError(f"{_DESCRIPTION} is damaged ({error}). Restore it from a backup.") from None


def _view_arrays(data: memoryview) -> StateDict:
    """Parse safetensors `data` without copying, which the library does only for files."""
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*tensor["data_offsets"])], _DTYPES[tensor["dtype"]]).reshape(
            tensor["shape"]
        )
        for name, tensor in msgspec.json.decode(data[8:start]).items()
    }
