"""Cluster metadata shared by all processes: settings, checkpoints and work ownership."""

import socket
import time
import uuid
from contextlib import ExitStack
from typing import Any, Self

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message

from nextclick.runtimes.kafka.messages import SCHEMA, VersionedMessage, decode_message
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.polling_thread import PollingThread
from nextclick_streams.kafka.topic_reader import TopicReader

LEARNER, SETTINGS, SLOTS, CHECKPOINT = "learner", "settings", "slots", "checkpoint/"
ERASED = "erased/"
LEARNER_DATA_PATH = "/peer/visitor"  # the route for the learner's part of a visitor's data
MINER = "miner"  # the last process started with the dedicated miner role


class ProcessAddress(msgspec.Struct, frozen=True):
    name: str  # unique per process run
    url: str
    schema: int = SCHEMA

    @classmethod
    def from_listener(cls, cluster: Cluster, listener: socket.socket) -> Self:
        """Return the address at which peers can reach `listener`."""
        is_wildcard = listener.getsockname()[0] in ("0.0.0.0", "::")
        url = cluster.settings.advertise or format_listener_url(
            listener, _find_local_host(cluster) if is_wildcard else None
        )
        return cls(name=uuid.uuid4().hex[:12], url=url)


class SystemSettings(VersionedMessage):
    values: dict[str, Any]
    by_learner: bool


class CheckpointMetadata(VersionedMessage):
    id: str
    writer: str
    offset: int  # in the sessions topic
    attribute: str | None
    large_values: dict[str, int]  # chunk count per value


class ErasedOffset(VersionedMessage):
    """A store's files and checkpoint contain no id of the forget topic's requests before `offset`."""

    offset: int


class MiningSlot(msgspec.Struct, frozen=True):
    attribute: str
    # Offsets in the sessions topic: where mining started, and up to which the learner had published alerts.
    start: int
    alerted_until: int


class MiningSlots(VersionedMessage):
    """The slot assignment. Exists only once mining is a separate role."""

    by_number: dict[int, MiningSlot]


def format_listener_url(listener: socket.socket, host: str | None = None) -> str:
    host, port = host or listener.getsockname()[0], listener.getsockname()[1]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def get_status_name(role: str) -> str:
    """Return the status key of `role`. A trainer is a learner without mining, and reports as "learner"."""
    return LEARNER if role == "trainer" else role


def format_shard_key(number: int) -> str:
    return f"shard/{number}"


def format_attribute_key(attribute: str) -> str:
    return f"attribute/{attribute}"


def build_announcement(cluster: Cluster, key: str, value: VersionedMessage | ProcessAddress) -> OutputMessage:
    return cluster.topics.members, msgspec.json.encode(value), key


class ClusterRegistry:
    """Context manager that consumes the members topic in a background thread."""

    def __init__(self, cluster: Cluster) -> None:
        self.settings: SystemSettings | None = None
        self.slots: dict[int, MiningSlot] | None = None
        self.checkpoints: dict[int, CheckpointMetadata] = {}  # by partition of their topic
        self._cluster = cluster
        self._owners: dict[str, ProcessAddress] = {}
        self._erased_offsets: dict[int, int] = {}  # keyed like `checkpoints`
        self._applied_offset = 0
        self._exit_stack = ExitStack()

    def get_owner(self, key: str) -> ProcessAddress | None:
        """Return the last process that claimed `key`, or None. It may no longer be alive."""
        return self._owners.get(key)

    def is_erased(self, end_offset: int) -> bool:
        """Return whether every store has applied the forget topic up to `end_offset`."""
        return all(self._erased_offsets.get(partition, 0) >= end_offset for partition in [*self.checkpoints])

    def refresh(self, timeout_seconds: float = 60, await_transactions: bool = False) -> None:
        """Block until all currently committed messages are applied, for at most `timeout_seconds`."""
        deadline, topic = time.monotonic() + timeout_seconds, self._cluster.topics.members
        end = self._cluster.get_end_offsets(topic, [0], committed=not await_transactions)[0]
        while self._applied_offset < end:
            self.raise_if_failed()
            if time.monotonic() > deadline:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"reading {topic} has stalled"))
            time.sleep(0.002)

    def __enter__(self) -> Self:
        self._reader = self._exit_stack.enter_context(
            TopicReader(self._cluster, self._cluster.topics.members)
        )
        self._apply_messages(list(self._reader.read_to_end()))
        thread = PollingThread(
            self._cluster, "the members", lambda: self._apply_messages(self._reader.poll_messages(0.2))
        )
        self.raise_if_failed = self._exit_stack.enter_context(thread).raise_if_failed
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _apply_messages(self, messages: list[Message]) -> None:
        for message in messages:
            key, value = (message.key() or b"").decode(), message.value() or b""
            if key == SETTINGS:
                self.settings = decode_message(value, SystemSettings)
            elif key == SLOTS:
                self.slots = decode_message(value, MiningSlots).by_number
            elif key.startswith(CHECKPOINT):
                self.checkpoints[int(key.removeprefix(CHECKPOINT))] = decode_message(
                    value, CheckpointMetadata
                )
            elif key.startswith(ERASED):
                self._erased_offsets[int(key.removeprefix(ERASED))] = decode_message(
                    value, ErasedOffset
                ).offset
            else:
                self._owners[key] = decode_message(value, ProcessAddress)
        self._applied_offset = self._reader.positions[0]


def _find_local_host(cluster: Cluster) -> str:
    """Return the local IP address on the route to the brokers. The probe socket sends no packet."""
    broker = cluster.admin.describe_cluster().result().nodes[0]
    family, _, _, _, socket_address = socket.getaddrinfo(broker.host, broker.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(socket_address)
        return str(probe.getsockname()[0])
