import csv

import httpx
import polars as pl
import pytest

from nextclick import CatalogEntry
from nextclick.cli import main
from tests.app.sample_data import DAY, START, make_clicks, start_server_process, train_recommender

PLACEMENTS = {
    "email": {"k": 4, "rules": {"pin": {"i25": 2}, "diversity": 0.3}},
    "product": {"kind": "similar", "k": 3},
}
VARIANTS = {"acme": {"share": 0.5, "rules": {"only": {"brand": "acme"}}}}
READERS = {"parquet": pl.read_parquet, "csv": pl.read_csv, "jsonl": pl.read_ndjson}


@pytest.fixture
def recommender(tmp_path):
    recommender = train_recommender(placements=PLACEMENTS, variants=VARIANTS)
    recommender.observe(make_clicks("browsing", ["i3", "i4"], START + DAY))
    recommender.upsert_items([CatalogEntry("i6", available=False), CatalogEntry("i7", deleted=True)])
    recommender.save(tmp_path / "state")
    return recommender


def run_export(tmp_path, name, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["export", "--state", str(tmp_path / "state"), "--out", str(tmp_path / name), *arguments])
    return exit_info.value.code


def group_lists(frame, key):
    lists = frame.partition_by(key, as_dict=True)
    assert all(rows["rank"].to_list() == list(range(1, len(rows) + 1)) for rows in lists.values())
    return {name: rows["item_id", "score", "reason"].rows() for (name,), rows in lists.items()}


@pytest.mark.parametrize("suffix", READERS)
def test_visitor_lists_equal_single_requests(recommender, tmp_path, suffix, monkeypatch, capsys):
    monkeypatch.setattr("nextclick.export.lists._BATCH_SIZE", 16)
    assert run_export(tmp_path, f"out.{suffix}", "--placement", "email") == 0
    frame = READERS[suffix](tmp_path / f"out.{suffix}")
    assert frame.columns == ["visitor_id", "rank", "item_id", "score", "reason"]
    assert group_lists(frame, "visitor_id") == {
        visitor_id: [
            (item.item_id, item.score, item.reason)
            for item in recommender.recommend(visitor_id=visitor_id, placement="email")
        ]
        for visitor_id in ["browsing", *(f"v{n}" for n in range(60))]
    }
    assert "Exporting: 61 visitors" in capsys.readouterr().err


def test_item_lists_cover_out_of_stock_but_not_deleted_items(recommender, tmp_path):
    assert (
        run_export(
            tmp_path, "out.parquet", "--items", "--placement", "product", "--k", "2", "--fields", "price"
        )
        == 0
    )
    frame = pl.read_parquet(tmp_path / "out.parquet")
    assert group_lists(frame, "source_item_id") == {
        f"i{n}": [
            (item.item_id, item.score, item.reason)
            for item in recommender.recommend([f"i{n}"], 2, kind="similar")
        ]
        for n in range(30)
        if n != 7
    }
    assert all(price == str(10 * int(item_id[1:])) for item_id, price in frame["item_id", "price"].rows())


def test_export_beside_a_running_server_equals_its_responses(recommender, tmp_path):
    with (
        start_server_process(tmp_path / "state") as (_, url),
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        client.post("/clicks", json=make_clicks("new", ["i9"], START + DAY + 5000)).raise_for_status()
        client.post("/catalog", json=[{"item_id": "i1", "available": False}]).raise_for_status()
        assert run_export(tmp_path, "out.jsonl", "--k", "5") == 0
        lists = group_lists(pl.read_ndjson(tmp_path / "out.jsonl"), "visitor_id")
        for visitor_id in ("new", "browsing", "v0", "v1", "v2"):
            items = client.get("/recommendations", params={"visitor_id": visitor_id, "k": 5}).json()["items"]
            assert lists[visitor_id] == [(item["item_id"], item["score"], item["reason"]) for item in items]


def test_csv_cells_are_never_formulas(tmp_path):
    recommender = train_recommender(rules={"pin": {"+1": 1}}, k=1)
    recommender.upsert_items({"item_id": "+1", "title": '@SUM(1,"2")\nline'})
    recommender.observe(make_clicks("=cmd|' /C calc'!A0", ["i3"], START + DAY))
    recommender.save(tmp_path / "state")
    assert run_export(tmp_path, "out.csv", "--fields", "title") == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = {row["visitor_id"]: (row["item_id"], row["title"]) for row in csv.DictReader(file)}
    assert rows["'=cmd|' /C calc'!A0"] == ("'+1", '\'@SUM(1,"2")\nline')


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("out.xlsx", [], ".parquet, .csv or .jsonl"),
        ("out.csv", ["--placement", "emial"], "did you mean 'email'"),
        ("out.csv", ["--fields", "colour"], "brand, category, price"),
        ("out.csv", ["--kafka", "unused"], "either --state"),
    ],
)
def test_invalid_export_keeps_the_existing_file(recommender, tmp_path, capsys, name, arguments, message):
    (tmp_path / name).write_text("earlier")
    assert run_export(tmp_path, name, *arguments) == 2
    assert message in capsys.readouterr().err and (tmp_path / name).read_text() == "earlier"
