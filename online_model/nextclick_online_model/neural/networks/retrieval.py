"""Pattern retrieval for FAPAT, per session prefix."""

from nextclick_online_model.arrays import Array, inline_kernel, kernel
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Queries, Sessions


def retrieve_patterns(metadata: ItemMetadata, queries: Queries, mined: Sessions | None) -> Array:
    """Return pattern rows [clicks, attributes, RETRIEVED_PATTERNS], padded with -1.

    In training, `mined` holds each full session that was counted in the patterns, and is empty for the others.
    A pattern that reaches `min_support` only through that session is excluded, because it leaks the target.
    """
    patterns = metadata.patterns
    retrieved = patterns.retrieve_patterns(queries)
    if mined is not None:
        table = (patterns.nodes, patterns.adjacency, patterns.supports, patterns.min_support)
        _exclude_leaking_patterns(
            retrieved, *table, queries.sessions.offsets, metadata.item_values[mined.items], mined.offsets
        )
    return retrieved


@kernel
def _exclude_leaking_patterns(
    retrieved: Array,
    nodes: Array,
    adjacency: Array,
    supports: Array,
    min_support: int,
    offsets: Array,
    mined_values: Array,
    mined_offsets: Array,
) -> None:
    for session in range(len(offsets) - 1):
        values = mined_values[mined_offsets[session] : mined_offsets[session + 1]]
        for click in range(offsets[session], offsets[session + 1]):
            for attribute in range(retrieved.shape[1]):
                for index in range(retrieved.shape[2]):
                    row = retrieved[click, attribute, index]
                    barely_frequent = row >= 0 and supports[row] <= min_support
                    if barely_frequent and _has_all_edges(values, attribute, nodes[row], adjacency[row]):
                        retrieved[click, attribute, index] = -1


@inline_kernel
def _has_all_edges(values: Array, attribute: int, nodes: Array, adjacency: Array) -> bool:
    walked, source = 0, -1
    for click in range(len(values)):
        target = -1
        for node in range(4):
            target = node if 0 <= nodes[node] == values[click, attribute] else target
        if min(source, target) >= 0:
            walked |= 1 << (4 * source + target) | 1 << (4 * target + source)
        source = target
    contained = True
    for edge in range(16):
        contained &= not adjacency[edge // 4, edge % 4] or walked >> edge & 1 == 1
    return contained
