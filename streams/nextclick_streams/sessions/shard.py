"""A partition of the visitors: its sessionizer, and the changelog from which it is restored.

The changelog is a snapshot followed by steps, as JSON lines split into numbered chunks. Each step is one
record, regardless of how many visitors it affects.
"""

import time
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from nextclick_streams.events import Click, Refund, Session, SessionPrefix
from nextclick_streams.formats import decode_versioned
from nextclick_streams.sessions.clock import MIN_TIMESTAMP
from nextclick_streams.sessions.sessionizer import Sessionizer
from nextclick_streams.sessions.visitors import VisitorRecord

FORMAT = 2
CHUNK_BYTES = 512 * 1024  # half of Kafka's default message limit
MIN_STEP_BYTES = 1024 * 1024
SNAPSHOT_SECONDS = 3600
# Only a snapshot removes a deleted id from the changelog. A shard above MIN_STEP_BYTES shares one snapshot among
# the deletions of this interval, so that a deletion's cost does not grow with the shard.
DELETION_SNAPSHOT_SECONDS = 300


def get_visitor_key(click: Click) -> str:
    return click.visitor_id or click.session_id or ""


def compute_shard_index(visitor: str, shard_count: int) -> int:
    return zlib.crc32(visitor.encode()) % shard_count


class PartitionPosition(NamedTuple):
    offset: int  # of the next message
    clock: int  # the partition's stream time before that message


START_POSITION = PartitionPosition(0, MIN_TIMESTAMP)


class ShardStep(Struct, omit_defaults=True):
    clicks: list[Click] = []
    clocks: list[int] = []
    close_at: int | None = None
    close_all: bool = False
    forget: list[str] = []
    # Keyed by partition of the clicks topic.
    positions: dict[int, PartitionPosition] = {}
    forget_offset: int = 0
    # Records from other shards or a warm start, merged before `clicks` are added.
    visitors: list[VisitorRecord] = []
    histories_offset: int = 0


class DeletionRequest(NamedTuple):
    offset: int  # in the forget topic
    visitor_id: str
    reply_key: str


class ShardResult(Struct):
    """The output of one batch, over the shards `shard_indices`."""

    shard_indices: list[int] = []
    watermark: int | None = None
    is_idle: bool = False  # no click has arrived for a session gap of wall time
    clicks: list[Click] = []
    prefixes: list[SessionPrefix] = []
    closed: list[Session] = []
    refunds: list[Refund] = []
    deletion_requests: list[DeletionRequest] = []
    # The session ids of each deleted visitor id.
    deleted_sessions: dict[str, list[str]] = {}
    # Ids linked to deleted visitors. Other shards may store their records, or have them in flight.
    linked_ids_to_delete: list[str] = []
    # (reply key, index in `prefixes`) for each posted click. The index is None if the click has no response.
    replies: list[tuple[str, int | None]] = []


class _ShardSnapshot(Struct):
    format: int
    source: str
    gap_ms: int
    memory_ms: int
    positions: dict[int, PartitionPosition]
    forget_offset: int
    sessionizer: Raw
    histories_offset: int = 0


