import numpy as np

from nextclick_online_model.data.ranking import FOLLOWS, PLUGIN_MODEL, SHARES_VALUE, VIEWED, RankedItems
from nextclick_online_model.data.sessions import PURCHASE, Queries, Sessions
from nextclick_online_model.hybrid.model import HybridModel
from nextclick_online_model.models.baselines import RepeatModel
from nextclick_online_model.settings import ModelSettings
from tests.online_model.helpers import (
    create_metadata,
    create_test_model,
    generate_sequential_sessions,
    rank_sessions,
    train_model,
)

METADATA = create_metadata(100)


def test_load_shedding_updates_counts_but_not_weights():
    model = train_model(create_test_model("hybrid"), generate_sequential_sessions(600, 100), METADATA)
    before, steps, clicks = model.network.get_state_dict(), model.ranker.steps, model.log.size
    model.learn_sessions(generate_sequential_sessions(200, 100), METADATA, train=False)
    model.flush_updates(METADATA)
    assert model.log.size > clicks
    assert model.ranker.steps == steps
    assert all(np.array_equal(array, before[name]) for name, array in model.network.get_state_dict().items())


def test_reasons_match_candidate_sources():
    model = train_model(create_test_model("hybrid"), generate_sequential_sessions(600, 100), METADATA)
    ranking = rank_sessions(model, METADATA, [[20, 21]], k=100)
    by_reason = {
        reason: set(ranking.items[ranking.reasons == reason]) for reason in (VIEWED, FOLLOWS, SHARES_VALUE)
    }
    assert by_reason[VIEWED] == {20, 21}
    assert by_reason[FOLLOWS] == {22}
    assert {item % 10 for item in by_reason[SHARES_VALUE]} == {0, 1}


def test_ranker_trains_on_session_before_sources():
    """No transition occurs twice, so a ranker would favour logged transitions only if the labels had leaked."""
    items = 90
    steps = [(one, other) for one in range(items) for other in range(items) if one != other]
    sessions = Sessions.from_lists(np.random.default_rng(0).permutation(steps)[:4000])
    model = train_model(
        create_test_model("hybrid", neural="none"), sessions, create_metadata(items), targets=100
    )
    ranking = rank_sessions(model, create_metadata(items), [[item] for item in range(items)], k=10)
    assert (ranking.reasons == FOLLOWS).mean() < 0.1


class Oracle(RepeatModel):
    def score_candidates(self, queries, metadata, k, allowed_mask):
        ranking = RankedItems.create_empty(len(queries), 1)
        ranking.items[:, 0], ranking.scores[:] = (queries.sessions.items[queries.positions] + 7) % 5000, 1
        return ranking


def test_ranker_learns_to_weight_plugin_source():
    settings, metadata = ModelSettings(neural="none"), create_metadata(5000)
    sessions = Sessions.from_lists([[item, item + 7] for item in np.random.default_rng(0).permutation(4000)])
    model = train_model(HybridModel(settings, 0, [Oracle(settings, 0)]), sessions, metadata)
    ranking = rank_sessions(model, metadata, [[4500], [4600]], k=1)
    assert ranking.items.tolist() == [[4507], [4607]]
    assert (ranking.reasons == PLUGIN_MODEL).all()


def test_session_items_are_ranked_despite_low_priors():
    rng, metadata = np.random.default_rng(0), create_metadata(400)
    popular = [[0, item] for item in rng.integers(1, 200, 4000)]
    model = create_test_model("hybrid", neural="none")
    model.learn_sessions(Sessions.from_lists(popular), metadata, train=False)
    ranking = rank_sessions(model, metadata, [[*range(300, 330), 0]], k=100)
    assert set(ranking.items[ranking.reasons == VIEWED]) == {0, *range(300, 330)}


def test_purchase_goal_finds_item_that_is_rarely_viewed_next():
    """Viewers of item 0 or 1 go on to random items, and finally buy item 500 or 501."""
    rng, metadata = np.random.default_rng(0), create_metadata(502)
    sessions = Sessions.from_lists(
        [[first, *rng.integers(2, 500, 12), 500 + first] for first in rng.integers(2, size=300)]
    )
    sessions.types[sessions.offsets[1:] - 1] = PURCHASE
    model = train_model(create_test_model("hybrid", neural="none"), sessions, metadata)
    prefixes = Sessions.from_lists([[0], [1]])
    queries = Queries(prefixes, metadata.item_values[prefixes.items], np.arange(2), PURCHASE)
    assert model.rank_items(queries, metadata, 1, np.ones(502, bool)).items.tolist() == [[500], [501]]
