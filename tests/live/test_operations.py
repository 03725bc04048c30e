"""Operational tests of `nextclick run`: health, metrics, security and shutdown."""

import json
import socket
import sys
import time

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic, ResourceType

from nextclick.runtimes.kafka.cluster.producer import produce_events
from nextclick.settings import load_settings
from nextclick_streams.errors import UserError
from nextclick_streams.events import Click
from nextclick_streams.kafka import cluster as connection
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.peek import peek_messages
from nextclick_streams.kafka.properties import build_client_properties
from nextclick_streams.kafka.topics import create_topics
from nextclick_streams.settings import KafkaSettings
from tests.live.deployment import read_directory_bytes, wait_until


def test_all_roles_serve_export_metrics_and_drain_on_sigterm(deployment, click_history):
    entries, clicks = click_history
    system = deployment.start_system("--state", deployment.directory / "state").wait_until_ready()
    assert produce_events(deployment.settings, None, [clicks], entries) == len(clicks)
    deployment.send_raw(deployment.topics.clicks, [(None, b"{broken")])
    assert set(deployment.read_recommendations(len(clicks))[0]) >= {
        *("schema", "id", "visitor_id", "session_id", "position", "item_id", "timestamp", "model", "items")
    }
    wait_until(lambda: system.count_processed_sessions() == 300)
    wait_until(lambda: system.get_metric("nextclick_lag_messages") == 0)
    assert system.get_metric("nextclick_answer_seconds_count") == len(clicks)
    assert system.get_metric("nextclick_rejects_total", cause="not JSON") == 1
    assert system.get_metric("nextclick_model_age_seconds", role="worker") > 0
    assert system.get_metric("nextclick_store_size", store="frequent_patterns") > 0
    wait_until(lambda: system.get_metric("nextclick_model_version", role="worker") > 0)
    assert 'nextclick_model_info{model="popular",role="worker"} 1.0' in system.get_response("/metrics")[1]
    assert system.get_response("/health")[0] == system.get_response("/")[0] == 200
    wait_until(
        lambda: json.loads(system.get_response("/dashboard/overview")[1])["summary"]["clicks"] == len(clicks)
    )

    more = [Click("a", clicks[-1].timestamp + n, f"v{n % 7}") for n in range(3000)]
    deployment.send_clicks(more)
    assert system.terminate() == 0  # within 30 s, or it raises
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in system.log.splitlines())
    deployment.start_worker()
    answers = deployment.read_recommendations(len(clicks) + len(more))
    assert len({answer["id"] for answer in answers}) == len(answers) == len(clicks) + len(more)


def test_hung_role_fails_health_check(deployment):
    worker = deployment.start_worker().wait_until_ready()
    with worker.node.handler.lock:  # blocks the worker's batch
        wait_until(lambda: time.time() - worker.node.handler.status.last_poll_time > 0.5)
        worker.node.handler.status.last_poll_time -= 3600
        wait_until(lambda: worker.send_request("GET", "/health").status_code == 503)
    wait_until(lambda: worker.send_request("GET", "/health").status_code == 200)


def test_retention_change_that_would_erase_histories_needs_force(create_deployment):
    deployment = create_deployment({"retention": "90d"})
    deployment.start_learner().wait_until_ready().stop()
    options = [option for option in deployment.options if not option.startswith("--set=retention=")]
    command = [sys.executable, "-m", "nextclick", "run", "--role=learner", "--port=0", *options]
    refused = deployment.spawn_process([*command, "--set=retention=1h"])
    assert refused.popen.wait(120) == 2 and "--force" in refused.log
    # The topics keep their retention too.
    resource = ConfigResource(ResourceType.TOPIC, deployment.topics.sessions)
    assert (
        int(deployment.cluster.admin.describe_configs([resource])[resource].result()["retention.ms"].value)
        > 3_600_000
    )


def test_learner_process_exits_with_parent(deployment):
    system = deployment.start_system().wait_until_ready()
    system.popen.kill()
    assert wait_until(lambda: not deployment.cluster.count_members("learner"))


def test_sasl_ssl_connects_without_leaking_password(kafka, deployment):
    config = deployment.directory / "secure.toml"
    config.write_text(
        f'[kafka.client]\n"security.protocol" = "SASL_SSL"\nssl.ca.location = "{kafka.ca}"\n'
        'sasl.mechanism = "PLAIN"\nsasl.username = "shop"\n'
    )
    deployment.send_clicks([Click("a", 1_700_000_000_000, "ann")])
    arguments = [
        "--config",
        config,
        f"--set=kafka.bootstrap={kafka.secure}",
        "--state",
        deployment.directory / "state",
    ]
    system = deployment.start_system(
        *arguments, "--runner=faust", environment={"NEXTCLICK_KAFKA_SASL_PASSWORD": kafka.password}
    )
    assert len(deployment.read_recommendations(1)) == 1
    shown = system.get_response("/metrics")[1]
    assert system.terminate() == 0
    stored = read_directory_bytes(deployment.directory / "state")
    assert kafka.password not in shown + system.log + stored.decode("latin-1")


