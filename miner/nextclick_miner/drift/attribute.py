"""Change detection for one attribute: its values, the steps between them, and its patterns."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from nextclick_miner.arrays import grow_array
from nextclick_miner.drift import kinds
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.detector import ChangeDetector, ChangeDetectorState
from nextclick_miner.drift.periods import Periods, remap_counts
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.drift.renames import ItemValues
from nextclick_miner.drift.values import compute_value_occurrences
from nextclick_miner.drift.views import ViewLog, ViewsState
from nextclick_miner.graphlets.enumeration import Graphlets, find_value_pairs
from nextclick_miner.graphlets.shapes import Edges
from nextclick_miner.settings import DriftSettings
from nextclick_miner.storage.blocks import AttributeColumn, Value
from nextclick_miner.storage.serialization import SparseCounts


class AttributeTrackerState(Struct):
    watches: dict[str, ChangeDetectorState]
    views: ViewsState
    view_counts: SparseCounts
    view_totals: np.ndarray
    credits: np.ndarray
    item_values: dict[str, Value]


class AttributeTracker:
    def __init__(self, name: str, settings: DriftSettings, recent: RecentSessions, periods: Periods) -> None:
        self.recent, self.periods = recent, periods
        self.detectors = {
            kind.name: ChangeDetector(name, kind, settings, recent, periods)
            for kind in (*kinds.KINDS, kinds.TOGETHER)
        }
        self.views = ViewLog(recent.next)
        self.item_values = ItemValues(name)
        # Per period: the view count of each value, by its index in `views`, and the total view count.
        self.view_counts, self.view_totals = (
            np.zeros((0, periods.capacity), np.int32),
            np.zeros(periods.capacity, np.int64),
        )
        self.credits = np.zeros(0, np.int32)

    def observe_sessions(
        self,
        column: AttributeColumn,
        steps: Graphlets,
        offsets: np.ndarray,
        graphlets: Graphlets,
        visitors: np.ndarray,
    ) -> list[Detection]:
        """Process the sessions last appended to `recent`, and return the detected increases."""
        first = self.recent.next - len(visitors)
        values = self._count_views(column, np.diff(offsets), first)
        return [
            detection
            for kind, keys in zip(kinds.KINDS, (graphlets, steps, values), strict=True)
            for detection in self.detectors[kind.name].observe_occurrences(keys, visitors)
        ]

    def count_purchases(self, column: AttributeColumn, offsets: np.ndarray, is_purchase: np.ndarray) -> None:
        """Count the pairs of values that each of the sessions last appended to `recent` bought."""
        pairs = find_value_pairs(column.labels, np.where(is_purchase[:, None], column.codes, -1), offsets)
        self.detectors[kinds.TOGETHER.name].observe_occurrences(pairs, np.zeros(len(offsets) - 1, np.int32))

    def find_occurrences(self, kind: str, edges: Edges) -> np.ndarray:
        """Return the ascending indices of the recent sessions that contain the value, step or pattern `edges`."""
        return (
            self.views.find_occurrences(edges[0][0])
            if kind == "value"
            else self.detectors[kind].find_occurrences(edges)
        )

    def remap_periods(self, moves: np.ndarray) -> None:
        self.view_counts, self.view_totals = (
            remap_counts(self.view_counts, moves, self.periods.capacity),
            remap_counts(self.view_totals, moves, self.periods.capacity),
        )
        for detector in self.detectors.values():
            detector.remap_periods(moves)

    def trim_state(self, unseen_since: int) -> None:
        for detector in self.detectors.values():
            detector.trim_state(unseen_since)
        # A value's history is retained while the value is tracked.
        tracked = self.detectors["value"].labels.names
        if self.views.trim_sessions(self.recent.first, also_keep=tracked):
            self.view_counts[np.flatnonzero([not name for name in self.views.labels.names])] = 0

    def rename_values(self, renames: Mapping[str, str]) -> None:
        for detector in self.detectors.values():
            detector.rename_values(renames)
        old, new = self.views.rename_labels(renames)
        self._ensure_capacity()
        np.add.at(self.view_counts, new, self.view_counts[old])
        self.view_counts[old] = 0

    def get_state_dict(self) -> AttributeTrackerState:
        detector_states = {kind: detector.get_state_dict() for kind, detector in self.detectors.items()}
        counts = SparseCounts.from_dense(self.view_counts)
        return AttributeTrackerState(
            detector_states,
            self.views.get_state_dict(),
            counts,
            self.view_totals,
            self.credits,
            self.item_values.known,
        )

    def load_state_dict(self, state: AttributeTrackerState) -> None:
        for kind, detector in state.watches.items():
            self.detectors[kind].load_state_dict(detector)
        self.views.load_state_dict(state.views)
        self.view_counts, self.view_totals = state.view_counts.to_dense(), state.view_totals
        self.credits, self.item_values.known = state.credits, state.item_values

    def _count_views(self, column: AttributeColumn, lengths: np.ndarray, first: int) -> Graphlets:
        session_indices = np.repeat(np.arange(len(lengths)), lengths)
        clicks, value_indices = self.views.add_column(column, first + session_indices)
        self._ensure_capacity()
        times = self.recent.times[self.recent.get_rows(first, self.recent.next)]
        periods = self.periods.find_periods(times)[session_indices]
        in_period = periods[clicks] >= 0
        np.add.at(self.view_counts, (value_indices[in_period], periods[clicks][in_period]), 1)
        self.view_totals += np.bincount(periods[periods >= 0], minlength=self.periods.capacity)
        return compute_value_occurrences(
            self.views.labels.names, value_indices, session_indices[clicks], lengths, self.credits
        )

    def _ensure_capacity(self) -> None:
        if len(self.credits) < len(self.views.labels):
            capacity = len(self.views.labels) * 3 // 2
            self.view_counts, self.credits = (
                grow_array(self.view_counts, capacity),
                grow_array(self.credits, capacity),
            )
