"""A background thread that polls a topic."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from confluent_kafka import KafkaException

from nextclick_streams.kafka.cluster import CONNECT_TIMEOUT_SECONDS, Cluster
from nextclick_streams.kafka.lease import RETRY_SECONDS, format_retriable_error
from nextclick_streams.registry import RegistryUnavailable

log = logging.getLogger("nextclick.kafka")


class PollingThread:
    """Calls `step` in a loop, and retries during an outage. `step` must block briefly to avoid a busy loop."""

    def __init__(self, cluster: Cluster, name: str, step: Callable[[], object]) -> None:
        self._cluster, self._name, self._step = cluster, name, step
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def raise_if_failed(self) -> None:
        """Raise the exception that terminated the thread, if any."""
        if self._failure:
            raise self._failure

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(CONNECT_TIMEOUT_SECONDS)

    def _run_loop(self) -> None:
        try:
            while not self._closing.is_set():
                try:
                    self._step()
                except (KafkaException, RegistryUnavailable) as error:
                    log.warning(
                        "Cannot poll %s, retrying: %s",
                        self._name,
                        format_retriable_error(self._cluster, error),
                    )
                    self._closing.wait(RETRY_SECONDS)
        except Exception as error:
            self._failure = error
            if not self._closing.is_set():
                cause = self._cluster.redact_secrets(f"{type(error).__name__}: {error}")
                log.error("The thread that polls %s has died: %s", self._name, cause, exc_info=error)
                self._cluster.thread_failure = f"the thread that polls {self._name} has died"
