"""Posts drift alerts to a webhook as Slack messages, with at-least-once delivery.

The URL is a secret: it is read from the environment, and never written to settings, state or logs.
"""

import html
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from nextclick_miner.drift.alerts import Alert
from nextclick_miner.drift.formatting import format_details
from nextclick_streams.errors import UserError
from nextclick_streams.formats import decode_versioned

log = logging.getLogger(__name__)

URL_VARIABLE = "NEXTCLICK_WEBHOOK_URL"
FORMAT = 1
_MAX_PENDING = 1_000
# Slack truncates messages at 40,000 characters, and escaping expands a character to at most 5.
_MAX_TEXT_LENGTH = 7_000
_TIMEOUT_SECONDS = 10
_BAD_REQUEST = "status 400"
FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 300.0
# Slack's rate limit for a webhook.
MESSAGE_INTERVAL_SECONDS = 1.0
_MAX_RETRY_AFTER_SECONDS = 86_400.0


class _WebhookMessage(msgspec.Struct):
    """Contains no session id, so visitor deletion does not affect it."""

    id: str
    text: str


class _OutboxState(msgspec.Struct):
    format: int
    messages: list[_WebhookMessage]


class _NoRedirectHandler(HTTPRedirectHandler):
    """Rejects redirects: a redirected POST would become a GET without a body, and count as delivered."""

    def redirect_request(self, *_: object) -> None:
        return None


class Outbox:
    """Queue of unacknowledged alerts. `add_alerts` is a no-op unless the delivery thread is running."""

    def __init__(self) -> None:
        self._pending: deque[_WebhookMessage] = deque()
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._pending)

    def add_alerts(self, alerts: list[Alert]) -> None:
        if not alerts or self._sender is None:
            return
        with self._changed:
            self._pending += (
                _WebhookMessage(alert.id, "\n".join([alert.summary, *format_details(alert)]))
                for alert in alerts
            )
            while len(self._pending) > _MAX_PENDING:
                log.error("Too many alerts wait for the webhook; dropped %s", self._pending.popleft().id)
            self._changed.notify_all()

    @contextmanager
    def run_delivery_thread(self) -> Iterator[None]:
        """Deliver alerts in a background thread if the URL is set.

        Undelivered alerts persist until the next start.
        """
        if url := get_webhook_url():
            self._sender = threading.Thread(
                target=self._deliver_alerts, args=(url,), name="webhook", daemon=True
            )
            self._sender.start()
        try:
            yield
        finally:
            with self._changed:
                self._sender = None
                self._changed.notify_all()

    def dump_state(self) -> bytes:
        with self._changed:
            return msgspec.json.encode(_OutboxState(FORMAT, list(self._pending)))

    def load_state(self, data: bytes) -> None:
        self._pending = deque(decode_versioned(data, _OutboxState, FORMAT, "The webhook's outbox").messages)

    def _deliver_alerts(self, url: str) -> None:
        def is_stopped() -> bool:
            return self._sender is not threading.current_thread()

        retry_seconds = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_stopped() or self._pending)
                if is_stopped():
                    return
                alert = self._pending[0]
            failure, retry_after_seconds = _post_alert(url, alert)
            delay = max(MESSAGE_INTERVAL_SECONDS, retry_seconds if failure else 0, retry_after_seconds)
            with self._changed:
                if alert in self._pending and failure in (None, _BAD_REQUEST):
                    self._pending.remove(alert)
                    # Requeue at the tail, so that a permanently rejected alert does not block the others.
                    self._pending += [alert] if failure else []
                if failure:
                    log.warning(
                        "The webhook did not take alert %s (%s); next try in %.0f s",
                        alert.id,
                        failure,
                        delay,
                    )
                self._changed.wait_for(is_stopped, delay)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS) if failure else FIRST_RETRY_SECONDS


def get_webhook_url() -> str | None:
    if not (text := os.environ.get(URL_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if (url := urlsplit(text)).scheme in ("http", "https") and url.hostname and not url.username:
            return text
    raise UserError(
        f"{URL_VARIABLE} must be like https://HOST/PATH, without a user name; correct or unset it"
    )


def _post_alert(url: str, alert: _WebhookMessage) -> tuple[str | None, float]:
    """POST `alert` to `url`. Return the error, which never contains the URL, and the seconds of `Retry-After`."""
    # Escape and disable markup: otherwise a category named <!channel> is a mention, and *new* is bold.
    text = html.escape(alert.text[:_MAX_TEXT_LENGTH], quote=False)
    body = msgspec.json.encode({"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False})
    headers = {"Content-Type": "application/json", "User-Agent": "nextclick", "Idempotency-Key": alert.id}
    try:
        build_opener(_NoRedirectHandler).open(Request(url, body, headers), timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        return f"status {error.code}", _parse_retry_after(error.headers.get("Retry-After", ""))
    except (OSError, HTTPException, ValueError) as error:
        return type(getattr(error, "reason", error)).__name__, 0.0
    return None, 0.0


def _parse_retry_after(text: str) -> float:
    """Return the seconds in `text`, a number or an HTTP date. Return 0 if it is neither."""
    try:
        seconds = (
            int(text) if text.strip().isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
        )
    except ValueError, OverflowError:
        return 0.0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS)
