"""Tests of online learning: publishing, validation, pins, load shedding and warm start."""

import io
import json
import shutil
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest

from nextclick.cli import main
from nextclick.roles.learner import Learner
from nextclick.runtimes.kafka.cluster.versions import VERSION, KafkaVersionStore, get_model_cache_directory
from nextclick.versions.version import ModelVersion
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.kafka.blobs import get_blob, put_blob
from nextclick_streams.kafka.lease import create_fenced_producer, open_transaction
from tests.live.deployment import read_directory_bytes, read_stored_supports, wait_until
from tests.live.faults import CLOSING_CLICK_COUNT

DAY = 86_400_000


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return exit_.value.code, capsys.readouterr()


def read_versions(deployment):
    with KafkaVersionStore(deployment.cluster) as versions:
        versions.catch_up()
    return versions


def wait_until_serving(deployment, worker, sessions):
    """Wait until `worker` serves a version trained on at least `sessions` sessions, and return its metadata."""

    def get_served_metadata():
        metadata = read_versions(deployment).get_serving_version()
        return (
            metadata and metadata.sessions >= sessions and worker.status.model == metadata.label and metadata
        )

    return wait_until(get_served_metadata)


def request_recommendation(deployment, item, timestamp):
    visitor = f"asker-{len(deployment.read_recommendations())}"
    deployment.send_clicks([Click(item, timestamp, visitor)])
    return wait_until(
        lambda: [answer for answer in deployment.read_recommendations() if answer["visitor_id"] == visitor]
    )[0]


def test_multi_chunk_blob_round_trips(deployment):
    data = np.random.default_rng(0).bytes(40_000_000)
    with open_transaction(create_fenced_producer(deployment.cluster, "test", 0)) as producer:
        put_blob(producer, deployment.topics.blobs, io.BytesIO(b"an earlier one"))
        blob = put_blob(producer, deployment.topics.blobs, io.BytesIO(data))
    get_blob(deployment.cluster, blob, copy := io.BytesIO())
    assert copy.getvalue() == data


def test_new_item_is_served_without_restart_and_rollback_works(create_deployment, click_history, capsys):
    entries, clicks = click_history
    deployment = create_deployment({"model.name": "neighbours"})
    deployment.send_items([*entries, CatalogEntry("A"), CatalogEntry("new")])
    deployment.send_clicks(clicks)
    worker, _ = deployment.start_worker(), deployment.start_learner()
    before = wait_until_serving(deployment, worker, 300)
    start = clicks[-1].timestamp
    pairs = [
        Click(item, start + 2 * n + step, f"w{n}")
        for n in range(50)
        for step, item in enumerate(("A", "new"))
    ]
    deployment.send_clicks(
        [*pairs, *(Click("x", start + DAY, f"late{n}") for n in range(CLOSING_CLICK_COUNT))]
    )
    after = wait_until_serving(deployment, worker, 350 + CLOSING_CLICK_COUNT)
    answer = request_recommendation(deployment, "A", start + DAY)
    assert (answer["model"], answer["items"][0]["item_id"]) == (after.label, "new")

    def run_models_command(*arguments):
        status, output = run_command(capsys, "models", *arguments, "--json", *deployment.options)
        assert status == 0, output.err
        rows = [json.loads(line) for line in output.out.splitlines()]
        (chosen,) = [row for row in rows if row["status"] in ("serving", "pinned")]
        wait_until(lambda: worker.status.model == chosen["label"])
        return chosen["status"], chosen["number"]

    assert run_models_command() == ("serving", after.number)
    status, number = run_models_command("rollback")
    assert status == "pinned" and before.number <= number < after.number
    assert run_models_command("pin", before.label) == ("pinned", before.number)
    assert "new" not in [
        item["item_id"] for item in request_recommendation(deployment, "A", start + DAY)["items"]
    ]
    assert run_models_command("unpin") == ("serving", after.number)
    status, output = run_command(capsys, "models", "pin", "neighbours@999", *deployment.options)
    assert status == 2 and after.label in output.err


