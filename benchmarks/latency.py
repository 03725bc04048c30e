"""Measures the latency from producing a click to its committed response during training, against a copy loop.

The system starts from a state trained on Diginetica's first clicks, and the next clicks are produced at a
constant rate. The worker is then killed to time a restart, and given a backlog to measure each role's CPU time
per click. A second backlog has only a new worker's visitors, to measure their cost to the first worker.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.common import (
    DATA,
    ROOT,
    describe_machine,
    format_median_range,
    format_number,
    format_ratio,
    print_table,
)
from nextclick.state.directory import open_runtime
from nextclick_simulator.datasets import read_inputs
from nextclick_streams.events import Click
from nextclick_streams.kafka.local import LocalKafka
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.sessions.shard import compute_shard_index, get_visitor_key
from tests.live.deployment import Deployment, ManagedProcess, wait_until

WARM_UP_SECONDS = 6
TIMEOUT_SECONDS = 300


class ResponseKey(msgspec.Struct):
    session_id: str


def open_response_reader(deployment: Deployment) -> TopicReader:
    cluster, topic = deployment.cluster, deployment.topics.recommendations
    return TopicReader(cluster, topic, cluster.get_end_offsets(topic, cluster.list_partitions(topic)))


def measure_latencies(
    deployment: Deployment, clicks: Iterator[Click], rate: int, seconds: float, rounds: int
) -> list[np.ndarray]:
    """Return each round's latencies in ms, measured from the scheduled send time to avoid coordinated omission."""
    count, warm_up = int(rate * seconds), rate * WARM_UP_SECONDS
    producer, decode = (
        deployment.cluster.create_producer({"linger.ms": 0}),
        msgspec.json.Decoder(ResponseKey).decode,
    )
    due: dict[str, deque[int]] = defaultdict(deque)
    total, sent, received = warm_up + count * rounds, 0, 0
    latencies = np.empty(total)
    with open_response_reader(deployment) as reader:
        started = time.perf_counter()
        while received < total:
            while sent < min((time.perf_counter() - started) * rate, total):
                click = next(clicks)
                due[get_visitor_key(click)].append(sent)
                producer.produce(deployment.topics.clicks, msgspec.json.encode(click), get_visitor_key(click))
                sent += 1
            for message in reader.poll_messages(1 / rate):
                click_index = due[decode(message.value() or b"").session_id].popleft()
                latencies[click_index] = (time.perf_counter() - started - click_index / rate) * 1000
                received += 1
            producer.poll(0)
            if time.perf_counter() - started > total / rate + TIMEOUT_SECONDS:
                raise SystemExit(f"Only {received} of {total} clicks were answered.")
    return np.split(latencies[warm_up:], rounds)


def wait_for_responses(deployment: Deployment, clicks: list[Click]) -> float:
    """Produce `clicks`, and return the seconds until all have a response."""
    with open_response_reader(deployment) as reader:
        started, received = time.perf_counter(), 0
        deployment.send_clicks(clicks)
        while received < len(clicks):
            received += len(reader.poll_messages(0.05))
            if time.perf_counter() - started > TIMEOUT_SECONDS:
                raise SystemExit(f"Only {received} of {len(clicks)} clicks were answered.")
    return time.perf_counter() - started


def measure_role_cpu(
    deployment: Deployment, worker: ManagedProcess, learner: ManagedProcess, backlog: list[Click]
) -> list[float]:
    """Return the CPU microseconds per click of `worker` and of `learner`."""
    before = [process.get_metric("process_cpu_seconds_total") for process in (worker, learner)]
    wait_for_responses(deployment, backlog)
    after = [worker.get_metric("process_cpu_seconds_total")]
    time.sleep(4)  # The last sessions close a few seconds after their clicks.
    wait_until(lambda: time.sleep(1) or not learner.get_metric("nextclick_lag_messages"), TIMEOUT_SECONDS)
    after.append(learner.get_metric("process_cpu_seconds_total"))
    return [(end - start) / len(backlog) * 1e6 for start, end in zip(before, after, strict=True)]


