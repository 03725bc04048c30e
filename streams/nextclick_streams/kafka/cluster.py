"""Creates Kafka clients, and queries the brokers for topic metadata."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.properties import (
    SECRET_PATTERN,
    build_client_properties,
    find_property_source,
    load_token_provider,
)
from nextclick_streams.kafka.topic_names import TopicNames
from nextclick_streams.settings import KafkaSettings

log = logging.getLogger("nextclick.kafka")
client_log = logging.getLogger("nextclick.librdkafka")
# Producers and consumers share one property set, and each would warn about the other's properties.
client_log.addFilter(lambda record: "CONFWARN" not in record.getMessage())

CONNECT_TIMEOUT_SECONDS = 5
REQUEST_TIMEOUT_SECONDS = 20
SESSION_TIMEOUT_MS = 6000  # the minimum that brokers allow by default
# Maximum value size within the default message limit of 1,000,000 bytes.
MAX_MESSAGE_BYTES = 960_000
# Transient errors after a partition is created or moved. The admin client does not retry them.
LEADER_ERROR_CODES = {
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
}


class BlockingProducer(Producer):
    """A producer that blocks while its queue is full."""

    def produce(self, *arguments: Any, **keywords: Any) -> None:
        while True:
            try:
                return super().produce(*arguments, **keywords)
            except BufferError:
                self.poll(0.05)


class Cluster:
    """A Kafka connection that is verified on construction, so a wrong address or password fails immediately."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.topics = TopicNames.from_settings(settings)
        self.properties = build_client_properties(settings)
        self.token_provider = load_token_provider(settings)
        self.last_outage = 0.0  # on the monotonic clock
        self.thread_failure: str | None = None  # set when a `PollingThread` of this process dies
        self._last_error = ""
        self._connected = False
        self.admin = self._create_client(AdminClient, {}, {})
        if not self.is_reachable(CONNECT_TIMEOUT_SECONDS):
            servers, cause = self.properties["bootstrap.servers"], self._last_error or "no answer"
            raise UserError(
                f"Cannot use Kafka at {servers}: {cause}. Check the address, and the security settings "
                "in [kafka.client]. `make kafka` starts a local broker."
            )
        self._connected = True

    def is_reachable(self, timeout_seconds: float) -> bool:
        try:
            self.admin.describe_cluster(request_timeout=timeout_seconds).result()
        except KafkaException:
            return False
        finally:
            self.admin.poll(0)
        return True

    def create_producer(self, overrides: Mapping[str, Any] = {}) -> Producer:
        defaults = {
            "partitioner": "murmur2_random",  # as Java clients do
            "queue.buffering.max.messages": 2_000_000,
            "retry.backoff.ms": 10,
        }
        return self._create_client(BlockingProducer, defaults, {"enable.idempotence": True, **overrides})

    def create_consumer(self, overrides: Mapping[str, Any] = {}) -> Consumer:
        defaults = {
            "session.timeout.ms": SESSION_TIMEOUT_MS,
            "heartbeat.interval.ms": 500,
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 10,
            "fetch.error.backoff.ms": 100,
            "topic.metadata.refresh.interval.ms": 30_000,
        }
        required = {
            "group.id": f"{self.settings.prefix}.readers",
            "group.protocol": "classic",  # the newer protocol rejects client-side timeouts and assignors
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
        }
        return self._create_client(Consumer, defaults, {**required, **overrides})

    def list_partitions(self, topic: str) -> list[int]:
        """Return the partitions of `topic`, or an empty list if it does not exist."""
        metadata = self.admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics.get(topic)
        return sorted(metadata.partitions) if metadata else []

    def get_topic_id(self, topic: str) -> str:
        """Return the id of `topic`, which distinguishes it from a deleted topic of the same name."""
        futures = self.admin.describe_topics(
            TopicCollection([topic]), request_timeout=REQUEST_TIMEOUT_SECONDS
        )
        return str(futures[topic].result().topic_id)

    def count_members(self, role: str) -> int:
        """Return the number of members in the consumer group of `role`."""
        group = f"{self.settings.prefix}.{role}"
        futures = self.admin.describe_consumer_groups([group], request_timeout=CONNECT_TIMEOUT_SECONDS)
        return len(futures[group].result().members)

    def get_start_offsets(self, topic: str, partitions: list[int]) -> dict[int, int]:
        return self._list_offsets(topic, partitions, OffsetSpec.earliest(), IsolationLevel.READ_COMMITTED)

    def get_end_offsets(self, topic: str, partitions: list[int], *, committed: bool = True) -> dict[int, int]:
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        return self._list_offsets(topic, partitions, OffsetSpec.latest(), level)

    def redact_secrets(self, text: str) -> str:
        for name, value in self.properties.items():
            if SECRET_PATTERN.search(name) and value:
                text = text.replace(str(value), "***")
        return text

    def _list_offsets(self, topic: str, partitions: list[int], spec: Any, level: Any) -> dict[int, int]:
        if not (request := {TopicPartition(topic, partition): spec for partition in partitions}):
            return {}
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while True:
            futures = self.admin.list_offsets(
                request, isolation_level=level, request_timeout=REQUEST_TIMEOUT_SECONDS
            )
            try:
                return {
                    topic_partition.partition: future.result().offset
                    for topic_partition, future in futures.items()
                }
            except KafkaException as error:
                if error.args[0].code() not in LEADER_ERROR_CODES or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
                self.list_partitions(topic)  # refreshes the leader metadata

    def _create_client[Client](
        self, client_type: type[Client], defaults: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> Client:
        common = {"log_level": 2, "reconnect.backoff.max.ms": 1000, "socket.nagle.disable": True}
        hooks: dict[str, Any] = {"logger": client_log, "error_cb": self._record_error}
        if provider := self.token_provider:
            hooks["oauth_cb"] = lambda _: provider()
        config = {**common, **defaults, **self.properties, **hooks, **overrides}
        try:
            return client_type(config)  # type: ignore[call-arg]
        except KafkaException as error:
            message = error.args[0].str()
            raise UserError(f"{find_property_source(message)}: {self.redact_secrets(message)}") from None

    def _record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = self.redact_secrets(error.str())
            return
        now = time.monotonic()
        if self._connected and now - self.last_outage > REQUEST_TIMEOUT_SECONDS:
            log.warning("Kafka is unreachable, retrying: %s", self._last_error or "disconnected")
        self.last_outage = now


class TopicWatcher:
    """Detects that a topic was deleted and recreated, which invalidates its offsets."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.id = cluster.get_topic_id(topic)
        self._cluster, self._topic, self._last_check_time = cluster, topic, time.monotonic()

    def is_recreated(self, busy: bool) -> bool:
        """Return whether the topic id changed.

        Call between reading and processing; `busy` means messages were read.
        """
        if time.monotonic() - self._last_check_time < (0.25 if busy else 2):
            return False
        replaced = self._cluster.get_topic_id(self._topic) != self.id
        self._last_check_time = 0 if replaced else time.monotonic()
        return replaced


def call_with_timeout(function: Callable[[], object], timeout_seconds: float) -> None:
    """Run `function` in a daemon thread, and raise `KafkaException` after `timeout_seconds`.

    librdkafka calls can exceed their own timeout after a broker restart.
    """
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="kafka-call", daemon=True).start()
    try:
        future.result(timeout_seconds)
    except TimeoutError:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "a Kafka call did not return")) from None


def close_client(close: Callable[[], object]) -> None:
    with suppress(KafkaException):
        call_with_timeout(close, CONNECT_TIMEOUT_SECONDS)


@contextmanager
def translate_kafka_errors(cluster: Cluster) -> Iterator[None]:
    """Convert `KafkaException` to `UserError`, for operations that are not retried."""
    try:
        yield
    except KafkaException as error:
        cause = error.args[0].str() if isinstance(error.args[0], KafkaError) else str(error)
        raise UserError(
            f"Kafka failed: {cluster.redact_secrets(cause)}. Check the broker, then try again."
        ) from None
