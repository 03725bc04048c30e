"""Per-role status for health checks and metrics."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

HANG_TIMEOUT_SECONDS = 300  # maximum time between polls
LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


@dataclass
class RoleStatus:
    """Status of one role. Other threads read it, so its dicts are replaced instead of mutated."""

    ready: bool = False
    # Whether the role works or stands by under the group's current assignment. False during a rebalance.
    has_assignment: bool = False
    # Why the role cannot recover without a restart, such as a dead thread. Fails the health check.
    failure: str | None = None
    # Time of the last poll in epoch seconds. None during a long-running step.
    last_poll_time: float | None = None
    lag: int = 0
    clicks: int = 0
    commits: int = 0
    rejects: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    # Cumulative histogram: click counts by upper bound of read-to-commit latency in seconds.
    latency: dict[float, int] = field(default_factory=lambda: dict.fromkeys(LATENCY_BOUNDS, 0))
    latency_sum: float = 0.0
    model: str | None = None
    model_created_ms: int | None = None

    def record_commit(self, click_count: int, rejects: Iterable[str], seconds: float) -> None:
        self.commits += 1
        self.clicks += click_count
        self.latency_sum += click_count * seconds
        self.latency = {
            bound: count + click_count * (seconds <= bound) for bound, count in self.latency.items()
        }
        self.rejects = dict(Counter(self.rejects) + Counter(rejects))

    def increment_counters(self, events: Mapping[str, int]) -> None:
        """Add `events` to `counters`, ignoring negative increments."""
        self.counters = self.counters | {
            kind: self.counters.get(kind, 0) + max(increment, 0) for kind, increment in events.items()
        }
