"""The miner on RocksDB, current after every 1,000 sessions, against single batch runs over all of them.

The data is the categories of Tmall's train split, at support 2 with no window. There are two peers:
- the same definition in plain Python, which finds exactly the same patterns;
- gBolt, the C++ gSpan in the fast-gspan package. It knows no self-loops, so it gets the graphs without
  them, and is checked on the patterns that have none.
Every side starts from sessions that are already read; gBolt starts from its own text file.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np

from benchmarks.common import describe_machine, format_median_range, format_ratio, print_table
from benchmarks.peers import ensure_peer_python
from benchmarks.sessions import Batch, iter_miner_batches, read_sessions
from nextclick_miner.graphlets.shapes import BIT, SUBPATTERN_OFFSETS, SUBPATTERNS, decode_edges
from nextclick_miner.miner import Miner
from nextclick_miner.storage.store import PatternStore

Supports = dict[frozenset[tuple[str, str]], int]


def mine_incrementally(parts: list[Batch], directory: Path, read_out: bool) -> Miner:
    store = PatternStore(tempfile.mkdtemp(dir=directory))
    miner = Miner(None, store=store)
    for part in parts:
        miner.add_sessions(*part)
        miner.commit()
        if read_out:
            miner.get_compact_patterns("category")
    store.close()
    return miner


def mine_in_python(sessions: list[list[str]]) -> Supports:
    """Count each connected value set by edge mask, then sum the masks that contain each pattern."""
    bits = BIT.tolist()
    within = cache(lambda mask: SUBPATTERNS[SUBPATTERN_OFFSETS[mask] : SUBPATTERN_OFFSETS[mask + 1]].tolist())
    masks_by_values: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for session in sessions:
        neighbours = defaultdict(set)
        for first, second in pairwise(session):
            neighbours[first].add(second)
            neighbours[second].add(first)
        sets = {frozenset([value]) for value in neighbours}
        for size in (2, 3, 4):
            sets = {
                value_set | {new}
                for value_set in sets
                for value in value_set
                for new in neighbours[value] - value_set
            }
            for values in map(sorted, sets):
                mask = sum(
                    bits[slot][slot] for slot in range(size) if values[slot] in neighbours[values[slot]]
                )
                mask += sum(
                    bits[a][b] for a, b in combinations(range(size), 2) if values[b] in neighbours[values[a]]
                )
                masks_by_values[tuple(values)].append(mask)
    supports = {}
    for values, masks in masks_by_values.items():
        if len(masks) > 1:
            counts = Counter(pattern for mask in masks for pattern in within(mask))
            supports |= {
                frozenset(decode_edges(values, range(4), mask)): n for mask, n in counts.items() if n > 1
            }
    return supports


class GBolt:
    """Runs the gBolt executable directly, because its Python wrapper raises the minimum support to 1% of the
    graphs.
    """

    def __init__(self, sessions: list[list[str]], directory: Path) -> None:
        environment = ensure_peer_python("fast-gspan", ["fast-gspan==0.1.3"]).parents[1]
        program = next(environment.glob("lib/*/site-packages/fast_gspan/vendor/gbolt/build/gbolt"))
        self.directory, self.labels = directory, sorted({value for session in sessions for value in session})
        label_indices = {value: index for index, value in enumerate(self.labels)}
        with open(directory / "graphs", "w") as file:
            for index, session in enumerate(sessions):
                node_indices = {value: node for node, value in enumerate(dict.fromkeys(session))}
                edges = {
                    tuple(sorted((node_indices[a], node_indices[b]))) for a, b in pairwise(session) if a != b
                }
                file.write(f"t # {index}\n")
                file.writelines(f"v {node} {label_indices[value]}\n" for value, node in node_indices.items())
                file.writelines(f"e {a} {b} 0\n" for a, b in sorted(edges))
        self.command = [program, "-i", directory / "graphs", "-s", f"{2.2 / len(sessions):.10f}", "-x", "4"]

    def run(self, *options: str | Path) -> None:
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([*self.command, *options], check=True, capture_output=True, env=one_core)

    def mine_cyclic_patterns(self) -> Supports:
        self.run("-d", "-o", self.directory / "patterns")
        supports = {}
        for block in (self.directory / "patterns.t0").read_text().strip().split("\n\n"):
            rows = [line.split() for line in block.splitlines()]
            labels = {row[1]: self.labels[int(row[2])] for row in rows if row[0] == "v"}
            pairs = [(labels[row[1]], labels[row[2]]) for row in rows if row[0] == "e"]
            if len(pairs) >= len(labels):
                supports[frozenset((min(pair), max(pair)) for pair in pairs)] = int(rows[0][-1])
        return supports


def measure_seconds(operation: Callable[[], object]) -> tuple[float, float]:
    """Return the wall and CPU seconds of `operation`. On a busy machine, synced commits wait for other writers."""
    wall, cpu = time.perf_counter(), time.process_time() + sum(os.times()[2:4])
    operation()
    return time.perf_counter() - wall, time.process_time() + sum(os.times()[2:4]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(describe_machine(), "\n")
    frame = read_sessions("tmall").filter(split="train").select("end", "category")
    parts, sessions = list(iter_miner_batches(frame, 1000)), frame["category"].to_list()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        gbolt = GBolt(sessions, directory)
        # These checks also warm up each implementation.
        patterns = mine_incrementally(parts, directory, True).iter_patterns("category", compact_only=False)
        ours = {frozenset(pattern.edges): pattern.support for pattern in patterns}
        loop_free = {edges: support for edges, support in ours.items() if all(a != b for a, b in edges)}
        if mine_in_python(sessions) != ours or gbolt.mine_cyclic_patterns() != loop_free:
            raise SystemExit("The peers and the miner disagree on the patterns.")
        operations: dict[str, Callable[[], object]] = {
            f"nextclick: {len(parts)} synced commits, each with a read-out": lambda: mine_incrementally(
                parts, directory, True
            ),
            "nextclick, without reading out the compact table": lambda: mine_incrementally(
                parts, directory, False
            ),
            f"plain Python, once, the same {len(ours):,} patterns": lambda: mine_in_python(sessions),
            f"gBolt, once, no self-loops ({len(loop_free):,} of them), no output": gbolt.run,
        }
        times = np.array([[measure_seconds(side) for side in operations.values()] for _ in range(rounds)])
    wall, cpu = times.T.tolist()
    rows = (
        [
            side,
            format_median_range(wall_seconds, " s"),
            format_ratio(wall_seconds, wall[0]),
            format_median_range(cpu_seconds, " s"),
            format_ratio(cpu_seconds, cpu[0]),
        ]
        for side, wall_seconds, cpu_seconds in zip(operations, wall, cpu, strict=True)
    )
    print_table(["Run", "Time", "Against the first row", "CPU time", "Against the first row"], rows)


if __name__ == "__main__":
    main()
