import httpx
import pytest
from playwright.sync_api import expect

from nextclick.serving.request import RecommendationRequest
from nextclick_streams.events import CatalogEntry, Click, Context
from tests.app.http.dashboard.runtimes import (
    APRIL_14,
    DAY,
    SCRIPT_MARKUP,
    create_small_runtime,
    process_clicks,
)
from tests.app.http.dashboard.test_accessibility import MIN_CONTRAST_SCRIPT


@pytest.fixture
def runtime(server):
    server.runtime = create_small_runtime(
        100,
        rules={"blocked": ["tents-4"], "explore": 0},
        placements={"home": {"k": 5}, "cart": {"k": 4, "rules": {"max_per": {"brand": 2}}}},
        campaigns={"winter": {"end": "2020-01-01", "rules": {"boost": {"category": {"coats": 3}}}}},
    )
    return server.runtime


@pytest.fixture
def page(page, server, runtime):
    page.goto(f"{server.url}/merchandising")
    expect(page.locator("#status")).to_have_text("Live")
    return page


def request_list(runtime, placement):
    return runtime.worker.recommend_batch([(RecommendationRequest(placement=placement), Context())])[0]


def get_served_ids(runtime, placement="home"):
    return [item.item_id for item in request_list(runtime, placement).items]


def choose_item(page, title):
    page.get_by_label("Item to change").fill(title)
    page.get_by_role("option").filter(has=page.get_by_text(title, exact=True)).click()


def apply_change(page):
    with page.expect_response("**/rule-changes") as response:
        page.get_by_role("button", name="Apply").click()
    assert response.value.ok, response.value.text()


def test_page_shows_counts_by_placement_and_never_recommended_items(page, runtime):
    response, *_ = (request_list(runtime, "home") for _ in range(4))
    item_id, now = response.items[0].item_id, APRIL_14 + DAY
    view = Click(item_id, now, "buyer", recommendation_id=response.id)
    process_clicks(
        runtime, [view, Click(item_id, now + 1, "buyer", type="purchase", revenue=12.5, currency="EUR")]
    )
    page.get_by_label("Placement", exact=True).select_option("home")
    rows = page.locator("#items tbody tr")
    expect(rows).to_have_count(5)
    cells = rows.filter(has=page.get_by_text(item_id, exact=True)).locator(".figures")
    expect(cells).to_contain_text(["4", "25.0%", "0", "1", "12.50 EUR"])
    page.get_by_role("button", name="Never recommended").click()
    expect(page.locator("#items .row-count")).to_contain_text("15 of 295 items")
    page.locator("#items").get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(60)
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        contrast, element = page.evaluate(MIN_CONTRAST_SCRIPT)
        assert contrast >= 4.5, element


def test_block_is_previewed_applied_recorded_and_undone(page, runtime):
    before, cart_before = get_served_ids(runtime), get_served_ids(runtime, "cart")
    get_title = runtime.worker.catalog.get_title
    runtime.close_sessions()
    page.get_by_label("Your name").fill(SCRIPT_MARKUP)
    page.get_by_label("Placement", exact=True).select_option("home")
    expect(page.locator("#items tbody tr")).to_have_count(5)
    page.get_by_label(f"Block {get_title(before[0])}", exact=True).click()
    expect(page.locator("#before li").first).to_contain_text("removed")
    previewed_titles = page.locator("#after strong").all_text_contents()
    assert get_served_ids(runtime) == before

    apply_change(page)
    assert before[0] not in get_served_ids(runtime) and get_served_ids(runtime, "cart") == cart_before
    assert list(map(get_title, get_served_ids(runtime))) == previewed_titles
    rule = page.locator("#rules tr", has_text=f"Block {get_title(before[0])}")
    expect(rule).to_contain_text(SCRIPT_MARKUP)
    rule.get_by_role("button", name="Undo").click()
    expect(page.locator("#history tbody tr")).to_contain_text(["Undone", "Applied"])
    expect(rule).to_have_count(0)
    assert get_served_ids(runtime) == before


def test_pin_and_boost_apply_and_invalid_value_shows_local_message(page, runtime):
    get_title, last_id = runtime.worker.catalog.get_title, get_served_ids(runtime)[-1]
    actions = page.get_by_role("group", name="Action")
    actions.get_by_text("Boost").click()
    choose_item(page, get_title(last_id))
    page.get_by_label("Factor").fill("0")
    expect(page.locator("#preview .warning")).to_contain_text("factor")
    expect(page.locator("#status")).to_have_text("Live")
    page.get_by_label("Factor").fill("100")
    apply_change(page)
    actions.get_by_text("Pin").click()
    choose_item(page, get_title("coats-5"))
    page.get_by_label("Position").fill("2")
    apply_change(page)
    assert get_served_ids(runtime)[:2] == [last_id, "coats-5"]


def test_future_campaign_is_previewed_and_scheduled_beside_read_only_file_rules(page, runtime):
    runtime.worker.update_catalog([CatalogEntry("constructor", {"title": "Gift card", "category": "tents"})])
    before = get_served_ids(runtime)
    page.get_by_role("button", name="Campaign").click()
    page.get_by_label("Name", exact=True).fill("Camping week")
    page.get_by_label("Start (UTC)").fill("2099-06-01T00:00")
    page.get_by_label("End (UTC)").fill("2099-06-08T00:00")
    choose_item(page, "Gift card")
    page.get_by_role("button", name="Add another rule").click()
    page.get_by_label("Rule", exact=True).select_option("only")
    page.get_by_label("Attribute").select_option("category")
    page.get_by_label("Value").fill("tents")
    expect(page.locator("#after li")).to_contain_text(["Gift card", *["tents"] * 4])
    apply_change(page)
    rows = page.locator("#rules tbody tr")
    expect(rows).to_contain_text(["Camping week", "tents-4", "max_per: brand = 2", "Boost category coats"])
    expect(rows.locator(".badge")).to_have_text(["scheduled", "in force", "in force", "ended"])
    expect(rows.first).to_contain_text("from 1 Jun 2099, 00:00 until 8 Jun 2099, 00:00")
    expect(page.locator("#rules").get_by_role("button", name="Undo")).to_have_count(1)
    assert get_served_ids(runtime) == before


def test_cross_site_and_form_requests_change_no_rule(server, runtime):
    url, body = f"{server.url}/dashboard/rule-changes", b'{"action": "block", "item_id": "tents-1"}'
    json_type = {"content-type": "application/json"}
    with httpx.Client(trust_env=False) as client:
        for headers, expected_status in (
            ({"content-type": "text/plain"}, 415),
            (json_type | {"origin": "https://other.example"}, 403),
            (json_type | {"sec-fetch-site": "same-site"}, 403),
        ):
            assert client.post(url, content=body, headers=headers).status_code == expected_status
        assert not runtime.worker.engine.rule_log.changes
        assert client.post(url, content=body, headers=json_type).json()["item_id"] == "tents-1"
        assert client.get(f"{server.url}/merchandising").headers["x-frame-options"] == "DENY"
