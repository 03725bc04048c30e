import numpy as np

from nextclick_miner.clock import DAY, HOUR
from nextclick_miner.drift.periods import MAX_DAYS, PERIODS, Periods, remap_counts


def test_history_keeps_at_least_400_calendar_days_in_bounded_memory():
    periods, counts = Periods(), np.zeros((1, PERIODS), np.int32)
    for day in range(1_000):
        times = day * DAY + np.arange(1 + day % 5) * HOUR
        if (moves := periods.add_sessions(times, None)) is not None:
            counts = remap_counts(counts, moves, periods.capacity)
        np.add.at(counts[0], periods.find_periods(times), 1)
        assert periods.capacity <= MAX_DAYS
        if day >= 400:
            assert np.array_equal(periods.get_edges()[-401:], np.arange(day - 399, day + 2) * DAY)
    expected = [1 + day % 5 for day in range(600, 1_000)]
    assert periods.expand_counts(periods.sessions)[-400:].tolist() == expected
    assert periods.expand_counts(counts)[0, -400:].tolist() == expected


def test_stored_multi_day_periods_are_continued_with_days():
    periods = Periods(np.array([0, 4 * DAY]), 4 * DAY, np.pad([3, 5], (0, PERIODS - 2)), 7 * DAY)
    periods.add_sessions(np.array([7 * DAY + 1, 8 * DAY, 9 * DAY]), None)
    assert (periods.get_edges() // DAY).tolist() == [0, 4, 8, 9, 10]
    assert periods.expand_counts(periods.sessions).tolist() == [3, 6, 1, 1]
