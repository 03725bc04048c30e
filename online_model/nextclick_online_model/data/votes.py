"""Per-item neighbour votes and transition counts for an open session, computed from the session log."""

from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    allocating_kernel,
    find_slot,
    inline_kernel,
    internal_kernel,
    prefetch_row,
    select_top_k,
)
from nextclick_online_model.data.links import get_link_bits, is_link_hidden
from nextclick_online_model.data.session_log import COUNT, END, FIRST, IS_VOTE, ITEM, START, SessionLog

# Columns of `ScoreAccumulator.votes`.
VOTE_KINDS = 8
SIMILAR, RECENT, VOTERS, CLOSEST, NEXT, PREVIOUS, SOON, NEXT_AFTER_PAIR = range(VOTE_KINDS)

ACCUMULATOR_ROWS = 4096
_LOOKED_UP_ITEMS = 8
_SESSIONS_PER_ITEM = 200
_TRANSITIONS = 600
_VOTE_RADIUS = 10
# Indexed by offset from the anchor, starting at -_VOTE_RADIUS.
_DISTANCE_WEIGHTS = np.r_[
    2.4 / (2 + np.arange(_VOTE_RADIUS, 0, -1)), 0, 3 / (2 + np.arange(1, _VOTE_RADIUS))
].astype(np.float32)
_RECENT_CLICKS = 80_000
_SESSION_SLOTS = 4096


class SessionLogView(NamedTuple):
    clicks: Array
    blocks: Array
    occurrences: Array
    size: int
    neighbours: int
    links: Array

    @classmethod
    def from_log(cls, log: SessionLog, neighbours: int) -> "SessionLogView":
        return cls(log.clicks, log.blocks, log.occurrences, log.size, neighbours, log.links)


class ScoreAccumulator(NamedTuple):
    """Fixed-size scratch buffers that fit in the CPU cache, independent of the catalogue size."""

    keys: Array
    rows: Array
    items: Array
    votes: Array
    size: Array
    session_keys: Array
    session_rows: Array
    anchors: Array
    last_shared: Array
    similarity: Array
    chosen: Array


@allocating_kernel
def create_accumulator() -> ScoreAccumulator:
    slots, rows = np.empty((2, 2 * ACCUMULATOR_ROWS), np.int32), np.empty((2, ACCUMULATOR_ROWS), np.int32)
    sessions = np.empty((4, _SESSION_SLOTS), np.int32)
    return ScoreAccumulator(
        keys=slots[0],
        rows=slots[1],
        items=rows[0],
        votes=np.empty((ACCUMULATOR_ROWS, VOTE_KINDS), np.float32),
        size=np.empty(1, np.int32),
        session_keys=sessions[0],
        session_rows=sessions[1],
        anchors=sessions[2],
        last_shared=sessions[3],
        similarity=np.empty(_SESSION_SLOTS, np.float32),
        chosen=rows[1],
    )


@inline_kernel
def get_or_insert_row(item: int, keys: Array, rows: Array, items: Array, votes: Array, size: Array) -> int:
    """Return the accumulator row of `item`, inserting it if absent. On overflow, return the last row, a sink."""
    slot = find_slot(keys, item)
    if keys[slot] >= 0:
        return rows[slot]
    row = size[0]
    if row < ACCUMULATOR_ROWS - 1:
        keys[slot], rows[slot], items[row] = item, row, item
        size[0] += 1
    for column in range(VOTE_KINDS):
        votes[row, column] = 0
    return row


