"""Creates topics and enforces their retention and compaction settings."""

import logging
import time

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic, ResourceType

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster

log = logging.getLogger("nextclick.kafka")

HOUR_MS = 3_600_000
WEEK_MS = 7 * 24 * HOUR_MS
CREATE_TIMEOUT_SECONDS = 30
# Config entries that managed brokers may reject, each with the consequence of omitting it.
OPTIONAL_CONFIGS = {
    "segment.ms": "records, and the ids in them, may stay on the brokers' disks beyond their retention",
    "segment.bytes": "replaced records take disk space for longer, and slow down a restore",
    "max.compaction.lag.ms": "replaced records, and forgotten ids in them, stay on the brokers' disks longer",
    "min.compaction.lag.ms": "a catalogue change may be compacted away if no learner runs when it is sent",
    "message.timestamp.type": "a click's time is judged by its producer's clock",
}
CONFIG_ERROR_CODES = {KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST, KafkaError.POLICY_VIOLATION}
SEGMENT_BYTES = 64 << 20
MINING_SLOTS = 8


def create_topics(cluster: Cluster, retention_ms: int, only_inputs: bool = False) -> None:
    """Create missing topics, and reconfigure existing ones that would lose data or retain ids too long."""
    topics, settings = cluster.topics, cluster.settings
    for external_topic in (settings.clicks_topic, settings.catalog_topic):
        if external_topic and not cluster.list_partitions(external_topic):
            raise UserError(
                f"The topic {external_topic} does not exist. Check kafka.clicks_topic and kafka.catalog_topic."
            )
    expiring = _build_retention_config(min(retention_ms, WEEK_MS))
    compacted = {"cleanup.policy": "compact"}
    rewritten = compacted | {"max.compaction.lag.ms": str(HOUR_MS), "segment.bytes": str(SEGMENT_BYTES)}
    partition_count = settings.partitions
    plan = {
        topics.clicks: (partition_count, expiring | {"message.timestamp.type": "LogAppendTime"}),
        topics.catalog: (1, compacted | {"min.compaction.lag.ms": str(WEEK_MS)}),
        topics.items: (1, rewritten),
        topics.forget: (1, expiring),
    }
    if not only_inputs:
        shards = len(cluster.list_partitions(topics.state)) or max(
            partition_count, len(cluster.list_partitions(topics.clicks))
        )
        plan |= {
            topics.recommendations: (partition_count, expiring),
            topics.drift: (1, expiring),
            topics.rejects: (1, expiring),
            topics.state: (shards, rewritten),
            topics.shards: (shards, expiring),
            topics.sessions: (1, expiring),
            topics.versions: (1, rewritten),
            topics.blobs: (1, rewritten),
            topics.checkpoints: (1 + MINING_SLOTS, rewritten),
            topics.slots: (MINING_SLOTS, expiring),
            topics.patterns: (1, rewritten),
            topics.members: (1, rewritten),
            topics.rules: (1, compacted),
            topics.histories: (1, expiring),
            topics.replies: (1, _build_retention_config(min(retention_ms, HOUR_MS))),
        }
    existing = cluster.admin.list_topics(timeout=CREATE_TIMEOUT_SECONDS).topics.keys() & plan.keys()
    _create_missing_topics(
        cluster, {name: topic_spec for name, topic_spec in plan.items() if name not in existing}
    )
    if not only_inputs:
        if cluster.list_partitions(topics.shards) != cluster.list_partitions(topics.state):
            raise UserError(
                f"{topics.shards} and {topics.state} must have the same number of partitions, and it cannot "
                "change. To have more shards, start anew under another kafka.prefix."
            )
        # The clicks topic and an explicit `catalog_topic` belong to the user, and are not reconfigured.
        managed_topics = existing - {topics.clicks, settings.catalog_topic}
        _update_topic_configs(cluster, {name: plan[name][1] for name in managed_topics}, retention_ms)


def create_repartition_topic(cluster: Cluster) -> int:
    """Create Faust's repartition topic with the recommendations topic's retention. Return the shard count."""
    topics = cluster.topics
    count = len(cluster.list_partitions(topics.shards))
    if not cluster.list_partitions(topics.regrouped):
        resource = ConfigResource(ResourceType.TOPIC, topics.recommendations)
        current_config = cluster.admin.describe_configs([resource])[resource].result()
        _create_missing_topics(
            cluster,
            {topics.regrouped: (count, _build_retention_config(int(current_config["retention.ms"].value)))},
        )
    return count


