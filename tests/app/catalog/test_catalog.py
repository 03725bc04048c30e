import math
import mmap
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick.catalog.attributes import MAX_CLICK_ATTRIBUTES
from nextclick.catalog.catalog import Catalog
from nextclick.settings.catalog import CatalogSettings
from nextclick_streams.errors import UserError
from nextclick_streams.events import COMPLETE_MARKER_ID, CatalogEntry, Click
from tests.app.catalog.factories import build_catalog, get_mined_values


def make_clicks(item_id, time=0, **attributes):
    return [Click(item_id, time, "v", attributes=attributes)]


def snapshot_catalog(catalog):
    entries = {item: catalog.get_entry(item) for item in catalog.get_item_ids()}
    return (
        entries,
        set(catalog.unavailable),
        {name: get_mined_values(catalog, name) for name in catalog.attributes},
    )


def test_click_attributes_extend_but_never_override_entry():
    catalog = Catalog()
    catalog.upsert_entries(
        [CatalogEntry("a", {"category": "real"}, available=False), CatalogEntry("gone", deleted=True)]
    )
    catalog.update_from_clicks(
        make_clicks("a", category="claimed", brand="x")
        + make_clicks("a", brand="y")
        + make_clicks("gone", brand="x")
    )
    assert catalog.get_entry("a") == CatalogEntry("a", {"category": "real", "brand": "y"}, available=False)
    assert (catalog.get_entry("gone"), catalog.unavailable) == (None, {"a", "gone"})


def test_revision_increments_only_on_change():
    catalog = build_catalog(3, lambda n: {"brand": "xxz"[n]})
    catalog.update_from_clicks(make_clicks("new", brand="x"))
    revision = catalog.revision
    catalog.update_from_clicks(make_clicks("new", time=5, brand="x"))
    catalog.upsert_entries([CatalogEntry("0", {"brand": "x"})])
    assert catalog.revision == revision
    catalog.upsert_entries([CatalogEntry("1", {"brand": "y"}), CatalogEntry("2", deleted=True)])
    assert catalog.get_changed_items(revision) == {"1", "2"}
    catalog.upsert_entries([CatalogEntry("1", {"category": "c"})])
    assert catalog.get_changed_items(revision) is None


def test_sizes_are_bounded_under_item_churn():
    catalog, sizes = build_catalog(1, lambda n: {"brand": "listed"}, max_deleted_items=30), []
    for window in range(10):
        for n in range(20):
            catalog.update_from_clicks(
                make_clicks(f"{window}-{n}", window * 100 + n, brand=f"b{window}-{n}", price=n)
            )
            catalog.upsert_entries([CatalogEntry(f"sold {window}-{n}", deleted=True)])
        catalog.expire_items(window * 100, keep={"0-0"})
        sizes.append((catalog.get_sizes(), len(catalog.unavailable), len(get_mined_values(catalog, "price"))))
    assert sizes[1] == sizes[-1]
    assert catalog.get_entry("0") and catalog.get_entry("0-0") and "sold 9-0" in catalog.unavailable


def test_click_only_items_and_attributes_are_limited():
    catalog = Catalog(CatalogSettings(max_described_items=300))
    for n in range(400):
        catalog.update_from_clicks(make_clicks(str(n), **{f"name{n}": "x" * 5000}))
    assert (len(catalog.get_item_ids()), len(catalog.all_attributes)) == (300, MAX_CLICK_ATTRIBUTES)
    assert len(catalog.get_values("0", "name0")[0]) == 1000
    assert "dropped" in catalog.notes[-1]


ATTRIBUTES = st.dictionaries(
    st.sampled_from(["brand", "price", "other"]),
    st.sampled_from([None, "", "a", "2.5", 1, True, 30.5, [], ["a", 2]]),
)


@settings(max_examples=25)
@given(st.lists(ATTRIBUTES, max_size=8), st.randoms())
def test_state_is_independent_of_entry_order_and_restart(attributes, rng):
    entries = [CatalogEntry(str(n), each, available=n % 3 > 0) for n, each in enumerate(attributes)]
    direct, shuffled, restored = Catalog(), Catalog(), Catalog()
    direct.upsert_entries(entries)
    for entry in rng.sample(entries, len(entries)):
        if entry.attributes:
            shuffled.upsert_entries([CatalogEntry(entry.item_id, {"price": 1, "other": 1})])
        shuffled.upsert_entries([entry])
        get_mined_values(shuffled, "other")
    restored.load_bytes(shuffled.to_bytes())
    assert snapshot_catalog(direct) == snapshot_catalog(shuffled) == snapshot_catalog(restored)


