"""An index from visitor ids to the records that contain them, so that deleting a visitor scans no table."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

_MIN_REBUILD_INTERVAL = 1000


class OwnerIndex[K, V]:
    """Indexes `records` by `get_ids(record)`. Removals need no call: lookups skip stale keys until a rebuild.

    It costs nothing until `enable_index` or the first lookup, since a replay deletes no visitor.
    """

    def __init__(self, records: Mapping[K, V], get_ids: Callable[[K, V], Collection[str | None]]) -> None:
        self._records, self._get_ids = records, get_ids
        self._keys_by_id: dict[str, list[K]] = {}
        self._additions_left: int | None = None  # until the next rebuild

    def enable_index(self) -> None:
        if self._additions_left is None:
            self._rebuild_index()

    def add_key(self, key: K) -> None:
        """Index the record at `key`. Call this after inserting the record, or after adding an id to it."""
        if self._additions_left:
            self._additions_left -= 1
            self._index_records([(key, self._records[key])])
        elif self._additions_left == 0:
            self._rebuild_index()

    def find_keys(self, ids: Set[str]) -> list[K]:
        """Return the keys of the records that contain any of `ids`, sorted, so that restarts do not reorder them."""
        self.enable_index()
        keys: set[Any] = {
            key for owner in ids for key in self._keys_by_id.get(owner, ()) if key in self._records
        }
        return sorted(key for key in keys if not ids.isdisjoint(self._get_ids(key, self._records[key])))

    def _rebuild_index(self) -> None:
        self._keys_by_id = {}
        self._additions_left = 2 * len(self._records) + _MIN_REBUILD_INTERVAL
        self._index_records(self._records.items())

    def _index_records(self, records: Iterable[tuple[K, V]]) -> None:
        keys_by_id, get_ids = self._keys_by_id, self._get_ids
        for key, record in records:
            for owner in get_ids(key, record):
                if owner:
                    keys_by_id.setdefault(owner, []).append(key)


def sort_in_place[K, V](records: dict[K, V], get_time: Callable[[V], int]) -> None:
    """Stably sort `records` by `get_time`, keeping the object that an `OwnerIndex` refers to."""
    ordered = sorted(records.items(), key=lambda pair: get_time(pair[1]))
    records.clear()
    records.update(ordered)
