"""Decides when a role's save to disk is followed by a checkpoint in Kafka, and confirms erasures."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from confluent_kafka import Producer

from nextclick.roles.scheduler import SaveScheduler
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointManager, CheckpointPosition
from nextclick.settings import Settings
from nextclick_miner.storage.store import PatternStore

SAVE_SECONDS = 2.0
MAX_SAVE_TIME_FRACTION = 0.05  # of the role's wall time


class StoreReplicator:
    """Use only after the outputs up to `position` are committed to Kafka, so that the disk is never ahead."""

    def __init__(
        self,
        settings: Settings,
        store: PatternStore,
        position: CheckpointPosition,
        checkpoints: CheckpointManager,
        begin_transaction: Callable[[], AbstractContextManager[Producer]],
        save: Callable[[Mapping[str, bytes]], object],
        read_files: Callable[[], Mapping[str, bytes]] = dict,
    ) -> None:
        """`save` writes the role's state with the given blobs. `read_files` returns the files outside `store`."""
        self._store, self._position, self._checkpoints = store, position, checkpoints
        self._begin_transaction, self._save, self._read_files = begin_transaction, save, read_files
        self._scheduler = SaveScheduler(
            self._save_position_or_checkpoint,
            SAVE_SECONDS,
            MAX_SAVE_TIME_FRACTION,
            retry_path=store.path.parent,
        )
        # The sessions after the checkpoint must still be within the topic's retention when it is restored.
        self._interval_seconds = min(settings.kafka.checkpoint_seconds, settings.retention_ms / 4000)
        self._checkpoint_time, self._erasure_due = time.monotonic(), 0.0
        self._is_closing = False

    @property
    def is_disk_writable(self) -> bool:
        return self._scheduler.is_disk_writable

    def save_if_due(self, changed: bool) -> None:
        started = time.monotonic()
        if self._position.must_erase and self.is_disk_writable and started >= self._erasure_due:
            # A client waits for the erasure, so it may take half of the wall time.
            self._scheduler.save_now()
            self._erasure_due = 2 * time.monotonic() - started
        else:
            self._scheduler.save_if_due(changed or self._is_checkpoint_due())

    def save_before_closing(self) -> None:
        """Save to disk only, since the lease may be lost."""
        self._is_closing = True
        if self._scheduler.is_dirty:
            self._scheduler.save_now()

    def write_checkpoint(self, produce_extra: Callable[[Producer], object] = lambda producer: None) -> None:
        """Save the store and upload a checkpoint. `produce_extra` may write more messages in the same transaction."""
        position = self._position
        self._save(position.to_blobs())
        with self._begin_transaction() as producer:
            self._checkpoints.upload_checkpoint(producer, self._store, position, self._read_files())
            produce_extra(producer)
        self._store.mark_replicated()
        self._checkpoint_time = time.monotonic()
        # The saved position keeps `must_erase` until these steps succeed, so they are repeated after a failure.
        if position.must_erase:
            self._store.compact_files()
            with self._begin_transaction() as producer:
                self._checkpoints.confirm_erasure(producer, position)
            position.must_erase = False
            self._store.write_blobs(position.to_blobs())

    def _is_checkpoint_due(self) -> bool:
        latest, position = self._checkpoints.latest, self._position
        is_old = time.monotonic() - self._checkpoint_time > self._interval_seconds
        return position.must_erase or bool(is_old and latest and latest.offset < position.offset)

    def _save_position_or_checkpoint(self) -> None:
        if self._is_checkpoint_due() and not self._is_closing:
            self.write_checkpoint()
        else:
            self._save(self._position.to_blobs())
