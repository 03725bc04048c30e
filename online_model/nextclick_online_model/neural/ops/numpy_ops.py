"""Numpy implementation of `Ops`, for inference."""

import numpy as np

from nextclick_online_model.arrays import Array
from nextclick_online_model.neural.ops import kernels
from nextclick_online_model.neural.ops.base import Ops
from nextclick_online_model.neural.ops.pairs import AttentionPairs

_ZERO, _HALF, _LIMIT = np.float32(0), np.float32(0.5), np.float32(kernels.MAX_LOGIT)


class NumpyOps(Ops):
    def upload_arrays(self, *arrays: Array) -> list[Array]:
        return list(arrays)

    def cast_to_float32(self, values: Array) -> Array:
        return values.astype(np.float32)

    def gather_rows(self, values: Array, rows: Array) -> Array:
        return values.take(rows, 0)

    def add_rows(self, sums: Array, table: Array, indices: Array, weights: Array) -> None:
        kernels.add_rows(sums, table, indices, weights)

    def apply_linear(self, inputs: Array, weight: Array, bias: Array) -> Array:
        outputs = inputs.dot(weight)
        outputs += bias
        return outputs

    def apply_layer_norm(self, rows: Array, gain: Array, bias: Array) -> Array:
        return kernels.apply_layer_norm(rows, gain, bias)

    def normalize_rows(self, rows: Array, length: float = 1.0) -> Array:
        return kernels.normalize_rows(rows, float(length))

    def apply_exp(self, logits: Array) -> Array:
        return np.exp(np.maximum(np.minimum(logits, _LIMIT), -_LIMIT))

    def apply_relu(self, values: Array) -> Array:
        return np.maximum(values, _ZERO)

    def apply_tanh(self, values: Array) -> Array:
        return np.tanh(values)

    def apply_sigmoid(self, values: Array) -> Array:
        return _HALF * np.tanh(_HALF * values) + _HALF

    def apply_silu(self, values: Array) -> Array:
        halves = _HALF * values
        return halves * np.tanh(halves) + halves

    def compute_pair_dots(self, pairs: AttentionPairs, row_vectors: Array, source_vectors: Array) -> Array:
        return kernels.compute_pair_dots(pairs.rows, pairs.sources, row_vectors, source_vectors)

    def sum_by_row(self, pairs: AttentionPairs, pair_values: Array) -> Array:
        return np.bincount(pairs.rows, pair_values, pairs.row_count).astype(np.float32)

    def compute_softmax(self, pairs: AttentionPairs, logits: Array) -> Array:
        return kernels.compute_softmax(pairs.row_count, pairs.rows, logits)

    def pool_sources(self, pairs: AttentionPairs, weights: Array, source_vectors: Array) -> Array:
        return kernels.pool_sources(pairs.row_count, pairs.rows, pairs.sources, weights, source_vectors)

    def convolve_sources(self, pairs: AttentionPairs, code_vectors: Array, source_vectors: Array) -> Array:
        return kernels.convolve_sources(
            pairs.row_count, pairs.rows, pairs.codes, pairs.sources, code_vectors, source_vectors
        )

    def apply_perceptron(
        self,
        pairs: AttentionPairs,
        row_vectors: Array,
        source_vectors: Array,
        code_vectors: Array,
        weight: Array,
    ) -> Array:
        return kernels.apply_perceptron(*pairs[:3], row_vectors, source_vectors, code_vectors, weight)


NUMPY_OPS = NumpyOps()
