"""Rule changes and the storefront on several workers."""

import time

from nextclick_streams.events import CatalogEntry
from tests.live.test_http import wait_for_rebalance

ORIGIN = "https://shop.example"
SETTINGS = {"model.name": "repeat", "placements.home.k": 5, "storefront.origins": f'["{ORIGIN}"]'}


def get_recommended_ids(worker):
    return {item["item_id"] for item in worker.get_json("/recommendations", placement="home")["items"]}


def post_rule_change(worker, **change):
    return worker.send_request("POST", "/dashboard/rule-changes", json=change).raise_for_status().json()


def call_storefront(worker, route, **body):
    response = worker.send_request("POST", f"/storefront/{route}", json=body, headers={"origin": ORIGIN})
    return response.raise_for_status().json()


def test_rule_change_holds_on_every_worker_and_after_restart(create_deployment, monkeypatch):
    deployment = create_deployment(SETTINGS)
    deployment.send_items(map(CatalogEntry, "abc"))
    first, second = wait_for_rebalance(deployment.start_worker(), deployment.start_worker())
    rule_log = second.node.handler.worker.engine.rule_log
    apply_changes = rule_log.apply_changes
    monkeypatch.setattr(rule_log, "apply_changes", lambda changes: time.sleep(0.5) or apply_changes(changes))
    block = post_rule_change(first, action="block", item_id="a")
    assert rule_log.changes and get_recommended_ids(second) == get_recommended_ids(first) == {"b", "c"}
    post_rule_change(second, action="block", item_id="b")
    post_rule_change(second, action="undo", target_id=block["id"])
    assert get_recommended_ids(first) == {"a", "c"}
    first.stopping.set(), second.stop(), first.stop()
    restarted = deployment.start_worker().wait_until_ready()
    assert get_recommended_ids(restarted) == {"a", "c"}
    assert [each.action for each in restarted.node.handler.worker.engine.rule_log.changes] == [
        "block",
        "block",
        "undo",
    ]


def test_visitor_token_is_valid_on_every_worker_and_after_restart(create_deployment):
    deployment = create_deployment(SETTINGS | {"input.format": "segment"})
    deployment.send_items(map(CatalogEntry, "abc"))
    first, second = wait_for_rebalance(deployment.start_worker(), deployment.start_worker())
    token = call_storefront(first, "visitors")["visitor"]
    assert second.send_request("POST", "/storefront/verify", json={"visitor": token}).status_code == 200
    call_storefront(
        second, "events", visitor=token, events=[{"type": "view", "item_id": item} for item in "cb"]
    )
    for worker in (first, second):
        assert (
            call_storefront(worker, "recommendations", visitor=token, placement="home")["items"][0]["item_id"]
            == "c"
        )
    first.stopping.set(), second.stop(), first.stop()
    restarted = deployment.start_worker().wait_until_ready()
    assert (
        call_storefront(restarted, "recommendations", visitor=token, placement="home")["items"][0]["item_id"]
        == "c"
    )
