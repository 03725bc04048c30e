"""Connects a `Worker` to a stream runner: turns each batch of the shards into responses, replies and a report."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.runtimes.kafka.catalog.records import ClickAttributes
from nextclick.runtimes.kafka.cluster.registry import (
    ClusterRegistry,
    ProcessAddress,
    build_announcement,
    format_shard_key,
)
from nextclick.runtimes.kafka.messages import ReportMessage
from nextclick.runtimes.kafka.worker.replica import WorkerReplica
from nextclick.serving.monitor import Monitor
from nextclick_streams.events import Click, Recommendation, SessionBatch
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.sessions.shard import Shard, ShardResult, get_visitor_key
from nextclick_streams.status import RoleStatus

MAX_SCORING_BATCH = 512
# A watermark that has moved this far is reported even if there is nothing else to report.
WATERMARK_STEP_MS = 600_000


class DeletionReply(msgspec.Struct):
    shard_indices: list[int]
    session_count: int
    has_linked_ids: bool  # whether the batch requested the deletion of further ids


class WorkerHandler:
    def __init__(
        self, replica: WorkerReplica, cluster: Cluster, registry: ClusterRegistry, address: ProcessAddress
    ) -> None:
        self._replica, worker = replica, replica.worker
        self.worker, self.address, self.status = worker, address, RoleStatus()
        self.gap_ms, self.memory_ms = worker.settings.gap_ms, worker.settings.retention_ms
        self.mapper = EventMapper(worker.settings.input)
        # Revoked shards stay here, and remain valid until another worker acquires them.
        self.shards: dict[int, Shard] = {}
        self.owned_shards: frozenset[int] = frozenset()
        self.lock = threading.Lock()
        self._cluster, self._registry, self._topics = cluster, registry, cluster.topics
        self._attributes = ClickAttributes(cluster.topics.items)
        self._reported_watermarks: dict[int, int | None] = {}  # by the first shard of a batch

    def has_confirmed_ownership(self, shard_indices: Iterable[int]) -> bool:
        """Return whether the consumer group confirmed ownership of `shard_indices` within the last second."""
        is_recent = self.status.has_assignment and time.time() - (self.status.last_poll_time or 0) < 1
        return is_recent and self.owned_shards.issuperset(shard_indices)

    def drop_moved_shards(self) -> None:
        with self.lock:
            self.shards = {
                index: shard
                for index, shard in self.shards.items()
                if index in self.owned_shards
                or self._registry.get_owner(format_shard_key(index)) == self.address
            }

    def release_shards(self, shard_indices: Iterable[int]) -> None:
        self.owned_shards = self.owned_shards.difference(shard_indices)

    def acquire_shards(self, shards: Mapping[int, Shard]) -> Iterator[OutputMessage]:
        with self.lock:
            self.shards, self.owned_shards = {**self.shards, **shards}, self.owned_shards.union(shards)
        # Discard what an aborted transaction may have left.
        self._attributes, self._reported_watermarks = ClickAttributes(self._topics.items), {}
        with self.worker.lock:
            self.worker.monitor = Monitor(self.worker.settings)
        return (build_announcement(self._cluster, format_shard_key(index), self.address) for index in shards)

    def resolve_clicks(self, clicks: Sequence[Click]) -> Sequence[Click]:
        with self.worker.lock:
            return self.worker.catalog.resolve_clicks(clicks)

    def handle_result(self, result: ShardResult) -> Iterator[OutputMessage]:
        topics = self._topics
        # Commit no response that is based on a catalogue, rules or a model that are no longer updated.
        self._registry.raise_if_failed()
        self._replica.raise_if_failed()
        recommendations, report = self._process_batch(result)
        encoded = list(map(_encode_recommendation, recommendations))
        for prefix, data in zip(result.prefixes, encoded, strict=True):
            yield topics.recommendations, data, get_visitor_key(prefix.click)
        for reply_key, index in result.replies:
            yield topics.replies, None if index is None else encoded[index], reply_key
        yield from self._attributes.build_records(prefix.click for prefix in result.prefixes)
        yield from self._apply_deletions(result)
        yield from self.build_report_outputs(report, result)

    def build_report_outputs(self, report: WorkerReport, result: ShardResult) -> Iterator[OutputMessage]:
        has_content = report.sessions or report.experiment or report.metrics or result.deletion_requests
        if not has_content and not self._has_watermark_moved(result):
            return
        if result.shard_indices and (result.watermark is not None or result.is_idle):
            self._reported_watermarks[result.shard_indices[0]] = result.watermark
        yield from ReportMessage(
            **msgspec.structs.asdict(report),
            deleted_session_ids=[name for names in result.deleted_sessions.values() for name in names],
            deletion_offsets=[request.offset for request in result.deletion_requests],
            shard_indices=result.shard_indices,
            is_idle=result.is_idle,
            worker=self.address.name,
            lag=self.status.lag,
        ).to_outputs(self._topics.sessions)

    def _process_batch(self, result: ShardResult) -> tuple[list[Recommendation], WorkerReport]:
        """Call `Worker.process_batch`, releasing the worker's lock after every MAX_SCORING_BATCH clicks."""
        prefixes, start = result.prefixes, 0
        recommendations: list[Recommendation] = []
        while len(prefixes) - start > MAX_SCORING_BATCH:
            recommendations += self.worker.recommend_for_clicks(prefixes[start : start + MAX_SCORING_BATCH])
            start += MAX_SCORING_BATCH
            time.sleep(1e-4)  # locks are not fair: yield, or waiting requests starve
        batch = SessionBatch(prefixes[start:], result.closed, result.refunds)
        remaining, report = self.worker.process_batch(result.clicks, batch, result.watermark)
        return recommendations + remaining, report

    def _apply_deletions(self, result: ShardResult) -> Iterator[OutputMessage]:
        sessions = result.deleted_sessions
        if sessions:
            self.worker.apply_deletions([VisitorDeletion([name], ids) for name, ids in sessions.items()])
        for request in result.deletion_requests:
            if request.reply_key:
                session_count = len(sessions.get(request.visitor_id, ()))
                reply = DeletionReply(result.shard_indices, session_count, bool(result.linked_ids_to_delete))
                yield self._topics.replies, msgspec.json.encode(reply), request.reply_key

    def _has_watermark_moved(self, result: ShardResult) -> bool:
        if result.watermark is None:
            return result.is_idle and result.shard_indices[0] not in self._reported_watermarks
        reported = self._reported_watermarks.get(result.shard_indices[0])
        return reported is None or abs(result.watermark - reported) >= WATERMARK_STEP_MS


def _encode_recommendation(recommendation: Recommendation) -> bytes:
    """Encode `recommendation`, truncating its items to fit in MAX_MESSAGE_BYTES."""
    while len(data := msgspec.json.encode(recommendation)) > MAX_MESSAGE_BYTES and recommendation.items:
        recommendation = msgspec.structs.replace(
            recommendation,
            items=recommendation.items[: len(recommendation.items) * MAX_MESSAGE_BYTES // len(data)],
        )
    return data
