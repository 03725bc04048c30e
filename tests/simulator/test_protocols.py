import polars as pl
import pytest

from nextclick_simulator.protocols import DAY_MS, ClickLog
from nextclick_simulator.task import Task
from nextclick_streams.errors import UserError


def build_log(*sessions):
    """Build a log from `sessions`, given as (visitor, day, split, items). An uppercase item is a purchase."""
    rows = [
        {"visitor_id": visitor, "session_id": f"s{index}", "item_id": item.lower(), "split": split}
        | {"timestamp": day * DAY_MS + 100 * index + step, "type": "purchase" if item.isupper() else "view"}
        for index, (visitor, day, split, items) in enumerate(sessions)
        for step, item in enumerate(items)
    ]
    return ClickLog(pl.DataFrame(rows))


def collect_rounds(log, *task, **options):
    """Return, for each round, the training sessions and each query's (prefix, targets)."""
    rounds = []
    for round_ in log.build_rounds(Task(*task, **options)):
        test, part = round_.test, round_.test.part
        ids = part.item_ids[part.items]
        queries = [
            (
                "".join(ids[part.offsets[session] :][:length]),
                "".join(ids[test.clicks[test.query_indices == index]]),
            )
            for index, (session, length) in enumerate(zip(test.sessions, test.lengths, strict=True))
        ]
        rounds.append((["".join(session.items) for session in round_.learn.to_sessions()], queries))
    return rounds


CLICK_LOG = build_log(
    ("ann", 0, "train", "ab"),
    ("bob", 1, "train", "c"),
    ("ann", 1, "test", "adaD"),
    ("bob", 1, "test", "efeg"),
    ("bob", 3, "test", "hi"),
)


def test_return_visit_queries_returning_visitors_before_training_on_day():
    assert collect_rounds(CLICK_LOG, "return-visit") == [
        (["ab"], [("", "ad")]),
        (["c", "adad", "efeg"], [("", "hi")]),
    ]


def test_goal_filters_targets_by_event_type():
    assert [queries for _, queries in collect_rounds(CLICK_LOG, "return-visit", "purchase")] == [
        [("", "d")],
        [],
    ]
    ((_, queries),) = collect_rounds(CLICK_LOG, "split", "purchase")
    assert [query for query in queries if query[1]] == [("ada", "d")]


def test_rest_of_order_excludes_first_two_items():
    assert [queries for _, queries in collect_rounds(CLICK_LOG, "rest-of-order")] == [[("ef", "g")], []]


def test_last_item_holds_out_final_two_clicks_per_visitor():
    assert collect_rounds(CLICK_LOG, "last-item") == [(["abad", "cefeg"], [("abada", "d"), ("cefegh", "i")])]
    assert collect_rounds(CLICK_LOG, "last-item", validation=True) == [
        (["aba", "cefe"], [("abad", "a"), ("cefeg", "h")])
    ]


def test_new_items_are_held_out_and_evaluated_in_two_rounds():
    log = build_log(("ann", 0, "train", "a7b7"), ("bob", 0, "train", "c7de"))
    assert collect_rounds(log, "new-items") == [(["ab", "cd"], [("ab", "7")]), ([], [("ab", "7")])]
    assert [round_.test.candidates for round_ in log.build_rounds(Task("new-items"))] == [None, ["7"]]
    with pytest.raises(UserError, match="--new-items"):
        log.build_rounds(Task("new-items", new_items="z"))


@pytest.mark.parametrize("protocol", ["split", "return-visit", "rest-of-order"])
def test_validation_uses_end_of_train_and_ignores_test_clicks(protocol):
    train = [("ann", day, "train", "abc" if day < 9 else "def") for day in range(10)]
    one, other = (
        collect_rounds(build_log(*train, *test), protocol, validation=True)
        for test in ([], [("ann", 11, "test", "xyz")])
    )
    assert one == other
    assert all("d" not in "".join(learned) for learned, _ in one)
    assert "f" in "".join(targets for _, targets in one[-1][1])


def test_validation_uses_explicit_split():
    log = build_log(
        ("a", 0, "train", "ab"), ("b", 1, "valid", "cd"), ("c", 2, "train", "ef"), ("d", 3, "test", "gh")
    )
    assert collect_rounds(log, "split", validation=True) == [(["ab", "ef"], [("c", "d"), ("cd", "")])]


def test_next_purchase_targets_items_that_first_occur_after_each_view():
    log = build_log(("ann", 0, "train", "ab"), ("bob", 1, "test", "abCdAD"))
    ((learned, queries),) = collect_rounds(log, "next-purchase")
    assert learned == ["ab", "abcdad"]
    assert queries == [("a", "cd"), ("ab", "cd")]
    assert collect_rounds(log, "next-purchase", "view")[0][1] == queries
    assert (Task("next-purchase").goal, Task("split").goal) == ("purchase", "view")
    with pytest.raises(UserError, match="adds to the cart"):
        log.build_rounds(Task("next-cart"))


def test_next_purchase_validation_ignores_test_clicks():
    train = [("ann", day, "train", "aB" if day < 8 else "cD") for day in range(10)]
    ((learned, queries),) = collect_rounds(
        build_log(*train, ("ann", 11, "test", "xY")), "next-purchase", validation=True
    )
    assert "xy" not in learned
    assert queries == [("c", "d")] * 2


def test_skip_valid_excludes_valid_clicks_from_training():
    log = build_log(("a", 0, "train", "ab"), ("b", 1, "valid", "cd"), ("d", 3, "test", "gh"))
    assert collect_rounds(log, "split")[0][0] == ["ab", "cd"]
    assert collect_rounds(log, "split", skip_valid=True)[0][0] == ["ab"]
