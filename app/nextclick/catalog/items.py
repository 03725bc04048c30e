"""The catalogue's table: one row per item id, one column per attribute, and one batch write."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from nextclick.catalog.aliases import AliasColumn
from nextclick.catalog.arrays import ensure_writable
from nextclick.catalog.attributes import AttributeStore
from nextclick.catalog.column import CatalogColumn
from nextclick.catalog.dictionary import MISSING
from nextclick.catalog.updates import (
    ABSENT,
    CLEAR_ALL_VALUES,
    CLEAR_ENTRY_VALUES,
    DELETED,
    LISTED,
    ItemUpdate,
)
from nextclick_online_model.arrays import Array, StateDict, extract_state_dict, prefix_state_dicts
from nextclick_online_model.data.id_table import IdTable
from nextclick_streams.events import AttributeValue

# The row of every id that the catalogue does not contain. It has no attributes.
UNKNOWN_ROW = 0
# Rows are renumbered when the absent ones exceed the others by this many.
_MIN_ABSENT_ROWS = 1024
_ROW_ARRAYS = {
    "statuses": np.uint8,
    "unavailable": np.bool_,
    "stamps": np.int64,
    "id_hashes": np.uint32,
    "revisions": np.int64,
}
# The positions in a batch that set an attribute, and their values.
_Cells = tuple[list[int], list[AttributeValue]]


class ItemTable:
    statuses: Array
    # Out of stock or deleted.
    unavailable: Array
    # The event time of a click-only item's last click, or the sequence number of a deletion.
    stamps: Array
    # Row order differs between processes, so deterministic selection uses these hashes.
    id_hashes: Array
    # The catalogue revision of each row's last change.
    revisions: Array

    def __init__(self, attributes: AttributeStore, state: StateDict | None = None) -> None:
        self.attributes = attributes
        self.ids = IdTable.from_state_dict(extract_state_dict(state, "ids")) if state else IdTable([""])
        self.aliases = AliasColumn(state and extract_state_dict(state, "aliases"))
        for name, dtype in _ROW_ARRAYS.items():
            setattr(self, name, state[name] if state and name in state else np.zeros(len(self.ids), dtype))
        self.status_counts = np.bincount(self.statuses, minlength=LISTED + 1)
        for column in (*attributes.columns.values(), self.aliases):
            column.ensure_capacity(len(self.ids))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def item_count(self) -> int:
        return int(self.status_counts[DELETED + 1 :].sum())

    def get_state_dict(self) -> StateDict:
        arrays = {name: getattr(self, name)[: len(self)] for name in _ROW_ARRAYS if name != "revisions"}
        return arrays | prefix_state_dicts(
            ids=self.ids.get_state_dict(), aliases=self.aliases.get_state_dict(len(self))
        )

    def get_row(self, item_id: str) -> int:
        return max(self.ids.find_index(item_id), UNKNOWN_ROW)

    def find_rows(self, item_ids: Sequence[str]) -> Array:
        return np.maximum(self.ids.find_indices(item_ids), UNKNOWN_ROW)

    def is_described(self, rows: Array) -> Array:
        """Return which `rows` are listed with an attribute or an alias. Such an id is never treated as an alias.

        A stock update that a topic sends for a SKU lists it without either.
        """
        is_listed = self.statuses[rows] == LISTED
        if is_listed.any():
            columns = *self.attributes.columns.values(), self.aliases
            is_listed &= np.any(
                [column.is_from_entry[rows] & (column.codes[rows] > 0) for column in columns], 0
            )
        return is_listed

    def write_updates(
        self, updates: Mapping[str, ItemUpdate], revision: int, from_entries: bool = True
    ) -> int:
        """Apply `updates`, stamp the changed rows with `revision`, and return their count.

        Unless `from_entries`, the values only fill in attributes that the item's entry does not define.
        """
        item_ids, values = list(updates), list(updates.values())
        rows = self._add_rows(item_ids)
        is_changed = self._merge_updates(rows, values, from_entries, dry_run=False)
        if not is_changed.any():
            return 0
        rows, values = rows[is_changed], list(compress(values, is_changed))
        self._ensure_writable()
        statuses = np.array([update.status for update in values], np.uint8)
        self.status_counts += np.bincount(statuses, minlength=LISTED + 1)
        self.status_counts -= np.bincount(self.statuses[rows], minlength=LISTED + 1)
        self.statuses[rows], self.revisions[rows] = statuses, revision
        self.unavailable[rows] = [update.is_unavailable for update in values]
        self.stamps[rows[statuses == DELETED]] = revision
        if 2 * self.status_counts[ABSENT] > len(self) + _MIN_ABSENT_ROWS:
            self._compact_rows()
        return len(rows)

    def find_changes(self, updates: Mapping[str, ItemUpdate]) -> Array:
        """Return a mask of the entry `updates` that `write_updates` would count as changes."""
        return self._merge_updates(self.find_rows(list(updates)), list(updates.values()), True, dry_run=True)

    def set_stamps(self, rows: Array, stamps: Array) -> None:
        self.stamps = ensure_writable(self.stamps, 0)
        self.stamps[rows] = stamps

    def _ensure_writable(self) -> None:
        for name in _ROW_ARRAYS:
            setattr(self, name, ensure_writable(getattr(self, name), len(self)))

    def _add_rows(self, item_ids: list[str]) -> Array:
        """Return the rows of the distinct `item_ids`. A new id gets a row with the status `ABSENT`."""
        previous_count = len(self)
        rows = self.ids.add_names(item_ids)
        if len(self) > previous_count:
            self._ensure_writable()
            for column in (*self.attributes.columns.values(), self.aliases):
                column.ensure_capacity(len(self))
            is_new = rows >= previous_count
            self.id_hashes[rows[is_new]] = [
                zlib.crc32(item_id.encode(errors="surrogatepass")) for item_id in compress(item_ids, is_new)
            ]
            self.status_counts[ABSENT] += len(self) - previous_count
        return rows

    def _merge_updates(
        self, rows: Array, updates: list[ItemUpdate], from_entries: bool, dry_run: bool
    ) -> Array:
        """Write the values of `updates` unless `dry_run`, and return a mask of the rows whose state differs."""
        cells: defaultdict[str, _Cells] = defaultdict(lambda: ([], []))
        for position, update in enumerate(updates):
            for name, value in update.attributes.items():
                positions, values = cells[name]
                positions.append(position)
                values.append(value)
        is_changed = self.statuses[rows] != [update.status for update in updates]
        is_changed |= self.unavailable[rows] != [update.is_unavailable for update in updates]
        clear = np.array([update.clear for update in updates], np.uint8) * (self.statuses[rows] > DELETED)
        for name, (positions, values) in cells.items():
            if name not in self.attributes.columns:
                has_value = [value not in (None, "", []) for value in values]
                if dry_run:
                    is_changed[positions] |= has_value
                elif any(has_value):
                    self.attributes.try_add_column(name, len(self), from_entries, sum(has_value))
        must_clear = clear.any()
        for name, column in self.attributes.columns.items():
            if must_clear or name in cells:
                is_changed |= _merge_cells(column, rows, clear, cells[name], from_entries, dry_run)
        positions = [position for position, update in enumerate(updates) if update.aliases is not None]
        if positions:
            aliases: list[AttributeValue] = [list(updates[position].aliases or ()) for position in positions]
            is_changed |= _merge_cells(self.aliases, rows, clear * 0, (positions, aliases), True, dry_run)
        return is_changed

    def _compact_rows(self) -> None:
        rows = np.append(UNKNOWN_ROW, np.flatnonzero(self.statuses != ABSENT))
        for name in _ROW_ARRAYS:
            setattr(self, name, getattr(self, name)[rows])
        for column in (*self.attributes.columns.values(), self.aliases):
            column.select_rows(rows)
        self.ids, self.status_counts[ABSENT] = IdTable(self.ids.get_names(rows)), 1


def _merge_cells(
    column: CatalogColumn, rows: Array, clear: Array, cells: _Cells, from_entries: bool, dry_run: bool
) -> Array:
    """Clear and set the values of `rows` in `column`, unless `dry_run`. Return a mask of the changed rows."""
    old_codes, was_from_entry = column.codes[rows], column.is_from_entry[rows]
    positions, values = np.array(cells[0], np.intp), cells[1]
    if not from_entries and (is_defined := was_from_entry[positions]).any():
        positions, values = positions[~is_defined], list(compress(values, ~is_defined))
    is_cleared = (clear == CLEAR_ALL_VALUES) | ((clear == CLEAR_ENTRY_VALUES) & was_from_entry)
    codes, is_from_entry = np.where(is_cleared, MISSING, old_codes), was_from_entry & ~is_cleared
    keys, dictionary = column.encode_keys(values), column.dictionary
    codes[positions] = dictionary.keys.find_indices(keys) if dry_run else dictionary.add_keys(keys)
    is_from_entry[positions] = from_entries
    is_changed = (codes != old_codes) | ((is_from_entry != was_from_entry) & (codes != MISSING))
    if not dry_run and (is_written := is_changed | (is_from_entry != was_from_entry)).any():
        column.set_codes(rows[is_written], codes[is_written], is_from_entry[is_written])
    return is_changed
