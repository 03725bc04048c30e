"""Composes item vectors from embedding table rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import TensorLike

# Maps value indices [n] to their embeddings [n, d].
EmbeddingLookup = Callable[[TensorLike], TensorLike]
_FEATURES_WEIGHT = 2.0
_MIN_CONTENT_FEATURES = 3


class EmbeddingBag(NamedTuple):
    """The `indices` [n, width], padded with -1, to sum for each of n vectors, and the `weights` [n] of the sums."""

    table: str
    indices: TensorLike
    weights: TensorLike


def has_enough_features(item_features: TensorLike) -> TensorLike:
    """Return whether each item has enough words and tags to be distinguished without its id embedding."""
    return (item_features >= 0).sum(-1) >= _MIN_CONTENT_FEATURES


def get_embedding_indices(items: Array, metadata: ItemMetadata) -> tuple[Array, Array, Array]:
    """Return the index arguments of `build_item_bags`. Items without clicks get -1, as they have no id embedding."""
    id_indices = np.where(metadata.clicked.take(items), items, -1).astype(np.int32)
    return id_indices, metadata.item_values.take(items, 0), metadata.item_features.take(items, 0)


def build_item_bags(
    ops: Ops, id_indices: TensorLike, item_values: TensorLike, item_features: TensorLike
) -> list[EmbeddingBag]:
    """Return the bags that sum to each item's vector: its id embedding (none for -1), attribute values and
    features.

    A new item therefore starts near items with the same values. Features are normalised by their count, so
    title length does not affect their weight.
    """
    ones = ops.cast_to_float32(id_indices >= -1)
    bags = [EmbeddingBag("items", id_indices[..., None], ones)]
    if item_values.shape[-1]:
        bags.append(EmbeddingBag("values", item_values, ones))
    if item_features.shape[-1]:
        counts = ops.cast_to_float32((item_features >= 0).sum(-1)).clip(1)
        bags.append(EmbeddingBag("values", item_features, _FEATURES_WEIGHT / counts**0.5))
    return bags
