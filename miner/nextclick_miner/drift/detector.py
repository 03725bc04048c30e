"""Detects changes in the session fraction of one attribute's values, steps or patterns.

A log stores the occurrences in the recent sessions. A subject is tracked from its fourth logged occurrence: it
gets a sequential test and per-period counts, both backfilled from the log.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import Struct

from nextclick_miner.arrays import grow_array
from nextclick_miner.drift import kernels as loops
from nextclick_miner.drift.alerts import Direction
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.kinds import VALUE, SubjectKind
from nextclick_miner.drift.likelihood import (
    MAX_VERTICES,
    RARITY_CLASSES,
    UP,
    compute_length_effect,
    compute_thresholds,
)
from nextclick_miner.drift.periods import Periods, remap_counts
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.drift.renames import rename_keys
from nextclick_miner.drift.seasonality import Seasonality, SeasonalityState
from nextclick_miner.drift.values import estimate_dispersions
from nextclick_miner.graphlets.enumeration import MASK, UNKNOWN, Graphlets, decode_keys, reindex_keys
from nextclick_miner.graphlets.hash_table import WIDTH, HashTable
from nextclick_miner.graphlets.shapes import (
    BIT,
    MAX_NODES,
    MAX_SUBPATTERNS,
    Edges,
    PatternTable,
    decode_edges,
)
from nextclick_miner.id_index import IdIndex
from nextclick_miner.settings import DriftSettings
from nextclick_miner.storage.serialization import SparseCounts, downcast_integers

LOG_COLUMNS = [*range(MASK + 1), loops.SESSION, loops.VISITOR]
_DISPERSION_INTERVAL = 2_048  # sessions


class ChangeDetectorState(Struct):
    floor: int
    labels: list[str]
    log: list[np.ndarray]
    watched: np.ndarray
    tests: np.ndarray
    hulls: np.ndarray
    period_counts: SparseCounts
    bars: np.ndarray
    dispersions: np.ndarray
    rhythms: SeasonalityState


class ChangeDetector:
    period_counts: np.ndarray

    def __init__(
        self,
        attribute: str,
        kind: SubjectKind,
        settings: DriftSettings,
        recent: RecentSessions,
        periods: Periods,
    ) -> None:
        self.attribute, self.kind, self.settings = attribute, kind, settings
        self.recent, self.periods = recent, periods
        self.min_change = float(getattr(settings, kind.min_change))
        self.floor = recent.next  # index of the first logged session
        self.labels = IdIndex()
        self.log = HashTable(by_nodes=True)
        self.thresholds, self.dispersions = np.full((2, RARITY_CLASSES), np.inf), np.ones(0)
        self.seasonality = Seasonality(SeasonalityState(recent.next), recent, self.count_occurrences)
        hulls, counts = (
            np.zeros((0, 2, MAX_VERTICES + 1, 2), np.int32),
            np.zeros((0, periods.capacity), np.int32),
        )
        self._set_tracked(np.zeros((0, WIDTH), np.int32), np.zeros((0, 4), np.int64), hulls, counts)

    def observe_occurrences(self, occurrences: Graphlets, visitors: np.ndarray) -> list[Detection]:
        """Process the `occurrences` of the sessions last appended to `recent`, and return the detected increases."""
        if not len(occurrences.keys):
            return []
        session_indices = np.repeat(np.arange(len(visitors)), np.diff(occurrences.offsets))
        entries = np.zeros((len(session_indices), WIDTH), np.int32)
        entries[:, : MASK + 1] = occurrences.encode_keys(self.labels)
        entries[:, loops.SESSION] = session_indices + (self.recent.next - len(visitors) - self.floor)
        entries[:, loops.VISITOR] = visitors[session_indices]
        self.log.reserve_rows(len(entries))
        detections: list[Detection] = []
        while len(entries):
            self.tracked.reserve_rows(MAX_SUBPATTERNS)
            if len(self.tests) < len(self.tracked.rows):
                self._resize_arrays()
            processed_count, detection_count = loops.observe_entries(
                self._get_kernel_arrays(), entries, self._detected
            )
            detections += self._collect_detections(detection_count)
            entries = entries[processed_count:]
        return detections

    def sweep_subjects(self, rates: np.ndarray) -> list[Detection]:
        """Detect decreases, and changes in seasonal subjects. Add the occurrences per session to `rates`."""
        self.seasonality.update_counts()
        detection_count = loops.sweep_patterns(
            self._get_kernel_arrays(), self.recent.next - 1, rates, self._detected
        )
        detections = list(self._collect_detections(detection_count))
        for key, detection in self.seasonality.detect_changes(
            self.thresholds, self.dispersions, self.min_change
        ):
            detection = self._attach_subject(detection, key)
            if self._is_large(detection) and detection.is_significant(
                self._compute_length_effect(detection), self.min_change, 0.5
            ):
                self.seasonality.start_baseline(key)
                detections.append(detection)
        return detections

    def update_thresholds(self, rates: np.ndarray) -> None:
        self.thresholds = compute_thresholds(rates, self.settings.quiet_sessions, self.kind.margins)
        if self.kind is VALUE and self.recent.next % _DISPERSION_INTERVAL == 0:
            log = self.log.rows[: len(self.log)]
            self.dispersions = estimate_dispersions(log[:, 0], log[:, loops.SESSION], len(self.labels))

    def trim_state(self, unseen_since: int) -> None:
        """Truncate the log to the recent sessions, and drop the subjects last seen before `unseen_since`."""
        log, last = self.log.rows[: len(self.log)], self.tests[: len(self.tracked), loops.LAST]
        floor, max_patterns = max(self.floor, self.recent.first), self.settings.max_patterns
        if len(log) > self.kind.max_log:
            floor = max(floor, self.floor + int(log[-self.kind.max_log * 7 // 8, loops.SESSION]) + 1)
        if floor == self.floor and len(last) <= max_patterns:
            return
        kept = np.flatnonzero(last >= unseen_since)
        if len(last) > max_patterns:
            kept = np.sort(kept[np.argsort(last[kept], kind="stable")[-max_patterns * 7 // 8 :]])
        log = log[log[:, loops.SESSION] >= floor - self.floor]
        log[:, loops.SESSION] -= floor - self.floor
        self.floor = floor
        self._retain_rows(log, self.tracked.rows, kept)

    def rename_values(self, renames: Mapping[str, str]) -> None:
        """Move each old name's history to its new name in `renames`, replacing the new name's own history."""
        log, tracked = self.log.rows[: len(self.log)], self.tracked.rows[: len(self.tracked)]
        (log, log_kept), (tracked, kept), (keys, keys_kept) = (
            rename_keys(rows, self.labels, renames) for rows in (log, tracked, self.seasonality.state.keys)
        )
        self.seasonality.state.keys = keys
        self.seasonality.retain_rows(keys_kept)
        self._retain_rows(log[log_kept], tracked, kept)

    def remap_periods(self, moves: np.ndarray) -> None:
        self.period_counts = remap_counts(self.period_counts, moves, self.periods.capacity)

    def get_edges(self, key: np.ndarray) -> Edges:
        return decode_edges(self.labels.names, key.tolist(), key[MASK])

    def find_occurrences(self, edges: Edges) -> np.ndarray:
        """Return the ascending indices of the logged sessions that contain `edges`."""
        values = sorted({value for edge in edges for value in edge})
        mask = sum(int(BIT[values.index(first), values.index(second)]) for first, second in edges)
        value_indices = [self.labels.indices.get(value, UNKNOWN) for value in values] + [-1] * MAX_NODES
        nodes = tuple(np.array(value_indices[:MAX_NODES], np.int32))
        return self.floor + loops.find_occurrences(self.log.rows, self.log.heads, nodes, mask, 0)

    def count_occurrences(
        self, keys: np.ndarray, first: int, columns: np.ndarray, counts: np.ndarray
    ) -> None:
        """Add each occurrence in session `first + s` to counts[key, columns[s]], unless that column is -1."""
        loops.count_occurrences(self.log.rows, self.log.heads, keys, columns, first - self.floor, counts)

    def get_history(self, include: PatternTable) -> tuple[PatternTable, np.ndarray]:
        """Return the patterns of `include`, then the other tracked patterns, with int32[P, periods] counts."""
        keys = np.column_stack([include.nodes, include.masks]).astype(np.int32)
        keys = reindex_keys(include.labels, keys, self.labels, add_missing=False)
        rows = loops.find_rows(self.tracked.rows, self.tracked.heads, keys)
        counts, from_log = (
            self.period_counts[rows],
            np.zeros(((rows < 0).sum(), self.periods.capacity), np.int32),
        )
        times = self.recent.times[self.recent.get_rows(self.floor, self.recent.next)]
        self.count_occurrences(keys[rows < 0], self.floor, self.periods.find_periods(times), from_log)
        counts[rows < 0] = from_log
        rest = np.setdiff1d(np.arange(len(self.tracked)), rows)
        labels, keys = decode_keys(self.labels, self.tracked.rows[rest])
        others = PatternTable(labels, keys[:, :MASK], keys[:, MASK], np.zeros(len(rest), np.int32), rest < 0)
        return include.concatenate_table(others), np.concatenate([counts, self.period_counts[rest]])

    def get_state_dict(self) -> ChangeDetectorState:
        log = [downcast_integers(self.log.rows[: len(self.log), column]) for column in LOG_COLUMNS]
        arrays = self.tracked.rows, self.tests, self.hulls, self.period_counts
        rows, tests, hulls, counts = (array[: len(self.tracked)] for array in arrays)
        names, seasonality = self.labels.names, self.seasonality.state
        return ChangeDetectorState(
            self.floor,
            names,
            log,
            rows,
            tests,
            hulls,
            SparseCounts.from_dense(counts),
            self.thresholds,
            self.dispersions,
            seasonality,
        )

    def load_state_dict(self, state: ChangeDetectorState) -> None:
        self.floor, self.thresholds, self.labels = state.floor, state.bars, IdIndex(state.labels)
        self.dispersions = state.dispersions
        log = np.zeros((len(state.log[0]), WIDTH), np.int32)
        log[:, LOG_COLUMNS] = np.column_stack(state.log)
        self.log, self.seasonality.state = HashTable(by_nodes=True, rows=log), state.rhythms
        self._set_tracked(state.watched, state.tests, state.hulls, state.period_counts.to_dense())

    def _retain_rows(self, log: np.ndarray, tracked: np.ndarray, kept: np.ndarray) -> None:
        self.log = HashTable(by_nodes=True, rows=log)
        self._set_tracked(tracked[kept], self.tests[kept], self.hulls[kept], self.period_counts[kept])
        rows = loops.find_rows(self.tracked.rows, self.tracked.heads, self.seasonality.state.keys)
        self.seasonality.retain_rows(np.flatnonzero(rows >= 0))
        self.labels.retain_indices(log[:, :MASK], tracked[kept, :MASK])

    def _set_tracked(
        self, rows: np.ndarray, tests: np.ndarray, hulls: np.ndarray, counts: np.ndarray
    ) -> None:
        self.tracked = HashTable(by_nodes=False, rows=rows)
        self.tests, self.hulls, self.period_counts = tests, hulls, counts
        self._resize_arrays()

    def _resize_arrays(self) -> None:
        capacity = len(self.tracked.rows)
        self.tests, self.hulls = grow_array(self.tests, capacity), grow_array(self.hulls, capacity)
        self.period_counts = grow_array(self.period_counts, capacity)
        self._detection_rows, self._detected = (
            np.zeros((capacity, loops.LENGTH_EFFECT + 1)),
            np.zeros(capacity, np.int64),
        )

    def _get_kernel_arrays(self) -> loops.DetectorArrays:
        recent, skipped = self.recent, self.floor - self.recent.first
        return loops.DetectorArrays(
            log=self.log.rows,
            log_heads=self.log.heads,
            tracked=self.tracked.rows,
            tracked_heads=self.tracked.heads,
            tests=self.tests,
            hulls=self.hulls,
            period_counts=self.period_counts,
            detections=self._detection_rows,
            thresholds=self.thresholds,
            dispersions=self.dispersions,
            subpattern_offsets=self.kind.subpatterns[0],
            subpatterns=self.kind.subpatterns[1],
            times=recent.times[skipped:],
            strata=recent.strata[skipped:],
            earlier=recent.earlier[skipped:],
            floor=self.floor,
            period_starts=self.periods.starts,
            min_change=self.min_change,
            min_span=self.kind.min_span,
            grows_with_length=self.kind is not VALUE,
        )

    def _collect_detections(self, detection_count: int) -> Iterator[Detection]:
        """Yield the first `detection_count` kernel detections, except small ones and those that are seasonal."""
        for row in self._detected[:detection_count].tolist():
            at, direction_code, nats, since, start, before, after, threshold, lengths = self._detection_rows[
                row
            ].tolist()
            direction: Direction = "up" if direction_code == UP else "down"
            detection = Detection(int(since), int(start), int(at), direction, before, after, nats, threshold)
            key = self.tracked.rows[row, : MASK + 1]
            if self._is_large(detection) and not self.seasonality.is_seasonal_change(
                key, detection, lengths, self.min_change, self.floor
            ):
                yield self._attach_subject(detection, key)

    def _is_large(self, detection: Detection) -> bool:
        return abs(detection.after - detection.before) >= self.kind.min_difference

    def _attach_subject(self, detection: Detection, key: np.ndarray) -> Detection:
        return detection._replace(kind=self.kind.name, attribute=self.attribute, edges=self.get_edges(key))

    def _compute_length_effect(self, detection: Detection) -> float:
        if detection.start <= self.floor or self.kind is VALUE:
            return 1.0
        recent = self.recent
        span = np.array([max(detection.since, self.floor), detection.start, detection.at + 1]) - recent.first
        occurrences = self.find_occurrences(detection.edges) - recent.first
        return compute_length_effect(occurrences, recent.strata, recent.earlier, *span)
