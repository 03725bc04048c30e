import gzip
import resource
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest

from nextclick_miner import miner as miner_module
from nextclick_miner.miner import Miner
from nextclick_miner.settings import PatternSettings
from nextclick_miner.storage.store import FORMAT, PatternStore, StoreError


@pytest.fixture
def store(tmp_path):
    store = PatternStore(tmp_path / "store")
    yield store
    store.close()


def read_supports(store, min_support=2):
    return [pattern.support for pattern in Miner(None, min_support, store).iter_patterns("category")]


def test_reader_sees_only_last_commit(store, mine_sessions):
    miner = Miner(None, store=store)
    mine_sessions(miner, ["abca"] * 2)
    miner.commit({"offsets": b"7", "gone": b"x"})
    miner.commit({"gone": None})
    mine_sessions(miner, ["abca"])

    reader = PatternStore(store.path, read_only=True)
    assert (read_supports(reader), reader.get_blob("offsets"), reader.get_blob("gone")) == ([2], b"7", None)
    reader.close()


def test_min_support_can_change_on_existing_store(store, mine_sessions):
    miner = Miner(None, store=store)
    mine_sessions(miner, ["abca"] * 3 + ["xxyy"] * 2)
    miner.commit()
    assert (read_supports(store, 2), read_supports(store, 3)) == ([3, 2], [3])


def test_commit_into_replaces_target_window(store, mine_sessions):
    old, new = Miner(None, store=store), Miner(None)
    for _ in range(3):
        mine_sessions(old, ["abca"])
    old.commit()
    mine_sessions(new, ["xxyy"] * 5)
    new.commit(into=store)
    assert read_supports(store) == [5]


def test_iter_blobs_filters_by_prefix(store):
    store.write_blobs({"a/2": b"2", "a/1": b"1", "b/1": b"3"})
    assert list(store.iter_blobs("a/")) == [("a/1", b"1"), ("a/2", b"2")]


def test_compaction_removes_overwritten_bytes(store):
    def is_on_disk():
        return any(b"visitor-7f3a9" in file.read_bytes() for file in store.path.iterdir())

    for _ in range(2):
        store.write_blobs({"sessions": b"visitor-7f3a9"})
        assert is_on_disk()
        store.compact_files()
    store.write_blobs({"sessions": b"nobody"})
    store.compact_files()
    assert not is_on_disk()


def test_store_rejects_newer_format(store):
    store.write_blobs({"format": b"%d" % (FORMAT + 1)})
    with pytest.raises(StoreError, match="upgrade"):
        PatternStore(store.path, read_only=True)


def test_second_writer_and_missing_store_raise_store_error(store, tmp_path):
    with pytest.raises(StoreError, match="no other process"):
        PatternStore(store.path)
    with pytest.raises(StoreError, match="Check the path"):
        PatternStore(tmp_path / "missing", read_only=True)


