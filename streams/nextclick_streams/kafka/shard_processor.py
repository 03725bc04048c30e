"""Sessionizes the clicks of a set of shards exactly once, for either runner.

A batch's outputs, state changes and input offsets commit in one transaction. There is no local state: after a
rebalance or an error, the shards are restored from the state topic.
"""

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial

import msgspec
from confluent_kafka import KafkaError, Message, Producer, TopicPartition

from nextclick_streams.errors import UserError
from nextclick_streams.handler import OutputMessage, ShardHandler
from nextclick_streams.kafka.changelog import restore_shards
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.deletions import DeletionQueue
from nextclick_streams.kafka.histories import HistoryReplicator
from nextclick_streams.kafka.router import SHARD_BY_VISITOR, RoutedRecord
from nextclick_streams.reject import RejectMessage
from nextclick_streams.sessions.shard import (
    DeletionRequest,
    PartitionPosition,
    Shard,
    ShardResult,
    ShardStep,
    compute_shard_index,
    get_visitor_key,
)
from nextclick_streams.sessions.watermark import REORDER_SECONDS, Watermark
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.worker")

# Interval at which a shard without new clicks writes its offsets.
OFFSET_COMMIT_SECONDS = 1.0
_TOPIC_ID = re.compile(r"\(id [^,]*,")

TransactionFactory = Callable[[list[TopicPartition]], AbstractContextManager[Producer]]
ChangelogChunks = dict[int, bytes | None]


def sum_shard_sizes(shards: Collection[Shard]) -> dict[str, int]:
    sizes = Counter(shards=len(shards))
    for shard in shards:
        sizes.update(shard.sessionizer.get_sizes())
    return dict(sizes)


