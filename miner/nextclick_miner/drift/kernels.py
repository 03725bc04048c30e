"""The kernels of `ChangeDetector`: log each graphlet, and test the patterns that it contains.

A value or a step is logged as a graphlet whose only pattern is itself.
"""

from typing import NamedTuple

import numpy as np

from nextclick_miner.drift.likelihood import (
    DOWN,
    MIN_OCCURRENCES,
    UP,
    add_hull_vertex,
    compute_length_effect,
    compute_log_likelihood_ratio,
    compute_rarity_class,
    find_change_point,
)
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.graphlets.hash_table import (
    COUNT,
    EXTRA,
    NEXT,
    USED,
    Nodes,
    compute_bucket,
    find_row,
    get_nodes,
    has_nodes,
    insert_row,
    to_int64,
)
from nextclick_miner.graphlets.shapes import MAX_SUBPATTERNS
from nextclick_miner.kernels import inline_kernel, kernel

# A log row is one graphlet of one session. Session indices are relative to `floor`.
SESSION, VISITOR = COUNT, EXTRA
# Columns of `tests`: the baseline's first session, the count since then, the last occurrence's timestamp, and the
# likelihood ratio required before the expensive session length check is repeated.
ORIGIN, SEEN, LAST, RETEST_THRESHOLD = range(4)
# Columns of `detections`.
AT, DIRECTION, NATS, SINCE, START, BEFORE, AFTER, THRESHOLD, LENGTH_EFFECT = range(9)
# A visitor within this many of a value set's latest occurrences is not counted for it again.
_VISITOR_LOOKBACK = 8
# Below this adjusted log likelihood ratio, a change is attributed to session lengths.
_MIN_ADJUSTED_RATIO = 2.0


class DetectorArrays(NamedTuple):
    """Kernel arguments. The arrays from `tests` to `detections` have one row per tracked pattern."""

    log: np.ndarray
    log_heads: np.ndarray
    tracked: np.ndarray
    tracked_heads: np.ndarray
    tests: np.ndarray
    hulls: np.ndarray
    period_counts: np.ndarray
    detections: np.ndarray
    thresholds: np.ndarray  # log likelihood ratio thresholds, by direction and rarity class
    dispersions: np.ndarray  # threshold multiplier per value; empty for steps and patterns
    subpattern_offsets: np.ndarray  # the patterns contained in each mask, as in `shapes`
    subpatterns: np.ndarray
    # The next three are `RecentSessions` arrays, sliced to start at `floor`.
    times: np.ndarray
    strata: np.ndarray
    earlier: np.ndarray
    floor: int
    period_starts: np.ndarray
    min_change: float
    min_span: int
    grows_with_length: bool  # whether longer sessions contain more of these subjects


