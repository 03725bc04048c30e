"""Limits numpy's BLAS to one thread while a `Recommender` learns.

The matrices are small, and idle BLAS threads would busy-wait on the cores that training needs.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)
# The limit is process-wide, so it is reference-counted.
_lock, _limit, _reference_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    global _reference_count
    with _lock:
        if not _reference_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _limit.close()
