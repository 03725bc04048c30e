"""The log by which the worker of `nextclick serve` feeds its learner process: one file per entry.

It is not synced. If the worker crashes, it derives the reports again from the checkpoint and the journal.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

from nextclick.experiments.records import delete_visitors_from_records
from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.state.checkpoint import WorkerSnapshot
from nextclick_streams.formats import decode_versioned

FORMAT = 1
DIRECTORY_NAME = "reports"


class LogEntry(msgspec.Struct):
    reports: list[WorkerReport] = []
    # If set, the learner writes this checkpoint once it has applied `reports`.
    snapshot: WorkerSnapshot | None = None
    format: int = FORMAT


class LogPosition(NamedTuple):
    offset: int
    # The number of clicks in all entries up to this one, since the worker started.
    click_count: int


class ReportLog:
    def __init__(self, state_path: Path) -> None:
        self._path = state_path / DIRECTORY_NAME

    def list_positions(self, after_offset: int = 0) -> list[LogPosition]:
        # The learner polls this, so compare the names before parsing them.
        names, start = os.listdir(self._path) if self._path.exists() else [], f"{after_offset + 1:012d}"
        stems = (
            name.removesuffix(".msgpack") for name in sorted(names) if name[0].isdigit() and name > start
        )
        return [LogPosition(*map(int, stem.split("-"))) for stem in stems]

    def read_entry(self, position: LogPosition) -> LogEntry:
        data = self._get_path(position).read_bytes()
        return decode_versioned(data, LogEntry, FORMAT, "The report log", msgspec.msgpack)

    def write_entry(self, position: LogPosition, entry: LogEntry) -> None:
        """Create or replace the entry at `position` atomically."""
        self._path.mkdir(exist_ok=True)
        temporary_path = self._path / "entry.tmp"
        try:
            temporary_path.write_bytes(msgspec.msgpack.encode(entry))
            temporary_path.replace(self._get_path(position))
        finally:
            temporary_path.unlink(missing_ok=True)

    def erase_visitor(self, position: LogPosition, deletion: VisitorDeletion) -> None:
        """Remove the sessions and the experiment records of `deletion` from the entry at `position`."""
        entry, is_changed = self.read_entry(position), False
        for report in entry.reports:
            kept = [index for index, each in enumerate(report.sessions) if not deletion.matches_session(each)]
            records = report.experiment and delete_visitors_from_records(
                report.experiment, [*deletion.visitor_ids, *deletion.session_ids]
            )
            if len(kept) < len(report.sessions) or records is not report.experiment:
                report.sessions = [report.sessions[index] for index in kept]
                report.hit_rates = [report.hit_rates[index] for index in kept]
                report.experiment, is_changed = records, True
        if is_changed:
            self.write_entry(position, entry)

    def delete_entries(self, last_offset: int) -> None:
        for position in self.list_positions():
            if position.offset <= last_offset:
                self._get_path(position).unlink()

    def clear(self) -> None:
        if self._path.exists():
            shutil.rmtree(self._path)

    def _get_path(self, position: LogPosition) -> Path:
        return self._path / f"{position.offset:012d}-{position.click_count}.msgpack"
