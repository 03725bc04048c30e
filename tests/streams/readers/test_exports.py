"""Tests e-commerce export formats on synthetic rows, with default settings."""

import json

import polars as pl
import pytest

from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import (
    detect_content_type,
    files,
    read_clicks,
    read_clicks_from_frame,
    read_inputs,
    read_items,
    source,
)


@pytest.fixture
def write_export(tmp_path):
    def write_lines(*lines):
        (tmp_path / "export").write_text("\n".join(lines) + "\n", "utf-8")
        return tmp_path / "export"

    return write_lines


def read_item_export(path, **options):
    assert detect_content_type(path) == "items"
    return {entry.item_id: entry for entry in read_items(path, InputSettings(**options))}


def read_click_export(path):
    assert detect_content_type(path) == "clicks"
    read = read_clicks([path])
    return [click for chunk in read.iter_chunks() for click in chunk], read.report


def get_available_ids(entries):
    return [item_id for item_id, entry in entries.items() if entry.available]


SHOPIFY_HEADERS = [
    "Handle,Title,Vendor,Tags,Published,Status,Option1 Name,Option1 Value,Variant SKU,Variant Price,"
    "Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,Image Src",
    "URL handle,Title,Vendor,Tags,Published on online store,Status,Option1 name,Option1 value,SKU,Price,"
    "Inventory tracker,Inventory quantity,Continue selling when out of stock,Product image URL",
]
SHOPIFY = [
    'tee,Tee,Acme,"summer, linen",TRUE,active,Size,S,tee-s,12.50,shopify,0,deny,1.jpg',
    "tee,,,,,,,L,tee-l,9.50,shopify,2,deny,",
    "tee,,,,,,,,,,,,,2.jpg",
    "cap,Cap,Acme,,TRUE,archived,Size,S,cap-s,5.00,shopify,3,deny,",
    "cap,,,,,,,L,cap-l,5.00,shopify,3,deny,",
    "bag,Bag,Acme,,TRUE,active,Title,Default Title,bag-1,5.00,shopify,0,deny,1.jpg",
    "bag,,,,,,,,,,,,,2.jpg",
    "card,Card,Acme,,TRUE,active,Title,Default Title,card-1,5.00,,0,deny,",
    "mug,Mug,Acme,,TRUE,active,Title,Default Title,mug-1,5.00,shopify,0,continue,",
    "pin,Pin,Acme,,FALSE,active,Title,Default Title,pin-1,5.00,shopify,9,deny,",
]


@pytest.mark.parametrize("header", SHOPIFY_HEADERS)
def test_shopify_rows_merge_into_products(write_export, header):
    entries = read_item_export(write_export(header, *SHOPIFY))
    assert (len(entries), get_available_ids(entries)) == (6, ["tee", "card", "mug"])
    expected = {
        "title": "Tee",
        "vendor": "Acme",
        "brand": "Acme",
        "tags": ["summer", "linen"],
        "size": ["S", "L"],
    }
    expected |= {"price": 9.5, "image_url": "1.jpg", "url": "/products/tee"}
    assert {name: entries["tee"].attributes[name] for name in expected} == expected
    assert set(entries["tee"].aliases) == {"tee-s", "tee-l", "Tee", "Tee - S", "Tee - L"}


def test_shopify_variants_can_be_selected_as_items(write_export):
    entries = read_item_export(write_export(SHOPIFY_HEADERS[0], *SHOPIFY), catalog_item_id="Variant SKU")
    assert get_available_ids(entries) == ["tee-l", "card-1", "mug-1"]
    assert [entries["tee-l"].attributes[name] for name in ("title", "group_id", "size")] == [
        "Tee",
        "tee",
        "L",
    ]


WOOCOMMERCE = [
    "ID,Type,SKU,Name,Published,Visibility in catalog,In stock?,Stock,Regular price,Categories,Parent,"
    "Attribute 1 name,Attribute 1 value(s),Attribute 1 visible",
    "11,variation,hood-r,Hood - Red,1,visible,1,,45,,id:1,Color,Red,",
    '1,variable,hood,Hood,1,visible,1,,,"Clothes > Hoods, Sale",,Color,"Red, Blue",1',
    "12,variation,,Hood - Blue,1,visible,0,0,42,,hood,Color,Blue,",
    "2,simple,belt,Belt,1,visible,backorder,0,9,Clothes,,,,",
    "3,simple,cap,Cap,1,hidden,1,,9,Clothes,,,,",
    "4,variable,sock,Sock,'-1,visible,1,,,Clothes,,,,",
    "41,variation,sock-r,Sock - Red,1,visible,1,,3,,id:4,,,",
]


