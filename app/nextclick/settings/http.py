"""Settings of the HTTP server."""

from typing import Annotated

from msgspec import Meta, Struct


class HttpSettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    token: str | None = None

    def __repr__(self) -> str:
        return f"HttpSettings(host={self.host!r}, port={self.port})"
