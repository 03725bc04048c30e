"""Adapts plugin classes to the `Model` interface."""

import heapq
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from nextclick_online_model.arrays import Array, StateDict
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import PLUGIN_MODEL, RankedItems
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.models.base import Model, ProgressCallback
from nextclick_online_model.neural.model import NeuralModel
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.plugins.events import Event, accepts_events, build_events
from nextclick_online_model.plugins.loading import (
    filter_plugin_options,
    format_not_loaded_error,
    get_plugin_class,
    get_settings_class,
)
from nextclick_online_model.plugins.session_model import SessionModel
from nextclick_online_model.settings import ModelSettings

_MAX_SCORE = float(np.finfo(np.float32).max)


def create_plugin_model(settings: ModelSettings, seed: int) -> Model:
    if (plugin := get_plugin_class(settings.name)) is None:
        return UnloadedModel(settings, seed)
    options = get_settings_class(plugin)(**filter_plugin_options(plugin, settings.options))
    if issubclass(plugin, SessionModel):
        return SessionModelAdapter(settings, seed, plugin(options, seed))
    return NeuralModel(settings, seed, encoder=partial(plugin, settings=options))


class SessionModelAdapter(Model):
    """Converts between item indices and the item ids that a `SessionModel` uses."""

    def __init__(self, settings: ModelSettings, seed: int, plugin: SessionModel) -> None:
        super().__init__(settings, seed)
        self._plugin: Any = plugin
        self._scores_with_events, self._learns_with_events = map(
            accepts_events, (plugin.scores, plugin.learn)
        )
        self._item_ids: Sequence[str] = ()

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        known, item_indices = metadata.item_count, metadata.item_indices
        unlearned = {item_id: item_index for item_index, item_id in enumerate(queries.unlearned_ids, known)}
        ids = [
            metadata.item_ids[item] if item < known else queries.unlearned_ids[item - known]
            for item in queries.sessions.items.tolist()
        ]
        events = (
            build_events(queries.sessions, ids, metadata, queries.values) if self._scores_with_events else []
        )
        ranking = RankedItems.create_empty(len(queries), k)
        ranking.reasons[:] = PLUGIN_MODEL
        for row, (start, last) in enumerate(
            zip(queries.starts.tolist(), queries.positions.tolist(), strict=True)
        ):
            session, scored = ids[start : last + 1], []
            for item_id, score in self._get_plugin_scores(session, events[start : last + 1]).items():
                if score != score:  # NaN
                    continue
                if (item := item_indices.get(item_id)) is not None:
                    if allowed_mask[item]:
                        scored.append((item, score))
                elif item_id in unlearned and item_id in session:
                    scored.append((unlearned[item_id], score))
            if best := heapq.nlargest(k, scored, key=itemgetter(1)):
                items, listed = zip(*best, strict=True)
                scores = np.clip(listed, -_MAX_SCORE, _MAX_SCORE)
                if min(score for _, score in scored) < 0:  # Fallback items score 0, and scores must descend.
                    scores = np.exp(scores - scores[0])
                ranking.items[row, : len(best)], ranking.scores[row, : len(best)] = items, scores
        return ranking

    def _get_plugin_scores(self, session: list[str], events: list[Event]) -> Mapping[str, float]:
        options = {"events": events} if self._scores_with_events else {}
        if not hasattr(scores := self._plugin.scores(session.copy(), **options), "items"):
            raise PluginError(
                f"{self.settings.name}.scores returned a {type(scores).__name__}. Return a dict of id to score."
            )
        return scores

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        super().learn_sessions(sessions, metadata, train=train)
        self._item_ids = metadata.item_ids
        if train:
            self._train_plugin(sessions, metadata)

    def _train_plugin(self, sessions: Sessions, metadata: ItemMetadata) -> None:
        ids = _convert_to_ids(sessions, metadata)
        if self._learns_with_events:
            for session, events in zip(ids, _convert_to_events(sessions, metadata), strict=True):
                self._plugin.learn(session, events=events)
        else:
            for session in ids:
                self._plugin.learn(session)

    def fit(
        self, sessions: Sessions, validation: Sessions, metadata: ItemMetadata, progress: ProgressCallback
    ) -> None:
        history = Sessions.concatenate([sessions, validation])
        self.learn_sessions(history, metadata, train=False)
        if type(self._plugin).fit is SessionModel.fit:
            self._train_plugin(history, metadata)
        else:
            options = (
                {"events": _convert_to_events(history, metadata)} if accepts_events(self._plugin.fit) else {}
            )
            self._plugin.fit(_convert_to_ids(history, metadata), **options)

    def evict_items(self, items: Array) -> None:
        super().evict_items(items)
        self._plugin.retire([self._item_ids[item] for item in items.tolist() if item < len(self._item_ids)])

    def get_state_dict(self) -> StateDict:
        return super().get_state_dict() | {"own": np.frombuffer(self._plugin.dump(), np.uint8)}

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        super().load_state_dict(state, metadata)
        self._item_ids = metadata.item_ids
        self._plugin.restore(state["own"].tobytes())


class UnloadedModel(Model):
    """Preserves the state of a plugin that was not loaded, so that its state directory can be read and saved."""

    def __init__(self, settings: ModelSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self._state: StateDict = {}

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        raise PluginError(format_not_loaded_error(self.settings.name))

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, *, train: bool = True) -> None:
        raise PluginError(format_not_loaded_error(self.settings.name))

    def get_state_dict(self) -> StateDict:
        return self._state

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        super().load_state_dict(state, metadata)
        self._state = state


def _convert_to_ids(sessions: Sessions, metadata: ItemMetadata) -> list[list[str]]:
    ids = [metadata.item_ids[item] for item in sessions.items.tolist()]
    return [ids[start:end] for start, end in pairwise(sessions.offsets.tolist())]


def _convert_to_events(sessions: Sessions, metadata: ItemMetadata) -> list[list[Event]]:
    events = build_events(sessions, [metadata.item_ids[item] for item in sessions.items.tolist()], metadata)
    return [events[start:end] for start, end in pairwise(sessions.offsets.tolist())]
