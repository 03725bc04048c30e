import json
from contextlib import ExitStack

import msgspec
import pytest

from nextclick import Recommender
from tests.app.click_files import read_json_lines, run_cli
from tests.app.http_client import start_test_server
from tests.contract.contract import SETTINGS, RuntimeContract
from tests.contract.experiment_contract import ExperimentContract


def index_supports(patterns):
    return {tuple(sorted(tuple(sorted(edge)) for edge in each.edges)): each.support for each in patterns}


class PythonDriver:
    def replay_events(self, feed, clicks):
        self.recommender = Recommender(**SETTINGS)
        self.recommender.replace_items(feed)
        responses = self.recommender.observe(clicks)
        self.recommender.close_sessions()
        return msgspec.to_builtins(responses)

    def update_items(self, entries, partial=False):
        self.recommender.upsert_items(entries, partial=partial)

    def get_item(self, item_id):
        return msgspec.structs.asdict(self.recommender.item(item_id))

    def recommend_items(self, **request):
        return msgspec.to_builtins(list(self.recommender.recommend(**request)))

    def get_pattern_supports(self):
        return index_supports(self.recommender.patterns("category", compact_only=False))


class FileDriver(PythonDriver):
    def __init__(self, directory):
        self.directory = directory

    def replay_events(self, feed, clicks):
        items, log, out, state = (
            self.directory / name for name in ("items.jsonl", "log.jsonl", "out", "state")
        )
        for path, rows in ((items, feed), (log, clicks)):
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = ["--model", SETTINGS["model"], "--set", *SETTINGS["set"]]
        assert run_cli("replay", log, "--items", items, "--out", out, "--state", state, *options) == 0
        self.recommender = Recommender.load(state)
        return read_json_lines(out)


class HttpDriver:
    """Base driver for runtimes with the HTTP API."""

    def __init__(self, client):
        self.client = client

    def update_items(self, entries, partial=False):
        self.client.request("PATCH" if partial else "POST", "/catalog", json=entries).raise_for_status()

    def get_item(self, item_id):
        return self.client.get(f"/catalog/{item_id}").json()

    def recommend_items(self, **request):
        return self.client.post("/recommendations", json=request).raise_for_status().json()["items"]


class ServeDriver(HttpDriver):
    def replay_events(self, feed, clicks):
        self.client.put("/catalog", json=feed).raise_for_status()
        responses = self.client.post("/clicks", json=clicks).raise_for_status().json()["recommendations"]
        self.client.learn_and_publish(idle_seconds=3600)
        return responses

    def get_pattern_supports(self):
        return index_supports(
            self.client.learner.loop.learner.mining.miner.iter_patterns("category", compact_only=False)
        )


class PythonSystem(PythonDriver):
    def __init__(self, path):
        self.path, self.recommender = path, None

    def restart(self, **settings):
        if self.recommender:
            self.recommender.save(self.path)
        self.recommender = (
            Recommender.load(self.path, **settings) if self.recommender else Recommender(**settings)
        )

    def send_clicks(self, clicks):
        return msgspec.to_builtins(self.recommender.observe(clicks))

    def learn_sessions(self):
        self.recommender.close_sessions()

    def get_results(self):
        return self.recommender.results()


class ServeSystem(HttpDriver):
    def __init__(self, path, exit_stack):
        self.path, self.client, self._exit_stack = path, None, exit_stack

    def restart(self, **settings):
        assert self.client is None or self.client.backend.write_checkpoint()
        self._exit_stack.close()
        self.client = self._exit_stack.enter_context(start_test_server(self.path, **settings))

    def send_clicks(self, clicks):
        return self.client.post("/clicks", json=clicks).raise_for_status().json()["recommendations"]

    def learn_sessions(self):
        self.client.learn_and_publish(idle_seconds=3600)

    def get_results(self):
        self.client.learn_reports()
        return self.client.get("/dashboard/overview").raise_for_status().json()["results"]


class TestPython(RuntimeContract):
    @pytest.fixture(scope="class")
    @classmethod
    def runtime(cls):
        return PythonDriver()


class TestFiles(RuntimeContract):
    @pytest.fixture(scope="class")
    @classmethod
    def runtime(cls, tmp_path_factory):
        return FileDriver(tmp_path_factory.mktemp("files"))


class TestServe(RuntimeContract):
    @pytest.fixture(scope="class")
    @classmethod
    def runtime(cls, tmp_path_factory):
        with start_test_server(tmp_path_factory.mktemp("served"), **SETTINGS) as client:
            yield ServeDriver(client)


class TestPythonExperiments(ExperimentContract):
    @pytest.fixture
    def system(self, tmp_path):
        return PythonSystem(tmp_path)


class TestServeExperiments(ExperimentContract):
    @pytest.fixture
    def system(self, tmp_path):
        with ExitStack() as exit_stack:
            yield ServeSystem(tmp_path, exit_stack)
