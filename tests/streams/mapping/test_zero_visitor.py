import pytest

from nextclick_streams.events import Click
from nextclick_streams.mapping.zero_visitor import ZeroVisitorDetector

GAP = 1_000


@pytest.mark.parametrize(
    ("sessions", "is_shared"),
    [
        ([("0", 0)], False),
        ([("1", 0), ("2", 0), ("ann", 0)], False),
        ([("1", 0), ("bob", 0), ("ann", 0)], True),
        ([("1", 0), *(("0", n * GAP) for n in range(9))], False),
        ([("1", 0), *(("0", n) for n in range(4)), ("0", 9 * GAP)], True),
    ],
)
def test_zero_id_is_shared_with_text_ids_or_concurrent_sessions(sessions, is_shared):
    detector = ZeroVisitorDetector()
    for visitor_id, timestamp in sessions:
        detector.count_session(Click("a", timestamp, visitor_id), GAP)
    assert detector.is_shared == is_shared


def test_shared_zero_id_falls_back_to_session_or_user_id():
    remove_visitor_id = ZeroVisitorDetector().remove_visitor_id
    assert remove_visitor_id(Click("a", 5, "0", "s"), 1) == Click("a", 5, None, "s")
    assert remove_visitor_id(Click("a", 5, "0", user_id="ann"), 1) == Click("a", 5, "ann", user_id="ann")
    assert (
        remove_visitor_id(Click("a", 5, "0"), 1).session_id
        != remove_visitor_id(Click("a", 5, "0"), 2).session_id
    )
