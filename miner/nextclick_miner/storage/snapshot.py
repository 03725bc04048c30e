"""Serializable snapshots of compact patterns, for a trainer on another machine."""

from typing import Protocol

from msgspec import Struct

from nextclick_miner.graphlets.shapes import NO_PATTERNS, PatternTable
from nextclick_miner.storage.serialization import decode_state, encode_state, read_format

_FORMAT = 1


class PatternSource(Protocol):
    """A `Miner` or a `PatternSnapshot`."""

    min_support: int

    def get_compact_patterns(self, attribute: str) -> PatternTable: ...


class PatternSnapshot(Struct):
    min_support: int
    tables: dict[str, PatternTable] = {}
    format: int = _FORMAT

    def get_compact_patterns(self, attribute: str) -> PatternTable:
        return self.tables.get(attribute, NO_PATTERNS)

    def to_bytes(self) -> bytes:
        return encode_state(self)

    def merge_bytes(self, dump: bytes) -> None:
        """Replace the tables of the attributes in the serialized snapshot `dump`, and keep the others."""
        read_format(dump, _FORMAT, "A miner's snapshot of patterns")
        self.tables |= decode_state(dump, PatternSnapshot).tables
