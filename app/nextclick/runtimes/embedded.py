"""The embedded runtime: passes each of the worker's reports to the learner by a direct call."""

from collections.abc import Iterable, Iterator, Sequence

from nextclick.catalog.catalog import Catalog
from nextclick.learning.mining import MiningStage
from nextclick.learning.training import TrainingStage
from nextclick.roles.learner import Learner, compute_batch_size
from nextclick.roles.report import WorkerReport
from nextclick.roles.worker import EMPTY_CONTEXT, Worker, get_visitor_id
from nextclick.serving.request import RecommendationRequest, RecommendationResponse
from nextclick.settings import Settings
from nextclick.settings.plugins import require_plugins
from nextclick_streams.events import Click, Context, Recommendation


class EmbeddedRuntime:
    """Both roles in one process. They share the catalogue, the monitor and the model in training."""

    def __init__(self, settings: Settings, learner: Learner | None = None) -> None:
        require_plugins(settings)
        if learner is None:
            mining = MiningStage(settings, catalog := Catalog(settings.catalog))
            learner = Learner(settings, mining, TrainingStage(settings, catalog, mining.miner))
        self.settings, self.learner = settings, learner
        self.worker = Worker(settings, learner.catalog, learner.version, learner.monitor)
        self.lock = self.worker.lock

    def process_clicks(self, clicks: Sequence[Click]) -> list[Recommendation]:
        """Recommend for one micro-batch from the prior state, then learn the sessions that it closed."""
        with self.lock:
            recommendations, report = self.worker.process_events(clicks)
            self.apply_report(report)
        return recommendations

    def process_stream(
        self, chunks: Iterable[list[Click]], close: bool = True
    ) -> Iterator[list[Recommendation]]:
        yield from map(self.process_clicks, self.iter_batches(chunks))
        if close:
            self.close_sessions()

    def iter_batches(self, chunks: Iterable[list[Click]]) -> Iterator[list[Click]]:
        """Split `chunks` into batches whose boundaries depend only on the count of processed clicks."""
        pending: list[Click] = []
        for chunk in chunks:
            pending += chunk
            start = 0
            while len(pending) - start >= (
                size := compute_batch_size(self.worker.sessionizer.counters["clicks"])
            ):
                yield pending[start : start + size]
                start += size
            del pending[:start]
        if pending:
            yield pending

    def recommend_batch(self, requests: Sequence[RecommendationRequest]) -> list[RecommendationResponse]:
        with self.lock:
            return self.worker.recommend_batch(
                [(request, self._get_context(request)) for request in requests], record=False
            )

    def close_sessions(self) -> None:
        with self.lock:
            self.apply_report(self.worker.close_all_sessions())

    def delete_visitor(self, visitor_id: str) -> None:
        with self.lock:
            self.apply_report(self.worker.apply_deletions([self.worker.find_deletion(visitor_id)]))

    def apply_report(self, report: WorkerReport) -> None:
        version, number = self.learner.version, self.learner.version.number
        self.learner.apply_reports([report])
        if version.number != number and report.watermark is not None:
            self.worker.monitor.record_version(version.label, report.watermark)

    def _get_context(self, request: RecommendationRequest) -> Context:
        visitor_id = get_visitor_id(request)
        return EMPTY_CONTEXT if visitor_id is None else self.worker.sessionizer.get_context(visitor_id)
