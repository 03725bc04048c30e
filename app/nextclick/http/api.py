"""The routes in docs/reference/http.md, independent of the runtime."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from nextclick.http.backend import Backend
from nextclick.http.bodies import map_events
from nextclick.http.messages import CatalogItem, CatalogResponse, ClicksResponse, VisitorDeletionResponse
from nextclick.http.metrics import RequestMetrics
from nextclick.http.recommending import RequestPath, is_fallback
from nextclick.http.routing import HttpError, Request, declare_route
from nextclick.roles.visitor_data import VisitorData
from nextclick.serving.query import QUERY_PARAMETERS, parse_query
from nextclick.serving.request import RecommendationRequest, RecommendationResponse
from nextclick.settings.rules import Rules
from nextclick_streams.errors import UserError
from nextclick_streams.events import CLICK_TYPES, CatalogEntry, Click
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.mapping.values import Rejected

MAX_EVENTS, MAX_BODY_BYTES = 10_000, 16 << 20
MAX_FEED_ENTRIES, MAX_FEED_BYTES = 2_000_000, 512 << 20
MAX_QUERY_BYTES = 4 << 20
MAX_REJECT_REASONS = 20
# Limit on click count times `k`, which bounds the response size.
MAX_RESPONSE_ITEMS = 500_000

_ITEM_ID, _VISITOR_ID = "example-tent", "example-visitor"
_ITEM = {"item_id": _ITEM_ID, "attributes": {"title": "Two-person tent", "category": "tents", "price": 129}}
_ENTRIES = CatalogEntry | list[CatalogEntry]
_WRITE_WARNING = "This changes the data of this server. Send it?"
_declare_write_route = partial(declare_route, max_body_bytes=MAX_BODY_BYTES, warning=_WRITE_WARNING)


class ApiRoutes:
    def __init__(self, backend: Backend, request_path: RequestPath, metrics: RequestMetrics) -> None:
        self._backend, self._request_path, self._metrics = backend, request_path, metrics
        settings = backend.settings
        self._mapper = EventMapper(settings.input)
        placement = settings.placements.get(settings.placement or "")
        self._max_clicks = min(MAX_EVENTS, MAX_RESPONSE_ITEMS // ((placement and placement.k) or settings.k))
        # Requests queue on these locks, so that a burst does not exhaust the thread pool that clicks need.
        self._catalog_lock, self._visitor_lock = asyncio.Lock(), asyncio.Lock()

    @_declare_write_route("POST", "/catalog", body=_ENTRIES, example=[_ITEM])
    async def post_catalog(self, request: Request, is_partial: bool = False) -> CatalogResponse:
        """Add, replace or delete items

        An entry replaces the item's attributes. It applies from the next response.
        """
        mapper = partial(self._mapper.map_entries, partial=is_partial)
        entries, _ = await self._map_events(request, mapper, MAX_EVENTS, "entries")
        async with self._catalog_lock:
            await asyncio.to_thread(self._backend.worker.catalog.validate_entries, entries)
            await self._backend.post_entries(entries)
        return CatalogResponse(len(entries))

    @_declare_write_route(
        "PATCH", "/catalog", body=_ENTRIES, example=[{"item_id": _ITEM_ID, "attributes": {"price": 99}}]
    )
    async def patch_catalog(self, request: Request) -> CatalogResponse:
        """Change some attributes of items

        The attributes that an entry does not name stay as they are.
        """
        return await self.post_catalog(request, is_partial=True)

    @declare_route(
        "PUT",
        "/catalog",
        body=_ENTRIES,
        example=[_ITEM],
        query={"force": (bool, "Accept the feed however many items it removes.")},
        max_body_bytes=MAX_FEED_BYTES,
        size_hint="give the feed as a file, with --items",
        warning="This takes every other item of this server out of sale. Send it?",
    )
    async def put_catalog(self, request: Request) -> CatalogResponse:
        """Replace the whole catalogue

        Every item that the body lacks is no longer sold. A feed that drops most of what is on sale is rejected, as
        the example is on a server that knows other items.
        """
        if request.query not in ("", "force=true", "force=false"):
            raise UserError("query: the only parameter is force=true")
        feed, _ = await self._map_events(request, self._mapper.map_entries, MAX_FEED_ENTRIES, "entries")
        request.body, worker = b"", self._backend.worker

        def compute_feed_changes() -> tuple[list[CatalogEntry], int]:
            with worker.lock:
                worker.engine.warm_up_caches(worker.version)
            return worker.engine.compute_feed_changes(feed, request.query == "force=true")

        async with self._catalog_lock:
            changes, removed_count = await asyncio.to_thread(compute_feed_changes)
            await self._backend.post_entries(changes)
        return CatalogResponse(len(feed), removed_count)

    @declare_route(
        "GET", "/catalog/{item_id}", parameter_examples={"item_id": _ITEM_ID}, error_statuses=(404,)
    )
    async def get_item(self, request: Request) -> CatalogItem:
        """Read an item back

        The example reads the item that the example of POST /catalog adds.
        """
        with self._backend.worker.lock:
            entry = self._backend.worker.catalog.get_entry(request.path_parameter)
        if entry is None:
            raise HttpError(404, f"The catalogue has no item {request.path_parameter[:200]!r}.")
        return CatalogItem(
            entry.item_id, entry.attributes, entry.available is not False, entry.aliases or None
        )

    @_declare_write_route(
        "POST",
        "/clicks",
        body=Click | list[Click],
        example=lambda: [Click(_ITEM_ID, time.time_ns() // 1_000_000, _VISITOR_ID)],
    )
    async def post_clicks(self, request: Request) -> ClicksResponse:
        """Record events, and recommend for each click

        All are stored when this returns, or none is. Give each an event_id to make a retry safe.
        """
        request.placement = self._backend.settings.placement or ""
        rejects: list[Rejected] = []
        mapper = partial(self._mapper.map_clicks, now_ms=time.time_ns() // 1_000_000, rejects=rejects)
        clicks, filtered_count = await self._map_events(request, mapper, self._max_clicks, "clicks")
        recommendations = await self._backend.post_clicks(clicks)
        for recommendation in recommendations:
            # A response without an id was made without the visitor's session.
            if not recommendation.id or is_fallback(recommendation.items):
                self._metrics.fallbacks[request.route_name, request.placement] += 1
        accepted = len(recommendations) + sum(click.type not in CLICK_TYPES for click in clicks)
        for reject in rejects:
            self._metrics.rejected_events[request.route_name, reject.cause] += 1
        skipped, reasons = filtered_count + len(clicks) - accepted, [*map(str, rejects[:MAX_REJECT_REASONS])]
        return ClicksResponse(accepted, skipped, recommendations, len(rejects), reasons)

    @declare_route(
        "GET",
        "/recommendations",
        query=QUERY_PARAMETERS,
        parameter_examples={"visitor_id": _VISITOR_ID, "k": 5},
    )
    def get_recommendations(self, request: Request) -> Awaitable[RecommendationResponse]:
        """Recommend for a visitor or a list of items

        Records no click. An unknown parameter is an error, so a mistyped filter is never ignored.
        """
        return self._request_path.submit_request(request, parse_query(request.query))

    @declare_route(
        "POST",
        "/recommendations",
        body=RecommendationRequest,
        example={"items": [_ITEM_ID], "k": 5, "kind": "next"},
        max_body_bytes=MAX_QUERY_BYTES,
        size_hint="send fewer ids",
    )
    def post_recommendations(self, request: Request) -> Awaitable[RecommendationResponse]:
        """The same, with the request as JSON"""
        return self._request_path.submit_request(request, request.decode_body(RecommendationRequest))

    @declare_route(
        "GET", "/similar", query=QUERY_PARAMETERS, parameter_examples={"item_id": [_ITEM_ID], "k": 5}
    )
    def get_similar(self, request: Request) -> Awaitable[RecommendationResponse]:
        """The items that visitors view after this one"""
        query = parse_query(request.query)
        if len(query.items) != 1:
            raise UserError("query: give one item_id")
        query.rules = msgspec.structs.replace(query.rules or Rules(), exclude="seen")
        return self._request_path.submit_request(request, query)

    @declare_route("GET", "/visitors/{visitor_id}", parameter_examples={"visitor_id": _VISITOR_ID})
    async def get_visitor(self, request: Request) -> VisitorData:
        """All that is stored about a visitor

        Covers the ids that are linked to this one. The lists are empty for an unknown id.
        """
        async with self._visitor_lock:
            return await self._backend.get_visitor_data(_get_path_visitor_id(request))

    @_declare_write_route("DELETE", "/visitors/{visitor_id}", parameter_examples={"visitor_id": _VISITOR_ID})
    async def delete_visitor(self, request: Request) -> VisitorDeletionResponse:
        """Delete a visitor's data

        Erases the visitor's id and history.
        """
        async with self._visitor_lock:
            return VisitorDeletionResponse(await self._backend.delete_visitor(_get_path_visitor_id(request)))

    async def _map_events[T](
        self, request: Request, mapper: Callable[[bytes], list[T]], max_count: int, noun: str
    ) -> tuple[list[T], int]:
        try:
            return await map_events(request.body, mapper, max_count, noun)
        except UserError as error:
            cause = error.cause if isinstance(error, Rejected) else "not JSON"
            self._metrics.rejected_events[request.route_name, cause] += 1
            raise


def _get_path_visitor_id(request: Request) -> str:
    if not request.path_parameter:
        raise UserError("The visitor_id is empty; check the variable that it came from.")
    return request.path_parameter
