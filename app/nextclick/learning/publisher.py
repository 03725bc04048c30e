"""Periodically snapshots the learner's model, validates the snapshot on later sessions and publishes it.

With low traffic, validation sessions accumulate slowly, so a snapshot is served during its validation. If it
fails, it and all later versions are withdrawn, and new versions must pass validation before they are served.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nextclick.learning.validation import MIN_SESSIONS, VALIDATION_SESSIONS, compare_versions
from nextclick.versions.codec import CorruptVersionError
from nextclick.versions.serving_model import ServingModel
from nextclick.versions.store import VersionMetadata, VersionStore
from nextclick_streams.events import Session

if TYPE_CHECKING:
    from nextclick.roles.learner import Learner

log = logging.getLogger("nextclick.learner")


@dataclass
class _CandidateVersion:
    version: ServingModel
    data: bytes
    metadata: VersionMetadata
    deadline: float
    validation_sessions: list[Session] = field(default_factory=list)


class VersionPublisher:
    """Call `observe_sessions` with closed sessions, and `run_step` between the learner's batches."""

    def __init__(self, learner: Learner, store: VersionStore, interval_seconds: float) -> None:
        self.rejected_count = 0
        self._learner, self._store, self._interval = learner, store, interval_seconds
        self._validating: _CandidateVersion | None = None
        # The last validated version, or the initial one. Its model is loaded lazily for validation.
        self._last_validated = next(iter(store.list_promoted()), None)
        self._last_validated_version: ServingModel | None = None
        self._snapshot_due = 0.0
        self._snapshot_number = max(store.metadata_by_number, default=-1)
        self._requires_validation = (
            self._snapshot_number >= 0 and not store.metadata_by_number[self._snapshot_number].blob
        )
        learner.version.number = max(learner.version.number, self._snapshot_number)
        # A variant cannot start until its model is served, so that version is published without validation.
        self._is_model_missing = (
            self._last_validated is not None
            and not self._requires_validation
            and self._lacks_model(self._last_validated)
        )
        learner.version.number += self._is_model_missing

    def _lacks_model(self, metadata: VersionMetadata) -> bool:
        names = self._learner.version.models
        if metadata.models is not None or len(names) == 1:
            return not set(list(names)[1:]).issubset(metadata.models or ())
        version = self._store.load_version(metadata, self._learner.settings)
        return version is None or not all(map(version.has_model, names))

    def observe_sessions(self, sessions: Iterable[Session]) -> None:
        if validating := self._validating:
            validating.validation_sessions += (session for session in sessions if len(session.items) > 1)
            del validating.validation_sessions[VALIDATION_SESSIONS:]

    def run_step(self, now: float | None = None) -> bool:
        """Validate or publish if due at `now`, in monotonic seconds. Return whether the store changed."""
        now = time.monotonic() if now is None else now
        if validating := self._validating:
            is_expired = now >= validating.deadline
            if len(validating.validation_sessions) >= (MIN_SESSIONS if is_expired else VALIDATION_SESSIONS):
                self._finish_validation(validating)
                return True
            if not validating.metadata.blob:
                if may_serve := is_expired and not self._requires_validation:
                    self._publish_candidate(validating)
                return may_serve
        if now < self._snapshot_due or (
            self._learner.version.number == self._snapshot_number and self._store.get_serving_version()
        ):
            return False
        if (candidate := self._create_candidate(now)) is None:
            return False
        if (
            self._last_validated is None
            or self._store.get_serving_version() is None
            or self._is_model_missing
        ):
            self._is_model_missing = False
            self._last_validated, self._last_validated_version = candidate.metadata, candidate.version
        elif validating is None:
            self._validating = candidate
            return False
        self._publish_candidate(candidate)
        return True

    def _create_candidate(self, now: float) -> _CandidateVersion | None:
        learner = self._learner
        learner.version.flush_updates()
        self._snapshot_number, self._snapshot_due = learner.version.number, now + self._interval
        try:
            data = learner.version.to_serving_bytes()
        except CorruptVersionError as error:
            log.error("%s is not promoted: %s", learner.version.label, error)
            self.rejected_count += 1
            return None
        self._snapshot_due = now + max(self._interval, len(data) / self._store.bytes_per_second)
        # Validate the deserialized copy, since that is what workers serve.
        version = ServingModel.from_bytes(data, learner.settings)
        metadata = VersionMetadata.from_version(version, learner.counters["learned_sessions"])
        return _CandidateVersion(version, data, metadata, now + self._interval)

    def _publish_candidate(self, candidate: _CandidateVersion) -> None:
        needed = (self._last_validated, self._validating and self._validating.metadata)
        self._store.add_version(
            candidate.metadata, candidate.data, [metadata.number for metadata in needed if metadata]
        )
        candidate.data = b""

    def _finish_validation(self, validating: _CandidateVersion) -> None:
        assert self._last_validated is not None
        baseline = (
            self._last_validated_version
            or self._store.load_version(self._last_validated, self._learner.settings)
            or validating.version
        )
        result = compare_versions(
            validating.version, baseline, validating.validation_sessions, self._learner.training.catalog
        )
        metadata = validating.metadata
        metadata.score, metadata.rival_score = result.score, result.baseline_score
        self._validating, self._requires_validation = None, not result.passed
        if result.passed:
            self._last_validated, self._last_validated_version = metadata, validating.version
        else:
            log.warning("%s is not promoted: MRR@20 %.3f against %.3f", metadata.label, *result[1:])
            self.rejected_count, self._last_validated_version = self.rejected_count + 1, baseline
            self._store.demote_versions(after=self._last_validated.number)
            validating.data = b""
        self._publish_candidate(validating)
