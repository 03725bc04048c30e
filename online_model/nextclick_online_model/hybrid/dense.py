"""A fused dense layer for the ranker: matrix product, bias and ReLU in one pass over the candidates.

numba's auto-vectoriser keeps no accumulators in registers across rows, so the inner tile is written as LLVM IR.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nextclick_online_model.arrays import Array, internal_kernel

# A tile is `TILE_UNITS` vector registers of `_TILE_COLUMNS` floats.
TILE_UNITS = 8
_TILE_COLUMNS = 16 if binding.get_host_cpu_features().get("avx512f") else 8
_intrinsic: Any = intrinsic


@_intrinsic
def _compute_tile(
    context: Any, weights: Any, bias: Any, inputs: Any, out: Any, unit: Any, column: Any
) -> Any:
    def generate_code(target: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, bias, inputs, out = (
            target.make_array(array_type)(target, builder, value)
            for array_type, value in zip(signature.args[:4], arguments[:4], strict=True)
        )
        first_unit, first_column = arguments[4:]
        input_count, width = cgutils.unpack_tuple(builder, inputs.shape)
        vector_type = ir.VectorType(ir.FloatType(), _TILE_COLUMNS)
        zeros, lane_zero = vector_type(None), ir.VectorType(ir.IntType(32), _TILE_COLUMNS)(None)

        def load_broadcast(array: Any, index: Any) -> Any:
            value = builder.load(builder.gep(array.data, [index]))
            return builder.shuffle_vector(
                builder.insert_element(zeros, value, index.type(0)), zeros, lane_zero
            )

        def get_vector_pointer(array: Any, row: Any) -> Any:
            address = builder.gep(array.data, [builder.add(builder.mul(row, width), first_column)])
            return builder.bitcast(address, vector_type.as_pointer())

        units = [builder.add(first_unit, first_unit.type(offset)) for offset in range(TILE_UNITS)]
        sums = [cgutils.alloca_once_value(builder, load_broadcast(bias, unit)) for unit in units]
        with cgutils.for_range(builder, input_count) as loop:
            row = builder.load(get_vector_pointer(inputs, loop.index), align=4)
            for unit, total in zip(units, sums, strict=True):
                weight = load_broadcast(weights, builder.add(builder.mul(unit, input_count), loop.index))
                product = builder.fmul(weight, row, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for unit, total in zip(units, sums, strict=True):
            value = builder.load(total)
            rectified = builder.select(builder.fcmp_ordered("<", value, zeros), zeros, value)
            builder.store(rectified, get_vector_pointer(out, unit), align=4)

    if all(array.layout == "C" and array.dtype == types.float32 for array in (weights, bias, inputs, out)):
        return types.void(weights, bias, inputs, out, types.intp, types.intp), generate_code
    return None


@internal_kernel
def apply_dense_relu(weights: Array, bias: Array, inputs: Array, out: Array) -> None:
    """Write `max(weights @ inputs + bias, 0)` to `out` [units, C].

    `units` must be a multiple of `TILE_UNITS`, and C at least 16.
    """
    width = inputs.shape[1]
    for column in range(0, width, _TILE_COLUMNS):
        for unit in range(0, len(weights), TILE_UNITS):
            # The last tile overlaps the one before it.
            _compute_tile(weights, bias, inputs, out, unit, np.intp(min(column, width - _TILE_COLUMNS)))
