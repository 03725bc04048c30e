"""Matches requests to routes, authorises them, and converts errors to responses."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.metrics import RequestMetrics
from nextclick.http.routing import HttpError, Request, Response, Route
from nextclick.http.security import AccessControl
from nextclick.settings import HttpSettings
from nextclick_streams.errors import UserError

log = logging.getLogger("nextclick.http")


class Application:
    def __init__(
        self, settings: HttpSettings, routes: Iterable[Route] = (), metrics: RequestMetrics | None = None
    ) -> None:
        self.routes, self.metrics = list(routes), metrics or RequestMetrics()
        self._access_control = AccessControl(settings)
        # Path -> method -> (route, metric label). The key of a parameterised path ends before its "{".
        self._table: defaultdict[str, dict[str, tuple[Route, str]]] = defaultdict(dict)
        for route in self.routes:
            for method in (route.method, "HEAD") if route.method == "GET" else (route.method,):
                self._table[route.path.partition("{")[0]][method] = route, f"{route.method} {route.path}"

    def resolve_route(self, request: Request) -> Route:
        """Return the route of `request`, whose body is still unread. Raise `HttpError` if it is not allowed."""
        if (methods := self._table.get(request.path)) is None:
            name, slash, request.path_parameter = request.path[1:].partition("/")
            methods = self._table.get(f"/{name}/", {}) if name and slash else {}
        route, request.route_name = methods.get(request.method, (None, "other"))
        if route is None or route.access == "token":
            self._access_control.authorize_request(request)
        if route is not None:
            return route
        if methods:
            raise HttpError(405, "Method Not Allowed; /docs lists the routes", {"allow": ", ".join(methods)})
        raise HttpError(404, "Not Found; /docs lists the routes")


def convert_error_to_response(error: BaseException) -> Response:
    headers = None
    if isinstance(error, HttpError):
        status, message, headers = error.status, str(error), error.headers
    elif isinstance(error, UserError):
        status, message = 422, str(error)
    elif isinstance(error, BackendUnavailableError):
        status, message, headers = 503, str(error), {"retry-after": "1"}
    elif isinstance(error, OSError):
        status, message = (
            503,
            f"The server's disk failed: {error.strerror or error}. Free some space and retry.",
        )
    else:
        log.error("A request handler failed", exc_info=error)
        status, message = 500, "The server failed; its log says why."
    body = msgspec.json.encode({"error": message.encode(errors="backslashreplace").decode()})
    return Response(body, status, headers=headers)
