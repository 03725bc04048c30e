import json
import math
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_miner.clock import DAY, HOUR
from nextclick_miner.graphlets.enumeration import MAX_SESSION_EDGES
from nextclick_miner.miner import Miner
from nextclick_miner.settings import PatternSettings
from nextclick_miner.storage.store import PatternStore


def is_pattern(edges):
    nodes = {node for edge in edges for node in edge}
    reached = set(edges[0])
    for _ in nodes:
        reached |= {node for edge in edges if reached & set(edge) for node in edge}
    return 2 <= len(nodes) <= 4 and len(edges) >= len(nodes) and reached == nodes


def mine_brute_force(sessions, min_support):
    """Mine by the definition: enumerate every subset of every session's edges."""
    supports = Counter()
    for session in sessions:
        edges = sorted({tuple(sorted(pair)) for pair in pairwise(session) if None not in pair})
        for size in range(3, 7):
            supports.update(frozenset(subset) for subset in combinations(edges, size) if is_pattern(subset))
    frequent = {edges: support for edges, support in supports.items() if support >= min_support}
    return {edges: (n, not any(edges < other for other in frequent)) for edges, n in frequent.items()}


def get_patterns(miner, attribute="category"):
    patterns = miner.iter_patterns(attribute, compact_only=False)
    return {frozenset(pattern.edges): (pattern.support, pattern.compact) for pattern in patterns}


@pytest.mark.parametrize(("name", "attribute"), [("diginetica", "category"), ("tmall", "brand")])
def test_train_split_patterns_match_gspan(data_directory, mine_sessions, name, attribute):
    clicks = pl.read_parquet(data_directory / name / "clicks.parquet").filter(split="train")
    clicks = clicks.join(
        pl.read_parquet(data_directory / name / "items.parquet"), "item_id", maintain_order="left"
    )
    sessions = clicks.group_by("session_id", maintain_order=True).agg(attribute)[attribute].to_list()
    miner = Miner(None)
    for start in range(0, len(sessions), 1000):
        mine_sessions(miner, sessions[start : start + 1000])
    lines = map(json.loads, (data_directory / name / f"patterns-{attribute}.jsonl").read_text().splitlines())
    assert get_patterns(miner) == {
        frozenset(map(tuple, line["edges"])): (line["support"], line["compact"]) for line in lines
    }


timed_sessions = st.tuples(st.integers(-8, 4), st.lists(st.sampled_from([*"aabbcde", None]), max_size=11))


@given(st.lists(st.lists(timed_sessions, max_size=8), max_size=6), st.integers(1, 3), st.integers(1, 20))
def test_random_adds_and_expiries_match_brute_force(mine_sessions, batches, min_support, window):
    miner, seen = Miner(window, min_support), []
    for step, batch in enumerate(batches):
        timed = [(3 * step + lag, session) for lag, session in batch]
        mine_sessions(miner, [session for _, session in timed], [end for end, _ in timed])
        seen += timed
        live = [session for end, session in seen if end > max(end for end, _ in seen) - window]
        if len(seen) > 1:
            assert get_patterns(miner) == mine_brute_force(live, min_support)
            assert miner.get_sizes()["window_sessions"] == len(live)


def test_sliding_window_matches_brute_force_across_restarts(mine_sessions, tmp_path):
    rng, seen = np.random.default_rng(0), []
    for step in range(8):
        store = PatternStore(tmp_path)
        miner = Miner(30, store=store)
        sessions = [rng.choice(list("abcdef"), rng.integers(1, 11)).tolist() for _ in range(25)]
        ends = (10 * step + rng.integers(-25, 10, 25)).tolist()
        mine_sessions(miner, sessions, ends)
        miner.commit()
        seen += zip(ends, sessions, strict=True)
        newest = max(end for end, _ in seen)
        assert get_patterns(miner) == mine_brute_force(
            [session for end, session in seen if end > newest - 30], 2
        )
        store.close()


