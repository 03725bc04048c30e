"""Item attributes, content features and mined patterns, as passed to models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.sessions import Queries

RETRIEVED_PATTERNS = 12
_UNKNOWN: Array = np.empty(0)


@dataclass(frozen=True)
class PatternTable:
    """The compact patterns of all attributes, over value indices.

    `nodes` [P, 4] is padded with -1, and `adjacency` is [P, 4, 4]. `find_nearest(values [T, M], offsets)`
    returns pattern rows [T, M, RETRIEVED_PATTERNS], or -1, for the prefix that ends at each click.
    """

    nodes: Array
    adjacency: Array
    supports: Array
    min_support: int
    find_nearest: Callable[[Array, Array], Array]

    def retrieve_patterns(self, queries: Queries) -> Array:
        return self.find_nearest(queries.values, queries.sessions.offsets)


def _find_no_patterns(values: Array, offsets: Array) -> Array:
    return np.empty((*values.shape, 0), np.int32)


NO_PATTERNS = PatternTable(
    np.empty((0, 4), np.int32), np.empty((0, 4, 4), np.bool_), np.empty(0, np.int32), 2, _find_no_patterns
)


@dataclass(frozen=True)
class ItemMetadata:
    """`item_values` [items, attributes] holds value indices below `value_count`, or -1 if unknown.

    `item_features` [items, width] holds title words and the attribute values absent from `item_values`, in the
    same index space and padded with -1. `clicked` [items] is false for items without clicks. The last
    `unmined_clicks` learned clicks are not yet counted in `patterns`.
    """

    item_values: Array
    value_count: int = 0
    patterns: PatternTable = NO_PATTERNS
    item_features: Array = field(default_factory=lambda: _UNKNOWN)
    clicked: Array = field(default_factory=lambda: _UNKNOWN)
    unmined_clicks: int = 0
    item_ids: Sequence[str] = ()
    item_indices: Mapping[str, int] = field(default_factory=dict)
    # "attribute\0value" per value index. Title words have an empty attribute.
    value_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.item_features is _UNKNOWN:
            object.__setattr__(self, "item_features", np.empty((self.item_count, 0), np.int32))
        if self.clicked is _UNKNOWN:
            object.__setattr__(self, "clicked", np.ones(self.item_count, np.bool_))

    @property
    def item_count(self) -> int:
        return len(self.item_values)
