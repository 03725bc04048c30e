"""The HTTP backend on Kafka. Any worker can respond: it fetches the visitor's context from the shard's owner."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.peers import PeerClient
from nextclick.roles.visitor_data import VisitorData
from nextclick.roles.worker import EMPTY_CONTEXT
from nextclick.runtimes.kafka.cluster.registry import LEARNER, ClusterRegistry, format_attribute_key
from nextclick.runtimes.kafka.cluster.rules import encode_rule_change
from nextclick.runtimes.kafka.learner.child_process import LearningProcess
from nextclick.runtimes.kafka.worker.handler import WorkerHandler
from nextclick.runtimes.kafka.worker.replica import WorkerReplica
from nextclick.runtimes.kafka.worker.request_producer import RequestProducer, wait_until
from nextclick.runtimes.kafka.worker.shard_client import ShardClient, ShardUnavailableError
from nextclick.runtimes.kafka.worker.visitors import VisitorRequests
from nextclick.serving.rule_changes import RuleChange
from nextclick_streams.events import (
    CLICK_TYPES,
    CatalogEntry,
    Click,
    Context,
    Recommendation,
    SessionPrefix,
)
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.sessions.shard import get_visitor_key
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.worker")

CONTEXT_TIMEOUT_SECONDS = 0.8
REPLY_TIMEOUT_SECONDS = 3.0
APPLY_TIMEOUT_SECONDS = 30.0
WARNING_INTERVAL_SECONDS = 10


class KafkaBackend:
    """`child` runs the learning roles that were started together with this worker."""

    def __init__(
        self,
        cluster: Cluster,
        registry: ClusterRegistry,
        replica: WorkerReplica,
        handler: WorkerHandler,
        producer: RequestProducer,
        child: LearningProcess | None,
    ) -> None:
        self.settings, self.worker = replica.worker.settings, replica.worker
        self._cluster, self._registry, self._topics = cluster, registry, cluster.topics
        self._replica, self._handler, self._producer, self._child = replica, handler, producer, child
        peers = PeerClient(self.settings.http)
        _ = peers.client  # created now, or the first context query would time out
        self._shards = ShardClient(handler, cluster, registry, peers)
        self._visitors = VisitorRequests(
            cluster, registry, producer, self._shards, peers, self.get_learner_url
        )
        self.peer_routes = [self._shards.route, *([self._visitors.route] if child else [])]
        self._missed_context_count, self._last_warning_time = 0, -float("inf")

    async def get_context(self, visitor_id: str) -> Context:
        try:
            async with asyncio.timeout(CONTEXT_TIMEOUT_SECONDS):
                return await self._shards.get_context(visitor_id)
        except (ShardUnavailableError, TimeoutError) as error:
            self._missed_context_count += 1
            if time.monotonic() - self._last_warning_time > WARNING_INTERVAL_SECONDS:
                self._last_warning_time = time.monotonic()
                log.warning(
                    "Answering without a visitor's session: %s", str(error) or "the shard owner timed out"
                )
            return EMPTY_CONTEXT

    async def post_clicks(self, clicks: list[Click]) -> list[Recommendation]:
        if not clicks:
            return []
        with self._producer.expect_replies(len(clicks)) as replies:
            messages = [
                (msgspec.json.encode(click), get_visitor_key(click), replies.get_reply_key(index))
                for index, click in enumerate(clicks)
            ]
            await self._producer.send_messages(self._topics.clicks, messages)
            received = dict(await replies.wait_for_replies(REPLY_TIMEOUT_SECONDS))
        recommendations = {
            index: msgspec.json.decode(data, type=Recommendation) for index, data in received.items() if data
        }
        if late := [n for n, click in enumerate(clicks) if n not in received and click.type in CLICK_TYPES]:
            fallbacks = await asyncio.to_thread(self._build_fallbacks, [clicks[n] for n in late])
            recommendations |= zip(late, fallbacks, strict=True)
        return [recommendations[index] for index in sorted(recommendations)]

    async def post_entries(self, entries: list[CatalogEntry]) -> None:
        if not entries:
            return
        self._require_loaded()
        messages = await asyncio.to_thread(
            lambda: [(msgspec.json.encode(entry), entry.item_id, "") for entry in entries]
        )
        ends, reader = (
            await self._producer.send_messages(self._topics.catalog, messages),
            self._replica.catalog_reader,
        )
        await _confirm_applied(
            lambda: all(reader.positions.get(partition, 0) >= end for partition, end in ends.items()),
            "Kafka has the entries, but this worker has not applied them",
        )

    async def post_rule_change(self, change: RuleChange) -> None:
        self._require_loaded()
        ends = await self._producer.send_messages(self._topics.rules, [(*encode_rule_change(change), "")])
        await _confirm_applied(
            lambda: self._producer.heartbeats.have_all_applied(ends[0]),
            f"Kafka has the rule change {change.id}, but not every worker has applied it",
        )

    async def delete_visitor(self, visitor_id: str) -> int:
        return await self._visitors.delete_visitor(visitor_id)

    async def get_visitor_data(self, visitor_id: str) -> VisitorData:
        return await self._visitors.get_visitor_data(visitor_id)

    def get_signing_key(self) -> bytes:
        if not self._replica.is_loaded or (key := self._replica.rule_reader.signing_key) is None:
            raise BackendUnavailableError("This worker has not read the signing key from Kafka yet.")
        return key

    def get_statuses(self) -> dict[str, RoleStatus]:
        status = self._handler.status
        status = replace(
            status, sizes=status.sizes | self.worker.get_sizes(), failure=self._cluster.thread_failure
        )
        status.increment_counters({"missed_contexts": self._missed_context_count})
        if metadata := self._replica.version_metadata:
            status.model, status.model_created_ms = metadata.label, metadata.created_ms
        return {"worker": status} | (self._child.statuses if self._child else {})

    def get_learner_url(self, attribute: str = "") -> str | None:
        owner = self._registry.get_owner(format_attribute_key(attribute)) or self._registry.get_owner(LEARNER)
        if self._child and owner in (None, self._handler.address):
            return self._child.url
        return owner.url if owner else None

    def _require_loaded(self) -> None:
        if not self._replica.is_loaded:
            raise BackendUnavailableError(
                "This worker is still loading. Nothing was recorded; send it again."
            )

    def _build_fallbacks(self, clicks: list[Click]) -> list[Recommendation]:
        """Respond to each of `clicks` as to a session of that one click, with an empty id and position 0.

        The shard's owner still records the clicks, and writes their recommendations to the topic.
        """
        worker = self.worker
        with worker.lock:
            prefixes = [
                SessionPrefix(
                    "",
                    click,
                    click.session_id or "",
                    0,
                    items=(click.item_id,),
                    types=bytes([CLICK_TYPES.index(click.type)]),
                    times=(click.timestamp,),
                    bought=(click.item_id,) if click.type == "purchase" else (),
                    now=click.timestamp,
                )
                for click in worker.catalog.resolve_clicks(clicks)
            ]
            names = [worker.experiment.get_variant(get_visitor_key(click)) for click in clicks]
            fallbacks = worker.experiment.dispatch_by_variant(
                names,
                prefixes,
                lambda group, variant: worker.engine.recommend_for_clicks(worker.version, group, variant),
            )
        return [
            msgspec.structs.replace(each, variant=name) for each, name in zip(fallbacks, names, strict=True)
        ]


async def _confirm_applied(is_applied: Callable[[], bool], problem: str) -> None:
    if not await wait_until(is_applied, APPLY_TIMEOUT_SECONDS):
        raise BackendUnavailableError(
            f"{problem} after {APPLY_TIMEOUT_SECONDS:g} s. Nothing is lost; check /health."
        )
