"""Model versions in Kafka: metadata in one compacted topic, and serialized models in another."""

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
from confluent_kafka import Message, Producer

from nextclick.runtimes.kafka.cluster.producer import open_sender
from nextclick.runtimes.kafka.messages import VersionedMessage, decode_message
from nextclick.settings import Settings
from nextclick.versions import store
from nextclick.versions.store import VersionMetadata, VersionStore
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned
from nextclick_streams.kafka.blobs import Blob, CorruptBlobError, delete_blob, get_blob, put_blob
from nextclick_streams.kafka.cache import get_cache_directory
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader

PIN, VERSION, ZIPPED_CHECKPOINT = "pin", "version/", "checkpoint"


class VersionPin(VersionedMessage):
    number: int


class ZippedCheckpoint(VersionedMessage):
    """Schema 1's checkpoint: the learner's state directory as one blob, referenced from the versions topic."""

    offset: int  # in the sessions topic
    blob: Blob


class KafkaVersionStore(VersionStore):
    """`producer` is called lazily, on writes. Writing a version requires an open transaction."""

    def __init__(
        self,
        cluster: Cluster,
        producer: Callable[[], Producer] | None = None,
        cache_directory: Path | None = None,
    ) -> None:
        super().__init__(cluster.settings.keep_versions, cache_directory)
        self.zipped_checkpoint: ZippedCheckpoint | None = None
        self._cluster, self._topics, self._producer = (
            cluster,
            cluster.topics,
            producer or cluster.create_producer,
        )
        self._reader = TopicReader(cluster, cluster.topics.versions)

    def catch_up(self, await_transactions: bool = False) -> None:
        for message in self._reader.read_to_end(await_transactions=await_transactions):
            self._apply_message(message)

    def poll(self, seconds: float) -> None:
        for message in self._reader.poll_messages(seconds):
            self._apply_message(message)

    def sync_pin(self) -> None:
        """Apply only pin messages. For the learner, which writes all other messages of the topic itself."""
        for message in self._reader.poll_messages():
            if message.key() == PIN.encode():
                self._apply_message(message)

    def drop_zipped_checkpoint(self) -> None:
        if self.zipped_checkpoint:
            delete_blob(self._producer(), self._topics.blobs, self.zipped_checkpoint.blob)
            self._producer().produce(self._topics.versions, None, ZIPPED_CHECKPOINT)
            self.zipped_checkpoint = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def _put_blob(self, metadata: VersionMetadata, data: bytes) -> dict[str, Any]:
        return msgspec.structs.asdict(put_blob(self._producer(), self._topics.blobs, io.BytesIO(data)))

    def _get_blob(self, metadata: VersionMetadata) -> bytes:
        from nextclick.versions.codec import CorruptVersionError

        try:
            get_blob(self._cluster, msgspec.convert(metadata.blob, Blob), data := io.BytesIO())
        except CorruptBlobError as error:
            raise CorruptVersionError(str(error)) from None
        return data.getvalue()

    def _delete_blob(self, metadata: VersionMetadata) -> None:
        delete_blob(self._producer(), self._topics.blobs, msgspec.convert(metadata.blob, Blob))

    def _put_metadata(self, number: int, metadata: VersionMetadata | None) -> None:
        data = msgspec.json.encode(metadata) if metadata else None
        self._producer().produce(self._topics.versions, data, f"{VERSION}{number}")

    def _put_pin(self, number: int | None) -> None:
        data = None if number is None else msgspec.json.encode(VersionPin(number=number))
        self._producer().produce(self._topics.versions, data, PIN)

    def _apply_message(self, message: Message) -> None:
        key, value = (message.key() or b"").decode(), message.value()
        if key == PIN:
            self.pinned = decode_message(value, VersionPin).number if value else None
        elif key == ZIPPED_CHECKPOINT:
            self.zipped_checkpoint = decode_message(value, ZippedCheckpoint) if value else None
        elif value:
            metadata = decode_versioned(value, VersionMetadata, store.FORMAT, "The list of versions in Kafka")
            self.metadata_by_number[metadata.number] = metadata
        else:
            self.metadata_by_number.pop(int(key.removeprefix(VERSION)), None)


def get_model_cache_directory(cluster: Cluster) -> Path:
    """Return the directory in which this machine's workers of one system share their model files."""
    system = f"{cluster.properties['bootstrap.servers']}/{cluster.settings.prefix}"
    return get_cache_directory() / "models" / f"{zlib.crc32(system.encode()):08x}"


@contextmanager
def open_version_store(settings: Settings) -> Iterator[KafkaVersionStore]:
    """Open the version store for operator commands. Pin changes are flushed to Kafka on exit."""
    cluster = Cluster(settings.kafka)
    with open_sender(cluster) as sender:
        if not cluster.list_partitions(cluster.topics.versions):
            raise UserError(
                f"There is no topic {cluster.topics.versions}. Start `nextclick run`, or check kafka.prefix."
            )
        with KafkaVersionStore(cluster, lambda: sender.producer) as versions:
            versions.catch_up()
            yield versions
