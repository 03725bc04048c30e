"""Exponentially decayed visitor counts per item, and the item lists sorted by them."""

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    compute_offsets,
    grow_array,
    internal_kernel,
    kernel,
    pad_spare_rows,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.repeats import NEVER, compute_repeat_gaps
from nextclick_online_model.data.sessions import CART, PURCHASE, VIEW, Sessions

DAY_MS = 86_400_000
# Columns of the weights: visitors at three half-lives, then carts and purchases at the middle half-life.
COLUMNS = 5
SHORT, MIDDLE, LONG, CARTED, BOUGHT = range(COLUMNS)
_EVENT_TYPES = np.array([VIEW, VIEW, VIEW, CART, PURCHASE])
# A count halves after this many clicks or milliseconds, whichever comes first.
_HALF_LIFE_CLICKS = np.array([5_000.0, 40_000.0, 400_000.0, 40_000.0, 40_000.0])
_HALF_LIFE_MS = np.array([2.0, 14.0, 90.0, 14.0, 14.0]) * DAY_MS
# In half-lives: the maximum lag of the slower clock, the maximum decay per session, and the rescale threshold.
_MAX_LAG, _MAX_DECAY_STEP, _RESCALE_AFTER = 0.25, 30.0, 60.0
# The decayed visitor count from which an item is reported as popular or trending.
POPULARITY_THRESHOLD = 2.0
_LISTS = ("bestsellers", "by_value", "value_offsets", "value_counts")


class Popularity:
    """Each visitor contributes at most 1 to an item's count: a repeat event adds only the amount that has decayed."""

    def __init__(self) -> None:
        # Forward decay: new events get growing weights, which avoids decaying every item on every batch.
        self.weights = np.zeros((0, COLUMNS))
        self.unit = np.ones(COLUMNS)
        self._clocks = np.zeros((COLUMNS, 2))
        self.now = 0
        self.events_by_type = np.zeros(PURCHASE + 1, np.int64)
        self.only_type: int | None = VIEW
        self._clicks_since_sort = 0
        # The sorted lists and `counted` lag behind `weights`. They contain only clicked items.
        self.counted = np.zeros(0, np.bool_)
        self.bestsellers = np.empty(0, np.int32)
        self.by_value = np.empty(0, np.int32)
        self.value_offsets = np.zeros(1, np.int64)
        self.value_counts = np.zeros(0, np.float32)

    def add_sessions(self, sessions: Sessions, metadata: ItemMetadata) -> None:
        self.ensure_capacity(metadata)
        events = (sessions.items, sessions.times, sessions.offsets, compute_repeat_gaps(sessions))
        self.now = _accumulate_counts(*events, self.now, self._clocks, self.weights)
        self.counted[sessions.items] = True
        self.events_by_type += np.bincount(sessions.types, minlength=PURCHASE + 1)
        self._update_derived_fields()
        self._clicks_since_sort += len(sessions.items)
        # Sorting is amortised over a click count proportional to the item count.
        if self._clicks_since_sort * 8 >= len(self.bestsellers):
            self.rebuild_lists(metadata)

    def _update_derived_fields(self) -> None:
        self.unit = 0.5 ** self._clocks.max(axis=1)
        seen = np.flatnonzero(self.events_by_type)
        self.only_type = None if len(seen) > 1 else int(seen.max(initial=VIEW))

    def ensure_capacity(self, metadata: ItemMetadata) -> None:
        self.weights, self.counted = (
            grow_array(self.weights, metadata.item_count),
            grow_array(self.counted, metadata.item_count),
        )

    def get_counts(self, items: Array | slice, column: int = MIDDLE) -> Array:
        return self.weights[items, column] * self.unit[column]

    def sort_items(self, column: int) -> Array:
        """Return the items with a positive count in `column`, in descending order."""
        items = np.flatnonzero(self.weights[:, column] > 0).astype(np.int32)
        return items[np.argsort(-self.weights[items, column], kind="stable")]

    def find_trending_items(self) -> tuple[Array, Array]:
        """Return the items whose short-term frequency exceeds their long-term frequency, and their z-scores."""
        short_term, long_term = self.get_counts(slice(None), SHORT), self.get_counts(slice(None), LONG)
        expected = long_term * (short_term.sum() / max(long_term.sum(), 1e-30))
        z_scores = (short_term - expected) / np.sqrt(expected + 1)
        items = np.flatnonzero((short_term >= POPULARITY_THRESHOLD) & (short_term > 1.1 * expected)).astype(
            np.int32
        )
        items = items[np.argsort(-z_scores[items], kind="stable")]
        return items, z_scores[items]

    def rebuild_lists(self, metadata: ItemMetadata) -> None:
        self._clicks_since_sort = 0
        self.ensure_capacity(metadata)
        self.bestsellers = self.sort_items(MIDDLE)
        values = metadata.item_values[self.bestsellers]
        known = values >= 0
        items, values = self.bestsellers[known.nonzero()[0]], values[known]
        self.by_value = items[np.argsort(values, kind="stable")]
        self.value_offsets = compute_offsets(np.bincount(values, minlength=metadata.value_count))
        self.value_counts = np.bincount(values, self.get_counts(items), metadata.value_count).astype(
            np.float32
        )

    def evict_items(self, items: Array) -> None:
        items = items[items < len(self.weights)]
        self.weights[items], self.counted[items] = 0, False

    def get_state_dict(self) -> StateDict:
        return {
            "weights": self.weights,
            "clocks": self._clocks,
            "now": np.array([self.now]),
            "events_by_type": self.events_by_type,
        }

    def get_serving_state(self) -> StateDict:
        padded = {"weights": pad_spare_rows(self.weights), "counted": pad_spare_rows(self.counted)}
        return self.get_state_dict() | padded | {name: getattr(self, name) for name in _LISTS}

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        if "clock" in state:
            state = _migrate_format_1(state)
        self.weights, self._clocks, self.now = state["weights"], state["clocks"], int(state["now"][0])
        self.events_by_type = state["events_by_type"]
        self._update_derived_fields()
        if "counted" in state:
            self.counted = state["counted"][: len(self.weights)]
            for name in _LISTS:
                setattr(self, name, state[name])
        else:
            self.counted = self.weights[:, LONG] > 0
            self.rebuild_lists(metadata)


