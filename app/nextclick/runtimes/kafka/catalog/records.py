"""Records of the items topic: item data that the catalogue topic's messages do not provide."""

import logging
from collections.abc import Iterable, Iterator

import msgspec

from nextclick.runtimes.kafka.messages import VersionedMessage
from nextclick_streams.events import AttributeValue, CatalogEntry, Click
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES
from nextclick_streams.kafka.topics import HOUR_MS

log = logging.getLogger("nextclick.items")

MAX_CACHED_ITEMS = 200_000


class CatalogOffsets(msgspec.Struct):
    topic_id: str
    by_partition: dict[int, int]
    # Whether the preceding entries came from a state directory, and so are new to other processes.
    warm_start: bool = False


class ItemRecord(VersionedMessage):
    """A union: exactly one field is set."""

    seen: Click | None = None  # attributes that came with a click, without its ids
    entry: CatalogEntry | None = None
    row: tuple[bytes, str] | None = None  # a message key that differs from its item id, and that id
    offsets: CatalogOffsets | None = None
    seed: CatalogEntry | None = None  # schema 1: from a warm start, and older than the catalogue topic


class ClickAttributes:
    """Broadcasts the item attributes embedded in clicks to all processes."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._written: dict[str, tuple[int, dict[str, AttributeValue]]] = {}

    def build_records(self, clicks: Iterable[Click]) -> Iterator[OutputMessage]:
        for click in clicks:
            # Rewrite hourly, so that other processes do not expire an item that still receives clicks.
            if click.attributes and self._written.get(click.item_id) != (
                latest := (click.timestamp // HOUR_MS, click.attributes)
            ):
                if len(self._written) >= MAX_CACHED_ITEMS:
                    self._written.clear()
                self._written[click.item_id] = latest
                yield from build_seen_record(self._topic, click.item_id, click.timestamp, click.attributes)


def build_seen_record(
    topic: str, item_id: str, timestamp: int, attributes: dict[str, AttributeValue]
) -> Iterator[OutputMessage]:
    data = msgspec.json.encode(ItemRecord(seen=Click(item_id, timestamp, attributes=attributes)))
    if len(data) <= MAX_MESSAGE_BYTES:
        yield topic, data, f"seen/{item_id}"
    else:
        log.warning(
            "The attributes in a click on %r take over %d bytes, and are not passed on",
            item_id,
            MAX_MESSAGE_BYTES,
        )