def test_load_rejects_newer_or_corrupt_data_without_changes():
    catalog = build_catalog(1, lambda n: {"brand": "x"})
    for data, message in ((b'{"version": 4}', "newer"), (catalog.to_bytes()[:-5], "damaged")):
        with pytest.raises(UserError, match=message):
            catalog.load_bytes(data)
    assert catalog.get_values("0", "brand") == ("x",)


def test_full_entry_replaces_and_partial_entry_merges_attributes():
    catalog = build_catalog(1, lambda n: {"category": "a", "brand": "b", "price": 5})
    catalog.upsert_entries([CatalogEntry("0", {"price": 6, "brand": None}, partial=True)])
    assert catalog.get_entry("0").attributes == {"category": "a", "price": 6}
    catalog.upsert_entries([CatalogEntry("0", {"category": "c"}), CatalogEntry("0", available=False)])
    assert catalog.get_entry("0") == CatalogEntry("0", {"category": "c"}, available=False)


@pytest.mark.parametrize("partial", [False, True])
def test_availability_persists_until_explicitly_set(partial):
    catalog = build_catalog(1, lambda n: {"price": 5})
    catalog.upsert_entries(
        [CatalogEntry("0", available=False), CatalogEntry("0", {"price": 4}, None, partial=partial)]
    )
    assert catalog.get_entry("0") == CatalogEntry("0", {"price": 4}, available=False)
    catalog.upsert_entries([CatalogEntry("0", available=True)])
    assert catalog.unavailable == set()


def test_partial_price_update_does_not_make_item_available():
    catalog = Catalog()
    catalog.replace_entries([CatalogEntry("a"), CatalogEntry("gone", deleted=True)])
    catalog.upsert_entries(
        CatalogEntry(item, {"price": 4}, None, partial=True) for item in ("gone", "never listed")
    )
    assert catalog.get_entry("gone") is None
    assert catalog.get_entry("never listed") == CatalogEntry("never listed", {"price": 4}, available=False)
    catalog.upsert_entries([CatalogEntry("gone", {"price": 4}, None)])
    assert catalog.get_entry("gone").available


def test_tombstones_do_not_expire():
    catalog = Catalog()
    catalog.update_from_clicks(make_clicks("clicked", 0, brand="x"))
    catalog.upsert_entries([CatalogEntry("clicked", deleted=True), CatalogEntry("quiet", deleted=True)])
    catalog.expire_items(2**50)
    catalog.update_from_clicks(make_clicks("other", 2**51))
    catalog.expire_items(2**52)
    assert catalog.unavailable == {"clicked", "quiet"}


def test_feed_deletes_omitted_items_in_any_entry_order():
    catalog = build_catalog(5, lambda n: {"brand": f"b{n}"})
    changes = catalog.compute_feed_changes(CatalogEntry(item, {"brand": "new"}) for item in "0129")
    assert not catalog.complete and catalog.get_entry("4")
    backwards = build_catalog(5, lambda n: {"brand": f"b{n}"})
    catalog.upsert_entries(changes)
    backwards.upsert_entries(reversed(changes))
    assert snapshot_catalog(catalog) == snapshot_catalog(backwards)
    assert (catalog.complete, catalog.unavailable, set(catalog.get_item_ids())) == (
        True,
        {"3", "4"},
        set("0129"),
    )


@pytest.mark.parametrize("ids", ["", "01", "abcdefgh"])
def test_feed_dropping_most_items_requires_force(ids):
    catalog = Catalog()
    catalog.replace_entries(map(CatalogEntry, "01234"))
    before = catalog.to_bytes()
    with pytest.raises(UserError, match="force"):
        catalog.replace_entries(map(CatalogEntry, ids))
    assert catalog.to_bytes() == before
    catalog.replace_entries(map(CatalogEntry, ids), force=True)
    assert set(catalog.get_item_ids()) == set(ids)


def test_feed_product_is_available_if_any_variant_is():
    catalog = Catalog()
    catalog.replace_entries(
        [CatalogEntry("a", {"sku": "a-s"}, True), CatalogEntry("a", {"sku": "a-m"}, False)]
    )
    assert catalog.get_entry("a") == CatalogEntry("a", {"sku": ["a-s", "a-m"]}, True)


def test_first_feed_may_omit_earlier_entries():
    catalog = build_catalog(2, lambda n: {"brand": "x"})
    catalog.replace_entries(map(CatalogEntry, "abc"))
    assert set(catalog.get_item_ids()) == set("abc")


CHANGES = st.builds(
    CatalogEntry,
    st.sampled_from(["a", "b", COMPLETE_MARKER_ID]),
    ATTRIBUTES,
    st.sampled_from([None, True, False]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, [], ["x"], ["x", "y", "b"]]),
)


