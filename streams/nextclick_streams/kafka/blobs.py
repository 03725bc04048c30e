"""Stores files larger than a message as chunks in a compacted topic, so that no shared disk is needed."""

import hashlib
import uuid
from typing import IO

from confluent_kafka import KafkaError, KafkaException, Message, Producer
from msgspec import Struct

from nextclick_streams.kafka.cluster import REQUEST_TIMEOUT_SECONDS, Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import CHUNK_BYTES

MAX_CHUNKS_IN_FLIGHT = 64


class Blob(Struct, frozen=True):
    name: str
    offset: int
    pieces: int
    size: int
    sha256: str


class CorruptBlobError(ValueError):
    pass


def put_blob(producer: Producer, topic: str, source: IO[bytes]) -> Blob:
    """Write `source` in the caller's transaction, so that a crash leaves no orphaned chunks."""
    name, digest, size, chunk_count = uuid.uuid4().hex, hashlib.sha256(), 0, 0
    deliveries: list[tuple[KafkaError | None, Message]] = []

    def flush_chunks() -> int:
        unsent = producer.flush(REQUEST_TIMEOUT_SECONDS)
        errors = [error for error, _ in deliveries if error]
        if unsent or errors:
            raise KafkaException(errors[0] if errors else KafkaError(KafkaError._TIMED_OUT))
        return min((message.offset() or 0 for _, message in deliveries), default=0)

    while chunk := source.read(CHUNK_BYTES):
        on_delivery = None if chunk_count else lambda *delivery: deliveries.append(delivery)
        producer.produce(topic, chunk, f"{name}/{chunk_count}", 0, on_delivery=on_delivery)
        digest.update(chunk)
        size, chunk_count = size + len(chunk), chunk_count + 1
        if chunk_count % MAX_CHUNKS_IN_FLIGHT == 0:
            flush_chunks()
    return Blob(name, flush_chunks(), chunk_count, size, digest.hexdigest())


def get_blob(cluster: Cluster, blob: Blob, target: IO[bytes]) -> None:
    digest, chunks_read = hashlib.sha256(), 0
    # Commit markers are written per partition, so the chunks may become visible after their reference.
    with TopicReader(cluster, cluster.topics.blobs, {0: blob.offset}) as reader:
        for message in reader.read_to_offsets({0: blob.offset + blob.pieces}, MAX_CHUNKS_IN_FLIGHT):
            if message.key() != f"{blob.name}/{chunks_read}".encode() or (chunk := message.value()) is None:
                break
            target.write(chunk)
            digest.update(chunk)
            if (chunks_read := chunks_read + 1) == blob.pieces:
                break
    if digest.hexdigest() != blob.sha256:
        raise CorruptBlobError(
            f"{chunks_read} of its {blob.pieces} chunks were found, and the checksum differs"
        )


def delete_blob(producer: Producer, topic: str, blob: Blob) -> None:
    for chunk_index in range(blob.pieces):
        producer.produce(topic, None, f"{blob.name}/{chunk_index}", 0)
