"""Tests of input stream handling under both runners."""

import random
import time

import msgspec
import pytest
from confluent_kafka import ConsumerGroupTopicPartitions
from faust.transport.consumer import Consumer as FaustConsumer

from nextclick.runtimes.kafka.cluster.producer import request_visitor_deletion
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.kafka.lease import create_fenced_producer
from tests.live.deployment import read_directory_bytes, read_stored_supports, wait_until
from tests.live.faults import (
    CLOSING_CLICK_COUNT,
    compute_reference_output,
    count_recommendation_keys,
    count_session_keys,
)

NOW = 1_700_000_000_000
both_runners = pytest.mark.parametrize("runner", ["confluent", "faust"])


def get_item_ids(answer):
    return [item["item_id"] for item in answer["items"]]


@both_runners
def test_idle_time_closes_session_with_empty_partitions(create_deployment, runner):
    deployment = create_deployment({"session_gap": "1s"})
    deployment.send_clicks([Click(item, NOW + n, "ann") for n, item in enumerate("abc")])
    deployment.start_worker(runner)
    assert [answer["position"] for answer in deployment.read_recommendations(3)] == [1, 2, 3]
    assert [session["items"] for session in wait_until(deployment.read_closed_sessions)] == [["a", "b", "c"]]


@both_runners
def test_invalid_messages_are_rejected_with_reason_and_offset(deployment, runner):
    good = msgspec.json.encode(Click("007", NOW, "ann"))
    in_2099 = msgspec.json.encode(Click("a", 4_070_908_800_000, "bob"))
    bad = [b"{broken", b'{"item_id": "\xff"}', b"[]", None, in_2099]
    deployment.send_raw(deployment.topics.clicks, [("ann", value) for value in (good, *bad, good)])
    worker = deployment.start_worker(runner)
    assert [(answer["item_id"], answer["position"]) for answer in deployment.read_recommendations(2)] == [
        ("007", 1),
        ("007", 2),
    ]
    rejects = deployment.read_messages(deployment.topics.rejects, 5)
    assert [entry["offset"] for entry in rejects] == [1, 2, 3, 4, 5]
    assert len({entry["cause"] for entry in rejects}) == 5
    assert all(entry["reason"] and entry["topic"] == deployment.topics.clicks for entry in rejects)
    wait_until(lambda: worker.status.ready and worker.status.lag == 0)
    assert deployment.read_closed_sessions() == []


@both_runners
def test_next_worker_resumes_after_shutdown_under_load(deployment, runner):
    clicks = [Click(f"i{n % 50}", NOW + n, f"v{n}") for n in range(150)]
    deployment.send_clicks(clicks[:1])
    worker = deployment.start_worker(runner)
    deployment.read_recommendations(1)
    worker.stopping.set()
    for click in clicks[1:]:
        deployment.send_clicks([click])
        time.sleep(0.005)
    worker.stop()
    deployment.start_worker(runner)
    assert sorted(answer["timestamp"] for answer in deployment.read_recommendations(150)) == [
        NOW + n for n in range(150)
    ]


def test_faust_refetches_messages_dropped_by_rebalance(deployment, monkeypatch):
    fetch, dropped = FaustConsumer.getmany, []

    async def drop_first_fetch(consumer, timeout):
        fetched = [each async for each in fetch(consumer, timeout)]
        if fetched and not dropped:
            dropped.extend(fetched)
            await consumer.perform_seek()
            return
        for each in fetched:
            yield each

    monkeypatch.setattr(FaustConsumer, "getmany", drop_first_fetch)
    deployment.send_clicks([Click("a", NOW + n, f"v{n}") for n in range(30)])
    deployment.start_worker("faust")
    assert len(deployment.read_recommendations(30, 40)) == 30
    assert dropped


