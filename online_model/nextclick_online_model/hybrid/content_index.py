"""TF-IDF index over item words and attribute values."""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    allocating_kernel,
    compute_offsets,
    find_slot,
    inline_kernel,
    internal_kernel,
    kernel,
    pad_spare_rows,
    select_top_k,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.votes import ACCUMULATOR_ROWS, create_accumulator, get_or_insert_row

# Cosine similarity of a candidate to the last item, the recent items and the full session.
SIMILARITY_COUNT = 3
LAST_ITEM_SIMILARITY, RECENT_SIMILARITY, SESSION_SIMILARITY = range(SIMILARITY_COUNT)
_LOOKED_UP_CLICKS, _COMPARED_CLICKS = 3, 16
_ITEMS_PER_TERM = 100
_DECAY = 0.6
_TERM_SLOTS = 2048


class Postings(NamedTuple):
    """Posting lists: the items of term t are `items[offsets[t]:offsets[t + 1]]`."""

    items: Array
    offsets: Array


class ContentIndex(NamedTuple):
    """`terms` [items, n] is padded with -1. The last entry of `weights` applies to terms added after the build."""

    terms: Array
    weights: Array
    inverse_lengths: Array
    clicked: Postings
    new: Postings

    @classmethod
    def from_metadata(cls, metadata: ItemMetadata, bestsellers: Array) -> "ContentIndex":
        terms = _get_terms(metadata, slice(None))
        counts = np.bincount(terms[terms >= 0], minlength=metadata.value_count + 1)
        weights = (np.log((metadata.item_count + 1) / np.maximum(counts, 1)) ** 2).astype(np.float32)
        clicked = _build_postings(terms, bestsellers, metadata.value_count)
        new = _build_new_postings(terms, metadata, bestsellers)
        return cls(terms, weights, _compute_inverse_norms(terms, weights), clicked, new)

    @classmethod
    def from_state_dict(cls, state: StateDict) -> "ContentIndex":
        postings = (Postings(state[f"{name}_items"], state[f"{name}_offsets"]) for name in ("clicked", "new"))
        return cls(state["terms"], state["weights"], state["inverse_lengths"], *postings)

    def get_state_dict(self) -> StateDict:
        return {
            "terms": pad_spare_rows(self.terms, -1),
            "weights": self.weights,
            "inverse_lengths": pad_spare_rows(self.inverse_lengths),
            "clicked_items": self.clicked.items,
            "clicked_offsets": self.clicked.offsets,
            "new_items": self.new.items,
            "new_offsets": self.new.offsets,
        }

    def rebuild_new_postings(self, metadata: ItemMetadata, bestsellers: Array) -> "ContentIndex":
        return self._replace(new=_build_new_postings(self.terms, metadata, bestsellers))

    def add_items(self, items: Array, metadata: ItemMetadata) -> "ContentIndex":
        """Return an index that also scores `items`. They are not added to the posting lists."""
        added = _get_terms(metadata, items)
        rows, columns = metadata.item_count - len(self.terms), added.shape[1] - self.terms.shape[1]
        terms, lengths = self.terms, self.inverse_lengths
        if rows > 0 or columns > 0:
            rows = max(rows, len(terms) // 8) if rows > 0 else 0
            terms = np.pad(terms, ((0, rows), (0, max(columns, 0))), constant_values=-1)
            lengths = np.pad(lengths, (0, rows))
        terms[items] = -1
        terms[items, : added.shape[1]], lengths[items] = added, _compute_inverse_norms(added, self.weights)
        return self._replace(terms=terms, inverse_lengths=lengths)


def _get_terms(metadata: ItemMetadata, items: Array | slice) -> Array:
    """Return the terms of `items` with padding last, so that loops can exit at the first -1."""
    return -np.sort(-np.hstack([metadata.item_values[items], metadata.item_features[items]]), axis=1)


def _compute_inverse_norms(terms: Array, weights: Array) -> Array:
    squares = (weights.take(terms, mode="clip") * (terms >= 0)).sum(axis=1)
    return (1 / np.sqrt(squares + 1e-6)).astype(np.float32)


def _build_new_postings(terms: Array, metadata: ItemMetadata, bestsellers: Array) -> Postings:
    unclicked = np.ones(min(metadata.item_count, len(terms)), np.bool_)
    unclicked[bestsellers[bestsellers < len(unclicked)]] = False
    return _build_postings(terms, np.flatnonzero(unclicked)[::-1].astype(np.int32), metadata.value_count)


def _build_postings(terms: Array, items: Array, term_count: int) -> Postings:
    item_terms = terms[items]
    offsets = compute_offsets(
        np.minimum(np.bincount(item_terms[item_terms >= 0], minlength=term_count), _ITEMS_PER_TERM)
    )
    postings = Postings(np.empty(offsets[-1], np.int32), offsets)
    _fill_postings(item_terms, items, offsets[:-1].copy(), postings)
    return postings


@kernel
def _fill_postings(terms: Array, items: Array, ends: Array, postings: Postings) -> None:
    for row, item in enumerate(items):
        for term in terms[row]:
            if term >= 0 and ends[term] < postings.offsets[term + 1]:
                postings.items[ends[term]] = item
                ends[term] += 1


@inline_kernel
def _get_term_weight(term: int, weights: Array) -> np.float32:
    return weights[min(term, len(weights) - 1)]


@allocating_kernel
def search_similar_items(
    clicks: Array,
    starts: Array,
    positions: Array,
    index: ContentIndex,
    postings: Postings,
    allowed_mask: Array,
    items: Array,
    scores: Array,
) -> None:
    """Fill `items` and `scores` [queries, n] with the allowed items most similar to each query's recent clicks."""
    accumulator, found = create_accumulator(), np.empty(ACCUMULATOR_ROWS, np.float32)
    keys, rows, accumulated_items, sums, size = (
        accumulator.keys,
        accumulator.rows,
        accumulator.items,
        accumulator.votes,
        accumulator.size,
    )
    for query, last in enumerate(positions):
        keys[:], size[0], click_weight = -1, 0, 1 - _DECAY
        for click in range(last, max(starts[query], last + 1 - _LOOKED_UP_CLICKS) - 1, -1):
            if clicks[click] < len(index.terms):
                for term in index.terms[clicks[click]]:
                    if 0 <= term < len(postings.offsets) - 1:
                        added = np.float32(
                            click_weight
                            * _get_term_weight(term, index.weights)
                            * index.inverse_lengths[clicks[click]]
                        )
                        for item in postings.items[postings.offsets[term] : postings.offsets[term + 1]]:
                            sums[get_or_insert_row(item, keys, rows, accumulated_items, sums, size), 0] += (
                                added
                            )
            click_weight *= _DECAY
        for row in range(size[0]):
            found[row] = (
                sums[row, 0]
                * index.inverse_lengths[accumulated_items[row]]
                * allowed_mask[accumulated_items[row]]
            )
        for column_index in range(select_top_k(found[: size[0]], items.shape[1], accumulator.chosen)):
            best = accumulator.chosen[column_index]
            if found[best] > 0:
                items[query, column_index], scores[query, column_index] = accumulated_items[best], found[best]


@allocating_kernel
def add_similarities(
    clicks: Array, starts: Array, positions: Array, index: ContentIndex, first: int, items: Array, out: Array
) -> None:
    """Add the cosine similarities of `items` [n, C] to `out` [n, SIMILARITY_COUNT, C], starting at query `first`."""
    keys, sums = np.empty(_TERM_SLOTS, np.int32), np.empty((_TERM_SLOTS, SIMILARITY_COUNT), np.float32)
    for row in range(len(items)):
        last = positions[first + row]
        _sum_terms(
            clicks[max(starts[first + row], last + 1 - _COMPARED_CLICKS) : last + 1], index, keys, sums
        )
        for column, item in enumerate(items[row]):
            if 0 <= item < len(index.terms):
                for term in index.terms[item]:
                    if term < 0:
                        break
                    slot = find_slot(keys, term)
                    for kind in range(SIMILARITY_COUNT if keys[slot] >= 0 else 0):
                        out[row, kind, column] += sums[slot, kind] * index.inverse_lengths[item]


@internal_kernel
def _sum_terms(session: Array, index: ContentIndex, keys: Array, sums: Array) -> None:
    keys[:] = -1
    click_weight = (1 - _DECAY) / (1 - _DECAY ** len(session))
    for distance in range(len(session)):
        item = session[len(session) - 1 - distance]
        for column_index in range(index.terms.shape[1] if item < len(index.terms) else 0):
            term = index.terms[item, column_index]
            if term < 0:
                break
            slot, weight = (
                find_slot(keys, term),
                _get_term_weight(term, index.weights) * index.inverse_lengths[item],
            )
            if keys[slot] < 0:
                keys[slot] = term
                for kind in range(SIMILARITY_COUNT):
                    sums[slot, kind] = 0
            sums[slot, LAST_ITEM_SIMILARITY] += weight * (distance == 0)
            sums[slot, RECENT_SIMILARITY] += weight * click_weight
            sums[slot, SESSION_SIMILARITY] += weight / len(session)
        click_weight *= _DECAY
