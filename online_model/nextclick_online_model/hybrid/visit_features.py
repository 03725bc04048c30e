"""Candidates and visit-ranker features for a returning visitor's next visit."""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    allocating_kernel,
    compute_dot,
    find_slot,
    internal_kernel,
    select_top_k,
)
from nextclick_online_model.data.links import LINK_RADIUS, get_link_bits, is_link_hidden
from nextclick_online_model.data.popularity import BOUGHT, DAY_MS, MIDDLE, SHORT
from nextclick_online_model.data.ranking import BESTSELLER, BOUGHT_BEFORE, NEAR_HISTORY, VIEWED_BEFORE
from nextclick_online_model.data.session_log import COUNT, END, ITEM, NEWEST, OLDEST, START
from nextclick_online_model.data.sessions import CART, PURCHASE
from nextclick_online_model.data.votes import (
    ACCUMULATOR_ROWS,
    ScoreAccumulator,
    SessionLogView,
    create_accumulator,
    get_occurrence_range,
    get_or_insert_row,
)
from nextclick_online_model.hybrid.pool import approximate_log
from nextclick_online_model.hybrid.ranker import PRIOR, PRIOR_SCALE

VISIT_CANDIDATES = 200
VISIT_FEATURES = 35
# Features of the candidate in the visitor's history. Feature 0 is the ranker's PRIOR.
IN_HISTORY, VISITS, SHORT_TERM_RATE, LONG_TERM_RATE, IN_DAYS, IN_WEEKS, IN_MONTHS, FOCUS = range(1, 9)
DAYS_SINCE, VISITS_SINCE, DAYS_KNOWN, RATE_SINCE_FIRST, OVERDUE, EVENTS = range(9, 15)
CARTS, PURCHASES, DAYS_SINCE_BOUGHT, RETURN_RATE = range(15, 19)
# Global item features, and similarity to the visitor's profile.
VISITORS_SHORT, VISITORS_MIDDLE, VISITORS_LONG, BUYERS, SINCE_LAST_CLICK, SINCE_FIRST_CLICK = range(19, 25)
VOTES, PROFILE_SIMILARITY, RECENT_VISIT_SIMILARITY, VALUE_FRACTION = range(25, 29)
# Visitor features.
ALL_VISITS, ALL_ITEMS, DAYS_AWAY, REPEAT_FRACTION, PURCHASE_FRACTION, VISIT_SIZE = range(29, VISIT_FEATURES)

_HISTORY_EVENTS = 1024
_BESTSELLERS = 100
_LOOKED_UP_ITEMS, _SESSIONS_PER_ITEM, _NEIGHBOURS = 40, 48, 60
_VALUE_SLOTS = 4096


class VisitCatalogArrays(NamedTuple):
    """`returns` [items, 2] holds the observed and the expected count of repeat visits to each item."""

    allowed: Array
    filtered_items: Array
    bestsellers: Array
    weights: Array
    unit: Array
    returns: Array
    vectors: Array
    item_values: Array


@allocating_kernel
def compute_visit_features(
    history: tuple[Array, Array, Array],
    starts: Array,
    ends: Array,
    times: Array,
    log_view: SessionLogView,
    metadata: VisitCatalogArrays,
    items: Array,
    reasons: Array,
    features: Array,
) -> None:
    """Fill `items`, `reasons` [n, VISIT_CANDIDATES] and `features` [n, VISIT_FEATURES, VISIT_CANDIDATES]."""
    accumulator, priors = create_accumulator(), np.empty(ACCUMULATOR_ROWS, np.float32)
    sums = np.empty((_HISTORY_EVENTS, VISIT_FEATURES), np.float32)
    for row in range(len(items)):
        events = slice(max(starts[row], ends[row] - _HISTORY_EVENTS), ends[row])
        history_item_count = _sum_history(
            history[0][events], history[1][events], history[2][events], times[row], accumulator, sums
        )
        if not history_item_count:
            continue
        rates = np.float32(0.5) * (
            sums[:history_item_count, SHORT_TERM_RATE] + sums[:history_item_count, LONG_TERM_RATE]
        )
        _count_votes(rates, log_view, accumulator)
        chosen = _select_candidates(rates, metadata, accumulator, priors)
        for column, index in enumerate(chosen):
            items[row, column] = accumulator.items[index]
            features[row, PRIOR, column] = PRIOR_SCALE * priors[index] + 1
            features[row, VOTES, column] = 0.5 * approximate_log(accumulator.votes[index, 0] + 0.01) + 1
            for feature in range(ALL_VISITS, VISIT_FEATURES):
                features[row, feature, column] = sums[0, feature]
            if index < history_item_count:
                _write_history_features(
                    sums[index], accumulator.items[index], metadata.returns, features[row, :, column]
                )
                reasons[row, column] = BOUGHT_BEFORE if sums[index, PURCHASES] else VIEWED_BEFORE
            else:
                reasons[row, column] = NEAR_HISTORY if accumulator.votes[index, 0] else BESTSELLER
        _write_item_features(items[row, : len(chosen)], log_view, metadata, features[row])
        _write_profile_features(
            items[row, : len(chosen)],
            accumulator.items[:history_item_count],
            sums[:history_item_count],
            metadata,
            features[row],
        )


