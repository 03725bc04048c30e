"""Connection handling, on raw sockets to a server that each test starts."""

import asyncio
import re
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from nextclick.http import protocol, server
from nextclick.http.application import Application
from nextclick.http.metrics import RequestMetrics
from nextclick.http.routing import Route, collect_routes
from nextclick.http.status import StatusRoutes
from nextclick.settings import HttpSettings
from nextclick_streams.status import RoleStatus

HEAD = b"%b HTTP/1.1\r\nhost: localhost\r\n"
INCOMPLETE_REQUESTS = [
    b"",
    b"GET /echo HT",
    HEAD % b"GET /echo",
    HEAD % b"POST /echo" + b"content-length: 9\r\n\r\nhalf",
]


class EchoServer:
    def __init__(self, exit_stack):
        self.exit_stack, self.entered, self.released = exit_stack, threading.Semaphore(0), threading.Event()
        self.status, self.metrics = RoleStatus(ready=True), RequestMetrics()
        routes = [
            Route(method, "/echo", self.echo_request, max_body_bytes=1024) for method in ("GET", "POST")
        ]
        routes += [Route("GET", "/wait", self.wait_for_release)]
        routes += collect_routes(StatusRoutes(lambda: {"worker": self.status}, self.metrics))
        settings = HttpSettings(port=0)
        self.server_stack = exit_stack.enter_context(ExitStack())
        self.url = self.server_stack.enter_context(
            server.serve_in_thread(Application(settings, routes, self.metrics), settings)
        )
        exit_stack.callback(self.released.set)

    async def echo_request(self, request):
        return f"<{request.query}{request.body.decode()}>"

    async def wait_for_release(self, request):
        self.entered.release()
        while not self.released.is_set():
            await asyncio.sleep(0.01)
        return "<released>"

    def open_connection(self, data):
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=30)
        self.exit_stack.enter_context(connection).sendall(data)
        return connection

    def get_status_code(self, path):
        return httpx.get(self.url + path, trust_env=False, timeout=30).status_code


@pytest.fixture
def echo_server(monkeypatch):
    monkeypatch.delenv("NEXTCLICK_TOKEN", raising=False)
    monkeypatch.setattr(server, "TICK_SECONDS", 0.02)
    with ExitStack() as exit_stack:
        yield EchoServer(exit_stack)


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(65536):
            data += chunk
    return data


def read_statuses_and_bodies(connection):
    return re.findall(r"(?<=HTTP/1.1 )\d+|<.*?>", read_until_closed(connection).decode())


def test_pipelined_requests_get_responses_in_order(echo_server):
    requests = [
        HEAD % b"GET /wait" + b"\r\n",
        HEAD % b"GET /missing" + b"\r\n",
        HEAD % b"HEAD /echo?head" + b"\r\n",
        HEAD % b"POST /echo"
        + b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n1\r\nc\r\n0\r\nhost: x\r\n\r\n",
        HEAD % b"GET http://localhost/echo?last" + b"connection: close\r\n\r\n",
    ]
    connection = echo_server.open_connection(b"".join(requests))
    echo_server.entered.acquire()
    echo_server.released.set()
    expected = ["200", "<released>", "404", "200", "200", "<abc>", "200", "<last>"]
    assert read_statuses_and_bodies(connection) == expected


