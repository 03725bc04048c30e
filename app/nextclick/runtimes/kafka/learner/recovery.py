"""Restores the learner's state directory to at least the offset of the checkpoint in Kafka."""

import shutil
from contextlib import closing
from pathlib import Path

from nextclick.runtimes.kafka.cluster.legacy_checkpoint import extract_checkpoint
from nextclick.runtimes.kafka.cluster.versions import ZippedCheckpoint
from nextclick.runtimes.kafka.learner.checkpoints import CheckpointManager, CheckpointPosition
from nextclick.state.directory import JOURNAL_FILE, StateDirectory
from nextclick.state.learner_store import delete_database, lock_file, translate_store_errors
from nextclick.versions.files import write_atomically
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import Cluster

MODEL, SETTINGS_FILE = "model", "state.json"


def recover_directory(
    cluster: Cluster, path: Path, checkpoints: CheckpointManager, zipped: ZippedCheckpoint | None
) -> CheckpointPosition:
    """Restore `path` if it is stale, and return its position.

    Before the first checkpoint, its existing state is the system's warm start.
    """
    initial_position, latest = (
        CheckpointPosition(topic_id=cluster.get_topic_id(cluster.topics.sessions)),
        checkpoints.latest,
    )
    has_state, local_position = _read_position(path)
    if local_position and local_position.topic_id == initial_position.topic_id:
        if (
            local_position.is_descendant_of(latest)
            if latest
            else local_position.offset >= (zipped.offset if zipped else 0)
        ):
            if latest:
                _delete_journal(path)
            return local_position
    elif not latest and not zipped:
        return initial_position
    elif has_state:
        raise UserError(
            f"{path} holds other state than the system that already runs under the prefix "
            f"{cluster.settings.prefix!r}. To join that system, give an empty --state directory; "
            "to start a new one from this directory, set another kafka.prefix."
        )
    temporary_path = path / ".restoring"
    shutil.rmtree(temporary_path, ignore_errors=True)
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    temporary_path.mkdir()
    if latest:
        _restore_checkpoint(checkpoints, StateDirectory(temporary_path))
    elif zipped:
        extract_checkpoint(cluster, zipped, temporary_path)
    _replace_directory(temporary_path, path)
    restored = _read_position(path)[1]
    assert restored is not None
    return restored


def read_checkpoint_files(state_directory: StateDirectory) -> dict[str, bytes]:
    """Return the files that a checkpoint needs in addition to the store."""
    model = state_directory.versions.get_path(int(state_directory.get_blob(MODEL) or 0))
    return {MODEL: model.read_bytes(), SETTINGS_FILE: (state_directory.path / SETTINGS_FILE).read_bytes()}


def _restore_checkpoint(checkpoints: CheckpointManager, state_directory: StateDirectory) -> None:
    with closing(PatternStore(state_directory.path / "store")) as store:
        files = checkpoints.restore_store(store)
        state_directory.versions.write_model_file(int(store.get_blob(MODEL) or 0), files[MODEL])
    write_atomically(state_directory.path / SETTINGS_FILE, files[SETTINGS_FILE])


def _replace_directory(temporary_path: Path, path: Path) -> None:
    """Move the contents of `temporary_path` to `path`.

    The settings file is deleted first and moved last, because a directory without it counts as empty.
    """
    (path / SETTINGS_FILE).unlink(missing_ok=True)
    for part in sorted(temporary_path.iterdir(), key=lambda part: part.name == SETTINGS_FILE):
        shutil.rmtree(path / part.name, ignore_errors=True)
        part.replace(path / part.name)
    temporary_path.rmdir()
    _delete_journal(path)


def _delete_journal(path: Path) -> None:
    """Delete the worker's part of the directory. Once Kafka has a checkpoint, it has the visitors too."""
    delete_database(path / JOURNAL_FILE)


def _read_position(path: Path) -> tuple[bool, CheckpointPosition | None]:
    """Return whether `path` has a completed save, and its position if a learner wrote that save."""
    if not (path / SETTINGS_FILE).exists():
        return False, None
    with lock_file(path / "lock"), translate_store_errors(), closing(PatternStore(path / "store")) as store:
        return store.get_blob(MODEL) is not None, CheckpointPosition.from_store(store)
