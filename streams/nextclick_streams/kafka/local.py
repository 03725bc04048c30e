"""Runs Apache Kafka on loopback from its Maven jars: `python -m nextclick_streams.kafka.local`."""

import argparse
import hashlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cache import get_cache_directory

POM = Path(__file__).with_name("pom.xml")
# Halves startup CPU time but lowers peak throughput: for tests, not benchmarks.
FAST_START_JVM_OPTIONS = ("-Xmx512M", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
START_TIMEOUT_SECONDS = 120
CLUSTER_ID = "nextclickLocalKafka00A"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def find_missing_tools() -> list[str]:
    return [tool for tool in ("java", "mvn") if shutil.which(tool) is None]


def fetch_jars() -> Path:
    """Return the directory of Kafka's jars, downloading them with Maven on first use."""
    if missing := find_missing_tools():
        raise UserError(f"A local Kafka needs Java 25 and Maven. Not on PATH: {', '.join(missing)}.")
    cache = get_cache_directory()
    directory = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    if directory.exists():
        return directory
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "kafka.lock"), tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
        if (
            not directory.exists()
        ):  # another process may have downloaded them while this one waited for the lock
            shutil.copy(POM, temporary_directory)
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=libs"]
            maven = [shutil.which("mvn") or "mvn", "--batch-mode", "--quiet"]
            _run_command([*maven, *goal], Path(temporary_directory), "Maven could not fetch Kafka")
            Path(temporary_directory, "libs").rename(directory)
    return directory


def _run_command(command: list[str], directory: Path, error_message: str) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"{error_message}:\n{(result.stdout + result.stderr)[-2000:]}")


class Broker:
    """A combined broker and controller node. Its data persists in `directory` across restarts."""

    def __init__(
        self, directory: Path, port: int, properties: Mapping[str, object], jvm: Sequence[str]
    ) -> None:
        self.directory, self.port = directory.resolve(), port
        self.process: subprocess.Popen[bytes] | None = None
        self._properties = {"log.dirs": (self.directory / "data").as_posix(), **properties}
        self._jvm = jvm

    def start_process(self) -> None:
        if self._is_listening():
            raise UserError(f"127.0.0.1:{self.port} is in use. Stop what listens there, or pass --port.")
        java = ["java", "-cp", f"{fetch_jars()}/*", "-Dlog4j2.level=WARN"]
        self.directory.mkdir(parents=True, exist_ok=True)
        lines = [f"{name}={value}\n" for name, value in self._properties.items()]
        (self.directory / "server.properties").write_text("".join(lines))
        if not (self.directory / "data" / "meta.properties").exists():
            storage = ["kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", "server.properties"]
            _run_command(
                [*java, *FAST_START_JVM_OPTIONS, *storage],
                self.directory,
                "Kafka could not format its log directory",
            )
        with (self.directory / "kafka.log").open("ab") as output:
            command = [*java, *self._jvm, "kafka.Kafka", "server.properties"]
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=output, stderr=output)

    def wait_until_ready(self) -> None:
        assert self.process is not None
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        # Kafka opens its port only when it accepts requests.
        while not self._is_listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = self.directory / "kafka.log"
                raise UserError(f"Kafka did not start. The end of {log}:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)

    def stop_process(self, timeout_seconds: float = 30) -> None:
        if self.process is not None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout_seconds)
            self.kill_process()

    def kill_process(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class LocalKafka:
    """A local cluster. With three or more `brokers`, the replication factor is 3 and the minimum ISR is 2."""

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        properties: Mapping[str, object] = {},
        jvm: Sequence[str] = ("-Xmx1G",),
        brokers: int = 1,
    ) -> None:
        nodes = range(1, brokers + 1)
        ports = {node: port + node - 1 if port else find_free_port() for node in nodes}
        controllers = {node: f"127.0.0.1:{find_free_port()}" for node in nodes}
        replication_factor = min(brokers, 3)
        in_sync = replication_factor // 2 + 1
        shared = {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "controller.quorum.voters": ",".join(
                f"{node}@{address}" for node, address in controllers.items()
            ),
            "group.initial.rebalance.delay.ms": 0,
            "num.partitions": 6,
            "default.replication.factor": replication_factor,
            "min.insync.replicas": in_sync,
            "offsets.topic.num.partitions": brokers,
            "offsets.topic.replication.factor": replication_factor,
            "transaction.state.log.num.partitions": brokers,
            "transaction.state.log.replication.factor": replication_factor,
            "transaction.state.log.min.isr": in_sync,
            "share.coordinator.state.topic.replication.factor": replication_factor,
            "share.coordinator.state.topic.min.isr": in_sync,
            **properties,
        }
        self.bootstrap = ",".join(f"127.0.0.1:{broker_port}" for broker_port in ports.values())
        self.brokers = []
        for node in nodes:
            listeners = [f"PLAINTEXT://127.0.0.1:{ports[node]}", f"CONTROLLER://{controllers[node]}"]
            listeners += [str(properties["listeners"])] if "listeners" in properties else []
            node_properties = shared | {"node.id": node, "listeners": ",".join(listeners)}
            self.brokers.append(
                Broker(
                    directory / f"broker-{node}" if brokers > 1 else directory,
                    ports[node],
                    node_properties,
                    jvm,
                )
            )

    def start_brokers(self) -> None:
        try:
            # Start all first: no broker is ready until a quorum elects a controller.
            for broker in self.brokers:
                broker.start_process()
            for broker in self.brokers:
                broker.wait_until_ready()
        except BaseException:
            self.stop_brokers()
            raise

    def stop_brokers(self) -> None:
        # The last of several brokers has no controller quorum, so its controlled shutdown would hang.
        for broker in self.brokers:
            broker.stop_process(30 if len(self.brokers) == 1 else 3)

    def __enter__(self) -> Self:
        self.start_brokers()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_brokers()


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Apache Kafka on loopback until interrupted.")
    parser.add_argument("--port", type=int, default=9092, help="of the first broker; the others follow")
    parser.add_argument("--brokers", type=int, choices=[1, 3, 5], default=1)
    parser.add_argument("--folder", type=Path, help="keep the topics here (default: discard them at exit)")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="nextclick-kafka-") as temporary_directory:
        kafka = LocalKafka(
            arguments.folder or Path(temporary_directory), arguments.port, brokers=arguments.brokers
        )
        try:
            print("Starting Kafka. The first start fetches its jars.", flush=True)
            kafka.start_brokers()
            print(f"Kafka is ready on {kafka.bootstrap}. Ctrl-C stops it.", flush=True)
            # Keep running if one broker is killed, to allow failover experiments.
            sys.exit(min(broker.process.wait() for broker in kafka.brokers if broker.process))
        except UserError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            pass
        finally:
            kafka.stop_brokers()


if __name__ == "__main__":
    main()
