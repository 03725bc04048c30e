"""The learner role: applies the workers' reports, starting at `Learner.apply_reports`."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.experiments.results import ExperimentResults
from nextclick.learning.bots import is_bot
from nextclick.learning.deduplication import ClickDeduplicator
from nextclick.learning.mining import MiningStage
from nextclick.learning.training import TrainingStage
from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.roles.training_schedule import TrainingSchedule
from nextclick.roles.visitor_data import VisitorData
from nextclick.serving.monitor import Monitor
from nextclick.settings import Settings
from nextclick.versions.version import ModelVersion
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.events import Session
from nextclick_streams.formats import decode_versioned

FORMAT = 1
# The batch size grows with the processed count: small steps for a new model, throughput for a mature one.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 2048
_BATCH_SIZE_DIVISOR = 16
# Gradient steps are skipped while at least this many events are queued behind the current batch.
SHED_BACKLOG = 25_000


def compute_batch_size(processed_count: int) -> int:
    """Return the next batch size, in clicks or sessions, after `processed_count` of them."""
    return min(max(processed_count // _BATCH_SIZE_DIVISOR, MIN_BATCH_SIZE), MAX_BATCH_SIZE)


class _LearnerState(msgspec.Struct):
    format: int
    counters: dict[str, int]
    watermark: int | None = None


class Learner:
    """Mines patterns and trains models. If `training` is None, it only mines."""

    def __init__(
        self,
        settings: Settings,
        mining: MiningStage,
        training: TrainingStage | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        self.settings, self.mining, self._training = settings, mining, training
        self.monitor = monitor or Monitor(settings)
        self.schedule = TrainingSchedule(settings)
        # From the latest report that had one. It is the only time by which ids expire.
        self.watermark: int | None = None
        # True while the last commit may contain the ids of a deleted visitor.
        self.has_stale_ids = False
        # The blobs of deleted visitors' experiment results that may still be on disk.
        self.deleted_blob_names: set[str] = set()
        self.deduplicator, self.results = ClickDeduplicator(), ExperimentResults(settings)
        self.counters = {
            "learned_sessions": mining.miner.sessions,
            "shed_sessions": 0,
            "robot_sessions": 0,
            "repeated_clicks": 0,
        }

    @property
    def catalog(self) -> Catalog:
        return self.mining.catalog

    @property
    def can_train(self) -> bool:
        return self._training is not None

    @property
    def training(self) -> TrainingStage:
        assert self._training is not None
        return self._training

    @property
    def version(self) -> ModelVersion:
        """The model version in training. Its `number` is incremented after each batch."""
        return self.training.version

    def apply_reports(
        self, reports: Sequence[WorkerReport], *, waited_seconds: float = 0.0, backlog: int = 0
    ) -> list[Alert]:
        """Apply `reports` in order, and return the drift alerts. Their sessions are learned in common batches.

        `waited_seconds` and `backlog` are passed to `learn_sessions`.
        """
        alerts: list[Alert] = []
        sessions: list[Session] = []
        hit_rates: list[float | None] = []
        watermark = self.watermark
        for index, report in enumerate(reports, 1):
            if report.entries or report.item_clicks:
                self.catalog.upsert_entries(report.entries)
                self.catalog.update_from_clicks(report.item_clicks)
            if report.metrics:
                self.monitor.merge_metrics(report.metrics)
            if report.experiment:
                self.results.merge_records(report.experiment)
            sessions += report.sessions
            hit_rates += report.hit_rates
            watermark = watermark if report.watermark is None else report.watermark
            if report.deletions or index == len(reports):
                alerts += self.learn_sessions(
                    sessions, hit_rates, watermark=watermark, waited_seconds=waited_seconds, backlog=backlog
                )
                sessions, hit_rates = [], []
                for deletion in report.deletions:
                    self._delete_visitor(deletion)
        return alerts

    def learn_sessions(
        self,
        sessions: Sequence[Session],
        hit_rates: Sequence[float | None] | np.ndarray | None = None,
        *,
        watermark: int | None = None,
        waited_seconds: float = 0.0,
        backlog: int = 0,
    ) -> list[Alert]:
        """Learn closed `sessions`, advance to `watermark`, and return drift alerts.

        Gradient steps are skipped if `waited_seconds` or `backlog` (the count of queued events) exceeds its
        limit.
        """
        train = backlog < SHED_BACKLOG and waited_seconds <= self.settings.kafka.shed_after_seconds
        rates = np.full(len(sessions), np.nan) if hit_rates is None else np.array(hit_rates, np.float64)
        indices, kept = self._filter_sessions(sessions)
        rates, alerts, start = rates[indices], [], 0
        self.schedule.start_clock(watermark, kept)
        while start < len(kept):
            end = start + compute_batch_size(2 * self.counters["learned_sessions"])
            alerts += self._learn_batch(kept[start:end], rates[start:end], train)
            start = end
        if watermark is not None:
            self.watermark = watermark
            self.mining.expire_ids(watermark - self.settings.retention_ms)
            self.results.expire_visitors(watermark)
        if self.can_train and (now := watermark or (kept[-1].end if kept else None)):
            alerts += self._train_deferred(self.schedule.advance_time(now), now)
        return alerts

    def fit(self, sessions: Sequence[Session], progress: Callable[[str], None] | None = None) -> None:
        """Train on all of `sessions` for multiple epochs, with early stopping."""
        if sessions:
            self.training.fit(list(sessions), self.mining.add_sessions, progress or (lambda message: None))
            self.counters["learned_sessions"] += len(sessions)
            self.version.number += 1

    def get_visitor_data(self, ids: VisitorDeletion) -> VisitorData:
        """Return the learner's fields of the data that is stored under `ids`."""
        session_ids = {*ids.session_ids, *ids.visitor_ids}
        return VisitorData(
            experiments=list(filter(None, map(self.results.get_visitor_data, ids.visitor_ids))),
            alerts=[
                alert.id for alert in self.mining.drift.alerts if session_ids.intersection(alert.examples)
            ],
        )

    def get_sizes(self) -> dict[str, int]:
        trained = self._training.get_sizes() if self._training else {}
        return self.mining.get_sizes() | trained | self.deduplicator.get_sizes() | self.results.get_sizes()

    def commit_state(
        self, store: PatternStore, blobs: Mapping[str, bytes | None] = {}, full_snapshot: bool = False
    ) -> None:
        """Write the mining, deduplication and schedule state, plus `blobs`, in one synced batch.

        Set `full_snapshot` if `store` is not the one passed to `load_state`.
        """
        state_blobs = {
            "learner": msgspec.json.encode(_LearnerState(FORMAT, self.counters, self.watermark)),
            "schedule": self.schedule.to_bytes(),
        }
        self.mining.commit_state(
            {**self.deduplicator.get_changed_blobs(store, full_snapshot), **state_blobs, **blobs}, into=store
        )
        self.deduplicator.mark_saved()
        self.has_stale_ids = False

    def load_state(self, store: PatternStore) -> bool:
        """Load the state from `store`. Return False if it has no click fingerprints."""
        if data := store.get_blob("learner"):
            state = decode_versioned(data, _LearnerState, FORMAT, "The learner's state")
            self.counters, self.watermark = self.counters | state.counters, state.watermark
        if data := store.get_blob("schedule"):
            self.schedule.load_bytes(data)
        return self.deduplicator.load_state(store)

    def _filter_sessions(self, sessions: Sequence[Session]) -> tuple[list[int], list[Session]]:
        """Return the indices and the deduplicated copies of the non-bot `sessions` that have new clicks."""
        indices, kept = [], []
        for index, (original, new) in enumerate(
            zip(sessions, self.deduplicator.deduplicate_sessions(sessions), strict=True)
        ):
            self.counters["repeated_clicks"] += len(original.items) - len(new.items)
            if is_bot(new):
                self.counters["robot_sessions"] += 1
            elif new.items:
                indices.append(index)
                kept.append(new)
        return indices, kept

    def _learn_batch(self, sessions: list[Session], hit_rates: np.ndarray, train: bool) -> list[Alert]:
        mining, training = self.mining, self._training
        self.counters["learned_sessions"] += len(sessions)
        if training is None:
            return mining.learn_sessions(sessions, {})
        signals = {"new_items": training.compute_new_item_ratios(sessions), "hit_rate": hit_rates}
        if not (due := self.schedule.select_sessions(sessions)):
            return mining.learn_sessions(sessions, signals)
        # Train before mining, so that the pattern features do not leak these sessions.
        training.learn_sessions(due, train=train)
        self.counters["shed_sessions"] += 0 if train else len(due)
        return mining.learn_sessions(sessions, signals) + self._finish_training(sessions[-1].end)

    def _train_deferred(self, sessions: list[Session], now: int) -> list[Alert]:
        """Train on `sessions`, which are already mined. The model's patterns exclude them until the end."""
        start, trained_count = 0, self.counters["learned_sessions"] - len(sessions)
        while start < len(sessions):
            end = start + compute_batch_size(2 * (trained_count + start))
            self.training.learn_sessions(sessions[start:end])
            start = end
        return self._finish_training(now) if sessions else []

    def _finish_training(self, now: int) -> list[Alert]:
        self.version.number += 1
        alerts = self.mining.record_losses(self.training.drain_losses(), now)
        self.training.sync_patterns()
        return alerts

    def _delete_visitor(self, deletion: VisitorDeletion) -> None:
        for visitor_id in deletion.visitor_ids:
            self.deleted_blob_names.update(self.results.delete_visitor(visitor_id))
        # Anonymous clicks are keyed by session id, which may persist after the sessionizer has expired it.
        session_ids = [*deletion.session_ids, *deletion.visitor_ids]
        self.monitor.delete_sessions(session_ids)
        self.has_stale_ids |= self.mining.delete_sessions(session_ids)
        self.has_stale_ids |= self.schedule.delete_visitor(deletion)
