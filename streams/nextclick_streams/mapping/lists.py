"""Splits multi-valued cells, such as `Comedy|Horror`, `summer, linen` or `["a", "b"]`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

from nextclick_streams.events import AttributeValue
from nextclick_streams.mapping.names import split_words
from nextclick_streams.mapping.paths import decode_embedded_json
from nextclick_streams.mapping.placeholders import MISSING
from nextclick_streams.mapping.values import convert_attribute

# Single values can contain commas ("Food, Beverages & Tobacco"), so only plural column names split on commas.
_PLURAL_WORDS = {"tags", "categories", "genres", "brands", "keywords", "collections", "labels", "images"}
_PLURAL_WORDS |= {"colors", "colours", "sizes", "materials"}
_FREE_TEXT_WORDS = {
    "title",
    "name",
    "description",
    "desc",
    "body",
    "html",
    "text",
    "summary",
    "note",
    "url",
    "link",
}
_LABEL_WORDS = {"category", "genre", "tag"} | _PLURAL_WORDS
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
# The Python repr of a list or nested list. RecBole omits the brackets.
_LIST_REPR = re.compile(rf"\[*{_QUOTED}(?:\]?, ?\[?{_QUOTED})*\]*")
# WooCommerce escapes a comma inside a value as `\,`.
_COMMA = re.compile(r"(?<!\\),")

SplitFunction = Callable[[str], AttributeValue]


class ListSplitter:
    """Splits every attribute on `separator`. An empty string disables splitting; None selects by attribute name."""

    def __init__(self, separator: str | None) -> None:
        self._get_split_function: Callable[[str], SplitFunction] = lru_cache(1024)(
            partial(_select_split_function, separator)
        )
        self._has_separator = re.compile(rf"[\[,;{re.escape((separator or '|')[0])}]").search

    def split_attributes(self, attributes: dict[str, AttributeValue]) -> dict[str, AttributeValue]:
        """Split the values of `attributes` in place, and return it without None values."""
        for name, value in attributes.items():
            if isinstance(value, str) and self._has_separator(value):
                attributes[name] = self._get_split_function(name)(value)
        if None in attributes.values():
            return {name: value for name, value in attributes.items() if value is not None}
        return attributes


def split_plural(text: str) -> AttributeValue:
    parts = split_on_separator("|", text)
    if parts is not text:
        return parts
    if ";" in text and "," not in text and "&amp;" not in text:
        return split_on_separator(";", text)
    values = [part.strip().replace("\\,", ",") for part in _COMMA.split(text)]
    return values[0] if len(values) == 1 else convert_attribute(values, MISSING)


def split_tokens(text: str) -> AttributeValue:
    """Split a RecBole `token_seq` into whitespace-separated or quoted values."""
    return _parse_list_repr(text) if _LIST_REPR.fullmatch(text) else convert_attribute(text.split(), MISSING)


def is_free_text(name: str) -> bool:
    words = set(split_words(name))
    return bool(words & _FREE_TEXT_WORDS) and not words & _LABEL_WORDS


def _select_split_function(separator: str | None, name: str) -> SplitFunction:
    if separator is not None:
        return partial(split_on_separator, separator)
    if is_free_text(name):
        return str
    return (
        split_plural
        if _PLURAL_WORDS.intersection(split_words(name)[-1:])
        else partial(split_on_separator, "|")
    )


def split_on_separator(separator: str, text: str) -> AttributeValue:
    if text.startswith("["):
        if isinstance(values := decode_embedded_json(text), list):
            return convert_attribute(values, MISSING)
        if _LIST_REPR.fullmatch(text):
            return _parse_list_repr(text)
    if separator and separator in text:
        return convert_attribute([part.strip() for part in text.split(separator)], MISSING)
    return text


def _parse_list_repr(text: str) -> AttributeValue:
    return convert_attribute(
        list(dict.fromkeys(quoted[1:-1] for quoted in re.findall(_QUOTED, text))), MISSING
    )
