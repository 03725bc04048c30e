"""Runs `nextclick run` processes against a broker, and produces and consumes their topics with plain clients."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import httpx
import msgspec
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from prometheus_client.parser import text_string_to_metric_families

from nextclick.runtimes.kafka.cluster.versions import get_model_cache_directory
from nextclick.runtimes.kafka.messages import ReportMessage
from nextclick.settings import Settings, load_settings
from nextclick.state.directory import StateDirectory
from nextclick_miner.miner import Miner
from nextclick_streams.events import CatalogEntry, Click, Session
from nextclick_streams.kafka.chunks import ChunkAssembler
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.kafka.topic_reader import TopicReader
from nextclick_streams.kafka.topics import create_topics
from nextclick_streams.sessions.shard import get_visitor_key

Supports = dict[tuple[str, str], int]
client = httpx.Client(trust_env=False, timeout=60)


def wait_until[T](probe: Callable[[], T], timeout_seconds: float = 120) -> T:
    """Poll `probe` and return its first truthy result. Raise `TimeoutError` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {result!r} after {timeout_seconds} s")
        time.sleep(0.1)
    return result


def get_supports(miner: Miner) -> Supports:
    patterns = (
        (name, found) for name in miner.attributes for found in miner.iter_patterns(name, compact_only=False)
    )
    return {(name, json.dumps(found.edges)): found.support for name, found in patterns}


def read_stored_supports(state: Path) -> Supports:
    with StateDirectory(state) as state_directory:
        settings = state_directory.require_settings()
        return get_supports(Miner(settings.window_ms, settings.min_support, state_directory.open_read_only()))


def read_directory_bytes(directory: Path) -> bytes:
    """Return the concatenated files of `directory`, skipping any that its process deletes meanwhile."""
    contents = []
    for path in directory.rglob("*"):
        with suppress(OSError):
            contents.append(path.read_bytes())
    return b"".join(contents)


class ManagedProcess:
    def __init__(self, command: Sequence[object], log: Path, environment: Mapping[str, str] = {}) -> None:
        self._log = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def search_log() -> re.Match[str] | None:
            ended = self.popen.poll() is not None
            if not (found := re.search(pattern, self.log)) and ended:
                raise RuntimeError(f"the process ended without logging {pattern!r}:\n{self.log}")
            return found

        return wait_until(search_log)  # type: ignore[return-value]

    @cached_property
    def url(self) -> str:
        return self.wait_for_log(r"Running .* at (http://127\.0\.0\.1:\d+)")[1]

    def get_response(self, path: str) -> tuple[int, str]:
        if self.popen.poll() is not None:
            raise RuntimeError(f"the process has ended:\n{self.log[-3000:]}")
        response = client.get(self.url + path)
        return response.status_code, response.text

    def wait_until_ready(self) -> Self:
        try:
            wait_until(lambda: self.get_response("/ready")[0] == 200)
        except TimeoutError:
            raise TimeoutError(f"the process is not ready:\n{self.log[-3000:]}") from None
        return self

    def get_metric(self, name: str, **labels: str) -> float:
        samples = (
            sample
            for family in text_string_to_metric_families(self.get_response("/metrics")[1])
            for sample in family.samples
        )
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )

    def count_processed_sessions(self) -> float:
        kinds = ("learned_sessions", "robot_sessions")
        return sum(self.get_metric("nextclick_events_total", kind=kind) for kind in kinds)

    def kill(self) -> None:
        """Send SIGKILL to the process group, which includes any child process."""
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def terminate(self) -> int:
        self.popen.terminate()
        return self.popen.wait(30)


