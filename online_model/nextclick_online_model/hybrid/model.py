"""Hybrid model: collects candidates from multiple sources and orders them with a learned ranker."""

from collections.abc import Sequence

import numpy as np

from nextclick_online_model.arrays import Array, StateDict, extract_state_dict, prefix_state_dicts
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import RankedItems
from nextclick_online_model.data.repeats import drop_repeated_transitions
from nextclick_online_model.data.session_log import SessionLog
from nextclick_online_model.data.sessions import VIEW, Queries, Sessions, SessionStartQueries
from nextclick_online_model.hybrid.adaptation import Adaptation, DriftAdapter
from nextclick_online_model.hybrid.candidate_generator import CandidateGenerator, CandidateSet
from nextclick_online_model.hybrid.content import ContentSource
from nextclick_online_model.hybrid.conversions import ConversionSource
from nextclick_online_model.hybrid.events import EventTimeSource, EventTypeSource
from nextclick_online_model.hybrid.examples import RankerExamples
from nextclick_online_model.hybrid.features import ITEM_FEATURES
from nextclick_online_model.hybrid.new_items import rank_similar_items, score_new_items
from nextclick_online_model.hybrid.plugin_source import PluginSource
from nextclick_online_model.hybrid.pool import SearchLimits
from nextclick_online_model.hybrid.ranker import Ranker
from nextclick_online_model.hybrid.source import CandidateSource
from nextclick_online_model.hybrid.training import RankerTrainer
from nextclick_online_model.hybrid.visits import VisitPredictor
from nextclick_online_model.models.base import Model, ProgressCallback
from nextclick_online_model.models.co_purchases import rank_co_purchases
from nextclick_online_model.neural.source import FIRST_TRAINING_CLICKS, NetworkSource
from nextclick_online_model.settings import ModelSettings

_FIT_TARGETS, _REFIT_TARGETS, _FIT_PASSES = 90_000, 25_000, 5
_FIT_VISITS = 256
# A ranker of format 2 was trained on other candidates. They are kept, and so are its lists, until it trains again.
_FORMAT, _FORMAT_2_LIMITS = 3, SearchLimits(pinned_items=0)
# After a change that affects all items, popularity counts keep this fraction of their weight.
_MIN_RETAINED_COUNTS = 0.1


