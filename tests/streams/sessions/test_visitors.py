import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_streams.events import PURCHASE, VIEW, Click, Context, VisitorHistory
from nextclick_streams.sessions import visitors
from nextclick_streams.sessions.sessionizer import DAY_MS, Sessionizer

HOUR = 3_600_000


def sessionize_visits(*visits, sessionizer=None):
    """Sessionize `visits`, which are (device, user, items) tuples, at two-hour intervals."""
    sessionizer = sessionizer or Sessionizer()
    for number, (device, user, items) in enumerate(visits):
        sessionizer.add_clicks([Click(item, 2 * HOUR * number, device, user_id=user) for item in items])
        sessionizer.close_all_sessions()
    return sessionizer


def get_history_items(sessionizer, visitor_id):
    return "".join(sessionizer.get_context(visitor_id).history.items)


def test_history_contains_only_earlier_sessions():
    sessionizer = Sessionizer()
    visits, closed = sessionizer.add_clicks(
        [
            Click("a", 0, "v"),
            Click("a", 5, "v", type="purchase"),
            Click("b", HOUR, "v"),
            Click("c", HOUR + 9, "v"),
        ]
    )
    first = VisitorHistory(("a", "a"), bytes([VIEW, PURCHASE]), (0, 0))
    assert [visit.history for visit in visits] == [VisitorHistory(), VisitorHistory(), first, first]
    assert [session.history for session in closed + sessionizer.close_all_sessions()] == [
        VisitorHistory(),
        first,
    ]
    assert (visits[-1].times, closed[0].types) == ((HOUR, HOUR + 9), first.types)


def test_history_is_bounded_and_expires(monkeypatch):
    monkeypatch.setattr(visitors, "MAX_HISTORY", 4)
    sessionizer = sessionize_visits(
        ("v", None, "abc"), ("v", None, "def"), sessionizer=Sessionizer(memory_ms=DAY_MS)
    )
    sessionizer.advance_time(DAY_MS)
    assert get_history_items(sessionizer, "v") == "cdef"
    sessionizer.advance_time(2 * DAY_MS)
    assert sessionizer.get_context("v") == Context() and sessionizer.get_sizes()["history_events"] == 0


def test_login_merges_device_histories():
    sessionizer = sessionize_visits(
        ("phone", None, "a"),
        ("phone", "ann", "b"),
        ("laptop", None, "c"),
        ("laptop", "ann", "d"),
        ("phone", None, "e"),
    )
    assert [get_history_items(sessionizer, name) for name in ("ann", "phone", "laptop")] == ["abcde"] * 3


def test_shared_device_keeps_user_histories_separate():
    sessionizer = sessionize_visits(
        ("tablet", "ann", "a"), ("tablet", "bob", "b"), ("tablet", None, "c"), ("tablet", "ann", "d")
    )
    assert [get_history_items(sessionizer, name) for name in ("ann", "bob", "tablet")] == ["ad", "b", "c"]


def test_second_user_login_starts_new_session():
    visits, _ = Sessionizer().add_clicks(
        [Click("a", 0, "tablet", type="purchase", user_id="ann"), Click("b", 1, "tablet", user_id="bob")]
    )
    assert (visits[1].items, visits[1].history, visits[1].bought) == (("b",), VisitorHistory(), ())


def test_purchase_with_only_user_id_joins_open_session():
    sessionizer = Sessionizer()
    visits, _ = sessionizer.add_clicks(
        [Click("a", 0, "phone", user_id="ann"), Click("a", 1, "ann", type="purchase", user_id="ann")]
    )
    assert visits[1].position == 2 and sessionizer.get_context("ann") == sessionizer.get_context("phone")


@pytest.mark.parametrize("asked", ["ann-77", "phone-77"])
def test_deletion_removes_user_and_devices_only(asked):
    sessionizer = sessionize_visits(
        ("phone-77", "ann-77", "a"), ("tablet", "bob", "b"), ("tablet", "ann-77", "c")
    )
    sessionizer.delete_visitor(asked)
    assert b"-77" not in sessionizer.dump_state() and get_history_items(sessionizer, "bob") == "b"


