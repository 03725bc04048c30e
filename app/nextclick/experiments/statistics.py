"""Anytime-valid confidence intervals and tests, with visitors as the independent units.

The intervals are asymptotic confidence sequences from a normal mixture. The sample ratio test is the Bayes
factor of a Dirichlet prior against the configured shares.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nextclick.experiments.totals import CountType, Totals

ERROR_RATE = 0.05
SAMPLE_RATIO_ERROR_RATE = 0.001
# With fewer clicks or buyers, the normal approximation is too poor for an interval.
MIN_EVENTS = 30
# The mixture's prior weight, in visitors. Intervals are relatively tightest at ten times this sample size.
_MIXTURE_VISITORS = 250
_SAMPLE_RATIO_PRIOR_VISITORS = 100


class RateEstimate(NamedTuple):
    """`variance` is per visitor. `events` is the effective event count, which is compared with `MIN_EVENTS`."""

    mean: float
    variance: float
    visitors: int
    events: float

    @classmethod
    def from_moments(cls, total: float, square_total: float, visitors: int, events: float) -> RateEstimate:
        mean = total / visitors
        return cls(mean, max(square_total / visitors - mean**2, 0), visitors, events)

    @classmethod
    def from_click_through(
        cls, parts: Sequence[tuple[Totals, CountType]], visitors: int
    ) -> RateEstimate | None:
        """Estimate the clicked responses over the sum of each part's denominator, by the delta method.

        The covariance between `parts` is unknown, so the variance is its Cauchy-Schwarz upper bound.
        """
        clicked = CountType.CLICKED
        if not (denominator := sum(totals.sums[basis] for totals, basis in parts)):
            return None
        numerator = sum(totals.sums[clicked] for totals, _ in parts)
        mean, residual_norm, click_norm = numerator / denominator, 0.0, 0.0
        for totals, basis in parts:
            product = totals.get_product_sum
            residuals = (
                product(clicked, clicked)
                - 2 * mean * product(clicked, basis)
                + mean**2 * product(basis, basis)
            )
            residual_norm += math.sqrt(max(residuals, 0))
            click_norm += math.sqrt(product(clicked, clicked))
        # Kish effective sample size: a thousand clicks by one visitor count as one.
        effective_count = round((numerator / (click_norm or 1)) ** 2, 6)
        return cls(mean, residual_norm**2 * visitors / denominator**2, visitors, effective_count)


class ConfidenceBounds(NamedTuple):
    """`low` or `high` is None while the data do not bound that side."""

    low: float | None = None
    high: float | None = None


def compute_interval(rate: RateEstimate, is_amount: bool = False) -> ConfidenceBounds:
    """Return bounds for a fraction, or with `is_amount` for a right-skewed amount, on a logarithmic scale."""
    if rate.events < MIN_EVENTS:
        return ConfidenceBounds()
    radius = _compute_critical_value(rate.visitors, ERROR_RATE) * math.sqrt(rate.variance / rate.visitors)
    if is_amount:
        factor = math.exp(radius / rate.mean) if rate.mean > 0 else 1
        return ConfidenceBounds(rate.mean / factor, rate.mean * factor)
    return ConfidenceBounds(max(rate.mean - radius, 0), min(rate.mean + radius, max(rate.mean, 1)))


def compute_lift_interval(rate: RateEstimate, baseline: RateEstimate, comparisons: int) -> ConfidenceBounds:
    """Return Fieller's bounds for `rate / baseline - 1`, at 95% jointly over all `comparisons` and all times."""
    if rate.events + baseline.events < MIN_EVENTS or min(rate.visitors, baseline.visitors) < MIN_EVENTS:
        return ConfidenceBounds()
    visitors = rate.visitors + baseline.visitors
    pooled = (rate.variance * rate.visitors + baseline.variance * baseline.visitors) / visitors
    squared = (
        _compute_critical_value(2 * rate.visitors * baseline.visitors / visitors, ERROR_RATE / comparisons)
        ** 2
    )
    # Floor at the pooled variance, or a small variant without buyers would have zero variance.
    rate_term, baseline_term = (
        squared * max(side.variance, pooled) / side.visitors for side in (rate, baseline)
    )
    # The confidence set of ratios r is a r² - 2 b r + c <= 0.
    a, b, c = baseline.mean**2 - baseline_term, rate.mean * baseline.mean, rate.mean**2 - rate_term
    root = math.sqrt(max(b * b - a * c, 0))
    low = c / (b + root) if c > 0 and b + root > 0 else 0
    return ConfidenceBounds(low - 1, (b + root) / a - 1 if a > 0 else None)


def has_sample_ratio_mismatch(visitors: Sequence[int], shares: Sequence[float]) -> bool:
    log_factor = math.lgamma(_SAMPLE_RATIO_PRIOR_VISITORS) - math.lgamma(
        _SAMPLE_RATIO_PRIOR_VISITORS + sum(visitors)
    )
    for count, share in zip(visitors, shares, strict=True):
        if share:
            prior = share * _SAMPLE_RATIO_PRIOR_VISITORS
            log_factor += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(share)
    return log_factor > -math.log(SAMPLE_RATIO_ERROR_RATE)


def _compute_critical_value(visitors: float, error_rate: float) -> float:
    """Return the sequence's radius in standard errors, the analogue of 1.96 for a fixed-sample interval."""
    ratio = visitors / _MIXTURE_VISITORS
    return math.sqrt((1 + 1 / ratio) * (math.log1p(ratio) - 2 * math.log(error_rate)))
