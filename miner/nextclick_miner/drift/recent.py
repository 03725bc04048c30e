"""The most recent sessions, indexed from the start of the stream. Drift tests use this index as time."""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec import Struct

from nextclick_miner.arrays import grow_array

# Sessions are stratified by length. These are the lower bounds of the strata after the first.
_STRATUM_STARTS = np.array([3, 4, 5, 6, 7, 8, 10, 12, 15, 19, 24, 30, 40, 55, 80])
STRATA = len(_STRATUM_STARTS) + 1
_MAX_IDS = 20_000


class RecentState(Struct):
    first: int
    times: np.ndarray
    strata: np.ndarray
    clicks: np.ndarray
    bought: np.ndarray


class RecentSessions:
    """Row r of each array is session `first + r`."""

    def __init__(self) -> None:
        self.first = self.next = 0
        self.times = np.zeros(0, np.int64)  # event time at close; non-decreasing
        self.strata = np.zeros(0, np.int8)
        self.earlier = np.zeros((1, STRATA), np.int32)  # Cumulative number of preceding sessions per stratum.
        self.clicks = np.zeros(0, np.int32)
        self.bought = np.zeros(0, bool)
        # Ids of the latest sessions, for alert examples; "" once deleted. Never persisted.
        self.ids: list[str] = []

    def __len__(self) -> int:
        return self.next - self.first

    def append_sessions(
        self, times: np.ndarray, clicks: np.ndarray, bought: np.ndarray, ids: Sequence[str]
    ) -> np.ndarray:
        """Append sessions, and return their `times` clamped to be non-decreasing."""
        times = np.maximum.accumulate(times)
        if len(self):
            times = np.maximum(times, self.get_timestamp(self.next - 1))
        self._append_rows(times, np.searchsorted(_STRATUM_STARTS, clicks, side="right"), clicks, bought)
        self.ids += ids
        return times

    def get_rows(self, start: int, stop: int) -> slice:
        """Return the row slice of the retained sessions with indices in [`start`, `stop`)."""
        return slice(max(start - self.first, 0), max(stop - self.first, 0))

    def get_timestamp(self, session: int) -> int:
        return int(self.times[max(session - self.first, 0)])

    def find_first_since(self, time: int) -> int:
        return self.first + int(np.searchsorted(self.times[: len(self)], time))

    def get_session_id(self, session: int) -> str:
        return self.ids[session - self.next] if self.next - session <= len(self.ids) else ""

    def delete_ids(self, ids: Collection[str]) -> None:
        if not set(ids).isdisjoint(self.ids):
            self.ids = ["" if known in ids else known for known in self.ids]

    def drop_ids(self, before: int = 0) -> None:
        """Drop the ids of the sessions with an index below `before`, and all but the latest `_MAX_IDS`."""
        del self.ids[: max(len(self.ids) - min(self.next - before, _MAX_IDS), 0)]

    def drop_sessions(self, before: int) -> None:
        self.drop_ids(before)
        self.load_state_dict(self.get_state_dict(before))

    def get_state_dict(self, first: int = 0) -> RecentState:
        kept = slice(max(first - self.first, 0), len(self))
        columns = (column[kept].copy() for column in (self.times, self.strata, self.clicks, self.bought))
        return RecentState(self.first + kept.start, *columns)

    def load_state_dict(self, state: RecentState) -> None:
        self.first = self.next = state.first
        self._append_rows(state.times, state.strata, state.clicks, state.bought)

    def _append_rows(
        self, times: np.ndarray, strata: np.ndarray, clicks: np.ndarray, bought: np.ndarray
    ) -> None:
        start, stop = len(self), len(self) + len(times)
        if stop > len(self.times):
            capacity = stop + stop // 2
            self.times, self.strata = grow_array(self.times, capacity), grow_array(self.strata, capacity)
            self.clicks, self.bought = grow_array(self.clicks, capacity), grow_array(self.bought, capacity)
            self.earlier = grow_array(self.earlier, capacity + 1)
        self.times[start:stop], self.strata[start:stop] = times, strata
        self.clicks[start:stop], self.bought[start:stop] = clicks, bought
        members = strata[:, None] == np.arange(STRATA)
        self.earlier[start + 1 : stop + 1] = self.earlier[start] + members.cumsum(axis=0, dtype=np.int32)
        self.next += len(times)
