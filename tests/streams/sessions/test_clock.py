import pytest

from nextclick_streams.events import Click
from nextclick_streams.sessions.sessionizer import DAY_MS, Sessionizer

MINUTE, HOUR = 60_000, 3_600_000
START = 1_700_000_000_000


def generate_clicks(start, visitor_count=120, name="v"):
    """Return clicks for one new visitor per minute, each with three clicks ten minutes apart."""
    clicks = [
        Click(item, start + (n + 10 * step) * MINUTE, f"{name}{n}")
        for n in range(visitor_count)
        for step, item in enumerate("abc")
    ]
    return sorted(clicks, key=lambda click: click.timestamp)


@pytest.mark.parametrize("ahead", [25 * MINUTE, 9 * HOUR, 35 * DAY_MS])
@pytest.mark.parametrize("place", [0, 100])
def test_future_clicks_do_not_affect_other_sessions(ahead, place):
    clicks = generate_clicks(START)
    expected = Sessionizer().add_clicks(clicks)[1]
    future_clicks = [Click("x", clicks[place].timestamp + ahead + n, "wrong") for n in range(5)]
    sessionizer = Sessionizer()
    visits, closed = sessionizer.add_clicks(clicks[:place] + future_clicks + clicks[place:])
    assert len(visits) == len(clicks) + 5 and sessionizer.counters["late"] == 0
    assert [session for session in closed if session.visitor_id != "wrong"] == expected


def test_single_visitor_cannot_advance_clock_incrementally():
    sessionizer = Sessionizer()
    sessionizer.add_clicks(generate_clicks(START))
    initial_time = sessionizer.stream_time
    sessionizer.add_clicks([Click("x", initial_time + n * MINUTE, "walker") for n in range(5000)])
    assert sessionizer.stream_time - initial_time <= MINUTE and sessionizer.get_sizes()["open_sessions"] > 30


def test_future_last_click_is_counted_and_clamped_to_stream_time():
    sessionizer, clicks = Sessionizer(), generate_clicks(START)
    sessionizer.add_clicks([*clicks, Click("x", START + 35 * DAY_MS, "wrong")])
    last = sessionizer.close_all_sessions()[-1]
    assert (last.items, last.end, sessionizer.counters["misdated"]) == (["x"], clicks[-1].timestamp, 1)
    assert last.times == (last.end,)


def test_first_session_after_idle_period_survives_clock_jump():
    sessionizer, later = Sessionizer(), START + 35 * DAY_MS
    sessionizer.add_clicks(generate_clicks(START))
    visits, _ = sessionizer.add_clicks(
        [Click("a", later, "one"), Click("a", later + 1, "two"), Click("b", later + 2, "one")]
    )
    assert visits[-1].items == ("a", "b")
    assert (sessionizer.get_sizes()["open_sessions"], sessionizer.counters["misdated"]) == (2, 0)


def test_clock_resets_and_warns_after_wrong_time_zone_export(caplog):
    sessionizer, live = Sessionizer(), generate_clicks(START, name="live")
    sessionizer.add_clicks(generate_clicks(START + 7 * HOUR))
    sessionizer.close_all_sessions()
    assert sessionizer.add_clicks(live)[1] == Sessionizer().add_clicks(live)[1] != []
    assert "input.time_zone" in caplog.text and sessionizer.counters["clock_resets"] == 1


def test_backfill_does_not_close_live_sessions():
    sessionizer = Sessionizer()
    sessionizer.add_clicks(
        [Click("a", START, "one"), Click("a", START, "two"), *generate_clicks(START - 90 * DAY_MS)]
    )
    visits, _ = sessionizer.add_clicks([Click("b", START + MINUTE, "one"), Click("b", START + MINUTE, "two")])
    assert [visit.items for visit in visits] == [("a", "b")] * 2


def test_idle_timeout_closes_single_visitor_session():
    sessionizer = Sessionizer()
    sessionizer.add_clicks(generate_clicks(START))
    sessionizer.close_all_sessions()
    sessionizer.add_clicks([Click("a", START + 12 * HOUR, "early bird")])
    assert sessionizer.advance_idle_time(29 * MINUTE) == []
    assert [session.end for session in sessionizer.advance_idle_time(31 * MINUTE)] == [START + 12 * HOUR]


def test_visits_two_days_apart_are_not_misdated():
    sessionizer = Sessionizer()
    clicks = [Click("a", START + 2 * n * DAY_MS, visitor) for n, visitor in enumerate("abbcddde")]
    closed = sessionizer.add_clicks(clicks)[1] + sessionizer.close_all_sessions()
    assert sorted(session.end for session in closed) == [click.timestamp for click in clicks]
    assert sessionizer.counters["misdated"] == 0
