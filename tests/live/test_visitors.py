"""Visitors' histories and results, across shards, restarts and forgetting."""

import msgspec
import pytest

from nextclick.runtimes.kafka.cluster.producer import request_visitor_deletion
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.events import Click
from nextclick_streams.sessions.shard import compute_shard_index
from tests.live.deployment import read_directory_bytes, wait_until
from tests.live.faults import append_closing_clicks

NOW, DAY = 1_700_000_000_000, 86_400_000
PHONE, LAPTOP, USER = (
    next(name for n in range(99) if compute_shard_index(name := f"{kind}-{n}", 3) == shard)
    for shard, kind in enumerate(("phone", "laptop", "user"))
)


def test_linked_histories_merge_across_shards_persist_and_delete_together(create_deployment):
    deployment = create_deployment({"model.name": "repeat"})
    deployment.send_clicks(append_closing_clicks([Click("before-login", NOW, PHONE, type="purchase")]))
    deployment.send_clicks(append_closing_clicks([Click("on-phone", NOW + DAY, PHONE, user_id=USER)]))
    first = deployment.start_worker().wait_until_ready()
    wait_until(lambda: first.get_context(USER).history.items == ("before-login", "on-phone"))
    first.stop()

    second = deployment.start_worker().wait_until_ready()
    deployment.send_clicks(
        [Click(item, NOW + 2 * DAY, LAPTOP, user_id=USER) for item in ("on-laptop", "last")]
    )
    wait_until(lambda: second.get_context(LAPTOP).history.items == ("before-login", "on-phone"))
    # The session is in the laptop's shard, and the request specifies the user id.
    assert second.get_json("/recommendations", visitor_id=USER, k=1)["items"][0]["item_id"] == "on-laptop"

    assert second.send_request("DELETE", f"/visitors/{PHONE}").json() == {"sessions": 3}
    stored = deployment.read_compacted_values(deployment.topics.state)
    assert not any(name.encode() in stored for name in (PHONE, LAPTOP, USER))


def test_erasure_is_confirmed_only_once_complete_and_survives_failures(create_deployment, monkeypatch):
    deployment = create_deployment({"variants.a.share": 0.5, "variants.b.share": 0.5})
    worker, learner = deployment.start_worker(), deployment.start_learner()
    deployment.send_clicks(
        [
            Click("a", NOW, PHONE, user_id=USER, type="purchase", revenue=5.0, order_id="o1"),
            Click("b", NOW + 1, LAPTOP, user_id=USER),
            Click("c", NOW + 2, "bystander"),
        ]
    )
    deployment.read_recommendations(3)
    learner.wait_until_ready()
    wait_until(lambda: len(worker.get_json(f"/visitors/{PHONE}")["experiments"]) == 2)
    data = worker.get_json(f"/visitors/{PHONE}")
    assert sorted(each["id"] for each in data["visitors"]) == [LAPTOP, PHONE, USER]
    assert sorted(each["visitor_id"] for each in data["sessions"]) == [LAPTOP, PHONE]
    assert len(data["orders"]) == 1

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(PatternStore, "compact_files", raise_disk_full)
        patch.setattr("nextclick.runtimes.kafka.worker.visitors.TIMEOUT_SECONDS", 1)
        response = worker.send_request("DELETE", f"/visitors/{USER}")
        assert response.status_code == 503 and "The erasure is recorded" in response.text
        wait_until(lambda: not learner.status.ready)
        learner.stop()

    # The next learner completes the erasure without a new request.
    learner = deployment.start_learner().wait_until_ready()
    wait_until(lambda: not any(worker.get_json(f"/visitors/{LAPTOP}").values()))
    assert worker.send_request("DELETE", f"/visitors/{USER}").status_code == 200
    assert learner.registry.is_erased(1) and worker.get_json("/visitors/bystander")["experiments"]
    stored = read_directory_bytes(deployment.directory / "state") + b"".join(
        map(deployment.read_compacted_values, (deployment.topics.state, deployment.topics.checkpoints))
    )
    for name in (PHONE, LAPTOP, USER):
        assert name.encode() not in stored and not any(worker.get_json(f"/visitors/{name}").values())


@pytest.mark.parametrize("runner", ["confluent", "faust"])
def test_erasure_waits_for_earlier_clicks_in_backlog(create_deployment, runner):
    deployment = create_deployment({"kafka.batch": 20})
    deployment.send_clicks(Click("a", NOW + n, f"v{n % 2}") for n in range(300))
    deployment.send_raw(deployment.topics.clicks, [("v0", b"{broken")])
    request_visitor_deletion(deployment.settings, None, "v0")
    worker = deployment.start_worker(runner)
    deployment.read_recommendations(300)
    wait_until(lambda: not any(worker.get_json("/visitors/v0").values()), 20)
    assert worker.get_json("/visitors/v1")["sessions"]


def test_future_timestamp_does_not_advance_watermark(deployment):
    visitors = [f"v{n}" for n in range(12)]
    worker = deployment.start_worker()
    deployment.send_clicks(
        [*(Click("a", NOW + n, name) for n, name in enumerate(visitors)), Click("x", NOW + 35 * DAY, "eve")]
    )
    deployment.read_recommendations(13)
    deployment.send_clicks(
        append_closing_clicks([Click("b", NOW + 100 + n, name) for n, name in enumerate(visitors)])
    )
    wait_until(lambda: len(deployment.read_closed_sessions()) == 13)
    assert sorted(session["items"] for session in deployment.read_closed_sessions()) == [
        *[["a", "b"]] * 12,
        ["x"],
    ]
    assert max(session["end"] for session in deployment.read_closed_sessions()) < NOW + DAY
    wait_until(lambda: (worker.status.counters["late"], worker.status.counters["misdated"]) == (0, 1))


def test_deletion_removes_id_stored_only_by_learner(deployment, drift_history):
    entries, sessions, _ = drift_history
    deployment.send_items(entries)
    deployment.send_sessions(
        [msgspec.structs.replace(each, session_id=f"<{each.session_id}>") for each in sessions]
    )
    learner, _ = deployment.start_learner(), deployment.start_worker()
    learner.wait_until_learned(len(sessions))
    example = next(
        alert["examples"][0]
        for alert in deployment.read_messages(deployment.topics.drift, 1)
        if alert["examples"]
    )
    assert example in str(learner.get_json("/dashboard/overview")["alerts"])
    before = learner.registry.checkpoints[0].id
    request_visitor_deletion(deployment.settings, None, example)
    wait_until(lambda: learner.registry.checkpoints[0].id != before)
    assert example not in str(learner.get_json("/dashboard/overview")["alerts"])
    assert example.encode() not in deployment.read_compacted_values(deployment.topics.checkpoints)


def test_experiment_records_count_once_across_restarts(create_deployment):
    deployment = create_deployment({"variants.a.share": 0.5, "variants.b.share": 0.5})
    for round_, directory in enumerate(("state", "elsewhere")):
        worker, learner = deployment.start_worker(), deployment.start_learner(directory)
        deployment.send_clicks(
            Click("a", NOW + round_, f"v{n}", type="purchase", revenue=2.0) for n in range(30)
        )
        deployment.read_recommendations(30 * (round_ + 1))

        def get_totals(learner=learner):
            lines = learner.wait_until_ready().get_json("/dashboard/overview")["results"]["variants"]
            return [sum(line[name] for line in lines) for name in ("visitors", "purchases", "revenue")]

        wait_until(lambda round_=round_: get_totals() == [30, 30 * (round_ + 1), 60 * (round_ + 1)])
        worker.stop(), learner.stop()
