"""A read-only set over the catalogue's rows, for callers that work with string ids."""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import numpy as np

from nextclick.catalog.items import ItemTable
from nextclick_online_model.arrays import Array


class ItemIdSet(Set[str]):
    """The ids of the rows for which `predicate`, which takes a row or a slice of rows, is true."""

    def __init__(self, table: ItemTable, predicate: Callable[[Any], Array]) -> None:
        self._table, self._predicate = table, predicate

    @classmethod
    def _from_iterable(cls, item_ids: Iterable[Any]) -> set[Any]:
        return set(item_ids)

    def __contains__(self, item_id: object) -> bool:
        return isinstance(item_id, str) and bool(self._predicate(self._table.get_row(item_id)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.ids.get_names(self._find_rows()))

    def __len__(self) -> int:
        return len(self._find_rows())

    def _find_rows(self) -> Array:
        return np.flatnonzero(self._predicate(slice(len(self._table))))
