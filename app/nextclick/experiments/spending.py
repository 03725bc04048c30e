"""The distribution of spending over visitors, from which a mean can be computed under any cap."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

# At most this fraction of the spenders lies above the cap.
CAPPED_FRACTION = 0.05
# Bucket i holds the amounts in (BUCKET_EDGES[i - 1], BUCKET_EDGES[i]].
BUCKET_EDGES = [
    *(float(f"{mantissa}e{exponent}") for exponent in range(-2, 15) for mantissa in (1, 1.5, 2, 3, 5, 7)),
    math.inf,
]
# Format 1 kept only the moments of expired visitors' spending, so that bucket is never capped.
UNCAPPED_BUCKET = -1
# Smaller amounts are the rounding error of a full refund.
MIN_AMOUNT = 1e-6


class SpendingBucket(Struct, array_like=True, gc=False):
    count: int = 0
    total: float = 0.0
    square_total: float = 0.0


class SpendingHistogram(Struct, array_like=True):
    """One entry for each visitor with net spending in one currency."""

    buckets: dict[int, SpendingBucket] = {}

    @property
    def spender_count(self) -> int:
        return sum(bucket.count for bucket in self.buckets.values())

    def replace_amount(self, old: float, new: float) -> None:
        """Change one visitor's spending from `old` to `new`."""
        for amount, sign in ((old, -1), (new, 1)):
            if amount >= MIN_AMOUNT:
                bucket = self.buckets.setdefault(index := bisect_left(BUCKET_EDGES, amount), SpendingBucket())
                bucket.count += sign
                bucket.total += sign * amount
                bucket.square_total += sign * amount * amount
                if not bucket.count:
                    del self.buckets[index]

    def compute_moments(self, cap: float = math.inf) -> tuple[float, float]:
        """Return the sum and the sum of squares of `min(amount, cap)`. `cap` must be one of `BUCKET_EDGES`."""
        total = square_total = 0.0
        for index, bucket in self.buckets.items():
            is_capped = index != UNCAPPED_BUCKET and BUCKET_EDGES[index] > cap
            total += bucket.count * cap if is_capped else bucket.total
            square_total += bucket.count * cap * cap if is_capped else bucket.square_total
        return total, square_total


def select_cap(histograms: Iterable[SpendingHistogram]) -> float:
    """Return the lowest bucket edge that at most `CAPPED_FRACTION` of the pooled spenders exceed."""
    counts = Counter[int]()
    for histogram in histograms:
        counts.update({index: bucket.count for index, bucket in histogram.buckets.items()})
    counts.pop(UNCAPPED_BUCKET, None)
    remaining = CAPPED_FRACTION * counts.total()
    for index in sorted(counts, reverse=True):
        if (remaining := remaining - counts[index]) < 0:
            return BUCKET_EDGES[index]
    return math.inf
