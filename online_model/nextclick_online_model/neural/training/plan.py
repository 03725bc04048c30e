"""Assigns windows to training steps on the host, using only their bounds."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, compute_offsets, compute_unique, expand_ranges
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.training.replay_buffer import (
    FIRST,
    PADDING_WINDOW,
    SESSION_END,
    SESSION_START,
    TARGETS,
    ReplayBuffer,
)
from nextclick_online_model.settings import CONTEXT


class StepPlan(NamedTuple):
    """Steps of exactly `size` targets. Window w starts at target index `offsets[w]`, counted across all steps."""

    windows: Array
    offsets: Array
    size: int

    @classmethod
    def from_windows(cls, windows: Array, size: int) -> "StepPlan":
        """Split `windows` at step boundaries, and pad the last step to `size` targets."""
        padding = np.tile(PADDING_WINDOW, (-windows[:, TARGETS].sum() % size, 1))
        windows = np.concatenate([windows, padding])
        window_offsets = compute_offsets(windows[:, TARGETS])
        offsets = compute_unique(np.concatenate([window_offsets, np.arange(0, window_offsets[-1], size)]))
        session_indices = window_offsets.searchsorted(offsets[:-1], "right") - 1
        chunks = windows[session_indices]
        chunks[:, FIRST] += offsets[:-1] - window_offsets[session_indices]
        chunks[:, TARGETS] = np.diff(offsets)
        return cls(chunks, offsets, size)

    @property
    def step_count(self) -> int:
        return int(self.offsets[-1]) // self.size

    def split_steps(self, steps: int) -> Iterator["StepPlan"]:
        boundaries = self.offsets.searchsorted(np.arange(0, self.offsets[-1], steps * self.size))
        for first, end in pairwise([*boundaries.tolist(), len(self.windows)]):
            yield StepPlan(
                self.windows[first:end], self.offsets[first : end + 1] - self.offsets[first], self.size
            )

    def count_max_pairs(self, window: int) -> int:
        """Return the maximum pair count of any step when each click attends to at most `window` clicks."""
        lengths = self.windows[:, TARGETS]
        rising = np.minimum(lengths, window)
        pairs = rising * (rising + 1) // 2 + (lengths - rising) * window
        return int(np.bincount(self.offsets[:-1] // self.size, pairs).max())

    def build_queries(self, replay_buffer: ReplayBuffer, metadata: ItemMetadata) -> tuple[Queries, Sessions]:
        """Return queries for one step's clicks and its padding click, and the mined clicks of each window's
        session.
        """
        firsts, lengths, starts, ends = np.vstack([self.windows, PADDING_WINDOW]).T[
            [FIRST, TARGETS, SESSION_START, SESSION_END]
        ]
        items = replay_buffer.items[expand_ranges(firsts, lengths)]
        values = np.where(items[:, None] >= 0, metadata.item_values[items], np.int32(-1))
        # Bounding the context around a window keeps the cost linear in the session length.
        starts, ends = np.maximum(starts, firsts - 2 * CONTEXT), np.minimum(ends, firsts + 3 * CONTEXT)
        counts = np.where(ends <= replay_buffer.size - metadata.unmined_clicks, ends - starts, 0)
        mined = Sessions(replay_buffer.items[expand_ranges(starts, counts)], compute_offsets(counts))
        return Queries(Sessions(items, compute_offsets(lengths)), values, np.arange(len(items))), mined


def compute_padded_size(count: int) -> int:
    """Round `count` up to one of eight sizes per power of two, so that the device can reuse buffers and kernels."""
    unit = 1 << max(count.bit_length() - 4, 0)
    return -(-count // unit) * unit
