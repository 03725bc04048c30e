from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.values import compute_bucket
from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.amounts import parse_amount
from tests.app.catalog.factories import build_catalog, get_mined_values

COLOURS = ("Red", "Blue", "Grey", "Green")


def test_near_unique_attributes_are_excluded_with_note():
    catalog = build_catalog(800, lambda n: {"headline": f"h{n}", "shop": f"s{n // 8}", "title": f"t{n // 3}"})
    assert catalog.attributes == ["shop"]
    assert [note.split(":")[0] for note in catalog.notes] == [
        "'headline' is not mined",
        "'title' is not mined",
    ]
    assert catalog.get_values("5", "headline") == ("h5",)


def test_unique_brand_is_mined():
    assert build_catalog(100, lambda n: {"brand_name": f"b{n}"}).attributes == ["brand_name"]


@pytest.mark.parametrize("name", ["categoryId", "category_id", "department"])
@pytest.mark.parametrize("kind", [int, str])
def test_numeric_ids_are_not_amounts(name, kind):
    catalog = build_catalog(80, lambda n: {name: kind(2053013552326770905 + n // 8)})
    assert get_mined_values(catalog, name)["8"] == "2053013552326770906"


def test_numeric_detection_uses_name_fractions_and_settings():
    def make_attributes(n):
        return {"sale_price": 20 + n, "preis": 20.5 + n, "watts": 20 + n, "size": 9.5 + n % 2}

    catalog = build_catalog(100, make_attributes)
    assert {name: get_mined_values(catalog, name)["0"] for name in catalog.attributes} == {
        "preis": "20 to 30",
        "sale_price": "20 to 30",
        "size": "9.5",
    }
    chosen = build_catalog(10, make_attributes, numeric=("Watts",), categorical=("preis",))
    assert (get_mined_values(chosen, "watts")["0"], get_mined_values(chosen, "preis")["0"]) == (
        "20 to 30",
        "20.5",
    )


def test_buckets_are_stable_and_raw_amount_is_preserved():
    catalog = build_catalog(1, lambda n: {"price": 19.99})
    before = get_mined_values(catalog, "price")["0"]
    catalog.upsert_entries(CatalogEntry(f"dear{n}", {"price": 10_000 + n}) for n in range(100))
    catalog.upsert_entries([CatalogEntry("odd", {"price": "on request"})])
    assert before == get_mined_values(catalog, "price")["0"] == "15 to 20"
    assert "odd" not in get_mined_values(catalog, "price")
    assert catalog.get_values("0", "price") == ("19.99",)


@settings(max_examples=200)
@given(st.text("0123456789.,- $eE+", max_size=12) | st.floats().map(str))
def test_bucket_contains_amount(text):
    amount, label = parse_amount(text), compute_bucket(text)
    assert (amount is None) == (label is None)
    if label:
        edges = [Decimal(edge) for edge in label.split(" to ")]
        assert edges[0] <= amount <= edges[-1]


def test_rounded_ids_are_dropped_with_note():
    catalog = build_catalog(3, lambda n: {"category_id": "2.05301E+18"})
    assert catalog.attributes == []
    assert "spreadsheet" in catalog.notes[0]


@pytest.mark.parametrize(("other", "label"), [("12,50", "1000 to 1500"), ("12.50", "1 to 1.5")])
def test_price_column_uses_single_decimal_mark(other, label):
    catalog = build_catalog(1, lambda n: {"price": "1.299"})
    assert get_mined_values(catalog, "price")["0"] == "1 to 1.5"
    catalog.upsert_entries([CatalogEntry("other", {"price": other})])
    assert get_mined_values(catalog, "price") == {"0": label, "other": "10 to 15"}


def test_multi_values_are_normalized_and_deduplicated():
    catalog = build_catalog(
        2, lambda n: {"genres": ["Drama", 7.0, "Drama"][: 3 - 2 * n], "brand": "Mu\u0308ller"}
    )
    assert catalog.attributes == ["genres"]
    assert get_mined_values(catalog, "Genres") == {"0": ("7", "Drama"), "1": "Drama"}
    assert catalog.get_values("1", "brand") == ("Müller",)


def test_constants_dates_urls_and_free_text_are_not_mined():
    def make_attributes(n):
        return {
            "tax_status": "taxable",
            "flags": ["a", "b"],
            "added": f"2024-01-{n % 9 + 1:02}",
            "photo": f"https://shop.example/{n % 9}",
            "blurb": f"A soft everyday piece in cut {n % 9} with a ribbed hem",
            "product_type_name": f"Home and living > Kitchen and dining > Pots and pans of kind {n % 9}",
        }

    catalog = build_catalog(90, make_attributes)
    assert catalog.attributes == ["product_type_name"]
    assert len(catalog.notes) == 5


def test_selection_prefers_informative_attributes():
    def make_attributes(n):
        flags = {f"a{number}": n % (number + 2) == 0 for number in range(10)}
        return flags | {
            "zone": f"z{n % 20}",
            "yarn": f"y{n % 13}",
            "batch": f"b{n // 2}",
            "rare": n < 9 and n,
        }

    catalog = build_catalog(400, make_attributes)
    assert catalog.attributes[:2] == ["zone", "yarn"]
    assert len(catalog.attributes) == 8 and "rare" not in catalog.attributes
    assert build_catalog(400, make_attributes, attributes=("Rare",)).attributes == ["rare"]
    assert build_catalog(2, make_attributes, attributes=()).attributes == []
    note = build_catalog(2, make_attributes, attributes=("brnd",)).notes[0]
    assert "No item has 'brnd'" in note and "yarn, zone" in note


def test_selection_is_stable_across_small_changes_and_restart():
    catalog = build_catalog(400, lambda n: {f"a{number}": f"v{n % (9 + number)}" for number in range(9)})
    chosen = list(catalog.attributes)
    assert "a0" not in chosen
    catalog.upsert_entries(CatalogEntry(str(n), {"a0": f"v{n % 20}"}, partial=True) for n in range(400))
    restored = Catalog()
    restored.load_bytes(catalog.to_bytes())
    assert catalog.attributes == restored.attributes == chosen


@pytest.mark.parametrize(("code", "name"), [("colour_code", "colour_name"), ("farbnr", "farbe")])
def test_code_and_label_columns_are_merged(code, name):
    def make_attributes(n):
        return {code: n % 4, name: COLOURS[n % 4], "floor": n % 3}

    assert set(build_catalog(60, make_attributes).attributes) == {name, "floor"}
    catalog = build_catalog(60, make_attributes, attributes=(code,))
    assert (catalog.get_display_name(code, "1"), catalog.get_display_name("floor", "1")) == ("Blue", "1")
    catalog.upsert_entries(CatalogEntry(str(n), {name: "Navy"}, partial=True) for n in range(1, 60, 4))
    assert catalog.get_display_name(code, "1") == "Navy"


def test_correlated_category_and_brand_are_not_merged():
    catalog = build_catalog(60, lambda n: {"category": n % 4, "brand": COLOURS[n % 4]})
    assert catalog.attributes == ["category", "brand"]


def test_roles_are_detected_from_column_names():
    names = ["sale_price", "regular_price", "attribute_1_name", "name", "brands", "categories", "images"]
    catalog = build_catalog(2, lambda n: {name: f"{name} {n}" for name in names})
    roles = [
        catalog.find_attribute_by_role(role) for role in ("price", "title", "brand", "category", "image")
    ]
    assert roles == ["regular_price", "name", "brands", "categories", "images"]
    assert (catalog.get_title("1"), catalog.get_title("nobody")) == ("name 1", None)


def test_standard_attributes_are_mined_once_and_internal_data_never():
    def make_attributes(n):
        own = {"vendor": f"v{n % 4}", "type": f"t{n % 3}", "variant_price": f"{10 + n}.00"}
        standard = {
            "brand": own["vendor"],
            "category": own["type"],
            "price": 10.0 + n,
            "group_id": f"g{n // 2}",
        }
        return (
            own | standard | {"cost_per_item": 4.5 + n, "image_position": n % 2, "compare_at_price": 50.5 + n}
        )

    catalog = build_catalog(12, make_attributes)
    assert sorted(catalog.attributes) == catalog.content_attributes == ["type", "variant_price", "vendor"]
    assert catalog.find_attribute_by_role("price") == "price"
    assert build_catalog(12, make_attributes, attributes=("brand",)).attributes == ["brand"]


def test_standard_price_is_mined_instead_of_regular_and_sale_price():
    catalog = build_catalog(9, lambda n: {"regular_price": 20 + n, "sale_price": 9 + n, "price": 9.0 + n})
    assert catalog.attributes == ["price"]
