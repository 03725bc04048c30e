"""Recent recommendation, click-through and sales counts per placement and item."""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct, field

from nextclick.experiments.records import MAX_PLACEMENT_ITEMS, PlacementRecord
from nextclick_streams.formats import decode_versioned

FORMAT = 1
# The counts are those of the current period and the previous one.
PERIOD_MS = 14 * 86_400_000


class ItemCounts(Struct, array_like=True):
    """Carts, purchases and revenue include only those attributed to a click-through."""

    recommended: int = 0
    clicked: int = 0
    carts: int = 0
    purchases: int = 0
    # Net of refunds, by currency. The key of an unknown currency is "".
    revenue: dict[str, float] = {}

    def add_counts(self, other: ItemCounts) -> None:
        self.clicked += other.clicked
        self.carts += other.carts
        self.purchases += other.purchases
        for currency, amount in other.revenue.items():
            self.revenue[currency] = self.revenue.get(currency, 0.0) + amount


class _PlacementPeriod(PlacementRecord):
    outcomes: dict[str, ItemCounts] = field(default_factory=dict)


class _Period(Struct):
    start: int | None = None
    placements: dict[str, _PlacementPeriod] = {}
    is_complete: bool = True


class ItemStatistics(Struct):
    """Holds no visitor data. A `placement` argument of None selects all placements."""

    format: int = FORMAT
    # Newest first.
    periods: list[_Period] = field(default_factory=lambda: [_Period()])

    @staticmethod
    def from_bytes(data: bytes) -> ItemStatistics:
        return decode_versioned(data, ItemStatistics, FORMAT, "The item statistics", msgspec.msgpack)

    @property
    def since(self) -> int | None:
        """The event time from which the counts start."""
        return self.periods[-1].start

    @property
    def is_complete(self) -> bool:
        """False if a placement exceeded `MAX_PLACEMENT_ITEMS`, and its least frequent items were dropped."""
        return all(period.is_complete for period in self.periods)

    def get_placements(self) -> list[str]:
        return sorted({name for period in self.periods for name in period.placements})

    def get_response_count(self, placement: str | None = None) -> int:
        return sum(counts.responses for counts in self._iter_placement_periods(placement))

    def get_counts(self, placement: str | None = None) -> dict[str, ItemCounts]:
        """Return the counts by item id. An absent item was neither recommended nor clicked through to."""
        recommended = Counter[str]()
        for counts in self._iter_placement_periods(placement):
            recommended.update(counts.items)
        by_item = {item_id: ItemCounts(count) for item_id, count in recommended.items()}
        for counts in self._iter_placement_periods(placement):
            for item_id, outcome in counts.outcomes.items():
                by_item.setdefault(item_id, ItemCounts()).add_counts(outcome)
        return by_item

    def add_recommendations(self, records: Mapping[str, PlacementRecord]) -> None:
        period = self.periods[0]
        for placement, record in records.items():
            counts = period.placements.setdefault(placement, _PlacementPeriod())
            counts.responses += record.responses
            items = counts.items
            for item_id, count in record.items.items():
                items[item_id] = items.get(item_id, 0) + count
            if len(items) > MAX_PLACEMENT_ITEMS:
                counts.items = dict(Counter(items).most_common(MAX_PLACEMENT_ITEMS * 3 // 4))
                period.is_complete = False

    def add_outcome(self, placement: str, item_id: str, outcome: ItemCounts) -> None:
        outcomes = self.periods[0].placements.setdefault(placement, _PlacementPeriod()).outcomes
        if item_id in outcomes or len(outcomes) < MAX_PLACEMENT_ITEMS:
            outcomes.setdefault(item_id, ItemCounts()).add_counts(outcome)
        else:
            self.periods[0].is_complete = False

    def subtract_revenue(
        self, placement: str, item_id: str, currency: str, amount: float, purchase_time: int
    ) -> None:
        """Subtract a refund in the period of its purchase, unless that period has expired."""
        for period in self.periods:
            if period.start is None or period.start <= purchase_time:
                outcome = period.placements.get(placement, _PlacementPeriod()).outcomes.get(item_id)
                if outcome and currency in outcome.revenue:
                    outcome.revenue[currency] = max(outcome.revenue[currency] - amount, 0.0)
                return

    def advance_time(self, now: int) -> bool:
        """Start a new period if the current one has ended at `now`. Return whether the state changed."""
        current = self.periods[0]
        if current.start is None or now < current.start - PERIOD_MS:
            current.start = now
        elif now - current.start >= PERIOD_MS:
            self.periods = [_Period(now), current]
        else:
            return False
        return True

    def _iter_placement_periods(self, placement: str | None) -> Iterator[_PlacementPeriod]:
        for period in self.periods:
            yield from (counts for name, counts in period.placements.items() if placement in (None, name))
