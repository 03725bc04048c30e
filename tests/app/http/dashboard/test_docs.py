import pytest
from playwright.sync_api import expect

from nextclick.serving.query import PARAMETERS
from tests.app.http_client import start_test_server
from tests.app.sample_data import get_item_ids, make_click_history

TOKEN = "a-token-of-enough-length"


@pytest.fixture
def client(tmp_path):
    with start_test_server(tmp_path, model="neighbours", http={"token": TOKEN}) as client:
        client.auth = ("", TOKEN)
        yield client


def open_docs_page(page, client):
    """Open /docs, and return the list that collects its confirmation prompts."""
    prompts = []
    page.on("dialog", lambda dialog: (prompts.append(dialog.message), dialog.accept()))
    page.goto(f"{client.base_url}/docs".replace("://", f"://user:{TOKEN}@"))
    expect(page.locator("main")).to_contain_text("Authorization: Bearer TOKEN")
    return prompts


def send_example(route):
    route.locator("summary").click()
    route.get_by_role("button", name="Send").click()
    return route.locator("output")


def test_docs_page_works_offline_and_all_examples_succeed(page, client):
    client.backend.wait_for_learner()
    prompts, routes = open_docs_page(page, client), page.locator(".route").all()
    for route in routes:
        expect(send_example(route).locator(".badge")).to_have_text("200")
    assert len(routes) > 10 and any("out of sale" in prompt for prompt in prompts)


def test_feed_example_is_rejected_by_shop_without_catalog(page, client):
    client.post("/clicks", json=make_click_history()).raise_for_status()
    client.learn_and_publish(idle_seconds=3600)
    open_docs_page(page, client)
    output = send_example(page.locator(".route", has_text="Replace the whole catalogue"))
    expect(output.locator(".badge")).to_have_text("422")
    expect(output).to_contain_text("force")
    assert "example-tent" not in get_item_ids(client.get("/recommendations").json()["items"])
    assert client.put("/catalog?force=true", json=[{"item_id": "i0"}]).json() == {
        "accepted": 1,
        "removed": 19,
    }


def test_openapi_matches_parameters_and_error_responses(client):
    documented = client.get("/openapi.json").json()
    error_responses = {
        "/clicks": client.post("/clicks", content=b"{"),
        "/recommendations": client.get("/recommendations?k=0"),
        "/catalog/{item_id}": client.get("/catalog/nothing"),
        "/similar": client.get("/similar", auth=("", "wrong")),
    }
    assert (
        documented["security"] == [{"token": []}] and documented["paths"]["/ready"]["get"]["security"] == []
    )
    assert [response.status_code for response in error_responses.values()] == [422, 422, 404, 401]
    for path, response in error_responses.items():
        message = documented["paths"][path][response.request.method.lower()]["responses"][
            str(response.status_code)
        ]
        name = message["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        assert list(response.json()) == documented["components"]["schemas"][name]["required"]
    assert {parameter["name"] for parameter in documented["paths"]["/similar"]["get"]["parameters"]} == set(
        PARAMETERS
    )
