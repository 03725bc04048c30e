"""Tests Confluent's client and deserializers against a mock registry on loopback."""

import base64
import io
import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import UUID

import fastavro
import pytest

from nextclick_streams.errors import UserError
from nextclick_streams.events import CatalogEntry, Click
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.registry import CREDENTIALS_VARIABLE, RegistryUnavailable, prepend_schema_id

T = 1_700_000_000_000
CLICK = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "visitor_id", "type": ["null", "string"]},
        {"name": "item_id", "type": "long"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}
KEY = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}
GUID = UUID(int=7)
SCHEMAS = {
    str(GUID): {"schema": json.dumps(CLICK)},
    "1": {"schema": json.dumps(CLICK)},
    "2": {"schemaType": "JSON", "schema": json.dumps({"type": "object", "required": ["item_id"]})},
    "3": {"schemaType": "PROTOBUF", "schema": 'syntax = "proto3";'},
    "4": {"schema": json.dumps(KEY)},
}


class MockRegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.logins.append(self.headers["Authorization"])
        status, body = 404, {"error_code": 40403, "message": "Schema not found"}
        if self.server.down:
            status, body = 503, {"error_code": 50003, "message": "No leader"}
        elif schema := SCHEMAS.get(self.path.partition("?")[0].rpartition("/")[2]):
            status, body = 200, schema
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"Not Found" if "/404" in self.path else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with HTTPServer(("127.0.0.1", 0), MockRegistryHandler) as server:
        server.down, server.logins = False, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def mapper(registry):
    return EventMapper(InputSettings(schema_registry=f"http://127.0.0.1:{registry.server_port}"))


def frame_payload(schema_id, payload):
    return b"\0" + schema_id.to_bytes(4) + payload


def encode_avro(schema_id, schema, record):
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, record)
    return frame_payload(schema_id, payload.getvalue())


AVRO_CLICK = encode_avro(
    1, CLICK, {"visitor_id": "v", "item_id": 7, "timestamp": datetime.fromtimestamp(T / 1000, UTC)}
)
JSON_CLICK = json.dumps({"visitor_id": "v", "item_id": "7", "timestamp": T}).encode()


def test_mapper_decodes_mixed_avro_json_schema_and_plain_json(mapper, registry):
    for raw in (AVRO_CLICK, frame_payload(2, JSON_CLICK), JSON_CLICK) * 2:
        assert mapper.map_clicks(raw, T) == [Click("7", T, "v")]
    assert len(registry.logins) == 2


def test_mapper_decodes_avro_tombstone_key(mapper):
    assert mapper.map_entries(None, encode_avro(4, KEY, {"id": 7})) == [
        CatalogEntry("7", available=False, deleted=True)
    ]


@pytest.mark.parametrize(
    "raw",
    [
        AVRO_CLICK[:-3],
        frame_payload(2, b"{}"),
        frame_payload(3, b"x"),
        *(frame_payload(n, b"x") for n in (99, 404)),
    ],
)
def test_undecodable_message_is_rejected(mapper, raw):
    with pytest.raises(Rejected, match="schema"):
        mapper.map_clicks(raw, T)


def test_schema_id_beyond_int32_is_rejected_without_request(mapper, registry):
    with pytest.raises(Rejected, match="no schema 2147483648"):
        mapper.map_clicks(frame_payload(2**31, b"x"), T)
    assert not registry.logins


@pytest.mark.parametrize("framing", [frame_payload(1, b""), b"\1" + GUID.bytes])
def test_schema_id_in_header_is_decoded(mapper, framing):
    value = prepend_schema_id(AVRO_CLICK[5:], [("trace", b"x"), ("__value_schema_id", framing)])
    assert mapper.map_clicks(value, T) == [Click("7", T, "v")]
    assert prepend_schema_id(None, [("__value_schema_id", framing)]) is None


def test_registry_outage_raises_retriable_error(mapper, registry):
    registry.down = True
    with pytest.raises(RegistryUnavailable):
        mapper.map_clicks(AVRO_CLICK, T)
    registry.down = False
    assert mapper.map_clicks(AVRO_CLICK, T) == [Click("7", T, "v")]


def test_credentials_are_read_only_from_environment(mapper, registry, monkeypatch):
    monkeypatch.setenv(CREDENTIALS_VARIABLE, "ann:example")
    mapper.map_clicks(AVRO_CLICK, T)
    assert registry.logins == [f"Basic {base64.b64encode(b'ann:example').decode()}"]
    with pytest.raises(UserError, match=CREDENTIALS_VARIABLE) as caught:
        EventMapper(InputSettings(schema_registry=f"http://ann:example@127.0.0.1:{registry.server_port}"))
    assert "example" not in str(caught.value)
