"""The item catalogue: the read side of `CatalogStore`."""

from collections.abc import Iterable, Sequence, Set
from itertools import batched, compress

import numpy as np

from nextclick.catalog.arrays import build_mask
from nextclick.catalog.column import MAX_MINED_VALUES, CatalogColumn
from nextclick.catalog.join import IdJoin
from nextclick.catalog.names import GROUP_ID, Role
from nextclick.catalog.store import CatalogStore
from nextclick.catalog.updates import CLICK_ONLY, DELETED, LISTED, PARTIAL_ONLY
from nextclick.catalog.views import ItemIdSet
from nextclick.settings.catalog import CatalogSettings
from nextclick_online_model.arrays import Array
from nextclick_online_model.data.id_table import IdTable
from nextclick_streams.events import COMPLETE_MARKER_ID, AttributeValue, CatalogEntry, Click, replace_item_id

Attributes = dict[str, AttributeValue]


class Catalog(CatalogStore):
    """Holds each item's entry. Clicks can add attributes that the entry does not define."""

    def __init__(self, settings: CatalogSettings | None = None) -> None:
        super().__init__(settings)
        # (revision, `group_codes`, `available_mask`)
        self._row_states: tuple[int, Array | None, Array] | None = None
        self._parent_join = IdJoin()

    # Items

    def get_item_ids(self) -> Set[str]:
        """Return all item ids, with or without a catalogue entry."""
        table = self.table
        return ItemIdSet(table, lambda rows: table.statuses[rows] > DELETED)

    def select_existing_ids(self, item_ids: list[str]) -> list[str]:
        """Return those of `item_ids` that are in `get_item_ids`, with one batch lookup."""
        return list(compress(item_ids, self.table.statuses[self.table.find_rows(item_ids)] > DELETED))

    @property
    def id_table(self) -> IdTable:
        """The id of each row. Rows outside `listed_rows` are deleted or unused."""
        return self.table.ids

    @property
    def listed_rows(self) -> Array:
        """The rows of `get_item_ids`."""
        return np.flatnonzero(self.table.statuses > DELETED)

    def has_entry(self, item_id: str) -> bool:
        return bool(self.table.statuses[self.table.get_row(item_id)] == LISTED)

    @property
    def entry_count(self) -> int:
        return int(self.table.status_counts[LISTED])

    @property
    def unavailable(self) -> Set[str]:
        """The ids of out-of-stock and deleted items, and of the variants of an unavailable parent."""
        return ItemIdSet(self.table, lambda rows: ~self.available_mask[rows])

    @property
    def available_mask(self) -> Array:
        """By row: the complement of `unavailable`."""
        return self._get_row_states()[2]

    @property
    def group_codes(self) -> Array | None:
        """By row: the code of the item's `group_id`, or 0. A parent has its variants' code. None without groups."""
        return self._get_row_states()[1]

    def resolve_clicks(self, clicks: Sequence[Click]) -> Sequence[Click]:
        """Return `clicks` with each alias replaced by its product's id. Does not mutate them."""
        if not self.table.aliases.item_count:
            return clicks
        item_ids = self.resolve_ids([click.item_id for click in clicks])
        return [
            click if click.item_id == item_id else replace_item_id(click, item_id)
            for click, item_id in zip(clicks, item_ids, strict=True)
        ]

    def get_entry(self, item_id: str) -> CatalogEntry | None:
        """Return the item with the id or alias `item_id`, including the attributes from clicks."""
        (item_id,) = self.resolve_ids([item_id])
        rows = self.table.find_rows([item_id])
        if (status := self.table.statuses[rows[0]]) <= DELETED:
            return None
        is_available = bool(self.available_mask[rows[0]] and (not self.complete or status == LISTED))
        (attributes,) = self._read_attributes(rows, self.table.attributes.columns)
        return CatalogEntry(item_id, attributes, is_available, aliases=self._read_aliases(rows)[0])

    def get_compacted_entries(self, item_ids: Iterable[str] | None = None) -> list[CatalogEntry]:
        """Merge the past entries of each of `item_ids`, or of all items, into the one that a compacted topic retains.

        Omits items that never had an entry.
        """
        table, entries = self.table, []
        for batch in batched(
            [*table.ids, COMPLETE_MARKER_ID] if item_ids is None else item_ids, 10_000, strict=False
        ):
            rows = table.find_rows(batch)
            columns = (
                table.statuses[rows].tolist(),
                (~table.unavailable[rows]).tolist(),
                self._read_aliases(rows),
            )
            attribute_rows = self._read_attributes(rows, table.attributes.columns, from_entries_only=True)
            for item_id, attributes, status, is_available, aliases in zip(
                batch, attribute_rows, *columns, strict=True
            ):
                if item_id == COMPLETE_MARKER_ID or status == DELETED:
                    entries.append(CatalogEntry(item_id, deleted=status == DELETED or not self.complete))
                elif status == PARTIAL_ONLY:
                    entries.append(CatalogEntry(item_id, attributes, partial=True, aliases=aliases))
                elif status == LISTED:
                    entries.append(CatalogEntry(item_id, attributes, is_available, aliases=aliases))
        return entries

    # Values

    def get_fields(self, item_id: str, attributes: Iterable[str]) -> Attributes:
        """Return the original values of those `attributes` that `item_id` has."""
        return self.get_field_rows([item_id], attributes)[0]

    def get_field_rows(self, item_ids: Sequence[str], attributes: Iterable[str]) -> list[Attributes]:
        """Batch form of `get_fields`."""
        return self._read_attributes(self.table.find_rows(item_ids), attributes)

    def get_values(self, item_id: str, attribute: str) -> tuple[str, ...]:
        """Return the distinct values of `attribute` as text."""
        return self.get_value_lists([item_id], attribute)[0]

    def get_value_lists(self, item_ids: Sequence[str], attribute: str) -> list[tuple[str, ...]]:
        """Batch form of `get_values`."""
        if (column := self.find_column(attribute)) is None:
            return [()] * len(item_ids)
        return column.dictionary.get_texts(column.codes[self.table.find_rows(item_ids)])

    def get_title(self, item_id: str) -> str | None:
        return next(iter(self.get_values(item_id, self.find_attribute_by_role("title") or "")), None)

    def encode_mined_values(self, item_ids: Sequence[str], attribute: str) -> tuple[Array, list[str]]:
        """Return (codes, labels): `labels[codes[i]]` is the first value or bucket of item i, and -1 is missing."""
        if (column := self.find_column(attribute)) is None:
            return np.full(len(item_ids), -1, np.int32), []
        return column.encode_mined_values(self.table.find_rows(item_ids))

    def get_mined_labels(self, item_ids: Sequence[str], attribute: str) -> list[str | tuple[str, ...] | None]:
        """Return each item's value or bucket, a sorted tuple if it has several values, or None."""
        if (column := self.find_column(attribute)) is None:
            return [None] * len(item_ids)
        rows = self.table.find_rows(item_ids)
        if column.is_numeric or not column.dictionary.has_lists:
            return [*column.get_mined_labels(column.get_first_text_codes(rows))]
        return [
            tuple(sorted(texts[:MAX_MINED_VALUES])) if len(texts) > 1 else next(iter(texts), None)
            for texts in column.dictionary.get_texts(column.codes[rows])
        ]

    # Attributes

    @property
    def attributes(self) -> list[str]:
        """The names of the mined attributes."""
        return self.table.attributes.selection.mined

    @property
    def all_attributes(self) -> list[str]:
        return sorted(self.table.attributes.columns)

    @property
    def content_attributes(self) -> list[str]:
        """The attributes that describe an item to a model: all but duplicates, links and internal data."""
        return [name for name in self.all_attributes if name not in self.table.attributes.selection.ignored]

    def find_column(self, attribute: str) -> CatalogColumn | None:
        return self.table.attributes.find_column(attribute)

    def find_attribute_by_role(self, role: Role) -> str | None:
        """Return the name of the attribute that has `role`, such as "title", or None."""
        return self.table.attributes.find_by_role(role)

    def get_display_name(self, attribute: str, value: str) -> str:
        """Return the label of code `value` if another attribute stores it, else `value`."""
        return self.table.attributes.get_display_name(attribute, value)

    @property
    def notes(self) -> list[str]:
        return self.table.attributes.get_notes()

    def get_sizes(self) -> dict[str, int]:
        table = self.table
        return {
            "catalog_items": table.item_count,
            "catalog_described_items": int(table.status_counts[CLICK_ONLY]),
            "catalog_deleted_items": int(table.status_counts[DELETED]),
            "catalog_values": sum(column.distinct_count for column in table.attributes.columns.values()),
        }

    def _read_attributes(
        self, rows: Array, names: Iterable[str], from_entries_only: bool = False
    ) -> list[Attributes]:
        attribute_rows: list[Attributes] = [{} for _ in range(len(rows))]
        for name in names:
            if column := self.find_column(name):
                codes = (
                    column.codes[rows] * column.is_from_entry[rows]
                    if from_entries_only
                    else column.codes[rows]
                )
                for attributes, value in zip(
                    attribute_rows, column.dictionary.get_values(codes), strict=True
                ):
                    if value is not None:
                        attributes[name] = value
        return attribute_rows

    def _read_aliases(self, rows: Array) -> list[list[str] | None]:
        aliases = self.table.aliases
        return [list(texts) or None for texts in aliases.dictionary.get_texts(aliases.codes[rows])]

    def _get_row_states(self) -> tuple[int, Array | None, Array]:
        if self._row_states is None or self._row_states[0] != self.revision:
            table, groups = self.table, None
            available = ~table.unavailable[: len(table)]
            if column := self.find_column(GROUP_ID):
                groups = column.get_first_text_codes(slice(len(table)))
                parents = self._parent_join.join_table(column.dictionary.keys, table.ids)
                codes = np.flatnonzero(parents)
                rows = parents[codes]
                # Feeds often use a variant's id as the group's id, and its stock says nothing about the others.
                is_parent = (table.statuses[rows] == LISTED) & (groups[rows] == 0)
                codes, rows = codes[is_parent], rows[is_parent]
                groups[rows] = codes
                if len(hidden_codes := codes[table.unavailable[rows]]):
                    available &= ~build_mask(len(parents), hidden_codes).take(groups)
            self._row_states = self.revision, groups, available
        return self._row_states
