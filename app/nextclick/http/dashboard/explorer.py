"""Computes recommendations for given clicks, as the worker serves them, and records nothing."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from nextclick.http.dashboard.items import describe_items
from nextclick.http.dashboard.view import get_display_names
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import suggest_name
from nextclick.settings.placements import Placement
from nextclick_online_model.settings import Goal, Kind
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context, RecommendedItem

if TYPE_CHECKING:
    from nextclick.roles.worker import Worker

DEFAULT_LIST_LENGTH = 10
MAX_CLICKS = 200


class ListOptions(Struct, kw_only=True):
    """None selects the base settings."""

    placement: str | None = None
    variant: str | None = None
    goal: Goal | None = None


class SessionQuery(ListOptions):
    clicks: Annotated[list[str], Meta(max_length=MAX_CLICKS)] = []


def explore_sessions(
    worker: Worker,
    sessions: Sequence[Sequence[str]],
    kinds: Sequence[Kind | None],
    options: ListOptions,
    extra_item_ids: Iterable[str] = (),
) -> dict[str, Any]:
    """Return recommendations for each of `sessions` and `kinds`, in which None is the placement's kind.

    The result's `items` describes every clicked or recommended item, and `extra_item_ids`.
    """
    resolved_kinds = [kind or _get_placement(worker, options).kind for kind in kinds]
    responses = [_explore_session(worker, clicks, resolved_kinds, options) for clicks in sessions]
    item_ids = [*extra_item_ids, *(item_id for clicks in sessions for item_id in clicks)]
    item_ids += (
        item.item_id for response in responses for items in response["lists"].values() for item in items
    )
    patterns = (pattern for response in responses for pattern in response["patterns"])
    values = (
        (pattern["attribute"], value) for pattern in patterns for edge in pattern["edges"] for value in edge
    )
    with worker.lock:
        return {
            "answers": responses,
            "items": describe_items(worker.catalog, item_ids, worker.version.item_indices),
            "names": get_display_names(worker, values),
            "placements": list(worker.settings.placements),
            "variants": list(worker.settings.variants),
        }


def search_items(worker: Worker, text: str, limit: int) -> dict[str, Any]:
    """Return the `limit` most popular items that match `text`, and the total count of matches."""
    with worker.lock:
        worker.engine.warm_up_caches(worker.version)
    item_ids, total = worker.engine.search_items(text, limit, 0)
    with worker.lock:
        return {
            "items": describe_items(worker.catalog, item_ids, worker.version.item_indices),
            "total": total,
        }


def compute_list(
    worker: Worker, clicks: Sequence[str], options: ListOptions, kind: Kind | None = None
) -> list[RecommendedItem]:
    """The caller holds `worker.lock`."""
    variants = worker.settings.variants
    if options.variant is not None and options.variant not in variants:
        name = options.variant[:60]
        raise UserError(
            f"variant: {name!r} has no [variants.NAME] in the settings; {suggest_name(name, variants)}"
        )
    request = RecommendationRequest(
        items=list(clicks),
        k=_get_placement(worker, options).k or DEFAULT_LIST_LENGTH,
        kind=kind,
        goal=options.goal,
        placement=options.placement,
    )
    batch = [(request, Context(items=tuple(clicks)))]
    return worker.engine.recommend_batch(worker.version, batch, variants.get(options.variant or ""))[0]


def _get_placement(worker: Worker, options: ListOptions) -> Placement:
    """The engine rejects an unknown name."""
    return worker.settings.placements.get(options.placement or "", Placement())


def _explore_session(
    worker: Worker, clicks: Sequence[str], kinds: Sequence[Kind], options: ListOptions
) -> dict[str, Any]:
    variant = worker.settings.variants.get(options.variant or "")
    with worker.lock:
        lists = {kind: compute_list(worker, clicks, options, kind) for kind in kinds}
        label = worker.version.get_label(variant.model if variant else None)
        patterns = worker.version.get_matched_patterns(clicks, worker.catalog)
        for pattern in patterns:
            labels = worker.catalog.get_mined_labels(clicks, pattern["attribute"])
            visited = {
                value for label in labels for value in (label if isinstance(label, tuple) else [label])
            }
            pattern["unvisited"] = sorted({value for edge in pattern["edges"] for value in edge} - visited)
    return {"clicks": clicks, "model": label, "lists": lists, "patterns": patterns}
