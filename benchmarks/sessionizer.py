"""Sessionizing a backlog on real Kafka, beside Quix Streams and plain Faust.

Each contender reads the same clicks and writes one message per click with its session's id, position and
items. Ours also validates the clicks, merges the partitions and hands on closed sessions; the peers do not.
The rate is that of committed output, from its first appearance on, so start-up counts for nobody.
"""

import argparse
import sys
import tempfile
import time
from contextlib import chdir
from itertools import chain, islice
from pathlib import Path

from benchmarks.common import ROOT, describe_machine, format_median_range, format_ratio, print_table
from benchmarks.peers import ensure_peer_python
from nextclick_simulator.synthetic import Shop
from nextclick_streams.kafka.local import LocalKafka
from tests.live.deployment import Deployment

CONTENDERS = ROOT / "benchmarks" / "contenders"
STARTUP_TIMEOUT_SECONDS = 90


def measure_throughput(deployment: Deployment, command: list[object], clicks: int, seconds: float) -> float:
    process, topic = deployment.spawn_process(command), deployment.topics.recommendations
    partitions, deadline = (
        deployment.cluster.list_partitions(topic),
        time.monotonic() + STARTUP_TIMEOUT_SECONDS,
    )
    # Output appears one commit at a time, so only samples at which the offset increased are exact.
    samples: list[tuple[float, int]] = [(0, 0)]
    while len(samples) < 3 or samples[-1][0] - samples[1][0] < seconds:
        written = sum(deployment.cluster.get_end_offsets(topic, partitions).values())
        if written >= clicks:
            break
        if written > samples[-1][1]:
            samples.append((time.monotonic(), written))
        if process.popen.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"{command[1]} made no progress:\n{process.log[-3000:]}")
        time.sleep(0.05)
    if len(samples) < 3:
        raise SystemExit(f"{command[1]} finished too soon to be measured; raise --clicks.")
    (start, first), (end, last) = samples[1], samples[-1]
    return (last - first) / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=600_000)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    faust = ["faust-streaming==0.15.3", "aiokafka<0.15", "orjson"]
    contenders = {
        "nextclick, exactly once": [sys.executable, CONTENDERS / "nextclick_sessions.py"],
        "Quix Streams, exactly once": [
            ensure_peer_python("quix", ["quixstreams==3.28.*"]),
            CONTENDERS / "quix_sessions.py",
        ],
        "Faust, at least once": [ensure_peer_python("faust", faust), CONTENDERS / "faust_sessions.py"],
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    print(describe_machine())
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
        LocalKafka(Path("kafka")) as kafka,
    ):
        with Deployment(kafka.bootstrap, "source", Path(temporary_directory)).configure() as source:
            shop = Shop(items=40_000, sessions_per_day=20_000)
            source.send_clicks(islice(chain.from_iterable(shop.clicks(options.clicks)), options.clicks))
        for round_ in range(options.rounds):
            for number, (name, command) in enumerate(contenders.items()):
                prefix = f"run-{round_}-{number}"
                with Deployment(kafka.bootstrap, prefix, Path(temporary_directory)).configure() as run:
                    arguments = [kafka.bootstrap, prefix, source.topics.clicks]
                    rates[name].append(
                        measure_throughput(run, [*command, *arguments], options.clicks, options.seconds)
                    )
    ours = next(iter(rates.values()))
    rows = [
        [name, format_median_range(each), "" if each is ours else format_ratio(ours, each)]
        for name, each in rates.items()
    ]
    print_table(["Sessionizer", "Clicks/s", "nextclick is faster by"], rows)


if __name__ == "__main__":
    main()
