"""Tests for aliases, groups of variants and carts."""

import logging

import pytest

from nextclick import CatalogEntry, Recommender, UserError
from tests.app.sample_data import DAY, ITEMS, MINUTE, START, get_item_ids, make_clicks, train_recommender

PRODUCTS = [
    CatalogEntry("bowl", {"title": "Oak bowl"}, aliases=["BOWL-S", "BOWL-L", "Oak bowl"]),
    CatalogEntry("spoon", {"title": "Spoon"}, aliases=["SPOON-1"]),
    CatalogEntry("lamp", {"title": "Lamp"}, aliases=["LAMP-1"]),
    CatalogEntry("rug", {"title": "Rug"}),
]
# The lamp is the most bought id, and the bowl the most bought product.
ORDERS = 4 * [["BOWL-S", "SPOON-1"]] + 3 * [["BOWL-L"]] + 2 * [["Oak bowl"]] + 6 * [["LAMP-1"]]


def observe_orders(recommender):
    for n, order in enumerate(ORDERS):
        recommender.observe(make_clicks(f"v{n}", order, START + n * MINUTE, type="purchase"))
    recommender.close_sessions()


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
@pytest.mark.parametrize("catalog_first", [True, False])
def test_orders_join_products_by_alias_in_either_order(model, catalog_first):
    recommender = Recommender(model=model, set=["model.neural=none"])
    steps = [lambda: recommender.replace_items(PRODUCTS), lambda: observe_orders(recommender)]
    for step in steps if catalog_first else reversed(steps):
        step()
    bestsellers = recommender.recommend(kind="bestsellers", fields=["title"])
    assert get_item_ids(bestsellers) == ["bowl", "lamp", "spoon", "rug"]
    assert bestsellers[0].fields == {"title": "Oak bowl"}
    for source in ("bowl", "BOWL-L"):
        assert get_item_ids(recommender.recommend([source], kind="together"))[:2] == ["spoon", "lamp"]
    rules = {"blocked": ["BOWL-S"], "pin": {"SPOON-1": 1}}
    assert get_item_ids(recommender.recommend(kind="bestsellers", rules=rules)) == ["spoon", "lamp", "rug"]
    assert get_item_ids(recommender.recommend(candidates=["LAMP-1", "lamp", "rug"])) == ["lamp", "rug"]
    assert set(get_item_ids(recommender.recommend(visitor_id="v0", rules={"exclude_bought": True}))) == {
        "lamp",
        "rug",
    }
    recommender.upsert_items({"item_id": "bowl", "available": False})
    assert get_item_ids(recommender.recommend(kind="bestsellers")) == ["lamp", "spoon", "rug"]


def test_stock_update_for_an_alias_from_a_topic_keeps_it_an_alias():
    recommender = Recommender(model="popular", rules={"explore": 1})
    recommender.replace_items([*PRODUCTS, CatalogEntry("mat"), CatalogEntry("vase")])
    recommender._runtime.worker.catalog.upsert_entries([CatalogEntry("BOWL-S", available=True)])
    observe_orders(recommender)
    assert get_item_ids(recommender.recommend(kind="bestsellers")) == [
        "bowl",
        "lamp",
        "spoon",
        "rug",
        "mat",
        "vase",
    ]
    assert not any("BOWL-S" in get_item_ids(recommender.recommend([f"x{n}"], 5)) for n in range(20))


def test_history_from_before_an_alias_counts_for_its_product():
    recommender = Recommender(model="neighbours")
    recommender.observe(make_clicks("early", ["SPOON-1"], START, type="purchase"))
    recommender.replace_items(PRODUCTS)
    observe_orders(recommender)
    (item,) = recommender.recommend(k=1, visitor_id="early")
    assert (item.item_id, item.reason) == ("spoon", "bought on an earlier visit")


@pytest.fixture
def dress_recommender():
    recommender = Recommender(model="neighbours")
    recommender.upsert_items(
        CatalogEntry(f"D{n}-{size}", {"group_id": f"D{n}", "size": size})
        for n in range(1, 5)
        for size in "SML"
    )
    for n in range(6):
        recommender.observe(
            make_clicks(f"v{n}", ["D1-S", "D1-M", "D1-L", "D2-S", "D2-M"], START + n * MINUTE)
        )
    recommender.close_sessions()
    return recommender


