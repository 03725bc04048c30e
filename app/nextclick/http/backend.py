"""The runtime interface that the HTTP API depends on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from nextclick.settings import Settings
from nextclick_streams.events import CatalogEntry, Click, Context, Recommendation
from nextclick_streams.status import RoleStatus

if TYPE_CHECKING:
    from nextclick.roles.visitor_data import VisitorData
    from nextclick.roles.worker import Worker
    from nextclick.serving.rule_changes import RuleChange


class BackendUnavailableError(Exception):
    """The runtime is temporarily unavailable. The message gives the cause, and the client may retry."""


class Backend(Protocol):
    """A runtime behind the API. Its coroutines run on the server's event loop and must not block it."""

    @property
    def settings(self) -> Settings: ...

    @property
    def worker(self) -> Worker: ...

    async def get_context(self, visitor_id: str) -> Context:
        """Return the open session and history of `visitor_id`, or an empty context if unavailable."""

    async def post_clicks(self, clicks: list[Click]) -> list[Recommendation]:
        """Store `clicks` durably, then return a recommendation for each non-duplicate click."""

    async def post_entries(self, entries: list[CatalogEntry]) -> None:
        """Return once `entries` are stored durably and applied to `worker`."""

    async def delete_visitor(self, visitor_id: str) -> int:
        """Delete the data of `visitor_id`, and return its session count."""

    async def get_visitor_data(self, visitor_id: str) -> VisitorData:
        """Return all stored data of `visitor_id` and its linked ids."""

    async def post_rule_change(self, change: RuleChange) -> None:
        """Return once `change` is stored durably and applied to `worker`."""

    def get_signing_key(self) -> bytes:
        """Return the secret that signs anonymous visitor ids. It is equal on all workers and across restarts."""

    def get_statuses(self) -> Mapping[str, RoleStatus]:
        """Return the status of each role of this process and its children. Called in a thread."""

    def get_learner_url(self, attribute: str) -> str | None:
        """Return the URL of the process that mines `attribute`, or else of the learner. None if neither runs."""
