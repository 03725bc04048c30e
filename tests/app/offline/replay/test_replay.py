import hashlib
import json
import os
import signal
import threading

import numpy as np
import polars as pl
import pytest

from nextclick import Recommender
from nextclick.learning import deduplication
from nextclick.offline.replay import checkpointing
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.models.baselines import RepeatModel
from tests.app.click_files import (
    HOUR,
    START,
    generate_random_sessions,
    generate_shop_sessions,
    read_json_lines,
    run_and_read_report,
    run_cli,
    write_sessions,
    write_shop_items,
)

MINUTE = 60_000


@pytest.fixture
def clicks_path(tmp_path):
    return write_sessions(tmp_path / "clicks.csv", generate_shop_sessions(300), apart=MINUTE)


def test_replay_writes_ordered_response_per_click_and_progress_to_stderr(clicks_path, tmp_path, capsys):
    out, page = tmp_path / "new" / "out.jsonl", tmp_path / "page.html"
    items = write_shop_items(tmp_path / "items.csv")
    report = run_and_read_report(
        "replay", clicks_path, "--items", items, "--model", "neighbours", "--out", out, "--html", page
    )
    responses = read_json_lines(out)
    assert [(a["session_id"], a["item_id"], a["timestamp"]) for a in responses] == pl.read_csv(
        clicks_path
    ).rows()
    assert all(len(response["items"]) == 20 for response in responses)
    assert report["clicks"] == report["targets"] + report["excluded_targets"] + 300 == len(responses)
    assert report["metrics"]["hr@20"] > report["baseline"]["hr@20"]
    assert sum(point["targets"] for point in report["over_time"]["model"]) == report["targets"]
    assert report["patterns"]["category"] > 0 and "trainers" in page.read_text()
    printed = capsys.readouterr()
    assert "Replaying" in printed.err and "Replaying" not in printed.out and "NDCG@20" in printed.out


@pytest.mark.parametrize("model", ["hybrid", "cspm"])
def test_periodic_saves_do_not_change_responses(clicks_path, tmp_path, monkeypatch, model):
    monkeypatch.setattr(checkpointing, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpointing, "MAX_SAVE_TIME_FRACTION", 1e9)
    command = "replay", clicks_path, "--items", write_shop_items(tmp_path / "items.csv"), "--model", model
    run_and_read_report(*command, "--out", tmp_path / "plain.jsonl")
    run_and_read_report(*command, "--out", tmp_path / "saving.jsonl", "--state", tmp_path / "state")
    assert read_json_lines(tmp_path / "saving.jsonl") == read_json_lines(tmp_path / "plain.jsonl")


def test_report_metrics_match_written_responses(tmp_path):
    splits = ["train"] * 200 + ["test"] * 100
    clicks = write_sessions(tmp_path / "clicks.csv", generate_shop_sessions(300), split=splits)
    report = run_and_read_report(
        "replay", clicks, "--model", "neighbours", "--exclude", "none", "--out", tmp_path / "out"
    )
    reciprocals, last = {"train": [], "test": []}, {}
    for response, split in zip(read_json_lines(tmp_path / "out"), pl.read_csv(clicks)["split"], strict=True):
        if (listed := last.get(response["session_id"])) is not None:
            reciprocals[split].append(
                1 / (listed.index(response["item_id"]) + 1) if response["item_id"] in listed else 0
            )
        last[response["session_id"]] = [item["item_id"] for item in response["items"]]
    assert report["metrics"]["mrr@20"] == pytest.approx(np.mean(reciprocals["train"] + reciprocals["test"]))
    assert report["test"]["metrics"]["mrr@20"] == pytest.approx(np.mean(reciprocals["test"]))
    assert report["test"]["targets"] == len(reciprocals["test"])


