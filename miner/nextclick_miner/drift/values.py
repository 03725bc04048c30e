"""Converts the views of a value into occurrences for the sequential test.

A session's views are correlated, so counting each would inflate the likelihood ratio, and one long session
could cause an alert. Each session divides one unit of credit among its views, and a value has an occurrence
whenever its credit reaches a full unit.
"""

import numpy as np

from nextclick_miner.graphlets.enumeration import MASK, Graphlets
from nextclick_miner.graphlets.shapes import BIT
from nextclick_miner.kernels import kernel

_UNIT = 1 << 20
_BLOCK_SESSIONS, _BLOCKS = 128, 400
# A value's dispersion is estimated from `_MIN_OCCURRENCES` occurrences, with a prior of `_PRIOR_BLOCKS` blocks at
# dispersion 1.
_MIN_OCCURRENCES, _PRIOR_BLOCKS = 200, 10


def compute_value_occurrences(
    labels: list[str],
    value_indices: np.ndarray,
    session_indices: np.ndarray,
    lengths: np.ndarray,
    credits: np.ndarray,
) -> Graphlets:
    """Return occurrences from each view's value and session index. Updates the remainders in `credits`."""
    is_occurrence = _accumulate_credits(value_indices, _UNIT // lengths[session_indices], credits)
    keys = np.full((is_occurrence.sum(), MASK + 1), -1, np.int32)
    keys[:, 0], keys[:, MASK] = value_indices[is_occurrence], BIT[0, 0]
    return Graphlets(
        labels, keys, np.searchsorted(session_indices[is_occurrence], np.arange(len(lengths) + 1))
    )


def estimate_dispersions(values: np.ndarray, sessions: np.ndarray, labels: int) -> np.ndarray:
    """Return each value's index of dispersion, which is 1 for a Poisson count.

    Fractional credit lowers it, and bursty traffic raises it. It is estimated from differences between adjacent
    blocks of sessions, so that a sustained change has little effect.
    """
    blocks = (sessions.max(initial=0) - sessions) // _BLOCK_SESSIONS
    count = min(int(blocks.max(initial=0)), _BLOCKS)
    values, blocks = values[blocks < count], blocks[blocks < count]
    common = np.flatnonzero(np.bincount(values) >= _MIN_OCCURRENCES)
    if count < 2 or not len(common):
        return np.ones(labels)
    known = np.isin(values, common)
    cells = np.searchsorted(common, values[known]) * count + blocks[known]
    counts = np.bincount(cells, minlength=len(common) * count).reshape(-1, count)
    measured = (np.diff(counts) ** 2).mean(axis=1) / 2 / counts.mean(axis=1)
    result = np.full(labels, max(np.median(measured), 1.0))
    # Add one standard error, because an underestimate would cause false alerts.
    result[common] = (measured * (count + np.sqrt(3 * count)) + _PRIOR_BLOCKS) / (count + _PRIOR_BLOCKS)
    return result


@kernel
def _accumulate_credits(value_indices: np.ndarray, increments: np.ndarray, credits: np.ndarray) -> np.ndarray:
    is_occurrence = np.empty(len(value_indices), np.bool_)
    for view in range(len(value_indices)):
        total = credits[value_indices[view]] + increments[view]
        is_occurrence[view], credits[value_indices[view]] = total >= _UNIT, total % _UNIT
    return is_occurrence
