"""One HTTP/1.1 connection, parsed by llhttp. An ASGI server's overhead would exceed the cost of a recommendation."""

import asyncio
from collections import deque
from email.utils import formatdate
from http import HTTPStatus
from time import perf_counter
from typing import Any, cast
from urllib.parse import unquote

import httptools
import msgspec

from nextclick.http.application import Application, convert_error_to_response
from nextclick.http.routing import JSON, HttpError, Request, Response, Route

MAX_HEADER_BYTES = 64 << 10
MAX_ACTIVE_REQUESTS = 512
# Exceeds MAX_ACTIVE_REQUESTS, so that there is always a waiting connection to evict for a new one.
MAX_CONNECTIONS = 640
READ_TIMEOUT_SECONDS = 10
# Longer than the 60 s of common proxies, so that they never reuse a connection that is being closed.
KEEP_ALIVE_SECONDS = 75
MIN_BODY_BYTES_PER_SECOND = 1024

_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}
_RESPONSE_FORMAT = (
    b"%bcontent-type: %b\r\ncontent-length: %d\r\nx-content-type-options: nosniff\r\nx-frame-options: DENY\r\n"
    b"%b%b\r\n%b"
)
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")
_encode_json = msgspec.json.Encoder().encode


class ConnectionPool:
    """The state that a server's connections share."""

    def __init__(self, application: Application) -> None:
        self.application = application
        self.connections: set[HttpConnection] = set()
        self.active_request_count = 0
        self.advance_timeouts(0)

    def add_connection(self, connection: HttpConnection) -> None:
        if len(self.connections) >= MAX_CONNECTIONS:
            waiting = (other for other in self.connections if not other.is_active)
            if oldest := min(waiting, key=lambda other: other.last_activity_time, default=None):
                oldest.drop("evicted")
        self.connections.add(connection)

    def advance_timeouts(self, seconds: float) -> None:
        """Count `seconds` against every timeout. Unlike deadlines, these do not expire while the loop is stalled."""
        self.date_header = f"date: {formatdate(usegmt=True)}\r\n".encode()
        for connection in list(self.connections):
            if not connection.is_active:
                connection.remaining_seconds -= seconds
                if connection.remaining_seconds < 0:
                    connection.drop("timeout")


