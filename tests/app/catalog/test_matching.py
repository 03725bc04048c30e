import random

import pytest

from nextclick import CatalogEntry, Rules
from nextclick.catalog.catalog import Catalog
from nextclick.catalog.matching import match_rules
from tests.app.catalog.factories import build_catalog


def find_matching_ids(catalog, **rules):
    mask = catalog.available_mask & match_rules(catalog, Rules(**rules))
    return [item_id for item_id in catalog.get_item_ids() if mask[catalog.table.get_row(item_id)]]


@pytest.mark.parametrize("seed", range(3))
def test_masks_match_entries_under_random_updates(seed, monkeypatch):
    monkeypatch.setattr("nextclick.catalog.column._MIN_UNUSED_VALUES", 2)
    rng, catalog, entries = random.Random(seed), Catalog(), {}
    for _ in range(200):
        attributes = {"tags": rng.sample("abcd", rng.randrange(4)), "price": rng.randrange(1000)}
        entry = CatalogEntry(str(rng.randrange(12)), attributes, rng.random() < 0.8, rng.random() < 0.1)
        entries[entry.item_id] = entry
        catalog.upsert_entries([entry])
        required, excluded = rng.sample("abcd", 2)
        found = find_matching_ids(
            catalog, only={"tags": required}, without_containing={"tags": excluded}, at_most={"price": 700}
        )
        assert set(found) == {
            item_id
            for item_id, stored in entries.items()
            if stored.available and not stored.deleted and stored.attributes["price"] <= 700
            if required in stored.attributes["tags"] and excluded not in stored.attributes["tags"]
        }


@pytest.mark.parametrize(
    ("category", "expected"),
    [
        ("Shoes", "0126"),
        ("Shoes > Boots", "126"),
        ("Shoes/Boots", "126"),
        ("Boots", ""),
        ("Shoe", ""),
        ("audio", "4"),
        ("Audio/Video", "5"),
    ],
)
def test_category_matches_its_subcategories(category, expected):
    paths = [
        "Shoes",
        "Shoes > Boots",
        "Shoes/Boots/Winter",
        "Shoes care",
        "audio.headphone",
        "Audio/Video > Cables",
        ["Sale", "Shoes>Boots"],
    ]
    catalog = build_catalog(len(paths), lambda n: {"category": paths[n], "note": paths[n]})
    assert find_matching_ids(catalog, only={"category": category}) == list(expected)
    assert set(find_matching_ids(catalog, without={"category": category})) == set("0123456") - set(expected)
    assert find_matching_ids(catalog, only={"note": "Shoes"}) == ["0"]


def test_substring_rules_ignore_letter_case_and_follow_updates():
    titles = ["CHRISTMAS tree", "Paper chain, christmassy", "Große Tasse", None]
    catalog = build_catalog(4, lambda n: {"title": titles[n]})
    assert find_matching_ids(catalog, only_containing={"title": ["Christmas", "GROSSE"]}) == ["0", "1", "2"]
    catalog.upsert_entries(
        [CatalogEntry("0", {"title": "Oak"}), CatalogEntry("4", {"title": "A Christmas mug"})]
    )
    assert find_matching_ids(catalog, without_containing={"title": "christmas"}) == ["0", "2", "3"]
