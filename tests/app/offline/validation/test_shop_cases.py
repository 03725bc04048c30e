"""Shops' exports with default settings, from the files to the lists and the revenue."""

import json

import pytest

from nextclick import Recommender
from nextclick.offline.validation.dry_run import analyze_input
from nextclick.settings import Settings
from nextclick_streams.readers import read_clicks, read_items

T = 1_700_000_000_000
SHOPIFY_PRODUCTS = [
    "Handle,Title,Vendor,Type,Option1 Name,Option1 Value,Variant SKU,Variant Price,Cost per item,Image Position",
    "tin-cup,Tin cup,Fjell,Camp,Title,Default Title,'900017,8.00,3.00,1",
    "dry-bag,Dry bag,Fjell,Camp,Size,5 l,BAG-5,21.00,9.00,1",
    "dry-bag,,,,,20 l,BAG-20,35.00,14.00,2",
    "map-case,Map case,Elv,Hike,Title,Default Title,MAP,12.50,4.00,3",
    "down-quilt,Down quilt,Elv,Sleep,Title,Default Title,QUILT,240.00,110.00,2",
]
# (order, SKU, name)
SHOPIFY_LINES = [
    (1, "900017", "Tin cup"),
    (1, "BAG-5", "Dry bag - 5 l"),
    (1, "BAG-20", "Dry bag - 20 l"),
    (2, "900017", "Tin cup"),
    (3, "900017", "Tin cup"),
    (3, "QUILT", "Down quilt"),
]


@pytest.fixture
def write_file(tmp_path):
    def write_lines(*lines):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_text(
            "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines), "utf-8"
        )
        return path

    return write_lines


def load_clicks(path):
    return [click for chunk in read_clicks([path]).iter_chunks() for click in chunk]


def build_recommender(catalog_path, clicks=()):
    recommender = Recommender(model="neighbours")
    recommender.replace_items(read_items(catalog_path))
    if clicks:
        recommender.observe(clicks)
        recommender.close_sessions()
    return recommender


def recommend_ids(recommender, *arguments, **options):
    return [item.item_id for item in recommender.recommend(*arguments, **options)]


def analyze_files(clicks_path=None, catalog_path=None):
    chunks = [load_clicks(clicks_path)] if clicks_path else []
    return analyze_input(chunks, read_items(catalog_path) if catalog_path else [], Settings())


@pytest.mark.parametrize("has_skus", [True, False])
def test_shopify_orders_join_products(write_file, has_skus):
    orders = write_file(
        "Name,Created at,Currency,Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku",
        *(
            f"#{n},2024-05-0{n} 09:00:00 +0200,EUR,1,{name},10,{sku * has_skus}"
            for n, sku, name in SHOPIFY_LINES
        ),
    )
    products = write_file(*SHOPIFY_PRODUCTS)
    report = analyze_files(orders, products)
    assert (report.coverage, report.traffic.items, report.traffic.revenue) == (1, 3, {"EUR": 60})
    assert recommend_ids(build_recommender(products, load_clicks(orders)), kind="bestsellers")[0] == "tin-cup"


def test_shopify_rules_use_standard_and_own_names(write_file):
    recommender = build_recommender(products := write_file(*SHOPIFY_PRODUCTS))
    for price, brand in (("price", "brand"), ("variant_price", "vendor")):
        assert set(recommend_ids(recommender, rules={"at_most": {price: 30}})) == {
            "tin-cup",
            "dry-bag",
            "map-case",
        }
        assert set(recommend_ids(recommender, rules={"only": {brand: "Fjell"}})) == {"tin-cup", "dry-bag"}
    mined_names = {attribute.name for attribute in analyze_files(None, products).attributes}
    assert len(mined_names & {"brand", "vendor"}) == 1
    assert mined_names.isdisjoint({"cost_per_item", "image_position", "url"})


def test_merchant_list_has_one_variant_of_each_group(write_file):
    rows = [f"boot-{size}\tboot\tWalking boot\t{size}\t90.00 EUR\t25.00 EUR" for size in (40, 41, 42)]
    rows += [f"shoe-{size}\tshoe\tWalking shoe\t{size}\t70.00 EUR\t" for size in (40, 41)]
    recommender = build_recommender(write_file("id\titem_group_id\ttitle\tsize\tprice\tsale_price", *rows))
    assert [item_id[:4] for item_id in recommend_ids(recommender, ["boot-40"], kind="similar")] == ["shoe"]
    assert [item_id[:4] for item_id in recommend_ids(recommender, rules={"at_most": {"price": 30}})] == [
        "boot"
    ]


def test_magento_parent_passes_rules_on_its_variants(write_file):
    recommender = build_recommender(
        write_file(
            "sku,price,product_online,visibility,additional_attributes,configurable_variations",
            'SOCK,,1,Catalog,,"sku=SOCK-G,color=Grey|sku=SOCK-N,color=Navy"',
            "SOCK-G,6,1,Not Visible Individually,color=Grey,",
            "SOCK-N,7,1,Not Visible Individually,color=Navy,",
            "COAT,90,1,Catalog,color=Navy,",
        )
    )
    assert recommend_ids(recommender, rules={"at_most": {"price": 6}, "only": {"color": "Navy"}}) == ["SOCK"]
    assert recommender.item("SOCK-G").item_id == "SOCK"


