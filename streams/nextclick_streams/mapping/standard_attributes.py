"""Derives the standard attributes of a catalogue row from its vendor's columns."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from nextclick_streams.events import AttributeValue
from nextclick_streams.mapping.amounts import DecimalMark, convert_amount
from nextclick_streams.mapping.placeholders import USER_PLACEHOLDERS
from nextclick_streams.mapping.values import convert_id, is_missing, normalize_keyword
from nextclick_streams.mapping.vendors import VendorColumns

_TEXT_ATTRIBUTES = ("title", "brand", "category", "image_url", "url", "group_id")
_CONVERTED_ATTRIBUTES = {"image_url", "url", "group_id"}
_ADJUSTMENT_ROLES = ("sale_price", "surcharge", "discount", "discount_percent")
AMOUNT_ROLES = ("price", *_ADJUSTMENT_ROLES)
_SALE_ROLES = ("on_sale", "discount_mode", "sale_start", "sale_end", "sale_period")
_NEXT_URL = re.compile(r"[\s,;|]+(?=https?://)")
_DATE_FORMATS = ("%Y-%m-%d %H:%M:%S", "%m/%d/%y", "%m/%d/%Y", "%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y")


class StandardAttributes:
    """`attribute_names` maps each column that is an attribute to its name."""

    def __init__(
        self, roles: VendorColumns, attribute_names: Mapping[str, str], mark: DecimalMark | None
    ) -> None:
        self.decimal_mark = mark
        vendor = roles.vendor
        self._templates = vendor.templates
        # Role -> the attributes to read, in order of preference.
        self._sources: dict[str, list[str]] = {}
        for role in (*_TEXT_ATTRIBUTES, *AMOUNT_ROLES, *_SALE_ROLES):
            names = [
                attribute_names[column] for column in roles.find_columns(role) if column in attribute_names
            ]
            if role == "image_url":
                names += [f"{name}.{key}" for name in names for key in ("src", "url")]
            if vendor.packed_pattern and role == "brand":
                names += vendor.columns.get(role, "").split()
            # A column that has the standard name keeps its value.
            self._sources[role] = [role, *names] if role in names else names
        # A slug can be the id column, which is no attribute.
        self._url_columns = [column for column in roles.find_columns("url") if column not in attribute_names]
        self._text_roles = [
            role for role in _TEXT_ATTRIBUTES if set(self._sources[role]) - ({role} - _CONVERTED_ATTRIBUTES)
        ]
        self._has_adjustments = any(self._sources[role] for role in _ADJUSTMENT_ROLES)

    def add_attributes(self, attributes: dict[str, AttributeValue], row: dict[str, Any]) -> None:
        """Add the standard attributes to `attributes`, where None removes an attribute in a partial entry."""
        for role in self._text_roles:
            if (value := self._get_value(role, attributes)) is not None:
                if (value := self._convert_value(role, value)) is None:
                    attributes.pop(role, None)
                else:
                    attributes[role] = value
            elif any(name in attributes for name in self._sources[role]):
                attributes[role] = None
        for column in self._url_columns:
            if row[column] and "url" not in attributes:
                attributes["url"] = self._convert_value("url", row[column])
        if self._has_adjustments:
            self._add_adjusted_price(attributes)
        elif (price := self._get_value("price", attributes)) is not None:
            attributes["price"] = _parse_price(price, self.decimal_mark) if isinstance(price, str) else price

    def _get_value(self, role: str, attributes: dict[str, AttributeValue]) -> AttributeValue:
        for name in self._sources[role]:
            if (value := attributes.get(name)) is not None:
                return value
        return None

    def _get_amount(self, role: str, attributes: dict[str, AttributeValue]) -> Decimal:
        return convert_amount(self._get_value(role, attributes), self.decimal_mark) or Decimal()

    def _convert_value(self, role: str, value: Any) -> AttributeValue:
        if role not in _CONVERTED_ATTRIBUTES:
            return value
        value = value[0] if isinstance(value, list) else value
        if role == "group_id":
            # Databases write 0 for no group.
            return None if is_missing(value, USER_PLACEHOLDERS) else convert_id(value, role)
        url = _NEXT_URL.split(str(value), maxsplit=1)[0]
        return url if "://" in url else self._templates.get(role, "{}").format(url)

    def _add_adjusted_price(self, attributes: dict[str, AttributeValue]) -> None:
        value = self._get_value("price", attributes)
        price = regular_price = convert_amount(value, self.decimal_mark)
        # Beside `regular_price`, `price` is already the current one.
        if attributes.get("price") is None or attributes.get("regular_price") is None:
            price = self._adjust_price(regular_price, attributes)
        if price is None:
            if value is not None:
                attributes["price"] = value
            return
        if price != regular_price and regular_price is not None:
            attributes.setdefault("regular_price", float(regular_price))
        attributes["price"] = value if price == regular_price and not isinstance(value, str) else float(price)

    def _adjust_price(self, price: Decimal | None, attributes: dict[str, AttributeValue]) -> Decimal | None:
        """Return `price` with the variant's surcharge and any current sale."""
        sale_price = self._get_amount("sale_price", attributes)
        if price is not None:
            price += self._get_amount("surcharge", attributes)
            discount, percent = (
                self._get_amount("discount", attributes),
                self._get_amount("discount_percent", attributes),
            )
            if normalize_keyword(self._get_value("discount_mode", attributes)) == "percent":
                discount, percent = Decimal(), discount
            if not sale_price and (discount or percent):
                sale_price = Decimal(f"{price * (100 - percent) / 100 - discount:.2f}")
        is_lower = sale_price > 0 and (not price or sale_price < price)
        return sale_price if is_lower and self._is_sale_active(attributes) else price

    def _is_sale_active(self, attributes: dict[str, AttributeValue]) -> bool:
        if normalize_keyword(self._get_value("on_sale", attributes)) in ("no", "false", "0"):
            return False
        period = str(self._get_value("sale_period", attributes) or "").partition("/")
        start_text, end_text = (
            str(self._get_value(role, attributes) or default).strip()
            for role, default in (("sale_start", period[0]), ("sale_end", period[2]))
        )
        start, end, now = _parse_date(start_text), _parse_date(end_text), datetime.now(UTC)
        # A date without a time includes that day.
        return not (start and now < start) and not (end and now - timedelta(days=":" not in end_text) > end)


@lru_cache(2**16)
def _parse_price(text: str, mark: DecimalMark | None) -> float | str:
    """Return the amount in `text`, or `text` itself if it is unreadable, which the file reader reports."""
    return text if (amount := convert_amount(text, mark)) is None else float(amount)


@lru_cache(1024)
def _parse_date(text: str) -> datetime | None:
    """Parse ISO 8601 or a short date. With slashes, the month is first where it can be, as in Magento's default."""
    with suppress(ValueError):
        date = datetime.fromisoformat(text)
        return date if date.tzinfo else date.replace(tzinfo=UTC)
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).replace(tzinfo=UTC)
    return None
