"""The HTTP API on every worker's port."""

import secrets
import signal
import threading
import time

import pytest

from nextclick.runtimes.kafka.catalog.reader import CatalogReader
from nextclick.runtimes.kafka.worker.heartbeats import WorkerHeartbeats
from nextclick_streams.events import CatalogEntry, Click
from tests.live.deployment import client, wait_until

NOW = 1_700_000_000_000
VISITORS = [f"v{number}" for number in range(40)]


def get_top_item(worker, visitor):
    """Return the top recommendation. For the repeat model, it is the penultimate item that `visitor` viewed."""
    return worker.get_json("/recommendations", visitor_id=visitor, k=1)["items"][0]


def send_visitor_clicks(deployment, step=0):
    items = [f"own{step}-{{}}", "last"]
    clicks = [
        Click(item.format(visitor), NOW + 10 * step + n, visitor)
        for visitor in VISITORS
        for n, item in enumerate(items)
    ]
    deployment.send_clicks(clicks)
    deployment.read_recommendations(len(clicks) * (step + 1))


def wait_for_rebalance(*workers):
    wait_until(lambda: all(0 < worker.status.sizes.get("shards", 0) < 3 for worker in workers))
    return [worker.wait_until_ready() for worker in workers]


@pytest.mark.parametrize(("runner", "keyed"), [("confluent", False), ("confluent", True), ("faust", False)])
def test_any_worker_serves_each_visitor_session(create_deployment, runner, keyed):
    deployment = create_deployment({"model.name": "repeat", "kafka.keyed_by_visitor": keyed})
    workers = wait_for_rebalance(deployment.start_worker(runner), deployment.start_worker(runner))
    send_visitor_clicks(deployment)
    for worker in workers:
        assert [get_top_item(worker, name)["item_id"] for name in VISITORS] == [
            f"own0-{name}" for name in VISITORS
        ]
    for worker in workers:
        click = {"visitor_id": "v7", "item_id": "posted", "timestamp": NOW + 5, "event_id": "e1"}
        taken = worker.send_request("POST", "/clicks", json=click).json()
        expected = [(3, "e1")] if worker is workers[0] else []
        assert [(each["position"], each["event_id"]) for each in taken["recommendations"]] == expected
        assert (taken["accepted"], taken["skipped"]) == (len(expected), 1 - len(expected))


def test_responses_stay_correct_during_rebalance(create_deployment):
    deployment = create_deployment({"model.name": "repeat"})
    first = deployment.start_worker().wait_until_ready()
    send_visitor_clicks(deployment)

    def request_until(done):
        while not done():
            for name in VISITORS[::7]:
                assert get_top_item(first, name)["item_id"] == f"own0-{name}"
                assert first.send_request("GET", "/ready").status_code == 200

    second = deployment.start_worker()
    request_until(
        lambda: (
            second.status.has_assignment and first.status.has_assignment and first.status.sizes["shards"] < 3
        )
    )
    second.stopping.set()
    request_until(lambda: not second.is_alive())
    assert first.status.counters["missed_contexts"] == 0
    assert first.status.counters["clicks"] == 80  # counters are per worker


