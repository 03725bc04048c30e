"""Runs the learning roles in a child process, so that they never block the co-located worker."""

import logging
import sys
import threading
from pathlib import Path
from typing import Self

import msgspec

from nextclick.runtimes.child_process import ChildProcess, connect_to_parent, load_parent_plugins
from nextclick.runtimes.kafka.cluster.registry import (
    ClusterRegistry,
    ProcessAddress,
    format_listener_url,
    get_status_name,
)
from nextclick.runtimes.process import SHUTDOWN_TIMEOUT_SECONDS, configure_logs
from nextclick.settings import Settings
from nextclick_streams.errors import UserError
from nextclick_streams.status import RoleStatus

STATUS_INTERVAL_SECONDS = 0.2


class _ChildJob(msgspec.Struct):
    settings: Settings
    roles: list[str]
    state: str
    address: ProcessAddress


class _ChildStatus(msgspec.Struct):
    url: str | None  # on loopback
    statuses: dict[str, RoleStatus]


class LearningProcess:
    """The child stops when `stop` is set, while the worker hands over its shards. Its exit sets `stop`."""

    def __init__(
        self,
        settings: Settings,
        roles: list[str],
        state: Path,
        address: ProcessAddress,
        stop: threading.Event,
    ) -> None:
        self.url: str | None = None
        self.statuses = {get_status_name(role): RoleStatus() for role in roles}
        job = _ChildJob(settings, roles, str(state), address)
        self._child = ChildProcess(__name__, job, _ChildStatus, self._record_status, stop.set)
        threading.Thread(target=lambda: stop.wait() and self._stop_child(), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if (exit_code := self._stop_child()) and error_type is None:
            raise UserError(f"The learner stopped with status {exit_code}; the log above says why.")

    def _record_status(self, status: _ChildStatus) -> None:
        self.url, self.statuses = status.url, status.statuses

    def _stop_child(self) -> int:
        return self._child.stop(SHUTDOWN_TIMEOUT_SECONDS)


def main() -> None:
    configure_logs()
    job, send_status, stop = connect_to_parent(_ChildJob)

    def send_statuses() -> None:
        while not stop.wait(STATUS_INTERVAL_SECONDS):
            send_status(_ChildStatus(format_listener_url(listener), node.get_statuses()))

    from nextclick.http.server import create_listener
    from nextclick.runtimes.kafka.learner.node import LearnerNode
    from nextclick_streams.kafka.cluster import Cluster, translate_kafka_errors

    try:
        load_parent_plugins(job.settings)
        listener = create_listener(msgspec.structs.replace(job.settings.http, host="127.0.0.1", port=0))
        with (
            translate_kafka_errors(cluster := Cluster(job.settings.kafka)),
            ClusterRegistry(cluster) as registry,
        ):
            node = LearnerNode(
                job.settings, cluster, registry, job.address, listener, job.roles, Path(job.state)
            )
            threading.Thread(target=send_statuses, daemon=True).start()
            node.run(stop)
    except UserError as error:
        logging.getLogger("nextclick.learner").error("%s", error)
        sys.exit(2)


if __name__ == "__main__":
    main()
