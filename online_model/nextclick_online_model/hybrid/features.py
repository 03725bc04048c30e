"""Candidate features for the ranker, in [feature, candidate] layout and scaled to about ±1."""

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    allocating_kernel,
    compute_dot,
    find_slot,
    inline_kernel,
    internal_kernel,
    prefetch_row,
)
from nextclick_online_model.data.session_log import COUNT, NEWEST, OLDEST
from nextclick_online_model.data.sessions import PURCHASE
from nextclick_online_model.data.votes import (
    CLOSEST,
    NEXT,
    NEXT_AFTER_PAIR,
    PREVIOUS,
    RECENT,
    SIMILAR,
    SOON,
    VOTE_KINDS,
    VOTERS,
    ScoreAccumulator,
    SessionLogView,
    count_votes,
    create_accumulator,
)
from nextclick_online_model.hybrid.pool import (
    CandidatePool,
    Candidates,
    CatalogArrays,
    NetworkScores,
    SearchLimits,
    approximate_log,
    collect_candidates,
    create_pool,
    select_candidates,
)
from nextclick_online_model.hybrid.quantized_search import search_quantized
from nextclick_online_model.hybrid.ranker import PRIOR, PRIOR_SCALE
from nextclick_online_model.settings import CONTEXT

ITEM_FEATURES, VALUE_FEATURES = 32, 8
# Stored rankers depend on this order. The first feature is the ranker's PRIOR.
LOGIT_BELOW_BEST, LOGIT, FIRST_VOTE = range(1, 4)
IS_SESSION_ITEM, IS_LATEST, SESSION_ITEM_RECENCY, SESSION_ITEM_CLICKS, SESSION_ITEM_RANK = range(
    FIRST_VOTE + VOTE_KINDS, 16
)
VISITORS_SHORT, VISITORS_MIDDLE, VISITORS_LONG, SINCE_LAST_CLICK, SINCE_FIRST_CLICK, CLICKS = range(16, 22)
SESSION_LENGTH, SESSION_REPEATS, ALL_TRANSITIONS, ALL_VOTES, SINCE_LATEST_WAS_CLICKED = range(22, 27)
LOGIT_RANK, LOGIT_DISPERSION, LAST_ITEM_SIMILARITY, MAX_SIMILARITY, MEAN_SIMILARITY = range(27, ITEM_FEATURES)
# Per-attribute features of the candidate's value.
IS_LATEST_VALUE, IN_SESSION, SESSION_FRACTION, RECENT_FRACTION, CANDIDATE_FRACTION = range(5)
VALUE_VISITORS, PATTERN_NEXT, PATTERN_LIFT = range(5, VALUE_FEATURES)
LOGIT_SCALE, LOGIT_SHIFT = 0.3, -2.0
_VALUE_SLOTS = 1024
_COMPARED_ITEMS = 4
_FULL_LINES, _TAIL_SUBSAMPLING = 4, 5
# Columns of the per-value sums.
_IN_SESSION, _IN_LATEST, _PRIOR_MASS, _NEXT_VALUE, _LIFT = range(5)