def test_expect_header_gets_100_continue_and_half_closed_client_gets_response(echo_server):
    connection = echo_server.open_connection(
        HEAD % b"POST /echo" + b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n"
    )
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b"ab")
    connection.shutdown(socket.SHUT_WR)
    assert read_statuses_and_bodies(connection) == ["200", "<ab>"]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP", "400"),
        (HEAD % b"POST /echo" + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n", "400"),
        (HEAD % b"POST /echo" + b"content-length: 1025\r\n\r\n", "413"),
        (HEAD % b"POST /echo" + b"transfer-encoding: chunked\r\n\r\n401\r\n" + bytes(1025), "413"),
        (HEAD % b"POST /missing" + b"content-length: 50\r\n\r\n" + HEAD % b"GET /echo" + b"\r\n", "404"),
        (HEAD % b"GET /echo" + b"a: " + b"b" * protocol.MAX_HEADER_BYTES + b"\r\n\r\n", "431"),
        (HEAD % b"GET /echo" + b"a: b\r\n" * 50_000, "431"),
        (b"GET /" + b"a" * 300_000, "431"),
        (HEAD % b"POST /echo" + b"transfer-encoding: chunked\r\n\r\n0\r\na: " + b"b" * 600_000, "431"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_invalid_or_oversized_request_gets_one_error_and_a_closed_connection(echo_server, data, status):
    assert read_statuses_and_bodies(echo_server.open_connection(data)) == [status]


def test_http2_upgrade_offer_is_ignored(echo_server):
    # Java's HttpClient sends these headers by default.
    upgrade = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    requests = [
        HEAD % b"POST /echo" + upgrade + b"content-length: 2\r\n\r\nab",
        HEAD % b"POST /echo" + upgrade + b"transfer-encoding: chunked\r\n\r\n1\r\nc\r\n0\r\n\r\n",
        HEAD % b"GET /echo?d" + upgrade + b"\r\n",
        HEAD % b"GET /echo?e" + b"connection: close\r\n\r\n",
    ]
    actual = read_statuses_and_bodies(echo_server.open_connection(b"".join(requests)))
    assert actual == ["200", "<ab>", "200", "<c>", "200", "<d>", "200", "<e>"]


def test_idle_and_half_sent_connections_time_out_but_running_request_does_not(echo_server, monkeypatch):
    running = echo_server.open_connection(HEAD % b"GET /wait" + b"connection: close\r\n\r\n")
    echo_server.entered.acquire()
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 0.2)
    connections = [echo_server.open_connection(data) for data in INCOMPLETE_REQUESTS]
    assert [read_until_closed(connection) for connection in connections] == [b""] * 4
    assert echo_server.metrics.dropped_connections == {"timeout": 4}
    echo_server.released.set()
    assert read_statuses_and_bodies(running) == ["200", "<released>"]


def test_requests_succeed_while_incomplete_connections_exceed_the_limit(echo_server, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 40)
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 1000)
    connections = [echo_server.open_connection(data) for data in INCOMPLETE_REQUESTS * 25]
    assert [echo_server.get_status_code(path) for path in ("/health", "/ready", "/echo")] == [200] * 3
    assert read_until_closed(connections[0]) == b""
    assert echo_server.metrics.dropped_connections["evicted"] >= 60


def test_probes_succeed_while_running_requests_reach_the_limit(echo_server, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_ACTIVE_REQUESTS", 5)
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 6)
    for _ in range(5):
        echo_server.open_connection(HEAD % b"GET /wait" + b"\r\n")
        echo_server.entered.acquire()
    assert [echo_server.get_status_code(path) for path in ("/health", "/echo", "/ready")] == [200, 503, 200]


def test_health_fails_after_role_failure_and_readiness_follows_role(echo_server):
    echo_server.status.ready = False
    assert [echo_server.get_status_code(path) for path in ("/health", "/ready")] == [200, 503]
    echo_server.status.failure = "the replies thread ended"
    assert echo_server.get_status_code("/health") == 503


def test_shutdown_closes_idle_connections_and_finishes_running_requests(echo_server):
    idle, running = (echo_server.open_connection(data) for data in (b"", HEAD % b"GET /wait" + b"\r\n"))
    echo_server.entered.acquire()
    stopping = threading.Thread(target=echo_server.server_stack.close)
    stopping.start()
    assert read_until_closed(idle) == b""
    echo_server.released.set()
    assert read_statuses_and_bodies(running) == ["200", "<released>"]
    stopping.join()
