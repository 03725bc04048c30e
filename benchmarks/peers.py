"""Creates a virtual environment per peer, because their pinned dependencies conflict with ours and each other's."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import ROOT

PEERS = ROOT / ".cache" / "peers"


def ensure_peer_python(name: str, requirements: Sequence[str], version: str = sys.executable) -> Path:
    """Return the interpreter of environment `name`, installing it on first use or when `requirements` change."""
    environment_directory = PEERS / name
    python = environment_directory / "bin" / "python"
    requirements_path = environment_directory / "requirements.txt"
    expected = "\n".join(requirements) + "\n"
    if not requirements_path.exists() or requirements_path.read_text() != expected:
        uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        if uv is None:
            raise SystemExit("The peers are installed with uv, which is missing; run `make install`.")
        print(f"Installing {name} into {environment_directory}", file=sys.stderr)
        subprocess.run(
            [uv, "venv", "--quiet", "--clear", "--python", version, environment_directory], check=True
        )
        subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *requirements], check=True)
        requirements_path.write_text(expected)
    return python
