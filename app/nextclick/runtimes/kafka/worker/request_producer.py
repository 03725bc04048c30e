"""Produces HTTP request payloads to the topics, and collects the workers' replies."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from confluent_kafka import KafkaError, KafkaException, Message

from nextclick.http.backend import BackendUnavailableError
from nextclick.runtimes.kafka.worker.heartbeats import HEARTBEAT_KEY, WorkerHeartbeats
from nextclick_streams.errors import UserError
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import MAX_MESSAGE_BYTES, Cluster
from nextclick_streams.kafka.polling_thread import PollingThread
from nextclick_streams.kafka.router import NATIVE_HEADER
from nextclick_streams.kafka.topic_reader import TopicReader

DELIVERY_TIMEOUT_SECONDS = 10
MAX_UNSENT = 500_000

RequestMessage = tuple[bytes, str, str]  # value, key and reply key


async def wait_until(condition: Callable[[], bool], timeout_seconds: float = math.inf) -> bool:
    """Poll `condition`, which another thread makes true. Return False after `timeout_seconds`."""
    started = time.monotonic()
    while not condition():
        if (elapsed_seconds := time.monotonic() - started) > timeout_seconds:
            return False
        await asyncio.sleep(min(max(elapsed_seconds / 10, 0.002), 0.1))
    return True


class ReplyCollector:
    """Collects the replies to one request. Each message of the request has its own reply key."""

    def __init__(self, request: str, expected: int | None) -> None:
        self.received: list[tuple[int, bytes | None]] = []
        self._request, self._expected = request, expected
        self._complete: Future[None] = Future()

    def get_reply_key(self, number: int) -> str:
        return f"{self._request}/{number}"

    def add_reply(self, number: int, value: bytes | None) -> None:
        self.received.append((number, value))
        if len(self.received) == self._expected:
            self._complete.set_result(None)

    async def wait_for_replies(self, timeout_seconds: float) -> list[tuple[int, bytes | None]]:
        """Return the replies received within `timeout_seconds`."""
        await asyncio.wait([asyncio.wrap_future(self._complete)], timeout=timeout_seconds)
        return list(self.received)


class RequestProducer:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster, self._name = cluster, name
        self._request_ids = itertools.count()
        self._pending: dict[str, ReplyCollector] = {}
        self._exit_stack = ExitStack()

    async def send_messages(self, topic: str, messages: Sequence[RequestMessage]) -> dict[int, int]:
        """Produce `messages` and wait for delivery. Return the end offset of each partition written."""
        if any(len(value) > MAX_MESSAGE_BYTES for value, _, _ in messages):
            raise UserError(
                f"An event takes over {MAX_MESSAGE_BYTES:,} bytes, too many for Kafka. Nothing was recorded."
            )
        if len(self._producer) > MAX_UNSENT:
            raise BackendUnavailableError("Kafka is behind. Nothing was recorded; send it again.")
        delivered: Future[dict[int, int]] = Future()
        delivered.set_running_or_notify_cancel()
        try:
            if len(messages) > 100:
                await asyncio.to_thread(self._enqueue_messages, topic, messages, delivered)
            else:
                self._enqueue_messages(topic, messages, delivered)
            return await asyncio.wrap_future(delivered)
        except KafkaException as error:
            raise BackendUnavailableError(
                f"Kafka did not take all of it ({self._cluster.redact_secrets(error.args[0].str())}). Send it again; "
                "clicks that have an event_id count once."
            ) from None

    def send_unconfirmed(self, output: OutputMessage) -> None:
        self._producer.produce(*output)

    def send_heartbeat(self, rules_offset: int) -> None:
        if message := self.heartbeats.build_message(rules_offset):
            self.send_unconfirmed((self._cluster.topics.replies, *message))

    @contextmanager
    def expect_replies(self, count: int | None = None) -> Iterator[ReplyCollector]:
        request = f"{self._name}/{next(self._request_ids)}"
        self._pending[request] = ReplyCollector(request, count)
        try:
            yield self._pending[request]
        finally:
            del self._pending[request]

    def __enter__(self) -> Self:
        cluster, topic, enter = self._cluster, self._cluster.topics.replies, self._exit_stack.enter_context
        self._producer = cluster.create_producer(
            {"message.timeout.ms": DELIVERY_TIMEOUT_SECONDS * 1000, "linger.ms": 1}
        )
        self._replies = enter(
            TopicReader(cluster, topic, cluster.get_end_offsets(topic, [0], committed=False))
        )
        self.heartbeats = WorkerHeartbeats(self._name)
        enter(PollingThread(cluster, "the posts", lambda: self._producer.poll(0.2)))
        enter(PollingThread(cluster, "the replies", self._collect_replies))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._producer.purge()  # a pending heartbeat would delay the exit

    def _enqueue_messages(
        self, topic: str, messages: Sequence[RequestMessage], delivered: Future[dict[int, int]]
    ) -> None:
        ends: dict[int, int] = {}
        remaining_count = len(messages)

        def record_delivery(error: KafkaError | None, message: Message) -> None:
            nonlocal remaining_count
            remaining_count -= 1
            with suppress(InvalidStateError):  # an earlier message has failed
                if error:
                    delivered.set_exception(KafkaException(error))
                    return
                ends[message.partition() or 0] = (message.offset() or 0) + 1
                if not remaining_count:
                    delivered.set_result(ends)

        for value, key, reply_key in messages:
            self._producer.produce(
                topic, value, key, headers={NATIVE_HEADER: reply_key}, on_delivery=record_delivery
            )

    def _collect_replies(self) -> None:
        for message in self._replies.poll_messages(0.2):
            request, _, number = (message.key() or b"").decode().rpartition("/")
            if request == HEARTBEAT_KEY:
                self.heartbeats.record_heartbeat(number, message.value() or b"0")
            elif replies := self._pending.get(request):
                replies.add_reply(int(number), message.value())
