"""Replicates a store to Kafka incrementally, so that any machine can take over."""

import logging
import uuid
from collections.abc import Mapping
from itertools import chain

import msgspec
from confluent_kafka import Producer

from nextclick.runtimes.kafka.cluster.registry import (
    CHECKPOINT,
    ERASED,
    CheckpointMetadata,
    ClusterRegistry,
    ErasedOffset,
    build_announcement,
)
from nextclick.runtimes.kafka.messages import SCHEMA, VersionedMessage, decode_message
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.chunks import NamedValueAssembler, put_named_value
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader

log = logging.getLogger("nextclick.learner")

POSITION_BLOB = "kafka"
FILE_PREFIX = "file/"
WRITE_BYTES = 32 << 20


class CheckpointPosition(VersionedMessage):
    """The sessions topic and offset that a store reflects. Saved in the same batch as the patterns."""

    topic_id: str
    offset: int = 0
    event_time: int | None = None
    attribute: str | None = None  # set by miners only
    must_erase: bool = False  # whether the files or the checkpoint may still contain a deleted id
    # By shard: the reported watermark, which is None for an idle shard that never had a click, and the applied
    # offset of the forget topic.
    watermarks: dict[int, int | None] = msgspec.field(default_factory=dict)
    deletion_offsets: dict[int, int] = msgspec.field(default_factory=dict)
    # The ids of this replica of the store, and of the checkpoint that it was restored from.
    writer: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    restored_from: str | None = None

    @classmethod
    def from_store(cls, store: PatternStore) -> CheckpointPosition | None:
        data = store.get_blob(POSITION_BLOB)
        return decode_message(data, cls) if data else None

    def to_blobs(self) -> dict[str, bytes]:
        return {POSITION_BLOB: msgspec.json.encode(msgspec.structs.replace(self, schema=SCHEMA))}

    def is_descendant_of(self, checkpoint: CheckpointMetadata) -> bool:
        """Return whether the store contains `checkpoint` and tracks the changes since."""
        is_related = checkpoint.writer == self.writer or checkpoint.id == self.restored_from
        return is_related and self.offset >= checkpoint.offset


class CheckpointManager:
    """Manages one store's checkpoints in one partition.

    Create it after fencing earlier writers and refreshing `registry`.
    """

    def __init__(
        self, cluster: Cluster, registry: ClusterRegistry, partition: int, attribute: str | None = None
    ) -> None:
        self._cluster, self._topic, self._partition = cluster, cluster.topics.checkpoints, partition
        self._previous = found = registry.checkpoints.get(partition)
        self.latest = found if found and found.attribute == attribute else None

    def upload_checkpoint(
        self,
        producer: Producer,
        store: PatternStore,
        position: CheckpointPosition,
        files: Mapping[str, bytes] = {},
    ) -> None:
        """Upload the last saved state of `store` in the open transaction.

        After the commit, the caller must mark the store as uploaded.
        """
        large = dict(self._previous.large_values) if self._previous else {}
        # Clear a partition that stored another attribute.
        stale = dict.fromkeys(self._read_value_names()) if self._previous and not self.latest else {}
        changes = store.iter_unreplicated(full_snapshot=self.latest is None)
        for name, value in chain(
            stale.items(), changes, ((FILE_PREFIX + name, data) for name, data in files.items())
        ):
            previous_chunk_count = large.pop(name, 1)
            if (
                chunk_count := put_named_value(
                    producer, self._topic, self._partition, name, value, previous_chunk_count
                )
            ) > 1:
                large[name] = chunk_count
        self.latest = self._previous = CheckpointMetadata(
            id=uuid.uuid4().hex,
            writer=position.writer,
            offset=position.offset,
            attribute=position.attribute,
            large_values=large,
        )
        producer.produce(*build_announcement(self._cluster, f"{CHECKPOINT}{self._partition}", self.latest))

    def confirm_erasure(self, producer: Producer, position: CheckpointPosition) -> None:
        """Announce the deletion requests that all shards have reported, and that the store no longer reflects."""
        shard_indices = self._cluster.list_partitions(self._cluster.topics.shards)
        erased = ErasedOffset(offset=min(position.deletion_offsets.get(index, 0) for index in shard_indices))
        producer.produce(*build_announcement(self._cluster, f"{ERASED}{self._partition}", erased))

    def restore_store(self, store: PatternStore) -> dict[str, bytes]:
        """Restore the latest checkpoint into the empty `store`, and return the checkpoint's files."""
        assert self.latest is not None
        log.info("Restoring %s from its checkpoint in Kafka", store.path)
        values, files = NamedValueAssembler(), {}
        batch: dict[str, bytes | None] = {}
        size, position = 0, None
        with TopicReader(self._cluster, self._topic, {self._partition: 0}) as reader:
            for name, value in filter(
                None, map(values.add_message, reader.read_to_end(await_transactions=True))
            ):
                if name.startswith(FILE_PREFIX):
                    files[name.removeprefix(FILE_PREFIX)] = value or b""
                    continue
                if name == POSITION_BLOB:  # written last, so that an interrupted restore is detectable
                    position = decode_message(value, CheckpointPosition) if value else None
                    continue
                batch[name], size = value, size + len(value or b"")
                if size > WRITE_BYTES:
                    store.write_blobs(batch)
                    batch, size = {}, 0
        store.write_blobs(batch)
        if position is None or position.offset != self.latest.offset:
            raise UserError(
                f"The checkpoint in partition {self._partition} of {self._topic} is incomplete. Start on the "
                "state directory of the process that wrote it, or on a backup that is newer than the checkpoint."
            )
        position.writer, position.restored_from = uuid.uuid4().hex, self.latest.id
        store.write_blobs(position.to_blobs())
        store.mark_replicated()
        return files

    def _read_value_names(self) -> set[str]:
        with TopicReader(self._cluster, self._topic, {self._partition: 0}) as reader:
            return {(message.key() or b"").decode().rpartition("#")[0] for message in reader.read_to_end()}
