"""Collects one query's candidates from all sources and selects those with the highest priors."""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    allocating_kernel,
    compute_dot,
    inline_kernel,
    internal_kernel,
    prefetch_row,
    select_top_k,
)
from nextclick_online_model.data.popularity import MIDDLE
from nextclick_online_model.data.ranking import (
    BESTSELLER,
    BOUGHT_BEFORE,
    COMPLETES,
    FOLLOWS,
    NEIGHBOURS,
    NETWORK,
    SHARES_VALUE,
    VIEWED,
    VIEWED_BEFORE,
)
from nextclick_online_model.data.votes import (
    ACCUMULATOR_ROWS,
    NEXT,
    SIMILAR,
    SOON,
    ScoreAccumulator,
    get_or_insert_row,
)

CANDIDATES = 100
_PER_COMPLETING_VALUE, _BESTSELLERS = 10, 30
_EARLIER_VALUES = 3
_COMPLETING_PATTERNS = 4
_EXCLUDED = -100.0
_MAX_EXHAUSTIVE_ITEMS = 2048
# A mask of any length that sets every item, for kernels that treat items past the end of a mask as set.
ALL_ITEMS = np.ones(CANDIDATES + 1, np.bool_)


class SearchLimits(NamedTuple):
    """How much a query searches. A ranker is trained on the candidates that one set of limits selects."""

    candidates: int = CANDIDATES
    # This many of the session's latest items are candidates whatever their prior.
    pinned_items: int = 50
    network_candidates: int = 24
    per_latest_value: int = 120
    per_earlier_value: int = 30
    subsampling: int = 1


class CatalogArrays(NamedTuple):
    """Item arrays by popularity and attribute value. `filtered_items` is empty unless the filter is selective."""

    item_values: Array
    allowed: Array
    filtered_items: Array
    weights: Array
    unit: Array
    bestsellers: Array
    by_value: Array
    value_offsets: Array
    value_counts: Array
    pattern_nodes: Array
    pattern_adjacency: Array
    pattern_supports: Array


class NetworkScores(NamedTuple):
    """Network outputs for all queries. `vectors` is empty until the network is trained."""

    vectors: Array
    sessions: Array
    session_item_logits: Array
    quantized_items: Array
    quantized_columns: Array


class Candidates(NamedTuple):
    """Candidates of the optional sources, each array [queries, n]. `boosts` are added to the priors."""

    items: Array
    boosts: Array
    reasons: Array


class CandidatePool(NamedTuple):
    """Scratch buffers, indexed by accumulator row."""

    reasons: Array
    logits: Array
    priors: Array
    boosts: Array
    chosen: Array
    distances: Array


@allocating_kernel
def create_pool() -> CandidatePool:
    scores, rows = np.empty((3, ACCUMULATOR_ROWS), np.float32), np.empty((2, ACCUMULATOR_ROWS), np.int32)
    return CandidatePool(
        np.empty(ACCUMULATOR_ROWS, np.uint8), scores[0], scores[1], scores[2], rows[0], rows[1]
    )


