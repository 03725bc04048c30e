"""Times the commands, the Python API and the HTTP API on inputs of four shapes.

    python -m benchmarks.interfaces [tiny] [large] [long] [wide] [--clicks N] [--model NAME]

It looks for cliffs: work that is slow on a tiny input, or far slower on an odd one than on `large`.
`run` and `models` need a broker, so benchmarks.latency covers them; benchmarks.readers times the readers.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl

from benchmarks.common import describe_machine, format_median_range, format_ratio, print_table

START = 1_700_000_000_000
CALLS = 200
COMMAND = [sys.executable, "-m", "nextclick"]

# Pairs of an operation's label and its time in milliseconds for each round.
Timings = Iterator[tuple[str, list[float]]]


class InputShape(NamedTuple):
    clicks: int
    session_clicks: int
    items: int
    sellers: int


def build_input_shapes(clicks: int) -> dict[str, InputShape]:
    return {
        "tiny": InputShape(100, 5, 50, 5),
        "large": InputShape(clicks, 5, 20_000, 200),
        "long": InputShape(clicks, 190, 20_000, 200),  # 200 clicks or more would be classified as a bot.
        "wide": InputShape(clicks, 5, 200_000, 100_000),
    }


def measure_milliseconds(operation: Callable[[], object], rounds: int = 1) -> list[float]:
    milliseconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        operation()
        milliseconds.append(1000 * (time.perf_counter() - started))
    return milliseconds


def measure_p90_latencies(operation: Callable[[], object], calls: int = CALLS) -> list[float]:
    """Return the p90 latency of `operation` in milliseconds, for each of three rounds."""
    return [float(np.quantile(measure_milliseconds(operation, calls // 3), 0.9)) for _ in range(3)]


class InterfaceBenchmark:
    def __init__(self, shape: InputShape, directory: Path, model: str) -> None:
        self.directory, self.model, self.state = directory, model, directory / "state"
        random, rows = np.random.default_rng(0), np.arange(shape.clicks)
        # Each session samples items near its starting item, and the starting items have a skewed distribution.
        sessions = rows // shape.session_clicks
        starts = (shape.items * random.random(sessions[-1] + 1) ** 3).astype(int)
        item_range = max(10, shape.session_clicks // 10)
        self.items = ((starts[sessions] + random.integers(item_range, size=len(rows))) % shape.items).astype(
            str
        )
        times = START + 10_000 * rows
        self.now = itertools.count(int(times[-1]), 10_000)
        self.calls = itertools.count()
        split = np.where(sessions <= 0.9 * sessions[-1], "train", "test")
        clicks = {"visitor_id": sessions, "item_id": self.items, "timestamp": times, "split": split}
        pl.DataFrame(clicks).write_csv(directory / "clicks.csv")
        numbers = np.arange(shape.items)
        catalog = {"item_id": numbers, "category": numbers // 3 % 100, "seller": numbers % shape.sellers}
        pl.DataFrame(catalog | {"price": numbers % 500 + 0.99}).write_csv(directory / "items.csv")

    def get_next_session(self, length: int = 5) -> list[str]:
        return np.resize(self.items[5 * next(self.calls) % len(self.items) :][:length], length).tolist()

    def generate_clicks(self, count: int) -> list[dict[str, object]]:
        now = itertools.islice(self.now, count)
        return [
            {"visitor_id": f"new{time // 50_000}", "item_id": item, "timestamp": time}
            for item, time in zip(self.get_next_session(count), now, strict=True)
        ]

    def measure_commands(self) -> Timings:
        def time_command(*arguments: object, rounds: int = 1) -> list[float]:
            command = [*COMMAND, *map(str, arguments)]
            return measure_milliseconds(
                lambda: subprocess.run(command, check=True, capture_output=True), rounds
            )

        inputs, state = (
            [self.directory / "clicks.csv", "--items", self.directory / "items.csv"],
            ["--state", self.state],
        )
        yield "`--help`", time_command("--help", rounds=2)
        if len(self.items) <= 100:
            yield (
                "`demo --sessions 100`",
                time_command(
                    "demo", "--sessions", 100, "--model", self.model, "--html", self.directory / "demo.html"
                ),
            )
        yield "`validate`", time_command("validate", *inputs)
        yield (
            "`prepare`",
            time_command(
                "prepare", *inputs, "--out", self.directory / "p", "--period", "5m", "--min-item-clicks", 1
            ),
        )
        yield "`replay --state`", time_command("replay", *inputs, *state, "--model", self.model)
        yield (
            "`evaluate --model neighbours`",
            time_command("evaluate", *inputs, "--protocol", "split", "--model", "neighbours"),
        )
        yield "`patterns --all`", time_command("patterns", *state, "--attribute", "seller", "--all", "--json")
        yield "`drift`", time_command("drift", *state, "--json")
        yield "`forget`", time_command("forget", "1", *state)

    def measure_python_api(self) -> Timings:
        from nextclick import Recommender

        recommender = Recommender.load(self.state)
        recommend = recommender.recommend
        recommend(self.get_next_session())
        yield "Python: `load`, imports done", measure_milliseconds(lambda: Recommender.load(self.state))
        yield "Python: `recommend`, p90", measure_p90_latencies(lambda: recommend(self.get_next_session()))
        yield (
            "... of 10,000 clicks, seen excluded",
            measure_p90_latencies(
                lambda: recommend(self.get_next_session(10_000), rules={"exclude": "seen"}), 15
            ),
        )
        yield "... k = 1,000", measure_p90_latencies(lambda: recommend(self.get_next_session(), 1000), 30)

        def recommend_with_new_filter() -> None:
            recommend(
                self.get_next_session(),
                rules={"only": {"seller": next(self.calls)}, "at_most": {"price": 400}},
            )

        yield "... first filter on two attributes", measure_milliseconds(recommend_with_new_filter)
        yield "... a new filter each call", measure_p90_latencies(recommend_with_new_filter)
        yield (
            "... one item per category",
            measure_p90_latencies(
                lambda: recommend(self.get_next_session(), rules={"max_per": {"category": 1}}), 60
            ),
        )

        def recommend_after_stock_change() -> None:
            recommender.upsert_items(
                {"item_id": self.get_next_session()[0], "available": next(self.calls) % 3 > 0}
            )
            recommend(self.get_next_session())

        yield "... each after a change of stock", measure_p90_latencies(recommend_after_stock_change)
        yield (
            "Python: `observe` one click, p90",
            measure_p90_latencies(lambda: recommender.observe(self.generate_clicks(1))),
        )
        yield "Python: `patterns`", measure_milliseconds(lambda: recommender.patterns("seller"), 3)
        yield "Python: `save`", measure_milliseconds(lambda: recommender.save(self.directory / "saved"))

    def measure_http_api(self) -> Timings:
        started = time.perf_counter()
        command = [*COMMAND, "serve", "--state", self.state, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http://\S+", server.stdout.readline())[0]
                with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
                    client.get("/recommendations").raise_for_status()
                    yield "`serve`, to its first answer", [1000 * (time.perf_counter() - started)]
                    yield from self._measure_requests(client)
            finally:
                server.kill()

    def _measure_requests(self, client: httpx.Client) -> Timings:
        def get_recommendations() -> None:
            client.get("/recommendations", params={"item_id": self.get_next_session()}).raise_for_status()

        def post_clicks(count: int) -> None:
            client.post("/clicks", json=self.generate_clicks(count)).raise_for_status()

        yield "HTTP: GET recommendations, p90", measure_p90_latencies(get_recommendations)
        yield "HTTP: POST one click, p90", measure_p90_latencies(lambda: post_clicks(1))
        yield "HTTP: POST 1,000 clicks", measure_milliseconds(lambda: post_clicks(1000), 3)
        # The first deletion learns the clicks above, saves and compacts, so it covers every source of stalls.
        concurrent_latencies: list[float] = []
        with ThreadPoolExecutor(1) as pool:
            deletion = pool.submit(
                measure_milliseconds, lambda: client.delete("/visitors/2").raise_for_status()
            )
            while not (concurrent_latencies and deletion.done()):
                concurrent_latencies += measure_milliseconds(get_recommendations)
        yield "HTTP: DELETE a visitor", deletion.result()
        yield "HTTP: GET while learning and saving, median", [float(np.median(concurrent_latencies))]
        yield "HTTP: GET while learning and saving, slowest", [max(concurrent_latencies)]
        yield (
            "HTTP: dashboard data",
            measure_milliseconds(lambda: client.get("/dashboard/overview").raise_for_status(), 3),
        )


def measure_shape(shape: InputShape, model: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as directory:
        bench = InterfaceBenchmark(shape, Path(directory), model)
        return dict(
            itertools.chain(bench.measure_commands(), bench.measure_python_api(), bench.measure_http_api())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="tiny, large, long or wide; default: all")
    parser.add_argument("--clicks", type=int, default=20_000, help="in each input but the tiny one")
    parser.add_argument("--model", default="hybrid")
    arguments = parser.parse_args()
    known = build_input_shapes(arguments.clicks)
    if unknown := set(arguments.shapes).difference(known):
        parser.error(f"no shape {unknown.pop()!r}; choose from {', '.join(known)}")

    print(
        f"{describe_machine()}. Model {arguments.model}. Milliseconds: the median, with the range if repeated.\n"
    )
    results = {}
    for name in arguments.shapes or known:
        shape = known[name]
        print(
            f"- {name}: {shape.clicks:,} clicks in sessions of {shape.session_clicks:,}; "
            f"{shape.items:,} items from {shape.sellers:,} sellers",
            flush=True,
        )
        results[name] = measure_shape(shape, arguments.model)
    print()

    def build_row(work: str) -> list[str]:
        cells = [
            format_median_range(timings[work]) if work in timings else "-" for timings in results.values()
        ]
        worst = max((timings[work] for timings in results.values() if work in timings), key=np.median)
        usual = results.get("large", {}).get(work)
        return [work, *cells, format_ratio(worst, usual) if usual else "-"]

    print_table(["Work", *results, "Worst over large"], map(build_row, next(iter(results.values()))))


if __name__ == "__main__":
    main()
