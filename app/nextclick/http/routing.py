"""Requests, responses and route declarations. A route's one declaration drives dispatch and /openapi.json."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from nextclick.settings import convert_validated
from nextclick_streams.errors import UserError

JSON, HTML = "application/json", "text/html; charset=utf-8"
PRIVATE_HEADERS = b"cache-control: no-store\r\ncross-origin-resource-policy: same-origin\r\n"


class Request(msgspec.Struct, gc=False):
    method: str
    path: str
    # Still percent-encoded.
    query: str
    # Names are lower case. The values of a repeated header are joined by commas.
    headers: dict[bytes, bytes]
    peer_address: str
    # `time.perf_counter` when the headers were complete.
    start_time: float
    body: bytes | bytearray = b""
    # The value of the route's `{parameter}`.
    path_parameter: str = ""
    # Metric labels. `placement` must be a configured name, which bounds the number of time series.
    route_name: str = "other"
    placement: str = ""
    # Encoded header lines that the response gets, also if it is an error.
    response_headers: bytes = PRIVATE_HEADERS

    def decode_body[T](self, body_type: type[T]) -> T:
        try:
            values = msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise UserError(f"body: {error}; send a JSON object in UTF-8") from None
        return convert_validated(values, body_type, "body")


class Response(msgspec.Struct, gc=False):
    body: bytes = b""
    status: int = 200
    content_type: str = JSON
    # Values must not contain user input.
    headers: Mapping[str, str] | None = None


class HttpError(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


type Handler = Callable[[Request], Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    """`handler` returns a `Response`, or a value to encode as JSON. `path` may end with one `{parameter}`.

    In /openapi.json, the handler's docstring is the summary and the description, and its return annotation is the
    response schema.
    """

    method: str
    path: str
    handler: Handler
    # "public" and "probe" routes need no token. Probes are also exempt from the concurrency limit.
    access: Literal["token", "public", "probe"] = "token"
    max_body_bytes: int = 1 << 20
    size_hint: str = "send it in several requests"
    is_documented: bool = False
    body: Any = None
    # Name -> (type, description).
    query: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    # The body, or a function that returns it, and the parameter values of the example request.
    example: Any = None
    parameter_examples: Mapping[str, Any] = field(default_factory=dict)
    error_statuses: tuple[int, ...] = (422, 503)
    # The confirmation prompt that /docs shows before it sends the example.
    warning: str | None = None


def declare_route[F: Callable[..., Awaitable[Any]]](
    method: str, path: str, is_documented: bool = True, **options: Any
) -> Callable[[F], F]:
    """Mark a method as the handler of a route, for `collect_routes`. `options` are fields of `Route`."""

    def mark_handler(handler: F) -> F:
        route = Route(method, path, handler, is_documented=is_documented, **options)
        vars(handler).setdefault("routes", []).append(route)
        return handler

    return mark_handler


def collect_routes(*instances: object) -> list[Route]:
    """Return the routes that the classes of `instances` declare, in source order and with bound handlers."""
    return [
        dataclasses.replace(route, handler=getattr(instance, name))
        for instance in instances
        for name, member in vars(type(instance)).items()
        for route in getattr(member, "routes", ())
    ]