class HttpConnection(asyncio.Protocol):
    """Handles requests one at a time, in order. The `on_*` methods are the parser's callbacks."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool, self._application = pool, pool.application
        self._parser: Any = httptools.HttpRequestParser(self)
        # True while a handler other than a probe's runs.
        self.is_active = False
        self.remaining_seconds: float = READ_TIMEOUT_SECONDS
        self.last_activity_time = perf_counter()
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        # An upper bound on the size of the current header block, chunk extension or trailer.
        self._header_bytes = 0
        self._incoming: tuple[Request, Route] | None = None
        # Requests that await a response, each with its route or its rejection.
        self._queue: deque[tuple[Request, Route | HttpError]] = deque()
        self._pending_result: asyncio.Future[Any] | None = None
        self._accepts_requests, self._is_writable, self._is_reading = True, True, True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer_address = (transport.get_extra_info("peername") or ("",))[0]
        self._pool.add_connection(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.connections.discard(self)
        self._parser = self._incoming = None

    def data_received(self, data: bytes) -> None:
        if not self._accepts_requests:
            return
        self._header_bytes += len(data)
        if self.remaining_seconds > READ_TIMEOUT_SECONDS:
            self.remaining_seconds = READ_TIMEOUT_SECONDS
        try:
            self._parse_data(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                raise _build_header_size_error()
        except (httptools.HttpParserError, HttpError) as error:
            # The parser wraps an error that a callback raised.
            cause = error if isinstance(error, HttpError) else error.__context__
            self._reject_input(
                cause if isinstance(cause, HttpError) else HttpError(400, "Invalid HTTP request.")
            )
        self._process_queue()

    def eof_received(self) -> bool:
        self._accepts_requests = False
        return bool(self._queue)

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._process_queue()

    def drop(self, cause: str) -> None:
        self._application.metrics.dropped_connections[cause] += 1
        self._pool.connections.discard(self)
        self._transport.abort()

    def shut_down(self) -> None:
        """Close once the requests that were received have their responses."""
        self._accepts_requests = False
        if not self._queue:
            self._transport.close()

    def on_url(self, url: bytes) -> None:
        if self._incoming is None:
            self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # trailers are ignored
            name, headers = name.lower(), self._headers
            headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value

    def on_headers_complete(self) -> None:
        if self._incoming is not None:  # see `_parse_data`
            return
        url, headers = self._url, self._headers
        if self._header_bytes > MAX_HEADER_BYTES and (
            len(url) + sum(map(len, (*headers, *headers.values()))) > MAX_HEADER_BYTES
        ):
            raise _build_header_size_error()
        self._url, self._headers, self._header_bytes = b"", {}, 0
        path, _, query = url.decode("utf-8", "replace").partition("?")
        if path[0] != "/":  # absolute form
            path = "/" + "".join(path.split("/", 3)[3:])
        self.last_activity_time = now = perf_counter()
        method = self._parser.get_method().decode()
        request = Request(
            method, unquote(path) if "%" in path else path, query, headers, self._peer_address, now
        )
        has_body = b"content-length" in headers or b"transfer-encoding" in headers
        try:
            self._incoming = request, self._application.resolve_route(request)
            if has_body:
                self._prepare_body(*self._incoming)
        except HttpError as error:
            self._incoming = None
            self._queue.append((request, error))
            if has_body:
                self._accepts_requests = False
                raise

    def on_body(self, chunk: bytes) -> None:
        assert self._incoming is not None
        request, route = self._incoming
        if len(request.body) + len(chunk) > route.max_body_bytes:
            raise _build_body_size_error(route)
        if not request.body:
            request.body = chunk
        elif isinstance(request.body, bytearray):
            request.body += chunk
        else:
            request.body = bytearray(request.body) + chunk
        credit_seconds = len(chunk) / MIN_BODY_BYTES_PER_SECOND
        self.remaining_seconds = min(self.remaining_seconds + credit_seconds, READ_TIMEOUT_SECONDS)
        self._header_bytes, self.last_activity_time = 0, perf_counter()

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        if self._incoming is not None:
            self._queue.append(self._incoming)
            self._incoming = None
        if not self._parser.should_keep_alive() or self._parser.get_http_version() == "1.0":
            self._accepts_requests = False

    def _parse_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # Ignore the offer, which Java's client always makes. llhttp has skipped the body, so parse that
                # again behind a copy of its framing headers.
                if self._incoming is None:
                    return self.shut_down()
                headers = self._incoming[0].headers
                framing = (
                    b"%b: %b\r\n" % (name, headers[name]) for name in _FRAMING_HEADERS if name in headers
                )
                data = b"POST / HTTP/1.1\r\n%b\r\n%b" % (b"".join(framing), data[upgrade.args[0] :])
                self._parser = httptools.HttpRequestParser(self)

    def _prepare_body(self, request: Request, route: Route) -> None:
        if int(request.headers.get(b"content-length", 0)) > route.max_body_bytes:
            raise _build_body_size_error(route)
        if request.headers.get(b"expect", b"").lower() == b"100-continue" and not self._queue:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _reject_input(self, error: HttpError) -> None:
        if self._accepts_requests:
            request = self._incoming[0] if self._incoming else Request("", "", "", {}, "", perf_counter())
            self._queue.append((request, error))
        self._accepts_requests, self._incoming, self._headers = False, None, {}

    def _process_queue(self) -> None:
        queue, pool = self._queue, self._pool
        while queue and self._pending_result is None and self._is_writable:
            request, route = queue[0]
            try:
                if isinstance(route, HttpError):
                    raise route
                if route.access != "probe" and pool.active_request_count >= MAX_ACTIVE_REQUESTS:
                    message = f"Over {MAX_ACTIVE_REQUESTS} requests are in progress; retry."
                    raise HttpError(503, message, {"retry-after": "1"})
                result = route.handler(request)
                self._pending_result = (
                    result if type(result) is asyncio.Future else asyncio.ensure_future(result)
                )
            except Exception as error:
                self._send_response(convert_error_to_response(error))
            else:
                self.is_active = route.access != "probe"
                pool.active_request_count += self.is_active
                self._pending_result.add_done_callback(self._finish_request)
        # Backpressure on a client that pipelines requests.
        if self._is_reading != (should_read := len(queue) < 2) and not self._transport.is_closing():
            self._is_reading = should_read
            self._transport.resume_reading() if should_read else self._transport.pause_reading()

    def _finish_request(self, future: asyncio.Future[Any]) -> None:
        self._pool.active_request_count -= self.is_active
        self._pending_result, self.is_active = None, False
        if future.cancelled():
            return self._transport.abort()
        try:
            result = future.result()
            response = result if type(result) is Response else Response(_encode_json(result), 200, JSON)
        except Exception as error:
            response = convert_error_to_response(error)
        self._send_response(response)
        if self._queue or not self._is_reading:
            self._process_queue()

    def _send_response(self, response: Response) -> None:
        request, transport = self._queue.popleft()[0], self._transport
        self.last_activity_time = now = perf_counter()
        self._application.metrics.record_request(
            request.route_name, request.placement, response.status, now - request.start_time
        )
        if transport.is_closing():
            return self._queue.clear()
        headers, is_last = request.response_headers, not (self._accepts_requests or self._queue)
        if response.headers:
            headers += "".join(f"{name}: {value}\r\n" for name, value in response.headers.items()).encode()
        transport.write(
            _RESPONSE_FORMAT
            % (
                _STATUS_LINES[response.status],
                response.content_type.encode(),
                len(response.body),
                self._pool.date_header,
                headers + b"connection: close\r\n" if is_last else headers,
                b"" if request.method == "HEAD" else response.body,
            )
        )
        self.remaining_seconds = KEEP_ALIVE_SECONDS if response.status < 400 else READ_TIMEOUT_SECONDS
        if is_last and response.status < 400:
            transport.close()
        elif is_last:
            # Closing with unread input would reset the connection, and the client would lose the error.
            transport.write_eof()


def _build_header_size_error() -> HttpError:
    return HttpError(
        431, f"The URL and headers are over {MAX_HEADER_BYTES >> 10} KiB; send a JSON body instead."
    )


def _build_body_size_error(route: Route) -> HttpError:
    limit = route.max_body_bytes
    size = f"{limit >> 20} MiB" if limit >= 1 << 20 else f"{limit >> 10} KiB"
    return HttpError(413, f"The body is over {size}; {route.size_hint}.")
