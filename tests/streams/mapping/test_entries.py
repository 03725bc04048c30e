"""Catalogue messages: availability, lists, decimals and deletions."""

import json

import msgspec
import pytest

from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.amounts import detect_decimal_mark, parse_amount
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings


def map_entry(fields, **options):
    [result] = EventMapper(InputSettings(**options)).map_entries(json.dumps({"item_id": "a"} | fields))
    return result


def build_deletions(*item_ids):
    return [CatalogEntry(item_id, available=False, deleted=True) for item_id in item_ids]


@pytest.mark.parametrize(
    ("fields", "available"),
    [
        ({}, None),
        ({"in_stock": ""}, None),
        ({"in_stock": "Yes"}, True),
        ({"availability": "https://schema.org/OutOfStock"}, False),
        ({"stock": 12}, True),
        ({"stock": 0}, False),
        ({"Inventory Quantity": "-2.00"}, False),
        ({"stock_status": "outofstock"}, False),
        ({"stock": 0, "stock_status": "onbackorder"}, True),
        ({"stock": 0, "manage_stock": False}, True),
        ({"inventory_quantity": 0, "inventory_policy": "continue"}, True),
        ({"stock": 3, "status": "archived"}, False),
        ({"available": True, "is_hidden": "true"}, False),
        ({"published": -1}, False),
        ({"Publié": "-1", "En stock ?": "1"}, False),
        ({"published": True, "status": "Active"}, True),
    ],
)
def test_availability_columns_are_parsed_and_excluded_from_attributes(fields, available):
    assert map_entry(fields) == CatalogEntry("a", {}, available)
    assert map_entry({"attributes": fields}) == CatalogEntry("a", {}, available)


def test_unrecognized_availability_value_remains_attribute():
    fields = {"published": 1999, "status": "refurbished", "quantity": "500 g"}
    assert map_entry(fields) == CatalogEntry("a", fields, None)
    assert map_entry({"stock": 0}, catalog_available="") == CatalogEntry("a", {"stock": 0}, None)
    with pytest.raises(Rejected, match="true or false"):
        map_entry({"available": "soon"})


def test_stock_update_with_timestamp_is_partial():
    assert map_entry({"stock": 0, "updated_at": "today"}) == CatalogEntry(
        "a", {"updated_at": "today"}, False, partial=True
    )


@pytest.mark.parametrize(
    "original",
    [
        CatalogEntry("a", {"price": 5, "brand": None}, None, partial=True),
        CatalogEntry("a", {"tags": ["x", "y"]}, True),
        CatalogEntry("a", {}, False),
        CatalogEntry("a", {}, False, deleted=True),
    ],
)
def test_entry_round_trips_through_json(original):
    assert EventMapper(InputSettings()).map_entries(msgspec.json.encode(original)) == [original]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("genre", "Comedy|Horror", ["Comedy", "Horror"]),
        ("tags", "summer, linen\\, washed", ["summer", "linen, washed"]),
        ("colors", "black; white", ["black", "white"]),
        ("category", "[['Home', 'Tools']]", ["Home", "Tools"]),
        ("genres", '[{"id": 1, "name": "Drama"}]', ["Drama"]),
        ("category", "Food, Beverages & Tobacco", "Food, Beverages & Tobacco"),
        ("title", "Saw | Acme", "Saw | Acme"),
    ],
)
def test_only_multi_valued_attributes_are_split(name, text, values):
    assert map_entry({name: text}).attributes == {name: values}


def test_empty_list_separator_disables_splitting():
    assert map_entry({"tags": "a|b, c"}, list_separator="").attributes == {"tags": "a|b, c"}


def test_amount_is_parsed_with_column_decimal_mark():
    assert [detect_decimal_mark(text) for text in ("1.299", "12", "12,50", "$1,299.00")] == [
        None,
        None,
        ",",
        ".",
    ]
    assert [float(parse_amount(text, ",")) for text in ("1.299", "1.299,50 €", "9.50", "\uffe5\uff15")] == [
        1299,
        1299.5,
        9.5,
        5,
    ]


def build_change_event(op, before=None, after=None):
    return {"op": op, "before": before, "after": after}


