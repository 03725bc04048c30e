import json
import re

from tests.app.click_files import generate_shop_sessions, run_cli, write_sessions, write_shop_items
from tests.app.http_client import start_test_server


def test_saved_page_explorer_and_api_return_equal_lists(tmp_path):
    clicks, items = (
        write_sessions(tmp_path / "c.csv", generate_shop_sessions(200)),
        write_shop_items(tmp_path / "i.csv"),
    )
    state, page = tmp_path / "shop", tmp_path / "page.html"
    assert run_cli("replay", clicks, "--items", items, "--state", state, "--html", page) == 0
    responses = json.loads(re.search('id="data-explored">(.*?)</script>', page.read_text())[1])["answers"]
    assert len(responses) > 20

    with start_test_server(state) as client:
        for saved in responses:
            clicked = saved["clicks"]
            for kind, expected_items in saved["lists"].items():
                served = client.post(
                    "/recommendations", json={"items": clicked, "k": 10, "kind": kind}
                ).json()
                assert (served["model"], served["items"]) == (saved["model"], expected_items)
        request_body = {"clicks": clicked, "step": len(clicked), "kind": kind}
        assert client.post("/dashboard/explore", json=request_body).json()["answers"][0]["lists"] == {
            kind: expected_items
        }
