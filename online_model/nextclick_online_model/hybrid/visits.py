"""Predicts a visit's items from the visitor's history: a ranking before the first click, a candidate source after
it.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    allocating_kernel,
    extract_state_dict,
    find_slot,
    grow_array,
    kernel,
    prefix_state_dicts,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import Popularity
from nextclick_online_model.data.ranking import VIEWED, RankedItems
from nextclick_online_model.data.session_log import SessionLog
from nextclick_online_model.data.sessions import PURCHASE, VIEW, Queries, Sessions, SessionStartQueries
from nextclick_online_model.data.votes import SessionLogView
from nextclick_online_model.hybrid import visit_features as visit
from nextclick_online_model.hybrid.examples import ExampleBuffer, RankerExamples
from nextclick_online_model.hybrid.labels import compute_visit_labels
from nextclick_online_model.hybrid.pool import ALL_ITEMS, approximate_log, get_filtered_items
from nextclick_online_model.hybrid.ranker import Ranker
from nextclick_online_model.hybrid.source import SourceOutput
from nextclick_online_model.hybrid.visit_features import (
    VISIT_CANDIDATES,
    VISIT_FEATURES,
    VisitCatalogArrays,
    compute_visit_features,
)
from nextclick_online_model.neural.source import NetworkSource

_INPUTS = tuple(range(VISIT_FEATURES))
_CHUNK = 128
_STEP_SIZE = 32
# Each session yields one example, so examples are buffered and replayed.
_REPLAY_BUFFER_SIZE, _REPLAYS = 3000, 3
_SAMPLING_DECAY_STEPS, _MIN_SAMPLE_FRACTION = 3000, 0.05
_RETURNS_DECAY = 0.995

# Features for the session ranker: three from the prediction, then a subset of the visit features.
HAS_HISTORY, EXPECTED, PROBABILITY = range(3)
_FORWARDED_FEATURES = np.array(
    [
        visit.IN_HISTORY,
        visit.VISITS,
        visit.LONG_TERM_RATE,
        visit.DAYS_SINCE,
        visit.PURCHASES,
        visit.REPEAT_FRACTION,
    ]
)
_BOOST, _BOOST_THRESHOLD = 0.5, 0.001
_SESSION_EVENTS, _SESSION_ITEM_BOOST = 10, 3.0


class VisitPredictor:
    feature_count = PROBABILITY + 1 + len(_FORWARDED_FEATURES)

    def __init__(
        self,
        popularity: Popularity,
        log: SessionLog,
        network: NetworkSource | None,
        rng: np.random.Generator,
    ) -> None:
        self._popularity, self._log, self._network, self._random = popularity, log, network, rng
        self.ranker = Ranker(VISIT_FEATURES, VISIT_FEATURES, rng)
        self._returns = np.zeros((0, 2), np.float32)
        self.replay_buffer = ExampleBuffer(_REPLAY_BUFFER_SIZE, rng)

    def predict_visits(
        self, start_queries: SessionStartQueries, metadata: ItemMetadata, allowed_mask: Array
    ) -> RankedItems:
        """Return candidates whose scores are probabilities that sum to 1 per visit."""
        ranking = RankedItems.create_empty(len(start_queries), VISIT_CANDIDATES)
        for _ in self._score_chunks(start_queries, metadata, allowed_mask, ranking):
            pass
        return ranking

    def _score_chunks(
        self,
        start_queries: SessionStartQueries,
        metadata: ItemMetadata,
        allowed_mask: Array,
        output: RankedItems,
    ) -> Iterator[tuple[slice, Array]]:
        """Write scored candidates to `output`, and yield (rows, features) for each chunk of visits."""
        popularity, histories = self._popularity, start_queries.histories
        counts = (popularity.bestsellers, popularity.weights, popularity.unit, self._returns)
        vectors = self._network.vectors if self._network else np.empty((0, 0), np.float32)
        catalog_arrays = VisitCatalogArrays(
            allowed_mask, get_filtered_items(allowed_mask, ALL_ITEMS), *counts, vectors, metadata.item_values
        )
        goal = start_queries.goal if popularity.only_type is None else VIEW
        for first in range(0, len(start_queries), _CHUNK):
            rows = slice(first, first + _CHUNK)
            part = output.select_rows(rows)
            features = np.zeros((len(part.items), VISIT_FEATURES, VISIT_CANDIDATES), np.float32)
            query_arrays = (
                (histories.items, histories.types, histories.times),
                histories.starts[rows],
                histories.ends[rows],
                start_queries.times[rows],
            )
            compute_visit_features(
                *query_arrays,
                SessionLogView.from_log(self._log, 0),
                catalog_arrays,
                part.items,
                part.reasons,
                features,
            )
            _write_softmax(part.items, self.ranker.score_candidates(features, _INPUTS, goal), part.scores)
            yield rows, features

    def generate_candidates(
        self, queries: Queries, metadata: ItemMetadata, allowed_mask: Array
    ) -> SourceOutput | None:
        sessions = queries.sessions
        if (histories := sessions.histories) is None:
            return None
        # Only sessions with a history are predicted. The others have the prediction index -1.
        has_history = histories.ends > histories.starts
        if not len(rows := has_history.nonzero()[0]):
            return None
        prediction_indices = np.where(has_history, has_history.cumsum() - 1, -1)[queries.session_indices]
        start_queries = SessionStartQueries(
            histories.select_rows(rows), sessions.times[sessions.offsets[rows]]
        )
        expected = RankedItems.create_empty(len(rows), VISIT_CANDIDATES)
        described = self._score_chunks(start_queries, metadata, ALL_ITEMS[: metadata.item_count], expected)
        features = np.concatenate([features.take(_FORWARDED_FEATURES, axis=1) for _, features in described])
        predictions = expected.items, expected.scores, prediction_indices
        events = sessions.items, sessions.types, queries.starts, queries.positions
        return SourceOutput(
            RankedItems(*_boost_candidates(*predictions, expected.reasons, *events)),
            partial(_compute_forwarded_features, *predictions, features),
        )

    def build_examples(self, sessions: Sessions, metadata: ItemMetadata) -> RankerExamples | None:
        """Return training examples for `sessions`. Must be called before any component learns them."""
        if (histories := sessions.histories) is None:
            return None
        fraction = max(
            _SAMPLING_DECAY_STEPS / (self.ranker.steps + _SAMPLING_DECAY_STEPS), _MIN_SAMPLE_FRACTION
        )
        chosen = self._random.random(len(sessions)) < 2 * fraction
        sessions = sessions.select_rows(
            np.flatnonzero(chosen & (histories.ends > histories.starts))[-_REPLAY_BUFFER_SIZE:]
        )
        if not len(sessions) or sessions.histories is None:
            return None
        start_queries = SessionStartQueries(sessions.histories, sessions.times[sessions.offsets[:-1]])
        ranking = RankedItems.create_empty(len(sessions), VISIT_CANDIDATES)
        all_items_mask = ALL_ITEMS[: metadata.item_count]
        features = np.concatenate(
            [part for _, part in self._score_chunks(start_queries, metadata, all_items_mask, ranking)]
        )
        labels = compute_visit_labels(sessions, ranking.items, PURCHASE + 1)
        self._count_returns(ranking, features[:, visit.IN_HISTORY] > 0, labels[:, VIEW] > 0, metadata)
        return RankerExamples(features, ranking.items >= 0, labels, _INPUTS).drop_unlabelled_rows()

    def _count_returns(
        self, ranking: RankedItems, in_history: Array, visited: Array, metadata: ItemMetadata
    ) -> None:
        """Accumulate observed repeat visits, and those expected if uniform over the visitor's items."""
        self._returns = grow_array(self._returns, metadata.item_count)
        uniform_rate = (visited & in_history).sum(axis=1, keepdims=True) / np.maximum(
            in_history.sum(axis=1, keepdims=True), 1
        )
        items = ranking.items[in_history]
        np.multiply.at(self._returns, items, _RETURNS_DECAY)
        np.add.at(
            self._returns,
            items,
            np.stack([visited[in_history], (uniform_rate * in_history)[in_history]], axis=1),
        )

    def train(self, new: RankerExamples | None) -> None:
        if new is None or not (count := len(new.labels)):
            return
        self.replay_buffer.add_examples(new)
        examples = self.replay_buffer.mix_with_samples(new, count * _REPLAYS)
        goals = PURCHASE + 1 if self._popularity.only_type is None else 1
        self.ranker.train(
            examples._replace(labels=np.ascontiguousarray(examples.labels[:, :goals])), _STEP_SIZE
        )

    def evict_items(self, items: Array) -> None:
        self._returns[items[items < len(self._returns)]] = 0

    def get_state_dict(self) -> StateDict:
        return prefix_state_dicts(ranker=self.ranker.get_state_dict()) | {"returns": self._returns}

    def load_state_dict(self, state: StateDict) -> None:
        if state:
            self.ranker.load_state_dict(extract_state_dict(state, "ranker"))
            self._returns = state["returns"]


