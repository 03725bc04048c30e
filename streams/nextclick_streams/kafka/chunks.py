"""Splits values above CHUNK_BYTES into chunks, for multi-writer logs and for named values in compacted topics."""

import math
import uuid
from collections.abc import Iterator

from confluent_kafka import Message, Producer

from nextclick_streams.handler import OutputMessage
from nextclick_streams.sessions.shard import CHUNK_BYTES


def split_into_chunks(topic: str, value: bytes) -> Iterator[OutputMessage]:
    """Yield `value` as one keyless message, or as chunks that share a key ending in the chunk count."""
    starts = range(0, len(value), CHUNK_BYTES)
    key = f"{uuid.uuid4().hex}/{len(starts)}" if len(starts) > 1 else None
    for start in starts:
        yield topic, value[start : start + CHUNK_BYTES], key


class ChunkAssembler:
    def __init__(self) -> None:
        self._chunks: dict[bytes, list[bytes]] = {}

    @property
    def has_partial_value(self) -> bool:
        """Whether a value is incomplete, in which case the reader's offset is not a valid restart position."""
        return bool(self._chunks)

    def add_message(self, message: Message) -> bytes | None:
        """Return the complete value if `message` is its last chunk, else None."""
        if (key := message.key()) is None:
            return message.value()
        chunks = self._chunks.setdefault(key, [])
        chunks.append(message.value() or b"")
        if len(chunks) < int(key.rpartition(b"/")[2]):
            return None
        return b"".join(self._chunks.pop(key))


def put_named_value(
    producer: Producer, topic: str, partition: int, name: str, value: bytes | None, previous_count: int
) -> int:
    """Write `value`, or delete it if None, replacing `previous_count` chunks. Return the new chunk count."""
    count = 0 if value is None else max(math.ceil(len(value) / CHUNK_BYTES), 1)
    for chunk_index in range(max(count, previous_count)):
        start = chunk_index * CHUNK_BYTES
        chunk = value[start : start + CHUNK_BYTES] if value is not None and chunk_index < count else None
        producer.produce(topic, chunk, f"{name}#{chunk_index}", partition, headers={"pieces": str(count)})
    return count


class NamedValueAssembler:
    """Reassembles the output of `put_named_value`. A partly compacted value is skipped, since a newer one follows."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[bytes]] = {}

    def add_message(self, message: Message) -> tuple[str, bytes | None] | None:
        """Return (name, value) if `message` completes a value, else None. A value of None is a deletion."""
        name, _, chunk_index = (message.key() or b"").decode().rpartition("#")
        if (chunk := message.value()) is None:
            return (name, None) if chunk_index == "0" else None
        if chunk_index == "0":
            self._chunks[name] = []
        if (chunks := self._chunks.get(name)) is None or len(chunks) != int(chunk_index):
            return None
        chunks.append(chunk)
        count = int(dict(message.headers() or ())["pieces"] or 0)
        return (name, b"".join(self._chunks.pop(name))) if len(chunks) == count else None
