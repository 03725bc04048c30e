"""Statistical tests on the transitions of the session log: when behaviour changed, and for which items."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, prefetch_row
from nextclick_online_model.data.session_log import END, ITEM, START
from nextclick_online_model.data.votes import SessionLogView, get_occurrence_range

_TESTED_TRANSITIONS, _SEARCHED_CLICKS = 3, 64
_MIN_SESSIONS_BEFORE, _MIN_SESSIONS_AFTER = 300, 30
_CHANGE_Z_SCORE, _MIN_RELATIVE_DROP = 5.0, 0.1
# An epoch is outdated if its transitions predict recent ones at less than this ratio of the recent ones' own rate.
_MAX_HIT_RATIO, _OUTDATED_Z_SCORE = 0.7, 3.0
# The assumed probability that an unchanged item's transition is in an epoch, and the count that gives half of it.
_MAX_COVERAGE, _HALF_COVERAGE_COUNT = 0.5, 10
_CHANGED_POSTERIOR, _RESTORED_POSTERIOR, _EM_ITERATIONS = 0.8, 0.4, 30


@allocating_kernel
def compute_known_fractions(items: Array, offsets: Array, log_view: SessionLogView) -> Array:
    """Return the fraction of each session's first transitions that the log has, in either direction.

    Only transitions between two logged items count, so that new items are not a change. NaN if there are none.
    """
    fractions, clicks = np.empty(len(offsets) - 1, np.float32), log_view.clicks
    for session in range(len(fractions)):
        known_count = tested_count = 0
        for event in range(offsets[session] + 1, offsets[session + 1]):
            oldest, newest = get_occurrence_range(items[event - 1], _SEARCHED_CLICKS, log_view)
            first, end = get_occurrence_range(items[event], 1, log_view)
            if tested_count == _TESTED_TRANSITIONS:
                break
            if items[event] == items[event - 1] or oldest == newest or first == end:
                continue
            tested_count += 1
            for click in log_view.occurrences[oldest:newest]:
                prefetch_row(clicks, click)
            for click in log_view.occurrences[oldest:newest]:
                before, after = max(click - 1, clicks[click, START]), min(click + 1, clicks[click, END] - 1)
                if clicks[before, ITEM] == items[event] or clicks[after, ITEM] == items[event]:
                    known_count += 1
                    break
        fractions[session] = known_count / tested_count if tested_count else np.nan
    return fractions


def find_drop(values: Array) -> int | None:
    """Return the most likely index at which the mean of `values` fell, or None if no drop is significant."""
    before = np.arange(_MIN_SESSIONS_BEFORE, len(values) - _MIN_SESSIONS_AFTER)
    if not len(before):
        return None
    sums, after = values.cumsum(dtype=np.float64), len(values) - before
    means = sums[before - 1] / before
    drops = means - (sums[-1] - sums[before - 1]) / after
    z_scores = drops / np.sqrt((values.var() + 1e-3) * (1 / before + 1 / after))
    best = z_scores.argmax()
    is_drop = z_scores[best] > _CHANGE_Z_SCORE and drops[best] > _MIN_RELATIVE_DROP * means[best]
    return int(before[best]) if is_drop else None


@allocating_kernel
def _list_transitions(clicks: Array) -> Array:
    """Return the item pairs [n, 2] of adjacent `clicks`, smaller index first. A session's repeats are omitted."""
    pairs, count = np.empty((len(clicks), 2), np.int64), 0
    keys, sessions = np.full(1024, -1, np.int64), np.empty(1024, np.int32)
    for click in range(1, len(clicks)):
        one, other = clicks[click - 1, ITEM], clicks[click, ITEM]
        if one != other and clicks[click - 1, START] == clicks[click, START]:
            pairs[count, 0], pairs[count, 1] = min(one, other), max(one, other)
            key = pairs[count, 0] * 2147483659 + pairs[count, 1]
            slot = key * 2654435761 >> 12 & 1023
            count += keys[slot] != key or sessions[slot] != clicks[click, START]
            keys[slot], sessions[slot] = key, clicks[click, START]
    return pairs[:count]


@allocating_kernel
def _count_matches(pairs: Array, counted: Array) -> Array:
    """Return how often each row of `pairs` occurs in `counted`."""
    size = 8
    while size < 4 * len(pairs):
        size *= 2
    keys, counts, slots = (
        np.full(size, -1, np.int64),
        np.zeros(size, np.int64),
        np.empty(len(pairs), np.int64),
    )
    for row in range(len(pairs)):
        key = pairs[row, 0] * 2147483659 + pairs[row, 1]
        slots[row] = find_slot(keys, key)
        keys[slots[row]] = key
    for row in range(len(counted)):
        counts[find_slot(keys, counted[row, 0] * 2147483659 + counted[row, 1])] += 1
    for row in range(len(pairs)):
        slots[row] = counts[slots[row]]
    return slots


def find_changed_items(old_clicks: Array, recent_clicks: Array, previous: Array) -> Array:
    """Return a mask of the items whose transitions in `old_clicks` no longer predict those in `recent_clicks`.

    No item has changed unless the recent transitions predict each other better. Random clicks, such as a crawler's,
    lower both hit rates. Where the evidence is inconclusive, the mask `previous` stands.
    """
    item_count = len(previous)
    old, recent = _list_transitions(old_clicks), _list_transitions(recent_clicks)
    old_counts, recent_counts = (np.bincount(pairs.ravel(), minlength=item_count) for pairs in (old, recent))
    # Each transition is tested from both ends: [n, 2] probabilities of the other end, by each memory.
    old_rates = _count_matches(recent, old)[:, None] / np.maximum(old_counts[recent], 1)
    recent_rates = (_count_matches(recent, recent)[:, None] - 1) / np.maximum(recent_counts[recent] - 1, 1)
    is_comparable = (old_counts[recent] > 0) & (recent_counts[recent] > 1)
    margins = (is_comparable * (_MAX_HIT_RATIO * recent_rates - old_rates)).sum(axis=1)
    # Each match between recent transitions is counted by both of them, which doubles the variance.
    z_score = margins.sum() / np.sqrt(2 * np.square(margins).sum() + 1e-12)
    if z_score < _OUTDATED_Z_SCORE:
        return previous & (z_score > -_OUTDATED_Z_SCORE)

    # An unchanged item's partners follow a mixture of its old transitions and popularity, a changed item's only the
    # latter. The fraction of changed items, estimated by EM, is the prior of those with few recent clicks.
    coverage = _MAX_COVERAGE * old_counts[recent] / (old_counts[recent] + _HALF_COVERAGE_COUNT)
    popularity = recent_counts[recent[:, ::-1]] / recent.size
    log_ratios = -np.log(1 - coverage + coverage * old_rates / popularity)
    ratios = np.exp(np.bincount(recent.ravel(), log_ratios.ravel(), item_count).clip(-30, 30))
    observed, prior = ratios[(old_counts > 0) & (recent_counts > 0)], 0.5
    for _ in range(_EM_ITERATIONS):
        prior = np.mean(prior * observed / (prior * observed + 1 - prior))
    posteriors = prior * ratios / (prior * ratios + 1 - prior)
    return (old_counts > 0) & (posteriors > np.where(previous, _RESTORED_POSTERIOR, _CHANGED_POSTERIOR))
