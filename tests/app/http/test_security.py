import shutil
import socket
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright

from nextclick import UserError
from nextclick.http.application import Application
from nextclick.http.routing import HTML, Response, Route
from nextclick.http.security import check_exposure
from nextclick.http.server import create_listener, serve_in_thread
from nextclick.settings import HttpSettings
from tests.app.cli.test_main import run_and_capture
from tests.app.http_client import start_test_server

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def clear_token_variable(monkeypatch):
    monkeypatch.delenv("NEXTCLICK_TOKEN", raising=False)


@contextmanager
def serve_secured_route(token=None):
    """Yield a client for a route that needs the token, and the request bodies that the route receives."""
    settings = HttpSettings(port=0, token=token)
    received_bodies = []

    async def record_request(request):
        received_bodies.append(request.body)
        return "secret"

    app = Application(settings, [Route(method, "/", record_request) for method in ("GET", "POST")])
    with serve_in_thread(app, settings) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client, received_bodies


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example", "127.0.0.1.example"])
def test_non_loopback_host_requires_token(host):
    with pytest.raises(UserError, match="NEXTCLICK_TOKEN"):
        check_exposure(HttpSettings(host))
    check_exposure(HttpSettings(host, token=TOKEN))


def test_serve_rejects_missing_token_before_binding_or_writing(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to bind"))
    code, _, err = run_and_capture(capsys, "serve", "--state", tmp_path / "state", "--host", "0.0.0.0")
    assert code == 2 and "needs a token" in err
    assert not (tmp_path / "state").exists()


def test_short_token_is_rejected():
    with pytest.raises(UserError, match="guessed"):
        check_exposure(HttpSettings(token="admin"))


def test_port_in_use_raises_user_error():
    with create_listener(HttpSettings(port=0)) as first, pytest.raises(UserError, match="another --port"):
        create_listener(HttpSettings(port=first.getsockname()[1]))


def test_token_protects_api_docs_and_dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTCLICK_TOKEN", TOKEN)
    with start_test_server(tmp_path, model="popular") as client:
        for path in (
            "/",
            "/merchandising",
            "/dashboard/rules",
            "/visitors/v",
            "/recommendations",
            "/openapi.json",
            "/metrics",
        ):
            for invalid_header in (
                "",
                "Bearer",
                f"Bearer {TOKEN}x",
                TOKEN,
                "Basic !",
                "Basic a",
                b"Bearer \xff",
            ):
                assert client.get(path, headers={"authorization": invalid_header}).status_code == 401
            assert client.get(
                path, headers={"authorization": f"Bearer {TOKEN}", "host": "shop.example"}
            ).is_success
            assert client.get(path, auth=("anyone", TOKEN)).is_success
        assert client.post("/clicks").status_code == client.delete("/visitors/v").status_code == 401
        assert client.get("/health").json() == {"status": "ok"}
        assert client.get("/ready").json()["worker"] is True
        assert (
            client.get("/dashboard/overview").status_code
            == client.post("/storefront/verify").status_code
            == 401
        )


def test_server_without_token_requires_loopback_host_and_same_origin():
    with serve_secured_route() as (client, received_bodies):
        for headers in (
            {"host": "rebound.example"},
            {"host": "localhost.example:80"},
            {"host": "["},
            {"x-forwarded-for": "192.0.2.1"},
            {"origin": "https://other.example"},
            {"origin": "null"},
            {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
            {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        ):
            assert client.get("/", headers=headers).status_code == 403
            assert client.post("/", headers=headers).status_code == 403
        navigation_headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
        assert client.post("/", headers=navigation_headers).status_code == 403
        assert received_bodies == []

        assert client.get("/", headers=navigation_headers).is_success
        for headers in ({}, {"host": "localhost:1"}, {"host": "[::1]:1"}, {"origin": str(client.base_url)}):
            assert client.post("/", headers=headers).is_success


def test_cross_site_page_cannot_read_or_post_in_browser(require_dependency):
    require_dependency(shutil.which("chromium"), "chromium")

    async def get_form(request):
        return Response(b"<form method=post enctype=text/plain><input name=a></form>", 200, HTML)

    other_site = Application(HttpSettings(), [Route("GET", "/", get_form)])
    with (
        serve_secured_route() as (client, received_bodies),
        serve_in_thread(other_site, HttpSettings(port=0)) as other_url,
        sync_playwright() as playwright,
    ):
        url = f"{client.base_url}/"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetch_script = "([url, options]) => fetch(url, options).then(r => r.text(), () => '')"
        page.goto(other_url)
        for options in ({}, {"mode": "no-cors"}, {"method": "POST", "mode": "no-cors", "body": "{}"}):
            assert page.evaluate(fetch_script, [url, options]) == ""
        with page.expect_navigation() as navigation:
            page.evaluate("url => { document.forms[0].action = url; document.forms[0].submit() }", url)
        assert navigation.value.status == 403 and received_bodies == []

        page.goto(url)
        assert page.evaluate(fetch_script, [url, {"method": "POST", "body": "{}"}]) == '"secret"'
