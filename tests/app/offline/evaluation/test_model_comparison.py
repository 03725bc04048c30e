"""Set-valued protocols, seeds, the best model, exports, several models in a replay, and tuning."""

import json

import polars as pl
import pytest

from nextclick import Recommender, SessionModel
from nextclick.cli.task_options import load_settings_by_name
from nextclick.evaluation import Task, evaluate
from nextclick.offline.evaluation.verdict import find_overall_best, format_verdict
from nextclick.serving.engine import RecommendationEngine
from nextclick.settings import load_settings
from nextclick_streams.errors import UserError
from tests.app.click_files import (
    HOUR,
    START,
    generate_shop_sessions,
    read_json_lines,
    run_and_read_report,
    run_cli,
    write_sessions,
)


class SeedDependentModel(SessionModel):
    """Predicts the next item correctly unless `seed` is a multiple of 3."""

    def learn(self, session):
        pass

    def scores(self, session):
        return {f"i{int(session[-1][1:]) + 1}": 1} if self.seed % 3 else {}


@pytest.fixture(scope="module")
def clicks_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "clicks.csv"
    return write_sessions(path, generate_shop_sessions(400), split=["train"] * 300 + ["test"] * 100)


@pytest.fixture(scope="module")
def three_model_evaluation(clicks_path):
    models = {"=popular_&": "popular", "neighbours": "neighbours", "repeat": "repeat"}
    return evaluate(
        [clicks_path], None, {key: load_settings(model=name) for key, name in models.items()}, seeds=2
    )


def test_recall_is_mean_fraction_of_session_items(tmp_path):
    columns = {"visitor_id": ["ann"] * 3, "split": ["train", "test", "test"]}
    clicks = write_sessions(tmp_path / "clicks.csv", ["ab", "awxyw", "y"], apart=24 * HOUR, **columns)
    result = evaluate([clicks], None, {"popular": load_settings(model="popular")}, Task("return-visit"))
    # y is unknown on day 2, and learned by day 3.
    assert result.metrics("popular")["recall@20"] == pytest.approx((1 / 4 + 1) / 2)
    assert result.compute_interval("popular").mean == pytest.approx((1 / 4 + 1) / 2)


@pytest.mark.parametrize("protocol", ["return-visit", "rest-of-order", "last-item", "new-items"])
def test_protocol_report_matches_written_responses(tmp_path, capsys, protocol):
    columns = {"visitor_id": [f"v{n % 70}" for n in range(200)], "split": ["train"] * 150 + ["test"] * 50}
    sessions = generate_shop_sessions(200)
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, **columns)
    pl.DataFrame({"item_id": sorted({item for items in sessions for item in items})}).write_csv(
        tmp_path / "i.csv"
    )
    options = ("--protocol", protocol, "--items", tmp_path / "i.csv", "--out", tmp_path / "out")
    report = run_and_read_report("evaluate", clicks, "--model", "neighbours", "--new-items", "2$", *options)
    assert f"{protocol} protocol" in capsys.readouterr().out
    responses, slices = read_json_lines(tmp_path / "out"), report["models"]["neighbours"]["slices"]
    assert len(responses) == report["sessions"] * (2 if protocol == "new-items" else 1)
    assert all(response["item_id"] != item["item_id"] for response in responses for item in response["items"])
    if protocol == "new-items":
        assert all(item["item_id"].endswith("2") for item in responses[-1]["items"])
        assert slices["among new"]["hr@20"] > slices["all"]["hr@20"]


