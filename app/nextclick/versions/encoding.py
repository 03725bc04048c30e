"""Encodes sessions and contexts from string ids into the index arrays that models take."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.versions.vocabulary import Vocabulary
from nextclick_miner.id_index import IdIndex
from nextclick_online_model.arrays import Array, compute_offsets
from nextclick_online_model.data.sessions import HistoryBatch, Queries, Sessions
from nextclick_online_model.settings import CONTEXT
from nextclick_streams.events import Context, Session, VisitorHistory

_CLICKS_PER_GROUP = 4096
_WINDOW_STRIDE = CONTEXT // 2


class PrefixGroup(NamedTuple):
    """A batch of contexts that share forward passes.

    `sequences` holds (context, start offset); `queries` holds (sequence index, prefix length, output row).
    """

    sequences: list[tuple[Context, int]]
    queries: list[tuple[int, int, int]]


def encode_sessions(sessions: Sequence[Session], items: Array, vocabulary: Vocabulary) -> Sessions:
    """Encode `sessions`. `items` holds the item indices of all their events, concatenated."""
    offsets = compute_offsets(np.array([len(session.items) for session in sessions]))
    types = b"".join(session.types or bytes(len(session.items)) for session in sessions)
    times = chain.from_iterable(
        session.times or repeat(session.end, len(session.items)) for session in sessions
    )
    return Sessions(
        items,
        offsets,
        np.frombuffer(bytearray(types), np.uint8),
        np.fromiter(times, np.int64, len(items)),
        histories=encode_histories([session.history for session in sessions], vocabulary),
    )


def encode_histories(histories: Sequence[VisitorHistory], vocabulary: Vocabulary) -> HistoryBatch | None:
    lengths = [len(history.items) for history in histories]
    if not any(lengths):
        return None
    offsets = compute_offsets(np.array(lengths))
    return HistoryBatch(
        vocabulary.items.find_indices(list(chain.from_iterable(history.items for history in histories))),
        np.frombuffer(bytearray().join(history.types for history in histories), np.uint8),
        np.fromiter(chain.from_iterable(history.times for history in histories), np.int64, offsets[-1]),
        offsets[:-1],
        offsets[1:],
    )


def group_shared_prefixes(contexts: Sequence[Context]) -> Iterator[PrefixGroup]:
    """Group non-empty `contexts` by shared prefix: models are causal, so one pass serves all prefixes of a
    session.

    Beyond `CONTEXT` events, the window start advances by `_WINDOW_STRIDE`, so long sessions also share passes.
    """
    sequences: list[tuple[Context, int]] = []
    queries: list[tuple[int, int, int]] = []
    indices: dict[Hashable, int] = {}
    click_count = 0
    for row, context in enumerate(contexts):
        if not (length := len(context.items)):
            continue
        items, types, times, start = context.items, context.types, context.times, 0
        if length > CONTEXT:
            start = _get_window_start(length)
            items, types, times = items[start:], types[start:], times[start:]
        history_key = id(context.history)
        index = indices.pop((items[:-1], types[:-1], times[:-1] or context.now, history_key), len(sequences))
        if index == len(sequences):
            sequences.append((context, start))
            click_count += len(items) - 1
        sequences[index], indices[items, types, times or context.now, history_key] = (context, start), index
        queries.append((index, len(items), row))
        click_count += 1
        if click_count >= _CLICKS_PER_GROUP:
            yield PrefixGroup(sequences, queries)
            sequences, queries, indices, click_count = [], [], {}, 0
    if queries:
        yield PrefixGroup(sequences, queries)


def _get_window_start(length: int) -> int:
    return 0 if length <= CONTEXT else ((length - 1) // _WINDOW_STRIDE - 1) * _WINDOW_STRIDE


@cache
def _get_layout(length: int) -> tuple[Array, Array, Array]:
    """Return the shared `offsets`, `mined` and `positions` of one query on a session of `length` events."""
    return np.array([0, length]), np.zeros(1, np.bool_), np.array([length - 1])


def encode_context(
    context: Context, vocabulary: Vocabulary, catalog: Catalog, goal: int, now: int
) -> Queries:
    """Like `encode_group` for one non-empty `context`, with as few numpy calls as possible."""
    item_ids, types, times = context.items, context.types, context.times
    if start := _get_window_start(len(item_ids)):
        item_ids, types, times = item_ids[start:], types[start:], times[start:]
    length = len(item_ids)
    items, values, unlearned_ids = _encode_items(item_ids, vocabulary, catalog)
    offsets, mined, positions = _get_layout(length)
    sessions = Sessions(
        items,
        offsets,
        np.frombuffer(bytearray(types or length), np.uint8),
        np.array(times or (context.now or now,) * length, np.int64),
        mined,
        encode_histories([context.history], vocabulary) if context.history.items else None,
    )
    return Queries(sessions, values, positions, goal, unlearned_ids)


def encode_group(
    group: PrefixGroup, vocabulary: Vocabulary, catalog: Catalog, goal: int, now: int
) -> tuple[Queries, list[int]]:
    """Return the encoded queries and their output rows."""
    item_ids: list[str] = []
    types, times, offsets = bytearray(), list[int](), [0]
    for context, start in group.sequences:
        length = len(context.items) - start
        item_ids += context.items[start:]
        types += context.types[start:] or bytes(length)
        times += context.times[start:] or repeat(context.now or now, length)
        offsets.append(len(item_ids))
    items, values, unlearned_ids = _encode_items(item_ids, vocabulary, catalog)
    sessions = Sessions(
        items,
        np.array(offsets),
        np.frombuffer(types, np.uint8),
        np.array(times, np.int64),
        histories=encode_histories([context.history for context, _ in group.sequences], vocabulary),
    )
    # Sorting makes a session's prefixes adjacent, for memory locality.
    queries = sorted(group.queries)
    positions = np.array([offsets[index] + length - 1 for index, length, _ in queries])
    return Queries(sessions, values, positions, goal, unlearned_ids), [row for _, _, row in queries]


def _encode_items(
    item_ids: Sequence[str], vocabulary: Vocabulary, catalog: Catalog
) -> tuple[Array, Array, list[str]]:
    """Return item indices, their attribute values, and the out-of-vocabulary ids, whose indices follow the others."""
    items, table = vocabulary.find_items(item_ids), vocabulary.item_values
    # An out-of-vocabulary item (-1) reads the last row, which is overwritten below.
    values = table.take(items, axis=0) if len(table) else np.empty((len(items), table.shape[1]), np.int32)
    unlearned_ids: list[str] = []
    if -1 in items.data:
        new, unlearned = (items < 0).nonzero()[0], IdIndex()
        indices = unlearned.add_names([item_ids[index] for index in new.tolist()])
        items[new], unlearned_ids = len(vocabulary.items) + indices, unlearned.names
        values[new] = vocabulary.encode_values(unlearned_ids, catalog)[indices]
    return items, values, unlearned_ids
