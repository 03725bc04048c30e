"""Adapts a plugin model to a candidate source of the hybrid."""

from functools import partial

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import PLUGIN_MODEL, RankedItems
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.hybrid.source import SourceOutput
from nextclick_online_model.models.base import Model

_FEATURES = 3
LISTED, RECIPROCAL_RANK, SCORE = range(_FEATURES)
_DEPTH = 20
_BOOST = 3.0


class PluginSource:
    feature_count = _FEATURES

    def __init__(self, model: Model) -> None:
        self.model = model

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput:
        found = self.model.score_candidates(queries, metadata, _DEPTH, allowed_mask)
        best = found.select_top_k(_DEPTH, np.empty(0, np.int32), allowed_mask)
        # Drop fallback items, which the plugin did not return, and unknown session items, which the pool already
        # has.
        chosen = (best.items[:, :, None] == found.items[:, None, :]).any(axis=2) & (
            best.items < metadata.item_count
        )
        best.items[~chosen] = -1
        candidates = RankedItems.create_empty(len(queries), _DEPTH)
        candidates.items[:], candidates.reasons[:] = best.items, PLUGIN_MODEL
        candidates.scores[:] = _BOOST / np.sqrt(np.arange(1, _DEPTH + 1))
        return SourceOutput(candidates, partial(_compute_features, best))


def _compute_features(best: RankedItems, first: int, items: Array) -> Array:
    out = np.zeros((len(items), _FEATURES, items.shape[1]), np.float32)
    best = best.select_rows(slice(first, first + len(items)))
    rows, columns, ranks = (
        (items[:, :, None] == best.items[:, None, :]) & (items >= 0)[:, :, None]
    ).nonzero()
    out[rows, LISTED, columns] = 1
    out[rows, RECIPROCAL_RANK, columns] = 2 / (1 + ranks)
    # Plugin scores have an arbitrary scale.
    out[rows, SCORE, columns] = best.scores[rows, ranks] / (np.abs(best.scores).max(axis=1)[rows] + 1e-30)
    return out