def test_day_by_day_protocol_matches_live_recommendations(tmp_path):
    columns = {"visitor_id": [f"v{n % 30}" for n in range(168)], "split": ["train"] * 96 + ["test"] * 72}
    midnight = START // (24 * HOUR) * 24 * HOUR
    clicks = write_sessions(tmp_path / "clicks.csv", generate_shop_sessions(168), start=midnight, **columns)
    options = ("--model", "neighbours", "--protocol", "return-visit", "--out", tmp_path / "out")
    assert run_cli("evaluate", clicks, *options) == 0

    live, expected = Recommender(model="neighbours", rules={"explore": 0}), []
    for day in pl.read_csv(clicks).with_columns(day=pl.col("timestamp") // (24 * HOUR)).partition_by("day"):
        for visitor in day.filter(split="test")["visitor_id"].unique(maintain_order=True):
            expected.append([item.item_id for item in live.recommend(visitor_id=visitor)][:5])
        live.observe(day.drop("day", "split"))
        live.close_sessions()
    assert [
        [item["item_id"] for item in response["items"][:5]] for response in read_json_lines(tmp_path / "out")
    ] == expected


def test_split_protocol_context_contains_only_training_history(tmp_path, monkeypatch):
    columns = {"visitor_id": ["ann", "bob", "ann", "ann"], "split": ["train", "train", "test", "test"]}
    clicks = write_sessions(tmp_path / "clicks.csv", ["ab", "cd", "ef", "gh"], **columns)
    rank_batch, requests = RecommendationEngine.rank_batch, []
    monkeypatch.setattr(
        RecommendationEngine,
        "rank_batch",
        lambda engine, version, batch: requests.extend(batch) or rank_batch(engine, version, batch),
    )
    evaluate([clicks], None, {"popular": load_settings(model="popular")})
    actual = [("".join(context.history.items), "".join(context.items)) for _, context in requests]
    assert actual == [("ab", "e"), ("ab", "g")]


def test_seed_variance_is_not_reported_as_significant(tmp_path):
    sessions = [[f"i{n}", f"i{n + 1}"] for n in range(200)] * 2
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, split=["train"] * 200 + ["test"] * 200)
    models = {f"seed {seed}": load_settings(model=SeedDependentModel, seed=seed) for seed in (0, 1)}
    once, thrice = (evaluate([clicks], None, models, seeds=seeds).report()["best"] for seeds in (1, 3))
    assert once["low"] > 0.5 and once["significant"] is None
    assert thrice["low"] < 0 < thrice["high"] and thrice["significant"] is False


def test_report_names_input_and_compares_top_two_models(clicks_path, three_model_evaluation):
    report = three_model_evaluation.report()
    assert report["data"]["files"] == [f"{clicks_path.parent.name}/clicks.csv"]
    by_hit_rate = sorted(report["models"], key=lambda name: -report["models"][name]["metrics"]["hr@20"])
    assert [report["best"]["model"], report["best"]["against"]] == by_hit_rate[:2]
    assert report["best"]["model"] == "neighbours" and report["best"]["significant"]


def test_frame_csv_and_latex_exports_escape_model_names(three_model_evaluation):
    frame, hit_rate = three_model_evaluation.frame(), three_model_evaluation.metrics("neighbours")["hr@20"]
    row = frame.row(by_predicate=(pl.col("model") == "neighbours") & (pl.col("slice") == "all"), named=True)
    assert row["hr@20_low"] < row["hr@20"] == hit_rate < row["hr@20_high"]
    table = pl.read_csv(three_model_evaluation.to_csv().encode())
    assert table.shape == frame.shape and table["model"][0] == "'=popular_&"
    latex = three_model_evaluation.to_latex()
    assert "\n=popular\\_\\& & " in latex and f"\\textbf{{{100 * hit_rate:.2f}}}$^*$" in latex
    assert latex.count(r"{\scriptsize$\pm$0.00}") == 27 and "$^\\dagger$" in latex.split("=popular")[1]


def test_evaluate_marks_best_model_and_writes_csv_and_latex(clicks_path, tmp_path, capsys):
    files = ("--csv", tmp_path / "r.csv", "--latex", tmp_path / "r.tex")
    assert run_cli("evaluate", clicks_path, "--model", "popular,neighbours", *files) == 0
    printed = capsys.readouterr().out
    assert "neighbours (best)" in printed and "significant" not in printed
    assert set(pl.read_csv(tmp_path / "r.csv")["model"]) == {"popular", "neighbours"}
    assert "$^*$" not in (tmp_path / "r.tex").read_text()


