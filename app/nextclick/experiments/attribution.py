"""Counts the events of one experiment: each event once, for its visitor's variant."""

from collections import OrderedDict
from typing import Any

from msgspec import Struct, field

from nextclick.experiments.assignment import VariantAssigner, compute_experiment_id
from nextclick.experiments.counts import ExperimentCounts, VariantCounts
from nextclick.experiments.item_statistics import ItemCounts, ItemStatistics
from nextclick.experiments.records import (
    AttributionSource,
    ClickRecord,
    ExperimentRecords,
    RefundRecord,
    ShadowScore,
    hash_item,
)
from nextclick.experiments.report import build_report
from nextclick.experiments.spending import MIN_AMOUNT, SpendingHistogram
from nextclick.experiments.totals import CountType, Totals, create_zero_counts
from nextclick.settings import parse_duration_ms
from nextclick.settings.variants import Variant

MAX_VISITORS = 2_000_000
MAX_VISITOR_ENTRIES = 1_000  # per visitor, for shown responses, clicked items and sales
MAX_CURRENCIES = 200
# The key of a visitor's spending over all placements. No placement has an empty name.
OVERALL = ""
_MAX_FUTURE_SKEW_MS = 86_400_000
# The lines of one order are at most this far from its first line.
_MAX_ORDER_SPAN_MS = 3_600_000


class Sale(Struct, array_like=True, gc=False):
    item_id: str
    timestamp: int
    currency: str
    amount: float  # net of refunds
    placement: str | None


class ClickThrough(Struct, array_like=True, gc=False):
    timestamp: int
    placement: str
    response_hash: int = 0  # absent in format 1


class ExperimentVisitor(Struct, array_like=True, gc=False):
    variant: str
    last_seen: int
    overall: list[float]
    placements: dict[str, list[float]] = {}
    # Hash of each shown response -> whether it was clicked.
    responses: dict[int, bool] = {}
    # Item hash -> its last click-through.
    attributions: dict[int, ClickThrough] = {}
    # Placement or OVERALL -> currency -> net amount.
    spending: dict[str, dict[str, float]] = {}
    sales: list[Sale] = []


class ExperimentState(Struct):
    """The stored part of an experiment, except its visitors. `number` distinguishes runs of equal variants."""

    number: int
    variants: dict[str, Variant]
    attribution: str
    counts: ExperimentCounts = field(default_factory=ExperimentCounts)


