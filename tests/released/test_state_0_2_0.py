"""Opens a state directory written by commit 7e35621: a hybrid model, a variant, a pin and a killed server's journal."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from nextclick import Recommender, UserError
from nextclick.state.backup import create_backup
from nextclick.state.directory import open_runtime
from tests.app.http_client import start_test_server
from tests.app.sample_data import get_item_ids, is_text_stored

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "state-0.2.0.json").read_text())
USER, VISITOR, SESSION = "Ud8Jm2Xe5Tq", "qZx7Kw2Rv9Jd", "Hb4Yt8Lm3Nc6"


@pytest.fixture
def state_path(tmp_path):
    shutil.unpack_archive(HERE / "state-0.2.0.zip", tmp_path / "state")
    return tmp_path / "state"


def get_variant_counts(results):
    return {
        variant["variant"]: (variant["visitors"], variant["purchases"]) for variant in results["variants"]
    }


@pytest.mark.parametrize("step", ["as_written", "saved_again", "copied"])
def test_released_state_loads_completely(state_path, step):
    if step == "saved_again":
        with open_runtime(state_path):
            pass
    elif step == "copied":
        create_backup(state_path, state_path := state_path.with_name("copy"))
    recommender = Recommender.load(state_path)
    assert [get_item_ids(recommender.recommend(**each)) for each in EXPECTED["requests"]] == EXPECTED[
        "loaded"
    ]
    patterns = [[each.edges, each.support] for each in recommender.patterns("category", compact_only=False)]
    assert sorted(json.loads(msgspec.json.encode(patterns))) == sorted(EXPECTED["patterns"])
    assert recommender._runtime.worker.monitor.get_summary()["clicks"] == EXPECTED["clicks"]
    assert get_variant_counts(recommender.results()) == get_variant_counts(EXPECTED["results"])
    assert recommender.settings.retention == "30d"


def test_server_gives_the_lists_of_the_pinned_version_and_erases_a_visitor(state_path):
    def fetch_responses():
        responses = (client.post("/recommendations", json=request).json() for request in EXPECTED["requests"])
        return [[each["model"], each.get("variant"), get_item_ids(each["items"])] for each in responses]

    with start_test_server(state_path) as client:
        assert fetch_responses() == EXPECTED["served"]
        assert client.backend.write_checkpoint()
    with start_test_server(state_path) as client:
        assert fetch_responses() == EXPECTED["served"]
        assert client.delete(f"/visitors/{USER}").json() == {"sessions": 1}
        assert not any(is_text_stored(state_path, text) for text in (USER, VISITOR, SESSION))


def test_released_state_without_its_settings_or_its_journal_is_refused(state_path):
    (state_path / "state.json").rename(state_path / "kept")
    with pytest.raises(UserError, match=r"lost its state\.json"), open_runtime(state_path):
        pass
    (state_path / "kept").rename(state_path / "state.json")
    (state_path / "journal.sqlite").write_bytes(b"")
    with pytest.raises(UserError, match=r"journal\.sqlite is missing or empty"), open_runtime(state_path):
        pass
