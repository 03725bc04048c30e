import gzip
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import pytest

from nextclick_miner.clock import DAY, HOUR, WEEK
from nextclick_miner.drift.alerts import DRIFT_FORMAT, read_stored_alerts
from nextclick_miner.drift.monitor import DriftMonitor
from nextclick_miner.drift.periods import PERIODS
from nextclick_miner.miner import Miner
from nextclick_miner.settings import DriftSettings
from nextclick_miner.storage.store import StoreError

START, SESSION_INTERVAL_MS = 1_700_000_000_000, 40_000
TRIANGLE = [("x", "y"), ("x", "z"), ("y", "z")]


def generate_sessions(count, seed=0, lengths=(2, 9)):
    """Generate `count` sessions over 40 Zipf-distributed categories, resampled with probability 0.4 per click."""
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(*lengths, count)])
    weights = 1 / np.arange(1, 41)
    draws = rng.choice(40, offsets[-1], p=weights / weights.sum())
    moved = np.maximum.accumulate(np.arange(len(draws)) * (rng.random(len(draws)) < 0.4))
    values = [f"c{value}" for value in draws[moved].tolist()]
    return [values[start:stop] for start, stop in pairwise(offsets)]


def inject_route(sessions, route, fractions, seed=0):
    """Replace random `sessions` with `route`, at one of `fractions` for each equal segment of the stream."""
    probabilities = np.repeat(fractions, len(sessions) // len(fractions))
    chosen = np.random.default_rng(seed + 1000).random(len(sessions)) < probabilities
    return [list(route) if hit else session for hit, session in zip(chosen, sessions, strict=True)]


class DriftHarness:
    def __init__(self, window=28 * DAY, **settings):
        self.miner, self.monitor = Miner(window), DriftMonitor(DriftSettings(**settings))
        self.session_count, self.now = 0, START

    def feed_sessions(
        self, sessions, batch=1000, interval_ms=SESSION_INTERVAL_MS, visitors=None, brands=False, **signals
    ):
        alerts = []
        for start in range(0, len(sessions), batch):
            part = slice(start, start + batch)
            count = len(sessions[part])
            values = {"category": [value for session in sessions[part] for value in session]}
            if brands:
                values["brand"] = [f"brand of {value}" for value in values["category"]]
            ends = self.now + interval_ms * np.arange(count)
            mined = self.miner.add_sessions(
                ends.tolist(), np.cumsum([0, *map(len, sessions[part])]), values, visitors and visitors[part]
            )
            ids = [f"session-{self.session_count + index}" for index in range(count)]
            given = {name: column[part] for name, column in signals.items()}
            alerts += self.monitor.observe_sessions(mined, ids, given)
            self.session_count, self.now = self.session_count + count, self.now + interval_ms * count
        return alerts


def get_session_index(timestamp):
    return (timestamp - START) // SESSION_INTERVAL_MS


def get_alert_kinds(alerts):
    return [(alert.kind, alert.direction) for alert in alerts]


def test_stationary_traffic_raises_no_alert():
    assert DriftHarness().feed_sessions(generate_sessions(60_000)) == []


def test_new_pattern_alert_has_fraction_start_and_examples():
    sessions = inject_route(generate_sessions(24_000), "xyzx", [0, 0, 0, 0, 0, 0.01])
    [alert] = DriftHarness().feed_sessions(sessions)
    assert (alert.kind, alert.attribute, alert.edges, alert.direction) == (
        "pattern",
        "category",
        TRIANGLE,
        "up",
    )
    assert 20_000 <= get_session_index(alert.start) < get_session_index(alert.timestamp) < 21_000
    assert alert.before == 0 and 0.003 < alert.after < 0.04
    assert len(alert.examples) >= 4
    assert all(sessions[int(example.removeprefix("session-"))] == list("xyzx") for example in alert.examples)
    assert alert.summary.startswith("The category pattern x ↔ y, x ↔ z, y ↔ z appeared")


@pytest.mark.parametrize(("after", "direction"), [(0.04, "up"), (0.01, "down"), (0, "down")])
def test_fraction_change_raises_one_alert(after, direction):
    [alert] = DriftHarness().feed_sessions(inject_route(generate_sessions(40_000), "xyzx", [0.02, after]))
    assert (alert.edges, alert.direction) == (TRIANGLE, direction)
    assert alert.before == pytest.approx(0.02, rel=0.2)
    assert abs(get_session_index(alert.start) - 20_000) < 1_500


def test_each_pattern_reversal_raises_alert():
    alerts = DriftHarness().feed_sessions(inject_route(generate_sessions(12_000), "xyzx", [0, 0.05, 0, 0.05]))
    assert [(alert.edges, alert.direction) for alert in alerts] == [
        (TRIANGLE, direction) for direction in ("up", "down", "up")
    ]


def test_related_patterns_and_attributes_group_into_one_alert():
    sessions = inject_route(generate_sessions(16_000), "xxyyzzx", [0, 0.02])
    for seed, variant in enumerate((["c0", *"xxyyzzx"], [*"xxyyzzx", "c1"]), 1):
        sessions = inject_route(sessions, variant, [0, 0.002], seed)
    stream = DriftHarness()
    [alert] = stream.feed_sessions(sessions, brands=True)
    assert len(alert.edges) == 6
    assert stream.monitor.alerts[0].related_count > 30
    assert {related.attribute for related in stream.monitor.alerts[0].related} <= {"category", "brand"}


def test_concurrent_causes_are_capped_at_three_alerts():
    def collect_alerts(causes):
        sessions = generate_sessions(12_000)
        for cause in range(causes):
            sessions = inject_route(sessions, [f"{value}{cause}" for value in "xyzx"], [0, 0, 0.01], cause)
        return DriftHarness().feed_sessions(sessions)

    assert get_alert_kinds(collect_alerts(2)) == [("pattern", "up")] * 2
    assert get_alert_kinds(collect_alerts(20)) == [("pattern", "up")] * 3


@pytest.mark.parametrize(("factor", "expected"), [(2.5, []), (5, [("traffic", "up")])])
def test_traffic_increase_alerts_only_above_surge_factor(factor, expected):
    stream, sessions = DriftHarness(), generate_sessions(30_000)
    alerts = stream.feed_sessions(sessions[:10_000]) + stream.feed_sessions(
        sessions[10_000:], interval_ms=int(SESSION_INTERVAL_MS / factor)
    )
    assert get_alert_kinds(alerts) == expected


def test_surge_near_pattern_change_alerts_once():
    stream, sessions = DriftHarness(), inject_route(generate_sessions(20_000, seed=1), "xyzx", [0, 0.02])
    alerts = stream.feed_sessions(sessions[:10_000]) + stream.feed_sessions(
        sessions[10_000:], interval_ms=SESSION_INTERVAL_MS * 2 // 5
    )
    assert get_alert_kinds(alerts) == [("pattern", "up"), ("traffic", "up")]


@pytest.mark.parametrize(
    ("before", "after", "direction"), [((2, 9), (5, 16), "up"), ((5, 16), (2, 9), "down")]
)
def test_session_length_change_raises_no_pattern_alerts(before, after, direction):
    alerts = DriftHarness().feed_sessions(
        generate_sessions(15_000, 1, before) + generate_sessions(15_000, 2, after)
    )
    assert get_alert_kinds(alerts) == [("session_length", direction)]
    assert abs(get_session_index(alerts[0].start) - 15_000) < 100


def test_new_pattern_is_detected_during_session_length_change():
    sessions = inject_route(
        generate_sessions(15_000, 1) + generate_sessions(15_000, 2, (5, 16)), "xyzxxx", [0, 0.01]
    )
    assert sorted(get_alert_kinds(DriftHarness().feed_sessions(sessions))) == [
        ("pattern", "up"),
        ("session_length", "up"),
    ]


def test_daily_seasonality_raises_no_alert():
    day = DAY // SESSION_INTERVAL_MS
    days = [generate_sessions(day // 2, seed, (2, 9) if seed % 2 else (5, 16)) for seed in range(20)]
    alerts = DriftHarness().feed_sessions([session for half in days for session in half])
    assert [alert for alert in alerts if alert.timestamp > START + DAY + DAY // 4] == []


@pytest.mark.parametrize("session_count", [1, 100])
def test_single_visitor_with_10000_clicks_raises_no_alert(session_count):
    route = list("xxyyzzxw") * (10_000 // 8 // session_count)
    sessions = [*generate_sessions(8_000), *[route] * session_count, *generate_sessions(4_000, 1)]
    visitors = ["crawler" if session is route else f"v{index}" for index, session in enumerate(sessions)]
    assert DriftHarness().feed_sessions(sessions, visitors=visitors) == []


def test_hit_rate_alerts_only_on_decrease():
    hit_rate = (np.random.default_rng(0).random(15_000) < np.repeat([0.2, 0.5, 0.3], 5_000)).astype(float)
    hit_rate[::7] = np.nan
    [alert] = DriftHarness().feed_sessions(generate_sessions(15_000), hit_rate=hit_rate)
    assert (alert.kind, alert.direction) == ("hit_rate", "down")
    assert (alert.before, alert.after) == (pytest.approx(0.5, abs=0.08), pytest.approx(0.3, abs=0.08))


def test_observe_signal_detects_shift_without_sessions():
    monitor, rng = DriftMonitor(DriftSettings()), np.random.default_rng(0)
    assert monitor.observe_signal("loss", rng.normal(4, 1, 3000), START) == []
    [alert] = monitor.observe_signal("loss", rng.normal(6, 1, 3000), START + 1)
    assert (alert.kind, alert.direction, alert.timestamp) == ("loss", "up", START + 1)


def test_alerts_are_independent_of_batch_size_and_restarts():
    sessions = inject_route(
        generate_sessions(4_500) + generate_sessions(1_500, 1, (5, 16)), "xxyzx", [0, 0.05, 0]
    )
    single_batch, restarted = (
        DriftHarness(DAY // 4, max_patterns=100),
        DriftHarness(DAY // 4, max_patterns=100),
    )
    expected, alerts = single_batch.feed_sessions(sessions, batch=6_000), []
    for start in range(0, 6_000, 750):
        alerts += restarted.feed_sessions(sessions[start : start + 750], batch=37)
        dump, restarted.monitor = restarted.monitor.dump_state(), DriftMonitor(restarted.monitor.settings)
        restarted.monitor.load_state(dump)
    assert len(expected) >= 3
    for alert in [*alerts, *expected]:
        alert.examples = []  # the ids of recent sessions are not stored
    assert msgspec.json.encode(alerts) == msgspec.json.encode(expected)
    assert [(each.id, each.related) for each in read_stored_alerts(dump)] == [
        (each.id, each.related) for each in single_batch.monitor.alerts
    ]
    assert np.array_equal(
        restarted.monitor.get_pattern_history("category").counts,
        single_batch.monitor.get_pattern_history("category").counts,
    )


def test_history_counts_frequent_and_expired_patterns():
    stream = DriftHarness(window=DAY)
    sessions = inject_route(generate_sessions(6_000), "xyzx", [0.05, 0])
    stream.feed_sessions(sessions)
    frequent = stream.miner.get_frequent_patterns("category")
    edges, session_counts, patterns, counts = stream.monitor.get_pattern_history("category", frequent)

    ends = START + SESSION_INTERVAL_MS * np.arange(6_000)
    assert len(session_counts) <= PERIODS
    assert np.array_equal(session_counts, np.histogram(ends, edges)[0])
    steps = [{tuple(sorted(step)) for step in pairwise(session)} for session in sessions]
    expired_row = [patterns.get_edges(row) for row in range(len(counts))].index(TRIANGLE)
    assert expired_row >= len(frequent.masks) and patterns.supports[expired_row] == 0
    for row in [*range(0, len(frequent.masks), 20), expired_row]:
        has_pattern = [set(patterns.get_edges(row)) <= session_steps for session_steps in steps]
        assert np.array_equal(counts[row], np.histogram(ends[has_pattern], edges)[0])
    assert [patterns.get_edges(row) for row in range(5)] == [frequent.get_edges(row) for row in range(5)]


def test_empty_monitor_has_empty_history():
    history = DriftMonitor(DriftSettings()).get_pattern_history("category")
    assert (history.counts.shape, len(history.edges)) == ((0, 0), 1)


def test_deleted_and_expired_session_ids_are_not_serialized():
    stream = DriftHarness()
    [alert] = stream.feed_sessions(
        inject_route(generate_sessions(6_000), "xyzx", [0, 0.02]), visitors=["visitor-1", None] * 3000
    )
    assert alert.examples[0].encode() in stream.monitor.dump_state()
    stream.monitor.delete_sessions(alert.examples[:1])
    assert alert.examples[0].encode() not in stream.monitor.dump_state()
    assert stream.monitor.alerts[0].examples == alert.examples[1:]
    stream.monitor.expire_examples(stream.now)
    assert b"session-" not in stream.monitor.dump_state() and b"visitor-" not in stream.monitor.dump_state()


def test_state_is_bounded_under_value_churn():
    stream, sizes = DriftHarness(window=500 * SESSION_INTERVAL_MS, max_alerts=10), []
    for step in range(40):
        stream.feed_sessions([[f"{step}/{index % 50}/{value}" for value in "xyzx"] for index in range(500)])
        sizes.append(stream.monitor.get_sizes())
    for name in sizes[0]:
        assert max(size[name] for size in sizes[30:]) <= 1.2 * max(size[name] for size in sizes[10:20]), name


def test_alerted_values_are_evicted_when_stale():
    stream, sizes = DriftHarness(window=200 * SESSION_INTERVAL_MS, max_alerts=10), []
    for step in range(30):
        stream.feed_sessions([[f"{step}/{index % 5}"] * 2 for index in range(600)])
        sizes.append(stream.monitor.get_sizes()["drift_values"])
    assert max(sizes[20:]) <= max(sizes[:10])


def test_load_state_rejects_newer_format():
    with pytest.raises(StoreError, match="upgrade"):
        DriftMonitor(DriftSettings()).load_state(msgspec.msgpack.encode({"format": DRIFT_FORMAT + 1}))


def test_doubled_value_raises_one_alert_with_related_patterns():
    sessions, rng = generate_sessions(24_000), np.random.default_rng(0)
    value_sessions = [session for session in generate_sessions(40_000, 1) if session[0] == "c2"]
    for index in np.flatnonzero(rng.random(12_000) < 0.085) + 12_000:
        sessions[index] = value_sessions[rng.integers(len(value_sessions))]
    stream = DriftHarness()
    [alert] = stream.feed_sessions(sessions)
    assert (alert.kind, alert.attribute, alert.value, alert.direction) == ("value", "category", "c2", "up")
    assert 12_000 < get_session_index(alert.timestamp) < 14_500
    for fraction, (first, last) in ((alert.before, alert.before_period), (alert.after, alert.after_period)):
        views = [
            value
            for session in sessions[get_session_index(first) : get_session_index(last)]
            for value in session
        ]
        assert fraction == pytest.approx(views.count("c2") / len(views), rel=0.02)
    assert all("c2" in sum(each.edges, ()) for each in stream.monitor.alerts[0].related)
    assert stream.monitor.alerts[0].related_count


def test_step_between_common_values_raises_step_alert():
    [alert] = DriftHarness().feed_sessions(inject_route(generate_sessions(12_000), ["c5", "c6"], [0, 0.012]))
    assert (alert.kind, alert.edges, alert.direction) == ("step", [("c5", "c6")], "up")


def generate_seasonal_sessions(weeks, doubling_from=None):
    """Generate sessions with one route 10 times more frequent at night, and one 5 times more at weekends."""
    sessions = generate_sessions(weeks * WEEK // SESSION_INTERVAL_MS)
    times, draws = (
        START + SESSION_INTERVAL_MS * np.arange(len(sessions)),
        np.random.default_rng(5).random(len(sessions)),
    )
    night = np.where((times + HOUR // 2) % DAY < 8 * HOUR, 0.03, 0.003)
    night[doubling_from or len(sessions) :] *= 2
    for index in np.flatnonzero(draws < night):
        sessions[index] = list("xyzx")
    for index in np.flatnonzero(draws > np.where(times % WEEK < 2 * DAY, 0.975, 0.995)):
        sessions[index] = list("uvwu")
    return sessions


def test_seasonal_route_alerts_only_on_rate_change():
    change = 5 * WEEK // SESSION_INTERVAL_MS
    alerts = [
        each
        for each in DriftHarness().feed_sessions(generate_seasonal_sessions(6, change))
        if each.timestamp > START + 2 * WEEK
    ]
    [alert] = alerts
    assert (alert.edges, alert.direction) == (TRIANGLE, "up")
    assert change < get_session_index(alert.timestamp) < change + 5_000


def test_weekly_session_length_seasonality_raises_no_alert():
    day = DAY // SESSION_INTERVAL_MS
    days = [generate_sessions(day, index, (5, 16) if index % 7 > 4 else (2, 9)) for index in range(23)]
    alerts = DriftHarness().feed_sessions([session for each in days for session in each])
    assert [alert for alert in alerts if alert.timestamp > START + 2 * WEEK] == []


def test_idle_gap_is_one_period_and_preserves_history():
    stream = DriftHarness(window=2 * DAY)
    stream.feed_sessions(inject_route(generate_sessions(3_000), "xyzx", [0.05]))
    stream.now += 400 * DAY
    stream.feed_sessions(generate_sessions(1_000, 1))
    history = stream.monitor.get_pattern_history("category")
    assert history.sessions.sum() == 4_000 and history.sessions[np.diff(history.edges).argmax()] == 0
    assert TRIANGLE in map(history.patterns.get_edges, range(len(history.counts)))


@pytest.mark.parametrize("earlier", [0, 500])
def test_future_timestamp_preserves_history(earlier):
    stream = DriftHarness()
    stream.feed_sessions(generate_sessions(500)[:earlier])
    stream.now += 35 * DAY
    stream.feed_sessions([list("xyzx")])
    stream.now -= 35 * DAY
    stream.feed_sessions(generate_sessions(500, 1))
    history = stream.monitor.get_pattern_history("category")
    assert history.edges[-1] < stream.now + HOUR and history.sessions.sum() >= earlier + 500


def test_value_and_step_histories_match_counts():
    stream, sessions = DriftHarness(), generate_sessions(2_000)
    stream.feed_sessions(sessions, batch=300)
    values, steps = stream.monitor.get_value_history("category"), stream.monitor.get_step_history("category")
    views = [value for session in sessions for value in session]
    assert values.totals.sum() == len(views)
    assert values.counts.sum(axis=1).tolist() == [views.count(value) for value in values.keys]
    session_steps = [{tuple(sorted(step)) for step in pairwise(session)} for session in sessions]
    assert (
        steps.counts.sum(axis=1).tolist()
        == [sum(key in each for each in session_steps) for key in steps.keys]
        != []
    )


def test_format_1_state_loads_and_resumes_detection():
    released = Path(__file__).parents[2] / "released" / "miner-format-1.msgpack.gz"
    old, stream = msgspec.msgpack.decode(gzip.decompress(released.read_bytes())), DriftHarness()
    stream.monitor.load_state(old["blobs"]["drift"])
    assert [alert.edges for alert in stream.monitor.alerts] == [TRIANGLE]
    assert read_stored_alerts(old["blobs"]["drift"]) == stream.monitor.alerts
    history = stream.monitor.get_pattern_history("category")
    assert [history.edges.tolist(), history.sessions.tolist(), history.counts.sum(0).tolist()] == old[
        "history"
    ]
    stream.now += 1_600 * SESSION_INTERVAL_MS
    rng = np.random.default_rng(1)
    baseline_sessions = [
        rng.choice(list("abcde"), 3 + n % 3).tolist() if n % 10 else list("xyzx") for n in range(4_000)
    ]
    assert stream.feed_sessions(baseline_sessions[:2_000]) == []
    stream.monitor.load_state(stream.monitor.dump_state())
    assert get_alert_kinds(stream.feed_sessions(inject_route(baseline_sessions[2_000:], "uvwu", [0.03]))) == [
        ("pattern", "up")
    ]
