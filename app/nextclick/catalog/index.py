"""Joins the catalogue's rows to a model's item indices."""

from typing import TYPE_CHECKING

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.join import IdJoin
from nextclick.catalog.updates import LISTED
from nextclick_online_model.arrays import Array

if TYPE_CHECKING:
    from nextclick.versions.serving_model import ServingModel

# Without a full feed, the catalogue counts as complete once its entries cover this fraction of the clicks.
MIN_CLICK_COVERAGE = 0.9
# Prior: with this many entries, add as many covered clicks, so that one stray id cannot dominate a small sample.
_COVERAGE_PRIOR = 20
# The most that one visitor adds to an item's visitor count, with a margin for rounding.
_SINGLE_VISITOR_COUNT = 1.001


class CatalogIndex:
    """`rows[item]` is the catalogue row of a model's item index, and for an alias that of its product."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.version: ServingModel | None = None
        # Incremented whenever a cached mask may be stale.
        self.revision = 0
        # Whether only items with an entry are recommended.
        self.complete = False
        self.rows = np.zeros(0, np.int32)
        # The id table that `rows` refers to.
        self.row_ids = catalog.table.ids
        # None, unless the model has learned items under ids that have since become aliases. Then by item
        # index: whether it is an alias. By row: the alias that the model knows better than the product, or -1.
        self.is_alias: Array | None = None
        self.substitute_items = np.zeros(0, np.int32)
        # The catalogue rows of those aliases themselves.
        self.alias_rows = np.zeros(0, np.int32)
        self._row_join, self._alias_join = IdJoin(), IdJoin()
        self.catalog_revision = -1
        self._synced: tuple[int, ...] = ()
        # By row: the code of the first mined attribute. And the rows of each code that has been requested.
        self._categories: Array | None = None
        self._rows_by_category: dict[int, Array] = {}

    def sync_items(self, version: ServingModel | None) -> None:
        """Update to the current catalogue and to `version`."""
        catalog = self.catalog
        state = (
            (catalog.revision,) if version is None else (catalog.revision, version.revision, version.number)
        )
        if state == self._synced and version is self.version:
            return
        if catalog.revision != self.catalog_revision:
            self.catalog_revision, self._categories, self._rows_by_category = catalog.revision, None, {}
        self.version, self._synced, self.is_alias = version, state, None
        if version is not None:
            self.rows, self.row_ids = (
                self._row_join.join_model(version, catalog.table.ids),
                catalog.table.ids,
            )
            if catalog.table.aliases.item_count:
                self._join_aliases(version)
        self.complete = catalog.complete or self._has_click_coverage()
        self.revision += 1

    def find_items(self, item_ids: list[str]) -> Array:
        """Return the item index of each of `item_ids`, or -1."""
        if self.version is None:
            return np.full(len(item_ids), -1, np.int32)
        items = self.version.find_items(item_ids)
        # An embedded learner may have added items since the last sync.
        return np.where(items < len(self.rows), items, -1)

    def get_category_rows(self, row: int) -> Array:
        """Return the rows that share the first mined attribute with `row`. That is the category, if there is one."""
        if self._categories is None:
            catalog, row_count = self.catalog, len(self.catalog.table)
            column = catalog.find_column(catalog.attributes[0]) if catalog.attributes else None
            self._categories = (
                column.get_first_text_codes(slice(row_count)) if column else np.zeros(row_count, bool)
            )
        if (rows := self._rows_by_category.get(category := int(self._categories[row]))) is None:
            rows = self._rows_by_category[category] = np.flatnonzero(self._categories == category)
        return rows

    def _join_aliases(self, version: ServingModel) -> None:
        table = self.catalog.table
        codes = self._alias_join.join_model(version, table.aliases.dictionary.keys)
        items = np.flatnonzero(codes)
        owners = table.aliases.get_owner_rows(codes[items])
        is_alias = (owners > 0) & ~table.is_described(self.rows[items])
        if not is_alias.any():
            return
        items, owners = items[is_alias], owners[is_alias]
        counts, own_rows = version.visitor_counts, self.rows
        self.rows, self.is_alias = own_rows.copy(), np.zeros(len(own_rows), bool)
        self.alias_rows = own_rows[items]
        self.rows[items], self.is_alias[items] = owners, True
        product_counts = np.zeros(len(table))
        product_counts[own_rows] = counts
        items = items[counts[items] > product_counts[owners]]
        items = items[counts[items].argsort(kind="stable")]
        self.substitute_items = np.full(len(table), -1, np.int32)
        self.substitute_items[self.rows[items]] = items

    def _has_click_coverage(self) -> bool:
        """Return whether entries cover `MIN_CLICK_COVERAGE` of the clicks.

        Depends only on the catalogue and the version, so all processes agree. Unavailable items are ignored;
        otherwise out-of-stock entries for bestsellers would count as a complete catalogue.
        """
        catalog = self.catalog
        if self.version is None or not catalog.entry_count:
            return False
        available = catalog.available_mask
        on_sale = available & (catalog.table.statuses[: len(available)] == LISTED)
        counts = self.version.visitor_counts
        items = np.flatnonzero(counts)
        counts, rows = counts[items], self.rows[items]
        counts, is_covered = counts * available[rows], on_sale[rows]
        prior = _COVERAGE_PRIOR if np.count_nonzero(on_sale) >= _COVERAGE_PRIOR else 0
        # The second test ignores each item's first visitor, so no single visitor can lower the coverage.
        for weights in (counts, np.maximum(counts - _SINGLE_VISITOR_COUNT, 0)):
            total, covered = weights.sum(), weights[is_covered].sum()
            if 2 * covered >= total and 0 < covered + prior >= MIN_CLICK_COVERAGE * (total + prior):
                return True
        return False
