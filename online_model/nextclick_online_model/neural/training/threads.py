"""Limits training to one torch thread, because synchronising threads slow down severely on shared cores."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

_THREAD_COUNT_LOCK = threading.Lock()


@contextmanager
def use_single_thread() -> Iterator[None]:
    previous_count = set_local_thread_count(1)
    try:
        yield
    finally:
        set_local_thread_count(previous_count)


def set_local_thread_count(count: int) -> int:
    """Set torch's thread count to `count` for the calling thread only, and return the previous count."""
    with _THREAD_COUNT_LOCK:
        previous_count = torch.get_num_threads()
        if previous_count != count:
            # torch also makes `count` the default for new threads, so a temporary thread reads and restores that
            # default.
            with ThreadPoolExecutor(1) as executor:
                default = executor.submit(torch.get_num_threads).result()
                torch.set_num_threads(count)
                executor.submit(torch.set_num_threads, default).result()
    return previous_count
