"""A test harness that trains a model version on sessions with visitor histories."""

from nextclick.catalog.catalog import Catalog
from nextclick.learning.training import TrainingStage
from nextclick.settings import load_settings
from nextclick.versions.serving_model import ServingModel
from nextclick_streams.events import (
    CLICK_TYPES,
    EMPTY_HISTORY,
    CatalogEntry,
    Context,
    Session,
    VisitorHistory,
)

MINUTE, DAY = 60_000, 86_400_000
START = 1_700_000_000_000
SMALL_MODEL_OVERRIDES = ["model.dimensions=16", "model.negatives=128", "model.batch_targets=128"]


def parse_events(events):
    """Split `events`, each an item id or `id:type`, into item ids and type bytes."""
    parts = [event.partition(":") for event in events]
    return [part[0] for part in parts], bytes(CLICK_TYPES.index(part[2] or "view") for part in parts)


class TrainingHarness:
    def __init__(self, model="neighbours", items=None, changes=(), **options):
        self.settings = load_settings(
            model=model, device="cpu", set=[*SMALL_MODEL_OVERRIDES, *changes], **options
        )
        self.catalog = Catalog(self.settings.catalog)
        self.upsert_catalog_items(items or {})
        self.training = TrainingStage(self.settings, self.catalog, None)
        self.version, self.now, self.histories, self.count = self.training.version, START, {}, 0

    def upsert_catalog_items(self, items):
        self.catalog.upsert_entries(CatalogEntry(item, attributes) for item, attributes in items.items())

    def make_session(self, events, visitor=None, after=MINUTE):
        self.now, self.count = self.now + after, self.count + 1
        items, types = parse_events(events)
        history = self.histories.get(visitor, EMPTY_HISTORY)
        if visitor:
            times = history.times + (self.now,) * len(items)
            self.histories[visitor] = VisitorHistory((*history.items, *items), history.types + types, times)
        times = tuple(self.now + 1000 * index for index in range(len(items)))
        return Session(str(self.count), visitor, items, times[0], times[-1], types, times, history)

    def learn_sessions(self, sessions, batch=100):
        sessions = [each if isinstance(each, Session) else self.make_session(each) for each in sessions]
        for start in range(0, len(sessions), batch):
            self.training.learn_sessions(sessions[start : start + batch])
        self.training.flush_updates()
        return self

    def reload_version(self):
        self.version = ServingModel.from_bytes(self.training.version.to_serving_bytes(), self.settings)
        return self

    def make_context(self, events, visitor=None):
        items, types = parse_events(events)
        return Context(
            items=tuple(items), types=types, history=self.histories.get(visitor, EMPTY_HISTORY), now=self.now
        )

    def rank_with_reasons(self, items=(), visitor=None, k=5, **options):
        """Map each recommended item id to its reason, in rank order."""
        self.version.sync_catalog(self.catalog)
        ranking = self.version.rank_items([self.make_context(items, visitor)], k, self.catalog, **options)
        return {item: reason for item, reason in zip(ranking.ids[0], ranking.reasons[0], strict=True) if item}

    def rank_item_ids(self, *arguments, **options):
        return [*self.rank_with_reasons(*arguments, **options)]
