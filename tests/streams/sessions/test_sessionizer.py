import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_streams.errors import UserError
from nextclick_streams.events import Click
from nextclick_streams.sessions.sessionizer import Sessionizer

GAP = 100

clicks_in_any_order = st.lists(
    st.builds(
        Click,
        item_id=st.sampled_from("abc"),
        timestamp=st.integers(0, 12 * GAP),
        visitor_id=st.sampled_from(["ann", "bob", "cy"]),
        session_id=st.sampled_from([None, None, "s1", "s2"]),
        event_id=st.sampled_from([None, None, None, "e1", "e2"]),
        type=st.sampled_from(["view", "purchase"]),
    ),
    max_size=40,
)


def test_session_closes_only_when_gap_is_exceeded():
    prefixes, closed = Sessionizer(GAP).add_clicks(
        [Click("a", 0, "v"), Click("b", GAP, "v"), Click("c", 2 * GAP + 1, "v")]
    )
    assert [(prefix.position, prefix.items) for prefix in prefixes] == [
        (1, ("a",)),
        (2, ("a", "b")),
        (1, ("c",)),
    ]
    assert [(session.items, session.start, session.end) for session in closed] == [(["a", "b"], 0, GAP)]
    assert prefixes[0].session_id == prefixes[1].session_id == closed[0].session_id != prefixes[2].session_id


@given(st.lists(st.tuples(st.sampled_from(["ann", "bob", "cy"]), st.integers(0, GAP)), max_size=60))
def test_sessions_match_reference_split_by_gap(steps):
    times = itertools.accumulate(pause for _, pause in steps)
    clicks = [
        Click(str(n), time, visitor) for n, ((visitor, _), time) in enumerate(zip(steps, times, strict=True))
    ]
    expected = []
    for visitor in ("ann", "bob", "cy"):
        last = None
        for click in (click for click in clicks if click.visitor_id == visitor):
            if last is None or click.timestamp - last > GAP:
                expected.append([])
            expected[-1].append(click.item_id)
            last = click.timestamp
    sessionizer = Sessionizer(GAP)
    closed = sessionizer.add_clicks(clicks)[1] + sessionizer.close_all_sessions()
    assert sorted(session.items for session in closed) == sorted(expected)


@given(clicks_in_any_order, st.integers(1, 7))
def test_output_is_independent_of_batching_and_restarts(clicks, size):
    reference = Sessionizer(GAP, 3 * GAP)
    expected = reference.add_clicks(clicks)
    restarted = Sessionizer(GAP, 3 * GAP)
    state, prefixes, closed = restarted.dump_state(), [], []
    for start in range(0, len(clicks), size):
        restarted = Sessionizer(GAP, 3 * GAP)
        restarted.load_state(state)
        new_prefixes, new_closed = restarted.add_clicks(clicks[start : start + size])
        state, prefixes, closed = restarted.dump_state(), prefixes + new_prefixes, closed + new_closed
    assert (prefixes, closed) == expected
    assert restarted.close_all_sessions() == reference.close_all_sessions()


@given(clicks_in_any_order)
def test_each_click_yields_one_prefix_and_is_emitted_once(clicks):
    sessionizer = Sessionizer(GAP)
    prefixes, closed = sessionizer.add_clicks(clicks)
    closed += sessionizer.close_all_sessions()
    assert len(prefixes) == len(clicks) - sessionizer.counters["duplicates"]
    assert len({prefix.id for prefix in prefixes}) == len(prefixes)
    emitted = sorted((session.visitor_id, item) for session in closed for item in session.items)
    assert emitted == sorted((prefix.click.visitor_id, prefix.click.item_id) for prefix in prefixes)


def test_equal_timestamps_preserve_order_and_duplicates():
    prefixes, _ = Sessionizer(GAP).add_clicks([Click(item, 5, "v") for item in "baa"])
    assert prefixes[-1].items == ("b", "a", "a")


def test_event_id_is_deduplicated_after_session_closes():
    sessionizer = Sessionizer(GAP)
    click = Click("a", 0, "v", event_id="e")
    prefixes, _ = sessionizer.add_clicks([click, click, Click("b", 5 * GAP, "w"), click])
    assert [prefix.click.item_id for prefix in prefixes] == ["a", "b"]
    assert sessionizer.counters["duplicates"] == 2


def test_explicit_session_resumes_without_reemitting_clicks():
    sessionizer = Sessionizer(GAP)
    prefixes, closed = sessionizer.add_clicks(
        [Click("a", 0, None, "s"), Click("b", 1, None, "s"), Click("c", 9 * GAP, None, "s")]
    )
    assert (prefixes[-1].session_id, prefixes[-1].position, prefixes[-1].items) == ("s", 3, ("a", "b", "c"))
    assert [session.items for session in closed + sessionizer.close_all_sessions()] == [["a", "b"], ["c"]]


def test_shared_session_id_separates_visitors_but_continues_after_login():
    clicks = [
        Click("a", 0, None, "1"),
        Click("b", 1, "ann", "1"),
        Click("x", 2, "bob", "1"),
        Click("c", 3, "ann", "1"),
    ]
    sessionizer = Sessionizer(GAP)
    prefixes, _ = sessionizer.add_clicks(clicks)
    assert [prefix.items for prefix in prefixes[2:]] == [("x",), ("a", "b", "c")]
    assert sessionizer.get_context("bob").items == ("x",)


def test_late_click_is_counted_and_sessionized():
    sessionizer = Sessionizer(GAP)
    sessionizer.add_clicks([Click("a", 1000, "u")])
    clicks = [Click("a", 1000, "v"), Click("b", 990, "v"), Click("x", 10, "w"), Click("y", 20, "w")]
    prefixes, closed = sessionizer.add_clicks(clicks)
    assert [prefix.items for prefix in prefixes] == [("a",), ("a", "b"), ("x",), ("x", "y")]
    assert (closed, sessionizer.counters["late"]) == ([], 3)


