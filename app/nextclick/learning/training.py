"""The learner's training stage: trains the models on closed sessions."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, compress

import msgspec
import numpy as np

from nextclick.catalog.catalog import Catalog
from nextclick.settings import Settings
from nextclick.versions.encoding import encode_sessions
from nextclick.versions.pattern_memory import PatternMemory
from nextclick.versions.version import ModelVersion
from nextclick_miner.storage.snapshot import PatternSource
from nextclick_online_model.arrays import Array, compute_offsets
from nextclick_online_model.data.sessions import Sessions
from nextclick_online_model.models.base import ProgressCallback
from nextclick_streams.errors import UserError
from nextclick_streams.events import Session
from nextclick_streams.sessions.visitors import MAX_HISTORY

_TRAIN_FRACTION = 0.9
_PATTERNS_PER_CLICK = 3
_IDLE_WINDOWS = 2


class TrainingStage:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        patterns: PatternSource,
        version: ModelVersion | None = None,
    ) -> None:
        if settings.model.device == "cuda":
            from nextclick_online_model.neural.training.device_check import find_gpu_problem

            if problem := find_gpu_problem("cspm"):
                raise UserError(f"Cannot train on the GPU: {problem}. Use --device auto or --device cpu.")
        self.settings, self.catalog, self.patterns = settings, catalog, patterns
        self.version = version or ModelVersion.from_settings(settings)
        self.version.backfill_pending_models()
        self._clicks_since_snapshot = 0
        self._next_sweep = 0

    def compute_new_item_ratios(self, sessions: list[Session]) -> Array:
        """Return, per session, the fraction of clicks on items with no previous click."""
        lengths = np.array([len(session.items) for session in sessions])
        new = self.version.vocabulary.is_new(_collect_item_ids(sessions))
        return np.add.reduceat(new, compute_offsets(lengths)[:-1], dtype=np.float64) / lengths

    def learn_sessions(self, sessions: list[Session], *, train: bool = True) -> None:
        """Update the models with `sessions`. If `train` is False, update counts and skip gradient steps."""
        if any(session.later_history.items for session in sessions):
            sessions = [session for session in map(_drop_counted_events, sessions) if session.items]
            if not sessions:
                return
        self._evict_idle_items(max(session.end for session in sessions))
        encoded = self._encode_sessions(sessions)
        self._clicks_since_snapshot += len(encoded.items)
        item_metadata = replace(self.version.item_metadata, unmined_clicks=self._clicks_since_snapshot)
        for model in self.version.models.values():
            model.learn_sessions(encoded, item_metadata, train=train)

    def sync_patterns(self) -> None:
        # A snapshot's cost is linear in the pattern count, so the click interval between snapshots scales with it.
        if self._clicks_since_snapshot * _PATTERNS_PER_CLICK >= len(self.version.pattern_memory):
            self._snapshot_patterns()

    def fit(
        self, sessions: list[Session], mine: Callable[[list[Session]], object], progress: ProgressCallback
    ) -> None:
        """Train on `sessions` for multiple epochs.

        The last 10% is the validation set for early stopping, and is learned last.
        """
        history, validation = self._encode_sessions(sessions).split_by_fraction(_TRAIN_FRACTION)
        mine(sessions[: len(history)])
        history.mined[:] = True
        self._snapshot_patterns()
        for model in self.version.models.values():
            model.fit(history, validation, self.version.item_metadata, progress)
        mine(sessions[len(history) :])
        self._snapshot_patterns()
        self.flush_updates()

    def drain_losses(self) -> Array:
        return self.version.model.drain_losses()

    def flush_updates(self) -> None:
        """Apply deferred updates, so that `version` and its serialized copy return the same scores."""
        self.version.flush_updates()

    def get_sizes(self) -> dict[str, int]:
        vocabulary = self.version.vocabulary
        sizes = {
            "learned_items": int(vocabulary.clicked.sum()),
            "learned_values": len(vocabulary.values.indices),
        }
        return sizes | {"served_patterns": len(self.version.pattern_memory)} | self.version.model.get_sizes()

    def _encode_sessions(self, sessions: list[Session]) -> Sessions:
        version = self.version
        version.prepare_update()
        version.add_items(version.vocabulary.sync_catalog(self.catalog))
        items = version.vocabulary.add_clicked_items(
            _collect_item_ids(sessions), sessions[-1].end, self.catalog
        )
        return encode_sessions(sessions, items, version.vocabulary)

    def _snapshot_patterns(self) -> None:
        self.version.mark_changed()
        self.version.pattern_memory = PatternMemory.from_miner(self.patterns, self.version.vocabulary)
        self._clicks_since_snapshot = 0

    def _evict_idle_items(self, now: int) -> None:
        """Evict idle items that are not in the catalogue, to bound the size of every store."""
        window = self.settings.window_ms
        if window is None or now < self._next_sweep:
            return
        self._next_sweep = now + window // 2
        version, idle_ms = self.version, _IDLE_WINDOWS * window
        vocabulary = version.vocabulary
        idle = vocabulary.get_ids(vocabulary.find_idle_items(now, idle_ms)).tolist()
        self.catalog.expire_items(now - idle_ms, keep=vocabulary.items.indices.keys() - idle)
        listed = self.catalog.get_item_ids()
        if len(items := vocabulary.items.find_indices([item for item in idle if item not in listed])):
            version.prepare_update()
            values = vocabulary.evict_items(items)
            for model in version.models.values():
                model.evict_items(items)
                model.evict_values(values)
            self._snapshot_patterns()
            version.flush_updates()


def _drop_counted_events(session: Session) -> Session:
    """Drop the events that the visitor's later-dated sessions, which were learned first, already have."""
    later = session.later_history
    if not later.items:
        return session
    # A history that is full of later events does not record this session, so its repeats could not be detected.
    is_recorded = len(later.items) < MAX_HISTORY
    counted = set(zip(later.items, later.types, strict=True))
    types = session.types or bytes(len(session.items))
    kept = [is_recorded and event not in counted for event in zip(session.items, types, strict=True)]
    return msgspec.structs.replace(
        session,
        items=list(compress(session.items, kept)),
        types=bytes(compress(session.types, kept)),
        times=tuple(compress(session.times, kept)),
    )


def _collect_item_ids(sessions: list[Session]) -> list[str]:
    return list(chain.from_iterable(session.items for session in sessions))
