"""Builds Kafka client properties from the settings and the environment."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nextclick_streams.errors import UserError
from nextclick_streams.settings import KafkaSettings

ENVIRONMENT_PREFIX = "NEXTCLICK_KAFKA_"
# Variables that Kubernetes and Docker links set for a service named nextclick-kafka*.
SERVICE_VARIABLE = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)$")
SECRET_PATTERN = re.compile(r"password|secret|passphrase|key\.pem|jaas|oauthbearer\.config")
# Exactly-once processing depends on these properties.
RESERVED_PROPERTIES = {
    "acks",
    "auto.offset.reset",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.protocol",
    "isolation.level",
    "partition.assignment.strategy",
    "transactional.id",
}

# Returns a token and its expiry in epoch seconds.
TokenProvider = Callable[[], tuple[str, float]]


def build_client_properties(settings: KafkaSettings) -> dict[str, Any]:
    """Return `[kafka.client]`, overridden by environment variables such as NEXTCLICK_KAFKA_SASL_PASSWORD."""
    properties = dict(_flatten_table(settings.client))
    properties |= {name: os.environ[variable] for name, variable in _find_environment_variables().items()}
    if reserved := sorted(RESERVED_PROPERTIES & properties.keys()):
        raise UserError(
            f"{find_property_source(reserved[0])}: nextclick sets {reserved[0]} itself, "
            "for exactly-once processing. Remove it."
        )
    if settings.bootstrap:
        properties["bootstrap.servers"] = settings.bootstrap
    if not properties.get("bootstrap.servers"):
        raise UserError("No Kafka broker is given. Pass --kafka HOST:PORT, or set kafka.bootstrap.")
    if settings.token_provider:
        properties = {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"} | properties
    return properties


def find_property_source(message: str) -> str:
    """Return the environment variable or setting that defines the property named in `message`."""
    words = set(re.findall(r"[\w.]*\w", message))
    named = [variable for name, variable in _find_environment_variables().items() if name in words]
    return f"The environment variable {named[0]}" if named else "kafka.client"


def load_token_provider(settings: KafkaSettings) -> TokenProvider | None:
    """Import `kafka.token_provider` and call it once, because Kafka clients suppress its errors."""
    if not (name := settings.token_provider):
        return None
    try:
        provider = pkgutil.resolve_name(name)
        token, expires = provider()
        if not isinstance(token, str) or not 0 < expires < 1e11:
            raise TypeError("it returned something else")
    except Exception as error:  # User code can raise any exception.
        raise UserError(
            f"kafka.token_provider: {name} failed ({type(error).__name__}: {error}). Name MODULE:FUNCTION, "
            "which can be imported, takes nothing, and returns a token and its expiry in epoch seconds."
        ) from None
    return provider


def _find_environment_variables() -> dict[str, str]:
    """Return environment variable names, keyed by the property that each sets."""
    return {
        name.removeprefix(ENVIRONMENT_PREFIX).lower().replace("_", "."): name
        for name in os.environ
        if name.startswith(ENVIRONMENT_PREFIX) and not SERVICE_VARIABLE.search(name)
    }


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and values, because TOML parses an unquoted `sasl.username` as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
