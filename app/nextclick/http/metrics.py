"""Request metrics. Recording updates plain lists on the event loop, since prometheus_client's metrics take locks."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, float("inf"))
_ROUTE_LABELS = ["route", "placement"]


class RequestMetrics(Collector):
    def __init__(self) -> None:
        # (route, placement, status) -> the request count of each latency bucket, then the latency sum.
        self._latencies: defaultdict[tuple[str, str, int], list[float]] = defaultdict(
            lambda: [0] * (len(LATENCY_BOUNDS) + 1)
        )
        # Keyed by (route, placement), by (route, cause) and by cause.
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self.rejected_events: Counter[tuple[str, str]] = Counter()
        self.dropped_connections: Counter[str] = Counter()

    def record_request(self, route_name: str, placement: str, status: int, seconds: float) -> None:
        row = self._latencies[route_name, placement, status]
        row[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        row[-1] += seconds

    def collect(self) -> Iterator[Metric]:
        """Runs in another thread, so it iterates over copies."""
        requests: Counter[tuple[str, ...]] = Counter()
        errors: Counter[tuple[str, ...]] = Counter()
        rows_by_route: defaultdict[tuple[str, str], list[list[float]]] = defaultdict(list)
        for (route_name, placement, status), row in dict(self._latencies).items():
            rows_by_route[route_name, placement].append(row := row.copy())
            requests[route_name, placement, str(status)] = request_count = int(sum(row[:-1]))
            errors[route_name, placement] += request_count if status >= 400 else 0
        dropped_connections = {(cause,): count for cause, count in dict(self.dropped_connections).items()}
        for name, description, labels, counts in (
            ("requests", "Responses sent", [*_ROUTE_LABELS, "status"], requests),
            ("errors", "Responses with a status of 400 or above", _ROUTE_LABELS, errors),
            ("fallbacks", "Lists that are empty or start with a fallback", _ROUTE_LABELS, self.fallbacks),
            ("rejected_events", "Invalid clicks and entries", ["route", "cause"], self.rejected_events),
            ("dropped_connections", "Connections that the server closed", ["cause"], dropped_connections),
        ):
            family = CounterMetricFamily(f"nextclick_http_{name}", description, labels=labels)
            for label_values, count in list(counts.items()):
                family.add_metric(label_values, count)
            yield family
        latency = HistogramMetricFamily(
            "nextclick_http_request_seconds", "From a request's headers to its response", labels=_ROUTE_LABELS
        )
        bounds = [*map(str, LATENCY_BOUNDS[:-1]), "+Inf"]
        for route_labels, rows in rows_by_route.items():
            *bucket_counts, total_seconds = map(sum, zip(*rows, strict=True))
            buckets = list(zip(bounds, accumulate(bucket_counts), strict=True))
            latency.add_metric(route_labels, buckets, total_seconds)
        yield latency
