"""Reads attributes that a row names in its cells: numbered options, and several attributes packed in one cell."""

import re
from collections.abc import Iterable
from typing import Any

from nextclick_streams.events import AttributeValue
from nextclick_streams.mapping.lists import SplitFunction
from nextclick_streams.mapping.values import normalize_attribute_name, normalize_name
from nextclick_streams.mapping.vendors import OPTION_COLUMNS, VendorColumns

_PARTS_BY_TEMPLATE = {
    normalize_name(template.format(n=0)): part
    for part, text in OPTION_COLUMNS.items()
    for template in text.split()
}
_NUMBER = re.compile("[0-9]+")
# Wix writes a colour's code before its name.
_COLOUR_CODE = re.compile(r"(?:#[0-9a-f]{3,8}|rgb\([0-9, ]*\)):", re.IGNORECASE)
_NO_VALUES = (None, "", "Default Title")


class OptionReader:
    def __init__(self, columns: Iterable[str], roles: VendorColumns, split_list: SplitFunction) -> None:
        options: dict[tuple[str, str], dict[str, str]] = {}
        for column in columns:
            name = normalize_name(column)
            if (number := _NUMBER.search(name)) and (part := _PARTS_BY_TEMPLATE.get(_NUMBER.sub("0", name))):
                key = column if part == "metadata" else part
                options.setdefault(("option" if "option" in name else "", number[0]), {})[key] = column
        self._options = [option for option in options.values() if "value" in option or "values" in option]
        self._packed_columns, self._packed_pattern = roles.find_columns("packed"), roles.vendor.packed_pattern
        self._split_list = split_list
        self.columns = [
            *(column for option in self._options for column in option.values()),
            *self._packed_columns,
        ]

    def read_options(self, row: dict[str, Any]) -> dict[str, AttributeValue]:
        values: dict[str, AttributeValue] = {}
        for option in self._options:
            column = option.get("value") or option["values"]
            if (value := row[column]) not in _NO_VALUES:
                if isinstance(value, str) and "values" in option:
                    value = self._split_list(_COLOUR_CODE.sub("", value))
                values.setdefault(
                    normalize_attribute_name(str(row.get(option.get("name", "")) or column)), value
                )
        return values

    def read_packed_attributes(self, row: dict[str, Any]) -> dict[str, AttributeValue]:
        return {
            normalize_attribute_name(name): _unquote_values(value.strip())
            for column in self._packed_columns
            for name, value in re.findall(self._packed_pattern, str(row[column] or ""), re.DOTALL)
        }


def _unquote_values(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1].replace('"|"', "|").replace('""', '"') if is_quoted else text
