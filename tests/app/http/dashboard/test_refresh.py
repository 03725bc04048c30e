from itertools import chain

import pytest
from playwright.sync_api import expect

from nextclick_streams.events import CatalogEntry
from tests.app.http.dashboard.runtimes import (
    create_runtime,
    create_small_runtime,
    create_spring_shop,
    process_clicks,
    serve_dashboard,
)


@pytest.fixture
def page(page):
    """The page with a fake clock, so that tests need not wait for the poll interval."""
    page.clock.install()
    return page


def test_dashboard_shows_empty_state_then_insufficient_data_state(open_live_page, server):
    page = open_live_page(create_runtime())
    expect(page.locator("#first-steps")).to_contain_text(f"curl {server.url}/clicks -d")
    for text in ("Nothing scored yet", "No patterns yet", "Nothing to recommend yet"):
        expect(page.get_by_text(text)).to_be_visible()
    assert not {"NaN", "NaN%", "undefined", "null", "false"} & set(page.inner_text("body").split())

    server.runtime = create_small_runtime(341)
    page.clock.fast_forward(30_000)
    expect(page.locator("#alerts")).to_contain_text("Too few sessions to tell")
    expect(page.locator("#alerts")).to_contain_text("341")
    expect(page.locator("#frequent .card")).not_to_have_count(0)
    expect(page.locator("#recommended li")).to_have_count(10)
    expect(page.locator("#first-steps")).to_have_count(0)


def test_dashboard_recovers_after_request_timeout(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    with spring_runtime.lock:
        with page.expect_request("**/overview"):
            page.clock.fast_forward(2_000)
        page.clock.fast_forward(5_000)
        expect(page.locator("#status")).to_have_text("Not updating")
        page.locator("#glossary").scroll_into_view_if_needed()
        expect(page.get_by_role("alert")).to_contain_text("The server is not answering")
        expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_failed_explorer_request_clears_stale_list_and_retries(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    page.route("**/explore", lambda route: route.fulfill(status=503, json={"error": "Busy"}))
    page.get_by_label("Step back").click()
    expect(page.locator("#explorer")).to_contain_text("No answer Busy")
    expect(page.locator("#recommended")).to_have_count(0)
    expect(page.locator("#status")).to_have_text("Not updating")
    page.unroute("**/explore")
    page.clock.fast_forward(2_000)
    expect(page.locator("#recommended li")).to_have_count(10)
    expect(page.locator("#status")).to_have_text("Live")


def test_refresh_updates_catalog_and_model_and_preserves_ui_state(open_live_page):
    runtime = create_small_runtime(100)
    page, initial_label = open_live_page(runtime), runtime.worker.version.label
    page.locator("#frequent .card").nth(1).click()
    page.get_by_label("Start of period B").focus()
    page.locator("#detail h2").select_text()
    ui_state_script = """() => [scrollY, document.activeElement.ariaLabel, String(getSelection()),
        ...["#detail h2", "#clicks"].map(part => document.querySelector(part).textContent)]"""
    before, top_item = page.evaluate(ui_state_script), page.locator("#recommended li").first
    unavailable_item_id = top_item.locator("small span", has_text="id ").locator("b").last.inner_text()

    process_clicks(
        runtime,
        [click for click in chain(*create_spring_shop().clicks(200)) if int(click.visitor_id[1:]) >= 110],
    )
    page.clock.fast_forward(30_000)
    expect(page.locator("#model")).not_to_have_text(initial_label)
    expect(page.locator("#explorer")).to_contain_text(f"from {runtime.worker.version.label}")
    assert page.evaluate(ui_state_script) == before

    runtime.worker.update_catalog([CatalogEntry(unavailable_item_id, available=False)])
    page.clock.fast_forward(30_000)
    expect(page.locator("#recommended").get_by_text(unavailable_item_id, exact=True)).to_have_count(0)
    expect(page.locator("#recommended li")).to_have_count(10)


def test_dashboard_accepts_token_and_reports_unreachable_server(page, spring_runtime):
    with serve_dashboard(spring_runtime, token := "a-token-of-enough-length") as server:
        page.goto(f"{server.url}/dashboard".replace("://", f"://user:{token}@"))
        expect(page.locator("#status")).to_have_text("Live")
        page.locator(".alert").first.click()
        expect(page.locator(".alert").first).to_have_attribute("aria-pressed", "true")
    page.clock.fast_forward(2_000)
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