def test_replay_comparison_matches_individual_replays(clicks_path):
    together = run_and_read_report("replay", clicks_path, "--model", "popular", "--model", "neighbours")
    assert together["best"]["model"] == "neighbours"
    for name, model in together["models"].items():
        alone = run_and_read_report("replay", clicks_path, "--model", name)
        assert alone["targets"] == together["targets"]
        assert alone["metrics"]["mrr@20"] == pytest.approx(model["metrics"]["mrr@20"])


def test_replay_comparison_treats_items_as_full_catalog(tmp_path):
    clicks = write_sessions(tmp_path / "clicks.csv", [["sold", "gone", "lost", "also sold"]] * 50)
    (items := tmp_path / "items.csv").write_text("item_id,brand\nsold,x\nalso sold,y\n")
    options = ("--items", items, "--model", "popular,neighbours", "--out", out := tmp_path / "out.jsonl")
    assert run_cli("replay", clicks, *options) == 0
    assert {item["item_id"] for response in read_json_lines(out) for item in response["items"]} == {
        "sold",
        "also sold",
    }


def test_replay_comparison_rejects_rule_with_unknown_attribute(clicks_path, tmp_path, capsys):
    (items := tmp_path / "items.csv").write_text("item_id,brand\na,x\n")
    options = ("--items", items, "--model", "popular,neighbours", "--set", "rules.max_per.brnd=1")
    assert run_cli("replay", clicks_path, *options) == 2
    assert "did you mean 'brand'" in capsys.readouterr().err


def test_manifest_hash_distinguishes_catalog_directories(tmp_path):
    clicks, hashes = write_sessions(tmp_path / "clicks.csv", [["a", "b"]] * 3), set()
    (items := tmp_path / "items").mkdir()
    for item_id in "ab":
        (items / f"{item_id}.csv").write_text(f"item_id,brand\n{item_id},x\n")
        hashes.add(
            run_and_read_report("replay", clicks, "--items", items, "--model", "popular")["manifest"][
                "items_hash"
            ]
        )
    assert len(hashes) == 2


def test_tuning_ignores_test_split_and_output_reproduces_score(clicks_path, tmp_path, capsys):
    pl.read_csv(clicks_path).filter(split="train").write_csv(train := tmp_path / "train.csv")
    options = ("--model", "neighbours", "--trials", 3, "--search", "model.neighbours=1..20", "--json")
    printed = []
    for path in (clicks_path, train):
        assert run_cli("tune", path, *options, "--out", tmp_path / "best.toml") == 0
        printed.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert printed[0] == printed[1] and len({trial["score"] for trial in printed[0]}) > 1
    report = run_and_read_report("evaluate", train, "--validation", "--config", tmp_path / "best.toml")
    assert report["models"]["neighbours"]["metrics"]["hr@20"] == printed[0][0]["score"]


@pytest.mark.parametrize(
    ("search", "cause"),
    [("k=1..5", "are tuned"), ("model.neighbours=9..2", "no range"), ("model.neighbors=1,2", "did you mean")],
)
def test_invalid_search_option_reports_cause(clicks_path, capsys, search, cause):
    assert run_cli("tune", clicks_path, "--search", search) == 2
    assert cause in capsys.readouterr().err


def test_plugin_is_scored_on_its_own_items_and_padded_lists_are_separate(clicks_path):
    models = {
        "empty": load_settings(model=SeedDependentModel, seed=0),
        "popular": load_settings(model="popular"),
    }
    evaluation = evaluate([clicks_path], None, models)
    empty, popular = evaluation.report()["models"].values()
    assert empty["metrics"]["hr@20"] == empty["lists"]["coverage@20"] == 0
    assert empty["padded"]["hr@20"] == popular["metrics"]["hr@20"] > 0 and popular["padded"] is None