class ShardProcessor:
    """Processes batches for the shards in `snapshots`, which maps each shard to its snapshot offset.

    Construct it only after earlier writers are fenced.
    """

    def __init__(
        self,
        cluster: Cluster,
        clicks_id: str,
        snapshots: Mapping[int, int],
        transaction: TransactionFactory,
        handler: ShardHandler,
        status: RoleStatus,
        reorder_seconds: float = REORDER_SECONDS,
    ) -> None:
        self._cluster, self._topics = cluster, cluster.topics
        self._transaction, self._handler, self._status = transaction, handler, status
        self._snapshot_offsets = dict(snapshots)
        self.shard_count = len(cluster.list_partitions(cluster.topics.shards))
        self.shards = restore_shards(
            cluster, snapshots, handler.gap_ms, handler.memory_ms, await_transactions=True
        )
        self._offset_commit_deadline = 0.0
        newest = max(shard.sessionizer.stream_time for shard in self.shards.values())
        self._watermark = Watermark(handler.gap_ms, newest, time.monotonic(), reorder_seconds)
        self._validate_source(clicks_id)
        self._reported_counters = self._sum_counters()
        if announcements := list(handler.acquire_shards(self.shards)):
            self._commit_batch(announcements, {})
        self._deletions = DeletionQueue(cluster, self.shards, self.shard_count)
        self._histories = HistoryReplicator(cluster, self.shards, self.shard_count)

    def process_records(
        self,
        records: list[RoutedRecord],
        positions: Mapping[int, PartitionPosition],
        caught_up: bool,
        while_sending: Callable[[], None] | None = None,
    ) -> None:
        """Process and commit `records`, which end at `positions`.

        Also call with no records, to close idle sessions.
        """
        started = time.monotonic()
        result, chunks = ShardResult(list(self.shards)), {}
        steps, reply_keys, rejects, times = self._build_steps(records, result)
        if requests := self._deletions.drain_requests(positions, caught_up):
            self._add_deletions(requests, steps, result)
        self._histories.receive_records(steps, catch_up=bool(result.deletion_requests))
        close_at = result.watermark = self._watermark.update_watermark(
            times, caught_up and started - self._cluster.last_outage > 1, started
        )
        result.is_idle = self._watermark.is_idle
        write_offsets = bool(rejects) or started > self._offset_commit_deadline
        if write_offsets:
            self._offset_commit_deadline = started + OFFSET_COMMIT_SECONDS

        for shard_index, step in steps.items():
            shard, step.close_at, step.close_all = self.shards[shard_index], close_at, result.is_idle
            if step.clicks or step.forget or write_offsets:
                step.positions = {
                    source: position
                    for source, position in positions.items()
                    if position.offset > shard.get_offset(source)
                }
            if step.clicks:
                step.clicks = list(self._handler.resolve_clicks(step.clicks))
            with self._handler.lock:
                changed = shard.apply_step(step, result, reply_keys[shard_index])
            if changed or step.positions or shard.is_erasure_due:
                chunks[shard_index] = shard.encode_step(step)
        outputs = [*self._handler.handle_result(result), *self._histories.build_messages()]
        outputs += [(self._topics.forget, name.encode(), None) for name in set(result.linked_ids_to_delete)]
        outputs += [(self._topics.rejects, msgspec.json.encode(entry), None) for entry in rejects]
        if outputs or chunks:
            self._commit_batch(outputs, chunks, while_sending)
            causes = [entry.cause for entry in rejects]
            self._status.record_commit(len(result.prefixes), causes, time.monotonic() - started)
            before, self._reported_counters = self._reported_counters, self._sum_counters()
            self._status.increment_counters(
                {kind: count - before[kind] for kind, count in self._reported_counters.items()}
            )

    def close(self) -> None:
        self._handler.release_shards(self.shards)
        self._histories.close()
        self._deletions.close()

    def _validate_source(self, clicks_id: str) -> None:
        """Check that the stored offsets refer to the topic with `clicks_id`, and reset them if it was recreated."""
        topic, keyed = self._topics.clicks, self._cluster.settings.keyed_by_visitor
        source = f"{topic} (id {clicks_id}, keyed_by_visitor {keyed})"
        for shard_index, shard in self.shards.items():
            if shard.source == source:
                continue
            if shard.source and _TOPIC_ID.sub("", shard.source) != _TOPIC_ID.sub("", source):
                raise UserError(
                    f"The stored sessions were read from {shard.source}, and this is {source}. Their "
                    "offsets would skip or repeat clicks. Undo the change, or use a new kafka.prefix."
                )
            if shard.source:
                log.warning(
                    "%s was deleted and made again; shard %d reads it from its start", topic, shard_index
                )
            shard.reset_source(source)

    def _sum_counters(self) -> Counter[str]:
        counters = Counter[str]()
        for shard in self.shards.values():
            counters.update(shard.sessionizer.counters)
        return counters

    def _build_steps(
        self, records: list[RoutedRecord], result: ShardResult
    ) -> tuple[dict[int, ShardStep], dict[int, list[str]], list[RejectMessage], list[int]]:
        """Assign each click to its shard's step, skipping other workers' clicks and already processed offsets.

        Return the steps, their clicks' reply keys, the rejects, and the stream time at each click.
        """
        steps = {shard_index: ShardStep() for shard_index in self.shards}
        reply_keys: dict[int, list[str]] = {shard_index: [] for shard_index in self.shards}
        processed_offsets = {
            shard_index: {source: position.offset for source, position in shard.positions.items()}
            for shard_index, shard in self.shards.items()
        }
        rejects, times = [], []
        for record in records:
            source, offset, shard, content = record.partition, record.offset, record.shard, record.content
            if record.visitor is not None:
                times.append(self._watermark.observe_click(record.visitor, record.time, record.stream_time))
            if isinstance(content, RejectMessage):
                if shard in processed_offsets and offset >= processed_offsets[shard].get(source, 0):
                    rejects.append(content)
                    result.replies += [(record.reply_to, None)] if record.reply_to else []
                continue
            for click_index, click in enumerate(content or ()):
                shard_index = (
                    compute_shard_index(get_visitor_key(click), self.shard_count)
                    if shard == SHARD_BY_VISITOR
                    else shard
                )
                if (step := steps.get(shard_index)) is not None and offset >= processed_offsets[
                    shard_index
                ].get(source, 0):
                    step.clicks.append(click)
                    step.clocks.append(times[-1])
                    reply_keys[shard_index].append(record.reply_to)
                    if record.line_rejects and click_index == 0:  # only one shard writes them
                        rejects += record.line_rejects
        return steps, reply_keys, rejects, times

    def _add_deletions(
        self, requests: list[DeletionRequest], steps: dict[int, ShardStep], result: ShardResult
    ) -> None:
        result.deletion_requests = requests
        for shard_index, step in steps.items():
            first_offset = self.shards[shard_index].forget_offset
            step.forget = [request.visitor_id for request in requests if request.offset >= first_offset]
            step.forget_offset = requests[-1].offset + 1

    def _commit_batch(
        self,
        outputs: Iterable[OutputMessage],
        chunks: dict[int, ChangelogChunks],
        while_sending: Callable[[], None] | None = None,
    ) -> None:
        # The authoritative offsets are in the shards' changelogs. These offsets fence a replaced worker, locate the
        # latest snapshot, and expose the lag to Kafka's tools.
        offsets = [
            TopicPartition(self._topics.shards, n, 0, str(position))
            for n, position in self._snapshot_offsets.items()
        ]
        for shard_index in chunks:
            offsets += [
                TopicPartition(self._topics.clicks, source, position.offset)
                for source, position in self.shards[shard_index].positions.items()
                if source % self.shard_count == shard_index
            ]
        with self._transaction(offsets) as producer:
            # 1. State changes and input positions of each shard.
            for shard_index, changes in chunks.items():
                for chunk_index, value in changes.items():
                    on_delivery = (
                        partial(self._record_snapshot_offset, shard_index) if chunk_index == 0 else None
                    )
                    producer.produce(
                        self._topics.state, value, str(chunk_index), shard_index, on_delivery=on_delivery
                    )
            # 2. Responses, closed sessions and rejects.
            for topic, value, key in outputs:
                producer.produce(topic, value, key)
            # Overlap other work with delivery, which the commit would otherwise block on.
            if while_sending:
                while_sending()
        # Exiting the block 3. sends the offsets, and 4. commits.

    def _record_snapshot_offset(self, shard_index: int, error: KafkaError | None, message: Message) -> None:
        if error is None and (offset := message.offset()) is not None:
            self._snapshot_offsets[shard_index] = offset
