"""The miner role: counts patterns and detects drift for its assigned attributes, with one store per attribute.

Like the learner, it commits to Kafka before the disk.
"""

import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec
from confluent_kafka import Producer, TopicPartition

from nextclick.catalog.catalog import Catalog
from nextclick.learning.mining import MiningStage
from nextclick.roles.learner import Learner
from nextclick.runtimes.kafka.catalog.reader import CatalogReader
from nextclick.runtimes.kafka.cluster.registry import (
    ClusterRegistry,
    MiningSlot,
    ProcessAddress,
    build_announcement,
    format_attribute_key,
)
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointManager, CheckpointPosition
from nextclick.runtimes.kafka.learner.replication import MAX_SAVE_TIME_FRACTION, StoreReplicator
from nextclick.runtimes.kafka.learner.reports import ReportReader
from nextclick.settings import Settings
from nextclick.state.directory import translate_store_errors
from nextclick_miner.storage.snapshot import PatternSnapshot
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.kafka.chunks import put_named_value
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.lease import Lease
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.miner")

BATCH_WAIT_SECONDS = 0.5


def create_attribute_learner(
    settings: Settings, catalog: Catalog, store: PatternStore, attribute: str
) -> Learner:
    learner = Learner(settings, MiningStage(settings, catalog, store))
    learner.load_state(store)
    learner.mining.restrict_attributes([attribute])
    if settings.overlap == "skip":
        learner.deduplicator.check_overlap(0, 2**62, "skip")
    return learner


def publish_patterns(producer: Producer, cluster: Cluster, learner: Learner, attribute: str) -> None:
    miner = learner.mining.miner
    snapshot = PatternSnapshot(miner.min_support, {attribute: miner.get_compact_patterns(attribute)})
    put_named_value(producer, cluster.topics.patterns, 0, attribute, snapshot.to_bytes(), previous_count=0)


