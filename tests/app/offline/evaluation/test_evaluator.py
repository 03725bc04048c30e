import json

import polars as pl
import pytest

from nextclick.config import load_settings
from nextclick.evaluation import Task, evaluate
from nextclick.offline.evaluation import evaluator
from nextclick.offline.evaluation.targets import EvaluationTargets
from nextclick_simulator.datasets import read_clicks
from nextclick_simulator.protocols import ClickLog
from tests.app.click_files import (
    START,
    generate_shop_sessions,
    read_json_lines,
    run_and_read_report,
    run_cli,
    write_sessions,
    write_shop_items,
)


@pytest.fixture
def clicks_path(tmp_path):
    return write_sessions(
        tmp_path / "clicks.csv", generate_shop_sessions(500), split=["train"] * 400 + ["test"] * 100
    )


@pytest.mark.parametrize("clicks_per_call", [1, 2, 1_000])
def test_rank_metrics_are_independent_of_batch_size(tmp_path, monkeypatch, clicks_per_call):
    monkeypatch.setattr(evaluator, "ITEMS_PER_CALL", 20 * clicks_per_call)
    clicks = write_sessions(tmp_path / "clicks.csv", ["aaaabbbccd", "dacz"], split=["train", "test"])
    model = run_and_read_report("evaluate", clicks, "--model", "popular")["models"]["popular"]
    assert model["metrics"]["hr@5"] == pytest.approx(2 / 3)
    assert model["metrics"]["mrr@5"] == pytest.approx(4 / 9)
    assert model["lists"]["coverage@20"] == pytest.approx(4 / 5)
    assert model["next"]["3"]["recall@10"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


def test_report_contains_slice_and_attribute_metrics(tmp_path):
    clicks = write_sessions(tmp_path / "clicks.csv", ["aaaaaabbbn", "abaznn"], split=["train", "test"])
    (tmp_path / "items.csv").write_text("item_id,colour\na,red\nb,blue\nn,blue\nz,red\n")
    model = run_and_read_report("evaluate", clicks, "--model", "popular", "--items", tmp_path / "items.csv")[
        "models"
    ]["popular"]
    assert {name: actual["targets"] for name, actual in model["slices"].items()} == {
        **{"all": 5, "repeat": 2, "non-repeat": 3, "new item": 2, "unseen item": 1},
        **{"length 1": 1, "length 2": 1, "length 3-4": 2, "length 5-9": 1, "length 10+": 0},
    }
    assert (model["slices"]["unseen item"]["mrr@20"], model["slices"]["length 10+"]["hr@20"]) == (1 / 4, None)
    # Every list is red, blue, blue, and the red item that is only in the catalogue. The targets are blue, red, red,
    # blue, blue.
    assert model["attributes"]["colour"] == pytest.approx({"hr@10": 1, "mrr@10": 0.7, "diversity@20": 2 / 3})


def test_periods_are_tested_before_training_and_weighted_equally(tmp_path):
    sessions = ["ab", "a", "axb", "c", "c", "c", "c", "acccc", "cy"]
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, period=[8, 8, 9, 9, 9, 9, 9, 10, 10])
    report = run_and_read_report(
        "evaluate", clicks, "--protocol", "periods", "--model", "popular", "--out", tmp_path / "out"
    )
    model = report["models"]["popular"]
    # x, c and y are new in their periods, so they are removed there; c ranks first once it is learned.
    assert [(p["period"], p["targets"], p["mrr@20"]) for p in model["periods"]] == [
        ("9", 1, 0.5),
        ("10", 4, 1),
    ]
    assert model["metrics"]["mrr@20"] == model["intervals"]["mrr@20"]["mean"] == 0.75
    assert "".join(response["item_id"] for response in read_json_lines(tmp_path / "out")) == "abaccccc"


def test_output_contains_response_per_test_click_in_input_order(tmp_path):
    splits = ["train"] * 200 + ["test"] * 50
    clicks = write_sessions(tmp_path / "clicks.csv", generate_shop_sessions(250), apart=1_700, split=splits)
    report = run_and_read_report("evaluate", clicks, "--model", "neighbours", "--out", tmp_path / "out")
    responses = read_json_lines(tmp_path / "out")
    tested = pl.read_csv(clicks).filter(split="test").sort("timestamp", maintain_order=True).drop("split")
    assert [(a["session_id"], a["item_id"], a["timestamp"]) for a in responses] == tested.rows()
    listed = {
        (a["session_id"], a["position"] + 1): [item["item_id"] for item in a["items"]] for a in responses
    }
    hits = [a["item_id"] in listed[a["session_id"], a["position"]] for a in responses if a["position"] > 1]
    assert report["models"]["neighbours"]["metrics"]["hr@20"] == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
