"""nextclick beside RecBole's SR-GNN on Diginetica: replay, training, and one recommend call.

    python -m benchmarks.speed [replay] [fapat] [cspm] [recommend] [--rounds N] [--busy]

SR-GNN would need twenty minutes for the whole replay, so its rates come from runs of consecutive clicks
in the middle of the training split, with all 43,097 items in its output layer. Our replay is the whole
file, as a command: start-up, reading, writing every answer and saving the state all count.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import DATA, ROOT, describe_machine, format_median_range, format_ratio, print_table
from benchmarks.peers import ensure_peer_python

ROWS = ("replay", "fapat", "cspm", "recommend")
PEER_ROUNDS = 3
PEER_CLICKS = 5_120
CALLS = 1_000


class SpeedComparison:
    def __init__(self, dataset_directory: Path, temporary_directory: Path, replay_rounds: int) -> None:
        self.dataset_directory, self.temporary_directory, self.replay_rounds = (
            dataset_directory,
            temporary_directory,
            replay_rounds,
        )
        self.clicks = pl.read_parquet(dataset_directory / "clicks.parquet").with_columns(
            pl.col("item_id").cast(str)
        )
        self.index_by_item_id = {item: n for n, item in enumerate(self.clicks["item_id"].unique().sort(), 1)}
        self.get_peer_results = cache(self._run_peer)

    def measure_replay(self) -> list[str]:
        rates, hit_rate = self.replay_results
        peer = self.get_peer_results("replay")
        label = f"Replay, clicks/s (our HR@20 on the test sessions: {100 * hit_rate:.2f})"
        return [
            label,
            format_median_range(rates),
            format_median_range(peer),
            format_ratio(rates, peer),
            "13x",
        ]

    def measure_fapat(self) -> list[str]:
        return self._measure_training("fapat", "10x")

    def measure_cspm(self) -> list[str]:
        return self._measure_training("cspm", "15x")

    def measure_recommend(self) -> list[str]:
        from nextclick import Recommender

        _ = self.replay_results  # Creates the trained state directory.
        recommender = Recommender.load(self.temporary_directory / "state-0", exclude="current", device="cpu")
        recommender.recommend(self.request_rounds[0][0])
        p90s = []
        for requests in self.request_rounds:
            seconds = []
            for items in requests:
                started = time.perf_counter()
                recommender.recommend(items, 20)
                seconds.append(time.perf_counter() - started)
            p90s.append(1000 * float(np.quantile(seconds, 0.9)))
        peer = self.get_peer_results("recommend")
        return [
            "One recommend call, p90 in ms",
            format_median_range(p90s),
            format_median_range(peer),
            format_ratio(peer, p90s),
            "2x",
        ]

    def _measure_training(self, model: str, target: str) -> list[str]:
        from benchmarks.training import measure_targets_per_second

        rates, peer = measure_targets_per_second(model), self.get_peer_results("train")
        label = f"{model.upper()} training on one core, targets/s"
        return [
            label,
            format_median_range(rates),
            format_median_range(peer),
            format_ratio(rates, peer),
            target,
        ]

    @cached_property
    def replay_results(self) -> tuple[list[float], float]:
        # The first run after an install compiles the kernels, so run a small warm-up first.
        self.clicks.head(20_000).write_parquet(self.temporary_directory / "head.parquet")
        self._run_replay(self.temporary_directory / "head.parquet", "warm-up")
        clicks_path = self.dataset_directory / "clicks.parquet"
        rates = [
            len(self.clicks) / self._run_replay(clicks_path, f"state-{n}") for n in range(self.replay_rounds)
        ]
        return rates, json.loads((self.temporary_directory / "report.json").read_text())["test"]["metrics"][
            "hr@20"
        ]

    def _run_replay(self, clicks: Path, state: str) -> float:
        command = [
            sys.executable,
            "-m",
            "nextclick",
            "replay",
            clicks,
            "--exclude",
            "none",
            "--device",
            "cpu",
        ]
        command += [
            "--items",
            self.dataset_directory / "items.parquet",
            "--state",
            self.temporary_directory / state,
        ]
        command += [
            "--out",
            self.temporary_directory / "out.jsonl",
            "--report",
            self.temporary_directory / "report.json",
        ]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    def _build_prefixes(self, split: str) -> list[list[str]]:
        """Return the session prefix that ends at each click of `split`, in file order."""
        sessions: dict[str, list[str]] = {}
        prefixes = []
        for session, item in self.clicks.filter(split=split).select("session_id", "item_id").iter_rows():
            sessions[session] = [*sessions.get(session, ()), item]
            prefixes.append(sessions[session])
        return prefixes

    @cached_property
    def request_rounds(self) -> list[list[list[str]]]:
        prefixes, pick = self._build_prefixes("test"), random.Random(0)
        return [pick.choices(prefixes, k=CALLS) for _ in range(PEER_ROUNDS)]

    @cached_property
    def training_rounds(self) -> list[list[list[str]]]:
        prefixes = self._build_prefixes("train")
        starts = (len(prefixes) // 2 + n * PEER_CLICKS for n in range(PEER_ROUNDS))
        return [prefixes[start : start + PEER_CLICKS] for start in starts]

    def _run_peer(self, task: str) -> list[float]:
        torch = version("torch").partition("+")[0]
        # RecBole needs a release of Ray that has no build for a later Python.
        python = ensure_peer_python(
            "recbole", ["recbole==1.2.1", "numpy<2", "setuptools", f"torch=={torch}"], "3.11"
        )
        rounds = self.request_rounds if task == "recommend" else self.training_rounds
        encoded_rounds = [
            [[self.index_by_item_id[item] for item in prefix] for prefix in prefixes] for prefixes in rounds
        ]
        sample = self.temporary_directory / "sample.json"
        sample.write_text(json.dumps({"items": len(self.index_by_item_id), "rounds": encoded_rounds}))
        # -P keeps this directory off sys.path, where its modules could shadow the peer's.
        command = [python, "-P", ROOT / "benchmarks" / "recbole_srgnn.py", task, sample]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure_rows(
    rows: list[str], dataset_directory: Path, replay_rounds: int, busy: bool
) -> Iterator[list[str]]:
    with ExitStack() as cleanup:
        temporary_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if busy:
            spinner = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            cleanup.callback(spinner.kill)
        comparison = SpeedComparison(dataset_directory, temporary_directory, replay_rounds)
        for row in rows:
            yield getattr(comparison, f"measure_{row}")()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--rounds", type=int, default=1, help="how often to run our whole replay")
    parser.add_argument("--busy", action="store_true", help="measure both beside one busy process")
    parser.add_argument("--data", type=Path, default=DATA / "diginetica", help="a folder like Diginetica's")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows).difference(ROWS):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    if not (arguments.data / "clicks.parquet").exists():
        parser.error(f"{arguments.data} has no clicks.parquet; set NEXTCLICK_DATA or --data")

    if hasattr(os, "sched_setaffinity"):
        # Pin both implementations and the busy process to the same two cores; child processes inherit the affinity.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(
        f"{describe_machine()}{', beside a busy process' if arguments.busy else ''}. Medians, with the range."
    )
    print(
        f"SR-GNN: 100 dimensions, batches of 256, sessions cut at 20, fused Adam; {PEER_ROUNDS} rounds of "
        f"{PEER_CLICKS:,} clicks or {CALLS:,} calls, scoring every item. Both sides get two cores.\n"
    )
    rows = measure_rows(arguments.rows or list(ROWS), arguments.data, arguments.rounds, arguments.busy)
    print_table(["Work", "nextclick", "RecBole 1.2.1 SR-GNN", "Times as fast", "Target"], rows)


if __name__ == "__main__":
    main()
