"""The worker process: journals each write, responds, and passes the worker's reports to the learner process."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import batched, chain, islice

import msgspec

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.batching import ThreadBatcher
from nextclick.http.peers import PeerClient
from nextclick.roles.report import WorkerReport
from nextclick.roles.visitor_data import VisitorData
from nextclick.runtimes.serve.click_queue import ClickQueue, PendingRequest, yield_to_readers
from nextclick.runtimes.serve.coordinator import CheckpointCoordinator
from nextclick.runtimes.serve.messages import VISITOR_DATA_PATH
from nextclick.runtimes.serve.supervisor import LearnerSupervisor
from nextclick.serving.rule_changes import RuleChange
from nextclick.settings import Settings
from nextclick.state import settings_file
from nextclick.state.directory import StateDirectory
from nextclick.state.journal import JournalRecord, compute_variants_hash
from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click, Context, Recommendation, SessionBatch
from nextclick_streams.status import RoleStatus

log = logging.getLogger("nextclick.serve")

TICK_SECONDS, POLL_SECONDS = 0.25, 0.02
# The interval of the reports that only advance the watermark.
IDLE_REPORT_SECONDS = 10.0
# How long a request, or the last checkpoint, waits for the learner.
LEARNER_TIMEOUT_SECONDS = 15.0
# Clicks are rejected while this many wait for the learner.
MAX_BACKLOG = 100_000
# A feed is written in slices, so that clicks and requests pass between them.
ENTRIES_PER_SLICE = 200
_RECOVERED_REPORTS_PER_ENTRY = 256


class ServeBackend:
    """Implements `Backend`. The lock order is: the coordinator's, `_write_lock`, the worker's."""

    def __init__(
        self,
        directory: StateDirectory,
        settings: Settings,
        feed: Sequence[CatalogEntry] = (),
        force: bool = False,
        learner: LearnerSupervisor | None = None,
    ) -> None:
        """Recover the worker from `directory`. The learner starts with the first `run_maintenance`."""
        stored = directory.read_settings()
        directory.acquire_lock()
        directory.validate_settings(settings, force)
        self.settings, self.learner = settings, learner or LearnerSupervisor(settings, directory.path)
        self.worker = directory.restore_worker(settings, has_remote_learner=True)
        self.coordinator = CheckpointCoordinator(directory, self.worker, self._pause_writes)
        self._journal, self._versions = directory.journal, directory.versions
        self._write_lock, self._variants_hash = threading.Lock(), compute_variants_hash(settings)
        self._writer = ThreadBatcher(self._journal_clicks)
        self._click_queue = ClickQueue(self.worker.lock, self._process_chunks)
        self._status, self._peers = RoleStatus(ready=True), PeerClient(settings.http)
        self._last_click_time, self._idle_report_due = time.monotonic(), 0.0
        self._learned_click_count, self._errors = 0, dict[str, str]()
        self._served = self._versions.get_serving_version()
        has_model = directory.get_blob("model") is not None

        directory.replay_journal(self.worker, self._enqueue_recovered_reports)
        changes = self._apply_feed(feed, force) if feed else []
        self.worker.engine.validate_settings()
        self.worker.swap_version(self.worker.version)
        # The settings and the feed are valid, so the directory may change from here on.
        self._signing_key = self._journal.get_signing_key()
        if changes:
            self._journal.append_record(JournalRecord(entries=changes))
        if has_changed := settings_file.has_changed_settings(stored, settings):
            settings_file.write_settings(directory.path, settings, directory.checkpoint)
        is_behind = self._journal.position > directory.checkpoint.journal_position
        if has_changed or is_behind or not directory.checkpoint.has_results_database:
            self.coordinator.request_checkpoint()
        directory.learner_store.close()
        if stored is None:
            log.info("%s held no state, so the model starts empty.", directory.path)
        while has_model and self._served is None:
            # No published version is valid, so the learner publishes its checkpoint's model.
            time.sleep(TICK_SECONDS)
            self.run_maintenance()

    @property
    def backlog(self) -> int:
        """The number of clicks that no learner has seen."""
        self._learned_click_count = max(self._learned_click_count, self.learner.status.position.click_count)
        return self.coordinator.click_count - self._learned_click_count + len(self._click_queue)

    # The `Backend` interface

    async def get_context(self, visitor_id: str) -> Context:
        with self.worker.lock:
            return self.worker.sessionizer.get_context(visitor_id)

    async def post_clicks(self, clicks: list[Click]) -> list[Recommendation]:
        if not clicks:
            return []
        return await self._click_queue.get_recommendations(await self._writer.submit_request(clicks))

    async def post_entries(self, entries: list[CatalogEntry]) -> None:
        await asyncio.to_thread(self._write_entries, entries)

    async def post_rule_change(self, change: RuleChange) -> None:
        await asyncio.to_thread(self._write_rule_change, change)

    async def delete_visitor(self, visitor_id: str) -> int:
        return await asyncio.to_thread(self._erase_visitor, visitor_id)

    async def get_visitor_data(self, visitor_id: str) -> VisitorData:
        import httpx

        with self.worker.lock:
            ids = self.worker.find_deletion(visitor_id)
            worker_data = self.worker.sessionizer.get_visitor_data(visitor_id)
        if await asyncio.to_thread(self.wait_for_learner):
            with suppress(httpx.HTTPError):
                response = await self._peers.client.post(
                    f"{self.learner.status.url}{VISITOR_DATA_PATH}",
                    json=msgspec.to_builtins(ids),
                    timeout=LEARNER_TIMEOUT_SECONDS,
                )
                return VisitorData(**response.raise_for_status().json() | worker_data)
        raise BackendUnavailableError("The learner holds a part of this data, and is busy or restarting")

    def get_signing_key(self) -> bytes:
        return self._signing_key

    def get_learner_url(self, attribute: str) -> str | None:
        return self.learner.status.url

    def get_statuses(self) -> dict[str, RoleStatus]:
        sessionizer, learner = self.worker.sessionizer, self.learner.status.role
        worker = replace(self._status, sizes=sessionizer.get_sizes(), counters=dict(sessionizer.counters))
        if self._served:
            worker.model, worker.model_created_ms = self._served.label, self._served.created_ms
        # A restarting learner does not affect responses, so only a failing disk clears `ready`.
        ready = learner.ready and self.coordinator.scheduler.is_disk_writable
        counters = learner.counters | {"learner_restarts": self.learner.restart_count}
        sizes = learner.sizes | self.worker.get_sizes()
        return {
            "worker": worker,
            "learner": RoleStatus(ready, lag=self.backlog, sizes=sizes, counters=counters),
        }

    # Background work

    @contextmanager
    def run_learner(self) -> Iterator[None]:
        """Stop the learner when the block ends, after a last checkpoint unless the block raises."""
        try:
            yield
            if not self.write_checkpoint():
                log.warning("The learner did not save in time. The next start recovers from the journal.")
        finally:
            self.learner.stop()

    def run(self, stop: threading.Event) -> None:
        self.run_maintenance()
        while not stop.wait(TICK_SECONDS):
            self.run_maintenance()

    def run_maintenance(self) -> None:
        self.learner.ensure_running()
        self.close_idle_sessions()
        self._run_coordinator()
        with self._log_errors("follow the published versions"):
            self._swap_version()

    def close_idle_sessions(self, now: float | None = None) -> None:
        """Advance event time by the wall time from the last click to `now`, in monotonic seconds."""
        with self._pause_writes(), self.worker.lock:
            idle_seconds = max((now or time.monotonic()) - self._last_click_time, 0)
            sizes = self.worker.sessionizer.get_sizes()
            report = self.worker.close_idle_sessions(int(1000 * idle_seconds))
            self.coordinator.scheduler.is_dirty |= sizes != self.worker.sessionizer.get_sizes()
            if report != WorkerReport(watermark=report.watermark) or time.monotonic() > self._idle_report_due:
                self._idle_report_due = time.monotonic() + IDLE_REPORT_SECONDS
                self.coordinator.enqueue_report(report)

    def wait_for_learner(self) -> bool:
        """Return whether the learner applied every report so far within `LEARNER_TIMEOUT_SECONDS`."""
        with self.worker.lock:
            self.coordinator.enqueue_report(self.worker.build_report(flush_metrics=True))
        self._run_coordinator()
        position, learner = self.coordinator.position, self.learner
        return self._wait_until(lambda: bool(learner.status.url) and learner.status.position >= position)

    def write_checkpoint(self) -> bool:
        """Return whether all changes so far were committed within `LEARNER_TIMEOUT_SECONDS`."""

        def is_saved() -> bool:
            with self.coordinator.lock:
                if (scheduler := self.coordinator.scheduler).is_dirty and scheduler.is_disk_writable:
                    self.coordinator.request_checkpoint()
                return self.coordinator.is_saved

        return self._wait_until(is_saved)

    def _wait_until(self, is_done: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + LEARNER_TIMEOUT_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                return False
            self._run_coordinator()
            time.sleep(POLL_SECONDS)
        return True

    def _run_coordinator(self) -> None:
        with self._log_errors("update the state directory"), self.coordinator.lock:
            self.coordinator.run_step(self.learner.status)

    @contextmanager
    def _log_errors(self, task: str) -> Iterator[None]:
        """Suppress a file error of a `task` that is retried, and log it unless it is the same as before."""
        try:
            yield
            self._errors.pop(task, None)
        except (OSError, UserError) as error:
            if self._errors.get(task) != str(error):
                log.error("Cannot %s: %s. Trying again until it can", task, error)
            self._errors[task] = str(error)

    def _swap_version(self) -> None:
        self._versions.read_manifest(self.settings.model.name)
        metadata = self._versions.get_serving_version()
        if metadata is None or (self._served and metadata.number == self._served.number):
            return
        if version := self._versions.load_version(metadata, self.settings):
            self.worker.swap_version(version)
            self._served = metadata

    # Writes

    @contextmanager
    def _pause_writes(self) -> Iterator[None]:
        with self._write_lock:
            self._click_queue.process_all()
            yield

    def _append_record(self, record: JournalRecord) -> None:
        try:
            self._journal.append_record(record)
        except OSError:
            # The next successful checkpoint shows that the disk works again.
            self.coordinator.scheduler.is_disk_writable = False
            self.coordinator.request_checkpoint()
            raise
        self.coordinator.scheduler.is_dirty = True

    def _journal_clicks(self, posts: list[list[Click]]) -> list[PendingRequest]:
        """Write the requests that waited together with one sync."""
        started = time.perf_counter()
        if self.backlog >= MAX_BACKLOG:
            raise BackendUnavailableError("Learning is behind. Nothing was recorded; send it again.")
        with self._write_lock:
            clicks = list(chain.from_iterable(posts))
            self._append_record(JournalRecord(clicks, variants_hash=self._variants_hash))
            return [self._click_queue.add_clicks(clicks, started) for clicks in posts]

    def _process_chunks(self, chunks: list[list[Click]], started: float) -> list[list[Recommendation]]:
        """Like `Worker.process_events` on all `chunks`, with the recommendations split by chunk."""
        worker, events, batch, counts = self.worker, list[Click](), SessionBatch(), []
        for chunk in map(worker.catalog.resolve_clicks, chunks):
            part = worker.sessionizer.add_events(chunk)
            events += chunk
            batch = SessionBatch(
                batch.prefixes + part.prefixes, batch.closed + part.closed, batch.refunds + part.refunds
            )
            counts.append(len(part.prefixes))
        recommendations, report = worker.process_batch(events, batch, worker.sessionizer.stream_time)
        self.coordinator.enqueue_report(report, len(events))
        self._last_click_time = time.monotonic()
        self._status.record_commit(len(recommendations), (), time.perf_counter() - started)
        remaining = iter(recommendations)
        return [list(islice(remaining, count)) for count in counts]

    def _write_entries(self, entries: list[CatalogEntry]) -> None:
        for entry_slice in batched(entries, ENTRIES_PER_SLICE, strict=False):
            with self._pause_writes():
                self._append_record(JournalRecord(entries=list(entry_slice)))
                with self.worker.lock:
                    self.coordinator.enqueue_report(self.worker.update_catalog(entry_slice))
            yield_to_readers()

    def _write_rule_change(self, change: RuleChange) -> None:
        with self._pause_writes():
            self._append_record(JournalRecord(rule_changes=[change]))
            with self.worker.lock:
                self.worker.engine.rule_log.apply_changes([change])

    def _erase_visitor(self, visitor_id: str) -> int:
        coordinator = self.coordinator
        with coordinator.lock:
            # After a failed attempt, the visitor is no longer in memory.
            earlier = [
                each.deletion for each in coordinator.erasures if visitor_id in each.deletion.visitor_ids
            ]
            deletions = [*earlier, coordinator.begin_erasure(visitor_id)]
        if not self._wait_until(lambda: not coordinator.erasures):
            causes = [
                *self._errors.values(),
                self.learner.status.erasure_error,
                "the learner is busy or restarting",
            ]
            raise BackendUnavailableError(
                f"The erasure is recorded and will be finished, but copies remain: {next(filter(None, causes))}. "
                "Send it again to confirm."
            )
        return len({session_id for deletion in deletions for session_id in deletion.session_ids})

    # Recovery

    def _enqueue_recovered_reports(self, reports: list[WorkerReport]) -> None:
        for report in reports:
            for deletion in report.deletions:
                self.coordinator.add_erasure(deletion, self._journal.position, needs_checkpoint=True)
            if not report.deletions:
                self.coordinator.enqueue_report(report)
        if self._journal.position % _RECOVERED_REPORTS_PER_ENTRY == 0:
            self.coordinator.flush_reports()

    def _apply_feed(self, feed: Sequence[CatalogEntry], force: bool) -> list[CatalogEntry]:
        learned = self.worker.version.item_indices
        if len(learned) and not any(entry.item_id in learned for entry in feed):
            log.warning("The feed has none of the learned items. Check that its ids are the clicks' ids.")
        changes = self.worker.catalog.compute_feed_changes(feed, force)
        self.coordinator.enqueue_report(self.worker.update_catalog(changes))
        return changes
