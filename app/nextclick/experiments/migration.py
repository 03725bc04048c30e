"""Reads the results of format 1: one blob with all visitors, and revenue as a counter without a currency."""

from typing import Any

import msgspec
from msgspec import Struct

from nextclick.experiments.attribution import OVERALL, ExperimentState, ExperimentVisitor
from nextclick.experiments.counts import ExperimentCounts
from nextclick.experiments.spending import UNCAPPED_BUCKET, SpendingBucket, SpendingHistogram
from nextclick.experiments.totals import CountType, Totals
from nextclick.experiments.verdicts import format_verdicts
from nextclick.settings.variants import Variant

_REVENUE_INDEX = 6


class _Format1Counts(ExperimentCounts):
    impressions: int = 0


class _Format1Results(Struct):
    variants: dict[str, Variant]
    attribution: str
    counts: _Format1Counts
    visitors: list[tuple[int, ExperimentVisitor]]
    earlier: list[dict[str, Any]]


def migrate_results(
    data: bytes,
) -> tuple[ExperimentState, dict[int, ExperimentVisitor], list[dict[str, Any]]]:
    """Return the running experiment, its visitors and the archived reports."""
    stored = msgspec.msgpack.decode(data, type=_Format1Results)
    counts = msgspec.convert(stored.counts, ExperimentCounts, from_attributes=True)
    for _, visitor in stored.visitors:
        variant = counts.variants[visitor.variant]
        for scope, visitor_counts in {OVERALL: visitor.overall, **visitor.placements}.items():
            if amount := visitor_counts.pop(_REVENUE_INDEX):
                totals = variant.overall if scope == OVERALL else variant.placements[scope]
                visitor.spending[scope] = {"": amount}
                totals.spending.setdefault("", SpendingHistogram()).replace_amount(0, amount)
    placements = [totals for variant in counts.variants.values() for totals in variant.placements.values()]
    # Impressions were counted over all placements. A response that was shown and not clicked certainly had one.
    all_have_impressions = stored.counts.impressions >= sum(
        totals.sums[CountType.SHOWN] for totals in placements
    )
    for totals in placements:
        clicked = 0 if all_have_impressions else totals.sums[CountType.CLICKED]
        totals.impressions = int(totals.sums[CountType.SHOWN] - clicked)
    for totals in [*placements, *(variant.overall for variant in counts.variants.values())]:
        _migrate_revenue(totals)
    state = ExperimentState(0, stored.variants, stored.attribution, counts)
    return state, dict(stored.visitors), list(map(_migrate_report, stored.earlier))


def _migrate_revenue(totals: Totals) -> None:
    """Move the revenue that no stored visitor accounts for into the uncapped bucket."""
    histogram = totals.spending.get("", SpendingHistogram())
    total, square_total = histogram.compute_moments()
    remainder = SpendingBucket(
        int(totals.sums[CountType.BUYERS]) - histogram.spender_count,
        totals.sums.pop(_REVENUE_INDEX) - total,
        max(2 * totals.half_products.pop(_REVENUE_INDEX)[_REVENUE_INDEX] - square_total, 0),
    )
    totals.half_products = [row[:_REVENUE_INDEX] for row in totals.half_products]
    if round(remainder.total, 6):
        totals.spending.setdefault("", histogram).buckets[UNCAPPED_BUCKET] = remainder


def _migrate_report(report: dict[str, Any]) -> dict[str, Any]:
    served = [row for row in report["variants"] if not row["shadow"]]
    for row in served:
        others = [other["variant"] for other in served if other is not row]
        row["beats"] = {metric: others if metric in row["wins"] else [] for metric in report["winners"]}
        for entry in (row, *row["placements"]):
            entry["click_through_of"] = report["click_through_of"]
            entry["revenue_by_currency"] = {"": entry["revenue"]} if entry["revenue"] else {}
    return report | {"currency": "", "verdicts": format_verdicts(served, not report["split_is_off"])}
