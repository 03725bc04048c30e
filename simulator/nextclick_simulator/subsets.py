"""A subset of a click log, and the test queries and targets derived from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextclick_streams.events import CLICK_TYPES, VIEW, Session

IntArray = NDArray[np.int64]
Mask = NDArray[np.bool_]


class ClickSubset:
    """Clicks grouped by session, with sessions sorted by their last click. Arrays have one value per click."""

    def __init__(self, frame: pl.DataFrame, item_ids: NDArray[np.object_]) -> None:
        self.frame = frame.sort(pl.col("row").max().over("session"), "row")
        self.item_ids = item_ids
        self.items = self.frame["item"].to_numpy()
        self.types = self.frame["type"].cast(pl.Enum(CLICK_TYPES)).to_physical().cast(pl.UInt8).to_numpy()
        self.times = self.frame["timestamp"].to_numpy()
        self.sessions = self.frame["session"].rle_id().to_numpy().astype(np.int64)
        self.lengths = np.bincount(self.sessions)
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def positions(self) -> IntArray:
        """Each click's one-based position in its session."""
        return np.arange(1, len(self) + 1) - self.offsets[self.sessions]

    @cached_property
    def remaining(self) -> IntArray:
        """The number of later clicks in each click's session."""
        return self.lengths[self.sessions] - self.positions

    @cached_property
    def first_clicks(self) -> IntArray:
        """The index of the session's first click on the same item."""
        indexed = self.frame.select("session", "item", click=pl.int_range(pl.len()))
        return indexed.select(pl.col("click").first().over("session", "item")).to_series().to_numpy()

    @cached_property
    def visitor_ids(self) -> list[str | None]:
        """The visitor id of each session."""
        named = self.frame.select(pl.col("visitor_id").forward_fill().over("session")).to_series()
        return named.gather(self.offsets[1:] - 1).to_list()

    @cached_property
    def session_ids(self) -> list[str]:
        return self.frame["session_id"].gather(self.offsets[:-1]).to_list()

    def compute_event_mask(self) -> Mask:
        """Return [clicks, click types]: at an item's first click, its event types in the session. Else False."""
        event_mask = np.zeros((len(self), len(CLICK_TYPES)), bool)
        event_mask[self.first_clicks, self.types] = True
        return event_mask

    def get_following_items(self, clicks: IntArray, count: int) -> IntArray:
        """Return [clicks, count]: the items starting at each of `clicks`, padded with -1 past the session's end."""
        steps = np.arange(count)
        items = self.items[np.minimum(clicks[:, None] + steps, len(self) - 1)].astype(np.int64)
        return np.where(steps <= self.remaining[clicks, None], items, -1)

    def to_sessions(self) -> list[Session]:
        items, types, times = self.item_ids[self.items].tolist(), self.types.tobytes(), self.times.tolist()
        bounds = self.offsets.tolist()
        return [
            Session(
                session_id,
                visitor_id,
                items[low:high],
                start=times[low],
                end=times[high - 1],
                types=types[low:high],
                times=tuple(times[low:high]),
            )
            for session_id, visitor_id, low, high in zip(
                self.session_ids, self.visitor_ids, bounds, bounds[1:], strict=False
            )
        ]


@dataclass(frozen=True)
class EvaluationQueries:
    """Query q is the first `lengths[q]` clicks of session `sessions[q]` of `part`.

    Target t is the item of click `clicks[t]`, ranked in the response to query `query_indices[t]`, which is
    non-decreasing. `event_mask` [targets, click types] marks the visitor's event types on each target.
    """

    part: ClickSubset
    sessions: IntArray
    lengths: IntArray
    query_indices: IntArray
    clicks: IntArray
    event_mask: Mask
    # The only items that a response may contain. None allows all items.
    candidates: list[str] | None = None

    @classmethod
    def from_next_clicks(cls, part: ClickSubset, after: Mask, goal: int) -> Self:
        """Create a query after each click selected by `after`. Its target is the next click, if any."""
        query_clicks = np.flatnonzero(after)
        query_indices = np.flatnonzero(part.remaining[query_clicks])
        if goal != VIEW:
            query_indices = query_indices[part.types[query_clicks[query_indices] + 1] == goal]
        clicks = query_clicks[query_indices] + 1
        event_mask = np.eye(len(CLICK_TYPES), dtype=bool)[part.types[clicks]]
        return cls(
            part, part.sessions[query_clicks], part.positions[query_clicks], query_indices, clicks, event_mask
        )

    @classmethod
    def from_session_remainders(cls, part: ClickSubset, prefix_length: int, goal: int) -> Self:
        """Create a query from each session's first `prefix_length` clicks. Its targets are the other items."""
        event_mask = part.compute_event_mask()
        is_target = event_mask.any(1) if goal == VIEW else event_mask[:, goal]
        clicks = np.flatnonzero(is_target & (part.positions > prefix_length))
        sessions, query_indices = np.unique(part.sessions[clicks], return_inverse=True)
        return cls(
            part, sessions, np.full(len(sessions), prefix_length), query_indices, clicks, event_mask[clicks]
        )

    @classmethod
    def from_later_events(cls, part: ClickSubset, max_position: int, goal: int) -> Self:
        """Create a query after each view up to `max_position` that has targets.

        Its targets are the items that first occur later in the session, and get an event of type `goal` there.
        """
        event_mask = part.compute_event_mask()
        clicks = pl.DataFrame({"session": part.sessions, "click": np.arange(len(part))})
        pairs = (
            clicks.filter((part.types == VIEW) & (part.positions <= max_position))
            .join(clicks.filter(event_mask[:, goal]).rename({"click": "target"}), "session")
            .filter(pl.col("click") < pl.col("target"))
            .sort("click", "target")
        )
        query_clicks, query_indices = np.unique(pairs["click"].to_numpy(), return_inverse=True)
        targets = pairs["target"].to_numpy()
        sessions, lengths = part.sessions[query_clicks], part.positions[query_clicks]
        return cls(part, sessions, lengths, query_indices, targets, event_mask[targets])