@internal_kernel
def _sum_history(
    items: Array, types: Array, times: Array, now: int, accumulator: ScoreAccumulator, sums: Array
) -> int:
    """Insert the history items first in `accumulator`, write raw statistics to `sums`, and return the count."""
    accumulator.keys[:], accumulator.size[0] = -1, 0
    visit, end = 0, len(items)
    short_total = long_total = pairs = purchases = 0.0
    while end:
        start = end - 1
        while start and times[start - 1] == times[end - 1]:
            start -= 1
        days = max(now - times[start], 0) / DAY_MS
        short_weight, long_weight = 0.7**visit, 0.95**visit
        in_days, in_weeks, in_months = 0.5 ** (days / 3), 0.5 ** (days / 14), 0.5 ** (days / 60)
        short_total, long_total, visit = short_total + short_weight, long_total + long_weight, visit + 1
        for event in range(start, end):
            if items[event] < 0:
                continue
            known = accumulator.size[0]
            row = get_or_insert_row(
                items[event],
                accumulator.keys,
                accumulator.rows,
                accumulator.items,
                accumulator.votes,
                accumulator.size,
            )
            item_sums = sums[row]
            if row == known:
                item_sums[:] = 0
                item_sums[DAYS_SINCE], item_sums[VISITS_SINCE] = days, visit
            item_sums[EVENTS] += 1
            item_sums[CARTS] += types[event] == CART
            if types[event] == PURCHASE:
                item_sums[DAYS_SINCE_BOUGHT] = item_sums[DAYS_SINCE_BOUGHT] if item_sums[PURCHASES] else days
                item_sums[PURCHASES] += 1
                purchases += 1
            if item_sums[RATE_SINCE_FIRST] != visit:
                item_sums[RATE_SINCE_FIRST], item_sums[DAYS_KNOWN] = visit, days
                item_sums[VISITS] += 1
                item_sums[SHORT_TERM_RATE] += short_weight
                item_sums[LONG_TERM_RATE] += long_weight
                item_sums[IN_DAYS] += in_days
                item_sums[IN_WEEKS] += in_weeks
                item_sums[IN_MONTHS] += in_months
                item_sums[FOCUS] += long_weight / (end - start)
                pairs += 1
        end = start
    count = accumulator.size[0]
    for row in range(count):
        sums[row, SHORT_TERM_RATE] /= short_total + 0.5
        sums[row, LONG_TERM_RATE] /= long_total + 0.5
        sums[row, FOCUS] /= long_total
    if count:
        visitor = sums[0]
        visitor[ALL_VISITS], visitor[ALL_ITEMS] = (
            0.6 * approximate_log(visit) - 1,
            0.5 * approximate_log(count) - 2,
        )
        visitor[DAYS_AWAY] = _scale_days(max(now - times[-1], 0) / DAY_MS)
        visitor[REPEAT_FRACTION], visitor[PURCHASE_FRACTION] = (
            3 * (1 - count / pairs) - 1,
            purchases / len(items),
        )
        visitor[VISIT_SIZE] = 0.7 * approximate_log(pairs / visit) - 1.5
    return count


