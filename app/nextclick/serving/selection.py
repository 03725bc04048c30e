"""Selects list items under the rules that relate them to each other or to the source."""

import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nextclick.catalog.arrays import build_mask
from nextclick.catalog.catalog import Catalog
from nextclick.catalog.column import CatalogColumn
from nextclick.serving.item_list import ItemList
from nextclick.serving.kernels import ANY_SOURCE, DIFFERENT_FROM_SOURCE, SAME_AS_SOURCE, select_entries
from nextclick.serving.policy import Policy
from nextclick.versions.features import tokenize_text
from nextclick_online_model.arrays import Array, compute_offsets

_MAX_TITLE_TOKENS = 12
# At a `diversity` of 0.5, an item with the same title as one above it has its score divided by e to this power.
_PENALTY_SCALE = 4.0
_MAX_DIVERSITY = 0.999


class _Constraint(NamedTuple):
    """At most `limit` items per value, or a relation to the source's values. `column` None stands for groups."""

    column: CatalogColumn | None
    limit: int
    source_mode: int


class ListSelector:
    """Applies `max_per`, the limit of one item per group, the source rules and `diversity`."""

    def __init__(self, policy: Policy, catalog: Catalog) -> None:
        self._catalog, self._groups = catalog, catalog.group_codes
        rules = [
            *((name, limit, ANY_SOURCE) for name, limit in policy.max_per.items()),
            *((name, 1, SAME_AS_SOURCE) for name in policy.same_as_source),
            *((name, 1, DIFFERENT_FROM_SOURCE) for name in policy.different_from_source),
        ]
        self._constraints = [
            _Constraint(column, min(limit, policy.length), mode)
            for name, limit, mode in rules
            if (column := catalog.find_column(name))
        ]
        if self._groups is not None:
            self._constraints.append(_Constraint(None, 1, ANY_SOURCE))
            if policy.kind in ("similar", "together"):
                self._constraints.append(_Constraint(None, 1, DIFFERENT_FROM_SOURCE))
        self._parameters = np.array([each[1:] for each in self._constraints], np.int64).reshape(-1, 2)
        self.has_constraints = bool(self._constraints)
        self.uses_sources = bool(self._parameters[:, 1].any())

        diversity = min(policy.diversity, _MAX_DIVERSITY)
        self._titles = (
            catalog.find_column(catalog.find_attribute_by_role("title") or "") if diversity else None
        )
        columns = map(catalog.find_column, catalog.attributes if diversity else ())
        self._similarity_columns = [column for column in columns if column and not column.is_numeric]
        has_features = self._titles or self._similarity_columns
        self.penalty = _PENALTY_SCALE * diversity / (1 - diversity) if has_features else 0.0

    def select_items(
        self, lists: Sequence[ItemList], fixed_counts: Sequence[int], sources: Sequence[Sequence[str]], k: int
    ) -> list[ItemList]:
        """Return up to `k` items of each of `lists`. Its first `fixed_counts` items keep their order and lead."""
        if not (self.has_constraints or self.penalty):
            return [items[:k] for items in lists]
        item_ids, scores, bounds = list[str](), list[float](), []
        for items, fixed_count, source_ids in zip(lists, fixed_counts, sources, strict=True):
            bounds.append(
                list(accumulate((len(item_ids), len(source_ids), fixed_count, len(items) - fixed_count)))
            )
            item_ids += source_ids
            item_ids += items.item_ids
            scores += [0.0] * len(source_ids) + items.scores
        rows = self._catalog.table.find_rows(item_ids)
        positions, new_scores, counts = select_entries(
            np.array(bounds),
            np.array(scores, float),
            *self._encode_constraints(rows),
            self._parameters,
            *self._encode_features(rows),
            self.penalty,
            k,
        )
        results = zip(lists, positions.tolist(), new_scores.tolist(), counts.tolist(), strict=True)
        return [
            items.select_positions(kept[:count], values[:count]) for items, kept, values, count in results
        ]

    def find_eligible_rows(self, selected_ids: Sequence[str], source_ids: Sequence[str]) -> Array:
        """Return the mask of catalogue rows that the constraints allow after `selected_ids`."""
        table = self._catalog.table
        eligible = np.ones(len(table), bool)
        for column, limit, mode in self._constraints:
            rows = table.find_rows(selected_ids if mode == ANY_SOURCE else source_ids)
            codes, counts = np.unique(self._get_codes(column, rows)[0], return_counts=True)
            if len(codes := codes[(codes > 0) & (counts >= limit)]):
                if column is None:
                    matches = np.isin(self._get_codes(None, slice(None))[0], codes)
                else:
                    text_mask = build_mask(len(column.dictionary), codes)
                    matches = column.dictionary.match_texts(text_mask)[column.codes[: len(table)]]
                eligible &= matches == (mode == SAME_AS_SOURCE)
        return eligible

    def _get_codes(self, column: CatalogColumn | None, rows: Array | slice) -> tuple[Array, Array | None]:
        """Return the concatenated value codes of `rows`, and the count of each, or None if all have one."""
        if column is None:
            assert self._groups is not None
            return self._groups[rows], None
        if not column.dictionary.has_lists:
            return column.get_first_text_codes(rows), None
        return column.dictionary.get_text_codes(column.codes[rows])

    def _encode_constraints(self, rows: Array) -> tuple[Array, Array]:
        parts = [self._get_codes(constraint.column, rows) for constraint in self._constraints]
        codes = np.concatenate([np.empty(0, np.int32), *(part for part, _ in parts)])
        if len(codes) == len(parts) * len(rows):
            return codes, np.arange(len(codes) + 1)
        lengths = [np.ones(len(rows), np.int64) if lengths is None else lengths for _, lengths in parts]
        return codes, compute_offsets(np.concatenate(lengths))

    def _encode_features(self, rows: Array) -> tuple[Array, Array]:
        tokens = np.empty((len(rows), 0), np.uint32)
        if titles := self._titles:
            dtype = np.uint32, _MAX_TITLE_TOKENS
            tokens = titles.dictionary.map_texts(
                "tokens", _hash_tokens, dtype, titles.get_first_text_codes(rows)
            )
        attribute_codes = np.empty((len(rows), len(self._similarity_columns)), np.int32)
        for index, column in enumerate(self._similarity_columns):
            attribute_codes[:, index] = column.get_first_text_codes(rows)
        return tokens, attribute_codes


def _hash_tokens(title: str) -> list[int]:
    hashes = [
        zlib.crc32(token.encode(errors="replace")) | 1 for token in tokenize_text(title)[:_MAX_TITLE_TOKENS]
    ]
    return hashes + [0] * (_MAX_TITLE_TOKENS - len(hashes))
