"""Tests `DELETE /visitors/ID` and `GET /visitors/ID`, also with failures."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from nextclick.runtimes.serve import backend as backend_module
from nextclick.state.directory import StateDirectory
from nextclick.state.journal import Journal
from nextclick.state.report_log import ReportLog
from nextclick.state.row_database import RowDatabase
from tests.app.http_client import LATER, fetch_recommendations, start_test_server
from tests.app.sample_data import DAY, MINUTE, is_text_stored, make_clicks, train_recommender

# Random ids are incompressible, so they appear verbatim in the stored files.
USER, COOKIE, SESSION, OTHER = "Ud8Jm2Xe5Tq", "qZx7/Kw2 Rv9?Jd", "Hb4Yt8Lm3Nc6", "Pf5Gs1Ue0Wa"


@pytest.fixture
def state_path(tmp_path):
    train_recommender(variants={"b": {"share": 0.5}}).save(tmp_path)
    return tmp_path


def post_visitors(client):
    """Leave data of USER in the checkpoint, in the journal and in the report log."""
    for day in range(2):
        clicks = make_clicks(COOKIE, ["i1", "i2"], LATER + day * DAY, user_id=USER, session_id=SESSION)
        client.post("/clicks", json=clicks + make_clicks(OTHER, ["i3"], LATER + day * DAY)).raise_for_status()
        client.learn_reports(idle_seconds=3600)
        assert day or client.backend.write_checkpoint()
    assert any(
        USER.encode() in path.read_bytes() for path in Path(client.learner.job.state).glob("reports/*")
    )


def assert_erased(client, state_path):
    assert not any(is_text_stored(state_path, text) for text in (USER, COOKIE, SESSION))
    assert is_text_stored(state_path, OTHER)
    for visitor_id in (USER, COOKIE):
        assert not any(client.get(f"/visitors/{quote(visitor_id, safe='')}").json().values())
    with StateDirectory(state_path) as directory:
        results = directory.load_results()
    assert results.get_visitor_data(COOKIE) is None and results.get_visitor_data(OTHER)
    blob_names = results.delete_visitor(COOKIE)
    assert blob_names and not any(is_text_stored(state_path, name) for name in blob_names)


def test_access_request_returns_history_and_experiment_record(state_path):
    with start_test_server(state_path) as client:
        post_visitors(client)
        data = client.get(f"/visitors/{USER}").json()
    assert {visitor["id"] for visitor in data["visitors"]} == {USER, COOKIE}
    assert [session["session_id"] for session in data["sessions"]] == [SESSION]
    assert len(data["experiments"]) == 1 and OTHER not in str(data)


def test_erasure_needs_no_checkpoint_and_survives_crashes(state_path):
    with start_test_server(state_path) as client:
        post_visitors(client)
        checkpoint = client.learner.status.checkpoint
        assert client.delete(f"/visitors/{USER}").json() == {"sessions": 1}
        assert_erased(client, state_path)
        assert client.learner.status.checkpoint == checkpoint
        assert fetch_recommendations(client, f"visitor_id={USER}&kind=bestsellers")
        client.learner.stop()
        client.learner.ensure_running()
        assert client.backend.write_checkpoint()
        assert_erased(client, state_path)
    with start_test_server(state_path) as client:
        assert_erased(client, state_path)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("owner", "step"),
    [(ReportLog, "erase_visitor"), (Journal, "erase_visitor"), (RowDatabase, "truncate_wal")],
)
def test_failed_erasure_is_finished_by_the_retry(state_path, monkeypatch, owner, step, restarts):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with start_test_server(state_path) as client:
        post_visitors(client)
        with monkeypatch.context() as patch:
            patch.setattr(backend_module, "LEARNER_TIMEOUT_SECONDS", 0.2)
            patch.setattr(owner, step, raise_disk_full)
            assert client.delete(f"/visitors/{USER}").status_code == 503
        if not restarts:
            assert client.delete(f"/visitors/{USER}").json() == {"sessions": 1}
            assert_erased(client, state_path)
            return
    with start_test_server(state_path) as client:
        assert client.delete(f"/visitors/{USER}").status_code == 200
        assert_erased(client, state_path)


@pytest.mark.parametrize("file_name", ["journal.sqlite", "results.sqlite"])
def test_erasure_is_not_confirmed_while_a_reader_is_paused(state_path, monkeypatch, file_name):
    with start_test_server(state_path) as client:
        post_visitors(client)
        with closing(sqlite3.connect(state_path / file_name)) as reader, monkeypatch.context() as patch:
            patch.setattr(backend_module, "LEARNER_TIMEOUT_SECONDS", 0.5)
            reader.executescript("BEGIN; SELECT count(*) FROM visitors")
            assert client.delete(f"/visitors/{USER}").status_code == 503
            assert client.post("/clicks", json=make_clicks("ann", ["i1"], LATER + DAY)).status_code == 200
        assert client.delete(f"/visitors/{USER}").status_code == 200
        assert_erased(client, state_path)


def test_erasure_rewrites_the_rows_of_other_visitors_and_deferred_sessions(state_path):
    with start_test_server(state_path, learning={"update_every": "52w"}) as client:
        for minute, user_id in enumerate((USER, "second-user")):
            clicks = make_clicks("shared-device", ["i1"], LATER + minute * MINUTE, user_id=user_id)
            client.post("/clicks", json=clicks + make_clicks(OTHER, ["i3"], LATER))
        client.backend.close_idle_sessions(time.monotonic() + 3600)
        assert client.backend.write_checkpoint()
        for visitor_id in (OTHER, USER):
            assert is_text_stored(state_path, visitor_id)
            assert client.delete(f"/visitors/{visitor_id}").status_code == 200
            assert not is_text_stored(state_path, visitor_id)