class Shard:
    """A sessionizer and its input offsets. `source` identifies the topic that the offsets refer to."""

    def __init__(self, gap_ms: int, memory_ms: int, source: str = "") -> None:
        self.source = source
        self.sessionizer = Sessionizer(gap_ms, memory_ms)
        self.positions: dict[int, PartitionPosition] = {}
        self.forget_offset = self.histories_offset = 0
        self._chunk_count = 0
        self._step_bytes_left = 0  # until the next snapshot
        self._snapshot_deadline = 0.0
        self._snapshot_size = 0
        self._has_deleted_ids = False  # whether the changelog contains any

    @property
    def is_erasure_due(self) -> bool:
        """Whether to encode a step even if it changed nothing, so that a snapshot removes deleted ids."""
        return self._has_deleted_ids and time.monotonic() >= self._snapshot_deadline

    def get_offset(self, partition: int) -> int:
        """Return the offset of the first unprocessed message in `partition` of the clicks topic."""
        return self.positions.get(partition, START_POSITION).offset

    def apply_step(self, step: ShardStep, result: ShardResult, reply_keys: Sequence[str] = ()) -> bool:
        """Apply `step` and append its output to `result`. Return False if it changed no session.

        `reply_keys` has an entry per click, which is empty unless the click awaits a reply.
        """
        sessionizer = self.sessionizer
        sessionizer.merge_visitors(step.visitors)
        if any(reply_keys):
            for click, clock, reply_key in zip(step.clicks, step.clocks, reply_keys, strict=True):
                prefix_index = len(result.prefixes)
                self._add_clicks([click], [clock], result)
                if reply_key:
                    has_prefix = len(result.prefixes) > prefix_index
                    result.replies.append((reply_key, prefix_index if has_prefix else None))
        elif step.clicks:
            self._add_clicks(step.clicks, step.clocks, result)
        for visitor_id in step.forget:
            self._delete_visitor(visitor_id, result)
        previous_sizes = sessionizer.get_sizes()
        if step.close_at is not None:
            result.closed += sessionizer.advance_time(step.close_at)
        if step.close_all:
            result.closed += sessionizer.close_all_sessions(step.close_at)
        self.histories_offset = max(self.histories_offset, step.histories_offset)
        self.positions.update(step.positions)
        self.forget_offset = max(self.forget_offset, step.forget_offset)
        return bool(step.visitors or step.clicks or step.forget) or sessionizer.get_sizes() != previous_sizes

    def reset_source(self, source: str) -> None:
        """Switch to the start of `source`, keeping the sessions."""
        self.source, self.positions, self._step_bytes_left = source, {}, 0

    def encode_step(self, step: ShardStep) -> dict[int, bytes | None]:
        """Return the changelog chunks for an applied `step`. None is a tombstone, and chunk 0 starts a snapshot."""
        previous_chunk_count = self._chunk_count
        if self._step_bytes_left <= 0 or time.monotonic() >= self._snapshot_deadline:
            line = self.encode_snapshot()
            self._chunk_count, self._snapshot_size, self._has_deleted_ids = 0, len(line), False
            # Steps may total the snapshot's size, which bounds both write amplification and restore time.
            self._step_bytes_left = max(len(line), MIN_STEP_BYTES)
            self._snapshot_deadline = time.monotonic() + SNAPSHOT_SECONDS
        else:
            line = msgspec.json.encode(step) + b"\n"
            self._step_bytes_left -= len(line)
        chunks: dict[int, bytes | None] = {}
        for start in range(0, len(line), CHUNK_BYTES):
            chunks[self._chunk_count] = line[start : start + CHUNK_BYTES]
            self._chunk_count += 1
        return chunks | dict.fromkeys(range(self._chunk_count, previous_chunk_count))

    def encode_snapshot(self) -> bytes:
        sessionizer = self.sessionizer
        state = _ShardSnapshot(
            FORMAT,
            self.source,
            sessionizer.gap_ms,
            sessionizer.memory_ms,
            self.positions,
            self.forget_offset,
            Raw(sessionizer.dump_state()),
            self.histories_offset,
        )
        return msgspec.json.encode(state) + b"\n"

    def load_chunks(self, chunks: Mapping[int, bytes]) -> None:
        if not chunks:
            return
        first, *steps = b"".join(chunks[index] for index in sorted(chunks)).splitlines()
        snapshot = decode_versioned(first, _ShardSnapshot, FORMAT, "The stored shard")
        self.source = snapshot.source
        # Replay the steps with the snapshot's settings, which may differ from the current ones.
        settings = self.sessionizer.gap_ms, self.sessionizer.memory_ms
        self.sessionizer = Sessionizer(snapshot.gap_ms, snapshot.memory_ms)
        self.sessionizer.load_state(bytes(snapshot.sessionizer))
        self.positions, self.forget_offset = snapshot.positions, snapshot.forget_offset
        self.histories_offset = snapshot.histories_offset
        for line in steps:
            self.apply_step(msgspec.json.decode(line, type=ShardStep), ShardResult())
        self.sessionizer.gap_ms, self.sessionizer.memory_ms = settings
        self._chunk_count = max(chunks) + 1

    def _add_clicks(self, clicks: list[Click], clocks: list[int], result: ShardResult) -> None:
        batch = self.sessionizer.add_events(clicks, clocks)
        result.clicks += clicks
        result.prefixes += batch.prefixes
        result.closed += batch.closed
        result.refunds += batch.refunds

    def _delete_visitor(self, visitor_id: str, result: ShardResult) -> None:
        sessionizer = self.sessionizer
        if any(
            record.visitor.devices or record.visitor.user_id
            for record in sessionizer.export_visitors([visitor_id])
        ):
            result.linked_ids_to_delete += sessionizer.get_linked_ids(visitor_id)
        result.deleted_sessions.setdefault(visitor_id, []).extend(sessionizer.delete_visitor(visitor_id))
        delay_seconds = DELETION_SNAPSHOT_SECONDS if self._snapshot_size > MIN_STEP_BYTES else 0
        self._snapshot_deadline = min(self._snapshot_deadline, time.monotonic() + delay_seconds)
        self._has_deleted_ids = True
