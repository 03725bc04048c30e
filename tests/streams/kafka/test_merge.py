from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextclick_streams.kafka import merge
from nextclick_streams.kafka.router import RoutedRecord
from nextclick_streams.sessions.shard import START_POSITION
from nextclick_streams.settings import KafkaSettings


class FakeBacklog:
    """Fake `TopicReader` and `Router` that delivers its partitions sequentially."""

    def __init__(self, partitions):
        self.unread = [
            RoutedRecord(source, offset, START_POSITION.clock, time)
            for source, times in enumerate(partitions)
            for offset, time in enumerate(times)
        ]
        self.positions, self.at_end = dict.fromkeys(range(len(partitions)), 0), set()
        self.get_cached_end_offset = lambda source: len(partitions[source])
        self.clocks = dict.fromkeys(self.positions, SimpleNamespace(time=START_POSITION.clock))
        self.route_messages = list

    def poll_messages(self, seconds, limit):
        records, self.unread = self.unread[:limit], self.unread[limit:]
        self.positions |= {record.partition: record.offset + 1 for record in records}
        return records


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=3),
    st.integers(1, 5),
    st.booleans(),
)
def test_merge_orders_backlog_by_time_without_blocking_on_future_record(partitions, batch, reads_ahead):
    backlog, released = FakeBacklog(partitions), []
    expected = sorted(backlog.unread, key=lambda record: min(partitions[record.partition][record.offset :]))
    cluster = SimpleNamespace(settings=KafkaSettings(batch=batch), topics=SimpleNamespace(clicks="clicks"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, "TopicReader", lambda *_: backlog)
        merged = merge.PartitionMerger(cluster, dict.fromkeys(backlog.positions, START_POSITION), backlog)
    while not merged.caught_up:
        released += (records := merged.read_records(0))
        if reads_ahead:
            merged.prefetch_records()
        assert len(records) <= batch
        # Committed positions never include an unreleased record.
        assert sum(position.offset for position in merged.positions.values()) == len(released)
    assert released == expected
