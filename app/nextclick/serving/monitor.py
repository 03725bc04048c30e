"""Online accuracy and latency metrics, current and over time."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nextclick.settings import Settings
from nextclick_simulator.accumulator import AccuracyAccumulator
from nextclick_simulator.metrics import get_metric_names
from nextclick_simulator.scoring import ExclusionPredicate, PrequentialScorer
from nextclick_streams.events import Recommendation, Session, SessionPrefix
from nextclick_streams.formats import decode_versioned

FORMAT = 2
MAX_VERSION_MARKERS = 200
MAX_TIMED_BATCHES = 2_000
TIMING_WINDOW_SECONDS = 60
MAX_SAMPLE_SESSIONS = 8
MAX_SAMPLE_CLICKS = 40


class _MonitorHeader(msgspec.Struct):
    format: int = FORMAT


class _MetricsDelta(_MonitorHeader, kw_only=True):
    tally: AccuracyAccumulator
    samples: list[list[str]]
    timings: list[tuple[int, float]]


class _MonitorState(_MonitorHeader, kw_only=True):
    scorer: PrequentialScorer
    tally: AccuracyAccumulator
    samples: list[list[str]]
    versions: list[tuple[int, str]]


class Monitor:
    def __init__(self, settings: Settings) -> None:
        self.metrics = get_metric_names(settings.k)
        self.lag: int | None = None
        # The items of a few recent sessions, as example queries. They contain no visitor or session id.
        self.samples: deque[list[str]] = deque(maxlen=MAX_SAMPLE_SESSIONS)
        # Callback that receives each batch's prefixes, ranks and baseline ranks, for external scoring.
        self.on_scored: Callable[[Sequence[SessionPrefix], list[int], list[int]], None] | None = None
        self._scorer = PrequentialScorer(settings.k, settings.gap_ms)
        self._accumulator = AccuracyAccumulator()
        self._versions: list[tuple[int, str]] = []
        self._timings: deque[tuple[float, int, float]] = deque(maxlen=MAX_TIMED_BATCHES)

    def record_batch(
        self,
        prefixes: Sequence[SessionPrefix],
        recommendations: Sequence[Recommendation],
        seconds: float,
        excludes: ExclusionPredicate = lambda *_: False,
    ) -> None:
        """Score `prefixes` against earlier recommendations, and store `recommendations` for the next clicks.

        `seconds` is the batch latency. Targets for which `excludes` is true are counted separately, not scored.
        """
        if not prefixes:
            return
        ranks, baseline_ranks = self._scorer.score_clicks(prefixes, recommendations, excludes)
        self._accumulator.add_ranks(prefixes, ranks, baseline_ranks)
        self._timings.append((time.monotonic(), len(prefixes), seconds))
        if self.on_scored:
            self.on_scored(prefixes, ranks, baseline_ranks)

    def close_sessions(self, sessions: Sequence[Session]) -> NDArray[np.float64]:
        """Return the hit rate of each of `sessions`, or NaN for one without a target."""
        self.samples.extend(
            list(session.items) for session in sessions if 2 < len(session.items) <= MAX_SAMPLE_CLICKS
        )
        return np.array([self._scorer.close_session(session) for session in sessions], np.float64)

    def record_version(self, label: str, timestamp: int) -> None:
        self._versions.append((timestamp, label))
        if len(self._versions) > MAX_VERSION_MARKERS:
            # Drop the marker whose neighbours are closest, so that the rest still span the timeline.
            times = np.array([time for time, _ in self._versions])
            del self._versions[1 + int((times[2:] - times[:-2]).argmin())]

    def record_lag(self, message_count: int) -> None:
        self.lag = message_count

    def delete_sessions(self, session_ids: Iterable[str]) -> None:
        self._scorer.delete_sessions(session_ids)
        self.samples.clear()  # samples have no id to filter by

    def get_summary(self) -> dict[str, Any]:
        totals = self._accumulator.compute_totals(self.metrics)
        return {
            **totals,
            **self._accumulator.compute_rolling_metrics(self.metrics),
            "lag": self.lag,
            **self._compute_performance_metrics(),
        }

    def get_timeline(self, metrics: Sequence[str]) -> dict[str, Any]:
        versions = [{"timestamp": timestamp, "label": label} for timestamp, label in self._versions]
        return {
            **self._accumulator.compute_timelines(metrics),
            "versions": versions,
            "span_ms": self._accumulator.model.width_ms,
        }

    def get_sizes(self) -> dict[str, int]:
        return {
            "open_answers": len(self._scorer.answers),
            "timeline_spans": len(self._accumulator.model.spans),
            "version_marks": len(self._versions),
        }

    def drain_metrics(self) -> bytes | None:
        """Return and reset the metrics since the last call, for `merge_metrics` in another process.

        Contains no ids.
        """
        if not self._accumulator.clicks and not self.samples:
            return None
        timings = [(clicks, seconds) for _, clicks, seconds in self._timings]
        delta = _MetricsDelta(
            tally=self._accumulator.flush_targets(), samples=list(self.samples), timings=timings
        )
        self._accumulator = AccuracyAccumulator()
        self._timings.clear()
        self.samples.clear()
        return msgspec.msgpack.encode(delta)

    def merge_metrics(self, data: bytes) -> None:
        delta = decode_versioned(data, _MetricsDelta, FORMAT, "A worker's metrics", msgspec.msgpack)
        self._accumulator.merge(delta.tally)
        self.samples.extend(delta.samples)
        self._timings.extend((time.monotonic(), clicks, seconds) for clicks, seconds in delta.timings)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(
            _MonitorState(
                scorer=self._scorer,
                tally=self._accumulator.flush_targets(),
                samples=list(self.samples),
                versions=self._versions,
            )
        )

    def load_bytes(self, data: bytes) -> None:
        state = decode_versioned(data, _MonitorState, FORMAT, "The stored metrics", msgspec.msgpack)
        self._scorer = msgspec.structs.replace(state.scorer, k=self._scorer.k, gap_ms=self._scorer.gap_ms)
        if state.format < 2:
            self._scorer.answers = {}  # format 1 keyed them by session id, which is no longer the lookup key
        self._accumulator, self._versions = state.tally, state.versions
        self.samples = deque(state.samples, maxlen=MAX_SAMPLE_SESSIONS)

    def _compute_performance_metrics(self) -> dict[str, float | None]:
        """Return throughput and latency over `TIMING_WINDOW_SECONDS`. A click's latency is that of its batch."""
        now = time.monotonic()
        recent = [timing for timing in self._timings if now - timing[0] <= TIMING_WINDOW_SECONDS]
        if not recent:
            unknown = dict.fromkeys(("latency_p50_ms", "latency_p99_ms", "batch_clicks"))
            return {"clicks_per_second": 0.0 if self._timings else None, **unknown}
        ends, clicks, seconds = np.array(recent).T
        latency, batch = np.quantile(
            [seconds * 1000, clicks], [0.5, 0.99], axis=1, weights=clicks, method="inverted_cdf"
        ).T.tolist()
        return {
            # Divide by at least one second, or a single fast batch would inflate the rate.
            "clicks_per_second": float(clicks.sum() / max(now - ends[0] + seconds[0], 1.0)),
            "latency_p50_ms": latency[0],
            "latency_p99_ms": latency[1],
            "batch_clicks": batch[0],
        }
