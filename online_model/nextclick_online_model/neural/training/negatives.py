"""Negative sampling for the sampled softmax."""

import numpy as np
import torch
from torch import Tensor

from nextclick_online_model.arrays import Array, grow_array
from nextclick_online_model.neural.ops.torch_ops import TorchOps
from nextclick_online_model.neural.training.plan import compute_padded_size
from nextclick_online_model.neural.training.replay_buffer import ReplayBuffer

_NO_ITEM = 2**31 - 1


class NegativeSampler:
    """Samples half of the negatives by popularity (hard negatives), and half uniformly from the `clicked` items.

    Items without clicks are never sampled, because there is no negative feedback for them yet.
    """

    def __init__(self, ops: TorchOps, count: int, replay_buffer: ReplayBuffer, clicked: Array) -> None:
        self._ops, self._replay_buffer, self._half = ops, replay_buffer, (count + 1) // 2
        counts = grow_array(replay_buffer.item_counts, len(clicked))[: len(clicked)]
        items = np.flatnonzero(clicked | (counts > 0)).astype(np.int32)
        expected = counts.astype(np.float32) * np.float32(self._half / counts.sum())
        probabilities = -np.expm1(-expected - np.float32(self._half / len(items)))
        # Fits the distinct items of nearly every sample: the deviation of their count is below its square root.
        mean = float(probabilities[items].sum())
        self.width = compute_padded_size(min(int(mean + mean**0.5), 2 * self._half, len(items)) + 1)
        self._items, self._probabilities = ops.upload_arrays(items, probabilities)

    def sample_negatives(self, steps: int) -> Tensor:
        """Return negatives [steps, width]: a leading -1, sorted distinct items, then -1 padding."""
        uniform = self._items[self._ops.sample_integers(len(self._items), steps, self._half)]
        drawn = (
            torch.cat([self._replay_buffer.sample_clicked_items(steps, self._half), uniform], 1).sort().values
        )
        columns = (drawn.diff(prepend=drawn[:, :1] - 1) > 0).cumsum(1).clamp_(max=self.width)
        return drawn.new_full((steps, self.width + 1), -1).scatter_(1, columns, drawn)[:, :-1]

    def compute_importance_weights(self, items: Tensor) -> Tensor:
        """Return the inverse sampling probability of each of `items`, or 0 for -1, which makes the sum unbiased."""
        return (items >= 0) / self._probabilities[items]


def find_negative_columns(items: Tensor, negatives: Tensor) -> Tensor:
    """Return the column of each of `items` [steps, n] in its step's `negatives`, or 0 if it was not sampled."""
    ordered = torch.where(negatives[:, 1:] < 0, _NO_ITEM, negatives[:, 1:])
    columns = torch.searchsorted(ordered, items).clamp_(max=ordered.shape[1] - 1)
    return (columns + 1) * (ordered.gather(1, columns) == items)
