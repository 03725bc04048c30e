"""Helpers that launch Chromium and inspect a page."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

ALLOWED_URL_PREFIXES = ("file:", "blob:", "http://127.0.0.1:", "http://user:")


@contextmanager
def launch_chromium(require):
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    require(path, "Chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@contextmanager
def open_monitored_page(context):
    """Yield a page, and fail the test on an uncaught exception, a console error or an external request."""
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on(
        "request", lambda request: request.url.startswith(ALLOWED_URL_PREFIXES) or errors.append(request.url)
    )
    yield page
    page.close()
    unexpected = [message for message in errors if "Failed to load resource" not in message]
    assert not unexpected, unexpected


def wait_until_loaded(page):
    expect(page.locator("body[data-ready-ms]")).to_be_attached()
    return page


def get_node_values(locator):
    return set(locator.locator(".node title").all_text_contents())


def select_alert(page, alert):
    if (show_all_button := page.get_by_role("button", name="Show all")).count():
        show_all_button.click()
    page.locator(".alert").and_(page.get_by_title(alert.summary, exact=True)).click()
    expect(page.locator("#detail > p").first).to_have_text(alert.summary)


def export_csv(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    return download.value.path().read_text(encoding="utf-8-sig")
