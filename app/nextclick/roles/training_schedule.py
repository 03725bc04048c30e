"""Applies `learning.freeze_after` and `learning.update_every`. Mining and drift detection ignore both."""

import math
from collections.abc import Sequence

import msgspec

from nextclick.roles.report import VisitorDeletion
from nextclick.settings import Settings
from nextclick_streams.events import Session
from nextclick_streams.formats import decode_versioned
from nextclick_streams.sessions.clock import DAY_MS

FORMAT = 1


class _ScheduleState(msgspec.Struct):
    format: int = FORMAT
    # The first and the latest event time.
    start: int | None = None
    now: int = 0
    deferred: list[Session] = []


class TrainingSchedule:
    def __init__(self, settings: Settings) -> None:
        self._freeze_after_ms = settings.learning.freeze_after_ms
        self._interval_ms, self._gap_ms = settings.learning.update_every_ms, settings.gap_ms
        self._state = _ScheduleState()
        # The sessions in the last `to_bytes` result.
        self._saved: list[Session] = []

    def start_clock(self, watermark: int | None, sessions: Sequence[Session] = ()) -> None:
        """Set the time of the first click from the first `watermark` and the earliest of `sessions`."""
        state, starts = self._state, [session.start for session in sessions]
        if state.start is None and (now := watermark or min(starts, default=None)):
            state.start = state.now = now
        if state.start is not None and state.now - state.start <= DAY_MS:
            # The first watermark is at the end of a batch. A session from over a day before it is misdated.
            state.start = min([state.start, *(start for start in starts if state.now - start <= DAY_MS)])

    def select_sessions(self, sessions: list[Session]) -> list[Session]:
        """Return those of `sessions` to train on now. The others are deferred, or dropped if the model is frozen."""
        state = self._state
        if self._freeze_after_ms is not None and state.start is not None:
            freeze_time = state.start + self._freeze_after_ms
            # A session closes `gap_ms` after its end. One that arrives later than that finds the model frozen.
            is_frozen = state.now > freeze_time + self._gap_ms
            sessions = [] if is_frozen else [session for session in sessions if session.end <= freeze_time]
        if self._interval_ms is None:
            return sessions
        state.deferred += sessions
        return []

    def advance_time(self, now: int) -> list[Session]:
        """If an interval has ended since the previous call, return the deferred sessions that ended within it."""
        state, interval = self._state, self._interval_ms
        previous, state.now = state.now, now
        boundary = math.inf if interval is None else now // interval * interval
        if boundary <= previous:
            return []
        due = [session for session in state.deferred if session.end < boundary]
        state.deferred = [session for session in state.deferred if session.end >= boundary]
        return due

    def delete_visitor(self, deletion: VisitorDeletion) -> bool:
        """Drop the deferred sessions of `deletion`. Return whether the last saved state has any of its sessions."""
        state = self._state
        state.deferred = [session for session in state.deferred if not deletion.matches_session(session)]
        return any(map(deletion.matches_session, self._saved))

    def to_bytes(self) -> bytes:
        self._saved = list(self._state.deferred)
        return msgspec.msgpack.encode(self._state)

    def load_bytes(self, data: bytes) -> None:
        self._state = decode_versioned(data, _ScheduleState, FORMAT, "The training schedule", msgspec.msgpack)
        self._saved = list(self._state.deferred)