@pytest.mark.parametrize(("exclude", "excluded"), [("none", 0), ("current", 1), ("seen", 2)])
def test_excluded_targets_are_counted_separately(tmp_path, exclude, excluded):
    clicks = write_sessions(tmp_path / "clicks.csv", ["aabac"])
    report = run_and_read_report("replay", clicks, "--model", "repeat", "--exclude", exclude)
    assert (report["excluded_targets"], report["targets"]) == (excluded, 4 - excluded)


def test_unseen_target_counts_as_miss(tmp_path):
    # Each click carries its item's attributes, which must not add the item to an earlier response's fallback.
    sessions = [[f"{n}-{step}" for step in range(3)] for n in range(40)]
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, category=["shoes"] * 40)
    report = run_and_read_report("replay", clicks, "--model", "neighbours")
    assert (report["targets"], report["metrics"]["hr@20"], report["baseline"]["hr@20"]) == (80, 0, 0)


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
def test_later_clicks_do_not_affect_earlier_responses(clicks_path, tmp_path, model):
    cutoff_time, frame = START + 222 * MINUTE + 1_500, pl.read_csv(clicks_path)
    later = frame.filter(pl.col("timestamp") > cutoff_time).with_columns(
        pl.col("item_id").reverse() + "x", pl.col("timestamp") + 5 * HOUR
    )
    changed = tmp_path / "changed.csv"
    pl.concat([frame.filter(pl.col("timestamp") <= cutoff_time), later[::2]]).write_csv(changed)
    items, responses = write_shop_items(tmp_path / "items.csv"), []
    for path in (clicks_path, changed):
        assert run_cli("replay", path, "--items", items, "--model", model, "--out", tmp_path / "out") == 0
        responses.append(
            [
                response
                for response in read_json_lines(tmp_path / "out")
                if response["timestamp"] <= cutoff_time
            ]
        )
    assert len(responses[0]) > 1_000 and responses[0] == responses[1]


