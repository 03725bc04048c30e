"""Exploration: assigns a small fraction of list positions to items without clicks."""

import zlib
from functools import cached_property

import numpy as np

from nextclick.catalog.index import CatalogIndex
from nextclick.catalog.updates import LISTED
from nextclick_online_model.arrays import Array
from nextclick_streams.events import Context

EXPLORATION_REASON = "exploring: too few clicks to judge"
# In a shorter list, one position is too large a fraction to spend on exploration.
MIN_EXPLORATION_LIST_LENGTH = 5
_HASH_MULTIPLIER, _HASH_RANGE = 2_654_435_761, 2**32


def draw_exploration_seed(context: Context, rate: float) -> int | None:
    """Return a pseudo-random seed for a fraction `rate` of contexts, and None for the rest.

    The seed is a hash of `context`, so equal requests get equal responses.
    """
    items = context.items or context.history.items
    if not items:
        return None
    seed = (
        zlib.crc32(items[-1].encode(), zlib.crc32(items[0].encode(), len(items)))
        * _HASH_MULTIPLIER
        % _HASH_RANGE
    )
    return seed if seed < rate * _HASH_RANGE else None


class ColdStartItems:
    """The items in `allowed_rows` that have a catalogue entry and no clicks."""

    def __init__(self, allowed_rows: Array, index: CatalogIndex) -> None:
        self._index, self._table = index, index.catalog.table
        self._mask = allowed_rows & (self._table.statuses[: len(allowed_rows)] == LISTED)
        if index.version is not None:
            self._mask[index.rows[index.version.clicked]] = False
        if index.is_alias is not None:
            self._mask[index.alias_rows] = False
        self._rows = np.flatnonzero(self._mask)

    def __contains__(self, item_id: str) -> bool:
        return bool(len(self._rows) and self._mask[self._table.get_row(item_id)])

    @cached_property
    def _id_hashes(self) -> Array:
        return self._table.id_hashes.take(self._rows)

    def sample_item(self, context: Context, seed: int) -> str | None:
        """Select an item by `seed`, from the last click's category if it has any, else from all."""
        if not len(self._rows):
            return None
        table, latest = self._table, (context.items or context.history.items)[-1]
        rows = self._index.get_category_rows(table.get_row(latest))
        rows = rows[self._mask.take(rows)] if len(rows) < len(self._mask) else rows[:0]
        rows, hashes = (rows, table.id_hashes.take(rows)) if len(rows) else (self._rows, self._id_hashes)
        return str(table.ids[rows[((hashes ^ np.uint32(seed)) * np.uint32(_HASH_MULTIPLIER)).argmin()]])
