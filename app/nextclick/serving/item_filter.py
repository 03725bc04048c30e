"""The visitor-independent part of a policy as arrays, at one revision of the catalogue index."""

from functools import cached_property

import numpy as np

from nextclick.catalog.arrays import build_mask
from nextclick.catalog.index import CatalogIndex
from nextclick.catalog.items import UNKNOWN_ROW
from nextclick.catalog.matching import match_rules, match_values
from nextclick.catalog.updates import ABSENT, LISTED
from nextclick.catalog.values import ITEM_ID, to_text
from nextclick.serving.exploration import ColdStartItems
from nextclick.serving.policy import Policy
from nextclick.serving.selection import ListSelector
from nextclick_online_model.arrays import Array


class ItemFilter:
    """`row_mask` selects the allowed catalogue rows, and `allowed_items` the allowed item indices of the model."""

    def __init__(self, policy: Policy, index: CatalogIndex) -> None:
        self.policy, self.index, self.revision = policy, index, index.revision
        catalog = index.catalog
        resolve_ids = catalog.resolve_ids
        self.candidates = None if policy.candidates is None else dict.fromkeys(resolve_ids(policy.candidates))
        self._blocked = set(resolve_ids(policy.blocked))
        id_sets = [set(resolve_ids(item_ids)) for item_ids in policy.only_ids]
        self._only_ids = set.intersection(*id_sets) if id_sets else None

        self.row_mask = row_mask = catalog.available_mask.copy()
        for rules in policy.filters:
            row_mask &= match_rules(catalog, rules)
        # Caller-supplied candidates are allowed even if the catalogue does not contain them yet.
        self._unknown_passes = bool(row_mask[UNKNOWN_ROW]) and (
            not index.complete or self.candidates is not None
        )
        if index.complete:
            row_mask &= catalog.table.statuses[: len(row_mask)] == LISTED
        self.allowed_items = row_mask.take(index.rows)
        if self._blocked:
            rows, items = self.find_ids(list(self._blocked))
            row_mask[rows] = self.allowed_items[items] = False
        if self._only_ids is not None:
            rows, items = self.find_ids(list(self._only_ids))
            row_mask &= build_mask(len(row_mask), rows)
            self.allowed_items &= build_mask(len(self.allowed_items), items)
        self.allowed_count = int(np.count_nonzero(self.allowed_items))
        # None allows all items, so the model can skip masking.
        self.item_mask = None if self.allowed_count == len(self.allowed_items) else self.allowed_items
        self._item_indices = {} if index.version is None else index.version.item_indices
        self._allows_any_id = not (self._blocked or id_sets or index.complete) and bool(row_mask.all())

        self.selector = ListSelector(policy, catalog)
        self.pins: dict[str, int] = {}
        for item_id, position in zip(resolve_ids(list(policy.pins)), policy.pins.values(), strict=True):
            if position <= policy.length and item_id in self:
                self.pins.setdefault(item_id, position)

    def __contains__(self, item_id: str) -> bool:
        if self._allows_any_id:
            return True
        index = self.index
        if 0 <= (item := self._item_indices.get(item_id, -1)) < len(index.rows):
            return bool(self.allowed_items[item])
        table = index.catalog.table
        if table.statuses[row := table.get_row(item_id)] != ABSENT:
            return bool(self.row_mask[row])
        is_selected = self._only_ids is None or item_id in self._only_ids
        return self._unknown_passes and is_selected and item_id not in self._blocked

    def find_ids(self, item_ids: list[str]) -> tuple[Array, Array]:
        """Return the known rows of `item_ids`, and their known item indices together with their aliases'."""
        index = self.index
        rows, items = index.catalog.table.find_rows(item_ids), index.find_items(item_ids)
        rows, items = rows[rows != UNKNOWN_ROW], items[items >= 0]
        if index.is_alias is not None:
            aliases = np.flatnonzero(index.is_alias)
            items = np.append(items, aliases[np.isin(index.rows[aliases], rows)])
        return rows, items

    @cached_property
    def boost_factors(self) -> Array:
        """The boost factor per item index, followed by 1.0 for out-of-vocabulary items."""
        index = self.index
        factors = np.ones(len(index.rows) + 1)
        for boost in self.policy.boosts:
            for attribute, values in boost.items():
                for value, factor in values.items():
                    if attribute == ITEM_ID:
                        items = self.find_ids(list(index.catalog.resolve_ids([value])))[1]
                    else:
                        items = match_values(index.catalog, attribute, [to_text(value)])[index.rows]
                    factors[:-1][items] *= factor
        return factors

    @cached_property
    def cold_start_items(self) -> ColdStartItems:
        return ColdStartItems(self.row_mask, self.index)