def build_ga4_event(name, item_id, offset_seconds=0, **fields):
    common = {
        "event_name": name,
        "event_timestamp": (T + 1000 * offset_seconds) * 1000,
        "user_pseudo_id": "7.7",
    }
    return common | {"items": [{"item_id": item_id, "item_revenue": 35}]} | fields


def test_ga4_order_that_is_sent_again_counts_once(write_file):
    events = [
        build_ga4_event("purchase", "tent", delay, ecommerce={"transaction_id": "A1"})
        for delay in (0, 60, 9**6)
    ]
    traffic = analyze_files(path := write_file(*events)).traffic
    assert (traffic.types, traffic.revenue, traffic.repeated_order_lines) == ({"purchase": 1}, {"": 35}, 2)
    assert len(Recommender(model="neighbours").observe(load_clicks(path))) == 1


def test_ga4_events_of_one_batch_are_ordered_by_index(write_file):
    events = [build_ga4_event("view_item", f"i{index}", batch_event_index=str(index)) for index in (10, 1, 2)]
    assert [click.item_id for click in load_clicks(write_file(*events))] == ["i1", "i2", "i10"]


def test_segment_click_through_removal_invalid_line_and_refund(write_file):
    tent = {"product_id": "tent", "price": 240}
    events = [
        ("Product Clicked", {"product_id": "stove", "recommendation_id": "r1"}),
        ("Product Added", {"product_id": "stove"}),
        ("Product Added", tent),
        ("Product Removed", {"product_id": "stove"}),
        (
            "Order Completed",
            {"order_id": "A1", "currency": "NOK", "products": [{"name": "Card", "price": 2}, tent]},
        ),
        ("Order Refunded", {"order_id": "A1", "total": 40}),
    ]
    common = {"type": "track", "anonymousId": "kim"}
    path = write_file(
        *(
            common | {"event": name, "messageId": n, "timestamp": T + n, "properties": properties}
            for n, (name, properties) in enumerate(events)
        )
    )
    clicks = load_clicks(path)
    assert (clicks[0].type, clicks[0].recommendation_id, read_clicks([path]).report.rejected) == (
        "view",
        "r1",
        1,
    )
    assert analyze_files(path).traffic.revenue == {"NOK": 200}
    # The default rule excludes what is in the cart.
    recommender = build_recommender(write_file("id", "stove", "tent", "pan"))
    recommender.observe(clicks[:4])
    assert set(recommend_ids(recommender, visitor_id="kim")) == {"stove", "pan"}


def write_orders(write_file, *cells):
    rows = (f"{n},tent,2024-05-01 09:0{n}:00,1,{text}" for n, text in enumerate(cells, 1))
    return write_file("order_id,sku,order_date,quantity,price,currency", *rows)


def test_currencies_are_never_added(write_file):
    traffic = analyze_files(write_orders(write_file, "15,GBP", "9000,KRW", "5,gbp")).traffic
    assert traffic.revenue == {"GBP": 20, "KRW": 9000}


def test_price_spellings_are_read_or_reported(write_file):
    path = write_orders(
        write_file, "50,", "50 kr.,", '"50,-",', "50 \u0433\u0440\u043d.,", "RM50,", "on request,"
    )
    assert analyze_files(path).traffic.revenue == {"": 250}
    assert "Rejected 1 (bad price)" in read_clicks([path]).report.get_warnings()[-1]


def test_ambiguous_decimal_mark_is_reported(write_file):
    assert "input.decimal_mark" in read_clicks([write_orders(write_file, "1.299,")]).report.notes[-1]


def test_repeated_item_in_one_order_counts_each_line(write_file):
    path = write_file("order_id,sku,order_date,quantity,price", *["1,tent,2024-05-01 09:00:00,1,10"] * 3)
    assert analyze_files(path).traffic.revenue == {"": 30}


def test_views_and_purchases_with_different_ids_are_reported(write_file):
    clicks = write_file(build_ga4_event("view_item", "9190"), build_ga4_event("purchase", "GG-TENT", 60))
    assert any("hardly overlap" in note for note in analyze_files(clicks).notes)
    assert not any(
        "hardly overlap" in note for note in analyze_files(clicks, write_file("id,sku", "9190,GG-TENT")).notes
    )


def test_quiet_shop_gets_no_note_on_misdated_clicks(write_file):
    rows = [f"v{day},{item},2024-05-{day:02} 09:00:00" for day in range(1, 20, 2) for item in "ab"]
    report = analyze_files(write_file("visitor_id,item_id,timestamp", *rows))
    assert report.traffic.misdated == 0 and not any("dated" in note for note in report.notes)


def test_etsy_orders_join_listings(write_file):
    listings = write_file(
        "TITLE,PRICE,CURRENCY_CODE,QUANTITY,SKU", 'Owl print,9,USD,4,"O-4,O-3"', "Card,2,USD,9,"
    )
    orders = write_file(
        "Sale Date,Item Name,Buyer,Quantity,Price,Currency,Transaction ID,Order ID,SKU",
        "03/04/24,Owl print,A B,2,9,USD,51,7,O-3",
        "03/04/24,Card,A B,1,2,USD,52,7,",
    )
    report = analyze_files(orders, listings)
    assert (report.coverage, report.traffic.sessions, report.traffic.revenue) == (1, 1, {"USD": 20})
