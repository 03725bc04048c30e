"""The worker's database: its visitors, and the writes that it acknowledged since the last checkpoint."""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING
from zlib import crc32

import msgspec

from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.serving.rule_changes import RuleChange
from nextclick.settings import Settings
from nextclick.state.checkpoint import Checkpoint, InconsistentStateError
from nextclick.state.row_database import RowDatabase
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.formats import decode_versioned

if TYPE_CHECKING:
    from nextclick.roles.worker import Worker

FORMAT = 3


class JournalRecord(msgspec.Struct, omit_defaults=True):
    """The writes of requests that were acknowledged together."""

    clicks: list[Click] = []
    entries: list[CatalogEntry] = []
    rule_changes: list[RuleChange] = []
    # The intent to erase a visitor. It is cleared once no other copy of its ids is left.
    deletion: VisitorDeletion | None = None
    # `compute_variants_hash` of the settings that served `clicks`. None before format 3.
    variants_hash: int | None = None
    format: int = 1


def compute_variants_hash(settings: Settings) -> int:
    served = {name: variant for name, variant in settings.variants.items() if not variant.shadow}
    return crc32(msgspec.json.encode(served, order="sorted"))


class Journal(RowDatabase):
    _SCHEMA = (
        RowDatabase._SCHEMA
        + "CREATE TABLE IF NOT EXISTS records (position INTEGER PRIMARY KEY, body BLOB NOT NULL);"
    )
    _CONTENTS = "the visitors' histories and the latest writes"

    # Of the last record that was appended or read.
    position = 0

    def append_record(self, record: JournalRecord) -> int:
        """Write `record` durably, and return its position."""
        # Use one autocommit statement, because each statement must reacquire the GIL.
        with self._access_database():
            self._db.execute("INSERT INTO records VALUES (?, ?)", (self.position + 1, _encode_record(record)))
            self.position += 1
            return self.position

    def iter_records(self, checkpoint: Checkpoint) -> Iterator[JournalRecord]:
        """Yield the records after `checkpoint`, and set `position` to each one's."""
        self.position = checkpoint.journal_position
        query = "SELECT position, body FROM records WHERE position > ? ORDER BY position"
        for position, body in self._select_rows("records", query, self.position):
            if position != self.position + 1:
                raise InconsistentStateError(
                    self.path.parent,
                    f"{self.path.name} lacks the writes {self.position + 1} to {position - 1}",
                )
            self.position = position
            yield self._decode_record(body)

    def get_position_range(self) -> tuple[int, int] | None:
        """Return the first and the last position, or None if there are no records."""
        rows = self._select_rows("records", "SELECT min(position), max(position) FROM records")
        return rows[0] if rows and rows[0][0] else None

    def erase_visitor(self, deletion: VisitorDeletion, before_position: int) -> None:
        """Delete the rows of `deletion`, and its clicks in the records before `before_position`."""
        owners = {*deletion.visitor_ids, *deletion.session_ids}
        self.delete_rows(owners)
        query = "SELECT position, body FROM records WHERE position < ? AND instr(body, ?)"
        with self._begin_transaction() as db:
            for owner in owners:
                for position, body in db.execute(
                    query, (before_position, msgspec.json.encode(owner))
                ).fetchall():
                    record = self._decode_record(body)
                    record.clicks = [click for click in record.clicks if not deletion.matches_click(click)]
                    self.replace_record(position, record)

    def replace_record(self, position: int, record: JournalRecord) -> None:
        with self._access_database():
            self._db.execute(
                "UPDATE records SET body = ? WHERE position = ?", (_encode_record(record), position)
            )

    def renumber_records(self, checkpoint: Checkpoint) -> None:
        """Make the records follow `checkpoint`, although the writes in between are lost."""
        with self._begin_transaction() as db:
            positions = db.execute("SELECT position FROM records ORDER BY position").fetchall()
            moves = [(new, old) for new, (old,) in enumerate(positions, checkpoint.journal_position + 1)]
            db.executemany("UPDATE records SET position = ? WHERE position = ?", moves)

    def get_signing_key(self) -> bytes:
        """Return the key that signs the storefront's visitor ids, and create it on the first call."""
        if not isinstance(key := self.get_property("signing_key"), bytes):
            self.set_property("signing_key", key := secrets.token_bytes(32))
        return key

    def _drop_obsolete_rows(self, checkpoint: Checkpoint) -> None:
        self._db.execute("DELETE FROM records WHERE position <= ?", (checkpoint.journal_position,))

    def _decode_record(self, body: bytes) -> JournalRecord:
        try:
            record = decode_versioned(body, JournalRecord, FORMAT, "The journal")
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InconsistentStateError(self.path.parent, f"{self.path.name} is corrupt ({error})") from None
        for entry in record.entries if record.format < 2 else ():
            entry.available = entry.available is not False  # format 1 omitted `true`
        return record


def replay_record(worker: Worker, record: JournalRecord, stored_settings: Settings) -> list[WorkerReport]:
    """Apply `record` to `worker` again after a crash, and return the reports for the learner."""
    reports = [worker.update_catalog(record.entries)] if record.entries else []
    worker.engine.rule_log.apply_changes(record.rule_changes)
    if record.clicks:
        reports.append(worker.process_events(record.clicks)[1])
        # Clicks that were served under other variants must not count for the current experiment.
        served_hash = record.variants_hash or compute_variants_hash(stored_settings)
        if served_hash != compute_variants_hash(worker.settings):
            reports[-1].experiment = None
    if record.deletion:
        reports.append(worker.apply_deletions([record.deletion]))
    return reports


def _encode_record(record: JournalRecord) -> bytes:
    record.format = FORMAT
    return msgspec.json.encode(record)
