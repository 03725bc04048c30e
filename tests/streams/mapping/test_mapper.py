import json
from uuid import UUID

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.paths import format_path, parse_path
from nextclick_streams.mapping.placeholders import normalize_visitor_id
from nextclick_streams.mapping.presets import PRESETS
from nextclick_streams.mapping.settings import InputSettings

TIMESTAMP = 1_700_000_000_000
NATIVE = {"visitor_id": "v", "item_id": "a", "timestamp": TIMESTAMP}


def map_clicks(event, **options):
    """Map `event` as bytes and as a dict, and assert that the fast path for bytes returns the same clicks."""
    mapper = EventMapper(InputSettings(**options))
    actual = mapper.map_clicks(json.dumps(event).encode(), TIMESTAMP)
    assert actual == mapper.map_clicks(event, TIMESTAMP)
    return actual


def map_entries(event, key=None, **options):
    return EventMapper(InputSettings(**options)).map_entries(event and json.dumps(event).encode(), key)


@pytest.mark.parametrize(
    ("raw_id", "expected"),
    [
        *((text, text) for text in ("007", "7", "NA", "0", "a/b;c", " a ", "a+b")),
        (7, "7"),
        (7.0, "7"),
        (0, "0"),
        (2053013552326770905, "2053013552326770905"),
    ],
)
def test_ids_are_opaque(raw_id, expected):
    assert map_clicks(NATIVE | {"item_id": raw_id}) == [Click(expected, TIMESTAMP, "v")]
    assert map_entries({"item_id": raw_id}) == [CatalogEntry(expected, available=None)]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"{broken", "not JSON"),
        (b'{"item_id": "\xff"}', "not UTF-8"),
        (b"[]", "not an object"),
        (b"null", "not an object"),
        (None, "empty message"),
        pytest.param(b'{"a":' * 100_000, "too large", id="deep"),
        pytest.param(b" " * 2**21, "too large", id="long"),
        (b"\0\0\0\0\1abc", "no schema registry"),
        (NATIVE | {"visitor_id": None}, "no visitor_id or session_id"),
        (NATIVE | {"visitor_id": "undefined"}, "no visitor_id or session_id"),
        (NATIVE | {"item_id": ""}, "no item_id"),
        (NATIVE | {"item_id": True}, "bad item_id"),
        (NATIVE | {"item_id": 2.053013552326771e18}, "bad item_id"),
        (NATIVE | {"item_id": "2.05301E+18"}, "bad item_id"),
        (NATIVE | {"item_id": "x" * 1001}, "bad item_id"),
        (NATIVE | {"timestamp": None}, "no timestamp"),
        (NATIVE | {"timestamp": TIMESTAMP + 11 * 60_000}, "time in the future"),
        (NATIVE | {"type": "shoes"}, "unknown type"),
        (NATIVE | {"attributes": 3}, "bad attributes"),
    ],
)
def test_invalid_event_is_rejected_with_cause(raw, cause):
    for form in [raw, json.dumps(raw).encode()] if isinstance(raw, dict) else [raw]:
        with pytest.raises(Rejected) as caught:
            EventMapper(InputSettings()).map_clicks(form, TIMESTAMP)
        assert caught.value.cause == cause


def test_na_is_placeholder_for_event_id_but_not_visitor_id():
    assert map_clicks(NATIVE | {"visitor_id": "NA", "event_id": "NA"}) == [Click("a", TIMESTAMP, "NA")]


@pytest.mark.parametrize(
    "placeholder", ["undefined", "null", "NULL", "(not set)", "[object Object]", "NaN", "None"]
)
def test_placeholder_item_id_is_rejected(placeholder):
    for read, event in ((map_clicks, NATIVE), (map_entries, {})):
        with pytest.raises(Rejected, match="only the placeholder") as caught:
            read(event | {"item_id": placeholder})
        assert caught.value.cause == "no item_id"