def test_session_expires_exactly_one_window_after_end(mine_sessions):
    miner = Miner(100)
    mine_sessions(miner, ["abca", "abca"], [0, 50])
    mine_sessions(miner, ["x"], [99])
    assert [pattern.support for pattern in miner.iter_patterns("category")] == [2]
    mine_sessions(miner, ["x"], [100])
    assert not get_patterns(miner)


def test_missing_value_creates_no_node_or_edge(mine_sessions):
    miner = Miner(None)
    mine_sessions(miner, [["a", "b", None, "c", "a"], [None, None, "a", "a"]] * 2)
    assert not get_patterns(miner)


UNLIMITED_SETTINGS = PatternSettings(max_session_graphlets=10**6, max_patterns=10**6)


def test_100_click_hub_is_exact_with_raised_limits(mine_sessions):
    leaves = [f"leaf{index}" for index in range(49)]
    hub = ["hub", "hub", *(value for leaf in leaves for value in (leaf, "hub"))]
    miner = Miner(None, settings=UNLIMITED_SETTINGS)
    mine_sessions(miner, [hub, hub])
    assert len(hub) == 100
    assert len(miner.get_compact_patterns("category").nodes) == math.comb(49, 3)
    assert miner.get_sizes()["frequent_patterns"] == math.comb(49, 3) + math.comb(49, 2)


def test_10000_click_session_has_bounded_graphlet_count(mine_sessions):
    miner = Miner(None, settings=UNLIMITED_SETTINGS)
    mine_sessions(miner, [[value for leaf in range(3333) for value in (f"leaf{leaf}", "hub", "hub")]])
    assert (
        0
        < miner.get_sizes()["graphlets"]
        <= math.comb(MAX_SESSION_EDGES, 3) + math.comb(MAX_SESSION_EDGES, 2)
    )


def test_long_session_with_few_edges_is_exact(mine_sessions):
    session = list("abca") + ["a"] * 5000
    miner = Miner(None, min_support=1)
    mine_sessions(miner, [session])
    assert get_patterns(miner) == mine_brute_force([session], 1)


def test_memory_and_disk_are_bounded_under_value_churn(mine_sessions, tmp_path):
    store = PatternStore(tmp_path)
    miner, sizes = Miner(10, store=store), []
    for step in range(100):
        mine_sessions(
            miner, [[f"{step}/{n // 2}/{value}" for value in "aabca"] for n in range(40)], [step] * 40
        )
        miner.commit()
        sizes.append({**miner.get_sizes(), "blobs": len(list(store.iter_blobs("miner/window/")))})
    for name in sizes[0].keys() - {"paged_graphlets", "oversized_sessions"}:
        assert 0 < max(size[name] for size in sizes[70:]) <= max(size[name] for size in sizes[:30])
    store.close()


def test_compact_table_is_independent_of_arrival_order(mine_sessions):
    rng = np.random.default_rng(1)
    sessions = [rng.choice(list("abcdefgh"), 7).tolist() for _ in range(200)]
    batched, incremental = Miner(None), Miner(None)
    mine_sessions(batched, sessions)
    for session in reversed(sessions):
        mine_sessions(incremental, [session])
    first, second = batched.get_compact_patterns("category"), incremental.get_compact_patterns("category")
    assert first.labels == second.labels and len(first.nodes) > 50
    assert all(np.array_equal(left, right) for left, right in zip(first[1:], second[1:], strict=True))
    assert (np.diff(first.supports) <= 0).all()
    assert np.triu(first.adjacency[0]).sum() == len(first.get_edges(0))


def test_unknown_attribute_has_no_patterns():
    assert Miner(None).get_compact_patterns("brand").adjacency.shape == (0, 4, 4)


@pytest.mark.parametrize("offsets", [[0, 9], [0], [1, 2], [0, 3, 2]])
def test_add_sessions_rejects_invalid_offsets(offsets):
    miner = Miner(None)
    with pytest.raises(ValueError, match=r"offsets|per click"):
        miner.add_sessions([0], np.array(offsets), {"category": ["a", "b"]})
    assert miner.get_sizes()["window_sessions"] == 0


