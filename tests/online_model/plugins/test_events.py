import pytest

from nextclick import Recommender, SessionModel, check_model
from nextclick.evaluation import evaluate
from nextclick.settings import load_settings

START = 1_700_000_000_000


class EventRecorder(SessionModel):
    """Recommends the last learned event's item after a cart event, scored by the time since the first click."""

    def __init__(self, settings, seed):
        super().__init__(settings, seed)
        self.learned = []

    def learn(self, session, events):
        assert session == [event.item_id for event in events]
        self.learned = events

    def scores(self, session, events):
        if not self.learned or events[-1].type != "cart":
            return {}
        same_brand = events[-1].attributes.get("brand") == self.learned[-1].attributes["brand"] == ("acme",)
        return {self.learned[-1].item_id: events[-1].timestamp - events[0].timestamp} if same_brand else {}


def build_clicks(visitor, items, start):
    return [
        {
            "visitor_id": visitor,
            "item_id": item,
            "timestamp": start + 1500 * index,
            "brand": "acme",
            "type": kind,
        }
        for index, (item, kind) in enumerate(zip(items, ["view", "cart", "view"], strict=False))
    ]


def test_plugin_receives_times_types_and_attributes_across_restart(tmp_path):
    recommender = Recommender(model=EventRecorder, catalog={"attributes": ["brand"]})
    recommender.observe(build_clicks("ann", "abc", START))
    recommender.close_sessions()
    recommender.save(tmp_path)
    responses = Recommender.load(tmp_path, model=EventRecorder).observe(
        build_clicks("bob", "ab", START + 10**7)
    )
    assert "own model" not in responses[0].items[0].reason
    assert (responses[1].items[0].item_id, responses[1].items[0].score) == ("c", pytest.approx(1500))


def test_default_fit_passes_events_to_learn(tmp_path):
    rows = [
        f"{split},{split},{click['item_id']},{click['timestamp']},{click['type']},acme"
        for split, start in (("train", START), ("test", START + 10**7))
        for click in build_clicks(split, "abc", start)
    ]
    (path := tmp_path / "clicks.csv").write_text(
        "\n".join(["split,session_id,item_id,timestamp,type,brand", *rows, ""])
    )
    settings = load_settings(model=EventRecorder, catalog={"attributes": ["brand"]})
    assert evaluate([path], None, {"model": settings}).models["model"].ranks.tolist() == [0, 1]


def test_plugin_with_events_passes_conformance_checks():
    check_model(EventRecorder)
