"""The request path that the API and the storefront share."""

from collections.abc import Awaitable

from nextclick.http.backend import Backend
from nextclick.http.batching import Batcher
from nextclick.http.metrics import RequestMetrics
from nextclick.http.routing import Request
from nextclick.roles.worker import EMPTY_CONTEXT, get_visitor_id
from nextclick.serving.request import RecommendationRequest, RecommendationResponse
from nextclick_streams.events import Context, RecommendedItem


class RequestPath:
    """Fetches a visitor's context, batches concurrent requests, and counts fallbacks."""

    def __init__(self, backend: Backend, metrics: RequestMetrics) -> None:
        self._backend, self._metrics = backend, metrics
        self._placements = backend.settings.placements
        self._batcher = Batcher(self._recommend_batch)

    def submit_request(
        self, request: Request, query: RecommendationRequest, context: Context | None = None
    ) -> Awaitable[RecommendationResponse]:
        """Not a coroutine function, so that a request without a visitor needs no task."""
        if query.placement in self._placements:
            request.placement = query.placement
        if context is None and query.visitor_id is not None and (visitor_id := get_visitor_id(query)):
            return self._submit_with_context(request, query, visitor_id)
        return self._batcher.submit_request((request, query, context or EMPTY_CONTEXT))

    async def _submit_with_context(
        self, request: Request, query: RecommendationRequest, visitor_id: str
    ) -> RecommendationResponse:
        return await self.submit_request(request, query, await self._backend.get_context(visitor_id))

    def _recommend_batch(
        self, batch: list[tuple[Request, RecommendationRequest, Context]]
    ) -> list[RecommendationResponse]:
        responses = self._backend.worker.recommend_batch([(query, context) for _, query, context in batch])
        for (request, _, _), response in zip(batch, responses, strict=True):
            if is_fallback(response.items):
                self._metrics.fallbacks[request.route_name, request.placement] += 1
        return responses


def is_fallback(items: list[RecommendedItem]) -> bool:
    return not items or items[0].reason.startswith("fallback")