def _migrate_format_1(state: StateDict) -> StateDict:
    """Convert a format 1 `state`, which has only view counts and a single click-based clock."""
    return Popularity().get_state_dict() | {
        "weights": np.pad(state["weights"], ((0, 0), (0, COLUMNS - CARTED))),
        "clocks": np.repeat(state["clock"][0] / _HALF_LIFE_CLICKS[:, None], 2, axis=1),
    }


@kernel
def _accumulate_counts(
    items: Array, times: Array, offsets: Array, gaps: Array, now: int, clocks: Array, weights: Array
) -> int:
    """Add the events to `weights` and return the new `now`.

    `clocks` [COLUMNS, 2] holds the elapsed half-lives, by clicks and by time.
    """
    for session in range(len(offsets) - 1):
        first, end = offsets[session], offsets[session + 1]
        elapsed_ms = max(times[end - 1] - now, 0) if now else 0
        now = max(now, times[end - 1])
        # The gaps between backdated sessions have not decayed any count, so their repeats add nothing.
        is_backdated = now - times[end - 1] > DAY_MS
        for column in range(COLUMNS):
            by_clicks = clocks[column, 0] + min((end - first) / _HALF_LIFE_CLICKS[column], _MAX_DECAY_STEP)
            by_time = clocks[column, 1] + min(elapsed_ms / _HALF_LIFE_MS[column], _MAX_DECAY_STEP)
            clock = max(by_clicks, by_time)
            shift = clock if clock > _RESCALE_AFTER else 0.0
            if shift:
                _rescale_weights(weights[:, column], 0.5**shift)
            clocks[column, 0] = max(by_clicks, clock - _MAX_LAG) - shift
            clocks[column, 1] = max(by_time, clock - _MAX_LAG) - shift
            weight = 2.0 ** (clock - shift)
            for event in range(first, end):
                gap = gaps[event, _EVENT_TYPES[column]]
                if gap == NEVER or (gap and not is_backdated):
                    weights[items[event], column] += weight * (
                        1 - 0.5 ** min(gap / _HALF_LIFE_MS[column], 60.0)
                    )
    return now


@internal_kernel
def _rescale_weights(weights: Array, factor: float) -> None:
    for item in range(len(weights)):
        # Keep the weight of every clicked item above zero.
        if weights[item] > 0:
            weights[item] = max(weights[item] * factor, 1e-300)
