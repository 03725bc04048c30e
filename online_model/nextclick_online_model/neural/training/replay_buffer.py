"""The trainer's replay buffer of clicks, stored on the training device."""

import numpy as np
import torch

from nextclick_online_model.arrays import Array, compute_offsets, expand_ranges, grow_array
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.neural.networks.batch import compute_event_codes
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.settings import CONTEXT

# Columns of a click.
ITEM, EVENT = range(2)
# Columns of a window, which is a session chunk that fits the context. The last two are its session's bounds.
FIRST, TARGETS, SESSION_START, SESSION_END = range(4)
# The first two clicks are padding, with item -1.
_PADDING_CLICKS = np.array([[-1, 0], [-1, 0]], np.int32)
PADDING_WINDOW = np.array([0, 1, 0, 0])


class ReplayBuffer:
    """`clicks` [n, 2] is on the device, and each click is uploaded once. The host keeps a copy for planning steps."""

    def __init__(self, ops: TorchOps, capacity: int) -> None:
        self._ops, self._capacity = ops, capacity
        self.size = self._window_count = 0
        self.clicks = torch.zeros((0, 2), dtype=torch.int32, device=ops.device)
        self._clicks, self._windows = np.zeros((0, 2), np.int32), np.zeros((0, 4), np.int64)
        self.item_counts = np.zeros(0, np.int32)
        self._append_clicks(_PADDING_CLICKS, self._windows)

    @property
    def items(self) -> Array:
        return self._clicks[: self.size, ITEM]

    @property
    def windows(self) -> Array:
        return self._windows[: self._window_count]

    def add_sessions(self, sessions: Sessions) -> Array:
        """Append `sessions`, even beyond the capacity, and return their windows, which cover each target once."""
        if self.size + len(sessions.items) > self._capacity:
            # Evicting a quarter at a time keeps the amortised cost per click constant.
            self._keep_latest(self._capacity * 3 // 4 - len(sessions.items))
        window_counts = (sessions.lengths + CONTEXT - 2) // CONTEXT
        starts, ends = (
            self.size + bounds.repeat(window_counts)
            for bounds in (sessions.offsets[:-1], sessions.offsets[1:])
        )
        firsts = starts + expand_ranges(np.zeros_like(window_counts), window_counts) * CONTEXT
        windows = np.stack([firsts, np.minimum(ends - firsts - 1, CONTEXT), starts, ends], axis=1)
        self._append_clicks(
            np.stack([sessions.items, compute_event_codes(sessions)], axis=1, dtype=np.int32), windows
        )
        return windows

    def _keep_latest(self, count: int) -> None:
        windows = self.windows[self.windows[:, SESSION_START] >= self.size - count]
        first = windows[0, SESSION_START] if len(windows) else self.size
        windows[:, [FIRST, SESSION_START, SESSION_END]] -= first - len(_PADDING_CLICKS)
        clicks = self._clicks[first : self.size].copy()
        self.size, self._window_count, self.item_counts[:] = len(_PADDING_CLICKS), 0, 0
        self._append_clicks(clicks, windows)

    def _append_clicks(self, clicks: Array, windows: Array) -> None:
        end, window_end = self.size + len(clicks), self._window_count + len(windows)
        self._clicks, self._windows = grow_array(self._clicks, end), grow_array(self._windows, window_end)
        self._clicks[self.size : end], self._windows[self._window_count : window_end] = clicks, windows
        if missing := len(self._clicks) - len(self.clicks):
            self.clicks = torch.cat([self.clicks, self.clicks.new_zeros((missing, 2))])
        self.clicks[self.size : end].copy_(self._ops.upload_arrays(clicks)[0])
        self.size, self._window_count = end, window_end
        items = clicks[clicks[:, ITEM] >= 0, ITEM]
        self.item_counts = grow_array(self.item_counts, int(items.max(initial=-1)) + 1)
        np.add.at(self.item_counts, items, np.int32(1))

    def sample_windows(self, targets: int, rng: np.random.Generator, recency: float) -> Array:
        """Sample windows with exactly `targets` targets in total. A `recency` above 1 favours recent windows."""
        ages = (rng.random(targets) ** recency * self._window_count).astype(np.int64)
        windows = self._windows[self._window_count - 1 - ages]
        before = compute_offsets(windows[:, TARGETS])[:-1]
        windows[:, TARGETS] = np.minimum(windows[:, TARGETS], targets - before)
        return windows[before < targets]

    def sample_clicked_items(self, *shape: int) -> torch.Tensor:
        """Return the items of uniformly sampled clicks, as a device tensor of `shape`."""
        return self.clicks[:, ITEM][
            self._ops.sample_integers(self.size - len(_PADDING_CLICKS), *shape) + len(_PADDING_CLICKS)
        ]
