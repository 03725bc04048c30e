"""The learner process: applies the report log, publishes versions and commits the checkpoints.

After a crash it starts again from the last checkpoint, and the log still has every report since.
"""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from nextclick.roles.report import VisitorDeletion, WorkerReport
from nextclick.roles.scheduler import SaveScheduler
from nextclick.runtimes.child_process import connect_to_parent, load_parent_plugins
from nextclick.runtimes.process import lower_thread_priority
from nextclick.runtimes.serve.messages import VISITOR_DATA_PATH, LearnerJob, LearnerStatus
from nextclick.state.checkpoint import WorkerSnapshot
from nextclick.state.learner_store import LearnerStore
from nextclick.state.report_log import LogPosition, ReportLog
from nextclick.versions.files import DirectoryVersionStore
from nextclick_online_model.plugins.errors import PluginError
from nextclick_online_model.settings import DeviceError
from nextclick_streams.errors import UserError
from nextclick_streams.status import RoleStatus

if TYPE_CHECKING:
    from nextclick.http.dashboard.view import DashboardView

log = logging.getLogger("nextclick.learner")

POLL_SECONDS = 0.05
STATUS_SECONDS = 1.0
PUBLISH_SECONDS = 1.0
MAX_BATCH_SESSIONS = 2048


class LearnerLoop:
    def __init__(self, job: LearnerJob, store: LearnerStore) -> None:
        from nextclick.learning.publisher import VersionPublisher

        self.settings, self.lock = job.settings, threading.RLock()
        self._store, self._versions, self._log = store, store.versions, ReportLog(store.path)
        self.learner = learner = store.load_learner(job.settings)
        if self._versions.load_serving_model(job.settings) is None:
            # The worker may have marked the present number as corrupt.
            learner.version.number += bool(self._versions.metadata_by_number)
            self._versions.publish_model(learner.version, learner.counters["learned_sessions"])
        self.publisher = VersionPublisher(learner, self._versions, PUBLISH_SECONDS)
        self._position = LogPosition(store.checkpoint.report_offset, 0)
        # The entries up to here may have been applied before a crash.
        self._recovery_end = max([self._position, *self._log.list_positions()])
        self._skips_recovery_training = job.skips_recovery_training
        self._status = LearnerStatus(checkpoint=store.checkpoint)
        self._snapshot: WorkerSnapshot | None = None
        self._checkpointing = SaveScheduler(self._write_checkpoint, 0.0, 1.0, store.path)
        self._publishing = SaveScheduler(self._publish_version, POLL_SECONDS, 0.1, store.path)
        # A crash may have interrupted an erasure.
        self._has_erasures = True

    def run(self, stop: threading.Event, send_status: Callable[[LearnerStatus], object], url: str) -> None:
        status_due = 0.0
        while not stop.is_set():
            if not (has_progress := self.run_step()):
                stop.wait(POLL_SECONDS)
            if has_progress or time.monotonic() >= status_due:
                send_status(msgspec.structs.replace(self.get_status(), url=url))
                status_due = time.monotonic() + STATUS_SECONDS

    def run_step(self) -> bool:
        """Return whether the status changed."""
        previous_status = msgspec.structs.replace(self._status)
        with self.lock:
            # 1. Apply the reports up to the next snapshot.
            if self._snapshot is None:
                self._apply_entries()
            # 2. Erase the deleted visitors from disk.
            self._erase_visitors()
            # 3. Commit the checkpoint of that snapshot. After a write error, the learner waits here.
            if self._snapshot is not None and not self._checkpointing.save_now():
                time.sleep(POLL_SECONDS)
            # 4. Publish, but no model that is behind the ones from before a crash.
            self._publishing.save_if_due(changed=self._position >= self._recovery_end)
        return self._status != previous_status

    def get_status(self) -> LearnerStatus:
        with self.lock:
            role = RoleStatus(
                ready=self._checkpointing.is_disk_writable and self._publishing.is_disk_writable,
                sizes=self.learner.get_sizes(),
                counters=self.learner.counters | {"rejected_versions": self.publisher.rejected_count},
            )
            return msgspec.structs.replace(self._status, role=role)

    def get_view(self, attribute: str = "") -> DashboardView:
        from nextclick.http.dashboard.view import DashboardView

        with self.lock:
            serving = self._versions.get_serving_version() or self.learner.version
            return DashboardView(self.settings, self.lock, self.learner, serving.label)

    def get_visitor_data(self, ids: VisitorDeletion) -> object:
        with self.lock:
            return self.learner.get_visitor_data(ids)

    def _apply_entries(self) -> None:
        positions, reports, session_count = self._log.list_positions(self._position.offset), [], 0
        for position in positions:
            entry = self._log.read_entry(position)
            self._position, self._snapshot = position, entry.snapshot
            reports += entry.reports
            session_count += sum(len(report.sessions) for report in entry.reports)
            if entry.snapshot or session_count >= MAX_BATCH_SESSIONS or position == self._recovery_end:
                break
        if reports:
            self._apply_reports(reports, positions[-1])
        self._status.position = self._position

    def _apply_reports(self, reports: list[WorkerReport], end: LogPosition) -> None:
        backlog = end.click_count - max(self._position, self._recovery_end).click_count
        if self._skips_recovery_training and self._position <= self._recovery_end:
            backlog = sys.maxsize
        self.publisher.observe_sessions(session for report in reports for session in report.sessions)
        self.learner.apply_reports(reports, backlog=backlog)
        self._has_erasures |= any(report.deletions for report in reports)

    def _erase_visitors(self) -> None:
        if self._has_erasures:
            try:
                self._store.erase_deleted_visitors(self.learner)
            except OSError as error:
                self._status.erasure_error = str(error)
                return
        self._has_erasures, self._status.erasure_error = False, None
        self._status.needs_checkpoint = self.learner.has_stale_ids
        if not self.learner.has_stale_ids:
            self._status.erased_offset = self._position.offset

    def _write_checkpoint(self) -> None:
        assert self._snapshot is not None
        started = time.monotonic()
        if self._store.checkpoint != self._snapshot.checkpoint:
            self._has_erasures |= self.learner.has_stale_ids
            self._store.write_checkpoint(self.learner, self._snapshot)
        self._store.delete_obsolete_data()
        self._snapshot, self._status.checkpoint = None, self._store.checkpoint
        self._status.checkpoint_seconds, self._status.needs_checkpoint = time.monotonic() - started, False

    def _publish_version(self, now: float | None = None) -> None:
        # Publishing deletes old versions, except the pinned one.
        self._versions.read_pin()
        serving = self._versions.get_serving_version()
        self.publisher.run_step(now)
        newer, watermark = self._versions.get_serving_version(), self.learner.watermark
        if newer and newer is not serving and watermark is not None:
            self.learner.monitor.record_version(newer.label, watermark)


