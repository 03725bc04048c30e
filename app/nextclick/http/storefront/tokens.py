"""Signed visitor ids. A token is `ID.EXPIRY.SIGNATURE`: the hex HMAC-SHA256 of `ID.EXPIRY`, in epoch seconds."""

import hmac
import os
import secrets
import time

from nextclick.http.security import MIN_TOKEN_LENGTH
from nextclick_streams.errors import UserError

SECRET_VARIABLE = "NEXTCLICK_STOREFRONT_SECRET"
ANONYMOUS_PREFIX = "nc-"
ANONYMOUS_LIFETIME_SECONDS = 365 * 86_400


class InvalidTokenError(UserError):
    pass


def get_shop_secret() -> bytes | None:
    """Return the key with which the shop signs logged-in ids, or None if it has none."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if 0 < len(secret) < MIN_TOKEN_LENGTH:
        raise UserError(
            f"{SECRET_VARIABLE} is under {MIN_TOKEN_LENGTH} characters, so it can be guessed: "
            f"export {SECRET_VARIABLE}=$(openssl rand -hex 32)"
        )
    return secret.encode() or None


def create_anonymous_id() -> str:
    return ANONYMOUS_PREFIX + secrets.token_hex(16)


def sign_id(key: bytes, visitor_id: str, lifetime_seconds: int = ANONYMOUS_LIFETIME_SECONDS) -> str:
    message = f"{visitor_id}.{int(time.time()) + lifetime_seconds}"
    return f"{message}.{_compute_signature(key, message)}"


def verify_token(key: bytes, token: str, location: str) -> str:
    """Return the id in `token`, or raise `InvalidTokenError` with a message that starts with `location`."""
    message, _, signature = token.rpartition(".")
    visitor_id, _, expiry = message.rpartition(".")
    if not hmac.compare_digest(signature.lower().encode(), _compute_signature(key, message).encode()):
        raise InvalidTokenError(f"{location}: the token's signature is invalid")
    if not (visitor_id and expiry.isdecimal()):
        raise InvalidTokenError(
            f"{location}: the token is not ID.EXPIRY.SIGNATURE, with EXPIRY in whole seconds"
        )
    if int(expiry) < time.time():
        raise InvalidTokenError(f"{location}: the token has expired")
    return visitor_id


def _compute_signature(key: bytes, message: str) -> str:
    return hmac.digest(key, message.encode(), "sha256").hex()