def test_authentication_error_omits_password(kafka, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 3)
    login = {"mechanism": "PLAIN", "username": "shop", "password": "hunter2"}
    client = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(kafka.ca), "sasl": login}
    settings = load_settings(kafka={"bootstrap": kafka.secure, "client": client})
    with pytest.raises(UserError, match=r"(?i)authentication") as error_info:
        Cluster(settings.kafka)
    assert "hunter2" not in f"{error_info.value} {settings!r} {settings.to_public_dict()}"


def test_unreachable_broker_reports_error(deployment):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        process = deployment.spawn_process([sys.executable, "-m", "nextclick", "run", "--kafka", address])
        assert process.popen.wait(60) == 2
    assert f"Cannot use Kafka at {address}" in process.log
    assert "Connection refused" in process.log
    assert "Traceback" not in process.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (KafkaSettings(), "--kafka HOST:PORT"),
        (KafkaSettings(bootstrap="x:1", client={"isolation.level": "read_uncommitted"}), "isolation.level"),
    ],
)
def test_invalid_kafka_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        build_client_properties(settings)


def test_unknown_client_property_is_reported(kafka):
    with pytest.raises(UserError, match=r"sasl\.pasword") as error_info:
        Cluster(KafkaSettings(bootstrap=kafka.bootstrap, client={"sasl.pasword": "hunter2"}))
    assert "hunter2" not in str(error_info.value)


def test_retention_applies_to_internal_topics_only(kafka):
    cluster = Cluster(
        KafkaSettings(bootstrap=kafka.bootstrap, prefix="kept", partitions=1, clicks_topic="events")
    )
    topics = cluster.topics
    with pytest.raises(UserError, match="events does not exist"):
        create_topics(cluster, 3_600_000)
    earlier = [
        NewTopic(name, 1, config={"retention.ms": "-1"})
        for name in ("events", topics.rejects, topics.catalog)
    ]
    for future in cluster.admin.create_topics(earlier).values():
        future.result()
    wait_until(lambda: all(cluster.list_partitions(topic.topic) for topic in earlier))
    create_topics(cluster, 3_600_000)

    def get_config_value(topic, name):
        resource = ConfigResource(ResourceType.TOPIC, topic)
        return cluster.admin.describe_configs([resource])[resource].result()[name].value

    for topic in (topics.recommendations, topics.rejects, topics.sessions, topics.forget, topics.drift):
        assert wait_until(lambda topic=topic: get_config_value(topic, "retention.ms") == "3600000")
    assert wait_until(lambda: get_config_value(topics.catalog, "cleanup.policy") == "compact")
    assert get_config_value("events", "retention.ms") == "-1"


def test_replay_throttles_clicks_and_peek_reads_them(deployment, monkeypatch):
    waits = []
    monkeypatch.setattr("nextclick.runtimes.kafka.cluster.producer.time.sleep", waits.append)
    clicks = [Click(item, 1_700_000_000_000 + n * 3_600_000, "ann") for n, item in enumerate("abc")]
    produce_events(deployment.settings, None, [clicks], [], speed=2)
    assert [round(wait / 60) for wait in waits] == [30, 60]
    sample = list(peek_messages(deployment.settings.kafka, deployment.topics.clicks, 2))
    assert [(location[-2:], json.loads(value)["item_id"]) for location, value in sample] == [
        ("@0", "a"),
        ("@1", "b"),
    ]
    with pytest.raises(UserError, match="does not exist"):
        list(peek_messages(deployment.settings.kafka, "absent", 1))


def test_learner_updates_settings_and_mismatched_worker_is_rejected(deployment, click_history, caplog):
    entries, clicks = click_history
    deployment.send_items(entries)
    deployment.send_clicks(clicks)
    worker, learner = deployment.start_worker(), deployment.start_learner()
    learner.wait_until_learned(300)
    learner.stop()

    changed = deployment.configure({"k": 3, "window": "1h"}).start_learner("elsewhere").wait_until_ready()
    assert 0 < changed.status.sizes["window_sessions"] < 300
    wait_until(lambda: "restart this worker: k is 20 here and 3 there" in caplog.text)
    worker.stop()
    options = [
        option for option in deployment.options if not option.startswith(("--set=k=", "--set=window="))
    ]
    refused = deployment.spawn_process([sys.executable, "-m", "nextclick", "run", "--role=worker", *options])
    assert refused.popen.wait(60) == 2
    assert "does not join" in refused.log and "k is 20 here and 3 there" in refused.log
    assert "window" not in refused.log and not deployment.cluster.count_members("workers")
    assert len(deployment.start_worker().wait_until_ready().get_json("/recommendations")["items"]) == 3