@kernel
def _write_softmax(items: Array, logits: Array, probabilities: Array) -> None:
    for row in range(len(items)):
        top, total = np.float32(-1e30), np.float32(1e-30)
        for column in range(items.shape[1]):
            top = max(top, logits[row, column]) if items[row, column] >= 0 else top
        for column in range(items.shape[1]):
            probabilities[row, column] = np.exp(logits[row, column] - top) if items[row, column] >= 0 else 0
            total += probabilities[row, column]
        for column in range(items.shape[1]):
            probabilities[row, column] /= total


@allocating_kernel
def _boost_candidates(
    expected: Array,
    probabilities: Array,
    prediction_indices: Array,
    expected_reasons: Array,
    clicks: Array,
    types: Array,
    starts: Array,
    positions: Array,
) -> tuple[Array, Array, Array]:
    """Return the items, boosts and reasons of each query's expected items.

    The session's recent unpurchased items follow them, boosted so that a long history cannot displace them.
    """
    shape = len(positions), VISIT_CANDIDATES + _SESSION_EVENTS
    items, boosts = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    reasons = np.full(shape, VIEWED, np.uint8)
    for query, index in enumerate(prediction_indices):
        if index < 0 or expected[index, 0] < 0:
            continue
        is_same_session = query > 0 and prediction_indices[query - 1] == index
        for column in range(VISIT_CANDIDATES):
            items[query, column], reasons[query, column] = (
                expected[index, column],
                expected_reasons[index, column],
            )
            boosts[query, column] = (
                boosts[query - 1, column]
                if is_same_session
                else _BOOST * np.log1p(probabilities[index, column] / np.float32(_BOOST_THRESHOLD))
            )
        last = positions[query]
        for distance in range(min(last - starts[query] + 1, _SESSION_EVENTS)):
            is_eligible = types[last - distance] != PURCHASE
            for later in range(distance):
                is_eligible &= clicks[last - later] != clicks[last - distance]
            if is_eligible:
                items[query, VISIT_CANDIDATES + distance] = clicks[last - distance]
                boosts[query, VISIT_CANDIDATES + distance] = _SESSION_ITEM_BOOST
    return items, boosts, reasons


