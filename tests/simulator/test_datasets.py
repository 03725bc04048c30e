"""Tests public dataset layouts on synthetic rows, and catalogue files."""

from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest

from nextclick_simulator.datasets import read_clicks, read_inputs
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import read_catalog, read_entries_from_frame, read_items

T = 1_700_000_000_000


@pytest.fixture
def write_file(tmp_path):
    def write_lines(*lines, name="data"):
        (tmp_path / name).write_text("\n".join(lines) + "\n", "utf-8")
        return tmp_path / name

    return write_lines


def read_click_file(path, name=None):
    source = read_clicks([path], InputSettings(format=name))
    return [click for chunk in source.iter_chunks() for click in chunk], source.report


def format_date(click):
    return f"{datetime.fromtimestamp(click.timestamp / 1000, UTC):%Y-%m-%d}"


@pytest.mark.parametrize("header", ["sessionId;userId;itemId", "session_id;user_id;item_id"])
def test_diginetica_sorts_by_timeframe_and_reports_synthetic_times(write_file, header):
    rows = [
        "1;NA;b;9000;2016-05-10",
        "2;NA;c;5;2016-06-01",
        "1;NA;a;2000;2016-05-09",
        "3;NA;d;soon;2016-06-01",
    ]
    (a, b, c), report = read_click_file(write_file(f"{header};timeframe;eventdate", *rows))
    assert [(click.item_id, click.session_id, click.visitor_id) for click in (a, b, c)] == [
        ("a", "1", None),
        ("b", "1", None),
        ("c", "2", None),
    ]
    assert (b.timestamp - a.timestamp, format_date(a), format_date(c)) == (7000, "2016-05-09", "2016-06-01")
    assert "invented" in report.notes[0]
    assert "timeframe 'soon'" in report.rejects["bad timestamp"].examples[0].reason


def test_tmall_creates_session_per_user_and_day(write_file):
    header = "user_id,item_id,cat_id,seller_id,brand_id,time_stamp,action_type"
    rows = ["5,c,1,2,3,1111,2", "5,b,1,2,,0829,0", "5,x,1,2,3,0829,3", "5,a,1,2,3,829,1"]
    clicks, report = read_click_file(write_file(header, *rows))
    assert [(click.item_id, click.session_id, click.type, format_date(click)) for click in clicks] == [
        ("b", "5-829", "view", "2014-08-29"),
        ("a", "5-829", "cart", "2014-08-29"),
        ("c", "5-1111", "purchase", "2014-11-11"),
    ]
    assert clicks[0].attributes == {"category": "1", "seller": "2"}
    assert report.skipped == 1


@pytest.mark.parametrize("name", [None, "tmall"])
def test_tmall_dataset15_layout_is_parsed(write_file, name):
    path = write_file("UserId\tItemId\tSessionId\tTime", "1\t2\t3\t1700000000.0")
    assert read_click_file(path, name)[0] == [Click("2", T, "1", "3", user_id="1")]


def test_yoochoose_requires_format_and_ignores_category(write_file):
    path = write_file("1,2023-11-14T22:13:20.000Z,21,0", "1,2023-11-14T22:13:20.250Z,22,S")
    assert read_click_file(path, "yoochoose")[0] == [
        Click("21", T, None, "1"),
        Click("22", T + 250, None, "1"),
    ]
    with pytest.raises(UserError, match="without a header needs --format"):
        read_click_file(path)


def test_rees46_preserves_long_ids_and_accepts_missing_values(write_file):
    header = "event_time,event_type,product_id,category_id,category_code,brand,price,user_id,user_session"
    clicks, _ = read_click_file(
        write_file(header, "2023-11-14 22:13:20 UTC,cart,4,2053013552326770905,,,3.50,9,"), "rees46"
    )
    attributes = {"category_id": "2053013552326770905", "price": "3.50"}
    assert clicks == [Click("4", T, "9", type="cart", attributes=attributes, user_id="9")]


def test_otto_maps_session_to_visitor_and_accepts_item_0(write_file):
    events = f'{{"aid":0,"ts":{T},"type":"clicks"}},{{"aid":5,"ts":{T + 1},"type":"orders"}}'
    clicks, _ = read_click_file(write_file(f'{{"session":0,"events":[{events}]}}'))
    assert clicks == [Click("0", T, "0"), Click("5", T + 1, "0", type="purchase")]


def test_uci_sorts_by_order_column(write_file):
    header = (
        "year;month;day;order;session ID;page 1 (main category);page 2 (clothing model);colour;price;page"
    )
    clicks, _ = read_click_file(write_file(header, "2008;4;2;10;7;1;B2;3;40;1", "2008;4;2;9;7;2;A1;4;30;1"))
    assert [(click.item_id, click.session_id, format_date(click)) for click in clicks] == [
        ("A1", "7", "2008-04-02"),
        ("B2", "7", "2008-04-02"),
    ]
    assert clicks[0].attributes == {"category": "skirts", "colour": "brown", "price": "30"}