@allocating_kernel
def compute_candidate_features(
    clicks: Array,
    values: Array,
    starts: Array,
    positions: Array,
    retrieved: Array,
    types: Array,
    times: Array,
    signals: Array,
    first: int,
    queries: int,
    width: int,
    limits: SearchLimits,
    log_view: SessionLogView,
    metadata: CatalogArrays,
    network: NetworkScores,
    candidates: Candidates,
) -> tuple[Array, Array, Array]:
    """Return items and reasons [queries, C] and features [queries, width, C] from query `first`.

    `signals` enables the three pattern signals: next value, completion and lift.
    """
    limit = limits.candidates
    items, reasons = np.full((queries, limit), -1, np.int32), np.zeros((queries, limit), np.uint8)
    features = np.zeros((queries, width, limit), np.float32)
    accumulator, pool = create_accumulator(), create_pool()
    value_keys, value_sums = np.empty(_VALUE_SLOTS, np.int32), np.empty((_VALUE_SLOTS, 5), np.float32)
    click_counts, candidate_values = np.empty(CONTEXT, np.int32), np.empty(limit, np.int32)
    network_items = np.empty((queries, 0), np.int32)
    if len(network.vectors) and limits.network_candidates:
        searched = network.sessions[first : first + queries]
        network_items = search_quantized(
            searched,
            network.quantized_items,
            network.quantized_columns,
            metadata.allowed,
            limits.network_candidates,
        )
    for index in range(len(items)):
        query = first + index
        start, end = starts[query], positions[query] + 1
        # All lines of an order arrive together, so its later lines are subsampled to bound the cost.
        in_tail = end - start > _FULL_LINES and times[end - 1 - _FULL_LINES] == times[end - 1]
        subsampling = _TAIL_SUBSAMPLING if in_tail and types[end - 1] == PURCHASE else limits.subsampling
        session_item_count = count_votes(clicks[start:end], log_view, accumulator, subsampling)
        click_counts[:] = 0
        for click in range(start, end):
            row = accumulator.rows[find_slot(accumulator.keys, clicks[click])]
            click_counts[row] += 1
            pool.distances[row] = end - 1 - click
        patterns = retrieved[end - 1]
        completing = patterns[: len(patterns) * signals[1]]
        collect_candidates(
            query,
            session_item_count,
            values[start:end],
            completing,
            limits,
            network_items[index],
            candidates,
            metadata,
            accumulator,
            pool,
        )
        # A session is unlikely to return to the lines of its order.
        pinned_count = 0 if types[end - 1] == PURCHASE else min(session_item_count, limits.pinned_items)
        count = select_candidates(
            query, session_item_count, pinned_count, limit, network, metadata, accumulator, pool
        )
        for column in range(count):
            items[index, column] = accumulator.items[pool.chosen[column]]
            reasons[index, column] = pool.reasons[pool.chosen[column]]
        latest = accumulator.items[: min(session_item_count, _COMPARED_ITEMS)]
        _write_similarity_features(
            items[index, :count], latest, network.vectors, log_view, metadata, features[index]
        )
        _write_item_features(
            count,
            end - start,
            click_counts[:session_item_count],
            log_view,
            metadata,
            accumulator,
            pool,
            features[index],
        )
        for attribute in range(values.shape[1]):
            for column in range(count):
                row = pool.chosen[column]
                known = (
                    values[end - 1 - pool.distances[row]]
                    if row < session_item_count
                    else metadata.item_values[accumulator.items[row]]
                )
                candidate_values[column] = known[attribute]
            _sum_by_value(values, start, end, attribute, value_keys, value_sums)
            _sum_patterns(patterns[attribute], values[end - 1, attribute], metadata, value_keys, value_sums)
            _write_value_features(
                candidate_values[:count],
                values[end - 1, attribute],
                signals,
                metadata.value_counts,
                value_keys,
                value_sums,
                features[index, PRIOR],
                features[index, ITEM_FEATURES + attribute * VALUE_FEATURES :],
            )
    return items, reasons, features


