"""Reads Google Merchant Center product feeds in RSS or Atom."""

from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, iterparse

from nextclick_streams.errors import UserError

_GOOGLE_NAMESPACE = "base.google.com/ns/1.0}"
_HINT = "The only XML that is read is a Google Merchant feed. Export anything else as CSV or JSON Lines."


def iter_feed_items(name: str, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Yield each product's fields by name. A repeated field becomes a list."""
    found = False
    try:
        for _, element in iterparse(stream):
            if _get_local_name(element) in ("item", "entry"):
                if not (found := found or any(_GOOGLE_NAMESPACE in field.tag for field in element)):
                    break
                yield _parse_fields(element)
                element.clear()
    except DefusedXmlException:
        raise UserError(f"{name} declares XML entities, which are not safe to expand. Remove them.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise UserError(f"{name} is not valid XML: {error}. Export it again.") from None
    if not found:
        raise UserError(f"{name}: no product with fields such as g:id. {_HINT}")


def _parse_fields(item: Element) -> dict[str, Any]:
    fields: dict[str, list[Any]] = {}
    for field in item:
        nested = {_get_local_name(inner): _get_text(inner) for inner in field}
        fields.setdefault(_get_local_name(field), []).append(nested or _get_text(field))
    # Prefer g:id to Atom's own id element.
    fields["id"] = [_get_text(field) for field in item if field.tag.endswith(f"{_GOOGLE_NAMESPACE}id")][
        :1
    ] or [None]
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _get_text(element: Element) -> str:
    return (element.text or element.get("href", "")).strip()
