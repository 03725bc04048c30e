"""Kills random processes and brokers under click and request load, and compares the result with a fault-free run."""

import random
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import httpx
import msgspec

from nextclick.runtimes.embedded import EmbeddedRuntime
from nextclick.runtimes.kafka.cluster.producer import request_visitor_deletion
from nextclick.state.directory import StateDirectory
from nextclick_simulator.synthetic import Shop
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.sessions.sessionizer import Sessionizer
from tests.live.deployment import client, get_supports, read_directory_bytes, read_stored_supports, wait_until

TIMEOUT_SECONDS = 600
CLOSING_CLICK_COUNT = 20
# Frequently clicked items that are deleted mid-run. They have no attributes, so patterns do not depend on the
# deletion time.
DELETED_ITEM_IDS = [f"doomed-{number}" for number in range(3)]
# Each round erases one logged-in visitor, who has bought this item. Whether their session closes first is a race.
ERASED_ITEM_ID, ERASED_PREFIX = "bought-before-erasure", "erased-"
VARIANTS = {"variants.a.share": 0.5, "variants.b.share": 0.5, "variants.b.rules.exclude": "none"}
RESULT_KEYS = ("visitors", "clicked", "purchases", "revenue", "attributed_purchases")
# Timeouts are shorter than the defaults, so that recovery from each kill takes seconds.
BROKER_PROPERTIES = {
    "group.min.session.timeout.ms": 1000,
    "broker.heartbeat.interval.ms": 1000,
    "broker.session.timeout.ms": 5000,
    "log.cleaner.backoff.ms": 2000,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
}


class ReferenceOutput(NamedTuple):
    answers: Counter
    sessions: Counter
    supports: dict


class ErrorCounts(NamedTuple):
    lost: int
    doubled: int
    wrong_sessions: int
    wrong_supports: int
    wrong_results: int
    erased_ids_left: int
    deleted_items_shown: int
    failed_requests: int


class FaultRunResult(NamedTuple):
    errors: ErrorCounts
    patterns: int
    requests: Counter
    max_latency: float
    tombstones_left: int


def append_closing_clicks(clicks):
    """Return `clicks` plus clicks 4 hours later, which close all earlier sessions."""
    item, late = clicks[-1].item_id, clicks[-1].timestamp + 4 * 3_600_000
    return [
        *clicks,
        *(Click(item, late + number, f"closer-{number}") for number in range(CLOSING_CLICK_COUNT)),
    ]


def count_recommendation_keys(answers):
    return Counter((each["id"], each["session_id"], each["position"], each["item_id"]) for each in answers)


def count_session_keys(sessions):
    return Counter((each["session_id"], *each["items"]) for each in sessions)


def index_result_counts(report):
    return {(line["variant"], key): line[key] for line in report["variants"] for key in RESULT_KEYS}


def compute_reference_output(settings, entries, clicks):
    """Process `clicks` in the embedded runtime, without Kafka."""
    visits, closed = Sessionizer(settings.gap_ms, settings.retention_ms).add_clicks(clicks)
    runtime = EmbeddedRuntime(settings)
    runtime.worker.update_catalog(entries)
    runtime.learner.learn_sessions(closed)
    return ReferenceOutput(
        Counter((visit.id, visit.session_id, visit.position, visit.click.item_id) for visit in visits),
        Counter((session.session_id, *session.items) for session in closed),
        get_supports(runtime.learner.mining.miner),
    )


class RequestThread(threading.Thread):
    """Requests recommendations for recent visitors from random workers, 20 times per second."""

    def __init__(self, processes, seed):
        super().__init__(daemon=True)
        self.processes, self.rng, self.done = processes, random.Random(seed), threading.Event()
        self.visitors, self.deleted = ["nobody"], set()
        self.counts, self.max_latency = Counter(), 0.0

    def run(self):
        with httpx.Client(trust_env=False, timeout=60) as session:
            while not self.done.wait(0.05):
                worker, deleted = self.rng.choice(self.processes[1:]), self.deleted
                if "Serving" not in worker.log:
                    continue
                try:
                    query = {"visitor_id": self.rng.choice(self.visitors)}
                    response = session.get(f"{worker.url}/recommendations", params=query)
                except httpx.TransportError:
                    time.sleep(0.5)
                    self.counts["failed" if worker.popen.poll() is None else "to a killed worker"] += 1
                    continue
                items = response.json()["items"] if response.is_success else []
                kind = "fallback" if items and items[0]["reason"].startswith("fallback") else "personal"
                self.counts[kind if items else "failed"] += 1
                self.counts["deleted"] += sum(item["item_id"] in deleted for item in items)
                self.max_latency = max(self.max_latency, response.elapsed.total_seconds())


