"""CPU training operations. Row gather and scatter use numba kernels, because torch's are slow on CPUs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nextclick_online_model.arrays import Array, allocating_kernel, compute_dot, find_slot, inline_kernel
from nextclick_online_model.neural.ops import kernels
from nextclick_online_model.neural.ops.kernels import MIN_NORM
from nextclick_online_model.neural.ops.numpy_ops import NUMPY_OPS
from nextclick_online_model.neural.ops.pairs import AttentionPairs
from nextclick_online_model.neural.ops.partition import SparsePartition
from nextclick_online_model.neural.ops.torch_ops import (
    ACCUMULATOR_DECAY,
    INITIAL_ACCUMULATOR,
    MAX_ACCUMULATOR,
    TorchOps,
)

# Negatives per target that receive a gradient.
_GRADIENT_SAMPLES = 16


class _NumpyFunction(torch.autograd.Function):
    """Autograd wrapper for `value(*inputs)` and `gradients(gradient, *inputs)`, both on numpy arrays."""

    @staticmethod
    def forward(
        context: Any, value: Callable[..., Array], gradients: Callable[..., Sequence[Array]], *inputs: Tensor
    ) -> Tensor:
        context.gradients, context.inputs = gradients, list(map(_to_numpy, inputs))
        return torch.from_numpy(value(*context.inputs))

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(torch.from_numpy, context.gradients(_to_numpy(gradient[0]), *context.inputs))


def _to_numpy(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=tensor.requires_grad))


def _pairs_to_numpy(pairs: AttentionPairs) -> AttentionPairs:
    return AttentionPairs(pairs.rows.numpy(), pairs.sources.numpy(), pairs.codes.numpy(), pairs.row_count)


class CpuOps(TorchOps):
    def __init__(self, device: torch.device, seed: int = 0) -> None:
        super().__init__(device, seed)
        self._phase_rng = np.random.default_rng(seed)

    def compute_partition(
        self, sessions: Tensor, vectors: Tensor, weights: Tensor, excluded: tuple[Tensor, Tensor]
    ) -> Tensor:
        phases = torch.from_numpy(self._phase_rng.random(len(sessions), np.float32))
        return SparsePartition.apply(sessions, vectors, weights, excluded, phases, _GRADIENT_SAMPLES)

    def upload_arrays(self, *arrays: Array) -> list[Tensor]:
        return [torch.from_numpy(np.require(array, requirements=("C", "W"))) for array in arrays]

    def download_tensors(self, *tensors: Tensor) -> list[Array]:
        return [tensor.numpy(force=True) for tensor in tensors]

    def add_rows(self, sums: Tensor, table: Tensor, indices: Tensor, weights: Tensor) -> None:
        kernels.add_rows(*map(_to_numpy, (sums, table, indices, weights)))

    def apply_adagrad(
        self, table: Tensor, squares: Tensor, indices: Tensor, weights: Tensor, gradients: Tensor, rate: float
    ) -> None:
        _apply_adagrad(*map(_to_numpy, (table, squares, indices, weights, gradients)), rate)

    def gather_rows(self, values: Tensor, rows: Tensor) -> Tensor:
        if values.ndim == 1:
            return super().gather_rows(values, rows)
        taken = rows.numpy()

        def compute_gradients(gradient: Array, whole: Array) -> Sequence[Array]:
            row_indices, ones = np.arange(len(taken)), np.ones(len(taken), np.float32)
            return [kernels.pool_sources(len(whole), taken, row_indices, ones, gradient)]

        return _NumpyFunction.apply(lambda whole: whole.take(taken, 0), compute_gradients, values)

    def normalize_rows(self, rows: Tensor, length: float = 1.0) -> Tensor:
        return _NumpyFunction.apply(
            lambda array: NUMPY_OPS.normalize_rows(array, length),
            lambda gradient, array: [_compute_normalize_gradient(gradient, array, float(length))],
            rows,
        )

    def compute_pair_dots(self, pairs: AttentionPairs, row_vectors: Tensor, source_vectors: Tensor) -> Tensor:
        rows, sources, _, _ = pairs = _pairs_to_numpy(pairs)

        def compute_gradients(gradient: Array, row_vectors: Array, source_vectors: Array) -> Sequence[Array]:
            return (
                kernels.pool_sources(len(row_vectors), rows, sources, gradient, source_vectors),
                kernels.pool_sources(len(source_vectors), sources, rows, gradient, row_vectors),
            )

        return _NumpyFunction.apply(
            lambda *inputs: NUMPY_OPS.compute_pair_dots(pairs, *inputs),
            compute_gradients,
            row_vectors,
            source_vectors,
        )

    def pool_sources(self, pairs: AttentionPairs, weights: Tensor, source_vectors: Tensor) -> Tensor:
        rows, sources, _, _ = pairs = _pairs_to_numpy(pairs)

        def compute_gradients(gradient: Array, weights: Array, source_vectors: Array) -> Sequence[Array]:
            return (
                kernels.compute_pair_dots(rows, sources, gradient, source_vectors),
                kernels.pool_sources(len(source_vectors), sources, rows, weights, gradient),
            )

        return _NumpyFunction.apply(
            lambda *inputs: NUMPY_OPS.pool_sources(pairs, *inputs), compute_gradients, weights, source_vectors
        )

    def convolve_sources(self, pairs: AttentionPairs, code_vectors: Tensor, source_vectors: Tensor) -> Tensor:
        rows, sources, codes, _ = pairs = _pairs_to_numpy(pairs)

        def compute_gradients(gradient: Array, code_vectors: Array, source_vectors: Array) -> Sequence[Array]:
            return (
                kernels.convolve_sources(len(code_vectors), codes, rows, sources, gradient, source_vectors),
                kernels.convolve_sources(len(source_vectors), sources, codes, rows, code_vectors, gradient),
            )

        return _NumpyFunction.apply(
            lambda *inputs: NUMPY_OPS.convolve_sources(pairs, *inputs),
            compute_gradients,
            code_vectors,
            source_vectors,
        )

    def apply_perceptron(
        self,
        pairs: AttentionPairs,
        row_vectors: Tensor,
        source_vectors: Tensor,
        code_vectors: Tensor,
        weight: Tensor,
    ) -> Tensor:
        pairs = _pairs_to_numpy(pairs)
        return _NumpyFunction.apply(
            lambda *inputs: NUMPY_OPS.apply_perceptron(pairs, *inputs),
            lambda *inputs: _compute_perceptron_gradients(*pairs[:3], *inputs),
            *(row_vectors, source_vectors, code_vectors, weight),
        )


@allocating_kernel
def _compute_normalize_gradient(gradient: Array, rows: Array, length: float) -> Array:
    result = np.empty(rows.shape, np.float32)
    for row in range(len(rows)):
        norm = max(np.sqrt(compute_dot(rows[row], rows[row])), MIN_NORM)
        scale, along = np.float32(length / norm), np.float32(compute_dot(gradient[row], rows[row]) / norm**2)
        for column in range(rows.shape[1]):
            result[row, column] = (gradient[row, column] - along * rows[row, column]) * scale
    return result


@allocating_kernel
def _compute_perceptron_gradients(
    rows: Array,
    sources: Array,
    codes: Array,
    gradient: Array,
    row_vectors: Array,
    source_vectors: Array,
    code_vectors: Array,
    weight: Array,
) -> tuple[Array, Array, Array, Array]:
    by_row, by_source = np.zeros(row_vectors.shape, np.float32), np.zeros(source_vectors.shape, np.float32)
    by_code, by_weight = np.zeros(code_vectors.shape, np.float32), np.zeros(weight.shape, np.float32)
    hidden_gradient = np.empty(len(weight), np.float32)
    for pair in range(len(rows)):
        row, source, code, output_gradient = rows[pair], sources[pair], codes[pair], gradient[pair]
        for unit in range(len(hidden_gradient)):
            hidden = max(
                row_vectors[row, unit] + source_vectors[source, unit] + code_vectors[code, unit],
                np.float32(0),
            )
            by_weight[unit, 0] += output_gradient * hidden
            hidden_gradient[unit] = output_gradient * weight[unit, 0] * np.float32(hidden > 0)
        _add_in_place(by_row[row], hidden_gradient)
        _add_in_place(by_source[source], hidden_gradient)
        _add_in_place(by_code[code], hidden_gradient)
    return by_row, by_source, by_code, by_weight


@inline_kernel
def _add_in_place(output: Array, added: Array) -> None:
    for column in range(len(output)):
        output[column] += added[column]


@allocating_kernel
def _apply_adagrad(
    table: Array, squares: Array, indices: Array, weights: Array, gradients: Array, rate: float
) -> None:
    max_rows = min(indices.size, len(table))
    keys = np.full(1 << int(np.log2(max_rows + 1)) + 2, -1, np.int32)
    row_indices, rows = np.empty(len(keys), np.int32), np.empty(max_rows, np.int32)
    count = 0
    sums = np.empty((max_rows, table.shape[1]), np.float32)
    for item in range(len(indices)):
        gradient, weight = gradients[item], weights[item]
        for embedding_index in indices[item]:
            if embedding_index >= 0:
                slot = find_slot(keys, embedding_index)
                if keys[slot] < 0:
                    keys[slot], row_indices[slot], rows[count] = embedding_index, count, embedding_index + 1
                    sums[count].fill(0)
                    count += 1
                output = sums[row_indices[slot]]
                for column in range(len(output)):
                    output[column] += weight * gradient[column]
    for index in range(count):
        total, row = sums[index], table[rows[index]]
        added = compute_dot(total, total)
        # A non-finite gradient fails this comparison and is skipped.
        if added < MAX_ACCUMULATOR:
            square = min(
                max(squares[rows[index]] * ACCUMULATOR_DECAY + added, INITIAL_ACCUMULATOR), MAX_ACCUMULATOR
            )
            squares[rows[index]], scale = square, np.float32(rate / np.sqrt(square))
            for column in range(len(row)):
                row[column] -= scale * total[column]