def test_workers_of_one_machine_map_one_model_file(deployment):
    deployment.start_learner().wait_until_ready()
    workers = [deployment.start_system("--role=worker") for _ in range(2)]
    directory = str(get_model_cache_directory(deployment.cluster))

    def get_mapped_inodes(worker):
        worker.wait_for_log("Serving popular@0")
        mappings = Path(f"/proc/{worker.popen.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in mappings if directory in line}

    assert len(get_mapped_inodes(workers[0])) == 1 and get_mapped_inodes(workers[0]) == get_mapped_inodes(
        workers[1]
    )


def test_pruning_keeps_pinned_version(create_deployment, click_history, capsys):
    deployment = create_deployment({"kafka.keep_versions": 2, "session_gap": "1s"})
    worker, _ = deployment.start_worker(), deployment.start_learner()
    first = wait_until_serving(deployment, worker, 0)
    assert run_command(capsys, "models", "pin", first.label, *deployment.options)[0] == 0
    for sessions in range(1, 5):
        deployment.send_clicks([Click("a", click_history[1][0].timestamp + sessions * DAY, "ann")])
        wait_until(
            lambda sessions=sessions: read_versions(deployment).list_promoted()[0].sessions == sessions
        )
    kept = [metadata.sessions for metadata in read_versions(deployment).list_promoted()]
    # One more version is retained if an hour boundary has passed.
    assert kept[:2] == [4, 3] and kept[-1] == 0 and len(kept) <= 4
    assert worker.status.model == first.label


@pytest.mark.parametrize("fault", ["worse", "NaN"])
def test_invalid_version_is_not_promoted(create_deployment, click_history, monkeypatch, caplog, fault):
    _, clicks = click_history
    deployment = create_deployment({"model.name": "neighbours"})
    deployment.send_clicks(clicks)
    worker, learner = deployment.start_worker(), deployment.start_learner()
    good = wait_until_serving(deployment, worker, 300)

    def serialize_faulty_version(learned):
        version = ModelVersion.from_settings(deployment.settings)
        version.number = learned.number
        if fault == "NaN":
            state = version.model.get_state_dict() | {"weights": np.array([np.nan], np.float32)}
            version.model.get_state_dict = lambda: state
        return to_bytes(version)

    to_bytes = ModelVersion.to_serving_bytes
    monkeypatch.setattr(ModelVersion, "to_serving_bytes", serialize_faulty_version)
    for day in (1, 2):
        again = [msgspec.structs.replace(click, timestamp=click.timestamp + day * DAY) for click in clicks]
        deployment.send_clicks(again)
        learner.wait_until_learned(300 * (day + 1))
    wait_until(lambda: learner.status.counters["rejected_versions"])
    assert "is not promoted" in caplog.text
    wait_until(lambda: read_versions(deployment).get_serving_version().number <= good.number)
    wait_until(lambda: worker.status.model == read_versions(deployment).get_serving_version().label)


def test_truncated_version_falls_back_to_last_valid_version(deployment, caplog):
    learner, worker = deployment.start_learner(), deployment.start_worker()
    good = wait_until_serving(deployment, worker, 0)
    learner.stop()
    truncated_blob = good.blob | {"pieces": 2, "sha256": "0" * 64}
    bad = msgspec.structs.replace(good, number=99, label="popular@99", blob=truncated_blob)
    deployment.send_raw(deployment.topics.versions, [(f"{VERSION}99", msgspec.json.encode(bad))])
    wait_until(lambda: "popular@99 is damaged" in caplog.text)
    worker.stop()
    assert deployment.start_worker().wait_until_ready().status.model == good.label


def test_slow_training_does_not_block_serving_and_sheds_load(create_deployment, click_history, monkeypatch):
    _, clicks = click_history
    deployment = create_deployment({"kafka.shed_after_seconds": 0.5})
    learn, stuck, released = Learner.learn_sessions, threading.Event(), threading.Event()

    def learn_slowly(self, *arguments, **keywords):
        stuck.set()
        released.wait(120)
        return learn(self, *arguments, **keywords)

    monkeypatch.setattr(Learner, "learn_sessions", learn_slowly)
    learner, _ = deployment.start_learner(), deployment.start_worker()
    deployment.send_clicks(clicks[:700])
    assert stuck.wait(90)
    deployment.send_clicks(clicks[700:])
    assert len(deployment.read_recommendations(len(clicks))) == len(clicks)
    wait_until(lambda: len(deployment.read_closed_sessions()) == 300)
    threading.Timer(1, released.set).start()
    learner.wait_until_learned(300)
    assert learner.status.counters["shed_sessions"] > 0
    assert learner.status.sizes["window_sessions"] == 300


def test_warm_start_state_survives_disk_loss(create_deployment, click_history, capsys):
    entries, clicks = click_history
    deployment = create_deployment({"model.name": "neighbours"})
    sold_out = CatalogEntry(clicks[1].item_id, entries[0].attributes, available=False)
    files = {
        "clicks": clicks,
        "items": [*(entry for entry in entries if entry.item_id != sold_out.item_id), sold_out],
    }
    for name, rows in files.items():
        (deployment.directory / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    replay = [
        "replay",
        deployment.directory / "clicks.jsonl",
        "--items",
        deployment.directory / "items.jsonl",
        "--model=neighbours",
    ]
    assert run_command(capsys, *replay, "--state", deployment.directory / "state")[0] == 0
    shutil.copytree(deployment.directory / "state", deployment.directory / "other")
    patterns = read_stored_supports(deployment.directory / "state")

    # The topic also contains the export's last clicks.
    deployment.send_clicks([*clicks[-300:], Click(clicks[0].item_id, clicks[-1].timestamp, "first")])
    # The current feed omits one item of the history.
    dropped = next(entry for entry in entries if entry.item_id not in {click.item_id for click in clicks[:2]})
    feed = deployment.directory / "today.jsonl"
    feed.write_bytes(
        msgspec.json.Encoder().encode_lines([each for each in files["items"] if each != dropped])
    )
    system = deployment.start_system("--state", deployment.directory / "state", "--items", feed)
    (answer,) = (each for each in deployment.read_recommendations(301) if each["visitor_id"] == "first")
    assert not answer["items"][0]["reason"].startswith("fallback")
    assert sold_out.item_id not in [item["item_id"] for item in answer["items"]]
    assert system.get_response(f"/catalog/{dropped.item_id}")[0] == 404
    wait_until(
        lambda: (
            system.get_metric("nextclick_events_total", kind="repeated_clicks") == 300 - CLOSING_CLICK_COUNT
        )
    )
    assert system.terminate() == 0
    assert read_stored_supports(deployment.directory / "state") == patterns
    assert b"closer-1" not in read_directory_bytes(deployment.directory / "state")

    worker = deployment.start_worker().wait_until_ready()
    for visitor in (clicks[0].visitor_id, clicks[-CLOSING_CLICK_COUNT - 1].visitor_id):
        expected_items = [click.item_id for click in clicks if click.visitor_id == visitor]
        assert list(worker.get_context(visitor).history.items) == expected_items
    deployment.start_learner("empty").wait_until_ready().stop()
    assert read_stored_supports(deployment.directory / "empty") == patterns != {}
    other = deployment.start_learner("other")
    other.join(90)
    with pytest.raises(UserError, match="holds other state"):
        other.stop()