class ActiveMiner:
    """The miner for the duration of one `lease` and slot assignment. Its resources are registered on `exit_stack`."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        registry: ClusterRegistry,
        path: Path,
        lease: Lease,
        exit_stack: ExitStack,
    ) -> None:
        self.settings, self.cluster, self.registry, self.lease = settings, cluster, registry, lease
        self.catalog, self.lock = Catalog(settings.catalog), threading.RLock()
        registry.refresh(await_transactions=True)
        self._slots = self._get_assigned_slots()
        self.catalog_reader = exit_stack.enter_context(
            closing(CatalogReader(cluster, settings.input, self.catalog, self.lock))
        )
        path.mkdir(parents=True, exist_ok=True, mode=0o700)
        with translate_store_errors():
            self.attributes = {
                slot.attribute: _AttributeMiner(self, number, slot, path / f"slot-{number}", exit_stack)
                for number, slot in self._slots.items()
            }
        # Delete the stores of reassigned slots, which would no longer receive visitor deletions.
        for slot_directory in set(path.glob("slot-*")) - {
            each.store.path for each in self.attributes.values()
        }:
            shutil.rmtree(slot_directory, ignore_errors=True)

    def run(self, address: ProcessAddress, status: RoleStatus) -> None:
        mined = self.attributes.values()
        for each in mined:
            each.claim_attribute(address)
        log.info("Mining %s", ", ".join(self.attributes) or "no attribute yet")
        while self.lease.renew_lease() and self._get_assigned_slots() == self._slots:
            self.catalog_reader.poll(0 if mined else BATCH_WAIT_SECONDS)
            status.increment_counters(
                {"mined_sessions": sum(each.process_batch(BATCH_WAIT_SECONDS / len(mined)) for each in mined)}
            )
            with self.lock:
                sizes = sum((Counter(each.learner.mining.get_sizes()) for each in mined), Counter[str]())
            status.sizes = dict(sizes, attributes=len(mined))
            status.lag = max((each.reports.lag for each in mined), default=0)
            status.has_assignment = True
            status.ready = all(each.replicator.is_disk_writable for each in mined)
        for each in mined:
            each.replicator.save_before_closing()

    def _get_assigned_slots(self) -> dict[int, MiningSlot]:
        return {n: slot for n, slot in (self.registry.slots or {}).items() if n in self.lease.partitions}


class _AttributeMiner:
    def __init__(
        self, miner: ActiveMiner, number: int, slot: MiningSlot, path: Path, exit_stack: ExitStack
    ) -> None:
        self._miner, self._number, self._attribute = miner, number, slot.attribute
        cluster = miner.cluster
        self._checkpoints = CheckpointManager(cluster, miner.registry, 1 + number, slot.attribute)
        self.store = exit_stack.enter_context(closing(self._open_store(path)))
        self._position = CheckpointPosition.from_store(self.store) or CheckpointPosition(
            topic_id=cluster.get_topic_id(cluster.topics.sessions),
            offset=slot.start,
            attribute=slot.attribute,
        )
        self.learner = create_attribute_learner(miner.settings, miner.catalog, self.store, slot.attribute)
        exit_stack.enter_context(self.learner.mining.outbox.run_delivery_thread())
        # The slots topic is empty, so its committed offsets store each slot's offset in the sessions topic.
        published = max(
            miner.lease.get_committed_offsets(cluster.topics.slots, [number])[0].offset, slot.alerted_until
        )
        self.reports = exit_stack.enter_context(closing(ReportReader(cluster, self._position, published)))
        self.replicator = StoreReplicator(
            miner.settings,
            self.store,
            self._position,
            self._checkpoints,
            self._begin_transaction,
            self._save_state,
        )
        self._patterns_changed, self._patterns_due = True, 0.0

    def claim_attribute(self, address: ProcessAddress) -> None:
        if not self._checkpoints.latest:
            self.replicator.write_checkpoint()
        with self._begin_transaction() as producer:
            producer.produce(
                *build_announcement(self._miner.cluster, format_attribute_key(self._attribute), address)
            )

    def process_batch(self, seconds: float) -> int:
        """Mine the reports that arrive within `seconds`, and return their session count."""
        miner, position, batch = self._miner, self._position, self.reports.read_batch(seconds)
        if session_count := len(batch.sessions):
            miner.catalog_reader.catch_up(await_transactions=True)
        # Only the trainer keeps metrics and experiment results.
        reports = [msgspec.structs.replace(each, metrics=None, experiment=None) for each in batch.reports]
        with miner.lock:
            alerts = self.learner.apply_reports(reports)
        self._patterns_changed |= bool(session_count)
        sends_patterns = self._patterns_changed and time.monotonic() >= self._patterns_due
        if sends_patterns or position.offset > self.reports.published:
            with self._begin_transaction() as producer:
                for output in batch.build_alert_outputs(miner.cluster.topics.drift, alerts):
                    producer.produce(*output)
                if sends_patterns:
                    self._send_patterns(producer)
        self.replicator.save_if_due(changed=position.offset != batch.start_offset)
        return session_count

    def _send_patterns(self, producer: Producer) -> None:
        started = time.monotonic()
        with self._miner.lock:
            publish_patterns(producer, self._miner.cluster, self.learner, self._attribute)
        interval_seconds = max(
            self._miner.settings.kafka.publish_seconds, (time.monotonic() - started) / MAX_SAVE_TIME_FRACTION
        )
        self._patterns_changed, self._patterns_due = False, started + interval_seconds

    def _open_store(self, path: Path) -> PatternStore:
        store, latest = PatternStore(path), self._checkpoints.latest
        if (
            latest
            and (position := CheckpointPosition.from_store(store))
            and position.is_descendant_of(latest)
        ):
            return store
        store.close()
        shutil.rmtree(path)
        store = PatternStore(path)
        with ExitStack() as on_failure:
            on_failure.callback(store.close)
            if latest:
                self._checkpoints.restore_store(store)
            on_failure.pop_all()
        return store

    @contextmanager
    def _begin_transaction(self) -> Iterator[Producer]:
        self._miner.lease.suspend_hang_detection()  # for a checkpoint
        published = max(self.reports.published, self._position.offset)
        topic_partition = TopicPartition(self._miner.cluster.topics.slots, self._number, published)
        with self._miner.lease.open_transaction([topic_partition]) as producer:
            yield producer
        self.reports.published = published

    def _save_state(self, blobs: Mapping[str, bytes]) -> None:
        with self._miner.lock:
            self.learner.commit_state(self.store, blobs)
