"""The `[input]` settings: a source's field paths, time format and null values."""

from typing import Literal

from msgspec import Struct

from nextclick_streams.events import ClickType, EventType
from nextclick_streams.mapping.amounts import DecimalMark

# A column name or dotted path, or several, of which the first non-empty value is used. "" disables the field.
Paths = str | tuple[str, ...]
DateOrder = Literal["dmy", "mdy"]
TimeUnit = Literal["auto", "s", "ms", "us", "ns"]
# A click-through is a view that is kept only if it has a `recommendation_id`, since the page view follows it.
SourceType = Literal[EventType, "click_through"]


class InputSettings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A field that is None defaults to the preset of `format`, or else is detected by its common aliases."""

    format: str | None = None

    item_id: Paths | None = None
    timestamp: Paths | None = None
    visitor_id: Paths | None = None
    # The login id. It is also the visitor id of a click that has no other.
    user_id: Paths | None = None
    session_id: Paths | None = None
    event_id: Paths | None = None
    recommendation_id: Paths | None = None
    type: Paths | None = None
    # In a source without event types, each order becomes a session of purchases.
    order_id: Paths | None = None
    # If `revenue` is absent, it is `price` times `quantity`.
    revenue: Paths | None = None
    price: Paths | None = None
    quantity: Paths | None = None
    currency: Paths | None = None
    # Attribute name -> path, for sources that embed item attributes in the click.
    attributes: dict[str, Paths] | None = None

    # Source event name -> event type. When set, all other events are skipped.
    types: dict[str, SourceType] | None = None
    # The type of a click without a type value.
    default_type: ClickType | None = None
    # Path -> the required value, or the allowed values.
    where: dict[str, str | int | bool | tuple[str | int | bool, ...]] | None = None
    null_values: tuple[str, ...] = ()

    time_unit: TimeUnit = "auto"
    time_format: str | None = None
    date_order: DateOrder | None = None
    time_zone: str = "UTC"
    # Applies to ambiguous amounts such as 1.299. None means a point, or in a table the mark of its other amounts.
    decimal_mark: DecimalMark | None = None

    encoding: str = "utf-8-sig"
    separator: str | None = None
    # Column names for a file without a header row.
    columns: tuple[str, ...] | None = None

    catalog_item_id: Paths | None = None
    catalog_available: Paths | None = None
    # Splits every string attribute into a list. "" disables splitting.
    list_separator: str | None = None
    category_tree: str | None = None

    schema_registry: str | None = None
