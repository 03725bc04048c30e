"""Network inputs other than the click vectors. Built here for inference, and in training/steps.py for training."""

from typing import Any, NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel
from nextclick_online_model.data.sessions import PURCHASE, Queries, Sessions
from nextclick_online_model.neural.ops.pairs import AttentionPairs, TensorLike
from nextclick_online_model.settings import CONTEXT

# The attention window of each click within a layer. The final pooling covers the full context.
ATTENTION_WINDOW = 12

# An event code combines the event type with the bucket of the time since the previous event.
_GAP_SECONDS = (1, 3, 10, 30, 90, 300, 900)
GAP_BUCKETS = len(_GAP_SECONDS) + 1
EVENT_CODES = (PURCHASE + 1) * GAP_BUCKETS

# The repeat term's four features share one embedding table. These are their row offsets; distance starts at 0.
MAX_REPEAT_COUNT = 8
EARLIER_CLICKS, LENGTH, REPEATS = CONTEXT, CONTEXT + MAX_REPEAT_COUNT, 2 * CONTEXT + MAX_REPEAT_COUNT + 1
REPEAT_FEATURE_ROWS = REPEATS + MAX_REPEAT_COUNT + 1


class NetworkBatch(NamedTuple):
    """Inputs for predicting the item after each click in `positions`.

    `local_pairs` pairs each click with the last ATTENTION_WINDOW clicks of its session, and `history` pairs
    each query with all of them. Their codes are distances. `session_items` holds the item of each history pair,
    or -1 if it recurs later in that query. The `*_features` index the repeat term's embedding. `layout` is the
    result of the network's `build_layout`.
    """

    positions: TensorLike
    events: TensorLike
    local_pairs: AttentionPairs
    history: AttentionPairs
    session_items: TensorLike
    click_features: TensorLike
    length_features: TensorLike
    repeat_features: TensorLike
    layout: Any = None

    @classmethod
    def from_queries(cls, queries: Queries, layout: Any) -> "NetworkBatch":
        sessions, positions = queries.sessions, queries.positions
        columns = sessions.items, sessions.types, sessions.times, sessions.offsets
        events, local_pairs, history, features = _build_batch_arrays(
            *columns, queries.click_starts, positions
        )
        return cls._make(
            (
                positions,
                events,
                AttentionPairs._make(local_pairs),
                AttentionPairs._make(history),
                *features,
                layout,
            )
        )


@allocating_kernel
def _build_batch_arrays(
    items: Array, types: Array, times: Array, offsets: Array, starts: Array, positions: Array
) -> tuple[Any, ...]:
    local_pairs = _build_causal_pairs(np.arange(len(starts)), starts, np.int64(ATTENTION_WINDOW))
    history = _build_causal_pairs(positions, starts, np.int64(CONTEXT))
    features = _compute_repeat_features(items, starts, positions, history[0], history[1])
    return _compute_event_codes(types, times, offsets), local_pairs, history, features


def compute_event_codes(sessions: Sessions) -> Array:
    return _compute_event_codes(sessions.types, sessions.times, sessions.offsets)


@allocating_kernel
def _compute_event_codes(types: Array, times: Array, offsets: Array) -> Array:
    codes = np.empty(len(types), np.int64)
    for session in range(len(offsets) - 1):
        for click in range(offsets[session], offsets[session + 1]):
            gap = times[click] - times[max(click - 1, offsets[session])]
            codes[click] = types[click] * GAP_BUCKETS
            for seconds in _GAP_SECONDS:
                codes[click] += gap >= 1000 * seconds
    return codes


@allocating_kernel
def _build_causal_pairs(positions: Array, starts: Array, window: int) -> tuple[Array, Array, Array, int]:
    size = 0
    for position in positions:
        size += min(position - starts[position] + 1, window)
    rows, sources, distances = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64)
    pair = 0
    for row, position in enumerate(positions):
        for distance in range(min(position - starts[position] + 1, window)):
            rows[pair], sources[pair], distances[pair] = row, position - distance, distance
            pair += 1
    return rows, sources, distances, len(positions)


@allocating_kernel
def _compute_repeat_features(
    items: Array, starts: Array, positions: Array, rows: Array, sources: Array
) -> tuple[Array, Array, Array, Array]:
    click_features, next_same = np.empty(len(items), np.int64), np.empty(len(items), np.int64)
    for click in range(len(items)):
        click_features[click], next_same[click] = EARLIER_CLICKS, len(items)
        for earlier in range(click - 1, starts[click] - 1, -1):
            if items[earlier] == items[click]:
                click_features[click] = min(click_features[earlier] + 1, EARLIER_CLICKS + MAX_REPEAT_COUNT)
                next_same[earlier] = click
                break
    length_features, repeat_features = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for row, position in enumerate(positions):
        length_features[row], repeat_features[row] = LENGTH + position - starts[position] + 1, REPEATS
    session_items = np.empty(len(rows), np.int32)
    for pair, row in enumerate(rows):
        session_items[pair] = items[sources[pair]]
        if next_same[sources[pair]] <= positions[row]:
            session_items[pair], repeat_features[row] = (
                -1,
                min(repeat_features[row] + 1, REPEATS + MAX_REPEAT_COUNT),
            )
    return session_items, click_features, length_features, repeat_features
