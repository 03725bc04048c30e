"""Folds a sequence of entries or clicks into one update per item, for the catalogue's batch write."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nextclick.catalog.column import MAX_MINED_VALUES
from nextclick_streams.events import AttributeValue, CatalogEntry, Click

# An item's status. A partial entry alone does not list an item, since a price feed may contain discontinued ones.
ABSENT, DELETED, CLICK_ONLY, PARTIAL_ONLY, LISTED = range(5)
# Which stored values an update removes before it sets its own.
KEEP_VALUES, CLEAR_ENTRY_VALUES, CLEAR_ALL_VALUES = range(3)


class ItemUpdate(Struct, gc=False):
    """An item's new `status` and `is_unavailable`, and the changes to its values."""

    status: int
    is_unavailable: bool
    clear: int = KEEP_VALUES
    attributes: dict[str, AttributeValue] = {}
    # None leaves the aliases unchanged.
    aliases: list[str] | None = None


def fold_entries(
    entries: Sequence[CatalogEntry], statuses: Sequence[int], unavailable: Sequence[bool]
) -> dict[str, ItemUpdate]:
    """Return the update of each item. `statuses` and `unavailable` hold the stored state of each entry's item."""
    updates: dict[str, ItemUpdate] = {}
    for entry, status, is_unavailable in zip(entries, statuses, unavailable, strict=True):
        if entry.deleted:
            updates[entry.item_id] = ItemUpdate(DELETED, True, CLEAR_ALL_VALUES, {}, [])
            continue
        if (update := updates.get(entry.item_id)) is None:
            update = updates[entry.item_id] = ItemUpdate(status, is_unavailable)
        is_listed = update.status == LISTED or not entry.partial or entry.available is not None
        if update.status == DELETED:
            if not is_listed or (entry.available is False and (entry.partial or not entry.attributes)):
                continue
            update.is_unavailable = False
        update.status = LISTED if is_listed else PARTIAL_ONLY
        if entry.available is not None:
            update.is_unavailable = not entry.available
        if entry.partial:
            update.attributes = update.attributes | entry.attributes
        elif entry.attributes:
            update.attributes, update.clear = entry.attributes, update.clear or CLEAR_ENTRY_VALUES
        if entry.aliases is not None:
            update.aliases = entry.aliases
    return updates


def fold_click_attributes(clicks: Iterable[Click]) -> dict[str, dict[str, AttributeValue]]:
    """Return the latest non-null value of each attribute, by item id."""
    attributes_by_item: dict[str, dict[str, AttributeValue]] = {}
    for click in clicks:
        if click.attributes and click.attributes != attributes_by_item.get(click.item_id):
            attributes = attributes_by_item.setdefault(click.item_id, {})
            for name, value in click.attributes.items():
                if value is not None:
                    attributes[name] = value[:MAX_MINED_VALUES] if isinstance(value, list) else value
    return attributes_by_item
