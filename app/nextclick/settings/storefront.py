"""The `[storefront]` settings: the public routes that a shop's pages call."""

import ipaddress
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from nextclick_streams.errors import UserError

_DEFAULT_PORTS = {"http": 80, "https": 443}


class StorefrontSettings(Struct, frozen=True, kw_only=True):
    # The routes are disabled while this is empty.
    origins: tuple[str, ...] = ()
    # None exposes every configured placement.
    placements: tuple[str, ...] | None = None
    # Per client address and worker.
    requests_per_minute: Annotated[int, Meta(ge=1)] = 600
    # Addresses or CIDR networks whose X-Forwarded-For header is trusted.
    trusted_proxies: tuple[str, ...] = ("127.0.0.0/8", "::1")

    def __post_init__(self) -> None:
        force_setattr(self, "origins", tuple(map(_normalize_origin, self.origins)))
        for network in self.trusted_proxies:
            try:
                ipaddress.ip_network(network, strict=False)
            except ValueError:
                raise UserError(
                    f"storefront.trusted_proxies has {network!r}; write an address or a network like 10.0.0.0/8"
                ) from None


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser serialises it in the Origin header."""
    try:
        url = urlsplit(origin.lower().removesuffix("/"))
        host, port = (url.hostname or "").encode("idna").decode(), url.port
        if url.scheme in _DEFAULT_PORTS and host and "*" not in host and url.geturl().endswith(url.netloc):
            port_suffix = "" if port in (None, _DEFAULT_PORTS[url.scheme]) else f":{port}"
            return f"{url.scheme}://{f'[{host}]' if ':' in host else host}{port_suffix}"
    except ValueError:
        pass
    raise UserError(
        f"storefront.origins has {origin!r}; write a scheme and a host without a path or a wildcard, "
        "like https://shop.example"
    )
