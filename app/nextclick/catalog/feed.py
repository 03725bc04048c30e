"""Validates entries and full feeds, and encodes a feed as ordinary entries for journals and topics."""

from collections.abc import Collection, Iterable, Sequence, Set
from itertools import chain

from nextclick.catalog.column import MAX_VALUES
from nextclick_streams.errors import UserError
from nextclick_streams.events import COMPLETE_MARKER_ID as COMPLETE_MARKER_ID
from nextclick_streams.events import CatalogEntry
from nextclick_streams.mapping.values import MAX_ATTRIBUTES


def validate_limits(entries: Sequence[CatalogEntry], stored_names: Collection[str]) -> None:
    """Raise `UserError` if `entries` exceed the number of attribute names, or of values in a list."""
    names = dict.fromkeys(stored_names)
    for entry in entries:
        for name, value in entry.attributes.items():
            if type(value) is list and len(value) > MAX_VALUES:
                raise UserError(
                    f"Item {entry.item_id!r} has {len(value):,} values of {name!r}, and the limit is "
                    f"{MAX_VALUES:,}. Nothing was changed."
                )
            if name not in names and value is not None:
                if len(names) >= MAX_ATTRIBUTES:
                    raise UserError(
                        f"Item {entry.item_id!r} has the new attribute {name[:60]!r}, but a catalogue holds at "
                        f"most {MAX_ATTRIBUTES} attribute names. Nothing was changed. Remove an attribute from "
                        "all items, or merge several into one list."
                    )
                names[name] = None


def find_covered_ids(feed: Sequence[CatalogEntry]) -> set[str]:
    """Return the ids and the aliases of `feed`."""
    return {entry.item_id for entry in feed}.union(chain.from_iterable(entry.aliases or () for entry in feed))


def validate_feed(feed_ids: Set[str], available_ids: Set[str], has_previous_feed: bool) -> None:
    """Raise `UserError` if `feed_ids` is empty or omits most of `available_ids`, as a truncated export does."""
    hint = "Nothing was changed. If that is meant, send it again with force (--force, ?force=true)."
    if not feed_ids:
        raise UserError(f"The feed is empty, so no item would be recommended. {hint}")
    # Not a set difference: that would hold the GIL for the whole pass over a large catalogue.
    dropped = [item_id for item_id in available_ids if item_id not in feed_ids]
    # The first feed may legitimately omit the few entries that were upserted before it.
    if 2 * len(dropped) > len(available_ids) and (has_previous_feed or len(feed_ids) < len(available_ids)):
        raise UserError(
            f"The feed lacks {len(dropped):,} of the {len(available_ids):,} items on sale, such as "
            f"{min(dropped)!r}, and they would no longer be recommended. {hint}"
        )


def build_feed_trailer(missing_ids: Iterable[str]) -> list[CatalogEntry]:
    return [
        *(CatalogEntry(item_id, deleted=True) for item_id in sorted(missing_ids)),
        CatalogEntry(COMPLETE_MARKER_ID),
    ]