def run_fault_injection(
    kafka, deployment, count, workers, kills, seed, runner="confluent", broker_kills=None
):
    """Kill processes `kills` times, each just after an erasure.

    Also delete items, delete the learner's state, and kill `broker_kills` brokers, by default each once.
    """
    deployment.configure(VARIANTS)
    rng, state, source = random.Random(seed), deployment.directory / "state", Shop(items=2000, seed=seed)
    clicks = list(islice(chain.from_iterable(source.clicks(count)), count - CLOSING_CLICK_COUNT))
    clicks[::10] = [
        msgspec.structs.replace(click, item_id=rng.choice(DELETED_ITEM_IDS)) for click in clicks[::10]
    ]
    erased_ids = _insert_erased_visitors(clicks, [count * round_ // kills + 1 for round_ in range(kills)])
    clicks, entries = append_closing_clicks(clicks), [*source.entries(), *map(CatalogEntry, DELETED_ITEM_IDS)]
    expected = compute_reference_output(deployment.settings, entries, clicks)
    expected_sessions = _drop_erased_sessions(expected.sessions)
    expected_results = _compute_reference_results(deployment.settings, clicks, erased_ids)
    _force_compaction(deployment)
    deployment.send_items(entries)
    commands = [["--role=learner", "--state", state], *[["--role=worker", "--runner", runner]] * workers]
    running = [deployment.start_system(*command) for command in commands]
    request_thread, delete_at = RequestThread(running, seed), max(kills // 5, 1)
    wipe_at, *broker_rounds = rng.sample(range(delete_at, kills), 1 + (broker_kills or len(kafka.brokers)))
    request_thread.start()

    for round_ in range(kills):
        target_index = 0 if round_ == wipe_at else rng.randrange(len(running))
        running[target_index].wait_until_ready()
        if round_ == delete_at:
            _delete_items(deployment, running)
            request_thread.deleted = set(DELETED_ITEM_IDS)
        part = clicks[count * round_ // kills : count * (round_ + 1) // kills]
        # Use keys other than the visitor id, so that each partition has clicks for every worker.
        deployment.send_clicks(part, lambda click: f"{click.visitor_id}?")
        deployment.send_items([CatalogEntry("filler", available=False)])  # only a write rolls a segment
        request_thread.visitors = [click.visitor_id for click in part[-200:]]
        request_visitor_deletion(deployment.settings, None, f"{ERASED_PREFIX}user-{round_}")
        time.sleep(rng.uniform(0, 0.5 if target_index else 4))
        running[target_index].kill()
        if round_ == wipe_at:
            shutil.rmtree(state, ignore_errors=True)
        if round_ in broker_rounds:
            _restart_broker(
                kafka.brokers[broker_rounds.index(round_)], set(running) - {running[target_index]}
            )
        running[target_index] = deployment.start_system(*commands[target_index])
        print(f"Kill {round_ + 1} of {kills}: {commands[target_index][0]}", file=sys.stderr)

    deployment.read_recommendations(count, TIMEOUT_SECONDS)

    def read_sessions():
        return _drop_erased_sessions(count_session_keys(deployment.read_closed_sessions()))

    wait_until(lambda: read_sessions().total() >= expected_sessions.total(), TIMEOUT_SECONDS)
    wait_until(
        lambda: running[0].count_processed_sessions() >= len(deployment.read_closed_sessions()),
        TIMEOUT_SECONDS,
    )
    for process in running:
        process.wait_until_ready()
    erased_ids_left = _count_stored_ids(running[1], erased_ids)
    request_thread.done.set()
    request_thread.join()
    for process in running:
        process.popen.terminate()
    for process in running:
        assert process.popen.wait(30) == 0, process.log

    written = deployment.read_recommendations()
    answers, sessions, found = (
        count_recommendation_keys(written),
        read_sessions(),
        read_stored_supports(state),
    )
    with StateDirectory(state) as directory:
        results = index_result_counts(directory.load_results().build_report())
    deleted_at = clicks[count * delete_at // kills].timestamp
    shown = [
        item["item_id"]
        for response in written
        if response["timestamp"] > deleted_at
        for item in response["items"]
    ]
    errors = ErrorCounts(
        lost=(expected.answers - answers).total(),
        doubled=(answers - expected.answers).total(),
        wrong_sessions=((sessions - expected_sessions) + (expected_sessions - sessions)).total(),
        wrong_results=len(results.items() ^ expected_results.items()),
        erased_ids_left=erased_ids_left + read_directory_bytes(state).count(ERASED_PREFIX.encode()),
        wrong_supports=len(found.items() ^ expected.supports.items()),
        deleted_items_shown=sum(map(shown.count, DELETED_ITEM_IDS)) + request_thread.counts.pop("deleted", 0),
        failed_requests=request_thread.counts["failed"],
    )
    tombstones = deployment.read_messages(deployment.topics.catalog).count(None)
    return FaultRunResult(
        errors, len(expected.supports), request_thread.counts, request_thread.max_latency, tombstones
    )


def _insert_erased_visitors(clicks, indices):
    """Replace the clicks at `indices` with purchases by new logged-in visitors, and return those visitors' ids."""
    ids = []
    for round_, index in enumerate(indices):
        device, user = f"{ERASED_PREFIX}device-{round_}", f"{ERASED_PREFIX}user-{round_}"
        clicks[index] = Click(
            ERASED_ITEM_ID, clicks[index].timestamp, device, user_id=user, type="purchase", revenue=2.0
        )
        ids += device, user
    return ids


def _drop_erased_sessions(sessions):
    return Counter({key: count for key, count in sessions.items() if ERASED_ITEM_ID not in key})


def _compute_reference_results(settings, clicks, erased_ids):
    # The counts do not depend on the model, so the cheapest one will do.
    runtime = EmbeddedRuntime(
        msgspec.structs.replace(settings, model=replace(settings.model, name="popular"))
    )
    for _ in runtime.process_stream([clicks]):
        pass
    for visitor_id in erased_ids:
        runtime.learner.results.delete_visitor(visitor_id)
    return index_result_counts(runtime.learner.results.build_report())


def _count_stored_ids(worker, visitor_ids):
    """Return how many of `visitor_ids` still have data in a shard or in the learner after a minute."""
    stored = set(visitor_ids)

    def are_all_erased():
        for visitor_id in sorted(stored):
            response = client.get(f"{worker.url}/visitors/{visitor_id}")
            if response.is_success and not any(response.json().values()):
                stored.remove(visitor_id)
        return not stored

    with suppress(TimeoutError):
        wait_until(are_all_erased, 60)
    return len(stored)


def _force_compaction(deployment):
    topics = deployment.topics
    for topic in (
        topics.catalog,
        topics.items,
        topics.state,
        topics.versions,
        topics.blobs,
        topics.checkpoints,
    ):
        deployment.enable_eager_compaction(topic, drop_tombstones=topic == topics.catalog)


def _delete_items(deployment, running):
    """Delete `DELETED_ITEM_IDS` and wait until the learner has persisted that.

    A production broker retains tombstones for a day.
    """
    running[0].wait_until_ready()
    deployment.send_raw(deployment.topics.catalog, [(item, None) for item in DELETED_ITEM_IDS])
    for process in running:
        process.wait_until_ready()
        wait_until(lambda p=process: p.get_metric("nextclick_store_size", store="catalog_deleted_items") == 3)

    def count_persisted_deletions():
        with deployment.open_reader(deployment.topics.items) as records:
            return sum(
                b'"deleted":true' in (m.value() or b"") for m in records.read_to_end() if b"doomed" in m.key()
            )

    wait_until(lambda: count_persisted_deletions() >= len(DELETED_ITEM_IDS))


def _restart_broker(broker, processes):
    # A process exits if no broker is reachable at startup, so wait until all are ready.
    for process in processes:
        process.wait_until_ready()
    broker.kill_process()
    broker.start_process()
    broker.wait_until_ready()
