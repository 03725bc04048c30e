"""Builds the JSON experiment report for `nextclick results` and the dashboard."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from nextclick.experiments import statistics
from nextclick.experiments.counts import ExperimentCounts, VariantCounts
from nextclick.experiments.rates import RateEstimator, Rates
from nextclick.experiments.records import ShadowScore
from nextclick.experiments.totals import CountType
from nextclick.experiments.verdicts import METRIC_NAMES, NO_COMPARISON, format_verdicts
from nextclick.settings.variants import Variant, compute_traffic_shares

METRICS = tuple(METRIC_NAMES)
UNRELIABLE_WARNING = (
    "These results are unreliable: nextclick 0.2.0 on Kafka counted returning visitors again, and lost their "
    "attribution. Rename a variant to start a new experiment."
)

ReportRow = dict[str, Any]


def build_report(counts: ExperimentCounts, variants: Mapping[str, Variant], attribution: str) -> ReportRow:
    """Build the report of `counts`. Without `variants`, views are not recorded, so per-visitor metrics are None."""
    shares, has_variants = compute_traffic_shares(variants), bool(variants)
    groups, estimator = {name: counts.variants[name] for name in shares}, RateEstimator(counts, has_variants)
    rates = {name: estimator.estimate_rates(group, None) for name, group in groups.items()}
    has_ratio_mismatch = statistics.has_sample_ratio_mismatch(
        [group.visitors for group in groups.values()], [*shares.values()]
    )
    comparisons, baseline, rows = len(METRICS) * math.comb(len(shares), 2), next(iter(shares)), []
    for name, group in groups.items():
        beats = {
            metric: [] if has_ratio_mismatch else _find_beaten_variants(name, rates, metric, comparisons)
            for metric in METRICS
        }
        rival_count = sum(bool(other.visitors) for other in groups.values()) - 1
        row = {
            "variant": name,
            "shadow": False,
            "share": shares[name],
            "visitors": group.visitors if has_variants else None,
            **_summarize_totals(estimator, group, None),
            **_sum_attributed(estimator, group),
            "refunded": round(group.refunded.get(estimator.currency, 0.0), 6),
            "lift": None if name == baseline else _compute_lifts(rates[name], rates[baseline], comparisons),
            "beats": beats,
            "wins": [metric for metric, beaten in beats.items() if 0 < len(beaten) == rival_count],
            "placements": [
                {"placement": placement} | _summarize_totals(estimator, group, placement)
                for placement in sorted(group.placements)
            ],
        }
        rows.append(row)
    shadows = [
        _build_shadow_row(name, counts.shadows.get(name, ShadowScore()))
        for name, variant in variants.items()
        if variant.shadow
    ]
    report = {
        "baseline": baseline,
        "attribution": attribution,
        "first_click": counts.first_click,
        "last_click": counts.last_click,
        "click_through_of": estimator.format_basis(None),
        "currency": estimator.currency,
        "variants": rows + shadows,
        "winners": {
            metric: next((row["variant"] for row in rows if metric in row["wins"]), None)
            for metric in METRICS
        },
        "verdicts": format_verdicts(rows, not has_ratio_mismatch),
        "split_is_off": has_ratio_mismatch,
        "warnings": list(_iter_warnings(counts, shares, has_ratio_mismatch, estimator.currencies)),
    }
    return mark_report_unreliable(report) if counts.is_unreliable else report


def mark_report_unreliable(report: ReportRow) -> ReportRow:
    """Return `report` with a warning and without winners."""
    no_wins = {"wins": [], "beats": {metric: [] for metric in METRICS}}
    return report | {
        "variants": [row if row["shadow"] else row | no_wins for row in report["variants"]],
        "winners": dict.fromkeys(METRICS),
        "verdicts": report["verdicts"] and [NO_COMPARISON],
        "warnings": [UNRELIABLE_WARNING, *report["warnings"]],
    }


def _summarize_totals(estimator: RateEstimator, group: VariantCounts, placement: str | None) -> ReportRow:
    totals = group.overall if placement is None else group.placements[placement]
    rates = estimator.estimate_rates(group, placement)
    row: ReportRow = {count.name.lower(): int(totals.sums[count]) for count in CountType}
    if not rates["conversion"]:
        row["buyers"] = None
    revenue = {currency: round(value.compute_moments()[0], 6) for currency, value in totals.spending.items()}
    row |= {
        "revenue": revenue.get(estimator.currency, 0.0),
        "revenue_by_currency": dict(sorted(revenue.items())),
    }
    row["click_through_of"] = estimator.format_basis(placement)
    for metric, rate in rates.items():
        is_amount = metric == "revenue_per_visitor"
        row[metric] = rate and {"mean": rate.mean, **statistics.compute_interval(rate, is_amount)._asdict()}
    if estimate := row["revenue_per_visitor"]:
        cap = estimator.get_cap(placement)
        estimate |= {"cap": cap if cap < math.inf else None, "uncapped_mean": row["revenue"] / group.visitors}
    return row


def _sum_attributed(estimator: RateEstimator, group: VariantCounts) -> ReportRow:
    placements = group.placements.values()
    revenue = sum(estimator.get_spending(totals).compute_moments()[0] for totals in placements)
    return {
        "attributed_carts": int(sum(totals.sums[CountType.CARTS] for totals in placements)),
        "attributed_purchases": int(sum(totals.sums[CountType.PURCHASES] for totals in placements)),
        "attributed_revenue": round(float(revenue), 6),
    }


def _compute_lifts(rates: Rates, baseline: Rates, comparisons: int) -> ReportRow:
    lifts: ReportRow = dict.fromkeys(METRICS)
    for metric in METRICS:
        if (rate := rates[metric]) and (base := baseline[metric]):
            mean = rate.mean / base.mean - 1 if base.mean else None
            lifts[metric] = {
                "mean": mean,
                **statistics.compute_lift_interval(rate, base, comparisons)._asdict(),
            }
    return lifts


def _find_beaten_variants(name: str, rates: Mapping[str, Rates], metric: str, comparisons: int) -> list[str]:
    """Return the variants whose `metric` is significantly lower than that of the variant `name`."""
    rate = rates[name][metric]
    return [
        other
        for other, other_rates in rates.items()
        if rate
        and other != name
        and (other_rate := other_rates[metric])
        and (statistics.compute_lift_interval(rate, other_rate, comparisons).low or 0) > 0
    ]


def _build_shadow_row(name: str, score: ShadowScore) -> ReportRow:
    targets = score.targets
    return {"variant": name, "shadow": True, "visitors": 0, "clicked": 0, "purchases": 0} | {
        "targets": targets,
        "hit_rate": score.hits / targets if targets else None,
        "shown_hit_rate": score.shown_hits / targets if targets else None,
    }


def _iter_warnings(
    counts: ExperimentCounts, shares: Mapping[str, float], has_ratio_mismatch: bool, currencies: list[str]
) -> Iterator[str]:
    if has_ratio_mismatch:
        visitors = sum(group.visitors for group in counts.variants.values())
        observed = ", ".join(
            f"{name} has {counts.variants[name].visitors / visitors:.1%} for {share:.1%}"
            for name, share in shares.items()
        )
        yield (
            f"The split is not the configured one: {observed}. Some variant's events are being lost or added, "
            "so no winner is named."
        )
    if counts.foreign_answers:
        yield (
            f"{counts.foreign_answers:,} clicks and impressions name an answer that their visitor's variant did "
            "not make, and are not credited. Ask with the visitor_id that the clicks carry."
        )
    if counts.unknown_ids:
        yield f"{counts.unknown_ids:,} recommendation ids are not the `id` of an answer, and are not credited."
    if counts.dropped_visitors:
        yield (
            f"{counts.dropped_visitors:,} visitors were evicted at the visitor limit, and count twice if they came "
            "back. Shorten `retention`."
        )
    if len(currencies) > 1:
        main, *others = (currency or "no stated currency" for currency in currencies)
        yield (
            f"Currencies are never added. Rates and attributed revenue cover the purchases in {main}; "
            f"those in {', '.join(others)} are only in the revenue totals."
        )
    if counts.unpriced_purchases:
        yield f"{counts.unpriced_purchases:,} purchases have no readable price or currency, and add no revenue."
    if counts.unmatched_refunds:
        yield (
            f"{counts.unmatched_refunds:,} refunds match no purchase of this experiment, and are not subtracted. "
            "Send the purchase's order_id with each."
        )
