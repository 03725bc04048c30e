"""Tests learning and saving concurrent with request handling."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nextclick import Recommender
from nextclick.roles import learner as learner_module
from nextclick.runtimes.serve import backend as backend_module
from nextclick.runtimes.serve import learner_process
from nextclick.serving.rule_changes import RuleChange
from nextclick.versions.files import KEPT_VERSIONS
from tests.app.cli.test_main import run_and_capture
from tests.app.http_client import LATER, fetch_recommendations, start_test_server
from tests.app.sample_data import DAY, MINUTE, START, get_item_ids, make_clicks, train_recommender


@pytest.fixture
def state_path(tmp_path):
    train_recommender().save(tmp_path / "state")
    return tmp_path / "state"


@pytest.fixture
def client(state_path):
    with start_test_server(state_path) as client:
        yield client


def post_click(client, visitor, item="i1", timestamp=LATER):
    """Return the click's position in its session."""
    response = client.post("/clicks", json=make_clicks(visitor, [item], timestamp)).raise_for_status()
    return response.json()["recommendations"][0]["position"]


def post_closed_sessions(client, name, count):
    clicks = [make_clicks(f"{name}{n}", ["i1", "i2"], LATER + n * 1000) for n in range(count)]
    client.post("/clicks", json=[click for session in clicks for click in session]).raise_for_status()
    client.backend.close_idle_sessions(time.monotonic() + 3600)
    client.backend.coordinator.flush_reports()


def test_idle_timeout_closes_sessions_and_new_item_is_served_without_restart(client):
    for n in range(50):
        client.post("/clicks", json=make_clicks(f"fan{n}", ["i7", "new"], LATER))
    client.learn_and_publish(idle_seconds=20 * 60)
    assert client.backend.worker.sessionizer.get_sizes()["open_sessions"] == 50
    assert "new" not in get_item_ids(fetch_recommendations(client, "item_id=i7"))
    client.learn_and_publish(idle_seconds=31 * 60)
    assert "new" in get_item_ids(fetch_recommendations(client, "item_id=i7&k=3"))


def test_late_click_after_idle_period_keeps_session_open(client):
    client.backend._last_click_time -= 3600
    for position in (1, 2):
        assert post_click(client, "kim", timestamp=START) == position
        client.backend.close_idle_sessions()


@pytest.mark.parametrize("slow_step", ["learn_sessions", "commit_state"])
def test_requests_succeed_while_learning_or_saving_blocks(client, monkeypatch, slow_step):
    learner = client.learner.loop.learner
    step, entered, release = getattr(learner, slow_step), threading.Event(), threading.Event()

    def block_until_released(*arguments, **keywords):
        entered.set()
        release.wait()
        return step(*arguments, **keywords)

    monkeypatch.setattr(learner, slow_step, block_until_released)
    post_click(client, "ann")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.backend.write_checkpoint)
        try:
            assert entered.wait(60)
            assert post_click(client, "ann", "i2") == 2
            assert client.post("/catalog", json={"item_id": "i3", "available": False}).status_code == 200
            assert len(fetch_recommendations(client, "visitor_id=ann")) == 20
        finally:
            release.set()
        assert future.result()


def test_clicks_are_counted_once_across_save_and_crash(state_path):
    with start_test_server(state_path) as client:
        client.post("/clicks", json=make_clicks("dan", ["i1", "i2"], LATER))
        assert client.backend.write_checkpoint()
        post_click(client, "dan", "i3", LATER + MINUTE)
    for position in (4, 5):
        with start_test_server(state_path) as client:
            assert post_click(client, "dan", "i4", LATER + 2 * MINUTE) == position
    assert Recommender.load(state_path)._runtime.worker.monitor.get_summary()["clicks"] == 240 + 5


def test_restarted_learner_loses_and_repeats_nothing(client):
    post_closed_sessions(client, "a", 5)
    assert client.backend.write_checkpoint()
    post_closed_sessions(client, "b", 7)
    client.learn_reports()
    client.learner.stop()
    post_closed_sessions(client, "c", 9)
    assert fetch_recommendations(client, "item_id=i1") and client.get("/ready").status_code == 200
    client.learner.ensure_running()
    client.learn_reports()
    counters = client.learner.loop.learner.counters
    assert (counters["learned_sessions"], counters["repeated_clicks"]) == (60 + 5 + 7 + 9, 0)
    assert client.get("/dashboard/overview").json()["summary"]["clicks"] == 240 + 2 * (5 + 7 + 9)


@pytest.mark.parametrize(("queued_sessions", "expected_shed"), [(9, 0), (10, 3)])
def test_training_is_shed_only_from_the_backlog_limit_on(client, monkeypatch, queued_sessions, expected_shed):
    monkeypatch.setattr(learner_module, "SHED_BACKLOG", 20)
    monkeypatch.setattr(learner_process, "MAX_BATCH_SESSIONS", 1)
    with client.learner.loop.lock:
        post_closed_sessions(client, "a", 3)
        post_closed_sessions(client, "b", queued_sessions)
    client.learn_reports()
    counters = client.learner.loop.learner.counters
    assert (counters["shed_sessions"], counters["learned_sessions"]) == (expected_shed, 63 + queued_sessions)


