"""Path expressions over events: `a.b`, `a[0]`, `a[key=value].b`, and `a[].b` for each element of an array.

`a[key=value][].b` selects every matching element.
"""

import re
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import msgspec

from nextclick_streams.errors import UserError
from nextclick_streams.mapping.values import Rejected, format_value, is_missing


class ElementSelector(NamedTuple):
    """Selects the first array element whose `key` equals `value`. A trailing `*` in `value` is a prefix match."""

    key: str
    value: str

    def is_match(self, element: Any) -> bool:
        actual = element.get(self.key) if isinstance(element, dict) else None
        if not isinstance(actual, str | int):
            return False
        if self.value.endswith("*"):
            return str(actual).startswith(self.value[:-1])
        return str(actual) == self.value


# A field name, an index, a selector, or None for the current array element.
PathStep = str | int | ElementSelector | None
Path = tuple[PathStep, ...]

_STEP = re.compile(r"\.([^.\[\]]+)|\[([0-9]{1,9})\]|\[([^=\[\]]+)=([^\]]*)\]|\[\]")


def parse_path(text: str) -> Path:
    steps: list[PathStep] = []
    dotted, position = f".{text}", 0
    while match := _STEP.match(dotted, position):
        name, index, key, value = match.groups()
        steps.append(name or (int(index) if index else ElementSelector(key, value) if key else None))
        position = match.end()
    if position < len(dotted) or steps.count(None) > 1:
        raise UserError(
            f"[input]: {text!r} is not a path. Write names joined by dots, with [0], [key=value] "
            "or at most one [] after an array's name."
        )
    return tuple(steps)


def format_path(path: Path) -> str:
    parts = []
    for step in path:
        subscript = (
            f"{step.key}={step.value}" if isinstance(step, ElementSelector) else "" if step is None else step
        )
        parts.append(f".{step}" if isinstance(step, str) else f"[{subscript}]")
    return "".join(parts)[1:]


def get_array_path(path: Path) -> Path | None:
    return path[: path.index(None)] if None in path else None


def decode_embedded_json(value: Any) -> Any:
    """Decode `value` if it is a JSON object or array in a string, as warehouses export nested data."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            pass
    return value


def get_value_at_path(path: Path, event: Any, element: Any = None) -> Any:
    """Return the value at `path`, or None. The steps after `[]` are resolved against `element`."""
    value = event
    if None in path:
        if element is None:
            return None
        value, path = element, path[path.index(None) + 1 :]
    for step in path:
        if isinstance(value, str):
            value = decode_embedded_json(value)
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, dict) else None
        elif not isinstance(value, list):
            return None
        elif isinstance(step, ElementSelector):
            value = next(filter(step.is_match, value), None)
        elif step is not None:
            value = value[step] if step < len(value) else None
    return value


def get_array_elements(array: Path, event: Any) -> list[Any]:
    selector = array[-1] if isinstance(array[-1], ElementSelector) else None
    elements = decode_embedded_json(get_value_at_path(array[:-1] if selector else array, event))
    if not isinstance(elements, list):
        return []
    return list(filter(selector.is_match, elements)) if selector else elements


def get_first_value(paths: Iterable[Path], event: Any, element: Any, missing: Set[str]) -> Any:
    for path in paths:
        value = event.get(path[0]) if len(path) == 1 else get_value_at_path(path, event, element)
        if value is not None and not is_missing(value, missing):
            return value
    return None


def build_missing_value_error(
    field_name: str, paths: Sequence[Path], event: dict[str, Any], element: Any = None
) -> Rejected:
    locations = " or ".join(format_value(format_path(path)) for path in paths)
    placeholder = get_first_value(paths, event, element, {""})
    detail = "" if placeholder is None else f", only the placeholder {format_value(placeholder)}"
    return Rejected(f"no {field_name}: there is no value in {locations}{detail}", f"no {field_name}")