@given(st.lists(CHANGES, max_size=8), st.lists(CHANGES, max_size=3))
def test_restored_catalog_applies_updates_like_original(earlier, later):
    catalog, restored = Catalog(), Catalog()
    catalog.upsert_entries(earlier)
    restored.load_bytes(catalog.to_bytes())
    for each in (catalog, restored):
        each.upsert_entries(later)
    assert (snapshot_catalog(catalog), catalog.complete) == (snapshot_catalog(restored), restored.complete)
    assert catalog.entry_count == restored.entry_count == sum(map(catalog.has_entry, "ab"))


@given(st.lists(CHANGES, max_size=8))
def test_compacted_entries_rebuild_catalog(changes):
    catalog, rebuilt = Catalog(), Catalog()
    catalog.upsert_entries(changes)
    rebuilt.upsert_entries(catalog.get_compacted_entries())
    assert (snapshot_catalog(catalog), catalog.complete) == (snapshot_catalog(rebuilt), rebuilt.complete)


SCALARS = ["", "a", "e\u0301", "é", "2.05E+18", "12,50", "1.299", "1", 1, 1.0, 30.5, math.nan]
CELLS = [SCALARS[:8], SCALARS[8:], SCALARS, [True, False, None], [1, True, [], ["a", 2]]]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(CELLS), min_size=3, max_size=3),
    st.lists(CHANGES, max_size=3),
    st.integers(0, 99),
)
def test_batch_write_matches_sequential_writes(cells, changes, seed):
    rng, names = random.Random(seed), ["brand", "price", "other"]

    def make_entry(item_id):
        given = rng.sample(list(zip(names, cells, strict=True)), rng.randrange(4))
        attributes = {name: rng.choice(values) for name, values in given}
        return CatalogEntry(item_id, attributes, rng.choice([None, True, False]))

    # The second feed updates existing items, and the third repeats ids.
    feeds = [range(6), [*range(4, 10), "a", "b"], [10, 11, 10, 0, 0]]
    feeds = [changes + [make_entry(str(item_id)) for item_id in feed] for feed in feeds]

    batched, sequential = Catalog(), Catalog()
    for feed in feeds:
        batched.upsert_entries(feed)
        for entry in feed:
            sequential.upsert_entries([entry])
        assert snapshot_catalog(batched)[:2] == snapshot_catalog(sequential)[:2]
        assert batched.get_sizes() == sequential.get_sizes()
        for name in names:
            assert get_mined_values(batched, name) == get_mined_values(sequential, name)


def test_feed_changes_omit_unchanged_entries():
    feed = [
        CatalogEntry(str(n), {"brand": "x", "tags": ["a", n]}, True, aliases=[f"sku{n}"]) for n in range(7)
    ]
    catalog = Catalog()
    catalog.replace_entries(feed)
    feed[0].attributes["colour"], feed[1].attributes["brand"], feed[2].available, feed[3].aliases = (
        "red",
        "y",
        False,
        [],
    )
    del feed[4].attributes["tags"]
    changes = catalog.compute_feed_changes(feed[:6])
    assert changes == [*feed[:5], CatalogEntry("6", deleted=True), CatalogEntry(COMPLETE_MARKER_ID)]


def test_storage_is_reclaimed_under_value_and_item_churn():
    catalog, sizes = Catalog(CatalogSettings(max_deleted_items=100)), []
    for step in range(40):
        catalog.upsert_entries(
            CatalogEntry(
                f"{step}-{n}", {"price": step + n / 1000, "tags": [step, n]}, aliases=[f"sku{step}-{n}"]
            )
            for n in range(200)
        )
        catalog.upsert_entries(CatalogEntry(f"{step - 1}-{n}", deleted=True) for n in range(200))
        sizes.append(len(catalog.to_bytes()))
        assert catalog.get_entry(f"sku{step}-7") == CatalogEntry(
            f"{step}-7", {"price": step + 0.007, "tags": [step, 7]}, True, aliases=[f"sku{step}-7"]
        )
        assert catalog.find_column("price").is_numeric and catalog.find_column("price").distinct_count == 200
    assert max(sizes[20:]) < 1.2 * max(sizes[:20])


