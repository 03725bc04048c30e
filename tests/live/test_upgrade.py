"""Tests the upgrade of a Kafka system written by release 0.1.0 or 0.2.0.

The 0.1.0 fixture contains the records and offsets of a synthetic run: a warm start, an unavailable and a deleted item
in both the state directory and the catalogue topic, an invalid entry, open sessions, a deleted visitor and a
pin. tests/released/kafka_0_2_0.py wrote the other.
"""

import lzma
from pathlib import Path

import msgspec
from confluent_kafka import TopicPartition

from nextclick.runtimes.kafka.cluster import shared_settings
from nextclick.runtimes.kafka.cluster.versions import KafkaVersionStore
from nextclick.settings import load_settings
from nextclick_streams.events import Click
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.lease import create_fenced_producer, open_transaction
from tests.live.deployment import read_stored_supports, wait_until
from tests.live.faults import index_result_counts

FIXTURES = Path(__file__).parents[1] / "released"


def read_fixture(name):
    return msgspec.msgpack.decode(lzma.decompress((FIXTURES / name).read_bytes()))


def restore_topics(deployment, released, monkeypatch):
    """Write each record of `released` at its original offset.

    A transaction marker fills the last offset of each gap. Longer gaps are compacted records, for which fillers
    stand in: tombstones of a key that nothing reads.
    """
    producer = create_fenced_producer(deployment.cluster, "fixture", 0)
    for name, records in released["records"].items():
        for partition in {record[0] for record in records}:
            runs, next_offset = [[]], 0
            for _, offset, key, value, *headers in (record for record in records if record[0] == partition):
                has_marker = offset > next_offset > 0
                runs[-1] += [(None, b"filler#1", None)] * (offset - next_offset - has_marker)
                runs += [[]] if has_marker else []
                runs[-1].append((value, key, dict(headers[0]) if any(headers) else None))
                next_offset = offset + 1
            for run in runs:
                with open_transaction(producer):
                    for value, key, headers in run:
                        producer.produce(
                            getattr(deployment.topics, name), value, key, partition, headers=headers
                        )
    for group, positions in released["groups"].items():
        offsets = [
            TopicPartition(getattr(deployment.topics, name), n, committed_offset, metadata or "")
            for name, n, committed_offset, metadata in positions
        ]
        consumer = deployment.cluster.create_consumer(
            {"group.id": f"{deployment.settings.kafka.prefix}.{group}"}
        )
        consumer.commit(offsets=offsets, asynchronous=False)
        consumer.close()
    get_topic_id, ids = Cluster.get_topic_id, released["topic_ids"]
    monkeypatch.setattr(
        Cluster, "get_topic_id", lambda c, name: ids.get(name.partition(".")[2]) or get_topic_id(c, name)
    )


def test_system_of_0_1_0_resumes_on_empty_disk(create_deployment, monkeypatch):
    released = read_fixture("kafka.msgpack.xz")
    deployment = create_deployment({"kafka.partitions": 2, "model.name": "neighbours"}, prefix="released")
    restore_topics(deployment, released, monkeypatch)
    assert (
        shared_settings.read_stored_settings(deployment.cluster, None, only_learning=False).model.name
        == "neighbours"
    )

    worker, learner = (
        deployment.start_worker().wait_until_ready(),
        deployment.start_learner().wait_until_ready(),
    )
    assert worker.status.model == released["pinned"]
    learner.wait_until_learned(released["learned"])
    items, now = released["items"], released["now"]
    deployment.send_clicks([Click(items[4], now, name, event_id=name) for name in ("ann", "bob", "gone")])
    deployment.send_clicks([Click(items[5], now, "ann", event_id="e1")])
    assert {each["visitor_id"]: each["position"] for each in deployment.read_recommendations(3)} == {
        "ann": 3,
        "bob": 2,
        "gone": 1,
    }
    wait_until(lambda: worker.status.counters.get("duplicates") == 1)

    def get_recommended_ids(worker, **query):
        return {item["item_id"] for item in worker.get_json("/recommendations", k=100, **query)["items"]}

    assert get_recommended_ids(worker).isdisjoint(items[:4]) and items[5] in get_recommended_ids(worker)
    assert items[5] not in get_recommended_ids(worker, visitor_id="ann", exclude_bought="true")
    assert worker.get_json("/catalog/loose")["attributes"] == {"brand": "acme"}
    learner.stop()
    assert len(deployment.read_messages(deployment.topics.rejects)) == 1

    # The next learner restores the migrated checkpoint.
    with KafkaVersionStore(deployment.cluster) as versions:
        versions.catch_up()
    assert versions.zipped_checkpoint is None
    successor = deployment.start_learner("elsewhere").wait_until_ready()
    successor.wait_until_learned(released["learned"])
    successor.stop()
    expected = {(attribute, edges): support for attribute, edges, support in released["supports"]}
    assert read_stored_supports(deployment.directory / "elsewhere") == expected
    assert get_recommended_ids(deployment.start_worker().wait_until_ready()).isdisjoint(items[:4])


def test_system_of_0_2_0_resumes_on_empty_disk(create_deployment, monkeypatch):
    released = read_fixture("kafka-0.2.0.msgpack.xz")
    deployment = create_deployment(released["settings"], prefix="released2")
    restore_topics(deployment, released, monkeypatch)
    # With its earlier options, each role gets the defaults that the system started with.
    options = [option.removeprefix("--set=") for option in deployment.options]
    worker = deployment.configure({"retention": "30d"}).start_worker()
    for only_learning in (False, True):
        stored = shared_settings.read_stored_settings(deployment.cluster, None, only_learning)
        settings = load_settings(None, stored, set=options)
        assert settings.retention == "30d"
        assert not shared_settings.describe_differences(worker.registry.settings, settings)

    # The pinned version gives the same lists, for open sessions, histories, logins and a deleted visitor.
    worker.wait_until_ready()
    for visitor_id, expected in released["responses"].items():
        response = worker.get_json("/recommendations", visitor_id=visitor_id)
        assert (response["model"], response["variant"]) == (expected["model"], expected["variant"])
        assert [each["item_id"] for each in response["items"]] == [
            each["item_id"] for each in expected["items"]
        ]
    for item_id, expected in released["items"].items():
        assert worker.get_json(f"/catalog/{item_id}").items() >= expected.items()
    assert worker.send_request("GET", "/catalog/i9").status_code == 404

    learner = deployment.start_learner().wait_until_ready()
    learner.wait_until_learned(released["learned"])
    expected_counts = index_result_counts({"variants": released["results"]})
    wait_until(
        lambda: index_result_counts(learner.get_json("/dashboard/overview")["results"]) == expected_counts, 30
    )
    assert any(
        "unreliable" in each for each in learner.get_json("/dashboard/overview")["results"]["warnings"]
    )
    assert sorted(each["id"] for each in worker.get_json("/visitors/phone")["visitors"]) == [
        "laptop",
        "phone",
        "user",
    ]
    assert not any(worker.get_json("/visitors/gone").values())

    now = released["now"]
    deployment.send_clicks([Click("i1", now, "ann", event_id="e1"), Click("i2", now, "ann", event_id="e2")])
    (response,) = deployment.read_recommendations(1)
    assert (response["item_id"], response["position"]) == ("i2", 3)
    learner.stop()
    assert len(deployment.read_messages(deployment.topics.rejects)) == 1
    supports = read_stored_supports(deployment.directory / "state")
    assert {key: support for key, support in supports.items() if key[0] == "category"} == {
        (attribute, edges): support for attribute, edges, support in released["supports"]
    }
