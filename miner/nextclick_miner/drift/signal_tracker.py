"""Tracks all scalar signals, and selects the changes to report."""

from collections.abc import Mapping, Sequence

import numpy as np

from nextclick_miner.clock import DAY
from nextclick_miner.drift.alerts import AlertRecord
from nextclick_miner.drift.reporting import build_signal_record
from nextclick_miner.drift.signals import SignalDetector
from nextclick_miner.miner import MinedBatch

_MAX_LENGTH = 100
# A learning model improves continuously, so these changes are not reported.
_IGNORED_CHANGES = {("hit_rate", "up"), ("loss", "down"), ("new_items", "down")}
# A hit rate cannot exceed 1, so a fall that matters is a smaller factor than in the other signals.
_CHANGE_EXPONENTS = {"hit_rate": 0.5}
# The minimum traffic factor to report: by default, and within a day of another alert.
_SURGE_FACTOR, _SURGE_FACTOR_NEAR_ALERT = 3, 2


class SignalTracker:
    def __init__(self, min_change: float) -> None:
        self.min_change = min_change
        self.signals: dict[str, SignalDetector] = {}
        self.last_visitor = 0

    def get_detector(self, name: str) -> SignalDetector:
        if name not in self.signals:
            self.signals[name] = SignalDetector(self.min_change ** _CHANGE_EXPONENTS.get(name, 1))
        return self.signals[name]

    def prepare_signals(self, mined: MinedBatch, signals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Add `session_length` to `signals`, and set NaN for each session that follows one of the same visitor."""
        visitors = mined.visitors
        is_repeat = (visitors != 0) & (visitors == np.append(self.last_visitor, visitors[:-1]))
        self.last_visitor = int(visitors[-1])
        values = {**signals, "session_length": np.minimum(mined.lengths, _MAX_LENGTH)}
        return {name: np.where(is_repeat, np.nan, values[name]) for name in sorted(values)}

    def detect_shifts(
        self, name: str, values: np.ndarray, times: np.ndarray, sessions: np.ndarray
    ) -> list[AlertRecord]:
        """Return alert records for signal `name`. `times` and `sessions` have one entry for each of `values`."""
        records = []
        for index, baseline, start, before, after, chart in self.get_detector(name).observe_values(
            values, times
        ):
            periods = baseline, (start, int(times[index]))
            records.append(build_signal_record(name, int(sessions[index]), periods, before, after, chart))
        return [record for record in records if (name, record.alert.direction) not in _IGNORED_CHANGES]

    def detect_surges(self, session: int, now: int, earlier: Sequence[AlertRecord]) -> list[AlertRecord]:
        last = earlier[-1].alert if earlier else None
        near_alert = last and last.timestamp >= now - DAY and last.kind != "rename"
        surge = self.get_detector("session_length").detect_surge(
            _SURGE_FACTOR_NEAR_ALERT if near_alert else _SURGE_FACTOR
        )
        if surge is None:
            return []
        start, baseline_count, count = surge
        return [
            build_signal_record(
                "traffic", session, ((start - DAY, now - DAY), (start, now)), baseline_count, count
            )
        ]
