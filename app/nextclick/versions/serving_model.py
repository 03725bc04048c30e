"""The model that answers requests. Loading and using it never imports torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.settings import Settings
from nextclick.settings.variants import get_variant_models
from nextclick.versions import codec
from nextclick.versions.encoding import encode_context, encode_group, encode_histories, group_shared_prefixes
from nextclick.versions.pattern_memory import PatternMemory
from nextclick.versions.vocabulary import Vocabulary
from nextclick_online_model.arrays import Array, StateDict, extract_state_dict
from nextclick_online_model.data import ranking
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.sessions import PURCHASE, VIEW, HistoryBatch, Queries, SessionStartQueries
from nextclick_online_model.models import list_kinds
from nextclick_online_model.models.base import Model
from nextclick_online_model.registry import create_model
from nextclick_online_model.settings import Goal, Kind, ModelSettings
from nextclick_streams.events import CLICK_TYPES, Context

_REASONS, _ORDER_REASONS = np.array(ranking.REASONS, object), np.array(ranking.ORDER_REASONS, object)
_GLOBAL_KINDS = ("bestsellers", "trending")


class DecodedRanking(NamedTuple):
    """Arrays of shape [contexts, k]. None in `ids` and -1 in `items` pad the end of a row."""

    ids: Array
    items: Array
    scores: Array
    reasons: Array


class ServingModel:
    """The default `model` and the variants' `models`, which share one vocabulary.

    Its arrays are views of a file that is mapped copy-on-write, and never changes. Items that `sync_catalog` adds
    form an overlay: they occupy the arrays' spare rows, in pages that are private to this process.
    """

    def __init__(
        self, settings: ModelSettings, seed: int, number: int = 0, other_models: Iterable[str] = ()
    ) -> None:
        self.number = number
        names = dict.fromkeys([settings.name, *other_models])
        self.models = {name: create_model(replace(settings, name=name), seed) for name in names}
        self.model = self.models[settings.name]
        # Variant models added after training began. The default model serves in their place until they are
        # backfilled.
        self.pending_models: list[str] = []
        self.vocabulary = Vocabulary(settings.content)
        self.pattern_memory = PatternMemory.from_miner(None, self.vocabulary)
        self._item_metadata: ItemMetadata | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.model, settings.seed, 0, get_variant_models(settings.variants))

    @property
    def label(self) -> str:
        return self.get_label(None)

    def get_label(self, model: str | None) -> str:
        return f"{self._get_model(model).settings.name}@{self.number}"

    def has_model(self, name: str | None) -> bool:
        """Return whether model `name` answers for itself. Otherwise the default model answers for it."""
        return not name or (name in self.models and name not in self.pending_models)

    def _get_model(self, name: str | None) -> Model:
        return self.model if name in self.pending_models else self.models.get(name or "", self.model)

    @property
    def item_ids(self) -> Sequence[str]:
        return self.vocabulary.items.names

    @property
    def item_indices(self) -> Mapping[str, int]:
        return self.vocabulary.items.indices

    def find_items(self, item_ids: Sequence[str]) -> Array:
        """Return the int32 index of each of `item_ids`, or -1."""
        return self.vocabulary.find_items(item_ids)

    def get_item_ids(self, items: Array) -> Array:
        """Return an object array of the ids of `items`, with None for -1."""
        return self.vocabulary.get_ids(items)

    @property
    def clicked(self) -> Array:
        return self.vocabulary.clicked

    @property
    def eviction_count(self) -> int:
        """While this is unchanged, item indices are only appended or taken from those that have no id."""
        return self.vocabulary.eviction_count

    @property
    def revision(self) -> int:
        return self.vocabulary.revision

    @property
    def visitor_counts(self) -> Array:
        """The time-decayed visitor count of each item."""
        return self.model.popularity.get_counts(slice(len(self.item_ids)))

    @property
    def item_metadata(self) -> ItemMetadata:
        vocabulary, patterns, cached = self.vocabulary, self.pattern_memory.patterns, self._item_metadata
        # The vocabulary replaces `item_values` whenever it replaces an array or an index.
        if (
            cached is None
            or cached.item_values is not vocabulary.item_values
            or cached.patterns is not patterns
            or cached.value_count != len(vocabulary.values)
        ):
            cached = self._item_metadata = ItemMetadata(
                vocabulary.item_values,
                len(vocabulary.values),
                patterns,
                vocabulary.item_features,
                vocabulary.clicked,
                item_ids=vocabulary.items.names,
                item_indices=vocabulary.items.indices,
                value_names=vocabulary.values.names,
            )
        return cached

    def wait_for_training(self) -> None:
        """Block until training threads are idle.

        They read the vocabulary's arrays, so call this before mutating those.
        """
        for model in self.models.values():
            model.wait_for_training()

    def add_items(self, items: Array) -> None:
        for model in self.models.values() if len(items) else ():
            model.add_items(items, self.item_metadata)

    def sync_catalog(self, catalog: Catalog) -> None:
        """Add the items that are new in `catalog` to the vocabulary and the models, so that they can be
        recommended.
        """
        if self.vocabulary.is_stale(catalog):
            self.wait_for_training()
            self.add_items(self.vocabulary.add_catalog_items(catalog))

    def rank_items(
        self,
        contexts: Sequence[Context],
        k: int,
        catalog: Catalog,
        allowed: Array | None = None,
        *,
        kind: Kind = "next",
        goal: Goal = "view",
        model: str | None = None,
    ) -> DecodedRanking:
        """Return the top `k` items for each of `contexts`.

        The mask `allowed` does not cover out-of-vocabulary items.
        """
        selected_model, vocabulary = self._get_model(model), self.vocabulary
        if allowed is None:
            allowed = vocabulary.live
        elif vocabulary.free_count:
            allowed = allowed & vocabulary.live
        if len(contexts) == 1 and contexts[0].items and kind not in _GLOBAL_KINDS:
            now, goal_type = selected_model.popularity.now, CLICK_TYPES.index(goal)
            queries = encode_context(contexts[0], self.vocabulary, catalog, goal_type, now)
            result = self._rank_queries(selected_model, queries, k, allowed, kind)
            return self._decode_ranking(selected_model, result, queries.unlearned_ids)
        rows: list[int] = []
        parts = []
        for part_rows, result, unlearned_ids in self._rank_batches(
            selected_model, contexts, k, catalog, allowed, kind, goal
        ):
            parts.append(self._decode_ranking(selected_model, result, unlearned_ids))
            rows += part_rows
        if len(parts) == 1 and rows == sorted(rows):
            return parts[0]
        order, parts = (
            np.argsort(rows),
            parts or [self._decode_ranking(selected_model, ranking.RankedItems.create_empty(0, k), ())],
        )
        return DecodedRanking(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))

    def _rank_batches(
        self,
        model: Model,
        contexts: Sequence[Context],
        k: int,
        catalog: Catalog,
        allowed: Array,
        kind: Kind,
        goal: Goal,
    ) -> Iterator[tuple[list[int], ranking.RankedItems, Sequence[str]]]:
        """Yield (output rows, ranking, out-of-vocabulary ids) for each batch of `contexts`."""
        item_metadata, popularity, goal_type = self.item_metadata, model.popularity, CLICK_TYPES.index(goal)
        if kind in _GLOBAL_KINDS:
            yield (
                list(range(len(contexts))),
                list_kinds.rank_globally(popularity, kind, len(contexts), k, allowed),
                (),
            )
            return
        for group in group_shared_prefixes(contexts):
            queries, rows = encode_group(group, self.vocabulary, catalog, goal_type, popularity.now)
            yield rows, self._rank_queries(model, queries, k, allowed, kind), queries.unlearned_ids
        if rows := [row for row, context in enumerate(contexts) if not context.items]:
            histories = encode_histories([contexts[row].history for row in rows], self.vocabulary)
            times = np.array([contexts[row].now or popularity.now for row in rows])
            start_queries = SessionStartQueries(
                histories or HistoryBatch.create_empty(len(rows)), times, goal_type
            )
            yield (
                rows,
                list_kinds.rank_for_session_starts(model, start_queries, item_metadata, k, allowed),
                (),
            )

    def _rank_queries(
        self, model: Model, queries: Queries, k: int, allowed: Array, kind: Kind
    ) -> ranking.RankedItems:
        if only_type := model.popularity.only_type:
            # Request items are encoded as views, a type that a model trained only on orders has never seen.
            queries.sessions.types.fill(only_type)
        return list_kinds.rank_for_sessions(model, kind, queries, self.item_metadata, k, allowed)

    def _decode_ranking(
        self, model: Model, result: ranking.RankedItems, unlearned_ids: Sequence[str]
    ) -> DecodedRanking:
        list_kinds.correct_reasons(result, model.popularity)
        texts = _ORDER_REASONS if self.model.popularity.only_type == PURCHASE else _REASONS
        ids = self.vocabulary.get_ids(result.items, unlearned_ids)
        return DecodedRanking(ids, result.items, result.scores, texts.take(result.reasons))

    def get_matched_patterns(self, items: Sequence[str], catalog: Catalog) -> list[dict[str, Any]]:
        for group in group_shared_prefixes([Context(items=tuple(items))]):
            queries, _ = encode_group(group, self.vocabulary, catalog, VIEW, 0)
            return self.pattern_memory.get_matched_patterns(queries, self.vocabulary)
        return []

    @classmethod
    def from_bytes(cls, data: codec.ModelBuffer, settings: Settings) -> Self:
        """Load a serving file, or a checkpoint, which is what formats 1 and 2 published."""
        header, state = codec.decode_version(data)
        if header.has_training_state:
            codec.validate_weights(state)
        return cls._from_state(header, state, settings)

    @classmethod
    def _from_state(cls, header: codec.ModelFileHeader, state: StateDict, settings: Settings) -> Self:
        """Settings that determine tensor shapes come from `header`, and the rest from `settings`."""
        model_settings = settings.model.copy_architecture_from(header.model)
        version = cls(
            model_settings,
            settings.seed + header.number,
            header.number,
            get_variant_models(settings.variants),
        )
        version._load_state(header, state)
        return version

    def _load_state(self, header: codec.ModelFileHeader, state: StateDict) -> None:
        stored = [header.model.name, *header.other_models]
        self.pending_models = [name for name in self.models if name not in stored]
        with codec.translate_load_errors() if header.format < codec.FORMAT else nullcontext():
            self.vocabulary.load_state_dict(header.names, extract_state_dict(state, "vocabulary"))
            self.pattern_memory = PatternMemory(extract_state_dict(state, "patterns"))
            for index, name in enumerate(stored):
                if model := self.models.get(name):
                    model.load_state_dict(
                        extract_state_dict(state, get_tensor_prefix(index)), self.item_metadata
                    )


def get_tensor_prefix(index: int) -> str:
    return f"model{index or ''}"
