"""nextclick's worker without a model: `nextclick_sessions.py BOOTSTRAP PREFIX CLICKS_TOPIC`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from threading import Event, Lock

import msgspec

from nextclick.runtimes.kafka.messages import ReportMessage
from nextclick.runtimes.process import tune_interpreter
from nextclick_streams.events import Click
from nextclick_streams.handler import OutputMessage
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.worker import run_worker
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.sessions.shard import Shard, ShardResult
from nextclick_streams.settings import KafkaSettings
from nextclick_streams.status import RoleStatus


class SessionOnlyHandler:
    gap_ms, memory_ms = 30 * 60_000, 28 * 86_400_000

    def __init__(self, cluster: Cluster) -> None:
        self.mapper, self.lock = EventMapper(InputSettings()), Lock()
        self._topics = cluster.topics

    def acquire_shards(self, shards: Mapping[int, Shard]) -> Iterable[OutputMessage]:
        return ()

    def release_shards(self, shard_indices: Iterable[int]) -> None:
        pass

    def resolve_clicks(self, clicks: Sequence[Click]) -> Sequence[Click]:
        return clicks

    def handle_result(self, result: ShardResult) -> Iterator[OutputMessage]:
        encode, topic = msgspec.json.Encoder().encode, self._topics.recommendations
        for prefix in result.prefixes:
            message = {"session_id": prefix.session_id, "position": prefix.position, "items": prefix.items}
            yield topic, encode(message), prefix.click.visitor_id
        yield from (
            ReportMessage(sessions=result.closed).to_outputs(self._topics.sessions) if result.closed else ()
        )


if __name__ == "__main__":
    bootstrap, prefix, clicks = sys.argv[1:]
    cluster = Cluster(KafkaSettings(bootstrap=bootstrap, prefix=prefix, clicks_topic=clicks))
    tune_interpreter()
    run_worker(cluster, SessionOnlyHandler(cluster), RoleStatus(), Event())
