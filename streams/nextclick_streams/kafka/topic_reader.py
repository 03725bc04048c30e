"""Reads a topic without joining a consumer group."""

import time
from collections.abc import Iterator, Mapping
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from nextclick_streams.kafka.cluster import Cluster, close_client

STALL_TIMEOUT_SECONDS = 60


class TopicReader:
    """Reads `topic` from `offsets`, keyed by partition. The default is all partitions from the beginning."""

    def __init__(self, cluster: Cluster, topic: str, offsets: Mapping[int, int] | None = None) -> None:
        self.cluster = cluster
        self.topic = topic
        # Next offset to read, by partition.
        self.positions: dict[int, int] = {}
        self.consumer = cluster.create_consumer()
        self.add_partitions(dict.fromkeys(cluster.list_partitions(topic), 0) if offsets is None else offsets)
        self._errors: list[KafkaError] = []
        self.at_end: set[int] = set()  # partitions whose last event was end-of-partition

    def add_partitions(self, offsets: Mapping[int, int]) -> None:
        """Also read the partitions in `offsets`."""
        self.positions |= offsets
        topic_partitions = [
            TopicPartition(self.topic, n, start or OFFSET_BEGINNING) for n, start in offsets.items()
        ]
        self.consumer.incremental_assign(topic_partitions)

    def poll_messages(self, timeout_seconds: float = 0, limit: int = 10_000) -> list[Message]:
        """Wait up to `timeout_seconds` for a message, and return up to `limit` available messages."""
        if self._errors:
            raise KafkaException(self._errors.pop())
        events = self.consumer.consume(limit, 0)
        if not events and timeout_seconds and (first := self.consumer.poll(timeout_seconds)) is not None:
            events = [first, *self.consumer.consume(limit - 1, 0)] if limit > 1 else [first]
        messages = []
        last: dict[int, Message] = {}
        for event in events:
            if (error := event.error()) is None:
                messages.append(event)
            elif error.code() != KafkaError._PARTITION_EOF:
                # Deferred to the next call, so that the other messages of this batch are not lost.
                self._errors.append(error)
                continue
            last[event.partition()] = event  # type: ignore[index]
        for partition, event in last.items():
            # The end-of-partition event also skips transaction markers, which occupy offsets but are not delivered.
            is_end = event.error() is not None
            self.positions[partition] = (event.offset() or 0) + (not is_end)
            (self.at_end.add if is_end else self.at_end.discard)(partition)
        return messages

    def read_to_end(self, *, await_transactions: bool = False) -> Iterator[Message]:
        """Yield all committed messages. `await_transactions` also waits for open transactions to finish."""
        end_offsets = self.cluster.get_end_offsets(
            self.topic, list(self.positions), committed=not await_transactions
        )
        return self.read_to_offsets(end_offsets)

    def read_to_offsets(self, end_offsets: Mapping[int, int], limit: int = 10_000) -> Iterator[Message]:
        last_progress_time = time.monotonic()
        while any(self.positions[partition] < end for partition, end in end_offsets.items()):
            if messages := self.poll_messages(0.2, limit):
                yield from messages
                last_progress_time = time.monotonic()
            elif time.monotonic() - last_progress_time > STALL_TIMEOUT_SECONDS:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"reading {self.topic} has stalled"))

    def get_cached_end_offset(self, partition: int) -> int:
        """Return the end offset of `partition` as of the latest fetch; negative before the first fetch."""
        return self.consumer.get_watermark_offsets(TopicPartition(self.topic, partition), cached=True)[1]

    def close(self) -> None:
        close_client(self.consumer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
