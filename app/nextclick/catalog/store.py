"""The catalogue's write side: applies entries, feeds and clicks to the item table, and stores it."""

import threading
from collections import Counter
from collections.abc import Buffer, Container, Iterable, Mapping, Sequence
from itertools import batched, compress

import msgspec
import numpy as np

from nextclick.catalog.attributes import AttributeStore
from nextclick.catalog.feed import (
    build_feed_trailer,
    find_covered_ids,
    validate_feed,
    validate_limits,
)
from nextclick.catalog.items import ItemTable
from nextclick.catalog.stored import CatalogHeader, JsonCatalog, decode_catalog, encode_catalog
from nextclick.catalog.updates import (
    ABSENT,
    CLEAR_ALL_VALUES,
    CLICK_ONLY,
    DELETED,
    KEEP_VALUES,
    LISTED,
    PARTIAL_ONLY,
    ItemUpdate,
    fold_click_attributes,
    fold_entries,
)
from nextclick.settings.catalog import CatalogSettings
from nextclick_online_model.arrays import Array, extract_state_dict, prefix_state_dicts
from nextclick_streams.errors import UserError
from nextclick_streams.events import COMPLETE_MARKER_ID, CatalogEntry, Click
from nextclick_streams.mapping.variants import merge_feed_variants

# Entries per batch write, which bounds its temporary memory.
_WRITE_BATCH_SIZE = 20_000
# Entries that are compared with the stored ones per acquisition of the lock.
_COMPARE_BATCH_SIZE = 500


