"""Applies the requests of the forget topic to a set of shards, each after the clicks that preceded it."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import DeletionRequest, PartitionPosition, Shard

# Faust never reports the offsets of transaction markers, so a partition that ends in one has to time out.
BACKLOG_IDLE_SECONDS = 30


class _PendingRequests(NamedTuple):
    requests: list[DeletionRequest]
    click_end_offsets: dict[int, int]  # of the clicks topic, when the requests were read


class DeletionQueue:
    def __init__(self, cluster: Cluster, shards: Mapping[int, Shard], shard_count: int) -> None:
        self._cluster, self._shards, self._shard_count = cluster, shards, shard_count
        start = min(shard.forget_offset for shard in shards.values())
        self._reader = TopicReader(cluster, cluster.topics.forget, {0: start})
        self._pending: deque[_PendingRequests] = deque()
        self._read_offsets: dict[int, int] = {}
        self._last_progress_time = time.monotonic()

    def drain_requests(
        self, positions: Mapping[int, PartitionPosition], caught_up: bool
    ) -> list[DeletionRequest]:
        """Return the requests that no click after `positions` precedes, since such a click would restore the id."""
        read_offsets = self._read_offsets | {partition: each.offset for partition, each in positions.items()}
        if read_offsets != self._read_offsets or not caught_up:
            self._read_offsets, self._last_progress_time = read_offsets, time.monotonic()
        if messages := self._reader.poll_messages():
            requests = [
                DeletionRequest(each.offset() or 0, _decode_text(each.value()), _decode_text(each.key()))
                for each in messages
            ]
            self._pending.append(_PendingRequests(requests, self._get_click_end_offsets()))
            self._last_progress_time = time.monotonic()
        is_idle = time.monotonic() - self._last_progress_time > BACKLOG_IDLE_SECONDS
        due: list[DeletionRequest] = []
        while self._pending and (is_idle or self._has_reached(self._pending[0].click_end_offsets)):
            due += self._pending.popleft().requests
        return due

    def close(self) -> None:
        self._reader.close()

    def _get_click_end_offsets(self) -> dict[int, int]:
        cluster, topic = self._cluster, self._cluster.topics.clicks
        partitions = [
            partition
            for partition in cluster.list_partitions(topic)
            if not cluster.settings.keyed_by_visitor or partition % self._shard_count in self._shards
        ]
        starts = cluster.get_start_offsets(topic, partitions)
        return {n: end for n, end in cluster.get_end_offsets(topic, partitions).items() if end > starts[n]}

    def _has_reached(self, end_offsets: Mapping[int, int]) -> bool:
        return all(
            self._read_offsets.get(partition, 0) >= end
            or all(shard.get_offset(partition) >= end for shard in self._shards.values())
            for partition, end in end_offsets.items()
        )


def _decode_text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