def test_deleting_shared_device_preserves_user_histories():
    sessionizer = sessionize_visits(("tablet-77", "ann", "a"), ("tablet-77", "bob", "b"))
    sessionizer.delete_visitor("tablet-77")
    assert b"-77" not in sessionizer.dump_state() and (
        get_history_items(sessionizer, "ann"),
        get_history_items(sessionizer, "bob"),
    ) == (
        "a",
        "b",
    )


def test_merge_is_idempotent_union():
    one, other = (
        sessionize_visits(("phone", "ann", "aba")),
        sessionize_visits(("x", None, ""), ("laptop", "ann", "c")),
    )
    for _ in range(2):
        one.merge_visitors(other.export_visitors())
    assert get_history_items(one, "ann") == get_history_items(one, "laptop") == "abac"


def test_user_id_with_many_devices_is_treated_as_shared():
    sessionizer = Sessionizer()
    clicks = [Click(f"i{n}", n, f"device{n}", type="purchase", user_id="99999") for n in range(30)]
    visits, _ = sessionizer.add_clicks(clicks)
    sessionizer.close_all_sessions()
    assert [visit.bought for visit in visits[10:]] == [(click.item_id,) for click in clicks[10:]]
    assert [get_history_items(sessionizer, name) for name in ("device3", "device29", "99999")] == [
        "i3",
        "i29",
        "",
    ]


@settings(max_examples=500)
@given(st.integers())
def test_deleted_id_is_absent_after_random_logins_and_expiry(seed):
    rng, sessionizer, now = random.Random(seed), Sessionizer(), 0
    users, devices = ["user-a", "user-b"], ["device-a", "device-b", "device-c"]
    for _ in range(12):
        now += rng.choice([1, HOUR, 20 * DAY_MS])
        user = rng.choice([None, *users])
        sessionizer.add_clicks([Click("i", now, rng.choice([*devices, user or devices[0]]), user_id=user)])
    sessionizer.delete_visitor(deleted_id := rng.choice(users + devices))
    assert deleted_id.encode() not in sessionizer.dump_state()


def test_two_future_visitors_do_not_evict_histories():
    sessionizer = sessionize_visits(*((f"v{n}", None, "a") for n in range(5)))
    sessionizer.add_clicks([Click("x", 35 * DAY_MS, name) for name in ("one", "two")])
    assert get_history_items(sessionizer, "v3") == "a"


def test_clock_jump_retains_new_visitor_and_evicts_old_visitors():
    sessionizer = sessionize_visits(*((f"v{n}", None, "a") for n in range(5)))
    sessionizer.add_clicks([Click("x", 35 * DAY_MS + n, f"w{n}", f"s{n}") for n in range(9)])
    assert sessionizer.get_context("w0").items == ("x",) and not sessionizer.has_visitor("v3")


def test_user_id_resolves_to_latest_device():
    sessionizer = sessionize_visits(("phone", "ann", "a"))
    assert sessionizer.get_context("ann").device_id == "phone"
    (visit,), _ = sessionizer.add_clicks([Click("a", 9 * HOUR, "ann", type="purchase", user_id="ann")])
    assert visit.device_id == sessionizer.get_context("ann").device_id == "phone"


def test_out_of_order_visitor_record_expires_on_time():
    sessionizer = Sessionizer(HOUR, memory_ms=10 * HOUR)
    for name, hour in (("ann", 5), ("bob", 1), ("cy", 7), ("di", 3)):
        sessionizer.merge_visitors([visitors.VisitorRecord(name, visitors.VisitorState(hour * HOUR))])
        sessionizer.advance_time(10 * HOUR)
    for hour, left in ((12, {"ann", "cy", "di"}), (14, {"ann", "cy"}), (16, {"cy"})):
        sessionizer.advance_time(hour * HOUR)
        assert {record.id for record in sessionizer.export_visitors()} == left
