import base64
import json
from urllib.parse import urlencode

from playwright.sync_api import expect

from nextclick.serving.request import RecommendationRequest
from nextclick_streams.events import CatalogEntry, Click, Context
from tests.app.http.dashboard.browser_helpers import get_node_values, wait_until_loaded
from tests.app.http.dashboard.runtimes import (
    APRIL_14,
    HOUR,
    create_runtime,
    create_small_runtime,
    process_clicks,
)

PIXEL = base64.b64decode("R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw==")


def assert_served_recommendations(page, runtime, clicks, kind="next"):
    (response,) = runtime.worker.recommend_batch(
        [(RecommendationRequest(items=clicks, k=10, kind=kind), Context())]
    )
    titles = [runtime.worker.catalog.get_title(item.item_id) for item in response.items]
    expect(page.locator("#recommended strong")).to_have_text(titles)
    expect(page.locator("#recommended .reason")).to_have_text([item.reason for item in response.items])
    return response.items


def test_saved_explorer_matches_served_responses_across_steps_and_kinds(open_saved_page, spring_runtime):
    page, clicks = open_saved_page(spring_runtime), spring_runtime.worker.monitor.samples[0]
    page.locator("#samples button").first.click()
    assert_served_recommendations(page, spring_runtime, clicks)
    assert clicks[0].split("-")[0] in get_node_values(page.locator("#matched"))
    for _ in range(2):
        page.get_by_label("Step back").click()
    assert_served_recommendations(page, spring_runtime, clicks[:-2])
    page.get_by_label("Step forward").click()
    expect(page.locator("#clicks .later")).to_have_count(1)
    kinds = {
        "Similar": "similar",
        "Bought together": "together",
        "Bestsellers": "bestsellers",
        "Trending": "trending",
    }
    for name, kind in kinds.items():
        page.get_by_role("group", name="Kind").get_by_role("button", name=name, exact=True).click()
        assert_served_recommendations(page, spring_runtime, clicks[:-1], kind)


def test_explorer_searches_by_title_brand_and_category_without_side_effects(open_live_page, spring_runtime):
    page, catalog, before = (
        open_live_page(spring_runtime),
        spring_runtime.worker.catalog,
        spring_runtime.worker.monitor.to_bytes(),
    )
    search_input, search_results = (
        page.get_by_label("Find an item"),
        page.get_by_role("listbox").get_by_role("option"),
    )
    page.get_by_role("button", name="Clear", exact=True).click()
    for text, expected_text in (("LARCH", "brand Larch"), ("tripods", "category tripods")):
        search_input.fill(text)
        expect(search_results).to_contain_text([expected_text] * 5)
    search_input.fill(catalog.get_title("tents-2").lower())
    search_input.press("Enter")
    expect(page.locator("#clicks strong")).to_have_text([catalog.get_title("tents-2")])
    top_item_id = assert_served_recommendations(page, spring_runtime, ["tents-2"])[0].item_id

    page.locator("#recommended button").first.click()
    search_input.fill("no/such;item")
    expect(page.get_by_text("No item matches")).to_be_visible()
    search_input.press("Enter")
    page.get_by_role("button", name="Add it as an unknown id").click()
    expect(page.locator("#clicks li")).to_contain_text(
        ["tents", catalog.get_title(top_item_id), "no/such;item unknown item"]
    )
    page.get_by_label("Remove tents-2").click()
    assert_served_recommendations(page, spring_runtime, [top_item_id, "no/such;item"])
    assert spring_runtime.worker.monitor.to_bytes() == before


def test_items_show_price_and_brand_and_load_images_only_when_enabled(page, open_live_page, spring_runtime):
    image_requests = []
    page.route("**/*.png", lambda route: (image_requests.append(route.request), route.fulfill(body=PIXEL)))
    open_live_page(spring_runtime)
    top_item_id = assert_served_recommendations(
        page, spring_runtime, spring_runtime.worker.monitor.samples[-1]
    )[0].item_id
    price, brand = spring_runtime.worker.catalog.get_fields(top_item_id, ["price", "brand"]).values()
    expect(page.locator("#recommended li").first).to_contain_text(f"brand {brand}price {price}")
    assert not image_requests and "img-src data:;" in page.content()

    with page.expect_navigation():
        page.get_by_label("Load images").click()
    image = wait_until_loaded(page).locator("#recommended img").first
    expect(image).to_have_js_property("naturalWidth", 1)
    expect(page.get_by_label("Load images")).to_be_in_viewport()
    assert "referer" not in image_requests[0].headers or not image_requests[0].headers["referer"]


