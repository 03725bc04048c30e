"""Checkpoints a replay into a state directory, so that it can resume after any batch without duplicate clicks."""

import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import BinaryIO

import msgspec

from nextclick.roles.scheduler import SaveScheduler
from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.state.directory import REPLAYS, StateDirectory
from nextclick_streams.errors import Interrupted
from nextclick_streams.events import Click
from nextclick_streams.formats import decode_versioned
from nextclick_streams.readers.source import ClickSource

FORMAT = 1
SAVE_INTERVAL_SECONDS = 30.0
# The save interval grows with the state, so that saving takes at most this fraction of the run time.
MAX_SAVE_TIME_FRACTION = 0.03
MAX_INPUTS = 10_000


class _ReplayProgress(msgspec.Struct):
    format: int = FORMAT
    # The number of clicks consumed from each input, in timestamp order.
    taken: dict[str, int] = {}
    # The size in bytes of the last input's `--out` file at the checkpoint.
    answer_bytes: int = 0


class ReplayCheckpointer:
    """Tracks and saves a replay's position in `source`.

    The constructor raises, before any state changes, if `source` may overlap learned clicks that cannot be
    deduplicated.
    """

    def __init__(
        self, state_directory: StateDirectory, runtime: EmbeddedRuntime, source: ClickSource
    ) -> None:
        self._state_directory, self._runtime, self._source = state_directory, runtime, source
        data = state_directory.get_blob(REPLAYS)
        self._progress = (
            decode_versioned(data, _ReplayProgress, FORMAT, "The list of replays")
            if data
            else _ReplayProgress()
        )
        # The same file can yield different clicks under different settings, so the key includes the click count.
        self._input_key = f"{source.digest}/{source.total}"
        self.resumed_at = self._progress.taken.pop(self._input_key, 0)
        self.duplicate_count = 0
        self._pending_indices: list[int] = []  # source indices of clicks yielded but not yet processed
        self._consumed_count = self.resumed_at
        self._scheduler = SaveScheduler(
            lambda: self.save_checkpoint(self._consumed_count), SAVE_INTERVAL_SECONDS, MAX_SAVE_TIME_FRACTION
        )
        self._stop = threading.Event()
        self._output: tuple[BinaryIO, Path] | None = None
        deduplicator = runtime.learner.deduplicator
        if not self.resumed_at and source.total:
            times = [
                frame["timestamp"][index] for frame in source.iter_frames() if len(frame) for index in (0, -1)
            ]
            deduplicator.check_overlap(times[0], times[-1], runtime.settings.overlap)
        elif runtime.settings.overlap == "skip":
            deduplicator.skip_evicted_range()
        self._duplicate_filter = deduplicator.create_duplicate_filter(
            runtime.worker.sessionizer.peek_open_sessions()
        )

    def resume_output(self, temporary_file: BinaryIO, path: Path) -> None:
        """Copy the responses that the interrupted run wrote to `path` into `temporary_file`."""
        if path.exists() and not path.is_file():
            return
        self._output = temporary_file, path
        if self.resumed_at and path.is_file() and path.stat().st_size == self._progress.answer_bytes:
            with path.open("rb") as previous_output:
                shutil.copyfileobj(previous_output, temporary_file)

    def iter_new_chunks(self) -> Iterator[tuple[list[Click], list[str] | None]]:
        start = 0
        for clicks, splits in self._source.iter_labelled_chunks():
            is_new, consumed_count = (
                self._duplicate_filter.compute_new_mask(clicks),
                min(max(self.resumed_at - start, 0), len(clicks)),
            )
            is_new[:consumed_count] = [False] * consumed_count
            self.duplicate_count += is_new.count(False) - consumed_count
            self._pending_indices += compress(range(start, start + len(clicks)), is_new)
            start += len(clicks)
            yield list(compress(clicks, is_new)), splits and list(compress(splits, is_new))

    def record_batch(self, click_count: int) -> None:
        self._consumed_count = self._pending_indices[click_count - 1] + 1
        del self._pending_indices[:click_count]
        if not self._stop.is_set():
            self._scheduler.save_if_due(changed=True)
        else:
            self._scheduler.save_now()
            if self._output:
                self._output[0].flush()
                shutil.copyfile(self._output[0].name, self._output[1])
            raise Interrupted(
                f"Stopped after {self._consumed_count:,} of {self._source.total:,} clicks, which are saved in "
                f"{self._state_directory.path}. The same command goes on from there."
            )

    def save_checkpoint(self, consumed_count: int) -> None:
        other_inputs = list(self._progress.taken.items())[1 - MAX_INPUTS :]
        progress = _ReplayProgress(taken=dict([*other_inputs, (self._input_key, consumed_count)]))
        progress.answer_bytes = self._output[0].tell() if self._output else 0
        self._state_directory.save_runtime(
            self._runtime, {REPLAYS: msgspec.json.encode(progress)}, publish=True
        )

    @contextmanager
    def defer_stop_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM to the end of the current batch. A second signal aborts without saving."""

        def handle_signal(*_: object) -> None:
            if self._stop.is_set():
                raise KeyboardInterrupt
            self._stop.set()

        handlers = {
            signal_number: signal.signal(signal_number, handle_signal)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)

    def build_notes(self) -> list[str]:
        if self.resumed_at and self.resumed_at == self._source.total:
            return [
                f"The state already holds all {self.resumed_at:,} clicks of this input; none was taken again."
            ]
        notes = []
        if self.resumed_at:
            notes.append(f"Went on after click {self.resumed_at:,}. The figures cover the clicks since.")
        if self.duplicate_count:
            notes.append(
                f"{self.duplicate_count:,} clicks were skipped, because the state has learned them before."
            )
        return notes
