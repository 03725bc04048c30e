"""Identifies a client behind trusted proxies, and limits its request rate."""

import ipaddress
import logging
import re
from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache

log = logging.getLogger("nextclick.http")

MAX_CLIENTS = 100_000
# Some proxies append the port: "192.0.2.1:443" or "[2001:db8::1]:443".
_ADDRESS_WITH_PORT = re.compile(r"([\d.]+):\d+|\[(.+)\](?::\d+)?")


class ClientResolver:
    def __init__(self, trusted_proxies: Iterable[str]) -> None:
        self._networks = [ipaddress.ip_network(network, strict=False) for network in trusted_proxies]
        self._classify_address = lru_cache(4096)(self._parse_address)
        self._has_warned = False

    def get_client_key(self, peer_address: str, forwarded_for: bytes) -> str:
        """Return the nearest address that is no trusted proxy. A client controls all entries to its left."""
        key, is_trusted = self._classify_address(peer_address)
        if forwarded_for and not is_trusted and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Ignoring X-Forwarded-For from %s. If that is your proxy, add it to storefront.trusted_proxies, "
                "or all visitors share one rate limit.",
                peer_address,
            )
        hops = forwarded_for.decode("latin-1").split(",") if forwarded_for else []
        while is_trusted and hops:
            key, is_trusted = self._classify_address(hops.pop().strip()[:64])
        return key

    def _parse_address(self, text: str) -> tuple[str, bool]:
        """Return the rate limit key of the address `text`, and whether it is a trusted proxy."""
        match = _ADDRESS_WITH_PORT.fullmatch(text)
        try:
            address = ipaddress.ip_address(match[1] or match[2] if match else text)
        except ValueError:
            return "unknown", False
        address = getattr(address, "ipv4_mapped", None) or address
        # One subscriber has a whole IPv6 /64 network.
        key = address if address.version == 4 else ipaddress.ip_network((int(address) >> 64 << 64, 64))
        return str(key), any(address in network for network in self._networks)


class RateLimiter:
    """A token bucket per client, which holds one minute's allowance."""

    def __init__(self, requests_per_minute: int) -> None:
        self._interval_seconds = 60 / requests_per_minute
        # The time at which each client's bucket is full again, least recently used first.
        self._refill_times: OrderedDict[str, float] = OrderedDict()

    def consume_tokens(self, client_key: str, token_count: int, now: float) -> float:
        """Return 0 and consume `token_count` tokens, or else the seconds until the client has enough."""
        refill_time = max(self._refill_times.pop(client_key, now), now)
        cost_seconds = token_count * self._interval_seconds
        wait_seconds = max(round(refill_time + cost_seconds - now - 60, 6), 0)
        self._refill_times[client_key] = refill_time if wait_seconds else refill_time + cost_seconds
        if len(self._refill_times) > MAX_CLIENTS:
            self._refill_times.popitem(last=False)
        return wait_seconds
