"""Topic names, derived from `KafkaSettings`."""

from typing import NamedTuple, Self

from nextclick_streams.settings import KafkaSettings


class TopicNames(NamedTuple):
    clicks: str
    catalog: str
    recommendations: str
    drift: str
    rejects: str
    forget: str  # visitor deletion requests
    shards: str  # empty; its partitions are assigned by the workers' group
    state: str  # each shard's open sessions and input offsets
    sessions: str  # closed sessions, from the workers to the learner
    items: str  # each item's merged state, and attributes embedded in clicks
    versions: str  # model version metadata
    blobs: str  # model version contents
    checkpoints: str  # checkpoints of the learner's and the miners' stores
    slots: str  # empty; its partitions are assigned by the miners' group
    patterns: str  # each attribute's frequent patterns, from the miners to the trainer
    members: str  # system settings, and the address of each partition owner
    histories: str  # visitor records replicated between shards
    replies: str  # replies to HTTP requests, and the workers' heartbeats
    rules: str  # the merchandisers' rule changes, and the storefront's signing key
    regrouped: str  # clicks by shard, under Faust only

    @classmethod
    def from_settings(cls, settings: KafkaSettings) -> Self:
        topics = cls(*(f"{settings.prefix}.{name}" for name in cls._fields))
        clicks, catalog = settings.clicks_topic or topics.clicks, settings.catalog_topic or topics.catalog
        return topics._replace(clicks=clicks, catalog=catalog)
