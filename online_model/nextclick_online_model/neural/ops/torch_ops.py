"""Torch implementation of `Ops`, for training on any device, without host synchronisation."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nextclick_online_model.arrays import Array, compute_offsets
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.kernels import MAX_LOGIT, MIN_NORM, NORM_EPSILON
from nextclick_online_model.neural.ops.pairs import AttentionPairs
from nextclick_online_model.neural.ops.partition import DensePartition

INITIAL_ACCUMULATOR, MAX_ACCUMULATOR = 0.1, 1e30
# Decaying the Adagrad accumulator lets a row adapt to distribution shift.
ACCUMULATOR_DECAY = 0.999
_ALIGNMENT = 16


class TorchOps(Ops):
    """`gradient_type` is the dtype of the two largest matrix products of the backward pass."""

    def __init__(
        self, device: torch.device, seed: int = 0, gradient_type: torch.dtype = torch.float32
    ) -> None:
        self.device, self.gradient_type = device, gradient_type
        self.generator = torch.Generator(device).manual_seed(seed)

    def upload_arrays(self, *arrays: Array) -> list[Tensor]:
        starts = compute_offsets(
            np.array([-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays])
        ).tolist()
        # torch cannot view an empty buffer as another type.
        packed = np.empty(max(starts[-1], 1), np.uint8)
        for array, start in zip(arrays, starts, strict=False):
            packed[start : start + array.nbytes] = array.ravel().view(np.uint8)
        sent = self._copy_to_device(torch.from_numpy(packed))
        return [
            sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        # A copy is asynchronous only from pinned memory.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(
            self.device, non_blocking=True
        )

    def download_tensors(self, *tensors: Tensor) -> list[Array]:
        """Copy `tensors` to the host in one blocking transfer. On a CPU, the results may share memory with them."""
        packed = torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for tensor in tensors]).cpu()
        parts = packed.split([tensor.nbytes for tensor in tensors])
        return [
            part.clone().view(tensor.dtype).view(tensor.shape).numpy()
            for part, tensor in zip(parts, tensors, strict=True)
        ]

    def create_range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def sample_uniform(self, *shape: int) -> Tensor:
        generator = self.generator
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=generator.device).to(
            self.device
        )

    def sample_integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self.generator, device=self.generator.device).to(
            self.device
        )

    def cast_to_float32(self, values: Tensor) -> Tensor:
        return values.float()

    def gather_rows(self, values: Tensor, rows: Tensor) -> Tensor:
        return values.index_select(0, rows)

    def add_rows(self, sums: Tensor, table: Tensor, indices: Tensor, weights: Tensor) -> None:
        sums.addcmul_(functional.embedding_bag(indices + 1, table, mode="sum"), weights[:, None])

    def apply_adagrad(
        self, table: Tensor, squares: Tensor, indices: Tensor, weights: Tensor, gradients: Tensor, rate: float
    ) -> None:
        """Update the `table` rows that `add_rows` summed, given `gradients` [n, d]. Each row has one accumulator."""
        rows = (indices + 1).flatten().long()
        uses = ((indices >= 0) * weights[:, None])[:, :, None] * gradients[:, None]
        # `unique` would synchronise with the device, so each row's sum goes to its first index in sorted order.
        ordered = rows.sort().values
        sums = gradients.new_zeros((len(rows), table.shape[1]))
        sums.index_add_(0, torch.searchsorted(ordered, rows), uses.flatten(0, 1)).nan_to_num_(0, 0, 0)
        squares.index_copy_(0, ordered, squares[ordered] * ACCUMULATOR_DECAY).index_add_(
            0, ordered, sums.square().sum(1)
        )
        current = squares[ordered].clamp_(INITIAL_ACCUMULATOR, MAX_ACCUMULATOR)
        squares.index_copy_(0, ordered, current)
        table.index_add_(0, ordered, sums * current.rsqrt()[:, None], alpha=-rate)

    def compute_partition(
        self, sessions: Tensor, vectors: Tensor, weights: Tensor, excluded: tuple[Tensor, Tensor]
    ) -> Tensor:
        """Return each session's weighted sum of exp(logit) over `vectors`, without the `excluded` (rows, columns)."""
        return DensePartition.apply(sessions, vectors, weights, excluded, self.gradient_type)

    def apply_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, inputs, weight)

    def apply_layer_norm(self, rows: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(rows, gain.shape, gain, bias, NORM_EPSILON)

    def normalize_rows(self, rows: Tensor, length: float = 1.0) -> Tensor:
        return functional.normalize(rows, dim=1, eps=MIN_NORM) * length

    def apply_exp(self, logits: Tensor) -> Tensor:
        return logits.clamp(-MAX_LOGIT, MAX_LOGIT).exp()

    def apply_relu(self, values: Tensor) -> Tensor:
        return values.relu()

    def apply_tanh(self, values: Tensor) -> Tensor:
        return values.tanh()

    def apply_sigmoid(self, values: Tensor) -> Tensor:
        return values.sigmoid()

    def apply_silu(self, values: Tensor) -> Tensor:
        return functional.silu(values)

    def compute_pair_dots(self, pairs: AttentionPairs, row_vectors: Tensor, source_vectors: Tensor) -> Tensor:
        return (
            self.gather_rows(row_vectors, pairs.rows) * self.gather_rows(source_vectors, pairs.sources)
        ).sum(1)

    def sum_by_row(self, pairs: AttentionPairs, pair_values: Tensor) -> Tensor:
        return pair_values.new_zeros((pairs.row_count, *pair_values.shape[1:])).index_add_(
            0, pairs.rows, pair_values
        )

    def compute_softmax(self, pairs: AttentionPairs, logits: Tensor) -> Tensor:
        weights = self.apply_exp(logits)
        return weights / self.gather_rows(self.sum_by_row(pairs, weights), pairs.rows)

    def pool_sources(self, pairs: AttentionPairs, weights: Tensor, source_vectors: Tensor) -> Tensor:
        return self.sum_by_row(pairs, weights[:, None] * self.gather_rows(source_vectors, pairs.sources))

    def convolve_sources(self, pairs: AttentionPairs, code_vectors: Tensor, source_vectors: Tensor) -> Tensor:
        return self.sum_by_row(
            pairs,
            self.gather_rows(code_vectors, pairs.codes) * self.gather_rows(source_vectors, pairs.sources),
        )

    def apply_perceptron(
        self,
        pairs: AttentionPairs,
        row_vectors: Tensor,
        source_vectors: Tensor,
        code_vectors: Tensor,
        weight: Tensor,
    ) -> Tensor:
        hidden = self.gather_rows(row_vectors, pairs.rows) + self.gather_rows(source_vectors, pairs.sources)
        return ((hidden + self.gather_rows(code_vectors, pairs.codes)).relu() @ weight)[:, 0]
