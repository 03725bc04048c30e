"""Tests of routine cluster operations and of managed brokers' requirements."""

import base64
import http.server
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fastavro
import msgspec
import pytest
from confluent_kafka.admin import ConfigResource, NewTopic, ResourceType

from nextclick.runtimes.kafka.cluster.producer import produce_events
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.kafka import local, shard_processor, topics
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.mapping.mapper import CLOCK_SKEW_MS
from nextclick_streams.settings import KafkaSettings
from tests.live.deployment import wait_until
from tests.live.faults import append_closing_clicks

NOW = 1_700_000_000_000
TOKEN_SECONDS = 10
both_runners = pytest.mark.parametrize("runner", ["confluent", "faust"])


def get_topic_config(cluster, topic):
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return cluster.admin.describe_configs([resource])[resource].result()


def create_unsigned_token():
    """Return a token that expires after `TOKEN_SECONDS`, so that a test covers its renewal."""
    now = time.time()
    parts = [{"alg": "none"}, {"sub": "shop", "iat": now - 1, "exp": now + TOKEN_SECONDS}]
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().strip("=") for part in parts)
    return ".".join([*encoded, ""]), now + TOKEN_SECONDS


@both_runners
def test_recreated_clicks_topic_is_read_from_start(deployment, runner, caplog):
    def recreate_topic_and_send(first, count):
        admin, topic = deployment.cluster.admin, deployment.topics.clicks
        admin.delete_topics([topic])[topic].result()
        wait_until(lambda: not admin.create_topics([NewTopic(topic, 3)])[topic].exception())
        produce_events(deployment.settings, None, [clicks[first : first + count]], [])

    clicks = [Click(f"i{n}", NOW + n, f"v{n % 10}") for n in range(250)]
    deployment.send_clicks(clicks[:100])
    worker = deployment.start_worker(runner)
    deployment.read_recommendations(100)
    recreate_topic_and_send(100, 130)
    deployment.read_recommendations(230)
    worker.stop()
    recreate_topic_and_send(230, 20)
    deployment.start_worker(runner)
    answers = deployment.read_recommendations(250)
    assert sorted((each["item_id"], each["position"]) for each in answers) == sorted(
        (click.item_id, n // 10 + 1) for n, click in enumerate(clicks)
    )
    assert "was deleted and made again" in caplog.text


def test_changed_clicks_topic_is_rejected(create_deployment):
    deployment, other = create_deployment(), create_deployment()
    deployment.send_clicks([Click("a", NOW, "ann")])
    worker = deployment.start_worker()
    deployment.read_recommendations(1)
    worker.stop()
    refused = deployment.configure({"kafka.clicks_topic": other.topics.clicks}).start_worker()
    refused.join(60)
    with pytest.raises(UserError, match="would skip or repeat clicks"):
        refused.stop()


def test_max_length_ids_fit_message_limit(create_deployment):
    deployment = create_deployment({"k": 1000})
    ids = [f"{n:04}" + "\x01" * 996 for n in range(1000)]  # six bytes each in JSON
    deployment.send_items(map(CatalogEntry, ids))
    clicks = [Click(item, NOW + 20_000 * n, "ann") for n, item in enumerate(ids[:200])]
    deployment.send_clicks([*clicks, *append_closing_clicks(clicks)[200:203]])
    learner, _ = deployment.start_learner(), deployment.start_worker()
    learner.wait_until_learned(1)
    assert [session["items"] for session in deployment.read_closed_sessions()] == [ids[:200]]
    with deployment.open_reader(deployment.topics.recommendations) as answers:
        lengths = [len(json.loads(message.value())["items"]) for message in answers.read_to_end()]
    assert len(lengths) == 203 and 100 < min(lengths) <= max(lengths) < 1000


def test_clicks_at_clock_skew_limit_are_either_processed_or_rejected(deployment):
    first = deployment.start_worker().wait_until_ready()
    deployment.alter_topic_config(deployment.topics.clicks, {"message.timestamp.type": "CreateTime"})
    wait_until(
        lambda: (
            get_topic_config(deployment.cluster, deployment.topics.clicks)["message.timestamp.type"].value
            == "CreateTime"
        )
    )
    second = deployment.start_worker()
    wait_until(lambda: all(0 < worker.status.sizes.get("shards", 0) < 3 for worker in (first, second)))
    producer, sent_ms = deployment.cluster.create_producer(), time.time_ns() // 1_000_000 - 5000
    for n in range(60):
        click = Click(f"i{n}", sent_ms + CLOCK_SKEW_MS + n - 29, f"v{n}")
        producer.produce(deployment.topics.clicks, msgspec.json.encode(click), timestamp=sent_ms)
    producer.flush()
    rejected = [
        json.loads(each["value"])["item_id"]
        for each in deployment.read_messages(deployment.topics.rejects, 30)
    ]
    assert sorted(each["item_id"] for each in deployment.read_recommendations(30)) == sorted(
        f"i{n}" for n in range(30)
    )
    assert sorted(rejected) == [f"i{n}" for n in range(30, 60)]


def test_topics_set_cleanup_policy_and_omit_rejected_config(kafka, monkeypatch, caplog):
    monkeypatch.setattr(topics, "SEGMENT_BYTES", 1)
    cluster = Cluster(KafkaSettings(bootstrap=kafka.bootstrap, prefix="hosted", partitions=1))
    # Simulate an earlier start on a broker whose default policy is compaction.
    sessions = NewTopic(cluster.topics.sessions, 1, config={"cleanup.policy": "compact"})
    cluster.admin.create_topics([sessions])[sessions.topic].result()
    wait_until(lambda: cluster.list_partitions(sessions.topic))
    topics.create_topics(cluster, topics.WEEK_MS)
    topics.create_repartition_topic(cluster)
    assert not any(get_topic_config(cluster, topic)["cleanup.policy"].is_default for topic in cluster.topics)
    wait_until(lambda: get_topic_config(cluster, sessions.topic)["cleanup.policy"].value == "delete")
    state = get_topic_config(cluster, cluster.topics.state)
    assert state["segment.bytes"].is_default and state["max.compaction.lag.ms"].value == "3600000"
    assert caplog.text.count("Going on without segment.bytes=1, so replaced records take disk space") == 1


def test_kubernetes_variables_are_ignored_and_unknown_variable_is_reported(kafka, monkeypatch):
    for name in (
        "SERVICE_HOST",
        "SERVICE_PORT_TCP_CLIENTS",
        "PORT",
        "PORT_9092_TCP_ADDR",
        "BOOTSTRAP_SERVICE_PORT",
    ):
        monkeypatch.setenv(f"NEXTCLICK_KAFKA_{name}", "1")
    settings = KafkaSettings(bootstrap=kafka.bootstrap)
    Cluster(settings)
    monkeypatch.setenv("NEXTCLICK_KAFKA_SASL_PASWORD", "hunter2")
    with pytest.raises(UserError, match="variable NEXTCLICK_KAFKA_SASL_PASWORD") as error_info:
        Cluster(settings)
    assert "hunter2" not in str(error_info.value)


def test_consumer_creation_ignores_default_group_protocol(deployment):
    deployment.cluster.properties["group.protocol"] = "consumer"
    deployment.cluster.create_consumer().close()


def test_slow_restore_and_full_producer_queue_complete(create_deployment, click_history, monkeypatch):
    restore = shard_processor.restore_shards
    monkeypatch.setattr(
        shard_processor, "restore_shards", lambda *args, **kwargs: time.sleep(3) or restore(*args, **kwargs)
    )
    deployment = create_deployment(
        {"kafka.client.max.poll.interval.ms": 2000, "kafka.client.queue.buffering.max.messages": 50}
    )
    entries, clicks = click_history
    produce_events(deployment.settings, None, [clicks], entries)
    learner, _ = deployment.start_learner(), deployment.start_worker()
    assert len(deployment.read_recommendations(len(clicks))) == len(clicks)
    assert len(deployment.read_messages(deployment.topics.items, len(entries))) > len(entries)
    learner.wait_until_learned(300)


def test_token_provider_authenticates_and_refreshes_token(kafka, create_deployment):
    secure = {"kafka.bootstrap": kafka.secure, "kafka.client.ssl.ca.location": kafka.ca}
    deployments, workers = [create_deployment(), create_deployment()], []
    for deployment, runner in zip(deployments, ("confluent", "faust"), strict=True):
        plain = deployment.cluster
        workers.append(
            deployment.configure(
                secure | {"kafka.token_provider": f"{__name__}:create_unsigned_token"}
            ).start_worker(runner)
        )
        deployment.cluster = plain
    deployments[1].send_clicks([Click("a", NOW, "ann")])
    deployments[1].read_recommendations(1)
    workers[1].stop()
    time.sleep(TOKEN_SECONDS)
    deployments[0].send_clicks([Click("a", NOW, "ann")])
    deployments[0].read_recommendations(1)
    assert workers[0].wait_until_ready().send_request("GET", "/ready").status_code == 200
    with pytest.raises(UserError, match="returns a token and its expiry"):
        Cluster(KafkaSettings(bootstrap=kafka.secure, token_provider="time:time"))


def test_avro_click_is_processed_after_registry_recovers(create_deployment, caplog):
    fields = [{"name": "item_id", "type": "string"}, {"name": "visitor_id", "type": "string"}]
    schema = {"type": "record", "name": "Click", "fields": [*fields, {"name": "timestamp", "type": "long"}]}
    statuses = [503]

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop() if statuses else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"schema": json.dumps(schema)}).encode())

    fastavro.schemaless_writer(
        body := io.BytesIO(), schema, {"item_id": "007", "visitor_id": "v", "timestamp": NOW}
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        deployment = create_deployment({"input.schema_registry": f"http://127.0.0.1:{server.server_port}"})
        deployment.send_raw(deployment.topics.clicks, [(None, b"\0\0\0\0\1" + body.getvalue())])
        producer = deployment.cluster.create_producer()
        producer.produce(
            deployment.topics.clicks, body.getvalue(), headers={"__value_schema_id": b"\0\0\0\0\1"}
        )
        producer.flush()
        deployment.start_worker()
        assert [answer["item_id"] for answer in deployment.read_recommendations(2)] == ["007", "007"]
        server.shutdown()
    assert "gave no schema" in caplog.text and deployment.read_messages(deployment.topics.rejects) == []


def test_concurrent_starts_download_jars_once(kafka, tmp_path, monkeypatch):
    fetched = []

    def fetch_jars(command, directory, failure):
        fetched.append(command)
        time.sleep(0.2)
        (directory / "libs").mkdir()
        (directory / "libs" / "kafka.jar").touch()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(local, "_run_command", fetch_jars)
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: local.fetch_jars(), range(2))
    assert one == other and len(fetched) == 1 and (one / "kafka.jar").exists()
