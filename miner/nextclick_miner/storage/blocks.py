"""Session batches as the window stores them: end times and attribute values, without ids."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from nextclick_miner.storage.serialization import downcast_integers

# An item's attribute value: a string, a tuple if multi-valued, or None if missing.
Value = str | tuple[str, ...] | None
MAX_WALKS = 8


class AttributeColumn(NamedTuple):
    """One dictionary-encoded attribute of a block's clicks.

    Multi-valued items produce several walks: walk w uses each item's value w, or its last value if it has
    fewer.
    """

    labels: list[str]  # sorted
    codes: np.ndarray  # [clicks, walks]: indices into labels, or -1

    @classmethod
    def from_values(cls, values: Sequence[Value]) -> Self:
        # Index values in order of first occurrence, so that each click needs only one lookup.
        distinct = defaultdict[Value, int](count().__next__)
        value_indices = np.fromiter(map(distinct.__getitem__, values), np.intp, len(values))
        multi_values = [value for value in distinct if type(value) is tuple]
        texts = (
            set(distinct)
            .difference(multi_values, (None, ""))
            .union(*(value[:MAX_WALKS] for value in multi_values))
        )
        labels: list[str] = sorted(texts)  # type: ignore[arg-type]
        code_of: dict[Value, int] = dict(zip(labels, range(len(labels)), strict=True))
        code_of[None] = code_of[""] = -1
        code_of.update(zip(multi_values, range(len(labels), len(labels) + len(multi_values)), strict=True))
        codes = np.fromiter(map(code_of.__getitem__, distinct), np.int32, len(distinct))[value_indices]
        if not multi_values:
            return cls(labels, codes[:, None])
        walks = range(min(max(map(len, multi_values)), MAX_WALKS))
        rows = [[code_of[value[min(walk, len(value) - 1)]] for walk in walks] for value in multi_values]
        singles = np.arange(len(labels)).repeat(len(walks)).reshape(-1, len(walks))
        return cls(labels, np.vstack([singles, rows, [-1] * len(walks)]).astype(np.int32)[codes])

    def get_distinct_mask(self) -> np.ndarray:
        """Return bool[clicks, walks], true where a value is present and differs from the previous walk's."""
        distinct = self.codes >= 0
        distinct[:, 1:] &= self.codes[:, 1:] != self.codes[:, :-1]
        return distinct

    def decode_values(self) -> list[Value]:
        return [
            tuple(self.labels[code] for code in codes) if codes[0] >= 0 else None
            for codes in self.codes.tolist()
        ]


class SessionBlock(Struct, array_like=True):
    """A batch of sessions. Session s owns rows offsets[s]:offsets[s + 1] of each column."""

    ends: np.ndarray  # int64[S]
    offsets: np.ndarray  # int64[S + 1]
    columns: dict[str, AttributeColumn]

    @classmethod
    def from_values(
        cls, ends: Sequence[int], offsets: np.ndarray, values: Mapping[str, Sequence[Value]]
    ) -> Self:
        offsets = np.array(offsets, np.int64)
        # The kernels do no bounds checking.
        if len(offsets) != len(ends) + 1 or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("offsets must start at 0, be non-decreasing and have len(ends) + 1 entries")
        if any(len(column) != offsets[-1] for column in values.values()):
            raise ValueError("every attribute needs one value per click")
        return cls(
            np.array(ends, np.int64),
            offsets,
            {name: AttributeColumn.from_values(column_values) for name, column_values in values.items()},
        )

    @classmethod
    def from_blocks(cls, blocks: Sequence[Self]) -> Self:
        names = dict.fromkeys(name for block in blocks for name in block.columns)
        values = {
            name: [value for block in blocks for value in block._decode_attribute(name)] for name in names
        }
        lengths = np.concatenate([np.diff(block.offsets) for block in blocks])
        ends = np.concatenate([block.ends for block in blocks])
        return cls.from_values(ends.tolist(), np.append(0, lengths.cumsum()), values)

    def select_since(self, time: int) -> SessionBlock:
        """Return the sessions that ended at or after `time`, sorted by end time."""
        lengths, click_ends = np.diff(self.offsets), self.ends.repeat(np.diff(self.offsets))
        order, clicks = (
            np.argsort(ends, kind="stable")[(ends < time).sum() :] for ends in (self.ends, click_ends)
        )
        columns = {
            name: AttributeColumn(labels, codes[clicks]) for name, (labels, codes) in self.columns.items()
        }
        return SessionBlock(self.ends[order], np.append(0, lengths[order].cumsum()), columns)

    def downcast_codes(self) -> SessionBlock:
        columns = {
            name: AttributeColumn(labels, downcast_integers(codes))
            for name, (labels, codes) in self.columns.items()
        }
        return SessionBlock(self.ends, self.offsets, columns)

    def _decode_attribute(self, attribute: str) -> list[Value]:
        return (
            self.columns[attribute].decode_values()
            if attribute in self.columns
            else [None] * self.offsets[-1]
        )