@internal_kernel
def _write_item_features(
    count: int,
    length: int,
    click_counts: Array,
    log_view: SessionLogView,
    metadata: CatalogArrays,
    accumulator: ScoreAccumulator,
    pool: CandidatePool,
    out: Array,
) -> None:
    votes, session_item_count, priors, logits = accumulator.votes, len(click_counts), pool.priors, pool.logits
    weights, unit, blocks = metadata.weights, metadata.unit, log_view.blocks
    similar = recent = np.float32(1e-6)
    transitions = np.float32(1)
    for row in range(accumulator.size[0]):
        similar += votes[row, SIMILAR]
        recent += votes[row, RECENT]
        transitions += votes[row, NEXT]
    best_prior = best_logit = np.float32(-1e9)
    for row in pool.chosen[:count]:
        best_prior, best_logit = max(best_prior, priors[row]), max(best_logit, logits[row])
    last = accumulator.items[0]
    last_age = 1.0
    if last < len(blocks) and blocks[last, COUNT]:
        last_age = log_view.size - blocks[last, NEWEST]

    # Collect raw values first, so that the logarithms are vectorised per row.
    for column in range(count):
        row = pool.chosen[column]
        item = accumulator.items[row]
        out[PRIOR, column] = np.float32(PRIOR_SCALE) * (priors[row] - best_prior) + np.float32(1)
        out[LOGIT_BELOW_BEST, column] = np.float32(0.3) * (logits[row] - best_logit) + np.float32(1)
        out[LOGIT, column] = np.float32(LOGIT_SCALE) * logits[row] + np.float32(LOGIT_SHIFT)
        for kind in range(VOTE_KINDS):
            out[FIRST_VOTE + kind, column] = votes[row, kind]
        if row < session_item_count:
            out[IS_SESSION_ITEM, column] = 1
            out[IS_LATEST, column] = row == 0
            out[SESSION_ITEM_RECENCY, column] = 2 / (1 + pool.distances[row])
            out[SESSION_ITEM_CLICKS, column] = approximate_log(click_counts[row])
            out[SESSION_ITEM_RANK, column] = 0.5 * approximate_log(1 + row)
        if item < len(blocks) and blocks[item, COUNT]:
            for half_life in range(3):
                out[VISITORS_SHORT + half_life, column] = weights[item, half_life] * unit[half_life]
            out[SINCE_LAST_CLICK, column] = log_view.size - blocks[item, NEWEST]
            out[SINCE_FIRST_CLICK, column] = log_view.size - blocks[item, OLDEST]
            out[CLICKS, column] = blocks[item, COUNT]
    apply_log_scale(
        out[FIRST_VOTE + SIMILAR, :count], 3e-4 * similar, 0.5, 3 - 0.5 * approximate_log(similar)
    )
    apply_log_scale(out[FIRST_VOTE + RECENT, :count], 3e-4 * recent, 0.5, 3 - 0.5 * approximate_log(recent))
    apply_log_scale(out[FIRST_VOTE + VOTERS, :count], 1.0, 1.0, -1.0)
    apply_log_scale(out[FIRST_VOTE + CLOSEST, :count], 1e-3, 0.5, 2.0)
    for kind in (NEXT, PREVIOUS, SOON, NEXT_AFTER_PAIR):
        apply_log_scale(out[FIRST_VOTE + kind, :count], 1.0, 1.0, 0.0)
    for half_life in range(3):
        apply_log_scale(out[VISITORS_SHORT + half_life, :count], 0.1, 0.6, 0.0)
    apply_log_scale(out[SINCE_LAST_CLICK, :count], 100.0, 0.4, -3.5)
    apply_log_scale(out[SINCE_FIRST_CLICK, :count], 100.0, 0.5, -0.5 * approximate_log(log_view.size + 100))
    for column in range(count):
        if out[CLICKS, column]:
            out[CLICKS, column] = np.float32(0.5) * approximate_log(out[CLICKS, column]) - np.float32(1.5)
        else:
            out[VISITORS_SHORT:CLICKS, column] = 0
    out[SESSION_LENGTH, :count] = approximate_log(length) - 1
    out[SESSION_REPEATS, :count] = 2 * (length - session_item_count) / length
    out[ALL_TRANSITIONS, :count] = 0.5 * approximate_log(transitions) - 1.5
    out[ALL_VOTES, :count] = 0.4 * approximate_log(similar + 0.01)
    out[SINCE_LATEST_WAS_CLICKED, :count] = 0.4 * approximate_log(last_age + 100) - 3.5
    relative_logits, ranks = out[LOGIT_BELOW_BEST], out[LOGIT_RANK]
    dispersion = np.float32(1e-6)
    for column in range(count):
        above = np.int32(0)
        for other in range(count):
            above = np.int32(above + (relative_logits[other] > relative_logits[column]))
        ranks[column] = above
        dispersion += np.exp((relative_logits[column] - np.float32(1)) / np.float32(0.3))
    out[LOGIT_DISPERSION, :count] = approximate_log(dispersion) - 2
    apply_log_scale(ranks[:count], 1.0, 1.0, -3.0)


@internal_kernel
def apply_log_scale(amounts: Array, smoothing: float, scale: float, shift: float) -> None:
    added, factor, offset = np.float32(smoothing), np.float32(scale), np.float32(shift)
    for column in range(len(amounts)):
        amounts[column] = factor * approximate_log(amounts[column] + added) + offset


