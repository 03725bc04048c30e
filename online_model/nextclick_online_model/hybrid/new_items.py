"""Content-based scores that need no clicks, for cold-start items and similar-item lists."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, compute_dot
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import LISTED, NEW_SIMILAR_CONTENT, SIMILAR_CONTENT, RankedItems
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.hybrid.candidate_generator import CandidateSet
from nextclick_online_model.hybrid.content import ContentSource
from nextclick_online_model.hybrid.content_index import SESSION_SIMILARITY
from nextclick_online_model.neural.source import NetworkSource

_NEW_CANDIDATE_COUNT = 24
# Weights of the network logit and of the three similarities in the content-based logit.
_NETWORK_WEIGHT, _SIMILARITY_WEIGHTS = 0.5, np.array([2.0, 4.0, 4.0], np.float32)
# Odds of a new item relative to an equally similar clicked item, and the cap on new items' total probability.
_NEW_ODDS, _MAX_NEW_FRACTION = 1.0, 0.25


def score_new_items(
    content: ContentSource,
    candidate_set: CandidateSet,
    queries: Queries,
    metadata: ItemMetadata,
    allowed_mask: Array,
) -> RankedItems:
    """Score items without clicks by content, because the ranker treats zero clicks as a negative signal."""
    rows, network = candidate_set.rows, candidate_set.network
    items = content.search_new_items(queries, rows, metadata, allowed_mask, _NEW_CANDIDATE_COUNT)
    if not items.size:
        return RankedItems.create_empty(len(items), 0)
    both = np.hstack([items, candidate_set.items])
    similarities = content.compute_similarities(queries, metadata, rows.start, both)
    logits = (
        _NETWORK_WEIGHT * _compute_dot_products(network.vectors, network.sessions[rows], both)
        + _SIMILARITY_WEIGHTS @ similarities
    )
    odds = np.exp(logits - logits.max(axis=1, keepdims=True)) * (both >= 0)
    new, clicked = np.hsplit(odds, [items.shape[1]])
    total = new.sum(axis=1, keepdims=True)
    normalizer = np.maximum(total + clicked.sum(axis=1, keepdims=True) / _NEW_ODDS, total / _MAX_NEW_FRACTION)
    similar = similarities[:, SESSION_SIMILARITY, : items.shape[1]] > 0
    reasons = np.where(similar, np.uint8(NEW_SIMILAR_CONTENT), np.uint8(LISTED))
    return RankedItems(items, new / (normalizer + np.float32(1e-30)), reasons)


def rank_similar_items(
    content: ContentSource,
    network: NetworkSource | None,
    following: RankedItems,
    queries: Queries,
    metadata: ItemMetadata,
    k: int,
    allowed_mask: Array,
) -> RankedItems:
    """Score items by content similarity, embedding similarity and co-occurrence, with about equal weights."""
    rows = slice(0, len(queries))
    described = np.hstack(
        [
            content.search_clicked_items(queries, metadata, k, allowed_mask).items,
            content.search_new_items(queries, rows, metadata, allowed_mask, k),
        ]
    )
    similar = RankedItems(
        described, np.zeros(described.shape, np.float32), np.full(described.shape, SIMILAR_CONTENT, np.uint8)
    )
    found = RankedItems.concatenate_columns([following, similar])
    similarity = content.compute_similarities(queries, metadata, 0, found.items)[:, SESSION_SIMILARITY]
    found.items[(found.reasons == SIMILAR_CONTENT) & (similarity == 0)] = -1
    scores = similarity + np.sqrt(found.scores)
    if network and network.is_trained:
        session_vectors = [
            network.vectors[items[items < len(network.vectors)]]
            for items in map(queries.get_session_items, range(len(queries)))
        ]
        means = np.array(
            [vectors.sum(axis=0) / max(len(vectors), 1) for vectors in session_vectors], np.float32
        )
        scores += _compute_dot_products(network.vectors, means, found.items).clip(0)
    return RankedItems(found.items, scores / 3, found.reasons)


@allocating_kernel
def _compute_dot_products(vectors: Array, query_vectors: Array, items: Array) -> Array:
    dots = np.zeros(items.shape, np.float32)
    for row in range(len(items)):
        for column, item in enumerate(items[row]):
            if 0 <= item < len(vectors):
                dots[row, column] = compute_dot(vectors[item], query_vectors[row])
    return dots
