"""Training labels for the rankers, per goal."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel
from nextclick_online_model.data.sessions import PURCHASE, VIEW, Sessions


def compute_next_item_labels(sessions: Sessions, targets: Array, items: Array, goals: int) -> Array:
    """Return labels [n, goals, C] for candidates `items` [n, C], queried just before the events at `targets`.

    The view label is the next item, or all lines of an order, which are unordered. The cart and purchase labels
    are all items carted or purchased in the rest of the session.
    """
    ends = sessions.offsets[sessions.offsets.searchsorted(targets, "right")]
    return _compute_labels(sessions.items, sessions.types, sessions.times, targets, ends, False, items, goals)


def compute_visit_labels(sessions: Sessions, items: Array, goals: int) -> Array:
    """Return labels [sessions, goals, C]: all items that each session views, carts or purchases."""
    starts, ends = sessions.offsets[:-1], sessions.offsets[1:]
    return _compute_labels(sessions.items, sessions.types, sessions.times, starts, ends, True, items, goals)


@allocating_kernel
def _compute_labels(
    clicks: Array,
    types: Array,
    times: Array,
    starts: Array,
    ends: Array,
    full_session: bool,
    items: Array,
    goals: int,
) -> Array:
    labels = np.zeros((len(items), goals, items.shape[1]), np.float32)
    for row in range(len(items)):
        first = starts[row]
        for goal in range(goals):
            positive_count = 0
            for event in range(first, ends[row]):
                same_order = types[first] == types[event] == PURCHASE and times[event] == times[first]
                if goal == VIEW and not (full_session or event == first or same_order):
                    break
                if types[event] >= goal:
                    is_duplicate = False
                    for column in range(items.shape[1]):
                        if items[row, column] == clicks[event]:
                            is_duplicate = labels[row, goal, column] > 0
                            labels[row, goal, column] = 1
                    positive_count += not is_duplicate
            for column in range(items.shape[1]):
                labels[row, goal, column] /= max(positive_count, 1)
    return labels