def test_group_offsets_reach_end_offsets(deployment, click_history):
    deployment.send_clicks(click_history[1])
    deployment.start_worker()
    ends = deployment.cluster.get_end_offsets(deployment.topics.clicks, [0, 1, 2])

    def get_committed_offsets():
        group = f"{deployment.settings.kafka.prefix}.workers"
        found = deployment.cluster.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
        topic_partitions = found[group].result().topic_partitions
        return {
            topic_partition.partition: topic_partition.offset
            for topic_partition in topic_partitions
            if topic_partition.topic == deployment.topics.clicks
        }

    assert wait_until(lambda: get_committed_offsets() == ends)


@both_runners
def test_duplicate_and_late_clicks_are_detected_across_restart(deployment, runner):
    deployment.send_clicks([Click("a", NOW, "ann", event_id="e1")])
    first = deployment.start_worker(runner)
    deployment.read_recommendations(1)
    first.stop()
    deployment.send_clicks(
        [Click("a", NOW, "ann", event_id="e1"), Click("b", NOW - 5000, "ann", event_id="e2")]
    )
    second = deployment.start_worker(runner)
    assert [(answer["item_id"], answer["position"]) for answer in deployment.read_recommendations(2)] == [
        ("a", 1),
        ("b", 2),
    ]
    wait_until(lambda: second.status.counters.get("late") == second.status.counters.get("duplicates") == 1)


@both_runners
def test_arbitrarily_keyed_clicks_form_one_session_across_workers(deployment, runner):
    workers = [deployment.start_worker(runner), deployment.start_worker(runner)]
    wait_until(lambda: all(0 < worker.status.sizes.get("shards", 0) < 3 for worker in workers))
    keys = random.Random(0)
    clicks = [Click(f"i{n}", NOW + n, f"v{n % 10}") for n in range(200)]
    deployment.send_clicks(clicks, key=lambda click: keys.choice([None, click.item_id, click.visitor_id]))
    answers = deployment.read_recommendations(200)
    for visitor in range(10):
        visitor_responses = [answer for answer in answers if answer["visitor_id"] == f"v{visitor}"]
        assert len({answer["session_id"] for answer in visitor_responses}) == 1
        assert [answer["position"] for answer in visitor_responses] == list(range(1, 21))
    assert all(worker.status.clicks for worker in workers)


@pytest.mark.parametrize(
    ("runner", "playback"),
    [
        ("confluent", "slowly"),
        ("confluent", "after an outage, with no keys"),
        ("confluent", "keyed by visitor"),
        ("faust", "at full speed"),
    ],
)
def test_sessions_and_patterns_match_embedded_runtime(create_deployment, click_history, runner, playback):
    entries, clicks = click_history
    deployment = create_deployment(
        {"kafka.batch": 100, "kafka.keyed_by_visitor": playback == "keyed by visitor"}
    )
    expected = compute_reference_output(deployment.settings, entries, clicks)
    deployment.send_items(entries)
    learner, worker = deployment.start_learner(), deployment.start_worker(runner).wait_until_ready()
    if playback == "slowly":
        for start in range(0, len(clicks), 25):
            deployment.send_clicks(clicks[start : start + 25])
            time.sleep(0.02)
    elif playback.startswith("after an outage"):
        deployment.send_clicks(clicks[:500])
        deployment.read_recommendations(500)
        worker.stop()
        # The remaining clicks span hours of event time, with each visitor's clicks on several partitions.
        deployment.send_clicks(clicks[500:], key=lambda click: str(click.timestamp))
        deployment.start_worker(runner), deployment.start_worker(runner)
    else:
        deployment.send_clicks(clicks)
    learner.wait_until_learned(expected.sessions.total())
    learner.stop()
    assert count_recommendation_keys(deployment.read_recommendations()) == expected.answers
    assert count_session_keys(deployment.read_closed_sessions()) == expected.sessions
    assert read_stored_supports(deployment.directory / "state") == expected.supports != {}


