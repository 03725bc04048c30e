"""Opens the parts of a state directory at one checkpoint, and loads the roles from them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from nextclick.settings import Settings, load_settings
from nextclick.settings.plugins import require_plugins
from nextclick.state import settings_file
from nextclick.state.checkpoint import Checkpoint, InconsistentStateError
from nextclick.state.journal import Journal, replay_record
from nextclick.state.learner_store import (
    LearnerStore,
    delete_database,
    translate_store_errors,
)
from nextclick.versions.files import DirectoryVersionStore
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError

if TYPE_CHECKING:
    from nextclick.experiments.results import ExperimentResults
    from nextclick.roles.report import WorkerReport
    from nextclick.roles.worker import Worker
    from nextclick.runtimes.embedded import EmbeddedRuntime

log = logging.getLogger(__name__)

JOURNAL_FILE = "journal.sqlite"


class StateReader:
    """A context manager. It reads the last checkpoint and the journal, also while another process writes."""

    learner_store: LearnerStore
    journal: Journal

    def __init__(self, path: str | Path, replicated: bool = False) -> None:
        self.path, self._is_replicated = Path(path), replicated
        self.versions = DirectoryVersionStore(self.path)
        self._exit_stack = ExitStack()
        self._is_locked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()
        self._is_locked = False

    @property
    def store(self) -> PatternStore:
        return self.learner_store.store

    @property
    def checkpoint(self) -> Checkpoint:
        return self.learner_store.checkpoint

    def get_blob(self, name: str) -> bytes | None:
        return self.store.get_blob(name)

    def read_settings(self) -> Settings | None:
        """Return the stored settings, or None for a new directory. The store has a copy of `state.json`."""
        if (stored := settings_file.read_settings(self.path)) or not (self.path / "store/CURRENT").exists():
            return stored
        with closing(LearnerStore(self.path, self.versions, read_only=True)) as learner_store:
            data, has_model = learner_store.get_blob("settings"), learner_store.get_blob("model")
        if data:
            return settings_file.decode_settings(data, self.path / "store")
        with closing(Journal(self.path / JOURNAL_FILE, read_only=True)) as journal:
            if has_model or journal.get_position_range():
                raise UserError(
                    f"{self.path} has lost its {settings_file.FILE_NAME}, which has the rules and the other "
                    "settings; restore that file from a backup"
                )
        return None

    def resolve_settings(self, config: Path | None = None, **overrides: Any) -> Settings:
        """Merge the stored settings, if any, with `config` and `overrides`; see `load_settings`."""
        return load_settings(config, self.read_settings(), **overrides)

    def require_settings(self) -> Settings:
        if (stored := self.read_settings()) is None:
            raise UserError(
                f"{self.path} holds no state; check the path, "
                f"or make one with: nextclick replay CLICKS --state {self.path}"
            )
        return stored

    def validate_settings(self, settings: Settings, force: bool = False) -> None:
        """Raise `UserError` if `settings` does not fit the stored model, or would erase data without `force`."""
        from nextclick.serving.monitor import Monitor

        require_plugins(settings)
        if (stored := self.read_settings()) is None:
            return
        settings_file.validate_model_shape(stored, settings, str(self.path))
        if not force and (stored.retention, stored.window) != (settings.retention, settings.window):
            monitor = Monitor(stored)
            if data := self.get_blob("monitor"):
                with translate_store_errors():
                    monitor.load_bytes(data)
            summary = monitor.get_summary()
            # `evaluate` learns sessions without counting their clicks, so their period is unknown.
            history_ms = None if self.journal.has_rows() else 0
            if summary["clicks"]:
                history_ms = summary["last_click"] - summary["first_click"]
            settings_file.validate_erasing_changes(stored, settings, str(self.path), history_ms)

    def open_read_only(self) -> PatternStore:
        """Return the store at the last checkpoint, also while another process writes. Loads no model."""
        self.open_snapshot()
        self.close_databases()
        return self.store

    def open_snapshot(self) -> None:
        """Open all parts read-only, at one checkpoint. Until `close_databases`, no erasure can finish."""
        stored, failed_checkpoint = self.require_settings(), None
        while True:
            try:
                return self._open_parts(stored, read_only=True)
            except InconsistentStateError:
                # A writer may have committed between the reads of two parts. The store has then changed.
                self.close()
                if failed_checkpoint == (failed_checkpoint := self.checkpoint):
                    raise

    def close_databases(self) -> None:
        for database in filter(None, (self.journal, self.learner_store.results_database)):
            database.close()

    def load_runtime(self, settings: Settings) -> EmbeddedRuntime:
        """Like `open_runtime`, but read-only. The result is independent of the directory."""
        self.open_snapshot()
        self.validate_settings(settings, force=True)
        runtime, _ = self._restore_runtime(settings)
        runtime.learner.mining.miner.detach_store()
        return runtime

    def load_worker(self, settings: Settings) -> Worker:
        """Return a worker with the serving version and the journal applied. Read-only, and loads no torch."""
        self.open_snapshot()
        self.validate_settings(settings, force=True)
        worker = self.restore_worker(settings)
        self.replay_journal(worker, lambda reports: None)
        self.close_databases()
        return worker

    def load_results(self) -> ExperimentResults:
        """Return the results with the journal's clicks included. Read-only."""
        self.open_snapshot()
        learner = self.learner_store.load_learner(self.require_settings(), with_model=False)
        if self.journal.get_position_range():

            def merge_records(reports: list[WorkerReport]) -> None:
                learner.apply_reports(
                    [msgspec.structs.replace(each, sessions=[], hit_rates=[]) for each in reports]
                )

            self.replay_journal(self.restore_worker(learner.settings), merge_records)
        return learner.results

    def restore_worker(self, settings: Settings, has_remote_learner: bool = False) -> Worker:
        """Return a worker as of the checkpoint, with the serving version."""
        from nextclick.catalog.catalog import Catalog
        from nextclick.roles.worker import Worker
        from nextclick.versions.serving_model import ServingModel

        catalog = Catalog(settings.catalog)
        if data := self.get_blob("catalog"):
            with translate_store_errors():
                catalog.load_bytes(data)
        version = self.versions.load_serving_model(settings) or ServingModel.from_settings(settings)
        worker = Worker(
            settings, catalog, version, reports_metrics=has_remote_learner, reports_catalog=has_remote_learner
        )
        self.load_worker_state(worker)
        return worker

    def load_worker_state(self, worker: Worker) -> None:
        """Load the state that `Worker.drain_state` returned."""
        with translate_store_errors():
            if header := self.get_blob("sessionizer"):
                worker.sessionizer.load_state(header, self.journal.read_rows(self.checkpoint).values())
            if data := self.get_blob("rule_log"):
                worker.engine.rule_log.load_bytes(data)

    def replay_journal(self, worker: Worker, apply_reports: Callable[[list[WorkerReport]], object]) -> None:
        """Apply the records after the checkpoint to `worker`, and pass each one's reports to `apply_reports`."""
        stored = self.read_settings() or worker.settings
        for record in self.journal.iter_records(self.checkpoint):
            apply_reports(replay_record(worker, record, stored))
        if self._is_locked and (count := self.journal.position - self.checkpoint.journal_position):
            log.info("Recovered %d writes that came after the last save", count)

    def _restore_runtime(self, settings: Settings) -> tuple[EmbeddedRuntime, bool]:
        """Return the runtime, and whether the journal has an unfinished erasure."""
        from nextclick.runtimes.embedded import EmbeddedRuntime

        runtime = EmbeddedRuntime(settings, self.learner_store.load_learner(settings))
        self.load_worker_state(runtime.worker)
        deletions = []

        def apply_reports(reports: list[WorkerReport]) -> None:
            for report in reports:
                runtime.apply_report(report)
                deletions.extend(report.deletions)

        self.replay_journal(runtime.worker, apply_reports)
        return runtime, bool(deletions)

    def _open_parts(self, stored: Settings | None, read_only: bool) -> None:
        if stored and not (self.path / "store").is_dir():
            raise UserError(
                f"{self.path} has lost its store/; restore it from a backup, or use a new directory"
            )
        enter, journal_path = self._exit_stack.enter_context, self.path / JOURNAL_FILE
        self.learner_store = enter(closing(LearnerStore(self.path, self.versions, read_only)))
        checkpoint = self.checkpoint
        settings_file.validate_checkpoint_number(self.path, checkpoint)
        is_restored = (
            self._is_replicated and not checkpoint.has_results_database and not journal_path.exists()
        )
        self.journal = enter(closing(Journal(journal_path, read_only)))
        if checkpoint.has_journal and not is_restored:
            self.journal.validate_checkpoint(checkpoint)
        elif not read_only and self.journal.get_property("applied") not in (None, checkpoint.token):
            # A crash interrupted `drop_worker_state`.
            self.journal.close()
            delete_database(journal_path)
            self.journal = enter(closing(Journal(journal_path)))
        self.learner_store.open_results_database()
        self.versions.read_manifest((stored or Settings()).model.name)
