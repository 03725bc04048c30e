"""The state directory: one checkpoint of both roles, and the writes since.

state.json        the format and the settings
store/            RocksDB: the patterns and the other blobs. Its synced batch commits a checkpoint
journal.sqlite    the worker's visitors, and the writes that it acknowledged since the checkpoint
results.sqlite    the experiment's visitors
models/           the checkpoint's model and the published versions, which versions.json lists and pin.json pins
reports/          under `serve`, the worker's reports since the checkpoint
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nextclick.settings import Settings, load_settings
from nextclick.state import settings_file
from nextclick.state.checkpoint import WorkerSnapshot
from nextclick.state.learner_store import (
    Blobs,
    delete_database,
    lock_file,
)
from nextclick.state.learner_store import StateDirectoryLockedError as StateDirectoryLockedError
from nextclick.state.learner_store import translate_store_errors as translate_store_errors
from nextclick.state.reader import JOURNAL_FILE as JOURNAL_FILE
from nextclick.state.reader import StateReader
from nextclick.state.report_log import ReportLog
from nextclick_miner.storage.store import PatternStore

if TYPE_CHECKING:
    from nextclick.roles.learner import Learner
    from nextclick.roles.worker import Worker
    from nextclick.runtimes.embedded import EmbeddedRuntime

log = logging.getLogger(__name__)

# The blob with the position of each replayed input.
REPLAYS = "replays"


class StateDirectory(StateReader):
    """Adds writing. `acquire_lock`, `open_runtime` and `open_learner` make this process the only writer.

    Set `replicated` for a learner on Kafka: only the store, the settings and the model are needed to restore it.
    """

    # From `open_runtime`, for `save_learner`.
    _worker: Worker | None = None

    def acquire_lock(self) -> PatternStore:
        """Become the writer, check that all parts are at one checkpoint, and finish an interrupted save."""
        if self._is_locked:
            return self.store
        stored = self.read_settings()
        self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._exit_stack.enter_context(lock_file(self.path / "lock"))
        self._open_parts(stored, read_only=False)
        self.journal.apply_staged(self.checkpoint)
        ReportLog(self.path).clear()
        if stored and not (self.path / settings_file.FILE_NAME).exists():
            log.warning("%s was missing, and is recovered from the last checkpoint", settings_file.FILE_NAME)
            settings_file.write_settings(self.path, stored, self.checkpoint)
        self._is_locked = True
        return self.store

    def open_runtime(self, settings: Settings, *, force: bool = False) -> EmbeddedRuntime:
        """Return both roles with the journal applied, or empty ones for a new directory."""
        self.acquire_lock()
        self.validate_settings(settings, force)
        runtime, has_erasures = self._restore_runtime(settings)
        self._worker = runtime.worker
        if has_erasures:
            self.save_runtime(runtime)
        return runtime

    def open_learner(self, settings: Settings, *, force: bool = False) -> Learner:
        """Return the learner as of the checkpoint, without applying the journal."""
        self.acquire_lock()
        self.validate_settings(settings, force)
        return self.learner_store.load_learner(settings)

    def save_runtime(
        self,
        runtime: EmbeddedRuntime,
        extra: Blobs | None = None,
        *,
        publish: bool = False,
        full_snapshot: bool = False,
    ) -> None:
        """Write a checkpoint that includes the `extra` blobs. With `publish`, `serve` starts on its model."""
        learner = runtime.learner
        self.write_checkpoint(learner, runtime.worker, extra, full_snapshot)
        if full_snapshot:
            self.versions.clear_manifest()
        if publish:
            self.versions.publish_model(learner.version, learner.counters["learned_sessions"])
        self.learner_store.delete_obsolete_data()

    def save_learner(self, learner: Learner, extra: Blobs | None = None) -> None:
        """Write a checkpoint of `learner`. It has the worker from `open_runtime` until `drop_worker_state`."""
        self.write_checkpoint(learner, self._worker, extra)
        self.learner_store.delete_obsolete_data()

    def drop_worker_state(self, learner: Learner) -> None:
        """Delete the visitors and the journal from disk, once another system owns them."""
        self._worker = None
        if self.checkpoint.has_journal:
            self.save_learner(learner)
            self.compact_store()

    def write_checkpoint(
        self, learner: Learner, worker: Worker | None, extra: Blobs | None = None, full_snapshot: bool = False
    ) -> None:
        """Commit both roles. `worker` must have processed the journal up to `journal.position`."""
        checkpoint = self.checkpoint.create_successor(
            journal_position=self.journal.position if worker else 0,
            has_journal=worker is not None,
            has_results_database=not self._is_replicated,
        )
        if worker is None:
            self.learner_store.write_checkpoint(
                learner, WorkerSnapshot(checkpoint, {"sessionizer": None}), extra
            )
            self.journal.close()
            delete_database(self.path / JOURNAL_FILE)
            return
        blobs, records = worker.drain_state(full_snapshot)
        self.journal.stage_records(self.checkpoint, checkpoint, records)
        self.learner_store.write_checkpoint(learner, WorkerSnapshot(checkpoint, blobs), extra, full_snapshot)
        self.journal.apply_staged(checkpoint)

    def overwrite_runtime(self, runtime: EmbeddedRuntime) -> None:
        """Replace the directory's state by `runtime`, which was not opened from it."""
        self.acquire_lock()
        # Until the batch is written, the files of the previous state must stay unchanged.
        numbers = [*self.versions.list_file_numbers(), *self.versions.metadata_by_number]
        runtime.learner.version.number = max([runtime.learner.version.number, *(n + 1 for n in numbers)])
        self.journal.position = (self.journal.get_position_range() or (0, 0))[1]
        runtime.learner.version.flush_updates()  # so that it returns the same lists as its saved copy
        self.save_runtime(runtime, {REPLAYS: None}, publish=True, full_snapshot=True)

    def compact_store(self) -> None:
        self.learner_store.compact_store()


@contextmanager
def open_runtime(
    state: Path | None, config: Path | None = None, force: bool = False, **overrides: Any
) -> Iterator[EmbeddedRuntime]:
    """Yield a runtime for one command. With a `state` directory, it is saved unless the block raises."""
    if state is None:
        settings = load_settings(config, **overrides)
        from nextclick.runtimes.embedded import EmbeddedRuntime

        yield EmbeddedRuntime(settings)
        return
    with StateDirectory(state) as state_directory:
        settings = state_directory.resolve_settings(config, **overrides)
        yield (runtime := state_directory.open_runtime(settings, force=force))
        state_directory.save_runtime(runtime, publish=True)
