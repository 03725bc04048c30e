"""Copies a state directory at one checkpoint, also while a server writes to it."""

import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from nextclick.state import settings_file
from nextclick.state.checkpoint import Checkpoint, InconsistentStateError
from nextclick.state.directory import StateDirectory
from nextclick.state.journal import Journal
from nextclick.state.learner_store import RESULTS_FILE, LearnerStore
from nextclick.state.reader import JOURNAL_FILE
from nextclick.state.row_database import RowDatabase
from nextclick.versions.files import write_atomically
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError

_MAX_ATTEMPTS = 5
_BATCH_BYTES = 32 << 20


def create_backup(source: Path, target: Path, salvage: bool = False) -> Checkpoint:
    """Copy `source` to the new directory `target`, which appears only once it is complete.

    With `salvage`, parts of different checkpoints are accepted, and unreadable databases are replaced by empty ones.
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists; give --out a new or empty directory")
    if target.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{target} is inside {source}; give --out a directory outside it")
    StateDirectory(source).require_settings()
    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(_MAX_ATTEMPTS):
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as parent:
            (copy := Path(parent, "state")).mkdir(mode=0o700)
            checkpoint = _copy_salvageable_parts(source, copy) if salvage else _copy_snapshot(source, copy)
            if checkpoint is not None:
                copy.replace(target)
                return checkpoint
    raise UserError(
        f"{source} lacks the model of its checkpoint or changed during each of {_MAX_ATTEMPTS} attempts; "
        "try again, or add --salvage"
    )


def _copy_snapshot(source: Path, target: Path) -> Checkpoint | None:
    """Return None if a writer replaced a part during the copy."""
    with StateDirectory(source) as directory:
        directory.open_snapshot()
        learner_store, checkpoint = directory.learner_store, directory.checkpoint
        if checkpoint.has_journal or directory.journal.get_position_range():
            directory.journal.copy_database(target / JOURNAL_FILE)
        if learner_store.results_database:
            learner_store.results_database.copy_database(target / RESULTS_FILE)
        directory.close_databases()
        _copy_files(source, target)
        _copy_store(directory.store, target)
    with suppress(InconsistentStateError), StateDirectory(target) as copy:
        model_number = copy.open_read_only().get_blob("model")
        if model_number is None or copy.versions.get_path(int(model_number)).exists():
            return checkpoint
    return None


def _copy_salvageable_parts(source: Path, target: Path) -> Checkpoint:
    directory = StateDirectory(source)
    with closing(LearnerStore(source, directory.versions, read_only=True)) as learner_store:
        checkpoint = learner_store.checkpoint
        _copy_files(source, target)
        _copy_store(learner_store.store, target)
    for name, database_type in ((JOURNAL_FILE, Journal), (RESULTS_FILE, RowDatabase)):
        with (
            suppress(InconsistentStateError),
            closing(database_type(source / name, read_only=True)) as database,
        ):
            database.copy_database(target / name)
        with closing(database_type(target / name)) as database:
            database.apply_staged(checkpoint)
            if isinstance(database, Journal):
                database.renumber_records(checkpoint)
    settings_file.write_settings(target, directory.require_settings(), checkpoint)
    return checkpoint


def _copy_files(source: Path, target: Path) -> None:
    (target / "models").mkdir()
    with ExitStack() as stack:
        # Open every file first, since the writer deletes old versions during the copy.
        files = {}
        for path in (*source.glob("*.json"), *source.glob("models/[0-9]*")):
            with suppress(FileNotFoundError):
                files[path.relative_to(source)] = stack.enter_context(path.open("rb"))
        for name, file in files.items():
            write_atomically(target / name, file.read())


def _copy_store(store: PatternStore, target: Path) -> None:
    with closing(PatternStore(target / "store")) as copy:
        # Each write would otherwise stamp the current format on the copy.
        header = {"format": store.get_blob("format")}
        batch, batch_bytes = dict(header), 0
        for name, data in store.iter_blobs(""):
            batch[name], batch_bytes = data, batch_bytes + len(data)
            if batch_bytes >= _BATCH_BYTES:
                copy.write_blobs(batch)
                batch, batch_bytes = dict(header), 0
        copy.write_blobs(batch)