def test_recbole_typed_headers_are_parsed(write_file):
    clicks = write_file(
        "user_id:token\titem_id:token\trating:float\ttimestamp:float", "1\t2\t4.0\t1700000000"
    )
    items = write_file(
        "item_id:token\tclass:token_seq\tprice:float", "2\tred round\t1.5", "3\t\t2", name="items"
    )
    assert read_click_file(clicks, "recbole")[0] == [Click("2", T, "1", user_id="1")]
    assert read_items(items) == [
        CatalogEntry("2", {"class": ["red", "round"], "price": 1.5}, None),
        CatalogEntry("3", {"price": 2}, None),
    ]


def test_recbole_quoted_lists_titles_and_snapshots_are_parsed(write_file):
    items = write_file(
        "item_id:token\ttitle:token_seq\tcategories:token_seq", "2\tA saw\t'Home Goods', 'Saws, Axes'"
    )
    assert read_items(items)[0].attributes == {
        "title": "A saw",
        "categories": ["Home Goods", "Saws, Axes"],
        "category": ["Home Goods", "Saws, Axes"],
    }
    items = write_file(
        "item_timestamp:float\titem_id:token\tproperty:token\tvalue:token_seq", f"{T}\t1\tcategoryid\t13"
    )
    assert read_catalog(items).snapshots.rows() == [("1", T, "13", "category_id")]


@pytest.mark.parametrize(
    "lines",
    [
        ("userId,movieId,rating,timestamp", "1,2,4.5,1700000000"),
        ("1::2::5::1700000000",),
        ("1\t2\t3\t1700000000",),
    ],
)
def test_movielens_ratings_are_parsed(write_file, lines):
    assert read_click_file(write_file(*lines))[0] == [Click("2", T, "1", user_id="1")]


@pytest.mark.parametrize(
    "lines",
    [("movieId,title,genres", '2,"Saw, The (1995)",Comedy|Horror'), ("2::Saw, The (1995)::Comedy|Horror",)],
)
def test_movielens_movies_are_parsed(write_file, lines):
    [movie] = read_items(write_file(*lines))
    assert (movie.item_id, movie.attributes) == (
        "2",
        {"title": "Saw, The (1995)", "genres": ["Comedy", "Horror"]},
    )


def test_retailrocket_snapshots_are_joined_as_of_click_time(write_file):
    events = [
        f"{T + offset},9,{kind},5," for offset, kind in ((0, "view"), (10, "addtocart"), (30, "transaction"))
    ]
    clicks = write_file("timestamp,visitorid,event,itemid,transactionid", *events)
    rows = [
        f"{T + 20},5,categoryid,8",
        f"{T + 10},5,categoryid,7",
        f"{T},5,888,n1.0",
        f"{T + 40},5,available,0",
    ]
    items = write_file("timestamp,itemid,property,value", *rows, name="items")
    settings = InputSettings(
        category_tree=str(write_file("categoryid,parentid", "7,8", "8,1", "1,", name="tree"))
    )
    source, entries = read_inputs([clicks], items, settings)
    assert entries == []
    assert [(click.type, click.attributes) for click in next(source.iter_chunks())] == [
        ("view", None),
        ("cart", {"category_id": "7", "top_category": "1"}),
        ("purchase", {"category_id": "8", "top_category": "1"}),
    ]
    assert read_items(items) == [CatalogEntry("5", {"category_id": "8"}, available=False)]


def test_snapshot_availability_uses_catalog_parsing(write_file):
    rows = [f"{T},a,available,false", f"{T},b,available,out of stock", f"{T},c,available,in stock"]
    rows += [f"{T},d,available,0", f"{T + 1},d,available,", f"{T + 2},d,available,perhaps"]
    catalog = read_catalog(write_file("timestamp,itemid,property,value", *rows))
    assert [entry.available for entry in catalog.entries] == [False, False, True, False]
    assert "'perhaps'" in catalog.report.get_warnings()[0] and catalog.report.rejected == 1


def test_cyclic_category_tree_is_rejected(write_file):
    tree = write_file("categoryid,parentid", "1,2", "2,3", "3,1", name="tree")
    with pytest.raises(UserError, match="cycle"):
        read_items(write_file("itemId;categoryId", "5;1"), InputSettings(category_tree=str(tree)))


def test_unmapped_catalog_columns_become_attributes(write_file):
    rows = ['007;Shoes;"[""a"", ""b""]";yes', "7;;[sale] c;0", ";x;;1", "8;x;;soon"]
    catalog = read_catalog(write_file("Products", "SKU;Main Category;tags;In stock", *rows))
    assert catalog.entries == [
        CatalogEntry("007", {"main_category": "Shoes", "tags": ["a", "b"]}, True),
        CatalogEntry("7", {"tags": "[sale] c"}, available=False),
    ]
    assert (catalog.report.rows, set(catalog.report.rejects)) == (4, {"no item_id", "bad available"})


def test_missing_catalog_id_error_lists_columns(write_file):
    with pytest.raises(UserError, match=r"'code', 'brand'.*input\.catalog_item_id"):
        read_items(write_file("code,brand", "1,a"))


@pytest.mark.parametrize("library", [pl, pd])
def test_catalog_is_read_from_data_frame(library):
    frame = library.DataFrame(
        {"item_id": [1, 2], "tags": [["a"], None], "price": [1.5, None], "available": [True, False]}
    )
    assert read_entries_from_frame(frame) == [
        CatalogEntry("1", {"tags": ["a"], "price": 1.5}, True),
        CatalogEntry("2", {}, False),
    ]
