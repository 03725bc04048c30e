"""Adapts to drift by setting aside logged clicks that no longer predict recent ones. Nothing is deleted.

A drop in the fraction of known transitions ends an epoch of the log. For a while after it, each earlier epoch is
reviewed against the latest clicks, item by item, so its clicks are used again if the change is undone.
"""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, StateDict, compute_offsets, grow_array
from nextclick_online_model.data.session_log import ITEM, SessionLog
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.data.votes import SessionLogView
from nextclick_online_model.hybrid.change_detection import (
    compute_known_fractions,
    find_changed_items,
    find_drop,
)

_MONITORED_SESSIONS = 8192
_MAX_EPOCHS, _MAX_ADAPTATIONS = 4, 100
# In clicks. Reviews follow a change at geometrically growing intervals.
_REVIEW_GROWTH, _MAX_REVIEW_INTERVAL, _REVIEW_HORIZON = 0.4, 10_000, 200_000
_MIN_RECENT_CLICKS, _MAX_COMPARED_CLICKS = 12_000, 1_000_000
# A review that affects a smaller fraction of the logged clicks is not reported.
_MIN_REPORTED_FRACTION = 0.05
_MINUTE_MS = 60_000
_HIT_RATE_QUERIES, _RECOVERED_RATIO = 1000, 0.95
# Columns of the monitored sessions, and of the ranker's hits.
_VALUE, _TIME, _POSITION = range(3)


class Adaptation(NamedTuple):
    """Times are event times in milliseconds. Hit rates are HR@20 on a sample of the learned clicks.

    `changed_fraction` is the fraction of earlier clicks that were set aside. `recovered_at` is 0 until the hit rate
    is back to 95% of `hit_rate_before`.
    """

    changed_at: int
    adapted_at: int
    changed_items: int
    changed_fraction: float
    hit_rate_before: float
    hit_rate_lowest: float
    recovered_at: int = 0


class ReviewResult(NamedTuple):
    """`items` have just had most of their clicks set aside. `fraction` is the fraction of all clicks that were."""

    items: Array
    fraction: float