@allocating_kernel
def get_filtered_items(allowed_mask: Array, among: Array) -> Array:
    """Return the allowed items that are set in `among` if the filter is selective, else none.

    The sources would retrieve too few of them, so they are scored exhaustively. Items past the end of `among` count
    as set.
    """
    limit, count = min(max(len(allowed_mask) // 2, CANDIDATES), _MAX_EXHAUSTIVE_ITEMS), 0
    for start in range(0, len(allowed_mask), _MAX_EXHAUSTIVE_ITEMS):
        block = allowed_mask[start : start + _MAX_EXHAUSTIVE_ITEMS]
        for index in range(len(block)):
            count += block[index]
        if count > limit:
            return np.empty(0, np.int32)
    items, count = np.empty(count, np.int32), 0
    for item in range(len(allowed_mask)):
        if allowed_mask[item] and (item >= len(among) or among[item]):
            items[count] = item
            count += 1
    return items[:count]


@inline_kernel
def approximate_log(value: float) -> np.float32:
    """Return ln(`value`) to within 0.03, computed from its float32 bits. That is precise enough for features."""
    return np.float32(np.float32(value).view(np.int32) - 1064992506) * np.float32(8.262958e-8)


@internal_kernel
def collect_candidates(
    query: int,
    session_item_count: int,
    values: Array,
    retrieved: Array,
    limits: SearchLimits,
    network_items: Array,
    candidates: Candidates,
    metadata: CatalogArrays,
    accumulator: ScoreAccumulator,
    pool: CandidatePool,
) -> None:
    """Add `network_items` and the other sources' candidates to the neighbour candidates in `accumulator`.

    `values` is [session clicks, attributes], and `retrieved` is [attributes, k].
    """
    reasons, boosts = pool.reasons, pool.boosts
    keys, rows, items, votes, size = (
        accumulator.keys,
        accumulator.rows,
        accumulator.items,
        accumulator.votes,
        accumulator.size,
    )
    for row in range(size[0]):
        reasons[row] = VIEWED if row < session_item_count else FOLLOWS if votes[row, NEXT] > 0 else NEIGHBOURS
    boosts[:] = 0
    _add_candidates(network_items, NETWORK, accumulator, reasons)
    for index in range(candidates.items.shape[1]):
        item = candidates.items[query, index]
        if item >= 0:
            before, reason = size[0], candidates.reasons[query, index]
            row = get_or_insert_row(item, keys, rows, items, votes, size)
            boosts[row] += candidates.boosts[query, index]
            # A reason from the visitor's history takes precedence over one from other visitors.
            if row == before or (row >= session_item_count and reason in (VIEWED_BEFORE, BOUGHT_BEFORE)):
                reasons[row] = reason
    last = len(values) - 1
    for attribute in range(values.shape[1]):
        distinct = 0
        for click in range(last, -1, -1):
            value = values[click, attribute]
            if distinct <= _EARLIER_VALUES and not _has_value(value, values, attribute, click + 1):
                limit = limits.per_earlier_value if distinct else limits.per_latest_value
                _add_top_items_for_value(value, limit, SHARES_VALUE, metadata, accumulator, reasons)
                distinct += 1
    for attribute in range(len(retrieved)):
        for pattern in retrieved[attribute, :_COMPLETING_PATTERNS]:
            for node in range(4 if pattern >= 0 else 0):
                value = metadata.pattern_nodes[pattern, node]
                if not _has_value(value, values, attribute, 0):
                    _add_top_items_for_value(
                        value, _PER_COMPLETING_VALUE, COMPLETES, metadata, accumulator, reasons
                    )
    _add_candidates(metadata.bestsellers[:_BESTSELLERS], BESTSELLER, accumulator, reasons)
    _add_candidates(metadata.filtered_items, BESTSELLER, accumulator, reasons)


@inline_kernel
def _has_value(value: int, values: Array, attribute: int, first: int) -> bool:
    found = False
    for click in range(first, len(values)):
        found |= values[click, attribute] == value
    return found


@internal_kernel
def _add_top_items_for_value(
    value: int,
    limit: int,
    reason: int,
    metadata: CatalogArrays,
    accumulator: ScoreAccumulator,
    reasons: Array,
) -> None:
    if 0 <= value < len(metadata.value_counts):
        start, end = metadata.value_offsets[value], metadata.value_offsets[value + 1]
        _add_candidates(metadata.by_value[start : min(end, start + limit)], reason, accumulator, reasons)


@internal_kernel
def _add_candidates(added: Array, reason: int, accumulator: ScoreAccumulator, reasons: Array) -> None:
    keys, rows, items, votes, size = (
        accumulator.keys,
        accumulator.rows,
        accumulator.items,
        accumulator.votes,
        accumulator.size,
    )
    for item in added:
        before = size[0]
        if item >= 0 and get_or_insert_row(item, keys, rows, items, votes, size) == before:
            reasons[before] = reason


@internal_kernel
def select_candidates(
    query: int,
    session_item_count: int,
    pinned_count: int,
    limit: int,
    network: NetworkScores,
    metadata: CatalogArrays,
    accumulator: ScoreAccumulator,
    pool: CandidatePool,
) -> int:
    """Compute the prior of every pooled item, write the top rows to `pool.chosen`, and return their count."""
    size, items, votes = accumulator.size[0], accumulator.items, accumulator.votes
    vectors, allowed_mask, logits, priors = network.vectors, metadata.allowed, pool.logits, pool.priors
    total = transitions = np.float32(1e-9)
    for row in range(size):
        total += votes[row, SIMILAR]
        transitions += votes[row, NEXT]
    per_vote, per_transition = np.float32(1 / total), np.float32(1 / (2 * transitions + 10))
    for row in range(size):
        prefetch_row(vectors, items[min(row + 8, size - 1)])
        item, logit = items[row], np.float32(0)
        if len(vectors) == 0:
            if item < len(metadata.weights):
                logit = np.float32(0.3) * approximate_log(
                    metadata.weights[item, MIDDLE] * metadata.unit[MIDDLE] + 0.1
                )
            logit += 2 * (row < session_item_count)
        elif row < session_item_count:
            logit = network.session_item_logits[query, pool.distances[row]]
        elif item < len(vectors):
            logit = compute_dot(vectors[item], network.sessions[query])
        logits[row] = logit
        following = votes[row, NEXT] + np.float32(0.5) * votes[row, SOON]
        vote_fraction = votes[row, SIMILAR] * per_vote + following * per_transition
        priors[row] = np.float32(0.6) * (
            logit + approximate_log(vote_fraction + np.float32(0.001))
        ) + np.float32(row < session_item_count)
        priors[row] += pool.boosts[row]
        if item < len(allowed_mask) and not allowed_mask[item]:
            priors[row] = _EXCLUDED
    count, others = 0, priors[pinned_count:size]
    for row in range(pinned_count):
        pool.chosen[count] = row
        count += priors[row] > _EXCLUDED
    selected = pool.chosen[count:]
    for index in range(select_top_k(others, limit - count, selected)):
        if others[selected[index]] > _EXCLUDED:
            pool.chosen[count] = selected[index] + pinned_count
            count += 1
    return count
