"""Translates between products and their aliases in contexts and rankings."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from nextclick.catalog.index import CatalogIndex
from nextclick_online_model.arrays import Array
from nextclick_streams.events import Context


def resolve_contexts(contexts: Sequence[Context], index: CatalogIndex) -> Sequence[Context]:
    """Replace the aliases in `contexts`, which come from a request or from before the alias arrived."""
    if not index.catalog.table.aliases.item_count:
        return contexts
    item_ids = _collect_ids(contexts)
    resolved = index.catalog.resolve_ids(item_ids)
    return (
        contexts
        if resolved is item_ids
        else _map_contexts(contexts, dict(zip(item_ids, resolved, strict=True)))
    )


def substitute_learned_aliases(contexts: Sequence[Context], index: CatalogIndex) -> Sequence[Context]:
    """Replace each product in `contexts` by its alias, where the model knows that better."""
    if index.is_alias is None or index.version is None:
        return contexts
    item_ids = _collect_ids(contexts)
    items = index.substitute_items[index.catalog.table.find_rows(item_ids)]
    aliases = index.version.get_item_ids(items[items >= 0])
    return _map_contexts(contexts, dict(zip(compress(item_ids, items >= 0), aliases, strict=True)))


def merge_learned_aliases(ids: Array, items: Array, scores: Array, index: CatalogIndex) -> None:
    """In a ranking, replace each alias by its product, and add a product's scores up at its first position.

    Its other positions become padding. All arrays are [contexts, depth], and are modified in place.
    """
    assert index.is_alias is not None
    contexts, positions = np.nonzero((items >= 0) & (items < len(index.rows)))
    rows, is_alias = index.rows[items[contexts, positions]], index.is_alias[items[contexts, positions]]
    ids[contexts[is_alias], positions[is_alias]] = np.array(index.row_ids.get_names(rows[is_alias]), object)
    contexts, positions, rows = contexts[rows > 0], positions[rows > 0], rows[rows > 0]
    _, first, inverse = np.unique(
        contexts * len(index.row_ids) + rows, return_index=True, return_inverse=True
    )
    totals = np.bincount(inverse, scores[contexts, positions])
    is_repeat = first[inverse] != np.arange(len(rows))
    scores[contexts, positions] = np.where(is_repeat, 0, totals[inverse])
    ids[contexts[is_repeat], positions[is_repeat]] = None


def _collect_ids(contexts: Sequence[Context]) -> list[str]:
    # The prefixes of a session share their history and purchases, which are far longer than the session.
    parts = {part for context in contexts for part in (context.items, context.history.items, context.bought)}
    return list(set[str]().union(*parts))


def _map_contexts(contexts: Sequence[Context], mapping: Mapping[str, str]) -> list[Context]:
    def map_ids(item_ids: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(mapping.get, item_ids, item_ids))

    # Equal histories stay one object, so that the model can share its passes over them.
    histories = {
        each: replace(each, items=map_ids(each.items)) for each in {context.history for context in contexts}
    }
    return [
        replace(
            context,
            items=map_ids(context.items),
            bought=map_ids(context.bought),
            removed=map_ids(context.removed),
            history=histories[context.history],
        )
        for context in contexts
    ]
