"""Process setup shared by all roles: logging, signal handling and interpreter tuning."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import time
from datetime import UTC, datetime
from threading import Event, Thread

import msgspec

LEARNER_NICENESS = 5
SHUTDOWN_TIMEOUT_SECONDS = 25


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(entry).decode()


def configure_logs() -> None:
    """Log to stderr as JSON lines, or as plain text if it is a terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("%(levelname)s %(message)s") if sys.stderr.isatty() else JsonFormatter()
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("nextclick").setLevel(logging.INFO)


def tune_interpreter(switch_interval_seconds: float = 0.0005) -> None:
    """Tune garbage collection and the GIL for a worker. Call after importing its libraries."""
    # Exclude library objects from garbage collection, and reduce the collections per batch.
    gc.freeze()
    gc.set_threshold(50_000)
    # Every I/O or kernel call releases the GIL. While another thread computes, reacquiring it takes one interval.
    sys.setswitchinterval(switch_interval_seconds)


def lower_thread_priority() -> None:
    """Set this thread and its future children to `LEARNER_NICENESS`.

    Call only after the learner's startup, since a worker may be waiting for the first version.
    """
    if sys.platform != "win32":
        os.nice(max(LEARNER_NICENESS - os.nice(0), 0))


def install_signal_handlers() -> Event:
    """Return an event that SIGINT and SIGTERM set, and that starts the shutdown timer."""
    stop = Event()
    start_shutdown_timer(stop)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def start_shutdown_timer(stop: Event) -> None:
    """Exit forcibly `SHUTDOWN_TIMEOUT_SECONDS` after `stop` is set. All stored state is crash-consistent."""

    def enforce_shutdown_timeout() -> None:
        stop.wait()
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        logging.getLogger("nextclick.run").error(
            "Still busy after %d s; exiting anyway", SHUTDOWN_TIMEOUT_SECONDS
        )
        faulthandler.dump_traceback()
        os._exit(1)

    Thread(target=enforce_shutdown_timeout, daemon=True).start()
