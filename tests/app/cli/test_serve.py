import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from nextclick import Recommender
from tests.app.sample_data import (
    DAY,
    START,
    get_item_ids,
    make_click_history,
    make_clicks,
    start_server_process,
    train_recommender,
    wait_until,
)

VISITORS = ["a", "b", "c"]


def test_acknowledged_clicks_persist_after_sigkill(tmp_path):
    train_recommender().save(tmp_path)
    threshold_reached = threading.Event()

    def post_clicks_until_killed(url, visitor):
        acknowledged = 0
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            try:
                while True:
                    client.post("/clicks", json=make_clicks(visitor, ["i1"], START + DAY)).raise_for_status()
                    acknowledged += 1
                    if acknowledged == 40:
                        threshold_reached.set()
            except httpx.TransportError:
                return acknowledged

    with ThreadPoolExecutor() as pool, start_server_process(tmp_path) as (process, url):
        httpx.post(f"{url}/catalog", json={"item_id": "i0", "available": False}, trust_env=False)
        counts = pool.map(post_clicks_until_killed, [url] * len(VISITORS), VISITORS)
        assert threshold_reached.wait(60)
        process.kill()
        acknowledged = dict(zip(VISITORS, counts, strict=True))

    with start_server_process(tmp_path) as (process, url):
        for visitor in VISITORS:
            body = httpx.post(
                f"{url}/clicks", json=make_clicks(visitor, ["i2"], START + DAY), trust_env=False
            ).json()
            (response,) = body["recommendations"]
            # One more click may have been persisted without its acknowledgement reaching the client.
            assert response["position"] - 1 - acknowledged[visitor] in (0, 1)
            assert "i0" not in get_item_ids(response["items"])
        process.terminate()
        assert process.wait(60) == 0

    (last,) = Recommender.load(tmp_path).observe(make_clicks(VISITORS[-1], ["i3"], START + DAY))
    assert last.position == response["position"] + 1


def find_children(process_id):
    paths = Path(f"/proc/{process_id}/task").glob("*/children")
    return [int(child) for path in paths for child in path.read_text().split()]


def has_torch(process_id):
    return "libtorch" in Path(f"/proc/{process_id}/maps").read_text()


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_learner_process_has_torch_is_restarted_and_dies_with_the_server(tmp_path):
    def iter_clicks(day):
        for click in make_click_history(150):
            click |= {"visitor_id": f"{click['visitor_id']}-{day}"}
            yield click | {"timestamp": click["timestamp"] + day * DAY}

    def count_learned_sessions():
        response = client.get("/dashboard/overview")
        return response.status_code == 200 and response.json()["drift"]["seen"]

    options = ["--set", "model.dimensions=8", "--set", "model.remembered_clicks=4000"]
    with (
        start_server_process(tmp_path, *options) as (server, url),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        client.post("/clicks", json=[*iter_clicks(0), *iter_clicks(2)]).raise_for_status()
        (learner,) = wait_until(lambda: find_children(server.pid))
        wait_until(lambda: has_torch(learner), 300)

        os.kill(learner, signal.SIGKILL)
        assert client.post("/clicks", json=list(iter_clicks(4))).json()["accepted"] == 600
        assert client.get("/ready").status_code == 200
        client.post("/clicks", json=[make_clicks(name, ["i1"], START + 6 * DAY)[0] for name in "ab"])
        wait_until(lambda: count_learned_sessions() == 3 * 150, 300)
        wait_until(lambda: not client.get("/recommendations").json()["model"].endswith("@0"), 300)
        assert not has_torch(server.pid)

        (learner,) = find_children(server.pid)
        os.kill(learner, signal.SIGSTOP)
        try:
            server.kill()
            wait_until(lambda: not is_running(learner))
        finally:
            if is_running(learner):
                os.kill(learner, signal.SIGKILL)
