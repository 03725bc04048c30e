"""The learner's part of a state directory: RocksDB, the model files and the experiment's visitors."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from nextclick.experiments.results import VISITOR_PREFIX
from nextclick.settings import Settings
from nextclick.state.checkpoint import Checkpoint, WorkerSnapshot
from nextclick.state.row_database import RowDatabase
from nextclick.state.settings_file import write_settings
from nextclick.versions.files import DirectoryVersionStore
from nextclick_miner.storage.store import PatternStore, StoreError
from nextclick_streams.errors import UserError
from nextclick_streams.sessions.store import RESET_RECORD, StateRecord

if TYPE_CHECKING:
    from nextclick.roles.learner import Learner

Blobs = Mapping[str, bytes | None]
RESULTS_FILE = "results.sqlite"
# Overwritten blobs stay in RocksDB's files until a compaction, and with them ids past their retention.
COMPACTION_INTERVAL_SECONDS = 3600
# The learner process of a killed server may hold the lock for a moment.
LOCK_TIMEOUT_SECONDS = 10


class StateDirectoryLockedError(UserError):
    """Another process is the directory's writer."""


class LearnerStore:
    """The store's batch is the commit point of a checkpoint. A reader sees the last commit before it was opened."""

    def __init__(self, path: Path, versions: DirectoryVersionStore, read_only: bool = False) -> None:
        self.path, self.versions, self._is_read_only = path, versions, read_only
        with ExitStack() as stack, translate_store_errors():
            if not read_only:
                stack.enter_context(lock_file(path / "learner.lock", LOCK_TIMEOUT_SECONDS))
            self.store = stack.enter_context(closing(PatternStore(path / "store", read_only)))
            self.checkpoint = Checkpoint.from_store(self.store)
            self._exit_stack = stack.pop_all()
        self.results_database: RowDatabase | None = None
        self._saved_catalog_revision: int | None = None
        self._compaction_time = -math.inf

    def open_results_database(self) -> None:
        if self.checkpoint.has_results_database:
            database = self._get_results_database()
            database.validate_checkpoint(self.checkpoint)
            if not self._is_read_only:
                database.apply_staged(self.checkpoint)

    def get_blob(self, name: str) -> bytes | None:
        return self.store.get_blob(name)

    def iter_blobs(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """Like `PatternStore.iter_blobs`, followed by the matching rows of the results database."""
        rows = (
            self._get_results_database().read_rows(self.checkpoint)
            if self.checkpoint.has_results_database
            else {}
        )
        return chain(
            self.store.iter_blobs(prefix), (row for row in rows.items() if row[0].startswith(prefix))
        )

    def load_learner(self, settings: Settings, with_model: bool = True) -> Learner:
        """Without `with_model`, the learner has no catalogue and cannot train."""
        from nextclick.catalog.catalog import Catalog
        from nextclick.learning.mining import MiningStage
        from nextclick.learning.training import TrainingStage
        from nextclick.roles.learner import Learner

        catalog, training = Catalog(settings.catalog), None
        with translate_store_errors():
            mining = MiningStage(settings, catalog, self.store)
            if with_model:
                number = self.get_blob("model")
                version = None if number is None else self.versions.load_latest_valid(settings, int(number))
                training = TrainingStage(settings, catalog, mining.miner, version)
                # A published version may be newer than the checkpoint, and no number may identify two models.
                training.version.number = max([training.version.number, *self.versions.metadata_by_number])
                if data := self.get_blob("catalog"):
                    catalog.load_bytes(data)
                    self._saved_catalog_revision = catalog.revision
            learner = Learner(settings, mining, training)
            if data := self.get_blob("monitor"):
                learner.monitor.load_bytes(data)
            learner.results.load_state(self)
            has_fingerprints = learner.load_state(self.store)
        if (summary := learner.monitor.get_summary())["clicks"]:
            learner.schedule.start_clock(summary["first_click"])
            if not has_fingerprints:
                learner.deduplicator.extend_evicted_range(summary["first_click"], summary["last_click"])
        return learner

    def write_checkpoint(
        self,
        learner: Learner,
        snapshot: WorkerSnapshot,
        extra: Blobs | None = None,
        full_snapshot: bool = False,
    ) -> None:
        """Commit `learner`, the worker's `snapshot` and the `extra` blobs, or nothing.

        Set `full_snapshot` if `learner` was loaded from elsewhere. Call `delete_obsolete_data` afterwards.
        """
        checkpoint = snapshot.checkpoint
        # "saves" and "journal" identify a checkpoint of release 0.2.0.
        blobs = snapshot.blobs | dict.fromkeys(("saves", "journal"))
        blobs |= {"checkpoint": msgspec.json.encode(checkpoint), "monitor": learner.monitor.to_bytes()}
        catalog_revision = self._saved_catalog_revision
        # 1. The parts outside the store, which take effect only when the batch names them.
        if learner.can_train:
            version, catalog = learner.version, learner.training.catalog
            self.versions.write_model_file(version.number, version.to_bytes())
            blobs["model"] = b"%d" % version.number
            if (catalog_revision := catalog.revision) != self._saved_catalog_revision:
                blobs["catalog"] = catalog.to_bytes()
        blobs["settings"] = write_settings(self.path, learner.settings, checkpoint)
        blobs |= self._stage_results(learner, checkpoint, full_snapshot)
        # 2. The batch.
        if learner.has_stale_ids or full_snapshot or not self.checkpoint.token:
            self._compaction_time = -math.inf
        learner.commit_state(self.store, {**blobs, **(extra or {})}, full_snapshot)
        learner.results.mark_saved()
        if not checkpoint.has_results_database:
            learner.deleted_blob_names.clear()
        self.checkpoint, self._saved_catalog_revision = checkpoint, catalog_revision

    def delete_obsolete_data(self) -> None:
        """Complete `write_checkpoint`. After a failure, the next successful call has the same effect."""
        if self.checkpoint.has_results_database:
            self._get_results_database().apply_staged(self.checkpoint)
        else:
            if self.results_database:
                self.results_database.close()
                self.results_database = None
            delete_database(self.path / RESULTS_FILE)
        if number := self.get_blob("model"):
            self.versions.prune_files(int(number))
        if time.monotonic() - self._compaction_time > COMPACTION_INTERVAL_SECONDS:
            self.compact_store()

    def erase_deleted_visitors(self, learner: Learner) -> None:
        """Erase from disk the visitors that `learner` has deleted, unless `learner.has_stale_ids`."""
        if self.checkpoint.has_results_database:
            database = self._get_results_database()
            database.delete_rows(learner.deleted_blob_names)
            database.truncate_wal()
        learner.deleted_blob_names.clear()
        if self._compaction_time == -math.inf:
            self.compact_store()

    def compact_store(self) -> None:
        self.store.compact_files()
        self._compaction_time = time.monotonic()

    def close(self) -> None:
        if self.results_database:
            self.results_database.close()
        self._exit_stack.close()

    def _get_results_database(self) -> RowDatabase:
        if self.results_database is None:
            self.results_database = RowDatabase(self.path / RESULTS_FILE, self._is_read_only)
        return self.results_database

    def _stage_results(self, learner: Learner, checkpoint: Checkpoint, full_snapshot: bool) -> Blobs:
        """Stage the experiment's changed visitors for `checkpoint`, and return its blobs for the batch."""
        # The visitors also move between RocksDB and SQLite if the kind of checkpoint changes.
        full_snapshot |= self.checkpoint.has_results_database != checkpoint.has_results_database
        blobs = learner.results.get_changed_blobs(full_snapshot)
        if checkpoint.has_results_database:
            names = [name for name in blobs if name.startswith(VISITOR_PREFIX)]
            rows = [StateRecord(name, name, blobs.pop(name)) for name in names]
            self._get_results_database().stage_records(
                self.checkpoint, checkpoint, [RESET_RECORD] * full_snapshot + rows
            )
        stale_names = [name for name, _ in self.store.iter_blobs(VISITOR_PREFIX)] if full_snapshot else []
        return dict.fromkeys(stale_names) | blobs


def delete_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def lock_file(path: Path, timeout_seconds: float = 0) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout_seconds)
    except filelock.Timeout:
        raise StateDirectoryLockedError(
            f"{path.parent} is in use by another nextclick process; stop that one, or use another directory"
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def translate_store_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        # The miner's package cannot import UserError, but words its errors the same way.
        raise UserError(str(error)) from None
    except msgspec.DecodeError as error:
        raise UserError(
            f"The state directory's store/ is corrupt ({error}); restore it from a backup"
        ) from None
