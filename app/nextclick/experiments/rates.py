"""Estimates click-through, conversion and revenue per visitor from an experiment's counts."""

from collections import Counter
from collections.abc import Iterable

from nextclick.experiments.counts import ExperimentCounts, VariantCounts
from nextclick.experiments.records import REQUEST_PLACEMENT
from nextclick.experiments.spending import SpendingHistogram, select_cap
from nextclick.experiments.statistics import RateEstimate
from nextclick.experiments.totals import CountType, Totals

# Impressions are a placement's basis once there is at least this many per click-through. With fewer, most shown
# responses would be known only from their click.
MIN_IMPRESSIONS_PER_CLICK = 0.5

Rates = dict[str, RateEstimate | None]


class RateEstimator:
    """Selects the click-through bases, the currency and the spending caps, which all variants share."""

    def __init__(self, counts: ExperimentCounts, per_visitor: bool) -> None:
        self._groups, self._per_visitor = list(counts.variants.values()), per_visitor
        names = sorted({name for group in self._groups for name in group.placements})
        self.bases = {name: self._select_basis(name) for name in names}
        # A placement without impressions and click-throughs is presumed not to be displayed, if others are.
        displayed = [name for name in names if self._sum_count(name, CountType.SHOWN)] or names
        self._overall_bases = {name: basis for name in displayed if (basis := self.bases[name]) is not None}
        spenders = Counter[str]()
        for group in self._groups:
            spenders.update({key: value.spender_count for key, value in group.overall.spending.items()})
        self.currencies = sorted(spenders, key=lambda currency: (-spenders[currency], currency))
        self.currency = self.currencies[0] if spenders else ""

    def format_basis(self, placement: str | None) -> str | None:
        """Return `shown`, `answers`, `mixed`, or None if click-through cannot be computed."""
        bases = set(self._overall_bases.values()) if placement is None else {self.bases[placement]}
        names = [basis.name.lower() for basis in bases if basis is not None]
        return "mixed" if len(names) > 1 else next(iter(names), None)

    def get_cap(self, placement: str | None) -> float:
        return select_cap(self.get_spending(totals) for totals in self._iter_totals(placement))

    def get_spending(self, totals: Totals) -> SpendingHistogram:
        return totals.spending.get(self.currency, SpendingHistogram())

    def estimate_rates(self, group: VariantCounts, placement: str | None) -> Rates:
        totals, visitors = group.overall if placement is None else group.placements[placement], group.visitors
        rates: Rates = {
            "click_through": RateEstimate.from_click_through(
                self._get_ratio_parts(group, placement), visitors
            ),
            "conversion": None,
            "revenue_per_visitor": None,
        }
        if self._per_visitor and visitors:
            buyers, spending = totals.sums[CountType.BUYERS], self.get_spending(totals)
            rates["conversion"] = RateEstimate.from_moments(buyers, buyers, visitors, buyers)
            rates["revenue_per_visitor"] = RateEstimate.from_moments(
                *spending.compute_moments(self.get_cap(placement)), visitors, spending.spender_count
            )
        return rates

    def _get_ratio_parts(self, group: VariantCounts, placement: str | None) -> list[tuple[Totals, CountType]]:
        bases = self._overall_bases if placement is None else {placement: self.bases[placement]}
        parts = [
            (group.placements[name], basis)
            for name, basis in bases.items()
            if basis is not None and name in group.placements
        ]
        # The overall totals have the covariance between placements, but only for a single basis.
        if placement is None and len({basis for _, basis in parts}) == 1:
            counts = (CountType.CLICKED, parts[0][1])
            if all(
                sum(part.sums[count] for part, _ in parts) == group.overall.sums[count] for count in counts
            ):
                return [(group.overall, parts[0][1])]
        return parts

    def _select_basis(self, placement: str) -> CountType | None:
        impressions = sum(totals.impressions for totals in self._iter_totals(placement))
        if impressions and impressions >= MIN_IMPRESSIONS_PER_CLICK * self._sum_count(
            placement, CountType.CLICKED
        ):
            return CountType.SHOWN
        # Responses to requests are not counted per visitor.
        has_answers = placement != REQUEST_PLACEMENT and self._sum_count(placement, CountType.ANSWERS)
        return CountType.ANSWERS if has_answers else None

    def _sum_count(self, placement: str, count: CountType) -> float:
        return sum(totals.sums[count] for totals in self._iter_totals(placement))

    def _iter_totals(self, placement: str | None) -> Iterable[Totals]:
        if placement is None:
            return (group.overall for group in self._groups)
        return (group.placements[placement] for group in self._groups if placement in group.placements)
