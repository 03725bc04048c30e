"""Measures `nextclick export` on a replayed dataset, whose visitors are copied under new ids up to `--visitors`."""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import msgspec

from benchmarks.common import DATA, describe_machine, format_number, print_table
from nextclick import Recommender

NEXTCLICK = [sys.executable, "-m", "nextclick"]
CASES = [("lists.parquet", 0), ("lists.csv", 0), ("lists.jsonl", 0), ("lists.parquet", 0.25)]


def copy_visitors(source: Path, target: Path, visitor_count: int) -> int:
    """Save `source` at `target` with at least `visitor_count` visitors, and return their number."""
    recommender = Recommender.load(source)
    sessionizer = recommender._runtime.worker.sessionizer
    records = sessionizer.export_visitors()
    originals = islice(cycle(records), max(visitor_count - len(records), 0))
    sessionizer.merge_visitors(
        msgspec.structs.replace(record, id=f"copy-{n}", visitor=copy.deepcopy(record.visitor))
        for n, record in enumerate(originals)
    )
    recommender.save(target)
    return len(sessionizer.export_visitors())


def measure_export(state: Path, out: Path, diversity: float, visitor_count: int) -> list[object]:
    command = [*NEXTCLICK, "export", "--state", state, "--out", out, "--set", f"rules.diversity={diversity}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    rates = (format_number(60 * visitor_count / each) for each in seconds)
    return [out.suffix, diversity, *rates, usage.ru_maxrss // 1024]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="merch-store")
    parser.add_argument("--state", type=Path, help="Use this state instead of replaying. It is not changed.")
    parser.add_argument("--visitors", type=int, default=100_000)
    parser.add_argument("--cases", type=int, default=len(CASES), help="Run only the first cases.")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        directory, dataset = Path(name), DATA / arguments.dataset
        if (source := arguments.state) is None:
            source = directory / "replayed"
            replay = [
                "replay",
                dataset / "clicks.parquet",
                "--items",
                dataset / "items.parquet",
                "--state",
                source,
            ]
            subprocess.run([*NEXTCLICK, *replay], check=True, capture_output=True)
        count = copy_visitors(source, directory / "state", arguments.visitors)
        print(f"{count:,} visitors, 20 items each; the whole command, with its start")
        print_table(
            ["Format", "`diversity`", "Visitors per minute", "Per minute of CPU", "Peak memory, MB"],
            (
                measure_export(directory / "state", directory / file_name, diversity, count)
                for file_name, diversity in CASES[: arguments.cases]
            ),
        )


if __name__ == "__main__":
    main()
