"""The records that the serving side sends to the aggregating side. Visitor ids are hashed."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Struct

from nextclick.experiments.assignment import hash_id
from nextclick_streams.formats import decode_versioned

FORMAT = 2
MAX_PLACEMENT_ITEMS = 100_000
# Default placement names. They cannot collide, since configured names contain no parentheses.
CLICK_PLACEMENT, REQUEST_PLACEMENT = "(clicks)", "(questions)"
_RESPONSE_ID = re.compile(r"[0-9a-f]{20}(?:-[0-9]+|\.(?P<variant>[\w-]*)\.(?P<placement>.*))")


class AttributionSource(NamedTuple):
    """The response that an event refers to. `variant` is None for a click's response, which uses the visitor's."""

    response_hash: int
    variant: str | None
    placement: str


class ClickRecord(Struct, array_like=True, gc=False):
    visitor: int
    timestamp: int
    type: str
    item: str | int  # "" for a view without a source; `hash_item` of the id in format 1
    revenue: float | None  # None unless it is a purchase with a readable price
    source: AttributionSource | None
    currency: str = ""


class RefundRecord(Struct, array_like=True, gc=False):
    visitor: int
    item_id: str  # "" matches any item
    amount: float
    currency: str
    purchase_time: int | None  # None if the order is unknown


class PlacementRecord(Struct):
    """The number of responses, and the number of them that contained each item id."""

    responses: int = 0
    items: dict[str, int] = {}


class ImpressionRecord(NamedTuple):
    visitor: int
    timestamp: int
    source: AttributionSource


class ShadowScore(Struct, array_like=True):
    """The next-click count (`targets`), and the hits in the shadow's list and in the served list."""

    targets: int = 0
    hits: int = 0
    shown_hits: int = 0

    def add_score(self, other: ShadowScore) -> None:
        self.targets += other.targets
        self.hits += other.hits
        self.shown_hits += other.shown_hits


class ExperimentRecords(Struct):
    format: int = FORMAT
    # The placement of the responses to `clicks`.
    placement: str = CLICK_PLACEMENT
    clicks: list[ClickRecord] = []
    impressions: list[ImpressionRecord] = []
    shadows: dict[str, ShadowScore] = {}
    unknown_ids: int = 0
    # `compute_experiment_id` of the variants under which the events were answered. None in format 1.
    experiment: int | None = None
    # The variants' models that the worker does not serve yet. No visitor is recorded until it does.
    awaited_models: list[str] = []
    refunds: list[RefundRecord] = []
    # By placement.
    recommended: dict[str, PlacementRecord] = {}

    def __bool__(self) -> bool:
        return any(
            (self.clicks, self.impressions, self.shadows, self.unknown_ids, self.refunds, self.recommended)
        )

    def delete_visitors(self, visitor_ids: Iterable[str]) -> bool:
        """Delete the records of `visitor_ids`, and return whether there were any."""
        hashes, count = set(map(hash_id, visitor_ids)), self._count_visitor_records()
        self.clicks = [record for record in self.clicks if record.visitor not in hashes]
        self.impressions = [record for record in self.impressions if record.visitor not in hashes]
        self.refunds = [record for record in self.refunds if record.visitor not in hashes]
        return self._count_visitor_records() < count

    def _count_visitor_records(self) -> int:
        return len(self.clicks) + len(self.impressions) + len(self.refunds)

    @staticmethod
    def from_bytes(data: bytes) -> ExperimentRecords:
        return decode_versioned(data, ExperimentRecords, FORMAT, "An experiment's record", msgspec.msgpack)


def delete_visitors_from_records(data: bytes, visitor_ids: Iterable[str]) -> bytes:
    """Return the serialised records without those of `visitor_ids`, or `data` itself if it has none."""
    records = ExperimentRecords.from_bytes(data)
    return msgspec.msgpack.encode(records) if records.delete_visitors(visitor_ids) else data


def hash_item(item: str | int) -> int:
    """Return a CRC-32, which only has to distinguish one visitor's items."""
    return item if isinstance(item, int) else crc32(item.encode())


def create_response_id(variant: str | None, placement: str | None) -> str:
    """Return a random id that embeds `variant` and `placement`, so that a request needs no stored state."""
    return f"{os.urandom(10).hex()}.{variant or ''}.{placement or ''}"


def parse_response_id(response_id: str) -> tuple[str | None, str | None] | None:
    """Return (variant, placement) for a request's response, (None, None) for a click's, and None if malformed."""
    if (match := _RESPONSE_ID.fullmatch(response_id)) is None:
        return None
    return match["variant"], match["placement"]
