"""Smoke test in Firefox. It uses Selenium, since Playwright supports only its own Firefox build."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from nextclick.http.dashboard import render_saved_dashboard
from tests.app.http.dashboard.runtimes import WINTER, find_alert


@pytest.fixture(scope="module")
def firefox(require_dependency):
    browser, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    require_dependency(browser and driver, "Firefox and geckodriver on the PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = browser
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as firefox:
        yield firefox


def test_live_and_saved_pages_work_in_firefox(firefox, server, spring_runtime, tmp_path):
    def find_element(selector):
        return WebDriverWait(firefox, 30).until(lambda _: firefox.find_element("css selector", selector))

    def wait_for_text(selector, text):
        script = "return document.querySelector(arguments[0])?.textContent ?? ''"
        WebDriverWait(firefox, 30, 0.1).until(
            lambda _: text in firefox.execute_script(script, selector), text
        )

    server.runtime, alert = spring_runtime, find_alert(spring_runtime, WINTER, "up")
    (tmp_path / "page.html").write_bytes(render_saved_dashboard(spring_runtime))
    for url, status in (((tmp_path / "page.html").as_uri(), "Saved report"), (server.url, "Live")):
        firefox.get(url)
        wait_for_text("#status", status)
        find_element("#search").send_keys("coats")
        find_element("#found-alerts button:last-child").click()
        firefox.refresh()
        wait_for_text("#detail", alert.summary)
        assert find_element("#detail canvas").size["width"] > 200
        firefox.back()
        wait_for_text("#matches", "exact")
    title = spring_runtime.worker.catalog.get_title("tents-2")
    find_element(".finder input").send_keys(title, Keys.ENTER)
    wait_for_text("#clicks", title)
