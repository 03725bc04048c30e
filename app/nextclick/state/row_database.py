"""A SQLite database with one row per visitor or session, which takes part in the directory's checkpoints.

Rows are staged, take effect when the store commits their checkpoint, and are then applied. A save is therefore
incremental, and an erasure touches only its own rows. Unlike RocksDB, SQLite overwrites deleted data in place.
"""

import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from nextclick.state.checkpoint import Checkpoint, InconsistentStateError
from nextclick_streams.sessions.store import RESET_RECORD, StateRecord

BUSY_TIMEOUT_MS = 5000


class RowDatabase:
    """Has one writer process. Thread-safe."""

    _SCHEMA = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS visitors (key TEXT PRIMARY KEY, owner TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS visitors_by_owner ON visitors (owner);
    CREATE TABLE IF NOT EXISTS staged (save INTEGER, key TEXT, owner TEXT NOT NULL, body BLOB);
    CREATE TABLE IF NOT EXISTS properties (name TEXT PRIMARY KEY, value NOT NULL);
    """
    # For error messages.
    _CONTENTS = "the experiment's visitors"

    def __init__(self, path: Path, read_only: bool = False) -> None:
        """With `read_only`, all reads see one snapshot, and a missing or empty file reads as an empty database."""
        self.path, self._lock = path, threading.RLock()
        self._unstaged: list[StateRecord] = []
        # Readers must work on a read-only mount, where SQLite cannot create its write-ahead files.
        read_mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        uri = f"{path.resolve().as_uri()}?{read_mode if read_only else 'mode=rwc'}"
        is_blank = read_only and not (path.exists() and path.stat().st_size)
        with self._access_database():
            self._db = sqlite3.connect(
                ":memory:" if is_blank else uri, uri=True, isolation_level=None, check_same_thread=False
            )
            try:
                self._db.executescript("BEGIN" if read_only and not is_blank else self._SCHEMA)
                # Release 0.2.0 has no `properties`, and release 0.1.0 has only `records`.
                self._tables = {name for (name,) in self._db.execute("SELECT name FROM sqlite_schema")}
            except sqlite3.Error:
                self._db.close()
                raise

    def get_property(self, name: str) -> str | bytes | None:
        rows = self._select_rows("properties", "SELECT value FROM properties WHERE name = ?", name)
        return rows[0][0] if rows else None

    def set_property(self, name: str, value: str | bytes) -> None:
        with self._access_database():
            self._db.execute("INSERT OR REPLACE INTO properties VALUES (?, ?)", (name, value))

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise `InconsistentStateError` unless `checkpoint` is the one that is applied or staged."""
        with self._access_database():
            (number,) = self._db.execute("PRAGMA user_version").fetchone()
        if checkpoint.token:
            is_valid = checkpoint.token in (self.get_property("applied"), self.get_property("staged"))
        else:
            is_staged = number + 1 == checkpoint.number and bool(self._read_staged(checkpoint))
            is_valid = number == checkpoint.number or is_staged
        if is_valid:
            return
        name, store_part = self.path.name, f"store/ is at checkpoint {checkpoint.number}"
        if not number:
            problem = f"{name} is missing or empty, so {self._CONTENTS} are lost, and {store_part}"
        elif number == checkpoint.number:
            problem = f"{name} belongs to another directory than store/"
        else:
            stale_part = "store/" if number > checkpoint.number else name
            problem = f"{name} is at checkpoint {number} and {store_part}, so {stale_part} lacks the changes in between"
        raise InconsistentStateError(self.path.parent, problem)

    def has_rows(self) -> bool:
        return bool(self._select_rows("visitors", "SELECT 1 FROM visitors LIMIT 1"))

    def read_rows(self, checkpoint: Checkpoint) -> dict[str, bytes]:
        """Return the body of each row as of `checkpoint`, by key."""
        rows = dict(self._select_rows("visitors", "SELECT key, body FROM visitors"))
        for row in self._read_staged(checkpoint):
            rows = {} if row == RESET_RECORD else rows
            rows[row[0]] = row[2]
        return {key: body for key, body in rows.items() if body is not None}

    def stage_records(
        self, committed: Checkpoint, checkpoint: Checkpoint, records: Iterable[StateRecord]
    ) -> None:
        """Stage `records` for `checkpoint`, which follows `committed`. After a failure, the next call stages them."""
        with self._lock:
            self._unstaged += records
            if self.get_property("applied") != committed.token:
                self.apply_staged(committed)
            with self._begin_transaction() as db:
                db.executemany(f"INSERT INTO staged VALUES ({checkpoint.number:d}, ?, ?, ?)", self._unstaged)
                self.set_property("staged", checkpoint.token)
            self._unstaged = []

    def apply_staged(self, checkpoint: Checkpoint) -> None:
        """Apply the rows that are staged for the committed `checkpoint`, and drop those of later ones."""
        with self._begin_transaction() as db:
            for key, owner, body in self._read_staged(checkpoint):
                if body is not None:
                    db.execute("INSERT OR REPLACE INTO visitors VALUES (?, ?, ?)", (key, owner, body))
                elif key:
                    db.execute("DELETE FROM visitors WHERE key = ?", (key,))
                else:
                    db.execute("DELETE FROM visitors")
            db.execute("DELETE FROM staged")
            db.execute(f"PRAGMA user_version = {checkpoint.number:d}")
            self.set_property("applied", checkpoint.token)
            self.set_property("staged", checkpoint.token)
            self._drop_obsolete_rows(checkpoint)
        self._try_truncate_wal()

    def delete_rows(self, owners: Collection[str]) -> None:
        """Delete the applied and staged rows of `owners`. Their bytes remain on disk until `truncate_wal`."""
        with self._begin_transaction() as db:
            self._unstaged = [record for record in self._unstaged if record.owner not in owners]
            for table in ("staged", "visitors"):
                db.executemany(f"DELETE FROM {table} WHERE owner = ?", [(owner,) for owner in owners])

    def truncate_wal(self) -> None:
        """Remove the old versions of all pages from disk. Raise `OSError` while a reader still uses them."""
        if not self._try_truncate_wal():
            raise OSError(f"another process is reading {self.path}")

    def copy_database(self, path: Path) -> None:
        with self._access_database(), closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _drop_obsolete_rows(self, checkpoint: Checkpoint) -> None:
        """Called inside the transaction of `apply_staged`."""

    def _read_staged(self, checkpoint: Checkpoint) -> list[tuple]:
        query = "SELECT key, owner, body FROM staged WHERE save <= ? ORDER BY rowid"
        return self._select_rows("staged", query, checkpoint.number)

    def _select_rows(self, table: str, query: str, *parameters: object) -> list[tuple]:
        with self._access_database():
            return self._db.execute(query, parameters).fetchall() if table in self._tables else []

    def _try_truncate_wal(self) -> bool:
        with self._access_database():
            # Waiting for a reader would block all writes.
            self._db.execute("PRAGMA busy_timeout = 0")
            try:
                return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_MS}")

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._access_database(), self._db as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def _access_database(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot access {self.path}: {error}") from error
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            raise InconsistentStateError(self.path.parent, f"{self.path.name} is corrupt ({error})") from None
