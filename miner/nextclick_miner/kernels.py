"""The numba decorators for all of the miner's kernels."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


@cache
def _hash_package() -> bytes:
    """Return the key of the compiled kernels. numba's own key misses changes in the files that a kernel calls."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _create_decorator[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    def compile_kernel(function: F) -> F:
        try:
            compiled: Any = njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # no writable cache directory: recompile in every process
            return njit(nogil=True, **options)(function)
        compiled._cache._cache_file._source_stamp = _hash_package()
        return compiled

    return compile_kernel


kernel = _create_decorator()
# Array reference counting can cost as much as a kernel's body. `lean_kernel` and `small_kernel` disable it, so they
# cannot allocate arrays.
lean_kernel = _create_decorator(_nrt=False)
# Passing arrays to a call costs more than a small body. `small_kernel` is inlined by LLVM. `inline_kernel` is
# inlined by numba, which compiles more slowly but also avoids copying tuples.
small_kernel = _create_decorator(forceinline=True, _nrt=False)
inline_kernel = _create_decorator(inline="always")
