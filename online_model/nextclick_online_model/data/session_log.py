"""A click-bounded log of recent sessions, with an inverted index by item."""

import numpy as np

from nextclick_online_model.arrays import Array, StateDict, grow_array, kernel
from nextclick_online_model.data.links import (
    CAPACITY,
    FLAG_SHIFT,
    compute_event_flags,
    find_isolated_purchases,
    hide_links,
)
from nextclick_online_model.data.links import COUNT as COUNT
from nextclick_online_model.data.links import END as END
from nextclick_online_model.data.links import FIRST as FIRST
from nextclick_online_model.data.links import IS_VOTE as IS_VOTE
from nextclick_online_model.data.links import ITEM as ITEM
from nextclick_online_model.data.links import NEWEST as NEWEST
from nextclick_online_model.data.links import OLDEST as OLDEST
from nextclick_online_model.data.links import START as START
from nextclick_online_model.data.sessions import Sessions

_LOOK_BACK = 64
# Format 1 counts every click as a vote, and format 2 hides no links. A log of an earlier format keeps that rule,
# and so its lists, until sessions are added.
_FORMAT = 3


class SessionLog:
    """`clicks` [n, 4] holds each click's item, its session's bounds, and whether it counts as a vote.

    A click is not a vote if its transition occurred earlier in the session.

    An item's click indices are contiguous in `occurrences`, oldest first, at the range given by its row of
    `blocks`. That row also caches the oldest and newest index, which saves the ranker two cache misses.
    `seconds` is relative to the session start, so that the log does not reveal visit times. `links` holds
    each click's link bits, and is empty until a click has any. Clicks set in `stale` are not indexed.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._clear_arrays()

    def _clear_arrays(self) -> None:
        self.size = self._used = 0
        self._format = _FORMAT
        self.clicks = np.zeros((0, 4), np.int32)
        self.types = np.zeros(0, np.uint8)
        self.seconds = np.zeros(0, np.int32)
        self.blocks = np.zeros((0, 5), np.int32)
        self.occurrences = np.zeros(0, np.int32)
        self.links = np.zeros(0, np.int64)
        self.stale = np.zeros(0, np.bool_)

    @property
    def hides_links(self) -> bool:
        return self._format == _FORMAT

    def add_sessions(self, sessions: Sessions, item_count: int) -> Sessions:
        """Log `sessions`, and return them as `get_sessions` does."""
        added, flags = sessions, compute_event_flags(sessions)
        is_full = self.size + len(sessions.items) > self._capacity
        if is_full or self._format < _FORMAT:
            logged = self._get_all_sessions()
            logged_flags = self._get_flags() if self.hides_links else compute_event_flags(logged)
            sessions, flags = Sessions.concatenate([logged, sessions]), np.concatenate([logged_flags, flags])
            if is_full:
                # Evicting a quarter at a time keeps the amortised reindexing cost per click constant.
                first = np.searchsorted(sessions.offsets, len(sessions.items) - self._capacity * 3 // 4)
                sessions, flags = (
                    sessions.select_rows(np.arange(first, len(sessions))),
                    flags[sessions.offsets[first] :],
                )
            self._clear_arrays()
        self._append_sessions(sessions, flags, item_count)
        return self._drop_isolated_purchases(added)

    def _append_sessions(self, sessions: Sessions, flags: Array, item_count: int) -> None:
        start, end = self.size, self.size + len(sessions.items)
        self.blocks = grow_array(self.blocks, item_count)
        self.clicks, self.types, self.seconds = (
            grow_array(column, end) for column in (self.clicks, self.types, self.seconds)
        )
        starts = np.repeat(sessions.offsets[:-1], sessions.lengths)
        self.types[start:end] = sessions.types
        self.seconds[start:end] = (sessions.times - sessions.times[starts]) // 1000
        added = self.clicks[start:end]
        added[:, ITEM] = sessions.items
        added[:, START] = start + starts
        added[:, END] = start + np.repeat(sessions.offsets[1:], sessions.lengths)
        # A full block doubles in size, so an item's blocks use fewer than four slots per click.
        self.occurrences = grow_array(self.occurrences, 4 * end)
        self._used = _index_clicks(
            self.clicks, self.stale, start, end, self.blocks, self.occurrences, self._used
        )
        self.size = end
        if len(self.links) or flags.any():
            self.links = grow_array(self.links, end)
            self.links[start:end] = flags
            hide_links(self.clicks, self.blocks, self.occurrences, self.links, start, end)

    def set_stale_clicks(self, stale: Array) -> None:
        """Stop using the clicks set in `stale` [size], until the next call or until the log is rebuilt."""
        self.stale, self.blocks[:] = stale, 0
        self.occurrences = grow_array(self.occurrences, 4 * self.size)
        self._used = _index_clicks(self.clicks, stale, 0, self.size, self.blocks, self.occurrences, 0)

    def get_sessions(self) -> Sessions:
        """Return the sessions for models that cannot hide single links: without purchases that have no other."""
        if not self.stale.any():
            return self._drop_isolated_purchases(self._get_all_sessions())
        dropped = np.pad(self.stale, (0, self.size - len(self.stale)))
        if len(self.links):
            dropped |= find_isolated_purchases(self.clicks, self.links, 0, self.size)
        return self._get_all_sessions().filter_events(~dropped)

    def _drop_isolated_purchases(self, latest: Sessions) -> Sessions:
        if not len(self.links):
            return latest
        count = min(len(latest.items), self.size)
        isolated = find_isolated_purchases(self.clicks, self.links, self.size - count, self.size)
        if not isolated.any():
            return latest
        # Events beyond the log's capacity were not checked, and are dropped too.
        return latest.filter_events(np.pad(~isolated, (len(latest.items) - count, 0)))

    def _get_all_sessions(self) -> Sessions:
        clicks = self.clicks[: self.size]
        starts = np.flatnonzero(clicks[:, START] == np.arange(self.size))
        times = self.seconds[: self.size].astype(np.int64) * 1000
        return Sessions(
            clicks[:, ITEM].copy(), np.append(starts, self.size), self.types[: self.size].copy(), times
        )

    def _get_flags(self) -> Array:
        return (
            self.links[: self.size] >> FLAG_SHIFT << FLAG_SHIFT
            if len(self.links)
            else np.zeros(self.size, np.int64)
        )

    def get_latest_clicks(self, item: int, limit: int) -> Array:
        """Return the indices of the last `limit` clicks on `item`."""
        first, count = self.blocks[item, :CAPACITY] if item < len(self.blocks) else (0, 0)
        return self.occurrences[first + max(count - limit, 0) : first + count]

    def evict_items(self, items: Array) -> None:
        sessions, item_count = self._get_all_sessions(), len(self.blocks)
        flags = self._get_flags() if self.hides_links else compute_event_flags(sessions)
        kept = ~np.isin(sessions.items, items)
        self._clear_arrays()
        self._append_sessions(sessions.filter_events(kept), flags[kept], item_count)

    def get_state_dict(self) -> StateDict:
        sessions = self._get_all_sessions()
        return {
            "items": sessions.items,
            "offsets": sessions.offsets,
            "types": sessions.types,
            "seconds": self.seconds[: self.size],
            "flags": (self._get_flags() >> FLAG_SHIFT).astype(np.uint8),
            "format": np.array([self._format]),
        }

    def get_serving_state(self) -> StateDict:
        return {
            "clicks": self.clicks[: self.size],
            "types": self.types[: self.size],
            "links": self.links[: self.size],
            "blocks": self.blocks,
            "occurrences": self.occurrences[: self._used],
            "format": np.array([self._format]),
        }

    def load_state_dict(self, state: StateDict, item_count: int) -> None:
        self._clear_arrays()
        if "clicks" in state:
            self.clicks, self.types, self.links = state["clicks"], state["types"], state["links"]
            self.blocks, self.occurrences = state["blocks"], state["occurrences"]
            self.seconds = state.get("seconds", self.seconds)
            self.size, self._used = len(self.clicks), len(self.occurrences)
        else:
            flags = state.get("flags", np.zeros(len(state["items"]))).astype(np.int64) << FLAG_SHIFT
            self._append_sessions(Sessions(state["items"], state["offsets"]), flags, item_count)
            if "types" in state:
                self.types[: self.size], self.seconds[: self.size] = state["types"], state["seconds"]
        self._format = int(state["format"][0]) if "format" in state else 2 if "types" in state else 1
        if self._format == 1:
            self.clicks[: self.size, IS_VOTE] = True


@kernel
def _index_clicks(
    clicks: Array, stale: Array, start: int, end: int, blocks: Array, occurrences: Array, used: int
) -> int:
    for click in range(start, end):
        block = blocks[clicks[click, ITEM]]
        clicks[click, IS_VOTE] = click >= len(stale) or not stale[click]
        if not clicks[click, IS_VOTE]:
            continue
        for index in range(block[COUNT] - 1, max(block[COUNT] - _LOOK_BACK, 0) - 1, -1):
            earlier = occurrences[block[FIRST] + index]
            if earlier <= clicks[click, START]:
                break
            if clicks[earlier - 1, ITEM] == clicks[click - 1, ITEM]:
                clicks[click, IS_VOTE] = False
        if block[COUNT] == block[CAPACITY]:
            for index in range(block[COUNT]):
                occurrences[used + index] = occurrences[block[FIRST] + index]
            block[FIRST] = used
            block[CAPACITY] = max(2, 2 * block[CAPACITY])
            used += block[CAPACITY]
        occurrences[block[FIRST] + block[COUNT]] = click
        block[OLDEST], block[NEWEST] = occurrences[block[FIRST]], click
        block[COUNT] += 1
    return used
