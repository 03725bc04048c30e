"""The data of the merchandiser's page: item counts from the learner, and rules and previews from the worker."""

import heapq
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from nextclick.catalog.updates import LISTED
from nextclick.catalog.values import ITEM_ID
from nextclick.http.dashboard.explorer import SessionQuery, compute_list
from nextclick.http.dashboard.items import describe_items
from nextclick.http.dashboard.view import DashboardView
from nextclick.serving.rule_changes import RuleChange
from nextclick.settings import Settings
from nextclick.settings.campaigns import Campaign
from nextclick.settings.rules import Rules

if TYPE_CHECKING:
    from nextclick.roles.worker import Worker

ItemSelection = Literal["most", "never"]
_DEFAULT_RULES = msgspec.to_builtins(Rules())
# A rule that blocks thousands of ids is displayed in part.
MAX_DISPLAYED_IDS = 20


class PreviewQuery(SessionQuery):
    change: RuleChange | None = None


def build_item_table(
    view: DashboardView, placement: str | None, selection: ItemSelection, limit: int
) -> dict[str, Any]:
    """Return the first `limit` of the most recommended items, or of the available entries never recommended."""
    with view.lock:
        statistics, catalog = view.learner.results.items, view.catalog
        counts = statistics.get_counts(placement)
        recommended_ids = [item_id for item_id in counts if counts[item_id].recommended]
        if selection == "most":
            selected_ids = heapq.nlargest(
                limit, recommended_ids, key=lambda item_id: counts[item_id].recommended
            )
            total = len(recommended_ids)
        else:
            table = catalog.table
            is_selected = catalog.available_mask & (table.statuses[: len(table)] == LISTED)
            is_selected[table.find_rows(recommended_ids)] = False
            rows = np.flatnonzero(is_selected)
            selected_ids, total = list(table.ids.get_names(rows[:limit])), len(rows)
        return {
            "rows": [
                item
                | {"counts": msgspec.structs.asdict(counts[item["item_id"]]) if selection == "most" else None}
                for item in describe_items(catalog, selected_ids, counts)
            ],
            "total": total,
            "placements": statistics.get_placements(),
            "response_count": statistics.get_response_count(placement),
            "since": statistics.since,
            "is_complete": statistics.is_complete,
        }


def build_rule_overview(worker: Worker, log_limit: int) -> dict[str, Any]:
    """Return the config file's rules, the active changes, and the `log_limit` newest changes."""
    with worker.lock:  # A preview replaces `rule_log` while it holds the lock.
        settings, rule_log = worker.settings, worker.engine.rule_log
        log, active_changes = rule_log.changes, rule_log.active_changes
    changes_by_id = {change.id: change for change in log}

    def describe_change(change: RuleChange) -> dict[str, Any]:
        target = changes_by_id.get(change.target_id or "", change)
        return {"change": change, "name": target.name} | _describe_campaign(target.to_campaign())

    overview: dict[str, Any] = {
        "configured": [
            {"name": name} | description
            for name, campaign in _iter_configured_rules(settings)
            if (description := _describe_campaign(campaign))["rules"]
        ],
        "active": [describe_change(change) for change in reversed(active_changes)],
        "log": [describe_change(change) for change in reversed(log[-log_limit:])],
    }
    item_ids = [
        item_id for rows in overview.values() for row in rows for item_id in _list_item_ids(row["rules"])
    ]
    with worker.lock:
        return overview | {
            "log_length": len(log),
            "items": describe_items(worker.catalog, item_ids, worker.version.item_indices),
            "placements": list(settings.placements),
            "attributes": worker.catalog.all_attributes,
            "has_images": worker.catalog.find_attribute_by_role("image") is not None,
            "warnings": worker.engine.get_warnings(),
        }


def compute_preview(worker: Worker, query: PreviewQuery) -> dict[str, Any]:
    """Return a list without and with `query.change`. A future campaign is previewed at its start."""
    start_ms = query.change.to_campaign().period_ms[0] if query.change else 0
    time_ms = int(max(start_ms, time.time() * 1000))
    lists = {}
    with worker.lock:
        for name, change in (("before", None), ("after", query.change)):
            with worker.engine.preview_rule_change(change, time_ms):
                lists[name] = [item.item_id for item in compute_list(worker, query.clicks, query)]
        item_ids = [*lists["before"], *lists["after"]]
        return lists | {"items": describe_items(worker.catalog, item_ids, worker.version.item_indices)}


def _iter_configured_rules(settings: Settings) -> Iterator[tuple[str, Campaign]]:
    yield "[rules]", Campaign(rules=settings.rules)
    for name, placement in settings.placements.items():
        yield f"[placements.{name}]", Campaign(placements=(name,), rules=placement.rules)
    for name, variant in settings.variants.items():
        yield f"[variants.{name}]", Campaign(rules=variant.rules or Rules())
    for name, campaign in settings.campaigns.items():
        yield f"[campaigns.{name}]", campaign


def _describe_campaign(campaign: Campaign) -> dict[str, Any]:
    rules = {
        name: value
        for name, value in msgspec.to_builtins(campaign.rules).items()
        if value != _DEFAULT_RULES[name]
    }
    if blocked := rules.get("blocked"):
        rules["blocked"] = list(map(str, blocked[:MAX_DISPLAYED_IDS]))
    (start_ms, end_ms), now_ms = campaign.period_ms, time.time() * 1000
    return {
        "rules": rules,
        "blocked_count": len(blocked or ()),
        "placements": campaign.placements,
        "start": start_ms if campaign.start else None,
        "end": end_ms if campaign.end else None,
        "state": "scheduled" if now_ms < start_ms else "ended" if now_ms >= end_ms else "in force",
    }


def _list_item_ids(rules: dict[str, Any]) -> list[str]:
    return [*rules.get("blocked", ()), *rules.get("pin", ()), *rules.get("boost", {}).get(ITEM_ID, ())]