def test_explorer_applies_chosen_placement_variant_and_goal(open_live_page):
    runtime = create_small_runtime(
        100,
        placements={"cart": {"k": 3, "kind": "similar", "rules": {"pin": {"tents-3": 1}}}},
        variants={"b": {"share": 0.5, "rules": {"pin": {"coats-3": 2}}}},
    )
    page, get_title = open_live_page(runtime), runtime.worker.catalog.get_title
    titles = page.locator("#recommended strong")
    expect(page.get_by_label("Placement", exact=True).locator(":checked")).to_have_text(
        "None: the base settings"
    )
    page.get_by_label("Placement", exact=True).select_option("cart")
    expect(titles).to_have_count(3)
    expect(titles.first).to_have_text(get_title("tents-3"))
    expect(page.get_by_role("button", name="Similar", exact=True)).to_have_attribute("aria-pressed", "true")
    page.get_by_label("Variant", exact=True).select_option("b")
    expect(titles.nth(1)).to_have_text(get_title("coats-3"))
    with page.expect_response(
        lambda response: '"purchase"' in (response.request.post_data or "")
    ) as response:
        page.get_by_label("Goal", exact=True).select_option("purchase")
    assert response.value.ok
    page.reload()
    expect(titles.nth(1)).to_have_text(get_title("coats-3"))
    expect(page.get_by_label("Goal", exact=True)).to_have_value("purchase")


def test_search_counts_pages_ranks_by_popularity_and_folds_text(open_live_page):
    titles = {f"h{n}": f"Heart {n}" for n in range(40)}
    titles |= {
        "top": "White hanging heart light holder",
        "mug": "Café Crème mug",
        "hat": "Men\N{RIGHT SINGLE QUOTATION MARK}s hat",
    }
    runtime = create_runtime()
    runtime.worker.update_catalog(
        CatalogEntry(item_id, {"title": title}) for item_id, title in titles.items()
    )
    clicks = [Click(item, APRIL_14 + n * HOUR, f"v{n}") for n in range(20) for item in (f"h{n}", "top")]
    page = open_live_page(process_clicks(runtime, clicks))
    search_input, results = page.get_by_label("Find an item"), page.locator("#found strong")
    search_input.fill("heart")
    expect(page.locator(".menu")).to_contain_text("8 of 41 items")
    expect(results.first).to_have_text(titles["top"])
    for expected_count in (32, 41):
        page.get_by_role("button", name="Show more").click()
        expect(results).to_have_count(expected_count)
    for text, item_id in (("cafe creme", "mug"), ("men's", "hat")):
        search_input.fill(text)
        expect(results).to_have_text([titles[item_id]])


def test_long_titles_are_readable_in_full(open_live_page, server):
    runtime, prefix = (
        create_runtime(),
        "Set of three vintage hand-painted ceramic storage jars with lids, " * 3,
    )
    runtime.worker.update_catalog(CatalogEntry(word, {"title": prefix + word}) for word in ("red", "blue"))
    page = open_live_page(runtime)
    page.goto(f"{server.url}/#{urlencode({'clicks': json.dumps(['red', 'blue'])})}")
    expect(page.locator("#clicks strong")).to_have_text([f"{prefix}red", f"{prefix}blue"])
    is_last_word_visible = """title => {
        const range = new Range(), text = title.firstChild;
        range.setStart(text, text.length - 1), range.setEnd(text, text.length);
        title.scrollIntoView();
        const { x, y, width, height } = range.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height / 2) === title;
    }"""
    assert all(title.evaluate(is_last_word_visible) for title in page.locator("#clicks strong").all())


def test_click_limit_and_invalid_option_show_local_messages(open_live_page, server, spring_runtime):
    page = open_live_page(spring_runtime)
    page.goto(f"{server.url}/#{urlencode({'clicks': json.dumps(['tents-1', 'tents-2'] * 100)})}")
    expect(page.locator("#step")).to_have_text("After click 200 of 200")
    page.locator("#answer[aria-busy=false] #recommended button").first.click()
    expect(page.locator("#explorer .warning")).to_contain_text("at most 200 clicks")
    expect(page.locator("#status")).to_have_text("Live")
    page.goto(f"{server.url}/#placement=removed")
    expect(page.locator("#explorer")).to_contain_text("'removed' has no [placements.NAME]")
    expect(page.locator("#status")).to_have_text("Live")


def test_recent_session_shows_its_true_length(open_live_page):
    runtime = process_clicks(create_runtime(), [Click(f"i{n}", APRIL_14 + n, "v") for n in range(13)])
    expect(open_live_page(runtime).locator("#step")).to_have_text("After click 13 of 13")
