"""The learner role: mines and trains on closed sessions, and publishes alerts and model versions.

Kafka commits before the disk, so the disk is never ahead. After a crash the learner reprocesses the missing
sessions without republishing their outputs.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from confluent_kafka import Producer, TopicPartition

from nextclick.learning.publisher import VersionPublisher
from nextclick.runtimes.kafka.catalog.reader import CatalogWriter
from nextclick.runtimes.kafka.cluster import shared_settings
from nextclick.runtimes.kafka.cluster.registry import (
    LEARNER,
    MINER,
    SETTINGS,
    ClusterRegistry,
    ProcessAddress,
    build_announcement,
)
from nextclick.runtimes.kafka.cluster.versions import KafkaVersionStore
from nextclick.runtimes.kafka.learner import recovery
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointManager
from nextclick.runtimes.kafka.learner.remote_mining import RemoteMining
from nextclick.runtimes.kafka.learner.replication import StoreReplicator
from nextclick.runtimes.kafka.learner.reports import ReportBatch, ReportReader
from nextclick.runtimes.kafka.learner.warm_start import WarmStart, open_warm_start
from nextclick.runtimes.process import lower_thread_priority
from nextclick.settings import Settings
from nextclick.state.directory import StateDirectory
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.lease import Lease
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.learner")

BATCH_WAIT_SECONDS = 0.5
WORKER_TIMEOUT_SECONDS = 10


class ActiveLearner:
    """The learner for the duration of one `lease`. Its resources are registered on `exit_stack`."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        registry: ClusterRegistry,
        path: Path,
        lease: Lease,
        exit_stack: ExitStack,
    ) -> None:
        self._settings, self._cluster, self._registry, self._lease = settings, cluster, registry, lease
        topics = self._topics = cluster.topics
        registry.refresh(await_transactions=True)
        self.versions = exit_stack.enter_context(KafkaVersionStore(cluster, self._get_producer))
        self.versions.catch_up(await_transactions=True)
        self._checkpoints = CheckpointManager(cluster, registry, 0)
        self._position = recovery.recover_directory(
            cluster, path, self._checkpoints, self.versions.zipped_checkpoint
        )
        self._state_directory = directory = exit_stack.enter_context(StateDirectory(path, replicated=True))
        self._warm_start: WarmStart | None = None
        # `run_roles` has compared the settings with the stored ones, and applied --force.
        if self._checkpoints.latest or self.versions.zipped_checkpoint:
            self.learner = directory.open_learner(settings, force=True)
            # Release 0.2.0 expired the visitors of an experiment too early, but only on Kafka.
            self.learner.results.mark_legacy_unreliable()
        else:
            self.learner, self._warm_start = open_warm_start(cluster, directory, settings)
            self._position.event_time = self.learner.watermark
        self.lock, learner = threading.RLock(), self.learner
        exit_stack.enter_context(learner.mining.outbox.run_delivery_thread())
        committed = lease.get_committed_offsets(topics.catalog, cluster.list_partitions(topics.catalog))
        rejected_until = {each.partition: each.offset for each in committed}
        self._catalog = exit_stack.enter_context(
            closing(CatalogWriter(cluster, settings.input, learner.mining.catalog, self.lock, rejected_until))
        )
        published = lease.get_committed_offsets(topics.sessions, [0])[0].offset
        self.reports = exit_stack.enter_context(closing(ReportReader(cluster, self._position, published)))
        self.remote = exit_stack.enter_context(closing(RemoteMining(cluster, registry, learner, self.lock)))
        self._publisher = VersionPublisher(learner, self.versions, settings.kafka.publish_seconds)
        self._replicator = StoreReplicator(
            settings,
            directory.store,
            self._position,
            self._checkpoints,
            self._begin_transaction,
            self._save_state,
            partial(recovery.read_checkpoint_files, directory),
        )
        self._open_transaction: tuple[ExitStack, Producer | None] = ExitStack(), None
        self._lags: dict[str, tuple[float, int]] = {}

    def run(self, address: ProcessAddress, status: RoleStatus, may_mine: bool) -> None:
        if not self._lease.renew_lease():
            return
        self._assume_leadership(address)
        catalog, position = self.learner.mining.catalog, self._position
        log.info("Learning, with %d sessions so far", self.learner.counters["learned_sessions"])
        while self._lease.renew_lease():
            if not self.remote.is_enabled and (not may_mine or self._registry.get_owner(MINER)):
                self._delegate_mining()
            before = catalog.revision, position.offset
            outputs = self._learn_batch(self.reports.read_batch(BATCH_WAIT_SECONDS))  # 1. in memory
            self._publish_outputs(outputs, status)  # 2. to Kafka
            # 3. to disk, and periodically 4. an incremental checkpoint to Kafka
            self._replicator.save_if_due(changed=before != (catalog.revision, position.offset))
            self._update_status(status)
        self._replicator.save_before_closing()

    def _assume_leadership(self, address: ProcessAddress) -> None:
        cluster, system = self._cluster, self._registry.settings
        if system and (changes := shared_settings.describe_differences(system, self._settings)):
            log.info("This learner's settings become the system's: %s", "; ".join(changes))
        if self._settings.overlap == "skip":
            self.learner.deduplicator.check_overlap(0, 2**62, "skip")

        def publish_initial_state(producer: Producer) -> None:
            if self._warm_start:
                _produce_outputs(producer, self._catalog.drain_records(self._position.event_time or 0))
                _produce_outputs(producer, self._warm_start.build_outputs(cluster))
            self.versions.drop_zipped_checkpoint()
            settings = shared_settings.build_system_settings(self._settings, by_learner=True)
            producer.produce(*build_announcement(cluster, SETTINGS, settings))
            producer.produce(*build_announcement(cluster, LEARNER, address))

        if self._checkpoints.latest:
            with self._begin_transaction() as producer:
                publish_initial_state(producer)
        else:
            self._replicator.write_checkpoint(publish_initial_state)
        # The visitors are in Kafka now, where the workers apply their retention and their deletions.
        self._state_directory.drop_worker_state(self.learner)
        self._warm_start = None
        self._registry.refresh()

    def _delegate_mining(self) -> None:
        log.info("Handing the mining over to the miners")
        self._replicator.write_checkpoint(
            partial(self.remote.export_attributes, self._position, self.reports.published)
        )
        self._registry.refresh(await_transactions=True)
        self.remote.start()

    def _learn_batch(self, batch: ReportBatch) -> list[OutputMessage]:
        # Catch up after reading the sessions, so that every earlier catalogue entry is applied. One worker's open
        # transaction would hide the attributes that others have committed since.
        if sessions := batch.sessions:
            self._catalog.catch_up(await_transactions=True)
            lower_thread_priority()
            self._publisher.observe_sessions(sessions)
            self._position.event_time = sessions[-1].end
        else:
            self._catalog.poll()
        outputs = list(self.remote.poll_updates(batch.start_offset))
        now = time.monotonic()
        self._lags |= {report.worker: (now, report.lag) for report in batch.reports if report.metrics}
        self._lags = {
            name: each for name, each in self._lags.items() if now - each[0] < WORKER_TIMEOUT_SECONDS
        }
        with self.lock:
            alerts = self.learner.apply_reports(batch.reports, waited_seconds=batch.waited_seconds)
            self.learner.monitor.record_lag(sum(lag for _, lag in self._lags.values()))
        return outputs + batch.build_alert_outputs(self._topics.drift, alerts)

    def _publish_outputs(self, outputs: list[OutputMessage], status: RoleStatus) -> None:
        causes = [entry.cause for entry in self._catalog.rejects]
        with self._begin_lazy_transaction():
            if outputs or self._position.offset > self.reports.published:
                _produce_outputs(self._get_producer(), outputs)
            if self._catalog.has_pending_records:
                _produce_outputs(
                    self._get_producer(), self._catalog.drain_records(self._position.event_time or 0)
                )
            self.versions.sync_pin()
            with self.lock:
                serving = self.versions.get_serving_version()
                self._publisher.run_step()
                if (
                    (newer := self.versions.get_serving_version())
                    and newer is not serving
                    and self._position.event_time
                ):
                    self.learner.monitor.record_version(newer.label, self._position.event_time)
            if self._open_transaction[1] is not None:
                status.record_commit(0, causes, 0)

    @contextmanager
    def _begin_lazy_transaction(self) -> Iterator[None]:
        """Open a scope whose transaction begins at the first `_get_producer` call."""
        with ExitStack() as stack:
            self._open_transaction = stack, None
            yield
        if self._open_transaction[1] is not None:
            self.reports.published = max(self.reports.published, self._position.offset)

    @contextmanager
    def _begin_transaction(self) -> Iterator[Producer]:
        self._lease.suspend_hang_detection()  # for a checkpoint
        with self._begin_lazy_transaction():
            yield self._get_producer()

    def _get_producer(self) -> Producer:
        stack, producer = self._open_transaction
        if producer is None:
            # The authoritative catalogue offsets are in the items topic. These let Kafka's tools report the lag.
            offsets = [
                TopicPartition(self._topics.catalog, *partition_offset)
                for partition_offset in self._catalog.positions.items()
            ]
            offsets += [
                TopicPartition(self._topics.sessions, 0, max(self.reports.published, self._position.offset))
            ]
            self._open_transaction = (
                stack,
                (producer := stack.enter_context(self._lease.open_transaction(offsets))),
            )
        return producer

    def _save_state(self, blobs: Mapping[str, bytes]) -> None:
        with self.lock:
            self._state_directory.save_learner(self.learner, blobs)

    def _update_status(self, status: RoleStatus) -> None:
        learner = self.learner
        with self.lock:
            status.sizes = learner.get_sizes() | learner.mining.catalog.get_sizes()
        status.ready, status.has_assignment = self._replicator.is_disk_writable, True
        status.lag = self.reports.lag
        # Keep counters monotonic: they revert to the last save, which Prometheus would interpret as a reset.
        counters = learner.counters | {"rejected_versions": self._publisher.rejected_count}
        status.counters = counters | dict(Counter(counters) | Counter(status.counters))
        if metadata := self.versions.get_serving_version():
            status.model, status.model_created_ms = metadata.label, metadata.created_ms


def _produce_outputs(producer: Producer, outputs: Iterable[OutputMessage]) -> None:
    for topic, value, key in outputs:
        producer.produce(topic, value, key)
