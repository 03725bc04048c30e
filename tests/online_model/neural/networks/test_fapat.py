from dataclasses import replace

import numpy as np
import pytest

from nextclick_miner.graphlets.index import PatternIndex
from nextclick_online_model.data.item_metadata import ItemMetadata, PatternTable
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.networks.graphs import BOTH, IN, LOOP, build_session_edges
from nextclick_online_model.neural.networks.retrieval import retrieve_patterns
from nextclick_online_model.neural.training.plan import StepPlan
from tests.online_model.helpers import (
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)
from tests.online_model.neural.helpers import create_trainer

VALUES = 60


def create_triangle_metadata(triangles, support=9):
    """Return metadata in which item n has value n, so that value triangles are also item triangles."""
    nodes = np.hstack([triangles, np.full((len(triangles), 1), -1)]).astype(np.int32)
    adjacency = np.zeros((len(nodes), 4, 4), bool)
    adjacency[:, :3, :3] = ~np.eye(3, dtype=bool)
    supports = np.full(len(nodes), support, np.int32)
    index = PatternIndex(nodes, supports)

    def find_nearest(values, offsets):
        return index.find_nearest(values[:, 0], offsets)[:, None]

    values = np.arange(VALUES, dtype=np.int32)[:, None]
    return ItemMetadata(values, VALUES, PatternTable(nodes, adjacency, supports, 2, find_nearest))


def sample_triangles(rng):
    return rng.permutation(VALUES).reshape(-1, 3)


def build_queries(values):
    sessions = Sessions.from_lists([values])
    return Queries(sessions, sessions.items[:, None], np.arange(len(values)))


def test_scores_depend_on_patterns():
    rng = np.random.default_rng(0)
    one, other = (
        create_triangle_metadata(sample_triangles(rng)),
        create_triangle_metadata(sample_triangles(rng)),
    )
    model = train_model(create_test_model("fapat"), generate_sequential_sessions(400, VALUES), one)
    assert (
        np.abs(
            rank_sessions(model, one, [[1, 2]]).scores - rank_sessions(model, other, [[1, 2]]).scores
        ).max()
        > 1e-3
    )


@pytest.mark.parametrize(("mined", "lowest", "highest"), [(False, 0.8, 1.0), (True, 0.0, 0.2)])
def test_fapat_learns_from_patterns_unless_session_was_mined(mined, lowest, highest):
    """Triangles are resampled for every batch, so the weights cannot memorise them.

    Each session completes a triangle with minimum support, which is usable in training only if `mined` is
    false.
    """
    rng = np.random.default_rng(0)
    model = create_test_model("fapat", replay=0, dropout=0, learning_rate=0.01)
    for _ in range(170):
        triangles = sample_triangles(rng)
        closed = np.hstack([triangles, triangles[:, :1]])
        sessions = Sessions.from_lists(np.vstack([closed, closed[:, ::-1]]))
        model.learn_sessions(
            replace(sessions, mined=np.full(len(sessions), mined)),
            create_triangle_metadata(triangles, support=2),
        )
    found = []
    for triangles in (sample_triangles(rng) for _ in range(5)):
        model.flush_updates(metadata := create_triangle_metadata(triangles, support=2))
        found.append(rank_sessions(model, metadata, triangles[:, :2], k=3).find_ranks(triangles[:, 2]) > 0)
    assert lowest <= np.mean(found) <= highest


def test_session_edges_cover_only_prefix():
    counts, edges = build_session_edges(build_queries([1, 2, 1, 3, -1, 3, 3]))
    by_click = [part.tolist() for part in np.split(edges, counts.cumsum()[:-1])]
    assert by_click[0] == [[1, 1, 0]]
    assert by_click[2] == [[1, 1, 0], [1, 2, BOTH]]
    assert by_click[6] == [[3, 3, LOOP], [3, 1, IN]]


@pytest.mark.parametrize(("support", "last", "kept"), [(2, 0, False), (2, 9, True), (3, 0, True)])
def test_retrieval_excludes_leaking_pattern(support, last, kept):
    metadata = create_triangle_metadata(np.array([[0, 1, 2]]), support)
    retrieved = retrieve_patterns(metadata, build_queries([0, 1]), Sessions.from_lists([[0, 1, 2, last]]))
    assert (retrieved[0, 0, 0] == 0) == kept


def test_replayed_session_is_mined_only_before_snapshot():
    replay_buffer = create_trainer("fapat").replay_buffer
    plan = StepPlan.from_windows(
        replay_buffer.add_sessions(Sessions.from_lists([[0, 1, 2, 0], [3, 4, 5, 3]])), 2
    )
    metadata = replace(create_triangle_metadata(np.array([[0, 1, 2]])), unmined_clicks=4)
    mined = [step.build_queries(replay_buffer, metadata)[1].items.tolist() for step in plan.split_steps(1)]
    assert mined == [[0, 1, 2, 0], [0, 1, 2, 0], []]


@pytest.mark.parametrize("switch", ["graph_attention", "patterns", "readout", "repeat_term"])
def test_ablation_flag_changes_scores(switch):
    metadata = create_triangle_metadata(sample_triangles(np.random.default_rng(0)))
    model = train_model(create_test_model("fapat"), generate_sequential_sessions(300, VALUES), metadata)
    before = rank_sessions(model, metadata, [[1, 2, 3]]).scores
    model.source.scorer.network.settings = replace(model.settings, **{switch: False})
    assert not np.allclose(before, rank_sessions(model, metadata, [[1, 2, 3]]).scores)
