"""The events that a `SessionModel` receives in its `events` parameter."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from nextclick_online_model.arrays import Array
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import Sessions

_TYPE_NAMES = ("view", "cart", "purchase")


class Event(NamedTuple):
    item_id: str
    timestamp: int  # epoch milliseconds
    type: str
    # Attribute name -> values. `title` holds the title's words.
    attributes: dict[str, tuple[str, ...]]


def accepts_events(method: Callable[..., Any]) -> bool:
    return "events" in inspect.signature(method).parameters


def build_events(
    sessions: Sessions, item_ids: list[str], metadata: ItemMetadata, values: Array | None = None
) -> list[Event]:
    """Return an event for each click of `sessions`. `values` [clicks, attributes] is required for unlearned items."""
    items = sessions.items.tolist()
    attributes = {}
    for item, click in dict(zip(items, range(len(items)), strict=True)).items():
        if item < metadata.item_count:
            indices = [*metadata.item_values[item].tolist(), *metadata.item_features[item].tolist()]
        else:
            indices = [] if values is None else values[click].tolist()
        attributes[item] = _decode_attributes(indices, metadata)
    return [
        Event(item_id, timestamp, _TYPE_NAMES[type_index], attributes[item])
        for item_id, timestamp, type_index, item in zip(
            item_ids, sessions.times.tolist(), sessions.types.tolist(), items, strict=True
        )
    ]


def _decode_attributes(value_indices: list[int], metadata: ItemMetadata) -> dict[str, tuple[str, ...]]:
    attributes: dict[str, tuple[str, ...]] = {}
    for index in value_indices:
        if index >= 0:
            name, _, value = metadata.value_names[index].partition("\0")
            attributes[name or "title"] = (*attributes.get(name or "title", ()), value)
    return attributes