@contextmanager
def open_learner(job: LearnerJob) -> Iterator[tuple[LearnerLoop, str]]:
    """Yield the learner and the loopback URL of its dashboard, to which the worker forwards."""
    from nextclick.http.apps import build_learner_app
    from nextclick.http.routing import Request, Route
    from nextclick.http.server import serve_in_thread

    async def post_visitor_ids(request: Request) -> object:
        return await asyncio.to_thread(loop.get_visitor_data, request.decode_body(VisitorDeletion))

    versions = DirectoryVersionStore(path := Path(job.state))
    with closing(LearnerStore(path, versions)) as store:
        store.open_results_database()
        versions.read_manifest(job.settings.model.name)
        loop = LearnerLoop(job, store)
        app = build_learner_app(
            job.settings,
            lambda: {"learner": loop.get_status().role},
            loop.get_view,
            extra_routes=[Route("POST", VISITOR_DATA_PATH, post_visitor_ids)],
        )
        with (
            loop.learner.mining.outbox.run_delivery_thread(),
            serve_in_thread(app, msgspec.structs.replace(job.settings.http, host="127.0.0.1", port=0)) as url,
        ):
            yield loop, url


def main() -> None:
    job, send_status, stop = connect_to_parent(LearnerJob)
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("nextclick").setLevel(logging.INFO)
    try:
        load_parent_plugins(job.settings)
        with open_learner(job) as (loop, url):
            lower_thread_priority()
            loop.run(stop, send_status, url)
    except (UserError, PluginError, DeviceError) as error:
        send_status(LearnerStatus(error=str(error), is_fatal=isinstance(error, DeviceError)))
    # Skip the interpreter's slow teardown: nothing is left to write.
    os._exit(0)


if __name__ == "__main__":
    main()
