"""Drift adaptation on a stream in which each item has one successor."""

import numpy as np
import pytest

from nextclick_online_model.data.sessions import Sessions
from tests.online_model.helpers import create_metadata, create_test_model, rank_sessions

ITEM_COUNT, MINUTE_MS = 300, 60_000
METADATA = create_metadata(ITEM_COUNT)
ITEMS = np.arange(ITEM_COUNT)
ORIGINAL, SHIFTED = (ITEMS + 1) % ITEM_COUNT, (ITEMS + 37) % ITEM_COUNT


class Stream:
    def __init__(self, **settings):
        self.settings = {"neural": "none"} | settings
        self.model, self.random, self.now = (
            create_test_model("hybrid", **self.settings),
            np.random.default_rng(0),
            0,
        )

    def learn(self, successors, session_count, train=False):
        """Learn sessions of two clicks, one a minute. Without `successors`, the second click is random."""
        for _ in range(session_count // 200):
            first, random_items = self.random.integers(ITEM_COUNT, size=(2, 200))
            items = np.column_stack([first, random_items if successors is None else successors[first]])
            sessions = Sessions.from_lists(items.tolist())
            sessions.times = self.now + MINUTE_MS * (1 + np.arange(400) // 2)
            self.now = int(sessions.times[-1])
            self.model.learn_sessions(sessions, METADATA, train=train)
        self.model.flush_updates(METADATA)
        return self

    def compute_accuracy(self, successors, items=ITEMS):
        """Return HR@2 among the other items. An untrained ranker scores a successor and a predecessor alike."""
        rankings = rank_sessions(self.model, METADATA, items[:, None].tolist(), k=3).items
        return np.mean(
            [successors[item] in row[row != item][:2] for item, row in zip(items, rankings, strict=True)]
        )

    def get_stale_items(self):
        log = self.model.log
        return np.unique(log.clicks[: len(log.stale), 0][log.stale])


@pytest.mark.parametrize(("adapts", "expected"), [(True, 1), (False, 0)])
def test_abrupt_change_is_followed_only_with_adaptation(adapts, expected):
    stream = Stream(adapt_to_drift=adapts).learn(ORIGINAL, 6000).learn(SHIFTED, 1200)
    assert stream.compute_accuracy(SHIFTED) == pytest.approx(expected, abs=0.05)


def test_change_of_two_thirds_keeps_clicks_of_unchanged_items():
    changed, unchanged = ITEMS[:200], ITEMS[201:]
    successors = np.concatenate([(changed + 37) % 200, ORIGINAL[200:]])
    stream = Stream().learn(ORIGINAL, 6000).learn(successors, 2400)
    assert stream.compute_accuracy(successors, changed) > 0.9
    assert not np.isin(stream.get_stale_items(), unchanged).any()


def test_undone_change_restores_earlier_clicks():
    stream = Stream().learn(ORIGINAL, 6000).learn(SHIFTED, 3000).learn(ORIGINAL, 400)
    assert not stream.model.log.stale[:12_000].any()
    assert stream.compute_accuracy(ORIGINAL) == 1


def test_crawler_burst_sets_no_valid_click_aside():
    stream = Stream().learn(ORIGINAL, 3000).learn(None, 3000)
    assert not stream.model.log.stale.any()
    assert stream.learn(ORIGINAL, 1000).compute_accuracy(ORIGINAL) == 1
    assert not stream.model.get_adaptations()


def test_adaptation_records_change_and_recovery():
    stream = Stream(neural="cspm").learn(ORIGINAL, 2000, train=True)
    changed_at = stream.now
    (adaptation,) = stream.learn(SHIFTED, 3000, train=True).model.get_adaptations()
    assert adaptation.changed_at == pytest.approx(changed_at, abs=10 * MINUTE_MS)
    assert adaptation.changed_at < adaptation.adapted_at < adaptation.recovered_at
    assert adaptation.changed_fraction > 0.95
    assert adaptation.hit_rate_lowest < adaptation.hit_rate_before / 2


@pytest.mark.parametrize("serving", [False, True])
def test_stale_clicks_survive_saving(serving):
    stream = Stream().learn(ORIGINAL, 6000).learn(SHIFTED, 1200)
    saved = stream.model
    stream.model = create_test_model("hybrid", **stream.settings)
    stream.model.load_state_dict(
        saved.get_serving_state(METADATA) if serving else saved.get_state_dict(), METADATA
    )
    assert stream.compute_accuracy(SHIFTED) > 0.95
    assert serving or stream.model.get_adaptations() == saved.get_adaptations()


def test_stale_clicks_survive_log_and_item_eviction():
    stream = Stream(remembered_clicks=14_000).learn(ORIGINAL, 6000).learn(SHIFTED, 1200)
    stream.model.evict_items(ITEMS[:10])
    assert stream.model.log.size < 12_000
    assert stream.compute_accuracy(SHIFTED, ITEMS[10:250]) > 0.95
