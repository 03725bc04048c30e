"""Model version metadata, selection and retention. Subclasses store the bytes in a directory or in Kafka."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from nextclick.settings import Settings
from nextclick_streams.errors import UserError

if TYPE_CHECKING:
    from nextclick.versions.codec import ModelBuffer
    from nextclick.versions.serving_model import ServingModel
    from nextclick.versions.version import ModelVersion

log = logging.getLogger("nextclick.versions")

FORMAT = 1
# (interval in ms, count): for rollback, the last version of each of the latest `count` intervals is also retained.
RETENTION_INTERVALS = ((3_600_000, 3), (86_400_000, 3))


class VersionMetadata(Struct, kw_only=True):
    schema: int = FORMAT
    number: int
    label: str
    created_ms: int
    sessions: int  # sessions learned before this version
    # Validation MRR@20 of this version and of the baseline it would replace. None if not validated.
    score: float | None = None
    rival_score: float | None = None
    # The storage location and `size` of the bytes. None if the version is not promoted.
    blob: dict[str, Any] | None = None
    # The names of its models. None if it was published by release 0.2.0 or earlier.
    models: list[str] | None = None

    @classmethod
    def from_version(cls, version: ServingModel, sessions: int) -> VersionMetadata:
        now = time.time_ns() // 1_000_000
        models = list(filter(version.has_model, version.models))
        return cls(
            number=version.number, label=version.label, created_ms=now, sessions=sessions, models=models
        )


class VersionStore(ABC):
    # Publication rate limit: a large model is published less often, to bound the load on the store and its readers.
    bytes_per_second = 1_000_000

    def __init__(self, keep: int, cache_directory: Path | None = None) -> None:
        """Processes with the same `cache_directory` map one copy of a version. Without it, each holds its own."""
        self._cache_directory = cache_directory
        self.metadata_by_number: dict[int, VersionMetadata] = {}
        self.pinned: int | None = None
        self._keep_count = keep
        self._corrupt_numbers: set[int] = set()

    @abstractmethod
    def _put_blob(self, metadata: VersionMetadata, data: bytes) -> dict[str, Any]: ...

    @abstractmethod
    def _get_blob(self, metadata: VersionMetadata) -> ModelBuffer:
        """Return the stored bytes. Raise `CorruptVersionError` if they are missing or corrupt."""

    @abstractmethod
    def _delete_blob(self, metadata: VersionMetadata) -> None: ...

    @abstractmethod
    def _put_metadata(self, number: int, metadata: VersionMetadata | None) -> None:
        """Persist a change to `metadata_by_number[number]`. A `metadata` of None deletes it."""

    @abstractmethod
    def _put_pin(self, number: int | None) -> None: ...

    def list_promoted(self) -> list[VersionMetadata]:
        """Return the versions that have a blob, newest first."""
        versions = (
            self.metadata_by_number[number] for number in sorted(self.metadata_by_number, reverse=True)
        )
        return [metadata for metadata in versions if metadata.blob]

    def get_serving_version(self) -> VersionMetadata | None:
        """Return the newest promoted, non-corrupt version numbered at most `self.pinned`.

        If there is none, ignore the pin. Return None if no version can serve.
        """
        valid = [
            metadata for metadata in self.list_promoted() if metadata.number not in self._corrupt_numbers
        ]
        allowed = [metadata for metadata in valid if self.pinned is None or metadata.number <= self.pinned]
        return next(iter(allowed or valid), None)

    def load_version(self, metadata: VersionMetadata, settings: Settings) -> ServingModel | None:
        """Load the version of `metadata`. If it is corrupt, mark it so and return None."""
        from nextclick.versions.cache import load_cached_model
        from nextclick.versions.codec import CorruptVersionError
        from nextclick.versions.serving_model import ServingModel

        try:
            if self._cache_directory is None:
                return ServingModel.from_bytes(self._get_blob(metadata), settings)
            return load_cached_model(self._cache_directory, metadata, self._get_blob, settings)
        except CorruptVersionError as error:
            log.error("%s is damaged (%s); the last good version serves", metadata.label, error)
            self._corrupt_numbers.add(metadata.number)
            return None

    def load_serving_model(self, settings: Settings) -> ServingModel | None:
        """Load the serving version, skipping corrupt ones. Return None if no version can serve."""
        while metadata := self.get_serving_version():
            if model := self.load_version(metadata, settings):
                return model
        return None

    def publish_model(self, version: ModelVersion, sessions: int) -> None:
        """Promote `version`, which has learned `sessions` sessions, without validation."""
        data = version.to_serving_bytes()
        self.add_version(VersionMetadata.from_version(version, sessions), data)

    def add_version(self, metadata: VersionMetadata, data: bytes = b"", keep: Iterable[int] = ()) -> None:
        """Store `metadata`, and delete versions that are outside the retention policy and not in `keep`.

        The version can serve if `data` is given or it already has a blob.
        """
        if data:
            metadata.blob = self._put_blob(metadata, data)
            self._corrupt_numbers.discard(metadata.number)
        self._store_metadata(metadata)
        promoted = self.list_promoted()
        kept = {self.pinned, *keep, *sorted(self.metadata_by_number)[-self._keep_count :]}
        kept.update(entry.number for entry in promoted[: self._keep_count])
        for interval_ms, interval_count in RETENTION_INTERVALS:
            last_by_interval = {entry.created_ms // interval_ms: entry.number for entry in reversed(promoted)}
            kept.update(list(last_by_interval.values())[-interval_count:])
        for number in self.metadata_by_number.keys() - kept:
            dropped = self.metadata_by_number.pop(number)
            self._put_metadata(number, None)
            if dropped.blob:
                self._delete_blob(dropped)

    def demote_versions(self, after: int) -> None:
        """Delete the blobs of unpinned versions numbered above `after`, so that they cannot serve."""
        for metadata in self.list_promoted():
            if metadata.number > after and metadata.number != self.pinned:
                self._delete_blob(metadata)
                metadata.blob = None
                self._store_metadata(metadata)

    def pin_version(self, name: str) -> None:
        """Pin the promoted version whose label or number is `name`."""
        found = [entry for entry in self.list_promoted() if name in (entry.label, str(entry.number))]
        self._pin_first_version(found, f"{name} is not kept")

    def roll_back_version(self) -> None:
        serving = self.get_serving_version()
        earlier = [entry for entry in self.list_promoted() if serving and entry.number < serving.number]
        self._pin_first_version(earlier, "No earlier version is kept")

    def clear_pin(self) -> None:
        self.pinned = None
        self._put_pin(None)

    def _pin_first_version(self, versions: list[VersionMetadata], error_message: str) -> None:
        if not versions:
            kept = ", ".join(metadata.label for metadata in self.list_promoted()) or "none"
            raise UserError(f"{error_message}. Versions that can serve: {kept}.")
        self.pinned = versions[0].number
        self._put_pin(self.pinned)

    def _store_metadata(self, metadata: VersionMetadata) -> None:
        self.metadata_by_number[metadata.number] = metadata
        self._put_metadata(metadata.number, metadata)
