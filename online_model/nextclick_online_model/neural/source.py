"""Trains a network on a background thread while its last published weights serve requests."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from nextclick_online_model.arrays import (
    Array,
    StateDict,
    allocating_kernel,
    compute_offsets,
    compute_unique,
    extract_state_dict,
    prefix_state_dicts,
)
from nextclick_online_model.data.item_metadata import ItemMetadata
from nextclick_online_model.data.ranking import NETWORK, SOFTMAX_TOP_K, VIEWED, RankedItems
from nextclick_online_model.data.session_log import SessionLog
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.models.base import ProgressCallback
from nextclick_online_model.neural.inference.scorer import NetworkScorer, WeightUpdate, compute_item_vectors
from nextclick_online_model.neural.networks.embeddings import get_embedding_indices
from nextclick_online_model.neural.networks.factory import Architecture
from nextclick_online_model.settings import DeviceError, ModelSettings

if TYPE_CHECKING:
    from nextclick_online_model.neural.training.trainer import Trainer

logger = logging.getLogger(__name__)

FIRST_TRAINING_CLICKS = 400
_MIN_TARGETS = 32
_REFRESHED_PER_TARGET = 24


def _retry_on_cpu[Method: Callable[..., Any]](method: Method) -> Method:
    """Make a `NetworkSource` method run again on the CPU if it fails on a GPU."""

    @wraps(method)
    def call_with_fallback(source: "NetworkSource", *arguments: Any) -> Any:
        try:
            return method(source, *arguments)
        except RuntimeError as error:
            source._abandon_gpu(error)
        return method(source, *arguments)

    return call_with_fallback  # type: ignore[return-value]


class NetworkSource:
    """The caller owns `log`, and must add sessions to it before passing them to this class.

    torch is imported only when training starts, so an inference-only process never loads it.
    """

    def __init__(
        self, architecture: Architecture, settings: ModelSettings, seed: int, log: SessionLog
    ) -> None:
        self.settings, self._architecture, self._seed, self._log = settings, architecture, seed, log
        self.scorer = NetworkScorer(architecture, settings)
        self.repeat_lift = 0.0
        self._trainer: Trainer | None = None
        self._loaded_state: StateDict = {}
        self._replay_buffer_is_current = False
        self._pending_sessions: list[Sessions] = []
        self._job: Future[WeightUpdate] | None = None
        self._losses = np.empty(0)
        self._job_sessions: list[Sessions] = []
        self._refresh_cursor = 0
        self._are_vectors_stale = False
        # While a GPU trains: a host copy of the last good weights, since a failed GPU cannot be read.
        self._gpu_backup: StateDict | None = None
        self._targets_until_backup = 0

    @property
    def is_trained(self) -> bool:
        return self.scorer.item_count > 0

    @property
    def vectors(self) -> Array:
        return self.scorer.vectors

    def search_items(self, sessions: Array, allowed_mask: Array, k: int) -> tuple[Array, Array]:
        return self.scorer.search_items(sessions, allowed_mask, k)

    def score_candidates(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        """Return the logits of the session's items, indexed by distance, and of the top `k` other items."""
        return self.compute_logits(queries, metadata, k, allowed_mask).boost_reason(VIEWED, self.repeat_lift)

    def compute_logits(
        self, queries: Queries, metadata: ItemMetadata, k: int, allowed_mask: Array
    ) -> RankedItems:
        sessions, session_items = self.encode_queries(queries, metadata)
        search_count = max(k, SOFTMAX_TOP_K) + int((session_items.items >= 0).sum(1).max(initial=0))
        items, scores = self.search_items(
            sessions, self.scorer.get_comparable_mask(metadata, allowed_mask), search_count
        )
        items[(items[:, :, None] == session_items.items[:, None, :]).any(2)] = -1
        reasons = np.full(items.shape, NETWORK, np.uint8)
        return RankedItems(
            *map(
                np.hstack,
                (
                    (session_items.items, items),
                    (session_items.scores, scores),
                    (session_items.reasons, reasons),
                ),
            )
        )

    def encode_queries(self, queries: Queries, metadata: ItemMetadata) -> tuple[Array, RankedItems]:
        """Return session vectors [queries, d] and the logits of each session's distinct items, indexed by
        distance.
        """
        sessions, batch, logits = self.scorer.encode_queries(queries, metadata)
        rows, _, distances, count = batch.history
        return sessions, RankedItems(
            *_arrange_by_distance(count, rows, distances, batch.session_items, logits)
        )

    @property
    def trainer(self) -> "Trainer":
        if self._trainer is None:
            from nextclick_online_model.neural.training.device_check import select_device
            from nextclick_online_model.neural.training.trainer import Trainer

            settings = select_device(self._architecture, self.settings)
            if settings.device == "cuda":
                self._gpu_backup = self._loaded_state
            else:
                self.settings = settings
            self._trainer = Trainer(self._architecture, settings, self._seed, self._loaded_state)
            self._loaded_state = {}
        return self._trainer

    def _abandon_gpu(self, error: RuntimeError) -> None:
        """Continue on the CPU from the last good weights. Re-raise `error` if no GPU was training."""
        if self._gpu_backup is None or isinstance(error, DeviceError):
            raise error
        from nextclick_online_model.neural.training.device_check import fall_back_to_cpu, summarize_error

        self.settings = fall_back_to_cpu(self.settings, summarize_error(error))
        self._trainer, self._loaded_state, self._gpu_backup = None, self._gpu_backup, None
        self._replay_buffer_is_current, self._are_vectors_stale = False, True

    def _back_up_gpu_weights(self) -> None:
        if self._gpu_backup is not None:
            state = self.trainer.get_state_dict()
            if all(np.isfinite(array).all() for array in state.values()):
                # One target per copied row keeps the cost per target constant.
                self._gpu_backup, self._targets_until_backup = state, len(state["items"])

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        from nextclick_online_model.neural.training.threads import set_local_thread_count

        return ThreadPoolExecutor(1, "nextclick-trainer", set_local_thread_count, (1,))

    def learn_sessions(self, sessions: Sessions, metadata: ItemMetadata, train: bool = True) -> None:
        """Start a background job that trains on `sessions` and on replayed sessions."""
        self.wait_for_training()
        if not (train and sessions.target_count):
            self._add_untrained_sessions(sessions)
            return
        self._pending_sessions.append(sessions)
        enough_clicks = self._log.size >= min(FIRST_TRAINING_CLICKS, self.settings.remembered_clicks // 2)
        if enough_clicks and sum(pending.target_count for pending in self._pending_sessions) >= _MIN_TARGETS:
            metadata = _update_unmined_clicks(metadata, sessions)
            self._job_sessions, self._pending_sessions = self._pending_sessions, []
            sessions = Sessions.concatenate(self._job_sessions)
            self._fill_replay_buffer(len(sessions))
            self._job = self._executor.submit(self._run_training_job, sessions, metadata)

    @_retry_on_cpu
    def _add_untrained_sessions(self, sessions: Sessions) -> None:
        if self._replay_buffer_is_current:
            self.trainer.replay_buffer.add_sessions(sessions)

    @_retry_on_cpu
    def _fill_replay_buffer(self, new_sessions: int) -> None:
        if not self._replay_buffer_is_current:
            logged = self._log.get_sessions()
            self.trainer.reset_replay_buffer(logged.select_rows(np.arange(len(logged) - new_sessions)))
            self._replay_buffer_is_current = True

    def _run_training_job(self, sessions: Sessions, metadata: ItemMetadata) -> WeightUpdate:
        trainer = self.trainer
        losses = trainer.train_windows(trainer.replay_buffer.add_sessions(sessions), metadata, trainer.replay)
        # Item vectors depend on value embeddings, so refresh all of them round-robin, in proportion to the traffic.
        refreshed = self._refresh_cursor + np.arange(
            min(sessions.target_count * _REFRESHED_PER_TARGET, metadata.item_count)
        )
        self._refresh_cursor = (self._refresh_cursor + len(refreshed)) % metadata.item_count
        stale = (np.arange(metadata.item_count) >= self.scorer.item_count) | self._are_vectors_stale
        stale[refreshed % metadata.item_count] = stale[sessions.items] = True
        # Replacing all vectors is cheaper than indexing most of them.
        update = trainer.build_update(np.flatnonzero(stale | (stale.mean() > 0.7)), metadata, losses)
        targets = sessions.lengths[sessions.lengths > 1] - 1
        update.losses = np.add.reduceat(update.losses, compute_offsets(targets)[:-1]) / targets
        self._are_vectors_stale = False
        self._targets_until_backup -= sessions.target_count
        if self._targets_until_backup <= 0:
            self._back_up_gpu_weights()
        return update

    @_retry_on_cpu
    def fit_history(
        self, sessions: Sessions, validation: Sessions, metadata: ItemMetadata, progress: ProgressCallback
    ) -> None:
        if sessions.target_count:
            from nextclick_online_model.neural.training.fitting import fit_history

            windows, metadata = (
                self._add_to_replay_buffer(sessions),
                _update_unmined_clicks(metadata, sessions),
            )
            self.repeat_lift = fit_history(
                self.trainer,
                windows,
                validation,
                metadata,
                progress,
                self._publish_weights,
                self.compute_logits,
            )

    @_retry_on_cpu
    def fit_latest(self, validation: Sessions, metadata: ItemMetadata) -> None:
        if validation.target_count:
            from nextclick_online_model.neural.training.fitting import fit_latest

            windows = self._add_to_replay_buffer(validation)
            fit_latest(
                self.trainer, windows, _update_unmined_clicks(metadata, validation), self._publish_weights
            )

    def _publish_weights(self, metadata: ItemMetadata) -> None:
        self._apply_full_update(metadata)
        self._back_up_gpu_weights()

    def _add_to_replay_buffer(self, sessions: Sessions) -> Array:
        self.wait_for_training()
        self._fill_replay_buffer(len(sessions))
        return self.trainer.replay_buffer.add_sessions(sessions)

    @property
    def is_training(self) -> bool:
        return self._job is not None and not self._job.done()

    def wait_for_training(self) -> None:
        """Wait for the running job and apply its update. Waiting at fixed points keeps replays deterministic."""
        if self._job is not None:
            job, self._job = self._job, None
            try:
                if self._apply_update(update := job.result()):
                    self._losses = update.losses
            except RuntimeError as error:
                self._abandon_gpu(error)
                self._pending_sessions = self._job_sessions

    def drain_losses(self) -> Array:
        losses, self._losses = self._losses, np.empty(0)
        return losses

    @_retry_on_cpu
    def flush_updates(self, metadata: ItemMetadata) -> None:
        """Publish the latest weights and recompute every item vector."""
        self.wait_for_training()
        all_items = np.arange(metadata.item_count)
        if stored := self._loaded_state:
            vectors = compute_item_vectors(stored, *get_embedding_indices(all_items, metadata))
            self.scorer.apply_update(
                WeightUpdate(extract_state_dict(stored, "network"), stored["values"], all_items, vectors)
            )
        elif self._trainer:
            self._apply_full_update(metadata)

    def _apply_full_update(self, metadata: ItemMetadata) -> None:
        all_items = np.arange(metadata.item_count)
        if not self._apply_update(self.trainer.build_update(all_items, metadata)):
            self._apply_update(self.trainer.build_update(all_items, metadata))

    def _apply_update(self, update: WeightUpdate) -> bool:
        if update.is_finite:
            self.scorer.apply_update(update)
        else:
            logger.error("A training update was not finite. Rolled back to the last valid weights.")
            self.trainer.roll_back_weights(self.scorer.weights, self.scorer.values)
        return update.is_finite

    @_retry_on_cpu
    def add_items(self, items: Array, metadata: ItemMetadata) -> None:
        """Compute vectors for `items` and for all items without one.

        An inference-only instance does not import torch.
        """
        self.wait_for_training()
        if self.is_trained and (len(items) or self.scorer.item_count < metadata.item_count):
            items = compute_unique(
                np.concatenate([items, np.arange(self.scorer.item_count, metadata.item_count)])
            )
            if self._trainer:
                vectors = self._trainer.compute_item_vectors(items, metadata)
            else:
                tables = self._loaded_state or self.scorer.shared_tables
                vectors = compute_item_vectors(tables, *get_embedding_indices(items, metadata))
            self.scorer.set_vectors(items, vectors)

    @_retry_on_cpu
    def evict_items(self, items: Array) -> None:
        """Reset the embeddings of `items`. Must be called after the log has evicted them."""
        self.wait_for_training()
        self._pending_sessions, self._replay_buffer_is_current = [], False
        if self.is_trained:
            self.trainer.tables["items"].reset_rows(items)
            self._back_up_gpu_weights()
            self.vectors[items[items < self.scorer.item_count]] = 0

    @_retry_on_cpu
    def evict_values(self, values: Array) -> None:
        self.wait_for_training()
        if self.is_trained:
            self.trainer.tables["values"].reset_rows(values)
            self._back_up_gpu_weights()
            self.scorer.values = self.scorer.values.copy()
            self.scorer.values[values[values < len(self.scorer.values) - 1] + 1] = 0

    @_retry_on_cpu
    def get_state_dict(self) -> StateDict:
        """Return the state including the running job's update, which serves only after the next
        `wait_for_training`.
        """
        if self._job and (self._job.exception() or not self._job.result().is_finite):
            self.wait_for_training()
        if not self._loaded_state and not self._trainer:
            return {}
        return (self._loaded_state or self.trainer.get_state_dict()) | {
            "repeat_lift": np.array([self.repeat_lift])
        }

    def get_serving_state(self) -> StateDict:
        if not self.is_trained:
            return {}
        return prefix_state_dicts(serving=self.scorer.get_state_dict()) | {
            "repeat_lift": np.array([self.repeat_lift])
        }

    def load_state_dict(self, state: StateDict, metadata: ItemMetadata) -> None:
        """Load a checkpoint, a serving state, or both merged."""
        if not state:
            return
        self._trainer, self._replay_buffer_is_current, self._gpu_backup = None, False, None
        self.repeat_lift, self._loaded_state = float(state["repeat_lift"][0]), {}
        if "items" in state:
            # Format 1 has no event embeddings. Zero rows reproduce its scores, and are trained from there.
            self._loaded_state = {"network.events": np.zeros_like(self.scorer.weights["events"])} | {
                name: array for name, array in state.items() if not name.startswith("serving.")
            }
        if serving_state := extract_state_dict(state, "serving"):
            self.scorer.load_state_dict(serving_state)
        else:
            self.flush_updates(metadata)


@allocating_kernel
def _arrange_by_distance(
    count: int, rows: Array, distances: Array, items: Array, logits: Array
) -> tuple[Array, Array, Array]:
    shape = count, (distances.max() + 1 if len(distances) else 1)
    session_items, session_item_logits = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    for pair, row in enumerate(rows):
        session_items[row, distances[pair]], session_item_logits[row, distances[pair]] = (
            items[pair],
            logits[pair],
        )
    return session_items, session_item_logits, np.full(shape, VIEWED, np.uint8)


def _update_unmined_clicks(metadata: ItemMetadata, latest: Sessions) -> ItemMetadata:
    return replace(
        metadata, unmined_clicks=max(metadata.unmined_clicks, int(latest.lengths[~latest.mined].sum()))
    )
