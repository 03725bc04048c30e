"""Wrote kafka-0.2.0.msgpack.xz, run with the sources of commit 7e35621 on PYTHONPATH: `kafka_0_2_0.py HOST:PORT`."""

import json
import lzma
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import msgspec
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

from nextclick import Recommender

START, MINUTE = 1_700_000_000_000, 60_000
BOOTSTRAP, PREFIX = sys.argv[1], "released2"
SETTINGS = {
    "model.name": "neighbours",
    "model.remembered_clicks": 4000,
    "variants.a.share": 0.5,
    "variants.b.share": 0.5,
    "variants.b.model": "popular",
    "kafka.partitions": 2,
    "kafka.keep_versions": 2,
    "kafka.publish_seconds": 2,
}
OPTIONS = ["--kafka", BOOTSTRAP, *(f"--set={key}={value}" for key, value in SETTINGS.items())]
OPTIONS += [f"--set=kafka.prefix={PREFIX}"]
NEXTCLICK = [sys.executable, "-m", "nextclick"]


def wait_until(probe):
    while not (result := probe()):
        assert system.poll() is None, log_path.read_text()
        time.sleep(0.5)
    return result


def send_request(method, path, body=None, **query):
    return client.request(method, path, json=body, params=query).raise_for_status().json()


def make_click(item, minute, visitor, **fields):
    return {"item_id": f"i{item}", "timestamp": START + int(minute * MINUTE), "visitor_id": visitor, **fields}


def post_sessions(numbers):
    clicks = [
        make_click(item, n + step / 100, f"v{n}", type="purchase" if step == 3 and n % 5 == 0 else "view")
        for n in numbers
        for step, item in enumerate([n % 25, n % 25 + 1, n % 25 + 2, n % 25])
    ]
    send_request("POST", "/clicks", clicks)


def read_metric(name):
    return float((re.findall(rf"{name}.* (\S+)", client.get("/metrics").text) or [0])[0])


def wait_until_idle(min_sessions):
    """Wait until the learner has had no new session for longer than the workers' reorder window."""
    wait_until(lambda: read_metric('kind="learned_sessions"') >= min_sessions)
    previous = None
    while previous != (previous := read_metric('kind="learned_sessions"')):
        time.sleep(10)
    return int(previous)


def read_records(topic):
    """Return (partition, offset, key, value, headers) for each committed record."""
    consumer = Consumer({"bootstrap.servers": BOOTSTRAP, "group.id": "export", "enable.partition.eof": True})
    unread, records = set(admin.list_topics().topics[topic].partitions), []
    consumer.assign([TopicPartition(topic, partition, 0) for partition in unread])
    while unread:
        if (message := consumer.poll()).error():
            unread.discard(message.partition())
        else:
            records.append(
                [message.partition(), message.offset(), message.key(), message.value(), message.headers()]
            )
    consumer.close()
    return records


directory = Path(tempfile.mkdtemp())
log_path, admin = directory / "log", AdminClient({"bootstrap.servers": BOOTSTRAP})
command = [*NEXTCLICK, "run", "--port=0", "--state", directory / "state", *OPTIONS]
system = subprocess.Popen(command, stderr=log_path.open("wb"))
try:
    url = wait_until(lambda: re.search(r"at (http://[\d.:]+)", log_path.read_text()))[1]
    wait_until(lambda: "Answering for shards" in log_path.read_text())
    client = httpx.Client(base_url=url, trust_env=False, timeout=600)
    send_request(
        "PUT", "/catalog", [{"item_id": f"i{n}", "category": f"c{n % 5}", "price": n} for n in range(30)]
    )
    send_request("POST", "/clicks", make_click(3, 0, "phone", user_id="user", type="purchase", revenue=7.5))
    send_request("POST", "/clicks", make_click(4, 0, "gone"))
    post_sessions(range(100))
    wait_until_idle(60)
    wait_until(lambda: send_request("GET", "/recommendations")["model"] != "neighbours@0")
    # The deletion triggers the last checkpoint, so the later sessions are only in their topic.
    send_request("DELETE", "/visitors/gone")
    wait_until_idle(60)
    subprocess.run([*NEXTCLICK, "models", "pin", send_request("GET", "/recommendations")["model"], *OPTIONS])
    send_request("PATCH", "/catalog", [{"item_id": "i5", "brand": "acme"}, {"item_id": "i8", "stock": 0}])
    send_request("POST", "/catalog", [{"item_id": "i9", "deleted": True}, {"item_id": "late"}])
    producer = Producer({"bootstrap.servers": BOOTSTRAP})
    producer.produce(f"{PREFIX}.catalog", b"{broken", b"x")
    producer.flush()
    post_sessions(range(100, 150))
    open_clicks = [
        make_click(11, 150, "laptop", user_id="user"),
        make_click(12, 150, "ann", event_id="e1"),
        make_click(13, 150, "ann", type="cart"),
    ]
    send_request("POST", "/clicks", open_clicks)
    expected = {"learned": wait_until_idle(110), "now": START + 150 * MINUTE, "settings": SETTINGS}
    visitors = ["ann", "user", "laptop", "phone", "gone", "v0", "v1", "v2", "v148", "v149"]
    expected["responses"] = {
        name: send_request("GET", "/recommendations", visitor_id=name) for name in visitors
    }
    expected["items"] = {item: send_request("GET", f"/catalog/{item}") for item in ("i5", "i8", "late")}
    expected["results"] = send_request("GET", "/dashboard/overview")["results"]["variants"]
finally:
    system.terminate()
    system.wait()

patterns = Recommender.load(directory / "state").patterns("category", compact_only=False)
expected["supports"] = [["category", json.dumps(each.edges), each.support] for each in patterns]
topics = [topic for topic in admin.list_topics().topics if topic.startswith(f"{PREFIX}.")]
records = {topic.partition(".")[2]: read_records(topic) for topic in topics}
del records["recommendations"], records["replies"]
# Keep only the offsets of replaced model chunks and checkpoint values, as compaction would.
for name in ("blobs", "checkpoints"):
    latest = {(record[0], record[2]): record for record in records[name]}
    records[name] = sorted(latest.values())
expected["records"] = records
expected["topic_ids"] = {
    topic.partition(".")[2]: str(future.result().topic_id)
    for topic, future in admin.describe_topics(TopicCollection(topics)).items()
}
expected["groups"] = {}
for role in ("workers", "learner"):
    (future,) = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(f"{PREFIX}.{role}")]).values()
    expected["groups"][role] = [
        [each.topic.partition(".")[2], each.partition, each.offset, each.metadata]
        for each in future.result().topic_partitions
    ]
Path(__file__).with_name("kafka-0.2.0.msgpack.xz").write_bytes(
    lzma.compress(msgspec.msgpack.encode(expected))
)