def test_same_seed_gives_identical_output_and_manifest(clicks_path, tmp_path):
    items = write_shop_items(tmp_path / "items.csv")
    first, second = (
        run_and_read_report("replay", clicks_path, "--items", items, "--seed", 7, "--out", tmp_path / name)
        | {"seconds": 0}
        for name in "ab"
    )
    assert first == second and (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    manifest = first["manifest"]
    assert manifest["data_hash"] == hashlib.sha256(clicks_path.read_bytes()).hexdigest()
    assert manifest["items_hash"] == hashlib.sha256(items.read_bytes()).hexdigest()
    assert (manifest["settings"]["seed"], manifest["settings"]["model"]["name"]) == (7, "hybrid")
    assert manifest["versions"]["numpy"] == np.__version__


def assert_at_chance(report, items):
    chance = 20 / items
    assert report["metrics"]["hr@20"] == pytest.approx(chance, abs=4 * (chance / report["targets"]) ** 0.5)


@pytest.mark.parametrize("model", ["neighbours", "hybrid"])
def test_hit_rate_is_at_chance_on_random_clicks(tmp_path, model):
    clicks = write_sessions(tmp_path / "clicks.csv", generate_random_sessions(1_000, items=200))
    assert_at_chance(run_and_read_report("replay", clicks, "--model", model, "--exclude", "none"), items=200)


@pytest.mark.parametrize("command", ["replay", "evaluate"])
@pytest.mark.parametrize("score", [1.0, np.nan])
def test_constant_or_nan_scores_give_chance_hit_rate(tmp_path, monkeypatch, command, score):
    def return_tied_scores(self, queries, shop, k, allowed):
        ranking = RankedItems.create_empty(len(queries), len(allowed))
        ranking.items[:], ranking.scores[:] = np.arange(len(allowed)), score
        return ranking

    monkeypatch.setattr(RepeatModel, "score_candidates", return_tied_scores)
    clicks = write_sessions(
        tmp_path / "clicks.csv", generate_random_sessions(1_000, 200), split=["train", "test"] * 500
    )
    report = run_and_read_report(command, clicks, "--model", "repeat", "--exclude", "none")
    assert_at_chance(report | report.get("models", {}).get("repeat", {}), items=200)


def test_state_persists_across_replays_and_report_covers_one_run(tmp_path):
    options = ("--state", tmp_path / "state")
    first = write_sessions(tmp_path / "first.csv", ["ab"] * 5)
    second = write_sessions(tmp_path / "second.csv", ["ab"], start=START + 24 * HOUR)
    assert run_and_read_report("replay", first, "--model", "neighbours", *options)["clicks"] == 10
    report = run_and_read_report("replay", second, *options)
    assert (report["model"], report["clicks"], report["metrics"]["mrr@20"]) == ("neighbours", 2, 1)


def load_learned_state(state):
    recommender = Recommender.load(state)
    return recommender.patterns("category", compact_only=False), recommender.recommend()


@pytest.fixture
def build_state_options(tmp_path):
    items = write_shop_items(tmp_path / "items.csv")
    return lambda name: ("--items", items, "--model", "neighbours", "--state", tmp_path / name)


def test_same_file_replayed_twice_is_learned_once(clicks_path, build_state_options, tmp_path, capsys):
    assert run_cli("replay", clicks_path, *build_state_options("state"), "--out", tmp_path / "out") == 0
    once, responses = load_learned_state(tmp_path / "state"), (tmp_path / "out").read_bytes()
    assert (
        run_and_read_report("replay", clicks_path, *build_state_options("state"), "--out", tmp_path / "out")[
            "clicks"
        ]
        == 0
    )
    assert (load_learned_state(tmp_path / "state"), (tmp_path / "out").read_bytes()) == (once, responses)
    assert "none was taken again" in capsys.readouterr().err


def write_overlapping_exports(clicks):
    frame, paths = pl.read_csv(clicks), [clicks.with_name(name) for name in ("first.csv", "second.csv")]
    number = (pl.col("timestamp") - START) // MINUTE
    # The first export lacks one old session, which must not be dropped from the second.
    frame.filter(number < 200, number != 150).write_csv(paths[0])
    frame.filter(number >= 100).write_csv(paths[1])
    return *paths, len(frame.filter(number.is_between(100, 199), number != 150))


def test_overlapping_exports_match_single_export(clicks_path, build_state_options, tmp_path):
    first, second, overlap_count = write_overlapping_exports(clicks_path)
    assert (
        run_cli("replay", clicks_path, *build_state_options("whole"))
        == run_cli("replay", first, *build_state_options("parts"))
        == 0
    )
    assert (
        run_and_read_report("replay", second, *build_state_options("parts"))["skipped_clicks"]
        == overlap_count
    )
    assert load_learned_state(tmp_path / "parts")[0] == load_learned_state(tmp_path / "whole")[0]


def test_unverifiable_overlap_is_rejected_without_overlap_setting(
    clicks_path, build_state_options, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(deduplication, "MAX_FINGERPRINTS", 10)
    monkeypatch.setattr(deduplication, "_BLOCK_CLICKS", 10)
    first, second, overlap_count = write_overlapping_exports(clicks_path)
    assert run_cli("replay", first, *build_state_options("state")) == 0
    before = load_learned_state(tmp_path / "state")
    assert run_cli("replay", second, *build_state_options("state")) == 2
    assert (
        "--set overlap=skip" in capsys.readouterr().err and load_learned_state(tmp_path / "state") == before
    )
    assert (
        run_and_read_report("replay", second, *build_state_options("state"), "--set", "overlap=skip")[
            "skipped_clicks"
        ]
        >= overlap_count
    )
    assert Recommender.load(tmp_path / "state").settings.overlap == "refuse"


def test_sigint_saves_checkpoint_and_rerun_resumes(
    clicks_path, build_state_options, tmp_path, monkeypatch, capsys
):
    assert (
        run_cli("replay", clicks_path, *build_state_options("whole"), "--out", tmp_path / "whole.jsonl") == 0
    )
    process = EmbeddedRuntime.process_clicks

    def process_with_sigint(self, batch):
        if self.worker.sessionizer.counters["clicks"] > 500:
            signal.raise_signal(signal.SIGINT)
        return process(self, batch)

    command = ("replay", clicks_path, *build_state_options("parts"), "--out", tmp_path / "parts.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedRuntime, "process_clicks", process_with_sigint)
        assert run_cli(*command) == 130
    assert "The same command goes on" in capsys.readouterr().err
    assert run_cli(*command) == 0
    assert load_learned_state(tmp_path / "parts") == load_learned_state(tmp_path / "whole")
    whole, parts = (
        [response["id"] for response in read_json_lines(tmp_path / f"{name}.jsonl")]
        for name in ("whole", "parts")
    )
    assert whole == parts


def test_failed_replay_leaves_outputs_and_state_unchanged(clicks_path, tmp_path, monkeypatch, capsys):
    outputs = tmp_path / "outputs"
    options = ["--state", tmp_path / "state", "--model", "neighbours"]
    options += ["--out", outputs / "out", "--report", outputs / "report", "--html", outputs / "page"]
    assert run_cli("replay", write_sessions(tmp_path / "old.csv", ["ab"], start=START - HOUR), *options) == 0
    before = {path.name: path.read_bytes() for path in outputs.iterdir()}

    def raise_disk_full(self):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedRuntime, "close_sessions", raise_disk_full)
        assert run_cli("replay", clicks_path, *options) == 2
    assert "No space left" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in outputs.iterdir()} == before

    assert run_cli("replay", write_sessions(tmp_path / "new.csv", ["a"]), *options) == 0
    assert [item["item_id"] for item in read_json_lines(outputs / "out")[0]["items"]] == ["b"]


def test_truncated_line_is_counted_as_reject(tmp_path, capsys):
    clicks = write_sessions(tmp_path / "clicks.csv", ["abc"])
    clicks.write_text(clicks.read_text() + "s1,x")
    report = run_and_read_report("replay", clicks, "--model", "popular")
    assert report["clicks"] == 3 and sum(cause["count"] for cause in report["input"]["rejects"].values()) == 1
    assert "line 5" in capsys.readouterr().err


def test_fifo_output_is_written_without_replacement(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.extend(pipe.read_text().splitlines()), daemon=True)
    reader.start()
    assert (
        run_cli(
            "replay", write_sessions(tmp_path / "clicks.csv", ["ab"]), "--model", "popular", "--out", pipe
        )
        == 0
    )
    reader.join()
    assert [json.loads(line)["item_id"] for line in received] == ["a", "b"] and pipe.is_fifo()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "clicks.csv"], "would overwrite an input"),
        (["--out", "same", "--report", "same"], "would overwrite the file of --out"),
        (["--out", "."], "is a folder"),
        (["--out", "clicks.csv/out"], "cannot be written"),
        (["--items", "absent.csv", "--state", "state"], "absent.csv"),
        (["--speed", "2"], "Add --kafka"),
        (["--kafka", "127.0.0.1:9092", "--out", "out"], "Leave out --out"),
        (["--kafka", "127.0.0.1:9092", "--speed", "0"], "above 0"),
    ],
)
def test_invalid_option_reports_cause_and_writes_nothing(tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    text = write_sessions(tmp_path / "clicks.csv", ["ab"]).read_text()
    assert run_cli("replay", "clicks.csv", "--model", "popular", *options) == 2
    assert cause in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"clicks.csv": text}


def test_overwritten_state_directory_accepts_same_file_again(clicks_path, build_state_options, tmp_path):
    assert run_cli("replay", clicks_path, *build_state_options("state")) == 0
    Recommender(model="neighbours").save(tmp_path / "state")
    assert run_and_read_report("replay", clicks_path, *build_state_options("state"))["clicks"] == len(
        pl.read_csv(clicks_path)
    )
