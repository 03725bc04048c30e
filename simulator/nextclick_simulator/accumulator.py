"""Accumulates a stream's accuracy for a model and a baseline: total, rolling and over time."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from nextclick_simulator.metrics import DEPTH, MISS, build_rank_histogram, compute_accuracy
from nextclick_simulator.metrics_timeline import ROLLING_TARGETS, Timeline
from nextclick_simulator.scoring import EXCLUDED
from nextclick_streams.events import SessionPrefix

MAX_BUFFERED_TARGETS = 1_024

ScoredTarget = tuple[int, int, int]  # timestamp, the model's rank, the baseline's rank


def _create_empty_histogram() -> list[int]:
    return [0] * (DEPTH + 1)


class RankCounts(msgspec.Struct, array_like=True):
    """Rank histograms of the model and the baseline."""

    model: list[int] = msgspec.field(default_factory=_create_empty_histogram)
    baseline: list[int] = msgspec.field(default_factory=_create_empty_histogram)


class AccuracyAccumulator(msgspec.Struct):
    clicks: int = 0
    excluded: int = 0
    first_click: int | None = None
    last_click: int | None = None
    model: Timeline = msgspec.field(default_factory=Timeline)
    baseline: Timeline = msgspec.field(default_factory=Timeline)
    latest: list[ScoredTarget] = []
    # Buffered targets. A flush has a fixed cost, which must be amortized over single-click batches.
    unfiled: list[ScoredTarget] = []
    # For the targets that are carts or purchases.
    by_type: dict[str, RankCounts] = {}

    def add_ranks(
        self, prefixes: Sequence[SessionPrefix], ranks: Sequence[int], baseline_ranks: Sequence[int]
    ) -> None:
        times = [prefix.click.timestamp for prefix in prefixes]
        self.clicks += len(times)
        self.excluded += ranks.count(EXCLUDED)
        self._extend_time_range(min(times), max(times))
        if len(times) >= MAX_BUFFERED_TARGETS:
            columns = np.array([times, ranks, baseline_ranks], np.int64)
            self.flush_targets()._add_targets(columns[:, columns[1] >= 0])
        else:
            scored = zip(times, ranks, baseline_ranks, strict=True)
            self.unfiled += [target for target in scored if target[1] >= 0]
        for row in [row for row, prefix in enumerate(prefixes) if prefix.click.type != "view"]:
            if (rank := ranks[row]) >= 0:
                counts, baseline_rank = self._get_rank_counts(prefixes[row].click.type), baseline_ranks[row]
                counts.model[rank if rank <= DEPTH else MISS] += 1
                counts.baseline[baseline_rank if baseline_rank <= DEPTH else MISS] += 1
        if len(self.unfiled) >= MAX_BUFFERED_TARGETS:
            self.flush_targets()

    def merge(self, other: AccuracyAccumulator) -> None:
        self.clicks += other.clicks
        self.excluded += other.excluded
        if other.first_click is not None and other.last_click is not None:
            self._extend_time_range(other.first_click, other.last_click)
        self.model.merge(other.flush_targets().model)
        self.baseline.merge(other.baseline)
        self.latest = (self.latest + other.latest)[-ROLLING_TARGETS:]
        for click_type, added in other.by_type.items():
            counts = self._get_rank_counts(click_type)
            counts.model = np.add(counts.model, added.model).tolist()
            counts.baseline = np.add(counts.baseline, added.baseline).tolist()

    def flush_targets(self) -> Self:
        if self.unfiled:
            self._add_targets(np.array(self.unfiled, np.int64).T)
            self.unfiled = []
        return self

    def compute_totals(self, names: Sequence[str]) -> dict[str, Any]:
        counts = self.flush_targets().model.sum_histograms()
        return {
            "clicks": self.clicks,
            "targets": int(counts.sum()),
            "excluded_targets": self.excluded,
            "first_click": self.first_click,
            "last_click": self.last_click,
            "metrics": compute_accuracy(counts, names),
            "baseline": compute_accuracy(self.baseline.sum_histograms(), names),
            "by_type": {
                click_type: {
                    "targets": sum(ranks.model),
                    "metrics": compute_accuracy(np.array(ranks.model), names),
                    "baseline": compute_accuracy(np.array(ranks.baseline), names),
                }
                for click_type, ranks in sorted(self.by_type.items())
            },
        }

    def compute_rolling_metrics(self, names: Sequence[str]) -> dict[str, Any]:
        _, ranks, baseline_ranks = np.array(self.flush_targets().latest, np.int64).reshape(-1, 3).T
        return {
            "rolling": compute_accuracy(build_rank_histogram(ranks), names),
            "rolling_baseline": compute_accuracy(build_rank_histogram(baseline_ranks), names),
        }

    def compute_timelines(self, names: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
        self.flush_targets()
        return {"model": self.model.compute_points(names), "baseline": self.baseline.compute_points(names)}

    def _add_targets(self, columns: NDArray[np.int64]) -> None:
        """`columns` [3, targets] holds the fields of `ScoredTarget`."""
        self.model.add_ranks(columns[0], columns[1])
        self.baseline.add_ranks(columns[0], columns[2])
        self.latest += zip(*columns[:, -ROLLING_TARGETS:].tolist(), strict=True)
        del self.latest[:-ROLLING_TARGETS]

    def _get_rank_counts(self, click_type: str) -> RankCounts:
        if click_type not in self.by_type:
            self.by_type[click_type] = RankCounts()
        return self.by_type[click_type]

    def _extend_time_range(self, first: int, last: int) -> None:
        self.first_click = first if self.first_click is None else min(first, self.first_click)
        self.last_click = last if self.last_click is None else max(last, self.last_click)
