"""Synchronizes a process's catalogue with the topics.

Compaction retains only an item's last message, which may be a patch, and soon drops tombstones. So the learner
writes each item's merged state to the items topic, with the offsets that it reflects. A process loads that
state, then consumes the catalogue topic from those offsets.
"""

import heapq
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from itertools import batched
from typing import Any

import msgspec
from confluent_kafka import Message

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.feed import COMPLETE_MARKER_ID, build_feed_trailer
from nextclick.runtimes.kafka.catalog.records import CatalogOffsets, ItemRecord, build_seen_record
from nextclick.runtimes.kafka.messages import decode_message
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster
from nextclick_streams.kafka.router import get_native_header
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.registry import prepend_schema_id
from nextclick_streams.reject import RejectMessage, build_reject_message

log = logging.getLogger("nextclick.items")

# The interval between checks for new partitions and for a recreated catalogue topic.
DISCOVER_SECONDS = 5.0
ENTRIES_PER_LOCK = 1000


class CatalogReader:
    """Applies the topics to `catalog` under `lock`. Not thread-safe."""

    def __init__(
        self,
        cluster: Cluster,
        settings: InputSettings,
        catalog: Catalog,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        self.catalog = catalog
        self._cluster, self._topics, self._lock = cluster, cluster.topics, lock or nullcontext()
        self._mapper, self._native = EventMapper(settings), EventMapper(InputSettings())
        self._records = self._entries = TopicReader(cluster, self._topics.items, {})
        self._reload_catalog()

    def poll(self, seconds: float = 0) -> None:
        self._discover_partitions()
        self._apply_catalog_messages(self._entries.poll_messages(seconds))
        self._apply_item_records(self._records.poll_messages())

    def catch_up(self, await_transactions: bool = False) -> None:
        self._discover_partitions()
        self._apply_catalog_messages(self._entries.read_to_end())
        self._apply_item_records(self._records.read_to_end(await_transactions=await_transactions))

    def close(self) -> None:
        self._records.close()
        if self._entries is not self._records:
            self._entries.close()

    def _reload_catalog(self) -> None:
        records = TopicReader(self._cluster, self._topics.items)
        stored = _decode_records(records.read_to_end())
        topic, topic_id = self._topics.catalog, self._cluster.get_topic_id(self._topics.catalog)
        self._stored = next((record.offsets for record in reversed(stored) if record.offsets), None)
        starts = self._stored.by_partition if self._stored and self._stored.topic_id == topic_id else {}
        entries = TopicReader(
            self._cluster, topic, {n: starts.get(n, 0) for n in self._cluster.list_partitions(topic)}
        )
        backlog = list(entries.read_to_end())
        self.close()
        self._records, self._entries, self._topic_id = records, entries, topic_id
        self._discovered = time.monotonic()
        # Buffered, so that a schema registry outage does not lose messages.
        self._unread: deque[Message] = deque()
        # The offsets that the catalogue reflects, by partition.
        self.positions: dict[int, int] = dict.fromkeys(entries.positions, 0) | starts
        with self._lock:
            self._load_records(stored)
            self._apply_catalog_messages(backlog)

    def _load_records(self, records: list[ItemRecord]) -> None:
        catalog = self.catalog
        if seeds := [record.seed for record in records if record.seed]:
            known = {*catalog.get_item_ids(), *catalog.unavailable}
            catalog.upsert_entries([seed for seed in seeds if seed.item_id not in known])
        catalog.upsert_entries(record.entry for record in records if record.entry)
        catalog.update_from_clicks(record.seen for record in records if record.seen)
        for key, item_id in (record.row for record in records if record.row):
            self._mapper.restore_key(key, item_id)

    def _apply_item_records(self, messages: Iterable[Message]) -> None:
        records = _decode_records(messages)
        if any(record.offsets and record.offsets.warm_start for record in records):
            self._reload_catalog()
        elif seen := [record.seen for record in records if record.seen]:
            with self._lock:
                self.catalog.update_from_clicks(seen)

    def _discover_partitions(self) -> None:
        if time.monotonic() - self._discovered < DISCOVER_SECONDS:
            return
        topic = self._topics.catalog
        if self._cluster.get_topic_id(topic) != self._topic_id:
            log.warning("%s was deleted and made again. Items stay as they are until it updates them", topic)
            self._reload_catalog()
        elif added := set(self._cluster.list_partitions(topic)) - self._entries.positions.keys():
            log.info("Reading the new partitions %s of %s", sorted(added), topic)
            self._entries.add_partitions(dict.fromkeys(added, 0))
        self._discovered = time.monotonic()

    def _apply_catalog_messages(self, messages: Iterable[Message]) -> None:
        # Adding partitions moves keys between them, so only timestamps give the order.
        by_partition = defaultdict(list)
        for message in messages:
            by_partition[message.partition()].append(message)
        self._unread.extend(heapq.merge(*by_partition.values(), key=lambda message: message.timestamp()[1]))
        changes: list[CatalogEntry] = []
        try:
            while self._unread:
                changes += self._parse_entries(self._unread[0])
                self._unread.popleft()
        finally:
            for part in batched(changes, ENTRIES_PER_LOCK, strict=False):
                with self._lock:
                    self._upsert_entries(part)
                time.sleep(1e-4)  # locks are not fair: yield, or waiting requests starve
        self.positions = dict(self._entries.positions)

    def _upsert_entries(self, entries: Sequence[CatalogEntry]) -> None:
        self.catalog.upsert_entries(entries)

    def _parse_entries(self, message: Message) -> list[CatalogEntry]:
        try:
            return self._map_message(message)
        except Rejected:
            return []

    def _map_message(self, message: Message) -> list[CatalogEntry]:
        is_native = get_native_header(message.headers()) is not None  # type: ignore[arg-type]
        value = prepend_schema_id(message.value(), message.headers())  # type: ignore[arg-type]
        return (self._native if is_native else self._mapper).map_entries(value, _get_key(message))


class CatalogWriter(CatalogReader):
    """The learner's `CatalogReader`, which also produces the merged item state and the rejects."""

    def __init__(
        self,
        cluster: Cluster,
        settings: InputSettings,
        catalog: Catalog,
        lock: AbstractContextManager[Any],
        rejected_until: dict[int, int],
    ) -> None:
        """`rejected_until` maps partitions to the offsets up to which rejects were written.

        It applies only if the items topic has no offsets record.
        """
        self.rejects: list[RejectMessage] = []
        self._changed: set[str] = set()
        self._keys: set[bytes] = set()
        super().__init__(cluster, settings, catalog, lock)
        if self._stored is None:
            self.rejects = [
                each for each in self.rejects if each.offset >= rejected_until.get(each.partition, 0)
            ]
        if self._stored is None and COMPLETE_MARKER_ID in self._changed and catalog.complete:
            # A full feed sent before the first learner started could not delete items known only to its state
            # directory.
            missing_ids = [
                item
                for item in catalog.get_item_ids()
                if catalog.has_entry(item) and item not in self._changed
            ]
            with lock:
                catalog.upsert_entries(build_feed_trailer(missing_ids))

    @property
    def has_pending_records(self) -> bool:
        """Whether `drain_records` has anything to write."""
        return self._stored is None or bool(self._changed or self._keys or self.rejects)

    def drain_records(self, now_ms: int) -> Iterator[OutputMessage]:
        """Yield the pending records. Write them in one transaction, and create a new writer if it fails."""
        topic, catalog, is_first = self._topics.items, self.catalog, self._stored is None
        entries = catalog.get_compacted_entries(None if is_first else self._changed)
        for entry in entries:
            # An empty list, unlike None, also clears the aliases of a catalogue that was restored from disk.
            data = msgspec.json.encode(
                ItemRecord(entry=msgspec.structs.replace(entry, aliases=entry.aliases or []))
            )
            if len(data) > MAX_MESSAGE_BYTES:
                log.warning("The attributes of %r are too large to keep across a restart", entry.item_id)
                data = msgspec.json.encode(ItemRecord(entry=msgspec.structs.replace(entry, attributes={})))
            yield topic, data, f"entry/{entry.item_id}"
        if is_first:
            click_only_ids = sorted({*catalog.get_item_ids()} - {entry.item_id for entry in entries})
            rows = catalog.get_field_rows(click_only_ids, catalog.all_attributes)
            for item_id, attributes in zip(click_only_ids, rows, strict=True):
                yield from build_seen_record(topic, item_id, now_ms, attributes)
        for key in self._keys:
            known = self._mapper.get_item_id_for_key(key)
            row = None if known is None else msgspec.json.encode(ItemRecord(row=(key, known)))
            yield topic, row, f"row/{sha256(key).hexdigest()}"
        yield from ((self._topics.rejects, msgspec.json.encode(each), None) for each in self.rejects)
        self._stored = CatalogOffsets(self._topic_id, self.positions, warm_start=is_first)
        yield topic, msgspec.json.encode(ItemRecord(offsets=self._stored)), "offsets"
        self._changed, self._keys, self.rejects = set(), set(), []

    def _apply_item_records(self, messages: Iterable[Message]) -> None:
        records = _decode_records(messages)
        with self._lock:
            self.catalog.update_from_clicks(record.seen for record in records if record.seen)

    def _upsert_entries(self, entries: Sequence[CatalogEntry]) -> None:
        try:
            self.catalog.validate_entries(entries)
        except UserError as error:
            log.error("Entries of %s are stored only in part: %s", self._topics.catalog, error)
        super()._upsert_entries(entries)

    def _parse_entries(self, message: Message) -> list[CatalogEntry]:
        key = _get_key(message) or b""
        before = self._mapper.get_item_id_for_key(key)
        try:
            entries = self._map_message(message)
        except Rejected as error:
            location = message.topic() or "", message.partition() or 0, message.offset() or 0
            self.rejects.append(build_reject_message(*location, message.value(), error))
            return []
        self._changed.update(entry.item_id for entry in entries)
        if self._mapper.get_item_id_for_key(key) != before:
            self._keys.add(key)
        return entries


def _get_key(message: Message) -> bytes | None:
    return prepend_schema_id(message.key(), message.headers(), "__key_schema_id")  # type: ignore[arg-type]


def _decode_records(messages: Iterable[Message]) -> list[ItemRecord]:
    return [decode_message(value, ItemRecord) for message in messages if (value := message.value())]
