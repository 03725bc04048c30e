import pytest

from nextclick.http.dashboard import render_saved_dashboard
from tests.app.http.dashboard import runtimes
from tests.app.http.dashboard.browser_helpers import launch_chromium, open_monitored_page, wait_until_loaded


@pytest.fixture(scope="package")
def server():
    with runtimes.serve_dashboard() as server:
        yield server


@pytest.fixture(scope="package")
def context(require_dependency):
    with launch_chromium(require_dependency) as browser:
        yield browser.new_context(viewport={"width": 1366, "height": 768})


@pytest.fixture
def page(context):
    context.clear_cookies()
    with open_monitored_page(context) as page:
        yield page


@pytest.fixture
def open_live_page(page, server):
    def open_page(runtime):
        server.runtime = runtime
        page.goto(server.url)
        return wait_until_loaded(page)

    return open_page


@pytest.fixture
def open_saved_page(page, tmp_path):
    def open_page(runtime):
        (tmp_path / "page.html").write_bytes(render_saved_dashboard(runtime))
        page.goto((tmp_path / "page.html").as_uri())
        return wait_until_loaded(page)

    return open_page


@pytest.fixture(scope="package")
def spring_runtime():
    """A runtime that has processed the spring sessions. It is shared, so tests must not modify it."""
    return runtimes.process_clicks(
        runtimes.load_catalog(runtimes.create_runtime()),
        runtimes.convert_to_clicks(runtimes.generate_spring_sessions()),
    )
