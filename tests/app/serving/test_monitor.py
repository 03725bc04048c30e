import math

import msgspec
import pytest

from nextclick.serving import monitor as monitoring
from nextclick.serving.monitor import Monitor
from nextclick.settings import Settings
from nextclick_simulator import scoring
from nextclick_streams.errors import UserError
from nextclick_streams.events import Click, Recommendation, RecommendedItem, Session, SessionPrefix

START = 1_700_000_000_000


def make_session_pairs(session_id, items, recommended_ids="abcde", start=START, interval_ms=1_000):
    """Return a (prefix, recommendation) pair for each of `items`. Each recommendation lists `recommended_ids`."""
    pairs = []
    for position, item in enumerate(items, 1):
        click = Click(item, start + position * interval_ms, session_id=session_id)
        recommendation = Recommendation(
            id="",
            visitor_id=None,
            session_id=session_id,
            position=position,
            item_id=item,
            timestamp=click.timestamp,
            model="fixed",
            items=[RecommendedItem(other, 0.0, "") for other in recommended_ids],
        )
        pairs.append(
            (
                SessionPrefix(
                    f"token{len(session_id)}{session_id[0]}{session_id[-1]}-{position}",
                    click,
                    session_id,
                    position,
                    items=tuple(items[:position]),
                ),
                recommendation,
            )
        )
    return pairs


def record_pairs(pairs, batch_size=100, monitor=None, excludes=lambda *_: False):
    monitor = monitor or Monitor(Settings())
    for start in range(0, len(pairs), batch_size):
        monitor.record_batch(*zip(*pairs[start : start + batch_size], strict=True), 0.002, excludes)
    return monitor


def get_scores(monitor):
    summary = monitor.get_summary()
    kept = ("clicks", "targets", "metrics", "baseline", "rolling", "first_click", "last_click")
    return {key: summary[key] for key in kept}, monitor.get_timeline(["hr@20"])


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
def test_metrics_are_independent_of_batch_size(batch_size):
    summary = record_pairs(make_session_pairs("s", "xacz"), batch_size).get_summary()
    assert (summary["clicks"], summary["targets"]) == (4, 3)
    assert summary["metrics"]["hr@5"] == pytest.approx(2 / 3)
    assert summary["metrics"]["mrr@5"] == pytest.approx(4 / 9)
    assert summary["latency_p50_ms"] == 2


def test_click_is_scored_only_against_previous_response_in_session():
    pairs = [
        make_session_pairs("s", "xa", recommended_ids="z")[0],
        *make_session_pairs("t", "y", recommended_ids="a"),
        make_session_pairs("s", "xa")[1],
    ]
    summary = record_pairs(pairs).get_summary()
    assert (summary["targets"], summary["metrics"]["hr@20"]) == (1, 0)


def test_click_after_session_gap_is_not_target():
    assert record_pairs(make_session_pairs("s", "xa", interval_ms=3_600_000)).get_summary()["targets"] == 0


def test_baseline_ranks_by_popularity_with_same_exclusions():
    singles = [pair for n, item in enumerate("pppppppqqq") for pair in make_session_pairs(f"s{n}", item)]
    summary = record_pairs(
        singles + make_session_pairs("last", "pq"), excludes=lambda item, items, *_: item == items[-1]
    ).get_summary()
    assert (summary["metrics"]["hr@20"], summary["baseline"]["mrr@20"]) == (0, 1)


def test_close_sessions_returns_hit_rates_and_frees_responses():
    monitor = record_pairs(make_session_pairs("s", "xacz") + make_session_pairs("t", "x"))
    rates = monitor.close_sessions(
        [
            Session(name, None, ["x"], START, START + 4_000, token=f"token1{name * 2}")
            for name in ("s", "t", "unknown")
        ]
    )
    assert rates.tolist() == pytest.approx([2 / 3, math.nan, math.nan], nan_ok=True)
    assert monitor.get_sizes()["open_answers"] == 0


def test_restored_monitor_matches_uninterrupted_monitor():
    pairs = make_session_pairs("s", "xaczab")
    restored = Monitor(Settings())
    restored.load_bytes(record_pairs(pairs[:3]).to_bytes())
    assert get_scores(record_pairs(pairs[3:], monitor=restored)) == get_scores(record_pairs(pairs))


def test_newer_format_is_rejected():
    with pytest.raises(UserError, match="newer"):
        Monitor(Settings()).load_bytes(msgspec.msgpack.encode({"format": monitoring.FORMAT + 1}))


def test_state_omits_session_ids_and_deletion_drops_pending_response():
    monitor = record_pairs(make_session_pairs("session-of-ann", "xa"))
    assert b"session-of-ann" not in monitor.to_bytes()
    monitor.delete_sessions(["session-of-ann"])
    assert monitor.get_sizes()["open_answers"] == 0


def test_worker_metrics_merge_and_omit_session_ids():
    pairs, worker, learner = (
        make_session_pairs("session-of-ann", "xaczab"),
        Monitor(Settings()),
        Monitor(Settings()),
    )
    for part in (pairs[:2], pairs[2:]):
        delta = record_pairs(part, monitor=worker).drain_metrics()
        assert b"session-of-ann" not in delta
        learner.merge_metrics(delta)
    assert worker.drain_metrics() is None
    assert get_scores(learner) == get_scores(record_pairs(pairs))


def test_monitor_sizes_are_bounded(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_PENDING_RESPONSES", 100)
    monitor = record_pairs(
        [pair for n in range(1_000) for pair in make_session_pairs(f"s{n}", "xa", start=START + n * 600_000)]
    )
    for number in range(1_000):
        monitor.record_version(f"hybrid@{number}", START + number * 600_000)
    sizes = monitor.get_sizes()
    assert sizes["open_answers"] <= 100 and sizes["timeline_spans"] <= 400 and sizes["version_marks"] <= 200
    labels = [version["label"] for version in monitor.get_timeline([])["versions"]]
    assert (labels[0], labels[-1]) == ("hybrid@0", "hybrid@999")
    assert monitor.get_summary()["targets"] == 1_000


def test_large_and_small_batches_give_equal_metrics():
    pairs = [
        pair
        for n in range(1_000)
        for pair in make_session_pairs(f"s{n}", "xaz" if n % 3 else "xcb", start=START + n * 600_000)
    ]
    assert get_scores(record_pairs(pairs, 2_048)) == get_scores(record_pairs(pairs, 7))
