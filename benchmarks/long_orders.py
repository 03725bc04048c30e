"""Measures the time per event on online-retail's long orders, against Diginetica and through `observe`."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import polars as pl

from benchmarks.common import DATA, describe_machine, format_number, print_table

RETENTION = "400d"


def measure_replay(dataset_directory: Path) -> float:
    """Return the microseconds per event of the whole `nextclick replay` command."""
    command = [sys.executable, "-m", "nextclick", "replay", dataset_directory / "clicks.parquet"]
    command += ["--items", dataset_directory / "items.parquet", "--set", f"retention={RETENTION}"]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return 1e6 * (time.perf_counter() - started) / len(pl.read_parquet(dataset_directory / "clicks.parquet"))


def measure_observe(dataset_directory: Path) -> float:
    """Return the microseconds per event of `Recommender.observe` with one day per call, including imports."""
    started = time.perf_counter()
    from nextclick import Recommender

    recommender, clicks = (
        Recommender(retention=RETENTION),
        pl.read_parquet(dataset_directory / "clicks.parquet"),
    )
    recommender.replace_items(pl.read_parquet(dataset_directory / "items.parquet"))
    for _, day in clicks.group_by(pl.col("timestamp").dt.date(), maintain_order=True):
        recommender.observe(day)
    recommender.close_sessions()
    return 1e6 * (time.perf_counter() - started) / len(clicks)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine())
    short, long, observed = (
        measure_replay(DATA / "diginetica"),
        measure_replay(DATA / "online-retail"),
        measure_observe(DATA / "online-retail"),
    )
    rows = [
        ["Replay of Diginetica", format_number(short), ""],
        ["Replay of online-retail", format_number(long), f"{format_number(long / short)}x Diginetica's"],
        [
            "The same through `observe`, a day per call",
            format_number(observed),
            f"{format_number(observed / long)}x its replay's",
        ],
    ]
    print_table(["Work", "µs per event", "Ratio"], rows)


if __name__ == "__main__":
    main()