class ExperimentCounter:
    def __init__(self, state: ExperimentState, items: ItemStatistics) -> None:
        self.state, self.counts, self._items = state, state.counts, items
        self.id = compute_experiment_id(state.variants)
        # Least recently seen first.
        self.visitors: OrderedDict[int, ExperimentVisitor] = OrderedDict()
        # Visitors changed or removed since the last save. None, before the first save, means all visitors.
        self.changed: set[int] | None = None
        self._assigner = VariantAssigner(state.variants)
        self._attribution_ms = parse_duration_ms("attribution", state.attribution)
        self._watermark: int | None = None
        for name in self._assigner.shares:
            self.counts.variants.setdefault(name, VariantCounts())

    @property
    def has_visitors(self) -> bool:
        return any(variant.visitors for variant in self.counts.variants.values())

    def build_report(self) -> dict[str, Any]:
        return build_report(self.counts, self.state.variants, self.state.attribution)

    def count_records(self, records: ExperimentRecords) -> None:
        counts = self.counts
        for key, timestamp, source in records.impressions:
            visitor = self._touch_visitor(key, timestamp)
            if self._count_shown(visitor, source) is not None:
                self._get_placement_counts(visitor, source.placement)[0].impressions += 1
        for click in records.clicks:
            self._count_click(click, records.placement)
        for name, score in records.shadows.items():
            counts.shadows.setdefault(name, ShadowScore()).add_score(score)
        counts.unknown_ids += records.unknown_ids
        if times := sorted(click.timestamp for click in records.clicks):
            if counts.first_click is None:
                median = times[len(times) // 2]
                counts.first_click = next(time for time in times if self._is_plausible_start(time, median))
            counts.last_click = max(times[-1], counts.last_click or 0)

    def apply_refund(self, refund: RefundRecord) -> bool:
        """Subtract `refund` from the sales that it matches, newest first. Return whether it matched any."""
        if (visitor := self.visitors.get(refund.visitor)) is None:
            return False
        remaining = refund.amount
        for sale in reversed(visitor.sales):
            if _matches_sale(refund, sale) and (amount := min(remaining, sale.amount)) >= MIN_AMOUNT:
                remaining -= amount
                sale.amount -= amount
                self._add_spending(visitor, sale, -amount)
                refunded = self.counts.variants[visitor.variant].refunded
                refunded[sale.currency] = refunded.get(sale.currency, 0.0) + amount
                if sale.placement:
                    self._items.subtract_revenue(
                        sale.placement, sale.item_id, sale.currency, amount, sale.timestamp
                    )
                self._record_change(refund.visitor)
        return remaining < refund.amount

    def remove_visitor(self, key: int) -> None:
        if self.visitors.pop(key, None):
            self._record_change(key)

    def expire_visitors(self, now: int, retention_ms: int) -> None:
        self._watermark, visitors, counts = now, self.visitors, self.counts
        if counts.last_click is not None and counts.last_click - now > _MAX_FUTURE_SKEW_MS:
            counts.last_click = max(now, counts.first_click or now)
        while visitors:
            key, visitor = next(iter(visitors.items()))
            if now - visitor.last_seen > retention_ms:
                self.remove_visitor(key)
            elif visitor.last_seen - now > _MAX_FUTURE_SKEW_MS:
                # A future timestamp would block the expiry of later entries.
                visitor.last_seen = now
                visitors.move_to_end(key)
                self._record_change(key)
            else:
                break

    def _is_plausible_start(self, timestamp: int, batch_median: int) -> bool:
        return timestamp >= min(self._watermark or 0, batch_median) - _MAX_FUTURE_SKEW_MS

    def _count_click(self, click: ClickRecord, placement: str) -> None:
        has_variants = bool(self.state.variants)
        if not (has_variants or click.source or click.type == "purchase" or click.visitor in self.visitors):
            # The event can be neither attributed nor refunded, so the visitor needs no state.
            (only,) = self.counts.variants.values()
            only.overall.sums[CountType.CARTS] += click.type == "cart"
            return
        visitor = self._touch_visitor(click.visitor, click.timestamp)
        if has_variants:
            self._increment_count(visitor, placement, CountType.ANSWERS)
        if click.source and (was_clicked := self._count_shown(visitor, click.source)) is not None:
            source = click.source
            if not was_clicked:
                visitor.responses[source.response_hash] = True
                self._increment_count(visitor, source.placement, CountType.CLICKED)
            previous = visitor.attributions.get(item := hash_item(click.item))
            if not (previous and previous.response_hash == source.response_hash):
                self._add_item_outcome(source.placement, click, ItemCounts(clicked=1))
            click_through = ClickThrough(click.timestamp, source.placement, source.response_hash)
            _put_lru_entry(visitor.attributions, item, click_through)
        if click.type != "view":
            self._count_sale(visitor, click)

    def _count_sale(self, visitor: ExperimentVisitor, click: ClickRecord) -> None:
        scopes, placement = [(self.counts.variants[visitor.variant].overall, visitor.overall)], None
        attribution = visitor.attributions.get(hash_item(click.item))
        if attribution and 0 <= click.timestamp - attribution.timestamp <= self._attribution_ms:
            scopes.append(self._get_placement_counts(visitor, placement := attribution.placement))
        is_cart = click.type == "cart"
        for totals, visitor_counts in scopes:
            totals.increment_count(visitor_counts, CountType.CARTS if is_cart else CountType.PURCHASES)
            if not is_cart and not visitor_counts[CountType.BUYERS]:
                totals.increment_count(visitor_counts, CountType.BUYERS)
        outcome = ItemCounts(carts=int(is_cart), purchases=int(not is_cart))
        if not is_cart and (click.revenue is None or not self._register_currency(click.currency)):
            self.counts.unpriced_purchases += 1
        elif not is_cart and click.revenue:
            sale = Sale(str(click.item), click.timestamp, click.currency, click.revenue, placement)
            visitor.sales.append(sale)
            del visitor.sales[:-MAX_VISITOR_ENTRIES]
            self._add_spending(visitor, sale, sale.amount)
            outcome.revenue = {sale.currency: sale.amount}
        if placement:
            self._add_item_outcome(placement, click, outcome)

    def _register_currency(self, currency: str) -> bool:
        """Return False for a new currency beyond `MAX_CURRENCIES`."""
        currencies = self.counts.currencies
        if len(currencies) < MAX_CURRENCIES:
            currencies.add(currency)
        return currency in currencies

    def _add_item_outcome(self, placement: str, click: ClickRecord, outcome: ItemCounts) -> None:
        if isinstance(click.item, str):
            self._items.add_outcome(placement, click.item, outcome)

    def _add_spending(self, visitor: ExperimentVisitor, sale: Sale, amount: float) -> None:
        variant = self.counts.variants[visitor.variant]
        for scope in (OVERALL, sale.placement) if sale.placement else (OVERALL,):
            totals = variant.overall if scope == OVERALL else variant.placements[scope]
            by_currency = visitor.spending.setdefault(scope, {})
            old = by_currency.get(sale.currency, 0.0)
            by_currency[sale.currency] = old + amount
            totals.spending.setdefault(sale.currency, SpendingHistogram()).replace_amount(old, old + amount)

    def _count_shown(self, visitor: ExperimentVisitor, source: AttributionSource) -> bool | None:
        """Count `source` as shown once. Return whether it was clicked, or None if it is another variant's."""
        if self.state.variants and source.variant not in (None, visitor.variant):
            self.counts.foreign_answers += 1
            return None
        if source.response_hash not in visitor.responses:
            _put_lru_entry(visitor.responses, source.response_hash, False)
            self._increment_count(visitor, source.placement, CountType.SHOWN)
        return visitor.responses[source.response_hash]

    def _increment_count(self, visitor: ExperimentVisitor, placement: str, count: CountType) -> None:
        self.counts.variants[visitor.variant].overall.increment_count(visitor.overall, count)
        totals, visitor_counts = self._get_placement_counts(visitor, placement)
        totals.increment_count(visitor_counts, count)

    def _get_placement_counts(self, visitor: ExperimentVisitor, name: str) -> tuple[Totals, list[float]]:
        placements = self.counts.variants[visitor.variant].placements
        if name not in visitor.placements:
            visitor.placements[name] = create_zero_counts()
            if name not in placements:
                placements[name] = Totals()
        return placements[name], visitor.placements[name]

    def _touch_visitor(self, key: int, timestamp: int) -> ExperimentVisitor:
        if (visitor := self.visitors.pop(key, None)) is None:
            visitor = ExperimentVisitor(self._assigner.assign_variant(key), timestamp, create_zero_counts())
            self.counts.variants[visitor.variant].visitors += 1
            if len(self.visitors) >= MAX_VISITORS:
                self.remove_visitor(next(iter(self.visitors)))
                self.counts.dropped_visitors += 1
        # A late event keeps its visitor for the full retention period.
        visitor.last_seen = max(visitor.last_seen, timestamp, self._watermark or 0)
        self.visitors[key] = visitor
        self._record_change(key)
        return visitor

    def _record_change(self, key: int) -> None:
        if self.changed is not None:
            self.changed.add(key)


def _matches_sale(refund: RefundRecord, sale: Sale) -> bool:
    return (
        refund.item_id in ("", sale.item_id)
        and refund.currency in ("", sale.currency)
        and (refund.purchase_time is None or abs(sale.timestamp - refund.purchase_time) <= _MAX_ORDER_SPAN_MS)
    )


def _put_lru_entry(entries: dict[int, Any], key: int, value: Any) -> None:
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > MAX_VISITOR_ENTRIES:
        del entries[next(iter(entries))]