def test_woocommerce_variations_set_price_and_drafts_are_unavailable(write_export):
    entries = read_item_export(write_export(*WOOCOMMERCE))
    assert (list(entries), get_available_ids(entries)) == (["1", "2", "3", "4"], ["1", "2"])
    assert entries["1"].attributes == {
        "type": "variable",
        "sku": "hood",
        "name": "Hood",
        "regular_price": "42",
        "categories": ["Clothes > Hoods", "Sale"],
        "color": ["Red", "Blue"],
        "title": "Hood",
        "category": ["Clothes > Hoods", "Sale"],
        "price": 45,  # the variation at 42 is out of stock
    }
    by_sku = read_item_export(write_export(*WOOCOMMERCE), catalog_item_id="SKU")
    assert get_available_ids(by_sku) == ["hood", "belt", "hood-r"]
    assert by_sku["hood-r"].attributes["categories"] == ["Clothes > Hoods", "Sale"]
    assert (by_sku["hood-r"].attributes["group_id"], "hood-r" in by_sku["hood"].aliases) == ("hood", False)


def test_variant_rows_merge_and_repeated_rows_update(write_export):
    rows = ["a,Acme,S,0", "a,,M,1", "b,Acme,S,1", "b,,S,0", "Total,,,2"]
    assert read_item_export(write_export("product_id,brand,size,stock", *rows)) == {
        "a": CatalogEntry("a", {"brand": "Acme", "size": ["S", "M"]}, True),
        "b": CatalogEntry("b", {"brand": "Acme", "size": "S"}, False),
    }


FIELDS = (
    "<g:id>p1</g:id><title><![CDATA[Saw & case]]></title><g:availability>out of stock</g:availability>"
    "<g:product_type>Tools</g:product_type><g:product_type>Gifts</g:product_type>"
    "<g:shipping><g:country>DE</g:country></g:shipping>"
)
NAMESPACE = 'xmlns:g="http://base.google.com/ns/1.0"'


@pytest.mark.parametrize(
    "feed",
    [
        f'<?xml version="1.0"?><rss {NAMESPACE}><channel><title>Shop</title><item>{FIELDS}</item></channel></rss>',
        f'<feed xmlns="http://www.w3.org/2005/Atom" {NAMESPACE}><entry><id>urn:1</id>{FIELDS}</entry></feed>',
    ],
)
def test_merchant_feed_is_parsed(write_export, feed):
    attributes = {"title": "Saw & case", "product_type": ["Tools", "Gifts"], "shipping.country": "DE"}
    attributes["category"] = attributes["product_type"]
    assert read_item_export(write_export(feed)) == {"p1": CatalogEntry("p1", attributes, False)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<products>\n<item>\n<id>1</id>\n</item>\n</products>", "only XML that is read"),
        (f"<rss {NAMESPACE}><item><g:id>1</g:id></item>", "not valid XML"),
        (f'<!DOCTYPE rss [<!ENTITY a "b">]><rss {NAMESPACE}><item><g:id>&a;</g:id></item></rss>', "entities"),
    ],
)
def test_unsupported_xml_is_rejected(write_export, text, message):
    with pytest.raises(UserError, match=message):
        read_items(write_export(text))


def test_tsv_feed_accepts_unescaped_quotes(write_export):
    titles = ['"Big" saw', '"Open saw', 'Saw 12"']
    rows = [f"{n}\t{title}\tb" for n, title in enumerate([*titles, '"Two\nlines"'])]
    assert [
        entry.attributes["title"]
        for entry in read_item_export(write_export("id\ttitle\tbrand", *rows)).values()
    ] == [
        *titles,
        "Two\nlines",
    ]


ORDER_LINES = [
    "InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID",
    '1,A,Mug,2,12/1/2020 8:26,"1.299",101.0',
    '1,B,Tray,1,12/1/2020 8:26,"12,50",101.0',
    'C2,A,Mug,-1,12/2/2020 9:00,"1.299",101.0',
    '3,B,Tray,3,12/13/2020 9:00,"12,50",',
]


def test_order_lines_map_to_purchases_with_session_per_order(write_export):
    found, report = read_click_export(write_export(*ORDER_LINES))
    assert [
        (click.item_id, click.type, click.visitor_id, click.session_id, click.revenue) for click in found
    ] == [
        ("A", "purchase", "101", "1", 2598),
        ("B", "purchase", "101", "1", 12.5),
        ("A", "refund", "101", "C2", 1299),
        ("B", "purchase", None, "3", 37.5),
    ]
    assert (found[1].attributes, report.skipped) == ({"title": "Tray", "price": "12,50"}, 0)


def test_shopify_orders_inherit_status_and_omit_email(write_export, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 30)
    header = (
        "Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku"
    )
    rows = ["#1,a@b.c,paid,2024-03-01 10:00:00 +0100,1,Mug,5,m", "#1,,,,2,Cup,4,c"]
    rows += ["#2,a@b.c,refunded,2024-03-02 10:00:00 +0100,1,Mug,5,m", "#2,,,,1,Cup,4,c"]
    found, report = read_click_export(write_export(header, *rows))
    assert [(click.item_id, click.session_id, click.revenue) for click in found] == [
        ("m", "#1", 5),
        ("c", "#1", 8),
    ]
    assert report.skipped == 2
    assert "a@b.c" not in repr(found)


def test_order_date_and_time_columns_are_combined(write_export):
    [click], _ = read_click_export(
        write_export("transaction_id,transaction_date,transaction_time,sku", "1,2023-11-14,22:13:20,a")
    )
    assert (click.timestamp, click.type) == (1_700_000_000_000, "purchase")


