"""Separates daily and weekly seasonality from drift.

Every subject with a detection gets hourly counts for the last five weeks. If the same hours of earlier days or
weeks show the same change, the subject is seasonal, and is then compared only with the same hours of earlier
weeks.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct, field

from nextclick_miner.arrays import grow_array
from nextclick_miner.clock import HOUR
from nextclick_miner.drift.alerts import Direction
from nextclick_miner.drift.detection import Detection
from nextclick_miner.drift.likelihood import DOWN, UP, compute_log_likelihood_ratio, compute_rarity_class
from nextclick_miner.drift.recent import RecentSessions
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.kernels import kernel

_DAY_HOURS, _WEEK_HOURS = 24, 168
_RETAINED_HOURS = 5 * _WEEK_HOURS
_MAX_SUBJECTS = 1_000
# A past change is seasonal from `_MIN_Z` standard errors, and is inflated by `_MARGIN_Z` standard errors.
_MIN_Z, _MARGIN_Z = 2.5, 1.5
# In sessions, so that high traffic is tested more than once an hour.
_TEST_INTERVAL = 1_024
# In nats. The thresholds correct for a test at every occurrence of every subject, and this test runs far less
# often.
_THRESHOLD_DISCOUNT = 3.0
# Columns of `marks`: the first fully counted hour, the baseline's first hour, the session of the last detection,
# and 1 if the subject is seasonal.
_COUNTED_FROM, _BASELINE_FROM, _LAST_DETECTION, _SEASONAL = range(4)


class SeasonalityState(Struct):
    next_session: int
    # A column for each hour that had sessions, as hours since the epoch.
    hours: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    sessions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    # A row for each subject.
    keys: np.ndarray = field(default_factory=lambda: np.zeros((0, MASK + 1), np.int32))
    marks: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int32))
    test_due: bool = False


class Seasonality:
    def __init__(
        self, state: SeasonalityState, recent: RecentSessions, count_occurrences: Callable[..., None]
    ) -> None:
        """`count_occurrences` is the owning `ChangeDetector`'s method of that name."""
        self.state, self._recent, self._count_occurrences = state, recent, count_occurrences

    def update_counts(self) -> None:
        """Count the sessions appended since the last call."""
        state, first = self.state, self.state.next_session
        new = self._get_hours(first, self._recent.next)
        last = state.hours[-1] if len(state.hours) else new[0] - 1
        hours = np.append(state.hours, new[np.diff(new, prepend=last) > 0])
        state.test_due = len(hours) > len(state.hours) or self._recent.next % _TEST_INTERVAL == 0
        columns = np.searchsorted(hours, new)
        sessions = grow_array(state.sessions, len(hours)) + np.bincount(columns, minlength=len(hours))
        counts = np.zeros((len(state.keys), len(hours)), np.int32)
        counts[:, : len(state.hours)] = state.counts
        self._count_occurrences(state.keys, first, columns, counts)
        state.hours, state.sessions = hours[-_RETAINED_HOURS:], sessions[-_RETAINED_HOURS:]
        state.counts, state.next_session = counts[:, -_RETAINED_HOURS:].copy(), self._recent.next

    def is_seasonal_change(
        self, key: np.ndarray, detection: Detection, length_effect: float, min_change: float, floor: int
    ) -> bool:
        """Return whether seasonality explains `detection`, and update the subject's flags.

        `length_effect` is the rate factor due to session lengths, and `floor` is the first session in the
        detector's log.
        """
        row = self._get_or_create_row(key, floor)
        marks = self.state.marks[row]
        marks[_LAST_DETECTION] = detection.at
        start = self._recent.get_timestamp(detection.start) // HOUR
        if marks[_SEASONAL] and start - marks[_BASELINE_FROM] > _WEEK_HOURS + _DAY_HOURS:
            return True
        effects = (
            self._estimate_seasonal_effect(row, detection, start, cycle)
            for cycle in (_DAY_HOURS, _WEEK_HOURS)
        )
        if not all(
            effect == 1 or detection.is_significant(length_effect * effect, min_change) for effect in effects
        ):
            marks[_SEASONAL] = 1
            return True
        marks[_BASELINE_FROM] = self._recent.get_timestamp(detection.at) // HOUR + 1
        return False

    def detect_changes(
        self, thresholds: np.ndarray, dispersions: np.ndarray, min_change: float
    ) -> Iterator[tuple[np.ndarray, Detection]]:
        """Yield (key, detection) for the seasonal subjects that differ from the same hours of earlier weeks."""
        state, recent = self.state, self._recent
        for row in np.flatnonzero(state.marks[:, _SEASONAL] * state.test_due).tolist():
            first = np.searchsorted(state.hours, state.marks[row, _BASELINE_FROM])
            hours, sessions, counts = state.hours[first:], state.sessions[first:], state.counts[row, first:]
            value = state.keys[row, 0]
            subject_thresholds = (thresholds - _THRESHOLD_DISCOUNT) * (
                dispersions[value] if value < len(dispersions) else 1
            )
            nats, threshold, cut, baseline, fraction = _find_change_hour(
                hours % _WEEK_HOURS, sessions, counts, subject_thresholds, min_change
            )
            if nats:
                since, start = (recent.find_first_since(hour * HOUR) for hour in (hours[0], hours[cut]))
                state.marks[row, _LAST_DETECTION] = at = recent.next - 1
                direction: Direction = "up" if fraction > baseline else "down"
                yield (
                    state.keys[row],
                    Detection(
                        min(since, start - 1), start, at, direction, baseline, fraction, nats, threshold, True
                    ),
                )

    def start_baseline(self, key: np.ndarray) -> None:
        self.state.marks[self._find_rows(key), _BASELINE_FROM] = self.state.hours[-1] + 1

    def is_seasonal(self, keys: np.ndarray) -> np.ndarray:
        seasonal_keys = self.state.keys[self.state.marks[:, _SEASONAL] == 1]
        return (keys[:, None] == seasonal_keys).all(axis=2).any(axis=1)

    def retain_rows(self, rows: np.ndarray) -> None:
        state = self.state
        state.keys, state.marks, state.counts = state.keys[rows], state.marks[rows], state.counts[rows]

    def _find_rows(self, key: np.ndarray) -> np.ndarray:
        return np.flatnonzero((self.state.keys == key).all(axis=1))

    def _get_or_create_row(self, key: np.ndarray, floor: int) -> int:
        """Return the row of `key`. A new row is backfilled from the log, starting at session `floor`."""
        if len(rows := self._find_rows(key)):
            return int(rows[0])
        state = self.state
        if len(state.keys) >= _MAX_SUBJECTS:
            self.retain_rows(np.argsort(state.marks[:, _LAST_DETECTION], kind="stable")[_MAX_SUBJECTS // 8 :])
        counts = np.zeros((1, len(state.hours)), np.int32)
        columns = np.searchsorted(state.hours, self._get_hours(floor, state.next_session), side="right") - 1
        self._count_occurrences(key[None].copy(), floor, columns, counts)
        first_full_hour = self._recent.get_timestamp(floor) // HOUR + (floor > 0)
        state.keys, state.counts = np.vstack([state.keys, key]), np.vstack([state.counts, counts])
        state.marks = np.vstack([state.marks, [first_full_hour, first_full_hour, 0, 0]])
        return len(state.keys) - 1

    def _estimate_seasonal_effect(self, row: int, detection: Detection, start: int, cycle: int) -> float:
        """Return the rate ratio of the change's hours to the baseline's in earlier cycles, or 1 if insignificant."""
        state = self.state
        past = slice(*np.searchsorted(state.hours, [state.marks[row, _COUNTED_FROM], start]))
        slots = state.hours[past] % cycle
        sessions, counts = (
            np.bincount(slots, each[past], cycle) for each in (state.sessions, state.counts[row])
        )
        known = sessions > 0
        rates, variance = [], 0.0
        for span in ((detection.since, detection.start), (detection.start, detection.at + 1)):
            hours = np.bincount(self._get_hours(*span) % cycle, minlength=cycle)
            if 2 * hours[known].sum() <= hours.sum():
                return 1.0
            weights = hours[known] / hours[known].sum() / sessions[known]
            # Add half an occurrence, so that hours with a zero count have a non-zero standard error.
            occurrence_weight = weights**2 @ sessions[known]
            rates.append(weights @ counts[known] + occurrence_weight / 2)
            variance += float((weights**2 @ counts[known] + occurrence_weight**2 / 2) / rates[-1] ** 2)
        log_ratio, error = math.log(rates[1] / rates[0]), math.sqrt(variance)
        return (
            math.exp(log_ratio + math.copysign(_MARGIN_Z * error, log_ratio))
            if abs(log_ratio) > _MIN_Z * error
            else 1.0
        )

    def _get_hours(self, start: int, stop: int) -> np.ndarray:
        return self._recent.times[self._recent.get_rows(start, stop)] // HOUR


@kernel
def _find_change_hour(
    slots: np.ndarray, sessions: np.ndarray, counts: np.ndarray, thresholds: np.ndarray, min_change: float
) -> tuple[float, float, int, float, float]:
    """Test each hour as the change point, stratified by hour of the week (Mantel-Haenszel).

    Returns the log likelihood ratio (0 if below the threshold), the threshold, the hour's column, and the
    baseline and new fractions.
    """
    # Per hour of the week: total sessions and occurrences, then those after the change point.
    table = np.zeros((_WEEK_HOURS, 4))
    for column in range(len(slots)):
        table[slots[column], 0] += sessions[column]
        table[slots[column], 1] += counts[column]
    rarity_class = compute_rarity_class(sessions.sum(), counts.sum())
    best = 0.0, 0.0, 0, 0.0, 0.0
    # Sums over the hours of the week that have sessions on both sides of the change point.
    total = late = expected = late_sessions = 0.0
    for cut in range(len(slots) - 1, 0, -1):
        slot = slots[cut]
        for sign in (-1.0, 1.0):
            if sign > 0:
                table[slot, 2] += sessions[cut]
                table[slot, 3] += counts[cut]
            if 0 < table[slot, 2] < table[slot, 0]:
                total += sign * table[slot, 1]
                late += sign * table[slot, 3]
                late_sessions += sign * table[slot, 2]
                expected += sign * table[slot, 1] * table[slot, 2] / table[slot, 0]
        if not 0.1 < expected < total - 0.1:
            continue
        direction, probability = UP if late > expected else DOWN, expected / total
        threshold = thresholds[direction, rarity_class]
        # The function discounts the occurrence that triggers a test for an increase. There is none here, so add 1.
        nats = compute_log_likelihood_ratio(
            direction,
            int(total - late),
            1 - probability,
            int(late) + (direction == UP),
            probability,
            threshold,
            min_change,
        )
        if nats >= max(threshold, best[0]):
            baseline = (total - late) * probability / (1 - probability)
            best = nats, threshold, cut, baseline / late_sessions, late / late_sessions
    return best
