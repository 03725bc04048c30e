"""Splits the rows of a batch across threads. Effective for numba kernels, which release the GIL."""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise, starmap
from pathlib import Path

# Beyond these limits, dispatch overhead cancels the speedup.
_MAX_THREADS, _MIN_ROWS_PER_THREAD = 4, 5
# Rows that the calling thread processes while a worker thread wakes up.
_WAKEUP_LATENCY_ROWS = 3


def count_usable_cpus(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of CPUs that this process may run on, capped by its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        if (cgroup_root / names[0]).exists():
            quota, period = " ".join((cgroup_root / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return min(count, math.ceil(int(quota) / int(period)))
    return count


CPU_COUNT = count_usable_cpus()


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "nextclick-ranking")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def map_row_slices[Result](
    function: Callable[[slice], Result], row_count: int, max_rows: int, busy_cores: int = 0
) -> list[Result]:
    """Return `function(slice)` for consecutive slices of `row_count` rows, in order.

    A slice exceeds `max_rows` by a few rows at most.
    """
    threads = max(min(CPU_COUNT - busy_cores, _MAX_THREADS, row_count // _MIN_ROWS_PER_THREAD), 1)
    count = max(-(-row_count // max_rows), threads)
    if count == 1:
        return [function(slice(0, row_count))] if row_count else []
    starts = ((row_count - _WAKEUP_LATENCY_ROWS) * part // count for part in range(count))
    pending = deque(enumerate(starmap(slice, pairwise([*starts, row_count]))))
    results: dict[int, Result] = {}

    def drain_queue() -> None:
        while True:
            try:
                index, part = pending.pop()
            except IndexError:
                return
            results[index] = function(part)

    futures = [_get_executor().submit(drain_queue) for _ in range(threads - 1)]
    drain_queue()
    for future in futures:
        # A future that has not started would find the queue empty.
        if not future.cancel():
            future.result()
    return [results[index] for index in range(count)]
