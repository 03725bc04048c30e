"""Converts test queries to requests for the serving worker, and serializes the responses."""

from collections.abc import Iterator, Sequence
from typing import cast

import msgspec

from nextclick.roles.worker import EMPTY_CONTEXT, append_request_items
from nextclick.serving.item_list import ItemList
from nextclick.serving.request import RecommendationRequest
from nextclick_simulator.subsets import EvaluationQueries, IntArray
from nextclick_simulator.task import Task
from nextclick_streams.events import Context, Recommendation
from nextclick_streams.sessions.sessionizer import MAX_SESSION_ITEMS, Sessionizer


def build_requests(
    test: EvaluationQueries, query_indices: IntArray, task: Task, sessionizer: Sessionizer, k: int
) -> list[tuple[RecommendationRequest, Context]]:
    """Return a request and its context for each of `query_indices`.

    `sessionizer` has seen only training clicks, so no visitor history contains test data.
    """
    part, sessions = test.part, test.sessions[query_indices]
    starts = part.offsets[sessions]
    ends = starts + test.lengths[query_indices]
    if task.is_per_click:  # Truncate to the `MAX_SESSION_ITEMS` that a live session stores.
        starts = starts.clip(ends - MAX_SESSION_ITEMS)
    span = slice(starts[0], ends[-1])
    items, times = tuple(part.item_ids[part.items[span]].tolist()), tuple(part.times[span].tolist())
    types = part.types[span].tobytes()
    visitor_ids = [part.visitor_ids[session] for session in sessions.tolist()]
    context_by_visitor = {v: sessionizer.get_context(v) if v else EMPTY_CONTEXT for v in set(visitor_ids)}
    request = RecommendationRequest(
        k=k, goal=task.goal, candidates=cast("list[str | int] | None", test.candidates)
    )

    batch = []
    for visitor_id, start, end in zip(
        visitor_ids, (starts - span.start).tolist(), (ends - span.start).tolist(), strict=True
    ):
        visitor_context = context_by_visitor[visitor_id]
        if task.is_daily:  # Pass only the item ids, as an HTTP client would.
            with_items = msgspec.structs.replace(request, items=list(items[start:end]))
            batch.append((with_items, append_request_items(visitor_context, with_items)))
        else:
            session = Context(
                items=items[start:end],
                types=types[start:end],
                times=times[start:end],
                history=visitor_context.history,
                bought=visitor_context.bought,
                now=times[end - 1],
            )
            batch.append((request, session))
    return batch


def encode_responses(
    test: EvaluationQueries, query_indices: IntArray, responses: Sequence[ItemList], label: str
) -> Iterator[tuple[int, bytes]]:
    """Yield each response as a JSON line, with the input row of its last prefix click (the first click if none)."""
    part, sessions, lengths = test.part, test.sessions[query_indices], test.lengths[query_indices]
    clicks = part.frame[part.offsets[sessions] + (lengths - 1).clip(0)]
    rows = clicks.select("row", "visitor_id", "session_id", "item_id", "timestamp").iter_rows()
    for (row, visitor_id, session_id, item_id, timestamp), position, response in zip(
        rows, lengths.tolist(), responses, strict=True
    ):
        recommendation = Recommendation(
            id=f"{label}:{row}",
            visitor_id=visitor_id,
            session_id=session_id,
            position=position,
            item_id=item_id if position else "",
            timestamp=timestamp,
            model=label,
            items=response.to_items(),
        )
        yield row, msgspec.json.encode(recommendation) + b"\n"
