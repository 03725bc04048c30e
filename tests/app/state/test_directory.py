import json
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from nextclick import Recommender, Rules, UserError
from nextclick.roles.learner import Learner
from nextclick.serving.request import RecommendationRequest
from nextclick.state.directory import StateDirectory, open_runtime
from nextclick.state.journal import Journal, JournalRecord
from nextclick.versions.files import KEPT_VERSIONS
from nextclick_streams.events import Click
from tests.app.sample_data import DAY, START, get_item_ids, is_text_stored, make_clicks, train_recommender


@pytest.fixture
def state_path(tmp_path):
    train_recommender(min_support=3).save(tmp_path / "state")
    return tmp_path / "state"


def train_bestseller(runtime, item):
    """Process enough clicks on `item` to make it the most popular item."""
    for n in range(100):
        runtime.process_clicks(
            [Click(**click) for click in make_clicks(f"{item}{n}", [item] * 3, START + DAY)]
        )
    runtime.close_sessions()


def load_bestseller(state):
    return get_item_ids(Recommender.load(state).recommend([], 1))[0]


def test_state_persists_model_patterns_open_sessions_and_settings(state_path):
    with open_runtime(state_path, k=7) as runtime:
        runtime.process_clicks([Click("i4", START + DAY, "waiting")])
        patterns = list(runtime.learner.mining.miner.iter_patterns("category"))
        expected_items = runtime.recommend_batch([RecommendationRequest(["i4"])])[0].items
    with open_runtime(state_path) as runtime:
        settings = runtime.settings
        assert (settings.model.name, settings.min_support, settings.k) == ("neighbours", 3, 7)
        assert list(runtime.learner.mining.miner.iter_patterns("category")) == patterns != []
        assert runtime.recommend_batch([RecommendationRequest(["i4"])])[0].items == expected_items
        assert runtime.process_clicks([Click("i5", START + DAY + 1, "waiting")])[0].position == 2


def test_state_omits_secrets_and_input_format(state_path):
    with open_runtime(
        state_path, format="segment", http={"token": "hunter2" * 3}, kafka={"client": {"a": "hunter2"}}
    ):
        pass
    assert not is_text_stored(state_path, "hunter2")
    assert StateDirectory(state_path).resolve_settings().input.format is None


def test_failed_run_leaves_state_unchanged(state_path):
    before = load_bestseller(state_path)
    with pytest.raises(UserError), open_runtime(state_path) as runtime:
        train_bestseller(runtime, "hit")
        raise UserError("line 9 is bad")
    assert load_bestseller(state_path) == before != "hit"


