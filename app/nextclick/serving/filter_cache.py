"""Caches the item filter of each distinct request, for one state of the rule log."""

import logging
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from nextclick.catalog.index import CatalogIndex
from nextclick.serving.item_filter import ItemFilter
from nextclick.serving.policy import Policy
from nextclick.serving.request import RecommendationRequest
from nextclick.serving.rule_changes import RuleLog
from nextclick.serving.validation import describe_unknown_names, validate_attribute_names, validate_rules
from nextclick.settings import Settings
from nextclick.settings.variants import Variant

log = logging.getLogger("nextclick.rules")

# A cached filter holds masks over all items and its policy's ids. The byte limit covers both.
_MAX_CACHED_POLICIES, _MAX_CACHE_BYTES = 1024, 64 << 20
_BYTES_PER_ITEM, _BYTES_PER_KEY_BYTE = 10, 16
# Requests can name any number of unknown attributes, and must not flood the log.
_MAX_WARNINGS = 100
_NO_OPTIONS = None, None, None, None
_encode_json = msgspec.json.Encoder().encode


class FilterCache:
    def __init__(
        self, settings: Settings, index: CatalogIndex, rule_log: RuleLog, warned_names: set[str]
    ) -> None:
        """`warned_names` are the unknown attributes that have been logged. The cache adds to it."""
        self._settings, self._index, self._warned_names = settings, index, warned_names
        self._rule_log, self._log_revision = rule_log, rule_log.revision
        # The campaign that starts last takes precedence, and then the latest change.
        campaigns = sorted(settings.campaigns.values(), key=lambda campaign: campaign.period_ms)
        campaigns += [change.to_campaign() for change in rule_log.active_changes]
        self._campaigns = [(campaign, *campaign.period_ms) for campaign in campaigns]
        # The times at which the set of running campaigns changes.
        self.boundaries = sorted(
            {time for _, *period in self._campaigns for time in period if abs(time) < 2**63}
        )
        self._filters: OrderedDict[tuple[bytes, Hashable, int], ItemFilter] = OrderedDict()
        self._key_bytes = 0

    def is_current(self, rule_log: RuleLog) -> bool:
        return rule_log is self._rule_log and rule_log.revision == self._log_revision

    def get_filter(
        self, request: RecommendationRequest, variant: Variant | None, time_ms: float
    ) -> ItemFilter:
        """Return the filter of `request`, with the campaigns that run at `time_ms`."""
        options = request.k, request.offset, request.kind, request.goal, request.placement
        unhashable = request.rules, request.candidates, request.fields, variant
        encoded = b"" if unhashable == _NO_OPTIONS else _encode_json(unhashable)
        key = encoded, options, bisect_right(self.boundaries, time_ms)
        if (item_filter := self._filters.get(key)) is None:
            if request.rules:
                validate_rules(request.rules, self._index.catalog)
            validate_attribute_names(request.fields or (), self._index.catalog, "fields")
            campaigns = (campaign for campaign, start, end in self._campaigns if start <= time_ms < end)
            policy = Policy(self._settings, variant, request, campaigns)
            item_filter = self._filters[key] = self._build_filter(policy)
            self._key_bytes += len(encoded)
            self._evict_filters()
        elif item_filter.revision != self._index.revision:
            item_filter = self._filters[key] = self._build_filter(item_filter.policy)
        self._filters.move_to_end(key)
        return item_filter

    def _build_filter(self, policy: Policy) -> ItemFilter:
        catalog = self._index.catalog
        # Attributes can still arrive with the first clicks.
        for name in policy.attributes - self._warned_names if catalog.table.attributes.columns else ():
            for warning in describe_unknown_names([name], catalog, "rules or fields"):
                if len(self._warned_names) < _MAX_WARNINGS:
                    self._warned_names.add(name)
                    log.warning(warning)
        return ItemFilter(policy, self._index)

    def _evict_filters(self) -> None:
        filters, bytes_per_filter = self._filters, _BYTES_PER_ITEM * len(self._index.rows)
        while len(filters) > _MAX_CACHED_POLICIES or (
            len(filters) > 8
            and bytes_per_filter * len(filters) + _BYTES_PER_KEY_BYTE * self._key_bytes > _MAX_CACHE_BYTES
        ):
            self._key_bytes -= len(filters.popitem(last=False)[0][0])
