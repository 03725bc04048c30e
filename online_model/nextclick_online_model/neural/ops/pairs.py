"""Sparse (row, source) index pairs, for attention without padding."""

from typing import Any, NamedTuple

# A numpy array or a torch tensor. Networks use only their common API: arithmetic, slicing, `reshape` and `sum`.
TensorLike = Any


class AttentionPairs(NamedTuple):
    """In pair p, row `rows[p]` attends to source `sources[p]`. `codes[p]` is their relation or distance."""

    rows: TensorLike
    sources: TensorLike
    codes: TensorLike
    row_count: int
