"""A read-only copy of a running system's serving state, for `nextclick export --kafka`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nextclick.catalog.catalog import Catalog
from nextclick.roles.worker import Worker
from nextclick.runtimes.kafka.catalog.reader import CatalogReader
from nextclick.runtimes.kafka.cluster import shared_settings
from nextclick.runtimes.kafka.cluster.rules import RuleReader
from nextclick.runtimes.kafka.cluster.versions import KafkaVersionStore
from nextclick.runtimes.kafka.worker.shard_client import get_context_rank
from nextclick.settings import load_settings
from nextclick.settings.plugins import require_plugins
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context
from nextclick_streams.kafka.changelog import restore_shards
from nextclick_streams.kafka.cluster import Cluster, translate_kafka_errors
from nextclick_streams.sessions.sessionizer import Sessionizer
from nextclick_streams.sessions.shard import compute_shard_index


class SystemSnapshot:
    """`worker` has the served version, the catalogue and the rule changes, but no visitors."""

    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        self.worker, self._cluster = worker, cluster
        self._shard_indices = cluster.list_partitions(cluster.topics.state)
        # The shard with the best context, for each id that several shards may store.
        self._best_shards: dict[str, tuple[Any, int]] = {}
        self.visitor_count = 0
        for index, sessionizer, is_keyed in self._iter_sessionizers():
            for record in sessionizer.export_visitors():
                if is_keyed or record.visitor.devices:
                    ranked = get_context_rank(sessionizer.get_context(record.id)), index
                    self._best_shards[record.id] = max(self._best_shards.get(record.id, ranked), ranked)
                else:
                    self.visitor_count += self._get_shard_index(record.id) == index
        self.visitor_count += len(self._best_shards)

    def iter_contexts(self) -> Iterator[tuple[str, Context]]:
        """Yield each visitor id once, with the context that a request for it gets. Holds one shard at a time."""
        for index, sessionizer, _ in self._iter_sessionizers():
            for record in sessionizer.export_visitors():
                if self._get_shard_index(record.id) == index:
                    yield record.id, sessionizer.get_context(record.id)

    def _get_shard_index(self, visitor_id: str) -> int:
        best = self._best_shards.get(visitor_id)
        return best[1] if best else compute_shard_index(visitor_id, len(self._shard_indices))

    def _iter_sessionizers(self) -> Iterator[tuple[int, Sessionizer, bool]]:
        """Yield each shard's index and sessionizer, and whether the system was started with `keyed_by_visitor`."""
        settings = self.worker.settings
        for index in self._shard_indices:
            shard = restore_shards(self._cluster, {index: 0}, settings.gap_ms, settings.retention_ms)[index]
            yield index, shard.sessionizer, shard.source.endswith("keyed_by_visitor True)")


@contextmanager
def open_system_snapshot(config: Path | None = None, **options: Any) -> Iterator[SystemSnapshot]:
    """`config` and `options` name the brokers and override the system's settings, as in `load_settings`."""
    cluster = Cluster(load_settings(config, **options).kafka)
    with translate_kafka_errors(cluster):
        if (stored := shared_settings.read_stored_settings(cluster, None, only_learning=False)) is None:
            raise UserError(
                f"No learner has run under the prefix {cluster.settings.prefix!r}. Check kafka.prefix."
            )
        require_plugins(settings := load_settings(config, stored, **options))
        with KafkaVersionStore(cluster) as versions:
            versions.catch_up()
            if (version := versions.load_serving_model(settings)) is None:
                raise UserError(
                    f"{cluster.topics.versions} has no version that can serve; start the learner."
                )
        worker = Worker(settings, Catalog(settings.catalog), version)
        CatalogReader(cluster, settings.input, worker.catalog).close()
        if cluster.list_partitions(cluster.topics.rules):
            RuleReader(cluster, worker.engine.rule_log, worker.lock).close()
        yield SystemSnapshot(cluster, worker)
