"""Reads a visitor's state from the workers that own the shards, and responds to their queries."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
import msgspec
from confluent_kafka import KafkaException

from nextclick.http.peers import PeerClient
from nextclick.http.routing import Request, Response, Route
from nextclick.runtimes.kafka.cluster.registry import ClusterRegistry, ProcessAddress, format_shard_key
from nextclick.runtimes.kafka.worker.handler import WorkerHandler
from nextclick_streams.errors import UserError
from nextclick_streams.events import Context
from nextclick_streams.kafka.cluster import Cluster
from nextclick_streams.sessions.sessionizer import Sessionizer
from nextclick_streams.sessions.shard import compute_shard_index

REGISTRY_TIMEOUT_SECONDS = 0.3
CONTEXT_PATH = "/peer/context"


class _ShardQuery(msgspec.Struct):
    owner_name: str
    shard_indices: list[int]
    visitor_id: str
    includes_data: bool = False


class ShardResponse(msgspec.Struct):
    """What one shard stores about a visitor."""

    context: Context
    # The devices of a logged-in user, whose shards store the open sessions.
    device_ids: list[str]
    # Set only if the query `includes_data`.
    linked_ids: list[str] = []
    data: dict[str, list[dict[str, Any]]] = {}


class ShardUnavailableError(Exception):
    """The queried process does not own the shard, or did not respond."""


def get_context_rank(context: Context) -> tuple[tuple[int, ...], int]:
    """Order the shards' contexts of one visitor: by the latest open session, and then by the longest history."""
    return context.times[-1:], len(context.history.items)


class ShardClient:
    def __init__(
        self, handler: WorkerHandler, cluster: Cluster, registry: ClusterRegistry, peers: PeerClient
    ) -> None:
        self.shard_count = len(cluster.list_partitions(cluster.topics.shards))
        self.address = handler.address
        self.route = Route("POST", CONTEXT_PATH, self._handle_query)
        self._handler, self._registry, self._peers = handler, registry, peers
        self._is_keyed = cluster.settings.keyed_by_visitor
        # A dedicated pool, so that an unreachable broker blocks no shared thread.
        self._refresh_executor = ThreadPoolExecutor(2, "registry")

    async def get_context(self, visitor_id: str) -> Context:
        # With a keyed topic, only the user's producers know the partitioning, so query every shard.
        indices = set(range(self.shard_count)) if self._is_keyed else self._compute_shards([visitor_id])
        found = await self.query_shards(indices, visitor_id)
        if others := self._compute_shards(name for each in found for name in each.device_ids) - indices:
            with suppress(ShardUnavailableError):
                found += await self.query_shards(others, visitor_id)
        return max((each.context for each in found), key=get_context_rank)

    async def query_shards(
        self, shard_indices: Iterable[int], visitor_id: str, includes_data: bool = False
    ) -> list[ShardResponse]:
        query = _ShardQuery("", sorted(shard_indices), visitor_id, includes_data)
        try:
            return await self._query_owners(query)
        except ShardUnavailableError:
            await self._refresh_registry()
            return await self._query_owners(query)

    def _compute_shards(self, visitor_ids: Iterable[str]) -> set[int]:
        return {compute_shard_index(visitor_id, self.shard_count) for visitor_id in visitor_ids}

    async def _handle_query(self, request: Request) -> Response:
        try:
            query = msgspec.msgpack.decode(request.body, type=_ShardQuery)
            return Response(msgspec.msgpack.encode(await self._query_local_shards(query)))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UserError(f"body: {error}. Only nextclick's workers call this route.") from None
        except ShardUnavailableError:
            return Response(b"", status=409)

    async def _query_owners(self, query: _ShardQuery) -> list[ShardResponse]:
        indices_by_owner: dict[ProcessAddress, list[int]] = defaultdict(list)
        for index in query.shard_indices:
            if (owner := self._registry.get_owner(format_shard_key(index))) is None:
                raise ShardUnavailableError(f"no worker has acquired shard {index} yet")
            indices_by_owner[owner].append(index)
        queries = (
            self._query_owner(owner, _ShardQuery(owner.name, indices, query.visitor_id, query.includes_data))
            for owner, indices in indices_by_owner.items()
        )
        return [response for responses in await asyncio.gather(*queries) for response in responses]

    async def _query_owner(self, owner: ProcessAddress, query: _ShardQuery) -> list[ShardResponse]:
        if owner.name == self._handler.address.name:
            return await self._query_local_shards(query)
        try:
            response = await self._peers.client.post(
                owner.url + CONTEXT_PATH, content=msgspec.msgpack.encode(query)
            )
            return msgspec.msgpack.decode(response.raise_for_status().content, type=list[ShardResponse])
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else "no response"
            raise ShardUnavailableError(
                f"the shard owner at {owner.url} gave {cause}. If that one runs, check its token and kafka.advertise"
            ) from None

    async def _query_local_shards(self, query: _ShardQuery) -> list[ShardResponse]:
        """A revoked shard still responds, until its next owner announces itself."""
        handler, indices = self._handler, query.shard_indices
        if not handler.has_confirmed_ownership(indices):
            await self._refresh_registry()
        owners, shards = {self._registry.get_owner(format_shard_key(n)) for n in indices}, handler.shards
        if query.owner_name != handler.address.name or owners != {handler.address} or indices - shards.keys():
            raise ShardUnavailableError("its shard is moving")
        # Poll the lock: a blocking wait would stall the event loop for a whole batch.
        while not handler.lock.acquire(blocking=False):
            await asyncio.sleep(0.001)
        try:
            return [_build_response(shards[index].sessionizer, query) for index in indices]
        finally:
            handler.lock.release()

    async def _refresh_registry(self) -> None:
        refresh = self._refresh_executor.submit(self._registry.refresh, REGISTRY_TIMEOUT_SECONDS)
        with suppress(KafkaException, TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(refresh), REGISTRY_TIMEOUT_SECONDS)


def _build_response(sessionizer: Sessionizer, query: _ShardQuery) -> ShardResponse:
    visitor_id = query.visitor_id
    devices = [name for each in sessionizer.export_visitors([visitor_id]) for name in each.visitor.devices]
    response = ShardResponse(sessionizer.get_context(visitor_id), devices)
    if query.includes_data:
        response.linked_ids = sessionizer.get_linked_ids(visitor_id)
        response.data = sessionizer.get_visitor_data(visitor_id)
    return response
