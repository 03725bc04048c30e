"""Decides when a role saves its state."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from nextclick_miner.storage.serialization import StoreError

log = logging.getLogger("nextclick.state")

RETRY_SECONDS = 5.0


class SaveScheduler:
    """Calls `save` after a change, at most every `interval_seconds`.

    The interval grows with the state, so that saving takes at most `max_time_fraction` of the wall time.
    """

    def __init__(
        self,
        save: Callable[[], object],
        interval_seconds: float,
        max_time_fraction: float = 0.05,
        retry_path: Path | None = None,
    ) -> None:
        """With `retry_path`, a write error is logged for that path and retried later. Otherwise it is raised."""
        self.is_dirty, self.is_disk_writable = False, True
        self.due = time.monotonic() + interval_seconds
        self._save, self._retry_path = save, retry_path
        self._interval_seconds, self._max_time_fraction = interval_seconds, max_time_fraction

    def save_if_due(self, changed: bool = False) -> None:
        self.is_dirty |= changed
        if self.is_dirty and time.monotonic() >= self.due:
            self.save_now()

    def save_now(self) -> bool:
        """Return whether the save succeeded."""
        started, self.is_dirty = time.monotonic(), False
        try:
            self._save()
        except (OSError, StoreError) as error:
            if self._retry_path is None:
                raise
            if self.is_disk_writable:
                log.error("Cannot save to %s: %s. Trying again until it can", self._retry_path, error)
            self.is_disk_writable, self.is_dirty = False, True
            self.due = time.monotonic() + min(self._interval_seconds, RETRY_SECONDS)
            return False
        if not self.is_disk_writable:
            log.info("Saving to %s works again", self._retry_path)
        self.is_disk_writable = True
        self.due = started + max(
            self._interval_seconds, (time.monotonic() - started) / self._max_time_fraction
        )
        return True
