"""Keeps a `Worker`'s catalogue, rule changes and model equal to those in Kafka."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from threading import Event

from nextclick.catalog.catalog import Catalog
from nextclick.roles.worker import Worker
from nextclick.runtimes.kafka.catalog.reader import CatalogReader
from nextclick.runtimes.kafka.cluster.rules import RuleReader
from nextclick.runtimes.kafka.cluster.versions import KafkaVersionStore, get_model_cache_directory
from nextclick.settings import Settings
from nextclick.versions.serving_model import ServingModel
from nextclick.versions.store import VersionMetadata
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.polling_thread import PollingThread

log = logging.getLogger("nextclick.worker")


class WorkerReplica:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self.worker = Worker(
            settings, Catalog(settings.catalog), ServingModel.from_settings(settings), reports_metrics=True
        )
        self.is_loaded = False
        self.version_metadata: VersionMetadata | None = None
        self._cluster, self._exit_stack = cluster, ExitStack()
        self._threads: list[PollingThread] = []

    def start_replication(self, on_rules_applied: Callable[[int], None], stop: Event | None) -> None:
        """Read the topics to their ends, and keep polling them in threads.

        `on_rules_applied` is called regularly with the applied offset of the rules topic. If `stop` is given, wait
        for a published version, or until it is set, instead of serving an untrained model.
        """
        cluster, worker, enter = self._cluster, self.worker, self._exit_stack.enter_context
        self.rule_reader = rules = enter(closing(RuleReader(cluster, worker.engine.rule_log, worker.lock)))
        self._start_thread("the rules", lambda: on_rules_applied(rules.poll(0.2)))
        self._versions = versions = enter(
            KafkaVersionStore(cluster, cache_directory=get_model_cache_directory(cluster))
        )
        versions.catch_up()
        while stop and not stop.is_set() and not versions.metadata_by_number:
            versions.poll(0.1)
        rules.ensure_signing_key()
        self.catalog_reader = catalog = enter(
            closing(CatalogReader(cluster, worker.settings.input, worker.catalog, worker.lock))
        )
        try:
            worker.engine.validate_settings()
        except UserError as error:  # not fatal: the catalogue may arrive later
            log.warning("%s", error)
        self._sync_version(0)
        if self.version_metadata is None:
            worker.swap_version(worker.version)  # loads the kernels
        self._start_thread("the catalogue", lambda: catalog.poll(0.1))
        self._start_thread("the versions", lambda: self._sync_version(0.2))
        self.is_loaded = True

    def raise_if_failed(self) -> None:
        for thread in self._threads:
            thread.raise_if_failed()

    def close(self) -> None:
        self._exit_stack.close()

    def _start_thread(self, name: str, step: Callable[[], object]) -> None:
        self._threads.append(self._exit_stack.enter_context(PollingThread(self._cluster, name, step)))

    def _sync_version(self, timeout_seconds: float) -> None:
        versions = self._versions
        versions.poll(timeout_seconds)
        while (metadata := versions.get_serving_version()) and (
            not self.version_metadata or metadata.blob != self.version_metadata.blob
        ):
            if version := versions.load_version(metadata, self.worker.settings):
                self.worker.swap_version(version)
                self.version_metadata = metadata
                log.info("Serving %s", version.label)