@pytest.mark.parametrize("shared", ["anonymous", "Guest", -1, "None", "NaN", str(UUID(int=0))])
def test_placeholder_visitor_id_is_treated_as_missing(shared):
    event = NATIVE | {"visitor_id": shared, "user_id": shared}
    assert map_clicks(event | {"session_id": "s"}) == [Click("a", TIMESTAMP, None, "s")]
    assert map_clicks(event | {"user_id": "ann"}) == [Click("a", TIMESTAMP, "ann", user_id="ann")]
    assert normalize_visitor_id(str(shared)) is None
    with pytest.raises(Rejected, match="no visitor_id"):
        map_clicks(event)


def test_user_id_is_kept_unless_placeholder():
    assert map_clicks(NATIVE | {"user_id": "ann"}) == [Click("a", TIMESTAMP, "v", user_id="ann")]
    for placeholder in ("0", "0.0", "NA", "anon", "LOGGED_OUT"):
        assert map_clicks(NATIVE | {"user_id": placeholder}) == [Click("a", TIMESTAMP, "v")]
    assert map_clicks(NATIVE | {"visitor_id": 0}) == [Click("a", TIMESTAMP, "0")]


@pytest.mark.parametrize(
    ("fields", "revenues"),
    [
        ({"revenue": 7.5}, [7.5]),
        ({"price": 0.1, "quantity": 3}, [0.3]),
        ({"price": "19,99 €"}, [19.99]),
        ({"price": 5, "quantity": 2, "revenue": "9"}, [9]),
        ({}, [None]),
        ({"price": 5, "type": "cart"}, [None]),
        ({"revenue": 5, "type": "view"}, [None]),
        ({"price": 5, "quantity": 0}, []),
        ({"quantity": -1}, []),
    ],
)
def test_purchase_revenue_is_computed(fields, revenues):
    assert [click.revenue for click in map_clicks(NATIVE | {"type": "purchase"} | fields)] == revenues


def test_impression_requires_recommendation_id_but_not_item_id():
    event = {"visitor_id": "v", "timestamp": TIMESTAMP, "type": "impression"}
    assert map_clicks(event | {"recommendation_id": "r"}) == [
        Click("", TIMESTAMP, "v", type="impression", recommendation_id="r")
    ]
    assert map_clicks(event | {"item_id": "a"}) == []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda row: row,
        lambda row: {"schema": {"type": "struct"}, "payload": row},
        lambda row: {"before": None, "after": row, "op": "c"},
        lambda row: {"schema": {}, "payload": {"before": None, "after": row, "op": "r"}},
    ],
)
def test_click_and_key_are_extracted_from_every_envelope(wrap):
    assert map_clicks(wrap(NATIVE)) == [Click("a", TIMESTAMP, "v")]
    extract_key_and_time = EventMapper(InputSettings()).extract_key_and_time
    assert extract_key_and_time(json.dumps(wrap(NATIVE)).encode()) == ("v", TIMESTAMP)
    assert extract_key_and_time(
        json.dumps(wrap(NATIVE | {"visitor_id": "guest", "session_id": 7})).encode()
    ) == ("7", TIMESTAMP)
    assert extract_key_and_time(json.dumps(wrap(NATIVE | {"timestamp": "soon"})).encode()) is None


def test_row_updates_are_skipped_and_paths_can_address_envelope():
    assert (
        map_clicks({"before": NATIVE, "after": NATIVE, "op": "u"})
        == map_clicks({"before": NATIVE, "op": "d"})
        == []
    )
    paths = {field: f"payload.{field}" for field in NATIVE}
    assert map_clicks({"schema": {}, "payload": NATIVE}, **paths) == [Click("a", TIMESTAMP, "v")]


def test_null_values_apply_to_strings_and_numbers():
    event = NATIVE | {"session_id": -1, "brand": "n/a"}
    assert map_clicks(event, null_values=("-1", "n/a")) == [Click("a", TIMESTAMP, "v")]


def test_field_aliases_are_case_insensitive():
    event = {"UserID": 5, "productId": 9, "Event Time": TIMESTAMP, "Action": "Add To Cart", "Brand": "acme"}
    assert map_clicks(event) == [
        Click("9", TIMESTAMP, "5", type="cart", attributes={"brand": "acme"}, user_id="5")
    ]


