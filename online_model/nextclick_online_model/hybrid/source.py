"""Interface of the hybrid's optional sources, which add candidates and ranker features."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.sessions import Queries


class SourceOutput(NamedTuple):
    """The scores of `candidates` are added to the priors that select the candidate set.

    `compute_features(first, items)` returns features [n, F, C] for `items` [n, C], starting at query `first`.
    It must be thread-safe. All-zero features must be equivalent to no output.
    """

    candidates: RankedItems | None
    compute_features: Callable[[int, Array], Array]


class CandidateSource(Protocol):
    feature_count: int

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        """Return None, at no further cost, if `metadata` or `queries` lack the data that this source needs."""