class DriftAdapter:
    """Positions count all clicks ever logged, so they are unaffected when the log evicts its oldest."""

    def __init__(self, log: SessionLog) -> None:
        self._log = log
        self.adaptations: list[Adaptation] = []
        self._monitored, self._hits = np.empty((0, 3)), np.empty((0, 2))
        # The end position of each closed epoch, and [items, epochs] flags for its stale clicks.
        self._epoch_ends, self._stale_items = np.empty(0, np.int64), np.zeros((0, 0), np.bool_)
        self._position = self._next_review = self._changed_at = 0
        self._hit_rate_before = 0.0

    def add_sessions(self, sessions: Sessions, *, monitor: bool) -> None:
        """Count `sessions`, and test them for drift if `monitor` is set. Must be called before they are logged."""
        self._position = max(self._position, self._log.size)
        if monitor:
            fractions = compute_known_fractions(
                sessions.items, sessions.offsets, SessionLogView.from_log(self._log, 0)
            )
            starts = sessions.offsets[:-1]
            rows = np.column_stack([fractions, sessions.times[starts], self._position + starts])
            self._monitored = np.concatenate([self._monitored, rows[~np.isnan(fractions)]])[
                -_MONITORED_SESSIONS:
            ]
        self._position += len(sessions.items)

    def record_hits(self, hits: Array, now: int) -> None:
        rows = np.column_stack([hits, np.full(len(hits), now)])
        self._hits = np.concatenate([self._hits, rows])[-_MONITORED_SESSIONS:]
        if not self.adaptations or (latest := self.adaptations[-1]).recovered_at:
            return
        since_change = self._hits[self._hits[:, _TIME] > latest.changed_at, _VALUE][-_HIT_RATE_QUERIES:]
        if len(since_change):
            hit_rate = float(since_change.mean())
            is_back = (
                len(since_change) == _HIT_RATE_QUERIES
                and hit_rate >= _RECOVERED_RATIO * latest.hit_rate_before
            )
            self.adaptations[-1] = latest._replace(
                hit_rate_lowest=min(latest.hit_rate_lowest, hit_rate), recovered_at=now if is_back else 0
            )

    def review_log(self, now: int) -> ReviewResult | None:
        """Update the log's stale clicks if a review is due. Return None if they did not change."""
        self.restore_stale_clicks()
        if (index := find_drop(self._monitored[:, _VALUE])) is not None:
            self._close_epoch(index)
        if not len(self._epoch_ends) or self._position < self._next_review:
            return None
        if (age := int(self._position - self._epoch_ends[-1])) > _REVIEW_HORIZON:
            return None
        self._next_review = self._position + min(int(age * _REVIEW_GROWTH), _MAX_REVIEW_INTERVAL)
        log, item_count = self._log, len(self._log.blocks)
        clicks, previous = log.clicks[: log.size], grow_array(self._stale_items, item_count)[:item_count]
        recent = clicks[-min(age, max(_MIN_RECENT_CLICKS, age // 3)) :]
        epochs = np.split(clicks, self._get_epoch_bounds())[:-1]
        self._stale_items = np.column_stack(
            [
                find_changed_items(epoch[-_MAX_COMPARED_CLICKS:], recent, flags)
                for epoch, flags in zip(epochs, previous.T, strict=True)
            ]
        )
        if np.array_equal(previous, self._stale_items):
            return None
        was_used, stale = ~self._mark_clicks(previous), self._mark_clicks(self._stale_items)
        log.set_stale_clicks(stale)
        used_counts, lost_counts = (
            np.bincount(clicks[mask, ITEM], minlength=item_count) for mask in (was_used, was_used & stale)
        )
        self._report_adaptation(now, stale)
        return ReviewResult(
            np.flatnonzero(2 * lost_counts > used_counts), lost_counts.sum() / used_counts.sum()
        )

    def _close_epoch(self, index: int) -> None:
        _, session_start, end = map(int, self._monitored[index])
        # Rounded, because a stored model reveals no visit time.
        self._changed_at = session_start - session_start % _MINUTE_MS
        earlier_hits = self._hits[self._hits[:, _TIME] <= self._changed_at, _VALUE][-2 * _HIT_RATE_QUERIES :]
        self._hit_rate_before = float(earlier_hits.mean()) if len(earlier_hits) else 0.0
        self._monitored, self._next_review = self._monitored[index:], 0
        ends, stale_items = np.append(self._epoch_ends, end), np.pad(self._stale_items, ((0, 0), (0, 1)))
        # Merge with the previous epoch if the boundary between them made no difference.
        if len(ends) > 1 and not stale_items[:, -2].any():
            ends, stale_items = np.delete(ends, -2), stale_items[:, :-1]
        self._epoch_ends, self._stale_items = ends[-_MAX_EPOCHS:], stale_items[:, -_MAX_EPOCHS:]

    def _get_epoch_bounds(self) -> Array:
        return np.maximum(self._epoch_ends - (self._position - self._log.size), 0)

    def _mark_clicks(self, stale_items: Array) -> Array:
        stale, start = np.zeros(self._log.size, np.bool_), 0
        stale_items = grow_array(stale_items, len(self._log.blocks))
        for epoch, end in enumerate(self._get_epoch_bounds()):
            stale[start:end], start = stale_items[self._log.clicks[start:end, ITEM], epoch], end
        return stale

    def _report_adaptation(self, now: int, stale: Array) -> None:
        start, end = np.append(0, self._get_epoch_bounds())[-2:]
        fraction = float(stale[start:end].sum() / max(end - start, 1))
        if not self.adaptations or self.adaptations[-1].changed_at != self._changed_at:
            if fraction < _MIN_REPORTED_FRACTION:
                return
            added = Adaptation(self._changed_at, now, 0, 0.0, self._hit_rate_before, self._hit_rate_before)
            self.adaptations = [*self.adaptations, added][-_MAX_ADAPTATIONS:]
            self.record_hits(np.empty(0), now)
        self.adaptations[-1] = self.adaptations[-1]._replace(
            changed_items=int(self._stale_items[:, -1].sum()), changed_fraction=fraction
        )

    def restore_stale_clicks(self) -> None:
        """Mark the stale clicks again if the log has been rebuilt."""
        if not len(self._log.stale) and self._stale_items.any():
            self._log.set_stale_clicks(self._mark_clicks(self._stale_items))

    def evict_items(self, items: Array) -> None:
        """Shift the epoch ends past the clicks on `items`. Must be called before the log evicts them."""
        kept_counts = compute_offsets(~np.isin(self._log.clicks[: self._log.size, ITEM], items))
        self._epoch_ends = self._position - (kept_counts[-1] - kept_counts[self._get_epoch_bounds()])
        self._stale_items[items[items < len(self._stale_items)]] = False
        self._monitored = self._monitored[:0]

    def get_state_dict(self) -> StateDict:
        """The monitored sessions are omitted, because their times would reveal visits."""
        return {
            "adaptations": np.array(self.adaptations, np.float64).reshape(-1, len(Adaptation._fields)),
            "epoch_ends": self._epoch_ends,
            "stale_items": self._stale_items,
            "counters": np.array(
                [self._position, self._next_review, self._changed_at, self._hit_rate_before]
            ),
        }

    def load_state_dict(self, state: StateDict) -> None:
        if not state:
            return
        self.adaptations = [
            Adaptation(
                int(changed_at), int(adapted_at), int(items), fraction, before, lowest, int(recovered_at)
            )
            for changed_at, adapted_at, items, fraction, before, lowest, recovered_at in state[
                "adaptations"
            ].tolist()
        ]
        self._epoch_ends, self._stale_items = state["epoch_ends"], state["stale_items"]
        self._position, self._next_review, self._changed_at = map(int, state["counters"][:3])
        self._hit_rate_before = float(state["counters"][3])
        self.restore_stale_clicks()
