"""Tests of the catalogue topic under compaction, change data capture and repartitioning."""

import json

import pytest
from confluent_kafka.admin import NewPartitions

from nextclick.runtimes.kafka.catalog import reader
from nextclick.runtimes.kafka.cluster.producer import produce_events
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from tests.live.deployment import wait_until
from tests.live.faults import append_closing_clicks

NOW = 1_700_000_000_000


def get_recommended_ids(worker):
    return {item["item_id"] for item in worker.get_json("/recommendations", k=100)["items"]}


def read_keys(deployment, topic):
    with deployment.open_reader(topic) as reader:
        return [message.key() for message in reader.read_to_end()]


def read_values(deployment, topic):
    with deployment.open_reader(topic) as reader:
        return [message.value() or b"" for message in reader.read_to_end()]


def make_change_event(op, key, sku=None):
    """Return the key and value of a Debezium change event whose primary key differs from the item id."""
    change = {"op": op, "before": None if sku else {"id": key}, "after": sku and {"id": key, "sku": sku}}
    return json.dumps({"id": key}), json.dumps(change).encode()


def test_deletions_patches_and_row_keys_survive_compaction(create_deployment):
    deployment = create_deployment({"input.catalog_item_id": "sku"})
    topic, skus = deployment.topics.catalog, ["kept", "deleted", "later", "sold-out"]
    deployment.send_raw(topic, [make_change_event("c", key, sku) for key, sku in enumerate(skus, 1)])
    deployment.send_clicks(
        append_closing_clicks([Click(sku, NOW + n, f"v{n}") for n in range(4) for sku in reversed(skus)])
    )
    learner, worker = deployment.start_learner(), deployment.start_worker()
    wait_until(
        lambda: get_recommended_ids(worker) == set(skus) and learner.status.counters.get("learned_sessions")
    )
    deployment.send_raw(topic, [make_change_event("d", 2), (make_change_event("d", 2)[0], None)])
    for change in ({"stock": 0}, {"brand": "acme"}, {"price": 3}):
        worker.send_request("PATCH", "/catalog", json={"sku": "sold-out", **change}).raise_for_status()
    wait_until(lambda: read_keys(deployment, deployment.topics.items).count(b"entry/deleted") == 2)
    wait_until(lambda: b"price" in b"".join(read_values(deployment, deployment.topics.items)))
    worker.stop(), learner.stop()

    # With all roles stopped, compact the topic fully, then delete a row by key only.
    deployment.enable_eager_compaction(topic, drop_tombstones=True)

    def is_compacted():
        deployment.send_raw(topic, [make_change_event("u", 1, "kept")])
        keys = read_keys(deployment, topic)
        return make_change_event("d", 2)[0].encode() not in keys and keys.count(b"sold-out") == 1

    wait_until(is_compacted)
    deployment.alter_topic_config(topic, {"delete.retention.ms": 86_400_000})
    deployment.send_raw(topic, [(make_change_event("d", 3)[0], None)])
    restarted = deployment.start_worker().wait_until_ready()
    assert restarted.status.model and get_recommended_ids(restarted) == {"kept"}
    assert (
        restarted.get_json("/catalog/sold-out")["attributes"].items() >= {"brand": "acme", "price": 3}.items()
    )


def test_item_deleted_before_session_close_is_not_recommended(deployment):
    deployment.send_clicks([Click(item, NOW + n, f"v{n}") for n in range(9) for item in ("doomed", "kept")])
    learner, worker = deployment.start_learner(), deployment.start_worker()
    deployment.read_recommendations(18)
    deployment.send_raw(deployment.topics.catalog, [("doomed", None), ('{"other": 1}', None)])
    wait_until(lambda: worker.status.sizes["catalog_deleted_items"])
    deployment.send_clicks(append_closing_clicks([Click("kept", NOW + 9, "v0")])[1:])
    learner.wait_until_learned(9)
    wait_until(lambda: "kept" in get_recommended_ids(worker))
    assert "doomed" not in get_recommended_ids(worker)
    assert "key" in deployment.read_messages(deployment.topics.rejects, 1)[0]["reason"]


def test_added_catalog_partitions_are_consumed(deployment, monkeypatch):
    monkeypatch.setattr(reader, "DISCOVER_SECONDS", 0.3)
    worker = deployment.start_worker().wait_until_ready()
    topic = deployment.topics.catalog
    deployment.cluster.admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
    wait_until(lambda: len(deployment.cluster.list_partitions(topic)) == 4)
    produce_events(deployment.settings, None, [], [CatalogEntry(f"i{n}") for n in range(20)])
    assert all(deployment.cluster.get_end_offsets(topic, [0, 1, 2, 3]).values())
    wait_until(lambda: len(get_recommended_ids(worker)) == 20)


def test_full_feed_replaces_catalog_without_resending_entries(deployment):
    feed = [CatalogEntry(item, {"brand": "acme"}) for item in "abcde"]
    produce_events(deployment.settings, None, [], feed)
    with pytest.raises(UserError, match="lacks 4 of the 5"):
        produce_events(deployment.settings, None, [], feed[:1])
    produce_events(deployment.settings, None, [], feed[:4])
    assert read_keys(deployment, deployment.topics.catalog)[6:] == [b"e"]
    worker = deployment.start_worker().wait_until_ready()
    worker.send_request(
        "POST", "/clicks", json=[{"visitor_id": "v", "item_id": i, "timestamp": NOW} for i in "xea"]
    )
    answer = worker.get_json("/recommendations", visitor_id="v")
    assert {item["item_id"] for item in answer["items"]} == set("bcd")
