"""Tests the figures that an analyst reports from the drift history."""

import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from nextclick_streams.events import CatalogEntry, Click
from tests.app.http.dashboard.browser_helpers import export_csv, get_node_values, select_alert
from tests.app.http.dashboard.runtimes import (
    APRIL_14,
    DAY,
    WINTER,
    create_runtime,
    create_small_runtime,
    find_alert,
    process_clicks,
)

FEBRUARY, MARCH, APRIL = 1_738_368_000_000, 1_740_787_200_000, 1_743_465_600_000  # 2025


def build_runtime(attribute, values, clicks):
    runtime = create_runtime(catalog={"attributes": [attribute]})
    runtime.worker.update_catalog(CatalogEntry(value, {attribute: value}) for value in values)
    return process_clicks(runtime, clicks)


def test_months_of_last_year_are_compared_and_ranked_by_period(open_saved_page):
    def get_walk(day):
        return "abca" if FEBRUARY + day * DAY < APRIL else "xyzx"

    clicks = [
        Click(item, FEBRUARY + day * DAY + 100 * visitor + step, f"v{day}-{visitor}")
        for day in range(390)
        for visitor in range(2)
        for step, item in enumerate(get_walk(day))
    ]
    page = open_saved_page(build_runtime("kind", "abcxyz", clicks))
    for label, time in {
        "Start of period A": FEBRUARY,
        "End of period A": MARCH,
        "Start of period B": MARCH,
        "End of period B": APRIL,
    }.items():
        page.get_by_label(label).select_option(str(time))
    # Sessions are dated by the watermark, which reaches a day only with its second visitor.
    expect(page.locator("#periods small")).to_have_text(["57 sessions", "62 sessions"])
    assert get_node_values(page.locator("#frequent .card").first) == set("abc")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert (
        download.value.suggested_filename
        == "kind_patterns_2025-02-01_to_2025-02-28_vs_2025-03-01_to_2025-03-31.csv"
    )
    page.get_by_role("button", name="Compare the latest quarter").press("Enter")
    expect(page.get_by_label("Start of period A")).to_be_focused()


def test_orders_open_on_bought_together_with_amounts_in_numeric_order(open_saved_page):
    bands = "20 to 30", "3 to 4"
    clicks = [Click(band, APRIL_14 + n * DAY, f"v{n}", type="purchase") for n in range(12) for band in bands]
    page = open_saved_page(build_runtime("band", bands, clicks))
    expect(page.get_by_role("button", name="Bought together", pressed=True)).to_be_visible()
    expect(page.locator("#frequent .name")).to_have_text("3 to 4 + 20 to 30")
    page.get_by_role("button", name="Steps", exact=True).click()
    expect(page.locator("#patterns")).to_contain_text("No steps yet")


def test_alert_has_one_figure_on_card_and_in_csv_and_dates_with_years(open_saved_page, spring_runtime):
    page, alert = open_saved_page(spring_runtime), find_alert(spring_runtime, WINTER, "up")
    select_alert(page, alert)
    expect(page.locator("#detail dd").first).to_contain_text("Apr 2025")
    page.get_by_label("Search values").fill(page.locator("#detail h2").inner_text())
    expect(page.locator("#matches .card").first).to_contain_text(f"{alert.after:.1%}")
    rows = csv.DictReader(io.StringIO(export_csv(page)))
    (row,) = (row for row in rows if row["b_sessions" if "b_sessions" in row else "b_views"] == "")
    assert (float(row["a_share"]), float(row["b_share"])) == pytest.approx(
        (alert.before, alert.after), abs=1e-7
    )


def test_signal_alert_shows_chart_of_its_own_values(open_live_page):
    runtime = create_small_runtime()
    drift = runtime.learner.mining.drift
    for index, rate in enumerate([0.8] * 30 + [0.66] * 30):
        drift.observe_signal(
            "hit_rate",
            np.random.default_rng(index).binomial(4, rate, 100) / 4,
            APRIL_14 + DAY + index * 60_000,
        )
    (alert,) = (alert for alert in drift.alerts if alert.kind == "hit_rate")
    chart = drift.get_alert_charts()[alert.id]
    assert np.mean([value for time, value in chart if time >= alert.start]) == pytest.approx(
        alert.after, abs=0.01
    )
    page = open_live_page(runtime)
    select_alert(page, alert)
    expect(page.locator("#detail").get_by_role("img")).to_have_accessible_name(
        "Hit rate, mean of sessions over time"
    )


def test_alert_keeps_chart_after_history_has_dropped_it(open_live_page, spring_runtime, monkeypatch):
    drift, alert = spring_runtime.learner.mining.drift, find_alert(spring_runtime, WINTER, "up")
    edges = drift._periods.get_edges() + 500 * DAY
    monkeypatch.setattr(drift._periods, "starts", edges[:-1])
    monkeypatch.setattr(drift._periods, "ends", edges[1:])
    page = open_live_page(spring_runtime)
    select_alert(page, alert)
    expect(page.locator("#detail .chart").get_by_role("img")).to_have_accessible_name(
        "Share of sessions over time"
    )


def test_timeline_lists_adaptations_and_zooms_on_swipe(open_live_page, spring_runtime, monkeypatch):
    fields = {
        "changed_at": APRIL_14,
        "adapted_at": APRIL_14 + DAY,
        "recovered_at": APRIL_14 + 3 * DAY,
        "changed_items": 120,
        "hit_rate_before": 0.8,
        "hit_rate_lowest": 0.5,
    }
    monkeypatch.setattr(
        spring_runtime.learner.version.model,
        "get_adaptations",
        lambda: [SimpleNamespace(_asdict=lambda: fields)],
    )
    page = open_live_page(spring_runtime)
    expect(page.locator("#timeline tbody tr > *")).to_have_text(
        ["15 Apr 2025, 00:00", "120", "80.0% → 50.0%", "3 days"]
    )
    box, session = page.locator("#timeline .u-over").first.bounding_box(), page.context.new_cdp_session(page)
    for kind, fraction in (("touchStart", 0.35), ("touchMove", 0.55), ("touchEnd", None)):
        points = [{"x": box["x"] + fraction * box["width"], "y": box["y"] + 50}] if fraction else []
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(page.locator("#shown-range")).to_have_text("17 Apr 2025 to 18 Apr 2025")