@kernel
def observe_entries(state: DetectorArrays, entries: np.ndarray, detected: np.ndarray) -> tuple[int, int]:
    """Log `entries`, in session order, and write the rows of the changed patterns to `detected`.

    Returns the number of entries processed before `tracked` was full, and the number of detections.
    """
    log, log_heads, tracked, tracked_heads = state.log, state.log_heads, state.tracked, state.tracked_heads
    tests, hulls, period_counts, times = state.tests, state.hulls, state.period_counts, state.times
    subpattern_offsets, subpatterns, period_starts = (
        state.subpattern_offsets,
        state.subpatterns,
        state.period_starts,
    )
    siblings = np.empty(log_heads[USED] + len(entries), np.int64)
    detection_count = 0
    for entry in range(len(entries)):
        if tracked_heads[USED] + MAX_SUBPATTERNS > len(tracked):
            return entry, detection_count
        nodes, mask = get_nodes(entries, entry), to_int64(entries[entry, MASK])
        session, visitor = to_int64(entries[entry, SESSION]), entries[entry, VISITOR]
        bucket = compute_bucket(log_heads, nodes, to_int64(0))
        sibling_count = _find_siblings(log, log_heads, nodes, siblings, to_int64(_VISITOR_LOOKBACK))
        repeated = False
        for sibling in range(sibling_count if visitor else 0):
            repeated |= log[siblings[sibling], VISITOR] == visitor
        if repeated:
            continue
        row = insert_row(log, log_heads, bucket, nodes, mask)
        log[row, SESSION], log[row, VISITOR] = session, visitor
        complete = sibling_count < _VISITOR_LOOKBACK

        for subpattern_index in range(subpattern_offsets[mask], subpattern_offsets[mask + 1]):
            pattern = to_int64(subpatterns[subpattern_index])
            bucket = compute_bucket(tracked_heads, nodes, pattern)
            row = find_row(tracked, tracked_heads, bucket, nodes, pattern)
            if row < 0:
                if sibling_count + 1 < MIN_OCCURRENCES:
                    continue
                if not complete:
                    # The chain now starts with this entry, which is counted below.
                    sibling_count = _find_siblings(log, log_heads, nodes, siblings, len(siblings))
                    complete = True
                occurrence_count = 1
                for sibling in siblings[:sibling_count]:
                    occurrence_count += (
                        log[sibling, MASK] & pattern == pattern and log[sibling, SESSION] < session
                    )
                if occurrence_count < MIN_OCCURRENCES:
                    continue
                row = insert_row(tracked, tracked_heads, bucket, nodes, pattern)
                tests[row, ORIGIN] = state.floor
                for past in find_occurrences(log, log_heads, nodes, pattern, to_int64(0))[:-1]:
                    _record_occurrence(tests, hulls, row, state.floor + past)
                    _increment_period(period_counts, row, period_starts, times[past])
            _record_occurrence(tests, hulls, row, state.floor + session)
            _increment_period(period_counts, row, period_starts, times[session])
            tests[row, LAST] = times[session]
            if _test_change(state, row, to_int64(UP), state.floor + session):
                detected[detection_count] = row
                detection_count += 1
    return len(entries), detection_count


@kernel
def sweep_patterns(state: DetectorArrays, session: int, rates: np.ndarray, detected: np.ndarray) -> int:
    """Test for decreases, which no occurrence triggers, and add occurrences per session to `rates` by class."""
    tests = state.tests
    detection_count = 0
    for row in range(to_int64(state.tracked_heads[USED])):
        sessions, count = session + 1 - tests[row, ORIGIN], tests[row, SEEN]
        rates[compute_rarity_class(sessions, count)] += count / max(sessions, 1_000)
        if count > MIN_OCCURRENCES and _test_change(state, row, to_int64(DOWN), session):
            detected[detection_count] = row
            detection_count += 1
    return detection_count


@kernel
def find_occurrences(
    log: np.ndarray, log_heads: np.ndarray, nodes: Nodes, pattern: int, since: int
) -> np.ndarray:
    """Return the logged sessions from index `since` on that contain `pattern`, oldest first."""
    sessions = []
    row = to_int64(log_heads[compute_bucket(log_heads, nodes, to_int64(0))])
    while row >= 0 and log[row, SESSION] >= since:
        if has_nodes(log, row, nodes) and log[row, MASK] & pattern == pattern:
            sessions.append(to_int64(log[row, SESSION]))
        row = log[row, NEXT]
    return np.array(sessions[::-1])


@kernel
def count_occurrences(
    log: np.ndarray,
    heads: np.ndarray,
    keys: np.ndarray,
    columns: np.ndarray,
    since: int,
    counts: np.ndarray,
) -> None:
    """Add each occurrence of a key in session `since + s` to counts[key, columns[s]]."""
    for key in range(len(keys)):
        for session in find_occurrences(log, heads, get_nodes(keys, key), to_int64(keys[key, MASK]), since):
            if session - since < len(columns) and columns[session - since] >= 0:
                counts[key, columns[session - since]] += 1


