"""Dense indices for strings, stored in plain arrays so that processes can share them through a mapped file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    compute_offsets,
    grow_array,
    inline_kernel,
    kernel,
    pad_spare_rows,
)

_MAX_CACHED_NAMES = 1 << 16
# Larger lookups bypass the cache, which they would flush.
_MAX_CACHED_LOOKUP = 4096


class IdTable(Sequence[str]):
    """An append-only sequence of distinct names with a hash index. Has the read and add methods of `IdIndex`.

    Name i is the UTF-8 `text[offsets[i]:offsets[i + 1]]`, and `slots` is an open-addressing table of indices.
    """

    _slots: Array

    def __init__(self, names: Iterable[str] = ()) -> None:
        """Assign indices in the order of `names`. A repeated name keeps its position, and maps to the first."""
        self._text, self._offsets = _encode_names(names if isinstance(names, list) else list(names))
        self._count = len(self._offsets) - 1
        self._cache: dict[str, int] = {}
        self._rebuild_slots()

    @classmethod
    def from_state_dict(cls, state: StateDict) -> "IdTable":
        """Wrap the arrays of `state` without copying. Read-only arrays are copied by the first append."""
        table = cls.__new__(cls)
        table._text, table._offsets, table._slots = state["text"], state["offsets"], state["slots"]
        table._count, table._cache = int(state["count"][0]), {}
        return table

    def get_state_dict(self) -> StateDict:
        offsets = self._offsets[: self._count + 1]
        return {
            "text": pad_spare_rows(self._text[: offsets[-1]]),
            "offsets": pad_spare_rows(offsets),
            "slots": self._slots,
            "count": np.array([self._count]),
        }

    @property
    def names(self) -> Sequence[str]:
        return self

    @property
    def indices(self) -> Mapping[str, int]:
        return _IndexView(self)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.get_names(np.arange(*index.indices(self._count)))
        index = range(self._count)[index]
        return str(self._text.data[self._offsets[index] : self._offsets[index + 1]], "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        offsets = self._offsets[: self._count + 1].tolist()
        data = self._text[: offsets[-1]].tobytes()
        return (data[start:end].decode("utf-8", "surrogatepass") for start, end in pairwise(offsets))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find_index(name) >= 0

    def get_names(self, indices: Array) -> list[str]:
        data, starts, ends = self._text.data, self._offsets[indices], self._offsets[indices + 1]
        return [
            str(data[start:end], "utf-8", "surrogatepass")
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]

    def find_index(self, name: str) -> int:
        """Return the index of `name`, or -1."""
        if (index := self._cache.get(name)) is None:
            index = int(self.find_indices([name])[0])
        return index

    def find_indices(self, names: Sequence[str]) -> Array:
        """Return the int32 index of each of `names`, or -1. Another `IdTable` is compared without decoding."""
        if isinstance(names, IdTable):
            return self._find_encoded(names._text, names._offsets[: len(names) + 1])
        if len(names) > _MAX_CACHED_LOOKUP:
            return self._find_encoded(*_encode_names(names))
        cache = self._cache
        try:
            return np.fromiter(map(cache.__getitem__, names), np.int32, len(names))
        except KeyError:
            indices = self._find_encoded(*_encode_names(names))
        if len(cache) > _MAX_CACHED_NAMES:
            cache.clear()
        cache.update(zip(names, indices.tolist(), strict=True))
        return indices

    def add_names(self, names: Sequence[str]) -> Array:
        """Return the index of each of `names`, appending those that have none."""
        indices = self.find_indices(names)
        if len(positions := np.flatnonzero(indices < 0)):
            new: dict[str, int] = {}
            indices[positions] = [
                new.setdefault(names[position], self._count + len(new)) for position in positions.tolist()
            ]
            self._append_encoded(*_encode_names(list(new)))
            # Replaces the cached misses.
            self._cache.update((name, new[name]) for name in self._cache.keys() & new.keys())
        return indices

    def _append_encoded(self, text: Array, offsets: Array) -> None:
        first, end = self._count, self._count + len(offsets) - 1
        used = int(self._offsets[first])
        self._text = np.require(grow_array(self._text, used + len(text)), requirements="W")
        self._offsets = np.require(grow_array(self._offsets, end + 1), requirements="W")
        self._text[used : used + len(text)], self._offsets[first : end + 1] = text, used + offsets
        self._count = end
        if 3 * end > 2 * len(self._slots):
            self._rebuild_slots()
        else:
            self._slots = np.require(self._slots, requirements="W")
            _insert_names(self._text, self._offsets, self._slots, first, end)

    def _rebuild_slots(self) -> None:
        slots = np.full(1 << (2 * self._count + 8).bit_length(), -1, np.int32)
        if self._count:
            _insert_names(self._text, self._offsets, slots, 0, self._count)
        self._slots = slots

    def _find_encoded(self, text: Array, offsets: Array) -> Array:
        indices = np.full(len(offsets) - 1, -1, np.int32)
        if self._count:
            _find_names(self._text, self._offsets, self._slots, text, offsets, indices)
        return indices


class _IndexView(Mapping[str, int]):
    _slots: Array

    def __init__(self, table: IdTable) -> None:
        self._table = table

    def __getitem__(self, name: str) -> int:
        if (index := self._table.find_index(name)) < 0:
            raise KeyError(name)
        return index

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


def _encode_names(names: Sequence[str]) -> tuple[Array, Array]:
    joined = "".join(names)
    sized = names if joined.isascii() else [name.encode("utf-8", "surrogatepass") for name in names]
    text = np.frombuffer(bytearray(joined, "utf-8", "surrogatepass"), np.uint8)
    return text, compute_offsets(np.fromiter(map(len, sized), np.int64, len(names)))


@inline_kernel
def _find_name_slot(text: Array, offsets: Array, slots: Array, name: Array) -> np.uint64:
    """Return the slot of `name`, or its insertion slot. The hash is FNV-1a, and is part of the stored format."""
    hashed, mask = np.uint64(0xCBF29CE484222325), np.uint64(len(slots) - 1)
    for byte in name:
        hashed = (hashed ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    slot = (hashed ^ hashed >> np.uint64(32)) & mask
    while slots[slot] >= 0:
        start = offsets[slots[slot]]
        is_equal = offsets[slots[slot] + 1] - start == len(name)
        for index in range(len(name) if is_equal else 0):
            is_equal &= text[start + index] == name[index]
        if is_equal:
            break
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _insert_names(text: Array, offsets: Array, slots: Array, first: int, end: int) -> None:
    for index in range(first, end):
        slot = _find_name_slot(text, offsets, slots, text[offsets[index] : offsets[index + 1]])
        if slots[slot] < 0:
            slots[slot] = index


@kernel
def _find_names(
    text: Array, offsets: Array, slots: Array, query_text: Array, query_offsets: Array, indices: Array
) -> None:
    for query in range(len(indices)):
        name = query_text[query_offsets[query] : query_offsets[query + 1]]
        indices[query] = slots[_find_name_slot(text, offsets, slots, name)]
