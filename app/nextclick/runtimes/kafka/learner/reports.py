"""Reads the workers' reports in batches, for the learner and the miners."""

import logging
import math
import time
from typing import NamedTuple

import msgspec
from confluent_kafka import Message

from nextclick.roles.report import VisitorDeletion
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointPosition
from nextclick.runtimes.kafka.messages import ReportMessage, compute_pseudonym, decode_message
from nextclick_miner.drift.alerts import Alert
from nextclick_streams.events import Session
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.chunks import ChunkAssembler
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster
from nextclick_streams.kafka.topic_reader import TopicReader

log = logging.getLogger("nextclick.learner")

MAX_BATCH_SESSIONS = 2048


class ReportBatch(NamedTuple):
    # Each has its `deletions`, and the watermark that all shards have reached.
    reports: list[ReportMessage]
    start_offset: int
    waited_seconds: float
    # Whether the batch's outputs were already published before a crash.
    is_replay: bool

    @property
    def sessions(self) -> list[Session]:
        return [session for report in self.reports for session in report.sessions]

    def build_alert_outputs(self, topic: str, alerts: list[Alert]) -> list[OutputMessage]:
        return [] if self.is_replay else [(topic, _encode_alert(alert), alert.id) for alert in alerts]


class ReportReader:
    def __init__(self, cluster: Cluster, position: CheckpointPosition, published: int) -> None:
        """Read from `position` and advance it. The outputs of reports before the offset `published` are in Kafka."""
        self.position, self.published = position, max(published, position.offset)
        self._cluster, self._assembler = cluster, ChunkAssembler()
        self._shard_count = len(cluster.list_partitions(cluster.topics.shards))
        self._deferred: list[Message] = []
        self._reader = TopicReader(cluster, cluster.topics.sessions, {0: position.offset})
        if cluster.get_start_offsets(cluster.topics.sessions, [0])[0] > position.offset:
            log.error("Kafka deleted closed sessions before they were learned; patterns will lack them")

    @property
    def lag(self) -> int:
        return max(self._reader.get_cached_end_offset(0) - self.position.offset, 0)

    def read_batch(self, seconds: float) -> ReportBatch:
        """Return the reports that arrive within `seconds`. A batch never spans the `published` offset."""
        start_offset, deadline = self.position.offset, time.monotonic() + seconds
        is_replay = start_offset < self.published
        reports: list[ReportMessage] = []
        sent_ms, count = math.inf, 0
        while count < MAX_BATCH_SESSIONS or self._assembler.has_partial_value:
            messages, self._deferred = (
                self._deferred or self._reader.poll_messages(min(seconds, 0.1), limit=1),
                [],
            )
            if is_replay and messages and (messages[0].offset() or 0) >= self.published:
                self._deferred = messages
                break
            for message in messages:
                if (data := self._assembler.add_message(message)) is not None:
                    reports.append(decode_message(data, ReportMessage))
                    sent_ms, count = min(sent_ms, message.timestamp()[1]), count + len(reports[-1].sessions)
            if time.monotonic() >= deadline and not self._has_pending_chunks():
                break
        if self._assembler.has_partial_value:
            log.error("Kafka holds only a part of some closed sessions; patterns will lack them")
            self._assembler = ChunkAssembler()
        self._resolve_deletions(reports)
        self._merge_watermarks(reports)
        self.position.offset = self.published if self._deferred else self._reader.positions[0]
        return ReportBatch(reports, start_offset, max(time.time() - sent_ms / 1000, 0), is_replay)

    def _has_pending_chunks(self) -> bool:
        """Return whether chunks of a partial message may still arrive.

        Chunks commit atomically, so any missing at the end offset were deleted by retention.
        """
        if not self._assembler.has_partial_value:
            return False
        ends = self._cluster.get_end_offsets(self._reader.topic, [0], committed=False)
        return self._reader.positions[0] < ends[0]

    def _merge_watermarks(self, reports: list[ReportMessage]) -> None:
        """Replace each report's watermark with the minimum over all shards, since a worker may lag by days."""
        watermarks = self.position.watermarks
        for report in reports:
            if report.watermark is not None or report.is_idle:
                watermarks |= dict.fromkeys(report.shard_indices, report.watermark)
            known = [time for time in watermarks.values() if time is not None]
            report.watermark = min(known) if known and len(watermarks) == self._shard_count else None

    def _resolve_deletions(self, reports: list[ReportMessage]) -> None:
        if not (offsets := {offset for report in reports for offset in report.deletion_offsets}):
            return
        with TopicReader(self._cluster, self._cluster.topics.forget, {0: min(offsets)}) as requests:
            ids_by_offset = {
                request.offset(): (request.value() or b"").decode(errors="replace")
                for request in requests.read_to_offsets({0: max(offsets) + 1})
            }
        for report in (report for report in reports if report.deletion_offsets):
            visitor_ids = [
                ids_by_offset[offset] for offset in report.deletion_offsets if offset in ids_by_offset
            ]
            visitor_ids += [compute_pseudonym(visitor_id) for visitor_id in visitor_ids]
            report.deletions = [VisitorDeletion(visitor_ids, report.deleted_session_ids)]
            self.position.deletion_offsets |= dict.fromkeys(
                report.shard_indices, max(report.deletion_offsets) + 1
            )
        self.position.must_erase = True

    def close(self) -> None:
        self._reader.close()


def _encode_alert(alert: Alert) -> bytes:
    """Encode `alert`, omitting `examples` and `related` if it exceeds MAX_MESSAGE_BYTES."""
    if len(data := msgspec.json.encode(alert)) <= MAX_MESSAGE_BYTES:
        return data
    return msgspec.json.encode(msgspec.structs.replace(alert, examples=[], related=[]))
