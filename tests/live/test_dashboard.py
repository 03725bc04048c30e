"""Tests the dashboard on a worker's port under `nextclick run`."""

from playwright.sync_api import expect

from nextclick_streams.events import CatalogEntry
from tests.app.http.dashboard.browser_helpers import launch_chromium, open_monitored_page
from tests.live.deployment import wait_until


def test_worker_dashboard_shows_learner_state_and_served_items(
    require_dependency, create_deployment, click_history
):
    deployment, (entries, clicks) = create_deployment({"model.name": "neighbours"}), click_history
    deployment.send_items(entries)
    worker, learner = (
        deployment.start_worker().wait_until_ready(),
        deployment.start_learner().wait_until_ready(),
    )
    with launch_chromium(require_dependency) as browser, open_monitored_page(browser.new_context()) as page:
        page.goto(f"{worker.url}/#clicks=[]")
        expect(page.get_by_text("No clicks yet")).to_be_visible()
        deployment.send_clicks(clicks)
        learner.wait_until_learned(300)
        expect(page.locator("#figures")).to_contain_text(f"Clicks answered {len(clicks):,}")
        expect(page.locator("#figures")).to_contain_text("clicks waiting in Kafka")
        expect(page.locator("#frequent .card")).to_have_count(4)

        page.get_by_label("Find an item").fill("trainers-1")
        page.keyboard.press("Enter")
        expect(page.locator("#clicks strong")).to_have_text(["trainers-1"])
        listed = page.locator("#recommended strong")

        def is_page_current():
            page.wait_for_timeout(100)
            served = worker.get_json("/recommendations", item_id="trainers-1", k=10)["items"]
            return listed.all_text_contents() == [item["item_id"] for item in served]

        wait_until(is_page_current, 60)
        sold_out = listed.first.inner_text()
        deployment.send_items([CatalogEntry(sold_out, available=False)])
        expect(listed.get_by_text(sold_out, exact=True)).to_have_count(0)

        learner.stop()
        expect(page.locator("#status")).to_have_text("Not updating")
        deployment.start_learner().wait_until_ready()
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#clicks strong")).to_have_text(["trainers-1"])