@internal_kernel
def _scale_days(days: float) -> float:
    return 0.5 * approximate_log(days + 0.1) - 1


@allocating_kernel
def _count_votes(rates: Array, log_view: SessionLogView, accumulator: ScoreAccumulator) -> None:
    """Accumulate votes from recent sessions that contain the items with the highest `rates`, scaled to a maximum
    of 1.
    """
    keys, rows, anchors, similarity = (
        accumulator.session_keys,
        accumulator.session_rows,
        accumulator.anchors,
        accumulator.similarity,
    )
    keys[:], found = -1, 0
    for index in accumulator.chosen[: select_top_k(rates, _LOOKED_UP_ITEMS, accumulator.chosen)]:
        oldest, newest = get_occurrence_range(accumulator.items[index], _SESSIONS_PER_ITEM, log_view)
        for click in log_view.occurrences[oldest:newest]:
            slot = find_slot(keys, log_view.clicks[click, START])
            if keys[slot] < 0:
                keys[slot], rows[slot] = log_view.clicks[click, START], found
                anchors[found], similarity[found] = click, 0
                found += 1
            similarity[rows[slot]] += np.sqrt(rates[index])
    for row in range(found):
        similarity[row] /= np.sqrt(
            log_view.clicks[anchors[row], END] - log_view.clicks[anchors[row], START] + 3
        )
    max_votes = np.float32(1e-9)
    for neighbour in accumulator.chosen[: select_top_k(similarity[:found], _NEIGHBOURS, accumulator.chosen)]:
        anchor = anchors[neighbour]
        link_bits = get_link_bits(log_view.links, anchor)
        start, end = (
            max(log_view.clicks[anchor, START], anchor - LINK_RADIUS),
            min(log_view.clicks[anchor, END], anchor + LINK_RADIUS),
        )
        for click in range(start, end):
            if is_link_hidden(link_bits, click - anchor):
                continue
            row = get_or_insert_row(
                log_view.clicks[click, ITEM],
                accumulator.keys,
                accumulator.rows,
                accumulator.items,
                accumulator.votes,
                accumulator.size,
            )
            accumulator.votes[row, 0] += similarity[neighbour] / np.sqrt(end - start)
            max_votes = max(max_votes, accumulator.votes[row, 0])
    accumulator.votes[: accumulator.size[0], 0] /= max_votes


@allocating_kernel
def _select_candidates(
    rates: Array, metadata: VisitCatalogArrays, accumulator: ScoreAccumulator, priors: Array
) -> Array:
    """Write the prior logits to `priors`, and return the accumulator rows of the top allowed items."""
    top = 1e-300
    for added in (metadata.filtered_items, metadata.bestsellers[:_BESTSELLERS]):
        for item in added:
            get_or_insert_row(
                item,
                accumulator.keys,
                accumulator.rows,
                accumulator.items,
                accumulator.votes,
                accumulator.size,
            )
            top = max(top, metadata.weights[item, SHORT])
    size = accumulator.size[0]
    for row, item in enumerate(accumulator.items[:size]):
        probability = (
            0.1 * accumulator.votes[row, 0] + 0.05 * min(metadata.weights[item, SHORT] / top, 1) + 0.001
        )
        probability += rates[row] + 0.02 if row < len(rates) else 0
        is_allowed = item >= len(metadata.allowed) or metadata.allowed[item]
        priors[row] = approximate_log(probability) if is_allowed else -100
    chosen = accumulator.chosen[: select_top_k(priors[:size], VISIT_CANDIDATES, accumulator.chosen)]
    return chosen[priors[chosen] > -100]


