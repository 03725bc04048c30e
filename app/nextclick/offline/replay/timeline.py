"""Accuracy over event time for a comparison of replays, with the drift alerts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextclick_miner.drift.alerts import Alert
from nextclick_simulator.metrics import compute_gains

_MINUTE_MS, _HOUR_MS, _DAY_MS = 60_000, 3_600_000, 86_400_000
SPAN_WIDTHS_MS = (_MINUTE_MS, 10 * _MINUTE_MS, *(hours * _HOUR_MS for hours in (1, 3, 6, 12)))
SPAN_WIDTHS_MS += tuple(days * _DAY_MS for days in (1, 2, 7, 14, 28, 364))
MIN_SPANS, MAX_SPANS = 8, 200
# Spans are widened until they average this many targets, which gives a hit rate a standard error of 2.5 points.
MEAN_SPAN_TARGETS = 400
# A span with less than this fraction of the median target count has no value.
MIN_TARGET_FRACTION = 0.1


def build_timeline(
    timestamps: NDArray[np.int64],
    ranks_by_model: Mapping[str, Sequence[NDArray[np.int16]]],
    metrics: Sequence[str],
    alerts: Sequence[Alert],
) -> dict[str, Any]:
    """Return each model's `metrics` per span of event time, averaged over its seeds' ranks.

    All models have the same targets in a span, so the difference of two values is paired.
    """
    width_ms = _select_span_width(timestamps)
    spans, span_indices, counts = np.unique(timestamps // width_ms, return_inverse=True, return_counts=True)
    has_value = counts >= MIN_TARGET_FRACTION * np.median(counts)

    def compute_span_means(ranks: Sequence[NDArray[np.int16]], metric: str) -> list[float]:
        sums = np.bincount(span_indices, compute_gains(ranks, metric).mean(0))
        return (sums / counts)[has_value].tolist()

    return {
        "span_ms": width_ms,
        "starts": (spans[has_value] * width_ms).tolist(),
        "targets": counts[has_value].tolist(),
        "models": {
            name: {metric: compute_span_means(ranks, metric) for metric in metrics}
            for name, ranks in ranks_by_model.items()
        },
        "alerts": [
            {"timestamp": alert.timestamp, "kind": alert.kind, "summary": alert.summary} for alert in alerts
        ],
    }


def _select_span_width(timestamps: NDArray[np.int64]) -> int:
    max_span_count = min(max(len(timestamps) // MEAN_SPAN_TARGETS, MIN_SPANS), MAX_SPANS)
    minutes = np.unique(timestamps // _MINUTE_MS) * _MINUTE_MS
    fitting = (width for width in SPAN_WIDTHS_MS if len(np.unique(minutes // width)) <= max_span_count)
    return next(fitting, SPAN_WIDTHS_MS[-1])
