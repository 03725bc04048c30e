"""An experiment's aggregate counts. They contain no per-visitor data."""

from msgspec import Struct, field

from nextclick.experiments.records import ShadowScore
from nextclick.experiments.totals import Totals


class VariantCounts(Struct):
    visitors: int = 0
    # Totals over all events of the variant's visitors.
    overall: Totals = field(default_factory=Totals)
    # Per placement. Carts, purchases and revenue include only those attributed to a click on it.
    placements: dict[str, Totals] = {}
    # By currency.
    refunded: dict[str, float] = {}


class ExperimentCounts(Struct):
    variants: dict[str, VariantCounts] = {}
    shadows: dict[str, ShadowScore] = {}
    first_click: int | None = None
    last_click: int | None = None
    unknown_ids: int = 0
    # Clicks and impressions whose `recommendation_id` is from a variant other than the visitor's.
    foreign_answers: int = 0
    dropped_visitors: int = 0
    currencies: set[str] = set()
    unpriced_purchases: int = 0
    unmatched_refunds: int = 0
    # Set for counts that release 0.2.0 accumulated on Kafka.
    is_unreliable: bool = False
