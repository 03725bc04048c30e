import pytest

from nextclick import Recommender
from nextclick.learning.bots import is_bot
from nextclick_streams.events import PURCHASE, VIEW, Session
from tests.app.sample_data import DAY, START, make_click_history, make_clicks, train_recommender


def make_session(count, pause_ms, distinct=1000, kind=VIEW):
    times = tuple(START + pause_ms * n for n in range(count))
    return Session(
        "s", "v", [f"i{n % distinct}" for n in range(count)], START, times[-1], bytes([kind] * count), times
    )


@pytest.mark.parametrize(
    ("made", "robot"),
    [
        (make_session(60, 500), True),
        (make_session(160, 30_000), True),
        (make_session(200, 30_000, distinct=1), True),
        (make_session(20, 500), False),
        (make_session(100, 30_000), True),
        (make_session(120, 5_000, distinct=119), False),
        (make_session(100, 0), False),
        (make_session(200, 1, kind=PURCHASE), False),
    ],
)
def test_bot_detection_excludes_active_visitors_daily_logs_and_bulk_orders(made, robot):
    assert is_bot(made) == robot


def test_duplicate_history_is_learned_once():
    recommender = train_recommender()
    expected = recommender.patterns("category")
    recommender.observe(make_click_history())
    recommender.close_sessions()
    assert recommender.patterns("category") == expected != []
    assert recommender._runtime.learner.counters["repeated_clicks"] == len(make_click_history())


@pytest.mark.parametrize("visitors", [1, 40])
def test_patterns_persist_after_future_timestamp_or_long_gap(visitors, tmp_path):
    train_recommender().save(tmp_path)
    recommender = Recommender.load(tmp_path)
    before = recommender.patterns("category")
    recommender.observe(
        [click for n in range(visitors) for click in make_clicks(f"w{n}", ["i1"], START + 35 * DAY + n)]
    )
    recommender.close_sessions()
    assert recommender.patterns("category") == before != []
