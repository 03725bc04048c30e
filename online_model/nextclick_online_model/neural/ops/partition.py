"""The softmax's partition function over sampled negatives, which is the costliest part of a training step.

Both forms return, per session, the sum of `weights` times exp(logit) over `vectors`, without the `excluded`
(rows, columns). Logits are bounded by the scale, so subtracting the maximum is unnecessary.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nextclick_online_model.arrays import Array, allocating_kernel, inline_kernel
from nextclick_online_model.neural.ops.kernels import pool_sources

# A tile of logits stays in the CPU's second-level cache between the product and the sum.
_TILE_LOGITS = 128 * 1024
_LANES = 64
_MAX_EXPONENT = np.float32(120)


class DensePartition(torch.autograd.Function):
    """Exact gradients, in fewer passes over the logits than autograd makes. Their products use `gradient_type`."""

    @staticmethod
    def forward(
        context: Any,
        sessions: Tensor,
        vectors: Tensor,
        weights: Tensor,
        excluded: tuple[Tensor, Tensor],
        gradient_type: torch.dtype,
    ) -> Tensor:
        # exp2 is twice as fast as exp.
        odds = ((sessions / math.log(2)) @ vectors.T).exp2_()
        odds.index_put_(excluded, odds.new_zeros(()))
        context.save_for_backward(sessions, vectors, weights, odds.to(gradient_type))
        return odds @ weights

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sessions, vectors, weights, odds = context.saved_tensors
        by_row, by_column = gradients[0][:, None], weights[:, None]
        by_session = by_row * (odds @ (by_column * vectors).to(odds.dtype))
        by_vector = by_column * (odds.T @ (by_row * sessions).to(odds.dtype))
        return by_session, by_vector, None, None, None


class SparsePartition(torch.autograd.Function):
    """The same sums on a CPU, with unbiased gradients through `sample_count` negatives per session.

    Those are drawn in proportion to their terms, which replaces two of the three matrix products. `phases`
    [sessions] are uniform in [0, 1), and start each session's systematic sample.
    """

    @staticmethod
    def forward(
        context: Any,
        sessions: Tensor,
        vectors: Tensor,
        weights: Tensor,
        excluded: tuple[Tensor, Tensor],
        phases: Tensor,
        sample_count: int,
    ) -> Tensor:
        row_count, tile_rows = len(sessions), max(_TILE_LOGITS // len(vectors), 16)
        scaled, transposed = sessions / math.log(2), vectors.T.contiguous()
        tile = sessions.new_empty((tile_rows, len(vectors)))
        sums, columns = np.empty(row_count, np.float32), np.empty((row_count, sample_count), np.int64)
        inputs = weights.numpy(), excluded[0].numpy(), excluded[1].numpy(), phases.numpy()
        for first in range(0, row_count, tile_rows):
            rows = scaled[first : first + tile_rows]
            logits = torch.mm(rows, transposed, out=tile[: len(rows)])
            _sum_and_sample(logits.numpy(), first, *inputs, sums, columns)
        context.arrays = sessions.numpy(force=True), vectors.numpy(force=True), sums, columns
        return torch.from_numpy(sums)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sessions, vectors, sums, columns = context.arrays
        sample_count = columns.shape[1]
        rows, columns = np.arange(len(sums)).repeat(sample_count), columns.ravel()
        weights = (gradients[0].numpy() * sums / sample_count).repeat(sample_count)
        by_session = pool_sources(len(sessions), rows, columns, weights, vectors)
        by_vector = pool_sources(len(vectors), columns, rows, weights, sessions)
        return torch.from_numpy(by_session), torch.from_numpy(by_vector), None, None, None, None


@allocating_kernel
def _sum_and_sample(
    logits: Array,
    first_row: int,
    weights: Array,
    excluded_rows: Array,
    excluded_columns: Array,
    phases: Array,
    sums: Array,
    columns: Array,
) -> None:
    """Fill `sums` and `columns` for the rows from `first_row`, whose base-2 `logits` are overwritten."""
    for pair in range(len(excluded_rows)):
        if 0 <= excluded_rows[pair] - first_row < len(logits):
            logits[excluded_rows[pair] - first_row, excluded_columns[pair]] = -_MAX_EXPONENT
    width, lane_sums = logits.shape[1], np.empty(_LANES, np.float32)
    for row in range(len(logits)):
        terms = logits[row]
        for column in range(width):
            terms[column] = _compute_exp2(terms[column]) * weights[column]
        # Summing every 64th column vectorises, and lets the sampler skip most columns.
        lane_sums[:] = 0
        for start in range(0, width, _LANES):
            block = terms[start : start + _LANES]
            for lane in range(len(block)):
                lane_sums[lane] += block[lane]
        sums[first_row + row] = lane_sums.sum()
        _sample_columns(
            terms, lane_sums, sums[first_row + row], phases[first_row + row], columns[first_row + row]
        )


@inline_kernel
def _sample_columns(terms: Array, lane_sums: Array, total: float, phase: float, columns: Array) -> None:
    """Fill `columns` with those at evenly spaced points of the cumulative `terms`, taken lane by lane."""
    lane, preceding, last_lane = 0, np.float32(0), min(_LANES, len(terms)) - 1
    for sample in range(len(columns)):
        point = np.float32((sample + phase) / len(columns)) * total
        while lane < last_lane and preceding + lane_sums[lane] <= point:
            preceding += lane_sums[lane]
            lane += 1
        column, remaining = lane, point - preceding
        while column + _LANES < len(terms) and terms[column] <= remaining:
            remaining -= terms[column]
            column += _LANES
        columns[sample] = column


@inline_kernel
def _compute_exp2(exponent: Any) -> Any:
    """Return 2 ** `exponent` within a relative 4e-6. Unlike the library's function, it vectorises."""
    clamped: Any = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    integer = np.floor(clamped + np.float32(0.5))
    x = (clamped - integer) * np.float32(math.log(2))
    series = np.float32(1 / 6) + x * (np.float32(1 / 24) + x * np.float32(1 / 120))
    series = np.float32(1) + x * (np.float32(1) + x * (np.float32(0.5) + x * series))
    power = np.int32((np.int32(integer) + np.int32(127)) << np.int32(23)).view(np.float32)
    # Zero, not a subnormal number, which is slow to compute with.
    return series * power if exponent > -_MAX_EXPONENT else np.float32(0)
