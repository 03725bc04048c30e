"""Routes of the live dashboard. Workers and learners both serve them, and forward what the other role owns."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from nextclick.http.backend import Backend
from nextclick.http.dashboard.counts import TableType, build_count_table
from nextclick.http.dashboard.explorer import SessionQuery, explore_sessions, search_items
from nextclick.http.dashboard.merchandising import (
    ItemSelection,
    PreviewQuery,
    build_item_table,
    build_rule_overview,
    compute_preview,
)
from nextclick.http.dashboard.overview import build_overview, list_mined_attributes
from nextclick.http.dashboard.page import render_dashboard_page, render_merchandising_page
from nextclick.http.dashboard.view import DashboardView
from nextclick.http.peers import PeerClient, RemoteOwnerError
from nextclick.http.routing import (
    HTML,
    JSON,
    HttpError,
    Request,
    Response,
    Route,
    collect_routes,
    declare_route,
)
from nextclick.http.security import get_token
from nextclick.serving.rule_changes import RuleChange
from nextclick.settings import HttpSettings, convert_validated
from nextclick_online_model.settings import Kind

MAX_SEARCH_LENGTH = 1_000
_RowLimit = Annotated[int, Meta(ge=1, le=1_000)]

# Both raise `RemoteOwnerError` if another process has the data. `ViewGetter` takes a mined attribute, or "".
type BackendGetter = Callable[[], Backend]
type ViewGetter = Callable[[str], DashboardView]


class _CountsQuery(Struct):
    attribute: str
    list: TableType = "patterns"


class _ItemCountsQuery(Struct):
    placement: str | None = None
    selection: ItemSelection = "most"
    limit: _RowLimit = 20


class _RulesQuery(Struct):
    limit: Annotated[int, Meta(ge=1)] = 20


class _SearchQuery(Struct):
    text: Annotated[str, Meta(min_length=1, max_length=MAX_SEARCH_LENGTH)]
    limit: _RowLimit = 8


class _ExplorerQuery(SessionQuery):
    step: Annotated[int, Meta(ge=0)] | None = None
    kind: Kind | None = None


def build_dashboard_routes(
    settings: HttpSettings, get_backend: BackendGetter, get_view: ViewGetter
) -> list[Route]:
    peers = PeerClient(settings)

    def add_forwarding(route: Route) -> Route:
        async def handle_request(request: Request) -> Any:
            try:
                return await route.handler(request)
            except RemoteOwnerError as error:
                return await peers.forward_request(request, error.url, error.role)

        return dataclasses.replace(route, handler=handle_request, is_documented=False)

    return list(map(add_forwarding, collect_routes(_DashboardRoutes(settings, get_backend, get_view))))


class _DashboardRoutes:
    def __init__(self, settings: HttpSettings, get_backend: BackendGetter, get_view: ViewGetter) -> None:
        self._get_backend, self._get_view = get_backend, get_view
        self._needs_token = bool(get_token(settings))

    @declare_route("GET", "/")
    @declare_route("GET", "/dashboard")
    async def get_page(self, request: Request) -> Response:
        return Response(render_dashboard_page({}, _allows_images(request)), 200, HTML)

    @declare_route("GET", "/merchandising")
    async def get_merchandising_page(self, request: Request) -> Response:
        return Response(render_merchandising_page(_allows_images(request)), 200, HTML)

    @declare_route("GET", "/dashboard/overview")
    async def get_overview(self, request: Request) -> Response:
        return await _encode_in_thread(
            lambda: build_overview(self._get_view("")) | {"needs_token": self._needs_token}
        )

    @declare_route("GET", "/dashboard/patterns")
    async def get_pattern_counts(self, request: Request) -> Response:
        query = _parse_query(request, _CountsQuery)

        def build_table() -> dict[str, Any]:
            view = self._get_view(query.attribute)
            if query.attribute not in list_mined_attributes(view):
                raise HttpError(404, f"No patterns are kept for {query.attribute!r}")
            return build_count_table(view, query.attribute, query.list)

        return await _encode_in_thread(build_table)

    @declare_route("GET", "/dashboard/item-counts")
    async def get_item_counts(self, request: Request) -> Response:
        query = _parse_query(request, _ItemCountsQuery)
        return await _encode_in_thread(
            lambda: build_item_table(self._get_view(""), query.placement, query.selection, query.limit)
        )

    @declare_route("GET", "/dashboard/items")
    async def get_matching_items(self, request: Request) -> Response:
        query, worker = _parse_query(request, _SearchQuery), self._get_backend().worker
        return await _encode_in_thread(lambda: search_items(worker, query.text, query.limit))

    @declare_route("POST", "/dashboard/explore")
    async def explore_session(self, request: Request) -> Response:
        query, worker = request.decode_body(_ExplorerQuery), self._get_backend().worker
        return await _encode_in_thread(
            lambda: explore_sessions(worker, [query.clicks[: query.step]], [query.kind], query, query.clicks)
        )

    @declare_route("GET", "/dashboard/rules")
    async def get_rules(self, request: Request) -> Response:
        query, worker = _parse_query(request, _RulesQuery), self._get_backend().worker
        return await _encode_in_thread(lambda: build_rule_overview(worker, query.limit))

    @declare_route("POST", "/dashboard/preview")
    async def preview_rule_change(self, request: Request) -> Response:
        query, worker = request.decode_body(PreviewQuery), self._get_backend().worker
        return await _encode_in_thread(lambda: compute_preview(worker, query))

    @declare_route("POST", "/dashboard/rule-changes")
    async def post_rule_change(self, request: Request) -> RuleChange:
        # A second defence against cross-site requests: this type needs a CORS preflight, which never succeeds.
        if request.headers.get(b"content-type", b"").partition(b";")[0] != JSON.encode():
            raise HttpError(415, f"Send the change with 'Content-Type: {JSON}'.")
        change, backend = request.decode_body(RuleChange), self._get_backend()
        with backend.worker.lock:
            change = backend.worker.engine.prepare_rule_change(change)
        await backend.post_rule_change(change)
        return change


def _allows_images(request: Request) -> bool:
    return b"nextclick_images=on" in request.headers.get(b"cookie", b"").split(b"; ")


def _parse_query[T](request: Request, query_type: type[T]) -> T:
    return convert_validated(dict(parse_qsl(request.query)), query_type, "query")


async def _encode_in_thread(build_content: Callable[[], Any]) -> Response:
    return await asyncio.to_thread(lambda: Response(msgspec.json.encode(build_content())))
