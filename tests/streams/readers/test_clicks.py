"""Tests reading clicks from file formats, encodings and malformed input."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pytest

from nextclick_streams.errors import UserError
from nextclick_streams.events import Click
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import files, read_clicks, read_clicks_from_frame, source, tables

T = 1_700_000_000_000
IDS = ["007", "7", "NA", "a/b;c", "2053013552326770905", "café"]
ROWS = [{"visitor_id": f"v{n % 2}", "item_id": item, "timestamp": T + n} for n, item in enumerate(IDS)]
EXPECTED = [Click(**row) for row in ROWS]


def encode_csv(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def encode_zip(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def encode_parquet(frame):
    pl.DataFrame(frame).write_parquet(data := io.BytesIO())
    return data.getvalue()


CLEAN = encode_csv()
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "clicks [1].dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        clicks = read_clicks([path], InputSettings(**options))
        return [click for chunk in clicks.iter_chunks() for click in chunk], clicks.report

    return write_and_read


def get_rejected_lines(report):
    return {
        cause: [int(example.place.split()[-1]) for example in rejects.examples]
        for cause, rejects in report.rejects.items()
    }


VARIANTS = {
    "clean": CLEAN,
    "semicolons": encode_csv(delimiter=";"),
    "tabs": encode_csv(delimiter="\t"),
    "quoted": encode_csv(quoting=csv.QUOTE_ALL),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": encode_csv(lineterminator="\r\n"),
    "CR": encode_csv(lineterminator="\r"),
    "header case": CLEAN.replace("visitor_id,item_id,timestamp", "Visitor ID,ItemId,TIMESTAMP"),
    "line break in the header": CLEAN.replace("item_id", '"item\nid"'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "title": "Clicks, by item\nExported today\n\n" + CLEAN,
    "sep line": "sep=;\n" + encode_csv(delimiter=";"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last line end": CLEAN.rstrip(),
    "extra column": encode_csv([row | {"remark": 'two\n"lines"'} for row in ROWS]),
    "unsorted": encode_csv(ROWS[::-1]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": encode_zip(**{"about.txt": "", "data/clicks.csv": CLEAN, "__MACOSX/._clicks.csv": ""}),
    "JSON Lines": "\ufeff" + LINES + "\n",
    "JSON Lines, gzip": gzip.compress(LINES.rstrip().encode()),
    "JSON array": json.dumps(ROWS, indent=2),
    "Parquet": encode_parquet(ROWS),
    "Parquet, gzip": gzip.compress(encode_parquet(ROWS)),
    "Parquet, typed": encode_parquet(
        pl.DataFrame(ROWS).cast({"item_id": pl.Categorical, "timestamp": pl.Datetime("ms", "Asia/Tokyo")})
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_yield_identical_clicks(read_content, variant):
    clicks, report = read_content(VARIANTS[variant])
    assert clicks == EXPECTED
    assert (report.rows, report.rejected) == (len(ROWS), 0)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_must_be_explicit(read_content, encoding):
    with pytest.raises(UserError, match=r"input\.encoding"):
        read_content(CLEAN.encode(encoding))
    assert read_content(CLEAN.encode(encoding), encoding=encoding)[0] == EXPECTED


def test_timestamp_format_may_vary_by_row(read_content):
    times = ["1700000000", T, T * 1000, "2023-11-14T22:13:20Z", "2023-11-14 22:13:20 UTC"]
    times += ["2023-11-15T03:43:20.000+0530"]
    clicks, _ = read_content(
        encode_csv([row | {"timestamp": time} for row, time in zip(ROWS, times, strict=True)])
    )
    assert [(click.item_id, click.timestamp) for click in clicks] == [(item, T) for item in IDS]


def test_separate_date_and_time_columns_are_combined(read_content):
    clicks, _ = read_content("visitor,sku,Date,Time\nv,a,2023-11-14,23:13:20\n", time_zone="Europe/Berlin")
    assert clicks == [Click("a", T, "v")]


def build_csv_with_dates(*dates):
    return encode_csv([{"visitor_id": "v", "item_id": "a", "timestamp": date} for date in dates])


@pytest.mark.parametrize(("proof", "month", "day"), [("25/05/2024", 4, 3), ("5/25/24 9:00 PM", 3, 4)])
def test_unambiguous_date_sets_order_for_all_files(tmp_path, proof, month, day):
    (tmp_path / "a.csv").write_text(build_csv_with_dates("03/04/2024").replace("v,a", "w,a"))
    (tmp_path / "b.csv").write_text(build_csv_with_dates("03/04/2024", proof))
    source = read_clicks([tmp_path])
    expected = datetime(2024, month, day, tzinfo=UTC).timestamp() * 1000
    assert source.collect_frame()["timestamp"].to_list()[:2] == [expected] * 2
    assert (source.report.rows, source.report.rejected) == (3, 0)


@pytest.mark.parametrize("dates", [("03/03/2024", "03/04/2024"), ("13/01/2024", "01/13/2024")])
def test_ambiguous_or_mixed_date_order_raises(read_content, dates):
    with pytest.raises(UserError, match=r"line 3: .*input\.date_order"):
        read_content(build_csv_with_dates(*dates))
    assert read_content(build_csv_with_dates(*dates), date_order="dmy")[0]


def test_pandas_float_ids_are_read_as_integers(read_content):
    clicks, report = read_content(f"visitor_id,item_id,timestamp\n1.0,7.0,{T}\n1.5,,{T}\n1.5,8.0,{T}\n")
    assert [(click.visitor_id, click.item_id) for click in clicks] == [("1.0", "7"), ("1.5", "8")]
    assert "item_id" in report.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN + "v1,00",
        CLEAN + "v1,007,1700000000",
        CLEAN + 'v1,"00',
        CLEAN.encode() + "v1,café".encode()[:-1],
        "\n" + LINES + '{"visitor_id": "v1", "item',
    ],
)
def test_truncated_last_line_is_rejected_once(read_content, content):
    clicks, report = read_content(content)
    assert clicks == EXPECTED
    assert get_rejected_lines(report) == {"cut-off line": [8]}


@pytest.mark.parametrize(
    ("others", "last", "is_cut"),
    [
        (["SKU-1001", "SKU-1002"], "SKU-999", False),
        (["4006381333931", "4006381333932"], "036000291452", False),
        ([str(UUID(int=7**45)), str(UUID(int=7**44))], str(UUID(int=7**43))[:20], True),
    ],
)
def test_last_cell_truncation_is_detected_only_for_fixed_width_values(read_content, others, last, is_cut):
    clicks, report = read_content(
        "\n".join(["visitor_id,timestamp,item_id", *(f"v,{T},{item}" for item in (*others, last))])
    )
    assert (len(clicks), report.rejected) == (3 - is_cut, is_cut)


@pytest.mark.parametrize("write", [encode_csv, encode_parquet, json.dumps])
@pytest.mark.parametrize("spell", ["2023-11-14T22:13:20.000{}Z".format, lambda rest: T * 1000 + rest])
def test_clicks_are_sorted_with_submillisecond_precision(read_content, monkeypatch, write, spell):
    monkeypatch.setattr(tables, "BATCH_ROWS", 2)
    monkeypatch.setattr(source, "RUN_CLICKS", 2)
    rests = [900, 100, 500, 700, 300]
    clicks, _ = read_content(
        write([{"visitor_id": "v", "item_id": rest, "timestamp": spell(rest)} for rest in rests])
    )
    assert clicks == [Click(str(rest), T, "v") for rest in sorted(rests)]


def test_rounded_float32_ids_are_rejected(read_content):
    columns = {"visitor_id": "v", "item_id": [7, 300_000_001, 300_000_002], "timestamp": T}
    clicks, report = read_content(encode_parquet(pl.DataFrame(columns).cast({"item_id": pl.Float32})))
    assert (clicks, get_rejected_lines(report)) == ([Click("7", T, "v")], {"bad item_id": [2, 3]})
    assert "rounded" in report.rejects["bad item_id"].examples[0].reason


@pytest.mark.parametrize(
    ("others", "zeros", "is_person"),
    [
        (range(1, 30), 3, True),
        (range(1, 30), 40, False),
        (range(12_000, 12_030), 1, False),
        (["ann", "bob"], 1, False),
        ([], 5, True),
    ],
)
def test_visitor_0_is_valid_only_among_sequential_ids(read_content, others, zeros, is_person):
    visitors = [*map(str, others), *["0"] * zeros, "guest"]
    rows = [
        {"visitor_id": each, "session_id": n, "item_id": "a", "timestamp": T}
        for n, each in enumerate(visitors)
    ]
    clicks, report = read_content(encode_csv(rows))
    assert [click.visitor_id for click in clicks[-2:]] == ["0" if is_person else None, None]
    assert report.notes[-1].endswith("no visitor: 'guest'." if is_person else "no visitor: '0', 'guest'.")


def test_future_click_is_rejected_and_old_click_is_accepted(read_content):
    clicks, report = read_content(CLEAN + "v,late,2099-01-01T00:00:00Z\nv,early,2001-01-01T00:00:00Z\n")
    assert [click.item_id for click in clicks] == ["early", *IDS]
    assert get_rejected_lines(report) == {"time in the future": [8]}


@pytest.mark.parametrize("block", [7, 2**22])
def test_report_counts_rows_and_locates_rejects(read_content, monkeypatch, block):
    monkeypatch.setattr(files, "BLOCK_BYTES", 50 + block)
    lines = ["Title", "visitor_id,item_id,timestamp,type", f'v,"two\nlines",{T},view', "", f",a,{T},view"]
    lines += [
        f"v,a,{T},add_to_wishlist",
        "v,a",
        f"v,a,{T},view,extra",
        f'v,"a"b,{T},view',
        f"v,b,{T},cart",
        "",
    ]
    clicks, report = read_content("\n".join(lines))
    assert [(click.item_id, click.type) for click in clicks] == [("two\nlines", "view"), ("b", "cart")]
    assert get_rejected_lines(report) == {
        "no visitor_id or session_id": [6],
        "wrong number of cells": [8, 9],
        "bad quoting": [10],
    }
    assert (report.rows, report.accepted, report.skipped, report.rejected) == (7, 2, 1, 4)


def test_invalid_json_lines_are_rejected_individually(read_content):
    clicks, report = read_content(b'// export\n{"item_id": "a"}\n[]\n{broken\n' + LINES.encode())
    assert clicks == EXPECTED
    assert get_rejected_lines(report) == {"not JSON": [1, 4], "no timestamp": [2], "not an object": [3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("visitor_id,item_id,timestamp\n", "no clicks"),
        (CLEAN.replace("item_id", "thing"), r"'visitor_id', 'thing', 'timestamp'.*--set input\.item_id="),
        (CLEAN.replace("visitor_id", "item_id"), "two columns are named 'item_id'"),
        (CLEAN.replace("007", '"007'), "line 2: a quote opens"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        (encode_parquet(ROWS)[:-20], "damaged Parquet"),
        (encode_zip(**{"a.csv": CLEAN, "b.csv": CLEAN}), "holds 2 files"),
        (encode_zip(**{"inner.zip": VARIANTS["zip"]}), "holds another archive"),
        (encode_zip(**{"[Content_Types].xml": ""}), "Save the sheet as CSV"),
        (json.dumps(ROWS)[:-9], "not a valid JSON array"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_raises_descriptive_error(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content)


def test_decimal_columns_preserve_precision(read_content):
    row = {
        "visitor_id": "v",
        "item_id": Decimal(2053013552326770905),
        "timestamp": Decimal(T),
        "price": Decimal("9.50"),
    }
    assert read_content(encode_parquet([row]))[0] == [
        Click("2053013552326770905", T, "v", attributes={"price": "9.50"})
    ]


def test_out_of_range_timestamp_is_rejected(read_content):
    frame = pl.DataFrame([*ROWS, ROWS[0] | {"timestamp": T * 10**6}]).cast({"timestamp": pl.Datetime("ms")})
    clicks, report = read_content(encode_parquet(frame))
    assert (clicks, get_rejected_lines(report)) == (EXPECTED, {"time in the future": [7]})


def test_missing_configured_column_raises(read_content):
    with pytest.raises(UserError, match="no column for session_id 'visit'"):
        read_content(CLEAN, session_id="visit")


def test_oversized_line_raises(read_content, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 100)
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match="a line is longer"):
        read_content(CLEAN + "x" * 1000)


def test_mixed_format_files_merge_into_one_source(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1" / "a.csv").write_text(encode_csv(ROWS[3:]), "utf-8")
    (tmp_path / "b.parquet").write_bytes(encode_parquet(ROWS[:3]))
    (tmp_path / "_SUCCESS").touch()
    clicks = read_clicks([tmp_path])
    assert list(clicks.iter_chunks()) == list(clicks.iter_chunks()) == [EXPECTED]
    assert clicks.digest != read_clicks([tmp_path / "b.parquet"]).digest
    with pytest.raises(UserError, match="does not exist"):
        read_clicks([tmp_path / "absent.csv"])


@pytest.mark.parametrize("distinct_times", [1, 7, 10_000])
def test_external_sort_is_stable(tmp_path, monkeypatch, distinct_times):
    monkeypatch.setattr(tables, "BATCH_ROWS", 100)
    monkeypatch.setattr(source, "RUN_CLICKS", 200)
    rng = random.Random(0)
    rows = [
        {"visitor_id": "v", "item_id": str(n), "timestamp": T + rng.randrange(distinct_times)}
        for n in range(950)
    ]
    (path := tmp_path / "clicks").write_bytes(encode_parquet(rows))
    chunks = list(read_clicks([path]).iter_chunks())
    expected = [Click(**row) for row in sorted(rows, key=lambda row: row["timestamp"])]
    assert [click for chunk in chunks for click in chunk] == expected
    assert max(map(len, chunks)) <= 200


@pytest.mark.parametrize("write", [encode_csv, encode_parquet, json.dumps])
def test_split_and_period_columns_stay_aligned_after_sort(tmp_path, write):
    content = write(
        [row | {"split": "Train" if n < 4 else "TEST", "period": 5 * n} for n, row in enumerate(ROWS)][::-1]
    )
    (path := tmp_path / "clicks").write_bytes(content.encode() if isinstance(content, str) else content)
    clicks = read_clicks([path])
    assert list(clicks.iter_labelled_chunks()) == [(EXPECTED, ["train"] * 4 + ["test"] * 2)]
    assert clicks.collect_frame()["period"].to_list() == [0, 5, 10, 15, 20, 25]


def test_vendor_format_is_detected_in_all_containers(read_content):
    items = [{"item_id": "a", "item_brand": "acme"}]
    event = {"event_name": "view_item", "event_timestamp": T * 1000, "user_pseudo_id": "v", "items": items}
    flat = {key: value for key, value in event.items() if key != "items"} | items[0]
    for content in (
        json.dumps(event),
        encode_parquet([event]),
        encode_csv([event | {"items": json.dumps(items)}]),
    ):
        assert read_content(content)[0] == [Click("a", T, "v", attributes={"brand": "acme"})]
    assert read_content(encode_csv([flat]), format="ga4")[0] == [
        Click("a", T, "v", attributes={"brand": "acme"})
    ]


@pytest.mark.parametrize("library", [pl, pd])
def test_clicks_are_read_from_data_frames(library):
    timestamp = datetime.fromtimestamp(T / 1000, UTC)
    columns = {
        "user_id": [1, None],
        "session_id": [None, "s"],
        "item_id": [7, 8],
        "timestamp": [timestamp] * 2,
    }
    assert read_clicks_from_frame(library.DataFrame(columns)) == [
        Click("7", T, "1", user_id="1"),
        Click("8", T, None, "s"),
    ]
    with pytest.raises(UserError, match="row 2: no item_id"):
        read_clicks_from_frame(library.DataFrame(columns | {"item_id": [7, None]}))


def test_pandas_mixed_type_column_is_accepted():
    frame = pd.DataFrame(
        {"visitor_id": "v", "item_id": ["a", 7], "timestamp": [T / 1000, "2023-11-14T22:13:20Z"]}
    )
    assert read_clicks_from_frame(frame) == [Click("a", T, "v"), Click("7", T, "v")]
