"""Tests of recovery from crashes at each commit step, and from other process and disk failures."""

import resource
import signal
import sys
import threading
from pathlib import Path

import pytest

from nextclick_streams.kafka import lease
from nextclick_streams.sessions.sessionizer import Sessionizer
from tests.live.deployment import read_stored_supports, wait_until
from tests.live.faults import (
    CLOSING_CLICK_COUNT,
    compute_reference_output,
    count_recommendation_keys,
    count_session_keys,
    run_fault_injection,
)


def run_until_crash(deployment, step, *arguments):
    command = [
        sys.executable,
        Path(__file__).with_name("crash.py"),
        step,
        "run",
        "--port=0",
        *deployment.options,
    ]
    process = deployment.spawn_process([*command, *arguments])
    assert process.popen.wait(120) == -signal.SIGKILL, process.log


@pytest.mark.parametrize(
    ("runner", "step"),
    [
        ("confluent", "state written"),
        ("confluent", "offsets sent"),
        ("confluent", "committed"),
        ("faust", "before commit"),
        ("faust", "committed"),
    ],
)
def test_worker_crash_at_any_commit_step_is_exactly_once(deployment, click_history, runner, step):
    entries, clicks = click_history
    expected = compute_reference_output(deployment.settings, entries, clicks)
    deployment.send_clicks(clicks[:-CLOSING_CLICK_COUNT])
    deployment.send_raw(deployment.topics.clicks, [("x", b"{broken")])
    run_until_crash(deployment, step, "--role=worker", f"--runner={runner}", "--set=kafka.batch=400")
    committed = step == "committed"
    assert bool(deployment.read_recommendations(min_count=committed)) == committed
    successor = deployment.start_worker(runner)
    deployment.send_clicks(clicks[-CLOSING_CLICK_COUNT:])
    wait_until(lambda: len(deployment.read_closed_sessions()) >= expected.sessions.total())
    deployment.read_recommendations(len(clicks))
    successor.stop()
    assert count_recommendation_keys(deployment.read_recommendations()) == expected.answers
    assert count_session_keys(deployment.read_closed_sessions()) == expected.sessions
    assert len(deployment.read_messages(deployment.topics.rejects)) == 1


@pytest.mark.parametrize(
    "step",
    ["alert written", "alert committed", "model file written", "saved", "checkpoint written"],
)
def test_learner_crash_at_any_step_preserves_supports_and_alerts(deployment, drift_history, step):
    entries, closed, clicks = drift_history
    deployment.send_items(entries)
    sessions = deployment.send_sessions(closed)
    state = deployment.directory / "state"
    run_until_crash(
        deployment, step, "--role=learner", "--state", state, "--set=kafka.checkpoint_seconds=0.1"
    )
    successor = deployment.start_learner()
    successor.wait_until_learned(sessions)
    raised = [alert.id for alert in successor.node.dashboard.learner.learner.mining.drift.alerts]
    successor.stop()
    alerts = [alert["id"] for alert in deployment.read_messages(deployment.topics.drift)]
    assert alerts == raised != []
    assert (
        read_stored_supports(state) == compute_reference_output(deployment.settings, entries, clicks).supports
    )


def test_standby_learner_takes_over_without_duplicate_alerts(deployment, drift_history):
    entries, closed, clicks = drift_history
    deployment.send_items(entries)
    active = deployment.start_system("--role=learner").wait_until_ready()
    standby = deployment.start_learner("elsewhere").wait_until_ready()
    sessions = deployment.send_sessions(closed)
    wait_until(lambda: active.count_processed_sessions() == sessions)
    alerts = deployment.read_messages(deployment.topics.drift, 1)
    assert not (deployment.directory / "elsewhere").exists()
    active.kill()
    standby.wait_until_learned(sessions)
    standby.stop()
    assert deployment.read_messages(deployment.topics.drift) == alerts
    assert (
        read_stored_supports(deployment.directory / "elsewhere")
        == compute_reference_output(deployment.settings, entries, clicks).supports
    )