@allocating_kernel
def _compute_forwarded_features(
    expected: Array,
    probabilities: Array,
    prediction_indices: Array,
    features: Array,
    first: int,
    items: Array,
) -> Array:
    out = np.zeros((len(items), PROBABILITY + 1 + features.shape[1], items.shape[1]), np.float32)
    keys, indices = np.empty(1024, np.int32), np.empty(1024, np.int32)
    for row in range(len(items)):
        prediction = prediction_indices[first + row]
        if prediction < 0 or expected[prediction, 0] < 0:
            continue
        if row == 0 or prediction != prediction_indices[first + row - 1]:
            keys[:] = -1
            for index, item in enumerate(expected[prediction]):
                if item >= 0:
                    slot = find_slot(keys, item)
                    keys[slot], indices[slot] = item, index
        out[row, HAS_HISTORY] = 1
        for column, item in enumerate(items[row]):
            slot = find_slot(keys, item)
            if keys[slot] >= 0:
                out[row, EXPECTED, column] = 1
                out[row, PROBABILITY, column] = 0.7 * approximate_log(
                    1 + probabilities[prediction, indices[slot]] / _BOOST_THRESHOLD
                )
                for feature in range(features.shape[1]):
                    out[row, PROBABILITY + 1 + feature, column] = features[prediction, feature, indices[slot]]
    return out
