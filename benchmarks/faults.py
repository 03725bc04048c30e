"""Kills workers, the learner and brokers under click and request load, and compares with a fault-free run."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import describe_machine, print_table
from nextclick_streams.kafka.local import FAST_START_JVM_OPTIONS, LocalKafka
from tests.live.deployment import Deployment
from tests.live.faults import BROKER_PROPERTIES, run_fault_injection

SETTINGS = {"kafka.checkpoint_seconds": 30, "kafka.client.session.timeout.ms": 3000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--brokers", type=int, default=3)
    parser.add_argument("--kills", type=int, default=50, help="at least two more than the brokers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="hybrid")
    parser.add_argument("--runner", choices=["confluent", "faust"], default="confluent")
    parser.add_argument("--folder", dest="output_directory", type=Path, help="keep the logs here")
    options = parser.parse_args()
    print(describe_machine())
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.output_directory or Path(temporary_directory)
        with (
            LocalKafka(
                output_directory / "kafka", None, BROKER_PROPERTIES, FAST_START_JVM_OPTIONS, options.brokers
            ) as kafka,
            Deployment(kafka.bootstrap, "faults", output_directory) as deployment,
        ):
            deployment.configure(SETTINGS | {"model.name": options.model})
            run = run_fault_injection(
                kafka,
                deployment,
                options.clicks,
                options.workers,
                options.kills,
                options.seed,
                options.runner,
            )
    counts = {
        "clicks": options.clicks,
        "kills": options.kills,
        **run.errors._asdict(),
        "patterns": run.patterns,
        "personalised responses over HTTP": run.requests["personal"],
        "fallbacks over HTTP": run.requests["fallback"],
        "slowest request, ms": round(run.max_latency * 1000),
        "tombstones that compaction left, of 3": run.tombstones_left,
        "seconds": round(time.monotonic() - started),
    }
    print_table(["", options.runner], [[name.replace("_", " "), f"{n:,}"] for name, n in counts.items()])
    sys.exit(any(run.errors))


if __name__ == "__main__":
    main()
