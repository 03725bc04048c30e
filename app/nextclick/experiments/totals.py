"""Running sums and cross-products over visitors, from which the between-visitor variance is computed."""

from enum import IntEnum

from msgspec import Struct, field

from nextclick.experiments.spending import SpendingHistogram


class CountType(IntEnum):
    """The index of each per-visitor counter."""

    ANSWERS = 0
    SHOWN = 1  # responses with an impression or a click
    CLICKED = 2
    CARTS = 3
    PURCHASES = 4
    BUYERS = 5


def create_zero_counts() -> list[float]:
    return [0] * len(CountType)


class Totals(Struct, array_like=True):
    sums: list[float] = field(default_factory=create_zero_counts)
    # Each sum of products is split between entries [i][j] and [j][i].
    half_products: list[list[float]] = field(
        default_factory=lambda: [create_zero_counts() for _ in CountType]
    )
    # By currency. The key of an unknown currency is "".
    spending: dict[str, SpendingHistogram] = {}
    # Impression events of a placement, including repeated ones.
    impressions: int = 0

    def increment_count(self, visitor_counts: list[float], count: CountType, amount: float = 1) -> None:
        """Add `amount` to `visitor_counts[count]`, and update the sums and cross-products."""
        halves = [
            half + amount * value
            for half, value in zip(self.half_products[count], visitor_counts, strict=True)
        ]
        halves[count] += amount * amount / 2
        self.half_products[count] = halves
        self.sums[count] += amount
        visitor_counts[count] += amount

    def get_product_sum(self, first: CountType, second: CountType) -> float:
        """Return the sum over visitors of count `first` times count `second`."""
        return self.half_products[first][second] + self.half_products[second][first]
