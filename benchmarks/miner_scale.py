"""The miner alone on a large window: memory, time per click, exactness, and the time to open its store.

Clicks are synthetic, with three attributes whose sessions hold about as many graphlets as Tmall's. The
window is filled and then slides, and the time per click is taken while it slides. Times are CPU time,
RocksDB's own threads included. The process is then killed, so the first opening is a recovery.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import describe_machine, format_number, print_table
from nextclick_miner.graphlets.shapes import Edges
from nextclick_miner.miner import Miner
from nextclick_miner.storage.store import PatternStore

VALUES = {"category": 1_000, "brand": 5_000, "seller": 5_000}
LABELS = np.array([f"value {number}" for number in range(max(VALUES.values()))], object)
BATCH_SESSIONS, MEAN_LENGTH = 2_048, 6.7
# About one minute at a billion clicks per day, which is the learner's save interval.
BATCHES_PER_COMMIT = 50
SAMPLE_SIZE = 100


class SyntheticBatch(NamedTuple):
    offsets: np.ndarray
    codes: dict[str, np.ndarray]

    def add_to_miner(self, miner: Miner, end: int) -> float:
        """Add the batch to `miner`, and return the CPU seconds spent building the arguments."""
        started = time.thread_time()
        values = {name: LABELS[codes].tolist() for name, codes in self.codes.items()}
        setup_seconds = time.thread_time() - started
        miner.add_sessions([end] * BATCH_SESSIONS, self.offsets, values)
        return setup_seconds


def generate_batch(seed: int) -> SyntheticBatch:
    """Generate sessions in which each click repeats a value, moves to a neighbour, or jumps to a Zipf-sampled
    value.
    """
    random = np.random.default_rng(seed)
    offsets = np.append(0, (1 + random.geometric(1 / (MEAN_LENGTH - 1), BATCH_SESSIONS)).cumsum())
    clicks, codes = np.arange(offsets[-1]), {}
    for name, values in VALUES.items():
        move, rank = random.random((2, len(clicks)))
        move[offsets[:-1]] = 0
        jumped = np.maximum.accumulate(clicks * (move < 0.22))
        moved = np.maximum.accumulate(clicks * (move < 0.5))
        home = (5 * (values / 5) ** rank).astype(np.int64)[jumped]
        codes[name] = (home + np.where(moved > jumped, 7 * (30**rank).astype(np.int64)[moved], 0)) % values
    return SyntheticBatch(offsets, codes)


class ReferenceCounter:
    """Counts the support of sampled frequent and rare patterns directly from the clicks."""

    def __init__(self, attribute: str) -> None:
        early = Miner(None, min_support=1)
        generate_batch(0).add_to_miner(early, 0)
        table = early.get_frequent_patterns(attribute)
        rare = np.random.default_rng(0).integers(len(table.masks), size=SAMPLE_SIZE)
        self.attribute = attribute
        self.patterns: list[Edges] = [table.get_edges(row) for row in {*range(SAMPLE_SIZE), *rare.tolist()}]
        self.supports = np.zeros(len(self.patterns), np.int64)
        code_by_label = {label: code for code, label in enumerate(LABELS)}
        steps = [
            [self._encode_edge(code_by_label[a], code_by_label[b]) for a, b in edges]
            for edges in self.patterns
        ]
        self._steps = np.unique(np.concatenate(steps))
        self._needed = np.searchsorted(self._steps, [np.resize(each, 6) for each in steps])

    def add_batch(self, sessions: SyntheticBatch) -> None:
        codes = sessions.codes[self.attribute]
        session_indices = np.repeat(np.arange(BATCH_SESSIONS), np.diff(sessions.offsets))
        steps = self._encode_edge(codes[1:], codes[:-1])
        indices = np.searchsorted(self._steps, steps) % len(self._steps)
        is_tracked = (self._steps[indices] == steps) & (session_indices[1:] == session_indices[:-1])
        occurrences = np.zeros((len(self._steps), BATCH_SESSIONS), bool)
        occurrences[indices[is_tracked], session_indices[1:][is_tracked]] = True
        self.supports += np.bitwise_count(
            np.bitwise_and.reduce(np.packbits(occurrences, 1)[self._needed], 1)
        ).sum(axis=1, dtype=np.int64)

    def verify_supports(self, miner: Miner) -> Iterator[bool]:
        """Yield whether each sampled pattern is frequent. Exit if `miner` has a wrong support or lacks a pattern."""
        found = {tuple(each.edges): each.support for each in miner.iter_patterns(self.attribute, False)}
        for edges, support in zip(self.patterns, self.supports.tolist(), strict=True):
            frequent = support >= miner.get_effective_support(self.attribute)
            if found.get(tuple(edges)) != (support if frequent else None):
                raise SystemExit(
                    f"{edges} has support {support}, and the miner says {found.get(tuple(edges))}"
                )
            yield frequent

    @staticmethod
    def _encode_edge(first: np.ndarray | int, second: np.ndarray | int) -> np.ndarray:
        return np.minimum(first, second) * len(LABELS) + np.maximum(first, second)


def measure_sliding_window(
    directory: str, window: int, sliding: int, results: multiprocessing.SimpleQueue[dict[str, str]]
) -> None:
    counters = [ReferenceCounter(name) for name in VALUES]
    miner = Miner(window, store=PatternStore(directory))
    clicks, seconds, longest = 0, 0.0, 0.0
    for batch_index in range(window + sliding):
        sessions = generate_batch(batch_index)
        for counter in counters if batch_index >= sliding else ():
            counter.add_batch(sessions)
        started = time.process_time()
        setup_seconds = sessions.add_to_miner(miner, batch_index)
        if (window + sliding - 1 - batch_index) % BATCHES_PER_COMMIT == 0:
            miner.commit()
        if batch_index >= window:
            elapsed = time.process_time() - started - setup_seconds
            clicks, seconds, longest = clicks + sessions.offsets[-1], seconds + elapsed, max(longest, elapsed)
    frequent = [each for counter in counters for each in counter.verify_supports(miner)]
    sizes = miner.get_sizes()
    results.put(
        {
            "Time per click while sliding": f"{format_number(seconds / clicks * 1e6)} µs",
            "Slowest batch": f"{format_number(longest)} s",
            "Peak memory": f"{format_number(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)} GB",
            "Counts in memory; in pages": f"{sizes['graphlets']:,}; {sizes['paged_graphlets']:,}",
            "Frequent patterns; highest support needed": (
                f"{sizes['frequent_patterns']:,}; {sizes['pattern_support']}"
            ),
            "Sampled patterns that equal a recount": f"all {len(frequent)} ({sum(frequent)} frequent)",
        }
    )
    os._exit(0)


def measure_open_time(directory: str, window: int) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    store = PatternStore(directory)
    Miner(window, store=store).get_compact_patterns("category")
    elapsed = (
        f"{format_number(time.perf_counter() - wall)} s ({format_number(time.process_time() - cpu)} s of CPU)"
    )
    store.close()
    return elapsed


def measure_window_size(clicks: int, sliding_clicks: int) -> dict[str, str]:
    window, sliding = (round(count / MEAN_LENGTH / BATCH_SESSIONS) for count in (clicks, sliding_clicks))
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        results = context.SimpleQueue()
        process = context.Process(target=measure_sliding_window, args=(directory, window, sliding, results))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit("The miner failed.")
        return results.get() | {
            "On disk": f"{format_number(sum(file.stat().st_size for file in Path(directory).iterdir()) / 2**30)} GB",
            "Opening after a kill": measure_open_time(directory, window),
            "Opening again": measure_open_time(directory, window),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 100], help="of clicks in the window")
    sizes = parser.parse_args().millions
    print(describe_machine(), "\n")
    runs = [measure_window_size(millions * 10**6, max(millions // 4, 4) * 10**6) for millions in sizes]
    header = ["Window", *(f"{millions} million clicks" for millions in sizes)]
    print_table(header, ([name, *(run[name] for run in runs)] for name in runs[0]))


if __name__ == "__main__":
    main()
