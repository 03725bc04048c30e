"""HTTP client for the system's other processes, which use the same authentication."""

from functools import cached_property
from typing import TYPE_CHECKING

from nextclick.http.backend import BackendUnavailableError
from nextclick.http.routing import JSON, Request, Response
from nextclick.http.security import get_token
from nextclick.settings import HttpSettings

if TYPE_CHECKING:
    import httpx

HOPS_HEADER = b"x-nextclick-hops"
# The longest route: worker, learner's parent process, its child, and the same two hops for a miner.
MAX_HOPS = 4
FORWARD_TIMEOUT_SECONDS = 60


class RemoteOwnerError(Exception):
    """The request must be forwarded to the process that runs `role`. `url` is None if none is active."""

    def __init__(self, url: str | None, role: str) -> None:
        self.url, self.role = url, role


class PeerClient:
    def __init__(self, settings: HttpSettings) -> None:
        self._token = get_token(settings)

    @cached_property
    def client(self) -> httpx.AsyncClient:
        """Created on first use, to keep its import and its TLS context out of the server's start-up."""
        import httpx

        headers = {b"authorization": f"Bearer {self._token}".encode()} if self._token else {}
        # Ignore proxy environment variables: a proxy must never receive the token or a visitor id.
        return httpx.AsyncClient(headers=headers, trust_env=False)

    async def forward_request(self, request: Request, url: str | None, role: str) -> Response:
        """Forward an authorised `request` to `url`. `role` names the target in error messages."""
        import httpx

        hops = request.headers.get(HOPS_HEADER, b"")
        if url is None or len(hops) >= MAX_HOPS:
            raise BackendUnavailableError(f"This comes from the {role}, and none is active yet")
        try:
            response = await self.client.request(
                request.method,
                httpx.URL(url, path=request.path, query=request.query.encode() or None),
                content=bytes(request.body),
                headers={
                    HOPS_HEADER: hops + b"+",
                    b"content-type": request.headers.get(b"content-type", b""),
                },
                timeout=httpx.Timeout(FORWARD_TIMEOUT_SECONDS, connect=1),
            )
        except httpx.HTTPError, httpx.InvalidURL:
            raise BackendUnavailableError(
                f"This comes from the {role}, which does not respond at {url}. "
                "Check its log and, on Kafka, kafka.advertise"
            ) from None
        headers = {"retry-after": "1"} if response.status_code == 503 else None
        return Response(
            response.content, response.status_code, response.headers.get("content-type", JSON), headers
        )