@internal_kernel
def count_votes(
    session: Array, log_view: SessionLogView, accumulator: ScoreAccumulator, subsampling: int
) -> int:
    """Fill `accumulator` for `session`, and return its distinct item count. Those items come first, newest first.

    The number of log entries read is divided by `subsampling`.
    """
    keys, rows, items, votes, size = (
        accumulator.keys,
        accumulator.rows,
        accumulator.items,
        accumulator.votes,
        accumulator.size,
    )
    clicks, links = log_view.clicks, log_view.links
    keys[:] = -1
    size[0] = 0
    for distance in range(len(session)):
        get_or_insert_row(session[len(session) - 1 - distance], keys, rows, items, votes, size)
    session_item_count = size[0]

    last = session[-1]
    before_last = session[-2] if len(session) > 1 else -1
    oldest, newest = get_occurrence_range(last, _TRANSITIONS // subsampling, log_view)
    for click in log_view.occurrences[oldest:newest]:
        prefetch_row(clicks, click - 1)
        prefetch_row(clicks, click + 2)
        if len(links):
            prefetch_row(links, click)
    for click in log_view.occurrences[oldest:newest]:
        start, end = clicks[click, START], clicks[click, END]
        link_bits = get_link_bits(links, click)
        if click > start and not is_link_hidden(link_bits, -1):
            votes[get_or_insert_row(clicks[click - 1, ITEM], keys, rows, items, votes, size), PREVIOUS] += (
                clicks[click, IS_VOTE]
            )
        if click + 1 < end and clicks[click + 1, IS_VOTE] and not is_link_hidden(link_bits, 1):
            row = get_or_insert_row(clicks[click + 1, ITEM], keys, rows, items, votes, size)
            votes[row, NEXT] += 1
            votes[row, NEXT_AFTER_PAIR] += click > start and clicks[click - 1, ITEM] == before_last
        if click + 2 < end and not is_link_hidden(link_bits, 2):
            votes[get_or_insert_row(clicks[click + 2, ITEM], keys, rows, items, votes, size), SOON] += clicks[
                click + 2, IS_VOTE
            ]

    anchors, similarities, chosen = accumulator.anchors, accumulator.similarity, accumulator.chosen
    neighbours = _find_neighbours(session_item_count, log_view, accumulator, subsampling)
    for index in range(neighbours):
        prefetch_row(clicks, anchors[chosen[index]] - 4)
        prefetch_row(clicks, anchors[chosen[index]] + 4)
    for index in range(neighbours):
        anchor, similarity = anchors[chosen[index]], similarities[chosen[index]]
        age = np.float32(log_view.size - anchor) / np.float32(_RECENT_CLICKS)
        link_bits = get_link_bits(links, anchor)
        freshness = np.float32(1) / (np.float32(1) + age * age)
        for click in range(
            max(clicks[anchor, START], anchor - _VOTE_RADIUS), min(clicks[anchor, END], anchor + _VOTE_RADIUS)
        ):
            if is_link_hidden(link_bits, click - anchor):
                continue
            # The anchor's vote has weight zero, which is cheaper than a branch.
            counts = np.float32(clicks[click, IS_VOTE])
            vote = similarity * counts * _DISTANCE_WEIGHTS[click - anchor + _VOTE_RADIUS]
            item_votes = votes[get_or_insert_row(clicks[click, ITEM], keys, rows, items, votes, size)]
            item_votes[SIMILAR] += vote
            item_votes[RECENT] += vote * freshness
            item_votes[VOTERS] += counts * np.float32(click != anchor)
            item_votes[CLOSEST] = max(item_votes[CLOSEST], vote)
    return session_item_count


@inline_kernel
def get_occurrence_range(item: int, limit: int, log_view: SessionLogView) -> tuple[int, int]:
    """Return the (start, end) range of the last `limit` clicks on `item` in `log_view.occurrences`."""
    first, count = 0, 0
    if item < len(log_view.blocks):
        first, count = log_view.blocks[item, FIRST], log_view.blocks[item, COUNT]
    return first + max(count - limit, 0), first + count


@internal_kernel
def _find_neighbours(
    session_item_count: int, log_view: SessionLogView, accumulator: ScoreAccumulator, subsampling: int
) -> int:
    """Select the most similar logged sessions. Each one's anchor is its click on the most recent shared item."""
    keys, rows, anchors = accumulator.session_keys, accumulator.session_rows, accumulator.anchors
    similarity, last_shared, clicks = accumulator.similarity, accumulator.last_shared, log_view.clicks
    keys[:] = -1
    found = 0
    for item_rank in range(1, min(session_item_count, _LOOKED_UP_ITEMS)):
        oldest, newest = get_occurrence_range(
            accumulator.items[item_rank], _SESSIONS_PER_ITEM // subsampling, log_view
        )
        for click in log_view.occurrences[oldest:newest]:
            prefetch_row(clicks, click)
    for item_rank in range(min(session_item_count, _LOOKED_UP_ITEMS)):
        oldest, newest = get_occurrence_range(
            accumulator.items[item_rank], _SESSIONS_PER_ITEM // subsampling, log_view
        )
        # Rare items get higher weights, as in IDF.
        weight = (1 + item_rank) ** -0.6 * (newest - oldest + 10) ** -0.25
        for index in range(newest - 1, oldest - 1, -1):
            click = log_view.occurrences[index]
            slot = find_slot(keys, clicks[click, START])
            if keys[slot] < 0:
                keys[slot], rows[slot] = clicks[click, START], found
                anchors[found], similarity[found], last_shared[found] = click, weight, item_rank
                found += 1
            elif last_shared[rows[slot]] != item_rank:
                similarity[rows[slot]] += weight
                last_shared[rows[slot]] = item_rank
    for row in range(found):
        anchor = anchors[row]
        length = np.float32(clicks[anchor, END] - clicks[anchor, START])
        age = np.float32(log_view.size - anchor) * np.float32(1 / (8 * _RECENT_CLICKS))
        similarity[row] *= similarity[row] / (np.sqrt(length) * (np.float32(1) + age))
    return select_top_k(similarity[:found], max(log_view.neighbours // subsampling, 1), accumulator.chosen)
