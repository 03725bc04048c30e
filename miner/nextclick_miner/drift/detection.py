"""A detected change, which becomes an alert or is attached to an existing one."""

from typing import NamedTuple

from nextclick_miner.drift.alerts import Direction
from nextclick_miner.drift.likelihood import DOWN, UP, compute_log_likelihood_ratio
from nextclick_miner.graphlets.shapes import Edges


class Detection(NamedTuple):
    # Session indices of the baseline's start, the change point and the detection.
    since: int
    start: int
    at: int
    direction: Direction
    before: float  # fractions of sessions
    after: float
    nats: float
    threshold: float
    # Whether `before` is the fraction in the same hours of earlier weeks.
    seasonal: bool = False
    kind: str = ""
    attribute: str = ""
    edges: Edges = []  # noqa: RUF012 - a value is a loop on itself

    @property
    def values(self) -> set[str]:
        return {value for edge in self.edges for value in edge}

    @property
    def affected_span(self) -> tuple[int, int]:
        """The session range with the higher rate: after the change point of an increase, before that of a
        decrease.
        """
        return (self.start, self.at + 1) if self.direction == "up" else (self.since, self.start)

    def is_significant(self, effect: float, min_change: float, fraction: float = 1.0) -> bool:
        """Return whether the ratio reaches `fraction` of the threshold after a confounder scales the rate by
        `effect`.
        """
        up = self.direction == "up"
        # A confounder may explain a change, but must not create one.
        effect = max(effect, 1.0) if up else min(effect, 1.0)
        baseline, span = self.start - self.since, self.at + 1 - self.start
        before, after = round(self.before * baseline), round(self.after * span) + up
        adjusted_ratio = compute_log_likelihood_ratio(
            UP if up else DOWN, before, float(baseline), after, span * effect, 0.0, min_change
        )
        return effect == 1 or adjusted_ratio >= fraction * self.threshold
