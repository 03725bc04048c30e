import asyncio
import json
import subprocess
import sys
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextclick import UserError
from nextclick.http import bodies

VALUES = st.recursive(
    st.integers(-9, 99) | st.text('a"\\[]{},é ', max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text('"},', max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
# Serves PUT /catalog's limits, with the address space capped at 200 MiB above its size at start.
MEMORY_CAP_SCRIPT = """
import resource, socket, urllib.parse
from nextclick.http.application import Application
from nextclick.http.bodies import map_events
from nextclick.http.routing import Route
from nextclick.http.server import serve_in_thread
from nextclick.settings import HttpSettings
from nextclick_streams.mapping.mapper import EventMapper
from nextclick_streams.mapping.settings import InputSettings

def send_request(head, chunk, chunk_count, tail):
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)) as connection:
        connection.sendall(b"PUT /catalog HTTP/1.1\\r\\nhost: localhost\\r\\n" + head)
        for _ in range(chunk_count):
            connection.sendall(chunk)
        connection.sendall(tail)
        return connection.recv(100).split()[1].decode()

def send_body(start, element, end, megabytes=48):
    chunk = element * ((1 << 20) // len(element))
    length = len(start) + megabytes * len(chunk) + len(end)
    return send_request(b"content-length: %d\\r\\n\\r\\n" % length + start, chunk, megabytes, end)

settings, mapper = HttpSettings(port=0), EventMapper(InputSettings())
handler = lambda request: map_events(request.body, mapper.map_entries, 2_000_000)
route = Route("PUT", "/catalog", handler, max_body_bytes=512 << 20)
with serve_in_thread(Application(settings, [route]), settings) as url:
    send_body(b"[", b"0,", b"0]", 0)
    limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    print(send_request(b"x: ", b"x" * (1 << 20), 200, b"\\r\\n\\r\\n"))
    print(send_body(b"[", b"0,", b"0]"), send_body(b"[", b"{},", b"{}]"), send_body(b"[[", b"{},", b"{}]]"))
    print(send_body(b'{"a":[', b"{},", b"{}]}"))
"""


def split_in_windows(body):
    with patch.object(bodies, "MAX_EVENT_BYTES", 200):
        return asyncio.run(bodies.map_events(bytearray(body), lambda event: [json.loads(event)], 1000))[0]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(VALUES, max_size=5), st.sampled_from([",", " ,\n "]))
def test_windowed_parser_equals_json_loads(values, separator):
    body = json.dumps(values * 40, separators=(separator, ":"), ensure_ascii=False).encode()
    assert split_in_windows(b" " * 200 + body + b"\n") == values * 40


@pytest.mark.parametrize("ending", [b"", b"{}", b"]", b"{} {}]", b"{}]]", b'{"a": "' + b"x" * 500 + b'"}]'])
def test_truncated_or_malformed_large_array_is_rejected(ending):
    with pytest.raises(UserError, match="at byte"):
        split_in_windows(b"[" + b"{}," * 100 + ending)


def test_mapping_yields_to_other_requests(monkeypatch):
    monkeypatch.setattr(bodies, "TIME_SLICE_SECONDS", -1)

    async def map_two_bodies():
        calls = []
        await asyncio.gather(
            *(
                bodies.map_events(body, lambda event: calls.append(event) or [], 9)
                for body in (b"[1,2]", b"[3]")
            )
        )
        return calls

    assert asyncio.run(map_two_bodies()) == [b"1", b"3", b"2"]


@pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_AS and /proc")
def test_oversized_headers_and_bodies_are_rejected_under_a_memory_cap(monkeypatch):
    monkeypatch.delenv("NEXTCLICK_TOKEN", raising=False)
    result = subprocess.run([sys.executable, "-c", MEMORY_CAP_SCRIPT], capture_output=True, text=True)
    assert result.stdout.split() == ["431", "422", "422", "422", "422"], result.stderr
