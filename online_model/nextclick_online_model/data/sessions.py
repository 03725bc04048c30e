"""Sessions and queries, stored as flat unpadded arrays of item indices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, pairwise

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, compute_offsets, expand_ranges
from nextclick_online_model.settings import CONTEXT

VIEW, CART, PURCHASE = range(3)
_UNKNOWN: Array = np.empty(0)


@dataclass(frozen=True)
class HistoryBatch:
    """Events of visitors' earlier sessions. Row r spans `starts[r]` to `ends[r]`, oldest first.

    `times` holds the start time of each event's session. Rows may overlap, so selecting rows copies no events.
    """

    items: Array
    types: Array
    times: Array
    starts: Array
    ends: Array

    @classmethod
    def create_empty(cls, rows: int) -> "HistoryBatch":
        zeros = np.zeros(rows, np.int64)
        return cls(np.empty(0, np.int32), np.empty(0, np.uint8), np.empty(0, np.int64), zeros, zeros)

    @classmethod
    def concatenate(cls, parts: Sequence["HistoryBatch"]) -> "HistoryBatch":
        shifts = compute_offsets(np.array([len(part.items) for part in parts]))[:-1]
        columns = [
            (part.items, part.types, part.times, part.starts + shift, part.ends + shift)
            for part, shift in zip(parts, shifts, strict=True)
        ]
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def select_rows(self, rows: Array) -> "HistoryBatch":
        return HistoryBatch(self.items, self.types, self.times, self.starts[rows], self.ends[rows])


@dataclass(slots=True)
class Sessions:
    """Session s spans `offsets[s]` to `offsets[s + 1]` in the columns `items`, `types` and `times`.

    `times` is in milliseconds. By default, all events are views at time 0. `mined` marks the sessions that were
    counted in the patterns. `histories` has one row per session, or is None if no visitor has a history.
    """

    items: Array
    offsets: Array
    types: Array = field(default_factory=lambda: _UNKNOWN)
    times: Array = field(default_factory=lambda: _UNKNOWN)
    mined: Array = field(default_factory=lambda: _UNKNOWN)
    histories: HistoryBatch | None = None

    def __post_init__(self) -> None:
        if self.types is _UNKNOWN:
            self.types = np.zeros(len(self.items), np.uint8)
        if self.times is _UNKNOWN:
            self.times = np.zeros(len(self.items), np.int64)
        if self.mined is _UNKNOWN:
            self.mined = np.zeros(len(self), np.bool_)

    @classmethod
    def from_lists(cls, sessions: Sequence[Sequence[int]]) -> "Sessions":
        lengths = np.fromiter(map(len, sessions), np.int64, len(sessions))
        return cls(np.fromiter(chain.from_iterable(sessions), np.int32), compute_offsets(lengths))

    @classmethod
    def concatenate(cls, parts: Sequence["Sessions"]) -> "Sessions":
        columns = [(part.items, part.lengths, part.types, part.times, part.mined) for part in parts]
        items, lengths, types, times, mined = map(np.concatenate, zip(*columns, strict=True))
        histories = None
        if any(part.histories for part in parts):
            histories = HistoryBatch.concatenate(
                [part.histories or HistoryBatch.create_empty(len(part)) for part in parts]
            )
        return cls(items, compute_offsets(lengths), types, times, mined, histories)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def target_count(self) -> int:
        """The number of clicks that are not the first of their session."""
        return len(self.items) - len(self)

    def slice_ranges(self, starts: Array, lengths: Array) -> "Sessions":
        """Return each event range [start, start + length) as a separate session."""
        session_indices = self.offsets[:-1].searchsorted(starts, "right") - 1
        return self._select_events(expand_ranges(starts, lengths), compute_offsets(lengths), session_indices)

    def filter_events(self, mask: Array) -> "Sessions":
        """Return the events set in `mask`, dropping sessions that become empty."""
        offsets = compute_offsets(mask)[self.offsets]
        rows = np.flatnonzero(offsets[1:] > offsets[:-1])
        return self._select_events(mask, np.append(offsets[rows], offsets[-1]), rows)

    def _select_events(self, events: Array | slice, offsets: Array, rows: Array) -> "Sessions":
        histories = self.histories and self.histories.select_rows(rows)
        return Sessions(
            self.items[events], offsets, self.types[events], self.times[events], self.mined[rows], histories
        )

    def select_rows(self, rows: Array) -> "Sessions":
        return self.slice_ranges(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])

    def sample_sessions(self, targets: int, rng: np.random.Generator) -> "Sessions":
        """Return a random subset of sessions with about `targets` targets in total."""
        if self.target_count <= targets:
            return self
        return self.select_rows(np.flatnonzero(rng.random(len(self)) < targets / self.target_count))

    def split_windows(self) -> "Sessions":
        """Split the sessions into windows that fit the model's context and cover each target exactly once."""
        window_counts = (self.lengths + CONTEXT - 2) // CONTEXT
        starts = (
            np.repeat(self.offsets[:-1], window_counts)
            + expand_ranges(np.zeros_like(window_counts), window_counts) * CONTEXT
        )
        return self.slice_ranges(
            starts, np.minimum(np.repeat(self.offsets[1:], window_counts) - starts, CONTEXT + 1)
        )

    def split_by_fraction(self, fraction: float) -> tuple["Sessions", "Sessions"]:
        """Return the first `fraction` of the sessions, rounded up, and the remainder."""
        first, rest = np.split(np.arange(len(self)), [len(self) - int(len(self) * (1 - fraction) + 1e-9)])
        return self.select_rows(first), self.select_rows(rest)

    def iter_batches(self, targets: int) -> Iterator["Sessions"]:
        """Yield consecutive batches of complete sessions, with about `targets` targets each."""
        before = self.offsets - np.arange(len(self.offsets))
        boundaries = np.linspace(0, self.target_count, max(round(self.target_count / targets), 1) + 1)
        for first, last in pairwise(np.unique(np.searchsorted(before, boundaries))):
            offsets = self.offsets[first : last + 1]
            yield self._select_events(
                slice(offsets[0], offsets[-1]), offsets - offsets[0], np.arange(first, last)
            )


