"""Converts built-in data to typed settings or requests, with errors that name the key and a likely fix."""

import difflib
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache
from typing import Any

import msgspec
import msgspec.inspect

from nextclick_streams.errors import UserError

_get_type_info: Callable[[Any], msgspec.inspect.Type] = cache(msgspec.inspect.type_info)


def convert_validated[T](data: Any, target_type: type[T], location: str) -> T:
    """Convert `data` to `target_type`, or raise a `UserError` with `location`, the invalid key and a hint."""
    info = _get_type_info(target_type)
    # With `forbid_unknown_fields`, msgspec rejects unknown keys itself, so search only after a failure.
    if not getattr(info, "forbid_unknown_fields", False):
        _reject_unknown_keys(data, info, location, "", _get_field_types(info))
    try:
        return msgspec.convert(data, target_type, strict=False)
    except msgspec.ValidationError as error:
        _reject_unknown_keys(data, info, location, "", _get_field_types(info))
        cause, _, key = str(error).partition(" - at `$.")
        key = key.rstrip("`")
        hint = _get_value_hint(info, key)
        raise UserError(f"{location}: {key + ': ' if key else ''}{cause}{hint}") from None


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return a hint for `word`: its closest match in `known`, or else the known names."""
    names = sorted(known)
    matches = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"known: {', '.join(names[:40]) or 'none'}"


def _get_field_types(info: msgspec.inspect.Type) -> dict[str, msgspec.inspect.Type]:
    return {
        entry.encode_name: entry.type
        for option in getattr(info, "types", [info])
        for entry in getattr(option, "fields", ())
    }


def _reject_unknown_keys(
    data: Any, info: msgspec.inspect.Type, location: str, section: str, top_level_keys: Container[str]
) -> None:
    if not isinstance(data, Mapping):
        return
    fields = _get_field_types(info)
    for key, value in data.items():
        if fields and key not in fields:
            hint = _get_key_hint(str(key), fields, section, top_level_keys)
            raise UserError(f"{location}: unknown key '{section}{key}'; {hint}")
        if inner := fields.get(key) or getattr(info, "value_type", None):
            _reject_unknown_keys(value, inner, location, f"{section}{key}.", top_level_keys)


def _get_key_hint(
    key: str, fields: dict[str, msgspec.inspect.Type], section: str, top_level_keys: Container[str]
) -> str:
    """Return a hint for unknown `key`. Other sections are checked first: misplaced keys are as common as typos."""
    for name, inner in fields.items():
        if key in _get_field_types(inner):
            return f"did you mean '{section}{name}.{key}'?"
    if section and key in top_level_keys:
        return "it belongs to no section, so move it above the first"
    return suggest_name(key, fields)


def _get_value_hint(info: msgspec.inspect.Type, key: str) -> str:
    for name in key.split("."):
        info = _get_field_types(info).get(name, msgspec.inspect.AnyType())
    if choices := [
        value for option in getattr(info, "types", [info]) for value in getattr(option, "values", ())
    ]:
        return f"; use one of {', '.join(map(str, choices))}"
    return (
        f"; it is a section with the keys {', '.join(_get_field_types(info))}"
        if _get_field_types(info)
        else ""
    )


def split_key_path(key: str, target_type: type) -> list[str]:
    """Split dotted `key`. The last component may contain dots if it is a Kafka property or an attribute name."""
    info, path = _get_type_info(target_type), list[str]()
    while "." in key and (
        _get_field_types(info) or _get_field_types(getattr(info, "value_type", info)) or not path
    ):
        name, key = key.split(".", 1)
        path.append(name)
        info = _get_field_types(info).get(name) or getattr(info, "value_type", msgspec.inspect.AnyType())
    return [*path, key]
