"""Starts the learner process, and restarts it after a crash or a hang."""

import logging
import time
from pathlib import Path

import msgspec

from nextclick.runtimes.child_process import ChildProcess
from nextclick.runtimes.serve.messages import LearnerJob, LearnerStatus
from nextclick.settings import Settings
from nextclick_streams.errors import UserError
from nextclick_streams.status import HANG_TIMEOUT_SECONDS

log = logging.getLogger("nextclick.serve")

MAX_RESTART_DELAY_SECONDS = 60
STOP_TIMEOUT_SECONDS = 3
# After this many crashes without a checkpoint in between, the next learner does not train on the same reports.
MAX_TRAINING_CRASHES = 3


class LearnerSupervisor:
    def __init__(self, settings: Settings, path: Path) -> None:
        # The latest status of any learner process.
        self.status = LearnerStatus()
        self.restart_count = 0
        self._job = LearnerJob(settings, str(path))
        self._process: ChildProcess[LearnerStatus] | None = None
        self._has_started, self._crash_count = False, 0
        self._start_due = self._status_time = 0.0

    def ensure_running(self) -> None:
        """Start the learner if a start is due. Raise `UserError` if it has reported a fatal error."""
        process, now = self._process, time.monotonic()
        if self.status.is_fatal:
            raise UserError(self.status.error)
        if process is None:
            if now >= self._start_due:
                self._job.skips_recovery_training = self._crash_count >= MAX_TRAINING_CRASHES
                module = "nextclick.runtimes.serve.learner_process"
                self._process = ChildProcess(module, self._job, LearnerStatus, self._record_status)
        elif process.exit_code is not None or (
            self.status.url and now - self._status_time > HANG_TIMEOUT_SECONDS
        ):
            delay = min(2**self._crash_count - 1, MAX_RESTART_DELAY_SECONDS)
            cause = self.status.error or f"exit code {process.stop(0)}"
            log.error("The learner stopped (%s). Responses go on, and it restarts in %d s", cause, delay)
            self.status = msgspec.structs.replace(self.status, url=None, error=None)
            self._process, self._start_due = None, now + delay
            self._crash_count += 1
            self.restart_count += 1

    def stop(self) -> None:
        if self._process:
            self._process.stop(STOP_TIMEOUT_SECONDS if self.status.url else 0)

    def _record_status(self, status: LearnerStatus) -> None:
        if status.error:
            is_fatal = status.is_fatal or not self._has_started
            status = msgspec.structs.replace(self.status, error=status.error, is_fatal=is_fatal)
        elif self._has_started and status.checkpoint != self.status.checkpoint:
            self._crash_count = 0
        self._status_time, self.status = time.monotonic(), status
        self._has_started |= status.url is not None