@dataclass
class Queries:
    """Next-item queries, one for the session prefix that ends at each of `positions`.

    Sessions have at most CONTEXT clicks. `values` [clicks, attributes] holds their attribute values, or -1. An
    item index at or above the item count denotes an unlearned item. `goal` is the minimum event type to
    predict.
    """

    sessions: Sessions
    values: Array
    positions: Array
    goal: int = VIEW
    unlearned_ids: Sequence[str] = ()

    def __post_init__(self) -> None:
        # The session's start index, per click and per query.
        if len(self.sessions.offsets) == 2 and len(self.positions) <= CONTEXT:
            self.click_starts, self.starts = (
                _get_zeros(len(self.sessions.items)),
                _get_zeros(len(self.positions)),
            )
        else:
            self.click_starts, self.starts = _compute_starts(self.sessions.offsets, self.positions)

    @classmethod
    def from_windows(cls, windows: Sessions, item_values: Array) -> tuple["Queries", Array]:
        """Return one query per target of `windows`, and the target items."""
        starts, lengths = windows.offsets[:-1], windows.lengths - 1
        inputs = windows.slice_ranges(starts, lengths)
        queries = cls(inputs, item_values[inputs.items], np.arange(len(inputs.items)))
        return queries, windows.items[expand_ranges(starts + 1, lengths)]

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def session_indices(self) -> Array:
        """The index of each query's session."""
        return self.sessions.offsets.searchsorted(self.positions, "right") - 1

    def get_session_items(self, query: int) -> Array:
        return self.sessions.items[self.starts[query] : self.positions[query] + 1]


@lru_cache(maxsize=2 * CONTEXT)
def _get_zeros(length: int) -> Array:
    """The result is shared. It stays writable, since a read-only array would make numba recompile each kernel."""
    return np.zeros(length, np.int64)


@allocating_kernel
def _compute_starts(offsets: Array, positions: Array) -> tuple[Array, Array]:
    click_starts, query_starts = np.empty(offsets[-1], np.int64), np.empty(len(positions), np.int64)
    for session in range(len(offsets) - 1):
        click_starts[offsets[session] : offsets[session + 1]] = offsets[session]
    for query, position in enumerate(positions):
        query_starts[query] = click_starts[position]
    return click_starts, query_starts


@dataclass(frozen=True)
class SessionStartQueries:
    """Queries for visits that start at `times` and have no clicks yet."""

    histories: HistoryBatch
    times: Array
    goal: int = VIEW

    def __len__(self) -> int:
        return len(self.times)
