import re

import pytest
from playwright.sync_api import expect

from nextclick_miner.drift.alerts import Alert, Conversion, Driver, Related
from tests.app.http.dashboard.browser_helpers import get_node_values, select_alert, wait_until_loaded
from tests.app.http.dashboard.runtimes import APRIL_14, CAMPING, DAY, SCRIPT_MARKUP, WINTER, find_alert

TRIANGLE = [("coats", "gloves"), ("coats", "scarves"), ("gloves", "scarves")]


@pytest.fixture
def inject_alerts(spring_runtime, monkeypatch):
    def set_alerts(*changes):
        defaults = {
            "kind": "pattern",
            "direction": "up",
            "before": 0.05,
            "after": 0.2,
            "summary": "It moved.",
        }
        times = {"start": APRIL_14 + 3 * DAY, "timestamp": APRIL_14 + 4 * DAY}
        alerts = [
            Alert(**{"id": str(n), "attribute": "category"} | defaults | times | overrides)
            for n, overrides in enumerate(changes)
        ]
        monkeypatch.setattr(type(spring_runtime.learner.mining.drift), "alerts", alerts)
        return spring_runtime

    return set_alerts


def test_url_restores_view_after_back_reload_and_in_new_tab(open_live_page, spring_runtime, context):
    page, promotion, camping = (
        open_live_page(spring_runtime),
        find_alert(spring_runtime, WINTER, "up"),
        find_alert(spring_runtime, CAMPING, "up"),
    )
    select_alert(page, promotion)
    select_alert(page, camping)
    page.go_back()
    expect(page.locator("#detail")).to_contain_text(promotion.summary)
    page.get_by_role("button", name="Week", exact=True).click()
    page.get_by_label("Search values").fill("coats")
    page.get_by_role("button", name="Trending").click()
    scroll_y = page.evaluate("scrollY")

    page.reload()
    assert wait_until_loaded(page).evaluate("scrollY") == scroll_y > 0
    with context.new_page() as second_tab:
        second_tab.goto(page.url)
        for tab in (page, second_tab):
            expect(tab.locator("#detail")).to_contain_text(promotion.summary)
            expect(tab.get_by_label("Search values")).to_have_value("coats")
            for name in ("Week", "Trending"):
                expect(tab.get_by_role("button", name=name, exact=True, pressed=True)).to_be_visible()


def test_dashboard_loads_with_malformed_url_fragment(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    page.goto(
        page.url + '#alert=gone&list=x&attribute=y&a=[1&b="2"&subject=[[1]]&zoom=[1e99,2]&clicks=3&kind=z'
    )
    expect(page.locator("#detail")).to_contain_text("no longer kept")
    expect(page.locator("#rising .card").first).to_be_visible()


def test_alert_selects_its_periods_and_shows_consistent_badges(open_saved_page, spring_runtime):
    page = open_saved_page(spring_runtime)
    for direction, word in (("up", "rose"), ("down", "fell")):
        alert = find_alert(spring_runtime, WINTER, direction)
        select_alert(page, alert)
        assert word in alert.summary
        for selector in ('.alert[aria-pressed="true"]', "#detail > header", '.card[aria-pressed="true"]'):
            expect(page.locator(f"{selector} .badge").first).to_have_text(word)
        start, end = (
            int(page.get_by_label(f"{side} of period B").input_value()) for side in ("Start", "End")
        )
        assert (
            alert.start - DAY / 4 < start <= alert.start <= alert.timestamp <= end < alert.timestamp + DAY / 4
        )


def test_hit_rate_alert_opens_hit_rate_chart(open_live_page, inject_alerts):
    runtime = inject_alerts(
        {"edges": TRIANGLE}, {"kind": "hit_rate", "attribute": None, "summary": "Fewer hits."}
    )
    page = open_live_page(runtime)
    assert get_node_values(page.locator("#detail")) == set(WINTER)
    select_alert(page, runtime.learner.mining.drift.alerts[1])
    expect(page.locator("#detail").get_by_role("img")).to_have_accessible_name("HR@20 over time")
    expect(page.locator('.card[aria-pressed="true"]')).to_have_count(0)


def test_weak_alert_keeps_direction_and_expired_alert_shows_warning(open_live_page, inject_alerts):
    weak_alert = {
        "start": APRIL_14 + DAY,
        "timestamp": APRIL_14 + DAY + 1,
        "summary": "Weak.",
        "edges": TRIANGLE,
    }
    expired_alert = {
        "start": APRIL_14 - 9 * DAY,
        "timestamp": APRIL_14 - 8 * DAY,
        "summary": "Old.",
        "edges": TRIANGLE,
    }
    runtime = inject_alerts(expired_alert, weak_alert)
    page = open_live_page(runtime)
    page.get_by_label("Search values").fill("coats, gloves, scarves")
    expect(page.locator("#matches .card").first).to_contain_text("5.0% → 20.0% rose")
    select_alert(page, runtime.learner.mining.drift.alerts[0])
    expect(page.locator("#detail")).to_contain_text("older than the history, which begins on 14 Apr 2025")
    expect(page.locator("#detail .badge")).to_have_text("rose")


def test_alert_detail_shows_items_conversion_and_related_changes(open_live_page, inject_alerts):
    value = {
        "kind": "value",
        "value": "coats",
        "items": [Driver("coats-1", SCRIPT_MARKUP, 0.01, 0.03)],
        "conversion": Conversion(120, 0.1, 0.04),
        "related": [Related("category", TRIANGLE, "up")],
        "related_count": 1,
    }
    rename = {"kind": "rename", "direction": None, "value": "mugs", "former_value": "cups"}
    page = open_live_page(inject_alerts(value, rename))
    detail = page.locator("#detail")
    expect(page.locator(".alert").first).to_contain_text("renamed cups → mugs")
    expect(detail.get_by_role("img")).to_have_accessible_name("The value's share of views over time")
    expect(detail).to_contain_text("10.0% of these 120; 4.0% of all")
    detail.get_by_role("button", name=SCRIPT_MARKUP).click()
    expect(page.locator("#clicks")).to_contain_text("coats model 1")
    detail.locator("#related button").click()
    expect(detail.locator("header").first).to_have_text("category pattern rose")
    assert get_node_values(detail) == set(WINTER)


@pytest.mark.parametrize("width", [390, 1366])
def test_selection_scrolls_detail_into_viewport(page, open_live_page, spring_runtime, width):
    page.set_viewport_size({"width": width, "height": 768})
    open_live_page(spring_runtime)
    for control in (
        page.locator(".alert").last,
        page.locator("#frequent .card").last,
        page.locator(".flag").first,
    ):
        control.click()
        expect(page.locator("#detail h2")).to_be_in_viewport()
        expect(page.locator("#detail")).to_be_in_viewport(ratio=0.5)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_alert_numbers_match_timeline_flags(open_live_page, spring_runtime):
    page, count = open_live_page(spring_runtime), len(spring_runtime.learner.mining.drift.alerts)
    expect(page.locator(".alert .number").first).to_have_text(str(count))
    expect(page.locator(".flag-line")).to_have_count(count)
    page.get_by_role("button", name=re.compile("^Alert 1:")).click()
    expect(page.locator("#detail")).to_contain_text(spring_runtime.learner.mining.drift.alerts[0].summary)
