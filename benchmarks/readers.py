"""Measures the time to read a file into sorted, validated `Click` objects, against polars alone."""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path

import msgspec
import polars as pl

from benchmarks.common import DATA, describe_machine, format_median_range, format_ratio, print_table
from nextclick.catalog.catalog import Catalog
from nextclick_simulator.datasets import read_clicks
from nextclick_streams.events import Click
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import read_items
from nextclick_streams.sessions.sessionizer import Sessionizer

NOW_MS = 1_700_000_000_000


def measure_microseconds(operation: Callable[[], object], count: int) -> float:
    start = time.process_time()
    operation()
    return (time.process_time() - start) * 1e6 / count


def read_validated(path: Path) -> int:
    return sum(map(len, read_clicks([path]).iter_chunks()))


def read_unchecked(read: Callable[[Path], pl.DataFrame], path: Path) -> int:
    """Build the same `Click` objects from one known layout without validation, as a lower bound."""
    frame = read(path)
    if frame["timestamp"].dtype == pl.String:
        frame = frame.with_columns(pl.col("timestamp").str.to_datetime("%+", time_unit="ms").dt.epoch("ms"))
    count = 0
    for part in frame.sort("timestamp", maintain_order=True).iter_slices(10_000):
        items, times, sessions = (part[name].to_list() for name in ("item_id", "timestamp", "session_id"))
        count += len(list(map(Click, items, times, [None] * len(part), sessions)))
    return count


def measure_click_files(directory: Path, limit: int, rounds: int) -> Iterator[list[str]]:
    dated = pl.read_parquet(DATA / "diginetica" / "clicks.parquet").head(limit).drop("split")
    frame = dated.with_columns(pl.col("timestamp").dt.epoch("ms"))
    read_csv = partial(pl.read_csv, schema_overrides={"item_id": pl.String, "session_id": pl.String})
    cases: dict[str, tuple[Callable[[Path], object], Callable[[Path], pl.DataFrame]]] = {
        "Parquet": (frame.write_parquet, pl.read_parquet),
        "CSV, epoch times": (frame.write_csv, read_csv),
        "CSV, ISO times": (partial(dated.write_csv, datetime_format="%Y-%m-%dT%H:%M:%SZ"), read_csv),
        "CSV, every cell quoted": (partial(frame.write_csv, quote_style="always"), read_csv),
        "JSON Lines": (frame.write_ndjson, pl.read_ndjson),
    }
    for name, (write, read) in cases.items():
        write(path := directory / "clicks")
        ours, baseline = [], []
        for _ in range(rounds):
            ours.append(measure_microseconds(partial(read_validated, path), len(frame)))
            baseline.append(measure_microseconds(partial(read_unchecked, read, path), len(frame)))
        yield [name, format_median_range(ours), format_median_range(baseline), format_ratio(ours, baseline)]


def measure_event_mapping(count: int, rounds: int) -> Iterator[list[str]]:
    native = {"visitor_id": "v1", "item_id": "007", "timestamp": NOW_MS}
    segment = {
        "type": "track",
        "event": "Product Viewed",
        "messageId": "m1",
        "anonymousId": "v1",
        "timestamp": "2023-11-14T22:13:20.000Z",
        "properties": {"product_id": "007", "category": "shoes", "brand": "acme", "price": 19.99},
    }
    for name, event, preset in (("Native JSON", native, None), ("Segment", segment, "segment")):
        mapper, messages = EventMapper(InputSettings(format=preset)), [msgspec.json.encode(event)] * count
        reads = partial(mapper.map_clicks, now_ms=NOW_MS), mapper.extract_key_and_time
        yield [
            name,
            *(
                format_median_range(
                    [
                        measure_microseconds(partial(deque, map(read, messages), 0), count)
                        for _ in range(rounds)
                    ]
                )
                for read in reads
            ),
        ]


def measure_catalog_loading(directory: Path, count: int, rounds: int) -> Iterator[list[str]]:
    number = pl.int_range(count)
    pl.select(
        item_id=number,
        category=pl.format("c{}", number % 1000),
        brand=pl.format("b{}", number // 8),
        price=number % 50_000 / 100,
    ).write_parquet(path := directory / "items")
    yield [
        "read the file",
        format_median_range([measure_microseconds(partial(read_items, path), count) for _ in range(rounds)]),
    ]
    entries = read_items(path)
    yield [
        "fill the catalogue",
        format_median_range(
            [measure_microseconds(lambda: Catalog().upsert_entries(entries), count) for _ in range(rounds)]
        ),
    ]


def measure_sessionizing(limit: int, rounds: int) -> Iterator[list[str]]:
    def add_batches(batches: list[tuple[Click, ...]]) -> None:
        deque(map(Sessionizer().add_events, batches), 0)

    for name in ("diginetica", "online-retail", "merch-store"):
        chunks = read_clicks([DATA / name / "clicks.parquet"]).iter_chunks()
        batches = list(batched(islice(chain.from_iterable(chunks), limit), 1000, strict=False))
        run, count = partial(add_batches, batches), sum(map(len, batches))
        yield [name, format_median_range([measure_microseconds(run, count) for _ in range(rounds)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"CPU time of all threads. {describe_machine()}\n")
    with tempfile.TemporaryDirectory() as directory:
        header = ["Diginetica as", "µs per click", "polars alone, unchecked", "Ratio"]
        print_table(header, measure_click_files(Path(directory), arguments.clicks, arguments.rounds))
        print()
        header = ["One message", "µs to map it", "µs to find its visitor"]
        print_table(header, measure_event_mapping(arguments.clicks // 10, arguments.rounds))
        print()
        print_table(["Sessionizer", "µs per click"], measure_sessionizing(arguments.clicks, arguments.rounds))
        print()
        header = [f"{arguments.items:,} items of three attributes", "µs per item"]
        print_table(header, measure_catalog_loading(Path(directory), arguments.items, arguments.rounds))


if __name__ == "__main__":
    main()
