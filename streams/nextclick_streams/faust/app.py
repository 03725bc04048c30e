"""Configures faust-streaming, which uses its own Kafka client."""

import asyncio
import ssl
import tempfile
import zlib
from collections.abc import Mapping
from typing import Any

from nextclick_streams.errors import UserError
from nextclick_streams.kafka.cluster import SESSION_TIMEOUT_MS, Cluster
from nextclick_streams.kafka.properties import TokenProvider

try:
    import faust
    from aiokafka.abc import AbstractTokenProvider
    from faust.auth import OAuthCredentials
    from faust.transport.drivers.aiokafka import Consumer
except ImportError:
    raise UserError(
        "--runner faust needs faust-streaming. Install nextclick with its `faust` extra."
    ) from None


class _ManualAckEvent(faust.Event):
    """Disables automatic acknowledgement, which would lose the messages that Faust skips in a rebalance."""

    def ack(self) -> bool:
        return False

    def acknowledge_message(self) -> None:
        super().ack()


class _RewindingConsumer(Consumer):
    """Rewinds partitions without a committed offset, which Faust omits after a rebalance discards fetched
    messages.
    """

    async def seek_to_committed(self) -> Mapping[Any, int]:
        committed = await super().seek_to_committed()
        for topic_partition, offset in committed.items():
            if not offset:
                await self.seek(topic_partition, 0)
        return committed


class _AsyncTokenProvider(AbstractTokenProvider):
    def __init__(self, provider: TokenProvider) -> None:
        self._provider = provider

    async def token(self) -> str:
        return (await asyncio.to_thread(self._provider))[0]


def get_session_timeout_seconds(cluster: Cluster) -> float:
    return int(cluster.properties.get("session.timeout.ms", SESSION_TIMEOUT_MS)) / 1000


def create_faust_app(cluster: Cluster, clicks_id: str) -> Any:
    """Create the app. Its group name derives from `clicks_id`, so that no offset outlives the clicks topic."""
    servers = cluster.properties["bootstrap.servers"].split(",")
    app: Any = faust.App(
        f"{cluster.settings.prefix}.faust-{zlib.crc32(clicks_id.encode()):08x}",
        broker=[f"kafka://{server.strip()}" for server in servers],
        broker_credentials=_build_credentials(cluster),
        broker_session_timeout=get_session_timeout_seconds(cluster),
        broker_heartbeat_interval=0.5,
        broker_commit_interval=1.0,
        stream_recovery_delay=0,
        stream_wait_empty=False,  # True would block indefinitely on unacknowledged messages
        key_serializer="raw",
        value_serializer="raw",
        topic_allow_declare=False,
        topic_disable_leader=True,
        datadir=tempfile.gettempdir(),  # Faust creates a table directory even without tables
        web_enabled=False,  # Faust's web server has no authentication
        Event=_ManualAckEvent,
    )
    app.transport.Consumer = _RewindingConsumer
    return app


def _build_credentials(cluster: Cluster) -> Any:
    properties = cluster.properties
    protocol, context = str(properties.get("security.protocol", "plaintext")).upper(), None
    if protocol.endswith("SSL"):
        context = ssl.create_default_context(cafile=properties.get("ssl.ca.location"))
        if certificate := properties.get("ssl.certificate.location"):
            context.load_cert_chain(
                certificate, properties.get("ssl.key.location"), properties.get("ssl.key.password")
            )
    if not protocol.startswith("SASL"):
        return context and faust.SSLCredentials(context)
    if cluster.token_provider:
        return OAuthCredentials(oauth_cb=_AsyncTokenProvider(cluster.token_provider), ssl_context=context)
    mechanism = properties.get("sasl.mechanism") or properties.get("sasl.mechanisms") or "GSSAPI"
    if mechanism not in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"):
        raise UserError(
            f"--runner faust has no SASL {mechanism}. Use PLAIN, SCRAM, kafka.token_provider, or the default runner."
        )
    username, password = properties.get("sasl.username"), properties.get("sasl.password")
    return faust.SASLCredentials(
        username=username, password=password, ssl_context=context, mechanism=mechanism
    )
