"""Backend-independent operations, so that one network definition trains on torch and serves on numpy.

The latency of one request is dominated by per-operation overhead, which is far lower in numpy than in torch.
"""

from abc import ABC, abstractmethod

from nextclick_online_model.arrays import Array
from nextclick_online_model.neural.ops.pairs import AttentionPairs, TensorLike


class Ops(ABC):
    @abstractmethod
    def upload_arrays(self, *arrays: Array) -> list[TensorLike]:
        """Copy `arrays` to the backend's device in one transfer."""

    @abstractmethod
    def cast_to_float32(self, values: TensorLike) -> TensorLike: ...

    @abstractmethod
    def gather_rows(self, values: TensorLike, rows: TensorLike) -> TensorLike: ...

    @abstractmethod
    def add_rows(self, sums: TensorLike, table: TensorLike, indices: TensorLike, weights: TensorLike) -> None:
        """Add the `table` rows for `indices` [n, width], times `weights` [n], to `sums` [n, d]. Not
        differentiable.

        Index i selects row i + 1. Row 0 is the all-zero padding row for index -1.
        """

    @abstractmethod
    def apply_linear(self, inputs: TensorLike, weight: TensorLike, bias: TensorLike) -> TensorLike:
        """Map `inputs` [n, inputs] to [n, outputs] with `weight` [inputs, outputs] and `bias` [outputs]."""

    @abstractmethod
    def apply_layer_norm(self, rows: TensorLike, gain: TensorLike, bias: TensorLike) -> TensorLike: ...

    @abstractmethod
    def normalize_rows(self, rows: TensorLike, length: float = 1.0) -> TensorLike:
        """Scale each row of `rows` [n, d] to L2 norm `length`."""

    @abstractmethod
    def apply_exp(self, logits: TensorLike) -> TensorLike:
        """Return the exponential of `logits` clamped to ±MAX_LOGIT."""

    @abstractmethod
    def apply_relu(self, values: TensorLike) -> TensorLike: ...

    @abstractmethod
    def apply_tanh(self, values: TensorLike) -> TensorLike: ...

    @abstractmethod
    def apply_sigmoid(self, values: TensorLike) -> TensorLike: ...

    @abstractmethod
    def apply_silu(self, values: TensorLike) -> TensorLike: ...

    @abstractmethod
    def compute_pair_dots(
        self, pairs: AttentionPairs, row_vectors: TensorLike, source_vectors: TensorLike
    ) -> TensorLike:
        """Return the dot products [pairs] of `row_vectors` [rows, d] and `source_vectors` [sources, d]."""

    @abstractmethod
    def sum_by_row(self, pairs: AttentionPairs, pair_values: TensorLike) -> TensorLike:
        """Sum `pair_values` [pairs] by row, returning [rows]."""

    @abstractmethod
    def compute_softmax(self, pairs: AttentionPairs, logits: TensorLike) -> TensorLike:
        """Return the softmax [pairs] of `logits` [pairs] within each row."""

    @abstractmethod
    def pool_sources(
        self, pairs: AttentionPairs, weights: TensorLike, source_vectors: TensorLike
    ) -> TensorLike:
        """Sum `source_vectors` [sources, d] by row with `weights` [pairs], returning [rows, d]."""

    @abstractmethod
    def convolve_sources(
        self, pairs: AttentionPairs, code_vectors: TensorLike, source_vectors: TensorLike
    ) -> TensorLike:
        """Sum `source_vectors` [sources, d] by row with per-channel weights `code_vectors` [codes, d], returning
        [rows, d].
        """

    @abstractmethod
    def apply_perceptron(
        self,
        pairs: AttentionPairs,
        row_vectors: TensorLike,
        source_vectors: TensorLike,
        code_vectors: TensorLike,
        weight: TensorLike,
    ) -> TensorLike:
        """Return relu(row + source + code) @ `weight` [d, 1] for each pair, [pairs]."""
