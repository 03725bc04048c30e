"""The response to a data access request."""

from typing import Any

from msgspec import Struct


class VisitorData(Struct):
    """All that is stored about a visitor and their linked ids. Every list is empty for an unknown id."""

    # From `Sessionizer.get_visitor_data`.
    visitors: list[dict[str, Any]] = []
    sessions: list[dict[str, Any]] = []
    orders: list[dict[str, Any]] = []
    # From `Learner.get_visitor_data`: the experiment's record of each id, and the ids of the drift alerts that
    # list one of the sessions as an example.
    experiments: list[dict[str, Any]] = []
    alerts: list[str] = []
