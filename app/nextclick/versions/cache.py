"""A local cache of downloaded model files, so that the workers of one machine map the same file."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from nextclick.settings import Settings
from nextclick.versions.codec import CorruptVersionError, ModelBuffer, map_file
from nextclick.versions.serving_model import ServingModel
from nextclick.versions.store import VersionMetadata

log = logging.getLogger("nextclick.versions")

_KEPT_FILES = 2


def load_cached_model(
    directory: Path,
    metadata: VersionMetadata,
    download: Callable[[VersionMetadata], ModelBuffer],
    settings: Settings,
) -> ServingModel:
    """Map the cached file of `metadata`, calling `download` if it is missing or corrupt."""
    key = msgspec.json.encode((metadata.number, metadata.created_ms, metadata.blob), order="sorted")
    path = directory / f"{hashlib.sha256(key).hexdigest()[:32]}.safetensors"
    with suppress(OSError):
        if path.exists():
            with suppress(CorruptVersionError):
                return ServingModel.from_bytes(map_file(path), settings)
            path.unlink()
    data = download(metadata)
    try:
        _write_file(path, data)
        data = map_file(path)
    except (OSError, CorruptVersionError) as error:
        log.warning("Cannot cache %s in %s (%s); holding it in memory", metadata.label, directory, error)
    return ServingModel.from_bytes(data, settings)


def _write_file(path: Path, data: ModelBuffer) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp") as file:
        file.write(data)
        file.flush()
        # Unlike a rename, a link keeps the file that a concurrent worker has already mapped.
        with suppress(FileExistsError):
            os.link(file.name, path)
    # A deleted file stays readable for the processes that have mapped it.
    with suppress(OSError):
        for old_path in sorted(path.parent.glob("*.safetensors"), key=os.path.getmtime)[:-_KEPT_FILES]:
            old_path.unlink()
