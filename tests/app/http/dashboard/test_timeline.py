from playwright.sync_api import expect

from nextclick_streams.events import Click
from tests.app.http.dashboard.runtimes import create_small_runtime, process_clicks

JUNE_2023 = 1_686_000_000_000
RECORD_LABELS_SCRIPT = """
    const write = CanvasRenderingContext2D.prototype.fillText;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
        (this.canvas.labels ??= []).push(text);
        write.call(this, text, ...rest);
    };"""
# Returns whether the model's blue line crosses the centre column of the canvas.
HAS_CENTER_LINE_SCRIPT = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(canvas.width / 2, 0, 1, canvas.height - 30).data;
    return pixels.some((red, n) => n % 4 == 0 && pixels[n + 3] > 100 && pixels[n + 2] > red + 100);
}"""


def test_timeline_excludes_outlier_clicks_from_default_range_and_draws_gap(page, open_live_page):
    page.add_init_script(RECORD_LABELS_SCRIPT)
    open_live_page(
        process_clicks(
            create_small_runtime(),
            [Click(item, JUNE_2023 + n, "early") for n, item in enumerate(["mugs-1", "mugs-2"])],
        )
    )
    range_label, canvas = page.locator("#shown-range"), page.locator("#timeline canvas").first
    expect(range_label).to_have_text("14 Apr 2025")
    assert canvas.evaluate(HAS_CENTER_LINE_SCRIPT)

    page.get_by_role("button", name="All", exact=True).click()
    expect(range_label).to_have_text("5 Jun 2023 to 14 Apr 2025")
    assert not canvas.evaluate(HAS_CENTER_LINE_SCRIPT)
    assert {"2023", "2024", "2025"} <= set(canvas.evaluate("canvas => canvas.labels.join(' ')").split())


def test_timeline_zooms_on_drag_and_resets_on_back(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    range_label, box = page.locator("#shown-range"), page.locator("#timeline .u-over").first.bounding_box()
    full_range_text = range_label.inner_text()
    page.mouse.move(box["x"] + 0.35 * box["width"], box["y"] + 50)
    expect(page.locator("#timeline .tip")).to_contain_text(["17 Apr 2025"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.55 * box["width"], box["y"] + 50, steps=3)
    page.mouse.up()
    expect(range_label).to_have_text("17 Apr 2025 to 18 Apr 2025")
    page.go_back()
    expect(range_label).to_have_text(full_range_text)
