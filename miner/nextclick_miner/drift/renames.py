"""Detects attribute values renamed in the catalogue, and rewrites keys to the new names."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import compress
from operator import ne

import numpy as np

from nextclick_miner.drift.metadata import Describer, to_value_tuple
from nextclick_miner.graphlets.enumeration import MASK
from nextclick_miner.graphlets.shapes import BIT, MAX_NODES, PAIRS
from nextclick_miner.id_index import IdIndex
from nextclick_miner.storage.blocks import Value

# A rename must cover this fraction of both the old value's items and the new value's items.
_MIN_OVERLAP = 0.9
_MAX_FORMER_VALUES = 10_000


class ItemValues:
    """Each item's value of one attribute at its last view."""

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute
        self.known: dict[str, Value] = {}
        # The previous value of each recently changed item. A feed may rename a value over several messages.
        self.former: dict[str, Value] = {}

    def detect_renames(
        self, item_ids: Sequence[str], values: Sequence[Value], describer: Describer
    ) -> dict[str, str]:
        """Record the `values` of the viewed `item_ids`. Return a mapping of old to new names for renamed values."""
        differing = map(ne, map(self.known.get, item_ids), values)
        viewed = dict(compress(zip(item_ids, values, strict=True), differing))
        changed = {item: self.known[item] for item, value in viewed.items() if value and self.known.get(item)}
        self.known |= viewed
        if not changed:
            return {}
        self.former = changed | self.former
        items = list(self.known)
        current = describer.get_values(self.attribute, items)
        renames = _infer_renames(Counter(zip((self.known | self.former).values(), current, strict=True)))
        if renames:
            self.known = dict(zip(items, current, strict=True))
        if renames or len(self.former) > _MAX_FORMER_VALUES:
            self.former = {}
        return renames

    def retain_items(self, item_ids: Container[str]) -> None:
        self.known = {item: value for item, value in self.known.items() if item in item_ids}
        self.former = {}


def _infer_renames(changes: Mapping[tuple[Value, Value], int]) -> dict[str, str]:
    """Infer renames from `changes`, the item count of each (previous value, current value) pair."""
    old_counts: Counter[str] = Counter()
    new_counts: Counter[str] = Counter()
    moves: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (before, current), items in changes.items():
        if before and current:
            earlier, later = set(to_value_tuple(before)), set(to_value_tuple(current))
            old_counts.update(dict.fromkeys(earlier, items))
            new_counts.update(dict.fromkeys(later, items))
            for value in earlier - later:
                moves[value].update(dict.fromkeys(later - earlier, items))
    renames: dict[str, str] = {}
    for old in sorted(moves):
        candidates = {
            new
            for new, items in moves[old].items()
            if items >= _MIN_OVERLAP * max(old_counts[old], new_counts[new])
        }
        # Two values with identical item sets match each other's new names, so assign each new name once.
        if candidates := candidates.difference(renames.values()):
            renames[old] = min(candidates)
    return renames


def rename_keys(
    rows: np.ndarray, labels: IdIndex, renames: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` with renamed keys, and the indices of the rows that did not already contain a new name."""
    old, new = labels.add_names(list(renames)), labels.add_names(list(renames.values()))
    kept = np.flatnonzero(~np.isin(rows[:, :MASK], new).any(axis=1))
    index_map = np.append(np.arange(len(labels)), -1)
    index_map[old] = new
    nodes = index_map[rows[:, :MASK]]
    # A key's values are sorted, so a rename permutes the slots and the edge mask.
    rank_of = np.append(np.argsort(np.argsort(np.array(labels.names, object))), len(labels))
    order = np.argsort(rank_of[nodes], axis=1, kind="stable")
    slots = np.argsort(order, axis=1)
    renamed = rows.copy()
    renamed[:, :MAX_NODES] = np.take_along_axis(nodes, order, axis=1)
    renamed[:, MASK] = sum(
        (rows[:, MASK] >> bit & 1) * BIT[slots[:, first], slots[:, second]]
        for bit, (first, second) in enumerate(PAIRS)
    )
    return renamed, kept