def test_full_disk_raises_os_error_and_preserves_last_commit(store):
    store.write_blobs({"offsets": b"1"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="free space"):
            store.write_blobs({"offsets": b"2", "large": bytes(2 << 20)})
        store.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    reopened = PatternStore(store.path)
    assert (reopened.get_blob("offsets"), reopened.get_blob("large")) == (b"1", None)
    reopened.close()


def test_corrupt_file_raises_instead_of_truncating(store):
    rng = np.random.default_rng(0)
    store.write_blobs({f"window/{index:03d}": rng.bytes(10_000) for index in range(100)})
    store.compact_files()
    store.close()
    with open(next(store.path.glob("*.sst")), "r+b") as file:
        file.seek(500_000)
        file.write(bytes(100))
    reader = PatternStore(store.path, read_only=True)
    with pytest.raises(OSError, match="backup"):
        list(reader.iter_blobs("window/"))
    reader.close()


def test_commit_recovers_after_disk_full(store, mine_sessions):
    miner = Miner(None, store=store)
    mine_sessions(miner, ["abca"] * 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(OSError, match="free space"):
                miner.commit()
            assert store.get_blob("offsets") is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    miner.commit()
    assert read_supports(store) == [2]


def test_reader_never_sees_stale_commit_during_flush(store):
    saved, done = [0], threading.Event()

    def write_until_stopped():
        while not done.is_set():
            store.write_blobs({"a": b"%d" % (saved[0] + 1), "z": b"%d" % (saved[0] + 1)})
            saved[0] += 1
            store.compact_files()

    store.write_blobs({"a": b"0", "z": b"0"})
    writer = threading.Thread(target=write_until_stopped)
    writer.start()
    try:
        for _ in range(40):
            min_expected = saved[0]
            reader = PatternStore(store.path, read_only=True)
            assert min_expected <= int(reader.get_blob("a")) == int(reader.get_blob("z"))
            reader.close()
    finally:
        done.set()
        writer.join()


def test_window_can_change_on_existing_store(store, mine_sessions):
    miner = Miner(100, store=store)
    mine_sessions(miner, ["abca"] * 10, list(range(0, 100, 10)))
    miner.commit()
    assert [pattern.support for pattern in Miner(30, store=store).iter_patterns("category")] == [3]
    longer = Miner(200, store=store)
    mine_sessions(longer, ["abca"], [150])
    assert [pattern.support for pattern in longer.iter_patterns("category")] == [11]


def test_open_does_not_recount_sessions(store, mine_sessions, monkeypatch):
    miner = Miner(100, store=store)
    mine_sessions(miner, ["abca"] * 3)
    miner.commit()
    monkeypatch.setattr(miner_module, "find_graphlets", None)
    store.write_blobs(dict.fromkeys(name for name, _ in store.iter_blobs("miner/window/sessions/")))
    assert read_supports(store) == [3]


def test_detached_miner_works_after_store_closes(store, mine_sessions):
    miner = Miner(100, store=store)
    mine_sessions(miner, ["abca"] * 3, [0, 50, 50])
    miner.commit()
    miner.detach_store()
    store.close()
    mine_sessions(miner, ["x"], [100])
    assert [pattern.support for pattern in miner.iter_patterns("category")] == [2]


def test_replica_receives_only_changed_blobs(store, mine_sessions, tmp_path):
    miner, copy, replicated = Miner(3, store=store), PatternStore(tmp_path / "copy"), []
    for step in range(8):
        mine_sessions(miner, ["abca"] * 100, [step] * 100)
        miner.commit()
        replicated.append(dict(store.iter_unreplicated()))
        copy.write_blobs(replicated[-1])
        store.mark_replicated()
    assert dict(copy.iter_blobs("miner/")) == dict(store.iter_blobs("miner/"))
    assert read_supports(copy) == [300] and len(replicated[-1]) == len(replicated[4]) < 8
    copy.close()


@pytest.mark.parametrize("seed", [0, 1])
def test_paged_counts_stay_exact_across_expiry_and_restarts(store, mine_sessions, seed):
    rng, settings = np.random.default_rng(seed), PatternSettings(memory_mb=1)
    weights, reference = 1 / np.arange(1, 201), Miner(6, 6)
    miner, paged = Miner(6, 6, store, settings), []
    for step in range(16):
        # The most frequent values shift, so value sets move between cold and hot.
        values = (rng.choice(200, (600, 14), p=weights / weights.sum()) + step // 3 * 2).astype(str).tolist()
        for each in (miner, reference):
            mine_sessions(each, values, [step] * 600)
        assert list(miner.iter_patterns("category", False)) == list(
            reference.iter_patterns("category", False)
        )
        paged.append(miner.get_sizes()["paged_graphlets"])
        if step % 3 == seed:
            miner.commit()
            miner = Miner(6, 6, store, settings)
    assert (
        max(paged) > 20_000 > miner.get_sizes()["graphlets"] and miner.get_sizes()["frequent_patterns"] > 100
    )
    miner.commit()
    reference.commit(into=(other := PatternStore(store.path.with_name("other"))))
    assert read_supports(store, 4) == read_supports(other, 4)
    other.close()


def test_format_1_store_migrates_all_sessions(store, mine_sessions):
    released = Path(__file__).parents[2] / "released" / "miner-format-1.msgpack.gz"
    old = msgspec.msgpack.decode(gzip.decompress(released.read_bytes()))
    store.write_blobs(old["blobs"])
    window, start, expected = 1000 * 40_000, 1_700_000_000_000, Miner(1000 * 40_000)
    mine_sessions(expected, old["sessions"], [start + 40_000 * index for index in range(1600)])
    for step in range(2):
        miner = Miner(window, store=store)
        assert miner.sessions == expected.sessions
        assert list(miner.iter_patterns("category", False)) == list(expected.iter_patterns("category", False))
        for each in (miner, expected):
            mine_sessions(each, ["abca"] * 2, [start + 40_000 * (1700 + step)] * 2)
        miner.commit()
    assert store.get_blob("format") == b"2" and not list(store.iter_blobs("miner/block/"))
