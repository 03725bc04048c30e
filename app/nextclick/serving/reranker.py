"""Reranks model output into lists that satisfy a policy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nextclick.catalog.updates import DELETED
from nextclick.serving.aliasing import merge_learned_aliases, substitute_learned_aliases
from nextclick.serving.exploration import (
    EXPLORATION_REASON,
    MIN_EXPLORATION_LIST_LENGTH,
    draw_exploration_seed,
)
from nextclick.serving.item_filter import ItemFilter
from nextclick.serving.item_list import ItemList
from nextclick_online_model.arrays import Array
from nextclick_streams.events import Context

if TYPE_CHECKING:
    from nextclick.versions.serving_model import ServingModel

CATALOG_FALLBACK_REASON, UNKNOWN_CANDIDATE_REASON, PINNED_REASON = (
    "fallback: in the catalogue",
    "fallback: unknown item",
    "pinned",
)
# Constraints and merged aliases discard items, so the first model call fetches this multiple of the length.
_CONSTRAINT_DEPTH = 4
# Boosts and diversity reorder a pool of the best items. Its size is a multiple of this, at least twice the
# list's length, so that the first pages of one list are cut from the same pool.
POOL_STEP = 200
# Maximum items per model call. Bounds memory when the lists or the exclusion sets are long.
_MAX_ITEMS_PER_CALL = 1 << 19
_SCORE_SCALE = np.float64(1e6)

ExcludedIds = set[str | None]


class Reranker:
    def __init__(self, version: ServingModel, item_filter: ItemFilter) -> None:
        self._version, self._item_filter = version, item_filter
        self._policy, self._index, self._selector = (
            item_filter.policy,
            item_filter.index,
            item_filter.selector,
        )

    def build_lists(
        self, contexts: Sequence[Context], exclusions: Sequence[ExcludedIds], sources: Sequence[Sequence[str]]
    ) -> list[ItemList]:
        """Return a list for each of `contexts`, with that context's excluded ids and source ids."""
        policy, selector, length = self._policy, self._selector, self._policy.length
        pool_size = length
        if policy.boosts or selector.penalty:
            pool_size = -(-2 * length // POOL_STEP) * POOL_STEP
        elif selector.has_constraints or self._index.is_alias is not None:
            pool_size *= _CONSTRAINT_DEPTH
        depth = pool_size + max(map(len, exclusions)) - 1
        batch_size = max(1, _MAX_ITEMS_PER_CALL // depth)
        lists: list[ItemList] = []
        for start in range(0, len(contexts), batch_size):
            batch = slice(start, start + batch_size)
            pools = self._rank_items(
                contexts[batch], exclusions[batch], pool_size, self._item_filter.item_mask
            )
            if pool_size > length or self._item_filter.pins:
                pin_counts = list(map(self._prepend_pins, pools, exclusions[batch]))
                pools = selector.select_items(pools, pin_counts, sources[batch], length)
            lists += pools
        for row, context in enumerate(contexts):
            if len(lists[row].item_ids) < length:
                lists[row] = self._backfill_list(context, exclusions[row], sources[row], lists[row])
            if policy.explore and (seed := draw_exploration_seed(context, policy.explore)) is not None:
                lists[row] = self._apply_exploration(context, seed, exclusions[row], sources[row], lists[row])
        if self._item_filter.pins:
            lists = list(map(self._position_pins, lists))
        return [items[policy.offset :] for items in lists] if policy.offset else lists

    def _rank_items(
        self,
        contexts: Sequence[Context],
        exclusions: Sequence[ExcludedIds],
        count: int,
        item_mask: Array | None,
    ) -> list[ItemList]:
        """Return the model's best `count` items for each of `contexts`, without its `exclusions`, then boosted."""
        policy, index, vocabulary_size = self._policy, self._index, len(self._index.rows)
        ids, items, scores, reasons = self._version.rank_items(
            substitute_learned_aliases(contexts, index),
            count + max(map(len, exclusions)) - 1,
            index.catalog,
            item_mask,
            kind=policy.kind,
            goal=policy.goal,
            model=policy.model,
        )
        if np.maximum.reduce(items, None) >= vocabulary_size:
            # A model can return session items that are not in its vocabulary yet.
            is_new = items >= vocabulary_size
            ids[is_new] = [
                item_id if item_id in self._item_filter else None for item_id in ids[is_new].tolist()
            ]
        if policy.boosts or index.is_alias is not None:
            scores = scores.astype(np.float64)
            # Cut each pool before reordering it, so that its content does not depend on the batch's depth.
            for row, excluded_ids in zip(ids, exclusions, strict=True):
                row[count + len(excluded_ids) - 1 :] = None
            is_kept = ids.astype(bool)
            if index.is_alias is not None:
                merge_learned_aliases(ids, np.where(is_kept, items, -1), scores, index)
            factors = (
                self._item_filter.boost_factors[np.minimum(items, vocabulary_size)] if policy.boosts else 1.0
            )
            # All fallback items score 0, so a rank-based epsilon lets `factors` reorder them.
            order = np.argsort(-(scores + 1e-30 / np.arange(1, ids.shape[1] + 1)) * factors, 1, kind="stable")
            ids, scores, reasons = (
                np.take_along_axis(part, order, 1) for part in (ids, scores * factors, reasons)
            )
        # Six decimals are sufficient, and halve a score's JSON size. `ndarray.round` is slower on small arrays.
        scores = np.rint(scores * _SCORE_SCALE) / _SCORE_SCALE
        lists = list(map(ItemList, ids.tolist(), scores.tolist(), reasons.tolist()))
        for ranked, excluded_ids in zip(lists, exclusions, strict=True):
            ranked.remove_items(excluded_ids, count)
        return lists

    def _backfill_list(
        self, context: Context, excluded_ids: ExcludedIds, source_ids: Sequence[str], selected: ItemList
    ) -> ItemList:
        """Extend `selected` to the policy's length: first from the model, then with items that it cannot rank."""
        item_filter, length = self._item_filter, self._policy.length
        tried = excluded_ids.union(selected.item_ids)
        while len(selected) < length:
            tried_items = item_filter.find_ids(list(filter(None, tried)))[1]
            ranked = ItemList()
            # A small category always yields a short list, which must not cost a catalogue scan.
            if np.count_nonzero(item_filter.allowed_items[tried_items]) < item_filter.allowed_count:
                eligible_rows = self._selector.find_eligible_rows(selected.item_ids, source_ids)
                item_mask = item_filter.allowed_items & eligible_rows.take(self._index.rows)
                item_mask[tried_items] = False
                if item_mask.any():
                    (ranked,) = self._rank_items(
                        [context], [{None}], length + len(set(context.items)), item_mask
                    )
                    ranked.remove_items(tried, len(ranked))
                    ranked = ranked or self._list_catalog_items(item_mask)
            if not (ranked := ranked or self._list_candidates(tried)):
                break
            tried.update(ranked.item_ids)
            # Scores of a narrower ranking have a different scale; clamp them to keep the list descending.
            if selected and selected.reasons[-1] != PINNED_REASON:
                ranked.scores = [min(score, selected.scores[-1]) for score in ranked.scores]
            (selected,) = self._selector.select_items(
                [selected + ranked], [len(selected)], [source_ids], length
            )
        return selected

    def _list_catalog_items(self, item_mask: Array) -> ItemList:
        table, rows = self._index.catalog.table, self._index.rows[item_mask]
        rows = np.unique(rows[table.statuses[rows] > DELETED])[: self._policy.length]
        return ItemList.from_ids(table.ids.get_names(rows), CATALOG_FALLBACK_REASON)

    def _list_candidates(self, tried: ExcludedIds) -> ItemList:
        item_filter, listed_ids = self._item_filter, self._index.catalog.get_item_ids()
        item_ids = [
            item for item in item_filter.candidates or () if item not in tried and item in item_filter
        ]
        reasons = [
            CATALOG_FALLBACK_REASON if item in listed_ids else UNKNOWN_CANDIDATE_REASON for item in item_ids
        ]
        return ItemList(item_ids, [0.0] * len(item_ids), reasons)

    def _apply_exploration(
        self,
        context: Context,
        seed: int,
        excluded_ids: ExcludedIds,
        source_ids: Sequence[str],
        selected: ItemList,
    ) -> ItemList:
        """Replace the last item of `selected` with a cold-start item, unless it already is one."""
        if len(selected) < MIN_EXPLORATION_LIST_LENGTH or selected.reasons[-1] == PINNED_REASON:
            return selected
        cold_start_items = self._item_filter.cold_start_items
        item_id = (
            None if selected.item_ids[-1] in cold_start_items else cold_start_items.sample_item(context, seed)
        )
        if not item_id or item_id in excluded_ids or item_id in selected.item_ids:
            return selected
        changed = selected[:-1] + ItemList.from_ids([item_id], EXPLORATION_REASON)
        (changed,) = self._selector.select_items([changed], [len(changed)], [source_ids], len(changed))
        return changed if len(changed) == len(selected) else selected

    def _prepend_pins(self, ranked: ItemList, excluded_ids: ExcludedIds) -> int:
        """Move the pinned items to the front of `ranked`, so that they consume quotas first. Return their count."""
        pinned = [item_id for item_id in self._item_filter.pins if item_id not in excluded_ids]
        if pinned:
            ranked.remove_items(set(pinned), len(ranked))
        for position, item_id in enumerate(pinned):
            ranked.insert_item(position, item_id, 0.0, PINNED_REASON)
        return len(pinned)

    def _position_pins(self, selected: ItemList) -> ItemList:
        pin_count = selected.reasons.count(PINNED_REASON)
        placed = selected[pin_count:]
        for item_id in selected.item_ids[:pin_count]:
            position = self._item_filter.pins[item_id] - 1
            # Use the displaced item's score to keep the list descending.
            score = placed.scores[position] if position < len(placed) else 0.0
            placed.insert_item(position, item_id, score, PINNED_REASON)
        return placed
