"""Content-based candidate source, which lets items without clicks be recommended."""

from functools import partial

import numpy as np

from nextclick_online_model.arrays import Array, StateDict
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import Popularity
from nextclick_online_model.data.ranking import SIMILAR_CONTENT, RankedItems
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.hybrid.content_index import (
    SIMILARITY_COUNT,
    ContentIndex,
    Postings,
    add_similarities,
    search_similar_items,
)
from nextclick_online_model.hybrid.pool import ALL_ITEMS, get_filtered_items
from nextclick_online_model.hybrid.source import SourceOutput

_CANDIDATE_COUNT = 30
_BOOST = 4.0
_FEATURE_SCALE = 3.0
# Items added since the index was built are compared with every query. Above this count, they are indexed.
_MAX_UNINDEXED = 128
# An update of more than this fraction of the items changes the term weights, so the whole index is rebuilt.
_REBUILD_FRACTION = 0.05


class ContentSource:
    feature_count = SIMILARITY_COUNT

    def __init__(self, popularity: Popularity) -> None:
        self._popularity = popularity
        self._cached_index: tuple[Array, ContentIndex] | None = None
        self._unindexed = np.empty(0, np.int32)

    @staticmethod
    def has_content_features(metadata: ItemMetadata) -> bool:
        """Return whether items have several content columns.

        A single attribute cannot distinguish items with the same value, and is already a ranker feature.
        """
        return metadata.item_values.shape[1] + metadata.item_features.shape[1] > 1

    def _get_index(self, metadata: ItemMetadata) -> ContentIndex:
        """Return the index, building it on first use and whenever `bestsellers` is re-sorted."""
        bestsellers = self._popularity.bestsellers
        if self._cached_index is None or self._cached_index[0] is not bestsellers:
            self._cached_index, self._unindexed = (
                (bestsellers, ContentIndex.from_metadata(metadata, bestsellers)),
                self._unindexed[:0],
            )
        return self._cached_index[1]

    def add_items(self, items: Array, metadata: ItemMetadata) -> None:
        if self._cached_index is None or len(items) > max(
            _MAX_UNINDEXED, _REBUILD_FRACTION * metadata.item_count
        ):
            self._cached_index = None
            return
        bestsellers, index = self._cached_index[0], self._cached_index[1].add_items(items, metadata)
        self._unindexed = np.union1d(self._unindexed, items).astype(np.int32)
        if len(self._unindexed) > _MAX_UNINDEXED:
            index, self._unindexed = index.rebuild_new_postings(metadata, bestsellers), self._unindexed[:0]
        self._cached_index = bestsellers, index

    def get_serving_state(self, metadata: ItemMetadata) -> StateDict:
        if not self.has_content_features(metadata):
            return {}
        return self._get_index(metadata).get_state_dict() | {"unindexed": self._unindexed}

    def load_state_dict(self, state: StateDict) -> None:
        """Load the output of `get_serving_state`, after the popularity lists."""
        if state:
            self._cached_index = self._popularity.bestsellers, ContentIndex.from_state_dict(state)
            self._unindexed = state["unindexed"]

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        if not self.has_content_features(metadata):
            return None
        index = self._get_index(metadata)
        found = _search_index(queries, slice(None), index, index.clicked, allowed_mask, _CANDIDATE_COUNT)
        found.scores[:] *= _BOOST
        return SourceOutput(found, partial(_compute_features, queries, index))

    def search_clicked_items(
        self, queries: Queries, metadata: ItemMetadata, count: int, allowed_mask: Array
    ) -> RankedItems:
        index = self._get_index(metadata)
        return _search_index(queries, slice(None), index, index.clicked, allowed_mask, count)

    def search_new_items(
        self, queries: Queries, rows: slice, metadata: ItemMetadata, allowed_mask: Array, count: int
    ) -> Array:
        """Return allowed items without clicks, [rows, n], padded with -1. Unindexed items are always included."""
        index, counted = self._get_index(metadata), self._popularity.counted
        size = rows.stop - rows.start
        if not len(index.new.items) and not len(self._unindexed):
            return np.empty((size, 0), np.int32)
        if len(filtered_items := get_filtered_items(allowed_mask, ALL_ITEMS)):
            return np.tile(filtered_items[~counted[filtered_items]], (size, 1))
        found = _search_index(queries, rows, index, index.new, allowed_mask, count).items
        items = np.hstack([found, np.tile(self._unindexed[allowed_mask[self._unindexed]], (size, 1))])
        items[counted[items]] = -1
        return items

    def compute_similarities(
        self, queries: Queries, metadata: ItemMetadata, first: int, items: Array
    ) -> Array:
        return _compute_similarities(queries, self._get_index(metadata), first, items)


def _search_index(
    queries: Queries, rows: slice, index: ContentIndex, postings: Postings, allowed_mask: Array, count: int
) -> RankedItems:
    query_arrays = (queries.sessions.items, queries.starts[rows], queries.positions[rows])
    found = RankedItems.create_empty(len(query_arrays[1]), count)
    found.reasons[:] = SIMILAR_CONTENT
    search_similar_items(*query_arrays, index, postings, allowed_mask, found.items, found.scores)
    return found


def _compute_features(queries: Queries, index: ContentIndex, first: int, items: Array) -> Array:
    return _FEATURE_SCALE * _compute_similarities(queries, index, first, items)


def _compute_similarities(queries: Queries, index: ContentIndex, first: int, items: Array) -> Array:
    out = np.zeros((len(items), SIMILARITY_COUNT, items.shape[1]), np.float32)
    add_similarities(queries.sessions.items, queries.starts, queries.positions, index, first, items, out)
    return out