class CatalogStore:
    """Callers serialise writes and reads. `validate_entries` and `compute_feed_changes` may run beside them."""

    def __init__(self, settings: CatalogSettings | None = None) -> None:
        self.settings = settings or CatalogSettings()
        self.revision = 0
        # True after a full feed: items without an entry are then unavailable.
        self.complete = False
        self.table = ItemTable(AttributeStore(self.settings))
        self.write_lock = threading.RLock()
        self._max_event_time = 0
        # The last revision that affected all items.
        self._reset_revision = 0

    def upsert_entries(self, entries: Iterable[CatalogEntry]) -> None:
        """Apply `entries`. Each replaces its item's attributes, unless it is partial or has no attributes."""
        with self.write_lock:
            change_count, was_complete = 0, self.complete
            for batch in batched(entries, _WRITE_BATCH_SIZE, strict=False):
                updates = self._fold_entries(batch)
                if updates.pop(COMPLETE_MARKER_ID, None):
                    markers = (entry for entry in reversed(batch) if entry.item_id == COMPLETE_MARKER_ID)
                    self.complete = not next(markers).deleted
                change_count += self._write_updates(updates)
            if (excess := self.table.status_counts[DELETED] - self.settings.max_deleted_items) > 0:
                rows = np.flatnonzero(self.table.statuses == DELETED)
                self._remove_rows(rows[self.table.stamps[rows].argsort(kind="stable")[:excess]])
            self.revision += self.complete != was_complete
            self._update_selection(change_count)

    def replace_entries(self, feed: Iterable[CatalogEntry], force: bool = False) -> None:
        """Apply a full `feed`, deleting the items that it omits."""
        self.upsert_entries(self.compute_feed_changes(feed, force))

    def validate_entries(self, entries: Sequence[CatalogEntry]) -> None:
        """Raise `UserError` if `upsert_entries` could not store all of `entries` as they are meant."""
        validate_limits(entries, self.table.attributes.get_entry_names())
        patch_ids = (
            entry.item_id for entry in entries if entry.partial or not (entry.attributes or entry.deleted)
        )
        for batch in batched(patch_ids, _COMPARE_BATCH_SIZE, strict=False):
            with self.write_lock:
                product_ids = self.resolve_ids(batch)
            for item_id, product_id in zip(batch, product_ids, strict=True):
                if item_id != product_id:
                    raise UserError(
                        f"{item_id!r} is an alias of the item {product_id!r}, and has no attributes or stock "
                        f"of its own. Nothing was changed. Send the change for {product_id!r}."
                    )

    def compute_feed_changes(
        self, feed: Iterable[CatalogEntry], force: bool = False, unlisted_ids: Iterable[str] = ()
    ) -> list[CatalogEntry]:
        """Return the entries whose upsert makes `feed` the complete catalogue, without applying them.

        `unlisted_ids` are the items that are on sale without an entry.
        """
        # Without merging, the last variant's availability would overwrite the product's.
        entries = merge_feed_variants(
            [msgspec.structs.replace(entry, partial=False) if entry.partial else entry for entry in feed]
        )
        validate_limits(entries, ())
        entry_counts = Counter(entry.item_id for entry in entries)
        with self.write_lock:
            ids, rows = self.table.ids, np.flatnonzero(self.table.statuses == LISTED)
            is_available = ~self.table.unavailable[rows]
        listed_ids = ids.get_names(rows)
        if not force:
            available_ids = {*compress(listed_ids, is_available), *unlisted_ids}
            validate_feed(find_covered_ids(entries), available_ids, self.complete)
        changes: list[CatalogEntry] = []
        for batch in batched(entries, _COMPARE_BATCH_SIZE, strict=False):
            with self.write_lock:
                updates = self._fold_entries(batch)
                changed_ids = set(compress(updates, self.table.find_changes(updates)))
            changes += [
                entry for entry in batch if entry.item_id in changed_ids or entry_counts[entry.item_id] > 1
            ]
        return changes + build_feed_trailer(item_id for item_id in listed_ids if item_id not in entry_counts)

    def update_from_clicks(self, clicks: Iterable[Click]) -> None:
        """Store those attributes of `clicks` that the items' entries do not define."""
        if not (clicks := list(clicks)):
            return
        with self.write_lock:
            table, times = self.table, [click.timestamp for click in clicks]
            if attributes := fold_click_attributes(clicks):
                rows, updates = table.find_rows(list(attributes)), {}
                capacity = self.settings.max_described_items - int(table.status_counts[CLICK_ONLY])
                states = zip(table.statuses[rows].tolist(), table.unavailable[rows].tolist(), strict=True)
                for (item_id, values), (status, is_unavailable) in zip(
                    attributes.items(), states, strict=True
                ):
                    if status == ABSENT and (capacity := capacity - 1) < 0:
                        table.attributes.dropped_value_count += len(values)
                    elif status != DELETED:
                        updates[item_id] = ItemUpdate(
                            status or CLICK_ONLY, is_unavailable, KEEP_VALUES, values
                        )
                self._update_selection(self._write_updates(updates, from_entries=False))
            if table.status_counts[CLICK_ONLY]:
                rows = table.find_rows([click.item_id for click in clicks])
                is_click_only = table.statuses[rows] == CLICK_ONLY
                stamps = np.maximum.accumulate(np.maximum(times, self._max_event_time))
                table.set_stamps(rows[is_click_only], stamps[is_click_only])
            self._max_event_time = max(self._max_event_time, max(times))

    def expire_items(self, before_ms: int, keep: Container[str] = ()) -> None:
        """Remove click-only items last seen before `before_ms`, except those in `keep`."""
        with self.write_lock:
            table = self.table
            rows = np.flatnonzero((table.statuses == CLICK_ONLY) & (table.stamps < before_ms))
            is_expired = np.array([item_id not in keep for item_id in table.ids.get_names(rows)], bool)
            self._update_selection(self._remove_rows(rows[is_expired]))

    def resolve_ids(self, item_ids: Sequence[str]) -> Sequence[str]:
        """Replace each alias in `item_ids` by its product's id. Returns `item_ids` itself if it has no alias."""
        if not self.table.aliases.item_count:
            return item_ids
        owner_rows = self.table.aliases.find_owner_rows(item_ids)
        if not owner_rows.any():
            return item_ids
        resolved = list(item_ids)
        positions = np.flatnonzero(
            (owner_rows > 0) & ~self.table.is_described(self.table.find_rows(item_ids))
        )
        for position, item_id in zip(positions, self.table.ids.get_names(owner_rows[positions]), strict=True):
            resolved[position] = item_id
        return resolved

    def get_changed_items(self, revision: int) -> Iterable[str] | None:
        """Return the ids changed after `revision`, or None if any item's mined values may have changed."""
        if not self._reset_revision <= revision <= self.revision:
            return None
        return set(self.table.ids.get_names(np.flatnonzero(self.table.revisions > revision)))

    def to_bytes(self) -> bytes:
        with self.write_lock:
            table, columns = self.table, self.table.attributes.columns
            header = CatalogHeader(
                attributes=list(columns),
                mined=table.attributes.selection.mined,
                complete=self.complete,
                clock=self._max_event_time,
                revision=self.revision,
            )
            states = {
                f"column{n}": column.get_state_dict(len(table)) for n, column in enumerate(columns.values())
            }
            return encode_catalog(header, prefix_state_dicts(items=table.get_state_dict(), **states))

    def load_bytes(self, data: Buffer) -> None:
        """Replace the content by `data`, which may be a mapped file. Each array is copied by its first write."""
        stored = decode_catalog(data)
        header = stored if isinstance(stored, JsonCatalog) else stored[0]
        attributes = AttributeStore(self.settings, header.mined)
        if isinstance(stored, JsonCatalog):
            table = _migrate_json_catalog(stored, attributes)
        else:
            for index, name in enumerate(stored[0].attributes):
                attributes.add_column(name, extract_state_dict(stored[1], f"column{index}"))
            table = ItemTable(attributes, extract_state_dict(stored[1], "items"))
        attributes.update_selection(table.item_count, table.item_count)
        with self.write_lock:
            self.table, self.complete, self._max_event_time = table, header.complete, header.clock
            # Exceed every revision that a cache may hold, from this catalogue or the stored one.
            self.revision = self._reset_revision = max(self.revision, header.revision) + 1

    def _fold_entries(self, entries: Sequence[CatalogEntry]) -> dict[str, ItemUpdate]:
        table = self.table
        rows = table.find_rows([entry.item_id for entry in entries])
        return fold_entries(entries, table.statuses[rows].tolist(), table.unavailable[rows].tolist())

    def _write_updates(self, updates: Mapping[str, ItemUpdate], from_entries: bool = True) -> int:
        change_count = self.table.write_updates(updates, self.revision + 1, from_entries) if updates else 0
        self.revision += change_count
        return change_count

    def _remove_rows(self, rows: Array) -> int:
        update = ItemUpdate(ABSENT, False, CLEAR_ALL_VALUES)
        return self._write_updates(dict.fromkeys(self.table.ids.get_names(rows), update))

    def _update_selection(self, change_count: int) -> None:
        if change_count and self.table.attributes.update_selection(change_count, self.table.item_count):
            self._reset_revision = self.revision


def _migrate_json_catalog(stored: JsonCatalog, attributes: AttributeStore) -> ItemTable:
    unavailable, partial_only = set(stored.unavailable), set(stored.patched)
    entry_updates, click_updates = dict[str, ItemUpdate](), dict[str, ItemUpdate]()
    for item_id, index in stored.items.items():
        status = (
            CLICK_ONLY if item_id in stored.described else PARTIAL_ONLY if item_id in partial_only else LISTED
        )
        values = dict.fromkeys(stored.name_sets[index])
        entry_updates[item_id] = ItemUpdate(status, item_id in unavailable, KEEP_VALUES, values)
    for name, column in stored.columns.items():
        attributes.add_column(name)
        for item_id, value in column.items():
            update = entry_updates[item_id]
            if name not in update.attributes:
                update = click_updates.setdefault(item_id, ItemUpdate(update.status, update.is_unavailable))
            update.attributes[name] = value
    table = ItemTable(attributes)
    table.write_updates(entry_updates | {item_id: ItemUpdate(DELETED, True) for item_id in stored.deleted}, 0)
    table.write_updates(click_updates, 0, from_entries=False)
    table.set_stamps(
        table.find_rows(list(stored.described)), np.array(list(stored.described.values()), np.int64)
    )
    return table