def test_responses_are_independent_of_batching_and_later_clicks(tmp_path, model):
    sessions, responses = generate_shop_sessions(340), []
    items, probe = write_shop_items(tmp_path / "items.csv"), max(sessions[300:], key=len)
    for tested in ([probe[:4]], [*sessions[300:], probe]):
        splits = ["train"] * 300 + ["test"] * len(tested)
        clicks = write_sessions(tmp_path / "clicks.csv", sessions[:300] + tested, split=splits)
        options = ("--model", f"{model} model.max_epochs=1", "--items", items, "--out", tmp_path / "out")
        assert run_cli("evaluate", clicks, *options) == 0
        responses.append(
            [
                item
                for response in read_json_lines(tmp_path / "out")[-len(tested[-1]) :][:4]
                for item in response["items"]
            ]
        )
    alone, batched = responses
    assert [item["item_id"] for item in alone] == [item["item_id"] for item in batched]
    assert [item["score"] for item in alone] == pytest.approx([item["score"] for item in batched], abs=1e-5)


def test_models_are_compared_with_first_model(clicks_path, tmp_path, capsys):
    plain = "popular catalog.attributes=[]"
    options = (
        "--model",
        "popular,neighbours",
        "--model",
        plain,
        "--items",
        write_shop_items(tmp_path / "items.csv"),
    )
    report = run_and_read_report("evaluate", clicks_path, *options)
    assert "Difference from popular" in capsys.readouterr().out
    gains = {
        row["model"]: row
        for row in report["comparisons"]
        if (row["slice"], row["metric"]) == ("all", "hr@20")
    }
    assert 0 < gains["neighbours"]["low"] < gains["neighbours"]["mean"] < gains["neighbours"]["high"]
    assert gains[plain]["low"] == gains[plain]["high"] == 0
    # A model without attributes has no patterns, but still gets attribute metrics.
    models = report["models"]
    assert models["popular"]["patterns"]["category"]["density"] >= 1 and not models[plain]["patterns"]
    attribute_metrics = [models[name]["attributes"]["category"] for name in (plain, "popular")]
    assert attribute_metrics[0] == pytest.approx(attribute_metrics[1], abs=0.01)


def test_json_output_is_deterministic_report(clicks_path, capsys):
    reports = []
    for _ in range(2):
        assert run_cli("evaluate", clicks_path, "--model", "neighbours", "--json") == 0
        reports.append(json.loads(capsys.readouterr().out))
        del reports[-1]["models"]["neighbours"]["seconds"]
    assert reports[0] == reports[1]
    assert reports[0]["manifest"]["settings"]["neighbours"]["rules"]["exclude"] == "none"


def test_clicks_without_session_ids_are_sessionized(clicks_path, tmp_path):
    frame, by_visitor = pl.read_csv(clicks_path), tmp_path / "visitors.csv"
    frame.with_columns(visitor_id=pl.lit("v")).drop("session_id").write_csv(by_visitor)
    first, second = (
        run_and_read_report("evaluate", path, "--model", "repeat") for path in (clicks_path, by_visitor)
    )
    assert first["models"]["repeat"]["slices"] == second["models"]["repeat"]["slices"]


def test_state_option_saves_model_and_rejects_existing_state(clicks_path, tmp_path, capsys):
    options = (
        "--model",
        "neighbours",
        "--items",
        write_shop_items(tmp_path / "items.csv"),
        "--state",
        tmp_path / "s",
    )
    patterns = run_and_read_report("evaluate", clicks_path, *options)["models"]["neighbours"]["patterns"]
    capsys.readouterr()
    assert run_cli("patterns", "--state", tmp_path / "s", "--attribute", "category", "--json") == 0
    assert len(capsys.readouterr().out.splitlines()) == patterns["category"]["compact"] > 0
    assert run_cli("evaluate", clicks_path, *options) == 2
    assert "already holds a model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({}, [], "needs a `split` column"),
        ({"split": ["train", "test"]}, ["--protocol", "periods"], "needs a `period` column"),
        ({"split": ["train", "holdout"]}, [], "'holdout'"),
        ({"split": ["train", None]}, [], "empty `split`"),
        ({"split": ["train", "train"]}, [], "nothing to test on"),
        ({"split": ["test", "test"]}, [], "nothing to learn from"),
        ({"period": [1, 1]}, ["--protocol", "periods"], "the clicks have 1"),
        ({"period": [1, 2]}, ["--protocol", "periods"], "nothing to test on"),
        ({"split": ["train", "test"]}, ["--model", "fapet"], "fapat"),
        ({"split": ["train", "test"]}, ["--exclude", "seen"], "excludes nothing"),
    ],
)
def test_invalid_input_reports_cause_and_writes_nothing(tmp_path, capsys, columns, options, cause):
    clicks = write_sessions(tmp_path / "clicks.csv", ["ab", "cd"], **columns)
    assert run_cli("evaluate", clicks, "--model", "popular", "--report", tmp_path / "report", *options) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["clicks.csv"]


