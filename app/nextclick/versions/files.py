"""Model versions in a state directory: one safetensors file each, a manifest, and a pin file."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from nextclick.settings import Settings
from nextclick.versions.store import VersionMetadata, VersionStore
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned

if TYPE_CHECKING:
    from nextclick.versions.codec import ModelBuffer
    from nextclick.versions.version import ModelVersion

log = logging.getLogger("nextclick.versions")

FORMAT = 1
KEPT_VERSIONS = 5
# A smaller checkpoint is read, so that the learner does not depend on its file.
_MIN_MAPPED_CHECKPOINT_BYTES = 32 << 20
# Separate files, because the state directory's writer owns the manifest and an operator owns the pin.
_MANIFEST_FILE, _PIN_FILE = "versions.json", "pin.json"


class _VersionManifest(msgspec.Struct):
    format: int
    listings: list[VersionMetadata]


class _PinFile(msgspec.Struct):
    format: int
    number: int | None


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` so that `path` holds either the old or the new bytes after a crash or power loss."""
    temporary_path = path.with_name(f".{path.name}.draft")
    with temporary_path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    if os.name == "posix":  # Windows cannot open a directory, and journals renames itself
        directory_fd = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)


class DirectoryVersionStore(VersionStore):
    """`models/` holds the learner's checkpoints, `N.safetensors`, and the versions, `N.serving.safetensors`.

    A version that release 0.2.0 or earlier published is a checkpoint.
    """

    bytes_per_second = 2_000_000

    def __init__(self, directory: Path) -> None:
        super().__init__(KEPT_VERSIONS)
        self._directory, self._models_directory = directory, directory / "models"
        self.saved_number: int | None = None

    def read_manifest(self, model_name: str = "model") -> None:
        if (self._directory / _MANIFEST_FILE).exists():
            self.metadata_by_number = {
                metadata.number: metadata
                for metadata in self._read_json(_MANIFEST_FILE, _VersionManifest).listings
            }
        else:
            # A format 1 state directory has no manifest.
            self.metadata_by_number = {
                number: self._infer_metadata(number, model_name) for number in self.list_file_numbers()
            }
        self.read_pin()

    def read_pin(self) -> None:
        self.pinned = (
            self._read_json(_PIN_FILE, _PinFile).number if (self._directory / _PIN_FILE).exists() else None
        )

    def get_path(self, number: int) -> Path:
        return self._models_directory / f"{number:08d}.safetensors"

    def get_serving_path(self, number: int) -> Path:
        return self.get_path(number).with_suffix(".serving.safetensors")

    def get_version_path(self, metadata: VersionMetadata) -> Path:
        is_serving_file = (metadata.blob or {}).get("serving")
        return self.get_serving_path(metadata.number) if is_serving_file else self.get_path(metadata.number)

    def list_file_numbers(self) -> list[int]:
        """Return the version numbers of the checkpoints, newest first."""
        stems = (path.stem for path in self._models_directory.glob("*.safetensors"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def write_model_file(self, number: int, data: bytes) -> None:
        self._write_file(self.get_path(number), data)

    def _write_file(self, path: Path, data: bytes) -> None:
        self._models_directory.mkdir(exist_ok=True)
        if not (self._directory / _MANIFEST_FILE).exists():
            self._write_manifest()
        write_atomically(path, data)

    def prune_files(self, saved_number: int) -> None:
        """Delete all model files except promoted versions, `saved_number`, and the previous save."""
        kept = {self.get_path(number) for number in (saved_number, self.saved_number) if number is not None}
        kept.update(map(self.get_version_path, self.list_promoted()))
        for path in set(self._models_directory.glob("[0-9]*.safetensors")) - kept:
            path.unlink(missing_ok=True)
        self.saved_number = saved_number

    def clear_manifest(self) -> None:
        """Remove all versions from the manifest, and clear the pin."""
        self.metadata_by_number, self.saved_number = {}, None
        self._write_manifest()
        self.clear_pin()

    def load_latest_valid(self, settings: Settings, saved_number: int) -> ModelVersion:
        """Load version `saved_number`, or the newest non-corrupt version before it."""
        from nextclick.versions.version import CorruptVersionError

        self.saved_number = saved_number
        for number in (number for number in self.list_file_numbers() if number <= saved_number):
            try:
                version = self._load_checkpoint(number, settings)
            except CorruptVersionError as error:
                log.warning("%s is damaged (%s); trying the version before it", self.get_path(number), error)
                continue
            if number != saved_number:
                log.warning(
                    "Serving %s, the last good version, instead of number %d", version.label, saved_number
                )
            return version
        raise UserError(
            f"{self._models_directory} holds no valid model version; restore the folder from a backup, "
            "or replay the clicks into a new one"
        )

    def _load_checkpoint(self, number: int, settings: Settings) -> ModelVersion:
        from nextclick.versions.codec import CorruptVersionError, map_file
        from nextclick.versions.version import ModelVersion

        path = self.get_path(number)
        with suppress(CorruptVersionError):
            serving_data = map_file(self.get_serving_path(number), _MIN_MAPPED_CHECKPOINT_BYTES)
            return ModelVersion.from_checkpoint(
                map_file(path, _MIN_MAPPED_CHECKPOINT_BYTES), settings, serving_data
            )
        return ModelVersion.from_checkpoint(map_file(path, _MIN_MAPPED_CHECKPOINT_BYTES), settings)

    def _put_blob(self, metadata: VersionMetadata, data: bytes) -> dict[str, Any]:
        self._write_file(self.get_serving_path(metadata.number), data)
        return {"size": len(data), "serving": True}

    def _get_blob(self, metadata: VersionMetadata) -> ModelBuffer:
        from nextclick.versions.codec import map_file

        return map_file(self.get_version_path(metadata))

    def _delete_blob(self, metadata: VersionMetadata) -> None:
        if self.saved_number is None or self.get_version_path(metadata) != self.get_path(self.saved_number):
            self.get_version_path(metadata).unlink(missing_ok=True)

    def _put_metadata(self, number: int, metadata: VersionMetadata | None) -> None:
        self._write_manifest()

    def _put_pin(self, number: int | None) -> None:
        write_atomically(self._directory / _PIN_FILE, msgspec.json.encode(_PinFile(FORMAT, number)))

    def _write_manifest(self) -> None:
        write_atomically(
            self._directory / _MANIFEST_FILE,
            msgspec.json.encode(_VersionManifest(FORMAT, [*self.metadata_by_number.values()])),
        )

    def _read_json(self, name: str, struct_type: Any) -> Any:
        path = self._directory / name
        try:
            return decode_versioned(path.read_bytes(), struct_type, FORMAT, str(path))
        except msgspec.DecodeError as error:
            raise UserError(f"{path} is damaged ({error}); delete it to serve the newest version") from None

    def _infer_metadata(self, number: int, model_name: str) -> VersionMetadata:
        file_stat = self.get_path(number).stat()
        return VersionMetadata(
            number=number,
            label=f"{model_name}@{number}",
            created_ms=int(file_stat.st_mtime * 1000),
            sessions=0,
            blob={"size": file_stat.st_size},
        )
