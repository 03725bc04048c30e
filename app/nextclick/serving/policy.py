"""The constraints on a list, merged from the settings, the variant, the placement, the campaigns and the request."""

from collections.abc import Iterable

from nextclick.catalog.values import ITEM_ID, to_texts
from nextclick.serving.request import RecommendationRequest
from nextclick.settings import Settings
from nextclick.settings.campaigns import Campaign, validate_placement_names
from nextclick.settings.placements import Placement
from nextclick.settings.variants import Variant
from nextclick_streams.events import Context

DEFAULT_EXPLORE = 0.1


class Policy:
    """Later layers override `kind`, `goal`, `k`, `exclude`, `explore` and `diversity`. Other rules accumulate."""

    def __init__(
        self,
        settings: Settings,
        variant: Variant | None,
        request: RecommendationRequest,
        campaigns: Iterable[Campaign] = (),
    ) -> None:
        placement, variant = _get_placement(settings, request.placement), variant or Variant()
        self.model = variant.model
        self.kind = request.kind or placement.kind
        self.goal = request.goal or placement.goal or variant.goal or "view"
        self.fields = placement.fields if request.fields is None else request.fields
        self.candidates = None if request.candidates is None else list(map(str, request.candidates))
        self.offset = request.offset
        # The length of the list before `offset` items are skipped.
        self.length = self.offset + (request.k or placement.k or len(self.candidates or ()) or settings.k)

        campaign_rules = [
            campaign.rules
            for campaign in campaigns
            if not campaign.placements or request.placement in campaign.placements
        ]
        stack = settings.rules, variant.rules, placement.rules, *campaign_rules, request.rules
        layers = [rules for rules in stack if rules]
        self.attributes = set(self.fields).union(*(rules.attributes for rules in layers))
        self.filters = [rules for rules in layers if rules.has_filters]
        self.boosts = [rules.boost for rules in layers if rules.boost]
        self.exclude, self.explore, self.diversity = "current", DEFAULT_EXPLORE, 0.0
        self.exclude_bought = any(rules.exclude_bought for rules in layers)
        self.same_as_source = sorted({name for rules in layers for name in rules.same_as_source})
        self.different_from_source = sorted(
            {name for rules in layers for name in rules.different_from_source}
        )
        self.blocked: list[str] = []
        # An item must be in each of these lists.
        self.only_ids = [] if self.candidates is None else [self.candidates]
        self.max_per: dict[str, int] = {}
        positions: dict[str, int] = {}
        for rules in layers:
            self.exclude = rules.exclude or self.exclude
            self.explore = self.explore if rules.explore is None else rules.explore
            self.diversity = self.diversity if rules.diversity is None else rules.diversity
            self.blocked += [*map(str, rules.blocked), *to_texts(rules.without.get(ITEM_ID, []))]
            if ITEM_ID in rules.only:
                self.only_ids.append(to_texts(rules.only[ITEM_ID]))
            for name, limit in rules.max_per.items():
                self.max_per[name] = min(limit, self.max_per.get(name, limit))
            if pin := rules.pin:
                positions = {item: old for item, old in positions.items() if old not in pin.values()} | pin
        if self.candidates is not None:
            # A search or category page shows what it has found, also if the visitor has just viewed it.
            self.exclude = (request.rules and request.rules.exclude) or placement.rules.exclude or "none"
        # On a later page, exploration could repeat the item of the first.
        if self.kind != "next" or self.candidates is not None or self.offset:
            self.explore = 0
        self.pins = {item: positions[item] for item in sorted(positions, key=positions.__getitem__)}

    def get_excluded_ids(self, context: Context) -> set[str | None]:
        """Return the visitor's excluded item ids, plus None, the padding value of a ranking."""
        excluded_ids: set[str | None]
        if self.exclude == "seen":
            excluded_ids = {None, *context.items}
        elif self.exclude == "none":
            excluded_ids = {None}
        elif any(context.types):
            # A last event that is no view is in the cart, unless it has been removed.
            excluded_ids = {None, *context.cart, None if context.types[-1] else context.items[-1]}
        else:
            excluded_ids = {None, *context.items[-1:]}
        if self.exclude_bought:
            excluded_ids.update(context.bought)
        return excluded_ids

    def get_source_ids(self, context: Context, request_item_count: int) -> tuple[str, ...]:
        """Return the items that a list is about: the request's, else the cart for `together`, else the viewed one.

        The request's items are the last `request_item_count` of `context`.
        """
        if request_item_count:
            return context.items[-request_item_count:]
        if self.kind == "together" and (cart := context.cart):
            return cart
        if not context.removed:
            return context.items[-1:]
        events = zip(context.items, context.types or bytes(len(context.items)), strict=True)
        return tuple(item for item, event_type in events if not (event_type and item in context.removed))[-1:]


def _get_placement(settings: Settings, name: str | None) -> Placement:
    if name is None:
        return Placement()
    validate_placement_names([name], settings.placements, "placement")
    return settings.placements[name]