class HybridModel(Model):
    """`sources` are plugin models. Neighbour, attribute and pattern candidates are always included."""

    def __init__(self, settings: ModelSettings, seed: int, sources: Sequence[Model] = ()) -> None:
        super().__init__(settings, seed)
        self.log = SessionLog(settings.remembered_clicks)
        self.network = (
            None if settings.neural == "none" else NetworkSource(settings.neural, settings, seed, self.log)
        )
        self.content = ContentSource(self.popularity)
        self.visits = VisitPredictor(self.popularity, self.log, self.network, self.random)
        self.plugins = list(sources)
        self._conversions = ConversionSource(self.popularity, self.log)
        self._adapter = DriftAdapter(self.log)
        # Stored rankers depend on this order.
        optional: list[tuple[CandidateSource, bool]] = [
            (EventTypeSource(self.popularity), settings.event_context),
            (EventTimeSource(), settings.event_context),
            (self.content, settings.content),
            (self.visits, settings.history),
            *((PluginSource(model), True) for model in sources),
            (self._conversions, True),
        ]
        self._candidate_generator = CandidateGenerator(
            settings, self.popularity, self.log, self.network, optional
        )
        self.ranker = Ranker(self._candidate_generator.input_count, ITEM_FEATURES, self.random)
        self._trainer = RankerTrainer(self.ranker, self._candidate_generator, self.popularity, self.random)
        self._set_format(_FORMAT)
        self._components: list[Model | NetworkSource] = [*filter(None, [self.network]), *sources]

    def _set_format(self, format_number: int) -> None:
        self._format = format_number
        self._conversions.is_enabled = format_number == _FORMAT
        self._candidate_generator.limits = SearchLimits() if format_number == _FORMAT else _FORMAT_2_LIMITS

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        goal = queries.goal if self.popularity.only_type is None else VIEW
        with_new = self.settings.content and self.content.has_content_features(metadata)

        def score_candidates(candidate_set: CandidateSet) -> RankedItems:
            logits = self.ranker.score_candidates(candidate_set.features, candidate_set.inputs, goal)
            found = RankedItems(candidate_set.items, logits, candidate_set.reasons).apply_softmax()
            if with_new:
                return RankedItems.concatenate_columns(
                    [found, score_new_items(self.content, candidate_set, queries, metadata, allowed_mask)]
                )
            return found

        return RankedItems.concatenate_rows(
            self._candidate_generator.map_candidate_sets(score_candidates, queries, metadata, allowed_mask)
        )

    def rank_from_history(
        self, start_queries: SessionStartQueries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        if not self.settings.history:
            return RankedItems.create_empty(len(start_queries), 0)
        return self.visits.predict_visits(start_queries, metadata, allowed_mask)

    def score_similar_items(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        following = self.score_candidates(queries, metadata, k, allowed_mask)
        return rank_similar_items(self.content, self.network, following, queries, metadata, k, allowed_mask)

    def score_co_purchases(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        return rank_co_purchases(queries, self.log, self.popularity, k, allowed_mask)

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        self.popularity.ensure_capacity(metadata)
        # Build ranker examples before the sources learn `sessions`, or the labels would leak into the features.
        examples = visits = None
        if train and self.log.size >= FIRST_TRAINING_CLICKS:
            self._set_format(_FORMAT)
            examples = self._trainer.build_examples(
                sessions, metadata, self._trainer.compute_sample_size(sessions)
            )
            visits = self._build_visit_examples(sessions, metadata)
        counted = self._update_counts(sessions, metadata, monitor=self.settings.adapt_to_drift)
        if examples and examples.hits:
            self._adapter.record_hits(np.concatenate(examples.hits), self.popularity.now)
        self._adapt_to_drift(metadata)
        for part in self._components:
            part.learn_sessions(counted, metadata, train=train)
        # The network is now training on its background thread.
        if examples:
            self._trainer.train(examples)
        self.visits.train(visits)

    def _adapt_to_drift(self, metadata: ItemMetadata) -> None:
        """Make the network, the counts and the ranker forget in proportion to what the log has set aside."""
        if (review := self._adapter.review_log(self.popularity.now)) is None:
            return
        if self.network:
            # This also refills the network's replay buffer from the log.
            self.network.evict_items(review.items)
        self.popularity.weights *= max(1 - review.fraction, _MIN_RETAINED_COUNTS)
        self.ranker.restart_schedules(1 - review.fraction)

    def get_adaptations(self) -> list[Adaptation]:
        return self._adapter.adaptations

    def fit(
        self, sessions: Sessions, validation: Sessions, metadata: ItemMetadata, progress: ProgressCallback
    ) -> None:
        self.popularity.ensure_capacity(metadata)
        self._set_format(_FORMAT)
        trainer = self._trainer
        if refit := self.ranker.steps > 0:
            trainer.train(
                trainer.build_examples(
                    Sessions.concatenate([sessions, validation]), metadata, _REFIT_TARGETS
                ),
                2,
            )
        history = self._update_counts_incrementally(sessions, metadata)
        if self.network:
            self.network.fit_history(history, validation, metadata, progress)
        for model in self.plugins:
            model.fit(*history.split_by_fraction(0.9), metadata, progress)
            model.flush_updates(metadata)
        if not refit:
            progress("training the ranker")
            trainer.train(trainer.build_examples(validation, metadata, _FIT_TARGETS), _FIT_PASSES)
        latest = self._update_counts_incrementally(validation, metadata)
        if self.network:
            self.network.fit_latest(latest, metadata)
        for model in self.plugins:
            model.learn_sessions(latest, metadata)

    def _update_counts(
        self, sessions: Sessions, metadata: ItemMetadata, *, monitor: bool = False
    ) -> Sessions:
        """Update the popularity counts and the log, and return the deduplicated sessions for the sources."""
        self.popularity.add_sessions(sessions, metadata)
        counted = drop_repeated_transitions(sessions)
        self._adapter.add_sessions(counted, monitor=monitor)
        return self.log.add_sessions(counted, metadata.item_count)

    def _update_counts_incrementally(self, sessions: Sessions, metadata: ItemMetadata) -> Sessions:
        """Count `sessions` in chunks, building each chunk's visit examples before it is counted."""
        chunk_count = len(sessions) // _FIT_VISITS + 1 if sessions.histories else 1
        counted = []
        for part in map(sessions.select_rows, np.array_split(np.arange(len(sessions)), chunk_count)):
            self.visits.train(self._build_visit_examples(part, metadata))
            counted.append(self._update_counts(part, metadata))
        return Sessions.concatenate(counted)

    def _build_visit_examples(self, sessions: Sessions, metadata: ItemMetadata) -> RankerExamples | None:
        return self.visits.build_examples(sessions, metadata) if self.settings.history else None

    def drain_losses(self) -> Array:
        return self.network.drain_losses() if self.network else super().drain_losses()

    def wait_for_training(self) -> None:
        for part in self._components:
            part.wait_for_training()

    def flush_updates(self, metadata: ItemMetadata) -> None:
        super().flush_updates(metadata)
        for part in self._components:
            part.flush_updates(metadata)

    def add_items(self, items: Array, metadata: ItemMetadata) -> None:
        super().add_items(items, metadata)
        self.content.add_items(items, metadata)
        for part in self._components:
            part.add_items(items, metadata)

    def evict_items(self, items: Array) -> None:
        super().evict_items(items)
        self._adapter.evict_items(items)
        self.log.evict_items(items)
        self._adapter.restore_stale_clicks()
        self.visits.evict_items(items)
        for part in self._components:
            part.evict_items(items)

    def evict_values(self, values: Array) -> None:
        for part in self._components:
            part.evict_values(values)

    def get_logged_sessions(self) -> Sessions:
        return self.log.get_sessions()

    def get_sizes(self) -> dict[str, int]:
        return {"remembered_clicks": self.log.size}

    def get_state_dict(self) -> StateDict:
        plugin_states = {f"source{index}": model.get_state_dict() for index, model in enumerate(self.plugins)}
        network = self.network.get_state_dict() if self.network else {}
        parts = prefix_state_dicts(
            log=self.log.get_state_dict(),
            neural=network,
            ranker=self.ranker.get_state_dict(),
            visits=self.visits.get_state_dict(),
            drift=self._adapter.get_state_dict(),
        )
        return (
            super().get_state_dict()
            | {"format": np.array([self._format])}
            | parts
            | prefix_state_dicts(**plugin_states)
        )

    def get_serving_state(self, metadata: ItemMetadata) -> StateDict:
        return {"format": np.array([self._format])} | prefix_state_dicts(
            popularity=self.popularity.get_serving_state(),
            log=self.log.get_serving_state(),
            neural=self.network.get_serving_state() if self.network else {},
            ranker=self.ranker.get_state_dict(),
            visits=self.visits.get_state_dict(),
            content=self.content.get_serving_state(metadata),
            **{
                f"source{index}": model.get_serving_state(metadata)
                for index, model in enumerate(self.plugins)
            },
        )

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        super().load_state_dict(state, metadata)
        self.log.load_state_dict(extract_state_dict(state, "log"), metadata.item_count)
        self._adapter.load_state_dict(extract_state_dict(state, "drift"))
        self._set_format(int(state["format"][0]) if "format" in state else 2)
        self.ranker.load_state_dict(extract_state_dict(state, "ranker"))
        self.visits.load_state_dict(extract_state_dict(state, "visits"))
        self.content.load_state_dict(extract_state_dict(state, "content"))
        if self.network:
            self.network.load_state_dict(extract_state_dict(state, "neural"), metadata)
        for index, model in enumerate(self.plugins):
            model.load_state_dict(extract_state_dict(state, f"source{index}"), metadata)
