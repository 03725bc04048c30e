"""Runs the sessionizer as a faust-streaming app.

One agent repartitions clicks by shard, and a second applies them to the shards. Faust delivers at least once
and does not commit tables atomically with offsets. The shards therefore deduplicate by clicks-topic offset, and
commit their state and outputs in a transaction before Faust's messages are acknowledged.
"""

import asyncio
import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from threading import Event
from typing import Any

import msgspec
from confluent_kafka import KafkaException

from nextclick_streams.errors import UserError
from nextclick_streams.faust.app import create_faust_app, get_session_timeout_seconds
from nextclick_streams.handler import ShardHandler
from nextclick_streams.kafka.cluster import Cluster, TopicWatcher
from nextclick_streams.kafka.lease import (
    RETRY_SECONDS,
    create_fenced_producer,
    format_retriable_error,
    open_transaction,
)
from nextclick_streams.kafka.router import SHARD_BY_VISITOR, RoutedRecord, Router, get_native_header
from nextclick_streams.kafka.shard_processor import ShardProcessor, sum_shard_sizes
from nextclick_streams.kafka.topics import create_repartition_topic
from nextclick_streams.mapping.mapper import Rejected
from nextclick_streams.registry import RegistryUnavailable, prepend_schema_id
from nextclick_streams.reject import build_reject_message
from nextclick_streams.sessions.shard import (
    CHUNK_BYTES,
    PartitionPosition,
    compute_shard_index,
    get_visitor_key,
)
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.worker")

BATCH_TIMEOUT_SECONDS = 0.05
TICK_SECONDS = 0.5
START_TIMEOUT_SECONDS = 60
STOP_TIMEOUT_SECONDS = 10
REORDER_SESSION_TIMEOUTS = 5
_decode_record_batch = msgspec.msgpack.Decoder(list[RoutedRecord]).decode


class _ClicksTopicRecreated(Exception):
    """The clicks topic was deleted and recreated."""


class _AssignedShards:
    """The shards assigned to this worker. Its methods block, so they run serially in one thread."""

    def __init__(
        self, cluster: Cluster, clicks_id: str, handler: ShardHandler, status: RoleStatus, stop: Event
    ) -> None:
        self._cluster, self._handler, self._status, self._stop = cluster, handler, status, stop
        self._clicks_id = clicks_id
        self._processors: dict[int, ShardProcessor] = {}

    def process_records(self, shard_index: int, records: list[RoutedRecord]) -> bool:
        """Process `records`, retrying until they are committed. Return False if `stop` is set first."""
        # A redelivered record batch may overlap an earlier one in `records`.
        new_records: list[RoutedRecord] = []
        positions: dict[int, PartitionPosition] = {}
        for record in records:
            partition, offset = record.partition, record.offset
            if partition not in positions or offset >= positions[partition].offset:
                new_records.append(record)
                positions[partition] = PartitionPosition(offset + 1, record.stream_time)
        while not self._stop.is_set():
            try:
                (self._processors.get(shard_index) or self._acquire_shard(shard_index)).process_records(
                    new_records, positions, not records
                )
                return True
            except (KafkaException, RegistryUnavailable) as error:
                log.warning(
                    "Rolling back to the last commit of shard %d: %s",
                    shard_index,
                    format_retriable_error(self._cluster, error),
                )
                self.retain_shards(self._processors.keys() - {shard_index})
                self._stop.wait(RETRY_SECONDS)
        return False

    def run_maintenance(self, assigned: set[int]) -> None:
        self.retain_shards(assigned)
        if not self._cluster.is_reachable(2):
            self._cluster.last_outage = time.monotonic()
        for shard_index in sorted(assigned):
            self.process_records(shard_index, [])
        self._status.sizes = sum_shard_sizes(
            [shards.shards[shard_index] for shard_index, shards in self._processors.items()]
        )

    def retain_shards(self, shard_indices: set[int]) -> None:
        for shard_index in self._processors.keys() - shard_indices:
            self._processors.pop(shard_index).close()

    def _acquire_shard(self, shard_index: int) -> ShardProcessor:
        # Each shard has its own transactional id, so a new producer fences the previous owner.
        producer = create_fenced_producer(self._cluster, "workers", shard_index)
        if self._cluster.get_topic_id(self._cluster.topics.clicks) != self._clicks_id:
            raise _ClicksTopicRecreated
        # While a failed worker is being replaced, its partitions lag behind the others.
        reorder_seconds = REORDER_SESSION_TIMEOUTS * get_session_timeout_seconds(self._cluster)
        self._processors[shard_index] = ShardProcessor(
            self._cluster,
            self._clicks_id,
            {shard_index: 0},
            lambda _: open_transaction(producer),
            self._handler,
            self._status,
            reorder_seconds,
        )
        return self._processors[shard_index]