@internal_kernel
def _write_history_features(item_sums: Array, item: int, returns: Array, out: Array) -> None:
    out[IN_HISTORY] = 1
    for feature in (VISITS, IN_DAYS, IN_WEEKS, IN_MONTHS, CARTS, PURCHASES):
        out[feature] = approximate_log(1 + item_sums[feature])
    for feature in (SHORT_TERM_RATE, LONG_TERM_RATE):
        out[feature] = 2 * np.sqrt(item_sums[feature])
    out[FOCUS] = 0.5 * approximate_log(item_sums[FOCUS] + 1e-4) + 2
    out[EVENTS] = approximate_log(item_sums[EVENTS] / item_sums[VISITS])
    out[DAYS_SINCE], out[DAYS_KNOWN] = _scale_days(item_sums[DAYS_SINCE]), _scale_days(item_sums[DAYS_KNOWN])
    out[VISITS_SINCE] = 0.6 * approximate_log(item_sums[VISITS_SINCE])
    out[RATE_SINCE_FIRST] = item_sums[VISITS] / item_sums[RATE_SINCE_FIRST]
    if item_sums[VISITS] > 1:
        mean_interval = (item_sums[DAYS_KNOWN] - item_sums[DAYS_SINCE]) / (item_sums[VISITS] - 1)
        out[OVERDUE] = 0.5 * approximate_log((item_sums[DAYS_SINCE] + 0.1) / (mean_interval + 0.1))
    if item_sums[PURCHASES]:
        out[DAYS_SINCE_BOUGHT] = _scale_days(item_sums[DAYS_SINCE_BOUGHT])
    if item < len(returns):
        out[RETURN_RATE] = 2 * approximate_log((returns[item, 0] + 3) / (returns[item, 1] + 3))


@internal_kernel
def _write_item_features(
    items: Array, log_view: SessionLogView, metadata: VisitCatalogArrays, out: Array
) -> None:
    for column, item in enumerate(items):
        for half_life in range(3):
            visitors = metadata.weights[item, half_life] * metadata.unit[half_life]
            out[VISITORS_SHORT + half_life, column] = 0.6 * approximate_log(visitors + 0.1) - 0.5 * half_life
        buyers, visitors = (
            metadata.weights[item, BOUGHT] * metadata.unit[BOUGHT],
            metadata.weights[item, MIDDLE] * metadata.unit[MIDDLE],
        )
        out[BUYERS, column] = 0.5 * approximate_log((buyers + 0.2) / (visitors + 2)) + 0.5
        if item < len(log_view.blocks) and log_view.blocks[item, COUNT]:
            since_last, since_first = (
                log_view.size - log_view.blocks[item, NEWEST],
                log_view.size - log_view.blocks[item, OLDEST],
            )
            out[SINCE_LAST_CLICK, column] = 0.4 * approximate_log(since_last + 100) - 3
            out[SINCE_FIRST_CLICK, column] = 0.5 * approximate_log(
                (since_first + 100) / (log_view.size + 100)
            )


@allocating_kernel
def _write_profile_features(
    items: Array, history_items: Array, sums: Array, metadata: VisitCatalogArrays, out: Array
) -> None:
    """Write each candidate's similarity to `history_items`, by embedding and by attribute value."""
    vectors = metadata.vectors
    for feature, weight in ((PROFILE_SIMILARITY, LONG_TERM_RATE), (RECENT_VISIT_SIMILARITY, IN_WEEKS)):
        profile = np.zeros(vectors.shape[1], np.float32)
        for row, item in enumerate(history_items):
            for column in range(len(profile) if item < len(vectors) else 0):
                profile[column] += (sums[row, weight] + np.float32(1e-6)) * vectors[item, column]
        scale = 3 / np.sqrt(compute_dot(profile, profile) + 1e-20)
        for column, item in enumerate(items):
            if item < len(vectors):
                out[feature, column] = scale * compute_dot(profile, vectors[item]) - 1.5
    # Hash collisions between values are acceptable for a feature.
    fractions, total = np.zeros(_VALUE_SLOTS, np.float32), sums[:, LONG_TERM_RATE].sum()
    for row, item in enumerate(history_items):
        for value in metadata.item_values[item]:
            fractions[value % _VALUE_SLOTS] += (value >= 0) * sums[row, LONG_TERM_RATE] / total
    for column, item in enumerate(items):
        similarity, count = 0.0, 0
        for value in metadata.item_values[item]:
            if value >= 0:
                similarity, count = (
                    similarity + approximate_log(fractions[value % _VALUE_SLOTS] + 0.002),
                    count + 1,
                )
        out[VALUE_FRACTION, column] = 0.7 * similarity / count + 2.5 if count else 0