def test_click_log_with_order_ids_preserves_event_types():
    log = {"session_id": "s", "item_id": "a", "timestamp": [1_700_000_000, 1_700_000_001], "order_id": "o"}
    assert [click.type for click in read_clicks_from_frame(pl.DataFrame(log))] == ["view", "view"]
    typed = pl.DataFrame(log | {"event": ["add_to_cart", "buy"], "price": 2.5, "recommendation_id": "r"})
    assert [
        (click.type, click.revenue, click.recommendation_id) for click in read_clicks_from_frame(typed)
    ] == [
        ("cart", None, "r"),
        ("purchase", 2.5, "r"),
    ]


def test_retail_transactions_map_to_purchases(write_export):
    [click], _ = read_click_export(
        write_export("t_dat,customer_id,article_id,price,sales_channel_id", "2020-09-01,ab,0108,0.05,2")
    )
    assert (click.item_id, click.visitor_id, click.type) == ("0108", "ab", "purchase")


def test_headerless_snowplow_stream_is_parsed(write_export):
    product = {
        "schema": "iglu:com.snowplowanalytics.snowplow.ecommerce/product/jsonschema/1-0-0",
        "data": {"id": "p"},
    }
    cells = {3: "2024-01-01 10:00:00.000", 6: "e", 15: "d", 52: json.dumps({"data": [product]})}
    cells[58] = json.dumps({"data": {"data": {"type": "add_to_cart"}}})
    [click], _ = read_click_export(write_export("\t".join(cells.get(n, "") for n in range(131))))
    assert (click.item_id, click.visitor_id, click.type) == ("p", "d", "cart")


def test_change_log_content_type_is_detected_from_rows(write_export):
    def write_change_log(row):
        return write_export(json.dumps({"op": "c", "before": None, "after": row}))

    assert (
        len(
            read_click_export(
                write_change_log({"visitor_id": "v", "item_id": "a", "timestamp": 1_700_000_000})
            )[0]
        )
        == 1
    )
    assert list(
        read_item_export(write_change_log({"product_id": "a", "brand": "b", "created_at": 1_700_000_000}))
    ) == ["a"]


def write_clicks(path, rows):
    pl.DataFrame(rows, schema=["visitor_id", "item_id", "timestamp"], orient="row").write_csv(path)
    return path


@pytest.mark.parametrize("run_clicks", [3, 1000])
def test_overlapping_exports_are_deduplicated(tmp_path, monkeypatch, run_clicks):
    monkeypatch.setattr(source, "RUN_CLICKS", run_clicks)
    # Each click occurs twice, as in a page reload, and four clicks share each second.
    log = [(f"v{n // 8}", f"i{n // 2}", 1_700_000_000_000 + 250 * n) for n in range(24)]
    in_seconds = [(visitor, item, time // 1000) for visitor, item, time in log]
    first, second = write_clicks(tmp_path / "a", log[:15]), write_clicks(tmp_path / "b", log[6:])
    coarse = write_clicks(tmp_path / "c", in_seconds[:8])
    read = read_clicks([first, second, coarse])
    assert sorted(read.collect_frame()["item_id"]) == sorted(item for _, item, _ in log)
    assert read.total == read.report.accepted == 24
    assert "17 clicks that another file has too" in read.report.get_warnings()[0]
    assert read.collect_frame().columns == read_clicks([first]).collect_frame().columns


def test_catalog_id_mismatch_emits_warning(tmp_path, write_export):
    log = write_clicks(tmp_path / "clicks", [("v", f"SKU-{n}", 1_700_000_000 + n) for n in range(3)])
    (note,) = read_inputs([log], write_export("id,brand", "mug,acme", "SKU-2,acme"))[0].report.get_warnings()
    assert "A click has 'SKU-0', the catalogue has 'mug'" in note
    assert not read_inputs([log], write_export("id,brand", "SKU-1,acme", "SKU-2,acme"))[
        0
    ].report.get_warnings()


def test_json_variants_merge_and_repeated_rows_update(write_export):
    rows = [{"product_id": "a", "sku": sku, "stock": stock} for sku, stock in (("a-s", 3), ("a-m", 0))]
    rows += [{"product_id": "b", "sku": "b-s", "stock": stock} for stock in (3, 0)]
    rows += [{"product_id": "c", "sku": sku} for sku in "sm"] + [{"product_id": "c", "deleted": True}]
    entries = read_item_export(write_export(*map(json.dumps, rows)))
    assert get_available_ids(entries) == ["a"] and entries["c"].deleted
    assert entries["a"].attributes == {"sku": ["a-s", "a-m"]}


def test_amazon_order_report_maps_to_purchases(write_export):
    header = "amazon-order-id\tpurchase-date\torder-status\tsku\tquantity"
    rows = (
        "111-1\t2024-01-05T10:00:00+00:00\tShipped\tM1\t1",
        "111-2\t2024-01-05T11:00:00+00:00\tCancelled\tM2\t1",
    )
    found, _ = read_click_export(write_export(header, *rows))
    assert [(click.session_id, click.item_id, click.type) for click in found] == [("111-1", "M1", "purchase")]
