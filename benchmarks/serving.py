"""`nextclick serve` under wrk, beside uvicorn sending a fixed reply, on Diginetica's test prefixes.

    python -m benchmarks.serving [--state DIR] [--neighbours-state DIR] [--seconds N]

Diginetica is first replayed for each model without a state. A directory that is given is copied, and stays as it is.
"""

import argparse
import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import polars as pl

from benchmarks.common import DATA, ROOT, describe_machine, format_median_range, format_ratio, print_table

NEXTCLICK = [sys.executable, "-m", "nextclick"]
ROUNDS, CONNECTIONS = 3, 32
LEARNED_PER_SECOND, POSTS_PER_SECOND = 500, 10
DELETED_VISITOR_COUNT, FEED_ENTRY_COUNT = 1000, 100_000

Measurements = dict[str, list[float]]


@contextmanager
def start_server(*command: object) -> Iterator[str]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def run_wrk(
    url: str,
    requests: Path,
    seconds: int,
    connections: int = CONNECTIONS,
    work: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Send `requests` for `seconds`, or only while `work` runs if it is given."""
    script = ROOT / "benchmarks" / "requests.lua"
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script, url, "--", requests]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if work:
            try:
                work()
            finally:
                process.send_signal(signal.SIGINT)
        measurements = json.loads(process.stdout.readlines()[-1])
    if measurements["errors"]:
        raise SystemExit(f"{measurements['errors']} requests to {url} failed")
    return measurements


def wait_for_idle_learner(url: str) -> None:
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
        while not (
            client.get("/dashboard/overview").is_success
            and 'nextclick_lag_messages{role="learner"} 0.0' in client.get("/metrics").text
        ):
            time.sleep(0.5)


def iter_shifted_clicks(clicks: pl.DataFrame) -> Iterator[dict[str, object]]:
    """Yield `clicks` as new visitors after the log's end, so that sessions continue to close and be learned."""
    times = pl.col("timestamp").dt.epoch("ms")
    shifted = clicks.select(
        visitor_id=pl.format("again-{}", "session_id"),
        item_id="item_id",
        timestamp=times + times.max() - times.min(),
    )
    return shifted.iter_rows(named=True)


@contextmanager
def post_clicks_in_background(client: httpx.Client, clicks: Iterator[dict[str, object]]) -> Iterator[None]:
    stop = threading.Event()

    def post_clicks() -> None:
        for due in itertools.count(time.monotonic(), 1 / POSTS_PER_SECOND):
            if stop.wait(max(due - time.monotonic(), 0)):
                return
            batch = list(itertools.islice(clicks, LEARNED_PER_SECOND // POSTS_PER_SECOND))
            client.post("/clicks", json=batch).raise_for_status()

    with ThreadPoolExecutor(1) as pool:
        posting = pool.submit(post_clicks)
        try:
            yield
        finally:
            stop.set()
        posting.result()


def measure_feed(client: httpx.Client, requests: Path) -> list[str]:
    """Measure requests while `PUT /catalog` changes every price. It replaces the catalogue, so it runs last."""
    latencies, durations = [], []
    for price in range(ROUNDS):
        entries = [
            {
                "item_id": str(n),
                "attributes": {"title": f"Item {n}", "category": str(n % 500), "price": price + n % 90},
            }
            for n in range(FEED_ENTRY_COUNT)
        ]
        put_feed = partial(client.put, "/catalog?force=true", content=json.dumps(entries))
        started = time.perf_counter()
        results = run_wrk(
            str(client.base_url), requests, 600, work=lambda put=put_feed: put().raise_for_status()
        )
        durations.append(time.perf_counter() - started)
        latencies.append(results["p99"])
    label = f"A feed of {FEED_ENTRY_COUNT:,} changes beside `GET /recommendations`, seconds"
    return [label, format_median_range(durations), "", "", format_median_range(latencies)]


def measure_serving(states: dict[str, Path], temporary_directory: Path, seconds: int) -> Iterator[list[str]]:
    log = pl.read_parquet(DATA / "diginetica" / "clicks.parquet")
    request_file, posts, clicks = (
        temporary_directory / "questions",
        temporary_directory / "posts",
        iter_shifted_clicks(log),
    )
    sessions = (
        log.filter(split="test").group_by("session_id", maintain_order=True).agg(pl.col("item_id").cast(str))
    )
    prefixes = [items[:end] for items in sessions["item_id"].to_list() for end in range(1, len(items))]
    paths = pl.Series([f"/recommendations?item_id={'&item_id='.join(items)}" for items in prefixes])
    # Shuffle, because consecutive requests would otherwise share a session, unlike live traffic.
    request_file.write_text("\n".join(paths.shuffle(0)))

    serve = [*NEXTCLICK, "serve", "--port", 0, "--exclude", "current", "--state"]
    with (
        start_server(*serve, states["hybrid"]) as url,
        start_server(*serve, states["neighbours"]) as neighbours_url,
        start_server(sys.executable, "-m", "benchmarks.stand_in") as baseline_url,
        httpx.Client(base_url=url, trust_env=False, timeout=600) as client,
    ):

        def run_rounds(url: str, requests: Path, connections: int = CONNECTIONS) -> Measurements:
            results = [run_wrk(url, requests, seconds, connections) for _ in range(ROUNDS)]
            return {name: [result[name] for result in results] for name in results[0]}

        def build_row(label: str, ours: Measurements) -> list[str]:
            rates = ours["rate"], peer["rate"]
            return [
                f"{label}, requests/s",
                *map(format_median_range, rates),
                format_ratio(*rates),
                format_median_range(ours["p99"]),
            ]

        for address in (url, neighbours_url):
            wait_for_idle_learner(address)
            run_wrk(address, request_file, 1)
        peer = run_rounds(baseline_url, request_file)
        yield build_row("`GET /recommendations`", run_rounds(url, request_file))
        yield build_row("The same with `neighbours`", run_rounds(neighbours_url, request_file))
        alone = (run_rounds(address, request_file, 1)["p90"] for address in (url, baseline_url))
        yield ["The default model on one connection, p90 in ms", *map(format_median_range, alone), "", ""]
        visitors = [f"/visitors/{name}" for name in sessions["session_id"][:DELETED_VISITOR_COUNT]]
        started = time.perf_counter()
        deleted_count = sum(client.delete(path).raise_for_status().json()["sessions"] for path in visitors)
        label = (
            f"`DELETE /visitors`, {DELETED_VISITOR_COUNT:,} in a row ({deleted_count:,} sessions), seconds"
        )
        yield [label, format_median_range([time.perf_counter() - started]), "", "", ""]

        with post_clicks_in_background(client, clicks):
            time.sleep(3)
            measurements = run_rounds(url, request_file)
        yield build_row(f"`GET /recommendations` while learning {LEARNED_PER_SECOND} clicks/s", measurements)

        measurements = {"rate": [], "p99": []}
        for _ in range(ROUNDS):
            posts.write_text("\n".join(map(json.dumps, itertools.islice(clicks, 8000 * seconds))))
            for name, value in run_wrk(url, posts, seconds).items():
                measurements.get(name, []).append(value)
        yield build_row("`POST /clicks`, one click each, synced", measurements)
        wait_for_idle_learner(url)
        yield measure_feed(client, request_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--state", type=Path, help="a state directory that Diginetica was replayed into")
    parser.add_argument("--neighbours-state", type=Path, help="the same, with --model neighbours")
    parser.add_argument("--seconds", type=int, default=5, help="of each round")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk is not on PATH")
    print(f"{describe_machine()}. Medians of {ROUNDS} rounds, with the range.\n")
    with tempfile.TemporaryDirectory() as directory:
        states, data = (
            {model: Path(directory, model) for model in ("hybrid", "neighbours")},
            DATA / "diginetica",
        )
        for model, source in zip(states, (arguments.state, arguments.neighbours_state), strict=True):
            if source:
                shutil.copytree(source, states[model])
            else:
                replay = [
                    "replay",
                    data / "clicks.parquet",
                    "--items",
                    data / "items.parquet",
                    "--model",
                    model,
                ]
                subprocess.run(
                    [*NEXTCLICK, *replay, "--state", states[model]], check=True, stdout=subprocess.DEVNULL
                )
        rows = measure_serving(states, Path(directory), arguments.seconds)
        print_table(["Work", "nextclick", "Stand-in", "Ratio", "Our p99 in ms"], rows)


if __name__ == "__main__":
    main()
