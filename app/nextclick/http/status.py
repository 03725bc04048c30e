"""Health, readiness and Prometheus metrics."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nextclick.http.batching import ThreadBatcher
from nextclick.http.metrics import RequestMetrics
from nextclick.http.routing import Request, Response, declare_route
from nextclick_streams.status import HANG_TIMEOUT_SECONDS, RoleStatus

RoleStatusGetter = Callable[[], Mapping[str, RoleStatus]]


class RoleCollector(Collector):
    def __init__(self, get_role_statuses: RoleStatusGetter) -> None:
        self._get_role_statuses = get_role_statuses

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("nextclick_ready", "1 while the role works or stands by", labels=["role"])
        lag = GaugeMetricFamily("nextclick_lag_messages", "Input messages not yet processed", labels=["role"])
        age = GaugeMetricFamily("nextclick_model_age_seconds", "Since the version was made", labels=["role"])
        model = GaugeMetricFamily("nextclick_model_info", "The model in use", labels=["role", "model"])
        version = GaugeMetricFamily("nextclick_model_version", "The number of its version", labels=["role"])
        sizes = GaugeMetricFamily("nextclick_store_size", "Entries in each store", labels=["role", "store"])
        commits = CounterMetricFamily("nextclick_commits", "Committed batches", labels=["role"])
        rejects = CounterMetricFamily("nextclick_rejects", "Rejected messages", labels=["role", "cause"])
        events = CounterMetricFamily(
            "nextclick_events", "Things that happened, by kind", labels=["role", "kind"]
        )
        latency = HistogramMetricFamily(
            "nextclick_answer_seconds", "From reading a click to committing its answer"
        )
        for role, status in self._get_role_statuses().items():
            ready.add_metric([role], status.ready)
            lag.add_metric([role], status.lag)
            commits.add_metric([role], status.commits)
            if status.model and status.model_created_ms:
                # The version number is a value: as a label, it would create a time series per version.
                name, _, version_number = status.model.rpartition("@")
                model.add_metric([role, name], 1)
                version.add_metric([role], int(version_number))
                age.add_metric([role], time.time() - status.model_created_ms / 1000)
            for family, table in (
                (sizes, status.sizes),
                (rejects, status.rejects),
                (events, status.counters),
            ):
                for name, value in table.items():
                    family.add_metric([role, name], value)
            if role == "worker":
                buckets = [(str(bound), count) for bound, count in status.latency.items()]
                latency.add_metric([], [*buckets, ("+Inf", status.clicks)], status.latency_sum)
        yield from (ready, lag, age, model, version, sizes, commits, rejects, events, latency)


class StatusRoutes:
    def __init__(
        self,
        get_role_statuses: RoleStatusGetter,
        request_metrics: RequestMetrics,
        is_kafka_reachable: Callable[[], bool] | None = None,
    ) -> None:
        self._get_role_statuses, self._is_kafka_reachable = get_role_statuses, is_kafka_reachable
        self._registry = CollectorRegistry()
        self._registry.register(RoleCollector(get_role_statuses))
        self._registry.register(request_metrics)
        ProcessCollector(registry=self._registry)
        # Each probe has its own thread, and concurrent requests share one check.
        self._health = ThreadBatcher[Request, Response](lambda batch: [self._check_health()] * len(batch))
        self._readiness = ThreadBatcher[Request, Response](
            lambda batch: [self._check_readiness()] * len(batch)
        )

    @declare_route("GET", "/health", access="probe", error_statuses=())
    async def get_health(self, request: Request) -> Response:
        """Liveness: 503 if a role has failed or hangs"""
        return await self._health.submit_request(request)

    @declare_route("GET", "/ready", access="probe", error_statuses=())
    async def get_readiness(self, request: Request) -> Response:
        """Readiness of each role: 503 if one is not ready"""
        return await self._readiness.submit_request(request)

    @declare_route("GET", "/metrics", error_statuses=())
    async def get_metrics(self, request: Request) -> Response:
        """Metrics in Prometheus's text format"""
        return Response(await asyncio.to_thread(generate_latest, self._registry), 200, CONTENT_TYPE_LATEST)

    def _check_health(self) -> Response:
        status = "ok"
        for role in self._get_role_statuses().values():
            if role.failure:
                status = "failed"
            elif role.last_poll_time and time.time() - role.last_poll_time > HANG_TIMEOUT_SECONDS:
                status = "hung"
        return Response(msgspec.json.encode({"status": status}), 200 if status == "ok" else 503)

    def _check_readiness(self) -> Response:
        checks = {role: status.ready for role, status in self._get_role_statuses().items()}
        if self._is_kafka_reachable:
            checks["kafka"] = self._is_kafka_reachable()
        return Response(msgspec.json.encode(checks), 200 if all(checks.values()) else 503)
