"""Restores shards from the state topic."""

from collections.abc import Mapping

from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import Shard


def restore_shards(
    cluster: Cluster,
    snapshot_offsets: Mapping[int, int],
    gap_ms: int,
    memory_ms: int,
    await_transactions: bool = False,
) -> dict[int, Shard]:
    """Return the shards in `snapshot_offsets` as of their last commit, also while their owners write."""
    topic = cluster.topics.state
    chunks: dict[int, dict[int, bytes]] = {index: {} for index in snapshot_offsets}
    ends = cluster.get_end_offsets(topic, list(chunks), committed=not await_transactions)
    with TopicReader(cluster, topic, snapshot_offsets) as reader:
        for message in reader.read_to_offsets(ends):
            shard_index, chunk_index = message.partition() or 0, int(message.key() or 0)
            if (message.offset() or 0) >= ends[shard_index]:  # a part of a later transaction
                continue
            if (value := message.value()) is None:
                chunks[shard_index].pop(chunk_index, None)
            else:
                chunks[shard_index][chunk_index] = value
    shards = {index: Shard(gap_ms, memory_ms) for index in chunks}
    for index, shard in shards.items():
        shard.load_chunks(chunks.pop(index))
    return shards
