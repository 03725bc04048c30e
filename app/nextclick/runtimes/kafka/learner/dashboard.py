"""What a learning process serves over HTTP: the state that it owns. Other requests are forwarded to the owner."""

import asyncio

import msgspec

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.dashboard.view import DashboardView
from nextclick.http.peers import RemoteOwnerError
from nextclick.http.routing import Request, Route
from nextclick.roles.report import VisitorDeletion
from nextclick.roles.visitor_data import VisitorData
from nextclick.runtimes.kafka.cluster.registry import (
    LEARNER,
    LEARNER_DATA_PATH,
    ClusterRegistry,
    ProcessAddress,
    format_attribute_key,
    format_shard_key,
)
from nextclick.runtimes.kafka.learner.active_learner import ActiveLearner
from nextclick.runtimes.kafka.learner.active_miner import ActiveMiner
from nextclick.settings import Settings
from nextclick_streams.errors import UserError


class LearnerDashboard:
    def __init__(self, settings: Settings, registry: ClusterRegistry, address: ProcessAddress) -> None:
        self.learner: ActiveLearner | None = None
        self.miner: ActiveMiner | None = None
        self.peer_routes = [Route("POST", LEARNER_DATA_PATH, self._get_visitor_data)]
        self._settings, self._registry, self._address = settings, registry, address

    def get_view(self, attribute: str) -> DashboardView:
        active, miner = self.learner, self.miner
        if miner and attribute in miner.attributes:
            return DashboardView(self._settings, miner.lock, miner.attributes[attribute].learner, "")
        if attribute in (slot.attribute for slot in (self._registry.slots or {}).values()):
            raise RemoteOwnerError(self._get_remote_url(format_attribute_key(attribute)), "miner")
        if active is None:
            raise RemoteOwnerError(self._get_remote_url(LEARNER), "learner")
        with active.lock:
            served = active.versions.get_serving_version() or active.learner.version
            attributes = [slot.attribute for slot in active.remote.slots.values()]
            return DashboardView(
                self._settings,
                active.lock,
                active.learner,
                served.label,
                attributes,
                list(active.remote.alerts),
            )

    def get_worker_url(self) -> str | None:
        owner = self._registry.get_owner(format_shard_key(0))
        return owner.url if owner else None

    def _get_remote_url(self, key: str) -> str | None:
        owner = self._registry.get_owner(key)
        return owner.url if owner and owner != self._address else None

    async def _get_visitor_data(self, request: Request) -> VisitorData:
        try:
            ids = msgspec.json.decode(request.body, type=VisitorDeletion)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UserError(f"body: {error}. Only nextclick's workers call this route.") from None
        if (active := self.learner) is None:
            raise BackendUnavailableError("This process does not run the active learner.")

        def read_visitor_data() -> VisitorData:
            with active.lock:
                return active.learner.get_visitor_data(ids)

        return await asyncio.to_thread(read_visitor_data)