@pytest.mark.parametrize(
    ("name", "learned", "tested"),
    [("diginetica", 719_470, 60_858), ("tmall", 351_268, 25_898), ("yoochoose64", 369_859, 55_898)],
)
def test_public_splits_match_published_target_counts(data_directory, name, learned, tested):
    targets = EvaluationTargets.from_rounds(
        ClickLog(read_clicks([data_directory / name / "clicks.parquet"]).collect_frame()).build_rounds(
            Task()
        ),
        Task(),
    )
    assert (targets.training_target_count, len(targets.sessions)) == (learned, tested)


@pytest.mark.parametrize("command", ["replay", "evaluate"])
def test_metrics_omit_cutoffs_above_k(clicks_path, tmp_path, capsys, command):
    options = ("--model", "repeat", "--set", "k=3", "--html", tmp_path / "page.html")
    assert run_cli(command, clicks_path, "--items", write_shop_items(tmp_path / "items.csv"), *options) == 0
    printed = capsys.readouterr().out
    assert "HR@3" in printed and "@10" not in printed and "@20" not in printed


def test_visitors_with_same_session_id_are_not_merged(tmp_path):
    rows = [
        (f"v{n}", "1", f"i{n}", 10_000 + 1_000 * step + n, "test") for step in range(5) for n in range(10)
    ]
    columns = ["visitor_id", "session_id", "item_id", "timestamp", "split"]
    frame = pl.DataFrame([("v", "0", "x", 0, "train"), *rows], columns, orient="row")
    frame.with_columns(pl.col("timestamp") + START).write_csv(clicks := tmp_path / "clicks.csv")
    evaluated = run_and_read_report("evaluate", clicks, "--model", "repeat")
    assert (evaluated["targets"], evaluated["models"]["repeat"]["metrics"]["hr@5"]) == (40, 1)
    replayed = run_and_read_report("replay", clicks, "--model", "repeat", "--exclude", "none")
    assert (replayed["targets"], replayed["metrics"]["hr@5"]) == (40, 1)


def test_periods_are_ordered_by_label_not_start_time(tmp_path):
    clicks = write_sessions(tmp_path / "clicks.csv", ["ab"] * 4, period=[2, 16, 13, 16])
    report = run_and_read_report("evaluate", clicks, "--protocol", "periods", "--model", "popular")
    assert [period["period"] for period in report["models"]["popular"]["periods"]] == ["13", "16"]


def test_evaluation_ignores_rules_variants_availability_and_exploration(clicks_path, tmp_path):
    items = write_shop_items(tmp_path / "items.csv")
    pl.read_csv(items).with_columns(available=False).write_csv(sold_out := tmp_path / "sold-out.csv")
    shop = {"rules": {"exclude": "seen", "explore": 0.2}, "variants": {"b": {"share": 1, "model": "popular"}}}
    plain, ruled = (
        evaluate([clicks_path], catalogue, {"m": load_settings(model="neighbours", **settings)}, "split")
        for catalogue, settings in ((items, {}), (sold_out, shop))
    )
    assert plain.models["m"].ranks.any()
    assert plain.models["m"].ranks.tolist() == ruled.models["m"].ranks.tolist()


@pytest.mark.parametrize("command", ["replay", "evaluate"])
def test_carts_and_purchases_have_separate_metrics(tmp_path, command):
    clicks = write_sessions(tmp_path / "clicks.csv", ["ab", "abazb"], split=["train", "test"])
    types = pl.Series(["view", "view", "view", "view", "purchase", "purchase", "cart"])
    pl.read_csv(clicks).with_columns(type=types).write_csv(clicks)
    report = run_and_read_report(command, clicks, "--model", "repeat")
    if command == "replay":
        actual = {
            name: (type_report["targets"], type_report["metrics"]["hr@5"])
            for name, type_report in report["by_type"].items()
        }
    else:
        slices = report["models"]["repeat"]["slices"]
        actual = {name: (slices[name]["targets"], slices[name]["hr@5"]) for name in ("cart", "purchase")}
    assert actual == {"cart": (1, 1), "purchase": (2, 0.5)}
