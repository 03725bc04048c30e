import json
import queue
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nextclick.catalog.catalog import Catalog
from nextclick.learning import webhook
from nextclick.learning.mining import MiningStage
from nextclick.learning.webhook import URL_VARIABLE, Outbox
from nextclick.settings import Settings
from nextclick_miner.drift.alerts import Alert
from nextclick_miner.storage.store import PatternStore
from nextclick_streams.errors import UserError

SECRET = "T000-very-secret"


def make_alert(id_, summary="It rose."):
    times = {"timestamp": 0, "start": 0}
    return Alert(
        id=id_,
        kind="value",
        direction="up",
        before=0.1,
        after=0.2,
        summary=summary,
        examples=["s-7"],
        **times,
    )


@pytest.fixture
def webhook_server(monkeypatch):
    """Yield a local server that records each POST, and blocks until `statuses` has a status to respond with."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.put((self.headers["Idempotency-Key"], body))
            self.send_response(server.statuses.get(timeout=60))
            server.times.append(time.monotonic())
            self.send_header("Retry-After", server.retry_after)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.statuses = queue.Queue(), queue.Queue()
    server.times, server.retry_after = [], ""
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/services/{SECRET}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(webhook, "MESSAGE_INTERVAL_SECONDS", 0.001)
    yield server
    server.shutdown()
    server.server_close()


def respond_with_statuses(receiver, *statuses):
    """Queue `statuses`, and return the idempotency keys and bodies of the requests that received them."""
    for status in statuses:
        receiver.statuses.put(status)
    return zip(*(receiver.posts.get(timeout=60) for _ in statuses), strict=True)


def test_alert_is_posted_as_slack_message_with_escaped_text(webhook_server):
    with (outbox := Outbox()).run_delivery_thread():
        outbox.add_alerts([make_alert("a", "The category <!channel> & *co* rose.")])
        _, [body] = respond_with_statuses(webhook_server, 200)
    assert body["text"].startswith("The category &lt;!channel&gt; &amp; *co* rose.\nSince about 1970")
    assert body["mrkdwn"] is False and "s-7" not in json.dumps(body)


def test_failed_deliveries_are_retried_in_order_without_logging_url(webhook_server, caplog):
    with caplog.at_level("DEBUG"), (outbox := Outbox()).run_delivery_thread():
        outbox.add_alerts([make_alert("a"), make_alert("b"), make_alert("c")])
        ids, _ = respond_with_statuses(webhook_server, 500, 429, 302, 200, 400, 200, 200)
    assert "".join(ids) == "aaaabcb"
    assert "status 429" in caplog.text and SECRET not in caplog.text and "127.0.0.1" not in caplog.text


def test_messages_are_spaced_by_the_message_interval(webhook_server, monkeypatch):
    monkeypatch.setattr(webhook, "MESSAGE_INTERVAL_SECONDS", 0.3)
    with (outbox := Outbox()).run_delivery_thread():
        outbox.add_alerts([make_alert("a"), make_alert("b")])
        list(respond_with_statuses(webhook_server, 200, 200))
        assert time.monotonic() - webhook_server.times[0] >= 0.3


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_waits_for_retry_after(webhook_server, as_date):
    started = time.monotonic()
    webhook_server.retry_after = formatdate(time.time() + 2, usegmt=True) if as_date else "1"
    with (outbox := Outbox()).run_delivery_thread():
        outbox.add_alerts([make_alert("a")])
        ids, _ = respond_with_statuses(webhook_server, 429, 200)
    assert ids == ("a", "a") and time.monotonic() - started >= 1


def test_blocked_delivery_does_not_block_commit_and_resumes_after_restart(webhook_server, tmp_path):
    store = PatternStore(tmp_path)
    mining = MiningStage(Settings(), Catalog(), store)
    with mining.outbox.run_delivery_thread():
        mining.outbox.add_alerts([make_alert("a")])
        webhook_server.posts.get(timeout=60)
        mining.outbox.add_alerts([make_alert("b")])
        mining.commit_state({})
    webhook_server.statuses.put(503)
    assert not any(SECRET.encode() in data or b"s-7" in data for _, data in store.iter_blobs(""))
    with MiningStage(Settings(), Catalog(), store).outbox.run_delivery_thread():
        assert list(next(respond_with_statuses(webhook_server, 200, 200))) == ["a", "b"]
    store.close()


def test_outbox_stays_empty_without_url_or_delivery_thread(monkeypatch):
    outbox = Outbox()
    outbox.add_alerts([make_alert("a")])
    monkeypatch.delenv(URL_VARIABLE, raising=False)
    with outbox.run_delivery_thread():
        outbox.add_alerts([make_alert("b")])
    assert len(outbox) == 0


@pytest.mark.parametrize("url", [f"hooks/{SECRET}", f"file:///{SECRET}", f"https://[{SECRET}"])
def test_invalid_url_is_rejected_without_being_disclosed(monkeypatch, url):
    monkeypatch.setenv(URL_VARIABLE, url)
    with pytest.raises(UserError, match=URL_VARIABLE) as error:
        webhook.get_webhook_url()
    assert SECRET not in str(error.value)
