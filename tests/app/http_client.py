"""Runs `nextclick serve` in-process on a state directory, with an HTTP client."""

import threading
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import httpx
import msgspec

from nextclick.http.apps import build_worker_app
from nextclick.http.server import serve_in_thread
from nextclick.runtimes.serve import backend as backend_module
from nextclick.runtimes.serve.backend import ServeBackend
from nextclick.runtimes.serve.learner_process import open_learner
from nextclick.runtimes.serve.messages import LearnerJob, LearnerStatus
from nextclick.state.directory import StateDirectory
from tests.app.sample_data import DAY, START

LATER = START + DAY


class LearnerThread:
    """Replaces `LearnerSupervisor` and its process. `stop` is a crash, since it saves nothing."""

    def __init__(self, settings, path):
        self.job, self.status, self.restart_count = LearnerJob(settings, str(path)), LearnerStatus(), 0
        self.loop, self._exit_stack = None, ExitStack()

    def ensure_running(self):
        if self.loop is None:
            self.loop, url = self._exit_stack.enter_context(open_learner(self.job))
            self.status, stop = msgspec.structs.replace(self.loop.get_status(), url=url), threading.Event()
            thread = threading.Thread(
                target=self.loop.run, args=(stop, lambda status: setattr(self, "status", status), url)
            )
            thread.start()
            self._exit_stack.callback(thread.join)
            self._exit_stack.callback(stop.set)

    def stop(self):
        self._exit_stack.close()
        self.loop, self.status = None, msgspec.structs.replace(self.status, url=None)


class ServerClient(httpx.Client):
    """Reports reach the learner, and versions the worker, only when a request or the test waits for them."""

    def __init__(self, url, backend):
        super().__init__(base_url=url, trust_env=False, timeout=60)
        self.backend, self.learner = backend, backend.learner
        self._publication_time = time.monotonic()

    def learn_reports(self, idle_seconds=0):
        """Let `idle_seconds` pass without clicks, and wait until the learner has applied all reports."""
        self.backend.close_idle_sessions(time.monotonic() + idle_seconds)
        assert self.backend.wait_for_learner()

    def learn_and_publish(self, idle_seconds=0):
        """Like `learn_reports`, and then serve the learned model."""
        self.learn_reports(idle_seconds)
        for _ in range(3):  # finish a validation, create a candidate, publish it
            self._publication_time = max(self._publication_time, time.monotonic()) + 60
            with self.learner.loop.lock:
                self.learner.loop._publish_version(self._publication_time)
        self.backend.run_maintenance()


@contextmanager
def start_test_server(state, **overrides):
    """Yield a `ServerClient` for a server on the directory `state`. The end of the block is like a crash."""
    with StateDirectory(state) as state_directory, ExitStack() as stack:
        settings = state_directory.resolve_settings(port=0, **overrides)
        # On a loaded machine, compiling the kernels takes longer than a request may wait.
        stack.enter_context(patch.object(backend_module, "LEARNER_TIMEOUT_SECONDS", 120))
        stack.callback((learner := LearnerThread(settings, state)).stop)
        backend = ServeBackend(state_directory, settings, learner=learner)
        backend.run_maintenance()
        url = stack.enter_context(serve_in_thread(build_worker_app(backend), settings.http))
        yield stack.enter_context(ServerClient(url, backend))


def fetch_recommendations(client, query):
    response = client.get(f"/recommendations?{query}")
    assert response.status_code == 200, response.text
    return response.json()["items"]
