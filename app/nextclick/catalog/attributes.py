"""The catalogue's columns by name, the mined selection, and display names."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nextclick.catalog.column import CatalogColumn
from nextclick.catalog.names import Role, find_name_by_role
from nextclick.catalog.selection import AttributeSelection, select_attributes
from nextclick.settings.catalog import CatalogSettings
from nextclick_online_model.arrays import Array, StateDict
from nextclick_streams.mapping.values import MAX_ATTRIBUTES, normalize_attribute_name

# Names that only clicks have used. They do not count against `MAX_ATTRIBUTES`.
MAX_CLICK_ATTRIBUTES = 50
# A feed may replace all `MAX_ATTRIBUTES` names, and the old ones remain until its last entry is applied.
_MAX_ENTRY_COLUMNS = 2 * MAX_ATTRIBUTES
# Selection scans every column, so it reruns only after this fraction of the items has changed.
_RESELECTION_FRACTION = 0.02


class _ColumnSignature(NamedTuple):
    """The column properties whose change triggers an immediate reselection."""

    has_multiple_items: bool
    has_multiple_values: bool
    # (`is_numeric`, `decimal_mark`) of the column.
    number_format: tuple[bool, str]

    @classmethod
    def from_column(cls, column: CatalogColumn) -> _ColumnSignature:
        return cls(column.item_count > 1, column.distinct_count > 1, (column.is_numeric, column.decimal_mark))


class AttributeStore:
    def __init__(self, settings: CatalogSettings, mined: Iterable[str] = ()) -> None:
        self._settings = settings
        self.columns: dict[str, CatalogColumn] = {}
        self.selection = AttributeSelection(list(mined), {}, {}, set())
        self.dropped_value_count = 0
        self._changes_since_selection = 0
        self._signatures: dict[str, _ColumnSignature] = {}
        self._rounded_attributes: set[str] = set()
        # Caches that every change clears. For a code attribute: the text code of each code's label.
        self._label_codes: dict[str, Array] = {}
        self._names_by_role: dict[Role, str | None] = {}

    def find_column(self, attribute: str) -> CatalogColumn | None:
        # File headers are normalised to lower case, but users copy the original spelling into settings.
        return self.columns.get(attribute) or self.columns.get(normalize_attribute_name(attribute))

    def get_entry_names(self) -> list[str]:
        """Return the attribute names that any entry has a value for."""
        return [name for name, column in self.columns.items() if column.entry_item_count]

    def add_column(self, name: str, state: StateDict | None = None) -> CatalogColumn:
        numeric = dict.fromkeys(map(normalize_attribute_name, self._settings.numeric), True)
        numeric |= dict.fromkeys(map(normalize_attribute_name, self._settings.categorical), False)
        column = CatalogColumn(name, numeric.get(normalize_attribute_name(name)), state)
        # Replaced, not mutated, since other threads may iterate over it.
        self.columns = self.columns | {name: column}
        return column

    def try_add_column(self, name: str, row_count: int, from_entries: bool, value_count: int) -> None:
        """Add column `name`. At the limit for entries or for clicks, count `value_count` values as dropped."""
        click_column_count = len(self.columns) - len(self.get_entry_names())
        if (
            len(self.columns) < _MAX_ENTRY_COLUMNS + MAX_CLICK_ATTRIBUTES
            if from_entries
            else click_column_count < MAX_CLICK_ATTRIBUTES
        ):
            self.add_column(name).ensure_capacity(row_count)
        else:
            self.dropped_value_count += value_count

    def update_selection(self, change_count: int, item_count: int) -> bool:
        """Reselect the mined attributes if due. Return whether the mined values of unchanged items may differ."""
        self._rounded_attributes.update(
            name for name, column in self.columns.items() if column.has_rounded_ids
        )
        columns = self.columns = {name: column for name, column in self.columns.items() if column.item_count}
        self._label_codes = {}
        signatures = {name: _ColumnSignature.from_column(column) for name, column in columns.items()}
        self._changes_since_selection += change_count
        if (
            signatures == self._signatures
            and self._changes_since_selection < _RESELECTION_FRACTION * item_count
        ):
            return False
        format_changed = any(
            self._signatures.get(name, signature).number_format != signature.number_format
            for name, signature in signatures.items()
        )
        previous_mined = self.selection.mined
        self.selection = select_attributes(columns, item_count, self._settings.attributes, previous_mined)
        self._signatures, self._changes_since_selection, self._names_by_role = signatures, 0, {}
        return format_changed or self.selection.mined != previous_mined

    def find_by_role(self, role: Role) -> str | None:
        names_by_role = self._names_by_role
        if role not in names_by_role:
            name = find_name_by_role(role, self.columns)
            names_by_role[role] = name and self.selection.label_attributes.get(name, name)
        return names_by_role[role]

    def get_display_name(self, attribute: str, value: str) -> str:
        codes = self.columns.get(attribute)
        labels = self.columns.get(self.selection.label_attributes.get(attribute, ""))
        if codes is None or labels is None or (code := codes.dictionary.keys.find_index(value)) < 0:
            return value
        if (label_codes := self._label_codes.get(attribute)) is None:
            rows = np.flatnonzero(labels.codes[: len(codes.codes)])
            label_codes = self._label_codes[attribute] = np.zeros(len(codes.dictionary), np.int32)
            label_codes[codes.get_first_text_codes(rows)] = labels.get_first_text_codes(rows)
        return (
            labels.dictionary.keys[label_codes[code]]
            if code < len(label_codes) and label_codes[code]
            else value
        )

    def get_missing_name_notes(self) -> list[str]:
        """Return a note for each name in the `[catalog]` settings that no item has."""
        return [
            f"No item has {name!r}, which catalog.{key} names. {self.describe_names()}"
            for key in ("attributes", "numeric", "categorical")
            for name in getattr(self._settings, key) or ()
            if not self.find_column(name)
        ]

    def describe_names(self) -> str:
        names = sorted(self.columns)
        return f"The attributes are: {', '.join(names)}." if names else "The catalogue has no attributes."

    def get_notes(self) -> list[str]:
        notes = [
            f"{name!r} is an amount, and is mined in buckets."
            for name in self.selection.mined
            if self.columns[name].is_numeric
        ]
        notes += self.get_missing_name_notes()
        notes += [
            f"{name!r} is not mined: {reason}. Rules can use it; catalog.attributes overrules."
            for name, reason in sorted(self.selection.reasons.items())
        ]
        notes += [
            f"Values of {name!r} like 2.05E+18 were dropped: a spreadsheet rounded them. Export ids as text."
            for name in sorted(self._rounded_attributes)
        ]
        if self.dropped_value_count:
            notes.append(
                f"{self.dropped_value_count:,} values were dropped: the catalogue holds {MAX_ATTRIBUTES} attribute "
                f"names from entries, {MAX_CLICK_ATTRIBUTES} more from clicks, and catalog.max_described_items "
                "items that have no entry."
            )
        return notes
