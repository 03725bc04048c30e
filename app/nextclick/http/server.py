"""Listens on a socket, and serves an `Application` from a thread."""

import asyncio
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nextclick.http.application import Application
from nextclick.http.protocol import MAX_CONNECTIONS, ConnectionPool, HttpConnection
from nextclick.http.security import check_exposure
from nextclick.settings import HttpSettings
from nextclick_streams.errors import UserError

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

__all__ = ["check_exposure", "create_listener", "serve_in_thread"]

TICK_SECONDS = 0.25
SHUTDOWN_TIMEOUT_SECONDS = 5


def create_listener(settings: HttpSettings) -> socket.socket:
    """Bind a socket to `settings.host` and `settings.port`. Port 0 selects a free port."""
    check_exposure(settings)
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=MAX_CONNECTIONS
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}; "
            "choose another --port or --host"
        ) from None
    # Accepted sockets inherit this. Without it, Nagle's algorithm delays each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_in_thread(
    application: Application, settings: HttpSettings, listener: socket.socket | None = None
) -> Iterator[str]:
    """Serve `application` until the context exits, and yield its URL."""
    with listener or create_listener(settings) as server_socket:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url, stop = f"http://{host}:{server_socket.getsockname()[1]}", threading.Event()
        thread = threading.Thread(
            target=lambda: asyncio.run(_serve(application, server_socket, stop), loop_factory=new_event_loop),
            name="http",
            daemon=True,
        )
        thread.start()
        try:
            yield url
        finally:
            stop.set()
            # A handler that is blocked in a thread must not prevent the process from stopping.
            thread.join(SHUTDOWN_TIMEOUT_SECONDS + 1)


async def _serve(application: Application, listener: socket.socket, stop: threading.Event) -> None:
    loop, pool = asyncio.get_running_loop(), ConnectionPool(application)
    server = await loop.create_server(lambda: HttpConnection(pool), sock=listener, backlog=MAX_CONNECTIONS)
    while not stop.is_set():
        await asyncio.sleep(TICK_SECONDS)
        pool.advance_timeouts(TICK_SECONDS)
    server.close()
    deadline = loop.time() + SHUTDOWN_TIMEOUT_SECONDS
    while (pool.connections or pool.active_request_count) and loop.time() < deadline:
        for connection in list(pool.connections):
            connection.shut_down()
        await asyncio.sleep(0.01)
    for connection in list(pool.connections):
        connection.drop("shutdown")