@internal_kernel
def _write_similarity_features(
    items: Array, latest: Array, vectors: Array, log_view: SessionLogView, metadata: CatalogArrays, out: Array
) -> None:
    """Write each candidate's similarity to `latest[0]`, and its maximum and mean similarity over `latest`."""
    for column in range(len(items)):
        item, total = items[column], np.float32(0)
        # This loop is compute-bound, so prefetch the rows that the other features read.
        prefetch_row(log_view.blocks, item)
        prefetch_row(metadata.weights, item)
        prefetch_row(metadata.item_values, item)
        for index in range(len(latest)):
            other, similarity = latest[index], np.float32(0)
            if item != other and max(item, other) < len(vectors):
                similarity = compute_dot(vectors[item], vectors[other])
            if index == 0:
                out[LAST_ITEM_SIMILARITY, column] = 4 * similarity - 2
            total = max(total, similarity)
            out[MEAN_SIMILARITY, column] += (4 * similarity - 2) / len(latest)
        out[MAX_SIMILARITY, column] = 4 * total - 2


@inline_kernel
def _get_or_insert_slot(value: int, keys: Array, sums: Array) -> np.uint64:
    slot = find_slot(keys, value)
    if keys[slot] < 0:
        keys[slot] = value
        for column in range(sums.shape[1]):
            sums[slot, column] = 0
    return slot


@internal_kernel
def _sum_by_value(values: Array, start: int, end: int, attribute: int, keys: Array, sums: Array) -> None:
    keys[:] = -1
    recency_weight = 0.5
    for click in range(end - 1, start - 1, -1):
        if values[click, attribute] >= 0:
            slot = _get_or_insert_slot(values[click, attribute], keys, sums)
            sums[slot, _IN_SESSION] += 1 / (end - start)
            sums[slot, _IN_LATEST] += recency_weight
        recency_weight *= 0.6


@internal_kernel
def _sum_patterns(patterns: Array, latest: int, metadata: CatalogArrays, keys: Array, sums: Array) -> None:
    """For each matched pattern, add a vote to the values adjacent to `latest` and a lift to all its values."""
    nodes, counts = metadata.pattern_nodes, metadata.value_counts
    for index in range(len(patterns)):
        pattern = patterns[index]
        if pattern < 0:
            break
        vote = metadata.pattern_supports[pattern] / (1 + index)
        for node in range(4):
            value = nodes[pattern, node]
            if value >= 0:
                slot = _get_or_insert_slot(value, keys, sums)
                sums[slot, _LIFT] += vote / np.sqrt(1 + (counts[value] if value < len(counts) else 0))
                for other in range(4):
                    if nodes[pattern, other] == latest and metadata.pattern_adjacency[pattern, other, node]:
                        sums[slot, _NEXT_VALUE] += vote


@internal_kernel
def _write_value_features(
    values: Array,
    latest: int,
    signals: Array,
    counts: Array,
    keys: Array,
    sums: Array,
    priors: Array,
    out: Array,
) -> None:
    prior_mass = np.float32(1e-6)
    for column in range(len(values)):
        if values[column] >= 0:
            odds = np.exp((priors[column] - np.float32(1)) / np.float32(PRIOR_SCALE))
            sums[_get_or_insert_slot(values[column], keys, sums), _PRIOR_MASS] += odds
            prior_mass += odds
    for column in range(len(values)):
        value = values[column]
        if value >= 0:
            slot = find_slot(keys, value)
            out[IS_LATEST_VALUE, column] = value == latest
            out[IN_SESSION, column] = sums[slot, _IN_SESSION] > 0
            out[SESSION_FRACTION, column] = 2 * sums[slot, _IN_SESSION]
            out[RECENT_FRACTION, column] = 2 * sums[slot, _IN_LATEST]
            out[CANDIDATE_FRACTION, column] = (
                0.5 * approximate_log(sums[slot, _PRIOR_MASS] / prior_mass + 1e-3) + 1
            )
            out[VALUE_VISITORS, column] = (
                0.4 * approximate_log(1 + (counts[value] if value < len(counts) else 0)) - 2
            )
            out[PATTERN_NEXT, column] = 0.5 * approximate_log(1 + sums[slot, _NEXT_VALUE]) * signals[0]
            out[PATTERN_LIFT, column] = approximate_log(1 + 4 * sums[slot, _LIFT]) * signals[2]
