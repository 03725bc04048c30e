"""Tests that the catalogue determines which items can be recommended."""

import pytest

from nextclick import Recommender, UserError
from tests.app.sample_data import (
    DAY,
    ITEMS,
    MINUTE,
    START,
    get_item_ids,
    get_item_numbers,
    make_click_history,
    make_clicks,
    train_recommender,
)

SESSIONS = [["i0"], ["i3", "i4"], [], ["wp-login"]]


def train_with_invalid_item(**settings):
    """Return a recommender trained on clicks of which 2% have the invalid id `wp-login`."""
    recommender = Recommender(model="neighbours", k=50, **settings)
    recommender.observe(make_click_history())
    for n in range(5):
        recommender.observe(make_clicks(f"junk{n}", ["i0", "wp-login"], START + DAY + n * MINUTE))
    recommender.close_sessions()
    return recommender


def collect_recommended_ids(recommender):
    (response,) = recommender.observe(make_clicks("late", ["wp-login"], START + 2 * DAY))
    return set(get_item_ids(response.items)).union(
        *(get_item_ids(recommender.recommend(session)) for session in SESSIONS)
    )


def test_only_feed_items_are_recommended_before_and_after_restart(tmp_path):
    recommender, feed = train_with_invalid_item(exclude="none"), ITEMS[4:]
    recommender.replace_items(feed)
    recommender.save(tmp_path)
    assert (
        collect_recommended_ids(recommender)
        == collect_recommended_ids(Recommender.load(tmp_path))
        == set(get_item_ids(feed))
    )
    with pytest.raises(UserError, match="force"):
        recommender.replace_items(feed[:3])
    recommender.replace_items(feed[:3], force=True)
    assert collect_recommended_ids(recommender) == set(get_item_ids(feed[:3]))


def test_catalog_is_complete_only_with_high_click_coverage():
    recommender = train_with_invalid_item(exclude="none")
    recommender.upsert_items(ITEMS[:3])
    assert {"i9", "wp-login"} <= collect_recommended_ids(recommender)
    recommender.upsert_items(ITEMS)
    assert collect_recommended_ids(recommender) == set(get_item_ids(ITEMS))


def test_catalog_is_complete_from_first_click():
    recommender = Recommender(model="repeat")
    recommender.upsert_items(ITEMS)
    for n in range(2):
        responses = recommender.observe(make_clicks(f"v{n}", ["wp-login", "i0", "i1"], START + n * MINUTE))
        assert not any("wp-login" in get_item_ids(response.items) for response in responses)
        recommender.close_sessions()


def test_out_of_stock_entries_do_not_make_catalog_complete():
    recommender = train_with_invalid_item()
    recommender.upsert_items({"item_id": f"i{n}", "available": False} for n in range(19))
    assert set(get_item_ids(recommender.recommend())) == {"i19", "wp-login"}


@pytest.mark.parametrize("model", ["repeat", "neighbours"])
def test_unknown_request_ids_are_not_recommended(model):
    recommender = Recommender(model=model, exclude="none")
    recommender.observe(make_click_history())
    recommender.close_sessions()
    response = recommender.recommend(["typo", "other typo"])
    assert len(response) == 20 and max(get_item_numbers(response)) < 20
    assert all(item.reason.startswith("fallback") for item in response)


def test_item_deleted_before_session_close_stays_excluded():
    recommender = Recommender(model="neighbours", window="1h")
    for day in range(5):
        for n in range(5):
            recommender.observe(make_clicks(f"v{day}-{n}", ["a", "b" if day else "gone"], START + day * DAY))
        if not day:
            recommender.upsert_items({"item_id": "gone", "deleted": True})
        recommender.close_sessions()
        assert "gone" not in get_item_ids(recommender.recommend(["a"]))


@pytest.mark.parametrize("kind", ["cart", "purchase"])
def test_carted_and_purchased_items_are_excluded_unless_exclude_is_none(kind):
    recommender = train_recommender(k=30)
    recommender.observe(make_clicks("buyer", ["i3"], START + DAY, type=kind))
    *_, response = recommender.observe(make_clicks("buyer", ["i5", "i2"], START + DAY + MINUTE))
    for items in (response.items, recommender.recommend(visitor_id="buyer")):
        assert set(range(30)) - set(get_item_numbers(items)) == {2, 3}
    assert len(recommender.recommend(visitor_id="buyer", rules={"exclude": "none"})) == 30
