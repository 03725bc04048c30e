from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nextclick import Click, Recommender, UserError
from tests.app.sample_data import (
    DAY,
    ITEMS,
    START,
    get_item_ids,
    make_click_history,
    make_clicks,
    train_recommender,
)

EDGE_CASE_IDS = ["007", "7", "NA", "a/b;c", "2053013552326770905", "<script>alert(1)</script>", "=1+1", "靴"]


def test_observe_responds_to_each_click_and_keeps_session_open():
    recommender = train_recommender()
    (first,) = recommender.observe({"visitor_id": 1, "item_id": "i4", "timestamp": "2023-12-01T00:00:00Z"})
    (second,) = recommender.observe(Click("i5", first.timestamp + 1, "1"))
    assert (first.position, second.position, second.session_id) == (1, 2, first.session_id)
    assert recommender.recommend(visitor_id=1) == second.items == recommender.recommend(["i4", "i5"])
    assert recommender.recommend("i6", visitor_id=1) == recommender.recommend(["i4", "i5", "i6"])


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame])
def test_data_frames_and_dicts_give_equal_results(frame):
    from_dicts, from_frames = Recommender(model="neighbours"), Recommender(model="neighbours")
    from_dicts.upsert_items(ITEMS)
    from_frames.upsert_items(frame([{"item_id": item["item_id"], **item["attributes"]} for item in ITEMS]))
    assert from_frames.observe(frame(make_click_history()[::-1])) == from_dicts.observe(make_click_history())
    assert from_frames.patterns("category") == from_dicts.patterns("category") != []


def test_ids_round_trip_and_numbers_coerce_to_strings(tmp_path):
    recommender = Recommender(model="popular")
    recommender.observe(make_clicks("v", EDGE_CASE_IDS))
    recommender.close_sessions()
    recommender.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    assert sorted(get_item_ids(loaded.recommend())) == sorted(EDGE_CASE_IDS)
    for seven in (7, [7], np.array([7]), pl.Series([7]), pd.Series([7.0])):
        assert set(EDGE_CASE_IDS) - set(get_item_ids(loaded.recommend(seven, np.int64(10)))) == {"7"}


def test_tracker_events_are_mapped():
    recommender = Recommender(model="popular", format="segment")
    event = {"anonymousId": "a", "timestamp": "2023-11-14T22:13:20Z", "properties": {"product_id": "p"}}
    responses = recommender.observe([event | {"event": "Product Viewed"}, event | {"event": "Signed Up"}])
    assert [(response.visitor_id, response.item_id, response.timestamp) for response in responses] == [
        ("a", "p", START)
    ]
    assert recommender.observe(Click("q", START, "a"))[0].position == 2


def test_invalid_row_is_reported_and_rejects_batch():
    recommender = Recommender(model="popular")
    with pytest.raises(UserError, match="click 2: no item_id"):
        recommender.observe([*make_clicks("v", ["a"]), {"visitor_id": "v", "timestamp": START}])
    with pytest.raises(UserError, match="item 2"):
        recommender.upsert_items([{"item_id": "a"}, {"item_id": "b", "available": "perhaps"}])
    assert recommender.recommend() == []
    assert recommender.observe(make_clicks("v", ["a"]))[0].position == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.recommend(["a"], 0), "k: .*>= 1"),
        (lambda r: r.recommend(["a"], 10**6), "k: .*<= 1000"),
        (lambda r: r.recommend([None]), "an item is None"),
        (lambda r: r.recommend(["a"] * 20_000), "items: .*<= 10000"),
        (lambda r: r.recommend(rules={"onyl": {}}), "did you mean 'only'"),
        (lambda r: r.recommend(rules={"blocked": "i1"}), "rules.blocked: Expected `array`"),
        (lambda r: r.observe("clicks.csv"), "data frame"),
        (lambda r: r.observe(None), "click 1"),
        (lambda r: r.observe(Click("a", START)), "no visitor_id"),
        (lambda r: r.patterns("categroy"), "did you mean 'category'"),
        (lambda r: Recommender(modle="fapat"), "did you mean 'model'"),
        (lambda r: Recommender.load("no-such-folder"), "holds no state"),
    ],
)
def test_invalid_arguments_raise_user_error(call, message):
    recommender = Recommender(model="popular")
    recommender.upsert_items(ITEMS)
    with pytest.raises(UserError, match=message):
        call(recommender)


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
def test_loaded_recommender_matches_original_and_does_not_write_state(tmp_path, model):
    recommender = train_recommender(model)
    recommender.observe(make_clicks("waiting", ["i3"], START + DAY))
    recommender.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    assert loaded.recommend(visitor_id="waiting") == recommender.recommend(visitor_id="waiting")
    assert loaded.patterns("category") == recommender.patterns("category")

    loaded.observe(make_clicks("waiting", ["i4"], START + DAY + 1))
    assert (
        Recommender.load(tmp_path).observe(make_clicks("waiting", ["i5"], START + DAY + 2))[0].position == 2
    )
    loaded.save(tmp_path)
    again = Recommender.load(tmp_path)
    assert again.observe(make_clicks("waiting", ["i5"], START + DAY + 2))[0].position == 3
    assert again.patterns("category") == recommender.patterns("category")


def test_save_replaces_state_and_preserves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    train_recommender().save(tmp_path)
    Recommender(model="popular").save(tmp_path)
    loaded = Recommender.load(tmp_path)
    assert (loaded.settings.model.name, loaded.recommend(), loaded.patterns("category")) == (
        "popular",
        [],
        [],
    )
    assert len({path.name.partition(".")[0] for path in (tmp_path / "models").iterdir()}) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_recommender_is_thread_safe():
    recommender = train_recommender(rules={"only": {"brand": "acme"}})

    def simulate_visit(n):
        recommender.upsert_items({"item_id": f"extra{n}", "brand": "acme"})
        responses = recommender.observe(make_clicks(f"t{n}", ["i0", "i2", "i4"], START + DAY))
        return responses[-1].position, len(recommender.recommend(visitor_id=f"t{n}", k=5))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(simulate_visit, range(40))) == {(3, 5)}


def test_recommend_takes_an_offset_and_the_source_rules():
    recommender = train_recommender()
    # A list of 4 items is too short for exploration, which a list with an offset never has.
    first_items = get_item_ids(recommender.recommend("i4", 4))
    assert get_item_ids(recommender.recommend("i4", 2, offset=2)) == first_items[2:]
    same_category = recommender.recommend("i4", 5, rules={"same_as_source": ["category"]})
    assert {int(item_id[1:]) % 3 for item_id in get_item_ids(same_category)} == {1}