def _build_retention_config(retention_ms: int) -> dict[str, str]:
    # Kafka deletes and compacts entire segments, so `segment.ms` must be well below `retention.ms`.
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(retention_ms),
        "segment.ms": str(max(retention_ms // 7, 60_000)),
    }


def _create_missing_topics(cluster: Cluster, missing: dict[str, tuple[int, dict[str, str]]]) -> None:
    """Create `missing`, which maps each topic name to its partition count and config."""
    failures = _send_create_request(cluster, missing)
    if retry_topics := [name for name, error in failures.items() if error.code() in CONFIG_ERROR_CODES]:
        accepted_entries: dict[tuple[str, str], bool] = {}
        allowed = {
            name: (
                missing[name][0],
                _filter_rejected_config(cluster, name, missing[name][1], accepted_entries),
            )
            for name in retry_topics
        }
        failures = {name: error for name, error in failures.items() if name not in retry_topics}
        failures |= _send_create_request(cluster, allowed)
    for name, error in failures.items():
        raise UserError(
            f"Cannot create the topic {name}: {error.str()}. "
            "Allow it, or create the topics that docs/guides/kafka.md lists."
        )
    # Topic metadata reaches the brokers shortly after the controller accepts the topic.
    deadline = time.monotonic() + CREATE_TIMEOUT_SECONDS
    while not all(map(cluster.list_partitions, missing)) and time.monotonic() < deadline:
        time.sleep(0.1)


def _send_create_request(
    cluster: Cluster, topics: dict[str, tuple[int, dict[str, str]]], dry_run: bool = False
) -> dict[str, KafkaError]:
    """Request the creation of `topics`, and return the errors by topic."""
    if not topics:
        return {}
    replication = cluster.settings.replication
    new_topics = [
        NewTopic(name, partition_count, replication, config=config)
        for name, (partition_count, config) in topics.items()
    ]
    futures = cluster.admin.create_topics(
        new_topics, request_timeout=CREATE_TIMEOUT_SECONDS, validate_only=dry_run
    )
    errors = {name: error.args[0] for name, future in futures.items() if (error := future.exception())}
    return {name: error for name, error in errors.items() if error.code() != KafkaError.TOPIC_ALREADY_EXISTS}


def _filter_rejected_config(
    cluster: Cluster, topic: str, config: dict[str, str], accepted_entries: dict[tuple[str, str], bool]
) -> dict[str, str]:
    """Return `config` without the optional entries that the broker rejects, caching results in `accepted_entries`."""
    required = {name: value for name, value in config.items() if name not in OPTIONAL_CONFIGS}
    for name, value in config.items():
        if name in OPTIONAL_CONFIGS and (name, value) not in accepted_entries:
            rejection = _send_create_request(
                cluster, {topic: (1, required | {name: value})}, dry_run=True
            ).get(topic)
            accepted_entries[name, value] = rejection is None
            if rejection:
                log.warning(
                    "Going on without %s=%s, so %s: %s", name, value, OPTIONAL_CONFIGS[name], rejection.str()
                )
    return dict(entry for entry in config.items() if accepted_entries.get(entry, True))


def _update_topic_configs(
    cluster: Cluster, expected_configs: dict[str, dict[str, str]], retention_ms: int
) -> None:
    resources = [ConfigResource(ResourceType.TOPIC, name) for name in expected_configs]
    for resource, future in (cluster.admin.describe_configs(resources) if resources else {}).items():
        config = expected_configs[resource.name]
        try:
            current_config = {name: entry.value for name, entry in future.result().items()}
            mismatched = (
                ["cleanup.policy"] if current_config["cleanup.policy"] != config["cleanup.policy"] else []
            )
            if "retention.ms" in config and not 0 <= int(current_config["retention.ms"]) <= retention_ms:
                mismatched += ["retention.ms", "segment.ms"]
            if "min.compaction.lag.ms" in config and current_config.get("min.compaction.lag.ms") == "0":
                mismatched += ["min.compaction.lag.ms"]
        except KafkaException as error:
            log.warning("Cannot make sure that %s has %s: %s", resource.name, config, error.args[0].str())
            continue
        # Alter entries individually, since a broker may reject some.
        for name in mismatched:
            entry = ConfigEntry(name, config[name], incremental_operation=AlterConfigOpType.SET)
            change = ConfigResource(ResourceType.TOPIC, resource.name, incremental_configs=[entry])
            if rejection := cluster.admin.incremental_alter_configs([change])[change].exception():
                consequence = f", so {OPTIONAL_CONFIGS[name]}" if name in OPTIONAL_CONFIGS else ""
                log.warning(
                    "Cannot set %s on %s%s: %s", name, resource.name, consequence, rejection.args[0].str()
                )
            else:
                log.info("Set %s=%s on the topic %s", name, config[name], resource.name)
