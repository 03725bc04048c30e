"""Derives an item's availability from a catalogue's availability, stock and status columns."""

from collections.abc import Set
from typing import Any

from nextclick_streams.mapping.amounts import parse_amount
from nextclick_streams.mapping.values import (
    Rejected,
    format_value,
    is_missing,
    normalize_keyword,
    normalize_name,
)
from nextclick_streams.mapping.vendors import COMMON_COLUMNS, VendorColumns

STOCK_NAMES = COMMON_COLUMNS["stock"]


def _build_flag_map(true_words: str, false_words: str) -> dict[str, bool]:
    return dict.fromkeys(true_words.split(), True) | dict.fromkeys(false_words.split(), False)


_YES_NO = _build_flag_map("true t yes y", "false f no n")
_STOCK_WORDS = _YES_NO | _build_flag_map(
    "instock available preorder presale backorder onbackorder availablefororder limitedavailability "
    "lowstock onlineonly madetoorder buildtoorder unlimited",
    "outofstock unavailable notavailable soldout discontinued",
)
_STATUS_WORDS = _STOCK_WORDS | _build_flag_map(
    "active published publish live enabled online public visible catalog search catalogsearch",
    "inactive unpublished draft archived disabled offline private hidden unlisted pending trash deleted "
    "retired notvisibleindividually",
)
# WooCommerce encodes draft as -1 and pending as 2. Magento encodes disabled as 2.
_STATUS_CODES = {"1": True, "0": False, "-1": False}
_PUBLISHED_CODES = _STATUS_CODES | {"2": False}
_VISIBILITY_CODES = _STATUS_CODES | {"both": True, "none": False}


def parse_flag(value: Any, field: str) -> bool:
    """Parse `value` as a boolean, a stock count or a feed keyword such as schema.org/OutOfStock."""
    flag = _parse_stock_flag(value)
    if flag is None and (flag := _STATUS_WORDS.get(normalize_name(normalize_keyword(value)))) is None:
        raise Rejected(f"{field} is {format_value(value)}; write true or false", f"bad {field}")
    return flag


def _normalize_cell(value: Any) -> str:
    """Normalise `value` and strip the apostrophe of `'-1`, which exports add to escape spreadsheet formulas."""
    return normalize_keyword(value).removeprefix("'")


def _parse_stock_flag(value: Any) -> bool | None:
    if isinstance(value, bool):
        return value
    word = _normalize_cell(value)
    if word[-1:].isdigit() and (count := parse_amount(word)) is not None:
        return count > 0
    return _STOCK_WORDS.get(normalize_name(word.rpartition("schema.org/")[2]))


def _parse_status_flag(value: Any, codes: dict[str, bool]) -> bool | None:
    word = _normalize_cell(value)
    return codes.get(word, _STATUS_WORDS.get(normalize_name(word)))


class AvailabilityParser:
    """An item is available unless a column marks it unavailable. An explicit flag overrides the stock count."""

    def __init__(self, roles: VendorColumns, missing: Set[str]) -> None:
        self._missing = missing
        self._available = roles.find_columns("available")
        self._stock_status = roles.find_columns("stock_status")
        self._stock = roles.find_columns("stock")
        self._tracked = roles.find_columns("tracked")
        self._backorders = roles.find_columns("backorders")
        # Tuples of (column, codes, flag value that means available).
        self._statuses = [
            (column, codes, available_flag)
            for role, codes, available_flag in (
                ("status", _STATUS_CODES, True),
                ("visibility", _VISIBILITY_CODES, True),
                ("published", _PUBLISHED_CODES, True),
                ("hidden", _STATUS_CODES, False),
            )
            for column in roles.find_columns(role)
        ]
        self.columns = [*self._available, *self._stock_status, *self._stock, *(s[0] for s in self._statuses)]

    def parse_row(self, row: dict[str, Any]) -> tuple[bool | None, list[str]]:
        """Return the availability of `row` (None if unspecified) and the columns to exclude from its attributes.

        A column with an unrecognised value, such as a year under `published`, remains an attribute.
        """
        present_values = {
            column: row[column] for column in self.columns if not is_missing(row[column], self._missing)
        }
        flags: dict[str, bool | None] = {
            column: parse_flag(present_values[column], "available")
            for column in self._available
            if column in present_values
        }
        flags |= {
            column: _parse_stock_flag(present_values[column])
            for column in self._stock_status
            if column in present_values
        }
        has_explicit_flag = any(flag is not None for flag in flags.values())
        for column in self._stock:
            if column in present_values and (flag := _parse_stock_flag(present_values[column])) is not None:
                flags[column] = flag or has_explicit_flag or self._is_sellable_without_stock(row)
        for column, codes, available_flag in self._statuses:
            if (
                column in present_values
                and (flag := _parse_status_flag(present_values[column], codes)) is not None
            ):
                flags[column] = flag == available_flag
        recognized_columns = [column for column, flag in flags.items() if flag is not None]
        available = all(flags[column] for column in recognized_columns) if recognized_columns else None
        return available, [
            *recognized_columns,
            *(column for column in self.columns if column not in present_values),
            *self._tracked,
            *self._backorders,
        ]

    def _is_sellable_without_stock(self, row: dict[str, Any]) -> bool:
        untracked = ("none", "", "0", "false", "no")
        return any(normalize_keyword(row[column]) in untracked for column in self._tracked) or any(
            normalize_keyword(row[column]) in ("continue", "notify", "1", "true", "yes")
            for column in self._backorders
        )