def test_unreachable_shard_owner_yields_fallback_and_keeps_posted_click(create_deployment, monkeypatch):
    monkeypatch.setattr("nextclick.runtimes.kafka.worker.backend.REPLY_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("nextclick.runtimes.kafka.worker.node.HANDOVER_SECONDS", 0)
    placement = {"placement": "home", "placements.home.k": 2, "placements.home.rules.only.brand": '["acme"]'}
    deployment = create_deployment(
        {"model.name": "repeat", "kafka.client.session.timeout.ms": 30_000} | placement
    )
    deployment.send_items(
        CatalogEntry(f"{brand}{n}", {"brand": brand}) for brand in ("other", "acme") for n in range(3)
    )
    suspended, active_worker = (
        deployment.start_system("--role=worker").wait_until_ready(),
        deployment.start_worker(),
    )
    wait_for_rebalance(active_worker)
    send_visitor_clicks(deployment)
    suspended.popen.send_signal(signal.SIGSTOP)  # its port stays open, but does not respond
    reasons = {}
    for name in VISITORS[:8]:
        started = time.monotonic()
        reasons[name] = get_top_item(active_worker, name)["reason"]
        assert time.monotonic() - started < 5  # far below the group's timeout
    fallback_visitors = [name for name, reason in reasons.items() if reason.startswith("fallback")]
    assert 0 < len(fallback_visitors) == active_worker.status.counters["missed_contexts"] < 8
    click = {"visitor_id": fallback_visitors[0], "item_id": "posted", "timestamp": NOW + 5}
    (answer,) = active_worker.send_request("POST", "/clicks", json=click).json()["recommendations"]
    assert (answer["id"], answer["position"], answer["placement"]) == ("", 0, "home")
    assert [item["item_id"][:-1] for item in answer["items"]] == ["acme", "acme"]
    suspended.popen.send_signal(signal.SIGCONT)
    assert deployment.read_recommendations(81)[-1]["position"] == 3


def test_catalog_deletion_and_dashboard_routes_work_on_any_worker_with_token(create_deployment):
    token = secrets.token_hex(16)
    deployment = create_deployment({"model.name": "repeat", "http.token": token, "input.format": "segment"})
    one, other = wait_for_rebalance(deployment.start_worker(), deployment.start_worker())

    def call_api(worker, method, path, body=None):
        response = worker.send_request(method, path, json=body, headers={"authorization": f"Bearer {token}"})
        return response.status_code, response.json()

    assert call_api(one, "GET", "/dashboard/overview")[0] == 503
    feed = [{"item_id": item, "brand": "acme"} for item in "abcd"]
    assert call_api(one, "PUT", "/catalog", feed)[0] == 200
    assert call_api(one, "PUT", "/catalog", feed[:1])[0] == 422
    assert call_api(one, "PUT", "/catalog", feed[:3])[1]["removed"] == 1
    assert call_api(one, "PATCH", "/catalog", {"item_id": "a", "price": 5})[0] == 200
    assert call_api(one, "GET", "/catalog/a")[1]["attributes"] == {"brand": "acme", "price": 5}
    wait_until(lambda: call_api(other, "GET", "/catalog/a") == call_api(one, "GET", "/catalog/a"))

    view = {"event": "Product Viewed", "anonymousId": "ann", "timestamp": "2023-11-14T22:13:20Z"}
    events = [view | {"properties": {"product_id": item}} for item in "ba"]
    assert [each["position"] for each in call_api(one, "POST", "/clicks", events)[1]["recommendations"]] == [
        1,
        2,
    ]
    for worker in (one, other):
        assert call_api(worker, "GET", "/recommendations?visitor_id=ann")[1]["items"][0]["item_id"] == "b"
    assert call_api(other, "DELETE", "/visitors/ann") == (200, {"sessions": 1})
    assert call_api(one, "GET", "/recommendations?visitor_id=ann")[1]["items"][0]["reason"].startswith(
        "fallback"
    )

    deployment.start_learner().wait_until_ready()
    wait_until(lambda: call_api(other, "GET", "/dashboard/overview")[1].get("summary", {}).get("clicks") == 2)
    for path in ("/recommendations", "/peer/context", "/dashboard/explore"):
        assert one.send_request("POST", path).status_code == 401
        cross_site = {"authorization": f"Bearer {token}", "sec-fetch-site": "cross-site"}
        assert client.post(one.url + path, headers=cross_site).status_code == 403


def test_unapplied_catalog_entries_are_an_error(deployment, monkeypatch):
    worker, resumed = deployment.start_worker().wait_until_ready(), threading.Event()
    is_paused, poll = threading.Event(), CatalogReader.poll
    monkeypatch.setattr("nextclick.runtimes.kafka.worker.backend.APPLY_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(CatalogReader, "poll", lambda *args: (is_paused.set(), resumed.wait(), poll(*args)))
    assert is_paused.wait(60)
    response = worker.send_request("POST", "/catalog", json={"item_id": "a"})
    resumed.set()
    assert response.status_code == 503 and "has not applied them" in response.text
    wait_until(lambda: worker.send_request("GET", "/catalog/a").status_code == 200)


def test_dead_replies_thread_is_logged_and_fails_health_check(deployment, monkeypatch, caplog):
    worker = deployment.start_worker().wait_until_ready()
    assert worker.send_request("GET", "/health").status_code == 200
    monkeypatch.setattr(WorkerHeartbeats, "record_heartbeat", lambda *_: 1 / 0)
    wait_until(lambda: worker.send_request("GET", "/health").status_code == 503)
    assert "The thread that polls the replies has died: ZeroDivisionError" in caplog.text


def test_aliases_removals_and_orders_are_resolved_before_sessionizing(create_deployment):
    deployment = create_deployment({"model.name": "repeat", "variants.a.share": 0.5, "variants.b.share": 0.5})
    deployment.send_items([CatalogEntry("tent", aliases=["tent-red"]), CatalogEntry("stove")])
    worker, learner = deployment.start_worker().wait_until_ready(), deployment.start_learner()
    order = {"type": "purchase", "item_id": "tent-red", "order_id": "o1", "revenue": 50, "currency": "EUR"}
    events = [
        {"type": "cart", "item_id": "stove"},
        {"type": "cart_remove", "item_id": "stove"},
        order,
        order,
        order | {"type": "refund", "revenue": 20},
        {"item_id": "stove"},
    ]
    # Equal timestamps and items do not confuse the replies.
    clicks = [event | {"visitor_id": "ann", "timestamp": NOW} for event in events]
    responses = worker.send_request("POST", "/clicks", json=clicks).json()["recommendations"]
    assert [(each["item_id"], each["position"]) for each in responses] == [
        ("stove", 1),
        ("tent", 2),
        ("stove", 3),
    ]

    def get_revenue():
        lines = learner.wait_until_ready().get_json("/dashboard/overview")["results"]["variants"]
        return sum(line["revenue"] for line in lines)

    wait_until(lambda: get_revenue() == 30, 60)
    # A restore repeats the resolution of that time.
    worker.stop()
    deployment.send_items([CatalogEntry("tent", aliases=[])])
    context = deployment.start_worker().wait_until_ready().get_context("ann")
    assert (context.items, context.cart) == (("stove", "tent", "stove"), ("tent",))
