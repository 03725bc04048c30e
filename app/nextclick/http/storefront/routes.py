"""The public routes. They trust nothing in a request but its signed tokens."""

import math
import time
from contextlib import suppress
from functools import partial
from importlib.resources import files

from msgspec.structs import replace

from nextclick.http.backend import Backend
from nextclick.http.recommending import RequestPath
from nextclick.http.routing import HttpError, Request, Response, declare_route
from nextclick.http.storefront.messages import (
    PageEvents,
    PageEventsResponse,
    PageItem,
    PageList,
    PageQuery,
    VerifiedVisitor,
    VisitorToken,
)
from nextclick.http.storefront.rate_limit import ClientResolver, RateLimiter
from nextclick.http.storefront.tokens import (
    ANONYMOUS_PREFIX,
    SECRET_VARIABLE,
    InvalidTokenError,
    create_anonymous_id,
    get_shop_secret,
    sign_id,
    verify_token,
)
from nextclick.serving.request import RecommendationRequest
from nextclick.settings.campaigns import validate_placement_names
from nextclick_streams.events import Click
from nextclick_streams.mapping.placeholders import USER_PLACEHOLDERS

MAX_BODY_BYTES = 32 << 10
_SCRIPT_HEADERS = (
    b"cache-control: public, max-age=3600, stale-if-error=86400\r\n"
    b"cross-origin-resource-policy: cross-origin\r\naccess-control-allow-origin: *\r\n"
)
_CORS_HEADERS = b"cache-control: no-store\r\nvary: origin\r\naccess-control-allow-origin: %b\r\n"
_PREFLIGHT_HEADERS = {"access-control-allow-headers": "content-type", "access-control-max-age": "7200"}
_declare_public_route = partial(
    declare_route, access="public", max_body_bytes=MAX_BODY_BYTES, error_statuses=(403, 422, 429, 503)
)


