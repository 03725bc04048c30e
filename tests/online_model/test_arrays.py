import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nextclick_online_model.arrays import kernel, select_top_k
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.session_log import COUNT, FIRST, NEWEST, OLDEST, SessionLog
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.inference.approximate_search import ApproximateIndex
from nextclick_online_model.neural.inference.exact_search import search_exact
from nextclick_online_model.settings import CONTEXT

sessions = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=130), min_size=1, max_size=8)


@given(
    st.lists(st.sampled_from([0.0, 1.0, -100.0]) | st.floats(-50, 50).map(lambda x: round(x, 5))),
    st.integers(1, 9),
)
def test_select_top_k_matches_sort(values, k):
    scores, chosen = np.array(values, np.float32), np.empty(k, np.int32)
    chosen = chosen[: select_top_k(scores, k, chosen)]
    assert len(set(chosen)) == len(chosen)
    assert sorted(scores[chosen]) == sorted(scores)[-k:]


@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, -1.0]) | st.floats(width=32), min_size=1))
def test_ranking_order_matches_stable_sort_with_nan_last(values):
    ranking, none = RankedItems.from_shared_items(1, np.arange(len(values)), values, 0), np.empty(0, np.int32)
    best = ranking.select_top_k(len(values), none, np.ones(len(values), np.bool_))
    assert best.items[0].tolist() == np.argsort(-ranking.scores[0], kind="stable").tolist()


def test_exact_search_matches_sort():
    rng = np.random.default_rng(0)
    queries, vectors = (rng.normal(size=(rows, 8)).astype(np.float32) for rows in (300, 3000))
    allowed_mask = rng.random(3000) < 0.5
    expected = np.argsort(-np.where(allowed_mask, queries @ vectors.T, -np.inf))[:, :7]
    np.testing.assert_array_equal(
        np.sort(search_exact(queries, vectors, allowed_mask, 7)[0]), np.sort(expected)
    )


@given(sessions, st.integers(1, 200))
def test_window_batches_cover_each_target_once(lists, size):
    targets = []
    for batch in Sessions.from_lists(lists).split_windows().iter_batches(size):
        queries, batch_targets = Queries.from_windows(batch, np.zeros((10, 0), np.int32))
        assert queries.sessions.lengths.max() <= CONTEXT
        targets += batch_targets.tolist()
    assert targets == [item for session in lists for item in session[1:]]


@given(st.lists(sessions, max_size=5))
def test_session_log_is_bounded_and_indexes_latest_clicks(batches):
    log, all_items = SessionLog(400), []
    for batch in batches:
        log.add_sessions(Sessions.from_lists(batch), 10)
        all_items += [item for session in batch for item in session]
        items = log.get_sessions().items
        assert 0 < log.size <= 400
        assert items.tolist() == all_items[-log.size :]
        for item, block in enumerate(log.blocks[:10]):
            clicks = np.flatnonzero(items == item).tolist()
            assert log.occurrences[block[FIRST] :][: block[COUNT]].tolist() == clicks
            assert not clicks or (block[OLDEST], block[NEWEST]) == (clicks[0], clicks[-1])


def test_session_log_drops_evicted_items():
    log = SessionLog(100)
    log.add_sessions(Sessions.from_lists([[1, 2, 3], [2], [4, 2]]), 5)
    log.evict_items(np.array([2]))
    assert (log.get_sessions().items.tolist(), log.get_sessions().offsets.tolist()) == ([1, 3, 4], [0, 2, 3])


def test_nan_score_ranks_last():
    ranking = RankedItems.create_empty(1, 3)
    ranking.items[:], ranking.scores[:] = [0, 1, 2], [np.nan, 1, 2]
    best = ranking.apply_softmax().select_top_k(3, np.empty(0, np.int32), np.ones(3, bool))
    assert best.items.tolist() == [[2, 1, 0]]
    assert np.isfinite(best.scores).all()


def test_approximate_index_has_high_recall_and_applies_filter():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(50, 16))[rng.integers(50, size=6000)] + rng.normal(0, 0.3, (6000, 16))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    index, queries = ApproximateIndex(vectors[:5000]), vectors[::60].copy()
    for allowed_mask in (np.ones(6000, bool), np.arange(6000) % 700 == 0):
        found, best = (
            index.search_items(queries, vectors, allowed_mask, 5)[0],
            search_exact(queries, vectors, allowed_mask, 5)[0],
        )
        assert allowed_mask[found[found >= 0]].all()
        assert (best[:, :, None] == found[:, None, :]).any(2).mean() > 0.97


def test_kernel_compiles_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert kernel(lambda number: number + 1)(1) == 2
