import polars as pl
import pytest

from nextclick.offline.preparation import build_session_frame
from nextclick.settings import load_settings
from nextclick_streams.events import CatalogEntry
from nextclick_streams.readers.report import ReadReport
from nextclick_streams.readers.source import ClickSource
from tests.app.click_files import read_json_lines, run_cli

T = 1_700_000_000_000
DAY = 86_400_000


@pytest.fixture
def raw_clicks_path(tmp_path):
    """A CSV file with one visitor and one session per day for 20 days. The brand changes on day 18."""
    rows = [
        f"ann,{item},{T + day * DAY + position},{'old' if day < 18 else 'new'}"
        for day in range(20)
        for position, item in enumerate(["007", "NA", f"rare{day}"])
    ]
    (path := tmp_path / "raw.csv").write_text("\n".join(["visitor_id,item_id,timestamp,brand", *rows, ""]))
    return path


@pytest.mark.parametrize(("options", "protocol"), [([], "split"), (["--period", "7d"], "periods")])
def test_prepare_output_is_accepted_by_evaluate(raw_clicks_path, tmp_path, options, protocol):
    out, responses_path = tmp_path / "benchmark", tmp_path / "out.jsonl"
    assert run_cli("prepare", raw_clicks_path, "--out", out, *options) == 0
    clicks = pl.read_parquet(out / "clicks.parquet")
    assert set(clicks["item_id"]) == {"007", "NA"}
    assert set(clicks["session_id"].value_counts()["count"]) == {2}
    assert "visitor_id" not in clicks.columns
    assert pl.read_parquet(out / "items.parquet").rows() == [("007", "old"), ("NA", "old")]

    inputs = [out / "clicks.parquet", "--items", out / "items.parquet", "--protocol", protocol]
    assert run_cli("evaluate", *inputs, "--model", "popular", "--out", responses_path) == 0
    positions = [response["position"] for response in read_json_lines(responses_path)]
    assert positions == [1, 2] * (7 if protocol == "split" else 14)


def test_visitors_with_same_session_id_are_not_merged(tmp_path):
    rows = [
        f"{visitor_id},1,{item},{T + day * DAY}"
        for visitor_id, day in (("ann", 0), ("bob", 0), ("cy", 9))
        for item in "ab"
    ]
    (raw := tmp_path / "raw.csv").write_text(
        "\n".join(["visitor_id,session_id,item_id,timestamp", *rows, ""])
    )
    assert run_cli("prepare", raw, "--out", tmp_path, "--min-item-clicks", 1) == 0
    assert pl.read_parquet(tmp_path / "clicks.parquet")["session_id"].n_unique() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fraction", "64"], "1/64"),
        (["--fraction", "1/0"], "1/64"),
        (["--test", "week"], "no duration"),
        (["--test", "30d"], "shorter --test"),
        (["--period", "1d", "--test", "1d"], "Leave out"),
        (["--shift", "abrupt", "--test", "1d"], "Leave out"),
        (["--shift", "abrupt", "--shift-at", "1"], "no session on one side"),
        (["--shift-at", "1/2"], "needs --shift"),
    ],
)
def test_invalid_option_writes_nothing(raw_clicks_path, tmp_path, capsys, options, message):
    assert run_cli("prepare", raw_clicks_path, "--out", tmp_path / "benchmark", *options) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "benchmark").exists()


def test_prepare_never_overwrites_input(raw_clicks_path, tmp_path, capsys):
    before = raw_clicks_path.rename(tmp_path / "clicks.parquet").read_bytes()
    for source in (tmp_path / "clicks.parquet", tmp_path):
        assert run_cli("prepare", source, "--out", tmp_path) == 2
        assert "overwrite" in capsys.readouterr().err
    assert (tmp_path / "clicks.parquet").read_bytes() == before


def test_clicks_with_shared_user_id_are_all_kept(tmp_path):
    rows = [
        f"v{visitor},shared,{item},{T + (visitor // 50) * 9 * DAY + visitor * 1000 + position}"
        for visitor in range(100)
        for position, item in enumerate("abc")
    ]
    (raw := tmp_path / "raw.csv").write_text("\n".join(["visitor_id,user_id,item_id,timestamp", *rows, ""]))
    assert run_cli("prepare", raw, "--out", tmp_path) == 0
    clicks = pl.read_parquet(tmp_path / "clicks.parquet")
    assert (len(clicks), clicks["session_id"].n_unique()) == (300, 100)


@pytest.mark.parametrize(
    ("kind", "expected_by_quarter"),
    [
        ("abrupt", [1, 1, 1, 1]),
        ("partial", [1 / 3] * 4),
        ("gradual", [0.25, 0.75, 1, 1]),
        ("undone", [1, 1, 0, 0]),
    ],
)
def test_shift_permutes_item_ids_of_test_sessions(tmp_path, kind, expected_by_quarter):
    rows = range(7_000)
    original = pl.DataFrame(
        {
            "session_id": [f"s{row // 2}" for row in rows],
            "item_id": [f"i{row % 30}" for row in rows],
            "timestamp": [T + 1000 * row for row in rows],
            "brand": [f"b{row % 30}" for row in rows],
        }
    )
    original.write_csv(raw := tmp_path / "raw.csv")
    assert run_cli("prepare", raw, "--out", tmp_path, "--shift", kind, "--first-clicks", 6_000) == 0
    clicks = pl.read_parquet(tmp_path / "clicks.parquet")
    assert clicks["split"].to_list() == ["train"] * 4_000 + ["test"] * 2_000
    is_changed = (clicks["item_id"] != original["item_id"][:6_000]).to_numpy()
    assert not is_changed[:4_000].any()
    assert is_changed[4_000:].reshape(4, -1).mean(1) == pytest.approx(expected_by_quarter, abs=0.08)
    pairs = pl.DataFrame({"old": original["item_id"][:6_000], "new": clicks["item_id"]}).filter(is_changed)
    assert pairs.n_unique() == pairs["old"].n_unique() == pairs["new"].n_unique()
    assert all(item[1:] == brand[1:] for item, brand in pl.read_parquet(tmp_path / "items.parquet").rows())


def test_aliases_are_resolved_and_repeated_order_lines_are_dropped():
    rows = [
        {"item_id": sku, "timestamp": T + index, "session_id": "s", "type": "purchase", "order_id": "o1"}
        for index, sku in enumerate(["sku-1", "sku-2", "sku-1"])
    ]
    source, settings = ClickSource([pl.DataFrame(rows)], ReadReport()), load_settings()
    frame = build_session_frame(source, [CatalogEntry("bowl", aliases=["sku-1", "sku-2"])], settings)
    assert frame["item_id"].to_list() == ["bowl", "bowl"]
