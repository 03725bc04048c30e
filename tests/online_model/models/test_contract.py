"""Contract tests, run for every model in `MODELS`."""

import numpy as np
import pytest

from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.registry import MODELS
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)

ITEMS = 200
METADATA = create_metadata(ITEMS)
SESSIONS = [[3], [7, 8, 9], [50, 51, 50, 52], list(range(100, 150))]
VARIANTS = [(name, {}) for name in MODELS] + [("hybrid", {"neural": name}) for name in ("fapat", "none")]
LEARNERS = ["hybrid", "fapat", "cspm", "neighbours"]


@pytest.fixture(
    scope="module", params=VARIANTS, ids=lambda variant: "-".join([variant[0], *variant[1].values()])
)
def build_model(request):
    name, settings = request.param
    return lambda: create_test_model(name, **settings)


@pytest.fixture(scope="module")
def model(build_model):
    return train_model(build_model(), generate_sequential_sessions(900, ITEMS), METADATA)


def assert_rankings_equal(one, other):
    np.testing.assert_array_equal(one.items, other.items)
    np.testing.assert_allclose(one.scores, other.scores, atol=1e-5)


def test_untrained_model_returns_only_session_items(build_model):
    assert set(
        rank_sessions(build_model(), create_metadata(1), [[5, 6]], allowed_mask=np.zeros(1, bool)).items[0]
    ) <= {5, 6, -1}


def test_rankings_are_full_distinct_and_descending(model):
    ranking = rank_sessions(model, METADATA, SESSIONS, k=30)
    assert all(len(set(row)) == 30 and row.min() >= 0 for row in ranking.items)
    assert (np.diff(ranking.scores) <= 0).all()


def test_k_above_item_count_returns_each_item_once(model):
    row = rank_sessions(model, METADATA, [[3, 4]], k=500).items[0]
    assert sorted(row[:ITEMS]) == list(range(ITEMS))
    assert (row[ITEMS:] == -1).all()


def test_short_ranking_is_prefix_of_long_ranking(model):
    short, long = (
        rank_sessions(model, METADATA, SESSIONS, k=5),
        rank_sessions(model, METADATA, SESSIONS, k=60),
    )
    np.testing.assert_array_equal(short.items, long.items[:, :5])
    np.testing.assert_allclose(short.scores, long.scores[:, :5], atol=1e-6)


def test_ranking_contains_only_allowed_items(model):
    allowed_mask = np.isin(np.arange(ITEMS), [0, 77, 199])
    for row in rank_sessions(model, METADATA, SESSIONS, allowed_mask=allowed_mask).items:
        assert sorted(row[row >= 0]) == [0, 77, 199]


def test_scores_are_batch_invariant(model):
    together = rank_sessions(model, METADATA, SESSIONS)
    for row, session in enumerate(SESSIONS):
        np.testing.assert_allclose(
            rank_sessions(model, METADATA, [session]).scores[0], together.scores[row], atol=1e-5
        )


def test_scores_ignore_later_clicks(model):
    whole = Sessions.from_lists([[7, 8, 9, 120, 7, 33]])
    queries = Queries(whole, METADATA.item_values[whole.items], np.array([2]))
    assert_rankings_equal(
        model.rank_items(queries, METADATA, 10, np.ones(ITEMS, bool)),
        rank_sessions(model, METADATA, [[7, 8, 9]]),
    )


def test_unknown_items_get_full_ranking(model):
    assert (rank_sessions(model, METADATA, [[ITEMS + 5], [3, ITEMS]]).items >= 0).all()


def test_ranking_preserves_state(model):
    before = {name: array.copy() for name, array in model.get_state_dict().items()}
    rank_sessions(model, METADATA, SESSIONS)
    assert all(np.array_equal(array, before[name]) for name, array in model.get_state_dict().items())


def test_restored_model_matches_original_and_trains(build_model, model):
    restored = build_model()
    restored.load_state_dict({name: array.copy() for name, array in model.get_state_dict().items()}, METADATA)
    assert_rankings_equal(
        rank_sessions(restored, METADATA, SESSIONS), rank_sessions(model, METADATA, SESSIONS)
    )
    larger = create_metadata(ITEMS + 50)
    train_model(restored, generate_sequential_sessions(100, ITEMS + 50), larger)
    assert (rank_sessions(restored, larger, SESSIONS).items >= 0).all()


def test_training_is_deterministic_for_seed(build_model, model):
    again = train_model(build_model(), generate_sequential_sessions(900, ITEMS), METADATA)
    np.testing.assert_array_equal(
        rank_sessions(again, METADATA, SESSIONS).scores, rank_sessions(model, METADATA, SESSIONS).scores
    )


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("offline", [False, True])
def test_trained_models_predict_next_item(name, offline):
    model = create_test_model(name, max_epochs=4)
    if offline:
        model.fit(
            generate_sequential_sessions(1500, ITEMS),
            generate_sequential_sessions(200, ITEMS, seed=1),
            METADATA,
            lambda message: None,
        )
    else:
        train_model(model, generate_sequential_sessions(1500, ITEMS), METADATA)
    ranking = rank_sessions(model, METADATA, [[item, item + 1] for item in range(150)], k=3)
    assert (ranking.find_ranks(np.arange(2, 152)) > 0).mean() > 0.9


@pytest.mark.parametrize("name", LEARNERS)
def test_new_item_is_recommended_after_fifty_sessions(name):
    model, larger = (
        train_model(create_test_model(name), generate_sequential_sessions(900, ITEMS), METADATA),
        create_metadata(ITEMS + 1),
    )
    train_model(model, Sessions.from_lists([[17, ITEMS]] * 50), larger)
    assert ITEMS in rank_sessions(model, larger, [[17]], k=20).items[0]
