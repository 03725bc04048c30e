"""The routes of a worker's port and of a learner's port, in every runtime."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from nextclick.http.api import ApiRoutes
from nextclick.http.application import Application
from nextclick.http.backend import Backend
from nextclick.http.dashboard.routes import ViewGetter, build_dashboard_routes
from nextclick.http.metrics import RequestMetrics
from nextclick.http.openapi import DocsRoutes
from nextclick.http.peers import RemoteOwnerError
from nextclick.http.recommending import RequestPath
from nextclick.http.routing import Route, collect_routes
from nextclick.http.status import RoleStatusGetter, StatusRoutes
from nextclick.http.storefront.routes import StorefrontRoutes
from nextclick.settings import Settings


def build_worker_app(
    backend: Backend, extra_routes: Iterable[Route] = (), is_kafka_reachable: Callable[[], bool] | None = None
) -> Application:
    def forward_to_learner(attribute: str) -> NoReturn:
        raise RemoteOwnerError(backend.get_learner_url(attribute), "learner")

    settings, metrics = backend.settings.http, RequestMetrics()
    request_path = RequestPath(backend, metrics)
    routes = collect_routes(
        ApiRoutes(backend, request_path, metrics),
        StatusRoutes(backend.get_statuses, metrics, is_kafka_reachable),
    )
    storefront_routes = collect_routes(StorefrontRoutes(backend, request_path))
    documented_routes = routes + storefront_routes if backend.settings.storefront.origins else routes
    routes = routes + storefront_routes + collect_routes(DocsRoutes(settings, documented_routes))
    routes += build_dashboard_routes(settings, lambda: backend, forward_to_learner)
    return Application(settings, [*routes, *extra_routes], metrics)


def build_learner_app(
    settings: Settings,
    get_statuses: RoleStatusGetter,
    get_view: ViewGetter,
    is_kafka_reachable: Callable[[], bool] | None = None,
    get_worker_url: Callable[[], str | None] | None = None,
    extra_routes: Iterable[Route] = (),
) -> Application:
    """`get_view` runs in a thread. The explorer's and the merchandiser's requests go to `get_worker_url()`."""

    def forward_to_worker() -> NoReturn:
        raise RemoteOwnerError(get_worker_url() if get_worker_url else None, "worker")

    metrics = RequestMetrics()
    routes = collect_routes(StatusRoutes(get_statuses, metrics, is_kafka_reachable))
    routes += build_dashboard_routes(settings.http, forward_to_worker, get_view)
    return Application(settings.http, [*routes, *extra_routes], metrics)