def test_clicks_are_rejected_while_the_backlog_is_full(client, monkeypatch):
    monkeypatch.setattr(backend_module, "MAX_BACKLOG", 2)
    assert [post_click(client, "fay") for _ in range(2)] == [1, 2]
    rejected = client.post("/clicks", json=make_clicks("fay", ["i2"], LATER))
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert fetch_recommendations(client, "visitor_id=fay")
    client.learn_reports()
    assert post_click(client, "fay") == 3


def test_feed_is_no_backlog_and_clicks_pass_between_its_slices(client, monkeypatch):
    monkeypatch.setattr(backend_module, "MAX_BACKLOG", 100)
    monkeypatch.setattr(backend_module, "ENTRIES_PER_SLICE", 100)
    positions = []
    monkeypatch.setattr(
        backend_module, "yield_to_readers", lambda: positions.append(post_click(client, "ida"))
    )
    feed = [{"item_id": f"i{n}", "category": "new"} for n in range(450)]
    assert client.put("/catalog", json=feed).status_code == 200
    assert positions == [1, 2, 3, 4, 5]
    client.learn_reports()
    assert client.learner.loop.learner.catalog.get_entry("i449").attributes == {"category": "new"}


def test_click_is_not_acknowledged_when_journal_write_fails(client):
    database = client.backend._journal._db
    database.execute("PRAGMA max_page_count = 1")
    assert client.post("/clicks", json=make_clicks("gus", ["i1"] * 500, LATER)).status_code == 503
    assert client.get("/ready").status_code == 503
    database.execute("PRAGMA max_page_count = 1000")
    assert client.backend.write_checkpoint()
    assert client.get("/ready").status_code == 200
    assert post_click(client, "gus") == 1


def test_running_server_applies_pin_and_rollback(client, state_path, capsys):
    def fetch_label():
        client.backend.run_maintenance()
        return client.get("/recommendations").json()["model"]

    first = fetch_label()
    post_closed_sessions(client, "w", 5)
    client.learn_and_publish()
    second = fetch_label()
    assert second != first
    for action, expected in ((["rollback"], first), (["unpin"], second), (["pin", first], first)):
        assert run_and_capture(capsys, "models", *action, "--state", state_path)[0] == 0
        assert fetch_label() == expected
    for n in range(KEPT_VERSIONS + 1):
        post_closed_sessions(client, f"x{n}-", 2)
        client.learn_and_publish()
    assert fetch_label() == first


def test_learner_publishes_its_checkpoint_if_no_version_is_valid(state_path):
    expected = get_item_ids(Recommender.load(state_path).recommend(["i4"]))
    for path in state_path.glob("models/*.serving.*"):
        path.write_bytes(b"")
    with start_test_server(state_path) as client:
        assert get_item_ids(fetch_recommendations(client, "item_id=i4")) == expected


def test_save_between_journal_sync_and_response_counts_click_once(state_path):
    with start_test_server(state_path) as client:
        get_recommendations = client.backend._click_queue.get_recommendations

        async def save_before_response(post):
            assert client.backend.write_checkpoint()
            return await get_recommendations(post)

        client.backend._click_queue.get_recommendations = save_before_response
        assert post_click(client, "hal") == 1
    with start_test_server(state_path) as client:
        assert post_click(client, "hal", "i2", LATER + MINUTE) == 2


@pytest.mark.parametrize("is_saved", [False, True])
def test_rule_change_and_signing_key_survive_restart(state_path, is_saved):
    with start_test_server(state_path) as client:
        backend = client.backend
        assert "i0" in get_item_ids(fetch_recommendations(client, ""))
        backend._write_rule_change(
            backend.worker.engine.prepare_rule_change(RuleChange(action="block", item_id="i0"))
        )
        assert not is_saved or backend.write_checkpoint()
        key = backend.get_signing_key()
    with start_test_server(state_path) as client:
        assert "i0" not in get_item_ids(fetch_recommendations(client, ""))
        assert client.backend.get_signing_key() == key and len(key) == 32
    assert "i0" not in get_item_ids(Recommender.load(state_path).recommend())


def test_old_click_does_not_move_the_watermark(client):
    for visitor, timestamp in (("a", LATER), ("b", LATER), ("old", LATER - 60 * DAY)):
        post_click(client, visitor, timestamp=timestamp)
    client.learn_reports(idle_seconds=3600)
    assert client.learner.loop.learner.watermark >= LATER


def test_journaled_clicks_do_not_count_for_variants_added_after_a_crash(state_path):
    with start_test_server(state_path, variants={"b": {"share": 0.5}}) as client:
        post_closed_sessions(client, "before", 10)
    for expected_count in (1, 2):
        with start_test_server(state_path, variants={"c": {"share": 0.25}}) as client:
            post_click(client, f"after{expected_count}")
            client.learn_reports()
            variants = client.get("/dashboard/overview").json()["results"]["variants"]
            assert sum(variant["visitors"] for variant in variants) == expected_count
