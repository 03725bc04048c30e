"""States in sentences which variants of an experiment differ significantly."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

METRIC_NAMES = {
    "click_through": "click-through",
    "conversion": "conversion",
    "revenue_per_visitor": "revenue per visitor",
}
NO_COMPARISON = "No winner can be named."


def format_verdicts(rows: Sequence[dict[str, Any]], is_comparable: bool) -> list[str]:
    """Return the verdicts on the served variants `rows`, from their `wins` and `beats`."""
    if len(rows) < 2:
        return []
    if not is_comparable:
        return [NO_COMPARISON]
    verdicts = [
        f"{row['variant']} wins on {_join_names([METRIC_NAMES[metric] for metric in row['wins']])}."
        for row in rows
        if row["wins"]
    ]
    metrics_by_outcome = defaultdict(list)
    for metric, metric_name in METRIC_NAMES.items():
        if not any(metric in row["wins"] for row in rows):
            for outcome in _group_losers({row["variant"]: row["beats"][metric] for row in rows}):
                metrics_by_outcome[outcome].append(metric_name)
    for (leaders, losers), metric_names in metrics_by_outcome.items():
        outcome_text = f"{_join_names(losers)} on {_join_names(metric_names)}"
        verdicts.append(
            f"{leaders[0]} beats {outcome_text}."
            if len(leaders) == 1
            else f"{_join_names(leaders)} beat {outcome_text}, and cannot be told apart yet."
        )
    return verdicts or ["No winner so far: every difference may still be chance."]


def _group_losers(beaten_by_name: dict[str, list[str]]) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return (leaders, losers) pairs. A leader is a variant that no other variant beats."""
    beaten = {name for names in beaten_by_name.values() for name in names}
    losers_by_leaders = defaultdict(list)
    for loser in beaten_by_name:
        leaders = tuple(
            name for name, names in beaten_by_name.items() if loser in names and name not in beaten
        )
        if leaders:
            losers_by_leaders[leaders].append(loser)
    return [(leaders, tuple(losers)) for leaders, losers in losers_by_leaders.items()]


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
