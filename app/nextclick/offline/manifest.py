"""The run manifest: the data hashes, settings and software versions needed to reproduce a run."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nextclick
from nextclick_streams.readers.files import compute_files_digest, find_files

LIBRARIES = ("numpy", "numba", "torch", "polars", "river", "scipy")


def build_manifest(data_hash: str, items: Path | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest without timestamps, paths or secrets, so that identical runs have identical manifests."""
    return {
        "data_hash": data_hash,
        "items_hash": compute_files_digest(find_files([items])) if items else None,
        "settings": settings,
        "versions": {
            "nextclick": nextclick.__version__,
            "python": platform.python_version(),
            **{library: version(library) for library in LIBRARIES},
        },
    }


def get_input_names(paths: Sequence[Path], items: Path | None) -> dict[str, Any]:
    return {"files": [_shorten_path(path) for path in paths], "items": items and _shorten_path(items)}


def _shorten_path(path: Path) -> str:
    """Return the last two components of `path`, which identify a dataset without exposing its parent directories."""
    return "/".join(Path(path).resolve().parts[1:][-2:])
