"""Array types, array helpers and the numba kernel decorators shared by all models."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
StateDict = dict[str, Array]
_CACHE_LINE = 64


@cache
def _hash_package() -> bytes:
    """Return the key of the compiled kernels. numba's own key misses changes in the files that a kernel calls."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _make_kernel_decorator(**options: Any) -> Any:
    # Kernels are never called from C, and each wrapper adds compile time.
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    return njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy", **options)


def _make_caching_kernel_decorator(**options: Any) -> Any:
    def compile_kernel(function: Any) -> Any:
        try:
            compiled = _make_kernel_decorator(cache=True, **options)(function)
        except RuntimeError:  # No cache directory is writable, as in a read-only container.
            return _make_kernel_decorator(**options)(function)
        compiled._cache._cache_file._source_stamp = _hash_package()
        return compiled

    return compile_kernel


allocating_kernel = _make_caching_kernel_decorator()
# Disables reference counting, which costs as much as the work of a kernel that allocates nothing.
kernel = _make_caching_kernel_decorator(_nrt=False)
# Decorators for functions that are called only from other kernels.
internal_kernel = _make_kernel_decorator(_nrt=False, no_cpython_wrapper=True)
inline_kernel = _make_kernel_decorator(_nrt=False, no_cpython_wrapper=True, forceinline=True)
_intrinsic: Any = intrinsic


def grow_array(array: Array, rows: int, fill: float | None = 0) -> Array:
    """Return `array` with at least `rows` rows. Capacity grows by 1.5x, so appends take amortised constant time."""
    if rows <= len(array):
        return array
    larger = np.full((max(rows, len(array) * 3 // 2), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger


def pad_spare_rows(array: Array, fill: float = 0) -> Array:
    """Return `array` with spare rows of `fill`, so that appending to its mapped copy touches only those pages."""
    spare = np.full((len(array) // 16, *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, spare])


def compute_offsets(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenated indices of all ranges [start, start + length)."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def compute_unique(values: Array) -> Array:
    """Return the sorted unique values. Sorting is several times faster than the hash table of `np.unique`."""
    ordered = np.sort(values, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def prefix_state_dicts(**parts: StateDict) -> StateDict:
    return {f"{prefix}.{name}": array for prefix, part in parts.items() for name, array in part.items()}


def extract_state_dict(state: StateDict, prefix: str) -> StateDict:
    return {name[len(prefix) + 1 :]: array for name, array in state.items() if name.startswith(f"{prefix}.")}


@kernel
def select_top_k(scores: Array, k: int, chosen: Array) -> int:
    """Write the indices of the `k` highest `scores` to `chosen`, unordered, and return their count.

    Bisection on the threshold is branch-free, and several times faster than a heap at these sizes.
    """
    size = len(scores)
    if size <= k:
        for index in range(size):
            chosen[index] = index
        return size
    low = high = scores[0]
    for index in range(size):
        low = min(low, scores[index])
        high = max(high, scores[index])
    for _ in range(48):
        middle = np.float32(0.5) * (low + high)
        if not low < middle < high:
            break
        above = np.int32(0)
        for index in range(size):
            above = np.int32(above + (scores[index] > middle))
        if above > k:
            low = middle
        else:
            high = middle
            if above == k:
                break
    count = 0
    for index in range(size):
        if count == k:
            break
        chosen[count] = index
        count += scores[index] > high
    for lower_bound in (high, low):
        upper_bound = high
        for index in range(size):
            if count == k:
                return count
            if (
                scores[index] == upper_bound
                if lower_bound == high
                else lower_bound <= scores[index] < upper_bound
            ):
                chosen[count] = index
                count += 1
        if low == high:
            break
    return count


@_intrinsic
def _emit_prefetch(context: Any, address: Any) -> Any:
    def generate_code(target: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        # Flags: read access, maximum locality, data cache.
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind),
            [pointer, flag(0), flag(3), flag(1)],
        )

    return types.void(types.intp), generate_code


@inline_kernel
def prefetch_row(array: Array, row: int) -> None:
    """Prefetch `array[row]` into the CPU cache. An out-of-range `row` is safe."""
    for offset in range(0, array.strides[0], _CACHE_LINE):
        _emit_prefetch(np.intp(array.ctypes.data) + row * array.strides[0] + offset)


@inline_kernel
def compute_dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total


@inline_kernel
def find_slot(keys: Array, key: int) -> np.uint64:
    """Return the slot of `key`, or its insertion slot, in an open-addressing table.

    Empty slots hold -1, and `len(keys)` is a power of two.
    """
    # Unsigned indices avoid numba's negative-index check on every access.
    mask = np.uint64(len(keys) - 1)
    slot = np.uint64(key * 2654435761 >> 12) & mask
    while keys[slot] != key and keys[slot] >= 0:
        slot = (slot + np.uint64(1)) & mask
    return slot
