"""Authentication and cross-site request checks for every route that is not public."""

import base64
import binascii
import hmac
import ipaddress
import os
from functools import lru_cache
from urllib.parse import urlsplit

from nextclick.http.routing import HttpError, Request
from nextclick.settings import HttpSettings
from nextclick_streams.errors import UserError

MIN_TOKEN_LENGTH = 16
_TOKEN_COMMAND = "export NEXTCLICK_TOKEN=$(openssl rand -hex 24)"

Headers = dict[bytes, bytes]


def get_token(settings: HttpSettings) -> str:
    return (os.environ.get("NEXTCLICK_TOKEN") or settings.token or "").strip()


def check_exposure(settings: HttpSettings) -> None:
    token = get_token(settings)
    if token and len(token) < MIN_TOKEN_LENGTH:
        raise UserError(
            f"The token is under {MIN_TOKEN_LENGTH} characters, so it can be guessed: {_TOKEN_COMMAND}"
        )
    if not token and not _is_loopback(settings.host):
        raise UserError(
            f"Other machines could reach --host {settings.host!r}, so it needs a token: {_TOKEN_COMMAND}"
        )


class AccessControl:
    def __init__(self, settings: HttpSettings) -> None:
        check_exposure(settings)
        self._token = get_token(settings).encode()

    def authorize_request(self, request: Request) -> None:
        """Raise `HttpError` unless `request` may use the routes that need the token."""
        headers = request.headers
        if not self._token:
            # DNS rebinding passes the same-origin check, but the Host header still holds the foreign name.
            if not _is_loopback_host_header(headers.get(b"host", b"")):
                raise HttpError(
                    403, "Without a token, only localhost is served; set NEXTCLICK_TOKEN to use a name."
                )
            # A reverse proxy for the storefront would otherwise publish every route.
            if b"x-forwarded-for" in headers or b"forwarded" in headers:
                raise HttpError(403, "Without a token, proxied requests are rejected; set NEXTCLICK_TOKEN.")
        if _is_cross_site(request.method, headers):
            raise HttpError(403, "Pages of other sites may not call this route; call it from your backend.")
        if self._token and not hmac.compare_digest(_parse_authorization_token(headers), self._token):
            raise HttpError(
                401,
                "Send the token as 'Authorization: Bearer TOKEN', or as the password in a browser.",
                {"www-authenticate": 'Basic realm="nextclick", charset="UTF-8"'},
            )


@lru_cache(64)
def _is_loopback_host_header(header: bytes) -> bool:
    try:
        return _is_loopback(urlsplit(f"//{header.decode('latin-1')}").hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_cross_site(method: str, headers: Headers) -> bool:
    if (site := headers.get(b"sec-fetch-site")) is not None:
        is_navigation = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_navigation
    # Browsers omit Sec-Fetch-Site on non-loopback plain HTTP, but send Origin with every write.
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


def _parse_authorization_token(headers: Headers) -> bytes:
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
