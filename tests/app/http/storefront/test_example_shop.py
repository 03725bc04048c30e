"""The example shop and `nextclick serve` as two processes on two origins, in Chromium."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from nextclick.http.storefront.tokens import SECRET_VARIABLE
from tests.app.http.dashboard.browser_helpers import launch_chromium
from tests.app.sample_data import make_clicks, start_server_process

EXAMPLE = Path(__file__).parents[4] / "examples" / "storefront"
TOKEN = "a-token-of-enough-length"
TITLES = "[data-nextclick] .nextclick-title"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shop_url = f"http://localhost:{port}"
    options = [
        "--config",
        EXAMPLE / "shop.toml",
        "--model",
        "neighbours",
        "--set",
        f'storefront.origins=["{shop_url}"]',
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NEXTCLICK_TOKEN", TOKEN)
        monkeypatch.setenv(SECRET_VARIABLE, "a-secret-of-enough-length")
        with (
            start_server_process(tmp_path_factory.mktemp("state"), *options) as (_, url),
            httpx.Client(base_url=url, auth=("", TOKEN), trust_env=False, timeout=60) as api,
            subprocess.Popen(
                [sys.executable, EXAMPLE / "shop.py", "--port", str(port), "--nextclick", url],
                stdout=subprocess.PIPE,
            ) as process,
        ):
            try:
                assert shop_url in process.stdout.readline().decode()
                # Compile the kernels now, which can take longer than the script's timeout.
                api.post("/clicks", json=make_clicks("first", ["notebook"])).raise_for_status()
                api.get("/recommendations?placement=product&visitor_id=first").raise_for_status()
                yield SimpleNamespace(url=shop_url, api=api, api_url=url)
            finally:
                process.kill()


@pytest.fixture(scope="module")
def browser(require_dependency):
    with launch_chromium(require_dependency) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
    assert not errors


def get_visitor_token(page):
    return next(
        (cookie["value"] for cookie in page.context.cookies() if cookie["name"] == "nextclick_visitor"), None
    )


def wait_until(predicate):
    deadline = time.monotonic() + 90
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def expect_event(page, event_type):
    return page.expect_response(
        lambda response: response.url.endswith("/events") and f'"{event_type}"' in response.request.post_data
    )


def open_with_consent(page, url):
    page.goto(url)
    page.get_by_role("button", name="Allow").click()
    expect(page.locator(TITLES)).not_to_have_count(0)


def test_first_view_leads_to_attributed_purchase(page, shop):
    requests = []
    page.on("request", lambda request: request.url.startswith(shop.api_url) and requests.append(request.url))
    page.goto(f"{shop.url}/products/tent")
    page.wait_for_function("!Array.isArray(nextclick)")
    page.evaluate("nextclick.push(['view', 'mug'], ['refresh'])")
    assert page.evaluate("[document.cookie, localStorage.length]") == ["", 0]
    assert requests == [f"{shop.api_url}/storefront/nextclick.js"]

    with expect_event(page, "impression") as impression:
        page.get_by_role("button", name="Allow").click()
    expect(page.locator(TITLES)).to_have_count(4)
    expect(page.locator(".nextclick-price").first).to_have_text(re.compile(r"€\d+\.\d\d"))
    item_id = page.locator(".nextclick-item").first.get_attribute("data-nextclick-item")
    recommendation_id = json.loads(impression.value.request.post_data)["events"][0]["recommendation_id"]
    with expect_event(page, "view") as view:
        page.locator(TITLES).first.click()
    expected_event = {"type": "view", "item_id": item_id, "recommendation_id": recommendation_id}
    assert json.loads(view.value.request.post_data)["events"] == [expected_event]

    page.get_by_role("button", name="Add to cart").click()
    visitor_id = get_visitor_token(page).split(".")[0]
    wait_until(lambda: '"cart"' in shop.api.get(f"/visitors/{visitor_id}").text)
    page.get_by_role("button", name="Buy").click()
    expect(page.locator("h1")).to_have_text("Thank you")

    def get_sold_rows():
        rows = shop.api.get("/dashboard/item-counts?placement=product").json().get("rows", [])
        return [row for row in rows if row["counts"]["purchases"]]

    (row,) = wait_until(get_sold_rows)
    price = shop.api.get(f"/catalog/{item_id}").json()["attributes"]["price"]
    assert row["item_id"] == item_id
    assert [row["counts"][key] for key in ("clicked", "carts", "purchases", "revenue")] == [
        1,
        1,
        1,
        {"EUR": price},
    ]

    page.get_by_role("button", name="Decline").click()
    assert page.evaluate("[document.cookie.includes('nextclick'), Object.keys(localStorage)]") == [
        False,
        ["consent"],
    ]


def test_forged_cookie_is_replaced_and_logout_starts_new_visitor(page, shop):
    page.context.add_cookies([{"name": "nextclick_visitor", "value": "ann.99999999999.00", "url": shop.url}])
    open_with_consent(page, f"{shop.url}/products/mug")
    token = get_visitor_token(page)
    assert token.startswith("nc-")
    page.get_by_role("button", name="Log in").click()
    with expect_event(page, "view"):
        page.locator("#products").get_by_text("Teapot").click()
    assert token.split(".")[0] in shop.api.get("/visitors/ann").text and get_visitor_token(page) == token
    page.get_by_role("button", name="Log out").click()
    expect(page.locator(TITLES)).to_have_count(8)
    assert get_visitor_token(page).split(".")[0] != token.split(".")[0]


@pytest.mark.parametrize("pattern", ["**/storefront/*", "**/storefront/recommendations"])
@pytest.mark.parametrize("is_hanging", [False, True])
def test_absent_or_slow_server_leaves_page_intact(page, shop, pattern, is_hanging):
    page.route(pattern, lambda route: None if is_hanging else route.abort())
    with page.expect_request(pattern):
        page.goto(f"{shop.url}/products/gloves", wait_until="domcontentloaded")
        page.get_by_role("button", name="Allow").click()
    expect(page.locator("[data-nextclick]")).to_have_text("Browse all products.")
    page.get_by_role("button", name="Add to cart").click()
    expect(page.locator("#cart")).to_contain_text("Gloves")


def test_catalog_text_stays_text_and_page_can_replace_rendering(page, shop):
    markup = "<img src=x onerror=\"document.title='run'\">"
    shop.api.patch(
        "/catalog", json={"item_id": "trowel", "attributes": {"title": markup, "url": "javascript:1"}}
    )
    change = {"action": "pin", "item_id": "trowel", "position": 1, "placements": ["home"]}
    shop.api.post("/dashboard/rule-changes", json=change).raise_for_status()
    open_with_consent(page, shop.url)
    expect(page.locator(TITLES).first).to_have_text(markup)
    assert page.locator(".nextclick-link").first.get_attribute("href") is None
    page.evaluate("""() => {
        addEventListener("nextclick:render", event => {
            event.preventDefault();
            event.target.textContent = `first: ${event.detail.items[0].item_id}`;
        });
        nextclick.push(["refresh"]);
    }""")
    expect(page.locator("[data-nextclick]")).to_have_text("first: trowel")


def test_unlisted_origin_gets_no_visitor_id(page, shop):
    page.goto(shop.url.replace("localhost", "127.0.0.1"))
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Allow").click()
    assert get_visitor_token(page) is None


def test_dashboard_prompts_for_password(browser, shop):
    for password, expected_status in (("a-wrong-password", 401), (TOKEN, 200)):
        # Playwright enters these credentials only in response to a challenge, as a user does.
        with browser.new_context(
            http_credentials={"username": "merchandiser", "password": password}
        ) as context:
            page = context.new_page()
            assert page.goto(f"{shop.api_url}/merchandising").status == expected_status
            expect(page.locator("body")).to_contain_text(
                "Rules in force" if password == TOKEN else "Send the token"
            )
