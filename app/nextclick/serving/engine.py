"""Produces the recommendations for all clicks and requests."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.feed import find_covered_ids
from nextclick.catalog.index import CatalogIndex
from nextclick.catalog.search import ItemSearch
from nextclick.catalog.updates import LISTED
from nextclick.serving.aliasing import resolve_contexts
from nextclick.serving.filter_cache import FilterCache
from nextclick.serving.item_filter import ItemFilter
from nextclick.serving.item_list import ItemList
from nextclick.serving.request import RecommendationRequest
from nextclick.serving.reranker import Reranker
from nextclick.serving.rule_changes import RuleChange, RuleLog
from nextclick.serving.validation import (
    describe_unknown_names,
    iter_configured_rules,
    validate_attribute_names,
    validate_rules,
)
from nextclick.settings import Settings
from nextclick.settings.campaigns import validate_placement_names
from nextclick.settings.variants import Variant
from nextclick_streams.events import CatalogEntry, Context, Recommendation, RecommendedItem, SessionPrefix

if TYPE_CHECKING:
    from nextclick.versions.serving_model import ServingModel

log = logging.getLogger("nextclick.rules")

Requests = Sequence[tuple[RecommendationRequest, Context]]


class RecommendationEngine:
    """Serves all variants. Mutates only its caches, and is not thread-safe unless a method says so.

    Campaigns follow the event time for clicks, so that a replay repeats, and the wall clock for requests.
    """

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        for name, campaign in settings.campaigns.items():
            validate_placement_names(campaign.placements, settings.placements, f"campaigns.{name}.placements")
        self._settings, self._catalog = settings, catalog
        self.index = CatalogIndex(catalog)
        self._search = ItemSearch(self.index)
        self.rule_log = RuleLog()
        self._warned_names: set[str] = set()
        self._filters = FilterCache(settings, self.index, self.rule_log, self._warned_names)
        self._preview_time_ms: int | None = None
        # The implicit request of every click, and the time and the filter of the last one.
        self._click_request = RecommendationRequest(placement=settings.placement)
        self._click_time_ms = 0
        self.index.sync_items(None)
        self._click_filter = self._filters.get_filter(self._click_request, None, 0)
        self._click_state: tuple[int, ...] = ()

    # Lists

    def recommend_for_clicks(
        self, version: ServingModel, prefixes: Sequence[SessionPrefix], variant: Variant | None = None
    ) -> list[Recommendation]:
        if not prefixes:
            return []
        cache = self._sync_caches(version)
        self._click_time_ms = prefixes[-1].click.timestamp
        if cache.boundaries:
            filters = [
                cache.get_filter(self._click_request, variant, each.click.timestamp) for each in prefixes
            ]
        else:
            filters = [cache.get_filter(self._click_request, variant, 0)] * len(prefixes)
        lists = self._build_lists(version, filters, prefixes, [0] * len(prefixes))
        label, placement = version.get_label(filters[0].policy.model), self._settings.placement
        return [
            Recommendation(
                id=prefix.id,
                visitor_id=prefix.click.visitor_id,
                session_id=prefix.session_id,
                position=prefix.position,
                item_id=prefix.click.item_id,
                timestamp=prefix.click.timestamp,
                model=label,
                items=items,
                event_id=prefix.click.event_id,
                placement=placement,
            )
            for prefix, items in zip(prefixes, map(self._convert_list, lists, filters), strict=True)
        ]

    def recommend_batch(
        self, version: ServingModel, requests: Requests, variant: Variant | None = None
    ) -> list[list[RecommendedItem]]:
        """Return one list per request. Requests with equal options are ranked in one model call.

        Each context must end with its request's `items`.
        """
        return list(map(self._convert_list, *self._rank_requests(version, requests, variant)))

    def rank_batch(
        self, version: ServingModel, requests: Requests, variant: Variant | None = None
    ) -> list[ItemList]:
        """Columnar form of `recommend_batch`, without `fields`."""
        return self._rank_requests(version, requests, variant)[0]

    def is_excluded(
        self,
        item_id: str,
        items: Sequence[str],
        bought: Sequence[str] = (),
        types: bytes = b"",
        removed: Sequence[str] = (),
    ) -> bool:
        """Return whether the rules exclude `item_id` from a click's recommendations, regardless of its score."""
        index = self.index
        if self._catalog.revision != index.catalog_revision:
            index.sync_items(index.version)
        if self._click_state != (state := (index.revision, self.rule_log.revision, self._click_time_ms)):
            self._click_filter = self._get_cache().get_filter(self._click_request, None, self._click_time_ms)
            self._click_state = state
        if item_id not in self._click_filter:
            return True
        if item_id not in items and item_id not in bought:
            return False
        context = Context(items=tuple(items), types=types, bought=tuple(bought), removed=tuple(removed))
        return item_id in self._click_filter.policy.get_excluded_ids(context)

    def warm_up_caches(self, version: ServingModel) -> None:
        """Build the catalogue index and filters eagerly, to keep that latency out of the first requests."""
        cache, now_ms = self._sync_caches(version), time.time() * 1000
        for placement in (None, *self._settings.placements):
            item_filter = cache.get_filter(RecommendationRequest(placement=placement), None, now_ms)
            # Loads the selection kernel, if the filter needs it.
            item_filter.selector.select_items([ItemList()], [0], [()], 1)

    # Rule changes

    def prepare_rule_change(self, change: RuleChange) -> RuleChange:
        """Validate `change`, and return it with an `id` and a `timestamp`. `rule_log.apply_changes` applies it."""
        campaign = change.to_campaign()
        validate_placement_names(campaign.placements, self._settings.placements, "placements")
        validate_rules(campaign.rules, self._catalog, "campaign.rules")
        return self.rule_log.prepare_change(change, time.time_ns() // 1_000_000)

    @contextmanager
    def preview_rule_change(self, change: RuleChange | None, time_ms: int | None = None) -> Iterator[None]:
        """Serve requests within the block as if `change` were applied, with the campaigns of `time_ms`."""
        previous = self.rule_log, self._filters, self._preview_time_ms
        if change:
            self.rule_log = RuleLog([*self.rule_log.changes, self.prepare_rule_change(change)])
        self._preview_time_ms = time_ms
        try:
            yield
        finally:
            self.rule_log, self._filters, self._preview_time_ms = previous

    # The catalogue

    def search_items(self, text: str, limit: int, offset: int = 0) -> tuple[list[str], int]:
        """Return a page of matching item ids, popular ones first, and the number of matches. Thread-safe."""
        return self._search.search_items(text, limit, offset)

    def compute_feed_changes(
        self, feed: Iterable[CatalogEntry], force: bool = False
    ) -> tuple[list[CatalogEntry], int]:
        """Return the changes of a full `feed`, and the number of items that it removes. Thread-safe.

        Unlike the catalogue alone, this also counts the clicked items that are on sale without an entry.
        """
        index, table, feed, unlisted_ids = self.index, self._catalog.table, list(feed), []
        with self._catalog.write_lock:
            version, rows = index.version, index.rows
            if version is not None and not index.complete and index.row_ids is table.ids:
                is_unlisted = (table.statuses[rows] != LISTED) & ~table.unavailable[rows]
                items = np.flatnonzero(is_unlisted & version.clicked[: len(rows)])
                unlisted_ids = version.get_item_ids(items).tolist()
        changes = self._catalog.compute_feed_changes(feed, force, unlisted_ids)
        removed_ids = set(unlisted_ids) - find_covered_ids(feed) if unlisted_ids else set()
        return changes, len(removed_ids.union(entry.item_id for entry in changes if entry.deleted))

    def validate_settings(self) -> None:
        """Raise `UserError` if a configured rule or field conflicts with the catalogue, and log `get_warnings`."""
        for location, rules in iter_configured_rules(self._settings):
            validate_rules(rules, self._catalog, location)
        for name, placement in self._settings.placements.items():
            validate_attribute_names(placement.fields, self._catalog, f"placements.{name}.fields")
        for warning in self.get_warnings():
            log.warning(warning)
        self._warned_names.update(
            name
            for _, names in self._iter_configured_names()
            for name in names
            if not self._catalog.find_column(name)
        )

    def get_warnings(self) -> list[str]:
        """Return a message for each configured attribute name that no item has, with the names that exist."""
        warnings = self._catalog.table.attributes.get_missing_name_notes()
        for location, names in self._iter_configured_names():
            warnings += describe_unknown_names(names, self._catalog, location)
        return warnings

    def _iter_configured_names(self) -> Iterator[tuple[str, Iterable[str]]]:
        yield from ((location, rules.attributes) for location, rules in iter_configured_rules(self._settings))
        yield from (
            (f"placements.{name}.fields", each.fields) for name, each in self._settings.placements.items()
        )

    def _get_cache(self) -> FilterCache:
        if not self._filters.is_current(self.rule_log):
            self._filters = FilterCache(self._settings, self.index, self.rule_log, self._warned_names)
        return self._filters

    def _sync_caches(self, version: ServingModel) -> FilterCache:
        version.sync_catalog(self._catalog)
        self.index.sync_items(version)
        return self._get_cache()

    def _rank_requests(
        self, version: ServingModel, requests: Requests, variant: Variant | None
    ) -> tuple[list[ItemList], list[ItemFilter]]:
        cache = self._sync_caches(version)
        time_ms = time.time() * 1000 if self._preview_time_ms is None else self._preview_time_ms
        filters = [cache.get_filter(request, variant, time_ms) for request, _ in requests]
        contexts, item_counts = (
            [context for _, context in requests],
            [len(each.items) for each, _ in requests],
        )
        return self._build_lists(version, filters, contexts, item_counts), filters

    def _build_lists(
        self,
        version: ServingModel,
        filters: list[ItemFilter],
        contexts: Sequence[Context],
        item_counts: list[int],
    ) -> list[ItemList]:
        """Rank each of `contexts` under its filter. Its last `item_counts` items came from a request, not a click."""
        contexts = resolve_contexts(contexts, self.index)
        if filters and filters.count(filters[0]) == len(filters):
            return _build_filtered_lists(version, filters[0], contexts, item_counts)
        groups: defaultdict[ItemFilter, list[int]] = defaultdict(list)
        for row, item_filter in enumerate(filters):
            groups[item_filter].append(row)
        lists: dict[int, ItemList] = {}
        for item_filter, rows in groups.items():
            group = [contexts[row] for row in rows], [item_counts[row] for row in rows]
            lists.update(zip(rows, _build_filtered_lists(version, item_filter, *group), strict=True))
        return [lists[row] for row in range(len(filters))]

    def _convert_list(self, item_list: ItemList, item_filter: ItemFilter) -> list[RecommendedItem]:
        if not (fields := item_filter.policy.fields):
            return item_list.to_items()
        field_rows = self._catalog.get_field_rows(item_list.item_ids, fields)
        return list(map(RecommendedItem, item_list.item_ids, item_list.scores, item_list.reasons, field_rows))


def _build_filtered_lists(
    version: ServingModel, item_filter: ItemFilter, contexts: Sequence[Context], item_counts: list[int]
) -> list[ItemList]:
    policy = item_filter.policy
    exclusions = list(map(policy.get_excluded_ids, contexts))
    is_about_source = policy.kind in ("similar", "together")
    sources: list[tuple[str, ...]] = [()] * len(contexts)
    if is_about_source or item_filter.selector.uses_sources:
        sources = list(map(policy.get_source_ids, contexts, item_counts))
    if is_about_source:
        contexts = [
            Context(items=source_ids, history=context.history, bought=context.bought, now=context.now)
            for context, source_ids in zip(contexts, sources, strict=True)
        ]
        for excluded_ids, source_ids in zip(exclusions, sources, strict=True):
            excluded_ids.update(source_ids)
    elif policy.candidates is None and any(item_counts):
        request_ids = [
            context.items[len(context.items) - count :]
            for context, count in zip(contexts, item_counts, strict=True)
        ]
        flat_ids = list(chain.from_iterable(request_ids))
        if -1 in (items := version.find_items(flat_ids).tolist()):
            # A model can return session items, but these ids are in neither the catalogue nor any click.
            unknown_ids = {item_id for item_id, item in zip(flat_ids, items, strict=True) if item < 0}
            for context, item_ids, excluded_ids in zip(contexts, request_ids, exclusions, strict=True):
                excluded_ids.update(
                    unknown_ids.intersection(item_ids).difference(context.items[: -len(item_ids)])
                )
    return Reranker(version, item_filter).build_lists(contexts, exclusions, sources)
