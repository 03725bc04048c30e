"""Maps a table's columns, or an event's keys, to click fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nextclick_streams.mapping.names import CLICK_NAMES, ColumnNames
from nextclick_streams.mapping.paths import Path, format_path, get_array_elements, get_array_path
from nextclick_streams.mapping.presets import PRESETS, FormatPreset
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.mapping.values import DEFAULT_ATTRIBUTES, normalize_attribute_name, normalize_keyword

_TITLES = "product_name product_title item_name item_title"
# In a click log, the additional names refer to the page, not the item.
_TITLES_OF_ORDER_LINES = f"{_TITLES} lineitem_name title description product_description"
# Date columns, for a source whose time column has only the time of day.
_DATES = "event_date date day invoice_date order_date transaction_date"
_ORDER_STATUS = "order_status financial_status payment_status status"
_CANCELLED = "cancelled_at canceled_at cancelled canceled is_cancelled is_canceled"


class ClickLayout(NamedTuple):
    # Candidate paths by field. The first path with a value is used.
    paths: dict[str, tuple[Path, ...]]
    attributes: dict[str, tuple[Path, ...]]
    where: list[tuple[tuple[Path, ...], frozenset[str]]]
    # The first non-empty array produces one click per element.
    arrays: tuple[Path, ...]
    # If True, each row with an order id is a purchase, and each order is a session.
    has_order_lines: bool

    def get_elements(self, event: dict[str, Any]) -> list[Any]:
        for array in self.arrays:
            if elements := get_array_elements(array, event):
                return elements
        return [None]

    def get_columns(self) -> set[str]:
        groups = [*self.paths.values(), *self.attributes.values(), *(paths for paths, _ in self.where)]
        return {str(path[0]) for paths in groups for path in paths}

    def describe_fields(self) -> dict[str, str]:
        fields = self.paths | {f"attribute {name}": paths for name, paths in self.attributes.items()}
        return {field: ", else ".join(map(format_path, paths)) for field, paths in fields.items() if paths}


def build_click_layout(columns: Sequence[str], settings: InputSettings) -> ClickLayout:
    names = ColumnNames(columns)
    paths = {}
    for field, aliases in CLICK_NAMES.items():
        if (configured := getattr(settings, field, None)) is not None:
            paths[field] = names.resolve_paths(configured)
        else:
            # Visitor ids may fall back from cookie to device. Item ids use one column, so id types are never mixed.
            paths[field] = names.resolve_aliases(aliases)[: None if field in ("visitor_id", "user_id") else 1]
    arrays = tuple(dict.fromkeys(filter(None, map(get_array_path, paths["item_id"]))))
    if settings.visitor_id == "" and settings.user_id is None:
        paths["user_id"] = ()
    for field in ("revenue", "usd_revenue", "quantity") if arrays else ():
        if getattr(settings, field, None) is None:
            # With a product array, the top-level value is the order total.
            paths[field] = ()
    paths |= _resolve_preset_paths(names, settings)
    has_order_lines = _has_order_lines(paths, settings)
    if has_order_lines and settings.session_id != "":
        paths["session_id"] = paths["session_id"] or paths["order_id"]
    if has_order_lines and settings.item_id is None:
        paths["item_id"] = paths["item_id"] or names.resolve_aliases(f"{_TITLES} lineitem_name")[:1]
    paths["date"] = ()
    for kind in ("event", "order", "transaction", ""):
        if paths["timestamp"] and paths["timestamp"] == names.resolve_aliases(f"{kind}_time"):
            paths["date"] = names.resolve_aliases(f"{kind}_date {_DATES}")[:1]
    paths["order_status"] = names.resolve_aliases(_ORDER_STATUS)[:1]
    paths["cancelled"] = names.resolve_aliases(_CANCELLED)[:1]
    paths["attributes"] = names.resolve_aliases("attributes") if settings.attributes is None else ()
    where = [
        (
            names.resolve_paths(text),
            frozenset(map(normalize_keyword, values if isinstance(values, tuple | list) else [values])),
        )
        for text, values in (settings.where or {}).items()
    ]
    attributes = _resolve_attribute_paths(names, paths, settings, has_order_lines)
    return ClickLayout(paths, attributes, where, arrays, has_order_lines)


def _resolve_preset_paths(names: ColumnNames, settings: InputSettings) -> dict[str, tuple[Path, ...]]:
    preset = PRESETS.get(settings.format or "", FormatPreset())
    paths: dict[str, tuple[Path, ...]] = dict.fromkeys(("refund_total", "usd_refund_total", "sequence"), ())
    paths |= {field: names.resolve_paths(text) for field, text in preset.paths.items()}
    # Explicitly configured amounts are never replaced by converted ones.
    if any(
        getattr(settings, name) != getattr(preset.settings, name) for name in ("revenue", "price", "currency")
    ):
        paths |= dict.fromkeys(("usd_revenue", "usd_price", "usd_refund_total"), ())
    return paths


def _has_order_lines(paths: dict[str, tuple[Path, ...]], settings: InputSettings) -> bool:
    if not paths["order_id"]:
        return False
    has_visitor = bool(paths["session_id"] or paths["visitor_id"])
    if settings.order_id:
        return not (has_visitor and (paths["type"] or settings.types is not None))
    # A click log may also have an order id column, such as the order that ended the session.
    return not paths["type"] and not (has_visitor and not paths["quantity"])


def _resolve_attribute_paths(
    names: ColumnNames, paths: dict[str, tuple[Path, ...]], settings: InputSettings, has_order_lines: bool
) -> dict[str, tuple[Path, ...]]:
    if settings.attributes is not None:
        attribute_paths = {name: names.resolve_paths(text) for name, text in settings.attributes.items()}
    else:
        attribute_paths = {
            normalize_attribute_name(column): ((column,),)
            for column in names.find_columns(DEFAULT_ATTRIBUTES)
        }
        attribute_paths["price"] = paths["price"]
        attribute_paths["title"] = names.resolve_aliases(
            _TITLES_OF_ORDER_LINES if has_order_lines else _TITLES
        )[:1]
    return {name: paths for name, paths in attribute_paths.items() if paths}
