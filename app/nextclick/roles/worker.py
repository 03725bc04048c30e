"""The worker role: turns events into recommendations, and reports what it did to the learner.

A click's path starts at `Worker.process_events`. Every runtime calls it, or its second half `process_batch`.
"""

import threading
import time
from collections.abc import Iterable, Sequence

import msgspec

from nextclick.catalog.catalog import Catalog
from nextclick.experiments.experiment import Experiment
from nextclick.experiments.records import create_response_id
from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.serving.engine import RecommendationEngine
from nextclick.serving.monitor import Monitor
from nextclick.serving.request import RecommendationRequest, RecommendationResponse
from nextclick.settings import Settings
from nextclick.versions.serving_model import ServingModel
from nextclick_streams.events import (
    VIEW,
    CatalogEntry,
    Click,
    Context,
    Recommendation,
    Session,
    SessionBatch,
    SessionPrefix,
)
from nextclick_streams.mapping.placeholders import normalize_visitor_id
from nextclick_streams.sessions.clock import MIN_TIMESTAMP
from nextclick_streams.sessions.sessionizer import Sessionizer
from nextclick_streams.sessions.store import StateRecord

EMPTY_CONTEXT = Context()
METRICS_INTERVAL_SECONDS = 1.0


class Worker:
    """Owns the visitors and the watermark, and reads the model and the catalogue. Thread-safe.

    Set `reports_metrics` if the learner has its own monitor, and `reports_catalog` if reports are also the only
    source of its catalogue.
    """

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        version: ServingModel,
        monitor: Monitor | None = None,
        *,
        reports_metrics: bool = False,
        reports_catalog: bool = False,
    ) -> None:
        self.settings, self.catalog, self.version = settings, catalog, version
        self.sessionizer = Sessionizer(settings.gap_ms, settings.retention_ms)
        self.engine = RecommendationEngine(settings, catalog)
        self.experiment = Experiment(settings)
        self.experiment.sync_models(version.has_model)
        self.monitor = monitor or Monitor(settings)
        self.lock = threading.RLock()
        self._reports_metrics, self._reports_catalog = reports_metrics, reports_catalog
        self._watermark = self._next_expiry = 0
        self._metrics_due = 0.0

    def process_events(self, events: Sequence[Click]) -> tuple[list[Recommendation], WorkerReport]:
        """Sessionize `events`, and return a recommendation for each new click and the report for the learner."""
        with self.lock:
            events = self.catalog.resolve_clicks(events)
            batch = self.sessionizer.add_events(events)
            return self.process_batch(events, batch, self.sessionizer.stream_time)

    def process_batch(
        self, events: Sequence[Click], batch: SessionBatch, watermark: int | None
    ) -> tuple[list[Recommendation], WorkerReport]:
        """Like `process_events`, for a caller that has its own sessionizers. `batch` is their output for `events`."""
        with self.lock:
            # 1. Recommend from prior state only, and score each session's previous recommendation.
            recommendations = self.recommend_for_clicks(batch.prefixes)
            # 2. Record the events that get no response.
            self.experiment.record_events(events, batch.refunds)
            # 3. Report.
            report = self.build_report(batch.closed, watermark)
        if self._reports_catalog:
            clicks = (prefix.click for prefix in batch.prefixes)
            report.item_clicks = [
                Click(click.item_id, click.timestamp, attributes=click.attributes) for click in clicks
            ]
        return recommendations, report

    def build_report(
        self, closed: Sequence[Session] = (), watermark: int | None = None, flush_metrics: bool = False
    ) -> WorkerReport:
        """Return a report of the `closed` sessions and of the records and metrics since the previous report."""
        if watermark == MIN_TIMESTAMP:
            watermark = None
        with self.lock:
            self._watermark = watermark or self._watermark
            report = WorkerReport(
                experiment=self.experiment.drain_records(),
                sessions=list(closed),
                hit_rates=self.monitor.close_sessions(closed).tolist(),
                watermark=watermark,
            )
            if self._reports_metrics and (flush_metrics or time.monotonic() >= self._metrics_due):
                self._metrics_due = time.monotonic() + METRICS_INTERVAL_SECONDS
                report.metrics = self.monitor.drain_metrics()
        return report

    def close_idle_sessions(self, idle_ms: int) -> WorkerReport:
        """Advance the watermark by `idle_ms` of wall time without events, and report the sessions that it closes."""
        with self.lock:
            closed, now = self.sessionizer.advance_idle_time(idle_ms), self.sessionizer.stream_time
            return self.build_report(closed, None if now == MIN_TIMESTAMP else now + idle_ms)

    def close_all_sessions(self) -> WorkerReport:
        with self.lock:
            return self.build_report(self.sessionizer.close_all_sessions(), self.sessionizer.stream_time)

    def recommend_for_clicks(self, prefixes: Sequence[SessionPrefix]) -> list[Recommendation]:
        """Recommend for each of `prefixes` from prior state only, and score the preceding recommendations."""
        if not prefixes:
            return []
        with self.lock:
            started = time.perf_counter()
            recommendations = self.experiment.recommend_for_clicks(
                prefixes,
                lambda group, variant: self.engine.recommend_for_clicks(self.version, group, variant=variant),
            )
            self.monitor.record_batch(
                prefixes, recommendations, time.perf_counter() - started, self.engine.is_excluded
            )
            # Update last, or a click's attributes would leak into recommendations for earlier clicks of the batch.
            self.catalog.update_from_clicks(prefix.click for prefix in prefixes)
        return recommendations

    def recommend_batch(
        self, requests: Sequence[tuple[RecommendationRequest, Context]], record: bool = True
    ) -> list[RecommendationResponse]:
        """Return a response for each (request, visitor context) pair. `record` counts the items as recommended."""
        extended_requests = [
            (request, append_request_items(context, request)) for request, context in requests
        ]
        with self.lock:
            version, experiment = self.version, self.experiment
            names = [
                experiment.get_variant(context.device_id or get_visitor_id(request))
                for request, context in requests
            ]
            lists = experiment.dispatch_by_variant(
                names,
                extended_requests,
                lambda group, variant: self.engine.recommend_batch(version, group, variant=variant),
            )
            if record:
                experiment.record_responses(
                    zip((request.placement for request, _ in requests), lists, strict=True)
                )
        variants = self.settings.variants
        labels = {
            name: version.get_label(variants[name].model if name in variants else None) for name in set(names)
        }
        return [
            RecommendationResponse(labels[name], items, create_response_id(name, request.placement), name)
            for (request, _), name, items in zip(requests, names, lists, strict=True)
        ]

    def find_deletion(self, visitor_id: str) -> VisitorDeletion:
        """Return the ids that are erased with `visitor_id`. Changes nothing."""
        with self.lock:
            data = self.sessionizer.get_visitor_data(visitor_id)
            visitor_ids = self.sessionizer.get_linked_ids(visitor_id)
        session_ids = [session["session_id"] for session in data["sessions"]]
        session_ids += [session_id for visitor in data["visitors"] for session_id in visitor["session_ids"]]
        return VisitorDeletion(visitor_ids, list(dict.fromkeys(session_ids)))

    def apply_deletions(self, deletions: Sequence[VisitorDeletion]) -> WorkerReport:
        """Erase `deletions` from the worker's memory, and return the report that erases them from the learner's."""
        with self.lock:
            for deletion in deletions:
                self.monitor.delete_sessions([*deletion.session_ids, *deletion.visitor_ids])
                for visitor_id in deletion.visitor_ids:
                    self.experiment.delete_visitor(visitor_id)
                    self.sessionizer.delete_visitor(visitor_id)
        return WorkerReport(deletions=list(deletions))

    def update_catalog(self, entries: Iterable[CatalogEntry]) -> WorkerReport:
        entries = list(entries)
        with self.lock:
            self.catalog.upsert_entries(entries)
        return WorkerReport(entries=entries if self._reports_catalog else [])

    def swap_version(self, version: ServingModel) -> None:
        """Serve `version` from the next request on."""
        # Warm up outside the lock: the first call loads kernels and builds caches.
        version.rank_items(
            [Context(items=tuple(version.item_ids[:2])), EMPTY_CONTEXT], self.settings.k, Catalog()
        )
        with self.lock:
            self.version = version
            self.experiment.sync_models(version.has_model)
            self._expire_items()
            self.engine.warm_up_caches(version)

    def drain_state(self, full_snapshot: bool = False) -> tuple[dict[str, bytes | None], list[StateRecord]]:
        """Return the blobs for a checkpoint, which have no ids, and the visitors changed since the last call."""
        with self.lock:
            header, records = self.sessionizer.drain_changes(full_snapshot)
            return {"sessionizer": header, "rule_log": self.engine.rule_log.to_bytes()}, records

    def get_sizes(self) -> dict[str, int]:
        with self.lock:
            return self.catalog.get_sizes() | self.monitor.get_sizes()

    def _expire_items(self) -> None:
        """Remove click-only items that are older than the window and absent from the version's vocabulary."""
        window, newest = self.settings.window_ms, self._watermark
        if window and newest >= self._next_expiry:
            self._next_expiry = newest + window // 8
            self.catalog.expire_items(newest - window, keep=self.version.item_indices)


def get_visitor_id(request: RecommendationRequest) -> str | None:
    """Return `request.visitor_id` as a string, or None if it is missing or a placeholder such as `guest`."""
    return None if request.visitor_id is None else normalize_visitor_id(str(request.visitor_id))


def append_request_items(context: Context, request: RecommendationRequest) -> Context:
    """Return `context` with `request.items` appended as view events."""
    if not request.items:
        return context
    items = tuple(map(str, request.items))
    if not context.items:
        return msgspec.structs.replace(context, items=items)
    return msgspec.structs.replace(
        context,
        items=context.items + items,
        types=context.types and context.types + bytes([VIEW] * len(items)),
        times=context.times and context.times + (context.now,) * len(items),
    )
