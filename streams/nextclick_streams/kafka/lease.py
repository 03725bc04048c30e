"""Partition leases, granted by a consumer group and enforced by transactional fencing."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Event

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import REQUEST_TIMEOUT_SECONDS, Cluster, call_with_timeout, close_client
from nextclick_streams.kafka.membership import JOIN_TIMEOUT_SECONDS, GroupMember, PartitionAssignment
from nextclick_streams.registry import RegistryUnavailable
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.kafka")

# The next owner aborts a failed owner's transaction, so this only needs to exceed the longest write.
TRANSACTION_TIMEOUT_SECONDS = 600
RETRY_SECONDS = 1
# A rebalance can fail one commit, so only more consecutive failures than this make a role unready.
MAX_READY_FAILURES = 2
OFFSETS_TIMEOUT_SECONDS = 10
FATAL_ERROR_CODES = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


class Lease:
    """Partition ownership until the next rebalance or error, after which dependent state must be rebuilt."""

    def __init__(
        self,
        cluster: Cluster,
        member: GroupMember,
        assignment: PartitionAssignment,
        status: RoleStatus,
        stop: Event,
    ) -> None:
        self.partitions = assignment.partitions
        self.get_committed_offsets = member.get_committed_offsets
        self._member, self._assignment, self._status, self._stop = member, assignment, status, stop
        # An owner writes with the transactional id of its first partition. Fencing all assigned partitions aborts a
        # failed owner's open transaction, which would otherwise block readers until its timeout.
        with ThreadPoolExecutor(16) as pool:
            self._producers = list(
                pool.map(partial(create_fenced_producer, cluster, member.role), self.partitions)
            )[:1]

    def close(self) -> None:
        close_client(self._producers.clear)  # a producer closes when its last reference is released

    def renew_lease(self) -> bool:
        """Record a poll, and return False if the assignment changed or `stop` is set. Call before each batch."""
        self._status.last_poll_time = time.time()
        self._member.raise_if_failed()
        if self._member.assignment is self._assignment and not self._stop.is_set():
            return True
        self._status.has_assignment = False
        self._member.idle.set()
        return False

    def suspend_hang_detection(self) -> None:
        """Disable the hang timeout until the next `renew_lease`."""
        self._status.last_poll_time = None

    @contextmanager
    def open_transaction(self, offsets: list[TopicPartition]) -> Iterator[Producer]:
        """Commit the messages produced in the block atomically with `offsets`."""
        with open_transaction(self._producers[0]) as producer:
            yield producer
            # The broker rejects offsets from an old generation, so a replaced owner cannot commit.
            generation = self._assignment.generation
            send = partial(producer.send_offsets_to_transaction, offsets, generation, OFFSETS_TIMEOUT_SECONDS)
            call_with_timeout(send, OFFSETS_TIMEOUT_SECONDS + 1)


def create_fenced_producer(cluster: Cluster, role: str, partition: int) -> Producer:
    """Create a transactional producer that fences all earlier producers of `role` and `partition`."""
    name = f"{cluster.settings.prefix}.{role}.{partition}"
    producer = cluster.create_producer(
        {"transactional.id": name, "transaction.timeout.ms": TRANSACTION_TIMEOUT_SECONDS * 1000}
    )
    call_with_timeout(
        partial(producer.init_transactions, REQUEST_TIMEOUT_SECONDS), REQUEST_TIMEOUT_SECONDS + 1
    )
    return producer


@contextmanager
def open_transaction(producer: Producer) -> Iterator[Producer]:
    producer.begin_transaction()
    try:
        yield producer
        # After a timeout, the next fenced producer commits or aborts the transaction before state is read.
        call_with_timeout(
            partial(producer.commit_transaction, REQUEST_TIMEOUT_SECONDS), REQUEST_TIMEOUT_SECONDS + 1
        )
    except BaseException:
        with suppress(KafkaException):
            call_with_timeout(partial(producer.abort_transaction, RETRY_SECONDS), RETRY_SECONDS + 1)
        raise


def format_retriable_error(cluster: Cluster, error: Exception) -> str:
    """Return the redacted message of `error`. Raise `UserError` if its code is in FATAL_ERROR_CODES."""
    cause = error.args[0]
    text = cluster.redact_secrets(cause.str() if isinstance(cause, KafkaError) else str(cause))
    if isinstance(cause, KafkaError) and cause.code() in FATAL_ERROR_CODES:
        raise UserError(f"Kafka refuses: {text}. docs/guides/kafka.md lists what nextclick needs.") from None
    return text


def run_with_lease(
    cluster: Cluster,
    role: str,
    topics: Sequence[str],
    work: Callable[[Lease], None],
    status: RoleStatus,
    stop: Event,
) -> None:
    """Call `work` with each lease on partitions of `topics[0]`, and stand by while none is assigned."""
    since_ns, failure_count = time.time_ns(), 0
    while not stop.is_set():
        with closing(GroupMember(cluster, role, topics, since_ns, status)) as member:
            # After a broker restart, a client may never rejoin the group, but a new client does.
            while not stop.is_set() and not member.is_join_timed_out:
                commit_count = status.commits
                has_failed = not _run_assignment(cluster, member, work, status, stop)
                failure_count = failure_count + 1 if has_failed and status.commits == commit_count else 0
                status.ready &= failure_count <= MAX_READY_FAILURES
            if member.is_join_timed_out:
                log.warning(
                    "Not in the group %s after %d s; joining anew", member.group, JOIN_TIMEOUT_SECONDS
                )
    status.ready = False


def _run_assignment(
    cluster: Cluster, member: GroupMember, work: Callable[[Lease], None], status: RoleStatus, stop: Event
) -> bool:
    """Work or stand by under the current assignment. Return False after a retriable error."""
    status.last_poll_time = time.time()
    try:
        member.raise_if_failed()
        if (assignment := member.assignment) and assignment.partitions:
            # Restore time grows with the state size, so hang detection is suspended.
            status.has_assignment, status.last_poll_time = False, None
            member.idle.clear()
            with closing(Lease(cluster, member, assignment, status, stop)) as lease:
                work(lease)
            return True
        if assignment and not status.has_assignment:
            log.info("Standing by: other processes hold all the work of %s", member.group)
            status.lag, status.sizes = 0, {}
        status.has_assignment = assignment is not None
        status.ready |= status.has_assignment
        stop.wait(0.05)
        return True
    except (KafkaException, RegistryUnavailable) as error:
        status.has_assignment = False
        member.idle.set()
        log.warning(
            "Rolling back to the last commit of %s: %s", member.group, format_retriable_error(cluster, error)
        )
        stop.wait(RETRY_SECONDS)
        return False
    finally:
        member.idle.set()
