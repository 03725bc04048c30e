"""The dead-letter message for a rejected input message."""

from msgspec import Struct

from nextclick_streams.mapping.values import Rejected

MAX_VALUE_BYTES = 2000


class RejectMessage(Struct, kw_only=True):
    schema: int = 1
    topic: str
    partition: int
    offset: int
    cause: str
    reason: str
    value: str | None  # truncated to MAX_VALUE_BYTES


def build_reject_message(
    topic: str, partition: int, offset: int, value: bytes | None, error: Rejected
) -> RejectMessage:
    truncated_value = None if value is None else value[:MAX_VALUE_BYTES].decode(errors="backslashreplace")
    reason = str(error).encode(errors="backslashreplace").decode()
    return RejectMessage(
        topic=topic,
        partition=partition,
        offset=offset,
        cause=error.cause,
        reason=reason,
        value=truncated_value,
    )
