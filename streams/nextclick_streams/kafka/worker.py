"""The confluent-kafka runner: a consumer group assigns the shards, and each worker processes its own.

Shards partition by visitor, independently of the clicks topic's partitions. Unless `keyed_by_visitor` is set,
each worker reads the entire topic and filters for its visitors, so no keys or repartitioning are needed.
"""

import logging
import time
from contextlib import closing
from functools import partial
from threading import Event

from nextclick_streams.handler import ShardHandler
from nextclick_streams.kafka.cluster import Cluster, TopicWatcher
from nextclick_streams.kafka.lease import Lease, run_with_lease
from nextclick_streams.kafka.merge import PartitionMerger
from nextclick_streams.kafka.router import Router
from nextclick_streams.kafka.shard_processor import ShardProcessor, sum_shard_sizes
from nextclick_streams.sessions.shard import START_POSITION, PartitionPosition
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.worker")

POLL_TIMEOUT_SECONDS = 0.1


def run_worker(cluster: Cluster, handler: ShardHandler, status: RoleStatus, stop: Event) -> None:
    """Process clicks until `stop` is set. The current batch is committed before returning."""
    # Subscribing to the clicks topic makes a new partition in it trigger a rebalance.
    topics = [cluster.topics.shards, cluster.topics.clicks]
    run_with_lease(
        cluster, "workers", topics, partial(_process_lease, cluster, handler, status), status, stop
    )


def _process_lease(cluster: Cluster, handler: ShardHandler, status: RoleStatus, lease: Lease) -> None:
    # Fetching the offsets also waits for the previous owner's last commit.
    topic_partitions = lease.get_committed_offsets(cluster.topics.shards, lease.partitions)
    snapshots = {
        topic_partition.partition: int(topic_partition.metadata or 0) for topic_partition in topic_partitions
    }
    clicks = TopicWatcher(cluster, cluster.topics.clicks)
    with closing(
        ShardProcessor(cluster, clicks.id, snapshots, lease.open_transaction, handler, status)
    ) as shards:
        starts = _compute_start_positions(cluster, shards)
        clocks = {partition: start.clock for partition, start in starts.items()}
        router = Router(cluster, handler, shards.shard_count, set(lease.partitions), clocks)
        with closing(PartitionMerger(cluster, starts, router)) as merger:
            log.info("Answering for shards %s of %d", lease.partitions, shards.shard_count)
            last_size_update = 0.0
            while lease.renew_lease():
                records = merger.read_records(POLL_TIMEOUT_SECONDS)
                if clicks.is_recreated(busy=bool(records)):
                    return
                shards.process_records(records, merger.positions, merger.caught_up, merger.prefetch_records)
                if time.monotonic() - last_size_update > POLL_TIMEOUT_SECONDS:
                    status.sizes, last_size_update = sum_shard_sizes(shards.shards.values()), time.monotonic()
                status.ready, status.has_assignment, status.lag = True, True, merger.lag


def _compute_start_positions(cluster: Cluster, shards: ShardProcessor) -> dict[int, PartitionPosition]:
    """Return, for each clicks partition, the lowest position among the shards that read it."""
    keyed, starts = cluster.settings.keyed_by_visitor, {}
    for partition in cluster.list_partitions(cluster.topics.clicks):
        readers = [
            shard
            for number, shard in shards.shards.items()
            if not keyed or number == partition % shards.shard_count
        ]
        if readers:
            starts[partition] = min(shard.positions.get(partition, START_POSITION) for shard in readers)
    earliest_offsets = cluster.get_start_offsets(cluster.topics.clicks, list(starts))
    for partition, earliest_offset in earliest_offsets.items():
        if 0 < (start := starts[partition].offset) < earliest_offset:
            log.error(
                "Kafka deleted up to %d clicks of partition %d before they were read",
                earliest_offset - start,
                partition,
            )
    return starts
