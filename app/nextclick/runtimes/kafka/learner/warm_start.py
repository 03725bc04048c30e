"""Warm start: publishes the contents of the learner's state directory at a system's first start."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from nextclick.roles.learner import Learner
from nextclick.runtimes.kafka.cluster.rules import build_rule_outputs
from nextclick.serving.rule_changes import RuleChange
from nextclick.settings import Settings
from nextclick.state.directory import StateDirectory
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.histories import WARM_START_SENDER, encode_history_messages
from nextclick_streams.kafka.router import get_native_header
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.registry import prepend_schema_id
from nextclick_streams.sessions.visitors import VisitorRecord

SAMPLED_MESSAGES = 100


class WarmStart(NamedTuple):
    """The worker's part of a state directory, which moves to Kafka."""

    visitors: list[VisitorRecord]
    rule_changes: list[RuleChange]
    signing_key: bytes

    def build_outputs(self, cluster: Cluster) -> Iterator[OutputMessage]:
        shard_count = len(cluster.list_partitions(cluster.topics.shards))
        yield from encode_history_messages(cluster, shard_count, WARM_START_SENDER, self.visitors)
        yield from build_rule_outputs(cluster.topics.rules, self.rule_changes, self.signing_key)


def open_warm_start(
    cluster: Cluster, directory: StateDirectory, settings: Settings
) -> tuple[Learner, WarmStart]:
    """Apply the directory's journal, learn its open sessions, and split its state by role."""
    runtime = directory.open_runtime(settings, force=True)
    _check_overlap(cluster, runtime.learner)
    runtime.close_sessions()
    worker = runtime.worker
    return runtime.learner, WarmStart(
        worker.sessionizer.export_visitors(),
        worker.engine.rule_log.changes,
        directory.journal.get_signing_key(),
    )


def _check_overlap(cluster: Cluster, learner: Learner) -> None:
    """Apply the `overlap` policy if the topic's oldest clicks may have been learned and their fingerprints are
    evicted.
    """
    topic, now_ms, times = cluster.topics.clicks, time.time_ns() // 1_000_000, []
    configured, native = EventMapper(learner.settings.input), EventMapper(InputSettings())
    for partition in cluster.list_partitions(topic):
        with TopicReader(cluster, topic, {partition: 0}) as oldest:
            for message in islice(oldest.read_to_end(), SAMPLED_MESSAGES):
                mapper = configured if get_native_header(message.headers()) is None else native  # type: ignore[arg-type]
                value = prepend_schema_id(message.value(), message.headers())  # type: ignore[arg-type]
                with suppress(Rejected):
                    times += [click.timestamp for click in mapper.map_clicks(value, now_ms)]
    if times:
        learner.deduplicator.check_overlap(min(times), now_ms, learner.settings.overlap)