def test_leading_partition_does_not_close_lagging_sessions():
    sessionizer = Sessionizer(GAP)
    clicks = [Click("a", 0, "v"), Click("x", 9 * GAP, "w"), Click("b", 10, "v")]
    prefixes, closed = sessionizer.add_clicks(clicks, clocks=[0, 9 * GAP, 10])
    assert (prefixes[-1].items, closed) == (("a", "b"), [])
    assert [session.items for session in sessionizer.advance_time(2 * GAP)] == [["a", "b"]]
    assert [session.items for session in sessionizer.advance_time(11 * GAP)] == [["x"]]


def test_long_session_counts_all_clicks_in_bounded_memory():
    sessionizer = Sessionizer(GAP)
    prefixes, _ = sessionizer.add_clicks([Click(str(n), n, "bot") for n in range(10_000)])
    assert prefixes[-1].position == 10_000
    assert prefixes[-1].items == tuple(str(n) for n in range(9_800, 10_000))
    assert len(sessionizer.dump_state()) < 5000


def test_state_size_is_bounded_with_new_visitors():
    sessionizer, sizes = Sessionizer(GAP, memory_ms=10 * GAP), []
    for window in range(10):
        times = range(window * 10 * GAP, (window + 1) * 10 * GAP, 5)
        sessionizer.add_clicks(
            [
                Click("a", time, f"v{time}", f"s{time}", f"e{time}", "purchase", order_id=f"o{time}")
                for time in times
            ]
        )
        sizes.append(sessionizer.get_sizes())
    assert sizes[-1] == sizes[2]
    assert all(sizes[-1].values())


def test_state_size_is_capped_for_simultaneous_visitors(monkeypatch):
    for limit in (
        "sessionizer.MAX_OPEN_SESSIONS",
        "session_table.MAX_PAUSED_SESSIONS",
        "visitors.MAX_VISITORS",
        "event_ids.MAX_EVENT_IDS",
    ):
        monkeypatch.setattr(f"nextclick_streams.sessions.{limit}", 10)
    sessionizer = Sessionizer(GAP)
    _, closed = sessionizer.add_clicks([Click("a", 0, f"v{n}", f"s{n}", f"e{n}") for n in range(50)])
    assert max(sessionizer.get_sizes().values()) == 10
    assert len(closed) == sessionizer.counters["closed_early"] == 40


def test_purchases_persist_across_sessions():
    prefixes, _ = Sessionizer(GAP).add_clicks([Click("a", 0, "v", type="purchase"), Click("b", 9 * GAP, "v")])
    assert [prefix.bought for prefix in prefixes] == [("a",), ("a",)]


@pytest.mark.parametrize(("visitor", "session"), [("ann-77", None), ("ann-77", "s"), (None, "ann-77")])
def test_deleted_visitor_is_absent_from_state(visitor, session):
    sessionizer = Sessionizer(GAP)
    clicks = [Click("a", time, visitor, session, f"ann-77/{time}", "purchase") for time in (0, 9 * GAP)]
    prefixes, _ = sessionizer.add_clicks([*clicks, Click("b", 9 * GAP, "bob")])
    assert sessionizer.get_context("ann-77").items == prefixes[1].items
    assert set(sessionizer.delete_visitor("ann-77")) == {prefix.session_id for prefix in prefixes[:2]}
    assert b"ann-77" not in sessionizer.dump_state()
    assert not sessionizer.has_visitor("ann-77")
    assert [session.visitor_id for session in sessionizer.close_all_sessions()] == ["bob"]


def test_newer_format_is_rejected():
    with pytest.raises(UserError, match="Upgrade nextclick"):
        Sessionizer().load_state(b'{"format": 99}')


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_retained_state_is_independent_of_partition_arrival_order(seed, restart):
    rng = random.Random(seed)
    clicks = [Click("a", time, f"v{time}", f"s{time}", f"e{time}") for time in range(0, 60 * GAP, 20)]
    logs = {click.timestamp: rng.randrange(3) for click in clicks}

    def compute_retained_sizes(arrivals):
        sessionizer = Sessionizer(GAP, memory_ms=4 * GAP)
        sessionizer.add_clicks(arrivals, [click.timestamp for click in arrivals])
        if restart:
            sessionizer.load_state(sessionizer.dump_state())
        for time in (*sorted(rng.sample(range(50 * GAP), 3)), 60 * GAP):
            sessionizer.advance_time(time)
        return sessionizer.get_sizes()

    expected = {
        "open_sessions": 5,
        "paused_sessions": 15,
        "visitors": 20,
        "history_events": 15,
        "event_ids": 20,
        "orders": 0,
    }
    assert compute_retained_sizes(sorted(clicks, key=lambda click: logs[click.timestamp])) == expected
    assert compute_retained_sizes(clicks) == expected


def test_incremental_changes_restore_state_after_user_becomes_shared():
    sessionizer, saved = Sessionizer(GAP), {}
    for number in range(12):
        sessionizer.add_clicks(
            [Click("a", 2 * GAP * number, f"v{number}", f"s{number}", type="purchase", user_id="u")]
        )
        header, records = sessionizer.drain_changes()
        saved |= {record.key: record.body for record in records}
    restored = Sessionizer(GAP)
    restored.load_state(header, filter(None, saved.values()))
    assert sessionizer.counters["shared_visitor"]
    assert restored.dump_state() == sessionizer.dump_state()