def test_base64_decimal_is_decoded_with_schema_or_rejected():
    price = {"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    schema = {"fields": [{"field": "after", "fields": [price, {"field": "brand", "type": "string"}]}]}
    row = {"id": 1, "price": "B88=", "brand": "acme", "weight": {"scale": 1, "value": "GQ=="}}
    entries = EventMapper(InputSettings()).map_entries
    [decoded] = entries({"schema": schema, "payload": build_change_event("c", after=row)})
    assert decoded.attributes == {"price": 19.99, "brand": "acme", "weight": 2.5}
    for schemaless_event in (
        build_change_event("c", after=row),
        build_change_event("c", after=row | {"price": "AYag"}),
        row,
    ):
        with pytest.raises(Rejected, match=r"decimal\.handling\.mode"):
            entries(schemaless_event)


KEYS = [
    b"7",
    b'"7"',
    b'{"id": 7}',
    b'{"schema": {"type": "int32"}, "payload": 7}',
    b'{"schema": {}, "payload": {"id": "7"}}',
    b"Struct{id=7}",
    (7).to_bytes(4),
    (7).to_bytes(8),
]


@pytest.mark.parametrize("key", KEYS)
def test_tombstone_deletes_item_mapped_to_key(key):
    assert EventMapper(InputSettings()).map_entries(None, key) == build_deletions("7")
    mapper = EventMapper(InputSettings())
    mapper.map_entries({"id": 7, "product_id": "saw"}, key)
    assert mapper.map_entries(None, key) == build_deletions("saw")


@pytest.mark.parametrize("key", [None, b'{"id": 7}'])
@pytest.mark.parametrize("before", [{"id": 7}, {"id": 7, "product_id": 0}, {"id": 7, "product_id": None}])
def test_deletion_with_only_primary_key_resolves_item_id(key, before):
    entries = EventMapper(InputSettings()).map_entries
    entries(build_change_event("c", after={"id": 7, "product_id": 30}), key)
    assert entries(build_change_event("d", before), key) == build_deletions("30")
    with pytest.raises(Rejected, match="no earlier row had it"):
        entries(build_change_event("d", before | {"id": 30}), key and b'{"id": 30}')


def test_product_is_deleted_with_last_row_and_late_tombstone_is_ignored():
    entries = EventMapper(InputSettings(catalog_item_id="sku")).map_entries
    for row_id in (1, 2):
        entries(build_change_event("c", after={"id": row_id, "sku": "saw"}), b"%d" % row_id)
    assert entries(build_change_event("d", {"id": 1}), b"1") == []
    assert entries(build_change_event("d", {"id": 2}), b"2") == build_deletions("saw")
    entries(build_change_event("c", after={"id": 3, "sku": "saw"}), b"3")
    assert entries(None, b"2") == []
    assert entries(build_change_event("u", after={"id": 3, "sku": "axe"}), b"3")[:1] == build_deletions("saw")


def test_deletion_resolves_primary_key_equal_to_item_id():
    entries = EventMapper(InputSettings()).map_entries
    for row_id, item_id in ((1, 1), (2, 5)):
        entries(build_change_event("c", after={"id": row_id, "product_id": item_id}), b'{"id": %d}' % row_id)
    assert entries(build_change_event("d", {"id": 1}), b'{"id": 1}') == build_deletions("1")


def test_key_mapping_can_be_saved_and_restored():
    first, second = EventMapper(InputSettings()), EventMapper(InputSettings())
    first.map_entries({"item_id": "saw"}, b"7")
    first.map_entries({"item_id": "8"}, b"8")
    assert (first.get_item_id_for_key(b"7"), first.get_item_id_for_key(b"8")) == ("saw", None)
    second.restore_key(b"7", "saw")
    assert (second.map_entries(None, b"7"), second.get_item_id_for_key(b"7")) == (build_deletions("saw"), "")


@pytest.mark.parametrize("key", [None, b"\xff\xfe\x01", b'{"shop": 1}', b"null"])
def test_tombstone_with_unresolvable_key_is_rejected(key):
    with pytest.raises(Rejected, match="key the messages by the item's id"):
        EventMapper(InputSettings()).map_entries(None, key)
