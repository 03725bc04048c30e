"""The rules topic: the merchandisers' rule changes, and the storefront's signing key."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from threading import Event
from typing import Any

import msgspec
from confluent_kafka import Message

from nextclick.runtimes.kafka.cluster.producer import open_sender
from nextclick.runtimes.kafka.messages import VersionedMessage, decode_message
from nextclick.serving.rule_changes import RuleChange, RuleLog
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import REQUEST_TIMEOUT_SECONDS, Cluster
from nextclick_streams.kafka.topic_reader import TopicReader

SIGNING_KEY_BYTES = 32


class _RulesRecord(VersionedMessage):
    """A union: exactly one field is set."""

    change: RuleChange | None = None
    signing_key: bytes | None = None


def encode_rule_change(change: RuleChange) -> tuple[bytes, str]:
    """Return the value and the key of the record for `change`."""
    return msgspec.json.encode(_RulesRecord(change=change)), f"change/{change.id}"


def build_rule_outputs(
    topic: str, changes: Iterable[RuleChange], signing_key: bytes | None
) -> Iterator[OutputMessage]:
    yield from ((topic, *encode_rule_change(change)) for change in changes)
    if signing_key:
        # The first key in the topic is the system's. Unique record keys prevent compaction from replacing it.
        yield topic, msgspec.json.encode(_RulesRecord(signing_key=signing_key)), f"key/{secrets.token_hex(8)}"


class RuleReader:
    """Applies the rules topic to `rule_log` under `lock`."""

    def __init__(self, cluster: Cluster, rule_log: RuleLog, lock: AbstractContextManager[Any]) -> None:
        self.signing_key: bytes | None = None
        self._cluster, self._rule_log, self._lock = cluster, rule_log, lock
        self._has_signing_key = Event()
        self._reader = TopicReader(cluster, cluster.topics.rules, {0: 0})
        self._apply_messages(self._reader.read_to_end())

    def poll(self, timeout_seconds: float) -> int:
        """Apply the available records, and return the offset after them."""
        self._apply_messages(self._reader.poll_messages(timeout_seconds))
        return self._reader.positions[0]

    def ensure_signing_key(self) -> None:
        """Propose a key if the topic has none, and wait until the thread that calls `poll` has read the first."""
        if self.signing_key is None:
            with open_sender(self._cluster) as sender:
                key = secrets.token_bytes(SIGNING_KEY_BYTES)
                sender.send_message(*next(build_rule_outputs(sender.topics.rules, (), key)))
            self._has_signing_key.wait(REQUEST_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._reader.close()

    def _apply_messages(self, messages: Iterable[Message]) -> None:
        records = [decode_message(value, _RulesRecord) for message in messages if (value := message.value())]
        for record in records:
            if record.signing_key and self.signing_key is None:
                self.signing_key = record.signing_key
                self._has_signing_key.set()
        if changes := [record.change for record in records if record.change]:
            with self._lock:
                self._rule_log.apply_changes(changes)
