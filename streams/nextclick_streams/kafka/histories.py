"""Replicates visitor records between shards.

A user id and its device ids may hash to different shards. A shard that updates a user's record sends it to the
others. The user's home shard receives updates from all devices, and forwards what the sender lacked.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from confluent_kafka import Message

from nextclick_streams.formats import decode_versioned
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import Shard, ShardStep, compute_shard_index
from nextclick_streams.sessions.visitors import VisitorRecord

log = logging.getLogger("nextclick.worker")

FORMAT = 1
WARM_START_SENDER = -1
# In a keyed topic, only the external producers know each device's partition.
ANY_SHARD = "*"


class _HistoryMessage(msgspec.Struct):
    format: int
    sender: int
    record: VisitorRecord


def encode_history_messages(
    cluster: Cluster, shard_count: int, sender: int, records: Iterable[VisitorRecord]
) -> Iterator[OutputMessage]:
    """Yield a message per record. Its key lists the target shards, so that other workers skip decoding it."""
    for record in records:
        targets = {
            compute_shard_index(name, shard_count) for name in (record.id, *record.visitor.devices)
        } - {sender}
        key = ANY_SHARD if cluster.settings.keyed_by_visitor else ",".join(map(str, sorted(targets)))
        if not key:
            continue
        if len(data := msgspec.json.encode(_HistoryMessage(FORMAT, sender, record))) <= MAX_MESSAGE_BYTES:
            yield cluster.topics.histories, data, key
        else:
            log.warning("A visitor's history takes over %d bytes, and is not passed on", MAX_MESSAGE_BYTES)


class HistoryReplicator:
    def __init__(self, cluster: Cluster, shards: Mapping[int, Shard], shard_count: int) -> None:
        self._cluster, self._shards, self._shard_count = cluster, shards, shard_count
        start = min(shard.histories_offset for shard in shards.values())
        self._reader = TopicReader(cluster, cluster.topics.histories, {0: start})
        self._is_first = True
        self._received_records: dict[int, list[VisitorRecord]] = {shard_index: [] for shard_index in shards}
        for shard in shards.values():
            shard.sessionizer.drain_changed_users()

    def receive_records(self, steps: Mapping[int, ShardStep], catch_up: bool) -> None:
        """Add the received visitor records to `steps`. Call before applying them."""
        read_to_end, self._is_first = catch_up or self._is_first, False
        for message in self._reader.read_to_end() if read_to_end else self._reader.poll_messages():
            self._dispatch_message(message, steps)
        for step in steps.values():
            step.histories_offset = self._reader.positions[0]

    def build_messages(self) -> Iterator[OutputMessage]:
        """Yield the messages for changed visitor records. Call after applying the steps."""
        for shard_index, shard in self._shards.items():
            sessionizer, received, self._received_records[shard_index] = (
                shard.sessionizer,
                self._received_records[shard_index],
                [],
            )
            users = dict.fromkeys(sessionizer.drain_changed_users())
            for remote in received:
                users |= {
                    local.id: None
                    for local in sessionizer.export_visitors([remote.id])
                    if _has_additional_data(local, remote)
                }
            yield from encode_history_messages(
                self._cluster, self._shard_count, shard_index, sessionizer.export_visitors(users)
            )

    def close(self) -> None:
        self._reader.close()

    def _dispatch_message(self, message: Message, steps: Mapping[int, ShardStep]) -> None:
        key = (message.key() or b"").decode()
        targets = steps.keys() if key == ANY_SHARD else steps.keys() & map(int, key.split(","))
        if not (
            unread := [n for n in targets if (message.offset() or 0) >= self._shards[n].histories_offset]
        ):
            return
        sent = decode_versioned(
            message.value() or b"", _HistoryMessage, FORMAT, "A visitor's record in Kafka"
        )
        home_shard = compute_shard_index(sent.record.id, self._shard_count)
        for shard_index in unread:
            is_target = key != ANY_SHARD or sent.sender == WARM_START_SENDER or shard_index == home_shard
            if shard_index != sent.sender and (
                is_target or self._shards[shard_index].sessionizer.has_visitor(sent.record.id)
            ):
                steps[shard_index].visitors.append(sent.record)
                if shard_index == home_shard and sent.sender != WARM_START_SENDER:
                    self._received_records[shard_index].append(sent.record)


def _has_additional_data(local: VisitorRecord, remote: VisitorRecord) -> bool:
    local_state, remote_state = local.visitor, remote.visitor
    return local_state.history != remote_state.history or {*local_state.bought, *local_state.devices} != {
        *remote_state.bought,
        *remote_state.devices,
    }
