"""`nextclick run`: starts the chosen roles and their HTTP server, and stops them together."""

import logging
import socket
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import msgspec

from nextclick.http.server import check_exposure, create_listener
from nextclick.runtimes.kafka.cluster import shared_settings
from nextclick.runtimes.kafka.cluster.registry import ClusterRegistry, ProcessAddress, format_listener_url
from nextclick.runtimes.kafka.learner.child_process import LearningProcess
from nextclick.runtimes.process import configure_logs, install_signal_handlers
from nextclick.settings import HttpSettings, load_settings
from nextclick.settings.plugins import require_plugins
from nextclick.state.directory import StateDirectory
from nextclick.state.settings_file import validate_erasing_changes, validate_model_shape
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster, translate_kafka_errors
from nextclick_streams.kafka.topics import create_topics

log = logging.getLogger("nextclick.run")


def run_roles(
    roles: Collection[str],
    runner: Literal["confluent", "faust"],
    state: Path | None,
    items: Path | None,
    force: bool,
    config: Path | None,
    **options: Any,
) -> None:
    directory_settings = StateDirectory(state).read_settings() if state else None
    settings = load_settings(config, directory_settings, **options)
    check_exposure(settings.http)
    configure_logs()
    cluster = Cluster(settings.kafka)
    learning = sorted({str(role) for role in roles} - {"worker"})
    with translate_kafka_errors(cluster), ExitStack() as stack:
        if stored := shared_settings.read_stored_settings(
            cluster, directory_settings, only_learning=not learning
        ):
            settings = load_settings(config, stored, **options)
        if set(roles) != {"miner"}:
            require_plugins(settings)
        if previous := stored or directory_settings:
            location = f"The system under the prefix {settings.kafka.prefix!r}" if stored else str(state)
            validate_model_shape(previous, settings, location)
            if not force:
                validate_erasing_changes(previous, settings, location)
        create_topics(cluster, settings.retention_ms)
        registry = stack.enter_context(ClusterRegistry(cluster))
        if not {"learner", "trainer"} & set(learning):
            shared_settings.join_system(cluster, registry, settings, "miner" if learning else "worker")
        if items:
            from nextclick.runtimes.kafka.cluster.producer import produce_events
            from nextclick_streams.readers import read_items

            produce_events(settings, None, [], read_items(items, settings.input), force=force)
        listener = stack.enter_context(
            _open_listener(settings.http, require_port=options.get("port") is not None)
        )
        address, stop = ProcessAddress.from_listener(cluster, listener), install_signal_handlers()
        state = state or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nextclick-")))
        log.info("Running %s at %s", " and ".join(dict.fromkeys(roles)), format_listener_url(listener))
        if "worker" in roles:
            child = (
                stack.enter_context(LearningProcess(settings, learning, state, address, stop))
                if learning
                else None
            )
            from nextclick.runtimes.kafka.worker.node import WorkerNode

            WorkerNode(settings, cluster, registry, address, listener, child).run(runner, stop)
        else:
            from nextclick.runtimes.kafka.learner.node import LearnerNode

            LearnerNode(settings, cluster, registry, address, listener, learning, state).run(stop)
    log.info("Stopped, with everything committed")


def _open_listener(settings: HttpSettings, require_port: bool) -> socket.socket:
    try:
        return create_listener(settings)
    except UserError:
        # Several processes on one machine cannot all have the default port.
        if require_port or settings.port != HttpSettings().port:
            raise
        return create_listener(msgspec.structs.replace(settings, port=0))
