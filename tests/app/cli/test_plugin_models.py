"""Tests plugin models copied from the documentation into a directory outside the project."""

import json
import re
import sys
from pathlib import Path

import pytest

from nextclick import Recommender, SessionModel, UserError
from nextclick.settings import load_settings
from nextclick_online_model.plugins import loading
from tests.app.click_files import START, run_and_read_report, run_cli, write_sessions

PAGE = (Path(__file__).parents[3] / "docs" / "guides/plugins.md").read_text()
PLAIN, _, ENCODER, CHECK = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
WALKS = [[f"i{(start + step) % 50}" for step in range(4)] for start in range(700)]
FOLLOWERS = "my_model:Followers"


def unload_plugin_module():
    sys.modules.pop("my_model", None)
    loading._loaded.clear()


@pytest.fixture
def clicks_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(loading, "_loaded", {})
    Path("my_model.py").write_text(PLAIN)
    yield write_sessions(tmp_path / "clicks.csv", WALKS, split=["train"] * 650 + ["test"] * 50)
    unload_plugin_module()


def evaluate_hit_rate(clicks, *options):
    (model,) = run_and_read_report("evaluate", clicks, *options)["models"].values()
    return model["metrics"]["hr@5"]


def test_documented_session_model_passes_check_and_uses_options(clicks_path):
    exec(PLAIN + CHECK, {"__name__": __name__})
    assert evaluate_hit_rate(clicks_path, "--model", FOLLOWERS) == 1
    assert evaluate_hit_rate(clicks_path, "--model", f"{FOLLOWERS} model.options.least_count=999") < 0.3


def test_documented_encoder_trains_and_reloads_from_state_directory(clicks_path):
    Path("my_model.py").write_text(ENCODER)
    options = ("--model", "./my_model.py:Recurrent model.options.layers=2 model.max_epochs=3")
    assert evaluate_hit_rate(clicks_path, *options, "--state", "shop") > 0.9
    unload_plugin_module()
    assert Recommender.load("shop", model="my_model:Recurrent").recommend(["i3", "i4"])[0].item_id == "i5"


def test_entry_point_resolves_model_name(clicks_path):
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("mine-1.dist-info/entry_points.txt").write_text(f"[nextclick.models]\nfollowers = {FOLLOWERS}\n")
    sys.path.append(str(Path.cwd()))
    assert evaluate_hit_rate(clicks_path, "--model", "followers") == 1


def test_state_directory_never_imports_plugin_and_preserves_its_state(clicks_path, capsys):
    assert run_cli("replay", clicks_path, "--model", FOLLOWERS, "--state", "shop") == 0
    unload_plugin_module()
    assert run_cli("replay", clicks_path, "--state", "shop") == 2
    assert f"--model {FOLLOWERS}" in capsys.readouterr().err
    with pytest.raises(UserError, match="never causes an import"):
        Recommender.load("shop")
    assert run_cli("forget", "someone", "--state", "shop") == run_cli("results", "--state", "shop") == 0
    assert "my_model" not in sys.modules
    best = Recommender.load("shop", model=FOLLOWERS).recommend("i7")[0]
    assert best.item_id == "i8" and not best.reason.startswith("fallback")


class InvalidScoresModel(SessionModel):
    def learn(self, session):
        pass

    def scores(self, session):
        return {"nowhere": 9, "a": float("nan"), "b": -2, "c": -1, "d": 5}


def test_rules_apply_to_invalid_plugin_scores():
    recommender = Recommender(model=InvalidScoresModel, rules={"blocked": ["d"], "explore": 0})
    recommender.observe({"visitor_id": "v", "item_id": item, "timestamp": START} for item in "abcde")
    recommender.close_sessions()
    listed = recommender.recommend("e")
    assert [item.item_id for item in listed] == ["c", "b", "a"] and listed[2].reason.startswith("fallback")
    assert [item.score for item in listed] == pytest.approx([1, 0.37, 0], abs=0.01)


def test_list_returned_from_scores_reports_error(clicks_path, capsys):
    Path("my_model.py").write_text(
        PLAIN.replace("return {item: count for", "return list(counts) or {0: 0 for")
    )
    assert run_cli("evaluate", clicks_path, "--model", FOLLOWERS) == 2
    assert "Followers.scores returned a list" in capsys.readouterr().err


class OracleModel(SessionModel):
    def learn(self, session):
        pass

    def scores(self, session):
        return {f"i{int(session[-1][1:]) * 7 % 2003}": 1}


def test_hybrid_learns_to_weight_informative_plugin_source(tmp_path):
    # Every item is in the training split, but no test transition is.
    pairs = [[f"i{item}", f"i{item * 7 % 2003}"] for item in range(1, 2003)]
    sessions = [[f"i{item}"] for item in range(2003)] + pairs
    clicks = write_sessions(tmp_path / "clicks.csv", sessions, split=["train"] * 3805 + ["test"] * 200)
    alone = ("--model", "hybrid model.neural=none")
    sources = f"model.sources={json.dumps([load_settings(model=OracleModel).model.name])}"
    assert (
        evaluate_hit_rate(clicks, *alone) < 0.2 and evaluate_hit_rate(clicks, *alone, "--set", sources) > 0.9
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("no_module:Model", "No module named 'no_module'"),
        ("nowhere.py:Model", "there is no file"),
        ("my_model:Folowers", "has no 'Folowers'"),
        ("my_model:Counter", "subclass of nextclick.SessionModel"),
        ("my_model:SessionModel", "must define learn and scores"),
        (f"{FOLLOWERS} model.options.least_count=many", "Expected `int`"),
        (f"{FOLLOWERS} model.options.least_cont=1", "did you mean 'least_count'"),
    ],
)
def test_invalid_plugin_reports_cause(clicks_path, capsys, model, cause):
    assert run_cli("evaluate", clicks_path, "--model", model) == 2
    assert cause in capsys.readouterr().err