def test_suspended_worker_is_fenced_after_replacement(deployment, click_history):
    entries, clicks = click_history
    frozen = deployment.start_system("--role=worker", "--set=kafka.batch=20").wait_until_ready()
    deployment.send_clicks(clicks[:-CLOSING_CLICK_COUNT])
    deployment.read_recommendations(1)
    frozen.popen.send_signal(signal.SIGSTOP)
    successor = deployment.start_worker()
    deployment.read_recommendations(len(clicks) - CLOSING_CLICK_COUNT)
    frozen.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: 0 < successor.status.sizes.get("shards", 0) < 3)
    deployment.send_clicks(clicks[-CLOSING_CLICK_COUNT:])
    assert (
        count_recommendation_keys(deployment.read_recommendations(len(clicks)))
        == compute_reference_output(deployment.settings, entries, clicks).answers
    )


def test_hung_kafka_call_times_out(deployment, click_history, monkeypatch):
    entries, clicks = click_history
    claim, hung, released = lease.create_fenced_producer, threading.Event(), threading.Event()

    class HangingProducer:
        def __init__(self, *arguments):
            self.producer = claim(*arguments)

        def __getattr__(self, name):
            if name == "send_offsets_to_transaction" and not hung.is_set():
                hung.set()
                return lambda *_: released.wait()
            return getattr(self.producer, name)

    monkeypatch.setattr(lease, "create_fenced_producer", HangingProducer)
    monkeypatch.setattr(lease, "OFFSETS_TIMEOUT_SECONDS", 1)
    deployment.send_clicks(clicks)
    deployment.start_worker()
    assert (
        count_recommendation_keys(deployment.read_recommendations(len(clicks)))
        == compute_reference_output(deployment.settings, entries, clicks).answers
    )
    assert hung.is_set()
    released.set()


def test_learner_recovers_from_disk_write_errors(deployment, drift_history):
    entries, closed, clicks = drift_history
    deployment.send_items(entries)
    learner = deployment.start_system(
        "--role=learner", "--state", deployment.directory / "state"
    ).wait_until_ready()
    # Limit the size of the process's files to 20,000 bytes.
    resource.prlimit(learner.popen.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    sessions = deployment.send_sessions(closed)
    wait_until(
        lambda: learner.get_response("/ready")[0] == 503 and learner.count_processed_sessions() == sessions
    )
    assert "Cannot save" in learner.log
    resource.prlimit(learner.popen.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert learner.wait_until_ready().terminate() == 0
    assert "Traceback" not in learner.log
    assert (
        read_stored_supports(deployment.directory / "state")
        == compute_reference_output(deployment.settings, entries, clicks).supports
    )


def test_truncated_model_file_falls_back_to_last_valid_version(deployment, click_history, caplog):
    entries, clicks = click_history
    deployment.send_items(entries)
    first = deployment.start_learner()
    first.wait_until_learned(deployment.send_sessions(Sessionizer().add_clicks(clicks)[1]))
    first.stop()
    newest = max((deployment.directory / "state" / "models").glob("*[0-9].safetensors"))
    newest.write_bytes(newest.read_bytes()[:100])
    deployment.start_learner().wait_until_ready().stop()
    assert "the last good version" in caplog.text
    assert (
        read_stored_supports(deployment.directory / "state")
        == compute_reference_output(deployment.settings, entries, clicks).supports
    )


@pytest.mark.parametrize("runner", ["confluent", "faust"])
def test_random_faults_do_not_change_output(kafka, deployment, runner):
    """`benchmarks.faults` runs this on three brokers."""
    run = run_fault_injection(kafka, deployment, count=4000, workers=2, kills=3, seed=0, runner=runner)
    assert not any(run.errors), run
    assert run.patterns > 50 and run.requests["personal"] + run.requests["fallback"] > 0
