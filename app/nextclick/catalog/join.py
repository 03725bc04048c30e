"""An incrementally updated join between two growing sets of ids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nextclick.catalog.arrays import ensure_writable
from nextclick_online_model.arrays import Array
from nextclick_online_model.data.id_table import IdTable

if TYPE_CHECKING:
    from nextclick.versions.serving_model import ServingModel


class IdJoin:
    """For each index of a source, the index of its id in a `target` table, or 0."""

    def __init__(self) -> None:
        self._indices = np.zeros(0, np.int32)
        # The source's indices that had no id at the last update. A model reuses them.
        self._free_indices = np.zeros(0, np.intp)
        self._source: object = None
        self._target: IdTable | None = None
        self._generation = self._source_count = self._target_count = 0

    def join_model(self, version: ServingModel, target: IdTable) -> Array:
        live = version.vocabulary.live
        if self._reset_if_replaced(version, target, version.eviction_count, len(live)):
            self._free_indices = np.flatnonzero(~live)
        is_reused = live[self._free_indices]
        added = np.append(self._free_indices[is_reused], np.arange(self._source_count, len(live)))
        self._free_indices = self._free_indices[~is_reused]
        return self._extend(
            added, version.get_item_ids(added).tolist(), len(live), version.find_items, target
        )

    def join_table(self, source: IdTable, target: IdTable) -> Array:
        self._reset_if_replaced(source, target, 0, len(source))
        added = np.arange(self._source_count, len(source))
        return self._extend(added, source.get_names(added), len(source), source.find_indices, target)

    def _reset_if_replaced(self, source: object, target: IdTable, generation: int, source_count: int) -> bool:
        if source is self._source and target is self._target and generation == self._generation:
            return False
        self._source, self._target, self._generation = source, target, generation
        self._indices, self._source_count, self._target_count = (
            np.zeros(source_count, np.int32),
            source_count,
            0,
        )
        return True

    def _extend(
        self,
        added: Array,
        added_ids: list[str],
        source_count: int,
        find_in_source: Callable[[Sequence[str]], Array],
        target: IdTable,
    ) -> Array:
        """Look up the source's `added` ids in `target`, and the new ids of `target` in the source."""
        if len(added):
            self._indices = ensure_writable(self._indices, source_count)
            self._indices[added] = np.maximum(target.find_indices(added_ids), 0)
        if len(target) > max(start := self._target_count, 1):
            # A whole table is looked up without decoding it.
            found = find_in_source(target[start:] if start else target)
            self._indices[found[found >= 0]] = start + np.flatnonzero(found >= 0)
        self._source_count, self._target_count = source_count, len(target)
        return self._indices[:source_count]
