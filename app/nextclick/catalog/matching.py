"""Evaluates attribute rules to masks over the catalogue's rows."""

import math
import re
from collections.abc import Collection, Iterable

import numpy as np
from numpy.dtypes import StringDType

from nextclick.catalog.catalog import Catalog
from nextclick.catalog.values import ITEM_ID, PLAIN_AMOUNT, parse_datetime, to_texts
from nextclick.settings.rules import Rules, parse_date_bound
from nextclick_online_model.arrays import Array
from nextclick_streams.mapping.amounts import DecimalMark, parse_amount


def match_rules(catalog: Catalog, rules: Rules) -> Array:
    """Return the mask of rows that pass the attribute filters of `rules`. A missing value fails a requirement."""
    mask = np.ones(len(catalog.table), bool)
    for required, values_by_name in ((True, rules.only), (False, rules.without)):
        for name in values_by_name.keys() - {ITEM_ID}:
            mask &= match_values(catalog, name, to_texts(values_by_name[name])) == required
    for required, substrings_by_name in ((True, rules.only_containing), (False, rules.without_containing)):
        for name, substrings in substrings_by_name.items():
            mask &= _match_substrings(catalog, name, to_texts(substrings)) == required
    for upper, bounds in ((False, rules.at_least), (True, rules.at_most)):
        for name, bound in bounds.items():
            mask &= _match_bound(catalog, name, bound, upper)
    return mask


def match_values(catalog: Catalog, attribute: str, values: Collection[str]) -> Array:
    """Return the mask of rows that have any of `values`. A category also matches its subcategories."""
    if (column := catalog.find_column(attribute)) is None:
        return np.zeros(len(catalog.table), bool)
    text_mask = column.dictionary.find_texts(values)
    if column.hints.is_category or attribute == catalog.find_attribute_by_role("category"):
        paths = column.dictionary.map_texts("path", _normalize_path, StringDType())
        for value in filter(str.strip, values):
            text_mask |= np.strings.startswith(paths, _normalize_path(value))
            if ">" not in value:
                # As one level of a path with ">", a value such as "Audio/Video" is not split.
                text_mask |= np.strings.startswith(paths, f"{value}\n")
    return column.dictionary.match_texts(text_mask).take(column.codes[: len(catalog.table)])


def _normalize_path(text: str) -> str:
    """End each level of a category path with a newline: `A > B`, `A/B` and `a.b` have two levels."""
    separator = ">" if ">" in text else "/" if "/" in text or " " in text else r"\.(?=[^\W\d])"
    return "".join(f"{level.strip()}\n" for level in re.split(separator, text))


def _match_substrings(catalog: Catalog, attribute: str, substrings: Iterable[str]) -> Array:
    if (column := catalog.find_column(attribute)) is None:
        return np.zeros(len(catalog.table), bool)
    text_mask = np.zeros(len(column.dictionary), bool)
    for substring in substrings:
        text_mask |= column.dictionary.find_substring(substring.casefold())
    return column.dictionary.match_texts(text_mask).take(column.codes[: len(catalog.table)])


def _match_bound(catalog: Catalog, attribute: str, bound: float | str, upper: bool) -> Array:
    """Return the mask of rows whose first value is within `bound`, a number or an ISO date."""
    if (column := catalog.find_column(attribute)) is None:
        return np.zeros(len(catalog.table), bool)
    dictionary, mark = column.dictionary, column.decimal_mark
    if isinstance(bound, str):
        numbers, bound = dictionary.map_texts("date", _parse_date, float), parse_date_bound(bound, upper)
    else:
        numbers = dictionary.map_texts(("amount", mark), lambda text: _parse_number(text, mark), float)
    text_mask = numbers <= bound if upper else numbers >= bound
    value_mask = text_mask[dictionary.get_first_text_codes(np.arange(len(dictionary)))]
    return value_mask.take(column.codes[: len(catalog.table)])


def _parse_date(text: str) -> float:
    return math.nan if (parsed := parse_datetime(text)) is None else parsed.timestamp()


def _parse_number(text: str, mark: DecimalMark) -> float:
    amount = text if PLAIN_AMOUNT.fullmatch(text) else parse_amount(text, mark) if text else None
    return math.nan if amount is None else float(amount)
