"""Detects drift in closed sessions. The alerts are independent of the batch size."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nextclick_miner.clock import DAY
from nextclick_miner.drift.alert_log import AlertLog
from nextclick_miner.drift.alerts import Alert, Chart
from nextclick_miner.drift.attribute import AttributeTracker
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.kinds import KINDS
from nextclick_miner.drift.likelihood import MIN_BASELINE, RARITY_CLASSES
from nextclick_miner.drift.metadata import SessionDetails
from nextclick_miner.drift.periods import FractionHistory, PatternHistory, Periods
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.drift.reporting import AlertBuilder
from nextclick_miner.drift.signal_tracker import SignalTracker
from nextclick_miner.drift.state import MonitorState, decode_monitor_state
from nextclick_miner.drift.views import ViewLog
from nextclick_miner.graphlets.enumeration import find_steps
from nextclick_miner.graphlets.shapes import NO_PATTERNS, PatternTable
from nextclick_miner.miner import MinedBatch
from nextclick_miner.settings import DriftSettings
from nextclick_miner.storage.blocks import AttributeColumn
from nextclick_miner.storage.serialization import encode_state

SWEEP_SESSIONS = 256
# Detection spans this many of the miner's windows, because it compares current with past rates.
RETAINED_WINDOWS = 4
_MIN_RETAINED_SESSIONS = 2_000


class DriftMonitor:
    # A baseline and a change of equal length. With fewer sessions, the absence of alerts is uninformative.
    sessions_needed = 2 * MIN_BASELINE

    def __init__(self, settings: DriftSettings) -> None:
        self.settings = settings
        self._reset_state()

    def _reset_state(self) -> None:
        self._recent, self._periods, self._items = RecentSessions(), Periods(), ViewLog(0)
        self._builder = AlertBuilder(self._recent, self._items)
        self._log = AlertLog(self.settings.max_alerts, self._recent, self._builder)
        self._trackers: dict[str, AttributeTracker] = {}
        self._signals = SignalTracker(self.settings.min_signal_change)

    @property
    def alerts(self) -> list[Alert]:
        """The latest alerts, oldest first."""
        return [record.alert for record in self._log.records]

    @property
    def attributes(self) -> list[str]:
        return list(self._trackers)

    @property
    def sessions(self) -> int:
        return self._recent.next

    def observe_sessions(
        self,
        mined: MinedBatch,
        session_ids: Sequence[str],
        signals: Mapping[str, np.ndarray] | None = None,
        details: SessionDetails | None = None,
        watch_signals: bool = True,
    ) -> list[Alert]:
        """Process `mined` and return the new alerts. Each of `signals` has one value per session, NaN if missing."""
        count = len(mined.times)
        signal_values = {name: np.asarray(values, float) for name, values in (signals or {}).items()}
        if {len(session_ids), *map(len, signal_values.values())} != {count}:
            raise ValueError("ids and signals need one entry per session")
        if not count:
            return []
        if mined.times[0] < self._periods.latest - DAY and 0 < self.sessions < SWEEP_SESSIONS:
            self._reset_state()  # the clock moves back only if the first visitor's timestamp was wrong
        # Reset an attribute that was absent from a batch, or its patterns would appear to have vanished.
        self._trackers = {name: self._get_tracker(name) for name in mined.graphlets}
        signal_values = self._signals.prepare_signals(mined, signal_values) if watch_signals else {}
        alerts = self._apply_renames(details) if details else []
        done = 0
        while done < count:
            part = slice(done, min(done + SWEEP_SESSIONS - self.sessions % SWEEP_SESSIONS, count))
            alerts += self._observe_chunk(mined, part, session_ids, signal_values, details)
            if self.sessions % SWEEP_SESSIONS == 0:
                alerts += self._log.record_detections(self._sweep_detectors(), [], self._trackers)
                surges = self._signals.detect_surges(
                    self.sessions - 1, self._periods.latest, self._log.records
                )
                alerts += self._log.record_detections([], surges, self._trackers)
                self._trim_state(mined)
            done = part.stop
        return alerts

    def observe_signal(self, name: str, values: np.ndarray, timestamp: int) -> list[Alert]:
        """Process signal `values` that arrive separately from their sessions, and return the new alerts."""
        times, sessions = (np.full(len(values), each) for each in (timestamp, self.sessions))
        shifts = self._signals.detect_shifts(name, np.asarray(values, float), times, sessions)
        return self._log.record_detections([], shifts, self._trackers)

    def get_pattern_history(self, attribute: str, include: PatternTable = NO_PATTERNS) -> PatternHistory:
        """Return counts by period for the patterns in `include`, in order, then for the other tracked patterns."""
        patterns, counts = self._get_tracker(attribute).detectors["pattern"].get_history(include)
        periods = self._periods
        return PatternHistory(
            periods.get_edges(),
            periods.expand_counts(periods.sessions),
            patterns,
            periods.expand_counts(counts),
        )

    def get_value_history(self, attribute: str) -> FractionHistory:
        tracker = self._get_tracker(attribute)
        values = sorted(tracker.views.labels.indices)
        return self._build_fraction_history(
            tracker.view_totals, values, tracker.view_counts[tracker.views.labels.find_indices(values)]
        )

    def get_step_history(self, attribute: str, kind: str = "step") -> FractionHistory:
        """`kind` is "step", or "together" for the pairs of values that one session bought."""
        steps, counts = self._get_tracker(attribute).detectors[kind].get_history(NO_PATTERNS)
        keys = [steps.get_edges(row)[0] for row in range(len(counts))]
        return self._build_fraction_history(self._periods.sessions, keys, counts)

    def count_subjects(self, kind: str) -> int:
        return sum(len(tracker.detectors[kind].tracked) for tracker in self._trackers.values())

    def get_alert_charts(self) -> dict[str, Chart]:
        return {record.alert.id: record.chart for record in self._log.records if record.chart}

    def drop_attribute(self, attribute: str) -> None:
        self._trackers.pop(attribute, None)

    def delete_sessions(self, session_ids: Iterable[str]) -> bool:
        """Delete `session_ids`, and return whether an alert contained any. Only alerts store session ids."""
        deleted_ids = set(session_ids)
        self._recent.delete_ids(deleted_ids)
        return self._log.delete_sessions(deleted_ids)

    def expire_examples(self, before_ms: int) -> None:
        """Delete the ids of the sessions that ended before `before_ms`."""
        self._recent.drop_ids(self._recent.find_first_since(before_ms))
        self._log.expire_examples(before_ms)

    def get_sizes(self) -> dict[str, int]:
        detectors = [
            detector for attribute in self._trackers.values() for detector in attribute.detectors.values()
        ]
        return {
            "drift_sessions": len(self._recent),
            "drift_graphlets": sum(len(detector.log) for detector in detectors),
            "drift_values": sum(len(each.views.labels.indices) for each in self._trackers.values()),
            "drift_items": len(self._items.labels.indices),
            "watched_patterns": sum(len(detector.tracked) for detector in detectors),
            "alerts": len(self._log.records),
        }

    def dump_state(self) -> bytes:
        return encode_state(
            MonitorState(
                records=self._log.records,
                recent=self._recent.get_state_dict(),
                periods=self._periods,
                attributes={name: tracker.get_state_dict() for name, tracker in self._trackers.items()},
                items=self._items.get_state_dict(),
                signals={name: signal.get_state_dict() for name, signal in self._signals.signals.items()},
                last_visitor=self._signals.last_visitor,
            )
        )

    def load_state(self, data: bytes) -> None:
        state = decode_monitor_state(data)
        self._reset_state()
        self._log.records, self._periods = state.records, state.periods
        self._signals.last_visitor = state.last_visitor
        self._recent.load_state_dict(state.recent)
        self._items.load_state_dict(state.items)
        for name, attribute in state.attributes.items():
            self._trackers.setdefault(name, self._get_tracker(name)).load_state_dict(attribute)
        for name, signal in state.signals.items():
            self._signals.get_detector(name).load_state_dict(signal)

    def _get_tracker(self, name: str) -> AttributeTracker:
        return self._trackers.get(name) or AttributeTracker(name, self.settings, self._recent, self._periods)

    def _build_fraction_history(
        self, totals: np.ndarray, keys: list[str] | list[tuple[str, str]], counts: np.ndarray
    ) -> FractionHistory:
        expand_counts = self._periods.expand_counts
        return FractionHistory(
            self._periods.get_edges(),
            expand_counts(self._periods.sessions),
            expand_counts(totals),
            keys,
            expand_counts(counts),
        )

    def _apply_renames(self, details: SessionDetails) -> list[Alert]:
        self._builder.describer = details.describer
        alerts = []
        for name, tracker in self._trackers.items():
            if renames := tracker.item_values.detect_renames(
                details.item_ids, details.values[name], details.describer
            ):
                tracker.rename_values(renames)
                fractions = tracker.view_counts.sum(axis=1) / max(int(tracker.view_totals.sum()), 1)
                by_name = {
                    new: float(fractions[tracker.views.labels.indices[new]]) for new in renames.values()
                }
                alerts += self._log.record_renames(name, renames, by_name)
        return alerts

    def _observe_chunk(
        self,
        mined: MinedBatch,
        part: slice,
        ids: Sequence[str],
        signals: dict[str, np.ndarray],
        details: SessionDetails | None,
    ) -> list[Alert]:
        offsets = mined.block.offsets[part.start : part.stop + 1]
        clicks, lengths = slice(offsets[0], offsets[-1]), np.diff(offsets)
        bought = details.bought[part] if details else np.zeros(len(lengths), bool)
        first = self.sessions
        times = self._recent.append_sessions(mined.times[part], lengths, bought, ids[part])
        moves = self._periods.add_sessions(times, _get_short_history_ms(mined))
        if moves is not None:
            for tracker in self._trackers.values():
                tracker.remap_periods(moves)
        session_indices = np.arange(first, self.sessions)
        if details and self._trackers:
            self._items.add_labels(details.item_ids[clicks], session_indices.repeat(lengths))
        detections = []
        for name, tracker in self._trackers.items():
            labels, codes = mined.block.columns[name]
            graphlets = mined.graphlets[name].slice_sessions(part.start, part.stop)
            column, local_offsets = AttributeColumn(labels, codes[clicks]), offsets - offsets[0]
            steps = find_steps(*column, local_offsets)
            if details and details.is_purchase is not None:
                column = AttributeColumn.from_values(details.values[name][clicks])
                tracker.count_purchases(column, local_offsets, details.is_purchase[clicks])
            detections += tracker.observe_sessions(
                column, steps, local_offsets, graphlets, mined.visitors[part]
            )
        shifts = []
        for name, values in signals.items():
            shifts += self._signals.detect_shifts(name, values[part], times, session_indices)
        return self._log.record_detections(detections, shifts, self._trackers)

    def _sweep_detectors(self) -> list[Detection]:
        detections = []
        for kind in KINDS:
            detectors, rates = (
                [each.detectors[kind.name] for each in self._trackers.values()],
                np.zeros(RARITY_CLASSES),
            )
            detections += [
                detection for detector in detectors for detection in detector.sweep_subjects(rates)
            ]
            for detector in detectors:
                detector.update_thresholds(rates)
        return detections

    def _trim_state(self, mined: MinedBatch) -> None:
        recent, window_ms = self._recent, mined.window_ms
        oldest = int(self._periods.starts[0])
        if window_ms:
            oldest = mined.clock.subtract_active_time(RETAINED_WINDOWS * window_ms, self._periods.latest)
        stale = min(recent.find_first_since(oldest), recent.next - _MIN_RETAINED_SESSIONS)
        # Trimming rebuilds the logs, so wait until an eighth of the sessions can be removed at once.
        if len(recent) > self.settings.max_sessions:
            recent.drop_sessions(max(stale, recent.next - self.settings.max_sessions * 7 // 8))
        elif 8 * (stale - recent.first) > len(recent):
            recent.drop_sessions(stale)
        recent.drop_ids()
        if not _get_short_history_ms(mined):
            oldest = min(oldest, int(self._periods.starts[0]))
        items_trimmed = self._items.trim_sessions(recent.first)
        for tracker in self._trackers.values():
            tracker.trim_state(unseen_since=min(oldest, recent.get_timestamp(recent.first)))
            if items_trimmed:
                tracker.item_values.retain_items(self._items.labels.indices)


def _get_short_history_ms(mined: MinedBatch) -> int | None:
    """Return the length of the history for a window under a day, whose changes daily periods would hide."""
    return RETAINED_WINDOWS * mined.window_ms if mined.window_ms and mined.window_ms < DAY else None
