"""Numba kernels that implement `Ops` for inference and CPU training."""

import numpy as np

from nextclick_online_model.arrays import Array, allocating_kernel, compute_dot, kernel, prefetch_row

# Clamping logits avoids a pass to find each row's maximum.
MAX_LOGIT = 30.0
NORM_EPSILON, MIN_NORM = 1e-5, 1e-6
_PREFETCH_DISTANCE = 6


@allocating_kernel
def apply_layer_norm(rows: Array, gain: Array, bias: Array) -> Array:
    result, width = np.empty(rows.shape, np.float32), rows.shape[1]
    for row in range(len(rows)):
        mean = np.float32(0)
        for column in range(width):
            mean += rows[row, column]
        mean /= np.float32(width)
        for column in range(width):
            result[row, column] = rows[row, column] - mean
        scale = np.float32(1 / np.sqrt(compute_dot(result[row], result[row]) / width + NORM_EPSILON))
        for column in range(width):
            result[row, column] = result[row, column] * scale * gain[column] + bias[column]
    return result


@allocating_kernel
def normalize_rows(rows: Array, length: float) -> Array:
    result = np.empty(rows.shape, np.float32)
    for row in range(len(rows)):
        scale = np.float32(length / max(np.sqrt(compute_dot(rows[row], rows[row])), MIN_NORM))
        for column in range(rows.shape[1]):
            result[row, column] = rows[row, column] * scale
    return result


@allocating_kernel
def compute_softmax(row_count: int, rows: Array, logits: Array) -> Array:
    weights, totals = np.empty(len(rows), np.float32), np.zeros(row_count, np.float32)
    for pair in range(len(rows)):
        weights[pair] = np.exp(np.float32(max(min(logits[pair], MAX_LOGIT), -MAX_LOGIT)))
        totals[rows[pair]] += weights[pair]
    for pair in range(len(rows)):
        weights[pair] /= totals[rows[pair]]
    return weights


@allocating_kernel
def compute_pair_dots(rows: Array, sources: Array, row_vectors: Array, source_vectors: Array) -> Array:
    result = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        result[pair] = compute_dot(row_vectors[rows[pair]], source_vectors[sources[pair]])
    return result


@allocating_kernel
def pool_sources(row_count: int, rows: Array, sources: Array, weights: Array, source_vectors: Array) -> Array:
    result = np.zeros((row_count, source_vectors.shape[1]), np.float32)
    for pair in range(len(rows)):
        output, source, weight = result[rows[pair]], source_vectors[sources[pair]], weights[pair]
        for column in range(len(output)):
            output[column] += weight * source[column]
    return result


@allocating_kernel
def convolve_sources(
    row_count: int, rows: Array, codes: Array, sources: Array, code_vectors: Array, source_vectors: Array
) -> Array:
    result = np.zeros((row_count, source_vectors.shape[1]), np.float32)
    for pair in range(len(rows)):
        output, code, source = result[rows[pair]], code_vectors[codes[pair]], source_vectors[sources[pair]]
        for column in range(len(output)):
            output[column] += code[column] * source[column]
    return result


@allocating_kernel
def apply_perceptron(
    rows: Array,
    sources: Array,
    codes: Array,
    row_vectors: Array,
    source_vectors: Array,
    code_vectors: Array,
    weight: Array,
) -> Array:
    result = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        row, source, code = row_vectors[rows[pair]], source_vectors[sources[pair]], code_vectors[codes[pair]]
        total = np.float32(0)
        for unit in range(len(row)):
            total += max(row[unit] + source[unit] + code[unit], np.float32(0)) * weight[unit, 0]
        result[pair] = total
    return result


@kernel
def add_rows(sums: Array, table: Array, indices: Array, weights: Array) -> None:
    """Add the weighted `table` rows at `indices` to `sums`.

    Indices beyond the table are untrained and are skipped.
    """
    for item in range(len(indices)):
        output, weight = sums[item], weights[item]
        for index in range(indices.shape[1]):
            if 0 <= indices[item, index] < len(table) - 1:
                prefetch_row(table, indices[min(item + _PREFETCH_DISTANCE, len(indices) - 1), index] + 1)
                row = table[indices[item, index] + 1]
                for column in range(len(output)):
                    output[column] += weight * row[column]
