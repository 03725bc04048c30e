"""Measures time per click and memory as the stream and the catalogue grow, and the start of a new process."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import describe_machine, format_number, print_table
from nextclick.state.directory import StateDirectory, open_runtime
from nextclick_online_model.data.sessions import Queries, Sessions
from nextclick_online_model.neural.inference.exact_search import search_exact
from nextclick_simulator.synthetic import Shop

SMALL_ITEMS, SMALL_CLICKS = 43_000, 300_000
SAMPLE_COUNT = 10
STARTUP_CLICKS = 50_000
RESTART_SCRIPT = """
import sys, time, nextclick
assert nextclick.Recommender.load(sys.argv[1]).recommend(["tents-1"], 20)
print(time.process_time(), flush=True)
"""
# Starts as a `serve` worker does. It reports its first answer, then answers more and waits to be measured.
WORKER_SCRIPT = """
import sys, time
from nextclick.serving.request import RecommendationRequest
from nextclick.state.directory import StateDirectory
from nextclick_streams.events import Context

with StateDirectory(sys.argv[1]) as directory:
    worker = directory.load_worker(directory.resolve_settings())
item_ids = worker.version.item_ids
for index in range(1000):
    request = RecommendationRequest(items=[item_ids[index * 7919 % len(item_ids)]], k=20)
    assert worker.recommend_batch([(request, Context())])[0].items
    if index == 0:
        print(time.process_time(), flush=True)
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""


def measure_stream(items: int, clicks: int, sample_count: int, state: Path | None) -> Iterator[list[str]]:
    shop = Shop(items, sessions_per_day=20_000)
    with open_runtime(state, device="cpu") as runtime:
        runtime.worker.catalog.upsert_entries(shop.entries())
        processed_count, last_sampled_count, started = 0, 0, time.perf_counter()
        for responses in runtime.process_stream(shop.clicks(clicks)):
            processed_count += len(responses)
            if processed_count - last_sampled_count >= clicks / sample_count or processed_count >= clicks:
                microseconds_per_click = (
                    (time.perf_counter() - started) / (processed_count - last_sampled_count) * 1e6
                )
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
                learned = int(runtime.learner.version.vocabulary.clicked.sum())
                yield [
                    f"{items:,}",
                    f"{processed_count:,}",
                    f"{learned:,}",
                    format_number(microseconds_per_click),
                    f"{peak:.1f}",
                ]
                last_sampled_count, started = processed_count, time.perf_counter()
            if processed_count >= clicks:
                break
        runtime.learner.version.flush_updates()


def measure_index_recall(state: Path, items: int) -> str:
    """Measure the approximate index that `fapat` and `cspm` use, on the item vectors of the hybrid's network."""
    from nextclick_online_model.neural.inference.approximate_search import ApproximateIndex

    with StateDirectory(state) as directory:
        version = directory.load_runtime(directory.resolve_settings()).learner.version
    sessions = [
        version.vocabulary.items.find_indices(session.items)
        for session in next(Shop(items).generate_sessions(500))
    ]
    windows = Sessions.from_lists([indices for indices in sessions if indices.min() >= 0]).split_windows()
    queries, _ = Queries.from_windows(windows, version.item_metadata.item_values)
    source, allowed = version.model.network, version.vocabulary.live
    query_vectors, vectors = source.encode_queries(queries, version.item_metadata)[0], source.scorer.vectors
    found, times = [], []
    for search in (search_exact, ApproximateIndex(vectors).search_items):
        started = time.perf_counter()
        found.append(search(query_vectors, vectors, allowed, 20)[0])
        times.append(1e6 * (time.perf_counter() - started) / len(query_vectors))
    recall = (found[0][:, :, None] == found[1][:, None, :]).any(2).mean()
    return (
        f"Of {len(vectors):,} vectors: recall@20 {recall:.3f} in {times[1]:.0f} µs; exact, {times[0]:.0f} µs"
    )


def measure_startup(state: Path) -> Iterator[list[str]]:
    """Yield the time to the first answer and the memory of two concurrent workers, then of `Recommender.load`."""
    # Fills the kernel cache and the page cache.
    subprocess.run(
        [sys.executable, "-c", WORKER_SCRIPT, state], input=b"", stdout=subprocess.DEVNULL, check=True
    )
    with ExitStack() as stack:
        for name, script in (
            ("First worker", WORKER_SCRIPT),
            ("Second worker", WORKER_SCRIPT),
            ("`Recommender.load`", RESTART_SCRIPT),
        ):
            started, command = time.perf_counter(), [sys.executable, "-c", script, str(state)]
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            assert process.stdout
            cpu_seconds = float(process.stdout.readline())
            row = [name, f"{time.perf_counter() - started:.1f}", f"{cpu_seconds:.1f}"]
            if script == WORKER_SCRIPT:
                assert process.stdout.readline() == "False\n", "the worker imported torch"
                memory = read_memory_megabytes(process.pid)
                private = memory["Private_Clean"] + memory["Private_Dirty"]
                yield [*row, f"{memory['Rss']:.0f}", f"{private:.0f}" if name == "Second worker" else ""]
            else:
                yield [*row, "", ""]


def read_memory_megabytes(pid: int) -> dict[str, float]:
    lines = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return {name.removesuffix(":"): int(kilobytes) / 1024 for name, kilobytes, _ in lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--clicks", type=int, default=10_000_000)
    parser.add_argument(
        "--startup",
        action="store_true",
        help=f"Learn only {STARTUP_CLICKS:,} clicks, and measure only the start.",
    )
    parser.add_argument(
        "--state", type=Path, help="Keep the state here. If it exists, measure only its start."
    )
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        state = options.state or Path(directory) / "state"
        if is_new := not state.exists():
            runs = (
                [measure_stream(options.items, STARTUP_CLICKS, 1, state)]
                if options.startup
                else [
                    measure_stream(SMALL_ITEMS, SMALL_CLICKS, 2, None),
                    measure_stream(options.items, options.clicks, SAMPLE_COUNT, state),
                ]
            )
            header = [
                "Catalogue",
                "Clicks so far",
                "Items clicked",
                "µs per click since the last row",
                "Peak GB",
            ]
            print_table(header, (row for run in runs for row in run))
            print()
        header = [
            "New process",
            "Seconds to its first answer",
            "CPU seconds",
            "Resident MB",
            "MB that it adds",
        ]
        print_table(header, measure_startup(state))
        if is_new and not options.startup:
            print(measure_index_recall(state, options.items))


if __name__ == "__main__":
    main()
