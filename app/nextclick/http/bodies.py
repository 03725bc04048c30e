"""Maps the events in a request body, with bounded memory and without stalling the event loop."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from time import perf_counter

import msgspec

from nextclick.http.routing import HttpError
from nextclick_streams.errors import UserError
from nextclick_streams.mapping.mapper import MAX_EVENT_BYTES
from nextclick_streams.mapping.values import Rejected

# Mapping yields to other requests at this interval. In a thread, it would contend for the GIL at each socket call.
TIME_SLICE_SECONDS = 0.001
_ARRAY_START = re.compile(rb"[ \t\r\n]*\[[ \t\r\n]*")
_SEPARATOR = re.compile(rb"[ \t\r\n]*(?:(,)[ \t\r\n]*|\][ \t\r\n]*\Z)")
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_prefix = json.JSONDecoder().raw_decode


async def map_events[T](
    body: bytes | bytearray, mapper: Callable[[bytes], list[T]], max_count: int, noun: str = "events"
) -> tuple[list[T], int]:
    """Return the results of `mapper` on `body`, a JSON object or array, and the number of events without a result.

    `max_count` limits both the events and the results. The first invalid event raises `Rejected`.
    """
    results: list[T] = []
    events, skipped_count = _split_events(body), 0
    total = f" of {len(events)}" if isinstance(events, list) else ""
    is_too_large = isinstance(events, list) and len(events) > max_count
    slice_end = perf_counter() + TIME_SLICE_SECONDS
    for event_number, event in enumerate(events, 1):
        try:
            mapped = [] if is_too_large else mapper(bytes(event))
        except Rejected as error:
            raise Rejected(
                f"event {event_number}{total}: {error}. Nothing was recorded.", error.cause
            ) from None
        results += mapped
        skipped_count += not mapped
        if is_too_large or max(event_number, len(results)) > max_count:
            raise HttpError(413, f"The body holds over {max_count:,} {noun}; send them in several requests.")
        if perf_counter() > slice_end:
            await asyncio.sleep(0)
            slice_end = perf_counter() + TIME_SLICE_SECONDS
    return results, skipped_count


def _split_events(body: bytes | bytearray) -> list[msgspec.Raw] | Iterator[bytearray | bytes]:
    if not (array_start := _ARRAY_START.match(body)):
        return [msgspec.Raw(body)]
    if len(body) - array_start.end() > MAX_EVENT_BYTES:
        return _iter_elements(body, array_start.end())
    try:
        return _decode_array(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"body: {error}; send JSON in UTF-8") from None


def _iter_elements(body: bytes | bytearray, position: int) -> Iterator[bytearray | bytes]:
    """Yield the elements of the JSON array whose first element is at `position`, parsing a window at a time."""
    window, window_start = "", position
    while True:
        if window_start + len(window) < min(position + MAX_EVENT_BYTES, len(body)):
            # Latin-1 keeps character offsets equal to byte offsets.
            window, window_start = body[position : position + 2 * MAX_EVENT_BYTES].decode("latin-1"), position
        try:
            end = window_start + _decode_prefix(window, position - window_start)[1]
        except ValueError, RecursionError:
            raise UserError(
                f"body: the event at byte {position:,} is not JSON, or is over {MAX_EVENT_BYTES:,} bytes"
            ) from None
        yield body[position:end]
        if not (separator := _SEPARATOR.match(body, end)):
            raise UserError(f"body: the JSON array is malformed or truncated at byte {end:,}")
        if not separator[1]:
            return
        position = separator.end()
