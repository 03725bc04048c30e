"""Assigns each message a shard and a stream time, and decodes only the messages of owned shards."""

import time
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

from confluent_kafka import Message
from msgspec import Struct

from nextclick_streams.events import Click
from nextclick_streams.handler import ShardHandler
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.mapping.mapper import CLOCK_SKEW_MS, EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.times import EARLIEST_MS
from nextclick_streams.registry import prepend_schema_id
from nextclick_streams.reject import RejectMessage, build_reject_message
from nextclick_streams.sessions.clock import DAY_MS, StreamClock
from nextclick_streams.sessions.shard import compute_shard_index, get_visitor_key

# Header of messages that nextclick produced in its native format. Its value is the reply address, if any.
NATIVE_HEADER = "nextclick"
SHARD_BY_VISITOR = -1

Headers = Sequence[tuple[str, Any]]


class RoutedRecord(Struct, array_like=True, gc=False):
    """A message of the clicks topic. If `content` is None, it belongs to another shard and only carries time."""

    partition: int
    offset: int
    stream_time: int  # of the partition
    # Maximum of `stream_time` and the partition's last click time, so a record without clicks advances nothing.
    time: int
    visitor: str | None = None  # None if the message has no click
    shard: int = SHARD_BY_VISITOR  # SHARD_BY_VISITOR hashes each click's visitor
    content: list[Click] | RejectMessage | None = None
    reply_to: str = ""  # reply address, or ""
    # For the invalid lines of a message that also has valid ones.
    line_rejects: tuple[RejectMessage, ...] = ()


def get_native_header(headers: Headers | None) -> str | None:
    """Return the value of NATIVE_HEADER, or None for a message in an external format."""
    for name, value in headers or ():
        if name == NATIVE_HEADER:
            return (value or b"")[:100].decode(errors="replace")
    return None


class Router:
    """Routes messages to shards. `starts` maps each partition to its initial stream time."""

    def __init__(
        self,
        cluster: Cluster,
        handler: ShardHandler,
        shard_count: int,
        owned_shards: Container[int],
        starts: Mapping[int, int],
    ) -> None:
        self.clocks = defaultdict(
            StreamClock,
            {partition: StreamClock(start, last_time=start) for partition, start in starts.items()},
        )
        self._topic, self._keyed = cluster.topics.clicks, cluster.settings.keyed_by_visitor
        self._mapper, self._native_mapper, self._gap_ms = (
            handler.mapper,
            EventMapper(InputSettings()),
            handler.gap_ms,
        )
        self._shard_count, self._owned_shards = shard_count, owned_shards
        self._skips_other_shards = not self._keyed and not all(
            number in owned_shards for number in range(shard_count)
        )

    def route_messages(self, messages: Sequence[Message]) -> list[RoutedRecord]:
        """Return records in partition order. A trailing run of other shards' messages yields only its last record."""
        records = []
        last_skipped: dict[int, tuple[Message, str]] = {}
        for message in messages:
            partition: int = message.partition()  # type: ignore[assignment]
            value, native_header = message.value(), None
            if headers := message.headers():
                value, native_header = prepend_schema_id(value, headers), get_native_header(headers)  # type: ignore[arg-type]
            if self._skips_other_shards and (
                found := (
                    self._mapper if native_header is None else self._native_mapper
                ).extract_key_and_time(value)
            ):
                (visitor, timestamp), clock = found, self.clocks[partition]
                # A possibly future timestamp is left to `decode_message`, because it must not advance the clock.
                if compute_shard_index(visitor, self._shard_count) not in self._owned_shards and (
                    timestamp <= clock.time + CLOCK_SKEW_MS
                    or timestamp <= _get_arrival_time(message.timestamp()[1])
                ):
                    clock.observe_click(visitor, timestamp, self._gap_ms)
                    last_skipped[partition] = message, visitor
                    continue
            last_skipped.pop(partition, None)
            records.append(
                self.decode_message(
                    partition, message.offset() or 0, value, native_header, message.timestamp()[1]
                )
            )
        for partition, (message, visitor) in last_skipped.items():
            clock = self.clocks[partition]
            records.append(
                RoutedRecord(partition, message.offset() or 0, clock.time, clock.get_latest_time(), visitor)
            )
        return records

    def decode_message(
        self, partition: int, offset: int, value: bytes | None, native_header: str | None, sent_ms: int
    ) -> RoutedRecord:
        mapper, clock = self._mapper if native_header is None else self._native_mapper, self.clocks[partition]
        shard = partition % self._shard_count if self._keyed else SHARD_BY_VISITOR
        line_errors: list[Rejected] = []
        try:
            clicks = mapper.map_clicks(value, _get_arrival_time(sent_ms), line_errors)
        except Rejected as error:
            # Route to the visitor's shard, which may be the only one that fully decoded the message.
            found = None if self._keyed else mapper.extract_key_and_time(value)
            shard = (
                compute_shard_index(found[0], self._shard_count) if found else partition % self._shard_count
            )
            entry = build_reject_message(self._topic, partition, offset, value, error)
            return RoutedRecord(
                partition,
                offset,
                clock.time,
                clock.get_latest_time(),
                None,
                shard,
                entry,
                native_header or "",
            )
        visitor = None
        for click in clicks:
            clock.observe_click(visitor := get_visitor_key(click), click.timestamp, self._gap_ms)
        return RoutedRecord(
            partition,
            offset,
            clock.time,
            clock.get_latest_time(),
            visitor,
            shard,
            clicks,
            native_header or "",
            tuple(
                [build_reject_message(self._topic, partition, offset, value, each) for each in line_errors]
            ),
        )


def _get_arrival_time(sent_ms: int) -> int:
    """Return `sent_ms` if plausible, else the current time.

    All workers then validate clicks against the same time.
    """
    now_ms = time.time_ns() // 1_000_000
    return sent_ms if EARLIEST_MS <= sent_ms <= now_ms + DAY_MS else now_ms
