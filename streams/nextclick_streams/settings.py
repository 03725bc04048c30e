"""Kafka settings. Importing this module does not load the Kafka client."""

from typing import Annotated, Any

from msgspec import Meta, Struct

TopicName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,200}\Z")]
Seconds = Annotated[float, Meta(gt=0, le=7 * 86_400)]


class KafkaSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    bootstrap: str | None = None
    prefix: TopicName = "nextclick"
    # Existing topics to use instead of PREFIX.clicks and PREFIX.catalog.
    clicks_topic: TopicName | None = None
    catalog_topic: TopicName | None = None
    # For topics that nextclick creates. A `replication` of -1 uses the broker default.
    partitions: Annotated[int, Meta(ge=1, le=1000)] = 6
    replication: Annotated[int, Meta(ge=-1, le=9)] = -1
    # Asserts that each visitor's clicks are in one partition, so a worker reads only its own partitions.
    keyed_by_visitor: bool = False
    batch: Annotated[int, Meta(ge=1, le=100_000)] = 5000
    publish_seconds: Seconds = 5
    checkpoint_seconds: Seconds = 3600
    shed_after_seconds: Seconds = 300
    keep_versions: Annotated[int, Meta(ge=2, le=1000)] = 10
    # The URL at which other processes reach this one. Defaults to --host and --port.
    advertise: Annotated[str, Meta(pattern=r"^https?://[^/@]+\Z")] | None = None
    # MODULE:FUNCTION, for SASL OAUTHBEARER.
    token_provider: str | None = None
    # librdkafka properties. They may contain secrets, so they are never stored or printed.
    client: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"KafkaSettings(bootstrap={self.bootstrap!r}, prefix={self.prefix!r})"
