"""The worker's side of the report log, and of the two operations that span both processes.

A checkpoint: the worker stages its visitors and logs a snapshot; the learner reaches it and commits; the worker
truncates the journal and the log. An erasure has its steps in `CheckpointCoordinator.advance_erasures`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.roles.scheduler import SaveScheduler
from nextclick.roles.worker import Worker
from nextclick.runtimes.serve.messages import LearnerStatus
from nextclick.state.checkpoint import WorkerSnapshot
from nextclick.state.directory import StateDirectory
from nextclick.state.journal import JournalRecord
from nextclick.state.report_log import LogEntry, LogPosition, ReportLog

CHECKPOINT_SECONDS = 60.0
MAX_CHECKPOINT_TIME_FRACTION = 0.1


@dataclass(eq=False)
class Erasure:
    deletion: VisitorDeletion
    # Of the intent.
    journal_position: int
    # True if other visitors' rows have the ids, which only a checkpoint rewrites.
    needs_checkpoint: bool
    # Of the log entry that passes the deletion to the learner.
    log_position: LogPosition | None = None


class CheckpointCoordinator:
    """Call all methods but `enqueue_report` under `lock`, which is acquired before `pause_writes`."""

    def __init__(
        self,
        directory: StateDirectory,
        worker: Worker,
        pause_writes: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Inside `pause_writes`, `worker` has processed the whole journal, and nothing is appended to it."""
        self.lock = threading.RLock()
        self.checkpoint = directory.checkpoint
        self.erasures: list[Erasure] = []
        self.position = LogPosition(self.checkpoint.report_offset, 0)
        self.click_count = 0
        self.scheduler = SaveScheduler(self.begin_checkpoint, CHECKPOINT_SECONDS, retry_path=directory.path)
        self._journal, self._log = directory.journal, ReportLog(directory.path)
        self._worker, self._pause_writes = worker, pause_writes
        self._queue: deque[tuple[WorkerReport, int]] = deque()
        # The entries that have sessions or experiment records.
        self._visitor_positions: list[LogPosition] = []
        self._snapshot: WorkerSnapshot | None = None

    @property
    def is_saved(self) -> bool:
        return self._snapshot is None and not self.scheduler.is_dirty

    def enqueue_report(self, report: WorkerReport, click_count: int = 0) -> None:
        """Call under the worker's lock, so that the reports are in the order of the worker's changes."""
        self.click_count += click_count
        self._queue.append((report, self.click_count))
        if click_count or report.sessions or report.entries or report.experiment:
            self.scheduler.is_dirty = True

    def request_checkpoint(self) -> None:
        self.scheduler.is_dirty, self.scheduler.due = True, 0.0

    def run_step(self, status: LearnerStatus) -> None:
        """Advance every operation, given the learner's `status`. After an `OSError`, the next call resumes."""
        self._finish_checkpoint(status)
        self.flush_reports()
        try:
            self.advance_erasures(status)
        finally:
            # A checkpoint drops the intents before it, so their deletions must precede it in the log.
            if self._snapshot is None and all(erasure.log_position for erasure in self.erasures):
                self.scheduler.save_if_due()

    def flush_reports(self) -> None:
        if self._queue:
            self._write_queued_reports(len(self._queue))

    def begin_checkpoint(self) -> None:
        with self._pause_writes(), self._worker.lock:
            self.enqueue_report(self._worker.build_report(flush_metrics=True))
            blobs, records = self._worker.drain_state()
            report_count, self.scheduler.is_dirty = len(self._queue), False
            checkpoint = self.checkpoint.create_successor(
                journal_position=self._journal.position, report_offset=self.position.offset + 1
            )
        self._journal.stage_records(self.checkpoint, checkpoint, records)
        self._write_queued_reports(report_count, snapshot := WorkerSnapshot(checkpoint, blobs))
        self._snapshot = snapshot

    def begin_erasure(self, visitor_id: str) -> VisitorDeletion:
        """Record the intent to erase `visitor_id` durably, and delete the visitor from the worker's memory."""
        worker = self._worker
        with self._pause_writes():
            with worker.lock:
                deletion = worker.find_deletion(visitor_id)
                needs_checkpoint = worker.sessionizer.is_referenced_by_others(visitor_id)
            position = self._journal.append_record(JournalRecord(deletion=deletion))
            worker.apply_deletions([deletion])
        self.add_erasure(deletion, position, needs_checkpoint)
        return deletion

    def add_erasure(self, deletion: VisitorDeletion, journal_position: int, needs_checkpoint: bool) -> None:
        # A checkpoint of an earlier release has its visitors in RocksDB.
        needs_checkpoint |= not self.checkpoint.token
        self.erasures.append(Erasure(deletion, journal_position, needs_checkpoint))

    def advance_erasures(self, status: LearnerStatus) -> None:
        for erasure in list(self.erasures):
            if erasure.log_position is None:
                # 1. Erase the worker's copies. The log comes first, so that no restarted learner reads them again.
                self.flush_reports()
                for position in self._visitor_positions:
                    self._log.erase_visitor(position, erasure.deletion)
                self._journal.erase_visitor(erasure.deletion, erasure.journal_position)
                # 2. Pass the deletion to the learner.
                entry = LogEntry([WorkerReport(deletions=[erasure.deletion])])
                erasure.log_position = self._write_entry(entry, self.position.click_count)
            is_checkpointed = self.checkpoint.journal_position >= erasure.journal_position
            if (erasure.needs_checkpoint or status.needs_checkpoint) and not is_checkpointed:
                # 3. Rarely, only a checkpoint replaces every copy.
                if self._snapshot is None and self.scheduler.is_disk_writable:
                    self.request_checkpoint()
            elif status.erased_offset >= erasure.log_position.offset:
                # 4. Erase the intent, which has the last copies of the ids.
                if not is_checkpointed:
                    self._log.write_entry(erasure.log_position, LogEntry())
                    self._journal.replace_record(erasure.journal_position, JournalRecord())
                self._journal.truncate_wal()
                self.erasures.remove(erasure)

    def _finish_checkpoint(self, status: LearnerStatus) -> None:
        if self._snapshot is None or status.checkpoint != self._snapshot.checkpoint:
            return
        offset = status.checkpoint.report_offset
        self._visitor_positions = [
            position for position in self._visitor_positions if position.offset > offset
        ]
        self._log.delete_entries(offset)
        self._journal.apply_staged(status.checkpoint)
        self.checkpoint, self._snapshot = status.checkpoint, None
        if self.scheduler.due:
            pause_seconds = status.checkpoint_seconds / MAX_CHECKPOINT_TIME_FRACTION
            self.scheduler.due = max(self.scheduler.due, time.monotonic() + pause_seconds)

    def _write_queued_reports(self, count: int, snapshot: WorkerSnapshot | None = None) -> None:
        queued = [self._queue.popleft() for _ in range(count)]
        reports = [report for report, _ in queued]
        try:
            position = self._write_entry(LogEntry(reports, snapshot), queued[-1][1])
        except OSError:
            self._queue.extendleft(reversed(queued))
            raise
        if any(report.sessions or report.experiment for report in reports):
            self._visitor_positions.append(position)

    def _write_entry(self, entry: LogEntry, click_count: int) -> LogPosition:
        self._log.write_entry(position := LogPosition(self.position.offset + 1, click_count), entry)
        self.position = position
        return position
