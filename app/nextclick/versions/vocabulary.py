"""Maps opaque string ids to the dense indices that models use."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.versions.features import build_value_names, extract_feature_names
from nextclick_miner.id_index import IdIndex
from nextclick_online_model.arrays import (
    Array,
    StateDict,
    compute_unique,
    extract_state_dict,
    grow_array,
    pad_spare_rows,
    prefix_state_dicts,
)
from nextclick_online_model.data.id_table import IdTable
from nextclick_online_model.settings import MAX_ATTRIBUTES


class Vocabulary:
    """The clicked and catalogued items, with their attribute values and features.

    An attribute keeps its column index while it is mined, because models hold weights per column.

    Loaded ids stay in an `IdTable`, which needs no decoding, until training needs the faster `IdIndex`.
    """

    def __init__(self, with_features: bool = True) -> None:
        self.items: IdIndex | IdTable = IdIndex()
        self.values: IdIndex | IdTable = IdIndex()
        self.attributes = IdIndex()
        self.revision = self.eviction_count = 0
        # The number of indices outside `live`.
        self.free_count = 0
        self._with_features = with_features
        # The catalogue revisions at which item indices and item features were last updated.
        self._indexed_revision = self._features_revision = -1
        self._item_values = np.empty((0, 0), np.int32)
        self._item_features = np.empty((0, 0), np.int32)
        self._last_seen = np.empty(0, np.int64)
        # Ids by index, then None for index -1. `_is_decoded` masks the ids already read from an `IdTable`.
        self._ids = np.empty(1, object)
        self._is_decoded: Array | None = None
        self._live = np.empty(0, np.bool_)
        self._clicked = np.empty(0, np.bool_)
        self._refresh_views()

    def _refresh_views(self) -> None:
        """Slice the public arrays to the item count.

        `live` masks the indices in use, and `clicked` those with clicks.
        """
        count = len(self.items)
        self.item_values, self.item_features = self._item_values[:count], self._item_features[:count]
        self.live, self.clicked = self._live[:count], self._clicked[:count]

    def find_items(self, item_ids: Sequence[str]) -> Array:
        return self.items.find_indices(item_ids)

    def get_ids(self, items: Array, unlearned_ids: Sequence[str] = ()) -> Array:
        """Return the ids of `items`, with None for -1. Indices from the item count on refer to `unlearned_ids`."""
        if unlearned_ids:
            is_new = items >= len(self.items)
            ids = self.get_ids(np.where(is_new, -1, items))
            ids[is_new] = np.array(unlearned_ids, object)[items[is_new] - len(self.items)]
            return ids
        if self._is_decoded is not None and 0 in (is_decoded := self._is_decoded.take(items)).tobytes():
            assert isinstance(self.items, IdTable)
            missing = items[~is_decoded & (items >= 0)]
            self._ids[missing], self._is_decoded[missing] = self.items.get_names(missing), True
        return self._ids.take(items)

    def _decode_names(self) -> tuple[IdIndex, IdIndex]:
        """Convert `items` and `values` to indexes that support eviction, and return them."""
        if isinstance(self.items, IdTable) or isinstance(self.values, IdTable):
            self.items, self.values = IdIndex(self.items.names), IdIndex(self.values.names)
            self._ids[: len(self.items)], self._is_decoded = self.items.names, None
            self._refresh_views()
        return self.items, self.values

    def is_new(self, item_ids: Sequence[str]) -> Array:
        """Return a mask of the `item_ids` that have no learned click."""
        indices = self.items.find_indices(item_ids)
        new = indices < 0
        new[~new] = ~self.clicked[indices[~new]]
        return new

    def add_clicked_items(self, item_ids: Sequence[str], timestamp: int, catalog: Catalog) -> Array:
        """Mark `item_ids` as clicked at `timestamp`, and return their indices."""
        self.sync_catalog(catalog)
        indices, _ = self._assign_indices(item_ids)
        self._last_seen[indices] = timestamp
        if not self._clicked[indices].all():
            self._clicked[indices] = True
            self.revision += 1
        return indices

    def is_stale(self, catalog: Catalog) -> bool:
        return self._indexed_revision != catalog.revision

    def add_catalog_items(self, catalog: Catalog) -> Array:
        """Update the features of catalogue items without clicks, and return their indices.

        Clicked items are unchanged.
        """
        if not self.clicked.any():
            return self.sync_catalog(catalog)
        changed = self._get_changed_ids(catalog, self._indexed_revision)
        indices, new = self._index_catalog_items(catalog, changed)
        stale = new if changed is None else indices[~self._clicked[indices]]
        self._update_features(stale, catalog)
        return stale

    def encode_values(self, item_ids: Sequence[str], catalog: Catalog, *, add: bool = False) -> Array:
        """Return value indices of shape [items, attributes], with -1 for a missing or unknown value."""
        values = np.full((len(item_ids), len(self.attributes)), -1, np.int32)
        for attribute, column in self.attributes.indices.items():
            codes, labels = catalog.encode_mined_values(item_ids, attribute)
            known = np.flatnonzero(codes >= 0)
            names = build_value_names(attribute, map(labels.__getitem__, codes[known].tolist()))
            values[known, column] = self.values.add_names(names) if add else self.values.find_indices(names)
        return values

    def find_idle_items(self, now: int, idle_ms: int) -> Array:
        """Return the indices of items unseen for `idle_ms`.

        A gap in all traffic, such as between an old export and live clicks, counts for at most `idle_ms // 4`.
        """
        last_seen = self._last_seen[: len(self.items)]
        last_seen += max(now - int(last_seen.max(initial=0)) - idle_ms // 4, 0)
        return np.flatnonzero(self.live & (last_seen < now - idle_ms))

    def evict_items(self, items: Array) -> Array:
        """Free the indices `items` and the values that no other item uses. Return all free value indices."""
        item_index, value_index = self._decode_names()
        item_index.release_indices(items)
        self.eviction_count += 1
        self._live[items] = self._clicked[items] = False
        self._ids[items], self._item_values[items], self._item_features[items] = None, -1, -1
        self.free_count = len(self.live) - int(np.count_nonzero(self.live))
        value_index.retain_indices(self.item_values, self.item_features)
        self.revision += 1
        return np.flatnonzero([not name for name in self.values.names])

    def get_state_dict(self) -> StateDict:
        tables = {
            name: (index if isinstance(index, IdTable) else IdTable(index.names)).get_state_dict()
            for name, index in (("items", self.items), ("values", self.values))
        }
        return prefix_state_dicts(**tables) | {
            "item_values": pad_spare_rows(self.item_values, -1),
            "item_features": pad_spare_rows(self.item_features, -1),
            "clicked": pad_spare_rows(self.clicked),
            "live": pad_spare_rows(self.live),
            "last_seen": self._last_seen[: len(self.items)],
        }

    def load_state_dict(self, names: dict[str, list[str]], state: StateDict) -> None:
        self.attributes, self._item_values = IdIndex(names["attributes"]), state["item_values"]
        if "items" in names:  # Formats 1 and 2.
            self.items, self.values = IdTable(names["items"]), IdTable(names["values"])
            self._live = np.array(names["items"], object) != ""
        else:
            self.items = IdTable.from_state_dict(extract_state_dict(state, "items"))
            self.values = IdTable.from_state_dict(extract_state_dict(state, "values"))
            self._live = state["live"]
        capacity = len(self._live)
        self._last_seen = state.get("last_seen", np.zeros(capacity, np.int64))
        self._ids, self._is_decoded = np.empty(capacity + 1, object), np.zeros(capacity + 1, np.bool_)
        self._is_decoded[-1] = True
        # Format 1 indexed only clicked items, and had no features.
        self._clicked = state["clicked"] if "clicked" in state else self._live.copy()
        self._item_features = state.get("item_features", np.empty((capacity, 0), np.int32))
        self._refresh_views()
        self.free_count = len(self.live) - int(np.count_nonzero(self.live))

    @staticmethod
    def _get_changed_ids(catalog: Catalog, revision: int) -> list[str] | None:
        changed = catalog.get_changed_items(revision) if revision >= 0 else None
        return None if changed is None else sorted(changed)

    def sync_catalog(self, catalog: Catalog) -> Array:
        """Index all items that changed in `catalog`, update their features, and return their indices."""
        self._decode_names()
        changed = self._get_changed_ids(catalog, self._features_revision)
        self._features_revision = catalog.revision
        self._index_catalog_items(catalog, changed)
        if changed is None:
            mined = catalog.attributes[:MAX_ATTRIBUTES]
            self.attributes.retain_indices(self.attributes.find_indices(mined))
            self.attributes.add_names(mined)
            self._item_values = np.full((len(self._live), len(self.attributes)), -1, np.int32)
            self._item_features = np.empty((len(self._live), 0), np.int32)
            self._refresh_views()
        stale = np.flatnonzero(self.live) if changed is None else self.items.find_indices(changed)
        stale = stale[stale >= 0]
        self._update_features(stale, catalog)
        return stale

    def _index_catalog_items(self, catalog: Catalog, changed: list[str] | None) -> tuple[Array, Array]:
        self._indexed_revision = catalog.revision
        if changed is None:
            rows = catalog.listed_rows
            return self._assign_indices(
                catalog.id_table.get_names(rows[self.find_items(catalog.id_table)[rows] < 0])
            )
        return self._assign_indices(catalog.select_existing_ids(changed))

    def _assign_indices(self, item_ids: Sequence[str]) -> tuple[Array, Array]:
        """Return the indices of `item_ids`, and the subset that was newly assigned."""
        previous_count = len(self.items)
        indices = self.items.add_names(item_ids)
        count = len(self.items)
        self._live = grow_array(self._live, count)
        new = indices[~self._live[indices]]
        if not len(new):
            return indices, new
        self._item_values, self._item_features = (
            grow_array(table, count, -1) for table in (self._item_values, self._item_features)
        )
        self._last_seen, self._clicked = grow_array(self._last_seen, count), grow_array(self._clicked, count)
        self._ids = grow_array(self._ids, count + 1, None)
        if self._is_decoded is not None:
            self._is_decoded = grow_array(self._is_decoded, count + 1)
        new = compute_unique(new)
        self._ids[new] = [self.items.names[index] for index in new.tolist()]
        self._live[new], self._last_seen[new] = True, self._last_seen.max()
        self.free_count -= len(new) - (count - previous_count)
        self.revision += 1
        self._refresh_views()
        return indices, new

    def _update_features(self, items: Array, catalog: Catalog) -> None:
        if not len(items):
            return
        item_ids = self.get_ids(items).tolist()
        self._item_values[items] = self.encode_values(item_ids, catalog, add=True)
        features = (
            extract_feature_names(item_ids, catalog, self.attributes.names) if self._with_features else []
        )
        lengths = np.array([len(item_features) for item_features in features] or [0] * len(items))
        if (missing := lengths.max() - self._item_features.shape[1]) > 0:
            self._item_features = np.pad(self._item_features, ((0, 0), (0, missing)), constant_values=-1)
            self._refresh_views()
        table = np.full((len(items), self._item_features.shape[1]), -1, np.int32)
        table[np.arange(table.shape[1]) < lengths[:, None]] = self.values.add_names(
            list(chain.from_iterable(features))
        )
        self._item_features[items] = table