@pytest.mark.parametrize("window", [None, 100])
def test_single_session_batches_merge_into_few_blocks(tmp_path, window):
    rng, store = np.random.default_rng(2), PatternStore(tmp_path)
    miner = Miner(window, store=store)
    sessions = [rng.choice([*"abcd", None], 6).tolist() for _ in range(300)]
    for end, session in enumerate(sessions):
        values = {"category": session} | ({"brand": session} if end >= 230 else {})
        miner.add_sessions([end], np.array([0, 6]), values)
        if end % 13 == 0:
            miner.commit()
    assert len(list(store.iter_blobs("miner/window/sessions/"))) < 64
    for each in (miner, Miner(window, store=store)):
        assert get_patterns(each) == mine_brute_force(sessions[-(window or 300) :], 2)
        assert get_patterns(each, "brand") == mine_brute_force(sessions[230:], 2)
        assert each.get_sizes()["window_sessions"] == (window or 300)
    store.close()


def test_oversized_sessions_are_skipped_and_counted(mine_sessions):
    crawler = ["hub", *(value for leaf in range(60) for value in ("hub", f"leaf{leaf}"))]
    miner = Miner(10)
    mine_sessions(miner, [crawler, "abca"] * 50)
    assert (get_patterns(miner), miner.get_sizes()["oversized_sessions"]) == (
        mine_brute_force(["abca"] * 50, 2),
        50,
    )
    mine_sessions(miner, ["x", "x"], [10, 10])
    assert miner.get_sizes()["graphlets"] == miner.get_sizes()["pattern_values"] == 0


def test_support_threshold_adapts_to_max_patterns(mine_sessions):
    rng, miner = np.random.default_rng(3), Miner(10, settings=PatternSettings(max_patterns=100))
    busy = [rng.choice(list("abcdef"), 7).tolist() for _ in range(100)]
    mine_sessions(miner, busy)
    assert 20 < len(get_patterns(miner)) <= 100
    assert get_patterns(miner) == mine_brute_force(busy, miner.get_effective_support("category"))
    for end in range(10, 200, 10):
        mine_sessions(miner, ["abca"] * 2, [end] * 2)
    assert get_patterns(miner) == mine_brute_force(["abca"] * 2, 2)


def test_multi_valued_items_mine_all_values(mine_sessions):
    miner = Miner(None)
    shoes, socks, hats = ("sale", "shoes"), ("sale", "socks"), ("hats",)
    mine_sessions(miner, [[shoes, socks, hats, shoes, None, "hats"]] * 2)
    walks = ["sale", "sale", "hats", "sale", None, "shoes", "socks", "hats", "shoes"]
    assert get_patterns(miner) == mine_brute_force([walks] * 2, 2)


def add_session(miner, end, visitor, session="abca"):
    miner.add_sessions([end], np.array([0, len(session)]), {"category": list(session)}, [visitor])


def test_single_visitor_cannot_advance_window():
    miner = Miner(DAY)
    for index in range(10):
        add_session(miner, index * HOUR, f"v{index}")
    for index in range(1000):
        add_session(miner, 10 * HOUR + index * HOUR, "wrong clock", "x")
    add_session(miner, 10 * HOUR, "v10")
    assert [pattern.support for pattern in miner.iter_patterns("category")] == [11]


def test_idle_gap_advances_window_by_one_day():
    miner = Miner(7 * DAY)
    for day in range(7):
        add_session(miner, day * DAY + HOUR, "a")
        add_session(miner, day * DAY + HOUR, "b")
    supports = []
    for day in range(41, 47):
        add_session(miner, day * DAY + HOUR, "a", "x")
        add_session(miner, day * DAY + HOUR, "b", "x")
        supports += [pattern.support for pattern in miner.iter_patterns("category")]
    assert supports == [12, 10, 8, 6, 4, 2]


def test_dropped_attribute_restarts_from_zero(mine_sessions):
    miner = Miner(10)
    mine_sessions(miner, ["abca"] * 3)
    miner.drop_attribute("category")
    for _ in range(70):
        mine_sessions(miner, ["xxyy"], [5])
    mine_sessions(miner, ["xxyy"], [10])
    assert get_patterns(miner) == mine_brute_force(["xxyy"] * 71, 2)