def test_click_round_trips_through_json():
    click = Click("a", TIMESTAMP, "v", "s", "e", "purchase", {"Tags": ["x", 2], "price": 1.5}, "u", "r", 3.0)
    assert map_clicks(msgspec.to_builtins(click)) == [click]


def test_paths_support_selectors_fallbacks_and_filters():
    event = {
        "who": {"cookie": "", "login": "ann"},
        "params": [{"key": "page", "value": 1}, {"key": "sku", "value": {"text": "x1"}}],
        "times": [TIMESTAMP, 0],
        "site": '{"live": true}',
    }
    options = {
        "visitor_id": ("who.cookie", "who.login"),
        "item_id": "params[key=sku].value.text",
        "timestamp": "times[0]",
    }
    assert map_clicks(event, **options, where={"site.live": True}) == [Click("x1", TIMESTAMP, "ann")]
    assert map_clicks(event, **options, where={"site.live": (False, "maybe")}) == []
    assert map_clicks(event, **options, where={"absent": "x"}) == []


def test_array_elements_map_to_clicks_with_distinct_event_ids():
    event = {
        "visitor_id": "v",
        "timestamp": TIMESTAMP,
        "event_id": "e",
        "lines": [{"sku": "a"}, {"sku": "b"}],
    }
    actual = map_clicks(event, item_id="lines[].sku")
    assert [(click.item_id, click.event_id) for click in actual] == [("a", "e"), ("b", "e#1")]


def test_explicit_types_skip_other_events():
    types = {"seen": "view", "paid": "purchase"}
    assert map_clicks(NATIVE | {"type": "PAID"}, types=types)[0].type == "purchase"
    assert map_clicks(NATIVE | {"type": "view"}, types=types) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "segmnt"}, "segment"),
        ({"item_id": "a[].b[].c"}, "not a path"),
        ({"item_id": "a[k=v"}, "path"),
    ],
)
def test_invalid_settings_raise_on_construction(options, message):
    with pytest.raises(UserError, match=message):
        EventMapper(InputSettings(**options))


def test_nested_and_flat_entries_map_identically():
    expected = [CatalogEntry("007", {"category": "shoes", "tags": ["a", "b"]}, available=False)]
    nested = {"item_id": "007", "attributes": {"category": "shoes", "tags": ["a", "b"]}, "available": False}
    flat = {"SKU": "007", "Category": "shoes", "tags": "a | b", "brand": None, "availability": "out of stock"}
    assert map_entries(nested) == map_entries(flat, list_separator="|") == expected


KEYS = st.sampled_from(
    [
        *(*NATIVE, "session_id", "event_id", "type", "attributes", "available", "price", "op", "after"),
        *("before", "payload", "events", "items", "properties", "products", "product_id", "date", "time"),
        *(
            "schema",
            "fields",
            "scale",
            "value",
            "stock",
            "status",
            "partial",
            "user_id",
            "revenue",
            "quantity",
        ),
        *("order_id", "option1 name", "option1 value", "tags", "id"),
    ]
)
VALUES = st.recursive(
    st.sampled_from(
        [None, True, TIMESTAMP, "view", "d", "c", "", "null", "10:00", "B88=", "a|b", "[", "\ud800", 10**30]
    )
    | st.text(max_size=5)
    | st.integers()
    | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.dictionaries(KEYS, VALUES, max_size=4), st.sampled_from([None, None, *PRESETS]))
def test_arbitrary_event_is_rejected_or_serializable(changes, preset):
    mapper, event = EventMapper(InputSettings(format=preset)), NATIVE | changes
    for read, kind in (
        (lambda: mapper.map_clicks(event, TIMESTAMP), Click),
        (lambda: mapper.map_entries(event), CatalogEntry),
    ):
        try:
            actual = read()
        except Rejected as error:
            assert error.reason.isprintable()
        else:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(actual), type=list[kind]) == actual


@settings(max_examples=200)
@given(st.text("ab.[]=*1", max_size=12))
def test_path_is_rejected_or_round_trips(text):
    try:
        assert format_path(parse_path(text)) == text
    except UserError as error:
        assert "not a path" in str(error)
