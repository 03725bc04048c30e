"""Consumer group membership, used only for partition assignment and not for reading."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from nextclick_streams.kafka.cluster import REQUEST_TIMEOUT_SECONDS, Cluster, close_client
from nextclick_streams.status import HANG_TIMEOUT_SECONDS, RoleStatus

JOIN_TIMEOUT_SECONDS = 20
# How long a rebalance waits for the current batch. A slower batch fails to commit and is reprocessed.
REVOKE_TIMEOUT_SECONDS = 3


class PartitionAssignment(NamedTuple):
    partitions: list[int]
    generation: Any


class GroupMember:
    """A group member with eager rebalancing: every rebalance first revokes all partitions.

    A dedicated thread polls the consumer, so that a restore or a checkpoint can take any time.
    """

    def __init__(
        self, cluster: Cluster, role: str, topics: Sequence[str], since_ns: int, status: RoleStatus
    ) -> None:
        self.role = role
        self.group = f"{cluster.settings.prefix}.{role}"
        self.assignment: PartitionAssignment | None = None  # None during a rebalance
        self.idle = threading.Event()  # cleared while work runs under `assignment`
        self.idle.set()
        self._topic, self._status = topics[0], status
        self._pending_partitions: list[int] | None = None
        self._changed_at = time.monotonic()
        self._failure: KafkaException | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        # Both assignors sort members by name, so a new member never displaces the active learner. Only the range
        # assignor distributes each of several topics evenly.
        overrides = {
            "group.id": self.group,
            "partition.assignment.strategy": "roundrobin" if len(topics) == 1 else "range",
            "client.id": f"{self.group}-{since_ns}",
        }
        self._consumer = cluster.create_consumer(overrides)
        self._consumer.subscribe(list(topics), self._handle_assign, self._handle_revoke, self._handle_revoke)
        self._thread = threading.Thread(target=self._run_poll_loop, name=self.group, daemon=True)
        self._thread.start()

    @property
    def is_join_timed_out(self) -> bool:
        return self.assignment is None and time.monotonic() - self._changed_at > JOIN_TIMEOUT_SECONDS

    def raise_if_failed(self) -> None:
        """Raise the polling error recorded since the last call, if any."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def get_committed_offsets(self, topic: str, partitions: Sequence[int]) -> list[TopicPartition]:
        """Return the group's offsets. The broker responds once no previous owner can still change them."""
        with self._lock:
            topic_partitions = self._consumer.committed(
                [TopicPartition(topic, n) for n in partitions], REQUEST_TIMEOUT_SECONDS
            )
        for topic_partition in topic_partitions:
            if topic_partition.error:
                raise KafkaException(topic_partition.error)
        return topic_partitions

    def close(self) -> None:
        self._closing.set()
        self._thread.join(REQUEST_TIMEOUT_SECONDS)
        close_client(self._consumer.close)

    def _run_poll_loop(self) -> None:
        while not self._closing.wait(0.03):
            if time.time() - (self._status.last_poll_time or math.inf) > HANG_TIMEOUT_SECONDS:
                continue  # without polls the consumer leaves the group, and its partitions are reassigned
            try:
                with self._lock:
                    event = self._consumer.poll(0)
                    # The generation cannot advance until a later poll revokes these partitions.
                    if self._pending_partitions is not None:
                        self.assignment = PartitionAssignment(
                            self._pending_partitions, self._consumer.consumer_group_metadata()
                        )
                        self._pending_partitions = None
                if (
                    event is not None
                    and (error := event.error())
                    and error.code() != KafkaError._PARTITION_EOF
                ):
                    raise KafkaException(error)
            except KafkaException as error:
                self._failure = error

    def _handle_assign(self, consumer: Consumer, topic_partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._pending_partitions = sorted(
            topic_partition.partition
            for topic_partition in topic_partitions
            if topic_partition.topic == self._topic
        )

    def _handle_revoke(self, consumer: Consumer, topic_partitions: list[TopicPartition]) -> None:
        self.assignment = self._pending_partitions = None
        self._changed_at = time.monotonic()
        self.idle.wait(REVOKE_TIMEOUT_SECONDS)
