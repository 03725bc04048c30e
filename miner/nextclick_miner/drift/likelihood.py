"""Sequential test for a rate change of one value, step or pattern at any point since its baseline began.

The statistic is the log likelihood ratio, in nats, of two Poisson rates against one. On the curve of cumulative
count against sessions, the most likely change point is a vertex of the lower convex hull for an increase, and
of the upper hull for a decrease (as in the FOCuS detector). A hull has about ln(count) vertices, so a few
candidates cover every possible change point.
"""

import math

import numpy as np

from nextclick_miner.graphlets.hash_table import to_int64
from nextclick_miner.kernels import kernel

UP, DOWN = 0, 1
# A hull is int32[MAX_VERTICES + 1, 2]: the vertex count, then (sessions, count) for each vertex.
MAX_VERTICES = 10
# Fewer occurrences raise no alert, regardless of their likelihood ratio.
MIN_OCCURRENCES = 4
MIN_BASELINE, MIN_SPAN = 500, 50  # sessions
# Rarity class c occurs about once in 2**c sessions.
RARITY_CLASSES = 40
# Patterns rarer than 1 in 2,000 sessions matter least, so they get less of the error budget.
_WEIGHTS = np.exp(-np.clip(np.arange(RARITY_CLASSES) - 11, 0, 2))


def compute_thresholds(rates: np.ndarray, quiet_sessions: int, margins: tuple[float, float]) -> np.ndarray:
    """Return float64[2, RARITY_CLASSES] alert thresholds, given `rates`: occurrences per session by class.

    Each occurrence is one test, which exceeds a threshold of h nats by chance with probability about e^-h. This
    is a weighted Bonferroni correction over all tests in `quiet_sessions`. A class's weight decreases with the
    number of tests in it and in all more common classes, so that the many rare patterns do not raise the
    threshold of the few common ones. `margins` (increase, decrease) correct for the search over change points.
    """
    # An empty class may gain a pattern before the thresholds are next updated.
    weights = _WEIGHTS / np.maximum(rates.cumsum(), 1e-3 + 0.5 ** np.arange(RARITY_CLASSES))
    return np.log(quiet_sessions * max(rates @ weights, 1) / weights) + np.array(margins)[:, None]


@kernel
def compute_rarity_class(sessions: int, count: int) -> int:
    return min(max(math.frexp(sessions / (count + 1))[1], 0), RARITY_CLASSES - 1)


@kernel
def add_hull_vertex(hulls: np.ndarray, row: int, direction: int, sessions: int, count: int) -> None:
    sign = 1 if direction == UP else -1
    top = hulls[row, direction, 0, 0]
    while top:
        x, y = hulls[row, direction, top, 0], hulls[row, direction, top, 1]
        base_x = hulls[row, direction, top - 1, 0] if top > 1 else 0
        base_y = hulls[row, direction, top - 1, 1] if top > 1 else 0
        if sign * ((x - base_x) * (count - y) - (y - base_y) * (sessions - x)) > 0:
            break
        top -= 1
    if top == MAX_VERTICES:
        for vertex in range(_find_flattest_vertex(hulls[row, direction]), top):
            for axis in range(2):
                hulls[row, direction, vertex, axis] = hulls[row, direction, vertex + 1, axis]
        top -= 1
    hulls[row, direction, top + 1, 0], hulls[row, direction, top + 1, 1] = sessions, count
    hulls[row, direction, 0, 0] = top + 1


@kernel
def _find_flattest_vertex(hull: np.ndarray) -> int:
    """Return the vertex of a full `hull` that forms the smallest triangle with its neighbours, for removal."""
    flattest, min_area = 1, math.inf
    for vertex in range(1, MAX_VERTICES):
        x, y = (hull[vertex - 1, 0], hull[vertex - 1, 1]) if vertex > 1 else (np.int32(0), np.int32(0))
        area = (hull[vertex, 0] - x) * (hull[vertex + 1, 1] - y) - (hull[vertex, 1] - y) * (
            hull[vertex + 1, 0] - x
        )
        if abs(area) < min_area:
            flattest, min_area = vertex, abs(area)
    return flattest


@kernel
def find_change_point(
    hulls: np.ndarray,
    row: int,
    direction: int,
    sessions: int,
    count: int,
    threshold: float,
    min_change: float,
) -> tuple[float, int, int]:
    """Return the highest ratio that reaches `threshold`, or 0, and the sessions and count before the change."""
    best, best_x, best_y = 0.0, to_int64(0), to_int64(0)
    for vertex in range(1, hulls[row, direction, 0, 0] + 1):
        x, y = to_int64(hulls[row, direction, vertex, 0]), to_int64(hulls[row, direction, vertex, 1])
        occurrence_count = count - y if direction == UP else y
        if x < MIN_BASELINE or sessions - x < MIN_SPAN or occurrence_count < MIN_OCCURRENCES:
            continue
        nats = compute_log_likelihood_ratio(
            direction, y, float(x), count - y, float(sessions - x), threshold, min_change
        )
        if nats >= threshold and nats > best:
            best, best_x, best_y = nats, x, y
    return best, best_x, best_y


@kernel
def compute_log_likelihood_ratio(
    direction: int,
    before: int,
    baseline: float,
    after: int,
    since: float,
    threshold: float,
    min_change: float,
) -> float:
    """Compare `before` occurrences in `baseline` sessions with `after` occurrences in `since` sessions.

    May return 0 if the ratio is below `threshold`.
    """
    if direction == UP:
        # An increase is tested at an occurrence, so that occurrence is conditioned on and not counted.
        after -= 1
        if after * baseline <= min_change * before * since:
            return 0.0
    elif after * baseline * min_change >= before * since:
        return 0.0
    expected_after = (before + after) * since / (baseline + since)
    expected_before = (before + after) * baseline / (baseline + since)
    # Pearson's statistic is an upper bound on the ratio, and needs no logarithm.
    if (after - expected_after) ** 2 * (before + after) < threshold * expected_after * expected_before:
        return 0.0
    nats = before * math.log(before / expected_before) if before else 0.0
    return nats + (after * math.log(after / expected_after) if after else 0.0)


@kernel
def compute_length_effect(
    occurrences: np.ndarray, strata: np.ndarray, earlier: np.ndarray, first: int, start: int, stop: int
) -> float:
    """Return the factor by which session lengths alone would have changed the pattern's rate at `start`.

    All positions are rows of `strata` and `earlier`. Each occurrence between `first` and `stop` is assigned the
    probability of following `start` that the other sessions of its stratum have.
    """
    counts = np.zeros((2, earlier.shape[1]), np.int64)
    for session in occurrences:
        if session >= first:
            counts[int(session >= start), strata[session]] += 1
    overall = (stop - start) / (stop - first)
    total, late = 0, 0.0
    for stratum in range(earlier.shape[1]):
        stratum_count = counts[0, stratum] + counts[1, stratum]
        others = earlier[stop, stratum] - earlier[first, stratum] - stratum_count
        late_others = earlier[stop, stratum] - earlier[start, stratum] - counts[1, stratum]
        # Shrink a sparse stratum towards the overall probability.
        late += stratum_count * (late_others + 4 * overall) / (others + 4)
        total += stratum_count
    return late / (total - late) * (1 - overall) / overall if total else 1.0