class StorefrontRoutes:
    def __init__(self, backend: Backend, request_path: RequestPath) -> None:
        self._backend, self._request_path = backend, request_path
        settings, configured = backend.settings.storefront, backend.settings.placements
        validate_placement_names(settings.placements or (), configured, "storefront.placements")
        self._placements = frozenset(configured if settings.placements is None else settings.placements)
        self._cors_headers = {origin: _CORS_HEADERS % origin for origin in map(str.encode, settings.origins)}
        self._shop_secret = get_shop_secret()
        self._client_resolver = ClientResolver(settings.trusted_proxies)
        self._rate_limiter = RateLimiter(settings.requests_per_minute)
        self._script = (files("nextclick.http.storefront") / "nextclick.js").read_bytes()

    @declare_route("GET", "/storefront/nextclick.js", access="public", error_statuses=())
    async def get_script(self, request: Request) -> Response:
        """The script for a shop's pages"""
        self._require_enabled()
        request.response_headers = _SCRIPT_HEADERS
        return Response(self._script, 200, "text/javascript; charset=utf-8")

    @_declare_public_route("OPTIONS", "/storefront/visitors", is_documented=False)
    @_declare_public_route("OPTIONS", "/storefront/events", is_documented=False)
    @_declare_public_route("OPTIONS", "/storefront/recommendations", is_documented=False)
    async def answer_preflight(self, request: Request) -> Response:
        self._admit_request(request)
        return Response(headers=_PREFLIGHT_HEADERS)

    @_declare_public_route("POST", "/storefront/visitors", body=VisitorToken, example={})
    async def issue_visitor_token(self, request: Request) -> VisitorToken:
        """Issue or renew an anonymous visitor's token

        A valid token keeps its id. Any other gets a new id.
        """
        self._admit_request(request)
        token, key = request.decode_body(VisitorToken).visitor, self._backend.get_signing_key()
        with suppress(InvalidTokenError):
            return VisitorToken(sign_id(key, verify_token(key, token or "", "visitor")))
        return VisitorToken(sign_id(key, create_anonymous_id()))

    @_declare_public_route(
        "POST",
        "/storefront/events",
        body=PageEvents,
        example={"visitor": "TOKEN", "events": [{"type": "view", "item_id": "example-tent"}]},
    )
    async def post_page_events(self, request: Request) -> PageEventsResponse:
        """Record a page's views, cart changes and impressions

        The server sets the time. Purchases and refunds go to POST /clicks.
        """
        self._admit_request(request)
        body, now_ms = request.decode_body(PageEvents), time.time_ns() // 1_000_000
        self._consume_tokens(request, max(len(body.events) - 1, 0))
        visitor_id, user_id = self._verify_tokens(body.visitor, body.user)
        clicks = [
            Click(
                "" if event.type == "impression" else event.item_id or "",
                now_ms,
                visitor_id,
                type=event.type,
                user_id=user_id,
                recommendation_id=event.recommendation_id,
            )
            for event in body.events
            # A click on an unknown id would add an item, which could then be recommended to everyone.
            if event.type == "impression" or self._is_known_item(event.item_id or "")
        ]
        await self._backend.post_clicks(clicks)
        return PageEventsResponse(len(clicks), len(body.events) - len(clicks))

    @_declare_public_route(
        "POST", "/storefront/recommendations", body=PageQuery, example={"placement": "home"}
    )
    async def get_page_list(self, request: Request) -> PageList:
        """A placement's list, with only the placement's fields"""
        self._admit_request(request)
        body = request.decode_body(PageQuery)
        if body.placement not in self._placements:
            raise HttpError(
                403,
                f"placement: {body.placement[:60]!r} is not in [placements.NAME] and storefront.placements",
            )
        request.placement = body.placement
        visitor_id, user_id = self._verify_tokens(body.visitor, body.user)
        context = await self._backend.get_context(visitor_id) if visitor_id else None
        if user_id and not (context and context.items):
            # Until its first event, a new device is not linked to the user's history.
            context = await self._backend.get_context(user_id)
            context = replace(context, device_id=visitor_id or context.device_id)
        query = RecommendationRequest(
            list(body.items), visitor_id or user_id, placement=body.placement, offset=body.offset
        )
        response = await self._request_path.submit_request(request, query, context)
        return PageList(response.id, [PageItem(item.item_id, item.fields or {}) for item in response.items])

    @declare_route("POST", "/storefront/verify", body=VisitorToken, example={"visitor": "TOKEN"})
    async def verify_visitor_token(self, request: Request) -> VerifiedVisitor:
        """Get the visitor_id of a browser's token

        For the shop's backend, which sends an order under this visitor_id. An invalid token gets status 422.
        """
        token = request.decode_body(VisitorToken).visitor
        return VerifiedVisitor(verify_token(self._backend.get_signing_key(), token or "", "visitor"))

    def _require_enabled(self) -> None:
        if not self._cors_headers:
            raise HttpError(404, "The storefront is off; set storefront.origins to enable it.")

    def _admit_request(self, request: Request) -> None:
        self._require_enabled()
        origin = request.headers.get(b"origin", b"")
        if origin not in self._cors_headers:
            name = origin[:100].decode("latin-1")
            raise HttpError(403, f"The Origin header is {name!r}, which is not in storefront.origins.")
        request.response_headers = self._cors_headers[origin]
        self._consume_tokens(request, 1)

    def _consume_tokens(self, request: Request, token_count: int) -> None:
        forwarded_for = request.headers.get(b"x-forwarded-for", b"")
        client_key = self._client_resolver.get_client_key(request.peer_address, forwarded_for)
        if wait_seconds := self._rate_limiter.consume_tokens(client_key, token_count, time.monotonic()):
            headers = {"retry-after": str(math.ceil(wait_seconds))}
            raise HttpError(429, "This client is over storefront.requests_per_minute.", headers)

    def _verify_tokens(
        self, visitor_token: str | None, user_token: str | None
    ) -> tuple[str | None, str | None]:
        """Return the anonymous id and the logged-in id. Each is None if its token is."""
        visitor_id = user_id = None
        try:
            if visitor_token is not None:
                visitor_id = verify_token(self._backend.get_signing_key(), visitor_token, "visitor")
            if user_token:
                if self._shop_secret is None:
                    raise InvalidTokenError(f"user: logged-in ids need {SECRET_VARIABLE} on the server")
                user_id = verify_token(self._shop_secret, user_token, "user")
                if user_id.startswith(ANONYMOUS_PREFIX):
                    raise InvalidTokenError(
                        f"user: the prefix {ANONYMOUS_PREFIX!r} is reserved for anonymous ids"
                    )
        except InvalidTokenError as error:
            raise HttpError(403, str(error)) from None
        return visitor_id, None if user_id in USER_PLACEHOLDERS else user_id

    def _is_known_item(self, item_id: str) -> bool:
        worker = self._backend.worker
        with worker.lock:
            return worker.catalog.get_entry(item_id) is not None or item_id in worker.version.item_indices
