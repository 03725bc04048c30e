"""Access and erasure requests, which span the shards and the learner."""

import asyncio
from collections.abc import Callable
from typing import Any

import httpx
import msgspec

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.peers import PeerClient
from nextclick.http.routing import Request, Response, Route
from nextclick.roles.report import VisitorDeletion
from nextclick.roles.visitor_data import VisitorData
from nextclick.runtimes.kafka.cluster.registry import LEARNER, LEARNER_DATA_PATH, ClusterRegistry
from nextclick.runtimes.kafka.worker.handler import DeletionReply
from nextclick.runtimes.kafka.worker.request_producer import RequestProducer, wait_until
from nextclick.runtimes.kafka.worker.shard_client import ShardClient, ShardResponse, ShardUnavailableError
from nextclick_streams.kafka.cluster import Cluster

TIMEOUT_SECONDS = 30.0
# The longest chain of links: a device, its user, and the user's other devices.
MAX_LINK_DEPTH = 3


class VisitorRequests:
    def __init__(
        self,
        cluster: Cluster,
        registry: ClusterRegistry,
        producer: RequestProducer,
        shards: ShardClient,
        peers: PeerClient,
        get_learner_url: Callable[[], str | None],
    ) -> None:
        # For a worker whose learner is a child process, which other machines cannot reach.
        self.route = Route("POST", LEARNER_DATA_PATH, self._forward_to_learner)
        self._topic, self._registry, self._producer = cluster.topics.forget, registry, producer
        self._shards, self._peers, self._get_learner_url = shards, peers, get_learner_url

    async def delete_visitor(self, visitor_id: str) -> int:
        """Return the session count once every shard and store has erased `visitor_id` and its linked ids.

        The request is durable before any of them acts, so the erasure also completes after a timeout.
        """
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                pending = "a worker"
                end_offset, replies = await self._request_deletion(visitor_id)
                # The shards append the linked ids to the topic, so the replies to a later request confirm them.
                for _ in range(MAX_LINK_DEPTH - 1 if any(each.has_linked_ids for each in replies) else 0):
                    end_offset = (await self._request_deletion(visitor_id))[0]
                pending = "the learner or a miner"
                await wait_until(lambda: self._registry.is_erased(end_offset))
        except TimeoutError:
            raise BackendUnavailableError(
                f"The erasure is recorded, but {pending} has not confirmed it after {TIMEOUT_SECONDS:g} s. "
                "It completes once that role runs and has caught up; repeat the request to confirm it."
            ) from None
        return sum(reply.session_count for reply in replies)

    async def get_visitor_data(self, visitor_id: str) -> VisitorData:
        responses: list[ShardResponse] = []
        visitor_ids = [visitor_id]
        try:
            for name in visitor_ids:  # grows with each newly found link
                found = await self._shards.query_shards(range(self._shards.shard_count), name, True)
                responses += found
                visitor_ids += sorted(
                    {linked for each in found for linked in each.linked_ids} - {*visitor_ids}
                )
        except ShardUnavailableError as error:
            raise BackendUnavailableError(f"The visitor's data would be incomplete: {error}.") from None
        data = _merge_shard_data(responses)
        if self._registry.get_owner(LEARNER):
            session_ids = [name for visitor in data.visitors for name in visitor["session_ids"]]
            ids = VisitorDeletion(
                visitor_ids, session_ids + [session["session_id"] for session in data.sessions]
            )
            learned = msgspec.json.decode(
                await self._query_learner(msgspec.json.encode(ids)), type=VisitorData
            )
            data.experiments, data.alerts = learned.experiments, learned.alerts
        return data

    async def _request_deletion(self, visitor_id: str) -> tuple[int, list[DeletionReply]]:
        """Return the offset after a new request for `visitor_id`, and the replies of all shards to it."""
        with self._producer.expect_replies() as collector:
            message = visitor_id.encode(), collector.get_reply_key(0), ""
            ends = await self._producer.send_messages(self._topic, [message])

            def decode_replies() -> list[DeletionReply]:
                return [
                    msgspec.json.decode(data or b"", type=DeletionReply) for _, data in collector.received
                ]

            await wait_until(
                lambda: (
                    len({n for each in decode_replies() for n in each.shard_indices})
                    == self._shards.shard_count
                )
            )
            return ends[0], decode_replies()

    async def _forward_to_learner(self, request: Request) -> Response:
        if self._registry.get_owner(LEARNER) != self._shards.address:
            raise BackendUnavailableError("This process does not run the active learner.")
        return Response(await self._query_learner(bytes(request.body)))

    async def _query_learner(self, body: bytes) -> bytes:
        url = self._get_learner_url()
        try:
            response = await self._peers.client.post(
                f"{url}{LEARNER_DATA_PATH}", content=body, timeout=TIMEOUT_SECONDS
            )
            return response.raise_for_status().content
        except httpx.HTTPError:
            raise BackendUnavailableError(
                f"The visitor's data would be incomplete: the learner at {url} does not respond."
            ) from None


def _merge_shard_data(responses: list[ShardResponse]) -> VisitorData:
    """Concatenate the shards' lists without duplicates. Of a user's replicated records, keep the most complete."""
    merged: dict[str, dict[bytes, dict[str, Any]]] = {}
    for response in responses:
        for name, rows in response.data.items():
            merged.setdefault(name, {}).update((msgspec.json.encode(row), row) for row in rows)
    by_size = sorted(merged["visitors"].items(), key=lambda pair: len(pair[0]))
    visitors = {row["id"]: row for _, row in by_size}
    return VisitorData(
        list(visitors.values()), list(merged["sessions"].values()), list(merged["orders"].values())
    )
