"""Fixtures for one shared Apache Kafka broker. Each test has its own topic prefix."""

import gc
import itertools
import logging
import shutil
import subprocess
import threading
from contextlib import ExitStack

import pytest

from nextclick.http.server import create_listener
from nextclick.runtimes.kafka.cluster.registry import ClusterRegistry, ProcessAddress
from nextclick.runtimes.kafka.learner.node import LearnerNode
from nextclick.runtimes.kafka.worker.node import WorkerNode
from nextclick_simulator.synthetic import Drift, Shop
from nextclick_streams.kafka.local import (
    FAST_START_JVM_OPTIONS,
    LocalKafka,
    find_free_port,
    find_missing_tools,
)
from nextclick_streams.sessions.sessionizer import Sessionizer
from nextclick_streams.sessions.shard import compute_shard_index
from tests.live.deployment import Deployment, client, wait_until
from tests.live.faults import append_closing_clicks

PASSWORD = "correct-horse-battery"
OAUTH = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
FAST_SETTINGS = {
    "model.name": "popular",
    "http.port": 0,
    "kafka.partitions": 3,
    "kafka.publish_seconds": 0.2,
    "kafka.client.session.timeout.ms": 2000,
}
_prefixes = (f"test{number}" for number in itertools.count())


@pytest.fixture(scope="session")
def kafka(require_dependency, tmp_path_factory):
    require_dependency(
        not find_missing_tools() and shutil.which("keytool"), "a Java 25 JDK and Maven, to run Kafka"
    )
    directory = tmp_path_factory.mktemp("kafka")
    store = ["-keystore", directory / "broker.p12", "-storepass", "secret", "-alias", "broker"]
    name = ["-dname", "CN=localhost", "-ext", "SAN=IP:127.0.0.1"]
    subprocess.run(
        ["keytool", "-genkeypair", "-keyalg", "EC", *name, *store], check=True, capture_output=True
    )
    subprocess.run(
        ["keytool", "-exportcert", "-rfc", "-file", directory / "ca.pem", *store],
        check=True,
        capture_output=True,
    )
    secure = f"127.0.0.1:{find_free_port()}"
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_shop="{PASSWORD}";'
    properties = {
        "listeners": f"SASL_SSL://{secure}",
        "ssl.keystore.location": directory / "broker.p12",
        "ssl.keystore.password": "secret",
        "ssl.keystore.type": "PKCS12",
        "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
        # Kafka's built-in validator for unsigned tokens.
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": f'{OAUTH} required unsecuredLoginStringClaim_sub="k";',
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 60_000,
        "log.cleaner.backoff.ms": 300,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        "group.min.session.timeout.ms": 1000,
        "auto.create.topics.enable": "false",
    }
    with LocalKafka(directory, properties=properties, jvm=FAST_START_JVM_OPTIONS) as local:
        local.secure, local.ca, local.password = secure, directory / "ca.pem", PASSWORD
        yield local


class RoleThread(threading.Thread):
    """Runs a node in a thread of the test process, which starts much faster than `nextclick run`."""

    def __init__(self, deployment, create_node, *arguments):
        super().__init__(daemon=True)
        self.arguments, self.stopping, self.error = arguments, threading.Event(), None
        settings, listener = deployment.settings, create_listener(deployment.settings.http)
        self.address, cluster = ProcessAddress.from_listener(deployment.cluster, listener), deployment.cluster
        self.url, self.registry = self.address.url, ClusterRegistry(cluster).__enter__()
        self.node = create_node(settings, cluster, self.registry, self.address, listener)
        self.start()

    def run(self):
        try:
            self.node.run(*self.arguments, self.stopping)
        except Exception as error:
            self.error = error
            logging.getLogger(__name__).exception("The node has stopped")
        finally:
            self.registry.__exit__()

    @property
    def status(self):
        if self.error:
            raise self.error
        return next(iter(self.node.get_statuses().values()))

    def wait_until_ready(self):
        wait_until(lambda: self.status.has_assignment)
        return self

    def wait_until_learned(self, sessions):
        kinds = ("learned_sessions", "robot_sessions")
        wait_until(lambda: sum(self.status.counters.get(kind, 0) for kind in kinds) >= sessions)

    def get_context(self, visitor):
        """Return the context of `visitor` from this worker's local shard."""
        with self.node.handler.lock:
            return self.node.handler.shards[compute_shard_index(visitor, 3)].sessionizer.get_context(visitor)

    def send_request(self, method, path, **keywords):
        return client.request(method, self.url + path, **keywords)

    def get_json(self, path, **query):
        return self.send_request("GET", path, params=query).raise_for_status().json()

    def stop(self):
        self.stopping.set()
        self.join(60)
        assert not self.is_alive()
        error, self.error = self.error, None
        if error:
            raise error


class ThreadedDeployment(Deployment):
    threads = ()

    def start_worker(self, runner="confluent"):
        return self._start_node(WorkerNode, runner)

    def start_learner(self, directory="state", role="learner"):
        return self._start_node(lambda *parts: LearnerNode(*parts, [role], self.directory / directory))

    def raise_if_failed(self):
        for thread in self.threads:
            if thread.error:
                raise thread.error

    def _start_node(self, create_node, *arguments):
        self.threads += (RoleThread(self, create_node, *arguments),)
        return self.threads[-1]

    def __exit__(self, *error):
        for thread in self.threads:
            thread.stopping.set()
        with ExitStack() as stack:
            stack.callback(super().__exit__, *error)
            for process in self.processes:
                process.kill()
            for thread in self.threads:
                stack.callback(thread.stop)
        # Delete the topics: a broker with thousands of partitions compacts and restarts slowly.
        for deletion in self.cluster.admin.delete_topics(list(self.topics)).values():
            deletion.exception()


@pytest.fixture
def create_deployment(kafka, tmp_path):
    def create_configured_deployment(settings=None, prefix=None):
        prefix = prefix or next(_prefixes)
        (tmp_path / prefix).mkdir()
        deployment = stack.enter_context(ThreadedDeployment(kafka.bootstrap, prefix, tmp_path / prefix))
        return deployment.configure(FAST_SETTINGS | (settings or {}))

    with ExitStack() as stack:
        yield create_configured_deployment
    # Workers call gc.freeze(). Collect their clients, because a process is limited to about 1,000.
    gc.unfreeze()
    gc.collect()


@pytest.fixture
def deployment(create_deployment):
    return create_deployment()


@pytest.fixture(scope="session")
def click_history():
    """Return catalogue entries and the clicks of 300 sessions, followed by closing clicks."""
    source = Shop(items=200)
    return source.entries(), append_closing_clicks([click for chunk in source.clicks(300) for click in chunk])


@pytest.fixture(scope="session")
def drift_history():
    """Return catalogue entries, closed sessions and their clicks, with an emerging pattern that raises an alert."""
    drift = Drift(at=1200, route=("tents", "stoves", "lanterns"), before=0, after=0.1)
    source = Shop(items=200, drifts=[drift])
    clicks = append_closing_clicks([click for chunk in source.clicks(1800) for click in chunk])
    return source.entries(), Sessionizer().add_clicks(clicks)[1], clicks
