"""Runs the runtime contracts on workers and a learner."""

import json

import httpx
import pytest

from nextclick_streams.sessions.watermark import Watermark
from tests.contract import contract, experiment_contract, test_runtimes
from tests.live.conftest import FAST_SETTINGS, ThreadedDeployment
from tests.live.deployment import wait_until


def flatten_settings(table, prefix=""):
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + ("model.name" if not prefix and name == "model" else name), value


class KafkaDriver(test_runtimes.HttpDriver):
    def __init__(self, deployment, client, patch, worker_count):
        super().__init__(client)
        self.deployment, self.worker_count, self.nodes = deployment, worker_count, []
        update = Watermark.update_watermark
        patch.setattr(
            Watermark,
            "update_watermark",
            lambda watermark, times, caught_up, now: update(
                watermark, times, caught_up, now + self.skipped_seconds
            ),
        )

    def restart(self, **settings):
        for node in self.nodes:
            node.stopping.set()
        for node in self.nodes:
            node.stop()
        deployment, self.skipped_seconds = self.deployment.configure(dict(flatten_settings(settings))), 0
        self.learner = deployment.start_learner().wait_until_ready()
        self.workers = [deployment.start_worker() for _ in range(self.worker_count)]
        self.nodes, self.client.base_url = [self.learner, *self.workers], self.workers[0].url
        wait_until(
            lambda: (
                all(each.status.has_assignment and each.status.sizes.get("shards") for each in self.workers)
                and sum(each.status.sizes["shards"] for each in self.workers) == 3
            )
        )

    def replay_events(self, feed, clicks):
        deployment = self.deployment
        self.client.put("/catalog", json=feed).raise_for_status()
        wait_until(lambda: all(worker.status.sizes["catalog_items"] == len(feed) for worker in self.workers))
        keys = (click.get("session_id") or click["visitor_id"] for click in clicks)
        deployment.send_raw(deployment.topics.clicks, zip(keys, map(json.dumps, clicks), strict=True))
        responses = deployment.read_recommendations(len(clicks) - 1)
        self.learn_sessions()
        return responses

    def send_clicks(self, clicks):
        return self.client.post("/clicks", json=clicks).raise_for_status().json()["recommendations"]

    def learn_sessions(self):
        def skip_idle_hour():
            self.skipped_seconds += 3600
            return not any(shard.sessionizer.get_sizes()["open_sessions"] for shard in shards)

        shards = [shard for worker in self.workers for shard in worker.node.handler.shards.values()]
        wait_until(skip_idle_hour)
        wait_until(lambda: not any(worker.status.sizes["open_sessions"] for worker in self.workers))
        active = self._wait_for_learner()
        wait_until(lambda: active.learner.version.number in active.versions.metadata_by_number)
        wait_until(lambda: all(worker.status.model == self.learner.status.model for worker in self.workers))

    def get_results(self):
        self._wait_for_learner()
        return self.client.get("/dashboard/overview").raise_for_status().json()["results"]

    def get_pattern_supports(self):
        active = self.learner.node.dashboard.learner
        with active.lock:
            return test_runtimes.index_supports(
                active.learner.mining.miner.iter_patterns("category", compact_only=False)
            )

    def _wait_for_learner(self):
        """Wait until the learner has committed all reports, and return it."""
        active, topic = self.learner.node.dashboard.learner, self.deployment.topics.sessions
        end_offset = self.deployment.cluster.get_end_offsets(topic, [0], committed=False)[0]
        wait_until(lambda: self.learner.status and active.reports.published >= end_offset)
        return active


class TestKafka(contract.RuntimeContract):
    @pytest.fixture(scope="class")
    @classmethod
    def runtime(cls, kafka, tmp_path_factory):
        settings = dict(text.split("=", 1) for text in contract.SETTINGS["set"])
        with (
            pytest.MonkeyPatch.context() as patch,
            ThreadedDeployment(
                kafka.bootstrap, "contract", tmp_path_factory.mktemp("contract")
            ) as deployment,
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            driver = KafkaDriver(deployment.configure(FAST_SETTINGS), client, patch, worker_count=2)
            driver.restart(model=contract.SETTINGS["model"], **settings)
            yield driver


class TestKafkaExperiments(experiment_contract.ExperimentContract):
    # test_experiments.py has these two, with several workers and with a worker that restarts late.
    test_late_purchases_are_attributed_despite_an_old_click = None
    test_new_experiment_counts_only_the_visitors_that_it_served = None

    @pytest.fixture
    def system(self, deployment, monkeypatch):
        monkeypatch.setattr("nextclick.runtimes.kafka.worker.backend.REPLY_TIMEOUT_SECONDS", 60)
        with httpx.Client(trust_env=False, timeout=120) as client:
            yield KafkaDriver(
                deployment.configure({"model.name": "hybrid"}), client, monkeypatch, worker_count=1
            )
