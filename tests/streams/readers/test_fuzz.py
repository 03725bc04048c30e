"""Property tests: columnar mapping matches row-wise mapping, and corrupt input raises only `UserError`."""

import csv
import io
import time

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nextclick_simulator.datasets import read_clicks
from nextclick_streams.errors import UserError
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import read_catalog

T = 1_700_000_000_000
TEXT = st.sampled_from(
    [None, "", "007", "NA", "null", "\\N", "-1", "guest", "12,50", "2.05E+18", "é", "x" * 1001]
)
CELLS = [
    TEXT,
    st.sampled_from([None, -2, -1, 1, 2]),
    st.sampled_from([None, 7.0, -1.0, 7.5, 1e300, float("nan")]),
]
TIMES = [
    st.none()
    | st.integers(-(2**63), 2**63 - 1)
    | st.sampled_from([T // 1000, T, T * 10**3, T * 10**6, 2 * T]),
    st.floats() | st.floats(1.6e9, 1.7e9) | st.floats(1.6e15, 1.7e15),
    st.from_regex(r"\+?1[56][0-9]{7,12}(\.[0-9]{1,5})?", fullmatch=True)
    | st.from_regex(
        r"202[0-3]-[01][0-9]-[0-3][0-9][T ][0-2][0-9]:59:[56]0(\.[0-9]{1,9})?(Z| UTC|\+0[01]:00)?",
        fullmatch=True,
    ),
]
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "time_zone": st.just("Europe/Berlin"),
        "time_unit": st.sampled_from(["s", "ms", "us"]),
        "null_values": st.just(("-1",)),
        "types": st.just({"view": "view", "odd": "cart"}),
        "where": st.just({"brand": ("NA", 7, 1)}),
    },
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "input"


def build_frame_strategy(**columns):
    """Return a frame strategy that draws each column from one strategy, since a Parquet column has one type."""
    cells = {
        name: st.one_of(st.lists(kind, min_size=8, max_size=8) for kind in kinds)
        for name, kinds in columns.items()
    }
    return st.fixed_dictionaries(cells).map(pl.DataFrame)


def map_rows_individually(read, frame):
    found, rejected = [], 0
    for row in frame.iter_rows(named=True):
        try:
            found += read(row)
        except Rejected:
            rejected += 1
    return found, rejected


@settings(max_examples=150)
@given(
    build_frame_strategy(
        item_id=[st.just("a"), *CELLS],
        visitor_id=CELLS,
        user_id=[st.just("u"), *CELLS],
        timestamp=TIMES,
        brand=CELLS,
        price=CELLS,
        quantity=CELLS[1:],
        recommendation_id=[TEXT],
        currency=[st.sampled_from([None, "", "eur", "x" * 11])],
        type=[
            st.just("view"),
            st.sampled_from([None, "", "Cart", "buy", "impression", "fav", "odd", "refund", "remove"]),
        ],
    ),
    OPTIONS,
)
def test_columnar_mapping_matches_row_wise_mapping(path, frame, options):
    frame.write_parquet(path)
    mapper = EventMapper(input_settings := InputSettings(**options))
    now_ms = int(time.time() * 1000) + 14 * 3_600_000
    expected, rejected = map_rows_individually(lambda row: mapper.map_clicks(row, now_ms), frame)
    if not expected:
        with pytest.raises(UserError):
            read_clicks([path], input_settings)
        return
    source = read_clicks([path], input_settings)
    [found] = source.iter_chunks()
    assert [click.timestamp for click in found] == sorted(click.timestamp for click in expected)
    assert sorted(map(repr, found)) == sorted(map(repr, expected))
    assert (source.report.rejected, source.report.skipped) == (rejected, 8 - rejected - len(expected))


@given(
    st.lists(st.text(',;\t"\n é\\', max_size=6).map("<{}>".format), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
@example(ids=["<\t\n>", "<\t\n\t>", "<\t\n\t\t\n\t>"], separator="\t")
def test_arbitrary_ids_round_trip_through_csv(path, ids, separator):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([("visitor_id", "item_id", "timestamp"), *(("v", item, T) for item in ids)])
    path.write_bytes(text.getvalue().encode())
    assert read_clicks([path]).collect_frame()["item_id"].to_list() == ids


SEEDS = [
    b'user,sku,time,type,brand\nv,a,1700000000,view,x\nv,"b",2023-11-14 22:13:20,cart,\n',
    b'{"visitor_id": "v", "item_id": "a", "timestamp": 1700000000000}\n' * 2,
    b"sessionId;itemId;timeframe;eventdate\n1;2;3;2016-05-09\n1;3;4;2016-05-09\n",
    b"timestamp,itemid,property,value\n1700000000000,1,categoryid,5\n",
]
FRAGMENTS = st.sampled_from(
    [b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff", b"\xc3", b"[", b"{", b"-", b"9" * 30, b""]
)


@settings(max_examples=200)
@given(
    st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 120), st.integers(0, 9), FRAGMENTS), max_size=4)
)
def test_corrupt_file_reports_all_rows_or_raises_user_error(path, seed, edits):
    data = bytearray(seed)
    for start, length, fragment in edits:
        data[start : start + length] = fragment
    path.write_bytes(data)
    for read in (lambda: read_clicks([path]), lambda: read_catalog(path)):
        try:
            report = read().report
        except UserError as error:
            assert str(path) in str(error)
        else:
            assert report.rows == report.accepted + report.skipped + report.rejected
