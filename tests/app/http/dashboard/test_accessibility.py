"""Accessibility tests: glossary, text contrast and keyboard focus."""

import pytest
from playwright.sync_api import expect

# Returns the minimum WCAG contrast ratio of any text against its background, and that element.
MIN_CONTRAST_SCRIPT = """() => {
    const paint = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (...layers) => {
        for (const colour of layers) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = node => node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const written = [...document.querySelectorAll("body :not(title, option, [aria-disabled=true])")]
        .filter(node => [...node.childNodes].some(child => child.nodeType == 3 && child.data.trim()));
    return written.map(node => {
        const style = getComputedStyle(node);
        const [ink, ground] = node.tagName == "text"
            ? [luminance(style.fill), luminance(getComputedStyle(node.parentNode.querySelector("rect")).fill)]
            : [luminance(style.color), luminance(...behind(node))];
        return [Math.max(ink / ground, ground / ink), node.outerHTML];
    }).sort((a, b) => a[0] - b[0])[0];
}"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_contrast_meets_wcag_minimum(page, open_live_page, spring_runtime, theme):
    page.emulate_media(color_scheme=theme)
    contrast, element = open_live_page(spring_runtime).evaluate(MIN_CONTRAST_SCRIPT)
    assert contrast >= 4.5, element


def test_glossary_lists_terms_and_controls_keep_focus(open_live_page, spring_runtime):
    page = open_live_page(spring_runtime)
    expect(page.locator("#glossary dt")).to_contain_text(["HR", "MRR", "Compact", "Unclear"])
    for control in (
        page.locator(".alert").nth(1),
        page.locator("#frequent .card").first,
        page.get_by_label("Step back"),
    ):
        control.press("Enter")
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")
