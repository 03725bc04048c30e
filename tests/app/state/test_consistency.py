"""Tests directories whose parts are at different checkpoints, and `nextclick backup`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nextclick import Recommender, UserError
from nextclick.state.backup import create_backup
from nextclick.state.directory import StateDirectory, open_runtime
from nextclick_streams.events import CatalogEntry, Click
from tests.app.cli.test_main import run_and_capture
from tests.app.http_client import LATER, start_test_server
from tests.app.sample_data import get_item_ids, make_clicks, train_recommender

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Copies of one directory at two checkpoints. The second, taken as by a crash, blocks i0 and deletes i1."""
    root = tmp_path_factory.mktemp("saves")
    train_recommender().save(root / "state")
    with StateDirectory(root / "state") as directory:
        directory.save_runtime(directory.open_runtime(directory.resolve_settings()))
    shutil.copytree(root / "state", root / "old")
    with StateDirectory(root / "state") as directory:
        runtime = directory.open_runtime(directory.resolve_settings(rules={"blocked": ["i0"]}))
        directory.save_runtime(runtime)  # the first save of a process also flushes RocksDB's log
        runtime.worker.update_catalog([CatalogEntry("i1", deleted=True)])
        runtime.process_clicks([Click("i2", LATER, "buyer", type="purchase")])
        directory.save_runtime(runtime)
        shutil.copytree(root / "state", root / "new")
    return root / "old", root / "new"


@pytest.fixture
def state_path(saves, tmp_path):
    return shutil.copytree(saves[1], tmp_path / "state")


def replace_part(target, source, name):
    for path in target.glob(f"{name}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in source.glob(f"{name}*"):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, target / path.name)


def assert_complete(path):
    item_ids = get_item_ids(Recommender.load(path).recommend(k=30, visitor_id="buyer"))
    assert item_ids and not {"i0", "i1", "i2"} & set(item_ids)


def assert_refused(path, message):
    with pytest.raises(UserError, match=message):
        Recommender.load(path)
    with pytest.raises(UserError, match=message), open_runtime(path):
        pass
    with pytest.raises(UserError, match=message):
        create_backup(path, path.with_name("copy"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("store", "store/ lacks the changes"),
        ("journal.sqlite", "journal.sqlite lacks the changes"),
        ("results.sqlite", "results.sqlite lacks the changes"),
        ("state.json", "state.json is older"),
    ],
)
def test_files_from_different_saves_are_rejected(saves, state_path, name, message):
    replace_part(state_path, saves[0], name)
    assert_refused(state_path, message)


def test_part_of_another_directory_is_refused(tmp_path):
    for name in "ab":
        train_recommender().save(tmp_path / name)
    replace_part(tmp_path / "a", tmp_path / "b", "journal.sqlite")
    assert_refused(tmp_path / "a", "belongs to another directory")


def test_bit_flip_in_the_log_of_the_store_is_refused(state_path):
    assert_complete(state_path)
    path = max(state_path.glob("store/*.log"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert_refused(state_path, "store")


@pytest.mark.parametrize("name", ["journal.sqlite", "results.sqlite"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_lost_database_is_refused_and_the_rest_can_be_salvaged(
    state_path, tmp_path, capsys, name, is_deleted
):
    (state_path / name).unlink() if is_deleted else (state_path / name).write_bytes(b"")
    assert_refused(state_path, f"{name} is missing or empty.*--salvage")
    assert (
        run_and_capture(capsys, "backup", "--state", state_path, "--out", tmp_path / "rest", "--salvage")[0]
        == 0
    )
    with open_runtime(tmp_path / "rest") as runtime:
        assert (
            runtime.settings.rules.blocked == ("i0",) and runtime.learner.counters["learned_sessions"] == 60
        )
        assert runtime.worker.sessionizer.has_visitor("buyer") == (name != "journal.sqlite")


def test_deleted_settings_file_is_recovered(state_path):
    (state_path / "state.json").unlink()
    assert_complete(state_path)
    with StateDirectory(state_path) as directory:
        directory.acquire_lock()
    assert "i0" in (state_path / "state.json").read_text()


def test_backup_refuses_an_occupied_target(state_path, tmp_path, capsys):
    for target, message in ((tmp_path, "already exists"), (state_path / "copy", "is inside")):
        code, _, error = run_and_capture(capsys, "backup", "--state", state_path, "--out", target)
        assert code == 2 and message in error


def test_backups_beside_a_saving_server_have_every_acknowledged_click(state_path, tmp_path):
    acknowledged, stop = [], threading.Event()

    def post_and_save(client):
        while not stop.is_set():
            client.post(
                "/clicks", json=make_clicks("ann", ["i3"], LATER + len(acknowledged))
            ).raise_for_status()
            acknowledged.append(len(acknowledged) % 2 or client.backend.write_checkpoint())

    with start_test_server(state_path) as client, ThreadPoolExecutor(1) as pool:
        future, index = pool.submit(post_and_save, client), 0
        try:
            while (index := index + 1) <= 4 or (len(acknowledged) < 6 and not future.done()):
                minimum_count = len(acknowledged)
                create_backup(state_path, copy := tmp_path / f"copy{index}")
                (response,) = Recommender.load(copy).observe(make_clicks("ann", ["i4"], LATER + 60_000))
                assert minimum_count < response.position <= len(acknowledged) + 2
        finally:
            stop.set()
        future.result()
        key = client.backend.get_signing_key()
    assert_complete(copy)
    with start_test_server(copy) as client:
        assert client.backend.get_signing_key() == key