@pytest.mark.parametrize("kind", ["next", "similar", "together", "bestsellers"])
def test_list_holds_one_item_per_group_and_none_of_the_source_group(dress_recommender, kind):
    groups = sorted(item_id[:2] for item_id in get_item_ids(dress_recommender.recommend(["D1-S"], kind=kind)))
    assert groups == ["D1", "D2", "D3", "D4"][kind in ("similar", "together") :]


def test_hidden_parent_hides_its_variants(dress_recommender):
    def recommend_groups():
        return sorted(item_id[:2] for item_id in get_item_ids(dress_recommender.recommend()))

    dress_recommender.upsert_items([CatalogEntry("D1", {"title": "Dress"}, available=False)])
    assert recommend_groups() == ["D2", "D3", "D4"] and not dress_recommender.item("D1-S").available
    dress_recommender.upsert_items([CatalogEntry("D1", available=True)])
    assert recommend_groups() == ["D1", "D2", "D3", "D4"]
    # A variant whose id is also the group's id is no parent.
    dress_recommender.upsert_items([CatalogEntry("D1", {"group_id": "D1"}, available=False)])
    assert recommend_groups() == ["D1", "D2", "D3", "D4"]


def test_removed_item_no_longer_counts_as_in_the_cart():
    recommender = train_recommender(k=30)
    recommender.observe(make_clicks("v", ["i8", "i15"], START + DAY, type="cart"))
    recommender.observe(make_clicks("v", ["i15"], START + DAY + MINUTE, type="cart_remove"))
    assert recommender.recommend(visitor_id="v", kind="together") == recommender.recommend(
        ["i8"], kind="together"
    )
    assert {item["item_id"] for item in ITEMS} - set(get_item_ids(recommender.recommend(visitor_id="v"))) == {
        "i8"
    }


def test_exclude_applies_to_candidates_only_if_the_request_or_placement_sets_it():
    recommender = train_recommender(exclude="seen", placements={"strict": {"rules": {"exclude": "seen"}}})
    recommender.observe(make_clicks("v", ["i3"], START + DAY))
    assert get_item_ids(recommender.recommend(visitor_id="v", candidates=["i3"])) == ["i3"]
    for options in ({"placement": "strict"}, {"rules": {"exclude": "current"}}):
        assert get_item_ids(recommender.recommend(visitor_id="v", candidates=["i3", "i4"], **options)) == [
            "i4"
        ]


def test_single_visitor_cannot_lower_coverage():
    recommender = train_recommender(k=50)
    for order in range(6):
        lines = [f"junk{order}-{n}" for n in range(100)]
        recommender.observe(make_clicks("mallory", lines, START + DAY + 60 * order * MINUTE, type="purchase"))
    recommender.close_sessions()
    assert "junk5-0" in recommender._runtime.worker.version.item_indices
    assert set(get_item_ids(recommender.recommend())) == set(get_item_ids(ITEMS))


def test_unknown_attribute_names_are_reported_with_the_existing_ones(caplog):
    recommender = train_recommender(
        rules={"without": {"recalled": True}},
        placements={"home": {"fields": ["picture"]}},
        catalog={"attributes": ["brand", "material"]},
    )
    warnings = recommender._runtime.worker.engine.get_warnings()
    assert [warning.split("'")[1] for warning in warnings] == ["material", "recalled", "picture"]
    assert all("brand, category, price" in warning for warning in warnings)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        for k in (3, 4):
            assert recommender.recommend(k=k, rules={"only": {"vegan": True}}) == []
    assert len(caplog.messages) == 1 and "'vegan'. The attributes are: brand, category, price" in caplog.text
    with pytest.raises(UserError, match=r"did you mean 'brand'.*brand, category, price"):
        recommender.recommend(fields=["brnad"])


def test_feed_that_drops_most_clicked_items_is_refused_without_a_catalog():
    recommender = Recommender(model="popular")
    observe_orders(recommender)
    recommender.recommend()
    engine = recommender._runtime.worker.engine
    with pytest.raises(UserError, match="lacks 5 of the 5 items on sale"):
        engine.compute_feed_changes([CatalogEntry("example-tent")])
    assert engine.compute_feed_changes([CatalogEntry("example-tent")], force=True)[1] == 5
    assert engine.compute_feed_changes(PRODUCTS)[1] == 0