def test_mapped_file_is_loaded_without_being_modified(tmp_path):
    original = build_catalog(100, lambda n: {"brand": f"b{n % 3}"} | ({"rare": True} if n == 50 else {}))
    (path := tmp_path / "catalog").write_bytes(data := original.to_bytes())
    catalog = Catalog()
    with path.open("rb") as file:
        catalog.load_bytes(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    assert snapshot_catalog(catalog) == snapshot_catalog(original)
    for each in (catalog, original):
        each.upsert_entries(
            [CatalogEntry("1", {"brand": "new"}), CatalogEntry("added", {"rare": 1}, aliases=["a"])]
        )
    assert snapshot_catalog(catalog) == snapshot_catalog(original) and path.read_bytes() == data


def test_flipped_bit_is_detected():
    data = bytearray(build_catalog(20, lambda n: {"brand": f"b{n}"}).to_bytes())
    for position in range(0, len(data), 97):
        with pytest.raises(UserError, match="damaged"):
            Catalog().load_bytes(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])


def test_click_attributes_never_crowd_out_entry_attributes():
    catalog = build_catalog(40, lambda n: {"fabric": f"f{n % 2}"})
    for n in range(40):
        catalog.update_from_clicks(make_clicks(str(n), **{f"name{name}": f"v{n % 7}" for name in range(200)}))
    patch = [CatalogEntry("0", {"adult": True}, partial=True)]
    catalog.validate_entries(patch)
    catalog.upsert_entries(patch)
    assert catalog.get_values("0", "adult") == ("true",) and "fabric" in catalog.attributes


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (CatalogEntry("0", {"extra": 1}, partial=True), "'extra'.*at most 200 attribute names"),
        (CatalogEntry("0", {"name0": list(range(10_001))}), "10,001 values of 'name0'"),
        (CatalogEntry("sku", available=False), "'sku' is an alias of the item '0'"),
    ],
)
def test_entry_that_cannot_be_stored_is_refused(entry, message):
    catalog = Catalog()
    catalog.upsert_entries([CatalogEntry("0", {f"name{n}": n for n in range(200)}, aliases=["sku"])])
    with pytest.raises(UserError, match=message):
        catalog.validate_entries([entry])


def test_feed_may_replace_all_attribute_names():
    catalog = Catalog()
    for prefix in "ab":
        catalog.replace_entries([CatalogEntry("0", {f"{prefix}{n}": n for n in range(200)})])
    assert set(catalog.all_attributes) == {f"b{n}" for n in range(200)}
    with pytest.raises(UserError, match="at most 200"):
        catalog.replace_entries([CatalogEntry("0", {f"c{n}": n for n in range(201)})])


def test_alias_resolves_only_if_one_product_claims_it_and_it_has_no_entry():
    catalog = Catalog()
    catalog.update_from_clicks(make_clicks("a1", brand="x"))
    catalog.upsert_entries(
        [CatalogEntry("a", aliases=["a1", "shared", "b"]), CatalogEntry("b", aliases=["shared"])]
    )
    assert catalog.resolve_ids(["a1", "shared", "b", "other", ""]) == ["a", "shared", "b", "other", ""]
    catalog.upsert_entries([CatalogEntry("a", {"price": 1}), CatalogEntry("b", deleted=True)])
    assert catalog.resolve_ids(["a1", "shared", "b"]) == ["a", "a", "a"]
    clicks = make_clicks("a1") + make_clicks("other")
    assert [click.item_id for click in (*catalog.resolve_clicks(clicks), clicks[0])] == ["a", "other", "a1"]


def test_format_2_catalog_loads():
    catalog = Catalog()
    catalog.load_bytes((Path(__file__).parents[2] / "released" / "catalog-0.2.0.json").read_bytes())
    assert catalog.get_compacted_entries() == [
        CatalogEntry("a", {"tags": ["x", "y"], "price": 9.5}, True),
        CatalogEntry("b", {"price": "3,50", "tags": ["y"]}, False),
        CatalogEntry("patched", {"price": 4}, partial=True),
        CatalogEntry("gone", deleted=True),
        CatalogEntry(COMPLETE_MARKER_ID),
    ]
    assert catalog.get_values("a", "brand") == ("said",) and catalog.attributes == ["brand", "price", "tags"]
    catalog.expire_items(6)
    assert catalog.get_values("clicked", "brand") == ("other",)
    catalog.expire_items(7)
    assert catalog.get_entry("clicked") is None


def test_format_1_catalog_loads():
    catalog = Catalog()
    catalog.load_bytes((Path(__file__).parents[2] / "released" / "catalog.json").read_bytes())
    assert catalog.get_entry("a") == CatalogEntry(
        "a", {"tags": ["x", "y"], "price": 9.5, "brand": "said"}, True
    )
    assert catalog.get_entry("b") == CatalogEntry("b", {"price": 3}, False)
    assert (catalog.unavailable, catalog.complete) == ({"b", "gone"}, False)
    assert catalog.get_values("clicked", "brand") == ("other",) and not catalog.has_entry("clicked")