@pytest.mark.parametrize(
    ("second", "significant", "expected_text", "expected_best"),
    [
        ((0.4, 0.1), True, "a leads b by 10.00 points of HR@20. That is significant.", "a"),
        ((0.4, 0.1), False, "not significant, so they tie.", None),
        ((0.4, 0.3), True, "HR@20 and MRR@20 disagree: b leads on MRR@20.", None),
        ((0.5, 0.2), False, "a and b tie on HR@20.", None),
        ((0.5, 0.3), False, "a and b tie on HR@20. b leads on MRR@20.", None),
    ],
)
def test_verdict_reports_ties_and_disagreement(second, significant, expected_text, expected_best):
    metrics = ["hr@20", "mrr@20"]
    values = {"a": (0.5, 0.2), "b": second}
    report = {
        "headline": metrics,
        "seeds": 2,
        "models": {name: {"metrics": dict(zip(metrics, pair, strict=True))} for name, pair in values.items()},
        "best": {
            "model": "a",
            "against": "b",
            "mean": 0.5 - second[0],
            "low": None,
            "significant": significant,
        },
    }
    assert format_verdict(report).endswith(expected_text)
    assert find_overall_best(report) == expected_best


@pytest.mark.parametrize(
    "assignment",
    [
        'catalog.attributes=["brand", "shoe size"]',
        "catalog.attributes=['brand','shoe size']",
        """'catalog.attributes=["brand", "shoe size"]'""",
    ],
)
def test_model_argument_accepts_toml_array(assignment):
    (settings,) = load_settings_by_name([f"fapat {assignment} k=7"], None, {}, []).values()
    assert (settings.model.name, list(settings.catalog.attributes), settings.k) == (
        "fapat",
        ["brand", "shoe size"],
        7,
    )
    with pytest.raises(UserError, match="cannot be read"):
        load_settings_by_name([f"fapat {assignment[:-1]}"], None, {}, [])


def test_replay_comparison_orders_online_nightly_and_frozen(tmp_path):
    # Each day has new items, so only what is learned on the same day can hit.
    sessions = [[f"a{n // 24}-{n % 3}", f"b{n // 24}-{n % 3}"] for n in range(24 * 6)]
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, start=START // (24 * HOUR) * 24 * HOUR)
    models = ["neighbours", "neighbours learning.update_every=1d", "neighbours learning.freeze_after=2d"]
    report = run_and_read_report("replay", clicks, "--set=k=1", *(f"--model={model}" for model in models))
    timeline = report["over_time"]
    online, nightly, frozen = (timeline["models"][model]["hr@1"] for model in models)
    assert (timeline["span_ms"], timeline["targets"]) == (24 * HOUR, [24] * 6)
    assert min(online) > 0.3 and max(nightly[1:]) == max(frozen[2:]) == 0 and frozen[0] == online[0]
    assert sum(online) / 6 == pytest.approx(report["models"]["neighbours"]["metrics"]["hr@1"])
    assert all(row["high"] < 0 for row in report["comparisons"])


def test_next_cart_matches_replay_with_seen_items_excluded(tmp_path):
    sessions = generate_shop_sessions(200)
    path = write_sessions(tmp_path / "clicks.csv", sessions, split=["train"] * 150 + ["test"] * 50)
    is_last = pl.int_range(pl.len()).over("session_id") == pl.len().over("session_id") - 1
    pl.read_csv(path).with_columns(
        type=pl.when(is_last).then(pl.lit("cart")).otherwise(pl.lit("view"))
    ).write_csv(path)
    common = (path, "--model", "neighbours", "--out")
    assert (
        run_cli("evaluate", *common, tmp_path / "queries", "--protocol", "next-cart", "--goal", "view") == 0
    )
    assert (
        run_cli("replay", *common, tmp_path / "replay", "--exclude", "seen", "--set", "rules.explore=0") == 0
    )
    queried, replayed = (
        {(line["session_id"], line["position"]): line["items"] for line in read_json_lines(tmp_path / name)}
        for name in ("queries", "replay")
    )
    assert len(queried) > 50 and queried.items() <= replayed.items()
