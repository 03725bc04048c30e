"""The learner, a trainer or a miner, with an HTTP port for the health checks and the dashboard."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import filelock

from nextclick.http.apps import build_learner_app
from nextclick.http.server import serve_in_thread
from nextclick.runtimes.kafka.cluster.producer import open_sender
from nextclick.runtimes.kafka.cluster.registry import (
    MINER,
    ClusterRegistry,
    ProcessAddress,
    build_announcement,
    get_status_name,
)
from nextclick.runtimes.kafka.learner.active_learner import ActiveLearner
from nextclick.runtimes.kafka.learner.active_miner import ActiveMiner
from nextclick.runtimes.kafka.learner.dashboard import LearnerDashboard
from nextclick.settings import Settings
from nextclick.state.directory import StateDirectoryLockedError
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.lease import Lease, run_with_lease
from nextclick_streams.status import RoleStatus


class LearnerNode:
    """Runs the learning roles.

    A learner mines in its own state directory until a miner or trainer has run, and then acts as both.
    """

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        registry: ClusterRegistry,
        address: ProcessAddress,
        listener: socket.socket,
        roles: list[str],
        state: Path,
    ) -> None:
        self._settings, self._cluster, self._registry, self._address = settings, cluster, registry, address
        self._listener, self._roles, self._state = listener, roles, state
        self._statuses = {get_status_name(role): RoleStatus() for role in roles}
        self.dashboard = LearnerDashboard(settings, registry, address)

    def get_statuses(self) -> dict[str, RoleStatus]:
        return {
            role: replace(each, failure=self._cluster.thread_failure) for role, each in self._statuses.items()
        }

    def run(self, stop: Event) -> None:
        dashboard = self.dashboard
        app = build_learner_app(
            self._settings,
            self.get_statuses,
            dashboard.get_view,
            partial(self._cluster.is_reachable, 2),
            dashboard.get_worker_url,
            dashboard.peer_routes,
        )
        with (
            serve_in_thread(app, self._settings.http, self._listener),
            ThreadPoolExecutor(1, "miner") as thread,
        ):
            mining = thread.submit(self._run_miner, stop)
            mining.add_done_callback(lambda _: stop.set())
            try:
                if status := self._statuses.get("learner"):
                    run_with_lease(
                        self._cluster,
                        "learner",
                        [self._cluster.topics.sessions],
                        self._run_learner,
                        status,
                        stop,
                    )
                while not stop.wait(0.2):  # short timeouts, or Windows does not deliver Ctrl-C
                    pass
            finally:
                stop.set()
            mining.result()

    def _run_learner(self, lease: Lease) -> None:
        with ExitStack() as exit_stack:
            learner = ActiveLearner(
                self._settings, self._cluster, self._registry, self._state, lease, exit_stack
            )
            self.dashboard.learner = learner
            exit_stack.callback(setattr, self.dashboard, "learner", None)
            learner.run(self._address, self._statuses["learner"], may_mine="learner" in self._roles)

    def _run_miner(self, stop: Event) -> None:
        cluster, status = self._cluster, self._statuses.get("miner", RoleStatus())
        if "miner" in self._roles:
            with open_sender(cluster) as sender:
                sender.send_message(*build_announcement(cluster, MINER, self._address))
            status.ready = status.has_assignment = True
        while self._registry.slots is None or self._roles == ["trainer"]:
            self._registry.raise_if_failed()
            if stop.wait(0.2):
                return
        self._statuses = self._statuses | {"miner": status}
        (miner_directory := self._state / "miner").mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            with filelock.FileLock(miner_directory / "lock", timeout=0):
                run_with_lease(
                    cluster,
                    "miners",
                    [cluster.topics.slots],
                    partial(self._mine_slots, miner_directory),
                    status,
                    stop,
                )
        except filelock.Timeout:
            raise StateDirectoryLockedError(
                f"{miner_directory} is in use by another miner; give each its own --state."
            ) from None

    def _mine_slots(self, miner_directory: Path, lease: Lease) -> None:
        with ExitStack() as exit_stack:
            miner = ActiveMiner(
                self._settings, self._cluster, self._registry, miner_directory, lease, exit_stack
            )
            self.dashboard.miner = miner
            exit_stack.callback(setattr, self.dashboard, "miner", None)
            miner.run(self._address, self._statuses["miner"])
