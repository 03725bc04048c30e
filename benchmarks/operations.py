"""Measures a large feed and an erasure on a running `nextclick serve`: python -m benchmarks.operations"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from nextclick.state.directory import open_runtime
from nextclick_streams.events import Click

START = 1_700_000_000_000
ERASURE_COUNT = 10


def write_state(path: Path, visitor_count: int) -> None:
    with open_runtime(path, model="popular", k=1, variants={"b": {"share": 0.5}}) as runtime:
        clicks = [Click(f"i{n % 1000}", START + 1000 * n, f"v{n}") for n in range(visitor_count)]
        for _ in runtime.process_stream([clicks]):
            pass


@contextmanager
def start_server(path: Path) -> Iterator[tuple[httpx.Client, list[int]]]:
    """Yield a client and the ids of both processes, once the learner runs."""
    command = [sys.executable, "-m", "nextclick", "serve", "--state", str(path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            (url,) = re.findall(r"at (http://\S+)", server.stdout.readline())
            with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
                while client.get("/dashboard/overview").status_code != 200 and server.poll() is None:
                    time.sleep(0.5)
                children = Path(f"/proc/{server.pid}/task").glob("*/children")
                yield (
                    client,
                    [server.pid, *(int(pid) for each in children for pid in each.read_text().split())],
                )
        finally:
            started = time.perf_counter()
            server.terminate()
            print(f"  stop: exit code {server.wait()} after {time.perf_counter() - started:.1f} s")


def read_usage(process_ids: list[int]) -> np.ndarray:
    """Return the total CPU seconds and the total bytes written of `process_ids`."""
    ticks = sum(sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) for pid in process_ids)
    written = sum(int(Path(f"/proc/{pid}/io").read_text().split()[3]) for pid in process_ids)
    return np.array([ticks / 100, written])


def measure_erasures(client: httpx.Client, process_ids: list[int]) -> None:
    before, started = read_usage(process_ids), time.perf_counter()
    for n in range(ERASURE_COUNT):
        assert client.delete(f"/visitors/v{n}").json() == {"sessions": 1}
    seconds = (time.perf_counter() - started) / ERASURE_COUNT
    cpu_seconds, written = (read_usage(process_ids) - before) / ERASURE_COUNT
    print(
        f"  one erasure: {1000 * seconds:.0f} ms, {1000 * cpu_seconds:.0f} ms of CPU, {written / 1000:.0f} kB written"
    )


def measure_feed(client: httpx.Client, change_count: int, now: int) -> None:
    feed = json.dumps(
        [{"item_id": f"i{n}", "category": f"c{n % 50}", "price": n} for n in range(change_count)]
    )
    latencies: dict[str, list[float]] = {"clicks": [], "requests": []}
    with ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        upload = pool.submit(
            client.put, "/catalog", content=feed, headers={"content-type": "application/json"}
        )
        while not upload.done():
            for name, values in latencies.items():
                sent, click = (
                    time.perf_counter(),
                    {"visitor_id": f"w{len(values)}", "item_id": "i1", "timestamp": now},
                )
                response = (
                    client.post("/clicks", json=click) if name == "clicks" else client.get("/recommendations")
                )
                response.raise_for_status()
                values.append(1000 * (time.perf_counter() - sent))
            time.sleep(0.005)
        upload.result().raise_for_status()
    print(f"  feed of {change_count:,} changes: {time.perf_counter() - started:.1f} s")
    for name, values in latencies.items():
        median, p99, maximum = np.quantile(values, [0.5, 0.99, 1])
        print(
            f"    {len(values)} {name} meanwhile: p50 {median:.1f} ms, p99 {p99:.1f} ms, max {maximum:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visitors", type=int, nargs="+", default=[2_000, 200_000])
    parser.add_argument("--changes", type=int, default=100_000)
    options = parser.parse_args()
    for visitor_count in options.visitors:
        print(f"{visitor_count:,} visitors, with a variant")
        with tempfile.TemporaryDirectory() as directory:
            write_state(Path(directory), visitor_count)
            with start_server(Path(directory)) as (client, process_ids):
                measure_erasures(client, process_ids)
                if options.changes and visitor_count == options.visitors[-1]:
                    measure_feed(client, options.changes, START + 1000 * visitor_count)


if __name__ == "__main__":
    main()
