"""Describes items for display."""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, Any

from nextclick_streams.events import AttributeValue

if TYPE_CHECKING:
    from nextclick.catalog.catalog import Catalog
    from nextclick.catalog.names import Role

MAX_DISPLAYED_VALUES = 3


def describe_items(
    catalog: Catalog, item_ids: Iterable[str], model_item_ids: Container[str]
) -> list[dict[str, Any]]:
    """Return a description of each distinct id in `item_ids`. The caller holds the catalogue's lock."""
    labels, distinct_ids = _get_attribute_labels(catalog), list(dict.fromkeys(item_ids))
    titles, images = (
        catalog.get_value_lists(distinct_ids, catalog.find_attribute_by_role(role) or "")
        for role in ("title", "image")
    )
    rows = zip(distinct_ids, titles, images, catalog.get_field_rows(distinct_ids, labels), strict=True)
    return [
        {
            "item_id": item_id,
            "known": item_id in model_item_ids or item_id in catalog.get_item_ids(),
            "available": item_id not in catalog.unavailable,
            "title": next(iter(title), None),
            "image": next(iter(image), None),
            "details": [
                (labels[name], _format_value(catalog, name, value)) for name, value in fields.items()
            ],
        }
        for item_id, title, image, fields in rows
    ]


def _get_attribute_labels(catalog: Catalog) -> dict[str, str]:
    """Return the label of each attribute displayed with an item. Mined attributes replace missing roles."""
    roles: tuple[Role, ...] = ("category", "brand", "price")
    labels: dict[str, str] = {name: role for role in roles if (name := catalog.find_attribute_by_role(role))}
    for name in catalog.attributes:
        if len(labels) < len(roles) and name != catalog.find_attribute_by_role("title"):
            labels.setdefault(name, name)
    return labels


def _format_value(catalog: Catalog, attribute: str, value: AttributeValue) -> str:
    values = value if isinstance(value, list) else [value]
    return ", ".join(
        catalog.get_display_name(attribute, str(element)) for element in values[:MAX_DISPLAYED_VALUES]
    )
