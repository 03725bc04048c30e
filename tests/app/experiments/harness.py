"""Connects a sessionizer, an `Experiment` and `ExperimentResults`, without a model."""

from types import SimpleNamespace

from nextclick.experiments.experiment import Experiment
from nextclick.experiments.records import create_response_id
from nextclick.experiments.results import ExperimentResults
from nextclick.settings import load_settings
from nextclick_streams.events import Click
from nextclick_streams.sessions.sessionizer import Sessionizer

DAY = 86_400_000
EQUAL_SPLIT = {"a": {"share": 0.5}, "b": {"share": 0.5}}


class MemoryStore(dict):
    get_blob = dict.get

    def iter_blobs(self, prefix):
        return ((name, data) for name, data in self.items() if data and name.startswith(prefix))


class ExperimentHarness:
    def __init__(self, variants=EQUAL_SPLIT, store=None, **settings):
        self.settings = load_settings(variants=variants, placements={"home": {}, "cart": {}}, **settings)
        self.experiment, self.results = Experiment(self.settings), ExperimentResults(self.settings)
        self.sessionizer, self.store = Sessionizer(), MemoryStore(store or {})
        self.results.load_state(self.store)

    def make_response_id(self, visitor, placement="home"):
        return create_response_id(self.experiment.get_variant(visitor), placement)

    def send_event(self, visitor, kind="view", item="x", answer=None, day=0, revenue=None, **fields):
        click = Click(
            item, int(day * DAY), visitor, type=kind, recommendation_id=answer, revenue=revenue, **fields
        )
        batch = self.sessionizer.add_events([click])
        self.experiment.recommend_for_clicks(
            batch.prefixes, lambda prefixes, _: [SimpleNamespace(items=[]) for _ in prefixes]
        )
        self.experiment.record_events([click], batch.refunds)
        if records := self.experiment.drain_records():
            self.results.merge_records(records)

    def save_results(self):
        """Write the changed blobs to the store, and return the store."""
        for name, data in self.results.get_changed_blobs().items():
            self.store[name] = data
            if data is None:
                del self.store[name]
        self.results.mark_saved()
        return self.store

    def simulate_restart(self):
        self.save_results()
        self.experiment, self.results = Experiment(self.settings), ExperimentResults(self.settings)
        self.results.load_state(self.store)

    def sum_report_field(self, key):
        return sum(row[key] for row in self.results.build_report()["variants"])