@kernel
def find_rows(tracked: np.ndarray, heads: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each key's row in `tracked`, or -1."""
    rows = np.empty(len(keys), np.int64)
    for key in range(len(keys)):
        nodes, pattern = get_nodes(keys, key), to_int64(keys[key, MASK])
        rows[key] = find_row(tracked, heads, compute_bucket(heads, nodes, pattern), nodes, pattern)
    return rows


@kernel
def _find_siblings(log: np.ndarray, heads: np.ndarray, nodes: Nodes, rows: np.ndarray, limit: int) -> int:
    """Write the latest `limit` log rows with these `nodes` to `rows`, and return their count."""
    count = 0
    row = to_int64(heads[compute_bucket(heads, nodes, to_int64(0))])
    while row >= 0 and count < limit:
        if has_nodes(log, row, nodes):
            rows[count] = row
            count += 1
        row = log[row, NEXT]
    return count


@kernel
def _record_occurrence(tests: np.ndarray, hulls: np.ndarray, row: int, session: int) -> None:
    sessions, count = session - tests[row, ORIGIN], tests[row, SEEN]
    add_hull_vertex(hulls, row, to_int64(UP), sessions, count)
    add_hull_vertex(hulls, row, to_int64(DOWN), sessions + 1, count + 1)
    tests[row, SEEN] = count + 1


@kernel
def _increment_period(counts: np.ndarray, row: int, period_starts: np.ndarray, time: int) -> None:
    period = len(period_starts) - 1
    while period >= 0 and period_starts[period] > time:
        period -= 1
    if period >= 0:
        counts[row, period] += 1


@inline_kernel
def _test_change(state: DetectorArrays, row: int, direction: int, session: int) -> bool:
    sessions, count = session + 1 - state.tests[row, ORIGIN], state.tests[row, SEEN]
    threshold = state.thresholds[direction, compute_rarity_class(sessions, count)]
    if state.tracked[row, 0] < len(state.dispersions):
        threshold *= state.dispersions[state.tracked[row, 0]]
    needed = max(threshold, state.tests[row, RETEST_THRESHOLD])
    nats, baseline, before = find_change_point(
        state.hulls, row, direction, sessions, count, needed, state.min_change
    )
    lasted = sessions - baseline >= state.min_span
    return (
        nats > 0
        and lasted
        and _confirm_change(state, row, direction, session, threshold, nats, baseline, before)
    )


@kernel
def _confirm_change(
    state: DetectorArrays,
    row: int,
    direction: int,
    session: int,
    threshold: float,
    nats: float,
    baseline: int,
    before: int,
) -> bool:
    """Retest the change stratified by session length. If it is confirmed or rejected, start a new baseline."""
    tests, floor = state.tests, state.floor
    start, after = tests[row, ORIGIN] + baseline, tests[row, SEEN] - before
    effect = 1.0
    if start > floor and state.grows_with_length:
        nodes, pattern = get_nodes(state.tracked, row), to_int64(state.tracked[row, MASK])
        first = max(tests[row, ORIGIN] - floor, 0)
        occurrences = find_occurrences(state.log, state.log_heads, nodes, pattern, first)
        effect = compute_length_effect(
            occurrences, state.strata, state.earlier, first, start - floor, session + 1 - floor
        )
    # Session lengths may explain a change, but must not create one.
    effect = max(effect, 1.0) if direction == UP else min(effect, 1.0)
    since = session + 1 - start
    adjusted_ratio = compute_log_likelihood_ratio(
        direction, before, float(baseline), after, since * effect, 0.0, state.min_change
    )
    if _MIN_ADJUSTED_RATIO <= adjusted_ratio < threshold:
        tests[row, RETEST_THRESHOLD] = int(nats + threshold - adjusted_ratio)
        return False
    detection = state.detections[row]
    detection[AT], detection[DIRECTION], detection[NATS], detection[START] = (
        session,
        direction,
        adjusted_ratio,
        start,
    )
    detection[SINCE], detection[THRESHOLD], detection[LENGTH_EFFECT] = tests[row, ORIGIN], threshold, effect
    # An increase's span starts and ends with an occurrence, so exclude one from its fraction.
    detection[BEFORE], detection[AFTER] = before / baseline, (after - (direction == UP)) / since
    # The sessions that showed the change were selected for being extreme, so they would bias a baseline.
    tests[row, ORIGIN], tests[row, SEEN], tests[row, RETEST_THRESHOLD] = session + 1, 0, 0
    state.hulls[row, UP, 0, 0] = state.hulls[row, DOWN, 0, 0] = 0
    return adjusted_ratio >= threshold