def test_bot_session_is_bounded_and_anonymous_clicks_are_rejected(deployment, click_history):
    entries, clicks = click_history
    start, rng = clicks[-1].timestamp, random.Random(0)
    bot = [Click(rng.choice(entries).item_id, start + n, "bot") for n in range(10_000)]
    deployment.send_items(entries)
    last = [Click("a", start + 86_400_000, f"last{n}") for n in range(9)]
    deployment.send_clicks([*clicks, *bot, *last])
    anonymous_click = msgspec.json.encode({"item_id": "a", "timestamp": start, "visitor_id": None})
    deployment.send_raw(deployment.topics.clicks, [(None, anonymous_click)] * 1000)
    learner, _ = deployment.start_learner(), deployment.start_worker()
    learner.wait_until_learned(301 + CLOSING_CLICK_COUNT)
    assert (
        max(answer["position"] for answer in deployment.read_recommendations(len(clicks) + 10_009)) == 10_000
    )
    assert len(deployment.read_messages(deployment.topics.rejects, 1000)) == 1000
    assert max(len(session["items"]) for session in deployment.read_closed_sessions()) == 200
    assert deployment.read_messages(deployment.topics.drift) == []


def test_store_sizes_are_bounded_under_visitor_and_item_churn(create_deployment):
    deployment = create_deployment(
        {"window": "2h", "retention": "2h", "model.name": "repeat", "kafka.checkpoint_seconds": 1}
    )
    worker, learner, settings = deployment.start_worker(), deployment.start_learner(), deployment.settings
    # Milliseconds between sessions, clicks per session, and consecutive sessions that share one graphlet.
    spacing, length, sessions_per_graphlet = 360_000, 4, 4
    # Stream time is the end of the penultimate session. Sessions up to one gap before it are still open.
    still_open = 1 + 1 + settings.gap_ms // spacing
    # The latest sweep was less than a gap before stream time.
    retained_count = 1 + (settings.retention_ms + settings.gap_ms) // spacing
    # The window's watermark needs two consecutive sessions. They arrive shard by shard, so it may lag by one
    # session per shard, and by one more if the last session closes alone.
    in_window = settings.window_ms // spacing + settings.kafka.partitions + 1
    limits = {
        "open_sessions": still_open,
        "paused_sessions": retained_count - still_open,
        "visitors": retained_count,
        "event_ids": retained_count * length,
        "window_sessions": in_window,
        "graphlets": in_window // sessions_per_graphlet + 1,
    }

    def is_within_limits():
        sizes = learner.status.sizes | worker.status.sizes
        return all(0 < sizes[store] <= limit for store, limit in limits.items())

    for sent in (120, 240):
        clicks = [
            Click(
                f"i{n}-{step}",
                NOW + n * spacing + step,
                f"v{n}",
                f"s{n}",
                f"e{n}-{step}",
                attributes={"kind": f"k{n // sessions_per_graphlet}-{step % 3}"},
            )
            for n in range(sent - 120, sent)
            for step in range(length)
        ]
        # Two visitors per key, so that the last two advance the watermark in any partition order.
        deployment.send_clicks(clicks, key=lambda click: str((click.timestamp - NOW) // (2 * spacing)))
        learner.wait_until_learned(sent - still_open)
        assert wait_until(is_within_limits)


def test_aborted_transaction_clicks_are_ignored(deployment):
    producer = create_fenced_producer(deployment.cluster, "shop", 0)
    for item, end in (("aborted", producer.abort_transaction), ("kept", producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(deployment.topics.clicks, msgspec.json.encode(Click(item, NOW, "ann")), "ann")
        producer.flush()
        end()
    worker = deployment.start_worker()
    assert [answer["item_id"] for answer in deployment.read_recommendations(1)] == ["kept"]
    wait_until(lambda: worker.status.lag == 0)


def test_unavailable_item_is_excluded_and_invalid_entry_is_rejected_once(deployment):
    deployment.send_items(CatalogEntry(item) for item in "abc")
    deployment.send_raw(deployment.topics.catalog, [("x", b"{broken")])
    worker, learner = deployment.start_worker(), deployment.start_learner()
    for sent, available in enumerate((True, False, True), 1):
        deployment.send_items([CatalogEntry("b", available=available), CatalogEntry(f"new{sent}")])
        wait_until(lambda sent=sent: worker.status.sizes.get("catalog_items") == 3 + sent)
        deployment.send_clicks([Click("a", NOW + sent, "ann")])
        assert ("b" in get_item_ids(deployment.read_recommendations(sent)[-1])) == available
    deployment.read_messages(deployment.topics.rejects, 1)
    learner.stop()
    successor = deployment.start_learner("elsewhere")
    wait_until(lambda: successor.status.sizes)
    assert [entry["topic"] for entry in deployment.read_messages(deployment.topics.rejects)] == [
        deployment.topics.catalog
    ]


def test_segment_events_are_mapped_and_attributes_reach_learner(create_deployment):
    deployment = create_deployment({"input.format": "segment", "session_gap": "1s"})

    def make_event(visitor, step, name="Product Viewed"):
        product = {"product_id": f"{visitor}{step % 3}", "category": "xyz"[step % 3]}
        time = f"2023-11-14T22:13:20.00{step}Z"
        fields = {"event": name, "anonymousId": visitor, "timestamp": time, "messageId": f"{visitor}{step}"}
        return None, msgspec.json.encode({"type": "track", "properties": product, **fields})

    views = [make_event(visitor, step) for step in range(4) for visitor in ("ann", "bob")]
    # Ann's third view shares its partition only with a skipped event, which must not reorder it.
    third = views.pop(4)[1]
    deployment.send_raw(deployment.topics.clicks, views, partition=0)
    deployment.send_raw(
        deployment.topics.clicks, [(None, third), make_event("ann", 5, "Newsletter Opened")], partition=1
    )
    learner, _ = deployment.start_learner(), deployment.start_worker()
    learner.wait_until_learned(2)
    learner.stop()
    assert len(deployment.read_recommendations()) == 8
    assert ["ann0", "ann1", "ann2", "ann0"] in [
        session["items"] for session in deployment.read_closed_sessions()
    ]
    assert read_stored_supports(deployment.directory / "state") == {
        ("category", '[["x", "y"], ["x", "z"], ["y", "z"]]'): 2
    }


@both_runners
def test_deleted_visitor_is_absent_from_all_state(deployment, runner):
    deployment.send_clicks(
        [Click("a", NOW, "ann-77"), Click("b", NOW + 7_200_000, "ann-77"), Click("c", NOW + 7_200_001, "bob")]
    )
    worker, learner = deployment.start_worker(runner), deployment.start_learner()
    learner.wait_until_learned(1)
    request_visitor_deletion(deployment.settings, None, "ann-77")
    wait_until(
        lambda: any(report["forget"] for report in deployment.read_messages(deployment.topics.sessions))
    )
    worker.stop(), learner.stop()
    for topic in (deployment.topics.state, deployment.topics.blobs, deployment.topics.items):
        assert b"ann-77" not in deployment.read_compacted_values(topic)
    assert "ann-77" not in str(deployment.read_messages(deployment.topics.sessions))
    assert b"ann-77" not in read_directory_bytes(deployment.directory / "state")
    deployment.start_worker(runner)
    deployment.send_clicks([Click("d", NOW + 7_200_002, "ann-77"), Click("e", NOW + 7_200_003, "bob")])
    assert {answer["item_id"]: answer["position"] for answer in deployment.read_recommendations(5)[3:]} == {
        "d": 1,
        "e": 2,
    }


@both_runners
def test_invalid_order_line_is_rejected_once_and_other_lines_apply(create_deployment, runner):
    deployment = create_deployment({"input.format": "segment"})
    products = [{"product_id": "a"}, {"name": "no id"}, {"product_id": "b"}]
    order = {
        "event": "Order Completed",
        "anonymousId": "ann",
        "timestamp": NOW,
        "properties": {"products": products},
    }
    deployment.send_raw(deployment.topics.clicks, [(None, msgspec.json.encode(order))])
    deployment.start_worker(runner)
    assert [each["item_id"] for each in deployment.read_recommendations(2)] == ["a", "b"]
    assert [each["offset"] for each in deployment.read_messages(deployment.topics.rejects, 1, 20)] == [0]
