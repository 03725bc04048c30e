"""Tests for campaigns and a merchandiser's rule changes."""

from datetime import date

import msgspec
import pytest

from nextclick import Recommender, Rules, UserError
from nextclick.serving.rule_changes import RuleChange, RuleLog
from nextclick.settings.campaigns import Campaign
from tests.app.sample_data import get_item_ids, make_clicks, train_recommender

# 2023-12-01T00:00:00Z
DECEMBER, DAY = 1_701_388_800_000, 86_400_000


def apply_change(recommender, **fields):
    engine = recommender._runtime.worker.engine
    change = engine.prepare_rule_change(RuleChange(**fields))
    engine.rule_log.apply_changes([change])
    return change


def test_campaign_applies_to_clicks_by_event_time_within_one_batch():
    campaign = {"start": date(2023, 12, 1), "end": "2023-12-24", "rules": {"pin": {"i25": 1}}}
    recommender = train_recommender(campaigns={"advent": campaign})
    times = [DECEMBER - 1, DECEMBER, DECEMBER + 24 * DAY - 1, DECEMBER + 24 * DAY]
    responses = recommender.observe([make_clicks(f"v{time}", ["i0"], time)[0] for time in times])
    assert [response.items[0].item_id == "i25" for response in responses] == [False, True, True, False]


def test_campaign_applies_to_requests_by_wall_clock_and_placement():
    campaigns = {
        "over": {"end": "2023-12-24", "rules": {"pin": {"i24": 1}}},
        "running": {"start": "2023-12-01", "placements": ["home"], "rules": {"pin": {"i25": 2}}},
        "scheduled": {"start": "2999-01-01T08:00:00+01:00", "rules": {"pin": {"i26": 3}}},
    }
    recommender = train_recommender(campaigns=campaigns, placements={"home": {}})

    def get_pinned_ids(**options):
        return [item.item_id for item in recommender.recommend(**options) if item.reason == "pinned"]

    assert (get_pinned_ids(), get_pinned_ids(placement="home")) == ([], ["i25"])
    with recommender._runtime.worker.engine.preview_rule_change(None, DECEMBER):
        assert get_pinned_ids(placement="home") == ["i24", "i25"]


@pytest.mark.parametrize(
    ("campaign", "message"),
    [
        ({"start": "2024-02-01", "end": "2024-01-31"}, "not after start"),
        ({"start": "tomorrow"}, "a date like 2024-12-01"),
        ({"placements": ["hom"]}, "did you mean 'home'"),
    ],
)
def test_invalid_campaign_is_rejected(campaign, message):
    with pytest.raises(UserError, match=message):
        Recommender(model="popular", campaigns={"sale": campaign}, placements={"home": {}})


def test_changes_apply_from_the_next_response_and_can_be_undone():
    recommender = train_recommender(placements={"home": {}})
    engine, before = recommender._runtime.worker.engine, get_item_ids(recommender.recommend(k=10))
    changes = [
        apply_change(recommender, action="block", item_id=before[0]),
        apply_change(recommender, action="boost", item_id=before[9], factor=1000),
        apply_change(recommender, action="pin", item_id="i25", position=1, placements=("home",)),
        apply_change(
            recommender, action="campaign", name="x", campaign=Campaign(rules=Rules(blocked=(before[1],)))
        ),
    ]
    assert get_item_ids(recommender.recommend(k=3)) == [before[9], *before[2:4]]
    assert get_item_ids(recommender.recommend(k=2, placement="home")) == ["i25", before[9]]
    assert engine.is_excluded(before[0], [])
    for change in changes:
        apply_change(recommender, action="undo", target_id=change.id)
    assert not engine.is_excluded(before[0], [])
    assert get_item_ids(recommender.recommend(k=10, placement="home")) == before
    assert (len(engine.rule_log.changes), engine.rule_log.active_changes) == (8, [])
    with pytest.raises(UserError, match="no active change"):
        apply_change(recommender, action="undo", target_id=changes[0].id)


def test_preview_changes_nothing():
    recommender = train_recommender()
    engine, before = recommender._runtime.worker.engine, recommender.recommend()
    with engine.preview_rule_change(RuleChange(action="block", item_id=before[0].item_id)):
        assert recommender.recommend()[0] == before[1]
    assert recommender.recommend() == before and engine.rule_log.changes == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"action": "pin", "item_id": "i1"}, "requires position"),
        ({"action": "block", "item_id": "i1", "factor": 2}, "takes no factor"),
        ({"action": "block", "item_id": "i1", "placements": ["cart"]}, "'cart' has no"),
        (
            {"action": "campaign", "name": "x", "campaign": {"rules": {"only": {"brnad": "a"}}}},
            "did you mean",
        ),
    ],
)
def test_invalid_change_is_rejected(body, message):
    engine = train_recommender("popular")._runtime.worker.engine
    with pytest.raises((UserError, msgspec.ValidationError), match=message):
        engine.prepare_rule_change(msgspec.convert(body, RuleChange))


def test_log_is_independent_of_delivery_order_and_restart_and_bounded(monkeypatch):
    monkeypatch.setattr("nextclick.serving.rule_changes.MAX_LOGGED_CHANGES", 6)
    log, history = RuleLog(), []
    for n in range(10):
        history.append(log.prepare_change(RuleChange(action="block", item_id=f"i{n}"), 0))
        log.apply_changes(history[-1:])
        if n:
            history.append(log.prepare_change(RuleChange(action="undo", target_id=history[-1].id), 0))
            log.apply_changes(history[-1:])
    restored = RuleLog()
    restored.load_bytes(log.to_bytes())
    for other in (restored, RuleLog(2 * history[::-1])):
        assert (other.changes, other.active_changes) == (log.changes, history[:1])
    assert len(log.changes) <= 6
