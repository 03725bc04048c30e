"""Merges partitions of the clicks topic into one stream in event-time order.

Offset order is preserved within a partition. No record is released while a lagging partition could still
deliver an older one, so a backlog is sessionized as it would have been live.
"""

import time
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, groupby
from operator import attrgetter

from confluent_kafka import TopicPartition

from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.router import RoutedRecord, Router
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import PartitionPosition

MAX_BUFFERED_RECORDS = 30_000  # messages per partition
# How long a partition that delivers nothing may block the others.
IDLE_TIMEOUT_SECONDS = 30.0
IDLE_AT_END_TIMEOUT_SECONDS = 2.0  # its remaining offsets belong to an open transaction


class _PartitionBuffer:
    def __init__(self, start: PartitionPosition) -> None:
        self.position = start
        self.records: list[RoutedRecord] = []
        # Suffix minimum of the record times, so that a future-dated record does not block later ones.
        self.release_times: list[int] = []
        self.idle_seconds = 0.0
        self.paused = False

    def append_records(self, records: list[RoutedRecord]) -> None:
        release_times = list(accumulate(map(attrgetter("time"), reversed(records)), min))[::-1]
        first_later_index = bisect_right(self.release_times, release_times[0])
        self.release_times[first_later_index:] = (
            release_times[:1] * (len(self.release_times) - first_later_index) + release_times
        )
        self.records += records
        self.idle_seconds = 0.0

    def release_records(self, last: RoutedRecord) -> None:
        count = bisect_right(self.records, last.offset, key=attrgetter("offset"))
        del self.records[:count], self.release_times[:count]
        self.position = PartitionPosition(last.offset + 1, last.stream_time)


class PartitionMerger:
    def __init__(self, cluster: Cluster, starts: Mapping[int, PartitionPosition], router: Router) -> None:
        self._buffers = {partition: _PartitionBuffer(start) for partition, start in starts.items()}
        offsets = {partition: start.offset for partition, start in starts.items()}
        self._reader = TopicReader(cluster, cluster.topics.clicks, offsets)
        self._router = router
        self._limit = cluster.settings.batch
        self._has_more = False
        self.lag = 0
        self.caught_up = False

    @property
    def positions(self) -> dict[int, PartitionPosition]:
        """The position after the last released record, by partition."""
        return {partition: buffer.position for partition, buffer in self._buffers.items()}

    def read_records(self, timeout_seconds: float) -> list[RoutedRecord]:
        if not self._has_more:
            self._fetch_records(timeout_seconds)
        reader = self._reader
        limits, self.caught_up = [], True
        for partition, buffer in self._buffers.items():
            end = reader.get_cached_end_offset(partition)
            at_end = partition in reader.at_end
            if end < 0 or reader.positions[partition] < end:
                if buffer.idle_seconds < (IDLE_AT_END_TIMEOUT_SECONDS if at_end else IDLE_TIMEOUT_SECONDS):
                    # A full buffer is paused, so its partition's clock cannot advance.
                    limits.append(
                        buffer.records[-1].time if buffer.paused else self._router.clocks[partition].time
                    )
                self.caught_up &= at_end
            else:
                buffer.idle_seconds = 0.0
        records = self._release_records(min(limits, default=None))
        self.lag = sum(
            max(reader.get_cached_end_offset(n) - position.offset, 0)
            for n, position in self.positions.items()
        )
        self.caught_up &= not any(buffer.records for buffer in self._buffers.values())
        return records

    def prefetch_records(self) -> None:
        """Fetch and decode the next messages if `lag` exceeds one batch. Does not block or release records."""
        if self.lag > self._limit:
            self._fetch_records(0)
            self._has_more = True

    def close(self) -> None:
        self._reader.close()

    def _fetch_records(self, timeout_seconds: float) -> None:
        started = time.monotonic()
        messages = self._reader.poll_messages(timeout_seconds, self._limit)
        waited = min(time.monotonic() - started, timeout_seconds)
        for buffer in self._buffers.values():
            buffer.idle_seconds += 0 if buffer.paused else waited
        for partition, records in groupby(self._router.route_messages(messages), attrgetter("partition")):
            self._buffers[partition].append_records(list(records))

    def _release_records(self, until: int | None) -> list[RoutedRecord]:
        times: list[int] = []
        ready_records: list[RoutedRecord] = []
        for buffer in self._buffers.values():
            count = min(
                len(buffer.release_times) if until is None else bisect_right(buffer.release_times, until),
                self._limit + 1,
            )
            times += buffer.release_times[:count]
            ready_records += buffer.records[:count]
        self._has_more = len(ready_records) > self._limit
        records = [
            ready_records[index]
            for index in sorted(range(len(ready_records)), key=times.__getitem__)[: self._limit]
        ]

        newest = {record.partition: record for record in records}
        for partition, buffer in self._buffers.items():
            if last := newest.get(partition):
                buffer.release_records(last)
            if not buffer.records:
                buffer.position = PartitionPosition(
                    self._reader.positions[partition], self._router.clocks[partition].time
                )
            if buffer.paused != (
                full := len(buffer.records)
                > (MAX_BUFFERED_RECORDS // 2 if buffer.paused else MAX_BUFFERED_RECORDS)
            ):
                consumer, buffer.paused = self._reader.consumer, full
                (consumer.pause if full else consumer.resume)([TopicPartition(self._reader.topic, partition)])
        return records
