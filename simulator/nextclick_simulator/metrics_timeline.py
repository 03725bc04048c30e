"""Accuracy over event time, in bounded space."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nextclick_simulator.metrics import DEPTH, MISS, compute_accuracy, compute_gains

MAX_SPANS = 400
ROLLING_TARGETS = 2_000


class Timeline(msgspec.Struct):
    """Rank histograms by event-time span. `width_ms` doubles when there are more than MAX_SPANS spans."""

    width_ms: int = 60_000
    spans: dict[int, list[int]] = {}

    def add_ranks(self, timestamps: NDArray[np.int64], ranks: NDArray[np.int64]) -> None:
        spans, span_indices = np.unique(timestamps // self.width_ms, return_inverse=True)
        cells = span_indices * (DEPTH + 1) + np.where(ranks > DEPTH, MISS, ranks)
        histograms = np.bincount(cells, minlength=len(spans) * (DEPTH + 1)).reshape(-1, DEPTH + 1)
        for span, counts in zip(spans.tolist(), histograms, strict=True):
            self._add_histogram(span, counts)
        while len(self.spans) > MAX_SPANS:
            self._double_width()

    def merge(self, other: Timeline) -> None:
        while self.width_ms < other.width_ms:
            self._double_width()
        for span, counts in other.spans.items():
            self._add_histogram(span * other.width_ms // self.width_ms, np.array(counts))
        while len(self.spans) > MAX_SPANS:
            self._double_width()

    def sum_histograms(self) -> NDArray[np.int64]:
        return np.array(list(self.spans.values()), np.int64).reshape(-1, DEPTH + 1).sum(0)

    def compute_points(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Return each span's target and hit counts, and rolling means over about ROLLING_TARGETS targets."""
        spans = sorted(self.spans)
        if not spans:
            return []
        counts = np.array([self.spans[span] for span in spans])
        targets = counts.sum(1)
        points = [
            {
                "timestamp": (span + 1) * self.width_ms,
                "targets": count,
                "hits": count - self.spans[span][MISS],
            }
            for span, count in zip(spans, targets.tolist(), strict=True)
        ]
        if targets.sum() <= ROLLING_TARGETS:
            # The window covers all targets, so skip the slow import of river.
            return [
                point | compute_accuracy(cumulative, names)
                for point, cumulative in zip(points, counts.cumsum(0), strict=True)
            ]

        from river import stats, utils

        window = math.ceil(ROLLING_TARGETS / targets.mean())
        for name in names:
            rolling = utils.Rolling(stats.Mean, window_size=window)
            means = counts @ compute_gains(np.arange(DEPTH + 1), name) / targets
            for point, mean in zip(points, means.tolist(), strict=True):
                rolling.update(mean, point["targets"])
                point[name] = max(rolling.obj.get(), 0.0)  # removing values can round the mean below 0
        return points

    def _add_histogram(self, span: int, counts: NDArray[np.int64]) -> None:
        self.spans[span] = (counts + self.spans.get(span, 0)).tolist()

    def _double_width(self) -> None:
        narrow, self.spans = self.spans, {}
        self.width_ms *= 2
        for span, counts in narrow.items():
            self._add_histogram(span // 2, np.array(counts))
