"""The application interface of a stream runner: maps messages to clicks, and shard results to messages."""

from collections.abc import Iterable, Mapping, Sequence
from threading import Lock
from typing import Protocol

from nextclick_streams.events import Click
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.sessions.shard import Shard, ShardResult

OutputMessage = tuple[str, bytes | None, str | None]  # topic, value, key


class ShardHandler(Protocol):
    gap_ms: int
    memory_ms: int
    mapper: EventMapper
    # Held by the runner while it mutates a shard, so that other threads can read the shards.
    lock: Lock

    def acquire_shards(self, shards: Mapping[int, Shard]) -> Iterable[OutputMessage]:
        """Take ownership of `shards`, restored from their last commit. Earlier outputs may be unwritten."""

    def release_shards(self, shard_indices: Iterable[int]) -> None:
        """Release `shard_indices`, which another worker may now acquire."""

    def resolve_clicks(self, clicks: Sequence[Click]) -> Sequence[Click]:
        """Return `clicks` with item aliases replaced. The changelog stores the result, so a restore repeats it."""

    def handle_result(self, result: ShardResult) -> Iterable[OutputMessage]:
        """Return a batch's output messages. Also called several times per second when there is no input."""
