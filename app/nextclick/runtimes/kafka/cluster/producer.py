"""Produces messages to the Kafka runtime's input topics."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.feed import COMPLETE_MARKER_ID
from nextclick.runtimes.kafka.catalog.reader import CatalogReader
from nextclick.settings import Settings
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster, translate_kafka_errors
from nextclick_streams.kafka.router import NATIVE_HEADER
from nextclick_streams.kafka.topics import create_topics
from nextclick_streams.sessions.shard import get_visitor_key

DELIVERY_TIMEOUT_SECONDS = 60
MAX_UNSENT = 100_000


class MessageSender:
    """Non-transactional, idempotent producer. `flush` raises if any delivery failed."""

    def __init__(self, cluster: Cluster) -> None:
        self.topics = cluster.topics
        self._errors: list[KafkaError] = []
        reports = {"on_delivery": self._record_delivery, "delivery.report.only.error": True}
        self.producer = cluster.create_producer(
            {"message.timeout.ms": DELIVERY_TIMEOUT_SECONDS * 1000, **reports}
        )
        self._unsent = 0

    def send_message(self, topic: str, value: bytes | None, key: str | None) -> None:
        if value and len(value) > MAX_MESSAGE_BYTES:
            raise UserError(
                f"The event of {key!r} takes over {MAX_MESSAGE_BYTES:,} bytes, too many for Kafka. Shorten it."
            )
        self.producer.produce(topic, value, key, headers={NATIVE_HEADER: ""})
        self._unsent += 1
        if self._unsent >= MAX_UNSENT:
            self.flush()

    def flush(self) -> None:
        # Use short timeouts, so that Ctrl-C is handled.
        while self.producer.flush(0.2):
            pass
        self._unsent = 0
        if self._errors:
            raise KafkaException(self._errors[0])

    def _record_delivery(self, error: KafkaError | None, _: Message) -> None:
        if error:
            self._errors.append(error)


@contextmanager
def open_sender(cluster: Cluster) -> Iterator[MessageSender]:
    with translate_kafka_errors(cluster):
        sender = MessageSender(cluster)
        yield sender
        sender.flush()


def produce_events(
    settings: Settings,
    bootstrap: str | None,
    chunks: Iterable[list[Click]],
    entries: Sequence[CatalogEntry],
    speed: float | None = None,
    force: bool = False,
) -> int:
    """Send `entries` as a full feed, if any, then the clicks at `speed` times real time. Return the click count."""
    if speed is not None and not speed > 0:
        raise UserError(f"--speed is {speed}; give a number above 0, or leave it out for full speed.")
    cluster = _connect_cluster(settings, bootstrap)
    encode = msgspec.json.Encoder().encode
    with open_sender(cluster) as sender:
        create_topics(cluster, settings.retention_ms, only_inputs=True)
        for entry in _compute_feed_changes(cluster, settings, entries, force) if entries else ():
            sender.send_message(sender.topics.catalog, encode(entry), entry.item_id)
        sender.flush()
        count, first_ms, started = 0, 0, 0.0
        for chunk in chunks:
            for click in chunk:
                if not count:
                    first_ms, started = click.timestamp, time.monotonic()
                if (
                    speed
                    and (
                        delay_seconds := started
                        + (click.timestamp - first_ms) / 1000 / speed
                        - time.monotonic()
                    )
                    > 0
                ):
                    time.sleep(delay_seconds)
                sender.send_message(sender.topics.clicks, encode(click), get_visitor_key(click))
                count += 1
    return count


def request_visitor_deletion(settings: Settings, bootstrap: str | None, visitor_id: str) -> None:
    """Send a deletion request for `visitor_id`. The workers and the learner apply it once they have caught up."""
    cluster = _connect_cluster(settings, bootstrap)
    with open_sender(cluster) as sender:
        if not cluster.list_partitions(cluster.topics.state):
            raise UserError(
                f"nextclick has never run under the prefix {settings.kafka.prefix!r}. Check kafka.prefix."
            )
        sender.send_message(sender.topics.forget, visitor_id.encode(), None)


def _compute_feed_changes(
    cluster: Cluster, settings: Settings, feed: Sequence[CatalogEntry], force: bool
) -> list[CatalogEntry]:
    catalog = Catalog(settings.catalog)
    with closing(CatalogReader(cluster, settings.input, catalog)):
        changes = catalog.compute_feed_changes(feed, force)
    # An unchanged feed then sends nothing.
    return [entry for entry in changes if not (entry.item_id == COMPLETE_MARKER_ID and catalog.complete)]


def _connect_cluster(settings: Settings, bootstrap: str | None) -> Cluster:
    return Cluster(msgspec.structs.replace(settings.kafka, bootstrap=bootstrap or settings.kafka.bootstrap))
