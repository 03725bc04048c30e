"""Samples a topic without joining a group or committing offsets."""

from collections.abc import Iterator
from itertools import islice

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster, translate_kafka_errors
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.registry import prepend_schema_id
from nextclick_streams.settings import KafkaSettings


def peek_messages(settings: KafkaSettings, topic: str, limit: int) -> Iterator[tuple[str, bytes | None]]:
    """Yield the location and value of the oldest `limit` messages of `topic`."""
    cluster = Cluster(settings)
    with translate_kafka_errors(cluster):
        if not cluster.list_partitions(topic):
            raise UserError(f"The topic {topic} does not exist. Check its name, and kafka.prefix.")
        with TopicReader(cluster, topic) as reader:
            for message in islice(reader.read_to_end(), limit):
                value = prepend_schema_id(message.value(), message.headers())  # type: ignore[arg-type]
                yield f"{topic}[{message.partition()}]@{message.offset()}", value
