"""Detects mean shifts in a per-session scalar, such as session length or hit rate."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec import Struct

from nextclick_miner.clock import DAY, WEEK
from nextclick_miner.drift.alerts import CHART_POINTS, Chart
from nextclick_miner.drift.likelihood import MIN_BASELINE

if TYPE_CHECKING:
    from river.drift import ADWIN

_MAX_VALUES = 20_000
_TEST_INTERVAL = 100
# ADWIN assumes values in [0, 1]. Lengths and losses are not, so a change must also pass a z-test.
_MIN_Z = 5.0
# Suppresses alerts when a fraction near zero, such as that of new items, doubles.
_MIN_DIFFERENCE = 0.02
_SLOT_MS = 300_000
_SURGE_MS = DAY // 4
_MAX_SLOTS = (2 * WEEK + DAY) // _SLOT_MS


class MeanShift(NamedTuple):
    position: int  # index into the `values` passed to `observe_values`
    baseline: tuple[int, int]  # epoch ms
    start: int
    before: float
    after: float
    chart: Chart


class SignalState(Struct):
    values: np.ndarray
    times: np.ndarray
    slots: dict[int, tuple[int, float]]
    suspect: bool


class SignalDetector:
    """Detects a shift with river's ADWIN, and estimates its time and size from the values since the last shift."""

    def __init__(self, min_change: float) -> None:
        self.min_change = min_change
        self.values, self.times = array("d"), array("q")
        self.slots: dict[int, tuple[int, float]] = {}  # (count, sum) per five-minute slot
        self.suspect = False
        self._detector: ADWIN | None = None

    def observe_values(self, values: np.ndarray, times: np.ndarray) -> Iterator[MeanShift]:
        positions = np.flatnonzero(np.isfinite(values))
        times = np.maximum(times, self.times[-1]) if self.times else times
        while len(positions):
            # Test at fixed value counts, so that the result is independent of the batch size.
            until_test = _TEST_INTERVAL - len(self.values) % _TEST_INTERVAL
            step, positions = positions[:until_test], positions[until_test:]
            self.values.extend(values[step].tolist())
            self.times.extend(times[step].tolist())
            if len(step) == until_test and (shift := self._run_test(int(step[-1]))):
                yield shift

    def detect_surge(self, factor: float) -> tuple[int, int, int] | None:
        """Return (start, baseline count, count) if the rate is `factor` times that of the same hours on earlier
        days.
        """
        stop = next(reversed(self.slots), 0) * _SLOT_MS
        start = stop - _SURGE_MS
        count, _ = self._sum_slots(start, stop)
        if count < max(2 * self._sum_slots(start - DAY, stop - DAY)[0], _TEST_INTERVAL):
            return None
        if len(earlier := self._get_previous_days(start, stop)) < 2:
            return None
        baseline_count = max(count for count, _ in [*earlier, self._sum_slots(start - WEEK, stop - WEEK)])
        # The day before a sale also has high traffic, so apply `factor` to the lower of the two days.
        min_count = max(factor * min(earlier)[0], 2 * baseline_count)
        return (start, baseline_count, count) if count >= min_count else None

    def get_state_dict(self) -> SignalState:
        return SignalState(np.array(self.values), np.array(self.times), self.slots, self.suspect)

    def load_state_dict(self, state: SignalState) -> None:
        self.values, self.times = array("d", state.values.tolist()), array("q", state.times.tolist())
        self.slots, self.suspect, self._detector = state.slots, state.suspect, None

    def _run_test(self, position: int) -> MeanShift | None:
        for time, value in zip(self.times[-_TEST_INTERVAL:], self.values[-_TEST_INTERVAL:], strict=True):
            count, total = self.slots.get(time // _SLOT_MS, (0, 0.0))
            self.slots[time // _SLOT_MS] = count + 1, total + value
        if len(self.slots) > 1.25 * _MAX_SLOTS:
            self.slots = dict(sorted(self.slots.items())[-_MAX_SLOTS:])
        if len(self.values) <= MIN_BASELINE:
            return None
        # ADWIN resets its window on detection, often before the size of the change can be estimated, so `suspect`
        # stays set until the values are truncated.
        self.suspect = self.suspect or self._update_adwin()
        shift = self._estimate_shift(position) if self.suspect else None
        if shift or len(self.values) >= _MAX_VALUES:
            stale = len(self.values) if shift else _MAX_VALUES // 2
            del self.values[:stale], self.times[:stale]
            self.suspect, self._detector = False, None
        return shift

    def _update_adwin(self) -> bool:
        unseen = self.values[-_TEST_INTERVAL:]
        if self._detector is None:
            # Lazy import: river takes over a second to load, which would slow short replays.
            from river.drift import ADWIN

            self._detector, unseen = ADWIN(), self.values
        for value in unseen:
            self._detector.update(value)
            if self._detector.drift_detected:
                return True
        return False

    def _estimate_shift(self, position: int) -> MeanShift | None:
        """Return the most likely mean shift, if it is large, significant, and not daily or weekly seasonality."""
        values, times = np.array(self.values), self.times
        sums, deviation = values.cumsum(), float(values.std())
        cuts = np.arange(MIN_BASELINE, len(values) - _TEST_INTERVAL + 1, 20)
        steps = (sums[-1] - sums[cuts - 1]) / (len(values) - cuts) - sums[cuts - 1] / cuts
        cut = int(cuts[(np.abs(steps) / np.sqrt(1 / cuts + 1 / (len(values) - cuts))).argmax()])
        start, first, stop = times[cut], 0, len(values)
        # Evaluate a shift that has lasted a day on full days, and a more recent one on its hours.
        if days_after := (times[-1] - start) // DAY:
            first = bisect_left(times, start - (start - times[0]) // DAY * DAY)
            stop = bisect_left(times, start + days_after * DAY)
            if cut - first < _TEST_INTERVAL or stop - cut < _TEST_INTERVAL:
                return None
        before, after = float(values[first:cut].mean()), float(values[cut:stop].mean())

        def is_significant(count: int, mean: float) -> bool:
            low, high = (mean, after) if after > before else (after, mean)
            error = deviation * math.sqrt(1 / count + 1 / (stop - cut))
            return high - low >= max(abs(low) * (self.min_change - 1), _MIN_DIFFERENCE, _MIN_Z * error)

        if not is_significant(cut - first, before):
            return None
        earlier = [] if days_after else self._get_previous_days(start, times[-1])
        if not all(is_significant(*day) for day in earlier):
            return None
        count, total = self._sum_slots(start - WEEK, times[stop - 1] - WEEK)
        prior_day_count, prior_day_total = self._sum_slots(start - WEEK - DAY, start - WEEK)
        if count and prior_day_count and times[-1] - start < WEEK:
            same_step = (total / count - prior_day_total / prior_day_count) / (after - before) > 0.5
            if same_step and not is_significant(count, total / count):
                return None
        chart = [
            (times[int(part.mean())], float(values[part].mean()))
            for indices in (np.arange(first, cut), np.arange(cut, stop))
            for part in np.array_split(indices, min(max(len(indices) // _TEST_INTERVAL, 1), CHART_POINTS))
        ]
        if self._sum_slots(start - DAY, times[-1] - DAY)[0] and not days_after:
            return MeanShift(position, (start - DAY, times[-1] - DAY), start, earlier[0][1], after, chart)
        return MeanShift(position, (times[first], start), start, before, after, chart)

    def _get_previous_days(self, start: int, stop: int) -> list[tuple[int, float]]:
        """Return (count, mean) for [`start`, `stop`] on each of the two previous days that has data."""
        days = (self._sum_slots(start - lag, stop - lag) for lag in (DAY, 2 * DAY))
        return [(count, total / count) for count, total in days if count]

    def _sum_slots(self, start: int, stop: int) -> tuple[int, float]:
        slots = list(filter(None, map(self.slots.get, range(start // _SLOT_MS, stop // _SLOT_MS + 1))))
        counts, totals = zip(*slots, strict=True) if slots else ((), ())
        return sum(counts), sum(totals)
