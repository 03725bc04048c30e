"""Decodes Confluent Schema Registry framing: a magic byte, a schema id or GUID, then Avro or JSON."""

import os
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.values import Rejected

# Not a setting, because settings are stored and printed.
CREDENTIALS_VARIABLE = "NEXTCLICK_REGISTRY_AUTH"
# The length of the framing by its magic byte: 0 precedes a 4-byte id, and 1 a 16-byte GUID.
_FRAMING_BYTES = {0: 5, 1: 17}
_MAX_SCHEMA_ID = 2**31 - 1
_TIMEOUT_SECONDS = 10


class RegistryUnavailable(UserError):
    """A registry failure. The message must be retried, not rejected."""


def is_framed(raw: bytes) -> bool:
    return bool(raw) and len(raw) > _FRAMING_BYTES.get(raw[0], len(raw))


def prepend_schema_id(
    data: bytes | None, headers: Iterable[tuple[str, Any]] | None, header_name: str = "__value_schema_id"
) -> bytes | None:
    """Return the message value or key `data` with the framing that its producer wrote to a header, if any."""
    framing = dict(headers).get(header_name) if headers else None
    return framing + data if framing and data is not None else data


class RegistryDecoder:
    def __init__(self, url: str | None) -> None:
        if url and (not url.startswith(("http://", "https://")) or "@" in urlsplit(url).netloc):
            raise UserError(
                "input.schema_registry: write an http:// or https:// address without a password. "
                f"Put USER:PASSWORD in the environment variable {CREDENTIALS_VARIABLE}."
            )
        self._url = url
        self.is_configured = bool(url)
        self._client: Any = None
        self._deserializers: dict[int | str, Callable[..., Any]] = {}

    def decode_message(self, raw: bytes) -> Any:
        if not self._url:
            raise Rejected(
                "the message starts like Schema Registry framing; set input.schema_registry to read it",
                "no schema registry",
            )
        id_bytes = raw[1 : _FRAMING_BYTES[raw[0]]]
        schema_id = str(UUID(bytes=id_bytes)) if raw[0] else int.from_bytes(id_bytes)
        if schema_id not in self._deserializers:
            self._deserializers[schema_id] = self._create_deserializer(schema_id)
        try:
            return self._deserializers[schema_id](raw, None)
        except Exception as error:  # The decoders raise many undocumented exception types for corrupt input.
            reason = f"the message does not fit schema {schema_id} ({type(error).__name__})"
            raise Rejected(reason, "does not fit its schema") from None

    def _create_deserializer(self, schema_id: int | str) -> Callable[..., Any]:
        unknown_schema = Rejected(f"the registry has no schema {schema_id}", "unknown schema")
        if isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID:
            raise unknown_schema
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient
            from confluent_kafka.schema_registry.avro import AvroDeserializer
            from confluent_kafka.schema_registry.json_schema import JSONDeserializer
        except ImportError:
            raise RegistryUnavailable(
                "input.schema_registry needs: pip install 'nextclick[registry]'"
            ) from None
        config = {"url": self._url, "timeout": _TIMEOUT_SECONDS, "max.retries": 0}
        if credentials := os.environ.get(CREDENTIALS_VARIABLE):
            config["basic.auth.user.info"] = credentials
        try:
            self._client = self._client or SchemaRegistryClient(config)
            get_schema = (
                self._client.get_schema if isinstance(schema_id, int) else self._client.get_schema_by_guid
            )
            schema = get_schema(schema_id)
            self._fetch_references(schema)
        except Exception as error:  # The exception type depends on the HTTP library of the client version.
            if getattr(error, "http_status_code", None) == HTTPStatus.NOT_FOUND:
                raise unknown_schema from None
            raise RegistryUnavailable(
                f"The Schema Registry at {self._url} gave no schema: {error}. "
                f"Check input.schema_registry and {CREDENTIALS_VARIABLE}."
            ) from None
        if schema.schema_type == "PROTOBUF":
            raise Rejected(f"schema {schema_id} is Protobuf; send Avro or JSON", "unknown schema")
        # Only the writer schema is needed, so subject lookup is disabled.
        options = {"subject.name.strategy": lambda *_: None}
        if schema.schema_type == "JSON":
            return JSONDeserializer(None, schema_registry_client=self._client, conf=options)
        return AvroDeserializer(self._client, conf=options)

    def _fetch_references(self, schema: Any) -> None:
        """Cache the references of `schema`, so that a later outage is not reported as a corrupt message."""
        for reference in schema.references or ():
            self._fetch_references(
                self._client.get_version(reference.subject, reference.version, True).schema
            )
