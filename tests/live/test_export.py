import json
from collections import defaultdict

import pytest

from nextclick_streams.events import Click
from tests.app.click_files import run_cli
from tests.live.deployment import wait_until
from tests.live.test_merchandising import post_rule_change
from tests.live.test_versions import wait_until_serving
from tests.live.test_visitors import PHONE, USER


@pytest.mark.parametrize("is_keyed", [False, True])
def test_export_gives_each_visitor_the_list_of_http(create_deployment, click_history, is_keyed):
    entries, clicks = click_history
    deployment = create_deployment({"model.name": "neighbours", "kafka.keyed_by_visitor": is_keyed})
    deployment.send_items(entries)
    # The user's open session is in the phone's shard.
    clicks = [*clicks, Click(clicks[0].item_id, clicks[-1].timestamp, PHONE, user_id=USER)]
    deployment.send_clicks(clicks)
    worker, learner = deployment.start_worker(), deployment.start_learner()
    wait_until_serving(deployment, worker, 250)
    learner.stop()
    wait_until_serving(deployment, worker, 250)
    wait_until(lambda: len(deployment.read_closed_sessions()) == 300)

    def get_item_ids(visitor_id):
        return [
            each["item_id"]
            for each in worker.get_json("/recommendations", visitor_id=visitor_id, k=5)["items"]
        ]

    post_rule_change(worker, action="block", item_id=get_item_ids(USER)[0])
    path, prefix = deployment.directory / "lists.jsonl", deployment.settings.kafka.prefix
    options = ["--kafka", deployment.bootstrap, f"--set=kafka.prefix={prefix}"]
    assert run_cli("export", *options, "--k", 5, "--out", path) == 0
    exported = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        exported[row["visitor_id"]].append(row["item_id"])
    assert exported.keys() == {USER, *(click.visitor_id for click in clicks)}
    for visitor_id in [USER, PHONE, *sorted(exported)[::10]]:
        assert exported[visitor_id] == get_item_ids(visitor_id), visitor_id
