"""The location of nextclick's cache on this machine."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    # Unlike `Path.home`, `expanduser` does not raise for a container's user id that has no home directory.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "nextclick"
