"""Opens a state directory written by commit 31772fb, including the journal of a killed server."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from nextclick import Recommender
from nextclick.state.directory import open_runtime
from tests.app.cli.test_main import run_and_capture
from tests.app.http_client import start_test_server
from tests.app.sample_data import MINUTE, START, get_item_ids, is_text_stored, make_clicks

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "state-0.1.0.json").read_text())
VISITOR, SESSION, NOW = "qZx7Kw2Rv9Jd", "Hb4Yt8Lm3Nc6", START + 300 * MINUTE


@pytest.fixture
def state_path(tmp_path):
    shutil.unpack_archive(HERE / "state-0.1.0.zip", tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.parametrize("saved_again", [False, True])
def test_released_state_loads_completely(state_path, saved_again):
    if saved_again:
        with open_runtime(state_path):
            pass
    recommender = Recommender.load(state_path)
    patterns = [[each.edges, each.support] for each in recommender.patterns("category", compact_only=False)]
    assert sorted(json.loads(msgspec.json.encode(patterns))) == sorted(EXPECTED["patterns"])
    assert {item: get_item_ids(recommender.recommend([item], 1))[0] for item in EXPECTED["best"]} == EXPECTED[
        "best"
    ]
    assert recommender._runtime.worker.monitor.get_summary()["clicks"] == EXPECTED["clicks"]
    recommended_ids = set(
        get_item_ids(recommender.recommend(k=30, visitor_id=VISITOR, rules={"exclude_bought": True}))
    )
    assert "i9" in recommended_ids and not recommended_ids & {"i3", "i7", "i8", "i10"}
    resent, new = (
        make_clicks(VISITOR, ["i5"], NOW + 2, session_id=SESSION, event_id=name) for name in ("e1", "e2")
    )
    assert [response.position for response in recommender.observe(resent + new)] == [3]


def test_server_serves_released_model_and_deletes_visitor(state_path):
    with start_test_server(state_path) as client:
        response = client.get("/recommendations?item_id=i12&k=1").json()
        assert get_item_ids(response["items"]) == [EXPECTED["best"]["i12"]]
        assert client.delete(f"/visitors/{VISITOR}").json() == {"sessions": 1}
        assert not is_text_stored(state_path, VISITOR) and not is_text_stored(state_path, SESSION)


def test_replay_rejects_clicks_overlapping_released_state(state_path, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    log.write_text(
        "".join(json.dumps(click) + "\n" for click in make_clicks("v3", ["i3", "i4"], START + 3 * MINUTE))
    )
    code, _, err = run_and_capture(capsys, "replay", log, "--state", state_path)
    assert code == 2 and "overlap=skip" in err
