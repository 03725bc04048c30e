"""Builds the session ranker's examples and trains it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nextclick_online_model.arrays import Array, compute_offsets
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.popularity import Popularity
from nextclick_online_model.data.sessions import CART, PURCHASE, VIEW, Queries, Sessions
from nextclick_online_model.hybrid.candidate_generator import CandidateGenerator, CandidateSet
from nextclick_online_model.hybrid.examples import ExampleBuffer, RankerExamples
from nextclick_online_model.hybrid.features import IS_SESSION_ITEM
from nextclick_online_model.hybrid.labels import compute_next_item_labels
from nextclick_online_model.hybrid.ranker import Ranker

_STEP_SIZE = 64
_SAMPLING_DECAY_STEPS, _MIN_SAMPLE_FRACTION = 400, 0.1
# An example is labelled with all later lines of its order, so about this many initial lines suffice.
_ORDER_LINES = 3
# Carts and purchases are rare, so their sessions are sampled at a higher rate and replayed.
_CONVERSION_SAMPLING_RATIO, _REPLAY_BUFFER_SIZE, _REPLAYS = 4, 3000, 3
_HIT_RATE_K = 20


class ExampleBatch(NamedTuple):
    """`hits` tells for each view query whether the ranker had a target in its top 20 before training on it."""

    views: list[RankerExamples]
    conversions: list[RankerExamples]
    hits: list[Array]


class RankerTrainer:
    def __init__(
        self, ranker: Ranker, generator: CandidateGenerator, popularity: Popularity, rng: np.random.Generator
    ) -> None:
        self._ranker, self._generator, self._popularity, self._random = ranker, generator, popularity, rng
        self.replay_buffer = ExampleBuffer(_REPLAY_BUFFER_SIZE, rng)

    def compute_sample_size(self, sessions: Sessions) -> int:
        fraction = _SAMPLING_DECAY_STEPS / (self._ranker.steps + _SAMPLING_DECAY_STEPS)
        return int(sessions.target_count * max(fraction, _MIN_SAMPLE_FRACTION)) + 1

    def build_examples(self, sessions: Sessions, metadata: ItemMetadata, target_count: int) -> ExampleBatch:
        """Sample about `target_count` targets. No source may have learned `sessions`, or the labels would leak."""
        windows, batch = sessions.split_windows(), ExampleBatch([], [], [])
        for part in windows.sample_sessions(target_count, self._random).iter_batches(2048):
            for examples in self._build_goal_examples(part, metadata, VIEW):
                batch.hits.append(self._compute_hits(examples))
                batch.views.append(examples.drop_unlabelled_rows())
        if self._popularity.only_type is None:
            fraction = _CONVERSION_SAMPLING_RATIO * target_count / max(windows.target_count, 1)
            converts = np.diff(compute_offsets(windows.types >= CART)[windows.offsets]) > 0
            rows = np.flatnonzero(converts & (self._random.random(len(windows)) < fraction))
            for part in windows.select_rows(rows).iter_batches(2048):
                labelled = self._build_goal_examples(part, metadata, CART)
                batch.conversions.extend(map(RankerExamples.drop_unlabelled_rows, labelled))
        return batch

    def _build_goal_examples(
        self, windows: Sessions, metadata: ItemMetadata, goal: int
    ) -> list[RankerExamples]:
        """With `goal` CART, the examples have cart and purchase labels, since those goals share their candidates."""
        queries, _ = Queries.from_windows(windows, metadata.item_values)
        targets = queries.positions + queries.session_indices + 1
        in_order = (windows.types[targets] == PURCHASE) & (
            windows.times[targets] == windows.times[targets - 1]
        )
        lines = queries.positions - queries.starts + 1
        selected = ~in_order | (self._random.random(len(lines)) * lines < _ORDER_LINES)
        if goal != VIEW:
            conversion_counts = compute_offsets(windows.types >= CART)
            selected &= (
                conversion_counts[windows.offsets[queries.session_indices + 1]] > conversion_counts[targets]
            )
        if not selected.any():
            return []
        queries, targets = (
            replace(queries, positions=queries.positions[selected], goal=goal),
            targets[selected],
        )

        def label_candidates(found: CandidateSet) -> RankerExamples:
            goal_count = 1 if goal == VIEW else PURCHASE + 1
            labels = compute_next_item_labels(windows, targets[found.rows], found.items, goal_count)
            labels[:, :goal] = 0
            return RankerExamples(found.features, found.items >= 0, labels, found.inputs)

        all_items_mask = np.ones(metadata.item_count, np.bool_)
        return self._generator.map_candidate_sets(label_candidates, queries, metadata, all_items_mask)

    def _compute_hits(self, examples: RankerExamples) -> Array:
        logits = self._ranker.score_candidates(examples.features, examples.inputs, VIEW)
        is_target = examples.labels[:, VIEW] > 0
        best = np.where(is_target, logits, -np.inf).max(axis=1, keepdims=True)
        return is_target.any(axis=1) & (((logits > best) & examples.present).sum(axis=1) < _HIT_RATE_K)

    def train(self, batch: ExampleBatch, passes: int = 1) -> None:
        parts = [RankerExamples.concatenate(batch.views)] if batch.views else []
        if batch.conversions:
            new = RankerExamples.concatenate(batch.conversions)
            self.replay_buffer.add_examples(unseen := _mask_session_items(new))
            parts.append(self.replay_buffer.mix_with_samples(new, _REPLAYS * len(unseen.labels)))
        for examples in parts * passes:
            self._ranker.train(examples, _STEP_SIZE)


def _mask_session_items(examples: RankerExamples) -> RankerExamples:
    """Restrict `examples` to unseen candidates. Most conversions are of seen items, which would dominate the loss."""
    present = examples.present & (examples.features[:, IS_SESSION_ITEM] == 0)
    labels = examples.labels * present[:, None]
    labels /= np.maximum(labels.sum(axis=2, keepdims=True), 1e-9)
    return examples._replace(present=present, labels=labels).drop_unlabelled_rows()
