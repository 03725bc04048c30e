"""Queries all sources and builds the candidate sets and their ranker features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import numpy as np

from nextclick_online_model.arrays import Array, StateDict
from nextclick_online_model.data.item_metadata import NO_PATTERNS, ItemMetadata, PatternTable
from nextclick_online_model.data.popularity import Popularity
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.session_log import SessionLog
from nextclick_online_model.data.sessions import Queries
from nextclick_online_model.data.votes import SessionLogView
from nextclick_online_model.hybrid.examples import InputIndices
from nextclick_online_model.hybrid.features import ITEM_FEATURES, VALUE_FEATURES, compute_candidate_features
from nextclick_online_model.hybrid.pool import (
    Candidates,
    CatalogArrays,
    NetworkScores,
    SearchLimits,
    get_filtered_items,
)
from nextclick_online_model.hybrid.quantized_search import QuantizedVectors
from nextclick_online_model.hybrid.source import CandidateSource
from nextclick_online_model.neural.source import NetworkSource
from nextclick_online_model.settings import MAX_ATTRIBUTES, ModelSettings, PatternSignal
from nextclick_online_model.thread_pool import map_row_slices

# Large enough to amortise per-call overhead, while the features take only a few megabytes.
_CHUNK = 128
_NO_ROWS = np.empty((0, 0), np.float32)
_UNTRAINED = NetworkScores(_NO_ROWS, _NO_ROWS, _NO_ROWS, np.empty(0, np.int32), np.empty((0, 0), np.int8))
_NO_CANDIDATES = RankedItems.create_empty(0, 0)


class CandidateSet(NamedTuple):
    """For the queries in `rows`: `items` and `reasons` [n, CANDIDATES], and `features` [n, F, CANDIDATES]."""

    rows: slice
    items: Array
    reasons: Array
    features: Array
    inputs: InputIndices
    network: NetworkScores


class CandidateGenerator:
    def __init__(
        self,
        settings: ModelSettings,
        popularity: Popularity,
        log: SessionLog,
        network: NetworkSource | None,
        sources: Sequence[tuple[CandidateSource, bool]],
    ) -> None:
        """`sources` holds (source, enabled) pairs. A disabled source keeps its ranker input indices."""
        self._neighbours, self._popularity, self._log, self._network = (
            settings.neighbours,
            popularity,
            log,
            network,
        )
        signals = settings.pattern_signals if settings.patterns else ()
        self._signals = np.array([signal in signals for signal in get_args(PatternSignal)], np.int64)
        self._quantized: tuple[StateDict, Array, QuantizedVectors] | None = None
        self.limits = SearchLimits()
        self._with_patterns = bool(signals)
        self.input_count = ITEM_FEATURES + MAX_ATTRIBUTES * VALUE_FEATURES
        self._sources: list[tuple[CandidateSource, InputIndices]] = []
        for source, enabled in sources:
            first, self.input_count = self.input_count, self.input_count + source.feature_count
            if enabled:
                self._sources.append((source, tuple(range(first, self.input_count))))

    def map_candidate_sets[Result](
        self,
        callback: Callable[[CandidateSet], Result],
        queries: Queries,
        metadata: ItemMetadata,
        allowed_mask: Array,
    ) -> list[Result]:
        """Return `callback(candidate_set)` for each chunk of `queries`.

        `callback` may run on several threads at once.
        """
        inputs = tuple(range(ITEM_FEATURES + queries.values.shape[1] * VALUE_FEATURES))
        network, source_candidates, feature_functions = (
            self._compute_network_scores(queries, metadata),
            [],
            [],
        )
        for source, source_inputs in self._sources:
            if output := source.generate_candidates(queries, metadata, allowed_mask):
                source_candidates += [output.candidates] if output.candidates else []
                feature_functions.append(
                    (output.compute_features, slice(len(inputs), len(inputs) + len(source_inputs)))
                )
                inputs += source_inputs
        merged = RankedItems.concatenate_columns(source_candidates) if source_candidates else _NO_CANDIDATES
        patterns, sessions = metadata.patterns if self._with_patterns else NO_PATTERNS, queries.sessions
        query_arrays = (
            sessions.items,
            queries.values,
            queries.starts,
            queries.positions,
            patterns.retrieve_patterns(queries),
        )
        model_arrays = (
            SessionLogView.from_log(self._log, self._neighbours),
            self._build_catalog_arrays(metadata, patterns, allowed_mask),
            network,
            Candidates(merged.items, merged.scores, merged.reasons),
        )

        def process_rows(rows: slice) -> Result:
            shape = rows.start, rows.stop - rows.start, len(inputs), self.limits
            items, reasons, features = compute_candidate_features(
                *query_arrays, sessions.types, sessions.times, self._signals, *shape, *model_arrays
            )
            for compute_features, columns in feature_functions:
                features[:, columns] = compute_features(rows.start, items)
            return callback(CandidateSet(rows, items, reasons, features, inputs, network))

        # The next batch blocks on the training job, so reserve a core for it.
        return map_row_slices(
            process_rows, len(queries), _CHUNK, bool(self._network and self._network.is_training)
        )

    def _compute_network_scores(self, queries: Queries, metadata: ItemMetadata) -> NetworkScores:
        if not (network := self._network) or not network.is_trained:
            return _UNTRAINED
        sessions, session_items = network.encode_queries(queries, metadata)
        return NetworkScores(
            network.vectors, sessions, session_items.scores, *self._get_quantized_vectors(network)
        )

    def _get_quantized_vectors(self, network: NetworkSource) -> QuantizedVectors:
        weights, bestsellers = network.scorer.weights, self._popularity.bestsellers
        if (
            self._quantized is None
            or self._quantized[0] is not weights
            or self._quantized[1] is not bestsellers
        ):
            self._quantized = (
                weights,
                bestsellers,
                QuantizedVectors.from_vectors(network.vectors, bestsellers),
            )
        return self._quantized[2]

    def _build_catalog_arrays(
        self, metadata: ItemMetadata, patterns: PatternTable, allowed_mask: Array
    ) -> CatalogArrays:
        popularity = self._popularity
        return CatalogArrays(
            metadata.item_values,
            allowed_mask,
            get_filtered_items(allowed_mask, popularity.counted),
            popularity.weights,
            popularity.unit,
            popularity.bestsellers,
            popularity.by_value,
            popularity.value_offsets,
            popularity.value_counts,
            patterns.nodes,
            patterns.adjacency,
            patterns.supports,
        )
