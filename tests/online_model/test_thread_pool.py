import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_online_model import thread_pool
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)


@given(st.integers(0, 700), st.integers(1, 4))
def test_slices_cover_each_row_once_in_order(rows, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thread_pool, "CPU_COUNT", threads)
        parts = thread_pool.map_row_slices(lambda part: list(range(part.start, part.stop)), rows, 128)
    assert [row for part in parts for row in part] == list(range(rows))
    assert all(0 < len(part) <= 131 for part in parts)


def test_worker_exception_propagates_to_caller(monkeypatch):
    monkeypatch.setattr(thread_pool, "CPU_COUNT", 2)
    started = threading.Event()

    def process_slice(part):
        if part.start == 0:
            started.set()
            raise ValueError("in a worker")
        assert started.wait(10)

    with pytest.raises(ValueError, match="in a worker"):
        thread_pool.map_row_slices(process_slice, 40, 128)


def test_busy_cores_reduce_thread_count(monkeypatch):
    monkeypatch.setattr(thread_pool, "CPU_COUNT", 2)
    threads = thread_pool.map_row_slices(
        lambda part: time.sleep(0.001) or threading.get_ident(), 1000, 128, busy_cores=1
    )
    assert set(threads) == {threading.get_ident()}


def test_rankings_are_independent_of_cpu_count(monkeypatch):
    sessions = [list(range(first, first + 1 + first % 4)) for first in range(90)]
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(thread_pool, "CPU_COUNT", threads)
        model = train_model(
            create_test_model("hybrid"), generate_sequential_sessions(600, 100), create_metadata(100)
        )
        found = rank_sessions(model, create_metadata(100), sessions, k=10)
        results.append((found.items.tolist(), found.scores.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_cpu_count_respects_container_quota(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert thread_pool.count_usable_cpus(tmp_path) == expected