class Deployment:
    """A set of processes under one topic prefix. Call `configure` before starting the first process."""

    def __init__(self, bootstrap: str, prefix: str, directory: Path) -> None:
        self.bootstrap, self.directory = bootstrap, directory
        self.processes: list[ManagedProcess] = []
        self._assignments = {"kafka.prefix": prefix, "kafka.bootstrap": bootstrap}
        self.cluster = Cluster(self.settings.kafka)
        self.topics = self.cluster.topics
        self._producer = self.cluster.create_producer()
        self._assembler = ChunkAssembler()
        self._readers: dict[str, TopicReader] = {}
        self._received: dict[str, list[Any]] = defaultdict(list)

    @property
    def options(self) -> list[str]:
        return [f"--set={key}={value}" for key, value in self._assignments.items()]

    @property
    def settings(self) -> Settings:
        return load_settings(set=[option.removeprefix("--set=") for option in self.options])

    def configure(self, settings: Mapping[str, object] = {}) -> Self:
        self._assignments |= {key: str(value) for key, value in settings.items()}
        self.cluster = Cluster(self.settings.kafka)
        create_topics(self.cluster, self.settings.retention_ms)
        return self

    def spawn_process(self, command: Sequence[object], environment: Mapping[str, str] = {}) -> ManagedProcess:
        self.processes.append(
            ManagedProcess(command, self.directory / f"process-{len(self.processes)}.log", environment)
        )
        return self.processes[-1]

    def start_system(self, *arguments: object, environment: Mapping[str, str] = {}) -> ManagedProcess:
        return self.spawn_process(
            [sys.executable, "-m", "nextclick", "run", "--port=0", *self.options, *arguments], environment
        )

    def send_clicks(
        self, clicks: Iterable[Click], key: Callable[[Click], str | None] = get_visitor_key
    ) -> None:
        self.send_raw(self.topics.clicks, ((key(click), msgspec.json.encode(click)) for click in clicks))

    def send_items(self, entries: Iterable[CatalogEntry]) -> None:
        self.send_raw(self.topics.catalog, ((entry.item_id, msgspec.json.encode(entry)) for entry in entries))

    def send_sessions(self, sessions: list[Session]) -> int:
        """Send closed `sessions` as worker reports, and return their count."""
        reports = ReportMessage(sessions=sessions, hit_rates=[None] * len(sessions)).to_outputs(
            self.topics.sessions
        )
        self.send_raw(self.topics.sessions, [(key, value) for _, value, key in reports])
        return len(sessions)

    def send_raw(
        self, topic: str, messages: Iterable[tuple[str | None, bytes | None]], partition: int = -1
    ) -> None:
        for key, value in messages:
            self._producer.produce(topic, value, key, partition)
        if self._producer.flush(120):
            raise TimeoutError(f"could not write to {topic}")

    def read_messages(self, topic: str, min_count: int = 0, timeout_seconds: float = 120) -> list[Any]:
        """Return all committed messages of `topic`, after waiting for at least `min_count`."""
        if topic not in self._readers:
            self._readers[topic] = TopicReader(self.cluster, topic)
        reader, received = self._readers[topic], self._received[topic]
        deadline = time.monotonic() + timeout_seconds
        while len(received) < min_count:
            self.raise_if_failed()
            if time.monotonic() > deadline:
                logs = "\n".join(process.log[-3000:] for process in self.processes[-4:])
                raise TimeoutError(f"{len(received)} of {min_count} messages in {topic}\n{logs}")
            received += self._decode_messages(topic, reader.poll_messages(0.2))
        received += self._decode_messages(topic, reader.read_to_end())
        return list(received)

    def raise_if_failed(self) -> None:
        """Raise the error of a role that runs in this process."""

    def read_recommendations(self, min_count: int = 0, timeout_seconds: float = 120) -> list[Any]:
        return self.read_messages(self.topics.recommendations, min_count, timeout_seconds)

    def read_closed_sessions(self) -> list[Any]:
        return [
            session for report in self.read_messages(self.topics.sessions) for session in report["sessions"]
        ]

    def read_compacted_values(self, topic: str) -> bytes:
        """Return the concatenated latest values per key of `topic`, as compaction would retain them."""
        with self.open_reader(topic) as reader:
            latest = {
                (message.partition(), message.key()): message.value() for message in reader.read_to_end()
            }
        return b"".join(filter(None, latest.values()))

    def open_reader(self, topic: str) -> TopicReader:
        return TopicReader(self.cluster, topic)

    def alter_topic_config(self, topic: str, config: Mapping[str, object]) -> None:
        entries = [
            ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        change = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        self.cluster.admin.incremental_alter_configs([change])[change].result()

    def enable_eager_compaction(self, topic: str, drop_tombstones: bool = False) -> None:
        config = {"segment.ms": 500, "min.compaction.lag.ms": 1, "min.cleanable.dirty.ratio": 0.0}
        self.alter_topic_config(
            topic, config | ({"delete.retention.ms": 1} if drop_tombstones else {"segment.ms": 5000})
        )

    def _decode_messages(self, topic: str, messages: Iterable[Any]) -> list[Any]:
        if topic == self.topics.sessions:
            return [
                msgspec.json.decode(payload)
                for payload in map(self._assembler.add_message, messages)
                if payload
            ]
        return [msgspec.json.decode(message.value() or b"null") for message in messages]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        for reader in self._readers.values():
            reader.close()
        shutil.rmtree(get_model_cache_directory(self.cluster), ignore_errors=True)
