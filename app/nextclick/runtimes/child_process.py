"""Runs a module in a child process that cannot outlive its parent.

The child reads its job from stdin and writes its status to stdout, as JSON lines. EOF on stdin asks it to stop.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from nextclick.runtimes.process import start_shutdown_timer
from nextclick.settings import Settings
from nextclick.settings.plugins import get_plugin_names

_PR_SET_PDEATHSIG = 1


class ChildProcess[Status]:
    """Starts `python -m module`, which calls `connect_to_parent`. The callbacks run in a background thread."""

    def __init__(
        self,
        module: str,
        job: msgspec.Struct,
        status_type: type[Status],
        on_status: Callable[[Status], object],
        on_exit: Callable[[], object] = lambda: None,
    ) -> None:
        started: Future[subprocess.Popen[bytes]] = Future()

        def run_process() -> None:
            # Linux sends the parent-death signal when the spawning thread ends, so this thread spawns the child.
            try:
                process = subprocess.Popen(
                    [sys.executable, "-m", module], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
                )
            except OSError as error:
                started.set_exception(error)
                return
            started.set_result(process)
            assert process.stdout is not None
            with open(process.stdout.fileno(), "rb", closefd=False) as lines, process.stdout:
                for line in lines:
                    if line.endswith(b"\n"):
                        on_status(msgspec.json.decode(line, type=status_type))
            process.wait()
            on_exit()

        threading.Thread(target=run_process, name=module, daemon=True).start()
        self._process = started.result()
        assert self._process.stdin is not None
        self._input = self._process.stdin
        with suppress(BrokenPipeError), open(self._input.fileno(), "wb", closefd=False) as writer:
            writer.write(msgspec.json.Encoder().encode_lines([sys.path, job]))

    @property
    def exit_code(self) -> int | None:
        """None while the child runs."""
        return self._process.poll()

    def stop(self, timeout_seconds: float) -> int:
        """Ask the child to stop, kill it after `timeout_seconds`, and return its exit code."""
        self._input.close()
        try:
            return self._process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def connect_to_parent[Job](job_type: type[Job]) -> tuple[Job, Callable[[object], None], threading.Event]:
    """In the child, return its job, a function that sends a status, and an event that is set when it must stop.

    SIGINT and SIGTERM are ignored: a terminal or systemd sends them to both processes, and the parent decides
    when the child stops.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Redirect stdout, so that library output cannot corrupt the status lines.
    output, stop = os.fdopen(os.dup(1), "wb"), threading.Event()
    os.dup2(2, 1)
    sys.path[:] = msgspec.json.decode(sys.stdin.buffer.readline(), type=list[str])
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=job_type)

    def wait_for_eof() -> None:
        os.read(0, 1)
        stop.set()

    def send_status(status: object) -> None:
        with suppress(BrokenPipeError):
            output.write(msgspec.json.encode(status) + b"\n")
            output.flush()

    threading.Thread(target=wait_for_eof, daemon=True).start()
    start_shutdown_timer(stop)
    return job, send_status, stop


def load_parent_plugins(settings: Settings) -> None:
    """Import the plugins of `settings`. The parent has imported them, so the user has named them."""
    from nextclick_online_model.plugins import loading

    for name in get_plugin_names(settings):
        loading.load_plugin(name)
