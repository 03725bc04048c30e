"""Version checks for stored formats. A version newer than this release supports is rejected."""

from typing import Any

import msgspec

from nextclick_streams.errors import UserError


class _FormatHeader(msgspec.Struct):
    """Format 1 stores the version under any of these keys."""

    format: int = 0
    schema: int = 0
    version: int = 0


def read_format_version(data: bytes, max_version: int, description: str, codec: Any = msgspec.json) -> int:
    header = codec.decode(data, type=_FormatHeader)
    if (version := header.format or header.schema or header.version) > max_version:
        raise UserError(
            f"{description} has format {version}, written by a newer nextclick; "
            f"this release reads up to {max_version}. "
            "Upgrade nextclick."
        )
    return version


def decode_versioned[T](
    data: bytes, target_type: type[T], max_version: int, description: str, codec: Any = msgspec.json
) -> T:
    """Check the version and decode `data`. Older versions may only lack fields that have defaults."""
    read_format_version(data, max_version, description, codec)
    return codec.decode(data, type=target_type)
