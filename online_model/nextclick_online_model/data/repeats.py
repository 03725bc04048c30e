"""Deduplicates a visitor's repeated events, such as page reloads and back-and-forth navigation."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, find_slot, inline_kernel
from nextclick_online_model.data.sessions import PURCHASE, HistoryBatch, Sessions

NEVER = np.iinfo(np.int64).max
# Some repeated transitions are genuine, and the networks learn the repeat rate from them.
MAX_TRANSITION_REPEATS = 3


def compute_repeat_gaps(sessions: Sessions) -> Array:
    """Return [events, types]: milliseconds since the visitor's last event of at least that type on the item, or
    NEVER.

    The gap is 0 within a session, and for types above that of the event.
    """
    histories = sessions.histories or HistoryBatch.create_empty(len(sessions))
    columns = (sessions.items, sessions.types, sessions.times, sessions.offsets)
    return _compute_repeat_gaps(
        *columns, histories.items, histories.types, histories.times, histories.starts, histories.ends
    )


def drop_repeated_transitions(sessions: Sessions) -> Sessions:
    """Drop events whose transitions occur in the visitor's history, or exceed MAX_TRANSITION_REPEATS in the
    session.
    """
    histories = sessions.histories or HistoryBatch.create_empty(len(sessions))
    kept = _mark_new_transitions(
        sessions.items, sessions.offsets, histories.items, histories.times, histories.starts, histories.ends
    )
    return sessions if kept.all() else sessions.filter_events(kept)


@inline_kernel
def _compute_table_size(entries: int) -> int:
    size = 8
    while size < 2 * entries:
        size *= 2
    return size


@allocating_kernel
def _compute_repeat_gaps(
    items: Array,
    types: Array,
    times: Array,
    offsets: Array,
    past_items: Array,
    past_types: Array,
    past_times: Array,
    starts: Array,
    ends: Array,
) -> Array:
    gaps = np.zeros((len(items), PURCHASE + 1), np.int64)
    for session in range(len(starts)):
        first, end = offsets[session], offsets[session + 1]
        size = _compute_table_size(end - first)
        keys, latest = np.full(size, -1, np.int64), np.full((size, PURCHASE + 1), NEVER, np.int64)
        for event in range(first, end):
            keys[find_slot(keys, items[event])] = items[event]
        for event in range(starts[session], ends[session]):
            slot = find_slot(keys, past_items[event])
            if keys[slot] >= 0:
                latest[slot, : past_types[event] + 1] = max(times[first] - past_times[event], 0)
        for event in range(first, end):
            slot = find_slot(keys, items[event])
            for event_type in range(types[event] + 1):
                gaps[event, event_type], latest[slot, event_type] = latest[slot, event_type], 0
    return gaps


@inline_kernel
def _encode_transition(before: int, item: int) -> int:
    """Return the key of the transition from `before` to `item`. A `before` of -1 encodes `item` alone."""
    return (before + 1) * 2147483659 + item


@allocating_kernel
def _mark_new_transitions(
    items: Array, offsets: Array, past_items: Array, past_times: Array, starts: Array, ends: Array
) -> Array:
    kept = np.zeros(len(items), np.bool_)
    for session in range(len(starts)):
        first, end = offsets[session], offsets[session + 1]
        size = _compute_table_size(end - first)
        keys, counts = np.full(size, -1, np.int64), np.zeros(size, np.int32)
        slots = np.empty(end - first, np.uint64)
        for event in range(first, end):
            transition = _encode_transition(items[event - 1] if event > first else -1, items[event])
            slots[event - first] = slot = find_slot(keys, transition)
            keys[slot] = transition
        for event in range(starts[session], ends[session]):
            item = past_items[event]
            if item == items[first]:
                counts[slots[0]] = MAX_TRANSITION_REPEATS
            if item >= 0 and event > starts[session] and past_times[event - 1] == past_times[event]:
                slot = find_slot(keys, _encode_transition(past_items[event - 1], item))
                counts[slot] = MAX_TRANSITION_REPEATS * (keys[slot] >= 0)
        for event in range(first, end):
            counts[slots[event - first]] += 1
            if counts[slots[event - first]] <= MAX_TRANSITION_REPEATS:
                kept[max(event - 1, first) : event + 1] = True
    return kept
