"""Growable embedding tables with sparse updates."""

import numpy as np
import torch
from torch import Tensor

from nextclick_online_model.arrays import Array
from nextclick_online_model.neural.networks.embeddings import EmbeddingBag
from nextclick_online_model.neural.ops.torch_ops import INITIAL_ACCUMULATOR, TorchOps


class EmbeddingTable:
    """Index i maps to row i + 1, randomly initialised with norm about `length`.

    `squares` holds the Adagrad accumulators.
    """

    def __init__(self, ops: TorchOps, dimensions: int, length: float) -> None:
        self._ops, self._init_std = ops, length / dimensions**0.5
        self.load_weights(np.zeros((1, dimensions), np.float32))

    def load_weights(self, weights: Array, squares: Array | None = None) -> None:
        squares = np.full(len(weights), INITIAL_ACCUMULATOR, np.float32) if squares is None else squares
        self.weights, self.squares = (tensor.clone() for tensor in self._ops.upload_arrays(weights, squares))

    def ensure_capacity(self, count: int) -> None:
        if count >= len(self.weights):
            added = self._create_rows(max(count + 1 - len(self.weights), len(self.weights) // 4))
            self.weights = torch.cat([self.weights, added])
            self.squares = torch.cat([self.squares, torch.full_like(added[:, 0], INITIAL_ACCUMULATOR)])

    def reset_rows(self, indices: Array) -> None:
        (rows,) = self._ops.upload_arrays(indices[indices < len(self.weights) - 1].astype(np.int64) + 1)
        self.weights.index_copy_(0, rows, self._create_rows(len(rows)))
        self.squares.index_fill_(0, rows, INITIAL_ACCUMULATOR)

    def _create_rows(self, count: int) -> Tensor:
        return (self._ops.sample_uniform(count, self.weights.shape[1]) - 0.5) * (self._init_std * 12**0.5)

    def accumulate_bag(self, sums: Tensor, bag: EmbeddingBag) -> None:
        self._ops.add_rows(sums, self.weights, bag.indices, bag.weights)

    def apply_gradients(self, bag: EmbeddingBag, gradients: Tensor, rate: float) -> None:
        """Apply row-wise Adagrad. One accumulator per row takes 1/64 of the memory of Adam's state."""
        self._ops.apply_adagrad(self.weights, self.squares, bag.indices, bag.weights, gradients, rate)
