"""The RocksDB database of a state directory: named blobs for the miner and the other stages."""

import errno
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rocksdict import AccessType, DBCompressionType, Options, Rdict, WriteBatch, WriteOptions

from nextclick_miner.storage.serialization import StoreError, check_format

__all__ = ["FORMAT", "PatternStore", "StoreError"]

FORMAT = 2
_FORMAT_KEY = "format"
# Once replication has started, each write also records its blob names until they are marked as replicated.
_REPLICATION_PREFIX, _REPLICATION_ENABLED_KEY, _PENDING_PREFIX = "shipping/", "shipping/on", "shipping/name/"


class PatternStore:
    """A blob store with one writer process. Each reader sees the last commit before it was opened."""

    def __init__(self, path: Path | str, read_only: bool = False) -> None:
        self.path = Path(path)
        self._exit_stack = ExitStack()
        self._write_failed = False
        try:
            self._db = (
                self._open_secondary() if read_only else Rdict(str(self.path), _build_options(create=True))
            )
        except Exception as error:  # rocksdict raises no narrower type
            self._exit_stack.close()
            raise StoreError(
                f"{self.path}: cannot open the store ({error}). "
                "Check the path, and that no other process is writing to it."
            ) from error
        try:
            check_format(str(self.path), int(self.get_blob(_FORMAT_KEY) or FORMAT), FORMAT)
        except StoreError:
            self.close()
            raise

    def get_blob(self, name: str) -> bytes | None:
        with self._translate_errors():
            return self._db.get(name.encode())

    def iter_blobs(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """Yield (name, data) for the blobs whose name starts with `prefix`, sorted by name."""
        with self._translate_errors():
            cursor = self._db.iter()
            cursor.seek(prefix.encode())
            while cursor.valid() and (name := cursor.key().decode()).startswith(prefix):
                yield name, cursor.value()
                cursor.next()
            cursor.status()  # raises: a corrupt file would otherwise only end the iteration early

    def write_blobs(self, changes: Mapping[str, bytes | None]) -> None:
        """Apply `changes` atomically and sync them to disk. A value of None deletes the blob."""
        if self._write_failed:
            self._reopen_database()
        if self.get_blob(_REPLICATION_ENABLED_KEY):
            pending_keys = (
                _PENDING_PREFIX + name for name in changes if not name.startswith(_REPLICATION_PREFIX)
            )
            changes = {**changes, **dict.fromkeys(pending_keys, b"")}
        batch = WriteBatch(raw_mode=True)
        for name, value in {_FORMAT_KEY: b"%d" % FORMAT, **changes}.items():
            if value is None:
                batch.delete(name.encode())
            else:
                batch.put(name.encode(), value)
        synced = WriteOptions()
        synced.sync = True
        self._write_failed = True
        with self._translate_errors():
            self._db.write(batch, synced)
        self._write_failed = False

    def iter_unreplicated(self, full_snapshot: bool = False) -> Iterator[tuple[str, bytes | None]]:
        """Yield the blobs changed since `mark_replicated`, or all with `full_snapshot`. None is a deletion."""
        if full_snapshot or not self.get_blob(_REPLICATION_ENABLED_KEY):
            yield from (blob for blob in self.iter_blobs("") if not blob[0].startswith(_REPLICATION_PREFIX))
            return
        for pending_key, _ in self.iter_blobs(_PENDING_PREFIX):
            name = pending_key.removeprefix(_PENDING_PREFIX)
            yield name, self.get_blob(name)

    def mark_replicated(self) -> None:
        self.write_blobs(
            {
                _REPLICATION_ENABLED_KEY: b"1",
                **dict.fromkeys(pending_key for pending_key, _ in self.iter_blobs(_PENDING_PREFIX)),
            }
        )

    def compact_files(self) -> None:
        """Compact the database, so that deleted and overwritten bytes are removed from disk."""
        with self._translate_errors():
            self._db.flush()
            # Skip the miner's blobs: they are most of the store and contain no ids.
            self._db.compact_range(None, b"miner/")
            self._db.compact_range(b"miner0", None)

    def close(self) -> None:
        # Every write was synced, so an error here loses no data, and raising it would mask the original error.
        with suppress(Exception):
            self._db.close()
        self._exit_stack.close()

    def _open_secondary(self) -> Rdict:
        """Open a secondary instance, which keeps its files open. Read-only mode is undefined with a live writer."""
        secondary_directory = self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="nextclick-"))
        db = Rdict(
            str(self.path),
            _build_options(create=False),
            access_type=AccessType.secondary(secondary_directory),
        )
        # A flush during log replay moves commits into a new file, so repeat until the file set is stable.
        seen = None
        while seen != (seen := {file["name"] for file in db.live_files()}):
            db.try_catch_up_with_primary()
        return db

    def _reopen_database(self) -> None:
        """Reopen the database. After a failed write, RocksDB rejects all writes until it is reopened."""
        with self._translate_errors():
            # Opening also writes, so probe the disk first. Until that succeeds, the open database serves reads.
            with tempfile.TemporaryFile(dir=self.path) as probe:
                probe.write(bytes(1 << 20))
            self.close()
            self._db = Rdict(str(self.path), _build_options(create=False))
        self._write_failed = False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            hint = "Check the disk's free space; if the store is damaged, restore it from a backup."
            raise OSError(errno.EIO, f"{error}. {hint}", str(self.path)) from error


def _build_options(create: bool) -> Options:
    options = Options(raw_mode=True)  # without it rocksdict pickles
    options.create_if_missing(create)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_keep_log_file_num(2)
    options.set_max_open_files(-1)
    options.set_write_buffer_size(64 << 20)
    return options
