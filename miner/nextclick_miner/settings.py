"""Settings of mining and drift detection. Imports no numerical library."""

from typing import Annotated

from msgspec import Meta, Struct


class PatternSettings(Struct, frozen=True, forbid_unknown_fields=True):
    # Per attribute. When it is exceeded, the support threshold is raised.
    max_patterns: Annotated[int, Meta(ge=100)] = 150_000
    # Budget for the graphlet counts of all attributes. The excess is paged to disk.
    memory_mb: Annotated[int, Meta(ge=1)] = 1024
    # A session with more graphlets is skipped for that attribute. Only crawlers approach this limit.
    max_session_graphlets: Annotated[int, Meta(ge=100)] = 2_000


class DriftSettings(Struct, frozen=True, forbid_unknown_fields=True):
    # False alert budget: at most one in this many sessions of stationary traffic.
    quiet_sessions: Annotated[int, Meta(ge=1_000)] = 90_000
    # The minimum ratio, up or down, that raises an alert.
    min_pattern_change: Annotated[float, Meta(ge=1)] = 1.3
    min_signal_change: Annotated[float, Meta(ge=1)] = 1.2
    # State limits: `max_sessions` is shared by all attributes, and `max_patterns` is per attribute.
    max_sessions: Annotated[int, Meta(ge=2_000)] = 200_000
    max_patterns: Annotated[int, Meta(ge=100)] = 30_000
    max_alerts: Annotated[int, Meta(ge=10)] = 1_000