def measure_shard_cpu(
    deployment: Deployment, first: ManagedProcess, backlog: Iterator[Click], count: int
) -> list[float]:
    """Return the CPU microseconds per click of the worker that does not own the click's shard, and of the owner."""
    workers = [first, deployment.start_system("--role=worker").wait_until_ready()]
    shards = deployment.settings.kafka.partitions
    wait_until(
        lambda: all(
            w.wait_until_ready().get_metric("nextclick_store_size", store="shards") == shards // 2
            for w in workers
        )
    )
    # The newer group member is assigned the higher shards.
    clicks = list(
        islice(
            (
                click
                for click in backlog
                if compute_shard_index(get_visitor_key(click), shards) >= shards // 2
            ),
            count,
        )
    )
    wait_for_responses(deployment, clicks[:1000])

    def measure_cpu_seconds(operation: Callable[[], object]) -> tuple[np.ndarray, float]:
        started, before = time.perf_counter(), [w.get_metric("process_cpu_seconds_total") for w in workers]
        operation()
        after = [w.get_metric("process_cpu_seconds_total") for w in workers]
        return np.subtract(after, before), time.perf_counter() - started

    busy, seconds = measure_cpu_seconds(lambda: wait_for_responses(deployment, clicks[1000:]))
    time.sleep(4)
    idle, idle_seconds = measure_cpu_seconds(lambda: time.sleep(5))
    return list((busy - idle * seconds / idle_seconds) / len(clicks[1000:]) * 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--history", type=int, default=50_000, help="clicks learned before the start")
    parser.add_argument("--backlog", type=int, default=50_000)
    parser.add_argument("--model", default="hybrid")
    options = parser.parse_args()
    schedule = options.rate, options.seconds, options.rounds
    print(describe_machine())
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        LocalKafka(Path(temporary_directory, "kafka")) as kafka,
    ):
        dataset_directory, state = DATA / "diginetica", Path(temporary_directory, "state")
        with open_runtime(state, model=options.model) as runtime:
            source, entries = read_inputs(
                [dataset_directory / "clicks.parquet"],
                dataset_directory / "items.parquet",
                runtime.settings.input,
            )
            clicks = chain.from_iterable(source.iter_chunks())
            runtime.worker.catalog.upsert_entries(entries)
            deque(runtime.process_stream([list(islice(clicks, options.history))]), maxlen=0)

        with Deployment(kafka.bootstrap, "copy", Path(temporary_directory)).configure() as deployment:
            deployment.spawn_process(
                [sys.executable, ROOT / "benchmarks" / "contenders" / "copy_loop.py", kafka.bootstrap, "copy"]
            )
            copied = measure_latencies(deployment, chain.from_iterable(source.iter_chunks()), *schedule)

        with Deployment(kafka.bootstrap, "live", Path(temporary_directory)).configure(
            {"model.name": options.model}
        ) as deployment:
            learner = deployment.start_system("--role=learner", "--state", state)
            learner.wait_for_log("Learning, with")
            wait_until(lambda: learner.get_metric("nextclick_model_info"))
            worker = deployment.start_system("--role=worker").wait_until_ready()
            learned = partial(learner.get_metric, "nextclick_events_total", kind="learned_sessions")
            wait_for_responses(deployment, list(islice(clicks, 2000)))
            before = wait_until(learned)
            answered = measure_latencies(deployment, clicks, *schedule)
            trained = learned() - before
            shed = learner.get_metric("nextclick_events_total", kind="shed_sessions")
            worker.kill()
            worker = deployment.start_system("--role=worker")
            restart = wait_for_responses(deployment, [next(clicks)])
            worker_us, learner_us = measure_role_cpu(
                deployment, worker, learner, list(islice(clicks, options.backlog))
            )
            learner.terminate()
            foreign_us, own_us = measure_shard_cpu(deployment, worker, clicks, options.backlog)

    rows = []
    for name, percentile in (("p50", 50), ("p99", 99)):
        ours, theirs = (
            [float(np.percentile(each, percentile)) for each in rounds] for rounds in (answered, copied)
        )
        rows.append(
            [
                name,
                format_median_range(ours, " ms"),
                format_median_range(theirs, " ms"),
                format_ratio(ours, theirs),
            ]
        )
    print_table([f"At {options.rate} clicks/s", f"nextclick ({options.model})", "Copy loop", "Ratio"], rows)
    print(f"\nMeanwhile the learner took in {trained:,.0f} sessions, and shed training on {shed:,.0f}.")
    print(f"A worker answered again {format_number(restart)} s after kill -9.")
    print(
        f"CPU per click of a backlog: worker {format_number(worker_us)} µs, learner {format_number(learner_us)} µs."
    )
    overhead_texts = (f"{1 - own_us / (own_us + (n - 1) * foreign_us):.1%} with {n}" for n in (2, 3, 6))
    print(
        f"Another worker's click costs {format_number(foreign_us)} µs, and its own {format_number(own_us)} µs."
    )
    print(f"So a worker's share of time on others' clicks is {', '.join(overhead_texts)} workers.")


if __name__ == "__main__":
    main()
