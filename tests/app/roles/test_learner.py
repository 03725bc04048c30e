import numpy as np
import pytest

from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.settings import load_settings
from nextclick.versions.version import CorruptVersionError, ModelVersion
from nextclick_streams.events import CatalogEntry, Context, Session

START, DAY = 1_700_000_000_000, 86_400_000


def make_session(items, end=START):
    return Session(f"s{end}", None, list(items), end, end)


@pytest.fixture
def trained_runtime():
    runtime = EmbeddedRuntime(load_settings(model="neighbours", window="1d"))
    runtime.worker.catalog.upsert_entries([CatalogEntry(item, {"category": f"c{item}"}) for item in "abc"])
    runtime.learner.learn_sessions([make_session("abca"), make_session("bcab"), make_session(["007", "7"])])
    return runtime


def rank_item_ids(version, runtime, sessions):
    return version.rank_items(
        [Context(items=tuple(items)) for items in sessions], 3, runtime.worker.catalog
    ).ids.tolist()


def test_version_round_trips_through_bytes(trained_runtime):
    copy = ModelVersion.from_bytes(trained_runtime.learner.version.to_bytes(), load_settings(model="popular"))
    assert copy.label == "neighbours@1"
    assert rank_item_ids(copy, trained_runtime, [["007"], [], ["x"]]) == rank_item_ids(
        trained_runtime.learner.version, trained_runtime, [["007"], [], ["x"]]
    )
    assert copy.get_matched_patterns(["a"], trained_runtime.worker.catalog) == [
        {"attribute": "category", "edges": [["ca", "cb"], ["ca", "cc"], ["cb", "cc"]], "support": 2}
    ]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"\3\0\0\0", b"\7\0\0\0")]
)
def test_corrupt_version_is_rejected(trained_runtime, damage):
    with pytest.raises(CorruptVersionError):
        ModelVersion.from_bytes(damage(trained_runtime.learner.version.to_bytes()), trained_runtime.settings)


def test_batched_ranking_matches_single_prefix_ranking(trained_runtime):
    random = np.random.default_rng(0)
    walks = [random.choice([*"abcx", "7"], size).tolist() for size in (3, 3, 70)]
    prefixes = [walk[:end] for end in range(71) for walk in walks]
    expected = [
        rank_item_ids(trained_runtime.learner.version, trained_runtime, [prefix])[0] for prefix in prefixes
    ]
    assert rank_item_ids(trained_runtime.learner.version, trained_runtime, prefixes) == expected


def test_item_count_is_bounded_and_catalog_items_are_retained(trained_runtime):
    sizes = []
    for quarter in range(1, 41):
        items = [[f"{quarter}-{number}-{click}" for click in range(3)] for number in range(10)]
        trained_runtime.learner.learn_sessions(
            [make_session(each, START + quarter * DAY // 4) for each in items]
        )
        sizes.append(
            (
                len(trained_runtime.learner.version.item_ids),
                trained_runtime.learner.get_sizes()["remembered_clicks"],
            )
        )
    assert np.all(np.max(sizes[20:], axis=0) <= np.max(sizes[:20], axis=0))
    assert "a" in trained_runtime.learner.version.item_indices
    assert set(rank_item_ids(trained_runtime.learner.version, trained_runtime, [["40-3-0"]])[0]) == {
        "40-3-0",
        "40-3-1",
        "40-3-2",
    }


def test_traffic_gap_evicts_no_items(trained_runtime):
    for day in (900, 901):
        trained_runtime.learner.learn_sessions([make_session("ab", START + day * DAY)])
    assert "7" in rank_item_ids(trained_runtime.learner.version, trained_runtime, [["007"]])[0]


def test_category_update_reaches_item_metadata(trained_runtime):
    trained_runtime.worker.catalog.upsert_entries([CatalogEntry("a", {"category": "cb"})])
    trained_runtime.learner.learn_sessions([make_session("bc")])
    values, indices = (
        trained_runtime.learner.version.item_metadata.item_values,
        trained_runtime.learner.version.item_indices,
    )
    assert values[indices["a"], 0] == values[indices["b"], 0] >= 0