class _Repartitioner:
    def __init__(self, cluster: Cluster, handler: ShardHandler, shard_count: int) -> None:
        self._router, self._shard_count = (
            Router(cluster, handler, shard_count, range(shard_count), {}),
            shard_count,
        )
        self._topic = cluster.topics.clicks

    def build_record_batches(self, messages: Sequence[Any]) -> Iterator[tuple[int, bytes]]:
        """Yield (shard index, encoded record batch) pairs for `messages`."""
        by_shard: dict[int, list[RoutedRecord]] = defaultdict(list)
        latest: dict[tuple[int, bool], RoutedRecord] = {}
        for message in messages:
            native_header, sent_ms = get_native_header(message.headers), int(message.timestamp * 1000)
            record = self._router.decode_message(
                message.partition,
                message.offset,
                prepend_schema_id(message.value, message.headers),
                native_header,
                sent_ms,
            )
            shard_indices = {record.shard}
            if isinstance(record.content, list) and record.shard == SHARD_BY_VISITOR:
                shard_indices = {
                    compute_shard_index(get_visitor_key(click), self._shard_count) for click in record.content
                }
            for shard_index in shard_indices:
                by_shard[shard_index].append(record)
            latest[record.partition, record.visitor is None] = record
        # Every shard gets each partition's last click and last offset. Otherwise a shard without clicks would close
        # no session and apply no deletion.
        markers = [
            msgspec.structs.replace(record, content=None, reply_to="", line_rejects=())
            for record in latest.values()
        ]
        for shard_index in range(self._shard_count):
            by_partition = defaultdict(list)
            for record in sorted([*by_shard[shard_index], *markers], key=attrgetter("offset")):
                by_partition[record.partition].append(record)
            if records := list(heapq.merge(*by_partition.values(), key=attrgetter("time"))):
                yield from ((shard_index, data) for data in self._encode_records(shard_index, records))

    def _encode_records(self, shard_index: int, records: list[RoutedRecord]) -> Iterator[bytes]:
        data = msgspec.msgpack.encode(records)
        if len(data) <= CHUNK_BYTES:
            yield data
        elif len(records) > 1:
            yield from self._encode_records(shard_index, records[: len(records) // 2])
            yield from self._encode_records(shard_index, records[len(records) // 2 :])
        else:
            error = Rejected(f"its clicks take over {CHUNK_BYTES:,} bytes; split the event", "too large")
            entry = build_reject_message(self._topic, records[0].partition, records[0].offset, None, error)
            yield msgspec.msgpack.encode(
                [msgspec.structs.replace(records[0], shard=shard_index, content=entry, line_rejects=())]
            )


def run_faust(cluster: Cluster, handler: ShardHandler, status: RoleStatus, stop: Event) -> None:
    """Work until `stop` is set."""
    shard_count = create_repartition_topic(cluster)
    while not stop.is_set():
        try:
            clicks = TopicWatcher(cluster, cluster.topics.clicks)
        except KafkaException as error:
            log.warning("Waiting for %s: %s", cluster.topics.clicks, format_retriable_error(cluster, error))
            stop.wait(RETRY_SECONDS)
            continue
        asyncio.run(_FaustWorker(cluster, clicks, shard_count, handler, status).run(stop))


class _FaustWorker:
    """One Faust app, whose lifetime is that of the clicks topic."""

    def __init__(
        self,
        cluster: Cluster,
        clicks: TopicWatcher,
        shard_count: int,
        handler: ShardHandler,
        status: RoleStatus,
    ) -> None:
        self._cluster, self._clicks_watcher, self._status = cluster, clicks, status
        self._stopping = Event()
        self._failure: Exception | None = None
        self._repartitioner = _Repartitioner(cluster, handler, shard_count)
        self._shards = _AssignedShards(cluster, clicks.id, handler, status, self._stopping)
        self._executor = ThreadPoolExecutor(1)

    async def run(self, stop: Event) -> None:
        topics = self._cluster.topics
        self._app = app = create_faust_app(self._cluster, self._clicks_watcher.id)
        self._add_agent(
            app.topic(topics.clicks, allow_empty=True), self._cluster.settings.batch, self._repartition_events
        )
        self._add_agent(app.topic(topics.regrouped), 50, self._sessionize_events)
        stop_task = asyncio.create_task(self._wait_for_stop(stop))
        try:
            await self._start_app()
            while not self._stopping.is_set() and not app.crashed:
                await self._run_step(self._run_maintenance())
                await asyncio.sleep(TICK_SECONDS)
        finally:
            self._status.ready = self._status.has_assignment = False
            self._stopping.set()
            stop_task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(app.stop(), STOP_TIMEOUT_SECONDS)
            self._executor.submit(self._shards.retain_shards, set())
            self._executor.shutdown()
        if self._failure or app.crashed:
            cause = self._cluster.redact_secrets(repr(self._failure or app.crash_reason))
            raise UserError(f"The Faust app stopped: {cause}. Nothing is lost; start it again.")

    async def _start_app(self) -> None:
        """Start the app with a timeout, because Faust blocks indefinitely on a group that it cannot join."""
        start_task, deadline = (
            asyncio.ensure_future(self._app.start()),
            time.monotonic() + START_TIMEOUT_SECONDS,
        )
        while not (start_task.done() or self._stopping.is_set()) and time.monotonic() < deadline:
            await asyncio.wait([start_task], timeout=TICK_SECONDS)
        if start_task.done():
            return start_task.result()
        start_task.cancel()
        if not self._stopping.is_set():
            log.warning("The Faust app has not started after %d s; starting it anew", START_TIMEOUT_SECONDS)
            self._stopping.set()

    def _add_agent(
        self, topic: Any, batch_size: int, process_batch: Callable[[list[Any]], Awaitable[None]]
    ) -> None:
        async def run_agent(stream: Any) -> None:
            async for events in stream.noack_take(batch_size, within=BATCH_TIMEOUT_SECONDS):
                if not self._stopping.is_set():
                    await self._run_step(process_batch(events))

        self._app.agent(topic, name=process_batch.__name__)(run_agent)

    async def _wait_for_stop(self, stop: Event) -> None:
        while not stop.is_set():
            await asyncio.sleep(BATCH_TIMEOUT_SECONDS)
        self._stopping.set()

    async def _run_step(self, step: Awaitable[None]) -> None:
        # After an error Faust would restart the agent at later messages, skipping the failed ones.
        try:
            await step
        except (_ClicksTopicRecreated, KafkaException) as error:
            log.warning("Starting the Faust app anew: %s", self._cluster.redact_secrets(repr(error)))
            self._stopping.set()
        except Exception as error:
            self._failure = self._failure or error
            self._stopping.set()

    async def _check_clicks_topic(self, busy: bool) -> None:
        if await asyncio.to_thread(self._clicks_watcher.is_recreated, busy):
            raise _ClicksTopicRecreated

    async def _repartition_events(self, events: list[Any]) -> None:
        await self._check_clicks_topic(busy=True)
        topic, key, producer = (
            self._cluster.topics.regrouped,
            self._clicks_watcher.id.encode(),
            self._app.producer,
        )
        record_batches = self._repartitioner.build_record_batches([event.message for event in events])
        # The producer preserves the order of `send` calls.
        await asyncio.gather(
            *[
                await producer.send(topic, key, data, shard_index, None, None)
                for shard_index, data in record_batches
            ]
        )
        for event in events:
            event.acknowledge_message()

    async def _sessionize_events(self, events: list[Any]) -> None:
        for shard_index in {event.message.partition for event in events}:
            shard_events = [event for event in events if event.message.partition == shard_index]
            # Batches with another key come from an earlier topic, or from an earlier group whose clicks are reread.
            current = [
                event.value for event in shard_events if event.message.key == self._clicks_watcher.id.encode()
            ]
            records = [record for record_batch in current for record in _decode_record_batch(record_batch)]
            if not records or await self._run_in_executor(self._shards.process_records, shard_index, records):
                for event in shard_events:
                    event.acknowledge_message()

    async def _run_maintenance(self) -> None:
        await self._check_clicks_topic(busy=False)
        app, topics, status = self._app, self._cluster.topics, self._status
        topic_partitions = set() if app.rebalancing else app.consumer.assignment()
        await self._run_in_executor(
            self._shards.run_maintenance,
            {
                topic_partition.partition
                for topic_partition in topic_partitions
                if topic_partition.topic == topics.regrouped
            },
        )
        status.has_assignment = app.consumer_generation_id > 0 and not app.rebalancing
        status.ready |= status.has_assignment
        status.last_poll_time = time.time()
        # aiokafka asserts that the partition is assigned, and its thread can revoke one at any time.
        with suppress(AssertionError):
            status.lag = _compute_lag(app, topic_partitions, topics.clicks)

    async def _run_in_executor(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)


def _compute_lag(app: Any, topic_partitions: set[Any], topic: str) -> int:
    committed_offsets = app.monitor.tp_committed_offsets
    return sum(
        max((app.consumer.highwater(topic_partition) or 0) - committed_offsets.get(topic_partition, 0), 0)
        for topic_partition in topic_partitions
        if topic_partition.topic == topic
    )
