"""A worker process: its stream runner, its background threads and its HTTP port."""

import logging
import socket
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from threading import Event
from typing import Literal

from confluent_kafka import KafkaException

from nextclick.http.apps import build_worker_app
from nextclick.http.server import serve_in_thread
from nextclick.runtimes.kafka.cluster import shared_settings
from nextclick.runtimes.kafka.cluster.registry import ClusterRegistry, ProcessAddress
from nextclick.runtimes.kafka.learner.child_process import LearningProcess
from nextclick.runtimes.kafka.worker.backend import KafkaBackend
from nextclick.runtimes.kafka.worker.handler import WorkerHandler
from nextclick.runtimes.kafka.worker.replica import WorkerReplica
from nextclick.runtimes.kafka.worker.request_producer import RequestProducer
from nextclick.runtimes.process import tune_interpreter
from nextclick.settings import Settings
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.polling_thread import PollingThread
from nextclick_streams.kafka.worker import run_worker
from nextclick_streams.sessions.shard import ShardResult

log = logging.getLogger("nextclick.run")

Runner = Literal["confluent", "faust"]
HANDOVER_SECONDS = 10
MAINTENANCE_SECONDS = 0.25


class WorkerNode:
    """`child` runs the learning roles that were started together with this worker."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        registry: ClusterRegistry,
        address: ProcessAddress,
        listener: socket.socket,
        child: LearningProcess | None = None,
    ) -> None:
        self._settings, self._cluster, self._registry, self._listener = settings, cluster, registry, listener
        self._replica, self._producer = (
            WorkerReplica(settings, cluster),
            RequestProducer(cluster, address.name),
        )
        self.handler = WorkerHandler(self._replica, cluster, registry, address)
        self._backend = KafkaBackend(cluster, registry, self._replica, self.handler, self._producer, child)
        self.get_statuses = self._backend.get_statuses
        self._checked_settings = registry.settings

    def run(self, runner: Runner, stop: Event) -> None:
        cluster, replica, handler = self._cluster, self._replica, self.handler
        app = build_worker_app(self._backend, self._backend.peer_routes, partial(cluster.is_reachable, 2))
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(self._producer)
            enter(serve_in_thread(app, self._settings.http, self._listener))
            if has_learner := "learner" in self.get_statuses():
                self._wait_for_matching_settings(stop)
            # Load everything before joining the consumer group, so that no shard waits for it.
            enter(closing(replica))
            replica.start_replication(self._producer.send_heartbeat, stop if has_learner else None)
            enter(PollingThread(cluster, "the settings", self._run_maintenance))
            tune_interpreter()
            if runner == "faust":
                from nextclick_streams.faust.runner import run_faust

                run_faust(cluster, handler, handler.status, stop)
            else:
                run_worker(cluster, handler, handler.status, stop)
            self._wait_for_handover()

    def _wait_for_matching_settings(self, stop: Event) -> None:
        """Wait until the co-located learner publishes this worker's settings.

        If another learner is active, validate against its settings.
        """
        while not stop.wait(0.05):
            if (system := self._registry.settings) and not shared_settings.describe_differences(
                system, self._settings
            ):
                break
            if self.get_statuses()["learner"].ready:
                self._registry.refresh()
                if self._registry.settings:
                    shared_settings.join_system(self._cluster, self._registry, self._settings, "worker")
                    break
        self._checked_settings = self._registry.settings

    def _run_maintenance(self) -> None:
        time.sleep(MAINTENANCE_SECONDS)
        handler = self.handler
        handler.drop_moved_shards()
        if handler.status.has_assignment and not handler.shards:
            # A worker without shards runs no transaction, but its HTTP responses still produce records.
            for output in handler.build_report_outputs(handler.worker.build_report(), ShardResult()):
                self._producer.send_unconfirmed(output)
        if (system := self._registry.settings) and system is not self._checked_settings:
            self._checked_settings = system
            if mismatches := shared_settings.describe_differences(system, self._settings):
                log.warning(
                    "The system's settings have changed, so restart this worker: %s", "; ".join(mismatches)
                )

    def _wait_for_handover(self) -> None:
        """Respond to context queries until other workers have restored the shards, or HANDOVER_SECONDS pass."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        with suppress(KafkaException):
            while (
                self.handler.shards and time.monotonic() < deadline and self._cluster.count_members("workers")
            ):
                time.sleep(MAINTENANCE_SECONDS)