def test_crash_between_model_write_and_commit_keeps_previous_state(state_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    before = load_bestseller(state_path)
    with pytest.raises(KeyboardInterrupt), open_runtime(state_path) as runtime:
        train_bestseller(runtime, "hit")
        monkeypatch.setattr(runtime.learner, "commit_state", raise_interrupt)
    assert len(StateDirectory(state_path).versions.list_file_numbers()) == 2
    assert load_bestseller(state_path) == before


def truncate_bytes(data):
    return data[: len(data) // 2]


def change_header_letter(data):
    return data.replace(b'"vocabulary', b'"wocabulary', 1)


def insert_nan(data):
    arrays = safetensors.numpy.load(data)
    next(array for array in arrays.values() if array.dtype.kind == "f" and array.size).flat[0] = np.nan
    return safetensors.numpy.save(arrays)


@pytest.mark.parametrize("corrupt", [truncate_bytes, insert_nan, change_header_letter, lambda data: b""])
def test_last_valid_version_serves_when_newest_is_corrupt(state_path, caplog, corrupt):
    before = load_bestseller(state_path)
    with open_runtime(state_path) as runtime:
        train_bestseller(runtime, "hit")
    assert load_bestseller(state_path) == "hit"
    models = StateDirectory(state_path).versions
    newest = models.get_path(models.list_file_numbers()[0])
    newest.write_bytes(corrupt(newest.read_bytes()))

    assert load_bestseller(state_path) == before
    assert f"{newest} is " in caplog.text and "last good version" in caplog.text


def test_pickle_payload_is_rejected_without_execution(state_path, tmp_path):
    for model in (state_path / "models").iterdir():
        model.write_bytes(f"cos\nmkdir\n(V{tmp_path / 'unpickled'}\ntR.".encode())
    with pytest.raises(UserError, match="no valid model version"):
        Recommender.load(state_path)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["state.json", "journal.sqlite", "results.sqlite", "store/CURRENT"])
def test_corrupt_file_is_named_in_error(state_path, name):
    (state_path / name).write_text("rubbish" * 100)
    with pytest.raises(UserError, match=name.partition("/")[0]), open_runtime(state_path):
        pass


def test_missing_store_is_not_treated_as_empty_state(state_path):
    (state_path / "store").rename(state_path / "elsewhere")
    with pytest.raises(UserError, match="store"), open_runtime(state_path):
        pass


def test_newer_format_is_rejected(state_path):
    (state_path / "state.json").write_text(json.dumps({"format": 99, "settings": {"novelty": 1}}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        Recommender.load(state_path)


@pytest.mark.parametrize("change", [{"model": "popular"}, {"set": ["model.dimensions=8"]}])
def test_structural_settings_cannot_change(state_path, change):
    with pytest.raises(UserError, match="cannot change"), open_runtime(state_path, **change):
        pass


def test_lock_allows_one_writer_and_concurrent_readers(state_path):
    with open_runtime(state_path):
        with pytest.raises(UserError, match="in use"), open_runtime(state_path):
            pass
        assert Recommender.load(state_path).patterns("category")


def test_load_is_read_only_and_replays_journal(state_path):
    def read_all_files():
        return {path: path.read_bytes() for path in state_path.rglob("*") if path.is_file()}

    def get_next_position():
        return Recommender.load(state_path).observe(make_clicks("waiting", ["i2"], START + DAY))[0].position

    with StateDirectory(state_path) as state_directory:
        state_directory.acquire_lock()
        state_directory.journal.append_record(JournalRecord([Click("i1", START + DAY, "waiting")]))
        assert get_next_position() == 2
    before = read_all_files()
    assert get_next_position() == 2
    assert read_all_files() == before


def test_old_versions_are_pruned(state_path):
    with StateDirectory(state_path) as state_directory:
        runtime = state_directory.open_runtime(state_directory.resolve_settings())
        for n in range(KEPT_VERSIONS + 4):
            train_bestseller(runtime, f"hit{n}")
            state_directory.save_runtime(runtime, {"offsets": b"12"}, publish=True)
        # One extra version is kept if the test crosses an hour boundary.
        assert len(list(state_path.glob("models/*.serving.*"))) in (KEPT_VERSIONS, KEPT_VERSIONS + 1)
        assert len(state_directory.versions.list_file_numbers()) == 2
        assert state_directory.get_blob("offsets") == b"12"


def test_read_requires_existing_state_and_does_not_import_torch(state_path, tmp_path):
    with pytest.raises(UserError, match="holds no state"):
        StateDirectory(tmp_path / "absent").open_read_only()
    assert not (tmp_path / "absent").exists()
    code = (
        "import sys, nextclick.state.directory as s;"
        "s.StateDirectory(sys.argv[1]).open_read_only(); print(*sys.modules)"
    )
    assert b"torch" not in subprocess.check_output([sys.executable, "-c", code, state_path]).split()


@pytest.mark.parametrize("part", ["catalog", "sessionizer", "drift", "monitor", "learner", "ledger/header"])
def test_corrupt_blob_raises_user_error(state_path, part):
    with StateDirectory(state_path) as state_directory:
        state_directory.acquire_lock().write_blobs({part: b"rubbish"})
    with pytest.raises(UserError, match=r"damaged|corrupt"):
        Recommender.load(state_path)


def test_non_structural_settings_can_change(state_path):
    with open_runtime(state_path, window="1h", force=True, set=["model.neighbours=5"]) as runtime:
        before = runtime.learner.mining.miner.sessions
        train_bestseller(runtime, "hit")
        assert (before, runtime.learner.mining.miner.sessions) == (60, 100)
    assert Recommender.load(state_path).settings.model.neighbours == 5


def test_settings_removed_from_config_file_are_reset(state_path, tmp_path):
    config = tmp_path / "shop.toml"
    config.write_text("[rules]\nonly = {brand = 'acme'}\nblocked = ['i2']\n[placements.home]\nk = 3")
    with open_runtime(state_path, config, exclude="seen"):
        pass
    assert Recommender.load(state_path).settings.rules.only == {"brand": "acme"}
    config.write_text("[rules]\nblocked = ['i2']")
    settings = Recommender.load(state_path, config).settings
    assert (settings.rules, settings.placements) == (Rules(exclude="seen", blocked=("i2",)), {})


def test_visitor_state_matches_last_complete_save_after_crash(state_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    def load_session_items():
        with StateDirectory(state_path) as state_directory:
            loaded = (
                state_directory.load_runtime(state_directory.resolve_settings())
                .worker.sessionizer.get_context("ann")
                .items
            )
        with open_runtime(state_path) as runtime:
            assert runtime.worker.sessionizer.get_context("ann").items == loaded
        return loaded

    for owner, step, expected in ((Learner, "commit_state", ()), (Journal, "apply_staged", ("i1",))):
        with (
            monkeypatch.context() as patch,
            pytest.raises(KeyboardInterrupt),
            open_runtime(state_path) as runtime,
        ):
            runtime.process_clicks([Click("i1", START + DAY, "ann")])
            patch.setattr(owner, step, raise_interrupt)
        assert load_session_items() == expected


def test_incremental_save_matches_full_snapshot(state_path):
    rng = random.Random(0)
    for day in range(1, 9):
        with open_runtime(state_path, retention="3d") as runtime:
            for minute in range(0, 200, 10):
                visitor, session = (
                    f"v{rng.randrange(30)}",
                    rng.choice([None, f"s{rng.randrange(9)}"]),
                )
                runtime.process_clicks([Click("i1", START + day * DAY + minute * 60_000, visitor, session)])
            expected = runtime.worker.sessionizer.dump_state()
        with StateDirectory(state_path) as state_directory:
            assert (
                state_directory.load_runtime(
                    state_directory.resolve_settings()
                ).worker.sessionizer.dump_state()
                == expected
            )


def test_new_directory_keeps_visitors_for_400_days(state_path):
    assert Recommender.load(state_path).settings.retention == "400d"


@pytest.mark.parametrize("key", ["retention", "window"])
def test_change_that_erases_data_is_refused_unless_forced(tmp_path, key):
    config, state_path = tmp_path / "shop.toml", tmp_path / "state"
    config.write_text(f'model.name = "neighbours"\n{key} = "900d"')
    with open_runtime(state_path, config) as runtime:
        for day in (0, 500, 800):
            runtime.process_clicks([Click("i1", START + day * DAY, f"{name}{day}") for name in "abcde"])
    config.write_text("")
    with pytest.raises(UserError, match=f"{key} = '900d'.*--force"), open_runtime(state_path, config):
        pass
    assert Recommender.load(state_path)._runtime.worker.sessionizer.has_visitor("a500")
    with open_runtime(state_path, config, force=True) as runtime:
        assert getattr(runtime.settings, key) != "900d"
